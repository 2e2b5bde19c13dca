//! The shared side of a sharded bucket.
//!
//! A thread that holds a lease slot may spend one lease before it reports the spending. Every
//! decision leaves capacity for the leases of all occupied slots, so the bucket's level plus the
//! unreported spending never exceeds the burst.

use crossbeam_utils::CachePadded;

use crate::algorithm::{Bucket, Receipt, Rule, State, Step};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::limiter::engine::Engine;
use crate::outcome::{Denied, Granted, Outcome, Reason, Status};
use crate::policy::TokenBucket;
use crate::state::{ActivePolicy, Constant, Single};
use crate::sync::{AtomicU64, Ordering};
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};

/// Leases total at most the burst divided by this. Twice as much can be unavailable: spending that
/// is reported late counts from the time of the report, though it would have refilled, and its
/// lease is renewed.
const LEASE_DIVISOR: u64 = 128;
/// A lease of this size makes the amortized cost of a renewal negligible.
const TARGET_LEASE: u64 = 512;
const TARGET_SLOTS: u64 = 256;

pub(crate) type SharedBucket = Constant<Single<Bucket>>;

pub(crate) struct Pool<C> {
    pub engine: Engine<SharedBucket, C>,
    lease: Tokens,
    slot_count: u64,
    occupied_slots: CachePadded<AtomicU64>,
    /// Non-zero once there has been a reservation, which may be refunded; see
    /// [`revalidate_grant`](Self::revalidate_grant).
    may_refund: AtomicU64,
}

/// One thread's state.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lease {
    /// The tokens that the thread may still spend without accessing the shared bucket.
    pub left: Tokens,
    /// The status of the shared bucket at this thread's last access.
    pub remaining: Tokens,
    pub full_after: Nanos,
    pub has_slot: bool,
}

/// A grant, and the leased tokens for which it left capacity.
#[derive(Clone, Copy)]
struct Spent {
    granted: Granted,
    cost: Tokens,
    at: Timestamp,
    leased: Tokens,
}

impl Lease {
    /// The state of a thread that has no lease slot, and has just read the bucket's status.
    #[inline(always)]
    pub fn from_status(Status { remaining, full_after, .. }: Status) -> Self {
        Self { left: Tokens::ZERO, remaining, full_after, has_slot: false }
    }

    /// The lease once `cost` is spent from it, if it covers that.
    #[inline(always)]
    pub fn after(self, cost: Tokens) -> Option<Self> {
        let left = self.left.checked_sub(cost).filter(|_| !cost.is_zero() || self.has_slot)?;
        Some(Self { left, ..self })
    }
}

impl<C: Clock> Pool<C> {
    /// Creates lease slots for at least `threads` threads, if the burst allows leases at all.
    pub fn new(policy: TokenBucket, clock: C, threads: u64) -> Result<Self, ConfigError> {
        let leased = policy.burst / LEASE_DIVISOR;
        let lease = (leased / threads).min(TARGET_LEASE).max(leased / TARGET_SLOTS.max(threads));
        Ok(Self {
            engine: Engine::new(policy, clock, |active| Ok(Single::new(active)))?,
            lease: Tokens(lease),
            slot_count: if lease > 1 { leased / lease } else { 0 },
            occupied_slots: CachePadded::new(AtomicU64::new(0)),
            may_refund: AtomicU64::new(0),
        })
    }

    #[inline(always)]
    pub fn has_slots(&self) -> bool {
        self.slot_count > 0
    }

    /// Whether the thread has a lease slot or should acquire one. A bucket that is nearly empty is
    /// decided exactly, so that no token is left unused in a lease.
    #[inline(always)]
    pub fn may_lease(&self, lease: Lease, cost: Tokens) -> bool {
        lease.has_slot || lease.remaining.saturating_sub(cost) >= self.lease + self.lease
    }

    /// Decides a cost that the lease does not cover, and renews the lease if there is capacity.
    #[inline(always)]
    pub fn renew_lease(&self, lease: &mut Lease, cost: Tokens) -> Outcome {
        if !lease.has_slot && self.may_lease(*lease, cost) && !cost.is_zero() && self.acquire_slot()
        {
            (lease.has_slot, lease.left) = (true, self.lease);
        }
        let unreported = if lease.has_slot { self.lease - lease.left } else { Tokens::ZERO };
        // The write that grants `cost` also fails the CAS of any decision that read a stale
        // `occupied_slots`.
        let mut outcome = self.decide(cost.saturating_add(unreported));
        if lease.has_slot && outcome.is_ok() {
            lease.left = self.lease;
        } else if lease.has_slot {
            self.release_slot(lease);
            outcome = self.decide(cost);
        }
        let Status { remaining, full_after, .. } = crate::outcome::status_of(outcome);
        (lease.remaining, lease.full_after) = (remaining, full_after);
        outcome
    }

