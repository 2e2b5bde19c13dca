//! A sharded bucket's lease slots and leases.
//!
//! Leases make some tokens unavailable, so outcomes need not match any order. The invariants are
//! that the burst is never exceeded, a denial is early by at most the leases, and no token is lost.

use std::sync::Mutex;

use super::*;
use crate::limiter::sharded::pool::{Lease, Pool};
use crate::loom_tests::call::{Operation, Reply};
use crate::loom_tests::clock::ScriptedClock;
use crate::loom_tests::race::Event;
use crate::loom_tests::subject::Subject;
use crate::units::{KeyHash, Tokens};
use crate::{Rate, TokenBucket};

/// Gives two lease slots, with a lease of two tokens each.
const BURST: u64 = 512;
const LEASE_SLOTS: u64 = 2;

/// A call's target is its lease, which replaces the thread-local.
struct Leases {
    pool: Pool<ScriptedClock>,
    leases: [Mutex<Lease>; 3],
}

impl Subject for Leases {
    fn call(&self, target: usize, operation: Operation) -> Reply {
        let mut lease = self.leases[target].try_lock().unwrap();
        match operation {
            Acquire(cost) => match lease.after(Tokens(cost)) {
                Some(rest) => {
                    *lease = rest;
                    Reply::Done
                }
                None => self.pool.renew_lease(&mut lease, Tokens(cost)).into(),
            },
            Refund(amount) => {
                // Only reservations are refunded, and never by more than a plain refund would.
                self.pool.reserve(Tokens::ZERO).unwrap();
                self.pool.engine.refund(KeyHash::NONE, Tokens(amount));
                Reply::Done
            }
            ReleaseLease => {
                self.pool.release_slot(&mut lease);
                Reply::Done
            }
            Available => {
                self.pool.decide(Tokens(1)).map_or(0, |granted| granted.remaining() + 1).into()
            }
            operation => panic!("a sharded bucket has no {operation:?}"),
        }
    }
}

/// A bucket with `left` tokens, which every lease has seen, after the `given` costs.
fn bucket(left: u64, given: &[(usize, u64)]) -> (Race, u64) {
    bucket_at(Rate::per_hour(1), left, given)
}

fn bucket_at(rate: Rate, left: u64, given: &[(usize, u64)]) -> (Race, u64) {
    let policy = TokenBucket::new(rate).burst(BURST).initial(left);
    let race = Race::new(policy, move |clock| {
        let pool = Pool::new(policy, clock, LEASE_SLOTS).unwrap();
        let leases =
            [(); 3].map(|()| Mutex::new(Lease { remaining: Tokens(left), ..Lease::default() }));
        Leases { pool, leases }
    });
    let calls = given.iter().map(|&(lease, cost)| Acquire(cost).at(0).on(lease));
    (race.given(calls), left - given.iter().map(|(_, cost)| cost).sum::<u64>())
}

fn assert_sound(race: Race, left: u64) {
    let race = race.then([0, 1, 2].map(|lease| ReleaseLease.at(0).on(lease))).probe(0, [0]);
    for history in race.histories() {
        let costs = |denied| {
            history.events().filter_map(move |event| match event.call.operation {
                Acquire(cost) if event.reply.is_denied() == denied => Some(cost),
                _ => None,
            })
        };
        let unspent = left.checked_sub(costs(false).sum());
        let unspent = unspent.unwrap_or_else(|| panic!("over the limit: {history:?}"));
        assert_eq!(history.probed[3], Reply::Count(unspent), "{history:?}");
        assert!(costs(true).all(|cost| cost + BURST / 128 > unspent), "{history:?}");
    }
}

#[test]
fn lease_slot_acquisition_against_full_burst_request() {
    let (race, left) = bucket(8, &[]);
    let race = race.thread([Acquire(1).at(0), Acquire(2).at(0)]).thread([Acquire(7).at(0).on(1)]);
    assert_sound(race, left);
}

#[test]
fn two_lease_renewals_with_capacity_for_one() {
    let (race, left) = bucket(14, &[(0, 1), (1, 1), (0, 2), (1, 2)]);
    let calls = |lease| [Acquire(3).at(0).on(lease), Acquire(2).at(0).on(lease)];
    assert_sound(race.thread(calls(0)).thread(calls(1)), left);
}

#[test]
fn two_threads_race_for_last_lease_slot() {
    let (race, left) = bucket(9, &[(2, 1), (2, 2)]);
    let calls = |lease| [Acquire(1).at(0).on(lease), Acquire(2).at(0).on(lease)];
    assert_sound(race.thread(calls(0)).thread(calls(1)), left);
}

#[test]
fn lease_release_against_request_for_unreported_tokens() {
    let (race, left) = bucket(8, &[(0, 1), (0, 2)]);
    let race =
        race.thread([ReleaseLease.at(0)]).thread([6, 5].map(|cost| Acquire(cost).at(0).on(1)));
    assert_sound(race, left);
}

/// The refund restores the word that the costlier call read before the lease slot was acquired. At
/// the faster rate the head has no bits for a generation counter.
#[test]
fn refund_against_full_burst_request() {
    for rate in [Rate::per_hour(1), Rate::per_second(20_000_000_000)] {
        let (race, left) = bucket_at(rate, 8, &[]);
        let race = race
            .thread([Acquire(1).at(0), Refund(1).at(0), Acquire(2).at(0)])
            .thread([Acquire(8).at(0).on(1)]);
        for history in race.histories() {
            let ([refunded, _, leased], [everything]) =
                (&history.threads[0][..], &history.threads[1][..])
            else {
                unreachable!()
            };
            let granted = |event: &Event, cost| if event.reply.is_denied() { 0 } else { cost };
            let spent = granted(refunded, 1) + granted(leased, 2) + granted(everything, 8);
            assert!(spent <= left + 1, "{rate:?} {history:?}");
        }
    }
}
