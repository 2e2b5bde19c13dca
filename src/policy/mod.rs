//! Policies: plain data that says what a limit is.

mod buckets;
mod calendar;
mod period;
#[cfg(feature = "std")]
mod plan;
mod rate;
#[cfg(feature = "serde")]
mod serde;
mod text;
mod windows;
mod zone;

pub use buckets::{Funnel, LeakyBucket, TokenBucket};
pub use windows::{FixedWindow, SlidingWindow};

pub(crate) use calendar::Calendar;
#[cfg(feature = "std")]
pub(crate) use plan::unknown_limit_error;
#[cfg(feature = "std")]
pub use plan::{Ban, Plan};
pub use rate::Rate;
pub use text::ParseRateError;

/// Any of the five policies, for a choice made at run time.
///
/// ```
/// use tidegate::{AnyPolicy, Limiter, Rate, SlidingWindow, TokenBucket};
///
/// let (rate, strict) = (Rate::per_minute(5), true);
/// let policy: AnyPolicy =
///     if strict { SlidingWindow::new(rate).into() } else { TokenBucket::new(rate).into() };
/// assert_eq!((policy.rate(), policy.limit()), (rate, 5));
/// assert_eq!(Limiter::new(policy)?.available(), 5);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AnyPolicy {
    /// See [`TokenBucket`].
    TokenBucket(TokenBucket),
    /// See [`LeakyBucket`].
    LeakyBucket(LeakyBucket),
    /// See [`Funnel`].
    Funnel(Funnel),
    /// See [`FixedWindow`].
    FixedWindow(FixedWindow),
    /// See [`SlidingWindow`].
    SlidingWindow(SlidingWindow),
}

impl AnyPolicy {
    /// The sustained rate.
    pub const fn rate(self) -> Rate {
        match self {
            Self::TokenBucket(TokenBucket { rate, .. })
            | Self::LeakyBucket(LeakyBucket { rate, .. })
            | Self::Funnel(Funnel { rate, .. })
            | Self::FixedWindow(FixedWindow { rate, .. })
            | Self::SlidingWindow(SlidingWindow { rate, .. }) => rate,
        }
    }

    /// The most that can be admitted at once: the burst, capacity or window amount.
    pub const fn limit(self) -> u64 {
        match self {
            Self::TokenBucket(TokenBucket { burst, .. }) => burst,
            Self::LeakyBucket(LeakyBucket { capacity, .. })
            | Self::Funnel(Funnel { capacity, .. }) => capacity,
            Self::FixedWindow(_) | Self::SlidingWindow(_) => self.rate().amount(),
        }
    }

    /// What the policy's builder calls a bucket's limit, for errors.
    pub(crate) fn limit_name(self) -> &'static str {
        if matches!(self, Self::TokenBucket(_)) { "burst" } else { "capacity" }
    }

    /// Whether waiting callers are spaced out even when tokens are available.
    pub(crate) fn shapes(self) -> bool {
        matches!(self, Self::LeakyBucket(_))
    }

    #[cfg(feature = "std")]
    pub(crate) fn is_window(self) -> bool {
        matches!(self, Self::FixedWindow(_) | Self::SlidingWindow(_))
    }

    /// Rejects a policy that starts below full, which cannot be applied to each of many keys.
    #[cfg(feature = "std")]
    pub(crate) fn check_starts_full(self) -> Result<(), crate::error::ConfigError> {
        let (initial, limit) = (self.initial(), self.limit());
        let reason = "an evicted key must equal a new one, so keys start full; omit `initial`";
        let error = || crate::error::ConfigError::below("initial", initial, limit, reason);
        (initial >= limit).then_some(()).ok_or_else(error)
    }

    /// The tokens that a new limiter starts with.
    pub(crate) fn initial(self) -> u64 {
        match self {
            Self::TokenBucket(TokenBucket { initial: Some(initial), .. }) => initial,
            _ => self.limit(),
        }
    }
}

macro_rules! into_any_policy {
    ($($policy:ident),*) => {$(
        impl From<$policy> for AnyPolicy {
            fn from(policy: $policy) -> Self {
                Self::$policy(policy)
            }
        }
    )*};
}
into_any_policy!(TokenBucket, LeakyBucket, Funnel, FixedWindow, SlidingWindow);

/// Wraps a policy so that its limiter gains `set_policy`. Fixed limiters pay nothing for this.
///
/// ```
/// use tidegate::{Changeable, Limiter, Rate, TokenBucket};
///
/// let limiter = Limiter::new(Changeable(TokenBucket::new(Rate::per_day(10))))?;
/// limiter.try_acquire(10)?;
/// limiter.set_policy(TokenBucket::new(Rate::per_day(15)))?;
/// assert_eq!(limiter.available(), 5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "std")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Changeable<P = TokenBucket>(pub P);

#[cfg(feature = "std")]
impl<P: Into<AnyPolicy>> From<Changeable<P>> for AnyPolicy {
    fn from(policy: Changeable<P>) -> Self {
        policy.0.into()
    }
}
