//! Waits that block a thread.

use std::thread;
use std::time::{Duration, Instant};

use tidegate::{Changeable, Combined, LeakyBucket, Limiter, Rate};

use crate::common::model::assert_never_over;
use crate::common::{bucket, keyed, limiter, millis, policies, race, secs, wait};

#[test]
fn longest_possible_wait_is_just_a_wait() {
    let (limiter, _) = limiter(bucket(1, 1).initial(0));
    limiter.acquire_blocking_within(1, Duration::MAX).unwrap();
    assert_eq!(limiter.now(), secs(1).into());
}

#[test]
fn idle_time_is_one_burst_to_blocking_callers_too() {
    let (limiter, clock) = limiter(bucket(1, 2));
    clock.set(secs(2));
    let times = [(); 4].map(|()| limiter.acquire_blocking(1).map(|_| limiter.now()).unwrap());
    assert_eq!(times, [2, 2, 3, 4].map(|second| secs(second).into()));
}

#[test]
fn caller_in_a_loop_gets_the_rate_and_no_more() {
    for policy in policies(Rate::per_second(10)) {
        let (table, _) = keyed(policy, 1);
        let acquire =
            |_| table.acquire_blocking(&7, 2).map(|_| (table.now().as_nanos(), 2)).unwrap();
        assert_never_over(policy, &Vec::from_iter((0..100).map(acquire)));
        assert!(table.now() <= millis(20_200).into(), "{policy:?}");
    }
}

#[test]
fn wait_beyond_timeout_is_denied_at_once() {
    for policy in policies(Rate::per_second(10)) {
        let (limiter, _) = limiter(policy);
        limiter.acquire_blocking(10).unwrap();
        assert_eq!(wait(limiter.acquire_blocking(11)), None);
        assert!(wait(limiter.acquire_blocking_within(5, millis(499))).unwrap() >= millis(500));
        assert!(limiter.acquire_blocking_within(0, Duration::ZERO).is_ok());
        assert_eq!(limiter.now(), Duration::ZERO.into());
    }
    assert_eq!(wait(limiter(bucket(0, 1).initial(0)).0.acquire_blocking(1)), None);
}

#[test]
fn shaper_spaces_out_a_caller_who_is_never_late() {
    let (limiter, _) = limiter(LeakyBucket::new(Rate::per_second(10)));
    let times =
        [1, 3, 1, 1].map(|cost| limiter.acquire_blocking(cost).map(|_| limiter.now()).unwrap());
    assert_eq!(times, [0, 100, 400, 500].map(|time| millis(time).into()));
}

#[test]
fn slow_shaper_keeps_the_whole_gap_after_a_late_caller() {
    let (limiter, clock) = limiter(LeakyBucket::new(Rate::per_second(10)));
    limiter.acquire_blocking(1).unwrap();
    clock.set(millis(103));
    limiter.acquire_blocking(1).and(limiter.acquire_blocking(1)).unwrap();
    assert_eq!(limiter.now(), millis(203).into());
}

#[test]
fn threads_really_sleep_and_all_are_served() {
    for policy in policies(Rate::new(20, millis(20))) {
        let (start, limiter) = (Instant::now(), Limiter::new(policy).unwrap());
        let served =
            race(8, |_| (0..10).filter(|_| limiter.acquire_blocking(1).is_ok()).count() as u64);
        assert_eq!(served, 80, "{policy:?}");
        // The first of a fixed window's four may be about to end.
        let min_millis =
            if matches!(policy, tidegate::AnyPolicy::FixedWindow(_)) { 39 } else { 59 };
        assert!(start.elapsed() >= millis(min_millis), "{policy:?}");
    }
}

#[test]
fn sleeping_thread_follows_a_new_policy() {
    let limiter = Limiter::new(Changeable(bucket(1, 3_600).initial(0))).unwrap();
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| limiter.acquire_blocking(3_600));
        while wait(limiter.peek(3_600)) <= Some(secs(3_600)) {
            thread::yield_now();
        }
        limiter.set_policy(bucket(100_000, 3_601)).unwrap();
        assert_eq!(sleeper.join().unwrap().unwrap().limit(), 3_601);
    });
}

#[test]
fn combined_callers_who_need_not_wait_are_never_denied() {
    let plenty = || limiter(bucket(1, 1_000_000)).0.max_waiters(0);
    let (first, second) = (plenty(), plenty());
    let granted = race(4, |_| {
        let both = Combined::new([first.claim(1), second.claim(1)]);
        (0..5_000).filter(|_| both.acquire_blocking_within(Duration::ZERO).is_ok()).count() as u64
    });
    assert_eq!(granted, 20_000);
}

#[test]
fn grant_after_a_wait_reports_the_limit_as_it_then_stands() {
    let (limiter, _) = limiter(LeakyBucket::new(Rate::per_second(10)).capacity(4));
    limiter.charge(2);
    let granted = limiter.acquire_blocking(1).unwrap();
    assert_eq!((granted.remaining(), granted.full_after()), (3, millis(100)));
}
