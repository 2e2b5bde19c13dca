//! The client's settings, and sending through any transport.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::uri::Scheme;
use http::{Request, Response, Uri};

use super::backoff::DEFAULT_RETRIES;
use super::call::{Call, Classifier, RequestHead, Settings};
use super::classify::{ResponseClass, ResponseInfo};
use super::keys::{Keys, MAX_KEYS};
use super::state::KeyStatus;
use crate::outcome::Denied;
use crate::policy::Plan;
use crate::quotas::Quotas;

/// Longer than the middleware's, since `send` cannot observe whether a body is being read.
const DEFAULT_UNREAD_TIMEOUT: Duration = Duration::from_secs(60);

/// Sends requests no faster than each upstream allows, and retries those that it denies.
///
/// Requests wait in turn for each key, which is the URL's `host` or `host:port` unless
/// [`RequestOptions`](super::RequestOptions) give another. Clones share each key's state, and each has its own settings.
///
#[doc = client_example!(200 ".header(\"ratelimit\", \"\\\"hour\\\";r=41;t=60\")";
    "let upstream = Upstream::new();",
    "let response = upstream.send(request.body(())?, transport).await?;",
    "assert_eq!(response.status(), 200);"
)]
#[derive(Clone)]
pub struct Upstream {
    keys: Arc<Keys>,
    quotas: Quotas,
    settings: Settings,
}

impl Upstream {
    /// A client with no plan, which discovers each key's limit from the responses.
    pub fn new() -> Self {
        Self::with(Quotas::in_memory(Plan::new(), MAX_KEYS).expect("an empty plan is valid"))
    }

