//! The state behind a limiter and its guards: admission, release, and the mutex.

use std::hash::Hash;
use std::mem;
use std::sync::OnceLock;
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::controller::{Controller, INITIAL_LIMIT};
use super::fair_queue::{Context, FairQueue};
use super::flows::Receipt;
use super::priority::Priority;
use super::samples::{SampleClass, Samples};
use super::slots::{MAX_LIMIT, Slots};
use super::statistics::Statistics;
use crate::clock::Clock;
use crate::metrics::Metrics;
use crate::outcome::{Denied, Reason, Status};
use crate::stripes::local_index;
use crate::sync::{Counter, Lock, Ordering};
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};

/// The default maximum wait is this multiple of the mean latency, within these bounds.
const WAIT_LATENCY_RATIO: u64 = 4;
const MIN_DEFAULT_WAIT: Nanos = Nanos(200_000_000);
const MAX_DEFAULT_WAIT: Nanos = Nanos(5_000_000_000);
/// The lower bound during slow start, when a queue does not yet imply overload.
const SLOW_START_WAIT: Nanos = Nanos(500_000_000);
/// A success shorter than the mean latency divided by this is `SampleClass::Instant`.
const INSTANT_LATENCY_DIVISOR: u64 = 32;
/// A cancellation after this multiple of the baseline is `SampleClass::TimedOut`.
const TIMEOUT_BASELINE_RATIO: u64 = 4;
const MIN_UPDATE_INTERVAL: Nanos = Nanos(1_000_000);
const MIN_RETRY_AFTER: Nanos = Nanos(500_000_000);

/// How the holder of a slot says that its request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completion {
    Success,
    /// Cancelled or failed, so its slot time is only a lower bound on its latency.
    Incomplete,
    Overload,
    Skipped,
}

/// A slot that has been taken and must be released.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub(super) admitted_at: Timestamp,
    pub(super) priority: Priority,
    /// `None` if the slot was taken without contention.
    pub(super) receipt: Option<Receipt>,
}

#[derive(Debug)]
pub(super) struct State {
    pub controller: Controller,
    pub queue: FairQueue,
    /// Overrides the default maximum wait.
    pub max_wait: Option<Nanos>,
}

pub(crate) struct Shared {
    pub(super) slots: CachePadded<Slots>,
    state: CachePadded<Lock<State>>,
    samples: Samples,
    /// The time of the controller's last update. Relaxed: a stale value adds or delays one update.
    updated_at: Counter,

    pub(super) statistics: Statistics,
    pub(super) metrics: OnceLock<Metrics>,
    pub(super) clock: Box<dyn Clock>,
    hasher: ahash::RandomState,
}

impl Shared {
    pub fn new(clock: impl Clock + 'static) -> Self {
        let now = clock.now();
        let controller = Controller::new(MAX_LIMIT, now);
        Self {
            slots: Slots::new(INITIAL_LIMIT).into(),
            state: Lock::new(State { controller, queue: FairQueue::new(), max_wait: None }).into(),
            samples: Samples::default(),
            updated_at: Counter::new(now.0),

            statistics: Statistics::default(),
            metrics: OnceLock::new(),
            clock: Box::new(clock),
            hasher: ahash::RandomState::new(),
        }
    }

    pub fn hash_tenant(&self, tenant: &(impl Hash + ?Sized)) -> KeyHash {
        KeyHash::from_key(tenant, &self.hasher)
    }

