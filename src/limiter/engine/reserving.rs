//! The operations that create or refund a [`RawReservation`].

use super::Engine;
use crate::algorithm::{Ahead, Receipt, ReserveRequest, Rule, State, Step};
use crate::clock::{Clock, SharedReading};
use crate::outcome::{Denied, Granted, status_of};
use crate::state::{ActivePolicy, Call, Holder, RawReservation, Store, refund_step};
use crate::units::{KeyHash, Nanos, PolicyVersion, Timestamp, Tokens};
use crate::wait::queue::Queue;

impl<H: Holder, C: Clock> Engine<H, C> {
    /// The fast path of a waiting method: grants `cost` if that needs no wait and overtakes no
    /// waiter.
    #[inline(always)]
    pub fn try_grant_now(&self, key: KeyHash, cost: Tokens) -> Option<Granted> {
        if !cost.is_zero() && self.queues.has_waiters(key) {
            return None;
        }
        let granted = self.update(
            key,
            #[inline(always)]
            move |ActivePolicy { rule, .. }, state, now| {
                if rule.shapes() {
                    let mode = self.queues.reserve_mode();
                    let request = ReserveRequest { cost, max_wait: Nanos::ZERO, mode };
                    rule.reserve(state, now, request).map(|reserved| Some(reserved.ok()?.granted))
                } else {
                    rule.admit(state, now, cost).map(Result::ok)
                }
            },
        )?;
        self.metrics.decided(true);
        Some(granted)
    }

    /// The estimated wait for `cost` behind those `ahead`, as a denial. The wait is zero if it
    /// would be admitted now.
    pub fn estimate_wait(&self, key: KeyHash, cost: Tokens, ahead: Ahead) -> Denied {
        self.read(key, |ActivePolicy { rule, .. }, state, now, table_full| {
            match rule.estimate_wait(state, now, cost, ahead) {
                Ok(wait) => table_full
                    .filter(|_| !cost.is_zero())
                    .unwrap_or_else(|| status_of(rule.check(state, now, Tokens::ZERO)).deny(wait)),
                Err(denied) => denied,
            }
        })
    }

    /// Spends tokens now or, on a bucket, for use within `request.max_wait`. It takes the queue's
    /// lock only to reserve ahead while there may be waiters.
    pub fn reserve(&self, key: KeyHash, request: ReserveRequest) -> Result<RawReservation, Denied> {
        let reserved = self.update(
            key,
            #[inline(always)]
            |active, state, now| match reserve(active, state, now, request) {
                // Checked after the word was read: a waiter's reservation is either in that word,
                // in which case its queue is visible too, or it makes the CAS fail.
                Step::Commit(_, Ok(reservation))
                    if !reservation.wait.is_zero() && self.queues.may_have_waiters(key) =>
                {
                    Step::Keep(Ok(None))
                }
                step => step.map(|reserved| reserved.map(Some)),
            },
        )?;
        match reserved {
            Some(reservation) => Ok(reservation),
            None => self.queues.lock(key, |queue| self.reserve_locked(key, queue, request)),
        }
    }

    /// Whether `peek` would grant at the time of `reading`.
    #[inline(always)]
    pub fn fits(&self, key: KeyHash, cost: Tokens, reading: &mut SharedReading) -> bool {
        self.peek_at(key, cost, reading.read(&self.clock)).is_ok()
    }

    /// The fast path of `reserve`: the tokens are available at the time of `reading`, and there is
    /// no race. `None` spends nothing, and the caller falls back to `reserve` with a fresh reading.
    #[inline(always)]
    pub fn reserve_now(
        &self,
        key: KeyHash,
        cost: Tokens,
        may_shape: bool,
        reading: &mut SharedReading,
    ) -> Option<RawReservation> {
        let (clock, at) = (&self.clock, reading.read(&self.clock));
        self.holder.with(
            #[inline(always)]
            |store, predecessor| {
                let active = store.active();
                if may_shape && active.rule.shapes() {
                    return Some(None);
                }
                let reserved = store.update_once(
                    Call { key, clock, at, predecessor },
                    #[inline(always)]
                    |state, now| {
                        let reservation =
                            |scheduled| RawReservation::new(scheduled, active, state, now);
                        active
                            .rule
                            .reserve_now(state, now, cost)
                            .map(|reserved| reserved.ok().map(reservation))
                    },
                );
                Some(reserved.flatten())
            },
        )
    }

