//! The sharded bucket.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tidegate::{Clock, ManualClock, Sharded, TokenBucket};

use crate::common::model::assert_never_over;
use crate::common::oracle::random_size;
use crate::common::{bucket, drain, limiter, millis, race, secs};

fn sharded(policy: TokenBucket) -> (Sharded<ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (Sharded::with_clock(policy, clock.clone()).unwrap(), clock)
}

#[test]
fn small_burst_is_simply_the_exact_limiter() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let burst = random_size(rng, 4_095);
        let policy = bucket(random_size(rng, 100_000), burst);
        let (exact, clock) = limiter(policy);
        let sharded = Sharded::with_clock(policy, clock.clone()).unwrap();
        for _ in 0..200 {
            clock.advance(Duration::from_nanos(random_size(rng, 1_000_000_000)));
            let cost = random_size(rng, burst + 2) - 1;
            assert_eq!(sharded.try_acquire(cost), exact.try_acquire(cost), "seed {seed}");
        }
    }
}

#[test]
fn lease_kept_across_idle_time_is_not_an_extra_burst() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let burst = 4_096 + random_size(rng, 1_000_000);
        let policy = bucket(burst, burst);
        let (sharded, clock) = sharded(policy);
        let mut grants = Vec::new();
        for _ in 0..500 {
            if rng.u8(..30) == 0 {
                clock.advance(millis(random_size(rng, 3_000)));
            }
            let cost = random_size(rng, burst / 4);
            grants.extend(sharded.try_acquire(cost).map(|_| (clock.now().as_nanos(), cost)));
        }
        assert_never_over(policy.into(), &grants);
    }
}

#[test]
fn racing_threads_get_one_burst_between_them() {
    let (sharded, _) = sharded(bucket(1, 300_000));
    let raced = race(8, |thread| drain(|| sharded.try_acquire(1 + thread)) * (1 + thread));
    assert_eq!(raced + drain(|| sharded.try_acquire(1)), 300_000);
}

#[test]
fn idle_threads_strand_at_most_a_sixty_fourth_and_return_it_when_they_end() {
    const BURST: u64 = 128_000;
    const IDLERS: u64 = 80;
    let ((sharded, _), step) = (sharded(bucket(1, BURST)), Barrier::new(IDLERS as usize + 1));
    let idle = || {
        assert!((0..3).all(|_| sharded.try_acquire(1).is_ok()));
        step.wait();
        step.wait();
    };
    let reached = thread::scope(|scope| {
        let idlers: Vec<_> = (0..IDLERS).map(|_| scope.spawn(idle)).collect();
        step.wait();
        let reached = 3 * IDLERS + drain(|| sharded.try_acquire(1));
        step.wait();
        idlers.into_iter().for_each(|idler| idler.join().unwrap());
        reached
    });
    assert!((BURST - BURST / 64..BURST).contains(&reached), "{reached}");
    assert_eq!(reached + drain(|| sharded.try_acquire(1)), BURST);
}

#[test]
fn leases_that_are_reported_after_an_idle_hour_deny_at_most_a_sixty_fourth_early() {
    const BURST: u64 = 128_000;
    const THREADS: u64 = 80;
    // A lease's size depends on the machine. One of these costs spends at least half of it.
    for cost in [3, 7, 15, 31, 62, 125] {
        let (sharded, clock) = sharded(bucket(1_000, BURST));
        let step = Barrier::new(THREADS as usize + 1);
        let call_twice = || {
            assert!(sharded.try_acquire(1).and(sharded.try_acquire(1)).is_ok());
            assert!(sharded.try_acquire(cost).is_ok());
            step.wait();
            step.wait();
            assert!(sharded.try_acquire(BURST / 1_000).is_ok());
            step.wait();
            step.wait();
        };
        let reached = thread::scope(|scope| {
            (0..THREADS).for_each(|_| _ = scope.spawn(call_twice));
            step.wait();
            clock.advance(secs(3_600));
            step.wait();
            step.wait();
            let reached = THREADS * BURST / 1_000 + 10 * drain(|| sharded.try_acquire(10));
            let reached = reached + drain(|| sharded.try_acquire(1));
            step.wait();
            reached
        });
        assert!((BURST - BURST / 64..=BURST).contains(&reached), "{reached} after {cost}");
    }
}

#[test]
fn skewed_load_from_threads_that_come_and_go_gets_the_rate() {
    const BURST: u64 = 20_000;
    let (sharded, clock) = sharded(bucket(100_000, BURST).initial(0));
    let mut admitted = 0;
    for _ in 0..100 {
        clock.advance(millis(100));
        admitted += race(4, |thread| {
            (0..10u64.pow(thread as u32)).filter(|_| sharded.try_acquire(1).is_ok()).count() as u64
        });
        admitted += drain(|| sharded.try_acquire(1));
    }
    assert!((999_000..=1_000_000).contains(&admitted), "{admitted}");
}

#[test]
fn one_thread_keeps_many_limiters_apart() {
    let limiters: Vec<_> = (0..150).map(|index| sharded(bucket(1, 4_000 + index)).0).collect();
    for _ in 0..100 {
        assert!(limiters.iter().all(|sharded| sharded.try_acquire(1).is_ok()));
    }
    for (sharded, left) in limiters.iter().zip(3_900..) {
        assert_eq!(drain(|| sharded.try_acquire(1)), left);
    }
}