    /// A client that also keeps to each key's plan. A pause is a [block](Quotas::block) on these
    /// quotas, so all clients that share them share one allowance and one pause.
    ///
    #[doc = client_example!(200 "";
        "let quotas = Quotas::in_memory(\"100 per day\".parse()?, 1_000)?;",
        "Upstream::with(quotas.clone()).send(request.body(())?, transport).await?;",
        "assert_eq!(quotas.usage(\"api.example\").await.limits[0].remaining, 99);"
    )]
    pub fn with(quotas: Quotas) -> Self {
        let settings = Settings {
            retries: DEFAULT_RETRIES,
            max_wait: Duration::MAX,
            max_pause: Duration::from_hours(1),
            unread_timeout: None,
            discovers_rate: true,
            classifier: None,
        };
        Self { keys: Arc::new(Keys::new()), quotas, settings }
    }

    /// The maximum number of retries of a denied request. The default of 10 backs off for over a minute
    /// in total. The caller gets the last response.
    ///
    #[doc = client_example!(429 "";
        "let response = Upstream::new().retries(1).send(request.body(())?, transport).await?;",
        "assert_eq!(response.status(), 429);"
    )]
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.settings.retries = retries;
        self
    }

    /// Bounds the time that a request spends waiting, over all its attempts. It fails with a [`Denied`]
    /// as soon as it is clear that it would wait longer. By default there is no bound.
    ///
    #[doc = client_example!(429 ".header(\"retry-after\", 120)";
        "let upstream = Upstream::new().max_wait(Duration::from_secs(10));",
        "let denied = upstream.send(request.body(())?, transport).await.unwrap_err();",
        "assert!(denied.retry_after() > Some(Duration::from_secs(100)));"
    )]
    #[must_use]
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.settings.max_wait = max_wait;
        self
    }

    /// Bounds the sum of the pauses that response headers impose on one call: an hour by default. A
    /// response that requests more is returned at once.
    ///
    #[doc = client_example!(429 ".header(\"retry-after\", 999_999)";
        "let upstream = Upstream::new().max_pause(Duration::from_secs(60));",
        "assert_eq!(upstream.send(request.body(())?, transport).await?.status(), 429);"
    )]
    #[must_use]
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.settings.max_pause = max_pause;
        self
    }

    /// A call that waits for a plan's in-flight cap fails with [`Reason::InFlight`](crate::Reason) once
    /// every open response of its key has been unread for this long. The default is 5 s with reqwest,
    /// and 60 s with [`send`](Self::send), which cannot observe reads.
    ///
    #[doc = client_example!(200 "";
        "let quotas = Quotas::in_memory(tidegate::Plan::new().in_flight(1), 100)?;",
        "let upstream = Upstream::with(quotas).unread_timeout(Duration::ZERO);",
        "let request = request.body(())?;",
        "let _unread = upstream.send(request.clone(), transport).await?;",
        "let denied = upstream.send(request, transport).await.unwrap_err();",
        "assert_eq!(denied.reason(), tidegate::Reason::InFlight);"
    )]
    #[must_use]
    pub fn unread_timeout(mut self, unread_timeout: Duration) -> Self {
        self.settings.unread_timeout = Some(unread_timeout);
        self
    }

    /// Whether to infer a rate from denials and pace requests at it: `true` by default. Without
    /// that, only plans, headers and each call's own backoff delay requests.
    ///
    #[doc = client_example!(200 "";
        "let upstream = Upstream::new().rate_discovery(false);",
        "upstream.send(request.body(())?, transport).await?;",
        "assert_eq!(upstream.status(\"api.example\").rate, None);"
    )]
    #[must_use]
    pub fn rate_discovery(mut self, is_enabled: bool) -> Self {
        self.settings.discovers_rate = is_enabled;
        self
    }

    /// Overrides which responses are throttling, which are permanent and which are retried. Where
    /// `classifier` returns `None`, the default class applies.
    ///
    /// ```
    /// use tidegate::client::{ResponseClass, Upstream};
    ///
    /// let upstream = Upstream::new().classify_response(|response| match response.status.as_u16() {
    ///     429 if response.body.is_none() => Some(ResponseClass::ReadBody(1_024)),
    ///     429 if response.body_contains("insufficient_quota") => Some(ResponseClass::Permanent),
    ///     502 => Some(ResponseClass::Transient),
    ///     _ => None,
    /// });
    /// # futures_executor::block_on(async {
    /// let mut attempt_count = 0;
    /// let transport = |_request| {
    ///     attempt_count += 1;
    ///     let response = http::Response::builder().status(429).body("insufficient_quota");
    ///     async { Ok::<_, tidegate::Denied>(response.unwrap()) }
    /// };
    /// upstream.send_buffered(http::Request::get("https://api.example/").body(())?, transport).await?;
    /// assert_eq!(attempt_count, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    #[must_use]
    pub fn classify_response(
        mut self,
        classifier: impl Fn(&ResponseInfo) -> Option<ResponseClass> + Send + Sync + 'static,
    ) -> Self {
        self.settings.classifier = Some(Classifier(Arc::new(classifier)));
        self
    }

    /// The current state of a key.
    ///
    #[doc = client_example!(200 ".header(\"x-ratelimit-remaining\", 41)";
        "let upstream = Upstream::new();",
        "upstream.send(request.body(())?, transport).await?;",
        "assert_eq!(upstream.status(\"api.example\").remaining, Some(41));"
    )]
    pub fn status(&self, key: impl AsRef<[u8]>) -> KeyStatus {
        self.keys.get_status(self.keys.hash_key(key.as_ref()))
    }

    /// Waits for the request's turn and passes it to `transport`, again for each retry; see
    /// [`Upstream`] for an example. The response's extensions hold an `Arc<Permit>`, which counts
    /// against a plan's in-flight cap until it is dropped.
    ///
    /// A transport that follows redirects must report them with [`Redirected`]. For a body that
    /// cannot be cloned, pass `()`, add the body in `transport` and allow no retries. A classifier
    /// that requests the response's body receives an empty one; see [`send_buffered`](Self::send_buffered).
    ///
    /// # Errors
    ///
    /// The transport's, which are not retried, or a [`Denied`] if the request would wait too long,
    /// can never fit its plan, or is for an upstream that denies every request.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future while it waits spends nothing. Once sent, the request counts.
    pub async fn send<B: Clone, R, E: From<Denied>, F>(
        &self,
        request: Request<B>,
        transport: impl FnMut(Request<B>) -> F,
    ) -> Result<Response<R>, E>
    where
        F: Future<Output = Result<Response<R>, E>>,
    {
        self.send_with_retries(request, transport, |_| &[]).await
    }

    /// As [`send`](Self::send), for a transport that returns the whole body, which classifiers can
    /// then inspect. See [`classify_response`](Self::classify_response) for an example.
    ///
    /// # Errors
    ///
    /// As for `send`.
    pub async fn send_buffered<B: Clone, R: AsRef<[u8]>, E: From<Denied>, F>(
        &self,
        request: Request<B>,
        transport: impl FnMut(Request<B>) -> F,
    ) -> Result<Response<R>, E>
    where
        F: Future<Output = Result<Response<R>, E>>,
    {
        self.send_with_retries(request, transport, R::as_ref).await
    }

    async fn send_with_retries<B: Clone, R, E: From<Denied>, F>(
        &self,
        mut request: Request<B>,
        mut transport: impl FnMut(Request<B>) -> F,
        get_body_bytes: fn(&R) -> &[u8],
    ) -> Result<Response<R>, E>
    where
        F: Future<Output = Result<Response<R>, E>>,
    {
        let mut call = self.start_call(RequestHead {
            method: request.method(),
            authority: get_authority(request.uri()),
            path_and_query: (request.uri().path(), request.uri().query()),
            headers: request.headers(),
            options: request.extensions().get(),
        });
        loop {
            let mut in_flight = call.wait_for_admission().await?;
            let copy = call.may_retry().then(|| request.clone());
            let response = transport(request).await;
            let (mut head, body) =
                response.inspect_err(|_| in_flight.record_transport_error())?.into_parts();
            let mut classified = call.classify_response(head.status, &head.headers, None);
            if let Some(max_bytes) = classified.requested_body_bytes() {
                let bytes = get_body_bytes(&body);
                let prefix = &bytes[..bytes.len().min(max_bytes)];
                classified = call.classify_response(head.status, &head.headers, Some(prefix));
            }
            let redirect = head.extensions.get().map(|Redirected(uri)| match uri.host() {
                Some(_) => get_authority(uri),
                None => call.authority.clone(),
            });
            let retries =
                call.handle_response(&mut in_flight, &classified, redirect.as_deref()).await;
            let Some(copy) = copy.filter(|_| retries) else {
                call.track_response(&in_flight.permit, DEFAULT_UNREAD_TIMEOUT);
                head.extensions.insert(Arc::clone(&in_flight.permit));
                return Ok(Response::from_parts(head, body));
            };
            request = copy;
        }
    }

    pub(super) fn start_call(&self, request: RequestHead) -> Call<'_> {
        Call::new(&self.keys, &self.quotas, &self.settings, request)
    }
}

/// A response extension with which a transport of [`Upstream::send`] reports that it followed a
/// redirect, and to which final URI. The response then counts against that host, and the request is
/// retried only if it is idempotent. The reqwest middleware detects redirects without it.
///
#[doc = client_example!(429 ".extension(Redirected(http::Uri::from_static(\"https://cdn.example/1\"))).header(\"retry-after\", 60)";
    "let upstream = Upstream::new();",
    "upstream.send(request.method(\"POST\").body(())?, transport).await?;",
    "assert!(upstream.status(\"cdn.example\").paused_for.is_some());"
)]
#[derive(Clone, Debug)]
pub struct Redirected(pub Uri);

/// `host`, or `host:port` if the port is not the scheme's default.
fn get_authority(uri: &Uri) -> String {
    let default_port = if uri.scheme() == Some(&Scheme::HTTPS) { 443 } else { 80 };
    format_authority(uri.host(), uri.port_u16().filter(|port| *port != default_port))
}

pub(super) fn format_authority(host: Option<&str>, port: Option<u16>) -> String {
    let host = host.unwrap_or_default().to_ascii_lowercase();
    match port {
        Some(port) => format!("{host}:{port}"),
        None => host,
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream")
            .field("quotas", &self.quotas)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
