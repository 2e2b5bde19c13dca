//! One key's words under a plan, and what can be read from them.
//!
//! ```text
//! [ serial ][ blocked until ]   then for each limit  [ rule's word ][ ledger ][ ring.. ]
//! and under a doubling ban      [ last ban ][ escalation window's end ]
//! ```

use std::time::Duration;

use super::head::{self, Head};
use super::plan::{CompiledLimit, CompiledPlan};
use crate::algorithm::{Rule, State, Step};
use crate::outcome::{Status, status_of};
use crate::quotas::usage::{LimitUsage, Usage};
use crate::state::{Cell, Owner};
use crate::sync::{AtomicU64, Ordering, yield_now};
use crate::units::{Nanos, Timestamp, Tokens};

/// How often a writer yields to a migration of its row before it pins the row anyway. Without the
/// pause, a busy row might never be free of pins. The bound keeps writers lock-free.
const MAX_YIELDS: usize = if cfg!(all(test, feature = "loom")) { 0 } else { 16 };

/// A row's words other than its head.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    pub plan: &'a CompiledPlan,
    pub words: &'a [AtomicU64],
}

/// A row as a lookup found it. Until it is pinned, another key may take it at any moment.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub words: Words<'a>,
    /// `None` for a key that has no row. Its words are then all zero.
    pub cell: Option<&'a AtomicU64>,
    /// `None` for a row outside the table, which never changes owner.
    pub owner: Option<Owner<'a>>,
    /// The head at the time of the lookup.
    pub head: u64,
    /// A new key's time starts no earlier than this.
    pub start_time: Timestamp,
}

/// Keeps a row in place until dropped.
pub(super) struct Pin<'a> {
    head: &'a AtomicU64,
    /// What dropping subtracts from the head.
    undo: u64,
}

impl<'a> Pin<'a> {
    /// Takes over a pin that is already in `head`.
    pub fn adopt(head: &'a AtomicU64) -> Self {
        Self { head, undo: head::PIN }
    }

    /// Leaves the pin's request in flight.
    #[inline(always)]
    pub fn keep_in_flight(&mut self) {
        self.undo = head::PIN;
    }
}

impl Drop for Pin<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: an eviction or a migration that sees no pins also sees all that was written.
        self.head.fetch_sub(self.undo, Ordering::Release);
    }
}

impl<'a> Row<'a> {
    #[inline(always)]
    pub fn head_cell(&self) -> Option<Cell<'a>> {
        Some(Cell { head: self.cell?, ring: &[], mask: head::MASK })
    }

    /// Returns `result` if what was read since the lookup was this key's.
    #[inline(always)]
    pub fn validate<T>(&self, result: T) -> Option<T> {
        // Every word was loaded with Acquire, so the next key's writes come with a changed head.
        let has_same_owner = self.head_cell().is_none_or(|cell| cell.has_same_owner(self.head));
        (has_same_owner && self.is_tagged()).then_some(result)
    }

    #[inline(always)]
    fn is_tagged(&self) -> bool {
        self.owner.is_none_or(Owner::is_tagged)
    }

    /// Whether any write to the row may have come after the lookup.
    #[inline(always)]
    pub fn may_have_changed(&self) -> bool {
        // Every writer has pinned the head before a word that it wrote can be read.
        self.cell.is_some_and(|head| load(head) != self.head || Head(self.head).is_pinned())
    }

    /// Replaces the head's word with what `change` makes of it. `None` if `change` says so, or the
    /// row is not the key's.
    #[inline(always)]
    pub fn update_head(&self, change: impl Fn(Head) -> Option<u64>) -> Option<()> {
        let cell = self.head_cell()?;
        let owner = self.head & !head::MASK;
        match cell.replace(self.head, owner | change(Head(self.head & head::MASK))?) {
            Ok(_) => Some(()),
            Err(latest) => self.retry_head(latest, &change),
        }
    }

    #[cold]
    fn retry_head(&self, head: u64, change: &dyn Fn(Head) -> Option<u64>) -> Option<()> {
        let cell = self.head_cell()?;
        let generation = cell.open_state(self.head).generation;
        let step = |state: State, _| match change(Head(state.word)) {
            Some(word) if state.generation == generation && self.is_tagged() => {
                Step::Commit(word, Some(()))
            }
            _ => Step::Keep(None),
        };
        cell.update_at(head, Timestamp::default(), step)?
    }

    /// Pins the row. With `max_in_flight` it also counts one request, if that is within the cap.
    #[inline(always)]
    pub fn pin(&self, max_in_flight: Option<u64>) -> Option<Pin<'a>> {
        if Head(self.head).is_held() {
            self.back_off();
        }
        let requests = u64::from(max_in_flight.is_some());
        let fits = move |head: Head| max_in_flight.is_none_or(|max| head.in_flight() < max);
        self.update_head(move |head| head.add_pin(requests).filter(|_| fits(head)))?;
        let pin = Pin { head: self.cell?, undo: head::PIN + requests };
        // After a long pause another key's head can be equal. A pinned row's tag no longer changes.
        self.is_tagged().then_some(pin)
    }

    #[cold]
    fn back_off(&self) {
        let is_in_place = |_: &usize| self.validate(()).is_some();
        (0..MAX_YIELDS).take_while(is_in_place).for_each(|_| yield_now());
    }

    pub fn usage(&self, now: Timestamp) -> Usage {
        let Self { words, head, .. } = *self;
        let limit =
            |limit: &CompiledLimit| LimitUsage::new(limit.name.as_str(), words.status(limit, now));
        Usage {
            limits: words.plan.limits.iter().map(limit).collect(),
            in_flight: Head(head).in_flight(),
            blocked_for: words.blocked_for(now).map(|wait| wait.finite().unwrap_or(Duration::MAX)),
        }
    }
}

