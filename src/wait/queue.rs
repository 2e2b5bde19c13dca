//! One key's waiters, first come, first served.
//!
//! A future can be kept and never polled again, so the first waiter may stall. Each waiter
//! therefore has a time by which it is due to be polled, and the waiters behind it check that. One
//! that finds it overdue wakes it, and skips it if it has still not been polled [`GRACE`] later.
//! Both steps are needed because after a process stall, or a jump of the clock, every waiter is
//! overdue. A skipped waiter keeps its ticket, and so regains its position when it is polled.
//!
//! Invariants: a ticket is in `active` or in `skipped`, never both; `tokens` is the sum of the
//! active costs; and a waiter is woken whenever it becomes first or stops being first, unless it is
//! being polled.

use std::collections::BTreeMap;
use std::mem;
use std::task::Waker;

use smallvec::SmallVec;

use crate::algorithm::Ahead;
use crate::state::RawReservation;
use crate::units::{Nanos, Timestamp, Tokens};

/// The maximum polling delay that is expected of a healthy executor.
pub(crate) const GRACE: Nanos = Nanos(10_000_000);

/// The interval at which a sleeping waiter rechecks for events that send no wake-up, such as a jump
/// of the clock. It grows with `waited`, so that a month of simulated time takes only thousands of
/// rechecks.
pub(crate) fn recheck_interval(waited: Nanos) -> Nanos {
    Nanos((waited.0 / 1_000).max(1_000_000_000))
}

/// Who is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    /// It always responds to a wake-up, so it is never skipped.
    Thread,
    Future,
}

/// A waiter's sequence number, in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

#[derive(Debug, Default)]
pub(crate) struct Queue {
    active: BTreeMap<Ticket, Entry>,
    skipped: BTreeMap<Ticket, Entry>,
    next_ticket: u64,
    tokens: u128,
    /// The minimum cost of any waiter since the queue was last empty.
    min_cost: Tokens,
    /// The queue's only reservation. It belongs to the first waiter, unless the order has changed
    /// since it was made; the new first waiter then refunds it.
    pub reservation: Option<(Ticket, RawReservation)>,
    /// The number of throttled writes in progress that may refund tokens to a limit that never
    /// refills. The queue exists while it is non-zero.
    pub unsettled_writes: usize,
    pub(super) wakeups: Wakeups,
}

#[derive(Debug)]
struct Entry {
    /// Zero once the waiter has been served.
    cost: Tokens,
    caller: Caller,
    waker: Waker,
    joined: Timestamp,
    /// When its timer will wake it.
    due: Timestamp,
    /// Whether it has been woken to retry, and has not retried yet.
    is_woken: bool,
    /// When it was found overdue, if it has not been polled since.
    woken_at: Option<Timestamp>,
    /// Whether it holds its position while it waits in another queue.
    is_holding_position: bool,
}

impl Entry {
    fn is_overdue(&self, now: Timestamp) -> bool {
        self.is_woken || self.due <= now
    }
}

/// Waking or dropping a waker runs arbitrary code, so both are deferred until the lock is released.
#[derive(Debug, Default)]
#[must_use]
pub(super) struct Wakeups {
    to_wake: SmallVec<Waker, 1>,
    to_drop: SmallVec<Waker, 1>,
}

