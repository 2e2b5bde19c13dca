//! The keyed table beside governor's.

use std::hash::{BuildHasher, Hash, RandomState};
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use governor::clock::DefaultClock;
use governor::state::InMemoryState;
use governor::{Quota, RateLimiter};
use tidegate::{Keyed, Rate, TokenBucket};

use crate::paired::Paired;
use crate::shared::direct::nonzero;
use crate::shared::{Contender, Driver, Expect, Load, plural};

pub const SIZES: [(usize, &str); 4] =
    [(1_000, "1k"), (100_000, "100k"), (1_000_000, "1M"), (10_000_000, "10M")];
pub const THREADS: [u64; 3] = [1, 2, 8];
pub const NAMES: [&str; 3] = ["tidegate", "governor", "governor, foldhash"];
/// Every call is admitted, and no key recovers during a run.
const BURST: u32 = 100_000_000;

type Governor<K, S> = RateLimiter<K, DashMap<K, InMemoryState, S>, DefaultClock>;
pub type Fold = foldhash::fast::RandomState;

pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {
    const NAME: &str;
    fn nth(n: usize) -> Self;
}

impl Key for u64 {
    const NAME: &str = "u64";
    fn nth(n: usize) -> Self {
        n as u64
    }
}

impl Key for IpAddr {
    const NAME: &str = "IpAddr";
    fn nth(n: usize) -> Self {
        Ipv4Addr::from_bits((n as u32).wrapping_mul(2_654_435_761)).into()
    }
}

impl Key for String {
    const NAME: &str = "String";
    fn nth(n: usize) -> Self {
        format!("{:032x}", (n as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835))
    }
}

pub fn table<K: Key>(max_keys: usize) -> Keyed<K> {
    Keyed::new(TokenBucket::new(Rate::per_hour(1)).burst(BURST.into()), max_keys).unwrap()
}

fn ours<K: Key>(max_keys: usize) -> impl Fn(&K) -> bool + Sync {
    let table = table::<K>(max_keys);
    move |key| table.try_acquire(key, 1).is_ok()
}

pub fn governor<K: Key, S: BuildHasher + Default + Clone + Send + Sync>()
-> impl Fn(&K) -> bool + Sync {
    let quota = Quota::per_minute(nonzero(1)).allow_burst(nonzero(BURST));
    let table = Governor::<K, S>::dashmap_with_clock_and_hasher(
        quota,
        DefaultClock::default(),
        S::default(),
    );
    move |key| table.check_key(key).is_ok()
}

pub fn run(paired: &mut Paired) {
    for size in SIZES {
        by_key::<u64>(paired, size);
        by_key::<IpAddr>(paired, size);
        by_key::<String>(paired, size);
    }
}

fn by_key<K: Key>(paired: &mut Paired, (size, label): (usize, &str)) {
    let case = |traffic, threads| format!("{}, {label}, {traffic}, {}", K::NAME, plural(threads));
    let is_selected = |paired: &Paired, traffic| {
        THREADS.iter().any(|n| paired.is_selected("keyed", &case(traffic, *n)))
    };
    if is_selected(paired, "uniform") || is_selected(paired, "Zipf") {
        let tables = (ours::<K>(size), governor::<K, RandomState>(), governor::<K, Fold>());
        assert!(
            (0..size).map(K::nth).all(|key| tables.0(&key) && tables.1(&key) && tables.2(&key))
        );
        let mut rng = fastrand::Rng::with_seed(1);
        for traffic in ["uniform", "Zipf"] {
            // A log-uniform rank has Zipf's distribution, with exponent 1.
            let mut rank = || {
                if traffic == "Zipf" {
                    (size as f64).powf(rng.f64()) as usize - 1
                } else {
                    rng.usize(..size)
                }
            };
            let requests: Vec<_> = (0..(size * 4).next_power_of_two().clamp(1 << 16, 1 << 22))
                .map(|_| K::nth(rank()))
                .collect();
            for threads in THREADS {
                let load = Load::on(threads, Expect::Admit);
                let contenders = vec![
                    replay(NAMES[0], load, &requests, &tables.0),
                    replay(NAMES[1], load, &requests, &tables.1),
                    replay(NAMES[2], load, &requests, &tables.2),
                ];
                paired.race("keyed", &case(traffic, threads), contenders);
            }
        }
    }
    if is_selected(paired, "all new") {
        let keys: Vec<_> = (0..size).map(K::nth).collect();
        for threads in THREADS {
            let load = Load::on(threads, Expect::Admit);
            let rounds = if size > 1_000_000 { 1 } else { 5 };
            paired.measure(("keyed", &case("all new", threads)), ("ns", rounds), &NAMES, || {
                vec![
                    fill(load, size, &keys, || ours(size)),
                    fill(load, size, &keys, governor::<K, RandomState>),
                    fill(load, size, &keys, governor::<K, Fold>),
                ]
            });
        }
    }
}

