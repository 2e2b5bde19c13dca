//! The script beside recorded verdicts and the quotas in memory, on a simulated clock.

use std::time::Duration;

use tidegate::{
    AnyPolicy, FixedWindow, Funnel, LeakyBucket, Plan, Quotas, Rate, SlidingWindow, TokenBucket,
};

use crate::common::vectors::scenarios;
use crate::common::{DAY, YEAR, assert_agree, bucket, millis, policies, secs};
use crate::support::{charge, expect_denial, remaining, tokens, try_acquire};
use crate::{block_on, quotas};

const MICRO: Duration = Duration::from_micros(1);

/// The server's clock ticks in microseconds, so the fastest scenarios run a thousand times slower.
fn slowed(policy: AnyPolicy) -> (AnyPolicy, u32) {
    let (rate, limit) = (policy.rate(), policy.limit());
    let slow = Rate::new(rate.amount(), rate.period() * 1_000);
    match policy {
        _ if rate.amount() < 100_000 => (policy, 1),
        AnyPolicy::LeakyBucket(_) => (LeakyBucket::new(slow).capacity(limit).into(), 1_000),
        AnyPolicy::Funnel(_) => (Funnel::new(slow).capacity(limit).into(), 1_000),
        _ => (TokenBucket::new(slow).burst(limit).into(), 1_000),
    }
}

#[test]
fn every_recorded_verdict_matches() {
    for scenario in scenarios() {
        let (policy, slowdown) = slowed(scenario.policy);
        let (quotas, clock) = quotas(tokens(policy));
        for step in scenario.steps.into_iter().filter(|step| step.cost > 0) {
            clock.set(step.at * slowdown);
            let outcome = try_acquire(&quotas, "key", step.cost);
            assert_eq!(outcome.is_ok(), step.allowed, "{policy:?} {step:?} {outcome:?}");
        }
    }
}

fn random_policy(random: &mut fastrand::Rng) -> AnyPolicy {
    let period = random.choice([millis(250), secs(1), secs(7), secs(60), DAY]).unwrap();
    let rate = Rate::new(random.choice([1, 3, 10, 17, 1_000]).unwrap(), period);
    let limit = random.u64(1..=3 * rate.amount());
    match random.u8(0..6) {
        0 => TokenBucket::new(rate).burst(limit).into(),
        1 => LeakyBucket::new(rate).capacity(limit).into(),
        2 => Funnel::new(rate).capacity(limit).into(),
        3 => FixedWindow::new(rate).into(),
        _ => SlidingWindow::new(rate).segments(random.u32(1..40)).into(),
    }
}

/// With whole milliseconds, both sides hold every amount exactly, and only times are rounded.
#[test]
fn random_sequences_agree_with_the_quotas_in_memory() {
    for seed in 0..45 {
        let mut random = fastrand::Rng::with_seed(seed);
        let names = &["a", "b", "c"][..=seed as usize % 3];
        let list: Vec<_> = names.iter().map(|name| (*name, random_policy(&mut random))).collect();
        let plan = list.iter().fold(Plan::new(), |plan, (name, policy)| plan.limit(*name, *policy));
        let (remote, clock) = quotas(plan.clone());
        let both = [remote, Quotas::in_memory_with_clock(plan, 10, clock.clone()).unwrap()];
        for step in 0..100 {
            let period = random.choice(&list).unwrap().1.rate().period().as_millis() as u64;
            let max_step = random.choice([0, 0, period / 20, period / 3, period * 2]).unwrap();
            clock.advance(millis(random.u64(0..=max_step)));
            let (share, operation) = (random.choice([1, 3, 8]).unwrap(), random.u8(0..20));
            let cost = |(name, policy): &(&'static str, AnyPolicy)| {
                (*name, random.u64(0..=policy.limit() / share + 1))
            };
            let costs: Vec<_> = list.iter().map(cost).collect();
            let [remote, local] = both.each_ref().map(|quotas| {
                if operation == 0 {
                    block_on(quotas.reset("key")).unwrap();
                }
                if operation < 4 {
                    return block_on(quotas.peek("key", &costs));
                }
                let permit = block_on(quotas.try_acquire("key", &costs))?;
                if operation < 8 {
                    permit.settle("a", costs[0].1.div_ceil(2)).unwrap();
                }
                Ok(*permit)
            });
            assert_agree(remote, local, &format!("seed {seed}, step {step}, {list:?}, {costs:?}"));
        }
    }
}

