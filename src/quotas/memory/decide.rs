//! Decides a request on one row, all or nothing.
//!
//! The request is first checked by loads alone, so a denial writes nothing. If it fits, the row is
//! pinned and the limits are charged one by one. The limit that a ban watches comes last, so its
//! tokens are never rolled back, and a denial by that limit is always a real violation.

use std::cell::Cell;

use super::admission::Admission;
use super::head::Head;
use super::ledger::{Charge, Ledger, Origin, Serial};
use super::operation::Operation;
use super::plan::CompiledLimit;
use super::row::{Block, Row, Words, load};
use crate::algorithm::{Ahead, AnyRule, Rule, Step};
use crate::clock::Clock;
use crate::outcome::{Denied, Outcome, Reason, Status};
use crate::quotas::cost::Costs;
use crate::state::{Expiry, charge_all};
use crate::units::{Nanos, Timestamp, Tokens};

/// One call's request, and what it has come to so far.
pub(super) struct Request<'a> {
    pub costs: Costs<'a>,
    pub operation: Operation,
    pub admission: &'a mut Admission,
    /// The outcome: the denial with the longest wait, or else the limit with the least remaining.
    pub denied: Option<Denied>,
    pub tightest: &'a mut Status,
    /// Whether the limit that the plan's ban watches has denied.
    pub is_violation: bool,
    /// Whether a commit was abandoned. A waiter may have been denied over what it held.
    pub has_rolled_back: bool,
}

/// Keeps the denial with the longest wait.
#[inline(always)]
fn keep_longest(longest: &mut Option<Denied>, limit: &CompiledLimit, denied: Denied) {
    if longest.is_none_or(|longest| denied.wait > longest.wait) {
        *longest = Some(denied.at_index(limit.index.into()).named(limit.name));
    }
}

/// Keeps the status with the least remaining, or a later status of the same limit.
#[inline(always)]
fn keep_tightest(tightest: &mut Status, limit: &CompiledLimit, status: Status) {
    let index = limit.index.into();
    if status.remaining < tightest.remaining || index == tightest.index {
        *tightest = Status { index, ..status };
    }
}

impl Request<'_> {
    /// Adds one limit's `step` to the outcome, and a grant's charge to the admission.
    #[inline(always)]
    fn record(&mut self, limit: &CompiledLimit, mut charge: Charge, step: Step<Outcome>) {
        let granted = match step {
            Step::Commit(word, Ok(granted)) => {
                charge.written = charge.expected & !limit.mask | word;
                granted
            }
            Step::Keep(Ok(granted)) => granted,
            Step::Keep(Err(denied)) => return self.record_denial(limit, denied),
            _ => unreachable!("a limit without a ring admits in one step"),
        };
        keep_tightest(self.tightest, limit, granted.status);
        if self.operation != Operation::Peek {
            charge.expiry = Expiry::new(granted.status, limit.is_window);
            self.admission.charges.push(charge);
        }
    }

    #[inline(always)]
    fn record_denial(&mut self, limit: &CompiledLimit, denied: Denied) {
        self.is_violation |= limit.is_watched && denied.reason == Reason::Exhausted;
        keep_longest(&mut self.denied, limit, denied);
    }
}

