//! Sends changes and in-flight reports to the server, on the background runtime.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join;

use super::changes::{Changes, PlanRole, Sequence};
use super::keys::Key;
use super::outage::Outage;
use super::outbox::{Delivery, Entry};
use super::remote::{MAX_CONCURRENT_KEYS, Remote};
use super::request::{Action, Reply, Request};
use super::runtime;

/// How long a release waits for a request that can carry it, and for other releases of its key.
const REPORT_DELAY: Duration = Duration::from_millis(1);

/// The task that sends one key's changes. However it ends, a later one can resume.
struct SendTask {
    remote: Arc<Remote>,
    key: Key,
    failure: Option<Outage>,
}

/// Runs `send` for every key, and returns the first error.
async fn send_for_each<F: Future<Output = Result<(), Outage>>>(
    keys: Vec<Key>,
    send: impl FnMut(Key) -> F,
) -> Result<(), Outage> {
    let mut results =
        futures_util::stream::iter(keys).map(send).buffer_unordered(MAX_CONCURRENT_KEYS);
    let mut combined = Ok(());
    while let Some(result) = results.next().await {
        combined = combined.and(result);
    }
    combined
}

impl Remote {
    /// Records a change, and schedules its delivery.
    pub fn submit_change(self: &Arc<Self>, key: Key, change: impl FnOnce(&mut Changes)) {
        self.outbox.change(key, |entry| change(&mut entry.waiting));
        self.schedule_delivery(key);
    }

    /// As `submit_change`, for usage or a ban from the fallback. Clients choose those keys, so in an
    /// outage they are kept for at most `max_keys`.
    pub fn submit_fallback_change(self: &Arc<Self>, key: Key, change: impl FnOnce(&mut Changes)) {
        let is_bounded = self.link().check(&key).is_err();
        if self.outbox.try_change(key, is_bounded, |entry| change(&mut entry.waiting)).is_some() {
            self.schedule_delivery(key);
        } else if !self.has_logged_overflow.swap(true, Relaxed) {
            tracing::warn!(
                namespace = self.link().names.namespace,
                "max_keys keys have unreported changes; further keys' usage in this outage will \
                 not be reported to Redis"
            );
        }
    }

    /// Sends the key's changes once there is capacity. In an outage, maintenance does so later.
    pub fn schedule_delivery(self: &Arc<Self>, key: Key) {
        self.ensure_maintenance();
        if self.link().check(&key).is_ok()
            && self.outbox.visit(key.hash, Entry::try_schedule) == Some(true)
        {
            let remote = Arc::clone(self);
            runtime::spawn_background(async move {
                let _permit = remote.delivery_permits.acquire().await;
                remote.outbox.unschedule(key.hash);
                // Maintenance retries after a failure.
                let _ = remote.deliver(key).await;
            });
        }
    }

    /// Sends the key's changes now, and waits until the server has them.
    pub async fn deliver(self: &Arc<Self>, key: Key) -> Result<(), Outage> {
        self.link().check(&key)?;
        self.await_delivery(key, self.outbox.visit(key.hash, Entry::start_delivery).flatten()).await
    }

    /// Records a change and starts to send it. The future waits until the server has it.
    pub fn deliver_change(
        self: &Arc<Self>,
        key: Key,
        change: impl FnOnce(&mut Changes),
    ) -> impl Future<Output = Result<(), Outage>> {
        self.ensure_maintenance();
        // Under one lock, so that the change cannot fail before this caller has subscribed.
        let delivery = self.outbox.change(key, |entry| {
            change(&mut entry.waiting);
            entry.start_delivery()
        });
        self.await_delivery(key, delivery)
    }

    fn await_delivery(
        self: &Arc<Self>,
        key: Key,
        delivery: Option<Delivery>,
    ) -> impl Future<Output = Result<(), Outage>> + use<> {
        if delivery.as_ref().is_some_and(|delivery| delivery.needs_task) {
            let (remote, failure) = (Arc::clone(self), Some(Outage::Disconnected));
            runtime::spawn_background(SendTask { remote, key, failure }.run());
        }
        async move {
            let Some(Delivery { mut progress, batch_count, .. }) = delivery else { return Ok(()) };
            let last = progress.wait_for(|sent| !sent.is_ok_and(|sent| sent < batch_count)).await;
            // The task closes the channel without an error only when nothing is left to send.
            last.map_or(Ok(()), |last| last.map(drop))
        }
    }

