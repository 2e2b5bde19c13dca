//! In-flight limits and quotas, beside what people build in their place.

use std::hash::RandomState;
use std::hint::black_box;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use dashmap::DashMap;
use governor::{Quota, RateLimiter};
use pingora_limits::inflight::Inflight;
use tidegate::{FixedWindow, InFlight, KeyedInFlight, Plan, Quotas, Rate, TokenBucket};
use tokio::sync::Semaphore;

use crate::keyed::{Key, THREADS, fill, governor, replay, resident_bytes};
use crate::paired::Paired;
use crate::shared::{Driver, Expect, Load, plural};

const SIZES: [(usize, &str); 2] = [(1_000, "1k"), (1_000_000, "1M")];
const MAX_IN_FLIGHT: usize = 64;
/// Every call is admitted, and no key recovers during a run.
const BURST: u32 = 1_000_000_000;

pub fn run(paired: &mut Paired) {
    for threads in THREADS {
        let (ours, semaphore) =
            (InFlight::new(MAX_IN_FLIGHT as u64).unwrap(), Semaphore::new(MAX_IN_FLIGHT));
        let load = Load::on(threads, Expect::Admit);
        let contenders = vec![
            load.contender("tidegate", || black_box(ours.try_acquire(1)).is_ok()),
            load.contender("tokio Semaphore", || black_box(semaphore.try_acquire()).is_ok()),
        ];
        paired.race("in flight", &format!("take and release, {}", plural(threads)), contenders);
    }
    for size in SIZES {
        keyed_in_flight(paired, size);
        two_limits(paired, size);
    }
    deny_flood(paired);
    insert_keys(paired);
    other_methods(paired);
}

/// A power of two of requests, each for any of `size` keys.
pub fn generate_requests<K: Key>(size: usize) -> Vec<K> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..(size * 2).next_power_of_two().max(1 << 16)).map(|_| K::nth(rng.usize(..size))).collect()
}

fn cases(paired: &Paired, group: &str, what: &str) -> Vec<(String, Load)> {
    let case = |threads| (format!("{what}, {}", plural(threads)), Load::on(threads, Expect::Admit));
    THREADS.into_iter().map(case).filter(|(case, _)| paired.is_selected(group, case)).collect()
}

#[inline(always)]
fn ready<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("it had to wait"),
    }
}

fn keyed_in_flight(paired: &mut Paired, (size, label): (usize, &str)) {
    let cases = cases(paired, "in flight", &format!("{label} keys"));
    if cases.is_empty() {
        return;
    }
    // It needs room only for the keys that have work at once.
    let table = KeyedInFlight::<u64>::new(MAX_IN_FLIGHT as u64, 1_000).unwrap();
    let semaphores: DashMap<_, _> =
        (0..size as u64).map(|key| (key, Arc::new(Semaphore::new(MAX_IN_FLIGHT)))).collect();
    let sketch = Inflight::new();
    let ours = |key: &u64| black_box(table.try_acquire(key, 1)).is_ok();
    // The permit has to outlive the map's lock, so it is an owned one.
    let mapped =
        |key: &u64| black_box(semaphores.get(key).unwrap().clone().try_acquire_owned()).is_ok();
    let pingora = |key: &u64| black_box(sketch.incr(key, 1)).1 <= MAX_IN_FLIGHT as isize;
    let requests = generate_requests(size);
    for (case, load) in cases {
        let contenders = vec![
            replay("tidegate", load, &requests, &ours),
            replay("dashmap of semaphores", load, &requests, &mapped),
            replay("pingora-limits", load, &requests, &pingora),
        ];
        paired.race("in flight", &case, contenders);
    }
}

fn bucket(burst: u32) -> TokenBucket {
    TokenBucket::new(Rate::per_minute(1)).burst(burst.into())
}

fn admitting(quotas: &Quotas) -> impl Fn(&String) -> bool {
    |key| black_box(&ready(quotas.try_acquire(key, [("tokens", 8)]))).is_ok()
}

fn two_limits(paired: &mut Paired, (size, label): (usize, &str)) {
    let cases = cases(paired, "quotas", &format!("two limits, {label} strings"));
    if cases.is_empty() {
        return;
    }
    let plan = Plan::new().limit("requests", bucket(BURST)).limit("tokens", bucket(BURST));
    let quotas = Quotas::in_memory(plan, size).unwrap();
    let quota =
        Quota::per_minute(1.try_into().unwrap()).allow_burst((BURST / 10).try_into().unwrap());
    let (tables, tokens) = ([(); 2].map(|()| RateLimiter::keyed(quota)), 8.try_into().unwrap());
    let governor = |key: &String| {
        tables[0].check_key(key).is_ok() && tables[1].check_key_n(key, tokens) == Ok(Ok(()))
    };
    let (ours, requests) = (admitting(&quotas), generate_requests(size));
    assert!((0..size).map(String::nth).all(|key| ours(&key) && governor(&key)));
    for (case, load) in cases {
        let contenders = vec![
            replay("tidegate", load, &requests, &ours),
            replay("two governor checks", load, &requests, &governor),
        ];
        paired.race("quotas", &case, contenders);
    }
}

