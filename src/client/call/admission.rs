//! Waits until an attempt may be sent.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::{Call, InFlightRequest};
use crate::client::allowance::Delay;
use crate::client::backoff::sleep_until;
use crate::client::state::KeyState;
use crate::clock::Clock;
use crate::name::LimitName;
use crate::outcome::{Denied, Reason};
use crate::quotas::Permit;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};
use crate::wait::queue::{Caller, recheck_interval};
use crate::wait::retry::Attempt;
use crate::wait::{TimedOut, WaitRequest, Waiter};

/// `None` if the call belongs in another queue.
type QueueResult<'a> = Result<Option<InFlightRequest<'a>>, Denied>;

impl<'a> Call<'a> {
    /// Waits for the backoff, and then for the request's turn.
    pub async fn wait_for_admission(&mut self) -> Result<InFlightRequest<'a>, Denied> {
        let clock = &self.keys.clock;
        if !self.backoff.is_zero() {
            sleep_until(clock, clock.now().after(self.backoff)).await;
        }
        if self.timeout != Nanos::NEVER {
            self.timeout = self.timeout.saturating_sub(self.backoff);
        }
        loop {
            if let Some(request) = self.wait_in_queue().await? {
                return Ok(request);
            }
        }
    }

    async fn wait_in_queue(&mut self) -> QueueResult<'a> {
        if let Err(denied) = self.keys.with_state(self.key, |s, now| self.check_breakers(s, now)) {
            // Consume the task's budget, so that a loop of failing calls cannot starve the runtime.
            sleep_until(&self.keys.clock, self.started_at).await;
            return Err(denied);
        }
        let (queues, clock) = (&self.keys.queues, &self.keys.clock);
        let (key, max_wait, caller) = (self.select_queue(), self.timeout, Caller::Future);
        let request = WaitRequest { queues, clock, key, cost: Tokens(1), max_wait, caller };
        // The rate may rise during the wait, so the waiters ahead count only in a denial's estimate.
        let waiter = Waiter::join(request, |ahead| {
            let add_queue_time = |denied: Denied| {
                self.build_denial(|delay| delay.min, ahead.waiters).because(denied.reason)
            };
            let denied = self.build_denial(|delay| delay.min, 0);
            request.admit(denied, ahead).map(|_| None).map_err(add_queue_time)
        })?;
        let result = waiter.retry(|timeout| self.try_admit(&waiter, key, timeout)).await;
        self.timeout = waiter.timeout();
        drop(waiter);
        match result {
            Ok(result) => result,
            Err(TimedOut) => Err(self.build_timeout_denial().await),
        }
    }

    /// Only the first waiter acquires from the quotas, and only once the upstream has capacity. So it
    /// obeys a block that began during its wait, and the plan's spacing is preserved.
    async fn try_admit(
        &self,
        waiter: &Waiter<'_>,
        queue_id: KeyHash,
        timeout: Nanos,
    ) -> Attempt<QueueResult<'a>> {
        match self.keys.with_state(self.key, |state, now| self.compute_delay(state, now)) {
            Err(denied) => return Attempt::Done(Err(denied)),
            Ok(delay) if delay.min > timeout => {
                return Attempt::Done(Err(self.build_denial(|delay| delay.min, 0).timed_out()));
            }
            Ok(delay) if delay.max.is_zero() => {}
            Ok(_) if self.select_queue() != queue_id => return Attempt::Done(Ok(None)),
            Ok(delay) => return Attempt::RetryAfter(delay.max),
        }
        let permit = match self.acquire_permit(waiter, timeout).await {
            Ok(permit) => permit,
            Err(denied) => return Attempt::Done(Err(denied)),
        };
        // Responses may have changed the state meanwhile.
        let sent = self.keys.with_state(self.key, |state, now| {
            let delay = self.compute_delay(state, now).ok()?;
            delay.max.is_zero().then(|| state.record_send(&self.profile, now))
        });
        let Some(sent) = sent else {
            permit.cancel();
            return Attempt::RetryAfter(Nanos::ZERO);
        };
        let (keys, key, permit) = (self.keys, self.key, Arc::new(permit));
        Attempt::Done(Ok(Some(InFlightRequest { keys, key, sent, is_recorded: false, permit })))
    }

    async fn acquire_permit(&self, waiter: &Waiter<'_>, timeout: Nanos) -> Result<Permit, Denied> {
        let timeout = timeout.finite().unwrap_or(Duration::MAX);
        let mut permit = pin!(self.quotas.acquire_within(&self.key_bytes, &self.costs, timeout));
        let mut failure = pin!(self.wait_for_failure());
        poll_fn(|cx| {
            if let Poll::Ready(result) = permit.as_mut().poll(cx) {
                return Poll::Ready(result);
            }
            waiter.hold_position(cx.waker(), recheck_interval(Nanos::ZERO));
            failure.as_mut().poll(cx).map(Err)
        })
        .await
    }

    /// Completes when a breaker trips, or when unread responses keep the in-flight cap full.
    async fn wait_for_failure(&self) -> Denied {
        let started_at = self.keys.clock.now();
        loop {
            let is_stalled = self.keys.with_state(self.key, |state, now| {
                self.check_breakers(state, now)?;
                Ok(!state.has_requests_in_flight() && state.open_responses.are_all_unread(now))
            });
            match is_stalled {
                Err(denied) => return denied,
                Ok(true)
                    if let Err(denied) = self.quotas.peek(&self.key_bytes, &self.costs).await
                        && denied.reason == Reason::InFlight =>
                {
                    let name = LimitName::intern("unread responses hold every in_flight slot");
                    return name.map_or(denied, |name| denied.named(name));
                }
                Ok(_) => {}
            }
            let now = self.keys.clock.now();
            sleep_until(&self.keys.clock, now.after(recheck_interval(now.since(started_at)))).await;
        }
    }

    fn select_queue(&self) -> KeyHash {
        let find_partition =
            |state: &mut KeyState, _| state.find_partition(&self.profile.fingerprint);
        self.keys.get_queue_id(self.key, self.keys.with_state(self.key, find_partition))
    }

    pub(super) fn check_breakers(
        &self,
        state: &mut KeyState,
        now: Timestamp,
    ) -> Result<(), Denied> {
        let result = state.check_breakers(&self.profile, self.started_at, now);
        result.map_err(|(cause, wait)| cause.build_denial(wait))
    }

    fn compute_delay(&self, state: &mut KeyState, now: Timestamp) -> Result<Delay, Denied> {
        self.check_breakers(state, now)?;
        Ok(state.compute_delay(&self.profile, now))
    }

    fn build_denial(&self, select_wait: fn(Delay) -> Nanos, waiters_ahead: usize) -> Denied {
        self.keys.with_state(self.key, |state, now| {
            let wait = select_wait(state.compute_delay(&self.profile, now));
            state.build_denial(wait, waiters_ahead, now)
        })
    }

    /// The denial for a call that timed out in the queue: the upstream's or the plan's, whichever
    /// has the longer wait.
    async fn build_timeout_denial(&self) -> Denied {
        let by_upstream = self.build_denial(|delay| delay.max, self.keys.count_waiters(self.key));
        let by_plan = self.quotas.peek(&self.key_bytes, &self.costs).await.err();
        by_plan.filter(|denied| denied.wait >= by_upstream.wait).unwrap_or(by_upstream).timed_out()
    }
}
