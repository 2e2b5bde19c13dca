//! Per-request options.

use std::fmt;
use std::time::Duration;

/// Settings for one request. Put them among its extensions, which with reqwest-middleware is
/// `.with_extension(options)`.
///
/// A response's extensions hold the request's [`Permit`](crate::Permit) in an `Arc`, to settle an
/// estimated cost with.
///
#[doc = client_example!(200 "";
    "let quotas = Quotas::in_memory(\"tokens: 1000/day\".parse()?, 100)?;",
    "let options = RequestOptions::new().key(\"acme\").cost(\"tokens\", 800).max_wait(Duration::from_secs(5));",
    "let response = Upstream::with(quotas.clone()).send(request.extension(options).body(())?, transport).await?;",
    "response.extensions().get::<std::sync::Arc<Permit>>().unwrap().settle(\"tokens\", 650)?;",
    "assert_eq!(quotas.usage(\"acme\").await.limits[0].remaining, 350);"
)]
#[derive(Clone, Default)]
#[must_use]
pub struct RequestOptions {
    pub(super) key: Option<Vec<u8>>,
    pub(super) costs: Vec<(&'static str, u64)>,
    pub(super) max_wait: Option<Duration>,
}

impl RequestOptions {
    /// Options that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts the request under this key instead of its host. Use it where the upstream has a limit
    /// for each account, model or route.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(key.as_ref().to_vec()), ..self }
    }

    /// Estimates the cost on the plan's limit of this name. `tokens` also applies to each limit whose
    /// rate is written in tokens, such as `30000 tokens/day`.
    ///
    /// `tokens`, `input-tokens`, `output-tokens` and `content-bytes` also count against the limits
    /// that upstreams report in those units, and need no plan. Any other name that the plan lacks is
    /// denied, with [`Reason::UnknownLimit`](crate::Reason).
    pub fn cost(mut self, name: &'static str, estimate: u64) -> Self {
        self.costs.push((name, estimate));
        self
    }

    /// Overrides [`Upstream::max_wait`](super::Upstream::max_wait).
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: Some(max_wait), ..self }
    }
}

/// Omits the key, which is often a credential.
impl fmt::Debug for RequestOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestOptions")
            .field("costs", &self.costs)
            .field("max_wait", &self.max_wait)
            .finish_non_exhaustive()
    }
}
