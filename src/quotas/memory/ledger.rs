//! Works out how much of a charge can be refunded without refunding another request's.
//!
//! A window can tell by itself: the charge counts for as long as its window or segment does. A
//! bucket keeps only a level. Had the charge been smaller, the level would have been lower by that
//! much ever since, but never below zero. So the refund can be as large as the lowest level since the
//! charge. That is at least the level just after it, less what has leaked and what has been refunded.

use super::plan::CompiledLimit;
use super::row::{Words, load};
use crate::algorithm::{Receipt, Rule, State, Step};
use crate::name::LimitName;
use crate::state::Expiry;
use crate::sync::{Ordering, next_serial};
use crate::units::{Timestamp, Tokens};

/// A row's `[ changes | identity ]`. The identity is new with each key and each reset, and follows
/// the key from plan to plan. No limit's count of changes is above the row's.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Serial(pub u64);

/// A limit's `[ changes | refunded | refunds in progress ]`.
///
/// `changes` rises by one with each change of policy, and by two when earlier charges can no longer
/// be traced. `refunded` is the total of all refunds, which saturates.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ledger(pub u64);

/// One change, in a [`Serial`] or a [`Ledger`]. The count wraps.
pub(super) const CHANGE: u64 = 1 << (u64::BITS - Serial::CHANGE_BITS);
pub(super) const UNTRACEABLE: u64 = 2 * CHANGE;

impl Serial {
    pub const CHANGE_BITS: u32 = 12;

    pub fn new() -> Self {
        Self(next_serial() % CHANGE)
    }

    #[inline(always)]
    pub fn identity(self) -> u64 {
        self.0 % CHANGE
    }

    /// The ledger of a limit that is new in this row, which no earlier charge matches.
    pub fn new_ledger(self) -> Ledger {
        Ledger(self.0 - self.identity())
    }
}

impl Ledger {
    const TOKEN: u64 = 1 << 10;
    const MAX_REFUNDED: u64 = CHANGE / Self::TOKEN - 1;

    fn refunded(self) -> u64 {
        self.0 % CHANGE / Self::TOKEN
    }

    /// Adds a refund in progress of `amount`.
    fn begin_refund(self, amount: Tokens) -> u64 {
        self.0 + amount.0.min(Self::MAX_REFUNDED - self.refunded()) * Self::TOKEN + 1
    }

    /// Ends a refund, of which `unused` did not go back.
    fn end_refund(self, unused: Tokens) -> u64 {
        self.0 - if self.refunded() < Self::MAX_REFUNDED { unused.0 * Self::TOKEN } else { 0 } - 1
    }

    /// The maximum that was refunded since `earlier`, unless that is unknown. A refund that was in
    /// progress then may have lowered the level at any later time.
    fn refunded_since(self, earlier: Self) -> Option<Tokens> {
        let is_known =
            earlier.0.is_multiple_of(Self::TOKEN) && self.refunded() < Self::MAX_REFUNDED;
        self.refunded().checked_sub(earlier.refunded()).filter(|_| is_known).map(Tokens)
    }

    pub fn changes_since(self, earlier: Self) -> u64 {
        (self.0 / CHANGE).wrapping_sub(earlier.0 / CHANGE) % (1 << Serial::CHANGE_BITS)
    }
}

/// When, and on which row, charges were made.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Origin {
    /// As read before the charges.
    pub serial: Serial,
    pub at: Timestamp,
}

/// What a request has been charged on one limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    pub name: LimitName,
    pub amount: Tokens,
    /// As read before the charge.
    pub ledger: Ledger,
    pub expiry: Expiry,
    /// During a commit, the limit's head as it was checked, and the head that charges it. They are
    /// equal if no write was prepared.
    pub expected: u64,
    pub written: u64,
}

impl Charge {
    #[inline(always)]
    pub fn new(name: LimitName, amount: Tokens) -> Self {
        Self { name, amount, ledger: Ledger(0), expiry: Expiry::default(), expected: 0, written: 0 }
    }
}

