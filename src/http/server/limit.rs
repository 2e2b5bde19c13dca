//! The limits that apply to a request, with how to find its key and cost on each.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderName;

use super::claims::Levels;
use super::claims::in_flight::InFlightLimiter;
use super::claims::quotas::QuotasWithCosts;
use super::claims::rate::{RateLimiter, TableKeys};
use super::key::{Join, Key, TakesKey};
use super::level::{CostFn, KeyFn, Level};
use super::request::RequestHead;
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::limiter::engine::HasEngine;
use crate::limiter::in_flight::{InFlight, KeyedInFlight};
use crate::limiter::{Keyed, Limiter, Sharded};
use crate::quotas::Quotas;
use crate::state::Policy;
use crate::striped_arc::StripedArc;

/// One or more limiters, each with a key and a cost for a request. Clones share the limiters.
///
/// A request costs 1, and its key is the client address, until set otherwise. A request for which a
/// header or closure gives no key is limited by its client address instead.
///
/// `K` says which keys it can take, so that a handler's key always means what the layer's does:
///
/// | made from, or from an `Arc` of | is a | and takes |
/// |---|---|---|
/// | `Keyed<IpAddr>` | `Limit<IpAddr>` | an address |
/// | `Keyed<u64>` | `Limit<u64>` | a number |
/// | `Keyed<str>`, `Keyed<String>` | `Limit<str>` | text, or by default the address as text |
/// | [`Quotas`] | `Limit<Quotas>` | the same, and a [cost for each limit](Self::cost_of) |
/// | `KeyedInFlight<K>` | the same as `Keyed<K>` | the same |
/// | `Limiter`, `Sharded`, `InFlight`, or limits with different key types | `Limit` | no key |
///
#[doc = layer_example!(
    "let keys = Keyed::<str, _>::new(FixedWindow::new(Rate::per_day(1_000)), 1_000)?.named(\"daily\");",
    "let limit = Limit::from(users).and(Limit::from(keys).key_header(\"x-api-key\".parse()?))?;",
    "let response = send_request(&RateLimitLayer::new(limit), &[(\"x-api-key\", \"k1\")]).await;",
    "assert_eq!(response.headers()[\"ratelimit-policy\"], r#\"\"default\";q=2;w=60, \"daily\";q=1000;w=86400\"#);"
)]
///
/// A table of any other key type does not compile, since no request's key could equal a handler's:
///
/// ```compile_fail,E0277
/// # use tidegate::{*, http::*};
/// fn layer(table: Keyed<std::net::Ipv4Addr>) -> RateLimitLayer {
///     RateLimitLayer::new(table)
/// }
/// ```
///
/// Nor does a key of the wrong type:
///
/// ```compile_fail,E0271
/// # use tidegate::{*, http::*};
/// fn by_header(table: Keyed<u64>) -> Limit<u64> {
///     Limit::from(table).key_header("x-user".parse().unwrap())
/// }
/// ```
///
/// Nor one that only some of the limiters could take:
///
/// ```compile_fail,E0277
/// # use tidegate::{*, http::*};
/// fn by_header(addresses: Keyed<std::net::IpAddr>, keys: Keyed<str>) -> Limit {
///     Limit::from(addresses).and(keys).unwrap().key_header("x-api-key".parse().unwrap())
/// }
/// ```
#[must_use]
pub struct Limit<K: ?Sized = ()> {
    pub(super) levels: StripedArc<Levels>,
    key: PhantomData<fn(&K)>,
}

impl<K: ?Sized> Limit<K> {
    fn from_levels(levels: StripedArc<Levels>) -> Self {
        Self { levels, key: PhantomData }
    }

    fn from_rate_limiter(limiter: Arc<impl HasEngine + 'static>, table: Option<TableKeys>) -> Self {
        let name = limiter.engine().metrics.name.clone();
        let target = RateLimiter { limiter, name, table };
        Self::from_levels(StripedArc::new(Levels {
            rates: vec![Level::new(target)],
            ..Levels::default()
        }))
    }

    /// Keys the limiters so far by a header's first value, as UTF-8 text; see [`key`](Self::key).
    ///
    /// A client can invent a new value for each request, so check the header before this layer
    /// runs, or combine this with a limit by address.
    pub fn key_header(self, name: HeaderName) -> Self
    where
        K: TakesKey<Key = str>,
    {
        self.key(move |request| {
            let value = str::from_utf8(request.headers.get(&name)?.as_bytes()).ok()?.trim();
            (!value.is_empty()).then(|| value.into())
        })
    }

