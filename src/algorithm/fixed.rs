//! The fixed window. The word is `[ window | count ]`.

use super::windows::Windows;
use super::{
    COMPACT_BITS, Epoch, FIRST_MARKER, OVERCHARGE_BITS, PREFERRED_BITS, Position, Receipt, Rule,
    State, Step, Usage,
};
use crate::error::ConfigError;
use crate::outcome::{Granted, Outcome, Status};
use crate::policy::FixedWindow;
use crate::units::{Nanos, Timestamp, Tokens};

#[derive(Clone, Debug)]
pub(crate) struct Fixed {
    limit: Tokens,
    count_bits: u32,
    max_count: u64,
    mask: u64,
    windows: Windows,
    defers_debt: bool,
}

/// A word decoded at one time.
#[derive(Clone, Copy)]
struct View {
    /// The clock's window, but never one before the word's.
    window: u64,
    count: Tokens,
}

impl Fixed {
    pub(crate) fn new(policy: FixedWindow, epoch: Epoch) -> Result<Self, ConfigError> {
        let (rate, period) = (policy.rate, policy.rate.checked_window()?);
        let windows = Windows::new(policy, period, epoch);
        let (limit, last) = (rate.amount(), windows.last());
        let Some((count_bits, mask)) = Self::choose_layout(limit, last) else {
            let fits = |limit| Self::choose_layout(limit, last).is_some();
            let reason = "what 64 bits hold at this period";
            return Err(ConfigError::beyond("the amount", limit, fits, reason));
        };
        let max_count = (1 << count_bits) - 1;
        Ok(Self {
            limit: Tokens(limit),
            count_bits,
            max_count,
            mask,
            windows,
            defers_debt: epoch.defers_debt,
        })
    }

    /// The count's bits and the word's mask, if `limit` fits beside window numbers up to `last`.
    fn choose_layout(limit: u64, last: u64) -> Option<(u32, u64)> {
        let beside_window = |word_bits: u32| word_bits.saturating_sub(last.bit_width());
        let count_bits = (limit.bit_width() + OVERCHARGE_BITS)
            .clamp(beside_window(COMPACT_BITS), beside_window(PREFERRED_BITS))
            .max(limit.bit_width());
        let max_word = u64::try_from((u128::from(last + 1) << count_bits) - 1).ok()?;
        (max_word < FIRST_MARKER).then(|| (count_bits, u64::MAX >> max_word.leading_zeros()))
    }

    #[inline(always)]
    fn view(&self, word: u64, now: Timestamp) -> View {
        let stored = word >> self.count_bits;
        let window = self.windows.index_at(now, stored);
        View { window, count: Tokens(if window == stored { word & self.max_count } else { 0 }) }
    }

    /// The index of the first window in which the state has no usage.
    #[inline(always)]
    fn free_from(&self, state: State) -> u64 {
        (state.word >> self.count_bits) + u64::from(state.word & self.max_count > 0)
    }

    #[inline(always)]
    fn pack(&self, window: u64, count: Tokens) -> u64 {
        debug_assert!(window <= self.windows.last(), "the index must not pass the last window");
        (window << self.count_bits) | count.0.min(self.max_count)
    }
}

impl Rule for Fixed {
    #[inline]
    fn mask(&self) -> u64 {
        self.mask
    }

    #[inline]
    fn position(&self, state: State, now: Timestamp) -> Position {
        Position(self.view(state.word, now).window)
    }

    #[inline(always)]
    fn check(&self, state: State, now: Timestamp, cost: Tokens) -> Outcome {
        let View { window, count } = self.view(state.word, now);
        let free = self.limit.saturating_sub(count);
        let until_boundary = self.windows.until(window + 1, now);
        let status = |free| {
            Status::new(
                self.limit,
                free,
                if free == self.limit { Nanos::ZERO } else { until_boundary },
            )
        };
        match free.checked_sub(cost) {
            Some(left) => Ok(Granted { status: status(left) }),
            None if cost > self.limit => Err(status(free).too_large()),
            None => Err(status(free).deny(until_boundary)),
        }
    }

