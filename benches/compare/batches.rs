//! Keys that are decided in batches, beside governor, which takes them one by one.

use std::hash::RandomState;
use std::net::IpAddr;

use tidegate::Keyed;

use crate::keyed::{Fold, Key, NAMES, fill, governor, replay, table};
use crate::paired::Paired;
use crate::shared::{Driver, Expect, Load, plural};

const BATCH: usize = 64;

fn all_pass(table: &Keyed<IpAddr>, batch: &[IpAddr; BATCH]) -> bool {
    let mut admitted = 0;
    table.try_acquire_batch(batch.iter().map(|key| (key, 1)), |_, outcome| {
        admitted += usize::from(outcome.is_ok())
    });
    admitted == BATCH
}

fn one_by_one(check: impl Fn(&IpAddr) -> bool) -> impl Fn(&[IpAddr; BATCH]) -> bool {
    move |batch| batch.iter().all(&check)
}

pub fn run(paired: &mut Paired) {
    for (size, label) in [(3_000, "3k"), (1_000_000, "1M"), (10_000_000, "10M")] {
        let case =
            |traffic, threads| format!("64 addresses, {label}, {traffic}, {}", plural(threads));
        let loads = [1, 2].map(|threads| Load::on(threads, Expect::Admit));
        let is_selected = |traffic| {
            loads.iter().any(|load| paired.is_selected("batch", &case(traffic, load.threads)))
        };
        let (is_known_selected, is_new_selected) =
            (is_selected("known"), is_selected("all new") && size < 10_000_000);
        if !is_known_selected && !is_new_selected {
            continue;
        }
        let keys: Vec<_> = (0..size).map(IpAddr::nth).collect();
        let ours = || {
            let table = table(size);
            move |batch: &_| all_pass(&table, batch)
        };
        let peers =
            (|| one_by_one(governor::<_, RandomState>()), || one_by_one(governor::<_, Fold>()));
        let (batches, _) = keys.as_chunks::<BATCH>();
        for load in loads.into_iter().filter(|_| is_new_selected) {
            paired.measure(("batch", &case("all new", load.threads)), ("ns", 5), &NAMES, || {
                vec![
                    fill(load, size, batches, ours),
                    fill(load, size, batches, peers.0),
                    fill(load, size, batches, peers.1),
                ]
            });
        }
        if is_known_selected {
            let tables = (ours(), peers.0(), peers.1());
            assert!(
                batches.iter().all(|batch| tables.0(batch) && tables.1(batch) && tables.2(batch))
            );
            let mut rng = fastrand::Rng::with_seed(1);
            let known = &keys[..batches.len() * BATCH];
            let batch = |_| [(); BATCH].map(|()| known[rng.usize(..known.len())]);
            let requests: Vec<_> =
                (0..(size / 16).next_power_of_two().clamp(1 << 10, 1 << 16)).map(batch).collect();
            for load in loads {
                let contenders = vec![
                    replay(NAMES[0], load, &requests, &tables.0),
                    replay(NAMES[1], load, &requests, &tables.1),
                    replay(NAMES[2], load, &requests, &tables.2),
                ];
                paired.race("batch", &case("known", load.threads), contenders);
            }
        }
    }
}
