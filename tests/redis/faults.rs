//! Several instances run seeded random operations through proxies that delay, stall and cut their
//! connections, with dropped futures and exits. The server must end up equal to quotas in memory.
//!
//! The seed fixes the operations and the faults, but not their interleaving.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::{join, join_all};
use tidegate::redis::Settings;
use tidegate::{Permit, Plan, Quotas};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::common::{millis, secs};
use crate::proxy::Proxy;
use crate::server::Server;
use crate::support::{open_quotas, strict_settings, window_plan};

const LIMIT: u64 = 1_000_000_000;
const MAX_COST: u64 = 20;
const LEASE_TOKENS: u64 = 50;
const TIMEOUT: Duration = millis(100);
const INSTANCE_COUNT: usize = 3;
const TASKS_PER_INSTANCE: usize = 4;
/// The first has an in-flight cap, and the others use leases.
const KEYS: [&str; 3] = ["capped", "leased", "replanned"];

fn capped_plan() -> Plan {
    window_plan(LIMIT).in_flight(1_000)
}

struct Simulation {
    model: Quotas,
    is_over: Cell<bool>,
    /// The most that lost responses can have left counted, on all keys together.
    max_excess: Cell<u64>,
    /// How many operations the fallback decided, and how many futures were dropped.
    coverage: RefCell<[u64; 2]>,
}

impl Simulation {
    async fn run_task(&self, quotas: &Quotas, mut random: Rng) {
        let mut held: Vec<[Permit; 2]> = Vec::new();
        for _ in 0..150 {
            let (key, cost) = (random.choice(KEYS).unwrap(), random.u64(1..=MAX_COST));
            match random.u8(0..10) {
                0..5 => {
                    let max_wait = if random.u8(0..4) == 0 { Duration::ZERO } else { secs(60) };
                    match timeout(max_wait, quotas.try_acquire(key, cost)).await {
                        Ok(permit) => {
                            held.push(
                                [permit, self.model.try_acquire(key, cost).await]
                                    .map(Result::unwrap),
                            );
                        }
                        Err(_) => self.coverage.borrow_mut()[1] += 1,
                    }
                    self.coverage.borrow_mut()[0] += u64::from(quotas.outage().is_some());
                }
                _ if held.is_empty() => {}
                5 | 6 => held[random.usize(..held.len())]
                    .iter()
                    .for_each(|permit| permit.settle("tokens", 2 * cost).unwrap()),
                7 => held
                    .swap_remove(random.usize(..held.len()))
                    .into_iter()
                    .for_each(Permit::cancel),
                _ => drop(held.swap_remove(random.usize(..held.len()))),
            }
            if random.u8(0..4) == 0 {
                sleep(millis(random.u64(0..20))).await;
            }
        }
    }

    /// Runs an instance, exits and runs another. Only instance 0 sets plans, so they are ordered.
    async fn run_instance(&self, index: usize, proxy: &Proxy, mut random: Rng) {
        let settings = Settings::new(proxy.url()).timeout(TIMEOUT);
        for run in 0..2 {
            let quotas =
                open_quotas(settings.clone().leases(LEASE_TOKENS, millis(50)), window_plan(LIMIT));
            for target in [&quotas, &self.model] {
                target.set_plan("capped", capped_plan()).unwrap();
            }
            let tasks = (0..TASKS_PER_INSTANCE).map(|_| self.run_task(&quotas, random.fork()));
            let tasks = join_all(tasks.collect::<Vec<_>>());
            let administer = async {
                sleep(millis(random.u64(0..300))).await;
                // In an outage these fail, and are sent later.
                for target in [&quotas, &self.model] {
                    _ = target.block(format!("blocked {index} {run}"), secs(600)).await;
                    _ = target.block(format!("reset {index} {run}"), secs(600)).await;
                    _ = target.reset(format!("reset {index} {run}")).await;
                    if index == 0 && run == 1 {
                        target.set_plan("own", window_plan(7)).unwrap();
                        target.set_plan("replanned", window_plan(2 * LIMIT)).unwrap();
                    }
                }
            };
            join(tasks, administer).await;
            // The manual allows an exit in an outage to lose changes, so this waits for its end.
            let deadline = Instant::now() + secs(60);
            loop {
                let was_idle = proxy.is_idle();
                sleep(millis(10)).await;
                if was_idle && quotas.flush().await.is_ok() {
                    break;
                }
                assert!(Instant::now() < deadline, "{:?}", quotas.outage());
            }
            spawn_blocking(move || drop(quotas)).await.unwrap();
        }
    }

