//! Waiting for a plan, in the crate's one queue. Nothing is reserved ahead: the first waiter retries
//! its whole request when its time comes, so it obeys any block or plan that came meanwhile.

use super::backend::QuotaKey;
use super::cost::Costs;
use super::memory::Operation;
use super::{Permit, Quotas};
use crate::outcome::Denied;
use crate::units::{Nanos, Timestamp, Tokens};
use crate::wait::queue::Caller;
use crate::wait::queues::TIMER_SLACK;
use crate::wait::retry::Attempt;
use crate::wait::{TimedOut, WaitRequest, Waiter};

impl Quotas {
    /// Admits the request, after queueing if necessary. Also returns how long the caller waited.
    pub(super) async fn wait_for_permit(
        &self,
        key: QuotaKey<'_>,
        costs: Costs<'_>,
        max_wait: Nanos,
    ) -> Result<(Permit, Nanos), Denied> {
        let mut denied = None;
        if !self.0.memory.queues().has_waiters(key.hash) {
            match self.0.backend.acquire(key, costs, Operation::WAIT).receive().await {
                Ok(permit) => return Ok((permit, Nanos::ZERO)),
                Err(denial) => _ = denied.insert(denial).pause_within(max_wait)?,
            }
        }
        // Boxed, so that callers who never wait do not carry a waiter in their futures.
        Box::pin(self.wait_in_queue(key, costs, max_wait, denied)).await
    }

    /// `denied` is how the request was just denied, if it was tried.
    async fn wait_in_queue(
        &self,
        quota_key: QuotaKey<'_>,
        costs: Costs<'_>,
        max_wait: Nanos,
        denied: Option<Denied>,
    ) -> Result<(Permit, Nanos), Denied> {
        let (backend, key) = (&*self.0.backend, quota_key.hash);
        let denied = backend.prepare_wait(quota_key, denied).receive().await;
        let memory = &self.0.memory;
        let (clock, plan) = (memory.clock(), memory.plan(key));
        let queued_costs = self.0.backlog.add(key, plan.names().zip(plan.costs(costs)?));
        let (queues, cost, caller) = (memory.queues(), Tokens(1), Caller::Future);
        let request = WaitRequest { queues, clock, key, cost, max_wait, caller };
        // With an in-flight cap, the estimate is only a lower bound.
        let is_certain = plan.in_flight.is_none();
        let waiter = Waiter::join(request, |ahead| {
            let estimate_wait = denied.filter(|_| ahead.waiters == 0).unwrap_or_else(|| {
                memory.estimate_wait(key, costs, |name| queued_costs.ahead(name, ahead.waiters))
            });
            Ok(is_certain.then_some(request.admit(estimate_wait, ahead)?))
        })?;
        let joined = clock.now();
        let attempt = |timeout| {
            let since = Timestamp(clock.now().0.saturating_sub(TIMER_SLACK.0)).max(joined);
            let taken = backend.acquire(quota_key, costs, Operation::Wait { since }).receive();
            async move {
                match taken.await.map_err(|denied| (denied, denied.pause_within(timeout))) {
                    Ok(permit) => Attempt::Done(Ok(permit)),
                    Err((denied, Ok(pause))) => {
                        Attempt::RetryAfter(pause.min(backend.max_pause(denied)))
                    }
                    Err((_, Err(denied))) => Attempt::Done(Err(denied)),
                }
            }
        };
        match waiter.retry(attempt).await {
            Ok(permit) => Ok((permit?, clock.now().since(joined))),
            Err(TimedOut) => Err(memory
                .estimate_wait(key, costs, |_| crate::algorithm::Ahead::NOBODY)
                .timed_out()),
        }
    }
}