    /// Spends `cost` if it fits in addition to the lease of every occupied slot.
    #[inline(always)]
    pub fn decide(&self, cost: Tokens) -> Outcome {
        loop {
            let (spent, ()) = self.spend(
                cost,
                #[inline(always)]
                move |active, state, now| {
                    active.rule.admit(state, now, cost).map(|outcome| Ok((outcome?, ())))
                },
            )?;
            // Relaxed: a refund that came before the CAS was acquired by it.
            if self.may_refund.load(Ordering::Relaxed) == 0 || self.revalidate_grant(spent) {
                return Ok(spent.granted);
            }
        }
    }

    /// Runs `take` if `cost` fits in addition to the lease of every occupied slot.
    #[inline(always)]
    fn spend<T>(
        &self,
        cost: Tokens,
        take: impl Fn(&ActivePolicy<Bucket>, State, Timestamp) -> Step<Result<(Granted, T), Denied>>
        + Copy,
    ) -> Result<(Spent, T), Denied> {
        self.engine.update(
            KeyHash::NONE,
            #[inline(always)]
            move |active @ ActivePolicy { rule, policy, .. }, state, now| {
                // Acquire, and after the word: a slot that is seen free has had its spending
                // charged, and the CAS either includes that charge or fails.
                let occupied =
                    if cost.is_zero() { 0 } else { self.occupied_slots.load(Ordering::Acquire) };
                debug_assert!(occupied <= self.slot_count);
                let leased = Tokens(occupied * self.lease.0);
                match rule.check(state, now, cost.saturating_add(leased)) {
                    Ok(Granted { status: Status { remaining, .. } }) => take(active, state, now)
                        .map(|outcome| {
                            let (granted, taken) = outcome?;
                            let status = Status { remaining, ..granted.status };
                            Ok((
                                Spent { granted: Granted { status }, cost, at: now, leased },
                                taken,
                            ))
                        }),
                    Err(mut denied) => {
                        denied.status.remaining = denied.status.remaining.saturating_sub(leased);
                        if cost.0 <= policy.limit() {
                            denied.reason = Reason::Exhausted;
                        }
                        Step::Keep(Err(denied))
                    }
                }
            },
        )
    }

    /// Whether a grant still fits in addition to the slots that are occupied now. If not, it is
    /// refunded.
    ///
    /// The write that follows the acquisition of a slot fails any CAS that read a stale
    /// `occupied_slots`, unless a refund has restored the word (ABA). A fast bucket's head has no
    /// spare bits to detect that.
    #[inline(never)]
    fn revalidate_grant(&self, Spent { granted, cost, at, leased }: Spent) -> bool {
        // Relaxed: a slot that was used before the grant's CAS was acquired by that CAS.
        let leased_now = Tokens(self.occupied_slots.load(Ordering::Relaxed) * self.lease.0);
        let fits = cost.is_zero() || leased_now.saturating_sub(leased) <= granted.status.remaining;
        if !fits {
            self.engine.update(KeyHash::NONE, |ActivePolicy { rule, .. }, state, now| {
                let mut receipt = Receipt { cost, due: rule.locate(at), ..Receipt::default() };
                rule.undo(state, now, &mut receipt, cost)
            });
        }
        fits
    }

    /// As `decide`, for tokens that may be refunded through the engine.
    #[cfg(any(feature = "tower", all(test, feature = "loom")))]
    pub fn reserve(&self, cost: Tokens) -> Result<crate::state::RawReservation, Denied> {
        use crate::algorithm::{ReserveMode, ReserveRequest};
        use crate::limiter::engine::reserving::reserve;

        // Relaxed: the reservation's CAS releases it. Reading first keeps the cache line shared.
        if self.may_refund.load(Ordering::Relaxed) == 0 {
            self.may_refund.store(1, Ordering::Relaxed);
        }
        let request = ReserveRequest { cost, max_wait: Nanos::ZERO, mode: ReserveMode::Immediate };
        loop {
            let (spent, reservation) = self.spend(cost, move |active, state, now| {
                reserve(active, state, now, request)
                    .map(|reserved| reserved.map(|reservation| (reservation.granted, reservation)))
            })?;
            if self.revalidate_grant(spent) {
                return Ok(reservation);
            }
        }
    }

    fn acquire_slot(&self) -> bool {
        // Relaxed: the slot is used only after a CAS on the word, which publishes it.
        let take = |occupied| (occupied < self.slot_count).then_some(occupied + 1);
        self.occupied_slots.try_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok()
    }

    /// Charges what was spent from the lease, and releases its slot.
    pub fn release_slot(&self, lease: &mut Lease) {
        if lease.has_slot {
            self.engine.charge(KeyHash::NONE, self.lease - lease.left);
            // Release: orders the charge before the slot becomes free; see `spend`.
            self.occupied_slots.fetch_sub(1, Ordering::Release);
            (lease.has_slot, lease.left) = (false, Tokens::ZERO);
        }
    }
}