    async fn inject_faults(&self, proxy: &Proxy, allows_cuts: bool, mut random: Rng) {
        while !self.is_over.get() {
            let duration = millis(random.u64(20..250));
            match random.u8(0..8) {
                0 => proxy.hold_commands(true),
                1 => proxy.hold_responses(true),
                2 | 3 => proxy.set_delay(millis(random.u64(1..5))),
                _ => {}
            }
            sleep(duration).await;
            if allows_cuts && random.u8(0..4) == 0 {
                proxy.cut_connections();
                // Each task's request with its lease, and as many that were dropped or timed out.
                let lost_tokens = 4 * TASKS_PER_INSTANCE as u64 * (2 * MAX_COST + LEASE_TOKENS);
                self.max_excess.update(|excess| excess + lost_tokens);
            }
            proxy.hold_commands(false);
            proxy.hold_responses(false);
            proxy.set_delay(Duration::ZERO);
            sleep(duration).await;
        }
    }

    /// Describes how the server differs from the model, if that is outside the manual's bounds.
    async fn find_difference(&self, observer: &Quotas) -> Option<String> {
        let admin_keys = (0..INSTANCE_COUNT * 2).flat_map(|index| {
            ["blocked", "reset"].map(|kind| format!("{kind} {} {}", index / 2, index % 2))
        });
        let mut excess = 0;
        for key in admin_keys.chain(KEYS.into_iter().chain(["own"]).map(String::from)) {
            let [actual, expected] = [observer.usage(&key).await, self.model.usage(&key).await];
            let key_excess = expected.limits[0].remaining.checked_sub(actual.limits[0].remaining);
            let is_equal = actual.in_flight == 0
                && actual.blocked_for.is_some() == expected.blocked_for.is_some()
                && observer.plan(&key) == self.model.plan(&key);
            match key_excess.filter(|_| is_equal) {
                Some(key_excess) => excess += key_excess,
                None => return Some(format!("{key}: {actual:?}, expected {expected:?}")),
            }
        }
        (excess > self.max_excess.get()).then(|| format!("{excess} > {:?}", self.max_excess))
    }
}

/// Returns the coverage.
async fn simulate(seed: u64, allows_cuts: bool) -> [u64; 2] {
    let (server, mut random) = (Server::start(), Rng::with_seed(seed));
    let observer = open_quotas(strict_settings(server.url()), window_plan(LIMIT));
    let simulation = Simulation {
        model: Quotas::in_memory(window_plan(LIMIT), 1_000).unwrap(),
        is_over: false.into(),
        max_excess: 0.into(),
        coverage: RefCell::default(),
    };
    let proxies = [(); INSTANCE_COUNT].map(|()| Proxy::to(server.port));
    let faults =
        proxies.each_ref().map(|it| simulation.inject_faults(it, allows_cuts, random.fork()));
    let instances = async {
        let each = proxies.iter().enumerate();
        let runs = each.map(|(index, proxy)| simulation.run_instance(index, proxy, random.fork()));
        join_all(runs.collect::<Vec<_>>()).await;
        simulation.is_over.set(true);
    };
    join(join_all(faults), instances).await;

    // The state has to match twice in a row with no traffic, so a passing match is not transient.
    let (deadline, mut match_count) = (Instant::now() + secs(20), 0);
    while match_count < 2 {
        sleep(millis(300)).await;
        let is_quiet = proxies.iter().all(Proxy::is_idle);
        let difference = simulation.find_difference(&observer).await;
        assert!(Instant::now() < deadline, "seed {seed}: {difference:?}");
        match_count = if is_quiet && difference.is_none() { match_count + 1 } else { 0 };
    }
    simulation.coverage.take()
}

/// `TIDEGATE_FAULT_SEEDS` sets how many seeds run.
async fn simulate_seeds(allows_cuts: bool) {
    let seed_count = std::env::var("TIDEGATE_FAULT_SEEDS").map_or(3, |text| text.parse().unwrap());
    let mut totals = [0; 2];
    for seed in 0..seed_count {
        let coverage = simulate(2 * seed + u64::from(allows_cuts), allows_cuts).await;
        totals = std::array::from_fn(|index| totals[index] + coverage[index]);
    }
    assert!(!totals.contains(&0), "fallback decisions and dropped futures: {totals:?}");
}

#[tokio::test]
async fn with_delays_and_stalls_the_server_equals_the_model() {
    simulate_seeds(false).await;
}

#[tokio::test]
async fn with_cuts_the_server_exceeds_the_model_only_by_lost_responses() {
    simulate_seeds(true).await;
}
