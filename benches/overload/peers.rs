//! The other limiters in the simulation. Each denies a request when its limit is reached.
//!
//! tower-acc and tower-resilience-adaptive read the real clock in their services, so their
//! algorithms are called directly, with the arguments that those services pass. Their default upper
//! bounds are raised, so that they can fill 2,000 workers.

use std::time::Duration;

use congestion_limiter::limiter::{DefaultLimiter, Limiter, Outcome, Token};
use congestion_limiter::limits::{self, LimitAlgorithm};
use futures_util::FutureExt;
use tokio::runtime::{Builder, Runtime};
use tower_resilience_adaptive as resilience;

use crate::simulation::gate::{Gate, Request};
use crate::simulation::{Report, Scenario, simulate};

const MAX_LIMIT: usize = 100_000;

pub type Contender = (&'static str, fn(&Scenario, u64) -> Report);

/// Every latency-based algorithm that needs no target latency from the user, except
/// congestion-limiter's `Gradient`, which panics here with "overflow when subtracting durations".
pub const PEERS: [Contender; 5] = [
    ("tower-acc Vegas", |scenario, seed| {
        simulate(scenario, wrap_acc(tower_acc::Vegas::builder().max_limit(MAX_LIMIT).build()), seed)
    }),
    ("tower-acc Gradient2", |scenario, seed| {
        let algorithm = tower_acc::Gradient2::builder().max_limit(MAX_LIMIT).build();
        simulate(scenario, wrap_acc(algorithm), seed)
    }),
    ("tower-resilience Vegas", |scenario, seed| {
        let algorithm = resilience::Vegas::builder().max_limit(MAX_LIMIT).build();
        simulate(scenario, wrap_resilience(algorithm.unwrap()), seed)
    }),
    ("tower-resilience Gradient2", |scenario, seed| {
        let algorithm = resilience::Gradient2::builder().max_limit(MAX_LIMIT).build();
        simulate(scenario, wrap_resilience(algorithm.unwrap()), seed)
    }),
    ("congestion-limiter Vegas", |scenario, seed| {
        // Its documentation asks for aggregated samples.
        let vegas = limits::Vegas::new(20, 1..=MAX_LIMIT);
        let sampler = congestion_limiter::aggregation::Percentile::default();
        simulate_congestion(scenario, limits::Windowed::new(vegas, sampler), seed)
    }),
];

/// Counts requests in flight. `update` maps a latency and that count to the next limit.
pub struct CountingGate<F> {
    limit: usize,
    in_flight: usize,
    update: F,
    decided: Option<(Request, Option<()>)>,
}

impl<F: FnMut(Duration, usize) -> usize> CountingGate<F> {
    pub fn new(limit: usize, update: F) -> Self {
        Self { limit, in_flight: 0, update, decided: None }
    }
}

impl<F: FnMut(Duration, usize) -> usize> Gate for CountingGate<F> {
    type Permit = ();

    fn set_time(&mut self, _now: f64) {}

    fn submit(&mut self, request: Request) {
        let is_admitted = self.in_flight < self.limit;
        self.in_flight += usize::from(is_admitted);
        self.decided = Some((request, is_admitted.then_some(())));
    }

    fn take_decision(&mut self) -> Option<(Request, Option<()>)> {
        self.decided.take()
    }

    fn release(&mut self, (): (), latency: f64) {
        self.limit = (self.update)(Duration::from_secs_f64(latency), self.in_flight);
        self.in_flight -= 1;
    }
}

fn wrap_acc(mut algorithm: impl tower_acc::Algorithm) -> impl Gate {
    CountingGate::new(algorithm.max_concurrency(), move |latency, in_flight| {
        algorithm.update(latency, in_flight - 1, false, false);
        algorithm.max_concurrency()
    })
}

fn wrap_resilience(algorithm: impl resilience::ConcurrencyAlgorithm) -> impl Gate {
    CountingGate::new(algorithm.limit(), move |latency, in_flight| {
        algorithm.record_success_with_load(latency, in_flight);
        algorithm.limit()
    })
}

/// congestion-limiter on tokio's paused clock.
struct CongestionGate<'a, A> {
    runtime: &'a Runtime,
    start: tokio::time::Instant,
    limiter: DefaultLimiter<A>,
    decided: Option<(Request, Option<Token>)>,
}

fn simulate_congestion<A>(scenario: &Scenario, algorithm: A, seed: u64) -> Report
where
    A: LimitAlgorithm + std::fmt::Debug + Sync,
{
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let _entered = runtime.enter();
    let (start, limiter) = (tokio::time::Instant::now(), DefaultLimiter::new(algorithm));
    simulate(scenario, CongestionGate { runtime: &runtime, start, limiter, decided: None }, seed)
}

impl<A: LimitAlgorithm + std::fmt::Debug + Sync> Gate for CongestionGate<'_, A> {
    type Permit = Token;

    fn set_time(&mut self, now: f64) {
        let step = Duration::from_secs_f64(now).saturating_sub(self.start.elapsed());
        // The first poll moves the clock, and the rest of the future only yields.
        tokio::time::advance(step).now_or_never();
    }

    fn submit(&mut self, request: Request) {
        self.decided = Some((request, self.limiter.try_acquire().now_or_never().unwrap()));
    }

    fn take_decision(&mut self) -> Option<(Request, Option<Token>)> {
        self.decided.take()
    }

    fn release(&mut self, token: Token, _latency: f64) {
        self.limiter.release(token, Some(Outcome::Success)).now_or_never().unwrap();
        // It lowers its limit in a spawned task.
        if self.runtime.metrics().global_queue_depth() > 0 {
            self.runtime.block_on(tokio::task::yield_now());
        }
    }
}
