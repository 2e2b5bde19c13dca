//! No input panics.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{
    AnyPolicy, Changeable, Combined, FixedWindow, Keyed, Limiter, ManualClock, Rate, Sharded,
    SlidingWindow, Timestamp, TokenBucket,
};

use crate::common::buckets;
use crate::common::oracle::random_size;

fn number(rng: &mut Rng) -> u64 {
    match rng.u8(..6) {
        0 => rng.u64(..3),
        1 => u64::MAX - rng.u64(..3),
        2 => u64::MAX - random_size(rng, 1 << 20),
        3 => (1 << rng.u32(..64)) - rng.u64(..2),
        _ => random_size(rng, u64::MAX),
    }
}

fn duration(rng: &mut Rng) -> Duration {
    if rng.u8(..20) == 0 { Duration::MAX } else { Duration::from_nanos(number(rng)) }
}

fn policy(rng: &mut Rng) -> AnyPolicy {
    let rate = Rate::new(number(rng), duration(rng));
    match rng.usize(..6) {
        kind @ 0..3 => buckets(rate, number(rng))[kind],
        3 => TokenBucket::new(rate).burst(number(rng)).initial(number(rng)).into(),
        4 => FixedWindow::new(rate).into(),
        _ => SlidingWindow::new(rate).segments(random_size(rng, 1_100) as u32 - 1).into(),
    }
}

#[test]
fn any_call_on_any_policy_stays_within_its_limit() {
    let mut built = 0;
    for seed in 0..12_000 {
        let (rng, clock) = (&mut Rng::with_seed(seed), ManualClock::new());
        clock.set(if rng.bool() { Duration::ZERO } else { duration(rng) });
        let first = Changeable(policy(rng));
        let Ok(limiter) = Limiter::with_clock(first, clock.clone()) else { continue };
        let Ok(table) = Keyed::<u8, _, _>::with_clock(first, 1, clock.clone()) else { continue };
        built += 1;
        let mut reserved = Vec::new();
        for _ in 0..40 {
            let (cost, key) = (number(rng), &rng.u8(..2));
            let both = Combined::new([limiter.claim(cost), table.claim(key, number(rng))]);
            match rng.u8(..14) {
                0 | 1 => clock.set(duration(rng)),
                2 => _ = (limiter.try_acquire(cost), table.try_acquire(key, cost)),
                3 => _ = limiter.try_acquire_at(cost, Timestamp::from_nanos(number(rng))),
                4 => _ = (limiter.take_up_to(cost), table.take_up_to(key, cost)),
                5 | 6 => _ = (limiter.charge(cost), table.charge(key, cost)),
                7 => _ = (limiter.refund(cost), table.refund(key, cost)),
                8 => reserved.extend(limiter.reserve(cost, duration(rng))),
                9 => reserved.extend(table.reserve(key, cost, duration(rng))),
                10 if !reserved.is_empty() => reserved.remove(rng.usize(..reserved.len())).cancel(),
                11 => _ = (limiter.set_policy(policy(rng)), table.set_policy(policy(rng))),
                12 => _ = both.acquire_blocking_within(duration(rng)),
                _ => _ = (both.peek(), both.try_acquire()),
            }
            assert!(limiter.available() <= limiter.policy().limit(), "seed {seed}");
            assert!(table.available(key) <= table.policy().limit(), "seed {seed}");
        }
    }
    assert!(built > 2_000, "{built}");
}

#[test]
fn any_cost_on_a_sharded_bucket_stays_within_its_burst() {
    for seed in 0..5_000 {
        let rng = &mut Rng::with_seed(seed);
        let burst = number(rng);
        let policy = TokenBucket::new(Rate::new(number(rng), duration(rng))).burst(burst);
        let Ok(sharded) = Sharded::with_clock(policy, ManualClock::new()) else { continue };
        let granted =
            (0..30).map(|_| number(rng)).filter(|cost| sharded.try_acquire(*cost).is_ok());
        assert!(granted.map(u128::from).sum::<u128>() <= burst.into(), "seed {seed}");
    }
}
