//! The user's share of a `Remote`: every clone of the `Quotas` and every permit holds it, and
//! background tasks do not. Dropping the last one flushes.

use std::ops::Deref;
use std::sync::Arc;

use futures_util::future::join;

use super::remote::Remote;
use super::runtime;

pub(super) struct Handle(pub Arc<Remote>);

impl Deref for Handle {
    type Target = Arc<Remote>;

    #[inline]
    fn deref(&self) -> &Arc<Remote> {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.cache.end_leases(true);
        if self.outbox.is_empty() && self.in_flight.collect_due_keys(false).is_empty() {
            return;
        }
        // Unlike `flush`, this does not wait for cancelled requests: their runtime may need the
        // thread that is blocked here.
        let remote = Arc::clone(&self.0);
        runtime::run_blocking(async move {
            let probes = remote.probe_outages(remote.link().timeout);
            let (has_recovered, mut result) = join(probes, remote.deliver_all()).await;
            if has_recovered {
                result = remote.deliver_all().await;
            }
            if let Err(cause) = result {
                let namespace = &remote.link().names.namespace;
                tracing::warn!(namespace, %cause, "Quotas dropped with changes not sent to Redis");
            }
        });
    }
}
