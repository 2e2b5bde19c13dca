//! The arithmetic of the token bucket, the leaky bucket and the funnel.
//!
//! Spending raises the level, which falls by one unit per unit of time. So a state reduces to
//! `empty_at`, the time at which the level reaches 0.

mod layout;
mod timeline;

use core::hint::cold_path;

use self::layout::Layout;
use self::timeline::{Timeline, Units};
use super::{
    Ahead, Epoch, MAX_STEP_BACK, Position, Receipt, ReserveMode, ReserveRequest, Rule, Scheduled,
    State, Step, Usage,
};
use crate::error::ConfigError;
use crate::outcome::{Denied, Granted, Outcome, Reason, Status};
use crate::policy::AnyPolicy;
use crate::units::{Nanos, Timestamp, Tokens};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket {
    limit: Tokens,
    layout: Layout,
    timeline: Timeline,
    shapes: bool,
}

/// A word decoded at one time, in units.
#[derive(Clone, Copy)]
struct View {
    /// The later of the clock and the stamp, so that a stale reading does not raise the level.
    present: Units,
    /// When the level reaches 0; never before `present`.
    empty_at: Units,
}

impl View {
    #[inline(always)]
    fn level(self) -> Units {
        debug_assert!(self.present <= self.empty_at);
        self.empty_at - self.present
    }

    #[inline(always)]
    fn add_units(self, units: Units) -> Self {
        Self { empty_at: self.empty_at.saturating_add(units), ..self }
    }
}

/// When reserved tokens may be used.
#[derive(Clone, Copy)]
struct Schedule {
    due: Units,
    wait: Nanos,
}

impl Bucket {
    pub(crate) fn new(policy: AnyPolicy, epoch: Epoch) -> Result<Self, ConfigError> {
        let (rate, limit) = (policy.rate(), policy.limit());
        let period = rate.checked_period()?;
        let setting = policy.limit_name();
        if limit == 0 && rate.amount() > 0 {
            return Err(ConfigError::below(
                setting,
                limit,
                1u8,
                "otherwise every request is denied",
            ));
        }
        if policy.initial() > limit {
            return Err(ConfigError::above("initial", policy.initial(), limit, "the burst"));
        }
        let (start, lifetime) = epoch.time_range(rate, period);
        let layout = Layout::choose(rate, period, lifetime, limit).ok_or_else(|| {
            let fits = |limit| Layout::choose(rate, period, lifetime, limit).is_some();
            ConfigError::beyond(setting, limit, fits, "what 64 bits hold exactly at this rate")
        })?;
        let per_period = u128::from(rate.amount()) * u128::from(layout.units_per_token.get());
        let timeline = Timeline::new(start, per_period, period, layout.horizon);
        Ok(Self { limit: Tokens(limit), layout, timeline, shapes: policy.shapes() })
    }

    #[cfg(feature = "std")]
    pub(crate) fn units_per_token(&self) -> u64 {
        self.layout.units_per_token.get()
    }

    #[inline(always)]
    fn units(&self, tokens: Tokens) -> Units {
        Units(tokens.0.saturating_mul(self.layout.units_per_token.get()))
    }

    #[inline(always)]
    fn empty_at(&self, word: u64) -> Units {
        self.layout.stamp(word) + self.layout.level(word)
    }

    #[inline(always)]
    fn view_from(&self, word: u64, present: Units) -> View {
        View { present, empty_at: self.empty_at(word).max(present) }
    }

    /// Sufficient to admit or deny: debt moves the stamp into the future, but the level at that
    /// stamp is at least the capacity.
    #[inline(always)]
    fn view(&self, word: u64, now: Timestamp) -> View {
        let mut present = self.timeline.units_at(now);
        if present < self.layout.stamp(word) {
            cold_path();
            present = self.layout.stamp(word);
        }
        self.view_from(word, present)
    }

    /// Includes debt in the level, by ignoring a stamp that debt has moved forward.
    #[inline(always)]
    fn view_with_debt(&self, word: u64, now: Timestamp) -> View {
        let mut present = self.timeline.units_at(now);
        if self.is_stamped_after(word, present) {
            cold_path();
            present = self.layout.stamp(word);
        }
        self.view_from(word, present)
    }

