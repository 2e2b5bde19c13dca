//! The steps that take usage out of a limit, for every store.

use crate::algorithm::{MAX_STEP_BACK, Rule, State, Step};
use crate::units::{Timestamp, Tokens};
#[cfg(feature = "std")]
use crate::{algorithm::Receipt, outcome::Status, units::Nanos};

/// Refunds `amount` without a receipt.
#[inline(always)]
pub(crate) fn refund_step(
    rule: &impl Rule,
    state: State,
    now: Timestamp,
    amount: Tokens,
) -> Step<()> {
    match rule.refund(state, now, amount) {
        // With tokens free again, the refund may have come out of any receipt. If that were undone
        // as well, it would be refunded out of later callers' usage.
        Step::Commit(word, ()) if !rule.available(State { word, ..state }, now).is_zero() => {
            Step::Invalidate(word, ())
        }
        step => step,
    }
}

/// The step of a reset that comes before refunding everything. A refund keeps a state's timestamp,
/// and so would leave it waiting for a clock that was fast.
#[inline]
pub(crate) fn clear_future_state(rule: &impl Rule, state: State, now: Timestamp) -> Step<()> {
    let horizon = now.after(MAX_STEP_BACK);
    if !rule.has_timestamp_after(state, rule.locate(horizon)) {
        return Step::Keep(());
    }
    rule.clear_ring(state, horizon);
    Step::Invalidate(rule.start(now, state.ring), ())
}

/// How a limit's usage expires after a charge, under the policy of that time.
#[cfg(feature = "std")]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Expiry {
    /// A bucket's level, rounded up, which leaks evenly. Zero for a window, whose usage expires at once.
    pub level: Tokens,
    pub full_after: Nanos,
}

#[cfg(feature = "std")]
impl Expiry {
    /// For a grant that reported `status`.
    #[inline(always)]
    pub fn new(status: Status, is_window: bool) -> Self {
        let level = if is_window { Tokens::ZERO } else { status.limit - status.remaining };
        Self { level, full_after: status.full_after }
    }

    /// The minimum of `cost` that still counts after `age`. It may have been the first to leak.
    fn compute_remainder(self, cost: Tokens, age: Nanos) -> Tokens {
        match self.full_after {
            Nanos::NEVER => cost,
            full_after if age >= full_after => Tokens::ZERO,
            Nanos(full_after) => {
                let leaked =
                    (u128::from(self.level.0) * u128::from(age.0)).div_ceil(full_after.into());
                cost.saturating_sub(Tokens(leaked as u64))
            }
        }
    }

    /// Undoes up to `amount` of a charge that was made at `charged_at`, and that one change of
    /// policy has since migrated to `rule` as plain usage. `now` is no earlier than that change.
    pub fn undo_migrated(
        self,
        (rule, state): (&impl Rule, State),
        (charged_at, now): (Timestamp, Timestamp),
        receipt: &mut Receipt,
        amount: Tokens,
    ) -> Step<Tokens> {
        // What had expired was not migrated, and other callers may have used that capacity since.
        match amount.min(self.compute_remainder(receipt.cost, now.since(charged_at))) {
            Tokens::ZERO => Step::Keep(Tokens::ZERO),
            amount => {
                receipt.due = rule.position(State { word: 0, ..state }, charged_at);
                receipt.word = 0;
                rule.undo(state, now, receipt, amount)
            }
        }
    }
}
