//! Decides who gets a slot under contention: by priority, then by fair share, then by arrival.
//!
//! The queue is long enough for a burst. A denial from a queue that has not been empty for a whole
//! default wait shows a standing queue, which only adds latency, so it is then kept short.
//!
//! A slot is handed to a waiter directly, so a waiter that is polled late delays no other.

use std::collections::HashMap;
use std::mem;
use std::task::Waker;

use smallvec::SmallVec;

use super::flows::{FlowStatus, Flows, Receipt, Ticket};
use super::priority::Priority;
use super::slots::{Admission, Slots};
use super::window::Demand;
use crate::units::{KeyHash, Nanos, Timestamp};

const DEFAULT_MAX_WAITERS: usize = 4_096;

/// The values that one operation on the queue depends on.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub slots: &'a Slots,
    pub now: Timestamp,
    pub limit: u64,
    pub mean_latency: Nanos,
    /// How long a denial marks its flow and priority as overloaded.
    pub overload_duration: Nanos,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum WaiterState {
    Waiting,
    /// The waiter has held a slot since this time.
    Admitted(Timestamp, Receipt),
    Denied,
}

#[derive(Debug)]
struct Entry {
    tenant: KeyHash,
    priority: Priority,
    deadline: Timestamp,
    waker: Option<Waker>,
    state: WaiterState,
}

/// The state of one priority.
#[derive(Debug, Default)]
struct Level {
    flows: Flows,
    /// The arrival time of the last waiter that found the queue empty.
    backlogged_since: Timestamp,
    /// Until this time the queue is kept short, because it was a standing queue.
    shedding_until: Timestamp,
    /// Until these times, `try_admit` reserves slots for this priority, and for other tenants in it.
    active_until: Timestamp,
    multi_tenant_until: Timestamp,
    last_tenant: Option<KeyHash>,
}

impl Level {
    /// Whether the priority is shedding, and has more waiters than keep the slots busy.
    fn has_excess_waiters(&self, Context { now, limit, .. }: Context) -> bool {
        let max_waiters =
            if self.flows.is_backlog_within_share() { limit + 16 } else { limit / 4 + 4 };
        now < self.shedding_until && self.flows.waiter_count() as u64 > max_waiters
    }

    /// Starts or extends shedding when the queue denies a request, unless it holds only a burst.
    fn extend_shedding(&mut self, Context { now, overload_duration, .. }: Context) {
        if now < self.shedding_until || now.since(self.backlogged_since) >= overload_duration {
            self.shedding_until = now.after(overload_duration);
        }
    }
}

/// Waking or dropping a waker runs foreign code, so both happen after the mutex is released.
pub(super) type Wakers = SmallVec<Waker, 2>;

#[derive(Debug)]
pub(super) struct FairQueue {
    /// Indexed by `Priority`.
    levels: [Level; 4],
    /// An entry stays until its waiter has read the result or is dropped.
    entries: HashMap<Ticket, Entry, ahash::RandomState>,
    next_ticket: Ticket,
    /// Holds only weights other than 1.
    weights: HashMap<KeyHash, u32, ahash::RandomState>,
    /// Requests that do not wait compete for slots until this time, because one was denied.
    contended_until: Timestamp,
    pub max_waiters: usize,
    pub demand: Demand,
    pub pending_wakers: Wakers,
}

impl FairQueue {
    pub fn new() -> Self {
        Self {
            levels: Default::default(),
            entries: HashMap::default(),
            next_ticket: 0,
            weights: HashMap::default(),
            contended_until: Timestamp::default(),
            max_waiters: DEFAULT_MAX_WAITERS,
            demand: Demand::default(),
            pending_wakers: Wakers::new(),
        }
    }

    pub fn count_waiters(&self) -> [usize; 4] {
        self.levels.each_ref().map(|level| level.flows.waiter_count())
    }

