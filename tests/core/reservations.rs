//! Reserving, cancelling and rolling back.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{Combined, FixedWindow, LeakyBucket, Rate, Reservation, SlidingWindow};

use crate::common::model::assert_never_over;
use crate::common::{bucket, buckets, limiter, millis, policies, secs, wait};

#[test]
fn no_sequence_of_reserve_cancel_and_rollback_goes_over() {
    for seed in 0..6_000 {
        let rng = &mut Rng::with_seed(seed);
        let (rate, limit) = (Rate::per_second([10, 7, 3_000][rng.usize(..3)]), rng.u64(1..=12));
        let policy = match rng.u8(..4) {
            0 => policies(Rate::per_second(limit))[rng.usize(3..5)],
            _ => buckets(rate, limit)[rng.usize(..2)],
        };
        let token = 1_000_000_000 / policy.rate().amount();
        let (closed, _) = limiter(LeakyBucket::new(Rate::per_hour(1)).capacity(2));
        closed.charge(1);
        let (limiter, clock) = limiter(policy);
        let (mut grants, mut open) = (Vec::new(), Vec::<(Reservation, (u64, u64))>::new());
        for _ in 0..40 {
            let (now, cost) = (limiter.now().as_nanos(), rng.u64(1..=limit));
            match rng.u8(..10) {
                0 => clock.advance(Duration::from_nanos(rng.u64(..=limit * token))),
                1 => clock.advance(Duration::from_nanos(rng.u64(..3) * token)),
                2 => grants.push((now, limiter.take_up_to(cost))),
                3 => {
                    // The shaper has capacity but is not idle yet, so it denies after the first
                    // reservation.
                    let both = Combined::new([limiter.claim(cost), closed.claim(1)]);
                    assert!(both.acquire_blocking_within(Duration::ZERO).is_err());
                }
                4..7 if !open.is_empty() => open.remove(rng.usize(..open.len())).0.cancel(),
                _ => {
                    if let Ok(reservation) = limiter.reserve(cost, Duration::MAX) {
                        let due = now + reservation.delay().as_nanos() as u64;
                        open.push((reservation, (due, cost)));
                    }
                }
            }
            let kept = grants.iter().chain(open.iter().map(|(_, grant)| grant));
            assert_never_over(policy, &kept.copied().collect::<Vec<_>>());
        }
    }
}

#[test]
fn cancelling_in_reverse_refunds_everything() {
    for policy in [bucket(60, 1).into(), buckets(Rate::per_second(60), 3)[1]] {
        let (limiter, _) = limiter(policy);
        let reserved = [(); 3].map(|()| limiter.reserve(1, Duration::MAX).unwrap());
        reserved.into_iter().rev().for_each(Reservation::cancel);
        assert!(limiter.try_acquire(policy.limit()).is_ok());
    }
}

#[test]
fn cancelled_middle_reservation_is_not_reused() {
    let (limiter, _) = limiter(bucket(10, 10).initial(0));
    let [first, second, third] = [(); 3].map(|()| limiter.reserve(10, Duration::MAX).unwrap());
    assert_eq!([first.delay(), second.delay(), third.delay()], [1, 2, 3].map(secs));
    first.cancel();
    assert_eq!(limiter.reserve(10, Duration::MAX).unwrap().delay(), secs(4));
}

#[test]
fn reservation_past_the_max_wait_spends_nothing() {
    let (limiter, _) = limiter(bucket(1, 1).initial(0));
    assert_eq!(wait(limiter.reserve(1, millis(999))), Some(secs(1)));
    assert_eq!(wait(limiter.reserve(2, Duration::MAX)), None);
    assert_eq!(limiter.reserve(1, Duration::MAX).unwrap().delay(), secs(1));
    assert_eq!(limiter.reserve(0, Duration::ZERO).unwrap().delay(), Duration::ZERO);
    assert_eq!(wait(limiter.try_acquire(1)), Some(secs(2)));
}

#[test]
fn late_cancel_does_not_refund_the_next_window() {
    let (limiter, clock) = limiter(FixedWindow::new(Rate::per_second(5)));
    let reservation = limiter.reserve(5, Duration::MAX).unwrap();
    assert_eq!(wait(limiter.reserve(1, Duration::MAX)), Some(secs(1)));
    clock.advance(secs(1));
    limiter.try_acquire(5).unwrap();
    reservation.cancel();
    assert_eq!(limiter.available(), 0);
}

#[test]
fn cancel_among_other_grants_refunds_its_own_cost() {
    for policy in policies(Rate::per_hour(10)).into_iter().filter(|p| *p != policies(p.rate())[1]) {
        let (limiter, _) = limiter(policy);
        let reservation = limiter.reserve(4, Duration::ZERO).unwrap();
        limiter.try_acquire(3).unwrap();
        reservation.cancel();
        assert_eq!(limiter.available(), 7, "{policy:?}");
    }
}

#[test]
fn refund_does_not_keep_the_last_reservation_spent() {
    let (limiter, _) = limiter(bucket(10, 10).initial(0));
    let reservation = limiter.reserve(10, Duration::MAX).unwrap();
    limiter.refund(3);
    reservation.cancel();
    assert_eq!(limiter.available(), 3);
}

#[test]
fn sliding_window_takes_a_cancel_for_as_long_as_the_grant_counts() {
    let (limiter, clock) = limiter(SlidingWindow::new(Rate::per_second(10)));
    let reservation = limiter.reserve(4, Duration::ZERO).unwrap();
    clock.advance(secs(1));
    assert_eq!(limiter.available(), 6);
    reservation.cancel();
    assert_eq!(limiter.available(), 10);
}

#[test]
fn cancelling_what_was_refunded_takes_nothing_from_a_later_segment() {
    let (limiter, clock) = limiter(SlidingWindow::new(Rate::per_second(10)));
    let reservation = limiter.reserve(4, Duration::ZERO).unwrap();
    clock.advance(millis(500));
    limiter.refund(3);
    limiter.try_acquire(5).unwrap();
    reservation.cancel();
    assert_eq!(limiter.available(), 4);
}

#[test]
fn cancelling_after_a_refund_or_reset_is_no_second_refund() {
    for policy in policies(Rate::per_second(10)) {
        for refunded in [4, 6, u64::MAX] {
            let (limiter, _) = limiter(policy);
            let reservation = limiter.reserve(6, Duration::ZERO).unwrap();
            limiter.refund(refunded);
            assert_eq!(limiter.take_up_to(10), 4 + refunded.min(6));
            reservation.cancel();
            assert_eq!(limiter.available(), 0, "{policy:?}");
        }
    }
}
