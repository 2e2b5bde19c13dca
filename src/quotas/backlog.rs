//! What each key's waiters request of each limit. A wait queue counts only one cost, and an estimate
//! for a plan needs them all.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Mutex;

use super::memory::PerLimit;
use crate::algorithm::Ahead;
use crate::sync::lock;
use crate::units::{KeyHash, Tokens};

#[derive(Default)]
pub(super) struct Backlog(Mutex<BTreeMap<(KeyHash, &'static str), Demand>>);

#[derive(Clone, Copy)]
struct Demand {
    waiters: usize,
    tokens: u128,
    /// The minimum cost of any waiter since the backlog was last empty.
    min_cost: Tokens,
}

/// One waiter's costs, which count until this is dropped.
pub(super) struct QueuedCosts<'a> {
    backlog: &'a Backlog,
    key: KeyHash,
    /// Each limit on which it has a cost, that cost, and what was queued before it joined.
    limits: PerLimit<(&'static str, Tokens, Ahead)>,
}

impl Backlog {
    pub fn add(
        &self,
        key: KeyHash,
        costs: impl Iterator<Item = (&'static str, Tokens)>,
    ) -> QueuedCosts<'_> {
        let mut all = lock(&self.0);
        let limits = costs.filter(|(_, cost)| !cost.is_zero()).map(|(name, cost)| {
            let demand =
                all.entry((key, name)).or_insert(Demand { waiters: 0, tokens: 0, min_cost: cost });
            let Demand { waiters, tokens, min_cost } = *demand;
            let min_cost = min_cost.min(cost);
            *demand =
                Demand { waiters: waiters + 1, tokens: tokens + u128::from(cost.0), min_cost };
            (
                name,
                cost,
                Ahead { waiters, tokens: tokens.try_into().map_or(Tokens::MAX, Tokens), min_cost },
            )
        });
        QueuedCosts { backlog: self, key, limits: limits.collect() }
    }
}

impl QueuedCosts<'_> {
    /// What earlier waiters request of the limit `name`. Only `active` of them delay anybody, since
    /// the queue skips stalled ones, and then only their minimum cost is known.
    pub fn ahead(&self, name: &str, active: usize) -> Ahead {
        match self.limits.iter().find(|(limit, ..)| *limit == name) {
            None => Ahead::NOBODY,
            Some((.., ahead)) if ahead.waiters <= active => *ahead,
            Some(&(.., Ahead { min_cost, .. })) => {
                let tokens = Tokens(min_cost.0.saturating_mul(active as u64));
                Ahead { waiters: active, tokens, min_cost }
            }
        }
    }
}

impl Drop for QueuedCosts<'_> {
    fn drop(&mut self) {
        let mut all = lock(&self.backlog.0);
        for (name, cost, _) in &self.limits {
            let Entry::Occupied(mut entry) = all.entry((self.key, name)) else { continue };
            let demand = entry.get_mut();
            (demand.waiters, demand.tokens) =
                (demand.waiters - 1, demand.tokens - u128::from(cost.0));
            if demand.waiters == 0 {
                entry.remove();
            }
        }
    }
}
