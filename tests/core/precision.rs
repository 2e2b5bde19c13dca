//! Idle time, rounding and range.

use std::time::Duration;

use tidegate::{AnyPolicy, FixedWindow, Limiter, ManualClock, Rate, TokenBucket};

use crate::common::{DAY, YEAR, bucket, buckets, drain, limiter, millis, policies, secs, wait};

#[test]
fn idle_time_saves_up_one_burst_and_no_more() {
    let cases = [
        (Rate::per_second(5), secs(2)),
        (Rate::per_second(1), secs(30)),
        (Rate::per_hour(700_000), DAY / 2),
        (Rate::per_minute(14_500), DAY / 2),
        (Rate::per_second(300), DAY / 2),
        (Rate::per_second(100), millis(1 << 32)),
        (Rate::per_second(100), YEAR),
        (Rate::per_second(100), YEAR * 99),
        (Rate::per_second(1_000_000_000), YEAR * 99),
        (Rate::per_second(20_000_000_000), YEAR * 9),
    ];
    for (rate, idle) in cases {
        for policy in policies(rate) {
            let (limiter, clock) = limiter(policy);
            limiter.try_acquire(rate.amount()).unwrap();
            clock.advance(idle);
            assert_eq!(limiter.take_up_to(u64::MAX), rate.amount(), "{policy:?} {idle:?}");
            assert!(wait(limiter.try_acquire(1)).is_some(), "{policy:?} {idle:?}");
        }
    }
}

#[test]
fn slow_rates_admit_the_first_call_and_not_the_second() {
    for period in [secs(10_000), millis(1_300), YEAR, YEAR * 317] {
        for policy in policies(Rate::new(1, period)) {
            let (limiter, _) = limiter(policy);
            assert_eq!(drain(|| limiter.try_acquire(1)), 1, "{policy:?}");
        }
    }
}

#[test]
fn cost_above_the_limit_has_no_wait_and_changes_nothing() {
    for (limit, cost) in [(10, 11), (100, 307_445_736), (100, u64::MAX)] {
        let windows = &policies(Rate::per_minute(limit))[3..];
        for &policy in buckets(Rate::per_minute(1), limit).iter().chain(windows) {
            let (limiter, _) = limiter(policy);
            assert_eq!(wait(limiter.try_acquire(cost)), None);
            assert_eq!(limiter.available(), limit);
        }
    }
}

#[test]
fn constant_demand_gets_the_rate_to_one_token() {
    for rate in [80_000, 300_000_000, 700_000_000, 1_250_000_000] {
        let (limiter, clock) = limiter(bucket(rate, rate / 100).initial(0));
        let mut admitted = 0;
        for nanos in (0..=3_000_000_000).step_by(99_991) {
            clock.set(Duration::from_nanos(nanos));
            admitted += limiter.take_up_to(u64::MAX);
            assert!(admitted.abs_diff(nanos * rate / 1_000_000_000) <= 1, "{rate}/s at {nanos}");
        }
    }
}

#[test]
fn half_tokens_add_up() {
    let (limiter, clock) = limiter(bucket(1, 4));
    assert_eq!(drain(|| limiter.try_acquire(1).inspect(|_| clock.advance(millis(500)))), 7);
}

#[test]
fn polling_every_millisecond_loses_nothing() {
    let (limiter, clock) = limiter(TokenBucket::new(Rate::per_hour(7)).initial(0));
    let poll = |now: &u64| {
        clock.set(millis(*now));
        limiter.try_acquire(1).is_ok()
    };
    assert_eq!((0..=3 * 3_600_000).filter(poll).count(), 21);
}

#[test]
fn huge_burst_is_usable_to_the_last_token() {
    let cases = [
        (Rate::per_day(1), 1_000_000),
        (Rate::per_second(1), 10_000_000_000),
        (Rate::per_second(1), 2_000_000_000_000),
        (Rate::per_second(20_000_000_000), 2_000_000_000_000),
    ];
    for (rate, burst) in cases {
        let (limiter, _) = limiter(TokenBucket::new(rate).burst(burst));
        assert_eq!(limiter.try_acquire(burst - 1).unwrap().remaining(), 1);
        assert_eq!(drain(|| limiter.try_acquire(1)), 1);
    }
}

#[test]
fn month_long_window_lasts_the_month() {
    let (limiter, clock) = limiter(FixedWindow::new(Rate::new(6, DAY * 30)));
    limiter.try_acquire(6).unwrap();
    let passes = [secs(1), DAY * 25, DAY * 29, DAY * 30].map(|now| {
        clock.set(now);
        limiter.try_acquire(1).is_ok()
    });
    assert_eq!(passes, [false, false, false, true]);
}

/// Round amounts and their odd neighbours, from one a year to 2×10^10 a second.
fn ordinary_rates() -> impl Iterator<Item = Rate> {
    [millis(1), millis(100), secs(1), secs(60), secs(3_600), DAY, DAY * 30, YEAR]
        .into_iter()
        .flat_map(|period| {
            let amounts =
                (0..18).flat_map(|power| [1, 2, 3, 7].map(|digit| digit * 10u64.pow(power)));
            let amounts = amounts.flat_map(|amount| [amount, amount + 1]);
            amounts
                .filter(move |amount| u128::from(*amount) <= 20 * period.as_nanos())
                .map(move |amount| Rate::new(amount, period))
        })
}

#[test]
fn every_policy_accepts_every_ordinary_rate() {
    let refused: Vec<_> = ordinary_rates()
        .flat_map(policies)
        // A sliding window's word also names its segment, which leaves fewer bits for the count.
        .filter(|policy| !matches!(policy, AnyPolicy::SlidingWindow(_)) || policy.limit() < 1 << 50)
        .filter(|policy| Limiter::with_clock(*policy, ManualClock::new()).is_err())
        .collect();
    assert_eq!(refused, []);
}

#[test]
fn one_period_after_a_drain_the_whole_amount_is_back() {
    for rate in ordinary_rates() {
        let (limiter, clock) = limiter(TokenBucket::new(rate));
        clock.set(Duration::from_nanos(123_456_789));
        for _ in 0..3 {
            assert_eq!(limiter.take_up_to(u64::MAX), rate.amount(), "{rate:?}");
            clock.advance(rate.period());
        }
    }
}

#[test]
fn waits_from_a_whole_millisecond_come_out_round() {
    for rate in (1..200).flat_map(|amount| [Rate::per_second(amount), Rate::per_minute(amount)]) {
        let (limiter, clock) = limiter(TokenBucket::new(rate));
        clock.set(millis(123));
        let granted = limiter.try_acquire(rate.amount()).unwrap();
        assert_eq!(granted.full_after(), rate.period(), "{rate:?}");
    }
}
