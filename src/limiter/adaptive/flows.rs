//! The fair-share accounts of one priority. A flow is one tenant's requests at that priority.
//!
//! This is self-clocked fair queuing on slot time. A flow's virtual time advances by an estimate of
//! a request's slot time at admission, divided by the tenant's weight, and is corrected at release.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::samples::GROUP_COUNT;
use crate::units::{KeyHash, Nanos, Timestamp};

/// Idle flows are evicted at this interval of insertions. One that had a single request is kept for
/// one interval, so that a flood of invented tenants does not displace the regular ones.
const EVICTION_INTERVAL: u64 = 2_048;
const REGULAR_RETENTION: u64 = 8 * EVICTION_INTERVAL;

/// A flow is heavy once it has had a denial, or this many requests at once under overload.
const HEAVY_REQUEST_COUNT: u64 = 6;

/// A waiter's sequence number.
pub(super) type Ticket = u64;

/// Nanoseconds of slot time divided by weight, with 16 fractional bits. It cannot overflow.
type VirtualTime = i128;

/// Ties are broken by arrival order.
type IndexEntry = (VirtualTime, Ticket, KeyHash);

/// The record of an admission under contention, which its release completes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receipt {
    tenant: KeyHash,
    charged: Nanos,
    pub group: u8,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FlowStatus {
    pub backlog_length: u64,
    /// The in-flight count divided by the weight.
    pub weighted_in_flight: u64,
    /// Whether the flow is overloaded, and has no credit for one more waiter.
    pub exceeds_share: bool,
}

#[derive(Debug)]
pub(super) struct Flow {
    /// In ascending order.
    pub backlog: VecDeque<Ticket>,
    /// Counts only requests that were admitted under contention.
    in_flight: u64,
    pub weight: u32,
    /// Until this time the flow counts as overloaded, because it had a denial.
    pub overloaded_until: Timestamp,
    virtual_time: VirtualTime,
    /// A moving average of the flow's slot times.
    estimate: Nanos,
    /// The value of `Flows::insertion_count` at which the flow was inserted.
    sequence_number: u64,
    /// The value of `Flows::insertion_count` from which the flow can be evicted if it is idle.
    retained_until: u64,
    /// The group of the flow's latency samples; see `GROUP_COUNT`.
    group: u8,
}

impl Flow {
    fn to_virtual(&self, slot_time: Nanos) -> VirtualTime {
        (VirtualTime::from(slot_time.0) << 16) / VirtualTime::from(self.weight)
    }

    /// The virtual finish times of the first and the last waiter.
    fn to_index_entries(&self, tenant: KeyHash) -> Option<[IndexEntry; 2]> {
        let (first, last) = (*self.backlog.front()?, *self.backlog.back()?);
        let cost = self.to_virtual(self.estimate);
        let last_finish = self.virtual_time + cost * self.backlog.len() as VirtualTime;
        Some([(self.virtual_time + cost, first, tenant), (last_finish, last, tenant)])
    }
}

#[derive(Debug, Default)]
pub(super) struct Flows {
    flows: HashMap<KeyHash, Flow, ahash::RandomState>,
    /// The flows with a backlog, by the finish time of their first and of their last waiter.
    by_first_waiter: BTreeSet<IndexEntry>,
    by_last_waiter: BTreeSet<IndexEntry>,
    /// The highest finish time of any admitted request.
    virtual_clock: VirtualTime,
    insertion_count: u64,
    waiter_count: usize,
    /// Until this time the priority counts as overloaded, because it had a denial.
    pub overloaded_until: Timestamp,
}

impl Flows {
    pub fn waiter_count(&self) -> usize {
        self.waiter_count
    }

    /// The waiter to admit next.
    pub fn first_waiter(&self) -> Option<Ticket> {
        self.by_first_waiter.first().map(|(_, ticket, _)| *ticket)
    }

    /// The waiter that would be admitted last.
    pub fn last_waiter(&self) -> Option<Ticket> {
        self.by_last_waiter.last().map(|(_, ticket, _)| *ticket)
    }

    /// Whether every waiter's flow has received less than its share.
    pub fn is_backlog_within_share(&self) -> bool {
        self.by_last_waiter.last().is_none_or(|(finish_time, ..)| *finish_time < self.virtual_clock)
    }

