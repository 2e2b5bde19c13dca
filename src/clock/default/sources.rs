//! The default clock's time sources, behind traits so that tests can fake them.

use std::sync::LazyLock;
use std::time::Instant;

use super::calibration::{Scale, Ticks};
use super::clocksource;
use crate::clock::{Clock, SystemClock};
use crate::units::{Nanos, Timestamp};

pub(crate) trait OsClocks {
    /// Time since some fixed moment. It never steps, and may leave out a suspend.
    fn monotonic(&self) -> Nanos;

    /// Time since the Unix epoch. It can be set to anything.
    fn wall(&self) -> Timestamp;
}

pub(super) trait CpuCounter {
    /// The counter of the core that this thread is on.
    fn ticks(&self) -> Ticks;

    /// The length of a tick, as measured at start-up.
    fn nominal_scale(&self) -> Scale;

    /// Whether the kernel has marked the counter unreliable. This may make system calls.
    fn is_rejected_by_kernel(&self) -> bool;
}

/// Lazy, so that a rejected counter is not even calibrated.
pub(super) static COUNTER: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);

/// The time sources of the real host.
pub(super) struct Host {
    started: Instant,
}

impl Host {
    pub fn new() -> Self {
        Self { started: Instant::now() }
    }
}

impl OsClocks for Host {
    fn monotonic(&self) -> Nanos {
        self.started.elapsed().into()
    }

    fn wall(&self) -> Timestamp {
        SystemClock.now()
    }
}

impl CpuCounter for Host {
    fn ticks(&self) -> Ticks {
        Ticks(COUNTER.raw())
    }

    fn nominal_scale(&self) -> Scale {
        let ticks = Ticks(1 << 32);
        Scale::new(Nanos(COUNTER.delta_as_nanos(0, ticks.0)), ticks)
    }

    fn is_rejected_by_kernel(&self) -> bool {
        cfg!(target_os = "linux") && clocksource::rejects_counter()
    }
}
