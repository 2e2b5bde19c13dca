//! The layer, and the methods that set it up.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use ipnetwork::IpNetwork;
use tower_layer::Layer;

use super::limit::Limit;
use super::peer::with_client;
use super::request::RequestHead;
use super::service::RateLimit;
use super::settings::{ResponseCost, Selector, Settings, create_waiter_slots};
use super::unsettled::UnsettledRequests;
use crate::error::ConfigError;
use crate::http::{ClientAddress, Headers, ProxyHeader};
use crate::outcome::Denied;
use crate::striped_arc::StripedArc;
use crate::units::Tokens;

const DEFAULT_MAX_WAITERS: usize = 10_000;

/// Limits the requests that reach a service.
///
/// ```
/// use std::net::{IpAddr, SocketAddr};
/// use axum::{Router, routing::get};
/// use tidegate::{Keyed, Rate, TokenBucket, http::RateLimitLayer};
///
/// let per_client = Keyed::<IpAddr>::new(TokenBucket::new(Rate::per_second(10)), 100_000)?;
/// let app = Router::new().route("/", get("hello")).layer(RateLimitLayer::new(per_client));
/// // Give this to `axum::serve`, so that the layer sees each peer's address.
/// let service = app.into_make_service_with_connect_info::<SocketAddr>();
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
///
/// By default it keys by the socket's peer address, trusts no forwarding header, and denies at
/// once with a 429, or for gRPC with RESOURCE_EXHAUSTED. That response has the [`Denied`] as an
/// extension.
///
#[doc = layer_example!(
    "let layer = RateLimitLayer::new(users);",
    "assert_eq!(send_request(&layer, &[]).await.headers()[\"ratelimit\"], r#\"\"default\";r=1;t=30;a=1;w=30\"#);",
    "assert_eq!(send_request(&layer, &[]).await.status(), 200);",
    "assert_eq!(send_request(&layer, &[]).await.headers()[\"retry-after\"], \"30\");"
)]
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimitLayer {
    settings: StripedArc<Settings>,
}

impl RateLimitLayer {
    /// Applies one [`Limit`], or any limiter, to every request.
    pub fn new<K: ?Sized>(limit: impl Into<Limit<K>>) -> Self {
        Self::from_selector(Selector::Always(limit.into().levels))
    }