    /// As `reserve`, for a caller that holds the lock of the key's queue.
    #[inline(never)]
    pub fn reserve_locked(
        &self,
        key: KeyHash,
        queue: &mut Queue,
        request: ReserveRequest,
    ) -> Result<RawReservation, Denied> {
        let reservation =
            self.update(key, |active, state, now| reserve(active, state, now, request))?;
        if let Some((_, earlier)) = &mut queue.reservation {
            earlier.is_last = false;
        }
        Ok(reservation)
    }

    /// When every reservation will be due, if the last one was for `cost`, and the policy version.
    pub fn backlog(&self, key: KeyHash, cost: Tokens) -> (Timestamp, PolicyVersion) {
        self.read(key, |active, state, now, _| {
            (now.after(active.rule.backlog(state, now, cost)), active.version)
        })
    }

    /// Gives back as much of `amount` as mints nothing, and says how much that is. It wakes
    /// nobody, so it can be called under a queue's lock.
    pub fn undo(&self, key: KeyHash, reservation: &RawReservation, amount: Tokens) -> Tokens {
        if amount.is_zero() {
            return Tokens::ZERO;
        }
        self.holder.with(|store, predecessor| {
            let (active, mut receipt) = (store.active(), reservation.receipt);
            // A step's own time may be stale, and the clock may have stepped back behind the state.
            let is_ahead = |state: State| {
                let due = active.rule.position(State { word: 0, ..state }, reservation.due);
                active.rule.position(state, self.now()) < due
            };
            let step = |state: State, now| {
                if state.generation == State::UNUSED.generation
                    || active.version == reservation.version
                        && state.generation != reservation.generation
                {
                    // The key was evicted or its receipts invalidated, so the reservation no longer counts.
                    Step::Keep(amount)
                } else if active.version != reservation.version {
                    undo_migrated(active, state, self.now(), (reservation, &mut receipt), amount)
                } else if reservation.is_last && is_ahead(state) {
                    // Only charges can have come after it, and nobody was promised a time for those.
                    active.rule.refund(state, now, amount).map(|()| amount)
                } else {
                    active.rule.undo(state, now, &mut receipt, amount)
                }
            };
            store.update(Call { key, clock: &self.clock, at: None, predecessor }, step)
        })
    }

    /// Refunds on a key that may have waiters. A refund can invalidate a reservation, which could
    /// then be neither undone nor counted, so the first waiter's is undone first and made again
    /// later.
    #[cold]
    pub(super) fn refund_under_lock(&self, key: KeyHash, amount: Tokens) {
        self.queues.lock(key, |queue| {
            // One that has later reservations behind it would lose its due time, so it is kept.
            if let Some((_, reservation)) =
                queue.reservation.take_if(|(_, reservation)| reservation.is_last)
            {
                self.undo(key, &reservation, reservation.cost());
            }
            self.update(key, |active, state, now| refund_step(&active.rule, state, now, amount));
        });
    }
}

#[inline(always)]
pub(crate) fn reserve(
    active: &ActivePolicy<impl Rule>,
    state: State,
    now: Timestamp,
    request: ReserveRequest,
) -> Step<Result<RawReservation, Denied>> {
    let reservation = |scheduled| RawReservation::new(scheduled, active, state, now);
    active.rule.reserve(state, now, request).map(|reserved| reserved.map(reservation))
}

/// Undoes a reservation that a change of policy has migrated as plain usage.
fn undo_migrated(
    active: &ActivePolicy<impl Rule>,
    state: State,
    now: Timestamp,
    (reservation, receipt): (&RawReservation, &mut Receipt),
    amount: Tokens,
) -> Step<Tokens> {
    // Nothing says where the new rule put tokens that were still to come, or what a policy in
    // between did with any.
    if reservation.due > active.since || active.version != reservation.version.next() {
        return Step::Keep(Tokens::ZERO);
    }
    let times = (reservation.due, now.max(active.since));
    reservation.expiry().undo_migrated((&active.rule, state), times, receipt, amount)
}
