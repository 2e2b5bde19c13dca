//! Keys outside their home group, and the counts that tell a search to go on to them.

use super::*;
use crate::loom_tests::subject::{SECOND_GROUP, keyed};

const ERIN: usize = SECOND_GROUP;

/// Two groups. The first is full: Alice recovers at 1 s, and Bob is in debt.
fn full_home() -> Race {
    keyed(token_bucket(2), 4).given([Acquire(1).at(0).on(ALICE), Charge(100).at(0).on(BOB)])
}

/// The first group stays full. Carol has spilled, and recovers at 2 s.
fn spilled() -> Race {
    full_home().given([Charge(100).at(0).on(ALICE), Acquire(2).at(0).on(CAROL)])
}

/// By one thread's clock the home group is full, and by the other's Alice's slot is free.
#[test]
fn key_spills_while_it_is_inserted_at_home() {
    in_own_process(|| {
        let histories = full_home()
            .thread([Acquire(2).at(999).on(CAROL)])
            .thread([Acquire(2).at(1_000).on(CAROL)])
            .histories();
        assert_grants(&histories, 1);
    });
}

#[test]
fn reader_against_a_key_that_spills() {
    let race = full_home()
        .thread([Acquire(2).at(0).on(CAROL)])
        .thread([Available.at(0).on(CAROL), Available.at(0).on(CAROL)]);
    assert_ends(&race.probe(CAROL, [0]).assert_guarantee(Exact), 1, 0);
}

#[test]
fn spilled_key_is_found_while_another_of_its_group_is_evicted() {
    let race = spilled()
        .given([Acquire(2).at(1_000).on(DAVE)])
        .thread([Acquire(1).at(2_000).on(ERIN)])
        .thread([Available.at(2_000).on(DAVE)]);
    assert_ends(&race.probe(DAVE, [2_000]).assert_guarantee(Exact), 1, 1);
}

/// Both change the first group's count: one up and one down.
#[test]
fn key_spills_while_another_of_its_group_is_evicted() {
    let histories = spilled()
        .without_stale_reads()
        .given([Acquire(1).at(0).on(ERIN + 1)])
        .thread([Acquire(1).at(2_000).on(ERIN)])
        .thread([Acquire(2).at(2_000).on(DAVE)])
        .probe(DAVE, [2_000])
        .histories();
    assert_ends(&histories, 2, 0);
}

/// Carol's search can end in her home group, so only the count shows that she was evicted.
#[test]
fn evicted_spill_gains_nothing_from_a_stale_reading() {
    in_own_process(|| {
        let race = spilled()
            .given([Charge(100).at(0).on(ERIN + 1)])
            .thread([Acquire(1).at(2_000).on(ERIN)])
            .thread([TakeUpTo(2).at(0).on(CAROL)]);
        assert_takes_at_most(race.then([TakeUpTo(2).at(2_000).on(CAROL)]), 2);
    });
}
