//! The state of one `Quotas` on Redis, and how it agrees with the server on a key's plan.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use tokio::sync::Semaphore;

use super::batch::Batcher;
use super::cache::Cache;
use super::changes::{Changes, PlanRole, Sequence};
use super::fallback::Fallback;
use super::in_flight::InFlightTable;
use super::keys::Key;
use super::link::Link;
use super::outage::Outage;
use super::outbox::Outbox;
use super::plan::PackedPlan;
use super::request::{Action, Reply, Request};
use super::settings::Settings;
use crate::error::ConfigError;
use crate::policy::Plan;
use crate::quotas::memory::Memory;
use crate::units::KeyHash;

/// Each further attempt takes another concurrent change of the key's plan.
const MAX_ATTEMPTS: usize = 5;
/// How many keys' changes are sent at once in the background. Those that a caller waits for
/// bypass it.
pub(super) const MAX_CONCURRENT_KEYS: usize = 256;

pub(super) struct Remote {
    pub batcher: Batcher,
    pub cache: Cache,
    pub outbox: Arc<Outbox>,
    pub in_flight: InFlightTable,
    pub fallback: Fallback,
    pub max_lease_lifetime: Duration,
    /// Keeps the plans in the cache and the outbox consistent.
    pub plan_lock: Mutex<()>,
    pub delivery_permits: Semaphore,
    pub report_permits: Semaphore,
    pub maintenance_start: Once,
    /// Limits a log event to one for each outage. It publishes no data, so it is `Relaxed`.
    pub has_logged_overflow: AtomicBool,
}

impl Remote {
    /// `memory` is on `plan`, and is the fallback.
    pub fn new(
        plan: &Plan,
        settings: &Settings,
        namespace: &str,
        memory: Memory,
    ) -> Result<Arc<Self>, ConfigError> {
        settings.check()?;
        let link = Link::new(settings, namespace)?;
        let outbox = Arc::new(Outbox::new(settings.max_keys, link.writer_id));
        let default_plan = PackedPlan::as_default(plan, settings.lease_lifetime)?;
        Ok(Arc::new(Self {
            batcher: Batcher::new(link),
            cache: Cache::new(settings, default_plan, Arc::clone(&outbox)),
            outbox,
            in_flight: InFlightTable::default(),
            fallback: Fallback::new(memory, settings.on_outage),
            max_lease_lifetime: settings.lease_lifetime,
            plan_lock: Mutex::new(()),
            delivery_permits: Semaphore::new(MAX_CONCURRENT_KEYS),
            report_permits: Semaphore::new(MAX_CONCURRENT_KEYS),
            maintenance_start: Once::new(),
            has_logged_overflow: false.into(),
        }))
    }

    pub fn link(&self) -> &Link {
        &self.batcher.link
    }

    pub fn outage(&self) -> Option<Outage> {
        self.link().outages().first().map(|(_, outage)| *outage)
    }

    /// Sends the request that `build_request` gives for the key's plan, and again if the server has
    /// another plan for the key. The reply is `Decided` or `Done`.
    pub async fn exchange(
        &self,
        key: Key,
        mut build_request: impl FnMut(Arc<PackedPlan>) -> Request,
    ) -> Result<Reply, Outage> {
        let mut plan = self.cache.plan(key.hash);
        for _ in 0..MAX_ATTEMPTS {
            self.link().check(&key)?;
            let request = build_request(plan);
            // A peek's response shows the key as if the costs had been spent.
            let is_hypothetical =
                matches!(request.action, Action::Peek(_)) && !request.costs.is_empty();
            let sent_at = self.cache.now();
            plan = match self.batcher.send_request(request).await? {
                Reply::OtherPlan { text, version } if !self.has_newer_plan(key.hash, version) => {
                    self.adopt_plan(key, text, version).ok_or(Outage::UnreadableKey)?
                }
                Reply::OtherPlan { .. } | Reply::LostPlan => {
                    Box::pin(self.restore_plan(key)).await?
                }
                reply => {
                    if let Reply::Decided(decision) = &reply
                        && !is_hypothetical
                    {
                        self.cache.record_response(key.hash, &decision.snapshot, sent_at);
                    }
                    return Ok(reply);
                }
            };
        }
        Err(Outage::Failed)
    }

    /// Whether the cached plan is confirmed, and later than the server's `version`.
    fn has_newer_plan(&self, key: KeyHash, version: u64) -> bool {
        self.cache.plan_version(key) > version && !self.outbox.has_plan(key)
    }

    /// Stores the cached plan on a server that has lost it, and returns it.
    async fn restore_plan(&self, key: Key) -> Result<Arc<PackedPlan>, Outage> {
        // The version is read first, so a concurrent change cannot give an old plan a new version.
        let (version, plan) = (self.cache.plan_version(key.hash), self.cache.plan(key.hash));
        let changes = Arc::new(Changes::default());
        let packed = changes.pack(&plan, PlanRole::Restored { version }, Sequence::default());
        let request = Request::new(key, Arc::clone(&plan), Action::Change { packed, changes });
        self.batcher.send_request(request).await.map(|_| plan)
    }

    /// Restores the key in the fallback: its last snapshot, and what has been charged since.
    pub fn restore_fallback(&self, key: KeyHash) {
        self.cache.restore_fallback(key, |snapshot, age| {
            self.fallback.restore(key, snapshot, age, &self.outbox.charges(key));
        });
    }
}
