//! A limiter's wait queues: one for each key that has waiters, in shards that each have a lock.
//!
//! Callers that do not wait avoid the locks by reading one word, `busy`. Such a caller and a
//! joining waiter cannot miss each other:
//!
//! ```text
//! waiter:  sets its bit of `busy`;  SeqCst fence;  reads the limit
//! other:   writes the limit;        SeqCst fence;  reads `busy`
//! ```
//!
//! Whichever fence is second sees what came before the first. So the waiter finds the tokens, or the
//! other caller finds the waiter and wakes it. The same holds with `changes` in place of the limit.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::OnceLock;
use std::{array, mem};

use super::queue::Queue;
use crate::algorithm::ReserveMode;
use crate::state::RawReservation;
use crate::sync::{AtomicU64, Counter, Lock, Ordering, fence};
use crate::units::{KeyHash, Nanos};

const SHARDS: usize = u64::BITS as usize;

/// Far more than a healthy service has, yet a bound on the memory that a flood can take.
const DEFAULT_MAX_WAITERS: u64 = 100_000;

/// The maximum timer delay for which a shaper compensates.
pub(crate) const TIMER_SLACK: Nanos = Nanos(3_000_000);

/// It holds no empty queue.
type Shard = Lock<BTreeMap<KeyHash, Queue>>;

#[derive(Debug)]
pub(crate) struct WaitQueues {
    /// A bit for each shard that holds a queue, written only under that shard's lock.
    busy: AtomicU64,
    /// Allocated by the first waiter.
    shards: OnceLock<Box<[Shard; SHARDS]>>,
    /// Relaxed: a setting, made before anyone waits.
    max_waiters: Counter,
    /// How many changes of policy are running.
    changes: AtomicU64,
    /// Non-zero once a timer has fired late. Relaxed: it only tunes a shaper's timing.
    has_late_timers: Counter,
}

#[inline(always)]
fn shard_of(key: KeyHash) -> usize {
    key.0 as usize % SHARDS
}

impl WaitQueues {
    pub fn new() -> Self {
        Self {
            busy: AtomicU64::new(0),
            shards: OnceLock::new(),
            max_waiters: Counter::new(DEFAULT_MAX_WAITERS),
            changes: AtomicU64::new(0),
            has_late_timers: Counter::new(0),
        }
    }

    pub fn max_waiters(&self) -> usize {
        self.max_waiters.load(Ordering::Relaxed) as usize
    }

    pub fn set_max_waiters(&self, max_waiters: usize) {
        self.max_waiters.store(max_waiters as u64, Ordering::Relaxed);
    }

    /// Whether the key, or another in its shard, has a queue. One load.
    ///
    /// It misses no waiter whose write to the limit the caller has acquired, nor one who has missed
    /// a SeqCst write by the caller.
    #[inline(always)]
    pub fn may_have_waiters(&self, key: KeyHash) -> bool {
        // SeqCst: a SeqCst write can then replace the second fence in the module documentation.
        self.busy.load(Ordering::SeqCst) >> shard_of(key) & 1 != 0
    }

    /// Whether no key has waiters. As with `has_waiters`, a waiter that this misses did not arrive
    /// first.
    #[inline(always)]
    pub fn are_empty(&self) -> bool {
        // SeqCst: as in `may_have_waiters`.
        self.busy.load(Ordering::SeqCst) == 0
    }

    /// Whether a new waiter would have to queue behind another. A waiter that this misses is
    /// joining concurrently, and so did not arrive first.
    #[inline(always)]
    pub fn has_waiters(&self, key: KeyHash) -> bool {
        self.may_have_waiters(key) && self.lock(key, |queue| queue.has_waiters())
    }

    /// The number of waiters that a new waiter would queue behind; see `has_waiters`.
    #[inline]
    pub fn count_waiters(&self, key: KeyHash) -> usize {
        if self.may_have_waiters(key) { self.lock(key, |queue| queue.ahead().waiters) } else { 0 }
    }

