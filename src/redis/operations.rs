//! Each operation, in the order in which it consults the cache, the server and the fallback.

use std::sync::Arc;

use super::handle::Handle;
use super::keys::Key;
use super::outage::Outage;
use super::permit::RemotePermit;
use super::plan::PackedPlan;
use super::remote::Remote;
use super::request::{Action, Decision, Reply, Request};
use crate::outcome::{Denied, Granted, Outcome, Reason};
use crate::quotas::cost::Costs;
use crate::quotas::memory::{Admission, Operation};
use crate::quotas::usage::Usage;
use crate::units::{KeyHash, Nanos};

/// The parts of a permit.
pub(super) struct Grant {
    pub granted: Granted,
    /// Only for a grant that the fallback counts.
    pub admission: Option<Box<Admission>>,
    pub remote: Box<RemotePermit>,
}

impl Handle {
    /// Decides from a lease or a recent denial, if there is one.
    #[inline(always)]
    pub fn decide_from_cache(
        self: &Arc<Self>,
        key: KeyHash,
        costs: Costs,
    ) -> Option<Result<Grant, Denied>> {
        Some(self.cache.decide_from_cache(key, costs)?.map(|leased| {
            let mut remote =
                RemotePermit::from_server(self, leased.key, leased.receipt, &leased.costs);
            remote.is_leased = true;
            Grant { granted: leased.granted, admission: None, remote }
        }))
    }

    /// `operation` is not `Peek`.
    pub async fn acquire_grant(
        self: &Arc<Self>,
        hash: KeyHash,
        key_bytes: &[u8],
        costs: Costs<'_>,
        operation: Operation,
    ) -> Result<Grant, Denied> {
        let waits = operation != Operation::Take;
        let is_shaped = |plan: &PackedPlan| waits && plan.shapes();
        if waits
            && !is_shaped(&self.cache.plan(hash))
            && let Some(Ok(grant)) = self.decide_from_cache(hash, costs)
        {
            return Ok(grant);
        }
        let (key, mut attempt) = (Key::new(hash, key_bytes), None);
        self.cache.end_insufficient_lease(hash, costs);
        let build_request = |plan: Arc<PackedPlan>| {
            let Ok(costs) = plan.costs(costs) else {
                // The key may have a plan with that limit, which another process has set.
                attempt = None;
                return Request::new(key, plan, Action::Peek(None));
            };
            let pending =
                self.cache.start_request(hash, &plan, if is_shaped(&plan) { &[] } else { &costs });
            let report = plan.in_flight.map(|_| self.in_flight.start_request(key));
            attempt = Some((pending, costs.clone(), report));
            Request::new(key, plan, Action::Take { waits, lease: pending.lease, report })
                .with_costs(costs)
                .with_reconciler(Arc::<Remote>::clone(self))
        };
        // Nothing is awaited after this, so a grant cannot be lost to a cancellation.
        let decision = match self.send_request(key, build_request).await {
            Ok(decision) => decision,
            Err(outage) => return self.acquire_from_fallback(key, costs, operation, outage),
        };
        let (pending, costs, report) = attempt.ok_or_else(Denied::unknown_limit)?;
        let outcome = decision.snapshot.outcome(decision.verdict, &costs);
        if let Some(report) = report {
            self.in_flight.finish_request(key, report, Some(outcome.is_ok()));
        }
        // A waiter's denial has triggered no ban, so it does not apply to other callers.
        if !waits || outcome.is_ok() {
            self.cache.insert_decision(key, &costs, pending, &decision, outcome);
        }
        let granted = outcome?;
        let mut remote = RemotePermit::from_server(self, key, decision.snapshot, &costs);
        remote.is_in_flight = report.is_some();
        let admission = report.map(|_| self.fallback.memory.add_in_flight(hash).into());
        Ok(Grant { granted, admission, remote })
    }

    /// Lets the fallback decide, and keeps what it admits or bans for the server.
    #[cold]
    fn acquire_from_fallback(
        self: &Arc<Self>,
        key: Key,
        costs: Costs,
        operation: Operation,
        outage: Outage,
    ) -> Result<Grant, Denied> {
        let (plan, mut admission) = (self.cache.plan(key.hash), Admission::default());
        let limit_costs = plan.costs(costs)?;
        let decide = || self.decide_in_outage(key.hash, costs, operation, outage, &mut admission);
        let granted = self.report_ban(key, decide)?;
        let mut remote = RemotePermit::from_fallback(self, key, &plan, &limit_costs);
        if admission.is_in_flight {
            self.in_flight.add_local_grant(key);
            remote.is_in_flight = true;
        }
        Ok(Grant { granted, admission: Some(admission.into()), remote })
    }
}

