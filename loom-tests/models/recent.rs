//! A change of policy against a thread that holds the old store.
//!
//! The first racer also makes the calls that are `given`, so it alone starts out holding a store.

use std::sync::Arc;

use super::*;
use crate::loom_tests::explore::{explore, in_parallel};
use crate::loom_tests::subject::changeable_limiter;
use crate::sync::{AtomicU64, Ordering};
use crate::{Changeable, Limiter, ManualClock};

#[test]
fn held_store_is_changed_under_a_grant_and_a_reader() {
    for algorithm in EACH_RULE {
        changeable_limiter(algorithm(4))
            .given([Acquire(1).at(0)])
            .thread([Acquire(2).at(0), Available.at(0)])
            .thread([SetPolicy(algorithm(6)).at(0)])
            .probe(0, [0])
            .assert_guarantee(Exact);
    }
}

#[test]
fn held_store_is_changed_twice() {
    changeable_limiter(token_bucket(4))
        .given([Acquire(3).at(0)])
        .thread([Acquire(1).at(0)])
        .thread([SetPolicy(fixed(5)).at(0), SetPolicy(token_bucket(6)).at(0)])
        .probe(0, [0])
        .assert_guarantee(Exact);
}

#[test]
fn held_store_is_changed_while_its_segment_closes() {
    changeable_limiter(sliding(4))
        .without_stale_reads()
        .given([Acquire(1).at(0), Acquire(1).at(1_000)])
        .thread([Acquire(1).at(2_000)])
        .thread([SetPolicy(sliding(6)).at(2_000)])
        .probe(0, until_recovered(2_000))
        .assert_guarantee(Exact);
}

#[test]
fn held_store_is_changed_under_a_reset() {
    let race = changeable_limiter(token_bucket(4))
        .given([Acquire(3).at(0)])
        .thread([Reset.at(700)])
        .thread([SetPolicy(fixed(6)).at(700)]);
    assert_ends(&race.probe(0, [700]).histories(), 0, 6);
}

/// Reading the policy loads no head, so only the address can show that the store is stale.
#[test]
fn old_policy_is_never_reported_after_a_change_or_after_the_new_one() {
    let seen = explore(|| {
        let limiter = Limiter::with_clock(Changeable(fixed(4)), ManualClock::new()).unwrap();
        assert_eq!(limiter.policy(), fixed(4));
        let shared = Arc::new((limiter, AtomicU64::new(0)));
        let racer = move |index| {
            let (limiter, has_returned) = &*shared;
            if index == 1 {
                limiter.set_policy(fixed(6)).unwrap();
                has_returned.store(1, Ordering::Release);
                return [true; 3];
            }
            let is_new = || limiter.policy() == fixed(6);
            [has_returned.load(Ordering::Acquire) == 1, is_new(), is_new()]
        };
        in_parallel(2, racer)[0]
    });
    assert!(seen.iter().all(|steps| steps.is_sorted()), "{seen:?}");
    assert_eq!(seen.len(), 4, "{seen:?}");
}
