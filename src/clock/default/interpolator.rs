//! One thread's time between two readings of the OS clocks.
//!
//! The state is thread-local, so it needs no synchronisation. A thread that migrates to a core
//! whose counter differs finds the counter outside its segment, and reads the OS clocks instead. So
//! a limiter never gets a timestamp from a fast core.

use std::cell::Cell;

use super::calibration::{Bracket, Calibration, NOISE, Scale, Ticks};
use super::sources::{CpuCounter, OsClocks};
use super::unix_time::{Sample, UnixTime};
use super::watchdog::Watchdog;
use crate::units::{Nanos, Timestamp};

/// The maximum duration of interpolation. It bounds the error from any fault, and makes the OS
/// clocks cost a busy thread about 0.01% of its time.
const SEGMENT: Nanos = Nanos(1_000_000);

/// What all threads share.
pub(super) struct Timekeeper<M> {
    host: M,
    time: UnixTime,
    watchdog: Watchdog,
}

impl<M: OsClocks + CpuCounter> Timekeeper<M> {
    pub fn new(host: M) -> Self {
        let watchdog = Watchdog::new();
        watchdog.check(host.monotonic(), || host.is_rejected_by_kernel());
        Self { time: UnixTime::new(&host), watchdog, host }
    }

    pub fn uses_counter(&self) -> bool {
        !self.watchdog.has_rejected()
    }
}

/// Maps each of the `length` ticks from `start` to a time.
///
/// Invariant: it lasts at most [`SEGMENT`] and ends before [`Timestamp::NEVER`] unless it is
/// empty, so its arithmetic cannot overflow.
#[derive(Clone, Copy, Debug)]
struct Segment {
    start: Ticks,
    length: Ticks,
    scale: Scale,
    /// The time at `start`.
    time: Timestamp,
}

impl Segment {
    const fn empty(start: Ticks, time: Timestamp) -> Self {
        Self { start, length: Ticks::ZERO, scale: Scale::ONE, time }
    }

    fn new(start: Ticks, time: Timestamp, scale: Scale) -> Self {
        let duration = if time.after(SEGMENT) == Timestamp::NEVER { Nanos::ZERO } else { SEGMENT };
        Self { start, length: scale.ticks(duration), scale, time }
    }

    #[inline(always)]
    fn time_after(self, elapsed: Ticks) -> Timestamp {
        debug_assert!(elapsed <= self.length && self.scale.nanos(elapsed) <= SEGMENT);
        Timestamp(self.time.0 + self.scale.nanos(elapsed).0)
    }

    fn end(self) -> Timestamp {
        self.time_after(self.length)
    }
}

/// Invariant: no reading so far is later than the segment's end, and the next segment starts no
/// earlier. So a correction never takes the thread's time back.
#[derive(Debug)]
pub(super) struct Interpolator {
    segment: Cell<Segment>,
    calibration: Cell<Option<Calibration>>,
}

impl Interpolator {
    pub const fn new() -> Self {
        let segment = Segment::empty(Ticks::ZERO, Timestamp(0));
        Self { segment: Cell::new(segment), calibration: Cell::new(None) }
    }

    /// The time at `ticks`, unless a [`refresh`](Self::refresh) is needed.
    #[inline(always)]
    pub fn at(&self, ticks: Ticks) -> Option<Timestamp> {
        let segment = self.segment.get();
        // A backward step wraps around to a huge number, so one comparison checks both bounds.
        let elapsed = Ticks(ticks.0.wrapping_sub(segment.start.0));
        (elapsed < segment.length).then(|| segment.time_after(elapsed))
    }

    /// Reads the OS clocks, and starts a new segment if the counter is reliable.
    pub fn refresh(&self, keeper: &Timekeeper<impl OsClocks + CpuCounter>) -> Timestamp {
        let last = self.segment.get();
        let next = if keeper.uses_counter() {
            self.segment_after(last, keeper)
        } else {
            Segment::empty(last.start, keeper.time.now(&keeper.host).max(last.end()))
        };
        debug_assert!(next.time >= last.end());
        self.segment.set(next);
        next.time
    }

    fn segment_after(
        &self,
        last: Segment,
        keeper: &Timekeeper<impl OsClocks + CpuCounter>,
    ) -> Segment {
        let Timekeeper { host, time, watchdog } = keeper;
        let mut calibration =
            self.calibration.get().unwrap_or_else(|| Calibration::new(host.nominal_scale()));

        let (before, sample, after) = (host.ticks(), Sample::take(host), host.ticks());
        let now = time.follow(sample);
        let is_precise =
            calibration.observe(Bracket { before, monotonic: sample.monotonic, after });
        self.calibration.set(Some(calibration));

        let step_back = last.start.saturating_sub(before).max(before.saturating_sub(after));
        if step_back > calibration.scale.ticks(NOISE) {
            watchdog.reject();
        }
        watchdog.check(sample.monotonic, || host.is_rejected_by_kernel());

        // If the last segment ran ahead, the time stays at its end until the OS clock catches up.
        if is_precise && now >= last.end() && keeper.uses_counter() {
            Segment::new(after, now, calibration.scale)
        } else {
            Segment::empty(after, now.max(last.end()))
        }
    }
}
