//! More live keys than the table has slots for.

use std::ops::Range;
use std::time::Duration;

use tidegate::{AnyPolicy, Changeable, Keyed, ManualClock, Policy, Rate, Reason, WhenFull};

use crate::common::{DAY, bucket, drain, keyed, millis, policies, race, secs};

type Table<P = AnyPolicy> = Keyed<u64, P, ManualClock>;

/// Keys that no test uses for anything else.
const NEW_KEYS: u64 = 1 << 40;
/// With this `max_keys`, every key may use each of the table's 32 slots.
const TINY: usize = 4;
const TINY_SLOTS: u64 = 32;

fn refusing<P: Policy>(policy: P, max_keys: usize) -> (Table<P>, ManualClock) {
    let (table, clock) = keyed(policy, max_keys);
    (table.when_full(WhenFull::Refuse), clock)
}

/// How many of the one-off keys are denied.
fn flood<P: Policy>(table: &Table<P>, keys: Range<u64>) -> usize {
    keys.filter(|key| table.try_acquire(&(NEW_KEYS + key), 1).is_err()).count()
}

#[test]
fn spike_denies_nobody_during_or_after() {
    // A hundredth of the scale: 200 keys a second for 1,000, and a spike of 5,000 a second.
    for policy in policies(Rate::per_minute(100)) {
        let ((table, clock), mut next) = (keyed(policy, 1_000), 0);
        for tick in 0..1_200 {
            let count = if (50..70).contains(&tick) { 500 } else { 20 };
            assert_eq!(flood(&table, next..next + count), 0, "{policy:?}");
            next += count;
            clock.advance(millis(100));
        }
        assert!(table.occupancy().evicted > 0, "{policy:?}");
    }
}

#[test]
fn flood_of_random_names_neither_locks_out_nor_unlocks_keys() {
    for policy in policies(Rate::new(5, secs(15 * 60))) {
        let (table, clock) = keyed(policy, 2_000);
        (0..400).for_each(|key| table.charge(&key, 5));
        for round in 0..20 {
            assert_eq!(flood(&table, round * 1_000..(round + 1) * 1_000), 0, "{policy:?}");
            // More are locked out in the middle of the flood.
            (0..20).for_each(|key| table.charge(&(400 + round * 20 + key), 5));
            clock.advance(secs(4));
        }
        assert!((0..800).all(|key| table.available(&key) == 0), "{policy:?}");
        assert!((800..1_000).all(|key| drain(|| table.try_acquire(&key, 1)) == 5), "{policy:?}");
    }
}

#[test]
fn key_that_has_used_least_is_the_one_evicted() {
    for policy in policies(Rate::per_hour(100)) {
        let (table, _) = keyed(policy, TINY);
        let cost = |key: u64| 2 + key * 7 % TINY_SLOTS;
        (0..TINY_SLOTS).for_each(|key| table.charge(&key, cost(key)));
        for new_key in 1..=TINY_SLOTS {
            table.charge(&(NEW_KEYS + new_key), 100);
            for key in 0..TINY_SLOTS {
                let kept = if cost(key) < 2 + new_key { 0 } else { cost(key) };
                assert_eq!(table.available(&key), 100 - kept, "{policy:?}");
            }
            assert_eq!(table.occupancy().evicted, new_key);
        }
    }
}

#[test]
fn among_equals_the_oldest_is_evicted() {
    for policy in policies(Rate::per_hour(5)) {
        let (table, clock) = keyed(policy, TINY);
        for key in 0..2_000u64 {
            clock.advance(Duration::from_micros(5));
            table.charge(&key, 1);
            // A window only orders keys that were inserted after the first eviction.
            let mut recent = key.saturating_sub(TINY_SLOTS - 1).max(TINY_SLOTS + 1)..=key;
            assert!(recent.all(|key| table.available(&key) == 4), "{key} under {policy:?}");
        }
    }
}

#[test]
fn debt_is_isolated_per_key() {
    for policy in policies(Rate::per_minute(10)) {
        let (table, clock) = keyed(policy, 100);
        flood(&table, 0..1_000);
        table.charge(&0, 1_000_000);
        assert!((1..1_000).all(|key| table.available(&key) == 10), "{policy:?}");
        table.reset(&0);
        clock.advance(DAY);
        assert!((0..1_000).all(|key| drain(|| table.try_acquire(&key, 1)) == 10), "{policy:?}");
    }
}

#[test]
fn new_key_does_not_expire_on_the_evicted_keys_times() {
    let sliding = policies(Rate::per_second(10))[4];
    let (table, clock) = keyed(sliding, TINY);
    for now in [0, 300, 600] {
        clock.set(millis(now));
        (0..TINY_SLOTS).for_each(|key| table.charge(&key, 3));
    }
    clock.set(millis(900));
    table.charge(&NEW_KEYS, 10);
    for (now, available) in [(1_100, 0), (1_400, 0), (1_899, 0), (2_000, 10)] {
        clock.set(millis(now));
        assert_eq!(table.available(&NEW_KEYS), available, "at {now} ms");
    }
}

