//! Limits on work in flight.

mod common;

use std::sync::atomic::{AtomicU64, Ordering};

use common::race;
use tidegate::{InFlight, KeyedInFlight, Reason};

#[test]
fn guards_take_their_weight_and_free_it_when_dropped() {
    let jobs = InFlight::new(5).unwrap();
    let (three, two) = (jobs.try_acquire(3).unwrap(), jobs.try_acquire(2).unwrap().into_owned());
    let denied = jobs.try_acquire(1).unwrap_err();
    assert_eq!((denied.reason(), denied.limit(), denied.remaining()), (Reason::InFlight, 5, 0));
    assert!(jobs.try_acquire(0).is_ok());
    for cost in [6, u64::MAX] {
        let denied = jobs.acquire_blocking(cost).unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::TooLarge, None));
    }
    drop(three);
    assert_eq!(jobs.available(), 3);
    drop(two);
    assert_eq!(jobs.available(), 5);
}

#[test]
fn lower_limit_lets_work_finish_and_starts_nothing() {
    let jobs = KeyedInFlight::<str>::new(4, 10).unwrap();
    drop(jobs.try_acquire("a", 0).expect("a cost of zero needs no slot"));
    let mut guards: Vec<_> = (0..4).map(|_| jobs.try_acquire("a", 1).unwrap()).collect();
    jobs.set_limit(2).unwrap();
    assert!(
        jobs.set_limit(1 << 47)
            .unwrap_err()
            .to_string()
            .starts_with("the limit is 140737488355328")
    );
    guards.truncate(2);
    assert_eq!((jobs.available("a"), jobs.available("b")), (0, 2));
    guards.truncate(1);
    assert!(jobs.try_acquire("a", 1).is_ok());
}

#[test]
fn flood_never_makes_a_table_evict_work_in_flight() {
    let jobs = KeyedInFlight::<u64>::new(2, 100).unwrap();
    let mut held: Vec<_> = (0..100).map(|key| jobs.try_acquire(&key, 2).unwrap()).collect();
    assert!(
        (100..50_000).all(|key| jobs.try_acquire(&key, 1).is_ok()),
        "ended work frees its slot"
    );
    held.extend((50_000..60_000).filter_map(|key| jobs.try_acquire(&key, 1).ok()));
    let denied = jobs.try_acquire(&60_000, 1).unwrap_err();
    assert_eq!((denied.reason(), denied.limit()), (Reason::TableFull, 2));
    assert!(
        (0..100).all(|key| jobs.try_acquire(&key, 1).unwrap_err().reason() == Reason::InFlight)
    );
    std::thread::scope(|scope| {
        scope.spawn(|| drop(jobs.acquire_blocking(&60_000, 1).unwrap()));
        held.clear();
    });
    assert!((0..100).all(|key| jobs.available(&key) == 2));
}

#[test]
fn threads_never_pass_the_limit_and_never_miss_a_release() {
    let (single, keyed) = (InFlight::new(3).unwrap(), KeyedInFlight::<u64>::new(3, 2).unwrap());
    let working = [(); 3].map(|()| AtomicU64::new(0));
    let done = race(6, |thread| {
        let work = |call: u64| {
            let (limit, cost) = (call % 3, 1 + (call / 3 + thread) % 3);
            let guard = if limit == 0 {
                single.acquire_blocking(cost)
            } else {
                keyed.acquire_blocking(&limit, cost)
            };
            assert!(working[limit as usize].fetch_add(cost, Ordering::Relaxed) + cost <= 3);
            std::thread::yield_now();
            working[limit as usize].fetch_sub(cost, Ordering::Relaxed);
            u64::from(guard.is_ok())
        };
        (0..600).map(work).sum()
    });
    assert_eq!((done, single.available(), keyed.available(&1)), (3_600, 3, 3));
}

#[cfg(feature = "tokio")]
mod on_tokio {
    use std::pin::pin;
    use std::sync::Arc;

    use futures_util::future::join_all;
    use futures_util::poll;
    use tidegate::{InFlight, Reason};
    use tokio::time::{Instant, sleep, timeout};

    use crate::common::{millis, secs};

    #[tokio::test(start_paused = true)]
    async fn heavy_waiter_is_not_overtaken() {
        let (jobs, start) = (Arc::new(InFlight::new(3).unwrap()), Instant::now());
        let job = |cost| {
            let jobs = Arc::clone(&jobs);
            tokio::spawn(async move {
                let _guard = jobs.acquire(cost).await.unwrap();
                let started = start.elapsed().as_secs();
                sleep(secs(10)).await;
                started
            })
        };
        let tasks = [1, 3, 1, 2].map(job);
        sleep(secs(5)).await;
        assert_eq!(
            (jobs.available(), jobs.try_acquire(1).unwrap_err().reason()),
            (2, Reason::InFlight)
        );
        let started: Vec<_> = join_all(tasks).await.into_iter().map(Result::unwrap).collect();
        assert_eq!(started, [0, 10, 20, 20]);
    }

    #[tokio::test(start_paused = true)]
    async fn waits_are_bounded_in_time_and_number() {
        let (jobs, start) = (InFlight::new(1).unwrap().max_waiters(1), Instant::now());
        let _held = jobs.acquire(1).await.unwrap();
        let (first, second) = tokio::join!(jobs.acquire_within(1, secs(3)), jobs.acquire(1));
        let reasons = [first, second].map(|result| result.unwrap_err().reason());
        assert_eq!((reasons, start.elapsed()), ([Reason::InFlight, Reason::QueueFull], secs(3)));
        assert!(timeout(secs(1), jobs.acquire(1)).await.is_err());
        let mut waiter = pin!(jobs.acquire(1));
        assert!(poll!(&mut waiter).is_pending(), "the dropped waiter left the queue");
        jobs.set_limit(2).unwrap();
        assert!(waiter.await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_waiter_is_skipped() {
        for waits in [true, false] {
            let jobs = InFlight::new(1).unwrap();
            let held = jobs.acquire(1).await.unwrap();
            let mut stalled = pin!(jobs.acquire(1));
            assert!(poll!(&mut stalled).is_pending());
            drop(held);
            let next = async {
                while if waits { jobs.acquire(1).await } else { jobs.try_acquire(1) }.is_err() {
                    sleep(millis(10)).await;
                }
            };
            assert!(timeout(secs(2), next).await.is_ok(), "waits: {waits}");
            assert!(stalled.await.is_ok());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn waiter_that_stalls_twice_is_skipped_twice() {
        let jobs = Arc::new(InFlight::new(2).unwrap());
        let [one, other] = [1, 1].map(|cost| jobs.try_acquire(cost).unwrap());
        let mut stalled = pin!(jobs.acquire(2));
        assert!(poll!(&mut stalled).is_pending());
        let next = tokio::spawn({
            let jobs = Arc::clone(&jobs);
            async move { jobs.acquire(2).await.is_ok() }
        });
        drop(one);
        sleep(secs(5)).await;
        assert!(poll!(&mut stalled).is_pending(), "it is first again");
        drop(other);
        assert!(timeout(secs(5), next).await.expect("the permits are free").unwrap());
    }
}