    /// Runs `operation` under the mutex, then dispatches waiters and wakes them.
    #[inline(never)]
    pub(super) fn with_state<T>(&self, operation: impl FnOnce(&mut State, Context) -> T) -> T {
        let mut state = self.state.lock();
        let mut context = Context {
            slots: &self.slots,
            now: self.clock.now(),
            limit: state.controller.limit(),
            mean_latency: self.statistics.mean_latency.load_or_initial(),
            overload_duration: self.compute_default_wait(),
        };
        let result = operation(&mut state, context);
        context.limit = state.controller.limit();
        state.queue.dispatch(context);
        self.statistics.store_waiter_counts(state.queue.count_waiters());
        let wakers = mem::take(&mut state.queue.pending_wakers);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    pub(super) fn compute_max_wait(&self, state: &State) -> Nanos {
        let min_wait = if state.controller.is_slow_start() { SLOW_START_WAIT } else { Nanos::ZERO };
        state.max_wait.unwrap_or_else(|| self.compute_default_wait().max(min_wait))
    }

    fn compute_default_wait(&self) -> Nanos {
        let mean_latency = self.statistics.mean_latency.load_or_initial();
        Nanos(mean_latency.0.saturating_mul(WAIT_LATENCY_RATIO))
            .clamp(MIN_DEFAULT_WAIT, MAX_DEFAULT_WAIT)
    }

    /// Decides a request without the mutex, or returns `None` if it competes with others.
    #[inline]
    pub fn try_decide(&self, priority: Priority) -> Option<Result<Slot, Denied>> {
        match self.slots.take_uncontended() {
            Ok(()) => {
                self.record_admission(Nanos::ZERO);
                Some(Ok(Slot { admitted_at: self.clock.now(), priority, receipt: None }))
            }
            Err(word) if priority < word.admission().min_priority => Some(Err(self.deny(priority))),
            Err(_) => None,
        }
    }

    /// Decides a request that competes with others and does not wait.
    pub(super) fn try_admit(&self, tenant: KeyHash, priority: Priority) -> Result<Slot, Denied> {
        let slot = self.with_state(|state, context| {
            let receipt = state.queue.try_admit(tenant, priority, context)?;
            Some(Slot { admitted_at: context.now, priority, receipt: Some(receipt) })
        });
        slot.inspect(|_| self.record_admission(Nanos::ZERO)).ok_or_else(|| self.deny(priority))
    }

    #[inline]
    pub(super) fn record_admission(&self, wait: Nanos) {
        if let Some(metrics) = self.metrics.get() {
            metrics.waited(wait);
        }
    }

    /// Counts a denial. Its retry time is jittered, so that denied clients do not return together.
    pub(super) fn deny(&self, priority: Priority) -> Denied {
        if let Some(metrics) = self.metrics.get() {
            metrics.decided(false);
        }
        let sequence_number = self.statistics.record_denial(priority);
        let random = self.hasher.hash_one((local_index(), priority, sequence_number));
        let min_wait = self.compute_default_wait().max(MIN_RETRY_AFTER);
        let wait = Nanos(min_wait.0 + random % (5 * min_wait.0));
        let limit = Tokens(self.slots.load().admission().limit);
        Status::new(limit, Tokens::ZERO, wait).deny(wait).because(Reason::Overloaded)
    }

    #[inline]
    pub fn release(&self, slot: Slot, completion: Completion) {
        let now = self.clock.now();
        let slot_time = now.since(slot.admitted_at);
        let mean_latency = self.statistics.mean_latency.load().unwrap_or(MIN_UPDATE_INTERVAL);
        let class = match completion {
            Completion::Success if slot_time.0 < mean_latency.0 / INSTANT_LATENCY_DIVISOR => {
                SampleClass::Instant
            }
            Completion::Success => {
                let group = slot.receipt.map_or(0, |receipt| receipt.group);
                SampleClass::Success { priority: slot.priority, group }
            }
            Completion::Incomplete if self.is_timeout(slot_time) => SampleClass::TimedOut,
            Completion::Incomplete | Completion::Skipped => SampleClass::Skipped,
            Completion::Overload => SampleClass::Overload,
        };
        self.samples.record(class, slot_time);
        let is_contended = self.slots.release();
        let update_interval = (mean_latency.0 / 8).max(MIN_UPDATE_INTERVAL.0);
        // `abs_diff`, so that updates continue after the clock steps back.
        let is_update_due =
            now.0.abs_diff(self.updated_at.load(Ordering::Relaxed)) >= update_interval;
        if is_contended || is_update_due || slot.receipt.is_some() {
            self.with_state(|state, context| {
                if let Some(receipt) = slot.receipt {
                    state.queue.complete(slot.priority, receipt, slot_time);
                }
                if is_update_due {
                    self.update_controller(state, context.now);
                }
            });
        }
    }

    fn is_timeout(&self, slot_time: Nanos) -> bool {
        slot_time.0 / TIMEOUT_BASELINE_RATIO >= self.statistics.baseline_latency.load_or_initial().0
    }

    fn update_controller(&self, State { controller, queue, .. }: &mut State, now: Timestamp) {
        self.updated_at.store(now.0, Ordering::Relaxed);

        // The caller's slot was in flight until now.
        let in_flight = self.slots.load().in_flight() + 1;

        if controller.update(&self.samples, mem::take(&mut queue.demand), in_flight, now) {
            self.statistics.mean_latency.store(controller.mean_latency());
            self.statistics.baseline_latency.store(controller.baseline_latency());
        }
    }

    pub(super) fn export_metrics(&self) {
        #[cfg(feature = "metrics")]
        if let Some(name) = self.metrics.get().and_then(|metrics| metrics.name.as_ref()) {
            self.statistics.export(name, self.slots.load());
        }
    }
}
