//! Acquires one request's claims, all or nothing.
//!
//! The stages run in order of increasing cost, so the first ones shield Redis: all rate limiters
//! together, each in-flight limiter, and each `Quotas`. A denial rolls back the earlier stages.

use std::sync::Arc;

use smallvec::SmallVec;

use super::claims::rate::RateReceipt;
use super::claims::{Claims, Levels};
use crate::limiter::in_flight::OwnedInFlightGuard;
use crate::outcome::{Denied, Granted};
use crate::quotas::Permit;
use crate::units::Tokens;

/// The claims that are acquired in one step. An index is that of a level of the same kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Rates,
    InFlight(usize),
    Quotas(usize),
}

/// Why an admission did not complete.
#[derive(Clone, Copy)]
pub(super) enum Interruption {
    Denied(Stage, Denied),
    /// The remaining stages need a future.
    Pending,
}

#[derive(Default)]
pub(super) struct Admission {
    pub claims: Claims,
    pub grants: Grants,
}

/// What a request has acquired. Each guard and permit is paired with the index of its level.
#[derive(Default)]
pub(super) struct Grants {
    pub rates: Option<Granted>,
    pub rate_receipt: Option<RateReceipt>,
    pub guards: Vec<(usize, OwnedInFlightGuard)>,
    pub permits: SmallVec<(usize, Arc<Permit>), 1>,
}

impl Admission {
    /// Runs the stages until one denies or needs a round trip. It does not roll back.
    #[inline(always)]
    pub fn try_acquire(&mut self, levels: &Levels, will_settle: bool) -> Result<(), Interruption> {
        let Self { claims, grants } = self;
        if !levels.rates.is_empty() {
            let needs_receipt = will_settle || !levels.has_only_rates();
            let receipt = needs_receipt.then_some(&mut grants.rate_receipt);
            let interrupt = |denied| Interruption::Denied(Stage::Rates, denied);
            grants.rates =
                Some(claims.rates.try_acquire(&levels.rates, receipt).map_err(interrupt)?);
        }
        for (index, (claim, level)) in claims.in_flight.iter().zip(&levels.in_flight).enumerate() {
            let interrupt = |denied| Interruption::Denied(Stage::InFlight(index), denied);
            grants.guards.push((index, claim.try_acquire(level).map_err(interrupt)?));
        }
        for (index, (claim, level)) in claims.quotas.iter().zip(&levels.quotas).enumerate() {
            let interrupt = |denied| Interruption::Denied(Stage::Quotas(index), denied);
            let result = claim.try_acquire(level).ok_or(Interruption::Pending)?;
            grants.permits.push((index, result.map_err(interrupt)?));
        }
        Ok(())
    }

    /// Changes the charge to `cost` on the limits that [`Levels::is_settled`] selects, and on those
    /// with a named cost.
    pub fn settle(&self, levels: &Levels, cost: Tokens) {
        if let Some(receipt) = &self.grants.rate_receipt {
            let rates = &self.claims.rates;
            rates
                .settle(&levels.rates, receipt, cost, |level| levels.is_settled(&level.extractors));
        }
        for (index, permit) in &self.grants.permits {
            let level = &levels.quotas[*index];
            if levels.is_settled(&level.extractors) {
                permit.settle_all(cost);
            } else {
                // The request was admitted with these names, so none is unknown.
                level
                    .target
                    .named_costs
                    .iter()
                    .for_each(|(name, _)| _ = permit.settle(name, cost.0));
            }
        }
    }
}

impl Grants {
    pub fn is_empty(&self) -> bool {
        self.rates.is_none() && self.guards.is_empty() && self.permits.is_empty()
    }

    /// The first stage that has not been acquired.
    pub fn find_missing_stage(&self, levels: &Levels) -> Option<Stage> {
        fn find_missing_index<T>(grants: &[(usize, T)], level_count: usize) -> Option<usize> {
            (0..level_count).find(|index| grants.iter().all(|(acquired, _)| acquired != index))
        }
        (!levels.rates.is_empty() && self.rates.is_none())
            .then_some(Stage::Rates)
            .or_else(|| {
                find_missing_index(&self.guards, levels.in_flight.len()).map(Stage::InFlight)
            })
            .or_else(|| find_missing_index(&self.permits, levels.quotas.len()).map(Stage::Quotas))
    }

    /// Refunds every charge and releases every in-flight slot.
    pub fn roll_back(&mut self, levels: &Levels, claims: &Claims) {
        self.rates = None;
        if let Some(receipt) = self.rate_receipt.take() {
            claims.rates.roll_back(&levels.rates, receipt);
        }
        self.guards.clear();
        while let Some((_, permit)) = self.permits.pop() {
            permit.refund();
        }
    }
}
