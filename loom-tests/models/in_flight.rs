//! In-flight counts: acquiring, releasing, waiting, and slots that are reused by another key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use super::*;
use crate::ManualClock;
use crate::algorithm::Step;
use crate::limiter::in_flight::counter::ConcurrencyCounter;
use crate::loom_tests::call::{Operation, Reply};
use crate::loom_tests::explore::{explore, explore_with, in_parallel};
use crate::loom_tests::shim::Loads;
use crate::loom_tests::subject::Subject;
use crate::outcome::Denied;
use crate::state::Call;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};
use crate::wait::queue::Caller;
use crate::wait::{Progress, Wait};

/// One count, or a table of two slots.
const BOTH: [Option<usize>; 2] = [None, Some(2)];

fn key(target: usize) -> KeyHash {
    KeyHash(target as u64 + 1)
}

/// `Refund` releases, and `Charge` sets the limit.
impl Subject for ConcurrencyCounter {
    fn call(&self, target: usize, operation: Operation) -> Reply {
        match operation {
            Acquire(cost) => u64::from(self.try_acquire(key(target), Tokens(cost)).is_ok()).into(),
            Refund(cost) => {
                self.release(key(target), Tokens(cost));
                ().into()
            }
            Charge(limit) => self.set_limit(limit).map(Reply::from).unwrap(),
            Available => self.in_flight(key(target)).0.into(),
            operation => panic!("an in-flight limit has no {operation:?}"),
        }
    }
}

fn counter(limit: u64, max_keys: Option<usize>) -> Race {
    Race::new(max_keys, move |clock| ConcurrencyCounter::new(limit, max_keys, clock).unwrap())
}

#[test]
fn weights_against_a_release() {
    for max_keys in BOTH {
        counter(4, max_keys)
            .given([Acquire(2).at(0), Acquire(1).at(0)])
            .thread([Refund(2).at(0), Acquire(1).at(0)])
            .thread([Acquire(1).at(0), Acquire(2).at(0)])
            .probe(ALICE, [0])
            .assert_guarantee(Exact);
    }
}

#[test]
fn lower_limit_against_a_take() {
    for max_keys in BOTH {
        counter(3, max_keys)
            .given([Acquire(1).at(0)])
            .thread([Charge(2).at(0), Acquire(1).at(0)])
            .thread([Acquire(1).at(0)])
            .probe(ALICE, [0])
            .assert_guarantee(Exact);
    }
}

#[test]
fn two_threads_insert_one_key_and_race_for_its_only_permit() {
    let race = counter(1, Some(2)).without_stale_reads();
    for history in race
        .thread([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)])
        .probe(ALICE, [0])
        .assert_guarantee(Exact)
    {
        assert_eq!(history.events().map(|event| event.reply.count()).sum::<u64>(), 1);
    }
}

/// Carol can have Alice's slot only between Alice's two requests, and never Bob's.
#[test]
fn key_keeps_its_slot_exactly_while_it_has_work() {
    let race = counter(2, Some(2))
        .without_stale_reads()
        .given([Acquire(1).at(0).on(ALICE), Acquire(2).at(0).on(BOB)])
        .thread([Refund(1).at(0).on(ALICE), Acquire(1).at(0).on(ALICE)])
        .thread([Acquire(2).at(0).on(CAROL)]);
    let race = [ALICE, BOB, CAROL].into_iter().fold(race, |race, key| race.probe(key, [0]));
    let counts = |history: &History| history.probed.iter().map(Reply::count).collect::<Vec<_>>();
    let mut ends: Vec<_> = race.assert_guarantee(Exact).iter().map(counts).collect();
    ends.sort();
    assert_eq!(ends, [[0, 2, 2], [1, 2, 0]]);
}

/// A call that finds no slot for Alice, is delayed by `meanwhile`, tags a slot and releases it.
fn late_insertion(counter: &ConcurrencyCounter, meanwhile: impl FnOnce()) {
    let (clock, mut meanwhile) = (&ManualClock::new(), Some(meanwhile));
    let call = Call { key: key(ALICE), clock, at: Some(Timestamp::default()), predecessor: None };
    counter.table().unwrap().update(call, |_, _| match meanwhile.take().map(|run| run()) {
        Some(()) => Step::Commit(1, Ok::<(), Denied>(())),
        None => Step::Keep(Ok(())),
    });
}

/// The spare slot's tag goes from Alice to Bob and back, while Alice looks for her own. Every
/// interleaving would be too many, so she goes last, and stale reads show her the earlier steps.
#[test]
fn release_tolerates_aba_of_slot_tag() {
    let ends = explore_with(&[Loads::Plain], || {
        // Not loom's, so that it orders nothing.
        let is_time = Arc::new(AtomicBool::new(false));
        let counter = Arc::new(ConcurrencyCounter::new(1, Some(2), ManualClock::new()).unwrap());
        let (alice, bob, mut release) = (key(ALICE), key(BOB), None);
        late_insertion(&counter, || {
            late_insertion(&counter, || counter.try_acquire(alice, Tokens(1)).unwrap());
            let (shared, is_time) = (Arc::clone(&counter), Arc::clone(&is_time));
            release = Some(loom::thread::spawn(move || {
                while !is_time.load(Ordering::Relaxed) {
                    loom::thread::yield_now();
                }
                shared.release(alice, Tokens(1));
            }));
            counter.try_acquire(bob, Tokens(1)).unwrap();
            counter.release(bob, Tokens(1));
        });
        is_time.store(true, Ordering::Relaxed);
        release.unwrap().join().unwrap();
        [alice, bob].map(|key| counter.in_flight(key).0)
    });
    assert!(ends.iter().all(|counts| *counts == [0, 0]), "{ends:?}");
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The waiter either finds the permit free, or is woken.
#[test]
fn joining_waiter_misses_no_release_and_no_higher_limit() {
    for (max_keys, relief) in
        BOTH.into_iter().flat_map(|keys| [(keys, Refund(1)), (keys, Charge(2))])
    {
        let ends = explore(move || {
            // Leaked, because the waiter borrows it and has to outlive its thread.
            let counter = &*Box::leak(Box::new(
                ConcurrencyCounter::new(1, max_keys, ManualClock::new()).unwrap(),
            ));
            let (woken, alice) = (Arc::new(Woken::default()), key(ALICE));
            counter.try_acquire(alice, Tokens(1)).unwrap();
            let denied = counter.try_acquire(alice, Tokens(1)).unwrap_err();
            let waker = Waker::from(Arc::clone(&woken));
            let waits = in_parallel(2, move |thread| {
                if thread == 1 {
                    counter.call(ALICE, relief);
                    return None;
                }
                let mut wait =
                    counter.join(alice, (Tokens(1), Nanos::NEVER), Caller::Thread, denied).unwrap();
                matches!(wait.advance(&waker), Progress::Paused(_)).then_some(wait)
            });
            (waits[0].is_some(), woken.0.load(Ordering::Relaxed))
        });
        assert!(
            ends.contains(&(true, true)) && !ends.contains(&(true, false)),
            "{relief:?}: {ends:?}"
        );
    }
}
