//! Unix time that never steps back, made from the two clocks of the operating system.
//!
//! The time is `offset` plus the monotonic clock slowed by 0.1%. That would fall behind the wall
//! clock, so each reading of the wall clock raises `offset` to catch up. A wall clock that is
//! behind leaves `offset` unchanged, and the time runs 0.1% slow until the two agree.
//!
//! Invariant: `offset` only grows. With the monotonic clock, that makes the time monotonic.

use super::sources::OsClocks;
use crate::sync::{AtomicU64, Ordering};
use crate::units::{Nanos, Timestamp};

/// The time runs slow by 1/`SLEW`, which is twice the frequency error that NTP corrects.
const SLEW: u64 = 1_000;
/// The interval at which [`UnixTime::now`] reads the wall clock. It falls 1 µs behind meanwhile.
const WALL_INTERVAL: Nanos = Nanos(1_000_000);
/// Five years. Following a longer jump could exhaust a limiter's lifetime, and stop it permanently.
const MAX_JUMP: Nanos = Nanos(5 * 365 * 86_400 * 1_000_000_000);

/// Both clocks of the operating system, at about the same moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    wall: Timestamp,
    pub monotonic: Nanos,
}

impl Sample {
    pub fn take(os: &impl OsClocks) -> Self {
        // In this order, a pause between the two lowers the offset, and a low offset is ignored.
        let wall = os.wall();
        Self { wall, monotonic: os.monotonic() }
    }

    /// The offset at which the time equals the wall clock's.
    fn offset(self) -> Timestamp {
        Timestamp(self.wall.0.saturating_sub(apply_slew(self.monotonic).0))
    }
}

fn apply_slew(monotonic: Nanos) -> Nanos {
    Nanos(monotonic.0 - monotonic.0 / SLEW)
}

#[derive(Debug)]
pub(crate) struct UnixTime {
    offset: AtomicU64,
    /// The monotonic time until which `offset` is recent enough for [`now`](Self::now).
    fresh_until: AtomicU64,
}

impl UnixTime {
    pub fn new(os: &impl OsClocks) -> Self {
        Self { offset: AtomicU64::new(Sample::take(os).offset().0), fresh_until: AtomicU64::new(0) }
    }

    /// The current time. Most calls read only the monotonic clock.
    pub fn now(&self, os: &impl OsClocks) -> Timestamp {
        let monotonic = os.monotonic();
        // Acquire: a thread that skips the wall clock must see the offset from the thread that read
        // it.
        if monotonic.0 < self.fresh_until.load(Ordering::Acquire) {
            return self.offset().after(apply_slew(monotonic));
        }
        let now = self.follow(Sample::take(os));
        // Release: pairs with the load above. `fetch_max`, so that a late thread cannot lower the
        // value.
        self.fresh_until.fetch_max(monotonic.saturating_add(WALL_INTERVAL).0, Ordering::Release);
        now
    }

    /// Catches up with the wall clock if that is ahead, and returns the time of `sample`.
    pub fn follow(&self, sample: Sample) -> Timestamp {
        let (mut offset, target) = (self.offset(), sample.offset());
        if target > offset && target.since(offset) <= MAX_JUMP {
            // Relaxed: the word publishes nothing else, and `fetch_max` is commutative.
            offset = target.max(Timestamp(self.offset.fetch_max(target.0, Ordering::Relaxed)));
        }
        offset.after(apply_slew(sample.monotonic))
    }

    fn offset(&self) -> Timestamp {
        // Relaxed: coherence alone keeps a later reading from seeing an earlier, lower offset.
        Timestamp(self.offset.load(Ordering::Relaxed))
    }
}
