//! The operations, implemented once for every limiter.

#[cfg(feature = "std")]
mod erased;
#[cfg(feature = "std")]
pub(crate) mod reserving;

#[cfg(feature = "std")]
pub(crate) use erased::{DynLimiter, HasEngine};

use crate::algorithm::{Epoch, Rule, State, Step};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::metrics::Metrics;
use crate::outcome::{Denied, Outcome};
use crate::policy::AnyPolicy;
use crate::state::{
    ActivePolicy, Call, Holder, Policy, Refusable, Store, clear_future_state, refund_step,
};
use crate::units::{KeyHash, Timestamp, Tokens};
#[cfg(feature = "std")]
use crate::{state::RawReservation, wait::queues::WaitQueues};

pub(crate) type RuleOf<H> = <<H as Holder>::Store as Store>::Rule;

pub(crate) struct Engine<H, C> {
    pub holder: H,
    pub clock: C,
    pub metrics: Metrics,
    #[cfg(feature = "std")]
    pub queues: WaitQueues,
}

impl<H: Holder, C: Clock> Engine<H, C> {
    pub fn new<P: Policy<Rule = RuleOf<H>>>(
        policy: P,
        clock: C,
        store: impl FnOnce(ActivePolicy<P::Rule>) -> Result<H::Store, ConfigError>,
    ) -> Result<Self, ConfigError> {
        let epoch = Epoch::from_clock(&clock);
        let active = ActivePolicy {
            rule: policy.compile(epoch)?,
            policy: policy.into(),
            #[cfg(feature = "std")]
            version: Default::default(),
            since: epoch.created,
        };
        Ok(Self {
            holder: H::new(store(active)?, epoch),
            clock,
            metrics: Metrics::default(),
            #[cfg(feature = "std")]
            queues: WaitQueues::new(),
        })
    }

    #[inline(always)]
    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub fn policy(&self) -> AnyPolicy {
        self.holder.with(|store, _| Some(store.active().policy))
    }

    /// Passes a key's state to `inspect`, along with the `TableFull` denial for the key, if any.
    #[inline(always)]
    pub fn read<T>(
        &self,
        key: KeyHash,
        inspect: impl Fn(&ActivePolicy<RuleOf<H>>, State, Timestamp, Option<Denied>) -> T,
    ) -> T {
        self.read_at(key, None, inspect)
    }

    #[inline(always)]
    fn read_at<T>(
        &self,
        key: KeyHash,
        at: Option<Timestamp>,
        inspect: impl Fn(&ActivePolicy<RuleOf<H>>, State, Timestamp, Option<Denied>) -> T,
    ) -> T {
        self.holder.with(
            #[inline(always)]
            |store, _| {
                let table_full = store.check_capacity(key, &self.clock);
                store.read(
                    Call { key, clock: &self.clock, at, predecessor: None },
                    #[inline(always)]
                    |state, now| inspect(store.active(), state, now, table_full),
                )
            },
        )
    }

    /// Runs `step` on a key's state until the write that it requests succeeds.
    #[inline(always)]
    pub fn update<T: Refusable>(
        &self,
        key: KeyHash,
        step: impl Fn(&ActivePolicy<RuleOf<H>>, State, Timestamp) -> Step<T> + Copy,
    ) -> T {
        self.update_at(key, None, step)
    }

    /// As `update`, at an earlier reading of the clock if one is given.
    #[inline(always)]
    fn update_at<T: Refusable>(
        &self,
        key: KeyHash,
        at: Option<Timestamp>,
        step: impl Fn(&ActivePolicy<RuleOf<H>>, State, Timestamp) -> Step<T> + Copy,
    ) -> T {
        self.holder.with(
            #[inline(always)]
            |store, predecessor| {
                store.update(
                    Call { key, clock: &self.clock, at, predecessor },
                    #[inline(always)]
                    move |state, now| step(store.active(), state, now),
                )
            },
        )
    }

    #[inline(always)]
    pub fn try_acquire(&self, key: KeyHash, cost: Tokens, at: Option<Timestamp>) -> Outcome {
        let outcome = self.update_at(
            key,
            at,
            #[inline(always)]
            move |active, state, now| active.rule.admit(state, now, cost),
        );
        self.metrics.decided(outcome.is_ok());
        outcome
    }

    #[inline(always)]
    pub fn peek(&self, key: KeyHash, cost: Tokens) -> Outcome {
        self.peek_at(key, cost, None)
    }

    #[inline(always)]
    fn peek_at(&self, key: KeyHash, cost: Tokens, at: Option<Timestamp>) -> Outcome {
        self.read_at(
            key,
            at,
            #[inline(always)]
            |active, state, now, table_full| {
                let granted = active.rule.check(state, now, cost)?;
                table_full.filter(|_| !cost.is_zero()).map_or(Ok(granted), Err)
            },
        )
    }

    #[inline]
    pub fn available(&self, key: KeyHash) -> Tokens {
        self.read(key, |active, state, now, table_full| match table_full {
            Some(_) => Tokens::ZERO,
            None => active.rule.available(state, now),
        })
    }

    #[inline]
    pub fn take_up_to(&self, key: KeyHash, max_amount: Tokens) -> Tokens {
        let taken = self.update(key, |ActivePolicy { rule, .. }, state, now| {
            let amount = rule.available(state, now).min(max_amount);
            rule.admit(state, now, amount).map(|outcome| outcome.map_or(Tokens::ZERO, |_| amount))
        });
        self.metrics.decided(!taken.is_zero() || max_amount.is_zero());
        taken
    }

    #[inline]
    pub fn charge(&self, key: KeyHash, cost: Tokens) {
        if !cost.is_zero() {
            self.update(key, |active, state, now| active.rule.spend(state, now, cost));
        }
    }

    #[inline]
    pub fn refund(&self, key: KeyHash, amount: Tokens) {
        if amount.is_zero() {
            return;
        }
        #[cfg(not(feature = "std"))]
        self.update(key, |active, state, now| refund_step(&active.rule, state, now, amount));
        #[cfg(feature = "std")]
        {
            // Checked after the word was read, as in `reserve`.
            let refunded = self.update(key, |active, state, now| {
                if self.queues.may_have_waiters(key) {
                    return Step::Keep(None);
                }
                refund_step(&active.rule, state, now, amount).map(Some)
            });
            refunded.unwrap_or_else(|| self.refund_under_lock(key, amount));
            self.queues.wake_first(key);
        }
    }

    #[inline]
    pub fn reset(&self, key: KeyHash) {
        self.update(key, |active, state, now| clear_future_state(&active.rule, state, now));
        self.refund(key, Tokens::MAX);
    }
}

#[cfg(feature = "std")]
impl<S: Store, C: Clock> Engine<crate::state::Changing<S>, C> {
    pub fn set_policy<P: Policy<Rule = S::Rule>>(&self, policy: P) -> Result<(), ConfigError> {
        // A new rule cannot distinguish a waiter's reservation from usage, so reservations are
        // refunded, not migrated. That can delay a waiter, so it happens only once the policy is
        // known to be new and valid.
        let suspended = core::cell::OnceCell::new();
        let refund =
            |key, reservation: &RawReservation| _ = self.undo(key, reservation, reservation.cost());
        let compile = |epoch| {
            let rule = policy.compile(epoch)?;
            suspended.get_or_init(|| self.queues.suspend_reservations(refund));
            Ok(rule)
        };
        self.holder.change(policy.into(), compile, &self.clock)
    }
}
