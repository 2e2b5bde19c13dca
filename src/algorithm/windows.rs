//! The boundaries of a fixed window.

use alloc::boxed::Box;

use super::Epoch;
use super::calendar::{CalendarGrid, unix_second};
use super::grid::Grid;
use crate::policy::{Calendar, FixedWindow};
use crate::units::{Nanos, Timestamp};

#[derive(Clone, Debug)]
pub(super) enum Windows {
    Even(Grid<true>),
    /// Boxed, so that its atomics do not stop the compiler from treating a rule as constant.
    Calendar(Box<CalendarGrid>),
}

impl Windows {
    /// `period` is the policy's, in nanoseconds, and is not zero.
    pub fn new(policy: FixedWindow, period: u64, epoch: Epoch) -> Self {
        let (earliest, lifetime) = epoch.time_range(policy.rate, period);
        let into_window = epoch.created.since(epoch.origin).0 % period;
        let this_window = Timestamp(epoch.created.0 - into_window);
        // The first window includes all earlier times, so starting it later skips a boundary.
        let start = match epoch.skips_boundary {
            true => this_window.after(Nanos(period)),
            false => {
                Timestamp(earliest.0.checked_sub(into_window).unwrap_or(this_window.0 % period))
            }
        };
        let even = Grid::new(start, period, 1, lifetime).expect("a lifetime is under 2^63 ns");
        let Some(calendar) = Calendar::from_policy(policy) else { return Self::Even(even) };
        let (time, later) = if epoch.skips_boundary { (epoch.created, 1) } else { (earliest, 0) };
        let first = calendar.window_at(unix_second(time, epoch.origin)) + later;
        Self::Calendar(Box::new(CalendarGrid::new(calendar, epoch.origin, first, even.last)))
    }

    /// The index of the window that contains `time`, which may be long past.
    #[inline(always)]
    pub fn locate(&self, time: Timestamp) -> u64 {
        match self {
            Self::Even(grid) => grid.index_at(time, 0),
            Self::Calendar(grid) => grid.locate(time),
        }
    }

    /// The index of the window that contains `now`, or `floor` if that is later.
    #[inline(always)]
    pub fn index_at(&self, now: Timestamp, floor: u64) -> u64 {
        match self {
            Self::Even(grid) => grid.index_at(now, floor),
            Self::Calendar(grid) => grid.index_at(now, floor),
        }
    }

    /// Nanoseconds from `now` until window `index` starts.
    #[inline(always)]
    pub fn until(&self, index: u64, now: Timestamp) -> Nanos {
        match self {
            Self::Even(grid) => grid.until(index, now),
            Self::Calendar(grid) => grid.until(index, now),
        }
    }

    /// When window `index` starts.
    pub fn start_of(&self, index: u64) -> Timestamp {
        match self {
            Self::Even(grid) => grid.start_of(index),
            Self::Calendar(grid) => grid.start_of(index),
        }
    }

    /// The index of the last window, in which time saturates.
    pub fn last(&self) -> u64 {
        match self {
            Self::Even(grid) => grid.last,
            Self::Calendar(grid) => grid.last,
        }
    }
}
