//! Counts of work in flight, for one limit or one for each key.
//!
//! A count is one word. Taking is a CAS that keeps it within the limit, and releasing subtracts. A
//! table sees a count of zero as a recovered state, so a key keeps its slot exactly while it has
//! work in flight.

use std::ops::ControlFlow;
use std::task::Poll;

use crossbeam_utils::CachePadded;

use crate::algorithm::{Position, State, Step};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::outcome::{Denied, Reason};
use crate::state::{Call, Lookup, SlotRule, Table, WhenFull};
use crate::sync::{AtomicU64, Ordering};
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};
use crate::wait::queue::Caller;
use crate::wait::queues::WaitQueues;
use crate::wait::retry::{Attempt, Retry};
use crate::wait::{TimedOut, WaitRequest, Waiter, block_on, poll_cooperatively, sleep_on};

/// A count's bits. The rest of a slot's head tells its keys apart.
const COUNT_MASK: u64 = (1 << 47) - 1;

/// A release wakes only its own key's waiters, so a waiter for a slot retries this often.
const SLOT_RETRY: Nanos = Nanos(10_000_000);

/// The rule of a word that is a plain count, without a timestamp.
#[derive(Clone, Copy)]
pub(crate) struct Count;

impl SlotRule for Count {
    #[inline(always)]
    fn mask(&self) -> u64 {
        COUNT_MASK
    }

    #[inline(always)]
    fn recovered(&self, state: State, _at: Position) -> bool {
        state.word == 0
    }

    fn until_recovered(&self, _state: State, _now: Timestamp) -> Nanos {
        SLOT_RETRY
    }
}

#[allow(clippy::large_enum_variant, reason = "a box would add a load to every call")]
enum Counts {
    One(CachePadded<AtomicU64>),
    Keyed(Table<Count>),
}

type Taking = Attempt<Result<(), Denied>>;

pub(crate) struct ConcurrencyCounter {
    counts: Counts,
    limit: AtomicU64,
    pub queues: WaitQueues,
    /// Only waiters read it.
    clock: Box<dyn Clock>,
}

impl ConcurrencyCounter {
    /// One count, or with `max_keys` one for each key.
    pub fn new(
        limit: u64,
        max_keys: Option<usize>,
        clock: impl Clock + 'static,
    ) -> Result<Self, ConfigError> {
        let counts = match max_keys {
            None => Counts::One(AtomicU64::new(0).into()),
            Some(max_keys) => {
                let table = Table::new(Count, max_keys)?;
                table.pressure.set_when_full(WhenFull::Refuse);
                Counts::Keyed(table)
            }
        };
        let limit = AtomicU64::new(checked(limit)?);
        Ok(Self { counts, limit, queues: WaitQueues::new(), clock: Box::new(clock) })
    }

    #[cfg(all(test, feature = "loom"))]
    pub fn table(&self) -> Option<&Table<Count>> {
        let Counts::Keyed(table) = &self.counts else { return None };
        Some(table)
    }

    #[inline(always)]
    pub fn limit(&self) -> Tokens {
        // Relaxed: it publishes nothing, and `set_limit` and a joining waiter each have a fence.
        Tokens(self.limit.load(Ordering::Relaxed))
    }

    pub fn set_limit(&self, limit: u64) -> Result<(), ConfigError> {
        // Relaxed: see `limit`.
        self.limit.store(checked(limit)?, Ordering::Relaxed);
        self.queues.wake_every_first();
        Ok(())
    }

    pub fn in_flight(&self, key: KeyHash) -> Tokens {
        Tokens(match &self.counts {
            // Acquire: as in `take`.
            Counts::One(count) => count.load(Ordering::Acquire),
            Counts::Keyed(table) => own_slot(table, key).map_or(0, |(_, head)| head & COUNT_MASK),
        })
    }

    /// Takes `cost` if it fits beside what is in flight, and the `reserved` of waiters ahead.
    #[inline(always)]
    fn take(&self, key: KeyHash, cost: Tokens, reserved: Tokens) -> Result<(), Denied> {
        let add = |count: u64| {
            let (limit, taken) = (self.limit(), Tokens(count).saturating_add(reserved));
            let fits = cost <= limit.saturating_sub(taken);
            if fits { Ok(count + cost.0) } else { Err(Denied::in_flight(limit, taken, cost)) }
        };
        match &self.counts {
            _ if cost.is_zero() => Ok(()),
            Counts::One(word) => {
                // Acquire, as for a lock: the work that was released comes before this work.
                let mut count = word.load(Ordering::Acquire);
                while let Err(latest) =
                    word.compare_exchange(count, add(count)?, Ordering::Acquire, Ordering::Acquire)
                {
                    count = latest;
                }
                Ok(())
            }
            Counts::Keyed(table) => {
                let call = Call {
                    key,
                    clock: &self.clock,
                    at: Some(Timestamp::default()),
                    predecessor: None,
                };
                let taken = table.update(
                    call,
                    #[inline(always)]
                    |state, _| match add(state.word) {
                        Ok(count) => Step::Commit(count, Ok(())),
                        Err(denied) => Step::Keep(Err(denied)),
                    },
                );
                let taken = taken.expect("this table has no successor");
                taken.map_err(|denied| denied.with_limit(self.limit()))
            }
        }
    }

