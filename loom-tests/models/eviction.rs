//! A full table: evicting a key, or denying the new key, concurrently with other calls.

use super::*;
use crate::loom_tests::call::Reply;
use crate::loom_tests::shim::MATCHED_POSITION;
use crate::loom_tests::subject::{changeable_table, keyed, refusing};
use crate::{Reason, WhenFull};

/// Both slots of a limit of 4 are taken. Alice has spent one token, and Bob three.
fn full(table: Race) -> Race {
    table.given([Acquire(1).at(0).on(ALICE), Acquire(3).at(0).on(BOB)])
}

fn probe_all(race: Race) -> Race {
    [ALICE, BOB, CAROL].into_iter().fold(race, |race, key| race.probe(key, [0]))
}

/// What Alice, Bob and Carol have left is always one of `allowed`, and each of those happens.
#[track_caller]
fn assert_left(histories: &[History], allowed: &[[u64; 3]]) {
    let left = |history: &History| [ALICE, BOB, CAROL].map(|key| history.probed[key].count());
    let seen: std::collections::BTreeSet<_> = histories.iter().map(left).collect();
    assert_eq!(seen, allowed.iter().copied().collect(), "{histories:?}");
}

/// The charge either raises Alice's usage above Bob's, so that he is evicted, or inserts her again.
/// It is never applied to Carol.
#[test]
fn eviction_against_a_charge() {
    in_own_process(|| {
        for algorithm in EACH_RULE {
            let race = full(keyed(algorithm(4), 2))
                .thread([Acquire(2).at(0).on(CAROL)])
                .thread([Charge(3).at(0).on(ALICE)]);
            // In the last, Alice is inserted again while Carol's slot is not yet open, and so takes
            // Bob's.
            assert_left(&probe_all(race).histories(), &[[0, 4, 2], [1, 1, 4], [1, 4, 2]]);
        }
    });
}

#[test]
fn paused_charge_misses_an_evictor_in_the_same_state() {
    let race = full(keyed(fixed(4), 2))
        .thread([Acquire(1).at(0).on(ALICE)])
        .thread([Acquire(1).at(0).on(CAROL)]);
    // Carol is left with 2 only if Alice's call is charged to her.
    assert_left(&probe_all(race).histories(), &[[4, 1, 3], [3, 1, 4], [3, 4, 3]]);
}

#[test]
fn eviction_against_readers_of_both_keys() {
    for algorithm in EACH_RULE {
        let race = full(keyed(algorithm(4), 2))
            .thread([Acquire(2).at(0).on(CAROL)])
            .thread([Available.at(0).on(CAROL), Available.at(0).on(ALICE)]);
        assert_left(&probe_all(race).assert_guarantee(Exact), &[[4, 1, 2]]);
    }
}

#[test]
fn wrong_tag_match_does_not_expose_evicted_key() {
    for position in 0..2 {
        MATCHED_POSITION.set(Some(position));
        let race = full(keyed(token_bucket(4), 2))
            .thread([Acquire(2).at(0).on(CAROL)])
            .thread([Available.at(0).on(CAROL)]);
        assert_left(&probe_all(race).assert_guarantee(Exact), &[[4, 1, 2]]);
    }
}

#[test]
fn two_threads_that_evict_for_one_key_share_one_burst() {
    let race = full(keyed(token_bucket(4), 2))
        .without_stale_reads()
        .thread([Acquire(3).at(0).on(CAROL)])
        .thread([Acquire(3).at(0).on(CAROL)]);
    assert_ends(&race.probe(CAROL, [0]).assert_guarantee(Exact), 1, 1);
}

#[test]
fn two_keys_that_evict_are_charged_only_their_own_costs() {
    let race = full(keyed(token_bucket(4), 2))
        .thread([Acquire(4).at(0).on(CAROL)])
        .thread([Acquire(4).at(0).on(DAVE)]);
    let histories = probe_all(race).probe(DAVE, [0]).assert_guarantee(Exact);
    assert_grants(&histories, 2);
    assert_left(&histories, &[[4, 4, 0]]);
}

