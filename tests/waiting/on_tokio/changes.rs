//! Waiters follow a new policy.

use tidegate::{AnyPolicy, Changeable, FixedWindow, Keyed, LeakyBucket, Rate, SlidingWindow};
use tokio::time::sleep;

use super::{finish, queue_all, shared, start};
use crate::common::{bucket, millis};

/// Two waiters for a token each behind a spent one, with the policy changed after 500 ms.
async fn waits(old: impl Into<AnyPolicy>, new: impl Into<AnyPolicy>) -> Vec<Option<u128>> {
    let limiter = shared(Changeable(old.into()));
    limiter.charge(1);
    let tasks = queue_all(&limiter, &[1, 1]).await;
    sleep(millis(500)).await;
    limiter.set_policy(new.into()).unwrap();
    finish(tasks).await
}

#[tokio::test(start_paused = true)]
async fn new_rate_applies_to_what_is_left_of_a_wait() {
    assert_eq!(waits(bucket(1, 1), bucket(10, 1)).await, [550, 650].map(Some));
    let slower = tidegate::TokenBucket::new(Rate::per_minute(6)).burst(1);
    assert_eq!(waits(bucket(1, 1), slower).await, [5_500, 15_500].map(Some));
}

#[tokio::test(start_paused = true)]
async fn larger_burst_frees_waiters_at_once() {
    assert_eq!(waits(bucket(1, 1), bucket(1, 3)).await, [Some(500); 2]);
}

#[tokio::test(start_paused = true)]
async fn waiters_follow_a_change_of_algorithm() {
    let hourly = Rate::per_hour(1);
    assert_eq!(
        waits(bucket(1, 1), FixedWindow::new(hourly)).await,
        [3_600_000, 7_200_000].map(Some)
    );
    assert_eq!(
        waits(bucket(1, 1), SlidingWindow::new(hourly)).await,
        [3_825_000, 7_650_000].map(Some)
    );
    assert_eq!(waits(FixedWindow::new(hourly), bucket(10, 1)).await, [600, 700].map(Some));
    let shaper = LeakyBucket::new(Rate::per_second(10));
    assert_eq!(waits(bucket(1, 1), shaper).await, [550, 650].map(Some));
}

#[tokio::test(start_paused = true)]
async fn cost_that_no_longer_fits_is_denied() {
    assert_eq!(waits(bucket(1, 1), bucket(0, 0)).await, [None; 2]);
    assert_eq!(waits(bucket(1, 1), FixedWindow::new(Rate::per_second(0))).await, [None; 2]);
}

#[tokio::test(start_paused = true)]
async fn every_keys_waiters_follow() {
    let users = std::sync::Arc::new(Keyed::<u64, _>::new(Changeable(bucket(1, 1)), 50).unwrap());
    let mut tasks = Vec::new();
    for key in 0..50 {
        users.charge(&key, 1);
        tasks.push(start(&users, |users| async move { users.acquire(&key, 1).await }).await);
    }
    users.set_policy(bucket(10, 1)).unwrap();
    assert_eq!(finish(tasks).await, [Some(100); 50]);
}

#[tokio::test(start_paused = true)]
async fn wait_dropped_after_a_change_does_not_refund_a_later_window() {
    let limiter = shared(Changeable(AnyPolicy::from(bucket(1, 10).initial(0))));
    let mut wait = Box::pin(limiter.acquire(10));
    assert!(futures_util::poll!(&mut wait).is_pending());
    limiter.set_policy(FixedWindow::new(Rate::per_second(5))).unwrap();
    sleep(millis(12_000)).await;
    limiter.try_acquire(5).unwrap();
    drop(wait);
    assert_eq!(limiter.available(), 0);
}

#[tokio::test(start_paused = true)]
async fn waiter_that_is_polled_long_after_a_change_adds_nothing_to_the_new_limit() {
    let limiter = shared(Changeable(AnyPolicy::from(bucket(10, 10).initial(0))));
    let mut wait = Box::pin(limiter.acquire(10));
    assert!(futures_util::poll!(&mut wait).is_pending());
    limiter.set_policy(SlidingWindow::new(Rate::per_second(10))).unwrap();
    sleep(millis(5_000)).await;
    wait.await.unwrap();
    assert_eq!(limiter.take_up_to(10), 0);
}

#[tokio::test(start_paused = true)]
async fn wait_dropped_after_a_change_creates_no_tokens_at_a_high_rate() {
    const RATE: u64 = 3_000_000_000;
    let limiter = shared(Changeable(AnyPolicy::from(bucket(RATE, RATE).initial(0))));
    let mut wait = Box::pin(limiter.acquire(RATE));
    assert!(futures_util::poll!(&mut wait).is_pending());
    limiter.set_policy(FixedWindow::new(Rate::per_second(RATE))).unwrap();
    drop(wait);
    assert_eq!(limiter.available(), 0);
    sleep(millis(1_000)).await;
    assert_eq!(limiter.available(), RATE);
}

#[tokio::test(start_paused = true)]
async fn policy_that_is_the_same_or_invalid_leaves_a_reservation_alone() {
    let limiter = shared(Changeable(bucket(1, 1)));
    limiter.charge(1);
    let waiter = queue_all(&limiter, &[1]).await;
    limiter.reserve(1, millis(9_000)).unwrap();
    assert!(limiter.set_policy(bucket(1, 1)).is_ok() && limiter.set_policy(bucket(1, 0)).is_err());
    assert_eq!(finish(waiter).await, [Some(1_000)]);
}

#[tokio::test(start_paused = true)]
async fn clock_that_goes_back_does_not_lengthen_a_bounded_wait() {
    for policy in crate::common::policies(Rate::per_second(1)) {
        let (limiter, clock) = crate::common::limiter(policy);
        clock.set(crate::common::DAY);
        limiter.charge(1);
        let mut wait = Box::pin(limiter.acquire_within(1, millis(2_000)));
        assert!(futures_util::poll!(&mut wait).is_pending());
        clock.set(millis(0));
        assert!(
            futures_util::poll!(&mut wait).map(|outcome| outcome.is_err()) == true.into(),
            "{policy:?}"
        );
    }
}