    #[inline(always)]
    pub fn release(&self, key: KeyHash, cost: Tokens) {
        let word = match &self.counts {
            _ if cost.is_zero() => return,
            Counts::One(word) => word,
            Counts::Keyed(table) => own_slot(table, key).expect("work in flight keeps its slot").0,
        };
        // SeqCst: releases the work, and replaces the fence that a joining waiter relies on.
        let before = word.fetch_sub(cost.0, Ordering::SeqCst);
        debug_assert!(before & COUNT_MASK >= cost.0, "a guard releases only what it took");
        self.queues.wake_first_after_seq_cst(key);
    }

    /// Leaves capacity for the key's waiters, so that none of them starves.
    #[inline(always)]
    pub fn try_acquire(&self, key: KeyHash, cost: Tokens) -> Result<(), Denied> {
        let reserved =
            if self.queues.may_have_waiters(key) { self.queued(key) } else { Tokens::ZERO };
        self.take(key, cost, reserved)
    }

    #[cold]
    fn queued(&self, key: KeyHash) -> Tokens {
        self.queues.lock(key, |queue| {
            // Callers who never wait must not leave capacity for a stalled waiter for ever.
            queue.check_all_stalled(self.clock.now());
            queue.ahead().tokens
        })
    }

    /// The result for a waiting method that need not wait or may not, or else why it has to.
    #[inline(always)]
    fn without_waiting(
        &self,
        key: KeyHash,
        cost: Tokens,
        max_wait: Nanos,
    ) -> ControlFlow<Result<(), Denied>, Denied> {
        match self.try_acquire(key, cost) {
            Err(denied) if denied.reason != Reason::TooLarge && !max_wait.is_zero() => {
                ControlFlow::Continue(denied)
            }
            result => ControlFlow::Break(result),
        }
    }

    pub fn join(
        &self,
        key: KeyHash,
        (cost, max_wait): (Tokens, Nanos),
        caller: Caller,
        denied: Denied,
    ) -> Result<Retry<'_, impl FnMut(Nanos) -> Taking + Send>, Denied> {
        let request =
            WaitRequest { queues: &self.queues, clock: &self.clock, key, cost, max_wait, caller };
        let waiter = Waiter::join(request, |ahead| request.admit(denied, ahead).map(|_| None))?;
        let attempt = move |timeout| match self.take(key, cost, Tokens::ZERO) {
            Ok(()) => Attempt::Done(Ok(())),
            Err(denied) => denied
                .pause_within(timeout)
                .map_or_else(|denied| Attempt::Done(Err(denied)), Attempt::RetryAfter),
        };
        Ok(Retry { waiter, attempt })
    }

    fn timed_out(&self, key: KeyHash, cost: Tokens, _: TimedOut) -> Denied {
        Denied::in_flight(self.limit(), self.in_flight(key), cost)
    }

    #[inline]
    pub async fn acquire(&self, key: KeyHash, cost: Tokens, max_wait: Nanos) -> Result<(), Denied> {
        let first_try = || Poll::Ready(self.without_waiting(key, cost, max_wait));
        let denied = match poll_cooperatively(|_| first_try()).await {
            ControlFlow::Break(result) => return result,
            ControlFlow::Continue(denied) => denied,
        };
        // Boxed, so that callers who never wait do not carry a waiter in their futures.
        Box::pin(async {
            let mut wait = self.join(key, (cost, max_wait), Caller::Future, denied)?;
            sleep_on(&mut wait).await.map_err(|timeout| self.timed_out(key, cost, timeout))?
        })
        .await
    }

    #[inline]
    pub fn acquire_blocking(
        &self,
        key: KeyHash,
        cost: Tokens,
        max_wait: Nanos,
    ) -> Result<(), Denied> {
        match self.without_waiting(key, cost, max_wait) {
            ControlFlow::Break(result) => result,
            ControlFlow::Continue(denied) => {
                let mut wait = self.join(key, (cost, max_wait), Caller::Thread, denied)?;
                block_on(&mut wait).map_err(|timeout| self.timed_out(key, cost, timeout))?
            }
        }
    }
}

/// The key's open slot, with a head that is certainly the key's. Wait-free.
///
/// Other updates are validated by their CAS, but a release has none.
#[inline(always)]
fn own_slot(table: &Table<Count>, key: KeyHash) -> Option<(&AtomicU64, u64)> {
    match table.visit(key, |entry| entry.is_current().then_some((entry.cell.head, entry.head))) {
        Lookup::Found(slot) => Some(slot),
        // After `Retry` the slot has had other owners, so the key had no slot at some moment.
        Lookup::Absent | Lookup::Moved | Lookup::Retry => None,
    }
}

fn checked(limit: u64) -> Result<u64, ConfigError> {
    let error = || ConfigError::above("the limit", limit, COUNT_MASK, "what a count holds");
    (limit <= COUNT_MASK).then_some(limit).ok_or_else(error)
}
