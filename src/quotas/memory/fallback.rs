//! What rows in memory need in order to be the fallback for those on a server.

use super::Memory;
use super::admission::Admission;
use super::head::{Head, MAX_IN_FLIGHT};
use super::ledger::count_usage;
use crate::algorithm::Usage;
use crate::name::LimitName;
use crate::state::Destination;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};

impl Memory {
    /// Replaces the key's block and its usage, which `spent` gives for the present time. The caller
    /// lets no request for the key be decided meanwhile.
    pub fn restore(
        &self,
        key: KeyHash,
        blocked_for: Nanos,
        spent: impl FnOnce(Timestamp) -> Vec<(LimitName, Usage)>,
    ) {
        let usages = spent(self.clock().now());
        self.write(key, |words, now| {
            words.invalidate_charges();
            words.clear_penalties();
            for limit in words.plan.limits.iter() {
                let destination = (&limit.rule, words.cell(limit));
                destination.discard();
                for (_, usage) in usages.iter().filter(|(name, _)| *name == limit.name) {
                    destination.import_usage(*usage, now);
                }
            }
            if !blocked_for.is_zero() {
                words.block(now.after(blocked_for));
            }
        });
    }

    /// Charges `cost` on one limit, whether or not it fits.
    pub fn charge(&self, key: KeyHash, name: LimitName, cost: Tokens) {
        self.write(key, |words, now| {
            words.plan.find(name.as_str()).map(|limit| words.force_charge(limit, cost, now))
        });
    }

    /// What counts against one limit, debt included, rounded up.
    pub fn spent(&self, key: KeyHash, name: LimitName) -> Tokens {
        self.read(key, |row, now| {
            let limit = row.words.plan.find(name.as_str());
            limit
                .map_or(Tokens::ZERO, |limit| count_usage(&limit.rule, row.words.state(limit), now))
        })
    }

    pub fn blocked_for(&self, key: KeyHash) -> Option<Nanos> {
        self.read(key, |row, now| row.words.blocked_for(now))
    }

    /// Counts a request that the server has admitted, unless the count is at its maximum.
    pub fn add_in_flight(&self, key: KeyHash) -> Admission {
        let mut admission = Admission::default();
        admission.is_in_flight = self.visit(key, |row| match Head(row.head).in_flight() {
            MAX_IN_FLIGHT => row.validate(false),
            _ => row.pin(Some(MAX_IN_FLIGHT)).map(|mut pin| pin.keep_in_flight()).map(|()| true),
        });
        admission
    }
}
