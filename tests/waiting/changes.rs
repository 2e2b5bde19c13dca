//! Changing a limit while it runs.

use std::time::Duration;

use tidegate::{Changeable, Rate};

use crate::common::{bucket, drain, keyed, limiter, millis, policies, race, secs, wait};

#[test]
fn limit_that_never_refilled_starts_to() {
    let (limiter, clock) = limiter(Changeable(bucket(0, 1)));
    limiter.try_acquire(1).unwrap();
    clock.advance(secs(1_000));
    limiter.set_policy(bucket(10, 1)).unwrap();
    assert_eq!(wait(limiter.try_acquire(1)), Some(millis(100)));
}

#[test]
fn usage_survives_a_change_between_any_two_policies() {
    for (old, new) in policies(Rate::per_minute(10))
        .into_iter()
        .flat_map(|old| policies(Rate::per_minute(20)).map(|new| (old, new)))
    {
        let (limiter, clock) = limiter(Changeable(old));
        clock.set(secs(10 * 3_600 + 7));
        limiter.charge(15);
        limiter.set_policy(new).unwrap();
        assert_eq!((limiter.policy(), limiter.available()), (new, 5), "from {old:?}");
        limiter.set_policy(old).unwrap();
        assert_eq!(limiter.available(), 0, "from {new:?} to {old:?}");
        clock.advance(secs(120));
        assert_eq!(limiter.available(), 10);
    }
}

#[test]
fn every_key_keeps_its_usage() {
    for (old, new) in policies(Rate::per_minute(10))
        .into_iter()
        .zip(policies(Rate::per_minute(20)).into_iter().rev())
    {
        let (table, _) = keyed(Changeable(old), 1_000);
        (0..1_000).for_each(|key| table.charge(&key, key % 11));
        table.set_policy(new).unwrap();
        assert!((0..1_000).all(|key| table.available(&key) == 20 - key % 11), "{old:?} to {new:?}");
    }
}

#[test]
fn reload_after_hours_keeps_usage_and_locks_out_no_key() {
    for (policy, other) in
        policies(Rate::per_minute(10)).into_iter().zip(policies(Rate::per_minute(11)))
    {
        let (table, clock) = keyed(Changeable(policy), 10);
        clock.set(secs(10 * 3_600 + 30));
        table.try_acquire(&1, 10).unwrap();
        let before = table.peek(&1, 1);
        for reload in [policy, other, policy] {
            table.set_policy(reload).unwrap();
        }
        assert_eq!((table.peek(&1, 1), table.available(&2)), (before, 10), "{policy:?}");
    }
}

#[test]
fn bad_policy_leaves_the_old_one_in_force() {
    let (table, _) = keyed(Changeable(bucket(1, 5)), 10);
    table.charge(&1, 2);
    assert!(table.set_policy(bucket(1, 0)).is_err());
    assert_eq!((table.policy(), table.available(&1)), (bucket(1, 5).into(), 3));
}

#[test]
fn change_ignores_the_initial_tokens() {
    let ((single, _), (table, _)) =
        (limiter(Changeable(bucket(1, 5))), keyed(Changeable(bucket(1, 5)), 10));
    single.charge(2);
    table.charge(&1, 2);
    single.set_policy(bucket(1, 9).initial(0)).unwrap();
    table.set_policy(bucket(1, 9).initial(0)).unwrap();
    assert_eq!([single.available(), table.available(&1), table.available(&2)], [7, 7, 9]);
}

#[test]
fn changing_to_a_fixed_window_at_every_boundary_gains_one_burst_in_all() {
    let [token, _, _, fixed, sliding] = policies(Rate::per_second(10));
    // Each change gives a window's usage a new timestamp, so between two windows it never expires.
    for (other, min) in [(token, 900), (sliding, 10)] {
        let ((limiter, clock), mut granted) = (limiter(Changeable(other)), 0);
        for second in 1..=100 {
            for (now, policy) in [(secs(second) - millis(1), fixed), (secs(second), other)] {
                clock.set(now);
                granted += limiter.take_up_to(10);
                limiter.set_policy(policy).unwrap();
            }
        }
        assert!((min..=1_020).contains(&granted), "{granted} beside {other:?}");
    }
}

