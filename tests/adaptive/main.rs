//! `AdaptiveLimiter` and its layer.

mod control;
#[cfg(feature = "tower")]
mod layer;
#[cfg(feature = "metrics")]
mod metrics;
mod queue;
#[allow(dead_code, reason = "the benchmark uses the rest")]
mod simulation;
mod workloads;

use std::time::Duration;

use tidegate::AdaptiveLimiter;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn create_fixed_limiter(limit: u64) -> AdaptiveLimiter {
    AdaptiveLimiter::new().bounds(limit..=limit).unwrap()
}
