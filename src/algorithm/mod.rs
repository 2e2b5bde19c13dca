//! Rules: each algorithm as steps from one packed word to the next.
//!
//! A rule never writes the word itself: it returns a [`Step`], and the CAS loop in `state` applies
//! it. Times are readings of the limiter's clock. The word 0 is an unused limit under every rule.

// Reservations and migration are only reached through methods that need `std`.
#![cfg_attr(not(feature = "std"), allow(dead_code))]

mod any;
mod bucket;
mod calendar;
mod fixed;
mod grid;
mod sliding;
mod windows;

pub(crate) use any::AnyRule;
pub(crate) use bucket::Bucket;
pub(crate) use fixed::Fixed;
pub(crate) use sliding::Sliding;
#[cfg(feature = "std")]
pub(crate) use sliding::erase;

use crate::outcome::{Denied, Granted, Outcome, status_of};
use crate::policy::Rate;
use crate::sync::AtomicU64;
use crate::units::{Nanos, Timestamp, Tokens};

/// Words from here up are never states: stores use them as markers.
pub(crate) const FIRST_MARKER: u64 = 0b111 << 61;

/// The preferred maximum width of a word, which leaves a table bits for a slot's generation.
const PREFERRED_BITS: u32 = 60;

/// The preferred maximum width of a window's word, which needs no fine timestamp. It also leaves a
/// table bits to record the insertion order of keys.
const COMPACT_BITS: u32 = 47;

/// If the word has spare bits, a window counts to 16 times its limit, so that a refund after a
/// charge past the limit does not free too much.
const OVERCHARGE_BITS: u32 = 4;

/// A larger backward step is treated as a correction of a clock that was fast. Leap seconds and
/// skew between cores cause smaller steps.
pub(crate) const MAX_STEP_BACK: Nanos = Nanos(5_000_000_000);

/// A limiter's reference times on its clock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Epoch {
    /// Where fixed windows count from.
    pub origin: Timestamp,
    /// When the limiter was made.
    pub created: Timestamp,
    /// Whether a fixed window skips its next boundary, so that two windows share one allowance.
    pub skips_boundary: bool,
    /// Whether a fixed window counts migrated debt until a whole window after it is due.
    pub defers_debt: bool,
}

impl Epoch {
    /// For a limiter that is made now.
    pub fn from_clock(clock: &impl crate::clock::Clock) -> Self {
        Self { origin: clock.origin(), created: clock.now(), ..Self::default() }
    }

    /// The start of a rule's time range, and its length in nanoseconds. The start is a whole number
    /// of periods early, so that time still advances if a fast clock is corrected backwards.
    fn time_range(self, rate: Rate, period: u64) -> (Timestamp, u64) {
        let early = (rate.lifetime() / 64).min(self.created.0) / period * period;
        (Timestamp(self.created.0 - early), rate.lifetime() + early)
    }
}

/// One limit's state as last read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct State<'a> {
    pub word: u64,
    /// A sliding window's closed segments. Empty under other rules.
    pub ring: &'a [AtomicU64],
    pub generation: Generation,
}

impl State<'_> {
    /// The state of a key that a table does not hold.
    pub const UNUSED: Self = Self { word: 0, ring: &[], generation: Generation(0) };
}

/// Identifies one interval of a limit's history. It changes when the key is evicted or a refund
/// invalidates the receipts, after which earlier reservations cannot be refunded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(pub u64);

/// The write that a step requests.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step<T> {
    /// Write nothing, and return this.
    Keep(T),
    /// Write this word, and return this.
    Commit(u64, T),
    /// As `Commit`, and start a new [`Generation`].
    Invalidate(u64, T),
    /// Write this word, and step again.
    Prepare(u64),
}

impl<T> Step<T> {
    #[inline(always)]
    pub(crate) fn map<U>(self, f: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Keep(value) => Step::Keep(f(value)),
            Self::Commit(word, value) => Step::Commit(word, f(value)),
            Self::Invalidate(word, value) => Step::Invalidate(word, f(value)),
            Self::Prepare(word) => Step::Prepare(word),
        }
    }
}

/// How a reservation is scheduled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReserveMode {
    /// As `try_acquire` would: a leaky bucket does not shape.
    Immediate,
    /// A leaky bucket spaces callers out, and releases each up to `lead` before its due time.
    Shaped { lead: Nanos },
}

/// The waiters ahead of a new waiter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ahead {
    pub waiters: usize,
    /// Their total cost, less what they have reserved already.
    pub tokens: Tokens,
    /// A lower bound on the cost of each.
    pub min_cost: Tokens,
}

