//! Where the server is, and how to use it.

use std::convert::Infallible;
use std::fmt;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::keys::{DEFAULT_GROUP_COUNT, MAX_GROUP_COUNT};
use crate::error::ConfigError;

/// What decides while the server cannot. Whatever is admitted is reported to it afterwards.
///
#[doc = redis_example!("let settings = Settings::new(\"redis://127.0.0.1\").on_outage(OnOutage::Refuse);", "let logins = Quotas::on_redis(\"5/min\".parse()?, settings, \"login\")?;")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnOutage {
    /// This process applies the plans by itself, from its last snapshot of each key. If the server
    /// has never accepted it and rejects its configuration, requests are denied as under `Refuse`.
    #[default]
    Local,
    /// Fail open: no limit denies anything. A block still does.
    Admit,
    /// Fail closed: everything is denied, with [`Reason::Unavailable`](crate::Reason).
    Refuse,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Topology {
    /// One server, unless it turns out to be part of a cluster.
    Single,
    Cluster,
    Sentinel {
        primary: String,
    },
}

/// Gives a user and a password, or `None` if it has failed.
pub(super) type CredentialsProvider =
    Arc<dyn Fn() -> BoxFuture<'static, Option<(String, String)>> + Send + Sync>;

/// A value that `Debug` does not show.
#[derive(Clone, Default)]
pub(super) struct Secret<T>(pub T);

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Where [`Quotas::on_redis`](crate::Quotas::on_redis) finds its server, and how it uses it. A URL
/// converts into the default settings. Each duration is at most an hour.
///
#[doc = redis_example!(
    "let settings = Settings::sentinel([\"redis://10.0.0.1:26379\", \"redis://10.0.0.2:26379\"], \"main\")",
    "    .credentials(\"limiter\", \"secret\")",
    "    .prefix(\"myapp:\")",
    "    .timeout(Duration::from_millis(100))",
    "    .max_keys(1_000_000)",
    "    .remember_refusals(Duration::from_secs(1))",
    "    .leases(1_000, Duration::from_millis(100));",
    "let quotas = Quotas::on_redis(\"100000/s\".parse()?, settings, \"api\")?;"
)]
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    pub(super) topology: Topology,
    pub(super) urls: Secret<Vec<String>>,
    pub(super) credentials: Secret<Option<CredentialsProvider>>,
    #[cfg(feature = "redis-tls")]
    pub(super) tls: Secret<super::tls::TlsOptions>,
    pub(super) prefix: String,
    pub(super) group_count: usize,
    pub(super) timeout: Duration,
    pub(super) on_outage: OnOutage,
    pub(super) max_keys: usize,
    pub(super) denial_cache_ttl: Duration,
    pub(super) lease_tokens: u64,
    pub(super) lease_lifetime: Duration,
}

impl Settings {
    /// The server at `redis://[user:password@]host[:port][/db]`, `redis+unix:///path` or, with
    /// feature `redis-tls`, `rediss://..`. It may be a node of a cluster.
    pub fn new(url: impl Into<String>) -> Self {
        Self::with_topology(Topology::Single, [url])
    }

    /// A cluster, by the URLs of some of its nodes. Give several, so that one can be down.
    ///
    #[doc = redis_example!("let settings = Settings::cluster([\"redis://10.0.0.1\", \"redis://10.0.0.2\"]);")]
    pub fn cluster(urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::with_topology(Topology::Cluster, urls)
    }

    /// The server that these Sentinels know as `primary`. The first URL's scheme, password and
    /// database apply to that server too, unless it has [`credentials`](Self::credentials).
    pub fn sentinel(
        urls: impl IntoIterator<Item = impl Into<String>>,
        primary: impl Into<String>,
    ) -> Self {
        Self::with_topology(Topology::Sentinel { primary: primary.into() }, urls)
    }

