//! What this process knows about keys without a round trip: their own plans, their last snapshots,
//! recent denials, and leases.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::ArcSwap;
use crossbeam_utils::CachePadded;

use super::keys::Key;
use super::lease::Lease;
use super::outbox::Outbox;
use super::plan::PackedPlan;
use super::request::Decision;
use super::settings::Settings;
use super::snapshot::Snapshot;
use crate::clock::{Clock, DefaultClock, MonotonicClock};
use crate::outcome::{Denied, Granted, Outcome, Reason, Status};
use crate::quotas::cost::Costs;
use crate::quotas::memory::PerLimit;
use crate::sync::lock;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};

const SHARDS: usize = 64;
/// Demand stands at one to two lifetimes' worth, so a lease of an eighth is spent well in time.
const DEMAND_PER_LEASE: u64 = 8;

pub(super) struct Cache {
    shards: Box<[CachePadded<Mutex<Shard>>]>,
    default_plan: ArcSwap<PackedPlan>,
    keys_per_shard: usize,
    fast_clock: DefaultClock,
    steady_clock: MonotonicClock,
    denial_cache_ttl: Nanos,
    lease_tokens: Tokens,
    /// Where leases refund their unspent tokens. Its lock is taken inside a shard's.
    outbox: Arc<Outbox>,
}

#[derive(Default)]
struct Shard {
    entries: HashMap<KeyHash, Entry, ahash::RandomState>,
    own_plans: HashMap<KeyHash, OwnPlan, ahash::RandomState>,
    /// Every key that has a lease, and some that had one.
    leased_keys: HashSet<KeyHash, ahash::RandomState>,
    generations: Generations,
}

/// Counts local changes, so that a response from before one is not cached after it.
#[derive(Clone, Copy, Default)]
struct Generations {
    denials: u64,
    leases: u64,
}

#[derive(Default)]
struct OwnPlan {
    /// `None` once it is cleared. The version then stays, to overrule a restored older plan.
    plan: Option<Arc<PackedPlan>>,
    /// The latest that the server has confirmed for the key, or 0.
    version: u64,
}

struct Entry {
    snapshot: Arc<Snapshot>,
    received_at: Timestamp,
    /// Whether the fallback has been restored from the snapshot.
    is_in_fallback: bool,
    local_state: Option<Box<LocalState>>,
}

/// What only denied and hot keys have. It holds for the plan of the entry's snapshot.
#[derive(Default)]
struct LocalState {
    denial: Option<Cached<(PerLimit<Tokens>, Denied)>>,
    lease: Option<Cached<Lease>>,
    /// Tokens requested lately: halved for each lease lifetime since `demand_at`.
    demand: u64,
    demand_at: Timestamp,
    /// Until when a request for the next lease counts as in progress.
    renewing_until: Timestamp,
}

/// Part of a reply. It holds `until` a time counted from the request, which errs early, and its
/// own times count from `received_at`, which errs late.
struct Cached<T> {
    value: T,
    received_at: Timestamp,
    until: Timestamp,
}

/// A grant out of a lease.
pub(super) struct Leased {
    pub key: Key,
    pub granted: Granted,
    pub receipt: Arc<Snapshot>,
    pub costs: PerLimit<Tokens>,
}

/// A request that the server has to decide.
#[derive(Clone, Copy)]
pub(super) struct PendingRequest {
    /// How many tokens to lease along with it.
    pub lease: Tokens,
    sent_at: Timestamp,
    generations: Generations,
}

impl Cache {
    pub fn new(settings: &Settings, default_plan: Arc<PackedPlan>, outbox: Arc<Outbox>) -> Self {
        let average = settings.max_keys.div_ceil(SHARDS);
        Self {
            shards: (0..SHARDS).map(|_| CachePadded::default()).collect(),
            default_plan: default_plan.into(),
            // Keys fall unevenly, and a full shard evicts an eighth of them.
            keys_per_shard: average.saturating_add(average / 7 + 8 * average.isqrt() + 8),
            fast_clock: DefaultClock::new(),
            steady_clock: MonotonicClock::new(),
            denial_cache_ttl: settings.denial_cache_ttl.into(),
            lease_tokens: Tokens(settings.lease_tokens),
            outbox,
        }
    }

    /// The fast clock can differ between cores. That may stretch a denial, but must not a lease.
    #[inline]
    pub fn now(&self) -> Timestamp {
        if self.lease_tokens.is_zero() { self.fast_clock.now() } else { self.steady_clock.now() }
    }