/// Loads a word of a row.
#[inline(always)]
pub(super) fn load(word: &AtomicU64) -> u64 {
    // Acquire: a reader that sees a store for the row's next key then sees the head changed.
    word.load(Ordering::Acquire)
}

/// Stores a word of a row that is pinned, claimed or not yet shared.
#[inline(always)]
pub(super) fn store(word: &AtomicU64, value: u64) {
    // Release: see `load`.
    word.store(value, Ordering::Release);
}

impl<'a> Words<'a> {
    /// See [`Serial`](super::ledger::Serial).
    #[inline(always)]
    pub fn serial(&self) -> &'a AtomicU64 {
        &self.words[0]
    }

    #[inline(always)]
    pub fn blocked_until(&self) -> &'a AtomicU64 {
        &self.words[1]
    }

    /// The length of the last ban, and until when the next would be twice as long.
    pub fn escalation(&self) -> Option<&'a [AtomicU64; 2]> {
        self.words.last_chunk().filter(|_| self.plan.escalates())
    }

    /// The limit's cell, without its ring.
    #[inline(always)]
    pub fn head_of(&self, limit: &CompiledLimit) -> Cell<'a> {
        Cell { head: &self.words[usize::from(limit.offset)], ring: &[], mask: limit.mask }
    }

    #[inline(always)]
    pub fn ledger(&self, limit: &CompiledLimit) -> &'a AtomicU64 {
        &self.words[usize::from(limit.offset) + 1]
    }

    #[inline(always)]
    pub fn cell(&self, limit: &CompiledLimit) -> Cell<'a> {
        Cell { ring: &self.words[limit.range()][2..], ..self.head_of(limit) }
    }

    #[inline(always)]
    pub fn state(&self, limit: &CompiledLimit) -> State<'a> {
        let cell = self.cell(limit);
        cell.open_state(cell.load())
    }

    /// Applies `step` to a limit of a pinned row.
    pub fn update<T>(
        &self,
        limit: &CompiledLimit,
        now: Timestamp,
        step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> T {
        let cell = self.cell(limit);
        cell.update_at(cell.load(), now, step).expect("a limit's word is never a marker")
    }

    pub fn status(&self, limit: &CompiledLimit, now: Timestamp) -> Status {
        let status = status_of(limit.rule.check(self.state(limit), now, Tokens::ZERO));
        Status { index: limit.index.into(), ..status }
    }

    #[inline(always)]
    pub fn blocked_for(&self, now: Timestamp) -> Option<Nanos> {
        self.load_block().remaining(now)
    }

    #[inline(always)]
    pub fn load_block(&self) -> Block {
        Block(load(self.blocked_until()))
    }
}

/// When a block ends, plus [`Block::RESET_MARKS`]. A lower value is no block. Each reset changes it,
/// so that a ban for a violation from before the reset fails its CAS.
#[derive(Clone, Copy)]
pub(super) struct Block(pub u64);

impl Block {
    const RESET_MARKS: u64 = 1 << 16;

    pub fn until(end: Timestamp) -> Self {
        Self(end.0.saturating_add(Self::RESET_MARKS))
    }

    /// What a reset replaces this with.
    pub fn clear(self) -> Self {
        Self(self.0.wrapping_add(1) % Self::RESET_MARKS)
    }

    pub fn is_cleared(self) -> bool {
        self.0 < Self::RESET_MARKS
    }

    #[inline(always)]
    pub fn remaining(self, now: Timestamp) -> Option<Nanos> {
        match Timestamp(self.0.saturating_sub(Self::RESET_MARKS)).since(now) {
            Nanos::ZERO => None,
            _ if self.0 == u64::MAX => Some(Nanos::NEVER),
            remaining => Some(remaining),
        }
    }
}
