//! What allocates, and how much.

mod common;

use std::time::Duration;

use allocation_counter::measure;
use common::{keyed, limiter, millis, policies};
use tidegate::{
    AnyPolicy, Changeable, Combined, Keyed, KeyedInFlight, Limiter, Plan, Quotas, Rate, Sharded,
    TokenBucket,
};

#[test]
fn deciding_never_allocates() {
    for policy in policies(Rate::per_second(20)) {
        let ((single, clock), changeable) =
            (limiter(policy), Limiter::new(Changeable(policy)).unwrap());
        let names = Keyed::<String, _, _>::with_clock(policy, 8, clock.clone()).unwrap();
        let keys: Vec<_> = (0..2_000).map(|key| format!("user {key}")).collect();
        // A thread's first look at a changeable policy registers the thread.
        assert_eq!(changeable.available(), 20);
        let allocations = measure(|| {
            for (key, cost) in keys.iter().map(String::as_str).zip((0..23).cycle()) {
                clock.advance(millis(2));
                _ = (single.try_acquire(cost), single.peek(cost), single.take_up_to(cost));
                _ = (names.try_acquire(key, cost), names.peek(key, cost), names.available(key));
                names.try_acquire_batch([(key, cost); 40], |_, _| {});
                _ = (changeable.try_acquire(cost), names.take_up_to(key, 1));
                _ = single.reserve(cost, Duration::MAX).map(|reservation| reservation.cancel());
                single.charge(cost);
                single.refund(1);
                single.reset();
                _ = Combined::new([single.claim(1), names.claim(key, 1), changeable.claim(1)])
                    .try_acquire();
                single.reset();
                single.acquire_blocking(1).unwrap();
            }
        });
        assert_eq!(allocations.count_total, 0, "{policy:?}");
        assert!(names.occupancy().evicted > 0);
    }
}

#[test]
fn permits_and_guards_never_allocate() {
    use futures_util::FutureExt;

    let limits = policies(Rate::per_second(20)).into_iter().skip(1).zip(["a", "b", "c", "d"]);
    let plan =
        limits.fold(Plan::new().in_flight(4), |plan, (policy, name)| plan.limit(name, policy));
    let (quotas, jobs) =
        (Quotas::in_memory(plan, 8).unwrap(), KeyedInFlight::<u64>::new(4, 8).unwrap());
    let ask = || quotas.try_acquire([7; 10_000], [("b", 2)]).now_or_never().unwrap().is_ok();
    assert!(ask());
    let allocations = measure(|| {
        assert!((0..1_000).filter(|_| ask()).count() > 0);
        assert!(
            (0..1_000).all(|key| jobs.try_acquire(&key, 1).map(|guard| guard.into_owned()).is_ok())
        );
    });
    assert_eq!(allocations.count_total, 0);
}

#[test]
fn ten_thousand_plans_take_under_ten_megabytes() {
    let plan =
        |n: u64| format!("a: {n}/min; b: {n}000/min; c: {n}00000/month").parse::<Plan>().unwrap();
    let quotas = Quotas::in_memory(plan(1), 10_000).unwrap();
    let allocations =
        measure(|| (2..10_002).for_each(|n| quotas.set_plan(n.to_string(), plan(n)).unwrap()));
    assert!(allocations.bytes_max < 10_000_000, "{allocations:?}");
}

#[test]
fn quotas_allocate_for_live_keys_and_not_for_each_in_a_change_of_plan() {
    use futures_util::FutureExt;

    let plan = |amount: u64| format!("a: {amount}/h; b: 9/h; c: 9/h").parse::<Plan>().unwrap();
    let mut quotas = None;
    let filled = measure(|| {
        let quotas = quotas.insert(Quotas::in_memory(plan(5), 10_000_000).unwrap());
        let acquire = |key: u32| quotas.try_acquire(key.to_le_bytes(), 1).now_or_never().unwrap();
        assert!((0..2_000).all(|key| acquire(key).is_ok()));
    });
    assert!(filled.bytes_max < 4_000_000, "{filled:?}");
    let changed = measure(|| quotas.unwrap().set_default_plan(plan(7)).unwrap());
    assert!(changed.count_total < 100, "{changed:?}");
}

#[test]
fn leases_never_allocate() {
    let sharded = Sharded::new(TokenBucket::new(Rate::per_hour(100_000))).unwrap();
    let allocations = measure(|| (0..200_000).for_each(|_| _ = sharded.try_acquire(1)));
    assert_eq!(allocations.count_total, 0);
}

#[cfg(feature = "tokio")]
#[test]
fn an_acquire_that_need_not_wait_never_allocates() {
    use futures_util::FutureExt;

    let (limiter, _) = limiter(common::bucket(1, 1));
    let allocations = measure(|| assert!(limiter.acquire(1).now_or_never().unwrap().is_ok()));
    assert_eq!(allocations.count_total, 0);
}

fn bytes_per_key(policy: AnyPolicy) -> f64 {
    const KEYS: usize = 100_000;
    measure(|| drop(keyed(policy, KEYS))).bytes_max as f64 / KEYS as f64
}

#[test]
fn a_key_takes_few_bytes() {
    for amount in [1, 100, 1_000_000, 1_000_000_000, 20_000_000_000] {
        for policy in policies(Rate::per_second(amount)) {
            let most = if matches!(policy, AnyPolicy::SlidingWindow(_)) { 200.0 } else { 28.0 };
            assert!(bytes_per_key(policy) <= most, "{} {policy:?}", bytes_per_key(policy));
        }
    }
    assert!(bytes_per_key(policies(Rate::per_minute(5))[4]) < 100.0);
}

#[test]
fn memory_does_not_grow_with_the_limit() {
    for policy in policies(Rate::per_hour(1_000_000_000_000)) {
        assert!(measure(|| drop(limiter(policy))).bytes_max < 256, "{policy:?}");
    }
}
