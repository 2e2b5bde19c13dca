//! Who is served when.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use tidegate::{Keyed, LeakyBucket, Limiter, Rate, Reason, TokenBucket, TokioClock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::{finish, queue, queue_all, shared, start};
use crate::common::model::assert_never_over;
use crate::common::{bucket, millis, policies, secs, wait};

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_and_within_the_limit() {
    let mut policies = policies(Rate::per_second(50));
    policies[1] = LeakyBucket::new(Rate::per_second(50)).capacity(5_000).into();
    for policy in policies {
        let (limiter, served) = (shared(policy), Arc::new(Mutex::new(Vec::new())));
        let mut tasks = Vec::new();
        for (ticket, cost) in (0..200).zip([50, 1, 7, 1, 30].into_iter().cycle()) {
            let served = Arc::clone(&served);
            let wait = |limiter: Arc<Limiter<_>>| async move {
                let outcome = limiter.acquire(cost).await;
                served.lock().unwrap().push((ticket, (limiter.now().as_nanos(), cost)));
                outcome
            };
            tasks.push(start(&limiter, wait).await);
        }
        assert!(finish(tasks).await.iter().all(Option::is_some));
        let (order, grants): (Vec<_>, Vec<_>) = served.lock().unwrap().iter().copied().unzip();
        assert_eq!(order, Vec::from_iter(0..200), "{policy:?}");
        assert_never_over(policy, &grants);
    }
}

#[tokio::test(start_paused = true)]
async fn large_request_is_not_starved() {
    let limiter = shared(bucket(10, 10).initial(0));
    let mut tasks = vec![queue(&limiter, 10).await];
    for _ in 0..3 {
        sleep(millis(100)).await;
        assert!(limiter.try_acquire(1).is_err());
        tasks.push(queue(&limiter, 1).await);
    }
    assert_eq!(finish(tasks).await, [Some(1_000); 4]);
}

