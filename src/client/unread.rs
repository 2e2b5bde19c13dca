//! Detects responses that occupy in-flight slots while nobody reads them.
//!
//! A caller that collects all responses before it reads any would otherwise deadlock on a plan's
//! in-flight cap.

use std::sync::{Arc, Mutex, Weak};

use crate::quotas::Permit;
use crate::sync::lock;
use crate::units::{Nanos, Timestamp};

/// Tracks whether a response's body is being read.
#[derive(Clone, Debug)]
pub(super) struct ReadTracker(Arc<Mutex<ReadState>>);

#[derive(Debug)]
struct ReadState {
    timeout: Nanos,
    /// `None` after a read, until the next check.
    idle_since: Option<Timestamp>,
    is_read_pending: bool,
}

impl ReadTracker {
    pub fn new(timeout: Nanos, now: Timestamp) -> Self {
        Self(Arc::new(ReadState { timeout, idle_since: Some(now), is_read_pending: false }.into()))
    }

    /// A reader whose read `is_pending` is waiting for the upstream, and so is not idle.
    #[cfg(feature = "reqwest")]
    pub fn record_read(&self, is_pending: bool) {
        let state = &mut *lock(&self.0);
        (state.idle_since, state.is_read_pending) = (None, is_pending);
    }

    fn check_unread(&self, now: Timestamp) -> bool {
        let state = &mut *lock(&self.0);
        !state.is_read_pending && now.since(*state.idle_since.get_or_insert(now)) >= state.timeout
    }
}

/// The responses of one key that were returned to callers.
#[derive(Debug, Default)]
pub(super) struct OpenResponses(Vec<(Weak<Permit>, ReadTracker)>);

impl OpenResponses {
    pub fn insert(&mut self, permit: &Arc<Permit>, tracker: ReadTracker) {
        // Pruning only before a reallocation keeps the amortized cost constant.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(permit, _)| permit.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push((Arc::downgrade(permit), tracker));
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|(permit, _)| permit.strong_count() == 0)
    }

    /// Whether at least one response is open, and every open response has been idle for its timeout.
    pub fn are_all_unread(&self, now: Timestamp) -> bool {
        let open = self.0.iter().filter(|(permit, _)| permit.strong_count() > 0);
        // No short circuit: each check starts the idle time of a response that was just read.
        open.map(|(_, tracker)| tracker.check_unread(now)).min().unwrap_or(false)
    }
}
