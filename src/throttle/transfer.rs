//! An adapter's request for tokens. It waits in the key's queue, as a [`ClaimWaiter`].

use std::sync::Arc;
use std::task::Waker;

use crate::algorithm::ReserveRequest;
use crate::clock::Clock;
use crate::limiter::Claim;
use crate::limiter::engine::DynLimiter;
use crate::limiter::waiting::ClaimWaiter;
use crate::outcome::{Denied, status_of};
use crate::state::RawReservation;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};
use crate::wait::queue::{Caller, Queue};
use crate::wait::{Pause, Progress, Wait};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Read,
    Write,
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    StreamItem,
}

/// Tokens for one chunk. They may be fewer than were requested.
pub(super) struct Grant {
    pub reservation: RawReservation,
    /// Set for a write on a limit that never refills. Drop it after the refund.
    pub _unsettled: Option<UnsettledWrite>,
}

/// A write in progress on a limit that never refills. It may still refund tokens, so no adapter
/// reports the limit as exhausted until this is dropped.
pub(super) struct UnsettledWrite {
    limiter: Arc<dyn DynLimiter>,
    key: KeyHash,
}

impl Drop for UnsettledWrite {
    fn drop(&mut self) {
        self.limiter.queues().lock(self.key, |queue| {
            queue.unsettled_writes -= 1;
            queue.wake_first();
        });
    }
}

fn never_refills(limiter: &dyn DynLimiter) -> bool {
    limiter.policy().rate().amount() == 0
}

/// A request for up to `cost` tokens.
#[derive(Clone, Copy)]
pub(super) struct Transfer<'a> {
    pub limiter: &'a Arc<dyn DynLimiter>,
    pub key: KeyHash,
    pub cost: Tokens,
    pub operation: Operation,
}

impl<'a> Transfer<'a> {
    /// Reserves `cost` if it is available now and the key has no waiters.
    pub fn try_reserve(self) -> Option<Grant> {
        let Self { limiter, key, cost, .. } = self;
        let mode = limiter.queues().reserve_mode();
        let request = ReserveRequest { cost, max_wait: Nanos::ZERO, mode };
        // One critical section, so no waiter sees the tokens spent and the write not yet counted.
        let grant = limiter.queues().lock(key, |queue| {
            if queue.has_waiters() {
                return None;
            }
            let reservation = limiter.reserve_locked(key, queue, request).ok()?;
            Some(self.create_grant(queue, reservation))
        })?;
        limiter.metrics().decided(true);
        Some(grant)
    }

    pub fn into_wait(self, caller: Caller) -> TransferWait<'a> {
        TransferWait { transfer: self, caller, started: self.limiter.now(), waiter: None }
    }

    fn create_grant(self, queue: &mut Queue, reservation: RawReservation) -> Grant {
        let Self { limiter, key, operation, .. } = self;
        let unsettled = (operation == Operation::Write && never_refills(&**limiter)).then(|| {
            queue.unsettled_writes += 1;
            UnsettledWrite { limiter: Arc::clone(limiter), key }
        });
        Grant { reservation, _unsettled: unsettled }
    }

    /// The claim for as much of `cost` as one grant can cover under the current policy.
    fn next_claim(self) -> Claim<'a> {
        let (limiter, key) = (&**self.limiter, self.key);
        // A remainder below `cost` is unusable unless the transfer is split: a window discards it,
        // and a limit that never refills does not add to it. Reads are split only in the second
        // case, since the bytes that stay withheld are lost by `into_inner`.
        let uses_remainder = match self.operation {
            Operation::Write => never_refills(limiter) || limiter.policy().is_window(),
            Operation::Read => never_refills(limiter),
            Operation::StreamItem => false,
        };
        let remainder = uses_remainder
            .then(|| status_of(limiter.peek(key, Tokens::ZERO)).remaining)
            .filter(|remainder| !remainder.is_zero());
        let max_cost = remainder.unwrap_or_else(|| Tokens(limiter.policy().limit().max(1)));
        Claim { limiter, key, cost: self.cost.min(max_cost) }
    }
}

/// Waits for a [`Transfer`]. It fails only if the limit is exhausted and never refills.
pub(super) struct TransferWait<'a> {
    transfer: Transfer<'a>,
    caller: Caller,
    started: Timestamp,
    waiter: Option<ClaimWaiter<'a>>,
}

impl Wait for TransferWait<'_> {
    type Output = Result<Grant, Denied>;

    fn advance(&mut self, waker: &Waker) -> Progress<Self::Output> {
        let transfer @ Transfer { limiter, operation, .. } = self.transfer;
        loop {
            let claim = transfer.next_claim();
            let waiter =
                self.waiter.get_or_insert_with(|| ClaimWaiter::join_unbounded(claim, self.caller));
            waiter.set_cost(claim.cost);
            let denied = match waiter.advance(waker) {
                Progress::Paused(pause) => return Progress::Paused(pause),
                Progress::Done(Err(denied)) => denied,
                Progress::Done(Ok(reservation)) => {
                    // This waiter is still first, so no other has been denied over these tokens.
                    let grant = waiter.lock(|queue, _| transfer.create_grant(queue, reservation));
                    limiter.metrics().waited(limiter.now().since(self.started));
                    return Progress::Done(Ok(grant));
                }
            };
            // A write that has settled since the denial has set the wake-up flag, and a later one
            // wakes `waker`. No new write starts while this waiter is first.
            let (is_woken, may_be_refunded) = waiter.lock(|queue, ticket| {
                queue.set_due(ticket, Timestamp::NEVER);
                (queue.take_wakeup(ticket), queue.unsettled_writes > 0)
            });
            if is_woken || transfer.next_claim().cost != waiter.claim.cost {
                continue;
            }
            return match operation {
                // A stream cannot report an error. It leaves the queue, so that it does not block
                // smaller costs, and tries again at each recheck interval.
                Operation::StreamItem => {
                    self.waiter = None;
                    Progress::Paused(Pause::ForTokens(Timestamp::NEVER))
                }
                _ if may_be_refunded => Progress::Paused(Pause::ForOthers(Timestamp::NEVER)),
                _ => Progress::Done(Err(denied)),
            };
        }
    }

    fn clock(&self) -> &dyn Clock {
        self.transfer.limiter.clock()
    }
}