    /// Summarizes the flow of `tenant` for a new request. A new flow starts at the virtual clock, with
    /// `estimate`. An idle one is lifted, so that it keeps at most `max_credit` of unused share.
    pub fn activate(
        &mut self,
        tenant: KeyHash,
        weight: u32,
        estimate: Nanos,
        max_credit: Nanos,
        now: Timestamp,
    ) -> FlowStatus {
        let is_new = !self.flows.contains_key(&tenant);
        if is_new {
            self.insertion_count += 1;
            if self.insertion_count.is_multiple_of(EVICTION_INTERVAL) {
                self.evict_idle_flows();
            }
        }
        let flow = self.flows.entry(tenant).or_insert_with(|| Flow {
            backlog: VecDeque::new(),
            in_flight: 0,
            weight,
            overloaded_until: Timestamp::default(),
            virtual_time: self.virtual_clock,
            estimate,
            sequence_number: self.insertion_count,
            retained_until: 0,
            group: 0,
        });
        flow.retained_until =
            self.insertion_count + if is_new { EVICTION_INTERVAL } else { REGULAR_RETENTION };
        if flow.backlog.is_empty() {
            flow.weight = weight;
            let min_virtual_time = self.virtual_clock - flow.to_virtual(max_credit);
            flow.virtual_time = flow.virtual_time.max(min_virtual_time);
        }
        let backlog_cost = flow.to_virtual(flow.estimate) * (flow.backlog.len() + 1) as VirtualTime;
        // Credit needs a longer backlog only if other flows' waiters would take the slots meanwhile.
        let has_credit = flow.virtual_time + backlog_cost < self.virtual_clock
            && self.waiter_count > flow.backlog.len();
        FlowStatus {
            backlog_length: flow.backlog.len() as u64,
            weighted_in_flight: flow.in_flight / u64::from(flow.weight),
            exceeds_share: now < flow.overloaded_until && !has_credit,
        }
    }

    fn evict_idle_flows(&mut self) {
        self.flows.retain(|_, flow| {
            flow.in_flight > 0
                || !flow.backlog.is_empty()
                || flow.retained_until > self.insertion_count
        });
    }

    /// Applies `change` to the flow of `tenant`, if it has one, and updates the indexes.
    pub fn update<T>(&mut self, tenant: KeyHash, change: impl FnOnce(&mut Flow) -> T) -> Option<T> {
        let flow = self.flows.get_mut(&tenant)?;
        let (old_entries, old_length) = (flow.to_index_entries(tenant), flow.backlog.len());
        let result = change(flow);
        self.waiter_count = self.waiter_count + flow.backlog.len() - old_length;
        if flow.backlog.is_empty() {
            // Bounds the memory of idle flows.
            flow.backlog.shrink_to(4);
        }
        let new_entries = flow.to_index_entries(tenant);
        if new_entries != old_entries {
            if let Some([first, last]) = old_entries {
                self.by_first_waiter.remove(&first);
                self.by_last_waiter.remove(&last);
            }
            if let Some([first, last]) = new_entries {
                self.by_first_waiter.insert(first);
                self.by_last_waiter.insert(last);
            }
        }
        Some(result)
    }

    /// Charges an admission to the active flow of `tenant`, and returns its receipt.
    pub fn charge(&mut self, tenant: KeyHash, now: Timestamp) -> Receipt {
        let is_shared = now < self.overloaded_until && self.flows.len() > 1;
        let charged = self.update(tenant, |flow| {
            flow.in_flight += 1;
            flow.virtual_time += flow.to_virtual(flow.estimate);
            let request_count = flow.in_flight + flow.backlog.len() as u64;
            let is_heavy = now < flow.overloaded_until || request_count >= HEAVY_REQUEST_COUNT;
            if is_shared && is_heavy {
                flow.group = 1 + (flow.sequence_number % (GROUP_COUNT as u64 - 1)) as u8;
            }
            (Receipt { tenant, charged: flow.estimate, group: flow.group }, flow.virtual_time)
        });
        let (receipt, finish_time) = charged.expect("an active flow is not evicted");
        self.virtual_clock = self.virtual_clock.max(finish_time);
        receipt
    }

    /// Replaces the estimate that `receipt` charged with the actual `slot_time`.
    pub fn complete(&mut self, receipt: Receipt, slot_time: Nanos) {
        self.update(receipt.tenant, |flow| {
            flow.in_flight -= 1;
            flow.virtual_time += flow.to_virtual(slot_time) - flow.to_virtual(receipt.charged);
            flow.estimate = Nanos(flow.estimate.0 - flow.estimate.0 / 8 + slot_time.0 / 8);
        });
    }
}
