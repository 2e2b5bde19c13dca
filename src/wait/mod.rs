//! Waiting. Each kind of wait is a state machine, a [`Wait`], which a thread or a future can drive.
//!
//! A [`Waiter`] is an entry in a key's queue, with a deadline. Once it is first, it either reserves
//! tokens ahead (`claim_waiter`) or repeats an attempt until that succeeds (`retry`).

mod block;
pub(crate) mod queue;
pub(crate) mod queues;
pub(crate) mod retry;
mod sleep;
mod waiter;

use std::task::Waker;

pub(crate) use block::block_on;
pub(crate) use sleep::{TaskBudget, poll_cooperatively, sleep_on};
pub(crate) use waiter::{TimedOut, WaitRequest, Waiter};

use crate::clock::Clock;
use crate::units::{Nanos, Timestamp};
use crate::wait::queue::recheck_interval;

pub(crate) trait Wait {
    type Output;

    /// Advances as far as possible without sleeping. `waker` is woken if the pause can end early.
    fn advance(&mut self, waker: &Waker) -> Progress<Self::Output>;

    /// The clock that the last pause was on.
    fn clock(&self) -> &dyn Clock;
}

pub(crate) enum Progress<T> {
    Done(T),
    Paused(Pause),
}

impl<T> Progress<T> {
    pub fn map<U>(self, f: impl FnOnce(T) -> U) -> Progress<U> {
        match self {
            Self::Done(output) => Progress::Done(f(output)),
            Self::Paused(pause) => Progress::Paused(pause),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pause {
    /// Tokens will be available at this time, so a simulated clock may jump to it.
    ForTokens(Timestamp),
    /// Another caller has to end the pause. Recheck at this time, which may be never.
    ForOthers(Timestamp),
}

impl Pause {
    pub fn until(self) -> Timestamp {
        let (Self::ForTokens(until) | Self::ForOthers(until)) = self;
        until
    }

    /// How long to sleep from `now`, for a caller that has already slept for `slept`.
    fn sleep_duration(self, now: Timestamp, slept: Nanos) -> Nanos {
        let (left, interval) = (self.until().since(now), recheck_interval(slept));
        match self {
            // Skip a recheck that would come just before the end of the pause.
            Self::ForTokens(_) if left.0 > interval.0 + interval.0 / 4 => interval,
            Self::ForOthers(Timestamp::NEVER) => Nanos::NEVER,
            _ => left,
        }
    }
}
