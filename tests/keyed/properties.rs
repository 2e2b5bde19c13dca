//! Tiny tables against a map of exact models.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tidegate::{AnyPolicy, Clock, Keyed, ManualClock, Rate, Reason, WhenFull};

use crate::common::model::Model;
use crate::common::oracle::{Oracle, advance_clock, random_model};
use crate::common::{keyed, policies};

#[test]
fn each_key_decides_as_its_own_exact_limiter() {
    for seed in 0..250 {
        let rng = &mut Rng::with_seed(seed);
        let ((fresh, lifetime), max_keys) = (random_model(rng), rng.usize(1..=24));
        let ((table, clock), mut models) = (keyed(fresh.policy, max_keys), BTreeMap::new());
        for _ in 0..400 {
            advance_clock(rng, &clock, fresh.policy, lifetime);
            let now = clock.now().as_nanos();
            let is_live = |model: &&Model| *model.spent(now).end() > 0;
            let (key, live) = (rng.u64(..60), models.values().filter(is_live).count());
            if live < max_keys || models.get(&key).filter(is_live).is_some() {
                let model = models.entry(key).or_insert_with(|| fresh.clone());
                let mut oracle = Oracle { subject: &(&table, key), model, clock: &clock, lifetime };
                (0..rng.u8(1..4)).for_each(|_| oracle.call(rng));
            }
        }
        assert_eq!(table.occupancy().evicted, 0, "seed {seed}");
    }
}

/// Runs during and after a flood. A key always either matches its own model exactly, or was
/// evicted, or was denied because the table is full; and `Occupancy` counts the last two.
#[test]
fn flooded_table_is_exact_again_as_soon_as_the_live_keys_fit() {
    const MAX_KEYS: usize = 12;
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let policy = policies(Rate::per_minute(rng.u64(2..40)))[seed as usize % 5];
        let when_full = [WhenFull::Evict, WhenFull::Refuse][seed as usize / 5 % 2];
        let (fresh, (table, clock)) = (Model::new(policy, 16), keyed(policy, MAX_KEYS));
        let (table, mut models) = (table.when_full(when_full), BTreeMap::<u64, Model>::new());
        let losses = || table.occupancy().evicted + table.occupancy().refused;
        for _ in 0..2 {
            let before = losses();
            for _ in 0..150 {
                clock.advance(Duration::from_micros(rng.u64(..3_000)));
                flood_once(rng, &table, &fresh, &mut models);
            }
            assert!(losses() > before, "seed {seed}: this was no flood");

            // Some of the flood's keys stay live, and keep the usage that they had in it.
            let now = clock.now().as_nanos();
            models.retain(|_, model| *model.spent(now).end() > 0);
            while models.len() > MAX_KEYS / 2 {
                table.reset(&models.pop_last().unwrap().0);
            }
            let keys: Vec<_> = models.keys().copied().chain((0..6).map(|_| rng.u64(..))).collect();
            let before = losses();
            for _ in 0..60 {
                clock.advance(Duration::from_millis(rng.u64(..500)));
                let key = keys[rng.usize(..keys.len())];
                let model = models.entry(key).or_insert_with(|| fresh.clone());
                Oracle { subject: &(&table, key), model, clock: &clock, lifetime: u64::MAX }
                    .call(rng);
            }
            assert_eq!(losses(), before, "seed {seed}");
        }
    }
}

/// One call by one of many keys. The models of evicted keys are dropped.
fn flood_once(
    rng: &mut Rng,
    table: &Keyed<u64, AnyPolicy, ManualClock>,
    fresh: &Model,
    models: &mut BTreeMap<u64, Model>,
) {
    let (now, limit, before) = (table.now().as_nanos(), fresh.policy.limit(), table.occupancy());
    let (key, cost) = (rng.u64(..120), rng.u64(1..=limit));
    let allowed = models.get(&key).unwrap_or(fresh).available(now);
    match table.try_acquire(&key, cost) {
        Ok(granted) => {
            assert!(allowed.contains(&(granted.remaining() + cost)));
            models.entry(key).or_insert_with(|| fresh.clone()).spend(now, cost);
        }
        Err(denied) if denied.reason() == Reason::TableFull => {
            assert!(*allowed.end() == limit && before.live_keys == 32);
        }
        Err(denied) => assert!(allowed.contains(&denied.remaining()) && denied.remaining() < cost),
    }
    let spent = |model: &Model| model.spent(now);
    let min_spent =
        models.iter().filter(|(other, _)| **other != key).map(|(_, model)| spent(model));
    let min_spent = min_spent.map(|spent| *spent.end()).filter(|spent| *spent > 0).min();
    let mut evicted = 0;
    models.retain(|key, model| {
        let is_kept =
            *spent(model).start() == 0 || model.available(now).contains(&table.available(key));
        if !is_kept {
            assert!(table.available(key) == limit && Some(*spent(model).start()) <= min_spent);
            evicted += 1;
        }
        is_kept
    });
    assert_eq!(table.occupancy().evicted - before.evicted, evicted);
}