fn deny_flood(paired: &mut Paired) {
    let quotas = Quotas::in_memory(Plan::new().limit("requests", bucket(1)), 1_000).unwrap();
    let (governor, key) =
        (RateLimiter::keyed(Quota::per_minute(1.try_into().unwrap())), String::nth(1));
    for threads in THREADS {
        let load = Load::on(threads, Expect::Deny);
        let contenders = vec![
            load.contender("tidegate", || black_box(&ready(quotas.try_acquire(&key, 1))).is_ok()),
            load.contender("governor", || black_box(&governor.check_key(&key)).is_ok()),
        ];
        paired.race("quotas", &format!("denying one key's flood, {}", plural(threads)), contenders);
    }
}

/// Resident memory for each live key, in tables that are partly and wholly full.
pub fn measure_memory(paired: &mut Paired) {
    let names = ["requests", "tokens", "monthly"];
    let plan = names.into_iter().fold(Plan::new(), |plan, name| plan.limit(name, bucket(BURST)));
    for (live, label) in [(20_000, "20k"), (100_000, "100k"), (300_000, "300k"), (1_000_000, "1M")]
    {
        let case = format!("memory a key, three limits, {label} live of 1M");
        paired.measure(("quotas", &case), ("B", 1), &["tidegate"], || {
            let before = resident_bytes();
            let quotas = Quotas::in_memory(plan.clone(), 1_000_000).unwrap();
            assert!(
                (0..live).all(|key: u32| ready(quotas.try_acquire(key.to_le_bytes(), 1)).is_ok())
            );
            // A later table that reused its memory would seem to take none.
            std::mem::forget(quotas);
            vec![(resident_bytes() - before) / f64::from(live)]
        });
    }
}

/// New keys, first into an empty table and then past `max_keys`.
fn insert_keys(paired: &mut Paired) {
    const KEYS: usize = 100_000;
    let plan = Plan::new().limit("requests", bucket(BURST)).limit("tokens", bucket(BURST));
    for (label, max_keys) in [("all new", KEYS), ("flooded", KEYS / 10)] {
        let case = format!("two limits, 100k strings, {label}, 1 thread");
        let keys: Vec<_> = (0..KEYS).map(String::nth).collect();
        let ours = || {
            let quotas = Quotas::in_memory(plan.clone(), max_keys).unwrap();
            move |key: &String| admitting(&quotas)(key)
        };
        let governor = || {
            let tables = [(); 2].map(|()| governor::<String, RandomState>());
            move |key: &String| tables.iter().all(|check| check(key))
        };
        let load = Load::on(1, Expect::Admit);
        paired.measure(("quotas", &case), ("ns", 5), &["tidegate", "two governor checks"], || {
            vec![fill(load, KEYS, &keys, ours), fill(load, KEYS, &keys, governor)]
        });
    }
}

/// No two customers have the same numbers, so nothing can be shared between their plans.
pub fn own_plans(paired: &mut Paired) {
    const CUSTOMERS: usize = 10_000;
    let (what, memory) = ("10k own plans of three limits", "10k own plans of three limits, memory");
    let cases = cases(paired, "quotas", what);
    if cases.is_empty() && !paired.is_selected("quotas", memory) {
        return;
    }
    let plan = |customer: u32| {
        let monthly = FixedWindow::new(Rate::per_month((BURST + customer).into()));
        Plan::new()
            .limit("requests", bucket(BURST + customer))
            .limit("tokens", bucket(BURST + customer))
            .limit("monthly", monthly)
    };
    let [own, common] = [(); 2].map(|()| Quotas::in_memory(plan(0), CUSTOMERS).unwrap());
    let before = resident_bytes();
    (0..CUSTOMERS).for_each(|customer| {
        own.set_plan(String::nth(customer), plan(1 + customer as u32)).unwrap()
    });
    let megabytes = (resident_bytes() - before) / 1e6;
    paired.measure(("quotas", memory), ("MB", 1), &["tidegate"], || vec![megabytes]);
    let (own, common, requests) =
        (admitting(&own), admitting(&common), generate_requests(CUSTOMERS));
    for (case, load) in cases {
        let contenders = vec![
            replay("tidegate", load, &requests, &own),
            replay("the default plan", load, &requests, &common),
        ];
        paired.race("quotas", &case, contenders);
    }
}

fn other_methods(paired: &mut Paired) {
    let plan = Plan::new().limit("requests", bucket(BURST)).limit("tokens", bucket(BURST));
    let [quotas, capped] =
        [plan.clone(), plan.in_flight(4)].map(|plan| Quotas::in_memory(plan, 1_000).unwrap());
    let (load, cost) = (Load::on(1, Expect::Admit), [("tokens", 8)]);
    ready(quotas.block("blocked", std::time::Duration::MAX)).unwrap();
    let contenders = vec![
        load.contender("tidegate", || ready(quotas.try_acquire("acme", cost)).is_ok()),
        load.contender("acquire", || ready(quotas.acquire("acme", cost)).is_ok()),
        load.contender("with an in-flight cap", || ready(capped.try_acquire("acme", cost)).is_ok()),
        load.contender("and settle", || {
            ready(quotas.try_acquire("acme", cost))
                .is_ok_and(|permit| permit.settle("tokens", 5).is_ok())
        }),
        load.contender("blocked", || ready(quotas.try_acquire("blocked", cost)).is_err()),
        load.contender("peek", || ready(quotas.peek("acme", cost)).is_ok()),
        load.contender("usage", || ready(quotas.usage("acme")).limits.len() == 2),
    ];
    paired.race("quotas", "try_acquire on one key, beside the other methods", contenders);
}
