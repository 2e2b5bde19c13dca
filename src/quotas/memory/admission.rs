//! What an admitted request has been charged, and how that is settled.

use super::ledger::{Charge, Origin};
use super::plan::{CompiledLimit, PerLimit};
use super::row::Words;
use crate::name::LimitName;
use crate::units::{Timestamp, Tokens};

#[derive(Debug, Default)]
pub(crate) struct Admission {
    pub(super) origin: Origin,
    /// One for each limit of the plan, in its order, and then one of zero for each that was settled
    /// after being added to the plan.
    pub(super) charges: PerLimit<Charge>,
    /// What settling has added, oldest first. It may be in a later window, plan or row than the
    /// admission. Additions under one policy count as made with the first, which only refunds less.
    additions: Vec<(Charge, Origin)>,
    /// Whether it counts against a cap on requests in flight.
    pub is_in_flight: bool,
}

impl Admission {
    pub fn names(&self) -> PerLimit<LimitName> {
        self.charges.iter().map(|charge| charge.name).collect()
    }

    /// The request's total cost on the limit `name`, if it has any record of that limit.
    pub(super) fn total(&self, name: &str) -> Option<Tokens> {
        let charges = self.charges.iter().chain(self.additions.iter().map(|(charge, _)| charge));
        let on_limit = charges.filter(|charge| charge.name.as_str() == name);
        on_limit.map(|charge| charge.amount).reduce(Tokens::saturating_add)
    }

    /// Makes the total on `limit` come to `cost`, as far as that refunds no other request's cost.
    /// The row is pinned. A key without one has no `words`, and nothing to refund.
    pub(super) fn settle(
        &mut self,
        words: Option<Words>,
        limit: &CompiledLimit,
        cost: Tokens,
        now: Timestamp,
    ) {
        let name = limit.name;
        let total = self.total(name.as_str()).unwrap_or_else(|| {
            self.charges.push(Charge::new(name, Tokens::ZERO));
            Tokens::ZERO
        });
        if let Some(words) = words.filter(|_| cost > total) {
            return self.add_charge(words.force_charge(limit, cost - total, now));
        }
        let additions = self.additions.iter_mut().rev().map(|(charge, origin)| (charge, *origin));
        let admitted = self.charges.iter_mut().map(|charge| (charge, self.origin));
        let mut excess = total - cost;
        for (charge, origin) in additions.chain(admitted).filter(|(charge, _)| charge.name == name)
        {
            let amount = excess.min(charge.amount);
            if let Some(words) = words {
                words.refund(limit, (charge, origin, None), amount, now);
            }
            (charge.amount, excess) = (charge.amount - amount, excess - amount);
        }
        self.additions.retain(|(charge, _)| !charge.amount.is_zero());
    }

    fn add_charge(&mut self, (added, origin): (Charge, Origin)) {
        let latest = self.additions.iter_mut().rfind(|(charge, _)| charge.name == added.name);
        match latest {
            Some((charge, earlier))
                if earlier.serial.identity() == origin.serial.identity()
                    && added.ledger.changes_since(charge.ledger) == 0 =>
            {
                charge.amount = charge.amount + added.amount;
            }
            _ => self.additions.push((added, origin)),
        }
    }
}
