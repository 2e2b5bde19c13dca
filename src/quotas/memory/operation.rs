//! What a request does to one limit.

use super::plan::CompiledLimit;
use crate::algorithm::{ReserveMode, ReserveRequest, Rule, State, Step};
use crate::outcome::Outcome;
use crate::units::{Nanos, Timestamp, Tokens};

/// How far a request is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Charge nothing, and ban nobody.
    Peek,
    /// Charge if it fits, and otherwise apply the plan's ban.
    Take,
    /// As `Take`, for a caller who will wait: no ban, and a leaky bucket spaces callers out. It may
    /// date the grant as early as this, so that a late timer does not lower the rate.
    Wait { since: Timestamp },
}

impl Operation {
    /// For a caller who would wait, and has not yet.
    pub const WAIT: Self = Self::Wait { since: Timestamp::NEVER };
}

impl CompiledLimit {
    /// Whether `cost` takes the rule's plain admission: it is not zero, and is not a shaped wait.
    #[inline(always)]
    pub fn is_plain(&self, cost: Tokens, operation: Operation) -> bool {
        !(cost.is_zero() || matches!(operation, Operation::Wait { .. }) && self.rule.shapes())
    }

    /// The step of a cost that is not plain. It only reads.
    #[inline(never)]
    pub fn special_step(
        &self,
        state: State,
        now: Timestamp,
        cost: Tokens,
        operation: Operation,
    ) -> Step<Outcome> {
        match operation {
            Operation::Wait { since } if !cost.is_zero() => {
                self.shape(state, (since.min(now), now), cost)
            }
            _ => Step::Keep(self.check_debt(state, now)),
        }
    }

    /// A cost of zero is charged afterwards, so it has to wait for earlier debt.
    fn check_debt(&self, state: State, now: Timestamp) -> Outcome {
        let granted = self.rule.check(state, now, Tokens::ZERO)?;
        match self.rule.until_debt_free(state, now) {
            Nanos::ZERO => Ok(granted),
            wait => Err(granted.status.deny(wait)),
        }
    }

    /// Admits the caller if its turn came between `since` and `now`.
    fn shape(
        &self,
        state: State,
        (since, now): (Timestamp, Timestamp),
        cost: Tokens,
    ) -> Step<Outcome> {
        let (max_wait, mode) = (now.since(since), ReserveMode::Shaped { lead: Nanos::ZERO });
        let step = self.rule.reserve(state, since, ReserveRequest { cost, max_wait, mode });
        step.map(|reserved| match reserved {
            Ok(scheduled) => Ok(scheduled.granted),
            Err(denied) if denied.wait == Nanos::NEVER => Err(denied),
            Err(denied) => {
                Err(denied.status.deny(denied.wait.saturating_sub(max_wait).max(Nanos(1))))
            }
        })
    }

    /// What charging `cost` would come to. It only reads.
    pub fn check(
        &self,
        state: State,
        now: Timestamp,
        cost: Tokens,
        operation: Operation,
    ) -> Outcome {
        if self.is_plain(cost, operation) {
            return self.rule.check(state, now, cost);
        }
        match self.special_step(state, now, cost, operation) {
            Step::Keep(outcome) | Step::Commit(_, outcome) => outcome,
            Step::Invalidate(..) | Step::Prepare(_) => {
                unreachable!("a bucket reserves in one step")
            }
        }
    }
}