impl Row<'_> {
    /// Sets the request's outcome. `None` has charged nothing, and means that the key needs a row, or
    /// that a race calls for another attempt.
    #[inline(always)]
    pub fn decide(&self, request: &mut Request, clock: &impl Clock) -> Option<()> {
        let (now, block) = (clock.now().max(self.start_time), self.words.load_block());
        self.words.check_limits(request, || now);
        if request.denied.is_none()
            && request.operation != Operation::Peek
            && block.remaining(now).is_none()
            && self.check_in_flight().is_none()
        {
            return self.commit(request, now);
        }
        self.conclude(request, (now, block), clock)
    }

    /// Completes a peek, or the denial of a request that did not fit.
    #[inline(always)]
    fn conclude(
        &self,
        request: &mut Request,
        (now, block): (Timestamp, Block),
        clock: &dyn Clock,
    ) -> Option<()> {
        let words = self.words;
        let now = if self.may_have_changed() { self.check_again(request, clock)? } else { now };
        if request.is_violation
            && request.operation == Operation::Take
            && block.remaining(now).is_none()
        {
            let _pin = self.pin(None)?;
            words.start_ban(words.plan.ban?, block, now);
            request.denied = self.check_key(request.denied, now);
            return Some(());
        }
        match request.denied {
            Some(Denied { reason: Reason::UnknownLimit, .. }) => {}
            Some(_) if words.blocked_for(now).is_none() => {}
            by_limits => request.denied = self.check_key(by_limits, now),
        }
        self.validate(())
            .filter(|()| request.denied.is_some() || request.operation == Operation::Peek)
    }

    /// Checks a row that others are writing. No denial may rest on a time from before its word was
    /// written, so each word is read before a new reading of the clock. Returns the last reading.
    #[cold]
    fn check_again(&self, request: &mut Request, clock: &dyn Clock) -> Option<Timestamp> {
        let (words, now) = (self.words, Cell::new(self.start_time));
        let load_ring_heads = || {
            let cells = words.plan.limits.iter().map(|limit| words.cell(limit));
            cells
                .filter(|cell| !cell.ring.is_empty())
                .fold(0, |sum, cell| cell.load().wrapping_add(sum))
        };
        let ring_heads = load_ring_heads();
        words.check_limits(request, || {
            now.update(|earlier| clock.now().max(earlier));
            now.get()
        });
        // A ring only means something under the head that it was read with.
        (request.operation == Operation::Peek || load_ring_heads() == ring_heads)
            .then(|| now.get().max(clock.now()))
    }

    /// Why the key is denied, given the longest denial by any limit.
    #[inline(always)]
    fn check_key(&self, by_limits: Option<Denied>, now: Timestamp) -> Option<Denied> {
        self.words.check_block(by_limits, now).or(by_limits).or_else(|| self.check_in_flight())
    }

    #[inline(always)]
    fn check_in_flight(&self) -> Option<Denied> {
        let in_flight = Head(self.head).in_flight();
        let max = self.words.plan.max_in_flight().filter(|max| in_flight >= *max)?;
        Some(Denied::in_flight(Tokens(max), Tokens(in_flight), Tokens(1)))
    }

    /// Makes the charges that `check_limits` has prepared.
    #[inline(always)]
    fn commit(&self, request: &mut Request, now: Timestamp) -> Option<()> {
        let (words, plan) = (self.words, self.words.plan);
        let mut pin = self.pin(plan.max_in_flight())?;
        let origin = Origin { serial: Serial(load(words.serial())), at: now };
        let Request { operation, tightest, admission, .. } = request;
        let (limits, first) = (&*plan.limits, plan.ban.map_or(0, |ban| usize::from(ban.limit) + 1));
        let committed = charge_all(
            // From the limit after the watched one, round to that one.
            (first..first + limits.len()).map(|index| index.min(index.wrapping_sub(limits.len()))),
            &mut &mut admission.charges[..limits.len()],
            #[inline(always)]
            |charges, index| {
                let (limit, charge) = (&limits[index], &mut charges[index]);
                let Charge { expected, written, .. } = *charge;
                if expected == written || words.head_of(limit).replace(expected, written).is_err() {
                    keep_tightest(
                        tightest,
                        limit,
                        words.try_charge(limit, charge, *operation, now).ok_or(())?,
                    );
                }
                Ok(())
            },
            move |charges, index| words.roll_back(&limits[index], &charges[index], origin),
        );
        if committed == Err(()) {
            request.has_rolled_back = true;
            return None;
        }
        pin.keep_in_flight();
        (admission.origin, admission.is_in_flight) = (origin, plan.in_flight.is_some());
        Some(())
    }

    /// Starts the plan's ban if `denied` violates its limit, and returns the denial as it then stands.
    pub fn apply_ban(&self, denied: Denied, now: Timestamp) -> Option<Denied> {
        let plan = self.words.plan;
        let watched = |index: u8| plan.limits[usize::from(index)].name;
        let Some(ban) = plan.ban.filter(|ban| denied.is_violation_of(watched(ban.limit))) else {
            return Some(denied);
        };
        let _pin = self.pin(None)?;
        self.words.start_ban(ban, self.words.load_block(), now);
        Some(self.words.check_block(Some(denied), now).unwrap_or(denied))
    }

    /// The minimum wait of a request, as a denial. `ahead` gives what is queued on each limit.
    pub fn estimate_wait(
        &self,
        costs: Costs,
        ahead: impl Fn(&str) -> Ahead,
        now: Timestamp,
    ) -> Denied {
        let (words, mut longest) = (self.words, None);
        let costs = match words.plan.costs(costs) {
            Ok(costs) => costs,
            Err(unknown) => return unknown,
        };
        for (limit, cost) in words.plan.limits.iter().zip(costs) {
            match limit.rule.estimate_wait(
                words.state(limit),
                now,
                cost,
                ahead(limit.name.as_str()),
            ) {
                Ok(wait) => keep_longest(&mut longest, limit, words.status(limit, now).deny(wait)),
                Err(denied) => return denied.at_index(limit.index.into()).named(limit.name),
            }
        }
        let by_limits = longest.filter(|denied| !denied.wait.is_zero());
        self.check_key(by_limits, now).or(longest).unwrap_or(Status::UNLIMITED.deny(Nanos::ZERO))
    }
}