    /// Keys the limiters so far by a closure.
    ///
    #[doc = layer_example!(
        "let paths = Keyed::<str, _>::new(users.policy(), 1_000)?;",
        "let by_path = Limit::from(paths).key(|request| Some(request.uri.path().into()));",
        "assert_eq!(send_request(&RateLimitLayer::new(by_path), &[]).await.status(), 200);"
    )]
    pub fn key(
        self,
        key: impl for<'a> Fn(RequestHead<'a>) -> Option<Key<'a, K::Key>> + Send + Sync + 'static,
    ) -> Self
    where
        K: TakesKey,
    {
        let key: Arc<KeyFn> = Arc::new(move |request| Some(key(request)?.0));
        Self::from_levels(self.levels.changed(|levels| {
            levels.iter_extractors().for_each(|extractors| extractors.key = Some(key.clone()));
        }))
    }

    /// Sets what a request costs on the limits so far, other than those that
    /// [`cost_of`](Limit::cost_of) names. On an in-flight limiter it is the number of slots.
    ///
    #[doc = layer_example!(
        "let limit = Limit::from(users).cost(|request| if request.headers.contains_key(\"range\") { 1 } else { 2 });",
        "let layer = RateLimitLayer::new(limit);",
        "assert_eq!(send_request(&layer, &[]).await.status(), 200);",
        "assert_eq!(send_request(&layer, &[]).await.status(), 429);"
    )]
    pub fn cost(self, cost: impl Fn(RequestHead) -> u64 + Send + Sync + 'static) -> Self {
        let cost: Arc<CostFn> = Arc::new(cost);
        Self::from_levels(self.levels.changed(|levels| {
            levels.iter_extractors().for_each(|extractors| extractors.cost = Some(cost.clone()));
        }))
    }

    /// Adds more limiters, which keep their own keys and costs. A request spends all or none.
    ///
    /// # Errors
    ///
    /// If two different limiters have been given one name, so that neither clients nor metrics
    /// could tell them apart.
    pub fn and<J: ?Sized>(self, other: impl Into<Limit<J>>) -> Result<Limit<K::Common>, ConfigError>
    where
        K: Join<J>,
    {
        let (first, second) = (self.levels, other.into().levels);
        for Level { target: added, .. } in &second.rates {
            let clashes = |Level { target, .. }: &Level<RateLimiter>| {
                target.name == added.name && !Arc::ptr_eq(&target.limiter, &added.limiter)
            };
            if let Some(name) = added.name.as_ref().filter(|_| first.rates.iter().any(clashes)) {
                let advice = "limiter names must be unique";
                return Err(ConfigError::new(format_args!(
                    "two limiters are named {name:?}; {advice}"
                )));
            }
        }
        Ok(Limit::from_levels(StripedArc::new(first.concat(&second))))
    }

    /// Erases the key type and keeps the keys, so that unlike limits can be held as one type.
    ///
    #[doc = layer_example!(
        "let everyone = Limiter::new(users.policy())?;",
        "let limits: [Limit; 2] = [Limit::from(users).erase(), everyone.into()];",
        "let layer = RateLimitLayer::select(move |request| Some(limits[usize::from(request.method == \"GET\")].clone()));",
        "assert_eq!(send_request(&layer, &[]).await.status(), 200);"
    )]
    pub fn erase(self) -> Limit {
        Limit::from_levels(self.levels)
    }
}

