//! Waits, what remains, debt and refunds.

use std::time::Duration;

use tidegate::{FixedWindow, Rate, SlidingWindow, TokenBucket};

use crate::common::model::assert_never_over;
use crate::common::{YEAR, bucket, drain, limiter, millis, policies, secs, wait};

#[test]
fn wait_does_not_depend_on_the_burst() {
    for burst in [1, 5, 1_000_000] {
        let (limiter, clock) = limiter(bucket(1, burst));
        limiter.try_acquire(burst).unwrap();
        clock.set(millis(200));
        assert_eq!(wait(limiter.try_acquire(1)), Some(millis(800)));
    }
}

#[test]
fn fixed_window_waits_for_its_boundary() {
    let (limiter, clock) = limiter(FixedWindow::new(Rate::new(2, secs(20))));
    limiter.try_acquire(2).unwrap();
    clock.set(secs(19));
    assert_eq!(wait(limiter.try_acquire(1)), Some(secs(1)));
}

#[test]
fn sliding_window_waits_for_its_oldest_grant() {
    let (limiter, clock) = limiter(SlidingWindow::new(Rate::per_minute(2)));
    limiter.try_acquire(1).unwrap();
    clock.set(secs(30));
    limiter.try_acquire(1).unwrap();
    clock.set(secs(40));
    let wait = wait(limiter.try_acquire(1)).unwrap();
    assert!((secs(20)..=secs(20) + secs(60) / 16).contains(&wait), "{wait:?}");
}

#[test]
fn sliding_window_expires_usage_older_than_its_period() {
    let (limiter, clock) = limiter(SlidingWindow::new(Rate::per_second(10)));
    for now in [500, 2_100] {
        clock.set(millis(now));
        assert_eq!(drain(|| limiter.try_acquire(1)), 10);
    }
}

#[test]
fn sliding_window_is_strict_under_constant_demand() {
    let (limiter, clock) = limiter(SlidingWindow::new(Rate::new(5, secs(15 * 60))));
    let admitted = (0..4 * 3_600).filter(|second| {
        clock.set(secs(*second));
        limiter.try_acquire(1).is_ok()
    });
    let grants: Vec<_> = admitted.map(|second| (second * 1_000_000_000, 1)).collect();
    assert_never_over(limiter.policy(), &grants);
    assert!(grants.len() >= 75);
}

#[test]
fn remaining_follows_spending_and_refill() {
    for policy in policies(Rate::per_minute(5)) {
        let (limiter, clock) = limiter(policy);
        assert_eq!(limiter.try_acquire(4).unwrap().remaining(), 1);
        let last = limiter.try_acquire(1).unwrap();
        assert_eq!(last.remaining(), 0);
        clock.advance(last.full_after());
        assert_eq!(limiter.try_acquire(1).unwrap().remaining(), 4);
    }
}

#[test]
fn taking_nothing_leaves_a_debt_as_it_was() {
    let (limiter, _) = limiter(bucket(1, 10));
    limiter.charge(15);
    assert_eq!(limiter.take_up_to(2), 0);
    assert!(limiter.try_acquire(0).is_ok());
    assert_eq!(wait(limiter.try_acquire(1)), Some(secs(6)));
}

#[test]
fn overcharge_expires_with_its_window() {
    for &policy in &policies(Rate::per_second(10))[3..] {
        let (limiter, clock) = limiter(policy);
        limiter.charge(1_000);
        clock.advance(wait(limiter.try_acquire(1)).unwrap());
        assert!(limiter.now() <= millis(1_063).into());
        assert_eq!(limiter.available(), 10);
    }
}

#[test]
fn refund_never_passes_the_limit() {
    for policy in policies(Rate::per_second(10)) {
        let (limiter, _) = limiter(policy);
        limiter.refund(5);
        assert_eq!(drain(|| limiter.try_acquire(1)), 10);
        limiter.refund(u64::MAX);
        assert_eq!(drain(|| limiter.try_acquire(1)), 10);
    }
}

#[test]
fn amount_of_zero_never_refills() {
    let (quota, clock) = limiter(bucket(0, 3));
    assert_eq!(quota.try_acquire(3).unwrap().full_after(), Duration::MAX);
    clock.advance(YEAR * 99);
    assert_eq!(wait(quota.try_acquire(1)), None);
    for policy in policies(Rate::per_second(0)) {
        let (closed, _) = limiter(policy);
        assert_eq!(wait(closed.try_acquire(1)), None);
        assert!(closed.try_acquire(0).is_ok());
    }
}

#[test]
fn denial_says_when_to_retry() {
    let (limiter, _) = limiter(TokenBucket::new(Rate::per_second(4)).initial(1));
    let message = |cost| limiter.try_acquire(cost).unwrap_err().to_string();
    assert_eq!(message(2), "rate limited with 1 of 4 remaining; retry after 250ms");
    assert_eq!(message(5), "rate limited with 1 of 4 remaining; waiting cannot make this cost fit");
}

#[test]
fn refund_after_overcharge_frees_only_its_amount() {
    for amount in [3, 255, 1_000_000] {
        let rate = Rate::per_day(amount);
        for policy in
            policies(rate).into_iter().chain([SlidingWindow::new(rate).segments(33).into()])
        {
            let (limiter, _) = limiter(policy);
            limiter.charge(16 * amount);
            limiter.refund(15 * amount + 2);
            assert_eq!(limiter.available(), 2, "{policy:?}");
        }
    }
}

#[test]
fn largest_charge_in_every_segment_blocks_for_a_whole_period() {
    for segments in [1, 3, 15, 16] {
        let segment = secs(240) / segments;
        let (limiter, clock) =
            limiter(SlidingWindow::new(Rate::new(10, secs(240))).segments(segments));
        for _ in 0..=segments {
            clock.advance(segment);
            limiter.charge(u64::MAX);
            limiter.charge(u64::MAX);
        }
        clock.advance(secs(240));
        assert_eq!(wait(limiter.try_acquire(1)), Some(segment), "{segments} segments");
    }
}

#[test]
fn cost_of_zero_reports_an_unused_limit_as_full() {
    for policy in policies(Rate::per_second(10)) {
        let granted = limiter(policy).0.try_acquire(0).unwrap();
        assert_eq!((granted.remaining(), granted.full_after()), (10, Duration::ZERO), "{policy:?}");
    }
}
