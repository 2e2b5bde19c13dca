//! A table that grows into its main tier, and keys that come down from there again.

use std::panic;

use super::*;
use crate::loom_tests::shim::{SAMPLES_UPDATES, TORN};
use crate::loom_tests::subject::keyed;

/// The lower tier is full, and the main one not yet active. Alice's slot is idle from 2 s on.
fn fill_lower_tier() -> Race {
    keyed(token_bucket(2), 3).given([Acquire(1).at(0).on(ALICE), Charge(100).at(0).on(BOB)])
}

/// By the first thread's clock the table has to grow. By the other's, Alice's slot is idle.
fn race_growth_against_an_insertion() {
    fill_lower_tier()
        .without_stale_reads()
        .thread([Acquire(2).at(1_999).on(CAROL)])
        .thread([Acquire(2).at(2_000).on(CAROL)])
        .check_each(|history| assert_eq!(history.grants(), 1, "{history:?}"));
}

#[test]
fn growth_against_an_insertion_of_the_same_key() {
    in_own_process(race_growth_against_an_insertion);
}

#[test]
fn a_torn_cas_fails_the_model_of_growth() {
    TORN.set(true);
    assert!(panic::catch_unwind(race_growth_against_an_insertion).is_err());
}

#[test]
fn a_reader_against_growth() {
    let race = fill_lower_tier()
        .thread([Acquire(2).at(0).on(CAROL)])
        .thread([Available.at(0).on(CAROL), Available.at(0).on(CAROL)]);
    assert_ends(&race.probe(CAROL, [0]).assert_guarantee(Exact), 1, 0);
}

/// The first call, which has nothing to write, moves Carol down to the lower tier if she has recovered.
#[test]
fn a_key_comes_down_against_its_own_call() {
    SAMPLES_UPDATES.set(true);
    let race = keyed(token_bucket(2), 3)
        .without_stale_reads()
        .given([ALICE, BOB, CAROL].map(|key| Acquire(1).at(0).on(key)))
        .thread([Acquire(0).at(2_000).on(CAROL)])
        .thread([Charge(4).at(1_000).on(CAROL)]);
    assert_ends(&race.probe(CAROL, [2_000]).histories(), 1, 0);
}
