//! The store of a limiter without keys.

use alloc::boxed::Box;

use crossbeam_utils::CachePadded;

use super::{ActivePolicy, Call, Store};
use crate::algorithm::{Rule, State, Step};
use crate::clock::Clock;
use crate::state::backoff::record_write;
use crate::state::cell::{Attempt, Cell, Retry};
use crate::sync::AtomicU64;
use crate::units::{Timestamp, Tokens};

#[derive(Debug)]
pub(crate) struct Single<R> {
    /// Padded, so that writes to it do not evict the policy from other cores.
    head: CachePadded<AtomicU64>,
    ring: Box<[AtomicU64]>,
    active: ActivePolicy<R>,
}

impl<R: Rule> Single<R> {
    /// A store that holds the policy's initial tokens.
    pub(crate) fn new(active: ActivePolicy<R>) -> Self {
        let store = Self::unused(active);
        let ActivePolicy { rule, policy, since, .. } = &store.active;
        let missing = Tokens(policy.limit() - policy.initial());
        let cell = store.cell();
        cell.update(cell.load(), || *since, || true, &mut |state, now| {
            rule.admit(state, now, missing)
        });
        store
    }

    fn unused(active: ActivePolicy<R>) -> Self {
        let ring = (0..active.rule.ring_len()).map(|_| AtomicU64::new(0)).collect();
        Self { head: CachePadded::new(AtomicU64::new(0)), ring, active }
    }

    /// Out of line, so that the first attempt has the registers to itself.
    #[cold]
    #[inline(never)]
    fn resume<T>(
        &self,
        retry: Retry,
        now: Timestamp,
        clock: &impl Clock,
        at: Option<Timestamp>,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        self.cell().resume(retry, now, || at.unwrap_or_else(|| clock.now()), || true, &mut step)
    }

    #[inline(always)]
    fn cell(&self) -> Cell<'_> {
        // The rule's length is a constant zero for most rules, which removes the ring code.
        let ring = if self.active.rule.ring_len() == 0 { &[] } else { &*self.ring };
        Cell { head: &self.head, ring, mask: self.active.rule.mask() }
    }
}

impl<R: Rule> Store for Single<R> {
    type Rule = R;

    #[cfg(feature = "std")]
    const IS_SMALL: bool = true;

    #[inline(always)]
    fn active(&self) -> &ActivePolicy<R> {
        &self.active
    }

    #[inline(always)]
    fn read<T>(
        &self,
        call: Call<Self, impl Clock>,
        inspect: impl FnOnce(State, Timestamp) -> T,
    ) -> Option<T> {
        let cell = self.cell();
        Some(inspect(cell.state(cell.load())?, call.now()))
    }

    #[inline(always)]
    #[allow(clippy::needless_question_mark, reason = "it keeps the usual result out of memory")]
    fn update<T>(
        &self,
        call: Call<Self, impl Clock>,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        let cell = self.cell();
        let (head, now) = (cell.load(), call.now());
        match cell.attempt(head, now, true, &mut step) {
            Attempt::Wrote(result) => {
                record_write(cell.head, now);
                Some(result)
            }
            Attempt::Kept(result) => Some(result),
            Attempt::Closed => None,
            Attempt::Again(retry) => Some(self.resume(retry, now, call.clock, call.at, step)?),
        }
    }

    #[cfg(feature = "std")]
    #[inline(always)]
    fn update_once<T>(
        &self,
        call: Call<Self, impl Clock>,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        let cell = self.cell();
        cell.attempt(cell.load(), call.now(), true, &mut step).result()
    }

    #[cfg(feature = "std")]
    fn successor(&self, active: ActivePolicy<R>) -> Result<Self, crate::error::ConfigError> {
        Ok(Self::unused(active))
    }

    #[cfg(feature = "std")]
    fn migrate(&self, successor: &Self, clock: &impl Clock) {
        let (cell, to) = (self.cell(), (&successor.active.rule, successor.cell()));
        super::migration::migrate(&self.active.rule, cell, &to, clock);
    }
}
