//! Which waits are denied, when and why.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::poll;
use tidegate::{Combined, Denied, LeakyBucket, Limiter, Rate, Reason};
use tokio::task::unconstrained;
use tokio::time::Instant;

use super::{finish, queue_all, shared};
use crate::common::{bucket, millis, policies, secs, wait};

#[track_caller]
fn reason<T: std::fmt::Debug>(outcome: Result<T, Denied>) -> Reason {
    outcome.unwrap_err().reason()
}

#[tokio::test(start_paused = true)]
async fn window_holds_only_the_callers_that_it_can_serve_in_time() {
    let [.., fixed, sliding] = policies(Rate::per_second(10));
    for (policy, expected) in [(fixed, 50), (sliding, 40)] {
        let (limiter, mut held) = (shared(policy), Vec::new());
        limiter.charge(10);
        for _ in 0..200_000 {
            let mut wait = Box::pin(unconstrained(limiter.acquire_within(1, secs(5))));
            if poll!(&mut wait).is_pending() {
                held.push(wait);
            }
        }
        assert_eq!(held.len(), expected);
        held.reverse();
        assert!(join_all(held).await.iter().all(Result::is_ok), "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn window_wait_estimate_is_exact_for_equal_costs_and_never_too_long() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let limiter = shared(policies(Rate::per_second(10))[3 + round % 2]);
        for _ in 0..3 {
            tokio::time::sleep(millis(rng.u64(..500))).await;
            _ = limiter.take_up_to(rng.u64(..6));
        }
        let (are_equal, cost) = (round % 4 < 2, rng.u64(1..=10));
        let others = (0..12).map(|_| if are_equal { cost } else { rng.u64(1..=10) });
        let ahead = queue_all(&limiter, &Vec::from_iter(others)).await;
        let (since, estimate) =
            (Instant::now(), wait(limiter.acquire_within(cost, Duration::ZERO).await).unwrap());
        limiter.acquire(cost).await.unwrap();
        let (waited, tick) = (since.elapsed(), millis(1));
        assert!(estimate <= waited, "round {round}");
        assert!(!are_equal || waited < estimate + tick, "{waited:?} for {estimate:?} in {round}");
        finish(ahead).await;
    }
}

#[tokio::test(start_paused = true)]
async fn queue_is_bounded_by_default() {
    let (limiter, mut held) = (shared(bucket(1, 1).initial(0)), Vec::new());
    for _ in 0..100_000 {
        held.push(Box::pin(limiter.acquire(1)));
        assert!(poll!(held.last_mut().unwrap()).is_pending());
    }
    assert_eq!(reason(limiter.acquire(1).await), Reason::QueueFull);
}

#[tokio::test(start_paused = true)]
async fn each_denial_gives_its_reason() {
    let other = shared(bucket(100, 100));
    for policy in policies(Rate::per_second(10)) {
        let limiter = Limiter::new(policy).unwrap().max_waiters(0);
        limiter.charge(5);
        let both = |cost| Combined::new([other.claim(1), limiter.claim(cost)]);
        // A shaper has no capacity for the cost, and reports that first.
        let is_shaper = policy == policies(policy.rate())[1];
        let too_long = if is_shaper { Reason::QueueFull } else { Reason::TimedOut };
        for (cost, max_wait, expected) in [
            (11, secs(9), Reason::TooLarge),
            (10, millis(1), too_long),
            (10, secs(9), Reason::QueueFull),
        ] {
            assert_eq!(reason(limiter.acquire_within(cost, max_wait).await), expected);
            assert_eq!(reason(limiter.acquire_blocking_within(cost, max_wait)), expected);
            let denied = both(cost).acquire_within(max_wait).await.unwrap_err();
            assert_eq!((denied.reason(), denied.index()), (expected, 1), "{policy:?}");
        }
        assert_eq!(reason(limiter.reserve(10, millis(1))), too_long);
        assert_eq!(reason(limiter.reserve(11, Duration::MAX)), Reason::TooLarge);
        assert_eq!(reason(both(10).try_acquire()), Reason::Exhausted);
    }
    let shaper = shared(LeakyBucket::new(Rate::per_second(1)));
    shaper.charge(1);
    assert_eq!(reason(shaper.acquire_within(1, millis(1)).await), Reason::TimedOut);
    assert_eq!(reason(shared(bucket(0, 1).initial(0)).acquire(1).await), Reason::Exhausted);
}