    #[inline]
    fn shard(&self, key: KeyHash) -> MutexGuard<'_, Shard> {
        // A shard's own table hashes the key again.
        lock(&self.shards[key.0 as usize % SHARDS])
    }

    pub fn default_plan(&self) -> Arc<PackedPlan> {
        self.default_plan.load_full()
    }

    pub fn own_plan(&self, key: KeyHash) -> Option<Arc<PackedPlan>> {
        self.shard(key).own_plans.get(&key)?.plan.clone()
    }

    pub fn plan(&self, key: KeyHash) -> Arc<PackedPlan> {
        self.own_plan(key).unwrap_or_else(|| self.default_plan())
    }

    pub fn plan_version(&self, key: KeyHash) -> u64 {
        self.shard(key).own_plans.get(&key).map_or(0, |own| own.version)
    }

    pub fn set_plan(&self, key: KeyHash, plan: Option<Arc<PackedPlan>>, version: u64) {
        {
            let own_plans = &mut self.shard(key).own_plans;
            let own = own_plans.entry(key).or_default();
            (own.plan, own.version) = (plan, own.version.max(version));
            if own.plan.is_none() && own.version == 0 {
                own_plans.remove(&key);
            }
        }
        self.invalidate(key);
    }

    /// Records the version that the server has given to a plan that this process has set.
    pub fn confirm_plan_version(&self, key: KeyHash, version: u64) {
        if version > 0 {
            let own_plans = &mut self.shard(key).own_plans;
            let own = own_plans.entry(key).or_default();
            own.version = own.version.max(version);
        }
    }

    pub fn set_default_plan(&self, plan: Arc<PackedPlan>) {
        self.default_plan.store(plan);
        for mut shard in self.shards.iter().map(|shard| lock(shard)) {
            shard.generations.denials += 1;
            shard.generations.leases += 1;
            shard.entries.values_mut().for_each(|entry| entry.local_state = None);
        }
    }

    /// The key's usage has changed, so its last denial no longer holds.
    pub fn invalidate_denial(&self, key: KeyHash) {
        let mut shard = self.shard(key);
        shard.generations.denials += 1;
        if let Some(local_state) = shard.get_local_state(key) {
            local_state.denial = None;
        }
    }

    /// The key was blocked, reset or given a plan, which ends its denial and its lease.
    pub fn invalidate(&self, key: KeyHash) {
        let mut shard = self.shard(key);
        shard.generations.denials += 1;
        shard.generations.leases += 1;
        if let Some(local_state) = shard.get_local_state(key) {
            (local_state.denial, local_state.lease) = (None, None);
        }
    }

    /// Ends the leases that have expired, or with `includes_valid` all of them.
    pub fn end_leases(&self, includes_valid: bool) {
        if self.lease_tokens.is_zero() {
            return;
        }
        for mut shard in self.shards.iter().map(|shard| lock(shard)) {
            let (Shard { entries, leased_keys, .. }, now) = (&mut *shard, self.now());
            leased_keys.retain(|key| {
                let state = entries.get_mut(key).and_then(|entry| entry.local_state.as_mut());
                state.is_some_and(|state| {
                    state.end_lease_if(|lease| includes_valid || !lease.is_valid_at(now));
                    state.lease.is_some()
                })
            });
        }
    }

    /// Ends a lease that cannot cover `costs`, so that the server has its unspent tokens when it
    /// decides the request.
    #[inline]
    pub fn end_insufficient_lease(&self, key: KeyHash, costs: Costs) {
        if !self.lease_tokens.is_zero()
            && let Some(local_state) = self.shard(key).get_local_state(key)
        {
            local_state.end_lease_if(|cached| {
                let Lease { receipt, unspent, .. } = &cached.value;
                let costs = receipt.plan.costs(costs).unwrap_or_default();
                !cached.is_valid_at(self.now()) || costs.iter().any(|cost| cost > unspent)
            });
        }
    }

    /// The cost on every limit, if it is one that a lease can cover.
    #[inline]
    fn leasable_cost(&self, plan: &PackedPlan, costs: &[Tokens]) -> Option<Tokens> {
        let cost = *costs.first().filter(|cost| (Tokens(1)..=self.lease_tokens).contains(cost))?;
        let allows_leases = plan.in_flight.is_none() && !plan.lease_lifetime.is_zero();
        (allows_leases && costs.iter().all(|other| *other == cost)).then_some(cost)
    }

    /// Decides from a lease or a recent denial, if there is one.
    #[inline(always)]
    pub fn decide_from_cache(&self, key: KeyHash, costs: Costs) -> Option<Result<Leased, Denied>> {
        let mut shard = self.shard(key);
        let Entry { snapshot, local_state, .. } = shard.entries.get_mut(&key)?;
        let (local_state, plan) = (local_state.as_mut()?, &snapshot.plan);
        // Read under the lock, so that waiting for it cannot stretch a lease.
        let (costs, now) = (plan.costs(costs).ok()?, self.now());
        if let Some(cost) = self.leasable_cost(plan, &costs)
            && let Some(known) = local_state.lease.as_mut().filter(|known| known.is_valid_at(now))
            && let Some(left) = known.value.unspent.checked_sub(cost)
        {
            known.value.unspent = left;
            let Lease { key, status, ref receipt, .. } = known.value;
            let full_after = known.remaining_duration(status.full_after, now);
            let status = Status { remaining: status.remaining + left, full_after, ..status };
            let leased =
                Leased { key, granted: Granted { status }, receipt: Arc::clone(receipt), costs };
            local_state.record_demand(cost, now, plan.lease_lifetime);
            return Some(Ok(leased));
        }
        let known = local_state.denial.as_ref().filter(|known| known.is_valid_at(now))?;
        let (denied_costs, denied) = &known.value;
        let status = Status {
            full_after: known.remaining_duration(denied.status.full_after, now),
            ..denied.status
        };
        (*denied_costs == costs).then(|| {
            Err(Denied { status, wait: known.remaining_duration(denied.wait, now), ..*denied })
        })
    }

    /// Records the start of a request. With `costs`, it may request a lease too.
    pub fn start_request(
        &self,
        key: KeyHash,
        plan: &PackedPlan,
        costs: &[Tokens],
    ) -> PendingRequest {
        let (mut shard, now) = (self.shard(key), self.now());
        let mut pending =
            PendingRequest { lease: Tokens::ZERO, sent_at: now, generations: shard.generations };
        if let Some(cost) = self.leasable_cost(plan, costs)
            && let Some(entry) = shard.entries.get_mut(&key)
        {
            let local_state = entry.local_state.get_or_insert_default();
            local_state.record_demand(cost, now, plan.lease_lifetime);
            let requested =
                (local_state.demand / DEMAND_PER_LEASE).min(self.lease_tokens.0) / cost.0 * cost.0;
            // The server tracks one lease for each process, so the old one ends first.
            local_state.end_lease_if(|lease| !lease.is_valid_at(now) || lease.value.unspent < cost);
            if local_state.lease.is_none() && now >= local_state.renewing_until && requested > 0 {
                (pending.lease, local_state.renewing_until) =
                    (Tokens(requested), now.after(plan.lease_lifetime));
            }
        }
        pending
    }

    /// Caches the key's `snapshot`, from the response to a request that was sent at `sent_at`.
    pub fn record_response(&self, key: KeyHash, snapshot: &Arc<Snapshot>, sent_at: Timestamp) {
        let (mut shard, received_at) = (self.shard(key), self.now());
        let (snapshot, is_in_fallback) = (Arc::clone(snapshot), false);
        if let Some(entry) = shard.entries.get_mut(&key) {
            // Callers read their responses in any order. The server's clock can step back, so it
            // orders only those that were in progress together.
            let order = |snapshot: &Snapshot| (snapshot.now, snapshot.position);
            if sent_at <= entry.received_at && order(&snapshot) < order(&entry.snapshot) {
                return;
            }
            let is_same_plan = Arc::ptr_eq(&entry.snapshot.plan, &snapshot.plan);
            let mut local_state = entry.local_state.take().filter(|_| is_same_plan);
            if let Some(local_state) = &mut local_state {
                local_state.end_lease_if(|_| !snapshot.blocked_for.is_zero());
            }
            *entry = Entry { snapshot, received_at, is_in_fallback, local_state };
        } else {
            shard.evict_entries(self.keys_per_shard, received_at);
            shard
                .entries
                .insert(key, Entry { snapshot, received_at, is_in_fallback, local_state: None });
        }
    }

    /// Keeps the lease or the denial in the response to `pending`.
    pub fn insert_decision(
        &self,
        key: Key,
        costs: &[Tokens],
        pending: PendingRequest,
        decision: &Decision,
        outcome: Outcome,
    ) {
        // The end of an in-flight request is unpredictable, so that denial is not cached.
        let denial = outcome.err().filter(|denied| denied.reason != Reason::InFlight);
        if pending.lease.is_zero() && (denial.is_none() || self.denial_cache_ttl.is_zero()) {
            return;
        }
        // It is created first, so that every path that does not cache it refunds it.
        let lease =
            outcome.ok().filter(|_| !decision.leased.is_zero()).map(|Granted { status }| {
                let (receipt, outbox) = (Arc::clone(&decision.snapshot), Arc::clone(&self.outbox));
                Lease { key, unspent: decision.leased, status, receipt, outbox }
            });
        let (mut shard, received_at) = (self.shard(key.hash), self.now());
        let Shard { entries, leased_keys, generations, .. } = &mut *shard;
        let Some(entry) = entries.get_mut(&key.hash) else { return };
        let local_state = entry.local_state.get_or_insert_default();
        if !pending.lease.is_zero() {
            local_state.renewing_until = Timestamp::default();
        }
        if !Arc::ptr_eq(&entry.snapshot.plan, &decision.snapshot.plan) {
            return;
        }
        // A later response may have shown a ban already.
        if let Some(value) = lease
            && generations.leases == pending.generations.leases
            && entry.snapshot.blocked_for.is_zero()
        {
            let until = pending.sent_at.after(decision.lease_lifetime);
            local_state.lease = Some(Cached { value, received_at, until });
            leased_keys.insert(key.hash);
        } else if let Some(denied) = denial
            && generations.denials == pending.generations.denials
        {
            let until = pending.sent_at.after(denied.wait.min(self.denial_cache_ttl));
            local_state.denial = Some(Cached { value: (costs.into(), denied), received_at, until });
        }
    }

    /// Calls `restore` with the key's last snapshot and its age, once for each snapshot.
    pub fn restore_fallback(&self, key: KeyHash, restore: impl FnOnce(&Snapshot, Nanos)) {
        if let Some(entry) =
            self.shard(key).entries.get_mut(&key).filter(|entry| !entry.is_in_fallback)
        {
            entry.is_in_fallback = true;
            restore(&entry.snapshot, self.now().since(entry.received_at));
        }
    }

    /// Whether the fallback is more current than the cached snapshot.
    pub fn is_in_fallback(&self, key: KeyHash) -> bool {
        self.shard(key).entries.get(&key).is_none_or(|entry| entry.is_in_fallback)
    }
}

