//! Everything that one customer is allowed.

use std::time::Duration;

use super::AnyPolicy;
use crate::error::ConfigError;

pub(crate) const MAX_LIMITS: usize = 16;
const MAX_NAME_BYTES: usize = 64;

/// Named limits that a request must all fit, with an optional cap on requests in flight and an
/// optional ban. It is plain data, which [`Quotas`](crate::Quotas) checks and enforces.
///
/// A plan has up to 16 limits. A name is up to 64 bytes, and its letter case matters.
///
/// ```
/// use tidegate::{FixedWindow, Plan, Rate, TokenBucket};
///
/// let plan = Plan::new()
///     .limit("requests", TokenBucket::new(Rate::per_minute(60)))
///     .limit("tokens", FixedWindow::new(Rate::per_month(1_000_000)))
///     .in_flight(4);
/// let limits: Vec<_> = plan.limits().map(|(name, policy)| (name, policy.limit())).collect();
/// assert_eq!(limits, [("requests", 60), ("tokens", 1_000_000)]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Plan {
    pub(crate) limits: Vec<(String, AnyPolicy)>,
    pub(crate) in_flight: Option<u64>,
    pub(crate) ban: Option<Ban>,
}

impl Plan {
    /// A plan that allows everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a limit. A key's usage follows its `name` from one plan to the next.
    pub fn limit(mut self, name: impl Into<String>, policy: impl Into<AnyPolicy>) -> Self {
        self.limits.push((name.into(), policy.into()));
        self
    }

    /// Lets each key hold at most `max_permits` [`Permit`](crate::Permit)s at once.
    pub fn in_flight(self, max_permits: u64) -> Self {
        Self { in_flight: Some(max_permits), ..self }
    }

    /// Blocks a key that keeps sending requests once a limit is exhausted; see [`Ban`] for an
    /// example.
    pub fn ban(self, ban: Ban) -> Self {
        Self { ban: Some(ban), ..self }
    }

    /// Each limit's name and policy, in the order of an outcome's `index`.
    pub fn limits(&self) -> impl ExactSizeIterator<Item = (&str, AnyPolicy)> {
        self.limits.iter().map(|(name, policy)| (name.as_str(), *policy))
    }

    /// Validates everything except the parameters of each policy.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if self.limits.len() > MAX_LIMITS {
            let (count, max_value) = (self.limits.len() as u64, MAX_LIMITS as u64);
            return Err(ConfigError::above(
                "the number of limits",
                count,
                max_value,
                "in one plan",
            ));
        }
        for (index, (name, policy)) in self.limits().enumerate() {
            if name.len() > MAX_NAME_BYTES {
                let (length, max_value) = (name.len() as u64, MAX_NAME_BYTES as u64);
                return Err(ConfigError::above("the length of a name", length, max_value, "bytes"));
            }
            if name.is_empty() || name.trim() != name {
                let advice = "needs a name, with no space at either end";
                return Err(ConfigError::new(format_args!("the limit {name:?} {advice}")));
            }
            if self.limits().take(index).any(|(earlier, _)| earlier == name) {
                let advice = "give each its own name";
                return Err(ConfigError::new(format_args!(
                    "two limits are named {name:?}; {advice}"
                )));
            }
            policy.check_starts_full().map_err(|error| error.in_limit(name))?;
        }
        self.ban.as_ref().map_or(Ok(()), |ban| ban.check(self))
    }
}

/// Blocks a key when the named limit denies it.
///
/// ```
/// # use {std::time::Duration, tidegate::*};
/// # futures_executor::block_on(async {
/// let hour = Duration::from_hours(1);
/// let plan = Plan::new()
///     .limit("attempts", SlidingWindow::new(Rate::per_minute(1)))
///     .ban(Ban::new("attempts", hour).doubling_up_to(24 * hour));
/// let logins = Quotas::in_memory_with_clock(plan, 1_000, ManualClock::new())?;
/// logins.try_acquire("alice", 1).await?;
/// let denied = logins.try_acquire("alice", 1).await.unwrap_err();
/// assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(hour)));
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Ban {
    pub(crate) limit: String,
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

impl Ban {
    /// A block of `duration` each time.
    pub fn new(limit: impl Into<String>, duration: Duration) -> Self {
        Self { limit: limit.into(), first: duration, longest: duration }
    }

    /// Makes each ban twice as long as the key's last, up to `max_duration`. A key with no
    /// violation for `max_duration` after a ban starts again from the initial duration.
    pub fn doubling_up_to(self, max_duration: Duration) -> Self {
        Self { longest: max_duration, ..self }
    }

    fn check(&self, plan: &Plan) -> Result<(), ConfigError> {
        let Self { limit, first, longest } = self;
        if !plan.limits().any(|(name, _)| name == limit) {
            let known = plan.limits().map(|(name, _)| name);
            return Err(ConfigError::new(format_args!(
                "the ban: {}",
                unknown_limit_error(limit, known)
            )));
        }
        if first.is_zero() {
            return Err(ConfigError::new("the ban must last longer than zero"));
        }
        if longest < first {
            return Err(ConfigError::new(format_args!(
                "the ban starts at {first:?}, so it cannot double up to {longest:?}"
            )));
        }
        Ok(())
    }
}

/// The error for a name that is not among those `known`.
pub(crate) fn unknown_limit_error<'a>(
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> ConfigError {
    let known: Vec<_> = known.collect();
    ConfigError::new(format_args!("no limit is named {name:?}; the plan has {known:?}"))
}
