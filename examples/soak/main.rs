//! Runs every policy under 16 threads with floods of keys, refunds, cancellations, settled permits
//! and live changes. It fails if any interval admitted too much, if too much was ever in flight, or
//! if memory grew.
//!
//! `cargo run --release --features tokio --example soak -- --seconds 600`

mod audit;
mod customers;

use std::error::Error;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use fastrand::Rng;
use tidegate::*;
use tokio::time::timeout;

use crate::audit::Audit;
use crate::customers::{CAP, Customers};

const THREADS: u64 = 16;
const MAX_KEYS: usize = 2_000;
/// The keys whose grants are logged. All others are used once.
const WATCHED: u64 = 3;
const SECOND: u64 = 1_000_000_000;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(10..=86_400))]
    seconds: u64,
}

fn now() -> u64 {
    DefaultClock::new().now().as_nanos()
}

/// A policy, or a variant that is only just stricter, so that a change has no slack to hide in.
fn policy(kind: usize, is_variant: bool) -> AnyPolicy {
    let period = Duration::from_millis(100);
    let rate = Rate::new(20, period + Duration::from_micros(is_variant.into()));
    match kind {
        0 => TokenBucket::new(rate).into(),
        1 => LeakyBucket::new(rate).into(),
        2 => Funnel::new(rate).into(),
        3 => FixedWindow::new(Rate::new(20 - u64::from(is_variant), period)).into(),
        _ => SlidingWindow::new(rate).into(),
    }
}

struct Subject {
    table: Keyed<u64, Changeable<AnyPolicy>>,
    limiter: Limiter<Changeable<AnyPolicy>>,
    /// One for each watched key, and last the limiter's.
    audits: Vec<Mutex<Audit>>,
    customers: Customers,
}

impl Subject {
    fn new(kind: usize) -> Result<Self, ConfigError> {
        let policy = policy(kind, false);
        Ok(Self {
            table: Keyed::new(Changeable(policy), MAX_KEYS)?,
            limiter: Limiter::new(Changeable(policy))?,
            audits: (0..=WATCHED).map(|_| Mutex::new(Audit::new(policy))).collect(),
            customers: Customers::new(policy)?,
        })
    }

    /// Makes one random call, and logs what it granted.
    async fn call(&self, rng: &mut Rng, churn: usize) {
        let (key, cost, patience) =
            (rng.u64(..WATCHED), rng.u64(1..4), Duration::from_millis(rng.u64(..15)));
        let (Self { table, limiter, .. }, cost_out) = (self, cost as i64);
        let start = limiter.now().as_nanos();
        let log = |audit: u64, tokens: i64, delay: Duration| {
            let (delay, end) = (delay.as_nanos() as u64, limiter.now().as_nanos());
            let mut audit = self.audits[audit as usize].lock().expect("no audit panics");
            audit.log(start + delay..end + delay, tokens);
        };
        let grant =
            |audit, granted: bool| _ = granted.then(|| log(audit, cost_out, Duration::ZERO));
        match rng.u32(..1_000) {
            0 => {
                table.refund(&key, 1);
                log(key, -1, Duration::ZERO);
                limiter.refund(1);
                log(WATCHED, -1, Duration::ZERO);
            }
            1..5 => {
                grant(key, matches!(timeout(patience, table.acquire(&key, cost)).await, Ok(Ok(_))))
            }
            5..8 => grant(WATCHED, limiter.acquire_blocking_within(cost, patience).is_ok()),
            8..30 => match limiter.reserve(cost, patience) {
                Ok(reservation) if rng.bool() => reservation.cancel(),
                Ok(reservation) => log(WATCHED, cost_out, reservation.delay()),
                Err(_) => {}
            },
            30..200 => {
                let granted = Combined::new([table.claim(&key, cost), limiter.claim(cost)])
                    .try_acquire()
                    .is_ok();
                grant(key, granted);
                grant(WATCHED, granted);
            }
            200..300 => grant(WATCHED, limiter.try_acquire(cost).is_ok()),
            300..500 => self.customers.call(rng, churn).await,
            500..550 => {
                table.try_acquire_batch([(&key, cost); 3], |_, outcome| grant(key, outcome.is_ok()))
            }
            550..700 => grant(key, table.try_acquire(&key, cost).is_ok()),
            _ => (0..churn).for_each(|_| _ = table.try_acquire(&rng.u64(WATCHED..), cost)),
        }
    }
}

fn resident_mib() -> Result<f64, &'static str> {
    Ok(memory_stats::memory_stats().ok_or("this platform does not report memory")?.physical_mem
        as f64
        / f64::from(1 << 20))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (length, start) = (Duration::from_secs(Options::parse().seconds), Instant::now());
    let subjects = (0..5).map(Subject::new).collect::<Result<Vec<_>, _>>()?;
    let work = |seed| {
        let (mut rng, mut calls) = (Rng::with_seed(seed), 0u64);
        tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
            while start.elapsed() < length {
                // Every fourth second, new keys overfill the tables.
                let churn = if start.elapsed().as_secs() % 4 == 3 {
                    20
                } else {
                    usize::from(rng.u8(..10) == 0)
                };
                subjects[rng.usize(..5)].call(&mut rng, churn).await;
                calls += 1;
            }
        });
        Ok::<_, std::io::Error>(calls)
    };
    let (mut worst, mut changes, mut memory) = (0.0f64, 0u64, Vec::new());
    let calls = thread::scope(|scope| -> Result<u64, Box<dyn Error>> {
        let workers: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || work(seed))).collect();
        while start.elapsed() < length {
            thread::sleep(Duration::from_millis(50));
            changes += 1;
            for (kind, subject) in subjects.iter().enumerate() {
                subject.table.set_policy(policy(kind, changes % 2 == 1))?;
                subject.limiter.set_policy(policy(kind, changes % 2 == 1))?;
                subject.customers.change(policy(kind, changes % 2 == 1))?;
            }
            if changes % 10 == 0 {
                // A second leaves time for every call that touches an interval to be logged.
                let now = now();
                for audit in subjects
                    .iter()
                    .flat_map(|subject| subject.audits.iter().chain(&subject.customers.audits))
                {
                    let mut audit = audit.lock().expect("no worker panics");
                    worst = worst.max(
                        audit.check(now.saturating_sub(SECOND), now.saturating_sub(3 * SECOND)),
                    );
                }
                memory.push(resident_mib()?);
            }
        }
        Ok(workers
            .into_iter()
            .map(|worker| worker.join().expect("no worker panics"))
            .sum::<Result<_, _>>()?)
    })?;

    let peak = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max);
    let (early, late) = (peak(&memory[..memory.len() / 2]), peak(&memory));
    let evicted: u64 = subjects
        .iter()
        .map(|subject| subject.table.occupancy().evicted + subject.customers.evicted())
        .sum();
    let most_held = subjects
        .into_iter()
        .fold(0, |most, subject| subject.customers.most_held.into_inner().max(most));
    println!("{calls} calls, {changes} changes of each policy, {evicted} keys evicted");
    println!("the fullest interval used {:.3}% of its allowance", worst * 100.0);
    println!("at most {most_held} were in flight under a cap of {CAP}");
    println!("peak resident memory: {early:.1} MiB in the first half, {late:.1} MiB in all");
    match (worst <= 1.0, most_held <= CAP, late <= early * 1.1 + 2.0) {
        (false, ..) => Err("an interval admitted more than its limit".into()),
        (_, false, _) => Err("too much was in flight".into()),
        (.., false) => Err("memory grew".into()),
        _ => Ok(()),
    }
}
