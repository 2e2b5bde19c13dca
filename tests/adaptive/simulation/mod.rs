//! A seeded discrete-event simulation of clients, a limiter and a backend. The `overload` benchmark
//! includes this module too.
//!
//! The backend is a pool of workers behind a FIFO queue. It finishes every request that it is given,
//! but a response counts as goodput only within `CLIENT_DEADLINE`.

mod engine;
pub mod gate;
pub mod scenarios;

use std::ops::Range;

pub use engine::simulate;
use tidegate::Priority;

/// In seconds, as are all times here.
pub const CLIENT_DEADLINE: f64 = 1.0;
/// The standard deviation of the logarithm of a heavy-tailed service time.
const LOG_NORMAL_SIGMA: f64 = 1.5;

#[derive(Clone, Copy, Debug)]
pub enum Distribution {
    Constant,
    Exponential,
    LogNormal,
}

impl Distribution {
    /// Returns a sample with mean 1.
    fn sample(self, random: &mut fastrand::Rng) -> f64 {
        let exponential = -(1.0 - random.f64()).ln();
        match self {
            Self::Constant => 1.0,
            Self::Exponential => exponential,
            Self::LogNormal => {
                let normal =
                    (2.0 * exponential).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
                (LOG_NORMAL_SIGMA * (normal - LOG_NORMAL_SIGMA / 2.0)).exp()
            }
        }
    }

    fn compute_median(self) -> f64 {
        match self {
            Self::Constant => 1.0,
            Self::Exponential => 2f64.ln(),
            Self::LogNormal => (-LOG_NORMAL_SIGMA.powi(2) / 2.0).exp(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Backend {
    pub mean_service_time: f64,
    pub distribution: Distribution,
    /// Whether service slows by (requests / workers)^0.3 when there are more requests than workers.
    pub is_thrashing: bool,
}

impl Backend {
    /// Every distribution, with and without thrashing.
    pub fn list_variants(mean_service_time: f64) -> impl Iterator<Item = Self> {
        let distributions =
            [Distribution::Constant, Distribution::Exponential, Distribution::LogNormal];
        distributions.into_iter().flat_map(move |distribution| {
            [false, true].map(|is_thrashing| Self { mean_service_time, distribution, is_thrashing })
        })
    }
}

/// The conditions from `start` until the next phase.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub start: f64,
    pub worker_count: usize,
    /// These multiply service times and arrival rates.
    pub slowdown: f64,
    pub load: f64,
}

/// A Poisson process of requests.
#[derive(Clone, Debug)]
pub struct Stream {
    /// The arrival rate, as a multiple of the first phase's capacity for requests of cost 1.
    pub rate: f64,
    /// Multiplies the service time. A request of cost 0 does not reach the workers.
    pub cost: f64,
    /// Each request draws its tenant from this range.
    pub tenants: Range<u64>,
    pub weight: u32,
    pub priority: Priority,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub backend: Backend,
    pub phases: Vec<Phase>,
    pub streams: Vec<Stream>,
    /// How often a client retries a denial, one mean service time later.
    pub retry_count: u32,
    /// Events in this interval are counted, and the simulation stops at its end.
    pub measured: Range<f64>,
}

impl Scenario {
    pub fn last_phase(&self) -> Phase {
        *self.phases.last().expect("a scenario has a phase")
    }
}

/// One stream's counts within `Scenario::measured`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub admitted: f64,
    pub denied: f64,
    /// The costs of the responses within the deadline.
    pub served_cost: f64,
    pub slot_time: f64,
}

impl Counts {
    pub fn compute_admitted_share(self) -> f64 {
        self.admitted / (self.admitted + self.denied)
    }
}

#[derive(Debug)]
pub struct Report {
    pub streams: Vec<Counts>,
    /// Goodput as a share of the last phase's capacity.
    pub utilization: f64,
    /// The median time from arrival to response, as a multiple of the median service time.
    pub latency_ratio: f64,
    pub last_denial_time: f64,
}

impl Report {
    pub fn compute_denied_share(&self) -> f64 {
        let sum = |field: fn(&Counts) -> f64| self.streams.iter().map(field).sum::<f64>();
        sum(|counts| counts.denied) / sum(|counts| counts.denied + counts.admitted)
    }

    /// The largest relative difference between a stream's share of slot time and of the weights.
    pub fn compute_weight_error(&self, scenario: &Scenario) -> f64 {
        let slot_time: f64 = self.streams.iter().map(|counts| counts.slot_time).sum();
        let weight: f64 = scenario.streams.iter().map(|stream| f64::from(stream.weight)).sum();
        let errors = self.streams.iter().zip(&scenario.streams).map(|(counts, stream)| {
            (counts.slot_time / slot_time / (f64::from(stream.weight) / weight) - 1.0).abs()
        });
        errors.fold(0.0, f64::max)
    }
}
