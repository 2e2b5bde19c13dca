//! The default clock: the operating system's time, read at the speed of the CPU's counter.
//!
//! Each thread reads the OS clocks about once a millisecond, and uses the counter only to
//! interpolate until the next such reading. So a fault of the counter lasts at most that
//! millisecond, puts no reading further ahead than that, and errors do not accumulate.

mod calibration;
mod clocksource;
mod interpolator;
pub(crate) mod sources;
pub(crate) mod unix_time;
pub(crate) mod watchdog;

// loom's atomics work only inside a model, and these tests are too long for one.
#[cfg(all(test, not(feature = "loom")))]
mod tests;

use std::sync::LazyLock;

use self::calibration::Ticks;
use self::interpolator::{Interpolator, Timekeeper};
use self::sources::{COUNTER, Host};
#[cfg(feature = "tokio")]
use super::TokioClock;
use super::{Clock, Private, Timestamp};

static TIMEKEEPER: LazyLock<Timekeeper<Host>> = LazyLock::new(|| Timekeeper::new(Host::new()));

thread_local! {
    static INTERPOLATOR: Interpolator = const { Interpolator::new() };
}

/// Time since the Unix epoch, at the cost of one read of the CPU's counter.
///
/// It follows the wall clock forward, through a suspend too, but never back: after the wall clock
/// is set back, it runs 0.1% slow until the two agree. The counter only interpolates the
/// millisecond between readings of the OS clock, and is disabled if it steps back or Linux rejects
/// it.
///
/// All of these clocks in a process show the same time, except that one made while tokio's time is
/// paused is a `TokioClock`. So the code under test needs no clock parameter.
///
/// ```
/// use std::time::{Duration, SystemTime};
/// use tidegate::{Clock, DefaultClock};
///
/// let now = Duration::from_nanos(DefaultClock::new().now().as_nanos());
/// assert!(now.abs_diff(SystemTime::UNIX_EPOCH.elapsed()?) < Duration::from_secs(1));
/// # Ok::<(), std::time::SystemTimeError>(())
/// ```
#[derive(Clone, Debug)]
pub struct DefaultClock {
    /// `None` under paused time too, so that the common case takes a single test.
    counter: Option<&'static quanta::Clock>,
    #[cfg(feature = "tokio")]
    paused: Option<Box<TokioClock>>,
}

impl DefaultClock {
    /// The process's clock. The first call calibrates the counter, for about 1 ms.
    pub fn new() -> Self {
        #[cfg(feature = "tokio")]
        if let Some(paused) = TokioClock::if_paused() {
            return Self { counter: None, paused: Some(Box::new(paused)) };
        }
        Self {
            counter: TIMEKEEPER.uses_counter().then(|| &*COUNTER),
            #[cfg(feature = "tokio")]
            paused: None,
        }
    }

    #[cold]
    #[inline(never)]
    fn now_without_counter(&self) -> Timestamp {
        #[cfg(feature = "tokio")]
        if let Some(paused) = &self.paused {
            return paused.now();
        }
        let refresh = |interpolator: &Interpolator| interpolator.refresh(&TIMEKEEPER);
        // Some platforms destroy thread-locals while the thread's destructors still run.
        INTERPOLATOR.try_with(refresh).unwrap_or_else(|_| refresh(&Interpolator::new()))
    }
}

impl Default for DefaultClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for DefaultClock {
    #[inline(always)]
    fn now(&self) -> Timestamp {
        if let Some(counter) = self.counter {
            let ticks = Ticks(counter.raw());
            if let Ok(Some(now)) = INTERPOLATOR.try_with(|interpolator| interpolator.at(ticks)) {
                return now;
            }
        }
        self.now_without_counter()
    }

    #[inline(always)]
    #[allow(private_interfaces)]
    fn is_shared(&self, _: Private) -> bool {
        self.counter.is_some()
    }

    #[cfg(feature = "tokio")]
    fn skip_to(&self, deadline: Timestamp) -> bool {
        self.paused.as_ref().is_some_and(|paused| paused.skip_to(deadline))
    }
}