/// Alice's call seals her first segment, and may record it after Carol has her slot.
#[test]
fn late_record_does_not_expire_the_evictors_usage() {
    in_own_process(|| {
        let histories = keyed(sliding(4), 2)
            .without_stale_reads()
            .given([Acquire(1).at(0).on(ALICE), Charge(4).at(1_000).on(BOB)])
            .thread([Acquire(1).at(1_000).on(ALICE)])
            .thread([Charge(5).at(1_000).on(CAROL), Refund(1).at(1_000).on(CAROL)])
            .probe(CAROL, [1_000, 3_000, 4_000])
            .histories();
        for history in &histories {
            let left = [0, 1, 2].map(|probe| history.probed[probe].count());
            // Alice can be inserted again and evict Carol.
            assert!([[0, 0, 4], [4, 4, 4]].contains(&left), "{history:?}");
        }
        assert!(histories.iter().any(|history| history.probed[0].count() == 0));
    });
}

#[test]
fn eviction_against_a_change_of_policy() {
    in_own_process(|| {
        let race = full(changeable_table(token_bucket(4), WhenFull::Evict))
            .without_stale_reads()
            .thread([SetPolicy(fixed(6)).at(0)])
            .thread([Acquire(2).at(0).on(CAROL)]);
        let histories = probe_all(race).histories();
        assert_grants(&histories, 1);
        // Alice is evicted, whichever table Carol reaches and whichever keys have been migrated by
        // then.
        assert_left(&histories, &[[6, 3, 4]]);
    });
}

#[test]
fn refusing_table_evicts_nothing_in_a_change_of_policy() {
    let race = full(changeable_table(token_bucket(4), WhenFull::Refuse))
        .without_stale_reads()
        .thread([SetPolicy(fixed(6)).at(0)])
        .thread([Acquire(2).at(0).on(CAROL)]);
    let histories = probe_all(race).histories();
    assert_grants(&histories, 0);
    assert_left(&histories, &[[5, 3, 0]]);
}

/// Alice has recovered, so Carol gets her slot in whichever table she reaches.
#[test]
fn refusing_table_reuses_a_recovered_slot_in_a_change_of_policy() {
    let histories = full(changeable_table(token_bucket(4), WhenFull::Refuse))
        .without_stale_reads()
        .thread([SetPolicy(token_bucket(6)).at(500)])
        .thread([Acquire(2).at(500).on(CAROL)])
        .probe(CAROL, [500])
        .probe(BOB, [500])
        .assert_guarantee(SameVerdicts);
    assert_ends(&histories, 1, 4);
}

/// Alice has recovered by Carol's clock, and not by the one that copies her.
#[test]
fn copy_of_a_released_key_takes_no_other_keys_slot() {
    in_own_process(|| {
        let histories = changeable_table(token_bucket(4), WhenFull::Refuse)
            .without_stale_reads()
            .given([Acquire(3).at(0).on(BOB), Acquire(1).at(0).on(ALICE)])
            .thread([SetPolicy(token_bucket(6)).at(499)])
            .thread([Acquire(4).at(500).on(CAROL)])
            .probe(BOB, [500])
            .histories();
        assert!(histories.iter().all(|history| history.probed[0].count() <= 4), "{histories:?}");
    });
}

#[test]
fn two_keys_request_the_last_slot_of_a_refusing_table() {
    let histories = refusing(token_bucket(4))
        .given([Acquire(3).at(0).on(BOB)])
        .thread([Acquire(1).at(0).on(ALICE)])
        .thread([Acquire(2).at(0).on(CAROL)]);
    let histories = probe_all(histories).assert_guarantee(SameVerdicts);
    assert_left(&histories, &[[3, 1, 0], [0, 1, 2]]);
    for event in histories.iter().flat_map(History::events) {
        assert!(
            !matches!(event.reply, Reply::Denied(denied) if denied.reason() != Reason::TableFull)
        );
    }
}
