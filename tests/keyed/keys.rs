//! Keys, their lookup, and the table's settings.

use std::net::IpAddr;

use tidegate::{Keyed, ManualClock, Rate};

use crate::common::{bucket, drain, keyed, millis, policies, race, secs};

#[test]
fn keys_are_looked_up_by_their_borrowed_form() {
    let policy = bucket(0, 2);
    let names = Keyed::<String, _>::new(policy, 10).unwrap();
    names.try_acquire("alice", 1).unwrap();
    names.try_acquire(&"alice".to_owned(), 1).unwrap();
    assert_eq!(["alice", "alicf", ""].map(|name| names.available(name)), [0, 2, 2]);

    let addresses = Keyed::<IpAddr>::new(policy, 10).unwrap();
    addresses.charge(&IpAddr::from([192, 0, 2, 1]), 2);
    assert_eq!([1, 2].map(|host| addresses.available(&IpAddr::from([192, 0, 2, host]))), [0, 2]);
}

#[test]
fn calls_that_spend_nothing_store_nothing() {
    for policy in policies(Rate::per_second(3)) {
        let (table, _) = keyed(policy, 8);
        for key in &Vec::from_iter(0..200) {
            table.refund(key, 5);
            table.reset(key);
            table.charge(key, 0);
            assert!(table.peek(key, 3).is_ok() && table.try_acquire(key, 0).is_ok());
            assert!(table.try_acquire(key, 4).is_err());
            assert_eq!(table.available(key), 3);
        }
        assert_eq!((table.occupancy().live_keys, table.occupancy().evicted), (0, 0));
    }
}

#[test]
fn occupancy_counts_the_keys_that_have_not_recovered() {
    for policy in policies(Rate::per_second(3)) {
        let (table, clock) = keyed(policy, 500);
        clock.set(millis(10_050));
        (0..300).for_each(|key| table.charge(&key, 1));
        (0..100).for_each(|key| table.reset(&key));
        assert_eq!((table.occupancy().live_keys, table.occupancy().max_keys), (200, 500));
        while table.available(&299) < 3 {
            assert_eq!(table.occupancy().live_keys, 200, "{policy:?}");
            clock.advance(millis(20));
        }
        assert_eq!(table.occupancy().live_keys, 0);
    }
}

#[test]
fn threads_that_race_to_insert_a_key_get_one_burst_between_them() {
    for policy in policies(Rate::per_second(3)) {
        let (table, clock) = keyed(policy, 2_000);
        for round in 0..3 {
            let keys = round * 2_000..(round + 1) * 2_000;
            let granted =
                race(4, |_| keys.clone().map(|key| drain(|| table.try_acquire(&key, 1))).sum());
            assert_eq!(granted, 3 * 2_000, "{policy:?}");
            clock.advance(secs(2));
        }
    }
}

#[test]
fn bad_table_is_an_error_that_names_the_setting() {
    let message = |policy, max_keys| {
        Keyed::<u64, _, _>::with_clock(policy, max_keys, ManualClock::new())
            .unwrap_err()
            .to_string()
    };
    assert!(
        message(bucket(1, 5).initial(4), 10).starts_with("initial is 4, but must be at least 5")
    );
    assert!(message(bucket(1, 5), 0).starts_with("max_keys is 0, but must be at least 1"));
    for max_keys in [usize::MAX, usize::MAX / 101, usize::MAX / 1_000] {
        let expected = format!("max_keys is {max_keys}, but must be at most ");
        assert!(message(bucket(1, 5), max_keys).starts_with(&expected));
    }
}

#[test]
fn batch_decides_as_one_call_after_another() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for policy in policies(Rate::per_second(9)) {
        // The larger table is prefetched, and the smaller is not.
        let [(batched, batch_clock), (single, clock)] =
            [50_000, 100].map(|keys| keyed(policy, keys));
        for len in [0, 1, 31, 32, 33, 64, 500] {
            let requests: Vec<_> = (0..len).map(|_| (rng.u64(..60), rng.u64(..11))).collect();
            let expected = requests.iter().map(|(key, cost)| single.try_acquire(key, *cost));
            let mut outcomes = Vec::new();
            let batch = requests.iter().map(|(key, cost)| (key, *cost));
            batched.try_acquire_batch(batch, |index, outcome| outcomes.push((index, outcome)));
            assert_eq!(outcomes, Vec::from_iter(expected.enumerate()), "{policy:?}");
            [&batch_clock, &clock].iter().for_each(|clock| clock.advance(millis(300)));
        }
    }
}
