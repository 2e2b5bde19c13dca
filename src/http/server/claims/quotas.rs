//! Claims on a `Quotas`.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::address_key::AddressKey;
use crate::http::ClientAddress;
use crate::http::server::key::AnyKey;
use crate::http::server::level::{CostFn, Level};
use crate::http::server::peer::with_client;
use crate::http::server::request::RequestHead;
use crate::outcome::{Denied, Outcome};
use crate::quotas::cost::Costs;
use crate::quotas::{Permit, Quotas};
use crate::units::Tokens;

/// The prefix of a fallback key. No UTF-8 text contains it.
const FALLBACK_PREFIX: u8 = 0xff;

#[derive(Clone)]
pub struct QuotasWithCosts {
    pub quotas: Quotas,
    pub named_costs: Vec<(Arc<str>, Arc<CostFn>)>,
}

pub type QuotasLevel = Level<QuotasWithCosts>;

#[derive(Default)]
pub struct QuotasClaim {
    pub key_bytes: SmallVec<u8, 64>,
    /// One for each of the level's `named_costs`.
    named_costs: SmallVec<u64, 2>,
    default_cost: Tokens,
}

impl QuotasClaim {
    /// Fills in an empty claim. `None` if the client address is required and unknown.
    #[inline]
    pub fn resolve(
        &mut self,
        level: &QuotasLevel,
        clients: &ClientAddress,
        request: RequestHead,
    ) -> Option<()> {
        if let Some(AnyKey::Text(text)) = level.extract_key(request) {
            self.key_bytes.extend(text.as_bytes());
        } else {
            if level.extractors.key.is_some() {
                self.key_bytes.push(FALLBACK_PREFIX);
            }
            let key = with_client(clients, request, AddressKey::from_normalized)?;
            self.key_bytes.extend(key.as_ref());
        }
        for (_, cost) in &level.target.named_costs {
            self.named_costs.push(cost(request));
        }
        self.default_cost = level.extract_cost(request);
        Some(())
    }

    #[inline(always)]
    fn pair_costs<'a>(&self, level: &'a QuotasLevel) -> SmallVec<(&'a str, u64), 2> {
        let mut pairs = SmallVec::new();
        for ((name, _), cost) in level.target.named_costs.iter().zip(&self.named_costs) {
            pairs.push((&**name, *cost));
        }
        pairs
    }

    #[inline(always)]
    fn build_costs<'a>(&self, named: &'a [(&'a str, u64)]) -> Costs<'a> {
        Costs { named, otherwise: self.default_cost }
    }

    /// `None` if the decision takes a round trip.
    #[inline]
    pub fn try_acquire(&self, level: &QuotasLevel) -> Option<Result<Arc<Permit>, Denied>> {
        let (quotas, pairs) = (&level.target.quotas, self.pair_costs(level));
        Some(quotas.try_acquire_now(&self.key_bytes, self.build_costs(&pairs))?.map(Arc::new))
    }

    /// Without a `timeout` it waits only for the round trip.
    pub async fn acquire_within(
        &self,
        level: &QuotasLevel,
        timeout: Option<Duration>,
    ) -> Result<Arc<Permit>, Denied> {
        let (quotas, pairs) = (&level.target.quotas, self.pair_costs(level));
        let (key, costs) = (&self.key_bytes, self.build_costs(&pairs));
        let result = match timeout {
            Some(timeout) => quotas.acquire_within(key, costs, timeout).await,
            None => quotas.try_acquire(key, costs).await,
        };
        result.map(Arc::new)
    }

    pub async fn peek(&self, level: &QuotasLevel) -> Outcome {
        level.target.quotas.peek(&self.key_bytes, self.build_costs(&self.pair_costs(level))).await
    }
}
