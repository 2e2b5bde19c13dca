//! One limit under each of the five algorithms.

use super::*;
use crate::loom_tests::subject::limiter;

type Model = fn(Algorithm);

/// Makes each model a test of all five algorithms, and lists them for `mutation`.
macro_rules! models {
    ($(fn $name:ident($algorithm:ident) $body:block)*) => {
        pub const MODELS: &[(&str, Model)] = &[$((stringify!($name), |$algorithm| $body)),*];
        $(
            #[test]
            fn $name() {
                for $algorithm in ALL_FIVE $body
            }
        )*
    };
}

models! {
    fn one_of_two_threads_gets_the_last_token(algorithm) {
        let race = limiter(algorithm(10))
            .given([Acquire(9).at(0)])
            .thread([Acquire(1).at(0)])
            .thread([Acquire(1).at(0)]);
        assert_grants(&race.probe(0, until_recovered(0)).assert_guarantee(Exact), 1);
    }

    fn mixed_costs(algorithm) {
        limiter(algorithm(6))
            .thread([Acquire(4).at(0), Acquire(1).at(0)])
            .thread([Acquire(3).at(0), Acquire(2).at(0)])
            .probe(0, until_recovered(0))
            .assert_guarantee(Exact);
    }

    fn taking_what_is_left_against_a_charge(algorithm) {
        limiter(algorithm(4))
            .thread([TakeUpTo(3).at(0), Acquire(1).at(0)])
            .thread([Charge(2).at(0), TakeUpTo(3).at(0)])
            .probe(0, until_recovered(0))
            .assert_guarantee(Exact);
    }

    fn a_refill_is_granted_once(algorithm) {
        let race = limiter(algorithm(1))
            .given([Acquire(1).at(0)])
            .thread([Acquire(1).at(3_000)])
            .thread([Acquire(1).at(3_000)]);
        assert_grants(&race.probe(0, until_recovered(3_000)).assert_guarantee(Exact), 1);
    }

    fn a_window_turns_between_two_callers(algorithm) {
        // A sliding window may count the earlier call in the segment that the later one opened.
        let guarantee = if algorithm(4) == sliding(4) { SameVerdicts } else { Exact };
        limiter(algorithm(4))
            .given([Acquire(2).at(1_000)])
            .thread([Acquire(1).at(1_999)])
            .thread([Acquire(2).at(2_000)])
            .probe(0, until_recovered(2_000))
            .assert_guarantee(guarantee);
    }

    fn readings_out_of_order(algorithm) {
        limiter(algorithm(2))
            .thread([Acquire(1).at(10_000), Acquire(1).at(5_000)])
            .thread([Acquire(1).at(5_000), Acquire(1).at(10_000)])
            .probe(0, until_recovered(10_000))
            .assert_guarantee(Exact);
    }

    fn a_stale_reading_causes_no_denial(algorithm) {
        // The limit refills fully between any two readings, so only a stale one could deny.
        let race = limiter(algorithm(1))
            .thread([Acquire(1).running(0, 3_000)])
            .thread([Acquire(1).running(0, 3_000), Acquire(1).running(0, 3_000)]);
        assert_grants(&race.probe(0, [6_000, 9_000, 12_000]).assert_guarantee(Exact), 3);
    }

    fn time_passes_during_the_race(algorithm) {
        limiter(algorithm(4))
            .given([Acquire(2).at(0)])
            .thread([Acquire(2).running(1_500, 500)])
            .thread([Acquire(2).running(1_500, 500)])
            .probe(0, until_recovered(3_000))
            .assert_guarantee(Exact);
    }

    fn refund_against_acquire(algorithm) {
        limiter(algorithm(4))
            .given([Acquire(3).at(0)])
            .thread([Refund(2).at(0), Refund(4).at(0)])
            .thread([Acquire(1).at(0), Acquire(2).at(0)])
            .probe(0, until_recovered(0))
            .assert_guarantee(Exact);
    }

    fn reset_against_acquire(algorithm) {
        limiter(algorithm(4))
            .given([Acquire(3).at(0)])
            .thread([Reset.at(0), Acquire(3).at(0)])
            .thread([Acquire(1).at(0), Acquire(1).at(0)])
            .probe(0, until_recovered(0))
            .assert_guarantee(Exact);
    }
}

#[test]
fn one_of_three_threads_gets_the_last_token() {
    in_own_process(|| {
        for algorithm in ALL_FIVE {
            let race = limiter(algorithm(10))
                .given([Acquire(9).at(0)])
                .thread([Acquire(1).at(0)])
                .thread([Acquire(1).at(0)])
                .thread([Acquire(1).at(0)]);
            assert_grants(&race.probe(0, until_recovered(0)).assert_guarantee(Exact), 1);
        }
    });
}

#[test]
fn readers_against_writers() {
    in_own_process(|| {
        for algorithm in ALL_FIVE {
            limiter(algorithm(4))
                .thread([Acquire(1).at(0)])
                .thread([Acquire(2).at(0)])
                .thread([Available.at(0), Peek(2).at(0)])
                .probe(0, [0])
                .assert_guarantee(Exact);
        }
    });
}
