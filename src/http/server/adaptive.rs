//! The layer for an [`AdaptiveLimiter`].

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::body::ResponseBody;
use super::denial::build_overload_response;
use super::key::{AnyKey, Key};
use super::request::RequestHead;
use crate::limiter::adaptive::shared::Completion;
use crate::limiter::adaptive::{AdaptiveGuard, AdaptiveLimiter, Priority};
use crate::outcome::Denied;
use crate::units::KeyHash;

type TenantFn = dyn for<'a> Fn(RequestHead<'a>) -> Option<AnyKey<'a>> + Send + Sync;
type PriorityFn = dyn Fn(RequestHead<'_>) -> Priority + Send + Sync;

/// Protects a server from overload. A request that its [`AdaptiveLimiter`] sheds gets 503, or
/// `UNAVAILABLE` for gRPC, with a jittered retry time.
///
/// A request holds its slot until the response head is ready, so a streamed body holds none. The
/// time that it spends in tokio's run queue counts as latency, which protects CPU-bound handlers.
///
/// ```
/// use axum::{Router, routing::get};
/// use tidegate::{AdaptiveLimiter, http::AdaptiveLimitLayer};
///
/// let layer = AdaptiveLimitLayer::new(AdaptiveLimiter::new());
/// let app: Router = Router::new().route("/", get("ok")).layer(layer);
/// ```
#[derive(Clone)]
pub struct AdaptiveLimitLayer {
    limiter: AdaptiveLimiter,
    tenant: Option<Arc<TenantFn>>,
    priority: Option<Arc<PriorityFn>>,
}

impl AdaptiveLimitLayer {
    /// A layer in which all requests belong to one tenant and have `Priority::Normal`.
    pub fn new(limiter: AdaptiveLimiter) -> Self {
        Self { limiter, tenant: None, priority: None }
    }

    /// Sets how a request's tenant is found. It is the same tenant as that `str`, `u64` or `IpAddr`
    /// in [`set_weight`](AdaptiveLimiter::set_weight). Requests with `None` share one tenant.
    ///
    /// Use an authenticated identity: a client that can invent tenants gets a share for each.
    ///
    /// ```
    /// # use tidegate::{AdaptiveLimiter, http::AdaptiveLimitLayer};
    /// #[derive(Clone)]
    /// struct CustomerId(u64);
    ///
    /// let layer = AdaptiveLimitLayer::new(AdaptiveLimiter::new())
    ///     .tenant(|request| Some(request.extensions.get::<CustomerId>()?.0.into()));
    /// ```
    #[must_use]
    pub fn tenant<K: ?Sized>(
        self,
        tenant: impl for<'a> Fn(RequestHead<'a>) -> Option<Key<'a, K>> + Send + Sync + 'static,
    ) -> Self {
        Self { tenant: Some(Arc::new(move |request| Some(tenant(request)?.0))), ..self }
    }

    /// Sets how a request's priority is found.
    ///
    /// ```
    /// # use tidegate::{AdaptiveLimiter, Priority, http::AdaptiveLimitLayer};
    /// let layer = AdaptiveLimitLayer::new(AdaptiveLimiter::new()).priority(|request| {
    ///     if request.uri.path() == "/health" { Priority::Critical } else { Priority::Normal }
    /// });
    /// ```
    #[must_use]
    pub fn priority(
        self,
        priority: impl Fn(RequestHead<'_>) -> Priority + Send + Sync + 'static,
    ) -> Self {
        Self { priority: Some(Arc::new(priority)), ..self }
    }

    fn hash_tenant(&self, request: RequestHead) -> KeyHash {
        let shared = &self.limiter.shared;
        match self.tenant.as_ref().and_then(|tenant| tenant(request)) {
            Some(AnyKey::Address(address)) => shared.hash_tenant(&address),
            Some(AnyKey::Text(text)) => shared.hash_tenant(&*text),
            Some(AnyKey::Number(number)) => shared.hash_tenant(&number),
            None => KeyHash::NONE,
        }
    }

    /// The future does not borrow `request`, whose body need not be `Sync`.
    fn acquire_slot(
        &self,
        request: RequestHead,
    ) -> impl Future<Output = Result<AdaptiveGuard, Denied>> + use<'_> {
        let priority =
            self.priority.as_ref().map_or(Priority::Normal, |priority| priority(request));
        let decision = self.limiter.try_decide(priority).ok_or_else(|| self.hash_tenant(request));
        async move {
            match decision {
                Ok(result) => result,
                Err(tenant) => self.limiter.wait_for_slot(tenant, priority).await,
            }
        }
    }
}

impl fmt::Debug for AdaptiveLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptiveLimitLayer").field("limiter", &self.limiter).finish_non_exhaustive()
    }
}

impl<S> Layer<S> for AdaptiveLimitLayer {
    type Service = AdaptiveLimit<S>;

    fn layer(&self, inner: S) -> AdaptiveLimit<S> {
        AdaptiveLimit { inner, layer: Arc::new(self.clone()) }
    }
}

/// The service that an [`AdaptiveLimitLayer`] makes.
///
/// It is always ready. An admitted request waits for a clone of the inner service to be ready, so a
/// queued request holds none of that service's capacity.
#[derive(Clone, Debug)]
pub struct AdaptiveLimit<S> {
    inner: S,
    layer: Arc<AdaptiveLimitLayer>,
}

impl<S, B, R> Service<Request<B>> for AdaptiveLimit<S>
where
    S: Service<Request<B>, Response = Response<R>, Future: Send> + Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        Box::pin(async move {
            let slot = layer.acquire_slot((&request).into());
            let mut guard = match slot.await {
                Ok(guard) => guard,
                Err(denied) => {
                    let response = build_overload_response(denied, (&request).into());
                    return Ok(response.map(ResponseBody::own));
                }
            };
            guard.completion = Completion::Incomplete;
            // A handler that never awaits would otherwise have at most one request in flight for
            // each thread, with the backlog unseen in the run queue. After a yield, every runnable
            // request reaches the limiter first, and the scheduler's lag is part of the latency.
            tokio::task::yield_now().await;
            poll_fn(|cx| inner.poll_ready(cx)).await?;
            let response = inner.call(request).await?;
            if !is_server_error(&response) {
                guard.completion = Completion::Success;
            }
            Ok(response.map(|body| ResponseBody::inner(body, Default::default())))
        })
    }
}

/// Whether the status is 5xx, or gRPC's UNKNOWN, DEADLINE_EXCEEDED, INTERNAL or UNAVAILABLE.
fn is_server_error<R>(response: &Response<R>) -> bool {
    let grpc_status = response.headers().get("grpc-status").map(|status| status.as_bytes());
    response.status().is_server_error() || matches!(grpc_status, Some(b"2" | b"4" | b"13" | b"14"))
}
