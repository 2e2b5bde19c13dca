//! Named limits for each customer.

/// An example with `quotas` of 60 `requests` and 1,000 `tokens` a minute, and 4 in flight.
macro_rules! quotas_example {
    ($($line:literal),+) => {
        concat!(
            "```\n# #[allow(unused_imports)] use {std::time::Duration, tidegate::*};\n",
            "# futures_executor::block_on(async {\n",
            "let plan = \"requests: 60/min; tokens: 1000/min\".parse::<Plan>()?.in_flight(4);\n",
            "let quotas = Quotas::in_memory_with_clock(plan, 1_000, ManualClock::new())?;\n",
            $($line, "\n",)+
            "# Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();\n```"
        )
    };
}

pub(crate) mod backend;
mod backlog;
pub(crate) mod cost;
mod in_memory;
#[cfg(feature = "tower")]
pub(crate) mod joined;
pub(crate) mod memory;
mod outage;
pub(crate) mod permit;
mod top_refused;
pub(crate) mod usage;
mod waiting;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use self::backend::{Backend, QuotaKey};
use self::backlog::Backlog;
pub use self::cost::Cost;
use self::cost::Costs;
use self::memory::{Memory, Operation};
pub use self::outage::Outage;
pub use self::permit::Permit;
pub use self::top_refused::RefusedKey;
use self::top_refused::TopRefused;
pub use self::usage::{LimitUsage, Usage};
use crate::clock::{Clock, DefaultClock};
use crate::error::ConfigError;
use crate::metrics::Metrics;
use crate::outcome::{Denied, Granted};
use crate::policy::Plan;
use crate::state::Occupancy;
use crate::units::{KeyHash, Nanos};
use crate::wait::poll_cooperatively;

/// A [`Plan`] for each key: a default one, and one of its own for any key that you choose.
///
/// A request is admitted on all of the plan's limits or on none. Keys are any bytes, and only a hash
/// of each is kept. Clones are cheap and share everything, settings included. The methods are async,
/// on any executor, and in memory all but the waiting ones are ready at once.
///
/// ```
/// use tidegate::{FixedWindow, Plan, Quotas, Rate, TokenBucket};
///
/// # futures_executor::block_on(async {
/// let free = Plan::new()
///     .limit("requests", TokenBucket::new(Rate::per_minute(60)))
///     .limit("tokens", FixedWindow::new(Rate::per_month(1_000_000)))
///     .in_flight(4);
/// let quotas = Quotas::in_memory(free, 100_000)?;
///
/// let permit = quotas.try_acquire("acme", [("tokens", 800)]).await?;
/// permit.settle("tokens", 650)?;
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Quotas(Arc<Shared>);

struct Shared {
    backend: Box<dyn Backend>,
    /// The plans and the waiters of this process. It is also the back end, or else its fallback.
    memory: Memory,
    is_in_memory: bool,
    hasher: ahash::RandomState,
    backlog: Backlog,
    metrics: OnceLock<Metrics>,
    top_refused: OnceLock<TopRefused>,
}

impl Quotas {
    /// Quotas in this process, exact for up to `max_keys` live keys on the default plan.
    ///
    /// Memory follows the live keys. Past `max_keys`, the keys with the least usage are evicted, but
    /// never one that has its own plan or a request in flight. Deciding is lock-free.
    ///
    /// # Errors
    ///
    /// If the plan is invalid, or `max_keys` is zero.
    pub fn in_memory(plan: Plan, max_keys: usize) -> Result<Self, ConfigError> {
        Self::in_memory_with_clock(plan, max_keys, DefaultClock::new())
    }

    /// As [`in_memory`](Self::in_memory), on the given clock.
    ///
    #[doc = quotas_example!("assert!(quotas.try_acquire(\"acme\", 1).await.is_ok());")]
    pub fn in_memory_with_clock(
        plan: Plan,
        max_keys: usize,
        clock: impl Clock + 'static,
    ) -> Result<Self, ConfigError> {
        let memory = Memory::new(&plan, max_keys, Box::new(clock))?;
        Ok(Self::with_backend(memory.clone(), memory))
    }

