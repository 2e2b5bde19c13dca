//! Claims on a `Limiter`, `Keyed` or `Sharded`. They are acquired together, as by `Combined`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::address_key::AddressKey;
use crate::http::ClientAddress;
use crate::http::server::key::AnyKey;
use crate::http::server::level::Level;
use crate::http::server::peer::with_client;
use crate::http::server::request::RequestHead;
use crate::limiter::Claim;
use crate::limiter::combined::{InlineClaims, Reservations, record, take_all};
use crate::limiter::engine::DynLimiter;
use crate::limiter::waiting::future::sleep;
use crate::outcome::{Denied, Granted, Outcome};
use crate::units::{KeyHash, Nanos, Tokens};

#[derive(Clone)]
pub struct RateLimiter {
    pub limiter: Arc<dyn DynLimiter>,
    pub name: Option<Arc<str>>,
    pub table: Option<TableKeys>,
}

/// How a `Keyed` hashes its keys.
#[derive(Clone)]
pub struct TableKeys {
    pub hasher: ahash::RandomState,
    pub has_str_keys: bool,
}

pub type RateLevel = Level<RateLimiter>;

/// The key and cost on each rate level.
#[derive(Default)]
pub struct RateClaims(pub SmallVec<(KeyHash, Tokens), 2>);

/// The receipts of a grant that can be rolled back or settled.
pub struct RateReceipt {
    reservations: Reservations,
    /// Whether the metrics have counted the grant.
    is_recorded: bool,
}

impl RateLevel {
    /// `None` if the client address is required and unknown.
    #[inline(always)]
    pub fn hash_key(&self, clients: &ClientAddress, request: RequestHead) -> Option<KeyHash> {
        let Some(table) = &self.target.table else { return Some(KeyHash::NONE) };
        if (self.extractors.key.is_some() || table.has_str_keys)
            && let Some(hash) = self.hash_custom_key(&table.hasher, clients, request)
        {
            return Some(hash);
        }
        with_client(
            clients,
            request,
            #[inline(always)]
            |address| hash_address(&address, &table.hasher),
        )
    }

    fn hash_custom_key(
        &self,
        hasher: &ahash::RandomState,
        clients: &ClientAddress,
        request: RequestHead,
    ) -> Option<KeyHash> {
        if self.extractors.key.is_none() {
            let key = with_client(clients, request, AddressKey::from_normalized)?;
            return Some(KeyHash::from_key(key.as_str(), hasher));
        }
        Some(match self.extract_key(request)? {
            AnyKey::Address(address) => hash_address(&address, hasher),
            AnyKey::Text(text) => KeyHash::from_key(&*text, hasher),
            AnyKey::Number(number) => KeyHash::from_key(&number, hasher),
        })
    }
}

/// With one caller for it, the compiler inlines `IpAddr`'s hashing and keeps the state in registers.
#[inline(never)]
fn hash_address(address: &IpAddr, hasher: &ahash::RandomState) -> KeyHash {
    KeyHash::from_key(address, hasher)
}

impl RateClaims {
    fn bind<'a>(&self, levels: &'a [RateLevel]) -> SmallVec<Claim<'a>, 4> {
        let limiters = levels.iter().map(|level| &*level.target.limiter);
        limiters.zip(&self.0).map(|(limiter, &(key, cost))| Claim { limiter, key, cost }).collect()
    }

    /// If `receipt` is given, a grant is stored there, and is not counted until `record_grant`.
    pub fn try_acquire(
        &self,
        levels: &[RateLevel],
        receipt: Option<&mut Option<RateReceipt>>,
    ) -> Outcome {
        let (claims, mut reservations) = (self.bind(levels), Reservations::new());
        let keep = receipt.is_some().then_some(&mut reservations);
        let outcome = take_all(InlineClaims::new(&claims), false, keep);
        match receipt.filter(|_| outcome.is_ok()) {
            Some(receipt) => *receipt = Some(RateReceipt { reservations, is_recorded: false }),
            None => _ = record(&claims, outcome, Nanos::ZERO),
        }
        outcome
    }

    pub async fn acquire_within(
        &self,
        levels: &[RateLevel],
        timeout: Duration,
    ) -> Result<(Granted, RateReceipt), Denied> {
        let mut reservations = Reservations::new();
        let granted = sleep(&self.bind(levels), timeout, Some(&mut reservations)).await?;
        Ok((granted, RateReceipt { reservations, is_recorded: true }))
    }

    pub fn roll_back(&self, levels: &[RateLevel], receipt: RateReceipt) {
        let claims = self.bind(levels);
        for (index, reservation) in &receipt.reservations {
            claims[*index].undo(reservation);
        }
    }

    /// Changes the charge to `cost` on each level that `is_settled` selects.
    pub fn settle(
        &self,
        levels: &[RateLevel],
        receipt: &RateReceipt,
        cost: Tokens,
        is_settled: impl Fn(&RateLevel) -> bool,
    ) {
        let claims = self.bind(levels);
        for (_, claim) in levels.iter().zip(&claims).filter(|(level, _)| is_settled(level)) {
            claim.limiter.charge(claim.key, cost.saturating_sub(claim.cost));
            // Claims on the same limit share one reservation.
            let mut reservations = receipt.reservations.iter();
            if let Some((_, reservation)) =
                reservations.find(|(index, _)| claims[*index].is_on_same_limit(claim))
            {
                claim.refund(reservation, claim.cost.saturating_sub(cost));
            }
        }
    }
}

impl RateReceipt {
    /// Counts the grant in the metrics of `levels`, once every other level has admitted the request.
    pub fn record_grant(&self, levels: &[RateLevel]) {
        if !self.is_recorded {
            levels.iter().for_each(|level| level.target.limiter.metrics().decided(true));
        }
    }
}
