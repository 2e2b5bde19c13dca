//! A sliding window whose usage is all in one segment, and the limits of its layouts.

use std::time::Duration;

use tidegate::{Changeable, Limiter, ManualClock, Rate, SlidingWindow};

use crate::common::{DAY, YEAR, keyed, limiter, secs, wait};

/// From a compact head to one without a bit to spare.
fn limits() -> impl Iterator<Item = u64> {
    (2..=48).flat_map(|bits| [(1 << bits) - 1, 1 << bits])
}

/// Four segments of an hour, so a grant at the start of one counts for five hours.
fn window(limit: u64) -> SlidingWindow {
    SlidingWindow::new(Rate::new(limit, hours(4))).segments(4)
}

const fn hours(hours: u64) -> Duration {
    secs(hours * 3_600)
}

#[test]
fn usage_in_one_segment_expires_together_and_in_two_apart() {
    for limit in limits() {
        let (limiter, clock) = limiter(window(limit));
        limiter.try_acquire(limit).unwrap();
        for hour in 0..5 {
            assert_eq!(wait(limiter.try_acquire(1)), Some(hours(5 - hour)), "{limit}");
            clock.advance(hours(1));
        }
        limiter.try_acquire(1).unwrap();
        clock.advance(hours(2));
        limiter.try_acquire(limit - 1).unwrap();
        assert_eq!(wait(limiter.try_acquire(1)), Some(hours(3)), "{limit}");
        assert_eq!(wait(limiter.try_acquire(2)), Some(hours(5)), "{limit}");
        clock.advance(hours(3));
        assert_eq!(limiter.available(), 1, "{limit}");
    }
}

#[test]
fn refund_does_not_make_later_grants_expire_early() {
    for (limit, cancels) in limits().flat_map(|limit| [(limit, false), (limit, true)]) {
        for (kept, first_free) in [(0, 5), (1, 3)] {
            let (limiter, clock) = limiter(window(limit));
            limiter.try_acquire(kept).unwrap();
            let reservation = limiter.reserve(2, Duration::ZERO).unwrap();
            clock.advance(hours(1));
            if cancels {
                reservation.cancel();
            } else {
                limiter.refund(2);
            }
            clock.advance(hours(1));
            limiter.try_acquire(limit - kept).unwrap();
            assert_eq!(wait(limiter.try_acquire(1)), Some(hours(first_free)), "{limit}");
            clock.advance(hours(4));
            assert_eq!(limiter.available(), kept, "{limit}");
        }
    }
}

#[test]
fn change_of_layout_keeps_each_segments_expiry() {
    for limit in limits() {
        let (limiter, clock) = limiter(Changeable(window(3)));
        limiter.try_acquire(1).unwrap();
        clock.advance(hours(2));
        limiter.try_acquire(2).unwrap();
        limiter.set_policy(window(limit)).unwrap();
        assert_eq!(wait(limiter.try_acquire(limit - 2)), Some(hours(3)), "{limit}");
        assert_eq!(wait(limiter.try_acquire(limit)), Some(hours(5)), "{limit}");
    }
}

#[test]
fn new_key_does_not_inherit_slot_expiry_times() {
    for limit in limits() {
        let (table, clock) = keyed(window(limit), 1);
        for _ in 0..2 {
            (0..300).for_each(|key| _ = table.try_acquire(&key, 1).unwrap());
            clock.advance(hours(1));
        }
        table.try_acquire(&1_000, limit - 1).unwrap();
        assert_eq!(wait(table.try_acquire(&1_000, 2)), Some(hours(5)), "{limit}");
        clock.advance(hours(1));
        table.try_acquire(&1_000, 1).unwrap();
        assert_eq!(wait(table.try_acquire(&1_000, 1)), Some(hours(4)), "{limit}");
    }
}

#[test]
fn segment_counts_to_sixteen_times_its_limit() {
    for limit in (1..=20).flat_map(|bits| [(1 << bits) - 1, 1 << bits]) {
        for period in [secs(1), secs(60), DAY] {
            let (limiter, _) = limiter(SlidingWindow::new(Rate::new(limit, period)));
            limiter.charge(16 * limit);
            limiter.refund(15 * limit + 1);
            assert_eq!(limiter.available(), 1, "{limit} in {period:?}");
        }
    }
}

/// The last wrap-arounds of a ring have the largest tags, which can fill their words.
#[test]
fn ring_wraps_until_end_of_lifetime() {
    let periods = [Duration::from_nanos(1_024), secs(1), DAY, YEAR];
    let shapes = periods.map(|period| [1, 2, 15, 16, 1_024].map(|segments| (period, segments)));
    for (period, segments) in shapes.into_iter().flatten() {
        for limit in (1..64).step_by(3).map(|bits| (1u64 << bits) - 1) {
            let policy = SlidingWindow::new(Rate::new(limit, period)).segments(segments);
            let clock = ManualClock::new();
            let Ok(limiter) = Limiter::with_clock(policy, clock.clone()) else { continue };
            // A grant expires in time until the window comes within a period of its end.
            let (mut early, mut late) = (Duration::ZERO, 200 * YEAR);
            while late - early > period {
                let middle = (early + late) / 2;
                clock.set(middle);
                let expires = limiter.peek(1).unwrap().full_after() <= 3 * period;
                *(if expires { &mut early } else { &mut late }) = middle;
            }
            clock.set(early.saturating_sub(2 * period));
            for _ in 0..24 {
                let before = limiter.available();
                assert_eq!(limiter.take_up_to(limit / 4 + 1), before.min(limit / 4 + 1));
                limiter.refund(1);
                assert!(limiter.available() <= before.max(1), "{policy:?}");
                assert_eq!(limiter.peek(limit).is_ok(), limiter.available() == limit);
                clock.advance(period / 3);
            }
        }
    }
}
