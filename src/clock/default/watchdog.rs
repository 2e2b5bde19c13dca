//! Whether the process still trusts the CPU's counter.

use crate::sync::{AtomicU64, Ordering};
use crate::units::Nanos;

/// The interval between queries of the kernel, which can reject a counter at any time.
const KERNEL_INTERVAL: Nanos = Nanos(10_000_000_000);
const REJECTED: u64 = Nanos::NEVER.0;

/// Invariant: a rejection is final.
///
/// Every access is Relaxed: the word publishes nothing else, and a thread that sees a rejection
/// late only interpolates for another millisecond.
#[derive(Debug)]
pub(crate) struct Watchdog {
    /// The monotonic time of the next query of the kernel, or [`REJECTED`].
    next_check: AtomicU64,
}

impl Watchdog {
    /// A watchdog whose first check is due.
    pub fn new() -> Self {
        Self { next_check: AtomicU64::new(0) }
    }

    pub fn has_rejected(&self) -> bool {
        self.next_check.load(Ordering::Relaxed) == REJECTED
    }

    pub fn reject(&self) {
        self.next_check.fetch_max(REJECTED, Ordering::Relaxed);
    }

    /// Queries the kernel if that is due. One caller does so, and the others do not wait for it.
    pub fn check(&self, monotonic: Nanos, is_rejected_by_kernel: impl FnOnce() -> bool) {
        let next = monotonic.saturating_add(KERNEL_INTERVAL);
        let claim = |due| (due <= monotonic.0).then_some(next.0);
        if self.next_check.try_update(Ordering::Relaxed, Ordering::Relaxed, claim).is_ok()
            && is_rejected_by_kernel()
        {
            self.reject();
        }
    }
}
