//! A waiter that is joining, against the calls that do not take its queue's lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::*;
use crate::limiter::waiting::ClaimWaiter;
use crate::loom_tests::clock::{ScriptedClock, Time, timed};
use crate::loom_tests::explore::{explore, in_parallel};
use crate::units::Nanos;
use crate::wait::Progress;
use crate::wait::queue::Caller;
use crate::{AnyPolicy, Changeable, Limiter};

type Subject = Limiter<Changeable<AnyPolicy>, ScriptedClock>;

/// Hidden from loom, since it is read only after the race.
#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct FinalState {
    /// Whether the waiter was served, if it was polled again only when woken.
    is_served: bool,
    /// The available tokens after the waiter was dropped.
    left: u64,
}

/// With two tokens spent, a waiter for one joins while `other` runs.
fn race_a_joining_waiter(policy: AnyPolicy, other: fn(&Subject)) -> Vec<FinalState> {
    let model = move || {
        let limiter = Limiter::with_clock(Changeable(policy), ScriptedClock::default()).unwrap();
        // Leaked, because the waiter borrows it and moves between threads.
        let (limiter, woken): (&Subject, _) =
            (Box::leak(Box::new(limiter)), Arc::<Woken>::default());
        let waker = Waker::from(Arc::clone(&woken));
        let poll =
            move |waiter: &mut ClaimWaiter| matches!(waiter.advance(&waker), Progress::Done(Ok(_)));
        limiter.charge(2);
        let first_poll = poll.clone();
        let mut racers = in_parallel(2, move |thread| {
            let run = || {
                if thread == 1 {
                    other(limiter);
                    return None;
                }
                let claim = limiter.claim(1);
                let mut waiter = ClaimWaiter::join(claim, Nanos::NEVER, Caller::Future).unwrap();
                Some((first_poll(&mut waiter), waiter))
            };
            timed(Time::At(0), run).0
        });
        let (is_served, mut waiter) = racers.remove(0).unwrap();
        let is_served = is_served || woken.0.load(Ordering::Relaxed) && poll(&mut waiter);
        drop(waiter);
        FinalState { is_served, left: limiter.available() }
    };
    explore(model)
}

#[test]
fn refund_and_a_joining_waiter_never_miss_each_other() {
    for algorithm in EACH_RULE {
        let final_states = race_a_joining_waiter(algorithm(2), |limiter| limiter.refund(1));
        assert_eq!(final_states, [FinalState { is_served: true, left: 0 }], "{:?}", algorithm(2));
    }
}

#[test]
fn reset_never_invalidates_a_joining_waiters_reservation() {
    let final_states = race_a_joining_waiter(token_bucket(2), Subject::reset);
    assert_eq!(final_states, [FinalState { is_served: true, left: 1 }]);
}

#[test]
fn joining_waiters_reservation_never_crosses_a_change() {
    let final_states =
        race_a_joining_waiter(token_bucket(2), |limiter| limiter.set_policy(fixed(4)).unwrap());
    assert_eq!(final_states, [FinalState { is_served: true, left: 1 }]);
}

#[test]
fn cancel_and_a_joining_waiter_never_miss_each_other() {
    let final_states = race_a_joining_waiter(fixed(3), |limiter| {
        limiter.reserve(1, Duration::ZERO).into_iter().for_each(crate::Reservation::cancel);
    });
    assert_eq!(final_states, [FinalState { is_served: true, left: 0 }]);
}