#[tokio::test(start_paused = true)]
async fn each_of_ten_thousand_waiters_is_polled_three_times_at_most() {
    let [token, _, _, fixed, sliding] = policies(Rate::per_second(500));
    let shaper = LeakyBucket::new(Rate::per_second(50_000)).into();
    for policy in [token, shaper, fixed, sliding, bucket(100_000, 1_000).into()] {
        let (limiter, mut tasks) = (shared(policy), JoinSet::new());
        for limiter in std::iter::repeat_n(limiter, 10_000) {
            tasks.spawn(async move {
                let (mut acquire, mut polls) = (pin!(limiter.acquire(1)), 0);
                let counted = poll_fn(|cx| {
                    polls += 1;
                    acquire.as_mut().poll(cx)
                });
                counted.await.unwrap();
                polls
            });
        }
        assert_eq!(tasks.join_all().await.into_iter().max(), Some(3), "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn full_queue_denies_at_once() {
    let limiter = Arc::new(Limiter::new(bucket(10, 1)).unwrap().max_waiters(2));
    let tasks = queue_all(&limiter, &[1; 3]).await;
    assert_eq!(wait(limiter.acquire(1).await), Some(millis(300)));
    assert!(limiter.acquire(0).await.is_ok());
    assert_eq!(finish(tasks).await, [0, 100, 200].map(Some));
}

#[tokio::test(start_paused = true)]
async fn max_wait_counts_those_ahead() {
    let (limiter, since) = (shared(bucket(10, 10).initial(0)), Instant::now());
    let _ahead = queue_all(&limiter, &[5, 5]).await;
    assert_eq!(wait(limiter.acquire_within(1, millis(1_099)).await), Some(millis(1_100)));
    assert_eq!(wait(limiter.acquire(11).await), None);
    assert!(since.elapsed().is_zero());
    limiter.acquire_within(1, millis(1_100)).await.unwrap();
    assert_eq!(since.elapsed(), millis(1_100));
}

#[tokio::test(start_paused = true)]
async fn window_queue_denies_wait_beyond_timeout_at_once() {
    for &policy in &policies(Rate::per_second(1))[3..] {
        let (limiter, since) = (shared(policy), Instant::now());
        let _ahead = queue_all(&limiter, &[1; 2]).await;
        assert!(wait(limiter.acquire_within(1, millis(10)).await).is_some());
        assert_eq!(wait(limiter.acquire(2).await), None);
        assert!(since.elapsed().is_zero(), "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_in_delayed_queue_times_out_at_deadline() {
    let limiter = shared(bucket(1, 1).initial(0));
    let (since, _ahead) = (Instant::now(), queue_all(&limiter, &[1; 2]).await);
    let (outcome, ()) = tokio::join!(limiter.acquire_within(1, secs(3)), async {
        limiter.charge(10);
    });
    assert_eq!((outcome.unwrap_err().reason(), since.elapsed()), (Reason::TimedOut, secs(3)));
}

#[tokio::test(start_paused = true)]
async fn shaper_lets_callers_out_evenly_and_denies_its_overflow() {
    let limiter = shared(LeakyBucket::new(Rate::per_second(10)).capacity(4));
    for _ in 0..2 {
        let waits = finish(queue_all(&limiter, &[1; 6]).await).await;
        assert_eq!(waits, [Some(0), Some(100), Some(200), Some(300), None, None]);
        sleep(secs(60)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn shaper_faster_than_the_timer_keeps_its_rate() {
    let (limiter, since) = (shared(LeakyBucket::new(Rate::per_second(20_000))), Instant::now());
    for _ in 0..10_000 {
        limiter.acquire(1).await.unwrap();
    }
    // It runs up to 3 ms ahead, so that a late timer never finds it empty.
    assert!((millis(497)..=millis(501)).contains(&since.elapsed()), "{:?}", since.elapsed());
}

#[tokio::test(start_paused = true)]
async fn shaper_that_runs_ahead_still_keeps_to_its_capacity() {
    let limiter = shared(LeakyBucket::new(Rate::per_second(20_000)).capacity(100));
    for pause in 0..8 {
        sleep(millis(pause)).await;
        let (since, mut admitted) = (Instant::now(), 0);
        for _ in 0..30 {
            limiter.acquire(1).await.unwrap();
            admitted += 1;
        }
        admitted += limiter.take_up_to(u64::MAX);
        assert!(admitted <= 100 + 20 * since.elapsed().as_millis() as u64, "{admitted}");
        sleep(millis(5)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn lone_caller_never_overflows_a_small_shaper() {
    for capacity in 2..8 {
        let limiter = shared(LeakyBucket::new(Rate::per_second(1_300)).capacity(capacity));
        for _ in 0..200 {
            limiter.acquire(1).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn shaper_of_one_lets_one_caller_wait() {
    let limiter = shared(LeakyBucket::new(Rate::per_second(1)));
    assert_eq!(finish(queue_all(&limiter, &[1; 3]).await).await, [Some(0), Some(1_000), None]);
}

#[test]
fn limiter_runs_on_after_its_paused_runtime_ends() {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let limiter = runtime.unwrap().block_on(async { shared(bucket(1_000, 1)) });
    let then = limiter.now();
    std::thread::sleep(millis(1));
    assert!(limiter.now() > then);
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_queue() {
    let users = Arc::new(Keyed::<u64>::new(bucket(1, 10), 100).unwrap().max_waiters(1));
    let mut tasks = Vec::new();
    for key in 0..100 {
        users.charge(&key, 109 - key);
        tasks.push(start(&users, |users| async move { users.acquire(&key, 1).await }).await);
    }
    assert!(users.acquire(&0, 1).await.is_err());
    assert_eq!(finish(tasks).await, Vec::from_iter((1..=100).rev().map(|wait| Some(wait * 1_000))));
}

#[tokio::test(start_paused = true)]
async fn refund_wakes_queue() {
    for policy in policies(Rate::per_hour(10)) {
        let limiter = shared(policy);
        limiter.charge(9);
        let tasks = queue_all(&limiter, &[1, 0]).await;
        let last = queue(&limiter, 1).await;
        sleep(secs(1)).await;
        limiter.reset();
        let waits = finish(tasks.into_iter().chain([last])).await;
        assert!(waits.iter().flatten().all(|wait| *wait <= 1_000), "{policy:?} {waits:?}");
        assert!(waits.contains(&Some(1_000)), "{policy:?} {waits:?}");
    }
}

#[tokio::test]
async fn tokio_clock_follows_a_pause_that_comes_later() {
    let policy = TokenBucket::new(Rate::per_hour(1)).initial(0);
    let limiter = Limiter::with_clock(policy, TokioClock::new()).unwrap();
    tokio::time::pause();
    limiter.acquire(1).await.unwrap();
    assert!(limiter.now() >= secs(3_600).into());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn threads_and_tasks_share_a_queue_on_the_real_clock() {
    let (since, limiter) = (Instant::now(), shared(bucket(5_000, 10).initial(0)));
    let mut tasks = JoinSet::new();
    for (index, limiter) in std::iter::repeat_n(limiter, 300).enumerate() {
        if index % 30 == 0 {
            tasks.spawn_blocking(move || limiter.acquire_blocking(1));
        } else {
            tasks.spawn(async move { limiter.acquire(1).await });
        }
    }
    assert!(tasks.join_all().await.iter().all(Result::is_ok));
    assert!(since.elapsed() >= millis(59));
}
