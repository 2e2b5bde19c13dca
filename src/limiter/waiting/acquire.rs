//! A wait for one or more claims.
//!
//! It queues on whichever limit denies it, and holds no tokens on the others. Once it is served it
//! acquires all the claims, or else refunds that one and moves to the queue of the next denial.
//!
//! Other waiters could starve it. So after a few moves it holds its position in each queue that it
//! leaves for one of a higher [`rank`], and the tokens there accumulate for it. It never holds a
//! position while it waits at a lower rank, so there is no deadlock.

use std::ptr;
use std::task::Waker;

use super::claim_waiter::ClaimWaiter;
use crate::algorithm::Ahead;
use crate::clock::{Clock, SharedReading};
use crate::limiter::Claim;
use crate::limiter::combined::{InlineClaims, Reservations, distinct, record, take_all, take_rest};
use crate::outcome::{Denied, Granted, Outcome};
use crate::state::RawReservation;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};
use crate::wait::queue::{Caller, recheck_interval};
use crate::wait::{Pause, Progress, Wait};
use crate::wait::{TimedOut, WaitRequest, Waiter};

/// The number of moves before a caller starts to hold its queue positions, which delays others.
const MAX_MOVES_WITHOUT_HOLDING: usize = 2;

/// A key ranks below a whole limiter, since a position that is held there delays fewer callers.
fn rank(claim: &Claim) -> impl Ord + use<> {
    (claim.key == KeyHash::NONE, ptr::from_ref(claim.limiter).addr(), claim.key)
}

/// The key, among the first claim's queues, of the queue for callers with the same set of limits.
fn group_key(claims: &[Claim]) -> KeyHash {
    // The keys are hashed with a secret already.
    const HASHER: ahash::RandomState = ahash::RandomState::with_seeds(1, 2, 3, 4);
    let identity = |claim: &Claim| (ptr::from_ref(claim.limiter).addr(), claim.key);
    let hash = |claim| HASHER.hash_one(identity(claim));
    KeyHash(claims.iter().map(hash).fold(0, u64::wrapping_add))
}

/// Grants the claims if that needs no wait and overtakes no waiter. Such callers stay out of the
/// group's queue, where they would count as each other's waiters.
#[inline(always)]
pub(super) fn try_grant_all(
    claims: InlineClaims,
    keep: Option<&mut Reservations>,
) -> Option<Granted> {
    let has_no_waiters = claims.covers_all_claims()
        && claims.all(
            #[inline(always)]
            |_, claim| claim.limiter.queues().are_empty(),
        );
    if has_no_waiters || overtakes_no_waiter(claims.slice) {
        take_all(claims, true, keep).ok()
    } else {
        None
    }
}

#[cold]
#[inline(never)]
fn overtakes_no_waiter(claims: &[Claim]) -> bool {
    claims.iter().all(|claim| claim.cost.is_zero())
        || !claims.iter().any(Claim::has_waiters_ahead)
            && !claims[0].limiter.queues().has_waiters(group_key(claims))
}

pub(super) struct Acquire<'a> {
    /// Not empty.
    claims: &'a [Claim<'a>],
    max_wait: Nanos,
    caller: Caller,
    started: Timestamp,
    has_paused: bool,
    stage: Stage<'a>,
    moves: usize,
    /// Queue positions that are held without a reservation. All rank below the current queue.
    held_positions: Vec<ClaimWaiter<'a>>,
    /// Callers with the same several limits queue together, so that only one of them moves
    /// between queues and they keep their order.
    group: Option<Waiter<'a>>,
    /// Receives the grant's reservations.
    pub keep: Option<&'a mut Reservations>,
}

/// Each index is that of a claim.
enum Stage<'a> {
    /// In no claim's queue.
    Unqueued,
    Queued(usize, ClaimWaiter<'a>),
    /// The claims fit individually but not together, as when a table has a slot for one of two
    /// keys. No queue would delay the caller, so it sleeps until this time.
    Sleeping(usize, Timestamp),
}

