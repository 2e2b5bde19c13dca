//! Broken code that the models must catch, or their passing would mean nothing.

use std::panic;
use std::sync::atomic::Ordering::{AcqRel, Acquire as Acquiring, Relaxed, Release};

use super::*;
use crate::loom_tests::call::{Operation, Reply};
use crate::loom_tests::race::{Race, VIOLATION};
use crate::loom_tests::shim::{AtomicU64, TORN};
use crate::loom_tests::subject::Subject;

#[test]
fn torn_cas_fails_the_models_of_every_algorithm() {
    TORN.set(true);
    for (name, model) in limiter::MODELS {
        for algorithm in ALL_FIVE {
            let failure = panic::catch_unwind(|| model(algorithm)).err();
            let message = failure.and_then(|failure| failure.downcast::<String>().ok());
            assert!(
                message.is_some_and(|message| message.starts_with(VIOLATION)),
                "{name} misses a torn CAS in {:?}",
                algorithm(1)
            );
        }
    }
}

/// Takes tokens with a load and then a store. Only writing loads show the lost update.
struct CheckThenAct(AtomicU64);

impl Subject for CheckThenAct {
    fn call(&self, _: usize, _: Operation) -> Reply {
        let taken = self.0.load(Acquiring).min(1);
        self.0.store(0, Release);
        taken.into()
    }
}

#[test]
#[should_panic = "no one-at-a-time order explains"]
fn lost_update_is_caught() {
    Race::new("check, then act", |_| CheckThenAct(AtomicU64::new(1)))
        .thread([TakeUpTo(1).at(0)])
        .thread([TakeUpTo(1).at(0)])
        .assert_guarantee(Exact);
}

/// Publishes tokens with too weak an ordering. Only plain loads show the stale read.
struct Unordered {
    tokens: AtomicU64,
    ready: AtomicU64,
}

impl Subject for Unordered {
    fn call(&self, _: usize, operation: Operation) -> Reply {
        if operation == Available {
            return (self.ready.load(Relaxed) + self.tokens.load(Relaxed)).into();
        }
        self.tokens.fetch_max(2, AcqRel);
        self.ready.store(1, Relaxed);
        Reply::Done
    }
}

#[test]
fn stale_read_is_seen() {
    let unordered = |_| Unordered { tokens: AtomicU64::new(0), ready: AtomicU64::new(0) };
    let race = Race::new("relaxed", unordered).thread([Reset.at(0)]).thread([Available.at(0)]);
    let ready_without_tokens = |history: &History| history.threads[1][0].reply == Reply::Count(1);
    assert!(race.histories().iter().any(ready_without_tokens));
}
