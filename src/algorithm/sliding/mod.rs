//! The strict sliding window.
//!
//! The head word is `[ segment | head_only | sealed | total ]`. The total alone decides a call
//! within the head's segment; the [`Ring`] only records when parts of the total expire. Any part
//! that the ring does not account for belongs to the head's segment, so a race can only make a
//! grant count for longer. Advancing the head takes three steps, which any thread can finish: seal
//! the head, record its segment in the ring, and replace the head.

mod layout;
mod ring;

use core::ops::{ControlFlow, Range};

use self::ring::Ring;
pub(crate) use self::ring::erase;
use super::grid::Grid;
use super::{Position, Receipt, RemovedCount, Rule, State, Step, Usage};
use crate::outcome::{Granted, Outcome, Status};
use crate::sync::{AtomicU64, Ordering};
use crate::units::{Nanos, Timestamp, Tokens};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliding {
    limit: Tokens,
    segments: u64,
    /// The sealed bit; the total is in the bits below it.
    seal: u64,
    /// Whether the word has the `head_only` bit, which is set if all of the total belongs to the
    /// head's segment. A flood exhausts a limit within one segment, so its denials then skip the
    /// ring.
    has_head_only_bit: bool,
    segment_shift: u32,
    mask: u64,
    /// Whether the total is so wide that the head stores only the low bits of the segment index.
    /// The word after the ring then holds the newest index in full.
    wide: bool,
    grid: Grid,
    ring: Ring,
}

/// A head decoded at one time.
#[derive(Clone, Copy)]
struct View {
    segment: u64,
    head_only: bool,
    sealed: bool,
    total: u64,
    /// The segment of the clock, but never before the head's, and after a sealed head's.
    present: u64,
}

impl Sliding {
    #[inline(always)]
    fn head_only_bit(&self) -> u64 {
        if self.has_head_only_bit { self.seal << 1 } else { 0 }
    }

    #[inline(always)]
    fn segment(&self, state: State) -> u64 {
        let stored = state.word >> self.segment_shift;
        if !self.wide {
            return stored;
        }
        // `open_head` raises this before it releases a head. Acquire: a thread that finds it a full
        // wrap-around ahead of its head then also finds that head replaced; see `advance_head`.
        let newest = state.ring[self.ring.len as usize].load(Ordering::Acquire);
        newest.saturating_sub(newest.wrapping_sub(stored) & (self.mask >> self.segment_shift))
    }

    #[inline(always)]
    fn view(&self, state: State, now: Timestamp) -> View {
        let (segment, sealed) = (self.segment(state), state.word & self.seal != 0);
        let present = self.grid.index_at(now, segment + u64::from(sealed));
        let head_only = state.word & self.head_only_bit() != 0;
        View { segment, head_only, sealed, total: state.word & (self.seal - 1), present }
    }

    /// The first head for `segment`, with `earlier_count` tokens from earlier segments.
    #[inline]
    fn open_head(
        &self,
        ring: &[AtomicU64],
        segment: u64,
        earlier_count: u64,
        head_count: u64,
    ) -> u64 {
        if self.wide {
            // Release: see `segment`.
            ring[self.ring.len as usize].fetch_max(segment, Ordering::Release);
        }
        let head_only = if earlier_count == 0 { self.head_only_bit() } else { 0 };
        ((segment << self.segment_shift) & self.mask)
            | head_only
            | (earlier_count + head_count).min(self.seal - 1)
    }

    /// The closed segments that still count in `segment`.
    #[inline(always)]
    fn segments_before(&self, segment: u64) -> Range<u64> {
        segment.saturating_sub(self.segments)..segment
    }

    #[inline(always)]
    fn all_expired(&self, view: View) -> bool {
        view.total == 0 || view.present - view.segment > self.segments
    }

    /// The index of the first segment in which the state has no usage.
    #[inline(always)]
    fn free_from(&self, state: State) -> u64 {
        let in_use = state.word & (self.seal - 1) > 0;
        self.segment(state) + if in_use { self.segments + 1 } else { 0 }
    }

    /// The part of the total that has not expired.
    #[inline(always)]
    fn count_used(&self, ring: &[AtomicU64], view: View) -> Tokens {
        Tokens(if view.present == view.segment {
            view.total
        } else if self.all_expired(view) {
            0
        } else if view.head_only {
            view.total
        } else {
            self.count_unexpired(ring, view)
        })
    }

    #[inline(always)]
    fn count_unexpired(&self, ring: &[AtomicU64], view: View) -> u64 {
        let expired =
            self.segments_before(view.segment).start..self.segments_before(view.present).start;
        view.total.saturating_sub(self.ring.sum(ring, expired))
    }

    /// The part of the total that belongs to the head's own segment.
    fn head_count(&self, ring: &[AtomicU64], view: View) -> u64 {
        view.total.saturating_sub(self.ring.sum(ring, self.segments_before(view.segment)))
    }

