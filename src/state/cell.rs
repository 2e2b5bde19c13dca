//! The one CAS loop.

use core::hint::cold_path;

use super::backoff::{back_off, record_write};
use crate::algorithm::{FIRST_MARKER, Generation, State, Step};
use crate::sync::{AtomicU64, Ordering};
use crate::units::Timestamp;

/// The head of a limit whose usage has been migrated to a newer policy.
#[cfg(feature = "std")]
pub(crate) const MOVED: u64 = u64::MAX;

/// The generation counter leaves the top bit clear, which keeps the head below the markers.
pub(crate) const GENERATION_MASK: u64 = u64::MAX >> 1;

/// One limit's atomics.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cell<'a> {
    pub head: &'a AtomicU64,
    pub ring: &'a [AtomicU64],
    /// The bits of the head that the rule uses. The bits above them are the generation counter.
    pub mask: u64,
}

impl<'a> Cell<'a> {
    #[inline(always)]
    pub fn load(&self) -> u64 {
        // Acquire: a head publishes the ring entries and slot tag that were written before it.
        self.head.load(Ordering::Acquire)
    }

    /// The state in a head, unless the head is a marker.
    #[inline(always)]
    pub fn state(&self, head: u64) -> Option<State<'a>> {
        (head < FIRST_MARKER).then_some(self.open_state(head))
    }

    /// The state in a head that is known to be no marker.
    #[inline(always)]
    pub fn open_state(&self, head: u64) -> State<'a> {
        // The address tells a table's slots apart.
        let address = core::ptr::from_ref(self.head).addr() as u64;
        let generation = Generation(address.wrapping_add(head & !self.mask));
        State { word: head & self.mask, ring: self.ring, generation }
    }

    /// The head that a commit of `word` on `state` writes.
    #[cfg(feature = "std")]
    #[inline(always)]
    pub fn head_with(&self, state: State, word: u64) -> u64 {
        state.generation.0.wrapping_sub(self.open_state(0).generation.0) | word
    }

    /// Whether the head is still open, and in the generation that `head` was.
    #[cfg(feature = "std")]
    #[inline(always)]
    pub fn has_same_owner(&self, head: u64) -> bool {
        (self.load() ^ head) & !self.mask == 0
    }

    /// As `update`, with one clock reading and on a cell that cannot change owner unnoticed by `step`.
    #[cfg(feature = "std")]
    #[inline(always)]
    pub fn update_at<T>(
        &self,
        head: u64,
        now: Timestamp,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        self.update(head, || now, || true, &mut step)
    }

    #[inline(always)]
    pub fn replace(&self, head: u64, with: u64) -> Result<u64, u64> {
        // Release publishes what was prepared for the new head; Acquire is as in `load`.
        self.head.compare_exchange(head, with, Ordering::AcqRel, Ordering::Acquire)
    }

    /// Runs `step` once on `head`, and tries to write the word that it requests.
    ///
    /// A grant is valid with a stale time, since that only shows fewer tokens. A denial needs a
    /// time that `is_fresh`: read after the head, and so no earlier than the state's.
    #[inline(always)]
    pub fn attempt<T>(
        &self,
        head: u64,
        now: Timestamp,
        is_fresh: bool,
        step: &mut impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Attempt<T> {
        let Some(state) = self.state(head) else { return Attempt::Closed };
        let generation_bits = head & !self.mask;
        let write = |word, generation_bits| {
            debug_assert!(
                word & self.mask == word && word < FIRST_MARKER,
                "not a state: {word:#x}"
            );
            self.replace(head, word | generation_bits)
        };
        let lost = |latest| Attempt::Again(Retry::Lost(latest));
        match step(state, now) {
            Step::Commit(word, result) => {
                write(word, generation_bits).map_or_else(lost, |_| Attempt::Wrote(result))
            }
            Step::Invalidate(word, result) => {
                let next = generation_bits.wrapping_add(self.mask).wrapping_add(1)
                    & GENERATION_MASK
                    & !self.mask;
                write(word, next).map_or_else(lost, |_| Attempt::Wrote(result))
            }
            Step::Prepare(word) => write(word, generation_bits)
                .map_or_else(lost, |_| Attempt::Again(Retry::From(word | generation_bits))),
            Step::Keep(_) if !is_fresh => Attempt::Again(Retry::Stale(head)),
            // A ring is read after its head, and is valid only if that head is unchanged.
            Step::Keep(result) => match if self.ring.is_empty() { head } else { self.load() } {
                latest if latest == head => Attempt::Kept(result),
                latest => Attempt::Again(Retry::Stale(latest)),
            },
        }
    }

    /// Runs `step` until its word is written or it keeps the word, starting from `head`.
    ///
    /// Returns `None` if the head becomes a marker, or if it changes and `still_ours` is then
    /// false.
    #[inline(always)]
    pub fn update<T>(
        &self,
        head: u64,
        clock: impl Fn() -> Timestamp,
        still_ours: impl Fn() -> bool,
        step: &mut impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        self.resume(Retry::From(head), clock(), clock, still_ours, step)
    }

    /// As `update`, after a first attempt at `now` has ended in `retry`.
    #[inline(always)]
    pub fn resume<T>(
        &self,
        mut retry: Retry,
        mut now: Timestamp,
        clock: impl Fn() -> Timestamp,
        still_ours: impl Fn() -> bool,
        step: &mut impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        let mut is_fresh = true;
        loop {
            let head = match retry {
                Retry::From(head) => head,
                Retry::Lost(latest) => {
                    let head = if back_off(self.head, now) { self.load() } else { latest };
                    is_fresh = false;
                    still_ours().then_some(head)?
                }
                Retry::Stale(latest) => {
                    cold_path();
                    still_ours().then_some(())?;
                    (now, is_fresh) = (clock(), true);
                    latest
                }
            };
            retry = match self.attempt(head, now, is_fresh, step) {
                Attempt::Kept(result) => return Some(result),
                Attempt::Wrote(result) => {
                    record_write(self.head, now);
                    return Some(result);
                }
                Attempt::Closed => return None,
                Attempt::Again(retry) => retry,
            };
        }
    }
}

/// How one attempt ended.
pub(crate) enum Attempt<T> {
    Wrote(T),
    Kept(T),
    Again(Retry),
    /// The head is a marker.
    Closed,
}

#[cfg(feature = "std")]
impl<T> Attempt<T> {
    #[inline(always)]
    pub fn result(self) -> Option<T> {
        match self {
            Self::Wrote(result) | Self::Kept(result) => Some(result),
            Self::Again(_) | Self::Closed => None,
        }
    }
}

/// Why another attempt is needed, with the head to continue from.
#[derive(Clone, Copy)]
pub(crate) enum Retry {
    /// The step has more to do, and nothing has raced it.
    From(u64),
    /// Another thread wrote first.
    Lost(u64),
    /// The step requested no write, but its inputs may be stale.
    Stale(u64),
}
