//! A change of policy while other threads decide.

use super::*;
use crate::loom_tests::subject::{changeable_keyed, changeable_limiter};

#[test]
fn change_against_acquire() {
    for (old, new) in EACH_RULE.into_iter().flat_map(|old| EACH_RULE.map(|new| (old, new))) {
        for limit in [3, 6] {
            changeable_limiter(old(4))
                .given([Acquire(1).at(0)])
                .thread([SetPolicy(new(limit)).at(0)])
                .thread([Acquire(2).at(0), Acquire(1).at(0)])
                .probe(0, until_recovered(0))
                .assert_guarantee(Exact);
        }
    }
}

#[test]
fn change_against_a_refund_and_a_reader() {
    for algorithm in EACH_RULE {
        changeable_limiter(algorithm(4))
            .given([Acquire(3).at(0)])
            .thread([SetPolicy(algorithm(6)).at(0)])
            .thread([Refund(2).at(0), Available.at(0)])
            .probe(0, until_recovered(0))
            .assert_guarantee(Exact);
    }
}

#[test]
fn caller_follows_two_changes() {
    changeable_limiter(token_bucket(4))
        .given([Acquire(3).at(0)])
        .thread([SetPolicy(fixed(5)).at(0), SetPolicy(token_bucket(6)).at(0)])
        .thread([Acquire(1).at(0)])
        .probe(0, [0])
        .assert_guarantee(Exact);
}

#[test]
fn change_against_a_closing_segment() {
    changeable_limiter(sliding(4))
        .given([Acquire(1).at(0), Acquire(1).at(1_000)])
        .thread([SetPolicy(sliding(6)).at(2_000)])
        .thread([Acquire(1).at(2_000)])
        .probe(0, until_recovered(2_000))
        .assert_guarantee(Exact);
}

#[test]
fn grant_during_a_change_does_not_take_the_expiry_of_a_cancelled_one() {
    changeable_limiter(sliding(4))
        .without_stale_reads()
        .given([Reserve(1).at(0), Acquire(1).at(0), Acquire(1).at(1_000), Reserve(1).at(1_000)])
        .given([Cancel(1).at(1_000)])
        .thread([SetPolicy(sliding(6)).at(1_000)])
        .thread([Cancel(0).at(1_000), Acquire(1).at(1_000)])
        .probe(0, until_recovered(1_000))
        .assert_guarantee(SameVerdicts);
}

#[test]
fn change_gives_a_stale_reading_no_second_refill() {
    for build in [changeable_limiter, changeable_keyed] {
        let histories = build(token_bucket(2))
            .given([Acquire(2).at(0)])
            .thread([SetPolicy(token_bucket(3)).at(2_000)])
            .thread([TakeUpTo(3).at(0)])
            .then([TakeUpTo(3).at(2_000)])
            .histories();
        for history in histories {
            let taken = history.threads[1][0].reply.count() + history.probed[0].count();
            assert_eq!(taken, 3, "{history:?}");
        }
    }
}

#[test]
fn table_changes_against_a_known_key() {
    for algorithm in EACH_RULE {
        changeable_keyed(algorithm(4))
            .given([Acquire(1).at(0)])
            .thread([SetPolicy(algorithm(6)).at(0)])
            .thread([Acquire(2).at(0), Available.at(0)])
            .probe(0, [0])
            .assert_guarantee(Exact);
    }
}

#[test]
fn table_changes_against_an_insertion() {
    for algorithm in EACH_RULE {
        changeable_keyed(algorithm(4))
            .thread([SetPolicy(algorithm(6)).at(0)])
            .thread([Acquire(3).at(0)])
            .probe(0, [0])
            .probe(1, [0])
            .assert_guarantee(Exact);
    }
}

#[test]
fn change_against_a_reset() {
    for (old, new) in [(token_bucket(4), fixed(6)), (sliding(4), token_bucket(6))] {
        for build in [changeable_limiter, changeable_keyed] {
            // At half a second the bucket holds a fraction of a token, which must go as well.
            let race = build(old)
                .given([Acquire(3).at(0)])
                .thread([SetPolicy(new).at(700)])
                .thread([Reset.at(700)]);
            assert_ends(&race.probe(0, [700]).histories(), 0, 6);
        }
    }
}

#[test]
fn change_loses_no_grant_when_ring_is_overwritten() {
    in_own_process(|| {
        // So large that each segment has a word of its own, which the next wrap-around soon reuses.
        const TOKEN: u64 = 1 << 32;
        let each_second = [0, 1_000, 2_000].map(|millis| Acquire(TOKEN).at(millis));
        let histories = changeable_limiter(sliding(4 * TOKEN))
            .given(each_second)
            .thread([SetPolicy(sliding(5 * TOKEN)).at(4_000)])
            .thread([Acquire(TOKEN).at(3_000), Acquire(TOKEN).at(4_000)])
            .probe(0, [4_000])
            .histories();
        for history in histories {
            // The grant at 2 s still counts at 4 s, and so do the racing ones.
            let counted = (1 + history.grants() as u64) * TOKEN;
            assert!(history.probed[0].count() <= 5 * TOKEN - counted, "{history:?}");
        }
    });
}