    /// Sends the changes that a request for `key` must not overtake. Backpressure: while more than
    /// `max_keys` keys have changes, each request also waits for one other key's.
    pub async fn deliver_before_request(self: &Arc<Self>, key: Key) {
        // If these fail in an outage, so does the request.
        let _ = self.deliver(key).await;
        if self.outbox.is_over_capacity()
            && self.outage().is_none()
            && let Some(other_key) = self.outbox.find_idle_key()
        {
            let _ = self.deliver(other_key).await;
        }
    }

    /// Reports the key's in-flight count soon, unless a request does so first.
    pub fn schedule_report(self: &Arc<Self>, key: Key) {
        if self.link().check(&key).is_ok() && self.in_flight.try_schedule(key) {
            let remote = Arc::clone(self);
            runtime::spawn_background(async move {
                tokio::time::sleep(REPORT_DELAY).await;
                let _permit = remote.report_permits.acquire().await;
                let result = Box::pin(remote.send_report(key)).await;
                remote.in_flight.unschedule(key);
                // The count may have changed meanwhile. Maintenance retries after a failure.
                if result.is_ok() {
                    remote.schedule_report(key);
                }
            });
        }
    }

    async fn send_report(&self, key: Key) -> Result<(), Outage> {
        self.link().check(&key)?;
        let Some(report) = self.in_flight.create_report(key) else { return Ok(()) };
        match self.exchange(key, |plan| Request::new(key, plan, Action::Report(report))).await {
            // An unreadable key has no count to correct.
            Ok(_) | Err(Outage::UnreadableKey) => self.in_flight.confirm(key, report),
            Err(outage) => return Err(outage),
        }
        Ok(())
    }

    /// Waits until the server has every change and release so far.
    pub async fn deliver_all(self: &Arc<Self>) -> Result<(), Outage> {
        let changes = send_for_each(self.outbox.collect_keys(), |key| self.deliver(key));
        let due_keys = self.in_flight.collect_due_keys(false);
        let (changes, reports) =
            join(changes, send_for_each(due_keys, |key| self.send_report(key))).await;
        changes.and(reports).and(self.outbox.check_discarded())
    }

    pub async fn flush(self: &Arc<Self>) -> Result<(), Outage> {
        self.ensure_maintenance();
        let reconciled = self.batcher.wait_for_cancelled().await;
        self.cache.end_leases(true);
        self.deliver_all().await.and(reconciled)
    }
}

impl SendTask {
    async fn run(mut self) {
        let (remote, key) = (Arc::clone(&self.remote), self.key);
        let trim = |changes: &mut _| remote.fallback.trim(key.hash, changes);
        while let Some((sequence, changes)) = remote.outbox.next_batch(key.hash, trim) {
            if let Err(outage) = self.send_batch(sequence, &changes).await {
                return self.failure = Some(outage);
            }
            remote.outbox.confirm(key.hash);
        }
        self.failure = None;
    }

    async fn send_batch(&self, sequence: Sequence, changes: &Arc<Changes>) -> Result<(), Outage> {
        let (remote, key, mut attempt_count) = (&self.remote, self.key, 0);
        let build_request = |current_plan| {
            attempt_count += 1;
            // The server rejects a new plan only if another process has set a later one.
            let (plan, role) = match &changes.plan {
                Some(change) if attempt_count == 1 => {
                    (Arc::clone(&change.plan), PlanRole::New(change))
                }
                _ => (current_plan, PlanRole::Current),
            };
            let (packed, changes) = (changes.pack(&plan, role, sequence), Arc::clone(changes));
            Request::new(key, plan, Action::Change { packed, changes })
                .with_reconciler(Arc::<Remote>::clone(remote))
        };
        let plan_version = match remote.exchange(key, build_request).await? {
            Reply::Decided(decision) => {
                changes.set_receipts(&decision.snapshot);
                decision.plan_version
            }
            Reply::Done { plan_version } => plan_version,
            Reply::OtherPlan { .. } | Reply::LostPlan => return Err(Outage::Failed),
        };
        if changes.plan.is_some() && attempt_count == 1 {
            remote.cache.confirm_plan_version(key.hash, plan_version);
        }
        Ok(())
    }
}

impl Drop for SendTask {
    fn drop(&mut self) {
        if let Some(outage) = self.failure {
            self.remote.outbox.fail_delivery(self.key.hash, outage);
        }
    }
}