    /// Whether the word was written at a clock reading after `instant`. The stamp of a word in debt
    /// is not a clock reading.
    #[inline(always)]
    fn is_stamped_after(&self, word: u64, instant: Units) -> bool {
        self.layout.stamp(word) > instant && self.layout.level(word) < self.layout.debt_level
    }

    /// Any excess over `debt_level` is stored by moving the stamp forward, up to `horizon`.
    #[inline]
    fn pack(&self, view: View) -> u64 {
        let Layout { debt_level, horizon, .. } = self.layout;
        let empty_at = view.empty_at.min(horizon + debt_level);
        self.layout.pack(view.present.max(empty_at.saturating_sub(debt_level)), empty_at)
    }

    #[inline(always)]
    fn until(&self, unit: Units, view: View, now: Timestamp) -> Nanos {
        if unit <= view.present { Nanos::ZERO } else { self.timeline.until(unit, now) }
    }

    #[inline(always)]
    fn status(&self, view: View, now: Timestamp) -> Status {
        let remaining = Tokens(
            self.layout.capacity.saturating_sub(view.level()).0 / self.layout.units_per_token,
        );
        Status::new(self.limit, remaining, self.until(view.empty_at, view, now))
    }

    /// The view once `cost` is spent, if it fits.
    #[inline(always)]
    fn try_spend(&self, view: View, now: Timestamp, cost: Tokens) -> Result<View, Denied> {
        if cost > self.limit {
            return Err(self.status(view, now).too_large());
        }
        let units = Units(cost.0 * self.layout.units_per_token.get());
        let max_level = self.layout.capacity - units;
        if cost.is_zero() || view.level() <= max_level {
            Ok(View { empty_at: view.empty_at + units, ..view })
        } else {
            Err(self.status(view, now).deny(self.timeline.until(view.empty_at - max_level, now)))
        }
    }

    /// When the most recently spent `cost` is due. If `shaped`, that is when all earlier tokens
    /// have drained; otherwise, when the level has fallen to the capacity.
    #[inline]
    fn compute_due(&self, view: View, cost: Tokens, shaped: bool) -> Units {
        view.empty_at.saturating_sub(if shaped { self.units(cost) } else { self.layout.capacity })
    }

    /// When `cost` is due behind `ahead` queued tokens. Only a shaper has a `lead`.
    #[inline]
    fn schedule(
        &self,
        view: View,
        now: Timestamp,
        cost: Tokens,
        ahead: Tokens,
        lead: Option<Units>,
    ) -> Result<Schedule, Denied> {
        let shaped = lead.is_some();
        let with_queued = view.add_units(self.units(ahead));
        if shaped || cost > self.limit {
            // A shaper's level is the length of its queue.
            self.try_spend(with_queued, now, cost).map_err(|denied| match denied.wait {
                Nanos::NEVER => denied,
                _ => denied.because(Reason::QueueFull),
            })?;
        }
        let due = self.compute_due(with_queued.add_units(self.units(cost)), cost, shaped);
        let due = due.saturating_sub(lead.unwrap_or_default()).max(view.present);
        match if cost.is_zero() { Nanos::ZERO } else { self.until(due, view, now) } {
            Nanos::NEVER => Err(self.status(view, now).deny(Nanos::NEVER)),
            wait => Ok(Schedule { due, wait }),
        }
    }

    /// How early a shaper releases `cost`, so that the level stays above 0 for `lead` after the
    /// release. Time spent at level 0 would reduce the throughput. Half of the capacity stays free
    /// for waiters.
    #[inline]
    fn compute_lead(&self, lead: Nanos, cost: Tokens) -> Units {
        let max_lead = Units(self.layout.capacity.0 / 2);
        self.timeline.units_in(lead).min(max_lead).saturating_sub(self.units(cost))
    }

    fn drain(&self, view: View, units: Units) -> u64 {
        self.pack(View { empty_at: view.empty_at - units.min(view.level()), ..view })
    }
}