impl Words<'_> {
    /// Gives a pinned row a new identity, so that no earlier charge is refunded.
    pub fn invalidate_charges(&self) {
        let identity = Serial::new().identity();
        let replace = |serial| Serial(serial).new_ledger().0 | identity;
        // Release: see `load`. A refund that reads a limit written after this sees it.
        self.serial().update(Ordering::Release, Ordering::Relaxed, replace);
    }

    /// Refunds as much of `amount` of a `charge` as still counts. The row is pinned.
    ///
    /// A rollback passes the head that the charge has `written`. Its generation tells exactly whether
    /// a racing reset came before or after the charge, which the serial cannot.
    pub fn refund(
        &self,
        limit: &CompiledLimit,
        (charge, origin, written): (&Charge, Origin, Option<u64>),
        amount: Tokens,
        now: Timestamp,
    ) {
        if amount.is_zero() {
            return;
        }
        let (rule, cell, ledger) = (&limit.rule, self.cell(limit), self.ledger(limit));
        // Counted before the limit is written, so of two racing refunds the later one counts both.
        // AcqRel: a request that reads the ledger after the end of a refund charges after it.
        let begin = |word| Ledger(word).begin_refund(amount);
        let before = Ledger(ledger.update(Ordering::AcqRel, Ordering::Acquire, begin));
        // The level was rounded up. And it was never below what this charge alone leaves.
        let level = charge.expiry.level.saturating_sub(Tokens(1));
        let level = level.saturating_sub(before.refunded_since(charge.ledger).unwrap_or(level));
        let written = written.map(|head| cell.open_state(head));
        let mut receipt = Receipt {
            cost: level.max(charge.amount),
            due: rule
                .position(written.unwrap_or(State { word: 0, ..self.state(limit) }), origin.at),
            word: written.map_or(0, |written| written.word),
            debt_is_charged: true,
            ..Receipt::default()
        };
        let refunded = self.update(limit, now, |state, now| {
            // Read after the limit's word, so a reset that these miss fails the CAS.
            let is_current = match written {
                Some(written) => written.generation == state.generation,
                None => Serial(load(self.serial())).identity() == origin.serial.identity(),
            };
            match Ledger(load(ledger)).changes_since(charge.ledger) {
                0 if is_current => rule.undo(state, now, &mut receipt, amount),
                1 if is_current => charge.expiry.undo_migrated(
                    (rule, state),
                    (origin.at, now),
                    &mut receipt,
                    amount,
                ),
                _ => Step::Keep(Tokens::ZERO),
            }
        });
        let end = |word| Ledger(word).end_refund(amount - refunded);
        ledger.update(Ordering::AcqRel, Ordering::Acquire, end);
    }

    /// Charges `amount` whether or not it fits. The row is pinned.
    pub fn force_charge(
        &self,
        limit: &CompiledLimit,
        amount: Tokens,
        now: Timestamp,
    ) -> (Charge, Origin) {
        let (rule, ledger) = (&limit.rule, self.ledger(limit));
        let origin = Origin { serial: Serial(load(self.serial())), at: now };
        let before = Ledger(load(ledger));
        let state = self.update(limit, now, |state, now| match rule.spend(state, now, amount) {
            Step::Commit(word, ()) => {
                if is_saturated(rule, State { word, ..state }, now) {
                    // Release: see `load`. The CAS that follows publishes both.
                    self.serial().fetch_add(UNTRACEABLE, Ordering::Release);
                    ledger.fetch_add(UNTRACEABLE, Ordering::Release);
                }
                Step::Commit(word, Some(word))
            }
            step => step.map(|()| None),
        });
        let current = self.state(limit);
        let state = State { word: state.unwrap_or(current.word), ..current };
        // A status would leave out debt.
        let level = if limit.is_window { Tokens::ZERO } else { count_usage(rule, state, now) };
        let expiry = Expiry { level, full_after: rule.until_recovered(state, now) };
        (Charge { ledger: before, expiry, ..Charge::new(limit.name, amount) }, origin)
    }
}

/// Whether the count has stopped at its ceiling. It may then hold less than was charged, so a refund
/// of one charge would take others with it. The state was just written at `now`.
pub(super) fn is_saturated(rule: &impl Rule, state: State, now: Timestamp) -> bool {
    matches!(rule.spend(state, now, Tokens(1)), Step::Commit(word, ()) if word == state.word)
}

/// What counts against a limit, debt included, rounded up.
pub(super) fn count_usage(rule: &impl Rule, state: State, now: Timestamp) -> Tokens {
    let mut total = Tokens::ZERO;
    rule.usage(state, now, &mut |usage| {
        total = total.saturating_add(Tokens(usage.amount.div_ceil(usage.per_token)));
    });
    total
}
