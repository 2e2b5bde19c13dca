//! Waiting: order, bounds and cancellation.

use std::collections::BTreeSet;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use futures_util::{FutureExt, poll};
use tidegate::{AdaptiveGuard, AdaptiveLimiter, Denied, ManualClock, Priority, Reason};
use tokio::time::Instant;

use crate::{create_fixed_limiter, millis};

type Waiter<'a> = Pin<Box<dyn Future<Output = Result<AdaptiveGuard, Denied>> + Send + 'a>>;

async fn enqueue<'a>(
    limiter: &'a AdaptiveLimiter,
    tenant: &'a str,
    priority: Priority,
) -> Waiter<'a> {
    let mut waiter: Waiter = Box::pin(limiter.acquire(tenant, priority));
    assert!(poll!(&mut waiter).is_pending());
    waiter
}

#[tokio::test(start_paused = true)]
async fn waiters_are_admitted_by_priority_then_share_then_arrival() {
    let limiter = create_fixed_limiter(1).max_wait(Duration::MAX);
    let guard = limiter.acquire("holder", Priority::Normal).await.unwrap();
    let mut waiters = Vec::new();
    let tenants = ["low", "heavy", "heavy", "heavy", "light", "high"];
    for (index, tenant) in tenants.into_iter().enumerate() {
        let priority = match tenant {
            "low" => Priority::Low,
            "high" => Priority::High,
            _ => Priority::Normal,
        };
        waiters.push((index, enqueue(&limiter, tenant, priority).await));
    }
    assert_eq!(limiter.waiter_count(), 6);
    drop(guard);
    let order = std::sync::Mutex::new(Vec::new());
    futures_util::future::join_all(waiters.into_iter().map(async |(index, waiter)| {
        let _guard = waiter.await.unwrap();
        order.lock().unwrap().push(index);
        tokio::time::sleep(millis(200)).await;
    }))
    .await;
    assert_eq!(order.into_inner().unwrap(), [5, 1, 4, 2, 3, 0]);
}

