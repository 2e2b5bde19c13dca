//! A request in the fair queue, as a [`Wait`] that a future or a thread can drive.

use std::task::Waker;

use super::fair_queue::WaiterState;
use super::flows::Ticket;
use super::priority::Priority;
use super::shared::{Completion, Shared, Slot};
use crate::clock::Clock;
use crate::outcome::Denied;
use crate::units::{KeyHash, Timestamp};
use crate::wait::{Pause, Progress, Wait};

pub(crate) struct FairWaiter<'a> {
    shared: &'a Shared,
    /// `None` once the result has been returned.
    ticket: Option<Ticket>,
    priority: Priority,
    enqueued_at: Timestamp,
    deadline: Timestamp,
}

impl<'a> FairWaiter<'a> {
    /// Queues a request, unless it is denied at once.
    pub fn enqueue(
        shared: &'a Shared,
        tenant: KeyHash,
        priority: Priority,
    ) -> Result<Self, Denied> {
        let waiter = shared.with_state(|state, context| {
            let max_wait = shared.compute_max_wait(state);
            let (enqueued_at, deadline) = (context.now, context.now.after(max_wait));
            let ticket = state.queue.push(tenant, priority, deadline, context)?;
            Some(Self { shared, ticket: Some(ticket), priority, enqueued_at, deadline })
        });
        waiter.ok_or_else(|| shared.deny(priority))
    }
}

impl Wait for FairWaiter<'_> {
    type Output = Result<Slot, Denied>;

    fn advance(&mut self, waker: &Waker) -> Progress<Self::Output> {
        let ticket = self.ticket.expect("a finished wait is not advanced");
        let mut waker = Some(waker.clone());
        let state = self
            .shared
            .with_state(|state, context| state.queue.poll_waiter(ticket, &mut waker, context));
        let result = match state {
            WaiterState::Waiting => return Progress::Paused(Pause::ForOthers(self.deadline)),
            WaiterState::Admitted(admitted_at, receipt) => {
                self.shared.record_admission(admitted_at.since(self.enqueued_at));
                Ok(Slot { admitted_at, priority: self.priority, receipt: Some(receipt) })
            }
            WaiterState::Denied => Err(self.shared.deny(self.priority)),
        };
        self.ticket = None;
        Progress::Done(result)
    }

    fn clock(&self) -> &dyn Clock {
        &self.shared.clock
    }
}

impl Drop for FairWaiter<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let (state, _waker) = self.shared.with_state(|state, _| state.queue.remove_waiter(ticket));
        if let WaiterState::Admitted(admitted_at, receipt) = state {
            self.shared.release(
                Slot { admitted_at, priority: self.priority, receipt: Some(receipt) },
                Completion::Skipped,
            );
        }
    }
}