impl Wakeups {
    pub fn deliver(self) {
        self.to_wake.into_iter().for_each(Waker::wake);
    }
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.active.is_empty() && self.skipped.is_empty() && self.unsettled_writes == 0
    }

    /// Whether a new waiter would have to queue behind another.
    pub fn has_waiters(&self) -> bool {
        !self.active.is_empty()
    }

    pub fn is_first(&self, ticket: Ticket) -> bool {
        self.active.first_key_value().is_some_and(|(first, _)| *first == ticket)
    }

    /// Whether the first waiter holds its position while it waits in another queue.
    pub fn is_position_held(&self) -> bool {
        self.first().is_some_and(|first| first.is_holding_position)
    }

    /// Whether the first waiter is overdue, and so should be polled at any moment.
    pub fn is_first_overdue(&self, now: Timestamp) -> bool {
        self.first().is_some_and(|first| first.is_overdue(now))
    }

    /// The waiters ahead of a new waiter.
    pub fn ahead(&self) -> Ahead {
        let reserved = self.reservation.iter().filter(|(owner, _)| self.active.contains_key(owner));
        let reserved: u128 =
            reserved.map(|(_, reservation)| u128::from(reservation.cost().0)).sum();
        debug_assert!(reserved <= self.tokens, "a reservation must not exceed its waiter's cost");
        let tokens = (self.tokens - reserved).try_into().map_or(Tokens::MAX, Tokens);
        Ahead { waiters: self.active.len(), tokens, min_cost: self.min_cost }
    }

    /// Adds a waiter at the back, with its `estimated_wait` if that is known.
    pub fn push(
        &mut self,
        cost: Tokens,
        caller: Caller,
        now: Timestamp,
        estimated_wait: Option<Nanos>,
    ) -> Ticket {
        let ticket = Ticket(self.next_ticket);
        self.next_ticket += 1;
        let is_only_waiter = self.active.is_empty() && self.skipped.is_empty();
        self.min_cost = if is_only_waiter { cost } else { self.min_cost.min(cost) };
        let due = self.next_check_time(ticket, now, now, estimated_wait);
        let waker = Waker::noop().clone();
        let (is_woken, woken_at, is_holding_position) = (false, None, false);
        let entry = Entry {
            cost,
            caller,
            waker,
            joined: now,
            due,
            is_woken,
            woken_at,
            is_holding_position,
        };
        self.activate(ticket, entry);
        ticket
    }

    pub fn remove(&mut self, ticket: Ticket) {
        debug_assert!(self.reservation.as_ref().is_none_or(|(owner, _)| *owner != ticket));
        let was_first = self.is_first(ticket);
        let entry = self.deactivate(ticket).or_else(|| self.skipped.remove(&ticket));
        self.wakeups.to_drop.extend(entry.map(|entry| entry.waker));
        if was_first {
            self.wake_first();
        }
    }

    /// Wakes the first waiter to retry.
    pub fn wake_first(&mut self) {
        if let Some((_, reservation)) = &mut self.reservation {
            // A refund can lower the level, so reset `leeway` to 0.
            reservation.leeway = Nanos::ZERO;
        }
        if let Some(first) = self.active.values_mut().next() {
            first.is_woken = true;
            self.wakeups.to_wake.push(first.waker.clone());
        }
    }

    /// Records that a waiter is being polled. If it was skipped, it regains its position.
    pub fn register_waker(&mut self, ticket: Ticket, waker: &Waker) {
        if let Some(entry) = self.skipped.remove(&ticket) {
            if self.active.range(..ticket).next().is_none() {
                // The displaced waiter may be sleeping with no timer, and now has to monitor this
                // one.
                self.wake_first();
            }
            self.activate(ticket, entry);
        }
        let Some(entry) = self.active.get_mut(&ticket) else { return };
        (entry.woken_at, entry.is_holding_position) = (None, false);
        if !entry.waker.will_wake(waker) {
            self.wakeups.to_drop.push(mem::replace(&mut entry.waker, waker.clone()));
        }
    }

    /// Returns and clears the waiter's wake-up flag.
    pub fn take_wakeup(&mut self, ticket: Ticket) -> bool {
        self.entry(ticket).is_some_and(|entry| mem::take(&mut entry.is_woken))
    }

    /// Records when the waiter's timer will wake it.
    pub fn set_due(&mut self, ticket: Ticket, due: Timestamp) {
        if let Some(entry) = self.entry(ticket) {
            entry.due = due;
        }
    }

    /// Sets the cost that an active waiter adds to the estimated wait of new waiters.
    pub fn set_cost(&mut self, ticket: Ticket, cost: Tokens) {
        if let Some(entry) = self.active.get_mut(&ticket) {
            self.tokens = self.tokens - u128::from(entry.cost.0) + u128::from(cost.0);
            entry.cost = cost;
        }
    }

    /// Records that the waiter is in another queue until `due`, and holds its position in this one.
    pub fn hold_position(&mut self, ticket: Ticket, due: Timestamp) {
        if let Some(entry) = self.entry(ticket) {
            (entry.is_holding_position, entry.is_woken, entry.due) = (true, false, due);
        }
    }

    /// For a waiter that is not first: checks the waiters ahead if a check is due, which may make
    /// it first, and returns the time of the next check.
    pub fn monitor_ahead(&mut self, ticket: Ticket, now: Timestamp) -> Timestamp {
        let Some(entry) = self.active.get_mut(&ticket) else { return Timestamp::NEVER };
        let joined = entry.joined;
        if !mem::take(&mut entry.is_woken) && now < entry.due {
            return entry.due;
        }
        let has_woken = self.check_stalled_before(ticket, now);
        let due = self.next_check_time(ticket, joined, now, has_woken.then_some(Nanos::ZERO));
        self.set_due(ticket, due);
        due
    }

    /// Checks every waiter for stalls, on behalf of a caller that is about to be denied because of
    /// them.
    pub fn check_all_stalled(&mut self, now: Timestamp) {
        self.check_stalled_before(Ticket(self.next_ticket), now);
    }

    /// Skips the leading waiters that have not responded to a wake-up, and wakes those that are
    /// overdue. Returns whether it woke any.
    pub fn check_stalled_before(&mut self, watcher: Ticket, now: Timestamp) -> bool {
        let is_stalled = |entry: &Entry| entry.woken_at.is_some_and(|at| now.since(at) >= GRACE);
        let waiters = self.active.len();
        while let Some((&ticket, first)) = self.active.range(..watcher).next()
            && is_stalled(first)
            && let Some(entry) = self.deactivate(ticket)
        {
            self.skipped.insert(ticket, entry);
        }
        if self.active.len() < waiters {
            match self.active.first_entry() {
                // It is being polled, but any wake-up since its last attempt went to the skipped
                // waiters.
                Some(first) if *first.key() == watcher => first.into_mut().is_woken = true,
                _ => self.wake_first(),
            }
        }
        // Stop at a waiter that was woken already, so that many watchers do not each traverse the
        // whole queue.
        let overdue =
            self.active.range_mut(..watcher).map(|(_, entry)| entry).take_while(|entry| {
                entry.caller == Caller::Future && entry.is_overdue(now) && entry.woken_at.is_none()
            });
        let mut has_woken = false;
        for entry in overdue {
            (entry.woken_at, has_woken) = (Some(now), true);
            self.wakeups.to_wake.push(entry.waker.clone());
        }
        has_woken
    }

    /// When a waiter should next check those ahead: just after its `estimated_wait`, or else after
    /// the first is due. The interval is proportional to its position, so that the total rate of
    /// checks is logarithmic in the queue's length.
    fn next_check_time(
        &self,
        ticket: Ticket,
        joined: Timestamp,
        now: Timestamp,
        estimated_wait: Option<Nanos>,
    ) -> Timestamp {
        let Some((first_ticket, first)) = self.active.range(..ticket).next() else { return now };
        // An upper bound on the number of waiters ahead, computed without traversing them.
        let position = (ticket.0 - first_ticket.0).min(self.active.len() as u64);
        let scaled = |duration: Nanos| Nanos(duration.0.saturating_mul(position));
        let next_check = match estimated_wait {
            Some(wait) => now.after(wait).after(GRACE),
            None if first.is_overdue(now) => now.after(scaled(GRACE)),
            None => first.due.after(scaled(GRACE)),
        };
        next_check.min(now.after(scaled(recheck_interval(now.since(joined)))))
    }

    fn first(&self) -> Option<&Entry> {
        self.active.values().next()
    }

    fn entry(&mut self, ticket: Ticket) -> Option<&mut Entry> {
        self.active.get_mut(&ticket).or_else(|| self.skipped.get_mut(&ticket))
    }

    fn activate(&mut self, ticket: Ticket, entry: Entry) {
        self.tokens += u128::from(entry.cost.0);
        let replaced = self.active.insert(ticket, entry);
        debug_assert!(replaced.is_none() && !self.skipped.contains_key(&ticket));
    }

    fn deactivate(&mut self, ticket: Ticket) -> Option<Entry> {
        self.active.remove(&ticket).inspect(|entry| self.tokens -= u128::from(entry.cost.0))
    }
}