    /// The segment whose expiry frees `amount`.
    #[inline(always)]
    fn find_freeing_segment(
        &self,
        ring: &[AtomicU64],
        view: View,
        Tokens(mut amount): Tokens,
    ) -> u64 {
        if view.head_only {
            return view.segment;
        }
        let counting = self.segments_before(view.present).start..view.segment;
        let found = self.ring.visit(ring, counting, |segment, count| {
            amount = amount.saturating_sub(count);
            if amount == 0 { ControlFlow::Break(segment) } else { ControlFlow::Continue(()) }
        });
        found.break_value().unwrap_or(view.segment)
    }

    #[inline(always)]
    fn until_expiry(&self, segment: u64, now: Timestamp) -> Nanos {
        self.grid.until(segment + self.segments + 1, now)
    }

    #[inline(always)]
    fn decide(&self, ring: &[AtomicU64], view: View, now: Timestamp, cost: Tokens) -> Outcome {
        let used = self.count_used(ring, view);
        let free = self.limit.saturating_sub(used);
        if !cost.is_zero() && cost <= free {
            let full_after = self.until_expiry(view.present, now);
            return Ok(Granted { status: Status::new(self.limit, free - cost, full_after) });
        }
        let full_after =
            if used.is_zero() { Nanos::ZERO } else { self.until_expiry(view.segment, now) };
        let status = Status::new(self.limit, free, full_after);
        if cost.is_zero() {
            Ok(Granted { status })
        } else if cost > self.limit {
            Err(status.too_large())
        } else {
            let segment = self.find_freeing_segment(ring, view, used - (self.limit - cost));
            Err(status.deny(self.until_expiry(segment, now)))
        }
    }

    /// The next step in advancing the head to the current segment and spending `cost` there.
    #[inline(never)]
    fn advance_head(&self, state: State, view: View, cost: Tokens) -> Step<()> {
        debug_assert!(view.present > view.segment, "the head only moves forward");
        let has_wrapped = view.present - view.segment > self.mask >> self.segment_shift;
        let earlier_count = if has_wrapped && view.total > 0 {
            // Advancing the newest index this far would make a wide head appear recent, so clear
            // its total first.
            return Step::Prepare(state.word >> self.segment_shift << self.segment_shift);
        } else if self.all_expired(view) {
            0
        } else if view.sealed {
            self.ring.record(state.ring, view.segment, self.head_count(state.ring, view));
            // Read after `record`: a removed count that was recorded again must not also expire
            // here.
            self.count_unexpired(state.ring, view)
        } else {
            return Step::Prepare(state.word | self.seal);
        };
        Step::Commit(
            self.open_head(
                state.ring,
                view.present,
                earlier_count,
                cost.0.min(self.ring.max_count),
            ),
            (),
        )
    }

    /// Advances the head to the current segment, before a step that requires that.
    fn catch_up<T>(&self, state: State, view: View) -> Option<Step<T>> {
        (view.present != view.segment).then(|| match self.advance_head(state, view, Tokens::ZERO) {
            Step::Commit(word, ()) | Step::Invalidate(word, ()) | Step::Prepare(word) => {
                Step::Prepare(word)
            }
            Step::Keep(()) => Step::Prepare(state.word),
        })
    }

    /// A charge far past the limit. A segment's count saturates at a value that denies every call.
    #[cold]
    fn spend_saturating(&self, state: State, view: View, cost: Tokens) -> u64 {
        let headroom = self.ring.max_count.saturating_sub(self.head_count(state.ring, view));
        state.word + cost.0.min(headroom).min(self.seal - 1 - view.total)
    }
}

impl Rule for Sliding {
    #[inline]
    fn mask(&self) -> u64 {
        self.mask
    }

    #[inline]
    fn ring_len(&self) -> usize {
        self.ring.len as usize + usize::from(self.wide)
    }

    #[inline]
    fn position(&self, state: State, now: Timestamp) -> Position {
        Position(self.view(state, now).present)
    }

    #[inline(always)]
    fn check(&self, state: State, now: Timestamp, cost: Tokens) -> Outcome {
        self.decide(state.ring, self.view(state, now), now, cost)
    }

    #[inline(always)]
    fn admit(&self, state: State, now: Timestamp, cost: Tokens) -> Step<Outcome> {
        let view = self.view(state, now);
        match self.decide(state.ring, view, now, cost) {
            Ok(granted) if !cost.is_zero() && view.present == view.segment => {
                Step::Commit(state.word + cost.0, Ok(granted))
            }
            Ok(granted) if !cost.is_zero() => {
                self.advance_head(state, view, cost).map(|()| Ok(granted))
            }
            outcome => Step::Keep(outcome),
        }
    }

    #[inline]
    fn spend(&self, state: State, now: Timestamp, cost: Tokens) -> Step<()> {
        let view = self.view(state, now);
        if view.present != view.segment {
            self.advance_head(state, view, cost)
        } else if view.total.saturating_add(cost.0) <= self.ring.max_count {
            Step::Commit(state.word + cost.0, ())
        } else {
            Step::Commit(self.spend_saturating(state, view, cost), ())
        }
    }

