//! The calls that a model can make, and their replies.

use std::time::Duration;

use super::clock::Time;
use crate::{AnyPolicy, Denied, Granted};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Acquire(u64),
    TakeUpTo(u64),
    Charge(u64),
    Refund(u64),
    Reset,
    Peek(u64),
    Available,
    Reserve(u64),
    /// Cancels a reservation, by the order in which they were made.
    Cancel(usize),
    /// Joins the queue, and reserves ahead as its first waiter.
    Wait(u64),
    /// Drops that waiter.
    StopWaiting,
    /// Acquires from the call's limiter and then the other one, all or nothing.
    AcquireBoth(u64),
    SetPolicy(AnyPolicy),
    /// Puts a key of `Quotas` back on the default plan.
    ClearPlan,
    /// Releases a lease, as a thread does when it exits.
    ReleaseLease,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub operation: Operation,
    pub time: Time,
    /// Which key, limiter or lease.
    pub target: usize,
}

impl Operation {
    pub fn at(self, millis: u64) -> Call {
        Call { operation: self, time: Time::At(millis), target: 0 }
    }

    pub fn running(self, from: u64, step: u64) -> Call {
        Call { operation: self, time: Time::Running { from, step }, target: 0 }
    }
}

impl Call {
    pub fn on(self, target: usize) -> Self {
        Self { target, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Granted(Granted),
    Denied(Denied),
    Reserved(Duration),
    Count(u64),
    Done,
}

impl From<Result<Granted, Denied>> for Reply {
    fn from(outcome: Result<Granted, Denied>) -> Self {
        outcome.map_or_else(Self::Denied, Self::Granted)
    }
}

impl From<u64> for Reply {
    fn from(count: u64) -> Self {
        Self::Count(count)
    }
}

impl From<()> for Reply {
    fn from((): ()) -> Self {
        Self::Done
    }
}

impl Reply {
    pub fn is_denied(&self) -> bool {
        matches!(self, Self::Denied(_))
    }

    pub fn count(&self) -> u64 {
        let Self::Count(count) = self else { panic!("{self:?} is not a count") };
        *count
    }

    /// Whether this grants no more than `other` does.
    pub fn is_within(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Denied(_), _) | (Self::Granted(_), Self::Granted(_)) => true,
            (Self::Reserved(delay), Self::Reserved(other)) => delay >= other,
            (Self::Count(count), Self::Count(other)) => count <= other,
            _ => self == other,
        }
    }
}