impl Words<'_> {
    /// Checks each limit and prepares its charge, by loads alone.
    #[inline(always)]
    fn check_limits(&self, request: &mut Request, read_clock: impl Fn() -> Timestamp) {
        let (costs, operation, mut matched) = (request.costs, request.operation, 0);
        (*request.tightest, request.denied, request.is_violation) =
            (Status::UNLIMITED, None, false);
        request.admission.charges.clear();
        for limit in self.plan.limits.iter() {
            let (cost, matches) = costs.on(limit.name.as_str());
            matched += matches;
            let (ledger, cell) = (Ledger(load(self.ledger(limit))), self.head_of(limit));
            let (expected, now) = (cell.load(), read_clock());
            let charge =
                || Charge { ledger, expected, written: expected, ..Charge::new(limit.name, cost) };
            // Without a ring, a step has no effect until its word is written.
            match &limit.rule {
                AnyRule::Bucket(rule) if limit.is_plain(cost, operation) => {
                    request.record(
                        limit,
                        charge(),
                        rule.admit(cell.open_state(expected), now, cost),
                    );
                }
                AnyRule::Fixed(rule) if !cost.is_zero() => {
                    request.record(
                        limit,
                        charge(),
                        rule.admit(cell.open_state(expected), now, cost),
                    );
                }
                _ => self.check_generally(request, limit, charge(), now),
            }
        }
        if matched != costs.named.len() {
            (request.denied, request.is_violation) = (Some(Denied::unknown_limit()), false);
        }
    }

    /// Prepares no write, and so leaves the charge to [`try_charge`](Self::try_charge).
    #[inline(never)]
    fn check_generally(
        self,
        request: &mut Request,
        limit: &CompiledLimit,
        charge: Charge,
        now: Timestamp,
    ) {
        let state = self.cell(limit).open_state(charge.expected);
        request.record(
            limit,
            charge,
            Step::Keep(limit.check(state, now, charge.amount, request.operation)),
        );
    }

    /// Charges one limit of a pinned row by the CAS loop, if the charge still fits.
    #[inline(never)]
    fn try_charge(
        self,
        limit: &CompiledLimit,
        charge: &mut Charge,
        operation: Operation,
        now: Timestamp,
    ) -> Option<Status> {
        let (cell, cost) = (self.cell(limit), charge.amount);
        let outcome = self.update(limit, now, |state, now| {
            let step = match limit.is_plain(cost, operation) {
                true => limit.rule.admit(state, now, cost),
                false => limit.special_step(state, now, cost, operation),
            };
            if let Step::Commit(word, _) = step {
                charge.written = cell.head_with(state, word);
            }
            step
        });
        let status = outcome.ok()?.status;
        charge.expiry = Expiry::new(status, limit.is_window);
        Some(status)
    }

    #[cold]
    fn roll_back(self, limit: &CompiledLimit, charge: &Charge, origin: Origin) {
        self.refund(limit, (charge, origin, Some(charge.written)), charge.amount, origin.at);
    }
}
