//! Sources of time.

#[cfg(feature = "std")]
pub(crate) mod default;
mod manual;
#[cfg(feature = "std")]
mod os;
#[cfg(feature = "std")]
mod shared_reading;
#[cfg(feature = "tokio")]
mod tokio;

use alloc::{boxed::Box, sync::Arc};

#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
#[cfg(feature = "std")]
pub use default::DefaultClock;
pub use manual::ManualClock;
#[cfg(feature = "std")]
pub use os::{MonotonicClock, SystemClock};
#[cfg(feature = "std")]
pub(crate) use shared_reading::SharedReading;

pub use crate::units::Timestamp;

/// There is no default clock without `std`: build limiters with `with_clock`.
#[cfg(not(feature = "std"))]
#[derive(Clone, Debug)]
pub enum DefaultClock {}

/// A source of time. It may step backwards; limiters create no tokens when it does.
///
/// The real clocks of this crate count from the Unix epoch, and the simulated ones start there.
///
/// ```
/// use tidegate::{Clock, Limiter, Rate, Timestamp, TokenBucket};
///
/// struct Uptime;
///
/// impl Clock for Uptime {
///     fn now(&self) -> Timestamp {
///         # let read_millisecond_counter = || 42;
///         Timestamp::from_nanos(read_millisecond_counter() * 1_000_000)
///     }
/// }
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(1)), Uptime)?;
/// assert!(limiter.try_acquire(1).is_ok());
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
///
/// A reference, `Box` or `Arc` of a clock is a clock, so one can be chosen at run time:
///
/// ```
/// use std::sync::Arc;
/// use tidegate::{Clock, Limiter, ManualClock, Rate, TokenBucket};
///
/// let clock: Arc<dyn Clock> = Arc::new(ManualClock::new());
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(1)), clock)?;
/// assert!(std::thread::spawn(move || limiter.try_acquire(1)).join().unwrap().is_ok());
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
pub trait Clock: Send + Sync {
    /// The current time.
    fn now(&self) -> Timestamp;

    /// The reading at which the calendar starts, and so where fixed windows are counted from.
    /// Zero unless overridden.
    fn origin(&self) -> Timestamp {
        Timestamp::default()
    }

    /// Called for a caller that is waiting until `deadline`. A simulated clock jumps there and
    /// returns `true`; a real one returns `false`, which is the default, and the caller sleeps.
    fn skip_to(&self, deadline: Timestamp) -> bool {
        let _ = deadline;
        false
    }

    /// Whether this is the process's [`DefaultClock`], whose instances all return the same time.
    #[doc(hidden)]
    #[allow(private_interfaces, reason = "the argument keeps other crates from overriding this")]
    fn is_shared(&self, _: Private) -> bool {
        false
    }
}

pub(crate) struct Private;

macro_rules! forward_clock {
    ($($pointer:ty),*) => {$(
        impl<C: Clock + ?Sized> Clock for $pointer {
            #[inline]
            fn now(&self) -> Timestamp {
                C::now(self)
            }

            fn origin(&self) -> Timestamp {
                C::origin(self)
            }

            fn skip_to(&self, deadline: Timestamp) -> bool {
                C::skip_to(self, deadline)
            }

            #[inline]
            #[allow(private_interfaces)]
            fn is_shared(&self, private: Private) -> bool {
                C::is_shared(self, private)
            }
        }
    )*};
}

forward_clock!(&C, Box<C>, Arc<C>);
