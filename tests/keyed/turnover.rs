//! Slots that are freed and used again.

use tidegate::{AnyPolicy, Rate, SlidingWindow, TokenBucket};

use crate::common::{drain, keyed, millis, policies, race, secs};

/// Keeps `max_keys` live while `total` one-off keys pass through.
fn churn(policy: AnyPolicy, max_keys: u64, total: u64) {
    let (table, clock) = keyed(policy, max_keys as usize);
    // A quarter of the keys arrive at each step, and are live for four steps.
    let (batch, step) = (max_keys / 4, millis(270));
    for first in (0..total).step_by(batch as usize) {
        let keys = |thread| (first + thread..first + batch).step_by(2);
        let own = |key: &u64| table.take_up_to(key, 9) == 3 && table.peek(key, 1).is_err();
        assert_eq!(race(2, |thread| keys(thread).filter(own).count() as u64), batch, "{policy:?}");
        clock.advance(step);
    }
    assert_eq!(table.occupancy().evicted, 0, "{policy:?}");
}

#[test]
fn every_key_has_its_own_state_after_many_turnovers() {
    let rate = Rate::per_second(3);
    let [token, _, _, fixed, sliding] = policies(rate);
    churn(token, 2_000, 100_000);
    for policy in [fixed, sliding, SlidingWindow::new(rate).segments(400).into()] {
        churn(policy, 2_000, 30_000);
    }
}

#[test]
#[ignore = "slow unless built with --release"]
fn ten_million_keys_churn() {
    for policy in policies(Rate::per_second(3)) {
        churn(policy, 1_000_000, 10_000_000);
    }
}

#[test]
fn drained_key_is_not_evicted_while_others_churn() {
    let (table, clock) = keyed(TokenBucket::new(Rate::new(1, secs(15))).burst(3), 8);
    table.try_acquire(&0, 3).unwrap();
    for key in 1..=16_000 {
        _ = table.try_acquire(&key, 1);
        clock.advance(millis(1));
    }
    assert_eq!(drain(|| table.try_acquire(&0, 1)), 1);
}
