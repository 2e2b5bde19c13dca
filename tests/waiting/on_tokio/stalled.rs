//! Futures that are kept, and polled late or never.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, poll, stream};
use tidegate::{Combined, Limiter, Rate};
use tokio::time::{Instant, advance, sleep, timeout};

use super::{finish, queue, shared, start};
use crate::common::model::assert_never_over;
use crate::common::{Outcome, bucket, limiter, millis, policies, secs};

/// Polls a wait once, so that it joins the queue.
async fn poll_once<F: Future<Output = Outcome>>(wait: F) -> Pin<Box<F>> {
    let mut wait = Box::pin(wait);
    assert!(poll!(&mut wait).is_pending());
    wait
}

#[tokio::test(start_paused = true)]
async fn buffered_stream_does_not_deadlock_with_its_loops_body() {
    for policy in policies(Rate::per_second(10)) {
        let (limiter, since, mut grants) = (shared(policy), Instant::now(), Vec::new());
        let acquire = async |_| limiter.acquire(1).await.map(|_| (limiter.now().as_nanos(), 1));
        let mut items = stream::iter(0..50).map(acquire).buffered(4);
        let run = async {
            while let Some(item) = items.next().await {
                grants.extend([item.unwrap(), acquire(0).await.unwrap()]);
            }
        };
        timeout(secs(60), run).await.unwrap();
        assert_never_over(policy, &grants);
        // A shaper accumulates no burst, so unused time is lost.
        let max = secs(if policy == policies(policy.rate())[1] { 25 } else { 11 });
        assert!(since.elapsed() <= max, "{:?} under {policy:?}", since.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn buffered_stream_does_not_deadlock_on_manual_clock() {
    let (limiter, _) = limiter(bucket(10, 1).initial(0));
    let _first = poll_once(limiter.acquire(1)).await;
    timeout(secs(60), limiter.acquire(1)).await.unwrap().unwrap();
    assert_eq!(limiter.now(), millis(220).into());
}

#[tokio::test(start_paused = true)]
async fn stalled_waiter_keeps_its_position_until_its_time_and_no_longer() {
    let limiter = shared(bucket(1, 60).initial(0));
    let _large = poll_once(limiter.acquire(60)).await;
    assert_eq!(finish([queue(&limiter, 1).await]).await, [Some(60_010)]);
    assert_eq!(limiter.available(), 59);
}

#[tokio::test(start_paused = true)]
async fn many_stalled_waiters_are_skipped_at_once() {
    let (limiter, mut crowd) = (shared(bucket(1_000, 1).initial(0)), Vec::new());
    for _ in 0..1_000 {
        crowd.push(poll_once(limiter.acquire(1)).await);
    }
    assert_eq!(finish([queue(&limiter, 1).await]).await, [Some(1_021)]);
}

#[tokio::test(start_paused = true)]
async fn skipped_waiter_is_first_when_polled_again() {
    let (limiter, since) = (shared(bucket(1, 1).initial(0)), Instant::now());
    let early = poll_once(limiter.acquire(1)).await;
    let later = [queue(&limiter, 1).await, queue(&limiter, 1).await];
    sleep(millis(1_500)).await;
    early.await.unwrap();
    assert_eq!(since.elapsed(), millis(2_010));
    assert_eq!(finish(later).await, [1_010, 3_010].map(Some));
}

#[tokio::test(start_paused = true)]
async fn reset_reaches_past_a_stalled_waiter() {
    let limiter = shared(policies(Rate::per_hour(1))[0]);
    limiter.charge(1);
    let _first = poll_once(limiter.acquire(1)).await;
    let second = queue(&limiter, 1).await;
    limiter.reset();
    assert_eq!(finish([second]).await, [Some(1_010)]);
}

#[tokio::test(start_paused = true)]
async fn callers_who_cannot_queue_get_past_a_stalled_waiter_too() {
    for max_waiters in [1, 9] {
        let limiter = Limiter::new(bucket(10, 1).initial(0)).unwrap().max_waiters(max_waiters);
        let _first = poll_once(limiter.acquire(1)).await;
        sleep(secs(1)).await;
        assert!(limiter.acquire_within(1, Duration::ZERO).await.is_err());
        sleep(millis(10)).await;
        limiter.acquire_within(1, Duration::ZERO).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn stalled_combined_wait_blocks_neither_its_group_nor_its_limits() {
    let limits = [(); 2].map(|()| Limiter::new(bucket(10, 1).initial(0)).unwrap());
    let both = Combined::new([limits[0].claim(1), limits[1].claim(1)]);
    let _first = poll_once(both.acquire()).await;
    timeout(millis(250), both.acquire()).await.unwrap().unwrap();
    timeout(millis(100), limits[0].acquire(1)).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn jump_in_time_keeps_the_order() {
    let (limiter, order) = (shared(bucket(10, 50).initial(0)), Arc::new(Mutex::new(Vec::new())));
    let mut tasks = Vec::new();
    for ticket in 0..100 {
        let order = Arc::clone(&order);
        let wait = |limiter: Arc<Limiter>| async move {
            limiter.acquire(1).await.inspect(|_| order.lock().unwrap().push(ticket))
        };
        tasks.push(start(&limiter, wait).await);
    }
    advance(secs(3_600)).await;
    finish(tasks).await;
    assert_eq!(*order.lock().unwrap(), Vec::from_iter(0..100));
}

#[tokio::test(start_paused = true)]
async fn late_poll_does_not_add_its_grant_to_the_refill_since() {
    let (limiter, since) = (shared(bucket(10, 10).initial(0)), Instant::now());
    let late = poll_once(limiter.acquire(10)).await;
    sleep(secs(5)).await;
    assert_eq!(limiter.take_up_to(10), 10);
    late.await.unwrap();
    assert_eq!(since.elapsed(), secs(6));
}

#[tokio::test(start_paused = true)]
async fn late_poll_keeps_its_tokens_within_leeway() {
    let (limiter, since) = (shared(bucket(10, 10).initial(0)), Instant::now());
    let late = poll_once(limiter.acquire(1)).await;
    sleep(millis(600)).await;
    assert_eq!(limiter.take_up_to(10), 5);
    late.await.unwrap();
    assert_eq!(since.elapsed(), millis(600));
}

#[tokio::test(start_paused = true)]
async fn late_poll_reserves_again_if_the_tokens_before_its_own_were_cancelled() {
    let (limiter, since) = (shared(bucket(10, 10)), Instant::now());
    let reservation = limiter.reserve(10, Duration::ZERO).unwrap();
    let late = poll_once(limiter.acquire(2)).await;
    sleep(millis(900)).await;
    reservation.cancel();
    assert_eq!(limiter.take_up_to(10), 10);
    late.await.unwrap();
    assert_eq!(since.elapsed(), millis(1_100));
}
