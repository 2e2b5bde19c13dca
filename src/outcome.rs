//! What a decision returns.

use core::{fmt, time::Duration};

use crate::name::LimitName;
use crate::units::{Nanos, Tokens};

pub(crate) type Outcome = Result<Granted, Denied>;

/// A limit's status after a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    pub limit: Tokens,
    pub remaining: Tokens,
    pub full_after: Nanos,
    pub index: usize,
}

impl Status {
    /// The status of a request to which no limit applies.
    #[cfg(feature = "std")]
    pub const UNLIMITED: Self =
        Self { limit: Tokens::MAX, remaining: Tokens::MAX, full_after: Nanos::ZERO, index: 0 };

    #[inline]
    pub fn new(limit: Tokens, remaining: Tokens, full_after: Nanos) -> Self {
        Self { limit, remaining, full_after, index: 0 }
    }

    /// A denial because the limit is exhausted for the next `wait`.
    #[inline]
    pub fn deny(self, wait: Nanos) -> Denied {
        Denied { status: self, wait, reason: Reason::Exhausted, name: None }
    }

    /// A denial of a cost that is above the limit.
    #[inline]
    pub fn too_large(self) -> Denied {
        self.deny(Nanos::NEVER).because(Reason::TooLarge)
    }
}

/// Why a request was denied.
///
#[doc = example!(
    "limiter.try_acquire(10)?;",
    "assert_eq!(limiter.try_acquire(1).unwrap_err().reason(), Reason::Exhausted);",
    "assert_eq!(limiter.try_acquire(11).unwrap_err().reason(), Reason::TooLarge);"
)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
// A whole word. Otherwise outcomes are copied in unaligned parts, which defeats store forwarding.
#[repr(u64)]
pub enum Reason {
    /// Too little of the limit is left for now.
    Exhausted,
    /// The cost is above the limit, so it can never fit.
    TooLarge,
    /// As many callers are waiting as `max_waiters`, or a leaky bucket's capacity, allows.
    QueueFull,
    /// The wait would be longer than the caller allowed, or has been.
    TimedOut,
    /// The key is new, and its table is full and set to `WhenFull::Refuse`.
    TableFull,
    /// The key is blocked, by `Quotas::block` or by its plan's ban.
    Blocked,
    /// Too much is in flight. Nobody knows when that will end, so the wait given is zero.
    InFlight,
    /// The cost names a limit that the key's plan does not have. That is a programming error.
    UnknownLimit,
    /// The server that holds the limits gave no decision, and nothing else may decide for it.
    Unavailable,
    /// An `AdaptiveLimiter` shed the request. The retry time is a jittered suggestion.
    Overloaded,
}

/// A request that was admitted, and the limit's status afterwards.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, ManualClock, Rate, TokenBucket};
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(10)), ManualClock::new())?;
/// let granted = limiter.try_acquire(4)?;
/// assert_eq!((granted.limit(), granted.remaining(), granted.index()), (10, 6, 0));
/// assert_eq!(granted.full_after(), Duration::from_millis(400));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Granted {
    pub(crate) status: Status,
}

/// A request that was denied. Nothing was spent.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, ManualClock, Rate, TokenBucket};
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(10)), ManualClock::new())?;
/// limiter.try_acquire(9)?;
/// let denied = limiter.try_acquire(3).unwrap_err();
/// assert_eq!((denied.limit(), denied.remaining(), denied.index()), (10, 1, 0));
/// assert_eq!(denied.retry_after(), Some(Duration::from_millis(200)));
/// assert_eq!(denied.full_after(), Duration::from_millis(900));
/// assert_eq!(limiter.try_acquire(11).unwrap_err().retry_after(), None);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Denied {
    pub(crate) status: Status,
    pub(crate) wait: Nanos,
    pub(crate) reason: Reason,
    /// The limit that denied the request, or with `Reason::Unavailable` the cause.
    pub(crate) name: Option<LimitName>,
}

macro_rules! report_status {
    ($($outcome:ty),*) => {$(
        impl $outcome {
            /// The most that can be admitted at once: the burst, capacity or window amount.
            #[inline]
            pub fn limit(&self) -> u64 {
                self.status.limit.0
            }

            /// The whole tokens left after this decision.
            #[inline]
            pub fn remaining(&self) -> u64 {
                self.status.remaining.0
            }

            /// The time until the whole limit is available again, or `Duration::MAX` for never.
            #[inline]
            pub fn full_after(&self) -> Duration {
                self.status.full_after.finite().unwrap_or(Duration::MAX)
            }

            /// Which of several combined limits this describes: the one that denied with the
            /// longest wait, or for a grant the one with the least remaining. Otherwise 0.
            #[inline]
            pub fn index(&self) -> usize {
                self.status.index
            }
        }
    )*};
}
report_status!(Granted, Denied);

