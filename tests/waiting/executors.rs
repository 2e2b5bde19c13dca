//! Async waits outside tokio.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Instant;

use futures_executor::block_on;
use futures_util::future::join_all;
use tidegate::{Combined, Limiter, Rate};

use crate::common::{bucket, limiter, millis, policies};

#[test]
fn waiters_really_sleep_and_all_are_served() {
    for policy in policies(Rate::new(20, millis(20))) {
        let (start, limiter) = (Instant::now(), Limiter::new(policy).unwrap());
        let caller = async |_| {
            for _ in 0..10 {
                limiter.acquire(1).await.unwrap();
            }
        };
        block_on(join_all((0..8).map(caller)));
        assert!(start.elapsed() >= millis(39), "{policy:?}");
    }
}

#[test]
fn manual_clock_moves_when_the_timer_fires() {
    let (limiter, _) = limiter(bucket(100, 2).initial(0));
    block_on(Combined::new([limiter.claim(1), limiter.claim(1)]).acquire()).unwrap();
    assert_eq!(limiter.now(), millis(20).into());
}

#[test]
fn thread_skips_its_own_unpolled_future() {
    let (limiter, _) = limiter(bucket(100, 1).initial(0));
    let mut stalled = pin!(limiter.acquire(1));
    assert!(stalled.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    limiter.acquire_blocking(1).unwrap();
    assert_eq!(limiter.now(), millis(40).into());
    block_on(stalled).unwrap();
    assert_eq!(limiter.now(), millis(50).into());
}
