//! More keys than `max_keys`.

use std::ops::Range;
use std::time::Duration;

use tidegate::{Ban, FixedWindow, ManualClock, Plan, Quotas, Rate, Reason, SlidingWindow};

use crate::common::{DAY, policies, secs};
use crate::{now, plan, quotas, remaining, tokens};

fn flood(quotas: &Quotas, keys: Range<u32>, cost: u64) {
    assert!(keys.into_iter().all(|key| now(quotas.try_acquire(key.to_le_bytes(), cost)).is_ok()));
}

#[test]
fn a_flood_refuses_nobody_and_frees_no_spent_key() {
    for policy in policies(Rate::per_hour(5)) {
        let (quotas, clock) = quotas(tokens(policy));
        flood(&quotas, 0..1_000, 5);
        flood(&quotas, 1_000..30_000, 1);
        assert!(
            (0..1_000u32).all(|key| remaining(&quotas, key.to_le_bytes()) == [0]),
            "{policy:?}"
        );
        let occupancy = quotas.occupancy();
        assert!(
            occupancy.live_keys <= 1_900
                && occupancy.live_keys as u64 + occupancy.evicted == 30_000
        );

        clock.advance(DAY);
        flood(&quotas, 30_000..31_000, 5);
        assert_eq!(
            (quotas.occupancy().live_keys, quotas.occupancy().evicted),
            (1_000, occupancy.evicted)
        );
    }
}

#[test]
fn new_keys_never_evict_a_key_with_a_plan_a_request_in_flight_or_a_block() {
    let (quotas, _) = quotas(plan("5/h").in_flight(1));
    quotas.set_plan("own", plan("100/h")).unwrap();
    now(quotas.try_acquire("own", 1)).unwrap();
    let _in_flight = now(quotas.try_acquire("in_flight", 1)).unwrap();
    now(quotas.block("blocked", secs(1))).unwrap();
    flood(&quotas, 0..40_000, 5);
    assert_eq!((remaining(&quotas, "own"), remaining(&quotas, "in_flight")), (vec![99], vec![4]));
    assert!(["in_flight", "blocked"].iter().all(|key| now(quotas.try_acquire(key, 1)).is_err()));
}

#[test]
fn exhausted_keys_do_not_evict_a_key_in_debt() {
    let (quotas, clock) = quotas(plan("tokens: 5/h"));
    now(quotas.try_acquire("debtor", 1)).unwrap().settle("tokens", 50).unwrap();
    flood(&quotas, 0..40_000, 5);
    clock.advance(secs(7_200));
    assert_eq!(remaining(&quotas, "debtor"), [0]);
}

#[test]
fn nothing_is_evicted_while_max_keys_turn_over() {
    let clock = ManualClock::new();
    let quotas = Quotas::in_memory_with_clock(plan("1/4s"), 20_000, clock.clone()).unwrap();
    for second in 0..20 {
        flood(&quotas, second * 5_000..(second + 1) * 5_000, 1);
        clock.advance(secs(1));
    }
    assert_eq!((quotas.occupancy().live_keys, quotas.occupancy().evicted), (15_000, 0));
}

#[test]
fn an_evicted_key_gains_nothing_from_a_small_step_back() {
    let (quotas, clock) = quotas(plan("4/s"));
    now(quotas.try_acquire("a", 4)).unwrap();
    clock.set(secs(2));
    flood(&quotas, 0..8_000, 1);
    let granted = [0, 2].map(|time| {
        clock.set(secs(time));
        now(quotas.try_acquire("a", 4)).is_ok()
    });
    assert_eq!(granted, [true, false]);
}

#[test]
fn keys_from_the_future_are_evicted_first_once_the_clock_is_corrected() {
    let (quotas, clock) = quotas(plan("5/min"));
    clock.set(DAY);
    flood(&quotas, 10_000..40_000, 5);
    clock.set(secs(60));
    flood(&quotas, 0..1_000, 1);
    assert!((0..1_000u32).all(|key| remaining(&quotas, key.to_le_bytes()) == [4]));
}

