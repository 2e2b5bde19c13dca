//! Streams of single-use keys: in a table that has capacity for them, and in one that they flood.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::InMemoryState;
use governor::{Quota, RateLimiter};
use tidegate::{Keyed, Rate, Timestamp, TokenBucket};

use crate::keyed::{Fold, Key, NAMES, SIZES};
use crate::paired::Paired;
use crate::shared::{Expect, Load, plural};

/// Threads take key numbers in batches of this many.
const RUN: u64 = 32;
/// The time from one key to the next.
const GAP: Duration = Duration::from_micros(1);

thread_local! {
    /// The number of the key that this thread is requesting.
    static NUMBER: Cell<u64> = const { Cell::new(0) };
}

/// Costs one reading of the CPU's counter, but shows the time of the present key. So as many keys
/// are live in a fast table as in a slow one.
#[derive(Clone)]
struct KeyTime(quanta::Clock);

impl tidegate::Clock for KeyTime {
    #[inline]
    fn now(&self) -> Timestamp {
        black_box(self.0.raw());
        Timestamp::from_nanos(NUMBER.get() * GAP.as_nanos() as u64)
    }
}

impl governor::clock::Clock for KeyTime {
    type Instant = Nanos;

    #[inline]
    fn now(&self) -> Nanos {
        tidegate::Clock::now(self).as_nanos().into()
    }
}

/// Times so many more keys of one endless stream, in nanoseconds a key.
type Stream = Box<dyn Fn(u64) -> f64>;

fn stream(threads: u64, send_request: impl Fn(u64) -> bool + Sync + 'static) -> Stream {
    let next = AtomicU64::new(0);
    Box::new(move |keys| {
        let took = Load::on(threads, Expect::Admit).time(keys, |_, call| {
            let is_first = call % RUN == 0;
            NUMBER.set(if is_first {
                next.fetch_add(RUN, Ordering::Relaxed)
            } else {
                NUMBER.get() + 1
            });
            send_request(NUMBER.get())
        });
        took.as_nanos() as f64 / keys as f64
    })
}

/// A table for `size` keys, in a stream that keeps `live` of them live.
fn ours<K: Key>(size: u64, live: u64, threads: u64) -> Stream {
    let policy = TokenBucket::new(Rate::new(1, GAP * live as u32)).burst(5);
    let table = Keyed::<K, _, _>::with_clock(policy, size as usize, KeyTime(quanta::Clock::new()));
    let table = table.unwrap();
    stream(threads, move |number| table.try_acquire(&K::nth(number as usize), 1).is_ok())
}

/// Swept each time that `live` more keys have come, which holds it to three times as many.
fn governor<K: Key, S>(live: u64, threads: u64) -> Stream
where
    S: BuildHasher + Default + Clone + Send + Sync + 'static,
{
    let quota = Quota::with_period(GAP * live as u32).unwrap().allow_burst(5.try_into().unwrap());
    let table: RateLimiter<K, DashMap<K, InMemoryState, S>, _, NoOpMiddleware<Nanos>> =
        RateLimiter::new(quota, DashMap::default(), KeyTime(quanta::Clock::new()));
    let next_sweep = AtomicU64::new(live);
    stream(threads, move |number| {
        let due = next_sweep.load(Ordering::Relaxed);
        // Other threads continue meanwhile, so the next sweep is scheduled from the key that
        // triggered this one.
        if number >= due && next_sweep.swap(number + live, Ordering::Relaxed) == due {
            table.retain_recent();
        }
        table.check_key(&K::nth(number as usize)).is_ok()
    })
}

pub fn run(paired: &mut Paired) {
    for (size, label) in SIZES {
        for threads in [1, 2] {
            let size = size as u64;
            compare::<u64>(paired, &format!("{label}, turnover"), size, size, threads);
            compare::<IpAddr>(paired, &format!("{label}, turnover"), size, size, threads);
            if size == 100_000 {
                compare::<IpAddr>(paired, &format!("{label}, flooded"), size, 4 * size, threads);
            }
        }
    }
}

fn compare<K: Key>(paired: &mut Paired, case: &str, size: u64, live: u64, threads: u64) {
    let case = format!("{}, {case}, {}", K::NAME, plural(threads));
    if !paired.is_selected("keyed", &case) {
        return;
    }
    // Every table is built at the start of its stream.
    NUMBER.set(0);
    let streams = [
        ours::<K>(size, live, threads),
        governor::<K, RandomState>(live, threads),
        governor::<K, Fold>(live, threads),
    ];
    // Whole turnovers, so that each round has its share of sweeps. The first three are warm-up.
    let keys = 400_000u64.next_multiple_of(live);
    streams.iter().for_each(|time| _ = time(keys.max(3 * live)));
    let rounds = if size > 1_000_000 { 1 } else { 5 };
    paired.measure(("keyed", &case), ("ns", rounds), &NAMES, || {
        streams.iter().map(|time| time(keys)).collect()
    });
}
