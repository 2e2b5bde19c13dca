//! One request to the script, and its reply.

use std::sync::Arc;

use super::changes::Changes;
use super::in_flight::InFlightReport;
use super::keys::Key;
use super::plan::PackedPlan;
use super::snapshot::{Snapshot, Verdict};
use crate::quotas::memory::PerLimit;
use crate::units::{Nanos, Tokens};

pub(super) enum Action {
    /// Spend if it fits, and then lease up to `lease` more tokens. A caller who `waits` is not
    /// banned, and a leaky bucket spaces such callers out. With a report, a grant is counted as in
    /// flight.
    Take {
        waits: bool,
        lease: Tokens,
        report: Option<InFlightReport>,
    },
    Peek(Option<InFlightReport>),
    /// Apply the plan's ban.
    Ban,
    /// Apply `changes`, which are `packed` for the request's plan.
    Change {
        packed: Vec<u8>,
        changes: Arc<Changes>,
    },
    /// Write something, to test whether the server can.
    Probe,
    /// Add an account's stored `value` to the key's, once for each `source_id`.
    Merge {
        source_id: u64,
        value: Vec<u8>,
    },
    /// Update this process's in-flight count.
    Report(InFlightReport),
}

pub(super) struct Request {
    pub key: Key,
    /// The plan that this process has cached for the key.
    pub plan: Arc<PackedPlan>,
    /// One for each limit, or none.
    pub costs: PerLimit<Tokens>,
    pub action: Action,
    pub reply: Option<Reply>,
    /// Runs on drop, unless the caller has received a reply that shows the request was run.
    pub reconciler: Option<Arc<dyn Reconciler>>,
}

/// Accounts for a request whose caller was cancelled, timed out, failed or has to retry.
pub(super) trait Reconciler: Send + Sync {
    /// `request.reply` is set if the server did reply.
    fn reconcile(self: Arc<Self>, request: &Request);
}

pub(super) enum Reply {
    Decided(Decision),
    /// Nothing was done, as the key has this plan of its own, or with no text the default plan.
    OtherPlan {
        text: Vec<u8>,
        version: u64,
    },
    /// Nothing was done, as the server does not have the key's own plan.
    LostPlan,
    /// The request had been applied already, or has no result.
    Done {
        plan_version: u64,
    },
}

pub(super) struct Decision {
    pub snapshot: Arc<Snapshot>,
    pub verdict: Verdict,
    pub leased: Tokens,
    pub lease_lifetime: Nanos,
    /// The version of the plan that the request has set, or 0.
    pub plan_version: u64,
}

impl Request {
    pub fn new(key: Key, plan: Arc<PackedPlan>, action: Action) -> Self {
        Self { key, plan, costs: PerLimit::new(), action, reply: None, reconciler: None }
    }

    pub fn with_costs(mut self, costs: PerLimit<Tokens>) -> Self {
        self.costs = costs;
        self
    }

    pub fn with_reconciler(mut self, reconciler: Arc<dyn Reconciler>) -> Self {
        self.reconciler = Some(reconciler);
        self
    }

    /// Makes the caller responsible for what the server has done.
    pub fn claim_reply(mut self) -> Option<Reply> {
        if matches!(self.reply, Some(Reply::Decided(_) | Reply::Done { .. })) {
            self.reconciler = None;
        }
        self.reply.take()
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(reconciler) = self.reconciler.take() {
            reconciler.reconcile(self);
        }
    }
}
