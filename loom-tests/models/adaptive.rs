//! `AdaptiveLimiter`: admission against a release, a waiter, a cancellation and a change of limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use crate::limiter::adaptive::waiter::FairWaiter;
use crate::loom_tests::explore::{explore, in_parallel};
use crate::units::KeyHash;
use crate::wait::{Progress, Wait};
use crate::{AdaptiveGuard, AdaptiveLimiter, ManualClock, Priority};

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// A limiter with one slot taken, which the model can release from any thread.
struct Fixture {
    limiter: AdaptiveLimiter,
    guard: std::sync::Mutex<Option<AdaptiveGuard>>,
}

impl Fixture {
    /// Leaked, because a waiter borrows it and has to outlive its thread.
    fn new(limit: u64) -> &'static Self {
        let limiter = AdaptiveLimiter::with_clock(ManualClock::new()).initial_limit(limit);
        let guard = Some(limiter.try_acquire("holder", Priority::Normal).unwrap()).into();
        Box::leak(Box::new(Self { limiter, guard }))
    }

    fn release(&self) {
        let guard = self.guard.lock().unwrap().take();
        drop(guard);
    }

    fn set_limit(&self, limit: u64) {
        drop(self.limiter.clone().initial_limit(limit));
    }

    /// Keeps the slot if it gets one.
    fn try_acquire(&self) -> bool {
        self.limiter.try_acquire("other", Priority::Normal).map(std::mem::forget).is_ok()
    }

    fn enqueue(&self) -> FairWaiter<'_> {
        FairWaiter::enqueue(&self.limiter.shared, KeyHash(1), Priority::Normal).unwrap()
    }
}

fn is_admitted(waiter: &mut FairWaiter, waker: &Waker) -> bool {
    matches!(waiter.advance(waker), Progress::Done(Ok(_)))
}

#[track_caller]
fn assert_outcomes<T: Ord + std::fmt::Debug>(mut outcomes: Vec<T>, expected: &[T]) {
    outcomes.sort();
    assert_eq!(outcomes, expected);
}

#[test]
fn two_admissions_do_not_share_the_last_slot() {
    let outcomes = explore(|| {
        let fixture = Fixture::new(2);
        (in_parallel(2, |_| fixture.try_acquire()), fixture.limiter.in_flight())
    });
    assert_outcomes(outcomes, &[(vec![false, true], 2), (vec![true, false], 2)]);
}

#[test]
fn admission_against_a_release_keeps_the_count_exact() {
    let outcomes = explore(|| {
        let fixture = Fixture::new(1);
        let results = in_parallel(2, |thread| match thread {
            0 => fixture.try_acquire(),
            _ => (fixture.release(), false).1,
        });
        (results[0], fixture.limiter.in_flight())
    });
    assert_outcomes(outcomes, &[(false, 0), (true, 1)]);
}

#[test]
fn admission_against_a_lower_limit_loses_neither_write() {
    let outcomes = explore(|| {
        let fixture = Fixture::new(2);
        let results = in_parallel(2, |thread| match thread {
            0 => fixture.try_acquire(),
            _ => (fixture.set_limit(1), false).1,
        });
        (results[0], fixture.limiter.in_flight(), fixture.limiter.limit())
    });
    assert_outcomes(outcomes, &[(false, 1, 1), (true, 2, 1)]);
}

/// The waiter is either admitted by its first poll, or woken and admitted by its second.
#[test]
fn new_waiter_misses_no_release_and_no_higher_limit() {
    let free_slot: [fn(&Fixture); 2] = [Fixture::release, |fixture| fixture.set_limit(2)];
    for free_slot in free_slot {
        let outcomes = explore(move || {
            let (fixture, flag) = (Fixture::new(1), Arc::new(WakeFlag::default()));
            let waker = Waker::from(Arc::clone(&flag));
            let mut waiters = in_parallel(2, move |thread| {
                if thread == 1 {
                    free_slot(fixture);
                    return None;
                }
                let mut waiter = fixture.enqueue();
                (!is_admitted(&mut waiter, &waker)).then_some(waiter)
            });
            let is_woken = flag.0.load(Ordering::Relaxed);
            let second_poll = waiters[0].as_mut().map(|waiter| is_admitted(waiter, Waker::noop()));
            assert_eq!(fixture.limiter.in_flight(), fixture.limiter.limit());
            (second_poll, is_woken)
        });
        assert_outcomes(outcomes, &[(None, false), (Some(true), true)]);
    }
}

#[test]
fn new_request_does_not_take_a_slot_released_to_a_waiter() {
    let outcomes = explore(|| {
        let fixture = Fixture::new(1);
        let mut waiter = fixture.enqueue();
        let results = in_parallel(2, |thread| match thread {
            0 => fixture.try_acquire(),
            _ => (fixture.release(), false).1,
        });
        (results[0], is_admitted(&mut waiter, Waker::noop()), fixture.limiter.in_flight())
    });
    assert_outcomes(outcomes, &[(false, true, 1)]);
}

#[test]
fn cancelled_waiter_passes_its_slot_to_the_next() {
    let outcomes = explore(|| {
        let fixture = Fixture::new(1);
        let first = Arc::new(std::sync::Mutex::new(Some(fixture.enqueue())));
        let mut second = fixture.enqueue();
        let flag = Arc::new(WakeFlag::default());
        assert!(!is_admitted(&mut second, &Waker::from(Arc::clone(&flag))));
        in_parallel(2, move |thread| match thread {
            0 => drop({ first.lock().unwrap() }.take()),
            _ => fixture.release(),
        });
        let is_woken = flag.0.load(Ordering::Relaxed);
        (is_woken, is_admitted(&mut second, Waker::noop()), fixture.limiter.in_flight())
    });
    assert_outcomes(outcomes, &[(true, true, 1)]);
}
