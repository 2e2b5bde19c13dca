//! The sliding window's head and ring: sealing, recording and removing counts, in both layouts.

use super::*;
use crate::algorithm::Epoch;
use crate::loom_tests::subject::limiter;
use crate::state::Compile;

/// A token this large leaves the head too few bits for a whole segment number.
const WIDE_TOKEN: u64 = 1 << 29;

/// Runs a model on a window of four tokens, once in each layout.
fn in_both_layouts(model: impl Fn(Race, u64)) {
    for (token, layout) in [(1, "wide: false"), (WIDE_TOKEN, "wide: true")] {
        let policy = sliding(4 * token);
        assert!(format!("{:?}", policy.compile(Epoch::default())).contains(layout));
        model(limiter(policy), token);
    }
}

#[test]
fn two_threads_close_one_segment() {
    in_both_layouts(|window, token| {
        let race = window
            .given([Acquire(2 * token).at(0), Acquire(token).at(1_000)])
            .thread([Acquire(2 * token).at(3_000)])
            .thread([Acquire(2 * token).at(3_000)]);
        assert_grants(&race.probe(0, until_recovered(3_000)).assert_guarantee(Exact), 1);
    });
}

#[test]
fn two_threads_move_to_different_segments() {
    in_both_layouts(|window, token| {
        window
            .given([Acquire(token).at(0), Acquire(token).at(1_000)])
            .thread([Acquire(token).at(2_000)])
            .thread([Acquire(token).at(3_000)])
            .probe(0, until_recovered(3_000))
            .assert_guarantee(Exact);
    });
}

#[test]
fn late_record_after_ring_wraps() {
    // Segment 48 overwrites segment 0 in the ring.
    limiter(sliding(4))
        .given([Acquire(1).at(0)])
        .thread([Acquire(1).at(1_000)])
        .thread([Acquire(2).at(48_000), Acquire(1).at(49_000)])
        .probe(0, until_recovered(49_000))
        .assert_guarantee(SameVerdicts);
}

#[test]
fn reader_against_a_closing_segment() {
    in_both_layouts(|window, token| {
        window
            .given([Acquire(2 * token).at(0), Acquire(token).at(1_000)])
            .thread([Acquire(2 * token).at(3_000)])
            .thread([Available.at(3_000), Peek(4 * token).at(3_000)])
            .assert_guarantee(Exact);
    });
}

#[test]
fn reader_of_overwritten_ring_sees_no_extra_tokens() {
    in_both_layouts(|window, token| {
        window
            .given([Acquire(token).at(0), Acquire(token).at(2_000)])
            .thread([Acquire(token).at(3_000), Acquire(token).at(4_000)])
            .thread([Available.at(3_000)])
            .assert_guarantee(SameVerdicts);
    });
}

#[test]
fn refund_from_a_closed_segment_against_acquire() {
    in_both_layouts(|window, token| {
        window
            .given([Acquire(2 * token).at(0), Acquire(token).at(1_000)])
            .thread([Refund(2 * token).at(1_000)])
            .thread([Acquire(token).at(1_000)])
            .probe(0, until_recovered(1_000))
            .assert_guarantee(SameVerdicts);
    });
}

#[test]
fn two_refunds_remove_from_one_segment() {
    in_both_layouts(|window, token| {
        window
            .given([Acquire(3 * token).at(0), Acquire(token).at(1_000), Refund(token).at(1_000)])
            .thread([Refund(token).at(1_000)])
            .thread([Refund(token).at(1_000)])
            .probe(0, until_recovered(1_000))
            .assert_guarantee(SameVerdicts);
    });
}

#[test]
fn refund_does_not_expire_count_twice() {
    in_own_process(|| {
        limiter(sliding(4))
            .given([Acquire(2).at(0), Acquire(1).at(2_000)])
            .thread([Refund(2).at(2_000)])
            .thread([Acquire(3).at(3_000)])
            .probe(0, until_recovered(3_000))
            .assert_guarantee(NeverOver);
    });
}

#[test]
fn cancel_never_takes_a_later_grant() {
    in_own_process(|| {
        in_both_layouts(|window, token| {
            window
                .given([Reserve(token).at(0), Acquire(token).at(1_000)])
                .thread([Cancel(0).at(1_000)])
                .thread([Acquire(token).at(2_000)])
                .probe(0, until_recovered(2_000))
                .assert_guarantee(SameVerdicts);
        });
    });
}

#[test]
fn cancel_against_the_expiry_of_its_segment() {
    in_both_layouts(|window, token| {
        window
            .given([Reserve(token).at(0), Acquire(token).at(2_000)])
            .thread([Cancel(0).at(2_000)])
            .thread([Acquire(token).at(3_000)])
            .probe(0, until_recovered(3_000))
            .assert_guarantee(SameVerdicts);
    });
}

#[test]
fn old_usage_stays_expired_when_segment_index_wraps() {
    let (token, wrap_millis) = (WIDE_TOKEN, 1_000 << 25);
    let race = limiter(sliding(4 * token))
        .given([Acquire(4 * token).at(0)])
        .thread([Acquire(token).at(wrap_millis)])
        .thread([Acquire(token).at(wrap_millis)]);
    assert_grants(&race.probe(0, until_recovered(wrap_millis)).assert_guarantee(Exact), 2);
}