    pub fn set_weight(&mut self, tenant: KeyHash, weight: u32) {
        match weight {
            1 => self.weights.remove(&tenant),
            _ => self.weights.insert(tenant, weight),
        };
        for level in &mut self.levels {
            level.flows.update(tenant, |flow| flow.weight = weight);
        }
    }

    /// Publishes the limit and the queue's state, and hands the free slots to waiters.
    pub fn dispatch(&mut self, context: Context) {
        // `is_contended` must be set before the last check for a free slot; see `slots`.
        context.slots.publish(self.to_admission(context));
        while let Some(ticket) =
            self.levels.iter().rev().find_map(|level| level.flows.first_waiter())
        {
            let Entry { tenant, priority, deadline, .. } = self.entries[&ticket];
            if context.now > deadline {
                self.deny_waiter(ticket, context);
            } else if context.slots.take_above(0) {
                let receipt = self.levels[priority as usize].flows.charge(tenant, context.now);
                self.resolve_waiter(ticket, WaiterState::Admitted(context.now, receipt));
            } else {
                self.demand.has_waits = true;
                break;
            }
        }
        self.shed_overflow(context);
        self.demand.has_empty_queue |= self.count_waiters() == [0; 4];
        context.slots.publish(self.to_admission(context));
    }

    fn to_admission(&self, Context { now, limit, .. }: Context) -> Admission {
        let has_waiters = |level: &Level| level.flows.waiter_count() > 0;
        let shedding_index =
            self.levels.iter().rposition(|level| has_waiters(level) && now < level.shedding_until);
        Admission {
            limit,
            is_contended: self.levels.iter().any(has_waiters) || now < self.contended_until,
            min_priority: Priority::ALL[shedding_index.unwrap_or(0)],
        }
    }

    /// Denies the waiters that would be admitted last, until the queue is within its bounds.
    fn shed_overflow(&mut self, context: Context) {
        for index in 0..self.levels.len() {
            while let level = &self.levels[index]
                && let Some(ticket) = level.flows.last_waiter()
                && (self.count_waiters().iter().sum::<usize>() > self.max_waiters
                    || level.has_excess_waiters(context))
            {
                self.deny_waiter(ticket, context);
            }
        }
    }

    /// Registers a new request.
    fn activate_flow(
        &mut self,
        tenant: KeyHash,
        priority: Priority,
        context: Context,
    ) -> FlowStatus {
        let level = &mut self.levels[priority as usize];
        level.active_until = context.now.after(context.overload_duration);
        if level.last_tenant.replace(tenant).is_some_and(|last| last != tenant) {
            level.multi_tenant_until = level.active_until;
        }
        let weight = self.weights.get(&tenant).copied().unwrap_or(1);
        // Spending this much credit delays other flows by half of the default maximum wait.
        let max_credit = Nanos(context.overload_duration.0.saturating_mul(context.limit) / 2);
        level.flows.activate(tenant, weight, context.mean_latency, max_credit, context.now)
    }

    /// Decides a request that does not wait. With no queue to order such requests, each must leave
    /// slots free: some for higher priorities, and some in proportion to those that its flow holds.
    pub fn try_admit(
        &mut self,
        tenant: KeyHash,
        priority: Priority,
        context: Context,
    ) -> Option<Receipt> {
        // Waiters come first.
        self.dispatch(context);
        let in_flight = self.activate_flow(tenant, priority, context).weighted_in_flight;
        let (index, now) = (priority as usize, context.now);
        let higher_count =
            self.levels[index + 1..].iter().filter(|level| now < level.active_until).count() as u64;
        let tenant_reserve =
            if now < self.levels[index].multi_tenant_until { in_flight } else { 0 };
        let reserved = (higher_count * context.limit + tenant_reserve).div_ceil(8);
        let has_waiters = self.count_waiters() != [0; 4];
        if !has_waiters && context.slots.take_above(reserved.min(context.limit - 1)) {
            return Some(self.levels[index].flows.charge(tenant, now));
        }
        self.contended_until = now.after(context.overload_duration);
        self.record_denial(tenant, priority, context);
        None
    }

