//! A type for each quantity, so that the compiler keeps them apart. All are 64-bit numbers.

use core::time::Duration;

/// Declares an amount that can be added to and taken from others of its kind.
macro_rules! quantity {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident;) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        $visibility struct $name(pub u64);

        #[allow(dead_code, reason = "not every quantity needs every operation")]
        impl $name {
            pub const ZERO: Self = Self(0);
            pub const MAX: Self = Self(u64::MAX);

            #[inline(always)]
            pub fn is_zero(self) -> bool {
                self.0 == 0
            }

            #[inline(always)]
            pub fn saturating_add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }

            #[inline(always)]
            pub fn saturating_sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }

            #[inline(always)]
            pub fn checked_sub(self, other: Self) -> Option<Self> {
                self.0.checked_sub(other.0).map(Self)
            }
        }

        impl core::ops::Add for $name {
            type Output = Self;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                Self(self.0 + other.0)
            }
        }

        impl core::ops::Sub for $name {
            type Output = Self;

            #[inline(always)]
            fn sub(self, other: Self) -> Self {
                Self(self.0 - other.0)
            }
        }
    };
}
pub(crate) use quantity;

quantity! {
    /// Whole tokens: a cost, a limit, or what remains of one.
    pub(crate) struct Tokens;
}

quantity! {
    /// A duration in nanoseconds.
    pub(crate) struct Nanos;
}

impl Nanos {
    /// An infinite duration.
    pub const NEVER: Self = Self::MAX;

    /// The duration, or `None` if it is infinite.
    #[inline]
    pub fn finite(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| Duration::from_nanos(self.0))
    }

    /// Whole seconds, rounded up, or `None` if the duration is infinite.
    #[inline]
    pub fn seconds(self) -> Option<u64> {
        (self != Self::NEVER).then(|| self.0.div_ceil(1_000_000_000))
    }
}

#[cfg(feature = "client")]
impl Nanos {
    /// Saturates. `seconds` must not be negative.
    pub fn from_secs_f64(seconds: f64) -> Self {
        Duration::try_from_secs_f64(seconds).map_or(Self::NEVER, Self::from)
    }

    pub fn as_secs_f64(self) -> f64 {
        Duration::from_nanos(self.0).as_secs_f64()
    }
}

impl From<Duration> for Nanos {
    /// Saturates, so that any duration past 584 years is [`Nanos::NEVER`].
    #[inline]
    fn from(duration: Duration) -> Self {
        u64::try_from(duration.as_nanos()).map_or(Self::NEVER, Self)
    }
}

/// A key's hash under a secret seed, which identifies the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyHash(pub u64);

impl KeyHash {
    /// The key of a limiter that has none, and the tag of a slot that was never used.
    pub const NONE: Self = Self(0);

    /// Never [`NONE`](Self::NONE).
    #[cfg(feature = "std")]
    #[inline(always)]
    pub fn from_key(key: &(impl core::hash::Hash + ?Sized), hasher: &ahash::RandomState) -> Self {
        Self(hasher.hash_one(key).max(1))
    }
}

/// How many policies a limiter had before a given one.
#[cfg(feature = "std")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PolicyVersion(u64);

#[cfg(feature = "std")]
impl PolicyVersion {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A reading of a [`Clock`](crate::Clock): nanoseconds since that clock's zero.
///
/// ```
/// use std::time::Duration;
/// use tidegate::Timestamp;
///
/// assert_eq!(Timestamp::from(Duration::from_micros(2)), Timestamp::from_nanos(2_000));
/// assert_eq!(Timestamp::from_nanos(7).as_nanos(), 7);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub(crate) u64);

impl Timestamp {
    /// The time `nanos` after the clock's zero.
    #[inline]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the clock's zero.
    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// A time that never comes.
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// The time `duration` later, or never.
    #[inline(always)]
    pub(crate) fn after(self, duration: Nanos) -> Self {
        Self(self.0.saturating_add(duration.0))
    }

    /// How long after `earlier` this is: zero if it is not later.
    #[inline(always)]
    pub(crate) fn since(self, earlier: Self) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }
}

impl From<Duration> for Timestamp {
    /// Saturates at 584 years.
    #[inline]
    fn from(since_zero: Duration) -> Self {
        Self(Nanos::from(since_zero).0)
    }
}
