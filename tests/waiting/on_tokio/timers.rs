//! How waits sleep, and share their runtime.

use std::future::poll_fn;
use std::pin::pin;

use futures_executor::block_on;
use futures_util::{StreamExt, stream};
use tidegate::{Combined, InFlight, Rate};
use tokio::time::{Instant, sleep, timeout};

use super::shared;
use crate::common::{DAY, bucket, limiter, millis, policies, secs};

#[tokio::test]
async fn timeout_fires_around_a_loop_that_never_has_to_wait() {
    let limiter = shared(bucket(1_000_000_000, 1_000_000_000));
    // Bounded, so that a loop that never yields fails the test and does not hang it.
    const CALLS: usize = 5_000_000;
    let single = async {
        for _ in 0..CALLS {
            limiter.acquire(1).await.unwrap();
        }
    };
    assert!(timeout(millis(5), single).await.is_err());
    let combined = async {
        for _ in 0..CALLS {
            Combined::new([limiter.claim(1); 2]).acquire().await.unwrap();
        }
    };
    assert!(timeout(millis(5), combined).await.is_err());
    let items = limiter.throttle_stream(stream::iter(0..CALLS), |_| 1);
    assert!(timeout(millis(5), items.count()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn sleeper_notices_that_the_clock_has_jumped() {
    for policy in policies(Rate::per_hour(1)) {
        let ((limiter, clock), since) = (limiter(policy), Instant::now());
        limiter.charge(1);
        tokio::spawn(async move {
            sleep(millis(60_500)).await;
            clock.advance(secs(10 * 3_600));
        });
        limiter.acquire(1).await.unwrap();
        assert_eq!(since.elapsed(), secs(61), "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn months_wait_takes_only_thousands_of_polls() {
    let (limiter, since) = (shared(policies(Rate::new(1, 30 * DAY))[0]), Instant::now());
    limiter.charge(1);
    let (mut wait, mut polls) = (pin!(limiter.acquire(1)), 0);
    poll_fn(|cx| (polls += 1, wait.as_mut().poll(cx)).1).await.unwrap();
    assert!(polls < 10_000, "{polls}");
    assert_eq!(since.elapsed(), 30 * DAY);
}

#[tokio::test]
async fn nested_block_on_finishes_after_the_task_budget_is_spent() {
    let (limiter, in_flight) = (shared(bucket(1, 3_000)), InFlight::new(1).unwrap());
    for _ in 0..1_000 {
        block_on(limiter.acquire(1)).unwrap();
        block_on(Combined::new([limiter.claim(1)]).acquire()).unwrap();
        drop(block_on(in_flight.acquire(1)).unwrap());
    }
    let items = limiter.throttle_stream(stream::iter(0..1_000), |_| 1);
    assert_eq!(block_on(items.count()), 1_000);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn nested_block_on_sleeps_after_the_task_budget_is_spent() {
    let limiter = shared(bucket(1_000, 200));
    for _ in 0..220 {
        block_on(limiter.acquire(1)).unwrap();
    }
}

#[test]
#[should_panic(expected = "timers are disabled")]
fn wait_panics_in_a_runtime_without_a_timer() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let (limiter, _) = limiter(bucket(1, 1).initial(0));
    runtime.block_on(limiter.acquire(1)).unwrap();
}
