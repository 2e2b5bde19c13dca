//! Waiting, in real time. Only the least that a wait can take is checked closely.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tidegate::{Ban, LeakyBucket, Plan, Quotas, Rate, Reason};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::common::{millis, policies, secs};
use crate::support::{daily_plan, open_quotas, plan, start_quotas, strict_settings, tokens};

/// Starts a wait, and gives it time to join the queue. It ends with the time of its grant.
async fn waiter(
    quotas: &Quotas,
    cost: u64,
    max_wait: Duration,
) -> JoinHandle<Result<Instant, Reason>> {
    let waiting = quotas.clone();
    let task = tokio::spawn(async move {
        let result = waiting.acquire_within("key", cost, max_wait).await;
        result.map(|_| Instant::now()).map_err(|denied| denied.reason())
    });
    for _ in 0..3 {
        tokio::task::yield_now().await;
        quotas.usage("other").await;
    }
    task
}

#[tokio::test]
async fn every_policy_makes_callers_wait_for_the_rate() {
    for policy in policies(Rate::new(5, millis(100))) {
        let ((_server, quotas), start) = (start_quotas(tokens(policy)), Instant::now());
        for _ in 0..16 {
            quotas.acquire("key", 1).await.unwrap();
        }
        assert!(start.elapsed() >= millis(200), "{policy:?}");
    }
}

#[tokio::test]
async fn waiters_are_served_in_turn_and_a_unreachable_one_is_denied_at_once() {
    let (_server, quotas) = start_quotas(daily_plan(10));
    quotas.acquire("key", 10).await.unwrap();
    let (large, small) =
        (waiter(&quotas, 8, Duration::MAX).await, waiter(&quotas, 1, Duration::MAX).await);
    // Alone, it would have its token in a day.
    let unreachable = quotas.acquire_within("key", 1, secs(5 * 86_400)).await.unwrap_err();
    assert_eq!(unreachable.reason(), Reason::TimedOut);
    quotas.set_plan("key", daily_plan(19)).unwrap();
    assert!(large.await.unwrap().unwrap() <= small.await.unwrap().unwrap());
}

#[tokio::test]
async fn a_waiter_wakes_on_a_change_in_this_process_or_another() {
    let (server, quotas) = start_quotas(daily_plan(10));
    let other = open_quotas(strict_settings(server.url()), daily_plan(10));
    for change in 0..3 {
        quotas.reset("key").await.unwrap();
        let permit = quotas.acquire("key", 10).await.unwrap();
        assert!(timeout(millis(20), quotas.acquire("key", 5)).await.is_err());
        let waiter = waiter(&quotas, 5, Duration::MAX).await;
        match change {
            0 => permit.settle("tokens", 5).unwrap(),
            1 => other.reset("key").await.unwrap(),
            _ => other.set_plan("key", daily_plan(15)).unwrap(),
        }
        waiter.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn the_end_of_another_process_in_flight_request_lets_a_waiter_in() {
    let (server, quotas) = start_quotas(Plan::new().in_flight(1));
    let permit = open_quotas(strict_settings(server.url()), Plan::new().in_flight(1))
        .acquire("key", 1)
        .await
        .unwrap();
    let short_wait = quotas.acquire_within("key", 1, millis(30)).await.unwrap_err();
    let waiter = waiter(&quotas, 1, Duration::MAX).await;
    sleep(millis(100)).await;
    assert_eq!((short_wait.reason(), waiter.is_finished()), (Reason::InFlight, false));
    drop(permit);
    waiter.await.unwrap().unwrap();
}

#[tokio::test]
async fn waiters_obey_another_process_block_and_only_a_denied_one_is_banned() {
    let plan = plan("tokens: 1/h").ban(Ban::new("tokens", secs(9_000)));
    let (server, quotas) = start_quotas(plan.clone());
    let other = open_quotas(strict_settings(server.url()), plan);
    for key in ["key", "hasty"] {
        quotas.acquire(key, 1).await.unwrap();
    }
    let waiter = waiter(&quotas, 1, secs(4_000)).await;
    assert_eq!(other.usage("key").await.blocked_for, None);
    other.block("key", secs(5_000)).await.unwrap();
    assert_eq!(waiter.await.unwrap(), Err(Reason::Blocked));
    let denied = quotas.acquire_within("hasty", 1, secs(1)).await.unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(secs(9_000))));
}

#[tokio::test]
async fn a_leaky_bucket_spaces_out_the_callers_of_all_processes_and_in_an_outage() {
    let plan = tokens(LeakyBucket::new(Rate::per_second(50)).capacity(50));
    let (mut server, _) = start_quotas(plan.clone());
    for instances in [2, 1] {
        let all: Vec<_> = (0..instances).map(|_| open_quotas(server.url(), plan.clone())).collect();
        let start = Instant::now();
        let results = join_all((0..11).map(|call| all[call % instances].acquire("key", 1))).await;
        assert!(results.iter().all(Result::is_ok) && start.elapsed() >= millis(190), "{results:?}");
        server.kill();
    }
}

#[tokio::test]
async fn a_leaky_bucket_denies_waiters_who_would_overflow_it() {
    let (_server, quotas) = start_quotas(tokens(LeakyBucket::new(Rate::per_hour(1)).capacity(3)));
    quotas.acquire("key", 1).await.unwrap();
    let queued = [waiter(&quotas, 1, Duration::MAX).await, waiter(&quotas, 1, Duration::MAX).await];
    assert_eq!(quotas.acquire("key", 1).await.unwrap_err().reason(), Reason::QueueFull);
    for waiter in queued {
        assert!(!waiter.is_finished(), "{:?}", waiter.await);
    }
}