    fn refund(&self, state: State, now: Timestamp, amount: Tokens) -> Step<()> {
        let view = self.view(state, now);
        if self.all_expired(view) {
            return Step::Keep(());
        }
        if let Some(step) = self.catch_up(state, view) {
            return step;
        }
        let amount = amount.0.min(view.total);
        // Only the head segment's count may be subtracted from the total, or new grants would get
        // old expiry times. Removing a count from the ring moves it to the head's segment.
        let missing = amount.saturating_sub(self.head_count(state.ring, view));
        self.ring.remove_counts(state.ring, self.segments_before(view.segment).rev(), missing);
        Step::Commit(state.word - amount, ())
    }

    fn undo(
        &self,
        state: State,
        now: Timestamp,
        receipt: &mut Receipt,
        amount: Tokens,
    ) -> Step<Tokens> {
        let view = self.view(state, now);
        if self.all_expired(view) || view.present.saturating_sub(receipt.due.0) > self.segments {
            return Step::Keep(amount);
        }
        if let Some(step) = self.catch_up(state, view) {
            return step;
        }
        let amount = match receipt.removed {
            None if receipt.due.0 >= view.segment => amount.0,
            None => self.ring.remove_counts(state.ring, [receipt.due.0], amount.0),
            // If the head has advanced, it may have recorded the removed count, and its own count
            // is then from later grants. Searching oldest first finds that count, or one that
            // expires sooner.
            Some(RemovedCount { count, head_segment }) => {
                self.ring.remove_counts(state.ring, head_segment..view.segment, count);
                count
            }
        };
        if receipt.due.0 < view.segment {
            receipt.removed = Some(RemovedCount { count: amount, head_segment: view.segment });
        }
        match amount.min(self.head_count(state.ring, view)) {
            0 => Step::Keep(Tokens::ZERO),
            head_count => Step::Commit(state.word - head_count, Tokens(head_count)),
        }
    }

    #[inline(always)]
    fn locate(&self, now: Timestamp) -> Position {
        Position(self.grid.index_at(now, 0))
    }

    #[inline(always)]
    fn recovered(&self, state: State, at: Position) -> bool {
        self.free_from(state) <= at.0
    }

    fn until_recovered(&self, state: State, now: Timestamp) -> Nanos {
        self.grid.until(self.free_from(state), now)
    }

    fn until_renewed(&self, at: Position, times: u64, now: Timestamp) -> Nanos {
        self.grid.until(at.0.saturating_add(times.saturating_mul(self.segments + 1)), now)
    }

    #[inline(always)]
    fn has_timestamp_after(&self, state: State, at: Position) -> bool {
        self.segment(state) > at.0
    }

    fn until_debt_free(&self, state: State, now: Timestamp) -> Nanos {
        let view = self.view(state, now);
        match self.count_used(state.ring, view).saturating_sub(self.limit) {
            Tokens::ZERO => Nanos::ZERO,
            excess => self.until_expiry(self.find_freeing_segment(state.ring, view, excess), now),
        }
    }

    #[inline(always)]
    fn spent(&self, state: State, at: Position) -> u64 {
        match state.word & (self.seal - 1) {
            // Avoids reading the rings during a flood of keys with one request each.
            total @ ..=1 => total,
            _ => self.count_used(state.ring, self.view(state, self.grid.start_of(at.0))).0,
        }
    }

    fn usage(&self, state: State, now: Timestamp, report: &mut dyn FnMut(Usage)) {
        let view = self.view(state, now);
        if self.all_expired(view) {
            return;
        }
        let mut counts = alloc::vec::Vec::new();
        let _ = self.ring.visit::<()>(
            state.ring,
            self.segments_before(view.segment),
            |segment, count| {
                counts.push((segment, count));
                ControlFlow::Continue(())
            },
        );
        if self.ring.is_overwritten(state.ring, self.segments_before(view.segment)) {
            // The head is stale by a whole ring. If nothing is reported, the migration retries.
            return;
        }
        // If the clock has stepped back, the usage keeps its later timestamp.
        let now = now.max(self.grid.start_of(view.present));
        let closed = counts.iter().map(|(_, count)| count).sum();
        counts.push((view.segment, view.total.saturating_sub(closed)));
        for (segment, amount) in counts {
            if view.present - segment <= self.segments {
                let at = now.min(Timestamp(self.grid.start_of(segment + 1).0.saturating_sub(1)));
                report(Usage { at, due: at, amount, per_token: 1 });
            }
        }
    }

    fn date(&self, usage: Usage, _now: Timestamp) -> Timestamp {
        usage.due
    }

    #[inline]
    fn start(&self, now: Timestamp, ring: &[AtomicU64]) -> u64 {
        self.open_head(ring, self.locate(now).0, 0, 0)
    }

    fn clear_ring(&self, state: State, horizon: Timestamp) {
        let segment = self.segment(state);
        if self.has_timestamp_after(state, self.locate(horizon)) {
            return erase(state.ring);
        }
        if state.word & self.seal != 0 {
            // A paused thread may be about to record this segment. This makes its write a no-op.
            self.ring.record(state.ring, segment, 0);
        }
        self.ring.clear(state.ring);
    }
}
