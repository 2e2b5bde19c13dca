//! A commit on a row of `Quotas`, against everything else that can touch that row.

use std::panic;
use std::sync::Mutex;

use super::*;
use crate::loom_tests::call::{Operation, Reply};
use crate::loom_tests::shim::TORN;
use crate::loom_tests::subject::Subject;
use crate::quotas::cost::Costs;
use crate::quotas::memory::{self, Admission, Memory};
use crate::units::{KeyHash, Tokens};
use crate::{AnyPolicy, Ban, Plan, Reason};

/// Which plan `SetPolicy` changes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scope {
    DefaultPlan,
    OwnPlan,
}

/// `Cancel` cancels an admission, by the order in which they were made, and `Charge` settles the
/// first. `SetPolicy` changes the limit `a`, and `ClearPlan` clears an own plan. `Available` gives what
/// is left of each limit, and then what is in flight, as decimal digits.
struct Rows {
    memory: Memory,
    plan: Plan,
    scope: Scope,
    admissions: Mutex<Vec<Admission>>,
}

impl Rows {
    fn take_admission(&self, index: usize) -> Admission {
        std::mem::take(&mut self.admissions.lock().unwrap()[index])
    }
}

impl Subject for Rows {
    fn call(&self, target: usize, operation: Operation) -> Reply {
        let (memory, key) = (&self.memory, KeyHash(target as u64 + 1));
        let decide = |cost, operation| {
            let (costs, mut admission) =
                (Costs { named: &[], otherwise: Tokens(cost) }, Admission::default());
            let outcome = memory.decide(key, costs, operation, &mut admission);
            self.admissions.lock().unwrap().extend(outcome.is_ok().then_some(admission));
            outcome.into()
        };
        match operation {
            Acquire(cost) => decide(cost, memory::Operation::Take),
            Peek(cost) => decide(cost, memory::Operation::Peek),
            Cancel(index) => {
                let mut admission = self.take_admission(index);
                for name in admission.names() {
                    memory.settle(key, &mut admission, name.as_str(), Tokens::ZERO).unwrap();
                }
                if admission.is_in_flight {
                    memory.release(key);
                }
                Reply::Done
            }
            Charge(cost) => memory
                .settle(key, &mut self.take_admission(0), "a", Tokens(cost))
                .map(Reply::from)
                .unwrap(),
            Reset => {
                memory.reset(key);
                Reply::Done
            }
            Available => {
                let usage = memory.usage(key);
                let digits =
                    usage.limits.iter().map(|limit| limit.remaining).chain([usage.in_flight]);
                digits.fold(0, |number, digit| 10 * number + digit).into()
            }
            SetPolicy(policy) => {
                let mut plan = self.plan.clone();
                plan.limits[0].1 = policy;
                let changed = match self.scope {
                    Scope::DefaultPlan => memory.set_default_plan(&plan),
                    Scope::OwnPlan => memory.set_plan(key, Some(&plan)),
                };
                changed.map(Reply::from).unwrap()
            }
            ClearPlan => memory.set_plan(key, None).map(Reply::from).unwrap(),
            operation => panic!("quotas have no {operation:?}"),
        }
    }
}

/// A table of two slots, and two more in an overflow tier.
fn build_race(plan: Plan, scope: Scope) -> Race {
    Race::new((plan.clone(), scope), move |clock| Rows {
        memory: Memory::new(&plan, 2, Box::new(clock)).unwrap(),
        plan: plan.clone(),
        scope,
        admissions: Mutex::default(),
    })
}

fn race_on(plan: Plan) -> Race {
    build_race(plan, Scope::DefaultPlan)
}

fn one_limit(policy: AnyPolicy) -> Plan {
    Plan::new().limit("a", policy)
}

fn two_limits(first: AnyPolicy, second: AnyPolicy) -> Plan {
    one_limit(first).limit("b", second)
}

fn is_blocked(reply: &Reply) -> bool {
    matches!(reply, Reply::Denied(denied) if denied.reason() == Reason::Blocked)
}

/// Both fit the first limit, so the one that loses the second rolls back.
fn race_two_commits(policy: fn(u64) -> AnyPolicy) {
    let race = race_on(two_limits(policy(5), policy(2)).in_flight(3))
        .without_stale_reads()
        .given([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)]);
    assert_ends(&race.probe(ALICE, [0]).assert_guarantee(SameVerdicts), 1, 302);
}