#[test]
fn one_change_to_a_fixed_window_keeps_its_next_boundary() {
    for old in policies(Rate::per_minute(11)) {
        let (limiter, clock) = limiter(Changeable(old));
        clock.set(secs(59));
        limiter.charge(10);
        limiter.set_policy(policies(Rate::per_minute(10))[3]).unwrap();
        assert_eq!(wait(limiter.try_acquire(1)), Some(secs(1)), "from {old:?}");
    }
}

#[test]
fn window_keeps_reservations_due_after_its_end() {
    let [token, _, _, fixed, sliding] = policies(Rate::per_second(10));
    for window in [fixed, sliding] {
        let (limiter, _) = limiter(Changeable(token));
        let delays = [(); 4].map(|()| limiter.reserve(10, Duration::MAX).unwrap().delay());
        limiter.set_policy(window).unwrap();
        assert_eq!(delays[3], secs(3));
        assert!(wait(limiter.try_acquire(1)) >= Some(secs(4)), "{window:?}");
    }
}

#[test]
fn reservation_from_before_a_change_stays_spent() {
    let (limiter, _) = limiter(Changeable(bucket(1, 5)));
    let reservation = limiter.reserve(5, Duration::ZERO).unwrap();
    limiter.set_policy(bucket(1, 6)).unwrap();
    reservation.cancel();
    assert_eq!(limiter.available(), 1);
}

#[test]
fn changes_that_race_with_callers_grant_no_fresh_burst() {
    let kinds = policies(Rate::per_hour(3_000));
    let ((single, _), (table, _)) = (limiter(Changeable(kinds[0])), keyed(Changeable(kinds[0]), 8));
    let granted = race(4, |thread| {
        let spend = |call: u64| {
            if thread == 0 && call.is_multiple_of(10) {
                let policy = kinds[call as usize / 10 % 5];
                single.set_policy(policy).and(table.set_policy(policy)).unwrap();
            }
            single.take_up_to(1) + (0..4).map(|key| table.take_up_to(&key, 1)).sum::<u64>()
        };
        (0..700).map(spend).sum()
    });
    let left =
        drain(|| single.try_acquire(1)) + (0..4).map(|key| table.available(&key)).sum::<u64>();
    assert_eq!((granted, left), (5 * 2_800, 5 * 200));
}

#[test]
fn change_while_the_clock_is_behind_creates_no_tokens() {
    for (old, new) in policies(Rate::per_second(5)).into_iter().zip(policies(Rate::per_second(6))) {
        let (limiter, clock) = limiter(Changeable(old));
        clock.set(secs(10));
        limiter.charge(5);
        clock.set(secs(5));
        limiter.set_policy(new).unwrap();
        clock.set(secs(10));
        assert_eq!(limiter.available(), 1, "{old:?}");
    }
}

#[test]
fn changing_to_a_fixed_window_with_reservations_outstanding_gains_no_more_each_time() {
    let [token, _, _, fixed, _] = policies(Rate::per_second(10));
    let ((limiter, clock), mut granted) = (limiter(Changeable(token)), 0);
    for round in 0..100 {
        // The reservation is due just before a window boundary, at which all of it would expire.
        clock.set(secs(3 * round));
        granted += limiter.take_up_to(10);
        granted += limiter.reserve(9, millis(900)).map_or(0, |_| 9);
        limiter.set_policy(fixed).unwrap();
        for second in 1..3 {
            clock.set(secs(3 * round + second));
            granted += limiter.take_up_to(10);
            limiter.set_policy(token).unwrap();
        }
    }
    assert!((1_900..=3_020).contains(&granted), "{granted}");
}
