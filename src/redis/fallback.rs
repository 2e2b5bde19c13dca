//! What decides while the server cannot: the in-memory form, started from what was last received.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::changes::{Changes, Charge};
use super::estimate::Expiry;
use super::limits::Kind;
use super::outage::Outage;
use super::plan::PackedPlan;
use super::settings::OnOutage;
use super::snapshot::Snapshot;
use crate::name::LimitName;
use crate::outcome::{Granted, Outcome, Reason, Status};
use crate::quotas::cost::Costs;
use crate::quotas::memory::{Admission, Memory, Operation};
use crate::units::{KeyHash, Nanos, Tokens};

/// How soon a caller who was denied in an outage should retry.
const UNAVAILABLE_FOR: Nanos = Nanos(1_000_000_000);

pub(super) struct Fallback {
    pub memory: Memory,
    on_outage: OnOutage,
    /// What its decisions are counted under.
    pub name: OnceLock<Arc<str>>,
}

impl Fallback {
    pub fn new(memory: Memory, on_outage: OnOutage) -> Self {
        Self { memory, on_outage, name: OnceLock::new() }
    }

    pub fn restore(&self, key: KeyHash, snapshot: &Snapshot, age: Nanos, charges: &[Charge]) {
        let blocked_for = match snapshot.blocked_for {
            Nanos::NEVER => Nanos::NEVER,
            duration => duration.saturating_sub(age),
        };
        let memory = &self.memory;
        memory.restore(key, blocked_for, |now| snapshot.spent(age, now));
        charges.iter().for_each(|charge| memory.charge(key, charge.name, charge.total()));
    }

    /// `outage` is why the server made no decision. `rejection` is the configuration error of an
    /// instance that the server has never accepted, which has no usage to continue from.
    pub fn decide(
        &self,
        key: KeyHash,
        costs: Costs,
        operation: Operation,
        (outage, rejection): (Outage, Option<Outage>),
        admission: &mut Admission,
    ) -> Outcome {
        #[cfg(feature = "metrics")]
        if let Some(name) = self.name.get().filter(|_| operation != Operation::Peek) {
            metrics::counter!("tidegate_fallback_total", "limit" => name.clone()).increment(1);
        }
        match self.on_outage {
            OnOutage::Local if rejection.is_none() => {
                self.memory.decide(key, costs, operation, admission)
            }
            OnOutage::Admit => self.admit(key, costs, operation, admission),
            OnOutage::Local | OnOutage::Refuse => {
                let status = Status::new(Tokens::ZERO, Tokens::ZERO, UNAVAILABLE_FOR);
                let denied = status.deny(UNAVAILABLE_FOR).because(Reason::Unavailable);
                Err(denied.named(rejection.unwrap_or(outage).label()))
            }
        }
    }

    /// Counts the request even where it does not fit, so that it can be reported.
    fn admit(
        &self,
        key: KeyHash,
        costs: Costs,
        operation: Operation,
        admission: &mut Admission,
    ) -> Outcome {
        let (memory, plan) = (&self.memory, self.memory.plan(key));
        // A caller who waits triggers no ban.
        let operation = if operation == Operation::Peek { operation } else { Operation::WAIT };
        let denied = match memory.decide(key, costs, operation, admission) {
            Err(denied) if !matches!(denied.reason, Reason::Blocked | Reason::UnknownLimit) => {
                denied
            }
            outcome => return outcome,
        };
        *admission = Admission::default();
        if operation != Operation::Peek {
            for (name, cost) in plan.names().zip(plan.costs(costs)?) {
                // It fails only if the limit has just left the plan.
                let _ = memory.settle(key, admission, name, cost);
            }
        }
        Ok(Granted { status: denied.status })
    }

    /// How usage that has just been charged on the limit `name` expires.
    pub fn find_expiry(&self, key: KeyHash, plan: &PackedPlan, name: LimitName) -> Expiry {
        match plan.limits.iter().find(|limit| limit.name == name) {
            Some(limit) if limit.kind == Kind::Bucket => {
                Expiry::Leak { tokens_per_second: 1e6 * limit.pace as f64 / limit.unit as f64 }
            }
            _ => {
                let mut limits = self.memory.usage(key).limits.into_iter();
                let usage = limits.find(|usage| usage.name == name.as_str());
                Expiry::After(usage.map_or(Duration::ZERO, |usage| usage.full_after))
            }
        }
    }

    /// How much of what was admitted here still counts. The rest has been refilled since, and to
    /// report it would turn a long outage's ordinary traffic into debt.
    fn unexpired_usage(&self, key: KeyHash, charge: &Charge) -> Tokens {
        match charge.estimate.unexpired_tokens() {
            estimate if estimate >= charge.admitted => charge.admitted,
            estimate => charge.admitted.min(self.memory.spent(key, charge.name).max(estimate)),
        }
    }

    pub fn is_expired(&self, key: KeyHash, charge: &Charge) -> bool {
        charge.settled.is_zero() && self.unexpired_usage(key, charge).is_zero()
    }

    pub fn trim(&self, key: KeyHash, changes: &mut Changes) {
        for charge in &mut changes.charges {
            let unexpired = self.unexpired_usage(key, charge);
            charge.receipt.is_trimmed.store(unexpired < charge.admitted, Relaxed);
            charge.admitted = unexpired;
        }
    }
}
