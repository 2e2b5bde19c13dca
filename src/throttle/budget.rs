//! The tokens of one direction of an adapter: chunk sizes, credit and refunds.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::transfer::{Grant, Operation, Transfer};
use crate::limiter::Claim;
use crate::limiter::engine::DynLimiter;
use crate::outcome::{Denied, status_of};
use crate::policy::AnyPolicy;
use crate::state::RawReservation;
use crate::units::{KeyHash, Tokens};
use crate::wait::queue::Caller;
use crate::wait::{block_on, sleep_on};

/// A transfer that has to wait is split into chunks of this much refill: short enough for an even
/// flow, and far above a timer tick.
const CHUNK_NANOS: u128 = 10_000_000;

/// Owns a clone of the limiter, which the waiter inside it borrows.
type GrantFuture = Pin<Box<dyn Future<Output = Result<Grant, Denied>> + Send + Sync>>;

/// The methods that wait take a task's waker. With `None` they block the thread, and never
/// return `Pending`.
pub(super) struct Budget {
    limiter: Arc<dyn DynLimiter>,
    key: KeyHash,
    /// Tokens that are spent on the limiter and not yet used for bytes or items.
    credit: Tokens,
    /// The async wait in progress.
    waiting: Option<GrantFuture>,
}

impl Budget {
    pub fn new(limiter: Arc<dyn DynLimiter>, key: KeyHash) -> Self {
        Self { limiter, key, credit: Tokens::ZERO, waiting: None }
    }

    /// How many of `len` bytes to transfer next: an equal share of the available tokens, or else
    /// [`CHUNK_NANOS`] of refill. It is zero only if `len` is.
    pub fn get_chunk_size(&self, len: usize) -> usize {
        let Self { limiter, key, .. } = self;
        let (policy, waiter_count) = (limiter.policy(), limiter.queues().count_waiters(*key));
        let available = status_of(limiter.peek(*key, Tokens::ZERO)).remaining.0;
        let size = if policy.shapes() {
            get_refill_chunk_size(policy)
        } else if waiter_count > 0 {
            get_refill_chunk_size(policy).max(available / (waiter_count as u64 + 1))
        } else if available >= len as u64 || policy.is_window() && available > 0 {
            // A window discards its remainder unless it is used now.
            available
        } else {
            get_refill_chunk_size(policy).max(available)
        };
        size.min(len as u64) as usize
    }

    /// Spends `cost` if that needs no wait and overtakes no waiter.
    #[inline]
    pub fn try_spend(&self, cost: Tokens) -> bool {
        self.limiter.try_spend_now(self.key, cost)
    }

    /// Spends `cost`, in several grants if it is above the limit, and returns the amount spent.
    /// That is below `cost` only if the limit is exhausted and never refills.
    pub fn poll_spend(
        &mut self,
        waker: Option<&Waker>,
        operation: Operation,
        cost: Tokens,
    ) -> Poll<io::Result<Tokens>> {
        while self.credit < cost {
            match ready!(self.poll_grant(waker, operation, cost - self.credit)) {
                Ok(grant) => self.credit = self.credit + grant.reservation.cost(),
                Err(error) if self.credit.is_zero() => return Poll::Ready(Err(error)),
                Err(_) => break,
            }
        }
        let spent = self.credit.min(cost);
        self.credit = self.credit - spent;
        Poll::Ready(Ok(spent))
    }

    /// Reserves tokens for a prefix of `buffer`, passes that to `write`, and refunds the tokens of
    /// the bytes that were not written.
    #[inline]
    pub fn poll_write(
        &mut self,
        waker: Option<&Waker>,
        buffer: &[u8],
        write: impl FnOnce(&[u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let (Self { limiter, key, .. }, len) = (&*self, buffer.len());
        if !self.credit.is_zero() || len == 0 {
            return self.write_prefix(None, buffer, write);
        }
        // The fast path takes one clock reading and no lock. The reservation is borrowed where it
        // was returned, since copying it is measurably slower.
        if self.waiting.is_none()
            && let Some(reservation) = &limiter.try_reserve_write(*key, Tokens(len as u64))
        {
            return self.write_prefix(Some(reservation), buffer, write);
        }
        let cost = Tokens(self.get_chunk_size(len) as u64);
        let grant = ready!(self.poll_grant(waker, Operation::Write, cost))?;
        self.write_prefix(Some(&grant.reservation), buffer, write)
    }

    /// Writes as much of `buffer` as `reservation` covers, or else as `credit` does.
    #[inline(always)]
    fn write_prefix(
        &mut self,
        reservation: Option<&RawReservation>,
        buffer: &[u8],
        write: impl FnOnce(&[u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let reserved = reservation.map_or(self.credit, RawReservation::cost);
        let result = write(&buffer[..reserved.0.min(buffer.len() as u64) as usize]);
        let written = if let Poll::Ready(Ok(written)) = result { written } else { 0 };
        self.credit = reserved.saturating_sub(Tokens(written as u64));
        if let Some(reservation) = reservation
            && !self.credit.is_zero()
        {
            // What cannot be refunded without exceeding the limit is credit for the next write.
            let claim = Claim { limiter: &*self.limiter, key: self.key, cost: reserved };
            self.credit = self.credit - claim.refund(reservation, self.credit);
        }
        result
    }

    /// Gets a grant of up to `cost`. An async wait that is in progress continues with its own cost.
    fn poll_grant(
        &mut self,
        waker: Option<&Waker>,
        operation: Operation,
        cost: Tokens,
    ) -> Poll<io::Result<Grant>> {
        let key = self.key;
        let transfer = Transfer { limiter: &self.limiter, key, cost, operation };
        if self.waiting.is_none()
            && let Some(grant) = transfer.try_reserve()
        {
            return Poll::Ready(Ok(grant));
        }
        let result = if let Some(waker) = waker {
            let future = self.waiting.get_or_insert_with(|| {
                let limiter = Arc::clone(&self.limiter);
                Box::pin(async move {
                    let transfer = Transfer { limiter: &limiter, key, cost, operation };
                    sleep_on(&mut transfer.into_wait(Caller::Future)).await
                })
            });
            let result = ready!(future.as_mut().poll(&mut Context::from_waker(waker)));
            self.waiting = None;
            result
        } else {
            // Cancel any async wait, so that the thread does not queue behind it.
            self.waiting = None;
            block_on(&mut transfer.into_wait(Caller::Thread))
        };
        Poll::Ready(result.map_err(|denied| io::Error::new(io::ErrorKind::QuotaExceeded, denied)))
    }
}

/// [`CHUNK_NANOS`] of refill, and at least 1. It is at most half the limit, so that a leaky bucket
/// has capacity for the next chunk.
fn get_refill_chunk_size(policy: AnyPolicy) -> u64 {
    let rate = policy.rate();
    let refill = u128::from(rate.amount()) * CHUNK_NANOS / rate.period().as_nanos();
    (refill.min((policy.limit() / 2).into()) as u64).max(1)
}

impl std::fmt::Debug for Budget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Budget").field("policy", &self.limiter.policy()).finish_non_exhaustive()
    }
}