impl Ahead {
    pub const NOBODY: Self = Self { waiters: 0, tokens: Tokens::ZERO, min_cost: Tokens::ZERO };
}

/// A request for tokens that can be refunded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReserveRequest {
    pub cost: Tokens,
    pub max_wait: Nanos,
    pub mode: ReserveMode,
}

/// What a rule needs in order to refund a reservation without creating tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    pub cost: Tokens,
    /// When the tokens count as spent, as a [`Rule::position`].
    pub due: Position,
    /// The word that the reservation wrote.
    pub word: u64,
    /// Kept between attempts, so that a failed CAS does not remove a count from the ring twice.
    pub removed: Option<RemovedCount>,
    /// Whether any debt on the limit was charged, and so promises no later caller a time.
    pub debt_is_charged: bool,
}

/// A count that a sliding window has removed from its ring, in order to refund it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemovedCount {
    pub count: u64,
    /// The head's segment at the time of the removal.
    pub head_segment: u64,
}

/// A time in a rule's own unit: units of refill, a window index or a segment index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position(pub u64);

/// Tokens that are spent, for use after `wait`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scheduled {
    pub granted: Granted,
    pub wait: Nanos,
    /// How much later than that they can be used, with the same effect on the limit.
    pub leeway: Nanos,
    pub receipt: Receipt,
}

/// `amount / per_token` spent tokens, as one rule reports them to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    /// When they count as spent.
    pub at: Timestamp,
    /// When the last of them may be used. Only a bucket in debt puts this after `at`.
    pub due: Timestamp,
    pub amount: u64,
    pub per_token: u64,
}

