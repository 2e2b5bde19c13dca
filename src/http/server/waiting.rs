//! Completes an admission that needs a round trip, or that may wait.
//!
//! A request waits in the queue of one stage and holds nothing on the others, so two requests
//! cannot deadlock, whatever the order of their levels. Once that stage grants, the request tries
//! the others. If one of them would wait, it rolls back and moves to that stage's queue.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::admission::{Admission, Grants, Interruption, Stage};
use super::claims::rate::RateReceipt;
use super::claims::{Claims, Levels};
use crate::limiter::in_flight::OwnedInFlightGuard;
use crate::outcome::{Denied, Granted};
use crate::quotas::Permit;
use crate::striped_arc::StripedArc;

/// The rollbacks after which a request backs off. A new waiter cannot overtake a queue, so requests
/// that only moved between two queues could keep both non-empty and livelock.
const ROLLBACKS_WITHOUT_BACKOFF: u32 = 2;
/// The backoff doubles from 1 ms to 2 to this power.
const MAX_BACKOFF_EXPONENT: u32 = 6;

/// Added to twice the measured round trip, to give the time after which a stage counts as waiting.
const ROUND_TRIP_MARGIN: Duration = Duration::from_millis(50);

/// An admission in a future. Dropping it rolls back, unless `admission` has been taken.
pub(super) struct PendingAdmission {
    pub levels: StripedArc<Levels>,
    pub admission: Admission,
}

enum StageGrant {
    Rates(Granted, RateReceipt),
    InFlight(usize, OwnedInFlightGuard),
    Quotas(usize, Arc<Permit>),
}

impl PendingAdmission {
    /// Waits only if it can take one of `waiter_slots`. Without one it still makes its round trips,
    /// so one key's waiters deny no other key, and returns [`Interruption::Pending`] in place of waiting.
    pub async fn acquire(
        &mut self,
        max_wait: Option<Duration>,
        waiter_slots: &Semaphore,
    ) -> Result<(), Interruption> {
        if let Ok(_slot) = waiter_slots.try_acquire() {
            return self.acquire_stages(max_wait).await;
        }
        // Without a delay, only round trips hold slots, and those are what is bounded.
        let max_wait = max_wait.ok_or(Interruption::Pending)?;
        self.acquire_stages(Some(Duration::ZERO)).await.map_err(|interruption| match interruption {
            Interruption::Denied(_, denied) if denied.pause_within(max_wait.into()).is_ok() => {
                Interruption::Pending
            }
            interruption => interruption,
        })
    }

    async fn acquire_stages(&mut self, max_wait: Option<Duration>) -> Result<(), Interruption> {
        let (levels, Admission { claims, grants }) = (&*self.levels, &mut self.admission);
        let started_at = Instant::now();
        let get_timeout = || max_wait.map(|wait| wait.saturating_sub(started_at.elapsed()));
        let mut rollback_count = 0;
        while let Some(stage) = grants.find_missing_stage(levels) {
            let acquire = || acquire_stage(stage, levels, claims, get_timeout());
            let result = 'result: {
                if grants.is_empty() || get_timeout().is_none_or(|timeout| timeout.is_zero()) {
                    break 'result acquire().await;
                }
                let hold_time = get_max_hold_time(stage, levels, claims).await;
                {
                    let mut acquiring = pin!(acquire());
                    if let Some(result) = poll_within(acquiring.as_mut(), hold_time).await {
                        break 'result result;
                    }
                    grants.roll_back(levels, claims);
                    rollback_count += 1;
                    if rollback_count <= ROLLBACKS_WITHOUT_BACKOFF {
                        break 'result acquiring.await;
                    }
                }
                let exponent = rollback_count - ROLLBACKS_WITHOUT_BACKOFF - 1;
                let backoff = Duration::from_millis(1 << exponent.min(MAX_BACKOFF_EXPONENT));
                sleep(backoff.min(get_timeout().unwrap_or_default())).await;
                acquire().await
            };
            result.map_err(|denied| Interruption::Denied(stage, denied))?.add_to(grants);
        }
        Ok(())
    }
}

impl Drop for PendingAdmission {
    fn drop(&mut self) {
        self.admission.grants.roll_back(&self.levels, &self.admission.claims);
    }
}

impl StageGrant {
    fn add_to(self, grants: &mut Grants) {
        match self {
            Self::Rates(granted, receipt) => {
                (grants.rates, grants.rate_receipt) = (Some(granted), Some(receipt));
            }
            Self::InFlight(index, guard) => grants.guards.push((index, guard)),
            Self::Quotas(index, permit) => grants.permits.push((index, permit)),
        }
    }
}

async fn acquire_stage(
    stage: Stage,
    levels: &Levels,
    claims: &Claims,
    timeout: Option<Duration>,
) -> Result<StageGrant, Denied> {
    Ok(match stage {
        Stage::Rates => {
            let (granted, receipt) =
                claims.rates.acquire_within(&levels.rates, timeout.unwrap_or_default()).await?;
            StageGrant::Rates(granted, receipt)
        }
        Stage::InFlight(index) => {
            let (claim, level) = (&claims.in_flight[index], &levels.in_flight[index]);
            let guard = claim.acquire_within(level, timeout.unwrap_or_default()).await?;
            StageGrant::InFlight(index, guard)
        }
        Stage::Quotas(index) => {
            let (claim, level) = (&claims.quotas[index], &levels.quotas[index]);
            StageGrant::Quotas(index, claim.acquire_within(level, timeout).await?)
        }
    })
}

/// How long the other stages stay acquired while `stage` is pending. It is zero, unless `stage`
/// takes a round trip and is expected to grant.
async fn get_max_hold_time(stage: Stage, levels: &Levels, claims: &Claims) -> Duration {
    let Stage::Quotas(index) = stage else { return Duration::ZERO };
    let started_at = Instant::now();
    let mut peeking = pin!(claims.quotas[index].peek(&levels.quotas[index]));
    let is_local = poll_once(peeking.as_mut()).await.is_some();
    if is_local || peeking.await.is_err() {
        return Duration::ZERO;
    }
    2 * started_at.elapsed() + ROUND_TRIP_MARGIN
}

async fn poll_within<F: Future>(future: Pin<&mut F>, timeout: Duration) -> Option<F::Output> {
    if timeout.is_zero() {
        return poll_once(future).await;
    }
    tokio::time::timeout(timeout, future).await.ok()
}

async fn poll_once<F: Future>(mut future: Pin<&mut F>) -> Option<F::Output> {
    match poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