impl Remote {
    /// Sends a request, after this process's earlier changes to the key.
    async fn send_request(
        self: &Arc<Self>,
        key: Key,
        build_request: impl FnMut(Arc<PackedPlan>) -> Request,
    ) -> Result<Decision, Outage> {
        self.ensure_maintenance();
        if !self.outbox.is_empty() {
            Box::pin(self.deliver_before_request(key)).await;
        }
        match self.exchange(key, build_request).await? {
            Reply::Decided(decision) => Ok(decision),
            _ => Err(Outage::Failed),
        }
    }

    fn decide_in_outage(
        &self,
        key: KeyHash,
        costs: Costs,
        operation: Operation,
        outage: Outage,
        admission: &mut Admission,
    ) -> Outcome {
        let rejection = self.link().rejection();
        self.fallback.decide(key, costs, operation, (outage, rejection), admission)
    }

    /// Runs `decide` on the fallback. If that bans the key, the ban is sent to the server too.
    fn report_ban(self: &Arc<Self>, key: Key, decide: impl FnOnce() -> Outcome) -> Outcome {
        self.restore_fallback(key.hash);
        let blocked_for = || self.fallback.memory.blocked_for(key.hash);
        let (was_blocked, outcome) = (blocked_for().is_some(), decide());
        if outcome.is_err_and(|denied| denied.reason == Reason::Blocked)
            && let Some(duration) = blocked_for().filter(|_| !was_blocked)
        {
            self.submit_fallback_change(key, |changes| changes.block(duration));
            self.cache.invalidate(key.hash);
        }
        outcome
    }

    pub async fn peek(
        self: &Arc<Self>,
        hash: KeyHash,
        key_bytes: &[u8],
        costs: Costs<'_>,
    ) -> Outcome {
        let key = Key::new(hash, key_bytes);
        let build_request = |plan: Arc<PackedPlan>| {
            let costs = plan.costs(costs).unwrap_or_default();
            Request::new(key, plan, Action::Peek(self.in_flight.create_report(key)))
                .with_costs(costs)
        };
        match self.send_request(key, build_request).await {
            Ok(Decision { snapshot, verdict, .. }) => {
                snapshot.outcome(verdict, &snapshot.plan.costs(costs)?)
            }
            Err(outage) => {
                self.restore_fallback(hash);
                self.decide_in_outage(
                    hash,
                    costs,
                    Operation::Peek,
                    outage,
                    &mut Admission::default(),
                )
            }
        }
    }

    pub async fn usage(self: &Arc<Self>, hash: KeyHash, key_bytes: &[u8]) -> Usage {
        let key = Key::new(hash, key_bytes);
        let build_request =
            |plan| Request::new(key, plan, Action::Peek(self.in_flight.create_report(key)));
        match self.send_request(key, build_request).await {
            Ok(decision) => decision.snapshot.usage(),
            Err(_) => {
                self.restore_fallback(hash);
                self.fallback.memory.usage(hash)
            }
        }
    }

    /// Applies the plan's ban to a waiter whose final denial is `denied`.
    pub async fn ban_waiter(
        self: &Arc<Self>,
        hash: KeyHash,
        key_bytes: &[u8],
        denied: Denied,
    ) -> Denied {
        if !self.cache.plan(hash).ban.is_some_and(|name| denied.is_violation_of(name)) {
            return denied;
        }
        let key = Key::new(hash, key_bytes);
        match self.send_request(key, |plan| Request::new(key, plan, Action::Ban)).await {
            Ok(decision) if decision.snapshot.blocked_for.is_zero() => denied,
            Ok(decision) => Denied::blocked(Some(denied), None, decision.snapshot.blocked_for),
            Err(_) => {
                let ban = || Err(self.fallback.memory.apply_ban(hash, denied));
                self.report_ban(key, ban).err().unwrap_or(denied)
            }
        }
    }

    /// Resets the key, or with a `duration` blocks it. In an outage, the change is sent later.
    pub async fn reset_or_block(
        self: &Arc<Self>,
        hash: KeyHash,
        key_bytes: &[u8],
        duration: Option<Nanos>,
    ) -> Result<(), Outage> {
        let (key, memory) = (Key::new(hash, key_bytes), &self.fallback.memory);
        self.restore_fallback(hash);
        let delivery = self.deliver_change(key, move |changes| match duration {
            Some(duration) => changes.block(duration),
            None => changes.reset(),
        });
        self.cache.invalidate(hash);
        match duration {
            Some(duration) => memory.block(hash, duration),
            None => memory.reset(hash),
        }
        delivery.await
    }
}