impl Shard {
    fn get_local_state(&mut self, key: KeyHash) -> Option<&mut LocalState> {
        self.entries.get_mut(&key)?.local_state.as_deref_mut()
    }

    /// If the shard is full, evicts the keys that have recovered, and at least the eighth that
    /// have the lowest eviction priority.
    fn evict_entries(&mut self, capacity: usize, now: Timestamp) {
        if self.entries.len() >= capacity {
            let eviction_priority = |(key, entry): (&KeyHash, &Entry)| {
                (entry.snapshot.eviction_priority(now.since(entry.received_at)), *key)
            };
            let mut priorities: Vec<_> = self.entries.iter().map(eviction_priority).collect();
            priorities.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
            let count = priorities
                .partition_point(|(eviction_priority, _)| *eviction_priority == 0.0)
                .max(capacity / 8);
            priorities[..count].iter().for_each(|(_, key)| _ = self.entries.remove(key));
        }
    }
}

impl LocalState {
    /// The refund of unspent tokens invalidates the cached denial.
    fn end_lease_if(&mut self, predicate: impl FnOnce(&Cached<Lease>) -> bool) {
        let ended = self.lease.take_if(|lease| predicate(lease));
        if ended.is_some_and(|lease| !lease.value.unspent.is_zero()) {
            self.denial = None;
        }
    }

    #[inline]
    fn record_demand(&mut self, cost: Tokens, now: Timestamp, lifetime: Nanos) {
        let age = now.since(self.demand_at);
        if age >= lifetime {
            (self.demand, self.demand_at) = (self.demand >> (age.0 / lifetime.0).min(63), now);
        }
        self.demand = self.demand.saturating_add(cost.0);
    }
}

impl<T> Cached<T> {
    #[inline]
    fn is_valid_at(&self, now: Timestamp) -> bool {
        (self.received_at..self.until).contains(&now)
    }

    /// What is left at `now` of a duration in the reply.
    #[inline]
    fn remaining_duration(&self, duration: Nanos, now: Timestamp) -> Nanos {
        if duration == Nanos::NEVER {
            Nanos::NEVER
        } else {
            duration.saturating_sub(now.since(self.received_at))
        }
    }
}