fn race_for_the_last_request_in_flight() {
    let race = race_on(one_limit(token_bucket(5)).in_flight(2))
        .given([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)]);
    assert_ends(&race.probe(ALICE, [0]).assert_guarantee(Exact), 1, 32);
}

fn race_a_commit_against_settlements() {
    for (settlement, left) in [(Cancel(0), 41), (Charge(3), 12)] {
        let race = race_on(one_limit(token_bucket(5)).in_flight(3))
            .without_stale_reads()
            .given([Acquire(2).at(0)])
            .thread([settlement.at(0)])
            .thread([Acquire(1).at(0)]);
        assert_ends(&race.probe(ALICE, [0]).assert_guarantee(Exact), 1, left);
    }
}

/// Alice and Bob have recovered. Carol takes Alice's slot, unless Alice has spent there first.
fn race_a_commit_against_an_eviction() {
    race_on(one_limit(token_bucket(2)))
        .without_stale_reads()
        .given([Acquire(0).at(0).on(ALICE), Acquire(0).at(0).on(BOB)])
        .thread([Acquire(1).at(0).on(ALICE)])
        .thread([Acquire(0).at(0).on(CAROL)])
        .probe(ALICE, [0])
        .probe(CAROL, [0])
        .check_each(|history| {
            let counts: Vec<_> = history.probed.iter().map(Reply::count).collect();
            assert_eq!((history.grants(), &*counts), (2, &[10, 20][..]), "{history:?}");
        });
}

/// The watched limit has one token left, so one call is admitted and the other starts a ban.
fn race_commits_for_the_watched_limit() {
    let ban =
        Ban::new("a", std::time::Duration::from_secs(9)).doubling_up_to(std::time::Duration::MAX);
    let race = race_on(two_limits(token_bucket(2), token_bucket(5)).ban(ban))
        .without_stale_reads()
        .given([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)])
        .probe(ALICE, [0])
        .then([Peek(1).at(8_999), Peek(1).at(9_000)]);
    let histories = race.assert_guarantee(SameVerdicts);
    assert_ends(&histories, 1, 30);
    for History { probed, .. } in &histories {
        assert!(is_blocked(&probed[1]) && !probed[2].is_denied(), "one ban of 9 s: {probed:?}");
    }
}

fn race_a_commit_against_a_change(scope: Scope) {
    let race = build_race(one_limit(token_bucket(3)).in_flight(3), scope)
        .without_stale_reads()
        .given([Acquire(1).at(0)])
        .thread([SetPolicy(fixed(5)).at(0)])
        .thread([Acquire(1).at(0)]);
    assert_ends(&race.probe(ALICE, [0]).assert_guarantee(Exact), 1, 32);
}

#[test]
fn a_commit_against_a_commit() {
    in_own_process(|| EACH_RULE.into_iter().for_each(race_two_commits));
}

#[test]
fn two_commits_for_the_last_request_in_flight() {
    race_for_the_last_request_in_flight();
}

#[test]
fn a_commit_against_a_settlement() {
    race_a_commit_against_settlements();
}

/// The second charge has leaked when it is cancelled. The level that it saw may have included the
/// first, which is no reason to refund it out of the third.
#[test]
fn a_level_that_was_read_during_a_refund_allows_no_later_refund() {
    let race = race_on(one_limit(token_bucket(16)))
        .without_stale_reads()
        .given([Acquire(8).at(0)])
        .thread([Cancel(0).at(0)])
        .thread([Acquire(4).at(0)])
        .then([Acquire(8).at(500), Cancel(1).at(500), Available.at(500)]);
    race.check_each(|history| assert_eq!(history.probed[2].count(), 80, "{history:?}"));
}

/// The key is exhausted, and already banned or not. Either order leaves it without a ban.
#[test]
fn a_violation_against_a_reset() {
    for attempts in [1, 2] {
        let ban = Ban::new("a", std::time::Duration::from_secs(9));
        race_on(one_limit(token_bucket(2)).ban(ban))
            .without_stale_reads()
            .given([Acquire(2).at(0); 2].into_iter().take(attempts))
            .thread([Reset.at(0)])
            .thread([Acquire(1).at(0)])
            .then([Peek(1).at(0)])
            .check_each(|history| assert!(!history.probed[0].is_denied(), "{history:?}"));
    }
}