    fn with_topology(
        topology: Topology,
        urls: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            topology,
            urls: Secret(urls.into_iter().map(Into::into).collect()),
            credentials: Secret(None),
            #[cfg(feature = "redis-tls")]
            tls: Secret::default(),
            prefix: "tidegate:".into(),
            group_count: DEFAULT_GROUP_COUNT,
            timeout: Duration::from_millis(500),
            on_outage: OnOutage::Local,
            max_keys: 100_000,
            denial_cache_ttl: Duration::from_millis(100),
            lease_tokens: 0,
            lease_lifetime: Duration::ZERO,
        }
    }

    /// Logs in to the servers, but not to Sentinels, with these in place of any in the URL. The
    /// user of a plain `requirepass` is `"default"`.
    pub fn credentials(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        let credentials = (user.into(), password.into());
        self.credentials_provider(move || ready(Ok::<_, Infallible>(credentials.clone())))
    }

    /// As [`credentials`](Self::credentials), for ones that rotate. `provider` gives the user and
    /// the password for each new connection, so it should cache a token that is slow to fetch. Its
    /// future may run on any tokio runtime. Its error is not logged, and is reported as
    /// [`Outage::CredentialsUnavailable`](super::Outage).
    ///
    #[doc = redis_example!(
        "let settings = Settings::new(\"redis://redis.internal\").credentials_provider(|| async {",
        "    std::fs::read_to_string(\"/run/secrets/redis\").map(|token| (\"limiter\".into(), token))",
        "});"
    )]
    pub fn credentials_provider<F, E>(
        self,
        provider: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
    {
        let provider: CredentialsProvider = Arc::new(move || {
            let credentials = provider();
            Box::pin(async move { credentials.await.ok() })
        });
        Self { credentials: Secret(Some(provider)), ..self }
    }

    /// Into how many groups the keys fall, from 1 to 1,024. Each group is in one cluster slot, so
    /// use a multiple of the number of primaries. The default is 12.
    ///
    /// It is part of every stored name: all processes need the same value, and after a change
    /// [`Quotas::migrate`](crate::Quotas::migrate) moves the keys.
    ///
    #[doc = redis_example!("let settings = Settings::cluster([\"redis://10.0.0.1\"]).slot_groups(96);")]
    pub fn slot_groups(self, group_count: usize) -> Self {
        Self { group_count, ..self }
    }

    /// How the name of every Redis key starts: `tidegate:` by default. It cannot hold braces.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How long a server may be silent before that is an outage. 500 ms by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What decides while the server cannot; see [`OnOutage`] for an example.
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage, ..self }
    }

    /// For how many keys this process caches what it last received, decides in an outage, and
    /// keeps usage to report afterwards. 100,000 by default. Memory grows only as keys come.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// The longest that a denial is repeated without a round trip, and so the longest that
    /// another process's refund or reset goes unseen. 100 ms by default; zero always asks.
    pub fn remember_refusals(self, denial_cache_ttl: Duration) -> Self {
        Self { denial_cache_ttl, ..self }
    }

    /// Lets this process take up to `tokens` of a hot key ahead of time, and spend them for up to
    /// `lifetime` without a round trip. What is not spent by then is refunded. Off by default.
    pub fn leases(self, tokens: u64, lifetime: Duration) -> Self {
        Self { lease_tokens: tokens, lease_lifetime: lifetime, ..self }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        const TIMEOUT: &str = "the timeout in nanoseconds";
        const LEASE: &str = "the lease lifetime in nanoseconds";
        const MILLISECOND: Duration = Duration::from_millis(1);
        const HOUR: Duration = Duration::from_secs(60 * 60);
        if self.prefix.contains(['{', '}']) {
            return Err(ConfigError::new(
                "the prefix contains '{' or '}', which would change the hash slot",
            ));
        }
        if !(1..=MAX_GROUP_COUNT).contains(&self.group_count) {
            return Err(ConfigError::new(format_args!(
                "slot_groups is {}, but must be from 1 to {MAX_GROUP_COUNT}",
                self.group_count
            )));
        }
        let min_lease_lifetime = if self.lease_tokens > 0 { MILLISECOND } else { Duration::ZERO };
        for (setting, value, min_value) in [
            (TIMEOUT, self.timeout, MILLISECOND),
            (LEASE, self.lease_lifetime, min_lease_lifetime),
            ("remember_refusals in nanoseconds", self.denial_cache_ttl, Duration::ZERO),
        ] {
            let nanos = value.as_nanos();
            if value < min_value {
                return Err(ConfigError::below(setting, nanos, min_value.as_nanos(), "1 ms"));
            }
            if value > HOUR {
                return Err(ConfigError::above(setting, nanos, HOUR.as_nanos(), "an hour"));
            }
        }
        Ok(())
    }
}

impl From<&str> for Settings {
    fn from(url: &str) -> Self {
        Self::new(url)
    }
}

impl From<&String> for Settings {
    fn from(url: &String) -> Self {
        Self::new(url)
    }
}

impl From<String> for Settings {
    fn from(url: String) -> Self {
        Self::new(url)
    }
}

#[cfg(feature = "redis-tls")]
impl Settings {
    /// Trusts the authorities in this PEM text, in place of the system's.
    ///
    #[doc = redis_example!(
        "let settings = Settings::new(\"rediss://redis.internal\")",
        "    .root_certificate(std::fs::read(\"ca.pem\")?)",
        "    .client_certificate(std::fs::read(\"client.pem\")?, std::fs::read(\"client.key\")?);"
    )]
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.tls.0.root_certificate = Some(pem.into());
        self
    }

    /// Shows the server this certificate, with its key, both in PEM; see
    /// [`root_certificate`](Self::root_certificate) for an example.
    pub fn client_certificate(mut self, pem: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.tls.0.client_certificate = Some((pem.into(), key.into()));
        self
    }

    /// Verifies every server's certificate against this name, and sends it as SNI, in place of
    /// the host. Use it for a cluster or Sentinel that announces IP addresses.
    ///
    #[doc = redis_example!("let settings = Settings::new(\"rediss://cache.example\").tls_server_name(\"cache.example\");")]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.0.server_name = Some(name.into());
        self
    }
}