impl Rule for Bucket {
    #[inline]
    fn mask(&self) -> u64 {
        self.layout.mask
    }

    #[inline]
    fn shapes(&self) -> bool {
        self.shapes
    }

    #[inline(always)]
    fn position(&self, state: State, now: Timestamp) -> Position {
        Position(self.view_with_debt(state.word, now).present.0)
    }

    #[inline(always)]
    fn check(&self, state: State, now: Timestamp, cost: Tokens) -> Outcome {
        let after = self.try_spend(self.view(state.word, now), now, cost)?;
        Ok(Granted { status: self.status(after, now) })
    }

    #[inline(always)]
    fn admit(&self, state: State, now: Timestamp, cost: Tokens) -> Step<Outcome> {
        match self.try_spend(self.view(state.word, now), now, cost) {
            Ok(after) if !cost.is_zero() => Step::Commit(
                self.layout.pack(after.present, after.empty_at),
                Ok(Granted { status: self.status(after, now) }),
            ),
            other => Step::Keep(other.map(|view| Granted { status: self.status(view, now) })),
        }
    }

    #[inline]
    fn spend(&self, state: State, now: Timestamp, cost: Tokens) -> Step<()> {
        Step::Commit(self.pack(self.view(state.word, now).add_units(self.units(cost))), ())
    }

    #[inline]
    fn refund(&self, state: State, now: Timestamp, amount: Tokens) -> Step<()> {
        let view = self.view_with_debt(state.word, now);
        if view.level().is_zero() {
            return Step::Keep(());
        }
        Step::Commit(self.drain(view, self.units(amount)), ())
    }

    fn undo(
        &self,
        state: State,
        now: Timestamp,
        receipt: &mut Receipt,
        amount: Tokens,
    ) -> Step<Tokens> {
        let view = self.view_with_debt(state.word, now);
        // Once due, a reservation can drain, and later spending can then bring `empty_at` to a
        // value below the receipt's. So `empty_at` identifies the last reservation only before
        // that.
        let due = Units(receipt.due.0);
        let is_ahead = due > view.present;
        let is_last = state.word == receipt.word
            || is_ahead && self.empty_at(state.word) <= self.empty_at(receipt.word);
        let refundable = if is_last {
            Units::MAX
        } else if is_ahead {
            // Later reservations keep their due times, so this one's interval cannot be reused.
            Units::ZERO
        } else {
            // Refund only the part that could not have drained by the last write of another caller.
            // The rest may have been replaced by that caller's tokens.
            let last_write =
                view.present.min(self.layout.stamp(state.word) + self.layout.rounding());
            let last_other_write = match receipt.debt_is_charged {
                true => last_write,
                false => last_write.max(self.compute_due(view, Tokens::ZERO, false)),
            };
            due.saturating_add(self.units(receipt.cost)).saturating_sub(last_other_write)
        };
        let units = self.units(amount).min(refundable);
        let tokens = if units >= view.level() {
            amount
        } else {
            Tokens(units.0.div_ceil(self.layout.units_per_token.get()))
        };
        if units.min(view.level()).is_zero() {
            return Step::Keep(tokens);
        }
        Step::Commit(self.drain(view, units), tokens)
    }

    #[inline(always)]
    fn locate(&self, now: Timestamp) -> Position {
        Position(self.timeline.units_at(now).0)
    }

    #[inline(always)]
    fn recovered(&self, state: State, at: Position) -> bool {
        self.empty_at(state.word) <= Units(at.0)
    }

    fn until_recovered(&self, state: State, now: Timestamp) -> Nanos {
        self.timeline.until(self.empty_at(state.word), now)
    }

    #[inline(always)]
    fn has_timestamp_after(&self, state: State, at: Position) -> bool {
        self.is_stamped_after(state.word, Units(at.0))
    }

    /// Only the level identifies debt here. At a time before its stamp, which is rounded down, a
    /// bucket that is merely exhausted would appear to be in debt.
    #[inline]
    fn has_future_timestamp(&self, state: State, now: Timestamp) -> bool {
        self.has_timestamp_after(state, self.locate(now.after(MAX_STEP_BACK)))
    }

