//! The limiters of a [`Limit`](super::Limit), and one request's key and cost on each.

pub mod in_flight;
pub mod quotas;
pub mod rate;

use smallvec::SmallVec;

use self::in_flight::{InFlightClaim, InFlightLevel};
use self::quotas::{QuotasClaim, QuotasLevel};
use self::rate::{RateClaims, RateLevel};
use super::level::Extractors;
use super::request::RequestHead;
use crate::http::ClientAddress;
use crate::http::description::LastDescription;

/// It has at least one level.
#[derive(Clone, Default)]
pub struct Levels {
    pub rates: Vec<RateLevel>,
    pub in_flight: Vec<InFlightLevel>,
    pub quotas: Vec<QuotasLevel>,
    /// The description of `rates`.
    pub last_description: LastDescription,
}

impl Levels {
    pub fn concat(&self, other: &Self) -> Self {
        Self {
            rates: [&*self.rates, &other.rates].concat(),
            in_flight: [&*self.in_flight, &other.in_flight].concat(),
            quotas: [&*self.quotas, &other.quotas].concat(),
            last_description: LastDescription::default(),
        }
    }

    #[inline(always)]
    pub fn has_only_rates(&self) -> bool {
        self.in_flight.is_empty() && self.quotas.is_empty()
    }

    pub fn iter_extractors(&mut self) -> impl Iterator<Item = &mut Extractors> {
        (self.rates.iter_mut().map(|level| &mut level.extractors))
            .chain(self.in_flight.iter_mut().map(|level| &mut level.extractors))
            .chain(self.quotas.iter_mut().map(|level| &mut level.extractors))
    }

    /// Whether the response's cost applies to the limits that have the cost of `extractors`. It
    /// applies to estimates, or to every limit if there is no estimate.
    pub fn is_settled(&self, extractors: &Extractors) -> bool {
        let has_estimate = |level: &QuotasLevel| {
            level.extractors.cost.is_some() || !level.target.named_costs.is_empty()
        };
        extractors.cost.is_some()
            || !self.rates.iter().any(|level| level.extractors.cost.is_some())
                && !self.quotas.iter().any(has_estimate)
    }
}

/// One claim for each of the [`Levels`].
#[derive(Default)]
pub struct Claims {
    pub rates: RateClaims,
    pub in_flight: Vec<InFlightClaim>,
    pub quotas: SmallVec<QuotasClaim, 1>,
}

impl Claims {
    /// Fills in empty claims, in place because they are large. `None` if the client address is
    /// required and unknown.
    #[inline(always)]
    pub fn resolve(
        &mut self,
        levels: &Levels,
        clients: &ClientAddress,
        request: RequestHead,
    ) -> Option<()> {
        for level in &levels.rates {
            self.rates.0.push((level.hash_key(clients, request)?, level.extract_cost(request)));
        }
        for level in &levels.in_flight {
            self.in_flight.push(InFlightClaim::resolve(level, clients, request)?);
        }
        for (index, level) in levels.quotas.iter().enumerate() {
            self.quotas.push(QuotasClaim::default());
            self.quotas[index].resolve(level, clients, request)?;
        }
        Some(())
    }
}
