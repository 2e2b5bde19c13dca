//! Window boundaries that follow a calendar: weeks, months or a time zone.
//!
//! Computing a boundary takes divisions and a search, so the two boundaries of the current window
//! are cached. The first caller whose clock reading is outside them updates the cache.

// Not loom's atomics: the cache changes no result, so there is no schedule to explore.
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::policy::Calendar;
use crate::units::{Nanos, Timestamp};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Clone, Debug)]
pub(super) struct CalendarGrid {
    cached_start: CachedBoundary,
    cached_end: CachedBoundary,
    /// The clock's reading at the Unix epoch.
    origin: Timestamp,
    calendar: Calendar,
    /// The calendar's number for window 0.
    first: i64,
    /// The index of the last window. Time saturates in it, instead of wrapping.
    pub last: u64,
}

/// When window `index` starts, as `[ index | seconds since the Unix epoch ]`.
#[derive(Clone, Copy)]
struct Boundary(u64);

impl Boundary {
    /// Enough to exceed the range of a clock. The maximum value means never.
    const SECOND_BITS: u32 = 35;
    const NEVER: u64 = (1 << Self::SECOND_BITS) - 1;

    #[inline(always)]
    fn index(self) -> u64 {
        self.0 >> Self::SECOND_BITS
    }

    #[inline(always)]
    fn since_epoch(self) -> Nanos {
        Nanos((self.0 & Self::NEVER).saturating_mul(NANOS_PER_SECOND))
    }
}

/// Relaxed: a boundary is one self-contained word that stays valid, and it publishes nothing else.
/// Readers check its index, so a stale one, or a pair from two writers, only causes a
/// recomputation.
#[derive(Debug, Default)]
struct CachedBoundary(AtomicU64);

impl Clone for CachedBoundary {
    fn clone(&self) -> Self {
        Self(AtomicU64::new(self.get().0))
    }
}

impl CachedBoundary {
    #[inline(always)]
    fn get(&self) -> Boundary {
        Boundary(self.0.load(Relaxed))
    }

    fn set(&self, boundary: Boundary) {
        self.0.store(boundary.0, Relaxed);
    }
}

impl CalendarGrid {
    pub fn new(calendar: Calendar, origin: Timestamp, first: i64, last: u64) -> Self {
        debug_assert!(
            last + 1 < 1 << (u64::BITS - Boundary::SECOND_BITS),
            "`last` must fit the index bits"
        );
        let (cached_start, cached_end) = Default::default();
        let grid = Self { cached_start, cached_end, origin, calendar, first, last };
        grid.cache_window(0);
        grid
    }

    /// The index of the window that contains `now`, or `floor` if that is later.
    #[inline(always)]
    pub fn index_at(&self, now: Timestamp, floor: u64) -> u64 {
        let cached_end = self.cached_end.get();
        if cached_end.index() == floor + 1 && now < self.time_of(cached_end) {
            return floor;
        }
        self.lookup_cached(now).unwrap_or_else(|| self.compute_and_cache(now)).max(floor)
    }

    /// The index of the window that contains `time`. That may be long past, so it is not cached.
    #[inline(always)]
    pub fn locate(&self, time: Timestamp) -> u64 {
        self.lookup_cached(time).unwrap_or_else(|| self.compute_index(time))
    }

    /// Nanoseconds from `now` until window `index` starts.
    #[inline(always)]
    pub fn until(&self, index: u64, now: Timestamp) -> Nanos {
        let cached_end = self.cached_end.get();
        match if index == cached_end.index() {
            self.time_of(cached_end)
        } else {
            self.start_of(index)
        } {
            Timestamp::NEVER => Nanos::NEVER,
            start => start.since(now),
        }
    }

    /// When window `index` starts.
    #[cold]
    pub fn start_of(&self, index: u64) -> Timestamp {
        self.time_of(self.compute_boundary(index))
    }

    #[inline(always)]
    fn time_of(&self, boundary: Boundary) -> Timestamp {
        self.origin.after(boundary.since_epoch())
    }

    /// The cached window's index, if it contains `time`. Window 0 also contains all earlier times.
    #[inline(always)]
    fn lookup_cached(&self, time: Timestamp) -> Option<u64> {
        let (cached_start, cached_end) = (self.cached_start.get(), self.cached_end.get());
        let has_started = time >= self.time_of(cached_start) || cached_start.index() == 0;
        (cached_start.index() + 1 == cached_end.index()
            && has_started
            && time < self.time_of(cached_end))
        .then_some(cached_start.index())
    }

    #[cold]
    fn compute_index(&self, time: Timestamp) -> u64 {
        let window = self.calendar.window_at(unix_second(time, self.origin));
        u64::try_from(window - self.first).unwrap_or(0).min(self.last)
    }

    #[cold]
    fn compute_and_cache(&self, now: Timestamp) -> u64 {
        let index = self.compute_index(now);
        self.cache_window(index);
        index
    }

    fn cache_window(&self, index: u64) {
        self.cached_start.set(self.compute_boundary(index));
        self.cached_end.set(self.compute_boundary(index + 1));
    }

    fn compute_boundary(&self, index: u64) -> Boundary {
        debug_assert!(index <= self.last + 1, "the index must not pass the last window");
        let second = match index > self.last {
            true => Boundary::NEVER,
            // The first week starts before the epoch, which is outside a clock's range.
            false => self.calendar.start_of(self.first + index as i64).max(0) as u64,
        };
        Boundary(index << Boundary::SECOND_BITS | second.min(Boundary::NEVER))
    }
}

pub(super) fn unix_second(time: Timestamp, origin: Timestamp) -> i64 {
    (time.since(origin).0 / NANOS_PER_SECOND) as i64
}
