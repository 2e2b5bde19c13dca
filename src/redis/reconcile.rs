//! Reverts what the server has done for a caller who was cancelled, or who timed out and was
//! decided by the fallback instead.

use std::iter;
use std::sync::Arc;

use super::remote::Remote;
use super::request::{Action, Reconciler, Reply, Request};
use super::snapshot::Verdict;

impl Reconciler for Remote {
    fn reconcile(self: Arc<Self>, request: &Request) {
        let key = request.key;
        let decision = match &request.reply {
            Some(Reply::Decided(decision)) => Some(decision),
            _ => None,
        };
        let grant = decision.filter(|decision| matches!(decision.verdict, Verdict::Granted));
        match (&request.action, decision) {
            (Action::Take { report, .. }, _) => {
                if let Some(grant) = grant {
                    self.submit_change(key, |changes| {
                        changes.refund_grant(&grant.snapshot, iter::repeat(grant.leased), true);
                        changes.refund_grant(&grant.snapshot, request.costs.iter().copied(), false);
                    });
                    self.cache.invalidate_denial(key.hash);
                }
                if let Some(report) = report {
                    self.in_flight.finish_request(key, *report, decision.map(|_| grant.is_some()));
                    if grant.is_some() {
                        self.in_flight.release(key);
                    }
                    self.schedule_report(key);
                }
            }
            // The resent batch is a duplicate, whose reply has no receipt.
            (Action::Change { changes, .. }, Some(decision)) => {
                changes.set_receipts(&decision.snapshot);
            }
            _ => {}
        }
    }
}
