//! A clock that steps back, by a little or because it was wrong.

use std::time::Duration;

use tidegate::{AnyPolicy, Changeable, Keyed, ManualClock, Policy, Rate, Timestamp, WhenFull};

use crate::common::{DAY, YEAR, keyed, millis, policies, secs};

/// Gives every slot of a tiny table a new key, and frees it again.
fn turn_over<P: Policy>(table: &Keyed<u64, P, ManualClock>) {
    let keys = Vec::from_iter(1_000..1_032);
    keys.iter().for_each(|key| table.charge(key, 1));
    keys.iter().for_each(|key| table.reset(key));
}

/// Key 0 has spent all of its 4 at time zero, and was evicted at `then`.
fn create_table_after_eviction(
    policy: AnyPolicy,
    then: Duration,
) -> (Keyed<u64, AnyPolicy, ManualClock>, ManualClock) {
    let (table, clock) = keyed(policy, 4);
    table.try_acquire(&0, 4).unwrap();
    clock.set(then);
    turn_over(&table);
    (table, clock)
}

#[test]
fn evicted_key_gains_nothing_from_a_small_step_back() {
    for policy in policies(Rate::per_second(4)) {
        for step in [millis(1_100), secs(5)] {
            let (table, clock) = create_table_after_eviction(policy, step);
            clock.set(Duration::ZERO);
            let early = table.take_up_to(&0, 4);
            clock.set(step);
            assert_eq!(early + table.take_up_to(&0, 4), 4, "{policy:?}");
        }
    }
}

#[test]
fn evicted_key_gains_nothing_from_a_stale_reading_of_any_age() {
    for policy in policies(Rate::per_second(4)) {
        let (table, _) = create_table_after_eviction(policy, DAY);
        assert!(table.try_acquire_at(&0, 4, Timestamp::default()).is_ok());
        assert_eq!(table.available(&0), 0, "{policy:?}");
    }
}

/// How many of an hour's calls by a new key pass, at one a second.
fn count_admitted_in_an_hour<P: Policy>(
    table: &Keyed<u64, P, ManualClock>,
    clock: &ManualClock,
) -> usize {
    let passes = |_: &u64| {
        clock.advance(secs(1));
        table.try_acquire(&u64::MAX, 1).is_ok()
    };
    (0..3_600).filter(passes).count()
}

#[test]
fn corrected_clock_freezes_no_key_that_never_saw_the_wrong_time() {
    for policy in policies(Rate::per_second(10)) {
        // The smaller table is left full of keys from the future, so that one has to be evicted.
        for max_keys in [4, 1_000] {
            let (table, clock) = keyed(Changeable(policy), max_keys);
            for tick in 0..300 {
                clock.set(DAY + millis(100) * tick);
                (0..40).for_each(|key| _ = table.try_acquire(&u64::from(tick / 20 * 40 + key), 1));
            }
            table
                .set_policy(policies(Rate::per_second(11))[0])
                .and(table.set_policy(policy))
                .unwrap();
            clock.set(secs(30));
            assert_eq!(
                count_admitted_in_an_hour(&table, &clock),
                3_600,
                "{policy:?} in {max_keys}"
            );
        }
    }
}

#[test]
fn corrected_clock_holds_back_no_key_when_it_nears_the_wrong_time() {
    for policy in policies(Rate::per_second(4)) {
        let (table, clock) = create_table_after_eviction(policy, DAY);
        clock.set(DAY - secs(60));
        table.charge(&1, 1);
        clock.set(DAY - secs(4));
        table.try_acquire(&2, 4).unwrap();
        clock.advance(secs(2));
        assert_eq!(table.available(&2), 4, "{policy:?}");
    }
}

#[test]
fn sliding_key_expires_on_time_in_the_slot_of_one_from_the_future() {
    let (table, clock) = keyed(policies(Rate::per_second(10))[4], 4);
    for tick in 0..16 {
        clock.set(DAY + millis(63) * tick);
        (0..32).for_each(|key| table.charge(&key, 1));
    }
    for (now, cost) in [(0, 6), (500, 4), (1_100, 6)] {
        clock.set(millis(now));
        assert!(table.try_acquire(&99, cost).is_ok(), "at {now} ms");
    }
    assert_eq!((table.available(&99), table.occupancy().evicted), (0, 1));
}

#[test]
fn table_that_was_built_at_the_wrong_time_still_refills() {
    for policy in policies(Rate::per_second(10)) {
        let clock = ManualClock::new();
        clock.set(57 * YEAR + DAY);
        let table = Keyed::with_clock(policy, 100, clock.clone()).unwrap();
        clock.set(57 * YEAR);
        assert_eq!(count_admitted_in_an_hour(&table, &clock), 3_600, "{policy:?}");
    }
}

#[test]
fn keys_from_the_future_leave_the_table_exact_for_all_others() {
    for (limit, when_full) in
        [(1, WhenFull::Evict), (10, WhenFull::Evict), (1, WhenFull::Refuse), (10, WhenFull::Refuse)]
    {
        for policy in policies(Rate::per_minute(limit)) {
            let (table, clock) = keyed(policy, 200);
            let table = table.when_full(when_full);
            clock.set(DAY);
            for key in 1_000..3_000 {
                _ = table.try_acquire(&key, limit);
                clock.advance(millis(100));
            }
            clock.set(secs(3_600));
            assert_eq!(table.available(&0), limit);
            let admitted =
                |_| (0..100).filter(|key| table.try_acquire(key, 1).is_ok()).count() as u64;
            assert_eq!((0..20).map(admitted).sum::<u64>(), 100 * limit, "{when_full:?} {policy:?}");
        }
    }
}

#[test]
fn stale_reading_does_not_take_live_keys_for_ones_from_the_future() {
    let (table, clock) = keyed(policies(Rate::per_minute(5))[0], 4);
    let table = table.when_full(WhenFull::Refuse);
    clock.set(DAY);
    (0..32).for_each(|key| table.charge(&key, 1));
    assert!(table.try_acquire_at(&99, 1, Timestamp::default()).is_err());
    assert_eq!(table.occupancy().evicted, 0);
}

#[test]
fn reset_frees_a_key_that_spent_at_the_wrong_time() {
    for policy in policies(Rate::per_minute(10)) {
        let (table, clock) = keyed(policy, 4);
        for later in [0, 20] {
            clock.set(DAY + secs(later));
            table.charge(&0, 4);
        }
        clock.set(Duration::ZERO);
        table.reset(&0);
        assert_eq!(table.take_up_to(&0, 99), 10);
        clock.set(secs(65));
        assert_eq!(table.available(&0), 10, "{policy:?}");
    }
}