impl<'a> Acquire<'a> {
    /// `claims` must not be empty. An empty call has been granted on the fast path.
    pub fn new(claims: &'a [Claim<'a>], max_wait: Nanos, caller: Caller) -> Self {
        Self {
            claims,
            max_wait,
            caller,
            started: claims[0].limiter.now(),
            has_paused: false,
            stage: Stage::Unqueued,
            moves: 0,
            held_positions: Vec::new(),
            group: None,
            keep: None,
        }
    }

    fn elapsed(&self) -> Nanos {
        if self.has_paused { self.claims[0].limiter.now().since(self.started) } else { Nanos::ZERO }
    }

    fn timeout(&self) -> Nanos {
        if self.max_wait == Nanos::NEVER {
            Nanos::NEVER
        } else {
            self.max_wait.saturating_sub(self.elapsed())
        }
    }

    /// The maximum wait over all claims behind `waiters` others of the group, or else the denial
    /// with the longest wait.
    fn estimate_group_wait(&self, waiters: usize, max_wait: Nanos) -> Result<Nanos, Denied> {
        let waits = distinct(self.claims).map(|(index, claim)| {
            // The other waiters' costs are unknown, so the estimate assumes the minimum. The first
            // of them may hold a reservation, which the limiter's state includes already.
            let min_cost = claim.cost.min(Tokens(1));
            let tokens = Tokens(waiters.saturating_sub(1) as u64 * min_cost.0);
            let ahead = Ahead { waiters, tokens, min_cost };
            let request = claim.wait_request(max_wait, self.caller);
            request
                .admit(claim.estimate_wait(ahead), ahead)
                .map_err(|denied| denied.at_index(index))
        });
        let severity = |wait: &Result<Nanos, Denied>| match wait {
            Ok(wait) => (false, *wait),
            Err(denied) => (true, denied.wait),
        };
        waits.max_by_key(severity).unwrap_or(Ok(Nanos::ZERO))
    }

    /// Waits to be first among callers with the same limits.
    fn wait_for_group_head(&mut self, waker: &Waker) -> Result<Option<Pause>, Denied> {
        let group = match self.group.take() {
            Some(group) => group,
            None => {
                let request = self.claims[0].wait_request(self.max_wait, self.caller);
                let request =
                    WaitRequest { key: group_key(self.claims), cost: Tokens::ZERO, ..request };
                Waiter::join(request, |ahead| {
                    self.estimate_group_wait(ahead.waiters, self.max_wait).map(Some)
                })?
            }
        };
        match self.group.insert(group).when_first(waker, |_, _| Progress::Done(())) {
            Progress::Done(Ok(())) => Ok(None),
            Progress::Done(Err(TimedOut)) => {
                self.estimate_group_wait(0, Nanos::ZERO)?;
                Err(self.claims[0].timed_out())
            }
            Progress::Paused(pause) => Ok(Some(pause)),
        }
    }

    /// The index of the first claim that would overtake a waiter with priority. A new caller
    /// overtakes no waiter. One that was `served` in a queue overtakes all except those that hold
    /// their positions.
    fn find_blocked_claim(&self, served: Option<usize>) -> Option<usize> {
        let is_own = |claim: &Claim| {
            self.held_positions
                .iter()
                .any(|held_positions| held_positions.claim.is_on_same_limit(claim))
        };
        let blocked = distinct(self.claims).find(|(index, claim)| match served {
            None => claim.has_waiters_ahead(),
            Some(served) => served != *index && !is_own(claim) && claim.is_behind_held_position(),
        });
        blocked.map(|(index, _)| index)
    }

    /// Leaves the current queue for that of the claim at `index`.
    fn move_to(&mut self, index: usize) -> Result<(), Denied> {
        if let Stage::Queued(_, left) = std::mem::replace(&mut self.stage, Stage::Unqueued) {
            self.moves += 1;
            if self.moves > MAX_MOVES_WITHOUT_HOLDING {
                self.held_positions.push(left);
            }
        }
        for (_, claim) in distinct(self.claims).filter(|(other, _)| *other == index) {
            self.held_positions
                .retain(|held_positions| rank(&held_positions.claim) <= rank(&claim));
            let waiter = match self
                .held_positions
                .iter()
                .position(|held_positions| held_positions.claim.is_on_same_limit(&claim))
            {
                Some(position) => self.held_positions.swap_remove(position),
                None => ClaimWaiter::join(claim, self.timeout(), self.caller)
                    .map_err(|denied| denied.at_index(index))?,
            };
            self.stage = Stage::Queued(index, waiter);
        }
        Ok(())
    }

    fn sleep_until_retry(&mut self, denied: Denied) -> Result<Pause, Denied> {
        let wait = denied.wait_within(self.timeout())?.min(recheck_interval(self.elapsed()));
        let until = self.claims[denied.index()].limiter.now().after(wait);
        self.held_positions.clear();
        self.stage = Stage::Sleeping(denied.index(), until);
        Ok(Pause::ForTokens(until))
    }

    fn try_advance(&mut self, waker: &Waker) -> Result<Progress<Granted>, Denied> {
        if self.claims.len() > 1 && matches!(self.stage, Stage::Unqueued) {
            if self.group.is_none()
                && let Some(granted) =
                    try_grant_all(InlineClaims::new(self.claims), self.keep.as_deref_mut())
            {
                return Ok(Progress::Done(granted));
            }
            if let Some(pause) = self.wait_for_group_head(waker)? {
                return Ok(Progress::Paused(pause));
            }
        }
        let mut denial_count = 0;
        loop {
            let held: Option<(usize, RawReservation)> = match &mut self.stage {
                Stage::Sleeping(index, until) if self.claims[*index].limiter.now() < *until => {
                    return Ok(Progress::Paused(Pause::ForTokens(*until)));
                }
                Stage::Unqueued | Stage::Sleeping(..) => None,
                Stage::Queued(index, waiter) => match waiter.advance(waker) {
                    Progress::Paused(pause) => return Ok(Progress::Paused(pause)),
                    Progress::Done(Ok(reservation)) => Some((*index, reservation)),
                    Progress::Done(Err(denied)) => return Err(denied.at_index(*index)),
                },
            };
            if let Some(next) = self.find_blocked_claim(held.map(|(index, _)| index)) {
                if let Some((index, reservation)) = &held {
                    self.claims[*index].undo(reservation);
                }
                self.move_to(next)?;
                continue;
            }
            let keep = self.keep.as_deref_mut();
            let taken = match held {
                Some(_) => take_rest(self.claims, held, SharedReading::default(), true, keep),
                None => take_all(InlineClaims::new(self.claims), true, keep),
            };
            match taken {
                Ok(granted) => return Ok(Progress::Done(granted)),
                Err(denied) if denial_count > self.claims.len() => {
                    return self.sleep_until_retry(denied).map(Progress::Paused);
                }
                Err(denied) => self.move_to(denied.index())?,
            }
            denial_count += 1;
        }
    }

    /// Records, in each queue where it holds a position, when it will next be polled.
    fn hold_positions(&self, waker: &Waker, pause: Pause) {
        if let Some(group) = &self.group
            && !matches!(self.stage, Stage::Unqueued)
        {
            let duration = pause.until().since(self.clock().now());
            group.hold_position(waker, duration);
            self.held_positions
                .iter()
                .for_each(|held_positions| held_positions.hold_position(waker, duration));
        }
    }
}

impl Wait for Acquire<'_> {
    type Output = Outcome;

    fn advance(&mut self, waker: &Waker) -> Progress<Outcome> {
        let outcome = match self.try_advance(waker) {
            Ok(Progress::Done(granted)) => Ok(granted),
            Err(denied) => Err(denied),
            Ok(Progress::Paused(pause)) => {
                self.has_paused = true;
                self.hold_positions(waker, pause);
                return Progress::Paused(pause);
            }
        };
        let waited = if cfg!(feature = "metrics") { self.elapsed() } else { Nanos::ZERO };
        Progress::Done(record(self.claims, outcome, waited))
    }

    fn clock(&self) -> &dyn Clock {
        match self.stage {
            Stage::Unqueued => self.claims[0].limiter.clock(),
            Stage::Queued(index, _) | Stage::Sleeping(index, _) => {
                self.claims[index].limiter.clock()
            }
        }
    }
}