/// One algorithm. The provided methods suit the windows; the bucket overrides them.
pub(crate) trait Rule: Sized + Send + Sync + 'static {
    /// The bits of the word that the rule uses.
    fn mask(&self) -> u64;

    /// How many words of ring each limit needs.
    #[inline]
    fn ring_len(&self) -> usize {
        0
    }

    /// Whether waiting callers are spaced out even when tokens are available.
    #[inline]
    fn shapes(&self) -> bool {
        false
    }

    /// `now` as a [`Position`], but no earlier than the state's own.
    fn position(&self, state: State, now: Timestamp) -> Position;

    /// The outcome that spending `cost` would have. It writes nothing.
    fn check(&self, state: State, now: Timestamp, cost: Tokens) -> Outcome;

    /// Spends `cost`, whether or not it fits.
    fn spend(&self, state: State, now: Timestamp, cost: Tokens) -> Step<()>;

    /// Refunds up to `amount`, most recent spending first.
    fn refund(&self, state: State, now: Timestamp, amount: Tokens) -> Step<()>;

    /// Refunds as much of a reservation's `amount` as creates no tokens, and returns that amount.
    fn undo(
        &self,
        state: State,
        now: Timestamp,
        receipt: &mut Receipt,
        amount: Tokens,
    ) -> Step<Tokens>;

    /// `now` as a [`Position`], independent of any state.
    fn locate(&self, now: Timestamp) -> Position;

    /// Whether evicting the state at the time `at` would change no later decision.
    fn recovered(&self, state: State, at: Position) -> bool;

    /// How long until the state has [`recovered`](Self::recovered).
    fn until_recovered(&self, state: State, now: Timestamp) -> Nanos;

    /// Whether the state was written at a time after `at`. It is false for a bucket in debt.
    fn has_timestamp_after(&self, state: State, at: Position) -> bool;

    /// Whether the state was written by a clock that was fast, and has since been corrected to
    /// `now`. The future timestamp that encodes debt does not count.
    #[inline]
    fn has_future_timestamp(&self, state: State, now: Timestamp) -> bool {
        self.has_timestamp_after(state, self.locate(now.after(MAX_STEP_BACK)))
            && self.until_debt_free(state, now).is_zero()
    }

    /// How long until no more than the limit is spent.
    fn until_debt_free(&self, state: State, now: Timestamp) -> Nanos;

    /// How much of the limit is spent, debt included. It only serves to compare two states.
    fn spent(&self, state: State, at: Position) -> u64;

    /// Reports what counts as spent at `now`, oldest first.
    fn usage(&self, state: State, now: Timestamp, report: &mut dyn FnMut(Usage));

    /// Spends `cost` if it fits.
    #[inline(always)]
    fn admit(&self, state: State, now: Timestamp, cost: Tokens) -> Step<Outcome> {
        match self.check(state, now, cost) {
            Ok(granted) if !cost.is_zero() => self.spend(state, now, cost).map(|()| Ok(granted)),
            outcome => Step::Keep(outcome),
        }
    }

    /// The whole tokens that could be spent.
    #[inline]
    fn available(&self, state: State, now: Timestamp) -> Tokens {
        status_of(self.check(state, now, Tokens::ZERO)).remaining
    }

    /// The initial word of a new limit that reuses `ring`, which may hold a recovered limit's
    /// counts.
    #[inline]
    fn start(&self, _now: Timestamp, _ring: &[AtomicU64]) -> u64 {
        0
    }

    /// Clears the counts of `state` from its ring, so that a new limit can reuse it. The caller
    /// replaces the head. Segment tags after `horizon` came from a fast clock, and are erased too.
    fn clear_ring(&self, _state: State, _horizon: Timestamp) {}

    /// For a fixed window, the start and the end of the window that counts at `now`.
    fn window(&self, _now: Timestamp) -> Option<(Timestamp, Timestamp)> {
        None
    }

    /// The time at which to [`import_usage`](Self::import_usage) usage that is reported at `now`.
    fn date(&self, usage: Usage, now: Timestamp) -> Timestamp;

    /// Spends what another rule reported.
    fn import_usage(&self, state: State, now: Timestamp, usage: Usage) -> Step<()> {
        self.spend(state, now, Tokens(usage.amount.div_ceil(usage.per_token)))
    }

    /// The time from `now` until a token spent at `at` has been renewed `times` times, if each
    /// renewal is spent at once. Only a window's [`estimate_wait`](Self::estimate_wait) calls it.
    fn until_renewed(&self, _at: Position, _times: u64, _now: Timestamp) -> Nanos {
        Nanos::ZERO
    }

    /// A lower bound on the wait for `cost` behind those `ahead`, or a denial if it cannot queue.
    fn estimate_wait(
        &self,
        state: State,
        now: Timestamp,
        cost: Tokens,
        ahead: Ahead,
    ) -> Result<Nanos, Denied> {
        let limit = match self.check(state, now, cost) {
            Err(denied) if denied.wait == Nanos::NEVER => return Err(denied),
            _ if cost.is_zero() => return Ok(Nanos::ZERO),
            outcome => status_of(outcome).limit,
        };
        // The wait for `count` grants of `size`. The last grant's tokens are renewed once for each
        // time that the earlier grants fill the limit.
        let wait_for = |count: u64, size: Tokens| {
            let (before, grants_per_round) = (count - 1, limit.0 / size.0);
            let first_round =
                self.check(state, now, Tokens((before % grants_per_round + 1) * size.0));
            match (
                first_round.map_or_else(|denied| denied.wait, |_| Nanos::ZERO),
                before / grants_per_round,
            ) {
                (wait, 0) | (wait @ Nanos::NEVER, _) => wait,
                (wait, times) => {
                    self.until_renewed(self.position(state, now.after(wait)), times, now)
                }
            }
        };
        // Counting tokens ignores the remainder that is too small for a whole cost. Counting
        // waiters includes it, and is exact when all costs are equal.
        let min_cost = ahead.min_cost.clamp(Tokens(1), cost);
        let waiters = (ahead.tokens.0 / min_cost.0).min(ahead.waiters as u64);
        let by_tokens = wait_for(cost.saturating_add(ahead.tokens).0, Tokens(1));
        Ok(by_tokens.max(wait_for(waiters + 1, min_cost)))
    }

    /// As [`admit`](Self::admit), with a receipt.
    #[inline(always)]
    fn reserve_now(
        &self,
        state: State,
        now: Timestamp,
        cost: Tokens,
    ) -> Step<Result<Scheduled, Denied>> {
        let due = self.position(state, now);
        let step = self.admit(state, now, cost);
        let word = if let Step::Commit(word, _) = step { word } else { state.word };
        let receipt = Receipt { cost, due, word, ..Receipt::default() };
        let (wait, leeway) = (Nanos::ZERO, Nanos::ZERO);
        step.map(|outcome| outcome.map(|granted| Scheduled { granted, wait, leeway, receipt }))
    }

    /// Spends tokens now or, where the rule can, ahead of time.
    #[inline]
    fn reserve(
        &self,
        state: State,
        now: Timestamp,
        request: ReserveRequest,
    ) -> Step<Result<Scheduled, Denied>> {
        self.reserve_now(state, now, request.cost)
    }

    /// How long until every reservation is due, if the last one was for `cost`.
    fn backlog(&self, _state: State, _now: Timestamp, _cost: Tokens) -> Nanos {
        Nanos::ZERO
    }
}
