//! Tables that are large enough to have several tiers.

use tidegate::{Changeable, Keyed, KeyedInFlight, ManualClock, Rate, TokenBucket, WhenFull};

use crate::common::secs;

const MAX_KEYS: u64 = 120_000;

fn policy(burst: u64) -> TokenBucket {
    TokenBucket::new(Rate::per_second(1)).burst(burst)
}

#[test]
fn max_keys_fit_and_keep_their_usage_through_a_change_of_policy() {
    let keyed = Keyed::<u64, _, _>::with_clock(
        Changeable(policy(5)),
        MAX_KEYS as usize,
        ManualClock::new(),
    );
    let keyed = keyed.unwrap().when_full(WhenFull::Refuse);
    assert!(
        (0..MAX_KEYS)
            .all(|key| keyed.peek(&key, 1).is_ok() && keyed.try_acquire(&key, 1 + key % 5).is_ok())
    );
    keyed.set_policy(policy(9)).unwrap();
    assert!((0..MAX_KEYS).all(|key| keyed.available(&key) == 8 - key % 5));
    assert_eq!(keyed.occupancy().live_keys as u64, MAX_KEYS);
}

/// Each key recovers between two of its calls, which is when it may come down a tier.
#[test]
fn keys_decide_exactly_while_they_come_down_after_a_flood() {
    let clock = ManualClock::new();
    let keyed =
        Keyed::<u64, _, _>::with_clock(policy(2), MAX_KEYS as usize, clock.clone()).unwrap();
    assert!((0..40_000).rev().all(|key| keyed.try_acquire(&key, 2).is_ok()));
    for _ in 0..400 {
        clock.advance(secs(4));
        for key in 0..100 {
            assert!(keyed.try_acquire(&key, 2).is_ok() && keyed.try_acquire(&key, 1).is_err());
        }
    }
    assert_eq!((keyed.occupancy().live_keys, keyed.occupancy().evicted), (100, 0));
}

#[test]
fn in_flight_counts_are_found_in_every_tier() {
    let jobs = KeyedInFlight::<u64>::new(2, MAX_KEYS as usize).unwrap();
    let guards: Vec<_> = (0..40_000).map(|key| jobs.try_acquire(&key, 1).unwrap()).collect();
    assert!((0..40_000).all(|key| jobs.available(&key) == 1));
    drop(guards);
    assert!((0..40_000).all(|key| jobs.try_acquire(&key, 2).is_ok()));
}