    /// Chooses the limit for each request, by plan or route for instance. `None` exempts it. To
    /// choose among limits with different key types, [`erase`](Limit::erase) them.
    ///
    #[doc = layer_example!(
        "let limit = Limit::from(users);",
        "let layer = RateLimitLayer::select(move |request| (request.uri.path() != \"/\").then(|| limit.clone()));",
        "assert!(!send_request(&layer, &[]).await.headers().contains_key(\"ratelimit\"));"
    )]
    pub fn select<K: ?Sized>(
        select: impl Fn(RequestHead) -> Option<Limit<K>> + Send + Sync + 'static,
    ) -> Self {
        Self::from_selector(Selector::PerRequest(Arc::new(move |request| {
            Some(select(request)?.levels)
        })))
    }

    fn from_selector(selector: Selector) -> Self {
        let settings = Settings {
            selector,
            clients: ClientAddress::new(),
            max_wait: None,
            is_enforced: true,
            waiter_slots: create_waiter_slots(DEFAULT_MAX_WAITERS),
            headers: Headers::default(),
            response_cost: None,
            cost_without_response: None,
            refusal_body: None,
        };
        Self { settings: StripedArc::new(settings) }
    }

    fn update_settings(self, change: impl FnOnce(&mut Settings)) -> Self {
        Self { settings: self.settings.changed(change) }
    }

    /// Trusts `header` when the peer is one of `proxies`: the client is then the rightmost
    /// entry that is not one of them. Name only the header that your proxies write.
    ///
    #[doc = layer_example!(
        "let layer = RateLimitLayer::new(users).trust_proxies(ProxyHeader::XForwardedFor, [\"10.0.0.0/8\".parse()?]);",
        "for client in [\"203.0.113.1\", \"203.0.113.2\", \"203.0.113.3\"] {",
        "    assert_eq!(send_request(&layer, &[(\"x-forwarded-for\", client)]).await.status(), 200);",
        "}"
    )]
    pub fn trust_proxies(
        self,
        header: ProxyHeader,
        proxies: impl IntoIterator<Item = IpNetwork>,
    ) -> Self {
        let clients = self.settings.clients.clone().trust_proxies(header, proxies);
        self.update_settings(|settings| settings.clients = clients)
    }

    /// Trusts `header` from any peer, behind so many proxies of unknown address or on a Unix
    /// socket; see [`ClientAddress::trust_hops`].
    ///
    #[doc = layer_example!(
        "let layer = RateLimitLayer::new(users).trust_hops(ProxyHeader::XForwardedFor, 1);",
        "let request = axum::http::Request::builder().header(\"x-forwarded-for\", \"198.51.100.1, 203.0.113.7\");",
        "assert_eq!(layer.client_address(&request.body(())?), \"203.0.113.7\".parse().ok());"
    )]
    pub fn trust_hops(self, header: ProxyHeader, hops: usize) -> Self {
        let clients = self.settings.clients.clone().trust_hops(header, hops);
        self.update_settings(|settings| settings.clients = clients)
    }

    /// Sets how many leading bits of an IPv6 address make one client. The default is 64.
    ///
    /// # Errors
    ///
    /// If `bits` is above 128.
    ///
    #[doc = layer_example!("assert!(RateLimitLayer::new(users).ipv6_prefix(56)?.ipv6_prefix(129).is_err());")]
    pub fn ipv6_prefix(self, bits: u8) -> Result<Self, ConfigError> {
        let clients = self.settings.clients.clone().ipv6_prefix(bits)?;
        Ok(self.update_settings(|settings| settings.clients = clients))
    }

    /// The address that this layer limits a request by: see [`ClientAddress`]. A handler
    /// needs it to refund or reset a client.
    ///
    #[doc = layer_example!(
        "let peer: SocketAddr = \"[2001:db8::7]:443\".parse()?;",
        "let request = axum::http::Request::builder().extension(peer).body(())?;",
        "assert_eq!(RateLimitLayer::new(users).client_address(&request), \"2001:db8::\".parse().ok());"
    )]
    pub fn client_address<'a>(&self, request: impl Into<RequestHead<'a>>) -> Option<IpAddr> {
        with_client(&self.settings.clients, request.into(), |address| address)
    }

    /// Delays a request for up to `max_wait` instead of denying it. One that would have to wait
    /// longer is denied at once. While it waits it holds no token, no in-flight slot and none of
    /// the inner service's capacity.
    ///
    #[doc = layer_example!(
        "let layer = RateLimitLayer::new(users).delay_up_to(Duration::from_secs(30));",
        "for _ in 0..3 {",
        "    assert_eq!(send_request(&layer, &[]).await.status(), 200);",
        "}"
    )]
    pub fn delay_up_to(self, max_wait: Duration) -> Self {
        self.update_settings(|settings| settings.max_wait = Some(max_wait))
    }

    /// Responds with 503 to a request that would have to wait, for tokens or for Redis, while so many
    /// others are waiting in this layer. The default is 10,000. A limiter's own `max_waiters` bounds
    /// each key's share.
    ///
    #[doc = layer_example!(
        "let layer = RateLimitLayer::new(Limit::from(users).cost(|_| 2));",
        "let layer = layer.delay_up_to(Duration::from_secs(60)).max_waiters(0);",
        "assert_eq!(send_request(&layer, &[]).await.status(), 200);",
        "assert_eq!(send_request(&layer, &[]).await.status(), 503);"
    )]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.update_settings(|settings| settings.waiter_slots = create_waiter_slots(max_waiters))
    }

    /// Denies nothing and adds no headers, for trying a limit out. Denials are still counted in
    /// metrics. A request that would have been denied is not charged, and carries its [`Denied`] as an
    /// extension. Settling its [`Permit`](crate::Permit) has no effect on this layer's limits.
    ///
    /// With [`delay_up_to`](Self::delay_up_to), in either order, requests are still delayed.
    ///
    #[doc = layer_example!(
        "let layer = RateLimitLayer::new(users).observe_only();",
        "for _ in 0..3 {",
        "    assert_eq!(send_request(&layer, &[]).await.status(), 200);",
        "}"
    )]
    pub fn observe_only(self) -> Self {
        self.update_settings(|settings| settings.is_enforced = false)
    }

    /// Makes a request's cost come to what its response says. That corrects the estimates made by
    /// [`Limit::cost`] and [`Limit::cost_of`]; where there are none, it applies to every limit.
    ///
    /// For gRPC, `cost` receives the HTTP equivalent of `grpc-status`, such as 401 for
    /// UNAUTHENTICATED, and the headers merged with the trailers.
    ///
    /// The estimate is charged first, so concurrent failures cannot exceed the limit. While another
    /// request of the same key is unsettled, a denial reports a wait of at most one second. A refund
    /// never comes out of another request's cost, or goes into a later window.
    ///
    #[doc = layer_example!(
        "let failures_only = RateLimitLayer::new(users).cost_by_response(|status, _headers| u64::from(status == 401));",
        "for _ in 0..3 {",
        "    assert_eq!(send_request(&failures_only, &[]).await.status(), 200);",
        "}"
    )]
    pub fn cost_by_response(
        self,
        cost: impl Fn(StatusCode, &HeaderMap) -> u64 + Send + Sync + 'static,
    ) -> Self {
        let cost = ResponseCost { compute: Box::new(cost), unsettled: UnsettledRequests::new() };
        self.update_settings(|settings| settings.response_cost = Some(Arc::new(cost)))
    }

    /// Sets the final cost of an admitted request that has no response: the client disconnected, the
    /// inner service failed, or a gRPC stream ended without a status. It applies to the same limits
    /// as [`cost_by_response`](Self::cost_by_response). By default the estimate stays charged.
    ///
    #[doc = layer_example!(
        "let users = std::sync::Arc::new(users);",
        "let layer = RateLimitLayer::new(Limit::from(users.clone()).cost(|_| 0)).cost_without_response(2);",
        "let mut app = axum::Router::new().fallback(std::future::pending::<()>).layer(layer);",
        "let request = axum::extract::Request::builder().extension(SocketAddr::from(([10, 0, 0, 1], 9)));",
        "let response = tower_service::Service::call(&mut app, request.body(String::new())?);",
        "assert!(tokio::time::timeout(Duration::from_secs(1), response).await.is_err());",
        "assert_eq!(users.available(&IpAddr::from([10, 0, 0, 1])), 0);"
    )]
    pub fn cost_without_response(self, cost: u64) -> Self {
        self.update_settings(|settings| settings.cost_without_response = Some(Tokens(cost)))
    }

    /// Chooses the headers that report the limit.
    ///
    #[doc = layer_example!(
        "let layer = RateLimitLayer::new(users).headers(Headers::XRateLimit);",
        "assert_eq!(send_request(&layer, &[]).await.headers()[\"x-ratelimit-remaining\"], \"1\");"
    )]
    pub fn headers(self, headers: Headers) -> Self {
        self.update_settings(|settings| settings.headers = headers)
    }

    /// Replaces the problem+json body of a 429. The status and other headers stay.
    ///
    #[doc = layer_example!(
        "let layer = RateLimitLayer::new(Limit::from(users).cost(|_| 3))",
        "    .refusal_body(\"text/plain\".parse()?, |denied| denied.to_string());",
        "assert_eq!(send_request(&layer, &[]).await.headers()[\"content-type\"], \"text/plain\");"
    )]
    pub fn refusal_body<B: Into<Bytes>>(
        self,
        content_type: HeaderValue,
        body: impl Fn(&Denied) -> B + Send + Sync + 'static,
    ) -> Self {
        let body = Arc::new(move |denied: &Denied| body(denied).into());
        self.update_settings(|settings| settings.refusal_body = Some((content_type, body)))
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, settings: self.settings.clone() }
    }
}
