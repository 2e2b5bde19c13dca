//! The periodic background task: it probes servers that are down, discovers cluster nodes, ends
//! leases, renews in-flight counts and retries changes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};

use super::keys::Key;
use super::outage::Outage;
use super::remote::Remote;
use super::request::{Action, Request};
use super::runtime;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(250);
/// How often a cluster's nodes are discovered again.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(60);

/// Repeats `run_once` for as long as there is a `Remote`. Each job has its own task, so that one
/// that waits for a silent server delays no other.
fn spawn_periodic<F: Future<Output = ()> + Send>(
    remote: Weak<Remote>,
    mut run_once: impl FnMut(Arc<Remote>) -> F + Send + 'static,
) {
    runtime::spawn_background(async move {
        while let Some(remote) = remote.upgrade() {
            run_once(remote).await;
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
        }
    });
}

impl Remote {
    #[inline]
    pub fn ensure_maintenance(self: &Arc<Self>) {
        self.maintenance_start.call_once(|| {
            spawn_periodic(Arc::downgrade(self), async |remote| remote.check_servers().await);
            spawn_periodic(Arc::downgrade(self), async |remote| remote.schedule_due_work(false));
            runtime::spawn_background(discover_nodes(Arc::downgrade(self)));
        });
    }

    async fn probe_group(&self, group: usize, timeout: Duration) -> Result<(), Outage> {
        let request = Request::new(Key::probe(group), self.cache.default_plan(), Action::Probe);
        self.link().probe(request, timeout).await
    }

    /// Probes each group that is down, and returns whether any has recovered.
    pub async fn probe_outages(&self, timeout: Duration) -> bool {
        let outages = self.link().outages().into_iter();
        let probes: Vec<_> = outages.map(|(group, _)| self.probe_group(group, timeout)).collect();
        join_all(probes).await.iter().any(Result::is_ok)
    }

    /// Probes every group, and so every primary that has any keys.
    pub async fn connect(self: &Arc<Self>) -> Result<(), Outage> {
        self.ensure_maintenance();
        let (link, timeout) = (self.link(), self.link().connector.background_timeout);
        runtime::enter(async {
            // The first probe alone loads the script.
            self.probe_group(0, timeout).await?;
            let groups = 1..link.names.group_count();
            let probes: Vec<_> = groups.map(|group| self.probe_group(group, timeout)).collect();
            join_all(probes).await.into_iter().collect()
        })
        .await
    }

    async fn check_servers(self: &Arc<Self>) {
        let probes = self.probe_outages(self.link().connector.background_timeout);
        if let (true, ()) = join(probes, self.link().follow_sentinels()).await {
            self.has_logged_overflow.store(false, Relaxed);
            // A server that has recovered may have lost in-flight counts.
            self.schedule_due_work(true);
        }
    }

    fn schedule_due_work(self: &Arc<Self>, renews_all: bool) {
        self.cache.end_leases(false);
        self.outbox.evict_charges(|key, charge| self.fallback.is_expired(key, charge));
        // In an outage of the only server there is nothing to schedule.
        if self.link().is_cluster() || self.outage().is_none() {
            self.outbox.collect_keys().into_iter().for_each(|key| self.schedule_delivery(key));
        }
        let due_keys = self.in_flight.collect_due_keys(renews_all);
        due_keys.into_iter().for_each(|key| self.schedule_report(key));
    }
}

/// Ends once the server turns out not to be part of a cluster.
async fn discover_nodes(remote: Weak<Remote>) {
    let mut due_at = Instant::now();
    while let Some(remote) = remote.upgrade() {
        if Instant::now() >= due_at && remote.link().discover_nodes().await {
            if !remote.link().is_cluster() {
                return;
            }
            due_at = Instant::now() + DISCOVERY_INTERVAL;
        }
        drop(remote);
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
    }
}