#[test]
fn cancel_after_eviction_does_not_refund_reinserted_key() {
    for policy in policies(Rate::per_hour(10)) {
        let (table, _) = keyed(policy, TINY);
        let reservation = table.reserve(&0, 2, Duration::ZERO).unwrap();
        (1..=TINY_SLOTS).for_each(|key| table.charge(&key, 5));
        table.try_acquire(&0, 10).unwrap();
        reservation.cancel();
        assert_eq!(table.available(&0), 0, "{policy:?}");
    }
}

#[test]
fn refusing_table_evicts_nothing_and_reports_wait_for_free_slot() {
    for policy in policies(Rate::per_minute(5)) {
        let (table, clock) = refusing(policy, TINY);
        for key in 0..TINY_SLOTS {
            clock.advance(millis(300));
            table.try_acquire(&key, 1).unwrap();
        }
        let denied = table.try_acquire(&NEW_KEYS, 1).unwrap_err();
        assert_eq!(
            (denied.reason(), denied.limit(), denied.remaining()),
            (Reason::TableFull, 5, 0)
        );
        assert_eq!((table.peek(&NEW_KEYS, 1), table.available(&NEW_KEYS)), (Err(denied), 0));
        assert_eq!(table.take_up_to(&NEW_KEYS, 1), 0);
        assert_eq!(table.reserve(&NEW_KEYS, 1, Duration::MAX).unwrap_err(), denied);
        assert_eq!(table.try_acquire(&NEW_KEYS, 6).unwrap_err().reason(), Reason::TooLarge);
        assert!(table.try_acquire(&NEW_KEYS, 0).is_ok() && table.peek(&NEW_KEYS, 0).is_ok());
        assert!((0..TINY_SLOTS).all(|key| table.available(&key) == 4), "{policy:?}");
        assert_eq!((table.occupancy().evicted, table.occupancy().refused), (0, 3));

        clock.advance(denied.retry_after().unwrap() - Duration::from_micros(2));
        assert!(table.try_acquire(&NEW_KEYS, 1).is_err(), "{policy:?}");
        clock.advance(Duration::from_micros(2));
        assert!(table.try_acquire(&NEW_KEYS, 1).is_ok(), "{policy:?}");
    }
}

#[test]
fn waiter_outlasts_a_full_table() {
    let (table, _) = refusing(bucket(1, 5), TINY);
    (0..TINY_SLOTS).for_each(|key| table.charge(&key, 2));
    let denied = table.acquire_blocking_within(&NEW_KEYS, 1, secs(1)).unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::TableFull, Some(secs(2))));
    table.acquire_blocking(&NEW_KEYS, 1).unwrap();
    assert_eq!(table.now(), secs(2).into());
}

#[test]
fn threads_that_race_into_a_full_table_get_one_burst_for_a_key() {
    for policy in policies(Rate::per_second(5)) {
        let (table, _) = keyed(policy, 1_000);
        flood(&table, 0..5_000);
        let granted = race(3, |_| (0..300).map(|key| drain(|| table.try_acquire(&key, 5))).sum());
        assert_eq!(granted, 300, "{policy:?}");
    }
}

#[test]
fn change_of_policy_keeps_every_key_of_a_full_table() {
    let many_segments = tidegate::SlidingWindow::new(Rate::per_hour(9)).segments(400).into();
    for when_full in [WhenFull::Evict, WhenFull::Refuse] {
        let table = keyed(Changeable(AnyPolicy::from(bucket(0, 9))), 200).0.when_full(when_full);
        (0..5_000).for_each(|key| table.charge(&key, 1 + key % 9));
        let usage = || (0..5_000).map(|key| table.available(&key)).collect::<Vec<_>>();
        let before = (usage(), table.occupancy());
        for policy in policies(Rate::per_hour(9)).into_iter().chain([many_segments]) {
            table.set_policy(policy).unwrap();
            assert!((usage(), table.occupancy()) == before, "{when_full:?} {policy:?}");
        }
    }
}

#[test]
fn flood_during_changes_makes_a_refusing_table_evict_nothing() {
    let (table, _) = refusing(Changeable(bucket(0, 5)), 2_000);
    let held: Vec<_> = (0..3_300).filter(|key| table.try_acquire(key, 4).is_ok()).collect();
    race(3, |thread| {
        for round in 0..20 {
            match thread {
                0 => table.set_policy(bucket(0, 6 + round)).unwrap(),
                _ => {
                    _ = flood(&table, (thread * 20 + round) << 12..(thread * 20 + round + 1) << 12)
                }
            }
        }
        0
    });
    assert!(held.iter().all(|key| table.available(key) == 25 - 4));
    assert_eq!(table.occupancy().evicted, 0);
}