impl Denied {
    /// Why the request was denied; see [`Reason`] for an example.
    #[inline]
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the plan's limit that this describes, for a denial by one of `Quotas`' limits.
    #[inline]
    pub fn limit_name(&self) -> Option<&'static str> {
        self.name.filter(|_| self.reason != Reason::Unavailable).map(LimitName::as_str)
    }

    #[cfg(feature = "std")]
    pub(crate) fn named(self, name: LimitName) -> Self {
        Self { name: Some(name), ..self }
    }

    #[cfg(feature = "std")]
    pub(crate) fn with_limit(self, limit: Tokens) -> Self {
        Self { status: Status { limit, ..self.status }, ..self }
    }

    /// How long a waiter with `timeout` left sleeps before it retries, or the denial if it should
    /// not wait.
    #[cfg(feature = "std")]
    pub(crate) fn pause_within(self, timeout: Nanos) -> Result<Nanos, Self> {
        match self.reason {
            // The end of an in-flight request is unpredictable, but it wakes the first waiter.
            Reason::InFlight if !timeout.is_zero() => Ok(Nanos::NEVER),
            Reason::InFlight | Reason::Unavailable => Err(self),
            _ => self.wait_within(timeout),
        }
    }

    #[cfg(feature = "std")]
    pub(crate) fn unknown_limit() -> Self {
        let status = Status::new(Tokens::ZERO, Tokens::ZERO, Nanos::ZERO);
        status.deny(Nanos::NEVER).because(Reason::UnknownLimit)
    }

    /// The denial of a key that is blocked for `wait`, given any denial `by_limits` and the status
    /// of its `first` limit. Its wait covers the limits too, so a caller that obeys it is not
    /// banned again.
    #[cfg(feature = "std")]
    pub(crate) fn blocked(by_limits: Option<Self>, first: Option<Status>, wait: Nanos) -> Self {
        let first = first.unwrap_or(Status::new(Tokens::ZERO, Tokens::ZERO, wait));
        let denied = by_limits.unwrap_or(first.deny(wait));
        if denied.reason == Reason::TooLarge {
            return denied;
        }
        let full_after = denied.status.full_after.max(wait);
        let status = Status { remaining: Tokens::ZERO, full_after, ..denied.status };
        Self { status, wait: denied.wait.max(wait), reason: Reason::Blocked, ..denied }
    }

    /// Whether this denial of a waiter triggers a ban on the limit `name`.
    #[cfg(feature = "std")]
    pub(crate) fn is_violation_of(self, name: LimitName) -> bool {
        let is_exhausted = matches!(self.reason, Reason::Exhausted | Reason::TimedOut);
        is_exhausted && !self.wait.is_zero() && self.name == Some(name)
    }

    /// The denial of `cost` when `in_flight` permits are in use.
    #[cfg(feature = "std")]
    pub(crate) fn in_flight(limit: Tokens, in_flight: Tokens, cost: Tokens) -> Self {
        let status = Status::new(limit, limit.saturating_sub(in_flight), Nanos::ZERO);
        if cost > limit {
            status.too_large()
        } else {
            status.deny(Nanos::ZERO).because(Reason::InFlight)
        }
    }

    #[inline]
    pub(crate) fn because(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }

    /// This denial with the reason `TimedOut`. An infinite wait and other reasons are more
    /// specific, and are kept.
    #[cfg(feature = "std")]
    pub(crate) fn timed_out(self) -> Self {
        let is_finite_exhaustion = self.reason == Reason::Exhausted && self.wait != Nanos::NEVER;
        if is_finite_exhaustion { self.because(Reason::TimedOut) } else { self }
    }

    /// The wait, if it is finite and at most `timeout`.
    #[cfg(feature = "std")]
    pub(crate) fn wait_within(self, timeout: Nanos) -> Result<Nanos, Self> {
        let is_within_timeout = self.wait != Nanos::NEVER && self.wait <= timeout;
        if is_within_timeout { Ok(self.wait) } else { Err(self.timed_out()) }
    }

    /// This denial, as that of the limit at `index` among several.
    #[cfg(feature = "std")]
    pub(crate) fn at_index(self, index: usize) -> Self {
        Self { status: Status { index, ..self.status }, ..self }
    }

    /// How long until the same request would pass, if nothing else is spent meanwhile.
    ///
    /// `None` means that waiting cannot help: the cost is above the limit, or nothing refills.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        self.wait.finite()
    }
}

impl Status {
    fn begin_debug_struct<'a, 'b>(
        &self,
        name: &str,
        f: &'a mut fmt::Formatter<'b>,
    ) -> fmt::DebugStruct<'a, 'b> {
        let mut fields = f.debug_struct(name);
        fields.field("limit", &self.limit.0).field("remaining", &self.remaining.0);
        fields.field("full_after", &self.full_after.finite()).field("index", &self.index);
        fields
    }
}

impl fmt::Debug for Granted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.status.begin_debug_struct("Granted", f).finish()
    }
}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.status
            .begin_debug_struct("Denied", f)
            .field("limit_name", &self.limit_name())
            .field("reason", &self.reason)
            .field("retry_after", &self.retry_after())
            .finish()
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, remaining) = (self.limit(), self.remaining());
        if let Some(name) = self.name {
            write!(f, "{}: ", name.as_str())?;
        }
        match self.reason {
            Reason::InFlight => return write!(f, "in-flight limit of {limit} reached"),
            Reason::UnknownLimit => {
                return f.write_str("the cost names a limit that is not in the key's plan");
            }
            Reason::Blocked if self.wait == Nanos::NEVER => {
                return f.write_str("blocked indefinitely");
            }
            Reason::Blocked => f.write_str("blocked; "),
            Reason::Unavailable => f.write_str("the limiter's server is unavailable; "),
            Reason::Overloaded => f.write_str("the service is overloaded; "),
            Reason::QueueFull => f.write_str("rate limited, and too many callers are waiting; "),
            Reason::TableFull => f.write_str("the limiter's key table is full; "),
            _ => write!(f, "rate limited with {remaining} of {limit} remaining; "),
        }?;
        match self.retry_after() {
            Some(wait) => write!(f, "retry after {wait:?}"),
            None => f.write_str("waiting cannot make this cost fit"),
        }
    }
}

impl core::error::Error for Denied {}

/// The status that either outcome reports.
#[inline]
pub(crate) fn status_of(outcome: Outcome) -> Status {
    outcome.map_or_else(|denied| denied.status, |granted| granted.status)
}
