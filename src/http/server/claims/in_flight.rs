//! Claims on an `InFlight` or `KeyedInFlight`.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::address_key::AddressKey;
use crate::http::ClientAddress;
use crate::http::server::key::AnyKey;
use crate::http::server::level::Level;
use crate::http::server::peer::with_client;
use crate::http::server::request::RequestHead;
use crate::limiter::in_flight::{InFlight, InFlightGuard, KeyedInFlight, OwnedInFlightGuard};
use crate::outcome::Denied;

#[derive(Clone, Debug)]
pub enum InFlightLimiter {
    Unkeyed(Arc<InFlight>),
    ByAddress(Arc<KeyedInFlight<IpAddr>>),
    ByNumber(Arc<KeyedInFlight<u64>>),
    ByStr(Arc<KeyedInFlight<str>>),
    ByString(Arc<KeyedInFlight<String>>),
}

pub type InFlightLevel = Level<InFlightLimiter>;

pub struct InFlightClaim {
    /// It has the limiter's key type, and is `None` for an unkeyed limiter.
    key: Option<AnyKey<'static>>,
    cost: u64,
}

/// Calls `$method` on the limiter of `$level`, with the key and cost of `$claim`.
macro_rules! call_limiter {
    ($level:expr, $claim:expr, $method:ident($($timeout:expr)?) $($suffix:tt)*) => {{
        use InFlightLimiter::*;
        let cost = $claim.cost;
        let result = match (&$level.target, &$claim.key) {
            (Unkeyed(limiter), _) => limiter.$method(cost, $($timeout)?)$($suffix)*,
            (ByAddress(limiter), Some(AnyKey::Address(key))) => {
                limiter.$method(key, cost, $($timeout)?)$($suffix)*
            }
            (ByNumber(limiter), Some(AnyKey::Number(key))) => {
                limiter.$method(key, cost, $($timeout)?)$($suffix)*
            }
            (ByStr(limiter), Some(AnyKey::Text(key))) => {
                limiter.$method(&**key, cost, $($timeout)?)$($suffix)*
            }
            (ByString(limiter), Some(AnyKey::Text(key))) => {
                limiter.$method(&**key, cost, $($timeout)?)$($suffix)*
            }
            _ => unreachable!("`Limit<K>` accepts only the limiter's key type"),
        };
        result.map(InFlightGuard::into_owned)
    }};
}

impl InFlightClaim {
    /// `None` if the client address is required and unknown.
    pub fn resolve(
        level: &InFlightLevel,
        clients: &ClientAddress,
        request: RequestHead,
    ) -> Option<Self> {
        let key = match (&level.target, level.extract_key(request)) {
            (InFlightLimiter::Unkeyed(_), _) => None,
            (_, Some(key)) => Some(key.into_owned()),
            (_, None) => Some(with_client(clients, request, |client| derive_key(level, client))?),
        };
        Some(Self { key, cost: level.extract_cost(request).0 })
    }

    pub fn try_acquire(&self, level: &InFlightLevel) -> Result<OwnedInFlightGuard, Denied> {
        call_limiter!(level, self, try_acquire())
    }

    pub async fn acquire_within(
        &self,
        level: &InFlightLevel,
        timeout: Duration,
    ) -> Result<OwnedInFlightGuard, Denied> {
        call_limiter!(level, self, acquire_within(timeout).await)
    }
}

/// The key of a request that has only its `client` address. A fallback key is a hash with a secret
/// seed, so no client can send it.
fn derive_key(level: &InFlightLevel, client: IpAddr) -> AnyKey<'static> {
    static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);
    match level.target {
        InFlightLimiter::Unkeyed(_) | InFlightLimiter::ByAddress(_) => AnyKey::Address(client),
        InFlightLimiter::ByNumber(_) => AnyKey::Number(HASHER.hash_one(client)),
        _ if level.extractors.key.is_some() => {
            AnyKey::Text(HASHER.hash_one(client).to_string().into())
        }
        _ => AnyKey::Text(AddressKey::from_normalized(client).as_str().to_owned().into()),
    }
}
