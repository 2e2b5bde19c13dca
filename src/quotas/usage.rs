//! Where a key stands, as a usage page shows it.

use std::time::Duration;

use crate::outcome::Status;

/// Where one key stands on its whole plan.
///
#[doc = quotas_example!(
    "let _permit = quotas.try_acquire(\"acme\", [(\"tokens\", 800)]).await?;",
    "let usage = quotas.usage(\"acme\").await;",
    "assert_eq!((usage.limits.len(), usage.in_flight, usage.blocked_for), (2, 1, None));",
    "assert!((&usage).into_iter().all(|limit| limit.remaining < limit.limit));",
    "let tokens = usage.get(\"tokens\").unwrap();",
    "assert_eq!((tokens.name, tokens.limit, tokens.remaining), (\"tokens\", 1_000, 200));",
    "assert_eq!(tokens.full_after, Duration::from_secs(48));"
)]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Every limit, in the plan's order.
    pub limits: Vec<LimitUsage>,
    /// How many permits count against the plan's cap. Without a cap, none are counted.
    pub in_flight: u64,
    /// How much longer a block or ban lasts.
    pub blocked_for: Option<Duration>,
}

/// Where one key stands on one limit; see [`Usage`] for an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LimitUsage {
    /// The limit's name in the plan.
    pub name: &'static str,
    /// The most that can be admitted at once: the burst, capacity or window amount.
    pub limit: u64,
    /// The whole tokens that could be spent now, were the key not blocked.
    pub remaining: u64,
    /// The time until the whole limit is available again, or `Duration::MAX` for never.
    pub full_after: Duration,
}

impl LimitUsage {
    pub(crate) fn new(name: &'static str, status: Status) -> Self {
        let full_after = status.full_after.finite().unwrap_or(Duration::MAX);
        Self { name, limit: status.limit.0, remaining: status.remaining.0, full_after }
    }
}

impl Usage {
    /// The limit of this name.
    pub fn get(&self, name: &str) -> Option<&LimitUsage> {
        self.limits.iter().find(|limit| limit.name == name)
    }
}

impl<'a> IntoIterator for &'a Usage {
    type Item = &'a LimitUsage;
    type IntoIter = std::slice::Iter<'a, LimitUsage>;

    fn into_iter(self) -> Self::IntoIter {
        self.limits.iter()
    }
}

impl IntoIterator for Usage {
    type Item = LimitUsage;
    type IntoIter = std::vec::IntoIter<LimitUsage>;

    fn into_iter(self) -> Self::IntoIter {
        self.limits.into_iter()
    }
}