    #[inline(always)]
    fn spend(&self, state: State, now: Timestamp, cost: Tokens) -> Step<()> {
        let View { window, count } = self.view(state.word, now);
        Step::Commit(self.pack(window, count.saturating_add(cost)), ())
    }

    #[inline]
    fn refund(&self, state: State, now: Timestamp, amount: Tokens) -> Step<()> {
        match self.view(state.word, now) {
            View { count: Tokens::ZERO, .. } => Step::Keep(()),
            View { window, count } => {
                Step::Commit(self.pack(window, count.saturating_sub(amount)), ())
            }
        }
    }

    fn undo(
        &self,
        state: State,
        now: Timestamp,
        receipt: &mut Receipt,
        amount: Tokens,
    ) -> Step<Tokens> {
        if self.position(state, now) == receipt.due {
            self.refund(state, now, amount).map(|()| amount)
        } else {
            // The reservation expired with its window, and the current count belongs to other
            // callers.
            Step::Keep(amount)
        }
    }

    #[inline(always)]
    fn locate(&self, now: Timestamp) -> Position {
        Position(self.windows.locate(now))
    }

    #[inline(always)]
    fn recovered(&self, state: State, at: Position) -> bool {
        self.free_from(state) <= at.0
    }

    fn until_recovered(&self, state: State, now: Timestamp) -> Nanos {
        self.windows.until(self.free_from(state), now)
    }

    fn until_renewed(&self, at: Position, times: u64, now: Timestamp) -> Nanos {
        self.windows.until(at.0.saturating_add(times).min(self.windows.last() + 1), now)
    }

    #[inline(always)]
    fn has_timestamp_after(&self, state: State, at: Position) -> bool {
        state.word >> self.count_bits > at.0
    }

    fn until_debt_free(&self, state: State, now: Timestamp) -> Nanos {
        let View { window, count } = self.view(state.word, now);
        if count > self.limit { self.windows.until(window + 1, now) } else { Nanos::ZERO }
    }

    #[inline(always)]
    fn spent(&self, state: State, at: Position) -> u64 {
        if self.recovered(state, at) { 0 } else { state.word & self.max_count }
    }

    fn window(&self, now: Timestamp) -> Option<(Timestamp, Timestamp)> {
        let window = self.locate(now).0;
        Some((self.windows.start_of(window), self.windows.start_of(window + 1)))
    }

    /// Usage that still counted under the old policy counts in the current window. Debt counts in
    /// the window in which it is due or, with `defers_debt`, in the first that starts after that.
    fn date(&self, usage: Usage, now: Timestamp) -> Timestamp {
        let window = self.windows.locate(usage.due);
        let is_mid_window = usage.due > now.max(self.windows.start_of(window));
        if self.defers_debt && is_mid_window && window < self.windows.last() {
            return self.windows.start_of(window + 1);
        }
        usage.due.max(now)
    }

    /// Deferred debt is repaid by the end of its window. A count above the limit would be charged
    /// again at the next change to a bucket.
    fn import_usage(&self, state: State, now: Timestamp, usage: Usage) -> Step<()> {
        let max_count =
            if self.defers_debt && usage.due > usage.at { self.limit } else { Tokens::MAX };
        self.spend(state, now, Tokens(usage.amount.div_ceil(usage.per_token)).min(max_count))
    }

    fn usage(&self, state: State, now: Timestamp, report: &mut dyn FnMut(Usage)) {
        let View { window, count } = self.view(state.word, now);
        // If the clock has stepped back, the usage keeps its later timestamp.
        let at = now.max(self.windows.start_of(window));
        report(Usage { at, due: at, amount: count.0, per_token: 1 });
    }
}