#[tokio::test(start_paused = true)]
async fn wait_ends_at_max_wait() {
    for (limiter, expected) in
        [(create_fixed_limiter(1), 500), (create_fixed_limiter(1).max_wait(millis(30)), 30)]
    {
        let (_guard, start) =
            (limiter.try_acquire("holder", Priority::Low).unwrap(), Instant::now());
        let denied = limiter.acquire("acme", Priority::Critical).await.unwrap_err();
        assert_eq!((denied.reason(), start.elapsed()), (Reason::Overloaded, millis(expected)));
        assert_eq!((limiter.waiter_count(), limiter.in_flight()), (0, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn full_queue_sheds_the_longest_backlog_of_the_lowest_priority() {
    let limiter = create_fixed_limiter(1).max_waiters(4);
    let _guard = limiter.try_acquire("holder", Priority::Normal).unwrap();
    let mut waiters = Vec::new();
    for (tenant, priority) in [
        ("heavy", Priority::Low),
        ("heavy", Priority::Low),
        ("light", Priority::Low),
        ("heavy", Priority::High),
        ("heavy", Priority::High),
    ] {
        waiters.push(enqueue(&limiter, tenant, priority).await);
    }
    let results =
        waiters.iter_mut().map(|waiter| waiter.now_or_never().map(|result| result.is_ok()));
    assert_eq!(results.collect::<Vec<_>>(), [None, Some(false), None, None, None]);
}

#[tokio::test(start_paused = true)]
async fn lower_priority_is_denied_at_once_while_a_higher_one_is_overloaded() {
    let limiter = create_fixed_limiter(1);
    let _guard = limiter.try_acquire("holder", Priority::Normal).unwrap();
    limiter.acquire("acme", Priority::High).await.unwrap_err();
    let waiter = enqueue(&limiter, "acme", Priority::High).await;
    assert!(matches!(poll!(pin!(limiter.acquire("other", Priority::Normal))), Poll::Ready(Err(_))));
    drop(waiter);
    drop(enqueue(&limiter, "other", Priority::Normal).await);
}

#[tokio::test(start_paused = true)]
async fn dropped_waiter_takes_no_slot_even_after_its_admission() {
    let limiter = create_fixed_limiter(1);
    let guard = limiter.try_acquire("holder", Priority::Normal).unwrap();
    drop(enqueue(&limiter, "acme", Priority::Normal).await);
    let admitted = enqueue(&limiter, "acme", Priority::Normal).await;
    drop(guard);
    assert_eq!((limiter.waiter_count(), limiter.in_flight()), (0, 1));
    drop(admitted);
    assert_eq!(limiter.in_flight(), 0);
}

/// Returns how many of `request_count` simultaneous requests of 1 ms are admitted.
async fn run_burst(limiter: &AdaptiveLimiter, request_count: usize) -> usize {
    let mut tasks = tokio::task::JoinSet::new();
    for limiter in std::iter::repeat_n(limiter.clone(), request_count) {
        tasks.spawn(async move {
            let guard = limiter.acquire("acme", Priority::Normal).await?;
            guard.run(tokio::time::sleep(millis(1))).await;
            Ok::<(), Denied>(())
        });
    }
    tasks.join_all().await.into_iter().flatten().count()
}

#[tokio::test(start_paused = true)]
async fn burst_beyond_max_waiters_loses_only_the_excess() {
    assert_eq!(run_burst(&AdaptiveLimiter::new(), 5_000).await, 16 + 4_096);
}

#[tokio::test(start_paused = true)]
async fn denial_of_try_acquire_does_not_shorten_the_queue() {
    let limiter = AdaptiveLimiter::new();
    let acquire = || limiter.try_acquire("acme", Priority::Normal).ok();
    assert_eq!(std::iter::from_fn(acquire).collect::<Vec<_>>().len(), 16);
    assert_eq!(run_burst(&limiter, 200).await, 200);
}

#[test]
fn retry_times_are_jittered() {
    let limiter = create_fixed_limiter(1);
    let _guard = limiter.try_acquire("holder", Priority::Normal).unwrap();
    let deny =
        |_| limiter.try_acquire("acme", Priority::Normal).unwrap_err().retry_after().unwrap();
    let times: BTreeSet<_> = (0..200).map(deny).collect();
    assert!(
        times.len() > 190 && times.iter().all(|time| (millis(500)..millis(3_000)).contains(time))
    );
    assert!(times.first() < Some(&millis(1_000)) && times.last() > Some(&millis(2_500)));
}

#[test]
fn uncontended_admission_does_not_allocate() {
    let limiter = AdaptiveLimiter::new();
    let acquire = || drop(limiter.try_acquire("acme", Priority::Normal).unwrap());
    acquire();
    assert_eq!(allocation_counter::measure(|| (0..1_000).for_each(|_| acquire())).count_total, 0);
}

#[test]
fn memory_is_bounded_under_a_flood_of_invented_tenants() {
    let limiter = AdaptiveLimiter::with_clock(ManualClock::new()).bounds(1..=1).unwrap();
    let _guard = limiter.try_acquire("holder", Priority::Normal).unwrap();
    let allocations = allocation_counter::measure(|| {
        (0..50_000_u64)
            .for_each(|tenant| assert!(limiter.try_acquire(&tenant, Priority::Low).is_err()));
    });
    assert!(allocations.bytes_max < 4 << 20, "{allocations:?}");
}

#[test]
fn threads_never_exceed_the_limit() {
    let limiter = create_fixed_limiter(2).max_wait(Duration::MAX);
    let (running, peak) = (AtomicU64::new(0), AtomicU64::new(0));
    thread::scope(|scope| {
        for tenant in 0..4_u64 {
            let (limiter, running, peak) = (&limiter, &running, &peak);
            scope.spawn(move || {
                for _ in 0..100 {
                    let _guard = limiter.acquire_blocking(&tenant, Priority::Normal).unwrap();
                    peak.fetch_max(running.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                    thread::sleep(Duration::from_micros(20));
                    running.fetch_sub(1, Ordering::SeqCst);
                }
            });
        }
    });
    assert!(peak.into_inner() <= 2);
    assert_eq!((limiter.in_flight(), limiter.waiter_count()), (0, 0));
}

#[test]
fn mixed_and_cancelled_calls_on_threads_leak_no_slot() {
    let limiter = AdaptiveLimiter::new().bounds(1..=3).unwrap().max_wait(Duration::MAX);
    thread::scope(|scope| {
        for seed in 0..8 {
            let (limiter, mut random) = (&limiter, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..500 {
                    let tenant = random.u64(..10_000);
                    let priority = [Priority::Low, Priority::High][random.usize(..2)];
                    let mut future = pin!(limiter.acquire(&tenant, priority));
                    let _result = match random.u8(..4) {
                        0 => Some(limiter.try_acquire(&tenant, priority)),
                        1 => Some(limiter.acquire_blocking(&tenant, priority)),
                        2 => Some(futures_executor::block_on(future)),
                        _ => future.as_mut().now_or_never(),
                    };
                    assert!(limiter.in_flight() <= 3, "{limiter:?}");
                    thread::sleep(Duration::from_micros(20));
                }
            });
        }
    });
    assert_eq!((limiter.in_flight(), limiter.waiter_count()), (0, 0));
}