#[test]
fn an_evicted_key_earns_no_refill_twice_when_the_clock_steps_back() {
    let (quotas, clock) = quotas(plan("1/2s"));
    now(quotas.try_acquire("a", 1)).unwrap();
    clock.set(secs(2));
    flood(&quotas, 0..3_000, 1);
    let passes = [0, 2, 3].map(|second| {
        clock.set(secs(second));
        now(quotas.try_acquire("a", 1)).is_ok()
    });
    assert_eq!(passes.iter().filter(|passed| **passed).count(), 1, "{passes:?}");
}

#[test]
fn a_flood_of_bans_evicts_no_longer_block() {
    let hour = Duration::from_hours(1);
    let plan = Plan::new()
        .limit("failures", SlidingWindow::new(Rate::new(5, hour / 4)))
        .ban(Ban::new("failures", hour).doubling_up_to(24 * hour));
    let (quotas, _) = quotas(plan);
    (0..100u32).for_each(|key| now(quotas.block(key.to_le_bytes(), Duration::MAX)).unwrap());
    for key in (100..5_000u32).map(u32::to_le_bytes) {
        now(quotas.try_acquire(key, 5)).unwrap();
        assert_eq!(now(quotas.try_acquire(key, 1)).unwrap_err().reason(), Reason::Blocked);
    }
    assert!(quotas.occupancy().evicted > 2_000);
    let blocked_for = |key: u32| now(quotas.usage(key.to_le_bytes())).blocked_for;
    assert!((0..100).all(|key| blocked_for(key) == Some(Duration::MAX)));
}

#[test]
fn a_flood_that_spends_a_minute_evicts_no_usage_of_a_month() {
    let plan = plan("minute: 10/min").limit("month", FixedWindow::new(Rate::per_month(1_000)));
    let (quotas, _) = quotas(plan);
    for key in (0..100u32).map(u32::to_le_bytes) {
        now(quotas.try_acquire(key, [("month", 500)])).unwrap();
    }
    flood(&quotas, 100..5_000, 10);
    assert!(quotas.occupancy().evicted > 2_000);
    assert!((0..100u32).all(|key| remaining(&quotas, key.to_le_bytes()) == [9, 500]));
}

#[test]
fn ten_times_max_keys_in_flight_are_all_kept_through_a_change_of_plan() {
    let (quotas, _) = quotas(plan("5/h").in_flight(1));
    let keys = || (0..10_000u32).map(u32::to_le_bytes);
    let permits: Vec<_> = keys().map(|key| now(quotas.try_acquire(key, 1)).unwrap()).collect();
    flood(&quotas, 10_000..30_000, 5);
    quotas.set_default_plan(plan("9/h").in_flight(1)).unwrap();
    for key in keys() {
        assert_eq!(now(quotas.try_acquire(key, 1)).unwrap_err().reason(), Reason::InFlight);
        assert_eq!(remaining(&quotas, key), [8]);
    }
    drop(permits);
    assert!(keys().all(|key| now(quotas.usage(key)).in_flight == 0));
}

#[test]
fn keys_with_their_own_plans_take_no_slot_from_others() {
    let (quotas, _) = quotas(plan("5/h"));
    flood(&quotas, 0..999, 1);
    (1_000..11_000u32).for_each(|key| quotas.set_plan(key.to_le_bytes(), plan("9/h")).unwrap());
    flood(&quotas, 1_000..11_000, 9);
    assert_eq!((quotas.occupancy().live_keys, quotas.occupancy().evicted), (999, 0));
}

#[test]
fn a_permit_of_an_evicted_key_refunds_nothing_after_the_key_returns() {
    let (quotas, _) = quotas(tokens(FixedWindow::new(Rate::per_day(5)).into()));
    let permit = now(quotas.try_acquire("a", 1)).unwrap();
    flood(&quotas, 0..10_000, 5);
    now(quotas.try_acquire("a", 5)).unwrap();
    permit.cancel();
    assert_eq!(remaining(&quotas, "a"), [0]);
}

#[test]
fn any_max_keys_is_accepted_and_every_tier_keeps_its_keys() {
    let quotas = Quotas::in_memory_with_clock(plan("5/h"), usize::MAX, ManualClock::new()).unwrap();
    flood(&quotas, 0..60_000, 2);
    quotas.set_default_plan(plan("7/h")).unwrap();
    assert!((0..60_000u32).all(|key| remaining(&quotas, key.to_le_bytes()) == [5]));
    assert_eq!((quotas.occupancy().evicted, quotas.occupancy().max_keys), (0, usize::MAX));
}
