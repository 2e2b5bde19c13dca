//! An entry in a key's queue: admission to the queue, and waiting until it is first.

use std::task::Waker;

use super::{Pause, Progress};
use crate::algorithm::Ahead;
use crate::clock::Clock;
use crate::outcome::{Denied, Reason};
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};
use crate::wait::queue::{Caller, Queue, Ticket};
use crate::wait::queues::WaitQueues;

/// Timers that are due together fire in any order. So a waiter whose deadline coincides with the
/// due time of the first waiter extends its deadline by this much.
const TIMER_TICK: Nanos = Nanos(1_000_000);

/// What a caller would wait for, and for how long.
#[derive(Clone, Copy)]
pub(crate) struct WaitRequest<'a> {
    pub queues: &'a WaitQueues,
    pub clock: &'a dyn Clock,
    pub key: KeyHash,
    pub cost: Tokens,
    pub max_wait: Nanos,
    pub caller: Caller,
}

impl WaitRequest<'_> {
    /// The wait in `estimate`, if the caller may queue for it behind those `ahead`.
    pub fn admit(&self, estimate: Denied, ahead: Ahead) -> Result<Nanos, Denied> {
        let must_wait =
            !estimate.wait.is_zero() || ahead.waiters > 0 || estimate.reason == Reason::InFlight;
        // A shaper of capacity 1 is filled by the caller just released, so it still admits one
        // waiter.
        let is_sole_waiter = estimate.limit() == 1 && ahead.waiters == 0;
        let estimate = match estimate.reason {
            Reason::QueueFull if is_sole_waiter => estimate.because(Reason::Exhausted),
            Reason::QueueFull => return Err(estimate),
            _ => estimate,
        };
        let wait = estimate.wait_within(self.max_wait)?;
        match estimate.reason {
            _ if !must_wait || ahead.waiters < self.queues.max_waiters() => Ok(wait),
            Reason::TableFull => Err(estimate),
            _ => Err(estimate.because(Reason::QueueFull)),
        }
    }
}

/// The deadline passed while the wait depended on other callers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimedOut;

/// An entry in a queue, removed on drop.
pub(crate) struct Waiter<'a> {
    queues: &'a WaitQueues,
    pub clock: &'a dyn Clock,
    key: KeyHash,
    ticket: Ticket,
    joined: Timestamp,
    pub deadline: Timestamp,
}

impl<'a> Waiter<'a> {
    /// Joins the back of the queue, if `admit` succeeds. That runs under the queue's lock, and
    /// returns the estimated wait if it is known; see [`WaitRequest::admit`].
    pub fn join<E>(
        request: WaitRequest<'a>,
        mut admit: impl FnMut(Ahead) -> Result<Option<Nanos>, E>,
    ) -> Result<Self, E> {
        let WaitRequest { queues, clock, key, cost, max_wait, caller } = request;
        queues.lock(key, |queue| {
            let (ahead, joined) = (queue.ahead(), clock.now());
            let estimate = admit(ahead).or_else(|denied| {
                // If every new waiter is denied, no other caller would detect a stalled one.
                queue.check_all_stalled(joined);
                let left = queue.ahead();
                if left.waiters < ahead.waiters { admit(left) } else { Err(denied) }
            })?;
            let ticket = queue.push(cost, caller, joined, estimate);
            Ok(Self { queues, clock, key, ticket, joined, deadline: joined.after(max_wait) })
        })
    }

    /// The time remaining until the deadline.
    pub fn timeout(&self) -> Nanos {
        match self.deadline {
            Timestamp::NEVER => Nanos::NEVER,
            // A clock that steps back must not lengthen it.
            deadline => deadline.since(self.clock.now().max(self.joined)),
        }
    }

    /// Runs `serve` under the queue's lock if this waiter is first. Otherwise it monitors the
    /// waiters ahead, and `waker` is woken when it is first.
    pub fn when_first<T>(
        &self,
        waker: &Waker,
        serve: impl FnOnce(&mut Queue, Ticket) -> Progress<T>,
    ) -> Progress<Result<T, TimedOut>> {
        self.lock(|queue, ticket| {
            queue.register_waker(ticket, waker);
            if !queue.is_first(ticket)
                && let Some(progress) = self.wait_behind(queue)
            {
                return progress.map(Err);
            }
            let progress = serve(queue, ticket);
            if let Progress::Paused(pause) = progress {
                queue.set_due(ticket, pause.until());
            }
            progress.map(Ok)
        })
    }

    /// `None` if all the waiters ahead have stalled and were skipped.
    fn wait_behind(&self, queue: &mut Queue) -> Option<Progress<TimedOut>> {
        let (now, deadline) = (self.clock.now(), self.deadline);
        if now >= deadline {
            // Force a final check, which may unblock later callers even if this one times out.
            queue.set_due(self.ticket, now);
        }
        let next_check = queue.monitor_ahead(self.ticket, now);
        let is_deadline_extended =
            self.joined < deadline && now >= deadline && queue.is_first_overdue(now);
        let deadline = if is_deadline_extended { deadline.after(TIMER_TICK) } else { deadline };
        (!queue.is_first(self.ticket)).then(|| match now < deadline {
            true => Progress::Paused(Pause::ForOthers(next_check.min(deadline))),
            false => Progress::Done(TimedOut),
        })
    }

    /// Holds the queue position while the caller sleeps for `duration` in another queue.
    pub fn hold_position(&self, waker: &Waker, duration: Nanos) {
        let due = self.clock.now().after(duration);
        self.lock(|queue, ticket| {
            queue.register_waker(ticket, waker);
            queue.hold_position(ticket, due);
        });
    }

    pub fn lock<T>(&self, visit: impl FnOnce(&mut Queue, Ticket) -> T) -> T {
        self.queues.lock(self.key, |queue| visit(queue, self.ticket))
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.lock(Queue::remove);
    }
}