/// Each thread goes through the requests from its own place, and on from there next round.
pub fn replay<'a, K: Sync>(
    name: &'static str,
    load: Load,
    requests: &'a [K],
    call: &'a (impl Fn(&K) -> bool + Sync),
) -> Contender<'a> {
    let (mask, mut done) = (requests.len() as u64 - 1, 0);
    let stride = requests.len() as u64 / load.threads;
    let time = move |calls: u64| {
        done += calls / load.threads;
        load.time(calls, move |thread, number| {
            call(&requests[((done + thread * stride + number) & mask) as usize])
        })
    };
    (name, Box::new(time))
}

/// Nanoseconds an item to fill new tables of `size` keys. Small ones are filled by the hundred, to
/// outlast the threads' start, and making them is not timed.
pub fn fill<K: Sync, T: Fn(&K) -> bool + Sync>(
    load: Load,
    size: usize,
    keys: &[K],
    table: impl Fn() -> T,
) -> f64 {
    let tables: Vec<_> = (0..200_000usize.div_ceil(size)).map(|_| table()).collect();
    let share = (keys.len() as u64 / load.threads) as u32;
    let calls = tables.len() as u64 * u64::from(share) * load.threads;
    let took = load.time(calls, |thread, number| {
        let (table, key) = (number as u32 / share, thread as u32 * share + number as u32 % share);
        tables[table as usize](&keys[key as usize])
    });
    took.as_nanos() as f64 / calls as f64
}

/// Latency and memory while a table fills with 5M string keys.
pub fn filling(paired: &mut Paired) {
    const KEYS: usize = 5_000_000;
    const FIGURES: [(&str, &str); 3] =
        [("p99.9 latency", "ns"), ("worst latency", "ns"), ("resident memory a key", "B")];
    let case = |figure: &str| format!("filling to 5M strings, {figure}");
    if !FIGURES.iter().any(|(figure, _)| paired.is_selected("keyed", &case(figure))) {
        return;
    }
    let keys: Vec<_> = (0..KEYS).map(String::nth).collect();
    let figures = |table: &dyn Fn(&String) -> bool| {
        let mut latencies = vec![Duration::MAX; KEYS];
        let before = resident_bytes();
        for (key, latency) in keys.iter().zip(&mut latencies) {
            let start = Instant::now();
            assert!(table(key));
            *latency = start.elapsed();
        }
        let bytes = (resident_bytes() - before) / KEYS as f64;
        latencies.sort_unstable();
        [
            latencies[KEYS - KEYS / 1_000].as_nanos() as f64,
            latencies[KEYS - 1].as_nanos() as f64,
            bytes,
        ]
    };
    let both = [figures(&ours(KEYS)), figures(&governor::<_, RandomState>())];
    for (index, (figure, unit)) in FIGURES.into_iter().enumerate() {
        paired.measure(("keyed", &case(figure)), (unit, 1), &NAMES[..2], || {
            both.map(|figures| figures[index]).into()
        });
    }
}

pub fn resident_bytes() -> f64 {
    memory_stats::memory_stats().expect("this platform reports memory").physical_mem as f64
}