    fn until_debt_free(&self, state: State, now: Timestamp) -> Nanos {
        let view = self.view_with_debt(state.word, now);
        self.until(view.empty_at.saturating_sub(self.layout.capacity), view, now)
    }

    #[inline(always)]
    fn spent(&self, state: State, at: Position) -> u64 {
        let is_debt = self.layout.level(state.word) >= self.layout.debt_level;
        let present =
            Units(at.0).max(if is_debt { Units::ZERO } else { self.layout.stamp(state.word) });
        self.empty_at(state.word).saturating_sub(present).0
    }

    fn usage(&self, state: State, now: Timestamp, report: &mut dyn FnMut(Usage)) {
        let view = self.view_with_debt(state.word, now);
        // If the clock has stepped back, the usage keeps its later timestamp.
        let at = now.after(self.timeline.until(view.present, now));
        let due = match self.until(self.compute_due(view, Tokens::ZERO, false), view, now) {
            // Debt that never refills came from `charge`, not from a reservation.
            Nanos::NEVER => at,
            wait => at.max(now.after(wait)),
        };
        report(Usage {
            at,
            due,
            amount: view.level().0,
            per_token: self.layout.units_per_token.get(),
        });
    }

    fn date(&self, usage: Usage, _now: Timestamp) -> Timestamp {
        usage.at
    }

    fn import_usage(&self, state: State, now: Timestamp, usage: Usage) -> Step<()> {
        let units = (u128::from(usage.amount) * u128::from(self.layout.units_per_token.get()))
            .div_ceil(usage.per_token.into());
        let units = u64::try_from(units).map_or(Units::MAX, Units);
        Step::Commit(self.pack(self.view(state.word, now).add_units(units)), ())
    }

    fn estimate_wait(
        &self,
        state: State,
        now: Timestamp,
        cost: Tokens,
        ahead: Ahead,
    ) -> Result<Nanos, Denied> {
        let view = self.view_with_debt(state.word, now);
        Ok(self.schedule(view, now, cost, ahead.tokens, self.shapes.then_some(Units::ZERO))?.wait)
    }

    #[inline(always)]
    fn reserve(
        &self,
        state: State,
        now: Timestamp,
        request: ReserveRequest,
    ) -> Step<Result<Scheduled, Denied>> {
        let ReserveRequest { cost, max_wait, mode } = request;
        let lead = match mode {
            ReserveMode::Shaped { lead } if self.shapes => Some(self.compute_lead(lead, cost)),
            _ => None,
        };
        let shaped = lead.is_some();
        if !shaped && let step @ Step::Commit(..) = self.reserve_now(state, now, cost) {
            return step;
        }
        let view = self.view_with_debt(state.word, now);
        let schedule = self.schedule(view, now, cost, Tokens::ZERO, lead);
        let Schedule { due, wait } = match schedule {
            Ok(Schedule { wait, .. }) if wait > max_wait => {
                return Step::Keep(Err(self.status(view, now).deny(wait)));
            }
            Ok(scheduled) => scheduled,
            Err(denied) => return Step::Keep(Err(denied)),
        };
        let after = view.add_units(self.units(cost));
        let word = self.pack(after);
        // Later callers of a shaper are scheduled after this one, so only the last reservation can
        // be undone.
        let due_for_undo = Position(if shaped { u64::MAX } else { due.0 });
        let receipt = Receipt { cost, due: due_for_undo, word, ..Receipt::default() };
        let when_due = View { present: due.min(after.empty_at), ..after };
        let granted = Granted { status: self.status(when_due, now.after(wait)) };
        // These tokens do not start to drain until all earlier tokens have drained.
        let leeway = self.until(view.empty_at, view, now).saturating_sub(wait);
        let reservation = Ok(Scheduled { granted, wait, leeway, receipt });
        if cost.is_zero() { Step::Keep(reservation) } else { Step::Commit(word, reservation) }
    }

    fn backlog(&self, state: State, now: Timestamp, cost: Tokens) -> Nanos {
        let view = self.view_with_debt(state.word, now);
        self.until(self.compute_due(view, cost, self.shapes), view, now)
    }
}