    /// Runs `visit` on the key's queue, under its lock, which is not reentrant.
    #[inline(never)]
    pub fn lock<T>(&self, key: KeyHash, visit: impl FnOnce(&mut Queue) -> T) -> T {
        let (bit, mut queues) = (1 << shard_of(key), self.shards()[shard_of(key)].lock());
        let was_busy = !queues.is_empty();
        let run = |queue: &mut Queue| (visit(queue), mem::take(&mut queue.wakeups));
        let (result, wakeups) = match queues.entry(key) {
            Entry::Occupied(mut queue) => {
                let visited = run(queue.get_mut());
                if queue.get().is_empty() {
                    queue.remove();
                }
                visited
            }
            Entry::Vacant(position) => {
                let mut queue = Queue::default();
                let visited = run(&mut queue);
                if !queue.is_empty() {
                    position.insert(queue);
                }
                visited
            }
        };
        // Relaxed: the lock orders the writes to each bit, and the fence does the rest. Later
        // waiters need no fence of their own, since the lock puts them after this one.
        if !was_busy && !queues.is_empty() {
            self.busy.fetch_add(bit, Ordering::Relaxed);
            fence(Ordering::SeqCst);
        } else if was_busy && queues.is_empty() {
            self.busy.fetch_sub(bit, Ordering::Relaxed);
        }
        drop(queues);
        wakeups.deliver();
        result
    }

    /// Wakes the key's first waiter, after a write that may let it be admitted.
    #[inline]
    pub fn wake_first(&self, key: KeyHash) {
        // SeqCst: see the module documentation.
        fence(Ordering::SeqCst);
        self.wake_first_after_seq_cst(key);
    }

    /// As `wake_first`, after a SeqCst write, which saves the fence.
    #[inline(always)]
    pub fn wake_first_after_seq_cst(&self, key: KeyHash) {
        if self.may_have_waiters(key) {
            self.lock(key, Queue::wake_first);
        }
    }

    /// As `wake_first`, for every key.
    pub fn wake_every_first(&self) {
        self.for_each(|_, queue| queue.wake_first());
    }

    /// Passes every waiter's reservation to `refund`, and disables reserving ahead until the guard
    /// is dropped.
    pub fn suspend_reservations(
        &self,
        refund: impl Fn(KeyHash, &RawReservation),
    ) -> ReservationsSuspended<'_> {
        // Relaxed: the fence in `for_each` publishes it to new queues, and the locks to the others.
        self.changes.fetch_add(1, Ordering::Relaxed);
        let guard = ReservationsSuspended(self);
        self.for_each(|key, queue| {
            if let Some((_, reservation)) = queue.reservation.take() {
                refund(key, &reservation);
            }
        });
        guard
    }

    /// Whether a waiter may reserve ahead. It checks this, and reserves, under its queue's lock.
    pub fn may_reserve_ahead(&self) -> bool {
        // Acquire: a thread that sees a change as finished also sees its policy.
        self.changes.load(Ordering::Acquire) == 0
    }

    /// Records that a waiter woke `late_by` after its due time.
    pub fn record_wake_delay(&self, late_by: Nanos) {
        const LATE_THRESHOLD: Nanos = Nanos(600_000);
        if late_by > LATE_THRESHOLD && self.has_late_timers.load(Ordering::Relaxed) == 0 {
            self.has_late_timers.store(1, Ordering::Relaxed);
        }
    }

    /// The mode for a caller that sleeps on a timer. A shaper releases it early if timers have
    /// fired late. On simulated time they do not, and the shaper is exact.
    #[inline]
    pub fn reserve_mode(&self) -> ReserveMode {
        let are_timers_exact = self.has_late_timers.load(Ordering::Relaxed) == 0;
        ReserveMode::Shaped { lead: if are_timers_exact { Nanos::ZERO } else { TIMER_SLACK } }
    }

    fn shards(&self) -> &[Shard; SHARDS] {
        self.shards.get_or_init(|| Box::new(array::from_fn(|_| Lock::new(BTreeMap::new()))))
    }

    fn for_each(&self, mut visit: impl FnMut(KeyHash, &mut Queue)) {
        // SeqCst: see the module documentation. The load can then be relaxed.
        fence(Ordering::SeqCst);
        let busy = self.busy.load(Ordering::Relaxed);
        for shard in (0..SHARDS).filter(|shard| busy >> shard & 1 != 0) {
            let keys: Vec<_> = self.shards()[shard].lock().keys().copied().collect();
            keys.into_iter().for_each(|key| self.lock(key, |queue| visit(key, queue)));
        }
    }
}

/// See [`WaitQueues::suspend_reservations`].
pub(crate) struct ReservationsSuspended<'a>(&'a WaitQueues);

impl Drop for ReservationsSuspended<'_> {
    fn drop(&mut self) {
        // Release: see `may_reserve_ahead`.
        self.0.changes.fetch_sub(1, Ordering::Release);
        self.0.wake_every_first();
    }
}
