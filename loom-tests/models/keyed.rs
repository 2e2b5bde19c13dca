//! The table: giving a key a slot, and reusing a slot.

use super::*;
use crate::loom_tests::subject::keyed;

/// Two slots, where Alice has spent one token and Bob is in debt.
fn full_table(policy: crate::AnyPolicy) -> Race {
    keyed(policy, 2).given([Acquire(1).at(0).on(ALICE), Charge(100).at(0).on(BOB)])
}

/// A thread that finds the other's slot claimed but not yet tagged takes the second slot.
#[test]
fn two_threads_inserting_one_key_share_one_burst() {
    in_own_process(|| {
        let race = keyed(token_bucket(3), 2).thread([Acquire(2).at(0)]).thread([Acquire(2).at(0)]);
        assert_grants(&race.probe(ALICE, [0]).assert_guarantee(Exact), 1);
    });
}

#[test]
fn two_keys_request_one_slot() {
    let race = keyed(token_bucket(3), 2)
        .thread([Acquire(2).at(0).on(ALICE)])
        .thread([Acquire(3).at(0).on(BOB)]);
    assert_grants(
        &race.probe(ALICE, [0]).probe(BOB, [0]).probe(CAROL, [0]).assert_guarantee(Exact),
        2,
    );
}

#[test]
fn two_threads_give_one_key_the_last_free_slot() {
    // The thread that finds that slot claimed has to evict Bob, so he is not probed.
    let race = keyed(token_bucket(3), 2)
        .without_stale_reads()
        .given([Acquire(1).at(0).on(BOB)])
        .thread([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)]);
    assert_grants(&race.probe(ALICE, [0]).assert_guarantee(Exact), 2);
}

#[test]
fn reader_against_an_insertion() {
    for algorithm in EACH_RULE {
        keyed(algorithm(3), 2)
            .thread([Acquire(2).at(0)])
            .thread([Available.at(0), Available.at(0)])
            .assert_guarantee(Exact);
    }
}

#[test]
fn reader_never_sees_the_previous_key_of_a_slot() {
    full_table(fixed(3))
        .thread([Reset.at(0).on(ALICE), Acquire(2).at(0).on(CAROL)])
        .thread([Available.at(0).on(CAROL)])
        .assert_guarantee(Exact);
}

#[test]
fn last_token_of_a_key_outside_its_home_group() {
    let race = keyed(token_bucket(2), 4)
        .given([ALICE, BOB, CAROL].map(|key| Acquire(1).at(0).on(key)))
        .thread([Acquire(1).at(0).on(CAROL)])
        .thread([Acquire(1).at(0).on(CAROL)]);
    assert_grants(&race.probe(CAROL, [0]).probe(DAVE, [0]).assert_guarantee(Exact), 1);
}

#[test]
fn slot_is_reused_while_its_old_key_is_charged() {
    for algorithm in EACH_RULE {
        let race = keyed(algorithm(3), 2)
            .given([Acquire(3).at(0).on(ALICE), Acquire(3).at(4_000).on(BOB)])
            .thread([Acquire(2).at(4_000).on(ALICE)])
            .thread([Acquire(1).at(4_000).on(CAROL)]);
        // Three keys are live in two slots, so the later of the two evicts the other, or else Bob
        // if the other's slot is not yet open. Neither is ever charged the other's cost.
        for history in race.probe(ALICE, [4_000]).probe(CAROL, [4_000]).histories() {
            let left = [0, 1].map(|key| history.probed[key].count());
            assert!(
                history.grants() == 2 && [[1, 3], [3, 2], [1, 2]].contains(&left),
                "{history:?}"
            );
        }
    }
}

#[test]
fn paused_charge_misses_a_new_owner_in_the_same_state() {
    keyed(fixed(3), 2)
        .given([Acquire(1).at(0).on(ALICE)])
        .thread([Acquire(2).at(0).on(ALICE)])
        .thread([Reset.at(0).on(ALICE), Acquire(1).at(0).on(CAROL)])
        .probe(ALICE, [0])
        .probe(CAROL, [0])
        .assert_guarantee(Exact);
}

#[test]
fn evicted_key_gains_nothing_from_a_stale_reading() {
    // Alice is full again at 2 s, when Carol takes her slot. Her reading is from before that.
    let race = full_table(token_bucket(2))
        .given([Acquire(1).at(0).on(ALICE)])
        .thread([Acquire(1).at(2_000).on(CAROL)])
        .thread([TakeUpTo(2).at(0).on(ALICE)]);
    assert_takes_at_most(race.then([TakeUpTo(2).at(2_000).on(ALICE)]), 2);
}

#[test]
fn reset_against_acquire() {
    for algorithm in EACH_RULE {
        full_table(algorithm(3))
            .thread([Reset.at(0), Acquire(2).at(0)])
            .thread([Acquire(2).at(0)])
            .probe(ALICE, [0])
            .assert_guarantee(Exact);
    }
}

#[test]
fn reset_against_an_insertion() {
    keyed(token_bucket(3), 2)
        .thread([Acquire(2).at(0)])
        .thread([Reset.at(0), Available.at(0)])
        .probe(ALICE, [0])
        .assert_guarantee(Exact);
}
