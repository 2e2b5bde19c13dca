//! Processes whose default plans differ, as in the middle of a rollout.

use tidegate::{FixedWindow, Rate};

use crate::block_on;
use crate::common::{bucket, millis, policies, secs};
use crate::simulated::Simulated;
use crate::support::{
    count_admitted, daily_plan, expect_denial, plan, remaining, tokens, try_acquire,
};

#[test]
fn adding_or_removing_a_limit_moves_no_usage() {
    let simulated = Simulated::start();
    let old = simulated.reset_and_open(plan("tokens: 100000/day"));
    let new = simulated.join(plan("requests: 1/s; tokens: 100000/day"));
    try_acquire(&old, "key", 50_000).unwrap();
    assert_eq!(remaining(&new, "key"), [1, 50_000]);
    block_on(new.try_acquire("key", [("tokens", 49_999)])).unwrap();
    assert_eq!((count_admitted(&old, "key", 5), remaining(&new, "key")), (1, vec![0, 0]));
}

#[test]
fn any_policy_inherits_the_usage_of_any_other() {
    let simulated = Simulated::start();
    for old in policies(Rate::per_hour(20)) {
        for new in [policies(Rate::per_hour(30)), policies(Rate::per_day(30))].concat() {
            let (before, after) =
                (simulated.reset_and_open(tokens(old)), simulated.join(tokens(new)));
            try_acquire(&before, "key", 15).unwrap();
            assert_eq!(try_acquire(&after, "key", 1).unwrap().remaining(), 14);
            assert_eq!(remaining(&before, "key"), [4], "{old:?} {new:?}");
        }
    }
}

#[test]
fn mixed_processes_keep_to_the_looser_limit_or_across_kinds_to_the_sum() {
    const KINDS: [&str; 5] = ["bucket", "bucket", "bucket", "fixed", "sliding"];
    let simulated = Simulated::start();
    for (tight_kind, tight) in KINDS.into_iter().zip(policies(Rate::per_second(4))) {
        for (loose_kind, loose) in KINDS.into_iter().zip(policies(Rate::per_second(8))) {
            let instances =
                [simulated.reset_and_open(tokens(tight)), simulated.join(tokens(loose))];
            let mut count = 0;
            for turn in 0..200 {
                simulated.clock.set(millis(25 * turn));
                count += count_admitted(&instances[turn as usize % 2], "key", 1);
            }
            let max_count = if tight_kind == loose_kind { 8 } else { 8 + 4 } * (1 + 5);
            assert!((4 * 5..=max_count).contains(&count), "{count}: {tight:?} {loose:?}");
        }
    }
}

#[test]
fn a_short_limit_gives_a_long_one_no_fresh_burst_and_is_not_held_up_by_it() {
    let simulated = Simulated::start();
    for short in policies(Rate::per_second(1)) {
        for long in policies(Rate::per_day(20)) {
            let (short, long) =
                (simulated.reset_and_open(tokens(short)), simulated.join(tokens(long)));
            try_acquire(&long, "key", 20).unwrap();
            expect_denial(&short, "key", 1);
            for at in [30, 60, 90] {
                simulated.clock.set(secs(at));
                try_acquire(&short, "key", 1).unwrap();
                assert_eq!(expect_denial(&long, "key", 1).remaining(), 0);
            }
        }
    }
}

#[test]
fn a_limit_that_some_processes_lack_keeps_its_usage() {
    let simulated = Simulated::start();
    let with =
        simulated.reset_and_open(plan("10/s").limit("day", FixedWindow::new(Rate::per_day(100))));
    block_on(with.try_acquire("key", [("day", 90)])).unwrap();
    assert_eq!(try_acquire(&simulated.join(plan("10/s")), "key", 1).unwrap().remaining(), 8);
    simulated.clock.set(secs(3_600));
    assert_eq!(remaining(&with, "key"), [10, 10]);
}

#[test]
fn a_denied_key_recovers_at_the_new_rate() {
    let simulated = Simulated::start();
    try_acquire(&simulated.reset_and_open(tokens(bucket(10, 10))), "key", 10).unwrap();
    let slower = simulated.join(daily_plan(10));
    for at in [millis(0), secs(3_600)] {
        simulated.clock.set(at);
        assert_eq!(expect_denial(&slower, "key", 1).remaining(), 0);
    }
    try_acquire(&simulated.reset_and_open(tokens(bucket(0, 1))), "key", 1).unwrap();
    let faster = simulated.join(tokens(bucket(10, 1)));
    assert_eq!(expect_denial(&faster, "key", 1).retry_after(), Some(millis(100)));
    simulated.clock.set(millis(100));
    try_acquire(&faster, "key", 1).unwrap();
}
