//! The state of one limit as one response reports it, in any header family.

use crate::units::{Nanos, Tokens};

/// Bounds on the state that an upstream can make the client store for a key.
pub(in crate::client) const MAX_LIMITS: usize = 8;
pub(super) const MAX_NAME_BYTES: usize = 128;

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::client) enum Unit {
    Requests,
    ConcurrentRequests,
    Tokens,
    InputTokens,
    OutputTokens,
    ContentBytes,
}

impl Unit {
    pub const COUNT: usize = Self::ContentBytes as usize + 1;

    /// The unit that upstreams call `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "requests" => Self::Requests,
            "concurrent-requests" => Self::ConcurrentRequests,
            "tokens" => Self::Tokens,
            "input-tokens" => Self::InputTokens,
            "output-tokens" => Self::OutputTokens,
            "content-bytes" => Self::ContentBytes,
            _ => return None,
        })
    }

    /// Whether a request's cost in this unit comes from the caller's estimate.
    pub fn is_estimated(self) -> bool {
        !matches!(self, Self::Requests | Self::ConcurrentRequests)
    }
}

/// The hash of an IETF partition key, `pk`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::client) struct PartitionId(pub u64);

/// How a limit refills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::client) enum Refill {
    /// No refill is guaranteed before the reset.
    AtReset,
    /// Linearly, to be full at the reset.
    Linear,
}

#[derive(Clone, Debug)]
pub(in crate::client) struct Reading {
    /// Distinguishes the limits that count the same unit.
    pub name: String,
    pub unit: Unit,
    pub partition: Option<PartitionId>,
    pub limit: Option<Tokens>,
    pub remaining: Tokens,
    pub reset: Nanos,
    pub refill: Refill,
    /// How much the upstream charged for this request, if reported.
    pub cost: Option<Tokens>,
}

impl Reading {
    /// The reset of a limit that is reported without one.
    const DEFAULT_RESET: Nanos = Nanos(1_000_000_000);

    /// An unnamed window of requests.
    pub fn from_window(limit: Option<Tokens>, remaining: Tokens, reset: Option<Nanos>) -> Self {
        Self {
            name: String::new(),
            unit: Unit::Requests,
            partition: None,
            limit: limit.filter(|limit| !limit.is_zero()).map(|limit| limit.max(remaining)),
            remaining,
            reset: reset.unwrap_or(Self::DEFAULT_RESET),
            refill: Refill::AtReset,
            cost: None,
        }
    }

    /// A bucket that is full after `reset`.
    pub fn from_bucket(limit: Option<Tokens>, remaining: Tokens, reset: Option<Nanos>) -> Self {
        let refill = if reset.is_some() { Refill::Linear } else { Refill::AtReset };
        Self { refill, ..Self::from_window(limit, remaining, reset) }
    }
}
