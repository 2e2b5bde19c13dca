//! The delay between the attempts of one call.

use std::task::Waker;

use crate::clock::Clock;
use crate::units::{Nanos, Timestamp};
use crate::wait::{Pause, Progress, Wait, sleep_on};

/// With the minimum jitter, this many delays total 62 s, which outlasts a window of a minute.
pub(super) const DEFAULT_RETRIES: u32 = 10;

/// In seconds. The delays from the second on are 0.05, 0.15, 0.45, 1.35, 4.05, 12.15, 20, 20, ...
const BASE_DELAY: f64 = 0.05;
const GROWTH_FACTOR: f64 = 3.0;
const MAX_DELAY: f64 = 20.0;

/// Each delay is scaled by a random factor within this distance of 1.
const JITTER: f64 = 0.2;

/// The first short delay, as a fraction of the attempt's latency.
const LATENCY_FRACTION: f64 = 1.0 / 16.0;

/// The delay before the retry with the zero-based `retry_index`.
///
/// A short delay is proportional to `latency`, so that an isolated fault costs a caller the same
/// small fraction of its throughput at any speed. The first delay is always short.
pub(super) fn compute_backoff(retry_index: u32, latency: Nanos, is_short: bool) -> Nanos {
    let exponent = f64::from(retry_index);
    let mut seconds = (BASE_DELAY * GROWTH_FACTOR.powf(exponent - 1.0)).min(MAX_DELAY);
    if is_short || retry_index == 0 {
        seconds = seconds.min(latency.as_secs_f64() * LATENCY_FRACTION * exponent.exp2());
    }
    Nanos::from_secs_f64(seconds * (1.0 + JITTER * (2.0 * fastrand::f64() - 1.0)))
}

/// Sleeps on any executor. It consumes tokio's task budget even if `deadline` has passed.
pub(super) async fn sleep_until(clock: &dyn Clock, deadline: Timestamp) {
    sleep_on(&mut Deadline { clock, deadline }).await;
}

struct Deadline<'a> {
    clock: &'a dyn Clock,
    deadline: Timestamp,
}

impl Wait for Deadline<'_> {
    type Output = ();

    fn advance(&mut self, _: &Waker) -> Progress<()> {
        match self.clock.now() < self.deadline {
            true => Progress::Paused(Pause::ForTokens(self.deadline)),
            false => Progress::Done(()),
        }
    }

    fn clock(&self) -> &dyn Clock {
        self.clock
    }
}
