//! A waiter for one claim. Only the first waiter holds a reservation, so dropping any other needs
//! no refund.
//!
//! The reservation is stored in the queue, where a refund or a change of policy can undo it.

use std::convert::Infallible;
use std::task::Waker;

use crate::algorithm::{Ahead, ReserveRequest};
use crate::limiter::Claim;
use crate::outcome::Denied;
use crate::state::RawReservation;
use crate::units::{Nanos, Tokens};
use crate::wait::queue::{Caller, GRACE, Queue, Ticket};
use crate::wait::{Pause, Progress, TimedOut, WaitRequest, Waiter};

impl<'a> Claim<'a> {
    pub(super) fn wait_request(&self, max_wait: Nanos, caller: Caller) -> WaitRequest<'a> {
        let Self { limiter, key, cost } = *self;
        WaitRequest {
            queues: limiter.queues(),
            clock: limiter.clock(),
            key,
            cost,
            max_wait,
            caller,
        }
    }

    /// Joins the key's queue, unless that is full or the wait would exceed `max_wait`.
    pub(crate) fn join(&self, max_wait: Nanos, caller: Caller) -> Result<Waiter<'a>, Denied> {
        let request = self.wait_request(max_wait, caller);
        Waiter::join(request, |ahead| request.admit(self.estimate_wait(ahead), ahead).map(Some))
    }

    /// The denial for a waiter whose deadline passed behind others.
    pub(crate) fn timed_out(&self) -> Denied {
        self.estimate_wait(Ahead::NOBODY).timed_out()
    }
}

/// It stays in the queue after it is done, so that its owner can refund tokens before the next
/// waiter reserves.
pub(crate) struct ClaimWaiter<'a> {
    pub claim: Claim<'a>,
    waiter: Waiter<'a>,
    /// False if the queue certainly holds no reservation of this waiter.
    may_have_reservation: bool,
}

impl<'a> ClaimWaiter<'a> {
    pub fn join(claim: Claim<'a>, max_wait: Nanos, caller: Caller) -> Result<Self, Denied> {
        Ok(Self { claim, waiter: claim.join(max_wait, caller)?, may_have_reservation: false })
    }

    /// Joins with no timeout, ignoring `max_waiters` and a leaky bucket's capacity. It is for I/O
    /// adapters, which apply backpressure instead of failing, and have one waiter per direction.
    pub fn join_unbounded(claim: Claim<'a>, caller: Caller) -> Self {
        let Ok(waiter) = Waiter::join(claim.wait_request(Nanos::NEVER, caller), |ahead| {
            let wait = claim.estimate_wait(ahead).wait;
            Ok::<_, Infallible>((wait != Nanos::NEVER).then_some(wait))
        });
        Self { claim, waiter, may_have_reservation: false }
    }

    /// Changes the cost for the next `advance`, unless the waiter may hold a reservation.
    pub fn set_cost(&mut self, cost: Tokens) {
        if !self.may_have_reservation {
            self.claim.cost = cost;
        }
    }

    /// See [`Waiter::lock`].
    pub fn lock<T>(&self, visit: impl FnOnce(&mut Queue, Ticket) -> T) -> T {
        self.waiter.lock(visit)
    }

    pub fn advance(&mut self, waker: &Waker) -> Progress<Result<RawReservation, Denied>> {
        let claim @ Claim { limiter, key, cost } = self.claim;
        let served = self.waiter.when_first(waker, |queue, ticket| {
            queue.take_wakeup(ticket);
            if let Some((_, displaced)) = queue.reservation.take_if(|(owner, _)| *owner != ticket) {
                limiter.undo(key, &displaced, displaced.cost());
            }
            let mut held = queue.reservation.take().map(|(_, reservation)| reservation);
            let progress = advance_reservation(claim, queue, &mut held, self.waiter.timeout());
            self.may_have_reservation = held.is_some();
            queue.reservation = held.map(|reservation| (ticket, reservation));
            // Under the same lock, so that a new waiter counts the tokens once: in the queue or in
            // the limit.
            let is_served = matches!(progress, Progress::Done(_));
            queue.set_cost(ticket, if is_served { Tokens::ZERO } else { cost });
            progress
        });
        served.map(|served| served.unwrap_or_else(|TimedOut| Err(claim.timed_out())))
    }

    /// See [`Waiter::hold_position`].
    pub fn hold_position(&self, waker: &Waker, duration: Nanos) {
        debug_assert!(!self.may_have_reservation, "a held position must have no reservation");
        self.waiter.hold_position(waker, duration);
        self.waiter.lock(|queue, ticket| queue.set_cost(ticket, self.claim.cost));
    }
}

/// One step of the first waiter: it reserves ahead on a bucket, and retries on a window. `held` is
/// the reservation that the previous step left, if any.
///
/// Tokens used long after their due time would add to the refill since then. So a reservation that
/// is too late, or was made under another policy, is refunded and made again.
fn advance_reservation(
    Claim { limiter, key, cost }: Claim,
    queue: &mut Queue,
    held: &mut Option<RawReservation>,
    timeout: Nanos,
) -> Progress<Result<RawReservation, Denied>> {
    let queues = limiter.queues();
    if let Some(reservation) = held.take() {
        let (all_due, version) = limiter.backlog(key, cost);
        let now = limiter.now();
        let lateness = now.since(reservation.due);
        queues.record_wake_delay(lateness);
        // It was due within `timeout` when it was made, but the clock may have stepped back.
        let is_in_time =
            reservation.due.since(now) <= timeout && lateness <= reservation.leeway.max(GRACE);
        if version == reservation.version && is_in_time {
            // A refund can make it due earlier.
            let due = reservation.due.min(all_due);
            if now < due {
                *held = Some(reservation);
                return Progress::Paused(Pause::ForTokens(due));
            }
            return Progress::Done(Ok(RawReservation { is_last: false, ..reservation }));
        }
        limiter.undo(key, &reservation, cost);
    }
    let max_wait = if queues.may_reserve_ahead() { timeout } else { Nanos::ZERO };
    let request = ReserveRequest { cost, max_wait, mode: queues.reserve_mode() };
    match limiter.reserve_locked(key, queue, request) {
        Ok(reservation) if reservation.wait.is_zero() => Progress::Done(Ok(reservation)),
        Ok(reservation) => {
            *held = Some(RawReservation { is_last: true, ..reservation });
            Progress::Paused(Pause::ForTokens(reservation.due))
        }
        Err(denied) => match denied.wait_within(timeout) {
            Ok(wait) => Progress::Paused(Pause::ForTokens(limiter.now().after(wait))),
            Err(denied) => Progress::Done(Err(denied)),
        },
    }
}

impl Drop for ClaimWaiter<'_> {
    fn drop(&mut self) {
        if self.may_have_reservation {
            self.waiter.lock(|queue, ticket| {
                if let Some((_, reservation)) =
                    queue.reservation.take_if(|(owner, _)| *owner == ticket)
                {
                    self.claim.limiter.undo(self.claim.key, &reservation, reservation.cost());
                }
            });
        }
    }
}
