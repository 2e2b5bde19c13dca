//! Permits that come to another cost than they were admitted for.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{Clock, Permit, Plan, Rate};

use crate::common::model::Model;
use crate::common::{bucket, millis, policies, secs};
use crate::{now, plan, quotas, remaining, tokens};

#[test]
fn settling_makes_one_limit_come_to_the_real_cost() {
    for policy in policies(Rate::per_hour(1_000)) {
        let (quotas, _) = quotas(plan("requests: 10/h").limit("tokens", policy));
        let permit = now(quotas.try_acquire("a", [("tokens", 800)])).unwrap();
        now(quotas.try_acquire("a", [("tokens", 100)])).unwrap();
        for cost in [650, 650, 900, 20] {
            permit.settle("tokens", cost).unwrap();
            assert_eq!(remaining(&quotas, "a"), [8, 900 - cost], "{policy:?}");
        }
        permit.cancel();
        assert_eq!(remaining(&quotas, "a"), [9, 900], "{policy:?}");
    }
}

#[test]
fn settling_late_refunds_no_other_request() {
    for policy in policies(Rate::per_minute(10)) {
        let (quotas, clock) = quotas(tokens(policy));
        let slow = now(quotas.try_acquire("a", 6)).unwrap();
        clock.advance(secs(70));
        now(quotas.try_acquire("a", 10)).unwrap();
        slow.cancel();
        assert_eq!(remaining(&quotas, "a"), [0], "{policy:?}");
    }
}

#[test]
fn a_busy_bucket_gets_an_overestimate_back_after_a_slow_request() {
    let (quotas, clock) = quotas(plan("tokens: 6000/min"));
    now(quotas.try_acquire("a", 5_000)).unwrap();
    let slow = now(quotas.try_acquire("a", 800)).unwrap();
    clock.advance(secs(20));
    now(quotas.try_acquire("a", 2_200)).unwrap();
    slow.settle("tokens", 300).unwrap();
    assert_eq!(remaining(&quotas, "a"), [500]);
}

#[test]
fn settling_after_a_reset_gives_nothing_back_and_still_charges() {
    for policy in policies(Rate::per_hour(10)) {
        let (quotas, _) = quotas(tokens(policy));
        let [lower, higher] = [(); 2].map(|()| now(quotas.try_acquire("a", 4)).unwrap());
        now(quotas.reset("a")).unwrap();
        now(quotas.try_acquire("a", 8)).unwrap();
        lower.cancel();
        higher.settle("tokens", 5).unwrap();
        assert_eq!(remaining(&quotas, "a"), [1], "{policy:?}");
    }
}

#[test]
fn a_permit_settles_by_name_across_a_change_of_plan() {
    let (olds, news) = (policies(Rate::per_hour(1_000)), policies(Rate::per_hour(2_000)));
    for (old, new) in olds.into_iter().flat_map(|old| news.map(|new| (old, new))) {
        let (quotas, clock) = quotas(tokens(old).limit("gone", old));
        clock.set(secs(1_000));
        let permit = now(quotas.try_acquire("a", [("tokens", 800)])).unwrap();
        quotas.set_plan("a", plan("added: 10/h").limit("tokens", new)).unwrap();
        for (name, cost) in [("tokens", 650), ("gone", 7), ("added", 3)] {
            permit.settle(name, cost).unwrap();
        }
        assert_eq!(remaining(&quotas, "a"), [7, 1_350], "{old:?} to {new:?}");
    }
}

#[test]
fn an_expired_charge_is_not_refunded_in_the_next_plan() {
    for old in policies(Rate::per_minute(10)) {
        let (quotas, clock) = quotas(tokens(old));
        let slow = now(quotas.try_acquire("a", 6)).unwrap();
        clock.advance(secs(70));
        now(quotas.try_acquire("a", 10)).unwrap();
        quotas.set_plan("a", tokens(policies(Rate::per_day(10))[3])).unwrap();
        slow.cancel();
        assert_eq!(remaining(&quotas, "a"), [0], "{old:?}");
    }
}

/// Whatever is settled when, the key never has more than if each request had cost its final amount
/// from the start.
#[test]
fn no_order_of_settling_leaves_more_than_the_real_costs_would() {
    for seed in (0..1_500).step_by(crate::SEED_STEP) {
        let rng = &mut Rng::with_seed(seed);
        let policy = policies(Rate::per_second(100))[seed as usize % 5];
        let (quotas, clock) = quotas(tokens(policy));
        let (mut requests, mut open) = (Vec::new(), Vec::<(usize, Permit)>::new());
        for _ in 0..40 {
            clock.advance(if rng.bool() { Duration::ZERO } else { millis(rng.u64(..400)) });
            let (time, cost) = (clock.now().as_nanos(), rng.u64(1..60));
            if rng.bool() && !open.is_empty() {
                let (request, permit) = &open[rng.usize(..open.len())];
                let (_, charged): &mut (u64, u64) = &mut requests[*request];
                *charged = rng.u64(..=*charged);
                permit.settle("tokens", *charged).unwrap();
            } else if let Ok(permit) = now(quotas.try_acquire("a", cost)) {
                open.push((requests.len(), permit));
                requests.push((time, cost));
            }
            let mut model = Model::new(policy, 16);
            requests.iter().for_each(|(at, cost)| model.spend(*at, *cost));
            assert!(remaining(&quotas, "a")[0] <= *model.available(time).end(), "seed {seed}");
        }
    }
}

#[test]
fn a_permit_outlives_its_quotas() {
    let (quotas, _) = quotas(Plan::new().in_flight(1));
    let permit = now(quotas.try_acquire("a", 1)).unwrap();
    drop(quotas);
    assert_eq!((permit.limit_name(), permit.remaining()), (None, u64::MAX));
    permit.cancel();
}

#[test]
fn an_earlier_refund_takes_nothing_from_a_later_one() {
    let (quotas, clock) = quotas(Plan::new().limit("tokens", bucket(1, 100)));
    now(quotas.try_acquire("a", 100)).unwrap().settle("tokens", 40).unwrap();
    let permit = now(quotas.try_acquire("a", 30)).unwrap();
    clock.advance(secs(35));
    permit.cancel();
    assert_eq!(remaining(&quotas, "a"), [95]);
}

#[test]
fn nothing_is_refunded_after_two_changes_of_policy() {
    let (quotas, _) = quotas(plan("tokens: 100/day"));
    let permit = now(quotas.try_acquire("a", 30)).unwrap();
    for (text, left) in [("tokens: 200/day", 170), ("tokens: 300/day", 270)] {
        quotas.set_plan("a", plan(text)).unwrap();
        // Changes with no request between them can reach Redis as one.
        assert_eq!(remaining(&quotas, "a"), [left]);
    }
    now(quotas.try_acquire("a", 50)).unwrap();
    permit.cancel();
    assert_eq!(remaining(&quotas, "a"), [220]);
}
