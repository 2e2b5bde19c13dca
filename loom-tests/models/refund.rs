//! Refunded reservations: cancellations, and combined limits that roll back.

use std::time::Duration;

use super::*;
use crate::loom_tests::call::Reply;
use crate::loom_tests::subject::{limiter, limiters};

#[test]
fn cancel_against_reserve() {
    for algorithm in BUCKETS {
        for cancelled in [0, 1] {
            limiter(algorithm(3))
                .given([Acquire(1).at(0), Reserve(1).at(0), Reserve(1).at(0)])
                .thread([Cancel(cancelled).at(0)])
                .thread([Reserve(1).at(0), Reserve(2).at(0)])
                .then([Reserve(1).at(0)])
                .assert_guarantee(Exact);
        }
    }
}

#[test]
fn two_cancels_against_reserve_in_debt() {
    limiter(token_bucket(2))
        .given([Acquire(2).at(0), Reserve(2).at(0), Reserve(2).at(0)])
        .thread([Cancel(1).at(0), Cancel(0).at(0)])
        .thread([Reserve(2).at(0)])
        .then([Reserve(2).at(0)])
        .assert_guarantee(Exact);
}

#[test]
fn cancel_against_acquire() {
    for algorithm in ALL_FIVE {
        limiter(algorithm(3))
            .given([Reserve(2).at(0)])
            .thread([Cancel(0).at(0)])
            .thread([Acquire(1).at(0), Acquire(2).at(0)])
            .probe(0, until_recovered(0))
            .assert_guarantee(Exact);
    }
}

/// A bucket of two that is drained at 0, and a waiter who is due both tokens at 2 s.
fn with_a_waiter() -> Race {
    limiter(token_bucket(2)).given([Acquire(2).at(0), Wait(2).at(0)])
}

/// The waiter's tokens are refunded in full, unless a later reservation was made behind them.
#[test]
fn dropped_waiter_against_the_first_reservation() {
    let race = with_a_waiter().thread([Reserve(2).at(0)]).thread([StopWaiting.at(0)]);
    let after = |seconds| Reply::Reserved(Duration::from_secs(seconds));
    for history in race.then([Reserve(2).at(0)]).assert_guarantee(Exact) {
        let delays = [history.threads[0][0].reply, history.probed[0]];
        assert!([[2, 4].map(after), [4, 6].map(after)].contains(&delays), "{history:?}");
    }
}

#[test]
fn waiter_dropped_on_a_stale_reading_takes_nothing_from_a_later_grant() {
    let race = with_a_waiter().thread([StopWaiting.at(1_000)]).thread([Acquire(2).at(9_000)]);
    assert_ends(&race.probe(0, [9_000]).histories(), 1, 0);
}

/// Both limits had two tokens, and have lost exactly what was granted from them.
fn assert_only_grants_are_spent(histories: &[History]) {
    for history in histories {
        let left = [0, 1].map(|limit| {
            let spent =
                history.events().filter(|event| !event.reply.is_denied()).map(|event| match event
                    .call
                    .operation
                {
                    AcquireBoth(cost) => cost,
                    Acquire(cost) if event.call.target == limit => cost,
                    _ => 0,
                });
            Reply::Count(2 - spent.sum::<u64>())
        });
        assert_eq!(history.probed, left, "{history:?}");
    }
}

/// A call may be denied by tokens that are about to be rolled back, so this is not exact.
#[test]
fn rollback_against_acquire() {
    for algorithm in ALL_FIVE {
        for cost in [1, 2] {
            let race = limiters([algorithm(2), fixed(2)])
                .thread([AcquireBoth(1).at(0)])
                .thread([Acquire(2).at(0).on(1), Acquire(cost).at(0).on(0)]);
            assert_only_grants_are_spent(
                &race.probe(0, [0]).probe(1, [0]).assert_guarantee(NeverOver),
            );
        }
    }
}

/// Each may take its first limit and be denied by the other's, so both may be denied.
#[test]
fn two_combined_calls_in_opposite_orders() {
    let race = limiters([token_bucket(2), sliding(2)])
        .thread([AcquireBoth(2).at(0).on(0)])
        .thread([AcquireBoth(2).at(0).on(1)]);
    assert_only_grants_are_spent(&race.probe(0, [0]).probe(1, [0]).assert_guarantee(NeverOver));
}

#[test]
fn two_combined_calls_in_one_order_have_a_winner() {
    let race = limiters([token_bucket(2), sliding(2)])
        .thread([AcquireBoth(2).at(0)])
        .thread([AcquireBoth(2).at(0)]);
    assert_grants(&race.probe(0, [0]).probe(1, [0]).assert_guarantee(SameVerdicts), 1);
}

#[test]
fn late_rollback_takes_nothing_from_a_later_grant() {
    for algorithm in EACH_RULE {
        limiters([algorithm(2), fixed(2)])
            .thread([AcquireBoth(1).at(0)])
            .thread([Acquire(2).at(0).on(1), Acquire(2).at(4_000).on(0)])
            .probe(0, until_recovered(4_000))
            .assert_guarantee(NeverOver);
    }
}

#[test]
fn cancel_retried_after_failed_cas_removes_count_once() {
    limiter(sliding(4))
        .given([Reserve(1).at(0), Acquire(1).at(0), Acquire(1).at(1_000)])
        .thread([Cancel(0).at(1_000)])
        .thread([Acquire(1).at(1_000)])
        .probe(0, until_recovered(1_000))
        .assert_guarantee(Exact);
}
