//! Waiters, alone and combined, on a table that is full.

use std::sync::Arc;

use fastrand::Rng;
use tidegate::{AnyPolicy, Combined, Keyed, Rate, Reason, WhenFull};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::common::model::assert_never_over;
use crate::common::{bucket, millis, policies, secs};

type Table = Keyed<u64, AnyPolicy>;

/// A table whose every slot is held by a key that has spent its limit, and one of those keys.
fn full_table(policy: AnyPolicy, when_full: WhenFull) -> (Table, u64) {
    let table = Keyed::new(policy, 1).unwrap().when_full(when_full);
    (0..1_000).for_each(|key| table.charge(&key, policy.limit()));
    let holder = (0..1_000).find(|key| table.peek(key, 0).unwrap().remaining() == 0).unwrap();
    (table, holder)
}

#[tokio::test(start_paused = true)]
async fn two_new_keys_on_full_table_are_decided_by_deadline() {
    for policy in policies(Rate::per_hour(10)) {
        for when_full in [WhenFull::Evict, WhenFull::Refuse] {
            for has_one_free in [false, true] {
                let ((table, holder), since) = (full_table(policy, when_full), Instant::now());
                if has_one_free {
                    table.reset(&holder);
                }
                let both = Combined::new([table.claim(&5_000, 1), table.claim(&5_001, 1)]);
                let denial = both.acquire_within(millis(50)).await.err();
                let expected = (when_full == WhenFull::Refuse).then_some(Reason::TableFull);
                assert_eq!(denial.map(|denied| denied.reason()), expected, "{policy:?}");
                assert!(since.elapsed() <= millis(50));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_new_keys_with_one_free_slot_sleep_until_both_fit() {
    for policy in policies(Rate::per_minute(10)) {
        let ((table, holder), since) = (full_table(policy, WhenFull::Refuse), Instant::now());
        table.reset(&holder);
        let both = Combined::new([table.claim(&5_000, 1), table.claim(&5_001, 1)]);
        both.acquire().await.unwrap();
        assert!((secs(60)..secs(65)).contains(&since.elapsed()), "{policy:?}");
        assert_eq!([table.available(&5_000), table.available(&5_001)], [9, 9]);
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_notices_a_slot_that_another_key_has_freed() {
    let ((table, holder), since) =
        (full_table(bucket(1, 3_600).into(), WhenFull::Refuse), Instant::now());
    let table = Arc::new(table);
    let shared = Arc::clone(&table);
    tokio::spawn(async move {
        sleep(millis(2_500)).await;
        shared.reset(&holder);
    });
    table.acquire(&5_000, 1).await.unwrap();
    assert_eq!(since.elapsed(), secs(3));
}

/// Callers wait on random keys among `keys`, one or two at a time, for three seconds. Returns each
/// grant's key, time and cost, and how many calls were denied with `TableFull`.
async fn load(table: &Arc<Table>, seed: u64, keys: u64) -> (Vec<(u64, (u64, u64))>, usize) {
    let (end, mut callers) = (Instant::now() + secs(3), JoinSet::new());
    for caller in 0..60 {
        let (table, mut rng) = (Arc::clone(table), Rng::with_seed(100 * seed + caller));
        callers.spawn(async move {
            let (mut grants, mut without_slot) = (Vec::new(), 0);
            while Instant::now() < end {
                let (key, cost) = (rng.u64(..keys), rng.u64(1..=3));
                let named = &[key, (key + rng.u64(1..keys)) % keys][..rng.usize(1..=2)];
                let claims =
                    Combined::new(Vec::from_iter(named.iter().map(|k| table.claim(k, cost))));
                let (since, max_wait) = (Instant::now(), millis(rng.u64(..1_500)));
                match timeout(millis(rng.u64(..3_000)), claims.acquire_within(max_wait)).await {
                    Ok(Ok(_)) => {
                        grants
                            .extend(named.iter().map(|key| (*key, (table.now().as_nanos(), cost))));
                    }
                    Ok(Err(denied)) => {
                        without_slot += usize::from(denied.reason() == Reason::TableFull)
                    }
                    Err(_) => {}
                }
                assert!(since.elapsed() <= max_wait + millis(2), "{:?}", since.elapsed());
                sleep(millis(rng.u64(1..200))).await;
            }
            (grants, without_slot)
        });
    }
    let (grants, without_slot): (Vec<_>, Vec<usize>) = callers.join_all().await.into_iter().unzip();
    (grants.concat(), without_slot.into_iter().sum())
}

fn assert_each_key_within(policy: AnyPolicy, grants: &[(u64, (u64, u64))]) {
    for (key, _) in grants {
        let own = grants.iter().filter(|(other, _)| other == key).map(|(_, grant)| *grant);
        assert_never_over(policy, &Vec::from_iter(own));
    }
}

#[tokio::test(start_paused = true)]
async fn overload_with_waiters_leaves_no_state_behind() {
    for (seed, policy) in (0..).zip(policies(Rate::per_second(5)).repeat(2)) {
        for when_full in [WhenFull::Evict, WhenFull::Refuse] {
            let table = Arc::new(Keyed::new(policy, 4).unwrap().when_full(when_full));
            let (grants, without_slot) = load(&table, seed, 150).await;
            assert!(grants.len() > 30, "{} under {policy:?}", grants.len());
            if when_full == WhenFull::Refuse {
                assert_each_key_within(policy, &grants);
                assert!(table.occupancy().refused > 0 || without_slot > 0);
            } else {
                assert!(without_slot == 0 && table.occupancy().evicted > 0);
            }

            sleep(secs(3)).await;
            assert_eq!(table.occupancy().live_keys, 0, "{policy:?}");
            let (grants, without_slot) = load(&table, seed, 4).await;
            assert_each_key_within(policy, &grants);
            let delivered: u64 = grants.iter().map(|(_, (_, cost))| cost).sum();
            assert!(without_slot == 0 && delivered >= 40, "{delivered} under {policy:?}");

            // No waiter, reservation or held queue position is left behind.
            sleep(secs(3)).await;
            for key in 0..150 {
                table.acquire_within(&key, 5, millis(0)).await.unwrap();
                table.reset(&key);
            }
        }
    }
}