#[test]
fn a_wait_is_just_enough() {
    for policy in policies(Rate::new(3, secs(7))) {
        let (quotas, clock) = quotas(tokens(policy));
        clock.set(Duration::from_micros(1_234_567));
        try_acquire(&quotas, "key", 3).unwrap();
        clock.advance(expect_denial(&quotas, "key", 1).retry_after().unwrap() - MICRO);
        assert_eq!(expect_denial(&quotas, "key", 1).retry_after(), Some(MICRO));
        clock.advance(MICRO);
        clock.advance(try_acquire(&quotas, "key", 1).unwrap().full_after() - MICRO);
        assert_eq!(remaining(&quotas, "key"), [2], "{policy:?}");
        clock.advance(MICRO);
        assert_eq!(remaining(&quotas, "key"), [3], "{policy:?}");
    }
}

#[test]
fn a_clock_that_steps_back_adds_no_tokens_and_one_that_steps_forward_refills() {
    for policy in policies(Rate::per_second(5)) {
        let (quotas, clock) = quotas(tokens(policy));
        let send_request = |at: &&u64| {
            clock.set(secs(**at));
            try_acquire(&quotas, "key", 1).is_ok()
        };
        assert_eq!([10, 5].repeat(10).iter().filter(send_request).count(), 5, "{policy:?}");
        assert!(expect_denial(&quotas, "key", 1).retry_after() > Some(secs(5)));
        clock.set(secs(12));
        assert_eq!(remaining(&quotas, "key"), [5]);
    }
}

#[test]
fn buckets_go_into_debt_and_windows_expire() {
    let waits =
        [millis(2_100), millis(2_100), millis(2_100), secs(1), Duration::from_micros(1_062_500)];
    for (policy, wait) in policies(Rate::per_second(10)).into_iter().zip(waits) {
        let (quotas, _) = quotas(tokens(policy));
        charge(&quotas, "key", 30);
        assert_eq!(expect_denial(&quotas, "key", 1).retry_after(), Some(wait));
        charge(&quotas, "deep", u64::MAX);
        assert!(expect_denial(&quotas, "deep", 0).retry_after() >= Some(wait));
        assert_eq!(expect_denial(&quotas, "other", u64::MAX).retry_after(), None);
    }
}

#[test]
fn the_ends_of_the_range_keep_their_rate() {
    for rate in [
        Rate::new(2, 2 * YEAR),
        Rate::per_day(999_983),
        Rate::per_day(10 << 30),
        Rate::new(1_000_000_000_039, 30 * DAY),
        Rate::new(7_001, Duration::from_nanos(1_000_000_007)),
        Rate::per_second(20_000_000_000),
    ] {
        let (quotas, _) = quotas(tokens(TokenBucket::new(rate)));
        assert_eq!(try_acquire(&quotas, "key", rate.amount() - 1).unwrap().remaining(), 1);
        let full_after = try_acquire(&quotas, "key", 1).unwrap().full_after();
        let latest = rate.period() + rate.period() / 1_000_000_000 + MICRO;
        assert!((rate.period()..=latest).contains(&full_after), "{rate:?}: {full_after:?}");
        assert_eq!(expect_denial(&quotas, "key", 1).remaining(), 0);
    }
}

#[test]
fn an_amount_of_zero_never_refills_or_expires() {
    let (quotas, clock) = quotas(tokens(bucket(0, 2)));
    for _ in 0..2 {
        assert_eq!(try_acquire(&quotas, "key", 1).unwrap().full_after(), Duration::MAX);
    }
    clock.set(80 * YEAR);
    assert_eq!(expect_denial(&quotas, "key", 1).retry_after(), None);
}

#[test]
fn a_funnel_replies_as_redis_cell_does() {
    let (quotas, _) = quotas(tokens(Funnel::new(Rate::per_minute(30)).max_burst(15)));
    assert_eq!(Funnel::reply(try_acquire(&quotas, "key", 1)), [0, 16, 15, -1, 2]);
}
