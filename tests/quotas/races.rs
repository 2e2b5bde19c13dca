//! Many threads on one key, while its plan changes and other keys flood the table.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use fastrand::Rng;
use tidegate::{Ban, Plan, Quotas, Rate, Reason};

use crate::common::{policies, secs};
use crate::{now, quotas, remaining};

const THREADS: u64 = 8;

fn run_threads(run: impl Fn(Rng) + Sync) {
    thread::scope(|scope| {
        let run = &run;
        (0..THREADS).for_each(|seed| _ = scope.spawn(move || run(Rng::with_seed(seed))));
    });
}

/// The clock stands still, so whatever is not refunded stays counted.
#[test]
fn totals_are_exact_through_rollbacks_cancels_and_changes_of_plan() {
    const LIMIT: u64 = 4_000;
    for policy in policies(Rate::per_hour(LIMIT)) {
        let larger = policies(Rate::per_hour(2 * LIMIT))[0];
        let plan = |cap| Plan::new().limit("first", larger).limit("second", policy).in_flight(cap);
        let (quotas, _) = quotas(plan(3));
        let (spent, in_flight, is_done) =
            (AtomicU64::new(0), AtomicU64::new(0), AtomicBool::new(false));
        let change_plans = || {
            for key in (0u32..).take_while(|_| !is_done.load(Relaxed)) {
                quotas.set_plan("hot", plan(4)).unwrap();
                quotas.set_default_plan(plan(3 + u64::from(key % 2))).unwrap();
                quotas.clear_plan("hot");
                now(quotas.try_acquire(key.to_le_bytes(), 1)).unwrap();
            }
        };
        thread::scope(|scope| {
            scope.spawn(change_plans);
            let _stop = std::mem::DropGuard::new((), |()| is_done.store(true, Relaxed));
            run_threads(|mut rng| {
                for _ in 0..1_000 {
                    let cost = rng.u64(1..4);
                    let Ok(permit) = now(quotas.try_acquire("hot", cost)) else { continue };
                    assert!(in_flight.fetch_add(1, Relaxed) < 4, "{policy:?}");
                    in_flight.fetch_sub(1, Relaxed);
                    if rng.bool() { permit.cancel() } else { _ = spent.fetch_add(cost, Relaxed) }
                }
            });
        });
        let spent = spent.into_inner();
        assert_eq!(remaining(&quotas, "hot"), [2 * LIMIT - spent, LIMIT - spent], "{policy:?}");
        assert_eq!(now(quotas.usage("hot")).in_flight, 0);
    }
}

#[test]
fn a_race_for_another_limit_starts_no_ban() {
    let plan = crate::plan("watched: 11/h; other: 10/h").ban(Ban::new("watched", secs(60)));
    let (quotas, _) = quotas(plan);
    let admitted = AtomicU64::new(0);
    run_threads(|_| {
        for key in (0..500u32).flat_map(|key| [key.to_le_bytes(); 4]) {
            match now(quotas.try_acquire(key, 1)) {
                Ok(_) => _ = admitted.fetch_add(1, Relaxed),
                Err(denied) => assert_eq!(denied.reason(), Reason::Exhausted),
            }
        }
    });
    assert_eq!(admitted.into_inner(), 5_000);
}

#[test]
fn denials_on_every_thread_add_up_in_the_list_of_the_most_denied() {
    let quotas = Quotas::in_memory(crate::plan("0/s"), 10).unwrap().track_refused();
    run_threads(|_| assert!((0..500).all(|_| now(quotas.try_acquire("a", 1)).is_err())));
    let refusals = quotas.top_refused(1)[0].refusals;
    // A denial that finds every table in use is not counted.
    assert!((3_900..=4_000).contains(&refusals), "{refusals}");
}