#[test]
fn a_commit_against_a_reader() {
    race_on(two_limits(token_bucket(2), token_bucket(3)))
        .given([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)])
        .thread([Peek(1).at(0)])
        .probe(ALICE, [0])
        .assert_guarantee(SameVerdicts);
}

/// Carol evicts Alice, who has used less than Bob. A reader must never see Carol's usage as Alice's.
#[test]
fn a_reader_against_an_eviction() {
    let histories = race_on(one_limit(token_bucket(5)))
        .without_stale_reads()
        .given([Acquire(1).at(0), Acquire(2).at(0).on(BOB)])
        .thread([Acquire(4).at(0).on(CAROL)])
        .thread([Available.at(0)])
        .assert_guarantee(Exact);
    assert_eq!(histories.len(), 2, "before the eviction, and after it");
}

#[test]
fn a_commit_against_an_eviction() {
    in_own_process(race_a_commit_against_an_eviction);
}

#[test]
fn a_commit_against_a_ban() {
    race_commits_for_the_watched_limit();
}

/// One thread is denied by `b` because of the other, which then needs the last tokens of `a`.
#[test]
fn tokens_that_are_rolled_back_start_no_ban() {
    let ban = Ban::new("a", std::time::Duration::from_secs(9));
    let race = race_on(two_limits(token_bucket(3), token_bucket(2)).ban(ban))
        .without_stale_reads()
        .given([Acquire(1).at(0)])
        .thread([Acquire(1).at(0)])
        .thread([Acquire(1).at(0), Acquire(1).at(0)]);
    let histories = race.probe(ALICE, [0]).histories();
    assert_ends(&histories, 1, 100);
    assert!(!histories.iter().flat_map(History::events).any(|event| is_blocked(&event.reply)));
}

/// The cancel is of usage from before the reset, and must not come out of what is spent after it.
#[test]
fn a_refund_against_a_reset() {
    let race = race_on(one_limit(fixed(5)))
        .without_stale_reads()
        .given([Acquire(2).at(0)])
        .thread([Reset.at(0), Acquire(2).at(0)])
        .thread([Cancel(0).at(0)]);
    assert_ends(&race.probe(ALICE, [0]).assert_guarantee(Exact), 1, 30);
}

#[test]
fn a_commit_against_a_change_of_the_default_plan() {
    in_own_process(|| race_a_commit_against_a_change(Scope::DefaultPlan));
}

#[test]
fn a_commit_against_a_move_to_an_own_plan() {
    in_own_process(|| race_a_commit_against_a_change(Scope::OwnPlan));
}

#[test]
fn a_release_against_a_move_from_an_own_plan() {
    in_own_process(|| {
        for (change, left) in [(ClearPlan, 10), (SetPolicy(token_bucket(5)), 50)] {
            let race = build_race(one_limit(token_bucket(1)).in_flight(1), Scope::OwnPlan)
                .without_stale_reads()
                .given([SetPolicy(token_bucket(3)).at(0), Acquire(0).at(0)])
                .thread([change.at(0)])
                .thread([Cancel(0).at(0)]);
            assert_ends(&race.probe(ALICE, [0]).assert_guarantee(Exact), 0, left);
        }
    });
}

#[test]
fn a_reader_against_a_move_to_an_own_plan() {
    build_race(one_limit(token_bucket(3)), Scope::OwnPlan)
        .without_stale_reads()
        .given([Acquire(1).at(0)])
        .thread([SetPolicy(token_bucket(5)).at(0)])
        .thread([Available.at(0)])
        .assert_guarantee(Exact);
}

#[test]
fn a_torn_cas_fails_the_models_of_a_commit() {
    TORN.set(true);
    let models: [fn(); 7] = [
        || race_two_commits(token_bucket),
        race_for_the_last_request_in_flight,
        race_a_commit_against_settlements,
        race_a_commit_against_an_eviction,
        race_commits_for_the_watched_limit,
        || race_a_commit_against_a_change(Scope::DefaultPlan),
        || race_a_commit_against_a_change(Scope::OwnPlan),
    ];
    for (index, model) in models.into_iter().enumerate() {
        assert!(panic::catch_unwind(model).is_err(), "model {index} misses a torn CAS");
    }
}
