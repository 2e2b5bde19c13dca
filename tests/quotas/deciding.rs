//! All or nothing, debt, and requests in flight.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{Limiter, Plan, Rate, Reason};

use crate::common::{assert_agree, millis, policies, race, secs, wait};
use crate::{now, plan, quotas, remaining, tokens};

#[test]
fn a_request_spends_on_every_limit_or_on_none() {
    for policy in policies(Rate::per_minute(1_000)) {
        let (quotas, _) = quotas(plan("requests: 3/min").limit("tokens", policy));
        let permit = now(quotas.try_acquire("a", [("tokens", 500), ("tokens", 499)])).unwrap();
        assert_eq!(
            (permit.limit_name(), permit.index(), permit.remaining()),
            (Some("tokens"), 1, 1)
        );
        let denied = now(quotas.try_acquire("a", [("tokens", 2)])).unwrap_err();
        assert_eq!((denied.limit_name(), denied.index()), (Some("tokens"), 1));
        assert_eq!(denied.reason(), Reason::Exhausted);
        assert!(denied.to_string().starts_with("tokens: rate limited with 1 of 1000"));
        assert_eq!(now(quotas.peek("a", [("tokens", 2)])), Err(denied));
        assert_eq!(
            (remaining(&quotas, "a"), remaining(&quotas, "b")),
            (vec![2, 1], vec![3, 1_000])
        );
    }
}

#[test]
fn a_refusal_names_the_limit_with_the_longest_wait() {
    let (quotas, _) = quotas(plan("1 per second; 1 per hour; 1 per minute"));
    now(quotas.try_acquire("a", [])).unwrap();
    let denied = now(quotas.try_acquire("a", [])).unwrap_err();
    assert_eq!((denied.limit_name(), denied.retry_after()), (Some("hour"), Some(secs(3_600))));
    let denied = now(quotas.try_acquire("a", [("second", 2)])).unwrap_err();
    assert_eq!((denied.limit_name(), denied.reason()), (Some("second"), Reason::TooLarge));
}

#[test]
fn an_unknown_name_is_refused_and_spends_nothing() {
    let (quotas, _) = quotas(plan("tokens: 10/s"));
    let cost = [("tokens", 1), ("token", 0)];
    for denied in [
        now(quotas.try_acquire("a", cost)).err(),
        now(quotas.acquire("a", cost)).err(),
        now(quotas.peek("a", cost)).err(),
    ] {
        let denied = denied.unwrap();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::UnknownLimit, None));
    }
    let error = now(quotas.try_acquire("a", 0)).unwrap().settle("token", 5).unwrap_err();
    assert_eq!(error.to_string(), r#"no limit is named "token"; the plan has ["tokens"]"#);
    assert_eq!(remaining(&quotas, "a"), [10]);
}

#[test]
fn debt_refuses_even_a_cost_of_zero() {
    for policy in policies(Rate::per_minute(60)) {
        let (quotas, clock) = quotas(tokens(policy));
        now(quotas.try_acquire("a", 0)).unwrap().settle("tokens", 60).unwrap();
        now(quotas.try_acquire("a", 0)).unwrap().settle("tokens", 10).unwrap();
        clock.advance(wait(now(quotas.try_acquire("a", 0))).unwrap() - Duration::from_micros(2));
        assert!(now(quotas.try_acquire("a", 0)).is_err(), "{policy:?}");
        clock.advance(Duration::from_micros(2));
        assert!(now(quotas.try_acquire("a", 0)).is_ok(), "{policy:?}");
    }
}

#[test]
fn each_limit_decides_as_a_limiter_does() {
    for seed in (0..100).step_by(crate::SEED_STEP) {
        let rng = &mut Rng::with_seed(seed);
        let both = [9, 30].map(|amount| policies(Rate::per_second(amount))[rng.usize(..5)]);
        let (quotas, clock) = quotas(Plan::new().limit("a", both[0]).limit("b", both[1]));
        let limiters = both.map(|policy| Limiter::with_clock(policy, clock.clone()).unwrap());
        for _ in 0..300 {
            clock.advance(millis(rng.u64(..200)));
            let costs = [rng.u64(1..5), rng.u64(1..20)];
            let claims = [0, 1].map(|index| limiters[index].claim(costs[index]));
            let expected = tidegate::Combined::new(claims).try_acquire();
            let outcome = now(quotas.try_acquire("k", [("a", costs[0]), ("b", costs[1])]));
            assert_agree(outcome.map(|permit| *permit), expected, &format!("seed {seed}"));
        }
    }
}

#[test]
fn a_request_is_in_flight_until_its_permit_is_dropped() {
    let (quotas, _) = quotas(plan("10/min").in_flight(2));
    let mut permits: Vec<_> = (0..2).map(|_| now(quotas.try_acquire("a", 1)).unwrap()).collect();
    let denied = now(quotas.try_acquire("a", 1)).unwrap_err();
    assert_eq!((denied.reason(), denied.limit(), denied.limit_name()), (Reason::InFlight, 2, None));
    assert!(now(quotas.try_acquire("b", 1)).is_ok());
    now(quotas.reset("a")).unwrap();
    assert_eq!(now(quotas.usage("a")).in_flight, 2);
    let last = permits.pop().unwrap();
    std::thread::spawn(move || drop(last)).join().unwrap();
    assert!(now(quotas.try_acquire("a", 1)).is_ok());
    assert_eq!((now(quotas.usage("a")).in_flight, remaining(&quotas, "a")), (1, vec![9]));
}

#[test]
fn threads_get_exactly_the_limit_while_plans_change() {
    let plan = |kind: u64| {
        plan("a: 9000/h").limit("b", policies(Rate::per_hour(3_000))[kind as usize % 5])
    };
    let (quotas, _) = quotas(plan(0).in_flight(4));
    let granted = race(4, |thread| {
        let ask = |call: &u64| {
            match (thread, call % 30) {
                (0, 0) => quotas.set_plan("k", plan(call / 30).in_flight(4)).unwrap(),
                (0, 15) => quotas.clear_plan("k"),
                (1, 0) => quotas.set_default_plan(plan(call / 30).in_flight(4)).unwrap(),
                _ => {}
            }
            now(quotas.try_acquire("k", 1)).is_ok()
        };
        (0..1_000).filter(ask).count() as u64
    });
    assert_eq!((granted, remaining(&quotas, "k")), (3_000, vec![6_000, 0]));
    assert_eq!(now(quotas.usage("k")).in_flight, 0);
}
