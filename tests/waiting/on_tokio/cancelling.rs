//! Waits that are dropped.

use std::sync::Arc;

use fastrand::Rng;
use tidegate::{Keyed, Limiter, Rate, TokenBucket};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::{finish, queue, queue_all, shared, start};
use crate::common::model::assert_never_over;
use crate::common::{bucket, millis, policies, secs, wait};

#[tokio::test(start_paused = true)]
async fn dropped_waiter_frees_its_position_and_its_token() {
    let limiter = Arc::new(Limiter::new(bucket(1, 1).initial(0)).unwrap().max_waiters(1));
    assert!(timeout(millis(300), limiter.acquire(1)).await.is_err());
    assert_eq!(finish([queue(&limiter, 1).await]).await, [Some(700)]);
}

#[tokio::test(start_paused = true)]
async fn queue_advances_after_removal_at_any_position() {
    for leaver in 0..3 {
        let limiter = shared(bucket(10, 1).initial(0));
        let mut tasks = queue_all(&limiter, &[1; 3]).await;
        sleep(millis(50)).await;
        tasks.remove(leaver).abort();
        assert_eq!(finish(tasks).await, [100, 200].map(Some));
    }
}

#[tokio::test(start_paused = true)]
async fn abandoned_wait_leaves_no_trace() {
    for policy in policies(Rate::per_second(10)) {
        let (waited_on, untouched) = (shared(policy), shared(policy));
        waited_on.charge(6);
        untouched.charge(6);
        let cost = if policy == policies(policy.rate())[1] { 4 } else { 10 };
        assert!(timeout(millis(250), waited_on.acquire(cost)).await.is_err());
        assert_eq!(waited_on.peek(10), untouched.peek(10), "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn charge_during_a_wait_does_not_keep_it_spent() {
    let limiter = shared(bucket(10, 10).initial(0));
    let waiter = queue(&limiter, 10).await;
    limiter.charge(3);
    waiter.abort();
    sleep(secs(1)).await;
    assert_eq!(limiter.available(), 7);
}

#[tokio::test(start_paused = true)]
async fn whether_a_dropped_waiter_spends_depends_only_on_its_own_key() {
    let users = Arc::new(Keyed::<u64>::new(TokenBucket::new(Rate::per_minute(10)), 999).unwrap());
    assert!(users.reserve(&1, 11, secs(999)).is_err());
    users.try_acquire(&0, 10).unwrap();
    let waiter = start(&users, |users| async move { users.acquire(&0, 10).await }).await;
    // So many that some share the waiter's lock.
    for other in 1..500 {
        users.charge(&other, 10);
        assert_eq!(users.reserve(&other, 1, secs(999)).unwrap().delay(), secs(6));
    }
    assert!(users.reserve(&0, 1, secs(1)).is_err());
    users.charge(&0, 1);
    waiter.abort();
    assert!(waiter.await.is_err());
    assert_eq!(wait(users.peek(&0, 1)), Some(secs(12)));
}

#[tokio::test(start_paused = true)]
async fn waiter_that_is_dropped_after_a_refund_spends_nothing() {
    for (refund, left) in [(3, 3), (7, 7), (u64::MAX, 10)] {
        let limiter = shared(bucket(10, 10).initial(0));
        let waiter = queue(&limiter, 5).await;
        limiter.refund(refund);
        waiter.abort();
        assert!(waiter.await.is_err());
        assert_eq!(limiter.available(), left);
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_is_charged_after_reset() {
    let limiter = shared(bucket(10, 10).initial(0));
    let waiter = queue(&limiter, 6).await;
    limiter.reset();
    assert_eq!((finish([waiter]).await, limiter.available()), (vec![Some(0)], 4));
}

#[tokio::test(start_paused = true)]
async fn refund_does_not_send_a_waiter_behind_a_later_reservation() {
    let limiter = shared(bucket(10, 10).initial(0));
    let waiter = queue(&limiter, 10).await;
    limiter.reserve(10, secs(9)).unwrap();
    limiter.refund(1);
    assert_eq!(finish([waiter]).await, [Some(1_000)]);
}

#[tokio::test(start_paused = true)]
async fn dropped_waiters_position_is_not_offered_ahead_of_a_reservation() {
    let limiter = shared(bucket(10, 10).initial(0));
    let waiter = queue(&limiter, 10).await;
    assert_eq!(limiter.reserve(10, secs(9)).unwrap().delay(), secs(2));
    waiter.abort();
    assert!(waiter.await.is_err());
    assert_eq!(finish([queue(&limiter, 10).await]).await, [Some(3_000)]);
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_timeouts_leave_the_rate_intact() {
    const RATE: u64 = 100;
    const SECONDS: u64 = 8;
    for policy in policies(Rate::per_second(RATE)) {
        let (limiter, end, mut callers) =
            (shared(policy), Instant::now() + secs(SECONDS), JoinSet::new());
        for (seed, limiter) in (0..300).zip(std::iter::repeat(limiter)) {
            callers.spawn(async move {
                let (mut rng, mut grants) = (Rng::with_seed(seed), Vec::new());
                while Instant::now() < end {
                    let (cost, max_wait) = (rng.u64(1..=5), millis(rng.u64(1..300)));
                    match timeout(max_wait, limiter.acquire(cost)).await {
                        Ok(Ok(_)) => grants.push((limiter.now().as_nanos(), cost)),
                        Ok(Err(_)) => sleep(max_wait).await,
                        Err(_) => {}
                    }
                }
                grants
            });
        }
        let grants = callers.join_all().await.concat();
        assert_never_over(policy, &grants);
        let in_time = grants.iter().filter(|(at, _)| u128::from(*at) < secs(SECONDS).as_nanos());
        let delivered: u64 = in_time.map(|(_, cost)| cost).sum();
        assert!(delivered >= RATE * SECONDS * 95 / 100, "{delivered} under {policy:?}");
    }
}