    pub(crate) fn with_backend(backend: impl Backend, memory: Memory) -> Self {
        Self(Arc::new(Shared {
            is_in_memory: <dyn std::any::Any>::is::<Memory>(&backend),
            backend: Box::new(backend),
            memory,
            hasher: ahash::RandomState::new(),
            backlog: Backlog::default(),
            metrics: OnceLock::new(),
            top_refused: OnceLock::new(),
        }))
    }

    /// The back end, if it is a `B`.
    #[cfg(feature = "redis")]
    pub(crate) fn backend<B: Backend>(&self) -> Option<&B> {
        <dyn std::any::Any>::downcast_ref(&*self.0.backend)
    }

    /// Reports decisions under this name, as [`Limiter::named`](crate::Limiter::named) does. The
    /// first name stays.
    ///
    #[doc = quotas_example!("let quotas = quotas.named(\"api\");", "assert!(quotas.try_acquire(\"acme\", 1).await.is_ok());")]
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        self.0.backend.set_name(name);
        let metrics = self.0.metrics.get_or_init(|| Metrics::named(name));
        metrics.watch(&self.0, |shared| {
            shared
                .metrics
                .get()
                .inspect(|metrics| metrics.publish_gauges(shared.memory.occupancy()));
        });
        self
    }

    /// See [`Limiter::max_waiters`](crate::Limiter::max_waiters). The bound is for each key.
    ///
    #[doc = quotas_example!(
        "let quotas = quotas.max_waiters(0);",
        "quotas.acquire(\"acme\", 60).await?;",
        "assert_eq!(quotas.acquire(\"acme\", 1).await.unwrap_err().reason(), Reason::QueueFull);"
    )]
    #[must_use]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.0.memory.queues().set_max_waiters(max_waiters);
        self
    }

    /// Starts to count denials for [`top_refused`](Self::top_refused), which has an example. It is
    /// off by default, because it keeps the bytes of keys.
    #[must_use]
    pub fn track_refused(self) -> Self {
        self.0.top_refused.get_or_init(TopRefused::default);
        self
    }

    #[inline(always)]
    fn hash_key<'a>(&self, bytes: &'a [u8]) -> QuotaKey<'a> {
        QuotaKey { hash: KeyHash::from_key(bytes, &self.0.hasher), bytes }
    }

    /// Counts a decision: how long a grant `waited`, or `None` for a denial.
    #[inline(always)]
    fn record_decision(&self, key: QuotaKey, waited: Option<Nanos>) {
        match (self.0.metrics.get(), waited) {
            (Some(metrics), Some(waited)) => metrics.waited(waited),
            (Some(metrics), None) => metrics.decided(false),
            (None, _) => {}
        }
        if let (None, Some(top_refused)) = (waited, self.0.top_refused.get()) {
            top_refused.record(key.hash, key.bytes);
        }
    }

    /// [`try_acquire`](Self::try_acquire) without a future, or `None` if it takes a round trip.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn try_acquire_now(
        &self,
        key_bytes: &[u8],
        costs: Costs,
    ) -> Option<Result<Permit, Denied>> {
        let key = self.hash_key(key_bytes);
        let result = self.0.backend.try_acquire_now(key, costs);
        if let Some(result) = &result {
            self.record_decision(key, result.is_ok().then_some(Nanos::ZERO));
        }
        result
    }

    /// Admits a request if its [`Cost`] fits every limit now, and otherwise spends nothing.
    ///
    /// A limit that is in debt refuses even a cost of zero, so a request can be admitted for
    /// nothing and [settled](Permit::settle) afterwards. A cost that names a limit which the key's
    /// plan lacks is refused, with [`Reason::UnknownLimit`](crate::Reason).
    ///
    #[doc = quotas_example!(
        "quotas.try_acquire(\"acme\", [(\"tokens\", 800)]).await?;",
        "let denied = quotas.try_acquire(\"acme\", [(\"tokens\", 300)]).await.unwrap_err();",
        "assert_eq!((denied.limit_name(), denied.retry_after()), (Some(\"tokens\"), Some(Duration::from_secs(6))));"
    )]
    #[inline]
    pub async fn try_acquire(
        &self,
        key: impl AsRef<[u8]>,
        cost: impl Cost,
    ) -> Result<Permit, Denied> {
        let (key, costs) = (self.hash_key(key.as_ref()), cost.as_costs());
        if !self.0.is_in_memory {
            return self.request_permit(key, costs).await;
        }
        // What the back end in memory does, but inlined, which spares copies of the permit.
        let record =
            |is_granted: bool| self.record_decision(key, is_granted.then_some(Nanos::ZERO));
        Permit::request(&self.0.memory, key.hash, (costs, Operation::Take), record)
    }

    async fn request_permit(&self, key: QuotaKey<'_>, costs: Costs<'_>) -> Result<Permit, Denied> {
        let result = match self.0.backend.try_acquire_now(key, costs) {
            Some(result) => result,
            None => self.0.backend.acquire(key, costs, Operation::Take).receive().await,
        };
        self.record_decision(key, result.is_ok().then_some(Nanos::ZERO));
        result
    }

    /// Waits until the request fits, the key is not blocked and it is within the in-flight cap. A key's waiters
    /// are served in turn, and hold nothing while they wait.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future spends nothing.
    ///
    #[doc = quotas_example!("quotas.acquire(\"acme\", [(\"tokens\", 1_000)]).await?;", "quotas.acquire(\"acme\", [(\"tokens\", 1)]).await?; // 60 ms later")]
    pub async fn acquire(&self, key: impl AsRef<[u8]>, cost: impl Cost) -> Result<Permit, Denied> {
        self.acquire_within(key, cost, Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), but refused as soon as it is clear that the wait would be
    /// longer than `max_wait`. Waiting starts no ban, but being refused does.
    ///
    #[doc = quotas_example!(
        "quotas.acquire(\"acme\", 60).await?;",
        "let denied = quotas.acquire_within(\"acme\", 1, Duration::from_millis(100)).await.unwrap_err();",
        "assert_eq!(denied.reason(), Reason::TimedOut);"
    )]
    pub async fn acquire_within(
        &self,
        key: impl AsRef<[u8]>,
        cost: impl Cost,
        max_wait: Duration,
    ) -> Result<Permit, Denied> {
        poll_cooperatively(|_| Poll::Ready(())).await;
        let key = self.hash_key(key.as_ref());
        let result = self.wait_for_permit(key, cost.as_costs(), max_wait.into()).await;
        self.record_decision(key, result.as_ref().ok().map(|(_, waited)| *waited));
        match result {
            Ok((permit, _)) => Ok(permit),
            Err(denied) => Err(self.0.backend.apply_ban(key, denied).receive().await),
        }
    }

    /// Whether [`try_acquire`](Self::try_acquire) would admit the request. It changes nothing.
    ///
    #[doc = quotas_example!("assert_eq!(quotas.peek(\"acme\", [(\"tokens\", 990)]).await?.remaining(), 10);")]
    pub async fn peek(&self, key: impl AsRef<[u8]>, cost: impl Cost) -> Result<Granted, Denied> {
        self.0.backend.peek(self.hash_key(key.as_ref()), cost.as_costs()).receive().await
    }

    /// Where the key stands on every limit, at one moment; see [`Usage`] for an example.
    pub async fn usage(&self, key: impl AsRef<[u8]>) -> Usage {
        self.0.backend.usage(self.hash_key(key.as_ref())).receive().await
    }

    /// Clears the key's usage, block and past bans. Its plan and its requests in flight stay.
    ///
    /// # Errors
    ///
    /// If the server could not be told. The change applies in this process, and is sent again.
    ///
    #[doc = quotas_example!(
        "quotas.block(\"acme\", Duration::MAX).await?;",
        "quotas.reset(\"acme\").await?;",
        "assert!(quotas.try_acquire(\"acme\", 1).await.is_ok());"
    )]
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Outage> {
        self.0.backend.reset(self.hash_key(key.as_ref())).receive().await
    }

    /// Refuses the key for `duration` from now, and holds its waiters as long. Blocks do not add up,
    /// and a shorter one does not end a longer one.
    ///
    /// # Errors
    ///
    /// If the server could not be told. The change applies in this process, and is sent again.
    ///
    #[doc = quotas_example!(
        "for seconds in [2, 2, 1] {",
        "    quotas.block(\"acme\", Duration::from_secs(seconds)).await?;",
        "}",
        "let denied = quotas.try_acquire(\"acme\", 1).await.unwrap_err();",
        "assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(Duration::from_secs(2))));"
    )]
    pub async fn block(&self, key: impl AsRef<[u8]>, duration: Duration) -> Result<(), Outage> {
        self.0.backend.block(self.hash_key(key.as_ref()), duration.into()).receive().await
    }

    /// Gives one key a plan of its own. What it has used stays used under each limit's name, and a
    /// limit that is new to it starts full. On Redis the plan is stored with the key, for all machines.
    ///
    /// # Errors
    ///
    /// If the plan is invalid. The old one then stays.
    ///
    #[doc = quotas_example!(
        "quotas.try_acquire(\"acme\", [(\"tokens\", 800)]).await?;",
        "quotas.set_plan(\"acme\", \"tokens: 5000/min\".parse()?)?;",
        "assert_eq!(quotas.peek(\"acme\", 0).await?.remaining(), 4_200);",
        "quotas.clear_plan(\"acme\");",
        "assert_eq!(quotas.plan(\"acme\"), quotas.plan(\"anyone\"));"
    )]
    pub fn set_plan(&self, key: impl AsRef<[u8]>, plan: Plan) -> Result<(), ConfigError> {
        self.0.backend.set_plan(self.hash_key(key.as_ref()), Some(&plan))
    }

    /// Puts the key back on the default plan, with its usage; see [`set_plan`](Self::set_plan).
    pub fn clear_plan(&self, key: impl AsRef<[u8]>) {
        let result = self.0.backend.set_plan(self.hash_key(key.as_ref()), None);
        result.expect("only a new plan can be invalid");
    }

    /// Changes the plan of every key that has none of its own, as [`set_plan`](Self::set_plan) does
    /// for one. It takes time in proportion to the live keys, and other calls carry on meanwhile.
    /// On Redis each process has its own default plan.
    ///
    /// # Errors
    ///
    /// If the plan is invalid. The old one then stays.
    ///
    #[doc = quotas_example!("quotas.set_default_plan(\"5 per second\".parse()?)?;", "assert_eq!(quotas.peek(\"acme\", 0).await?.limit(), 5);")]
    pub fn set_default_plan(&self, plan: Plan) -> Result<(), ConfigError> {
        self.0.backend.set_default_plan(&plan)
    }

    /// The plan that the key is on; see [`set_plan`](Self::set_plan) for an example. On Redis, it is
    /// the one that this process last set or received.
    pub fn plan(&self, key: impl AsRef<[u8]>) -> Plan {
        self.0.memory.plan(self.hash_key(key.as_ref()).hash).to_plan()
    }

    /// Calls `each` with the name and rate of every limit in the key's plan.
    #[cfg(feature = "tower")]
    pub(crate) fn rates(&self, key: &[u8], mut each: impl FnMut(&'static str, crate::Rate)) {
        self.0.memory.with_plan(self.hash_key(key).hash, |plan| {
            plan.policies().for_each(|(name, policy)| each(name, policy.rate()));
        });
    }

    /// Up to `max_keys` of the most refused keys, in that order, from a table of 256. It is empty without
    /// [`track_refused`](Self::track_refused).
    ///
    #[doc = quotas_example!(
        "let quotas = quotas.track_refused();",
        "for _ in 0..65 {",
        "    let _ = quotas.try_acquire(\"acme\", 1).await;",
        "}",
        "let top = quotas.top_refused(10);",
        "assert_eq!((top[0].key.as_str(), top[0].refusals), (\"acme\", 5));"
    )]
    pub fn top_refused(&self, max_keys: usize) -> Vec<RefusedKey> {
        self.0.top_refused.get().map(|top_refused| top_refused.list(max_keys)).unwrap_or_default()
    }

    /// How many keys on the default plan are live, and how many have been evicted. In a large table it is an estimate.
    /// On Redis it counts only those that this process holds in memory, as in an outage.
    ///
    #[doc = quotas_example!("quotas.try_acquire(\"acme\", 1).await?;", "assert_eq!(quotas.occupancy().live_keys, 1);")]
    pub fn occupancy(&self) -> Occupancy {
        self.0.memory.occupancy()
    }
}

impl fmt::Debug for Quotas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plan = self.0.memory.plan(KeyHash::NONE).to_plan();
        f.debug_struct("Quotas").field("default_plan", &plan).finish_non_exhaustive()
    }
}