impl Limit<Quotas> {
    /// Sets what a request costs on the plan's limit of this name. If a key's plan has no such
    /// limit, the request gets a 500.
    ///
    /// An admitted request has its [`Permit`](crate::Permit) as an `Arc<Permit>` extension, with
    /// which a handler can settle the estimate. It settles every `Quotas` that admitted the
    /// request, in this layer and in outer ones.
    ///
    #[doc = layer_example!(
        "let quotas = Quotas::in_memory(\"requests: 60/min; tokens: 1000/day\".parse()?, 1_000)?;",
        "let layer = RateLimitLayer::new(Limit::from(quotas).cost_of(\"tokens\", |_| 800));",
        "assert_eq!(send_request(&layer, &[]).await.status(), 200);",
        "assert_eq!(send_request(&layer, &[]).await.status(), 429);"
    )]
    pub fn cost_of(
        self,
        name: &str,
        cost: impl Fn(RequestHead) -> u64 + Send + Sync + 'static,
    ) -> Self {
        let cost: Arc<CostFn> = Arc::new(cost);
        Self::from_levels(self.levels.changed(|levels| {
            for Level { target, .. } in &mut levels.quotas {
                target.named_costs.retain(|(earlier, _)| **earlier != *name);
                target.named_costs.push((name.into(), cost.clone()));
            }
        }))
    }
}

impl From<Quotas> for Limit<Quotas> {
    fn from(quotas: Quotas) -> Self {
        let level = Level::new(QuotasWithCosts { quotas, named_costs: Vec::new() });
        Self::from_levels(StripedArc::new(Levels { quotas: vec![level], ..Levels::default() }))
    }
}

fn from_keyed<
    K: ?Sized + 'static,
    P: Policy,
    C: Clock + Send + Sync + 'static,
    J: ?Sized + 'static,
>(
    keyed: Arc<Keyed<K, P, C>>,
) -> Limit<J> {
    keyed.engine.metrics.watch(&keyed, |keyed| _ = keyed.occupancy());
    let has_str_keys = TypeId::of::<J>() == TypeId::of::<str>();
    let table = TableKeys { hasher: keyed.hasher.clone(), has_str_keys };
    Limit::from_rate_limiter(keyed, Some(table))
}

fn from_keyless(limiter: Arc<impl HasEngine + 'static>) -> Limit {
    Limit::from_rate_limiter(limiter, None)
}

macro_rules! limits_from {
    ($([$($generics:tt)*] $limiter:ty => $key:ty, $make:ident;)*) => {$(
        impl<$($generics)* C: Clock + Send + Sync + 'static> From<Arc<$limiter>> for Limit<$key> {
            fn from(limiter: Arc<$limiter>) -> Self {
                $make(limiter)
            }
        }

        impl<$($generics)* C: Clock + Send + Sync + 'static> From<$limiter> for Limit<$key> {
            fn from(limiter: $limiter) -> Self {
                $make(Arc::new(limiter))
            }
        }
    )*};
}

limits_from! {
    [P: Policy,] Keyed<IpAddr, P, C> => IpAddr, from_keyed;
    [P: Policy,] Keyed<u64, P, C> => u64, from_keyed;
    [P: Policy,] Keyed<str, P, C> => str, from_keyed;
    [P: Policy,] Keyed<String, P, C> => str, from_keyed;
    [P: Policy,] Limiter<P, C> => (), from_keyless;
    [] Sharded<C> => (), from_keyless;
}

macro_rules! limits_from_in_flight {
    ($($limiter:ty => $key:ty, $variant:ident;)*) => {$(
        impl From<Arc<$limiter>> for Limit<$key> {
            fn from(limiter: Arc<$limiter>) -> Self {
                let in_flight = vec![Level::new(InFlightLimiter::$variant(limiter))];
                Self::from_levels(StripedArc::new(Levels { in_flight, ..Levels::default() }))
            }
        }

        impl From<$limiter> for Limit<$key> {
            fn from(limiter: $limiter) -> Self {
                Arc::new(limiter).into()
            }
        }
    )*};
}

limits_from_in_flight! {
    InFlight => (), Unkeyed;
    KeyedInFlight<IpAddr> => IpAddr, ByAddress;
    KeyedInFlight<u64> => u64, ByNumber;
    KeyedInFlight<str> => str, ByStr;
    KeyedInFlight<String> => str, ByString;
}

impl<K: ?Sized> Clone for Limit<K> {
    fn clone(&self) -> Self {
        Self::from_levels(self.levels.clone())
    }
}

impl<K: ?Sized> fmt::Debug for Limit<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quotas = self.levels.quotas.iter().map(|level| &level.target.quotas);
        let rates = self.levels.iter_rates().map(|limit| (limit.name, limit.rate));
        let in_flight = self.levels.in_flight.iter().map(|level| &level.target);
        f.debug_list().entries(rates).entries(in_flight).entries(quotas).finish()
    }
}
