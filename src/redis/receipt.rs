//! What a permit has charged on one limit, in parts that each reached the server at their own time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::changes::{Changes, Charge, Receipt, Refund};
use super::estimate::Expiry;
use super::snapshot::Snapshot;
use crate::name::LimitName;
use crate::units::Tokens;

pub(super) struct LimitCharge {
    pub name: LimitName,
    /// What the server took with its grant.
    granted: Tokens,
    /// What was charged afterwards, oldest first.
    parts: Vec<Part>,
}

struct Part {
    charged: Tokens,
    receipt: Arc<Receipt>,
}

/// What granted a request.
#[derive(Clone, Copy)]
pub(super) enum Grantor<'a> {
    /// With the account as the grant left it.
    Server { grant: &'a Arc<Snapshot>, is_leased: bool },
    /// If only a part of the charge was reported, a refund is at most what the fallback `refunded`.
    Fallback { refunded: Tokens, expiry: Expiry },
}

impl Grantor<'_> {
    fn share_of(self, charge: &mut Charge) -> &mut Tokens {
        match self {
            Self::Server { .. } => &mut charge.settled,
            Self::Fallback { .. } => &mut charge.admitted,
        }
    }
}

impl LimitCharge {
    #[inline]
    pub fn new(name: LimitName, granted: Tokens) -> Self {
        Self { name, granted, parts: Vec::new() }
    }

    pub fn total(&self) -> Tokens {
        self.parts.iter().fold(self.granted, |total, part| total + part.charged)
    }

    /// Adds to `changes` what makes the charge come to `cost`.
    pub fn settle(&mut self, cost: Tokens, grantor: Grantor, changes: &mut Changes) {
        let before = self.total();
        if cost > before {
            let (charge, more) = (changes.get_or_insert_charge(self.name), cost - before);
            let share = grantor.share_of(charge);
            *share = share.saturating_add(more);
            if let Grantor::Fallback { expiry, .. } = grantor {
                charge.estimate.add(more, expiry);
            }
            self.parts.push(Part { charged: more, receipt: Arc::clone(&charge.receipt) });
        }
        self.merge_parts();
        self.refund_parts(before.saturating_sub(cost), grantor, changes);
    }

    /// As in memory, parts under one policy count as charged with the first. So they stay few.
    fn merge_parts(&mut self) {
        let generation = |part: &Part| {
            let Receipt { snapshot, is_trimmed } = &*part.receipt;
            Some((snapshot.get()?.find(self.name)?.1.generation, is_trimmed.load(Relaxed)))
        };
        self.parts.dedup_by(|later, earlier| {
            let is_alike = Arc::ptr_eq(&later.receipt, &earlier.receipt)
                || generation(later).is_some_and(|later| generation(earlier) == Some(later));
            if is_alike {
                earlier.charged = earlier.charged + later.charged;
            }
            is_alike
        });
    }

    /// Refunds the latest parts first.
    fn refund_parts(&mut self, mut less: Tokens, grantor: Grantor, changes: &mut Changes) {
        let (name, grant, is_leased, mut max_amount) = match grantor {
            Grantor::Server { grant, is_leased } => {
                (self.name, Some(grant), is_leased, Tokens::MAX)
            }
            Grantor::Fallback { refunded, .. } => (self.name, None, false, refunded),
        };
        while let Some(part) = self.parts.last_mut().filter(|_| !less.is_zero()) {
            let amount = less.min(part.charged);
            let is_its_charge = |charge: &&mut Charge| Arc::ptr_eq(&charge.receipt, &part.receipt);
            if let Some(unsent) = changes.charges.iter_mut().find(is_its_charge) {
                let share = grantor.share_of(unsent);
                // A sum that has saturated holds less than was charged into it.
                if *share != Tokens::MAX {
                    *share = *share - amount;
                }
                if grant.is_none() {
                    unsent.estimate.subtract(amount);
                }
            } else {
                let (charge, grant) = (Some(Arc::clone(&part.receipt)), grant.cloned());
                let bound =
                    if part.receipt.is_trimmed.load(Relaxed) { max_amount } else { Tokens::MAX };
                let (charged, amount) = (part.charged.min(bound), amount.min(bound));
                changes.add_refund(Refund {
                    name,
                    charge,
                    grant,
                    charged,
                    amount,
                    is_leased: false,
                });
            }
            (part.charged, less, max_amount) =
                (part.charged - amount, less - amount, max_amount.saturating_sub(amount));
            self.parts.pop_if(|part| part.charged.is_zero());
        }
        let (grant, charged) = (grant.cloned(), self.granted);
        changes.add_refund(Refund { name, charge: None, grant, charged, amount: less, is_leased });
        self.granted = charged - less;
    }
}
