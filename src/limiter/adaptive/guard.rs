//! An admitted request, which reports its latency when it is dropped.

use std::sync::Arc;
use std::{fmt, thread};

use super::shared::{Completion, Shared, Slot};

/// A slot in an [`AdaptiveLimiter`](crate::AdaptiveLimiter). Dropping it frees the slot, and reports
/// the time since admission as the request's latency. It borrows nothing.
///
#[doc = adaptive_example!(
    "let guard = limiter.try_acquire(\"acme\", Priority::Normal)?;",
    "assert_eq!(limiter.in_flight(), 1);",
    "std::thread::spawn(move || drop(guard)).join().unwrap();",
    "assert_eq!(limiter.in_flight(), 0);"
)]
#[must_use = "the slot is freed as soon as the guard is dropped"]
pub struct AdaptiveGuard {
    shared: Arc<Shared>,
    slot: Slot,
    /// What a drop reports.
    pub(crate) completion: Completion,
}

impl AdaptiveGuard {
    #[inline]
    pub(super) fn new(shared: &Arc<Shared>, slot: Slot) -> Self {
        Self { shared: Arc::clone(shared), slot, completion: Completion::Success }
    }

    /// Holds the slot while `work` runs. Unlike a plain drop, this distinguishes cancellation: if
    /// the future is dropped early, its duration is not taken for the service's latency.
    ///
    #[doc = adaptive_example!(
        "let guard = limiter.acquire(\"acme\", Priority::Normal).await?;",
        "assert_eq!(guard.run(async { 6 * 7 }).await, 42);"
    )]
    pub fn run<F: Future>(mut self, work: F) -> impl Future<Output = F::Output> {
        self.completion = Completion::Incomplete;
        async move {
            let output = work.await;
            self.finish(Completion::Success);
            output
        }
    }

    /// Frees the slot, and reports that the service rejected the request as overloaded or timed
    /// out. The limit falls while more than a tenth of the requests report this.
    ///
    #[doc = adaptive_example!("limiter.try_acquire(\"acme\", Priority::Normal)?.report_overload();")]
    pub fn report_overload(self) {
        self.finish(Completion::Overload);
    }

    /// Frees the slot without a latency sample, for a request whose duration does not depend on load.
    ///
    #[doc = adaptive_example!("limiter.try_acquire(\"acme\", Priority::Normal)?.skip_sample();")]
    pub fn skip_sample(self) {
        self.finish(Completion::Skipped);
    }

    fn finish(mut self, completion: Completion) {
        self.completion = completion;
    }
}

impl Drop for AdaptiveGuard {
    #[inline]
    fn drop(&mut self) {
        let completion = if thread::panicking() { Completion::Incomplete } else { self.completion };
        self.shared.release(self.slot, completion);
    }
}

impl fmt::Debug for AdaptiveGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptiveGuard").finish_non_exhaustive()
    }
}
