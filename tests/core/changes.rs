//! Changes of policy, as seen by threads that have used the limiter before.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, OnceLock, Weak};
use std::thread;

use tidegate::{AnyPolicy, Changeable, Clock, Limiter, ManualClock, Rate, Timestamp};

use crate::common::{bucket, limiter, policies, race};

/// More than a thread caches, so that some limiters displace each other.
const LIMITERS: usize = 40;
/// Enough consecutive calls for a thread to cache a limiter, whichever it cached before.
const CALLS: u64 = 70;

fn policy(number: usize, limit: u64) -> AnyPolicy {
    policies(Rate::per_hour(limit))[number % 5]
}

#[test]
fn many_limiters_that_change_keep_their_own_policies_and_counts() {
    let limit = |number: usize, round: usize| (10_000 + 100 * number + round) as u64;
    let planned = |number, round| policy(number + round, limit(number, round));
    let limiters: Vec<_> =
        (0..LIMITERS).map(|number| limiter(Changeable(planned(number, 0))).0).collect();
    let (turn, mut seen) = (Barrier::new(2), Vec::new());
    // The threads only record results, since one that panicked would leave the other waiting.
    let work = |thread| {
        let mut notes = Vec::new();
        for round in 1..=6 {
            for (number, limiter) in limiters.iter().enumerate() {
                (0..CALLS).for_each(|_| _ = limiter.try_acquire(1));
                if (number + round) % 2 == thread {
                    _ = limiter.set_policy(planned(number, round));
                }
            }
            turn.wait();
            let look = |number: usize| {
                (number, round, limiters[number].policy(), limiters[number].available())
            };
            notes.extend((0..LIMITERS).map(look));
            turn.wait();
        }
        notes
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| work(1));
        seen.extend(work(0));
        seen.extend(other.join().unwrap());
    });
    for (number, round, policy, available) in seen {
        let left = limit(number, round) - 2 * CALLS * round as u64;
        assert_eq!((policy, available), (planned(number, round), left), "{number} in {round}");
    }
}

/// The allocator tends to put each store where the last one was.
#[test]
fn new_limiter_is_never_taken_for_a_dropped_one() {
    for number in 0..200 {
        let limit = 100 + number as u64;
        let (limiter, _) = limiter(Changeable(policy(number, limit)));
        for spent in 1..=CALLS {
            assert_eq!(limiter.try_acquire(1).unwrap().remaining(), limit - spent);
        }
        limiter.set_policy(policy(number, limit + 1)).unwrap();
        assert_eq!(limiter.policy(), policy(number, limit + 1));
    }
}

#[test]
fn policy_never_goes_back_while_it_changes() {
    const LAST: u64 = 2_000;
    let (limiter, _) = limiter(Changeable(bucket(1, 1)));
    race(2, |thread| {
        let mut latest = 1;
        for burst in 2..=LAST {
            if thread == 0 {
                limiter.set_policy(bucket(1, burst)).unwrap();
                latest = burst;
            }
            let limit = limiter.policy().limit();
            assert!(limit >= latest, "{limit} after {latest}");
            latest = limit;
        }
        0
    });
}

/// Runs a hook in the next reading after it is armed.
#[derive(Default)]
struct HookedClock {
    is_armed: AtomicBool,
    hook: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Clock for HookedClock {
    fn now(&self) -> Timestamp {
        if self.is_armed.swap(false, Ordering::Relaxed) {
            self.hook.get().unwrap()();
        }
        Timestamp::default()
    }
}

type Hooked = Limiter<Changeable<AnyPolicy>, Arc<HookedClock>>;

/// A limit of 100 with `CALLS` spent, whose next call runs `hook`.
fn hooked(number: usize, hook: fn(&Hooked)) -> Arc<Hooked> {
    let clock = Arc::new(HookedClock::default());
    let limiter = Limiter::with_clock(Changeable(policy(number, 100)), Arc::clone(&clock));
    let limiter = Arc::new(limiter.unwrap());
    let weak: Weak<Hooked> = Arc::downgrade(&limiter);
    clock.hook.get_or_init(|| Box::new(move || hook(&weak.upgrade().unwrap())));
    (0..CALLS).for_each(|_| _ = limiter.try_acquire(1).unwrap());
    clock.is_armed.store(true, Ordering::Relaxed);
    limiter
}

#[test]
fn clock_may_change_and_use_the_limiter_that_reads_it() {
    for number in 0..5 {
        let limiter = hooked(number, |limiter| {
            limiter.set_policy(policy(0, 500)).unwrap();
            (0..CALLS).for_each(|_| _ = limiter.try_acquire(1).unwrap());
        });
        assert_eq!(limiter.try_acquire(1).unwrap().remaining(), 500 - 2 * CALLS - 1);
        assert_eq!(limiter.policy(), policy(0, 500));
    }
}

#[test]
fn limiter_outlives_a_panic_in_its_clock() {
    let limiter = hooked(0, |_| panic!("the clock has failed"));
    assert!(catch_unwind(AssertUnwindSafe(|| limiter.try_acquire(1))).is_err());
    assert_eq!(limiter.try_acquire(1).unwrap().remaining(), 100 - CALLS - 1);
}

#[test]
fn limiter_works_while_a_threads_locals_are_dropped() {
    struct SpendsLast(Arc<Limiter<Changeable<AnyPolicy>, ManualClock>>);
    impl Drop for SpendsLast {
        fn drop(&mut self) {
            _ = self.0.try_acquire(1);
        }
    }
    thread_local! {
        static BEFORE: RefCell<Option<SpendsLast>> = const { RefCell::new(None) };
        static AFTER: RefCell<Option<SpendsLast>> = const { RefCell::new(None) };
    }
    let limiter = Arc::new(limiter(Changeable(policy(0, 100))).0);
    let shared = Arc::clone(&limiter);
    // Whichever way round they are dropped, one of the two outlives the limiter's own locals.
    let work = move || {
        BEFORE.set(Some(SpendsLast(Arc::clone(&shared))));
        shared.try_acquire(1).unwrap();
        AFTER.set(Some(SpendsLast(shared)));
    };
    thread::spawn(work).join().unwrap();
    assert_eq!(limiter.available(), 97);
}