    /// Adds a waiter, unless its flow is overloaded and has a full backlog. Call `dispatch` next.
    pub fn push(
        &mut self,
        tenant: KeyHash,
        priority: Priority,
        deadline: Timestamp,
        context: Context,
    ) -> Option<Ticket> {
        let flow = self.activate_flow(tenant, priority, context);
        let level = &mut self.levels[priority as usize];
        if level.flows.waiter_count() == 0 {
            level.backlogged_since = context.now;
        }
        if context.now < level.shedding_until
            && flow.exceeds_share
            && flow.backlog_length >= (context.limit / 16).max(2)
        {
            level.extend_shedding(context);
            self.record_denial(tenant, priority, context);
            return None;
        }
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        self.levels[priority as usize].flows.update(tenant, |flow| flow.backlog.push_back(ticket));
        let state = WaiterState::Waiting;
        let entry = Entry { tenant, priority, deadline, waker: None, state };
        self.entries.insert(ticket, entry);
        Some(ticket)
    }

    /// Returns the state of a waiter, and removes its entry unless that is `Waiting`. In that
    /// case `waker` is swapped with the registered waker, which the caller drops after unlocking.
    pub fn poll_waiter(
        &mut self,
        ticket: Ticket,
        waker: &mut Option<Waker>,
        context: Context,
    ) -> WaiterState {
        let entry = self.entries.get_mut(&ticket).expect("a waiter has an entry");
        if matches!(entry.state, WaiterState::Waiting) {
            if context.now < entry.deadline {
                mem::swap(&mut entry.waker, waker);
                return WaiterState::Waiting;
            }
            self.deny_waiter(ticket, context);
        }
        // `resolve_waiter` has taken the entry's waker.
        self.remove_waiter(ticket).0
    }

    /// Removes a waiter's entry, and returns its state and its waker.
    pub fn remove_waiter(&mut self, ticket: Ticket) -> (WaiterState, Option<Waker>) {
        self.remove_from_backlog(ticket);
        let entry = self.entries.remove(&ticket).expect("a waiter has an entry");
        (entry.state, entry.waker)
    }

    /// Corrects the charge of a request that held its slot for `slot_time`.
    pub fn complete(&mut self, priority: Priority, receipt: Receipt, slot_time: Nanos) {
        self.levels[priority as usize].flows.complete(receipt, slot_time);
    }

    fn remove_from_backlog(&mut self, ticket: Ticket) {
        if let Entry { tenant, priority, state: WaiterState::Waiting, .. } = self.entries[&ticket] {
            self.levels[priority as usize].flows.update(tenant, |flow| {
                let index =
                    flow.backlog.binary_search(&ticket).expect("a waiter is in its backlog");
                flow.backlog.remove(index);
            });
        }
    }

    fn resolve_waiter(&mut self, ticket: Ticket, state: WaiterState) {
        self.remove_from_backlog(ticket);
        let entry = self.entries.get_mut(&ticket).expect("a waiter has an entry");
        entry.state = state;
        self.pending_wakers.extend(entry.waker.take());
    }

    fn deny_waiter(&mut self, ticket: Ticket, context: Context) {
        let Entry { tenant, priority, .. } = self.entries[&ticket];
        self.levels[priority as usize].extend_shedding(context);
        self.record_denial(tenant, priority, context);
        self.resolve_waiter(ticket, WaiterState::Denied);
    }

    fn record_denial(&mut self, tenant: KeyHash, priority: Priority, context: Context) {
        let level = &mut self.levels[priority as usize];
        let overloaded_until = context.now.after(context.overload_duration);
        level.flows.overloaded_until = overloaded_until;
        level.flows.update(tenant, |flow| flow.overloaded_until = overloaded_until);
        self.demand.has_denials = true;
    }
}
