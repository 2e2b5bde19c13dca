//! The clocks, and readings that are stale or step back.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use tidegate::{
    Clock, DefaultClock, FixedWindow, Limiter, ManualClock, MonotonicClock, Rate, SystemClock,
    Timestamp,
};

use crate::common::{DAY, bucket, drain, limiter, millis, policies, secs, wait};

#[test]
fn alternating_readings_give_one_burst_in_all() {
    let (limiter, clock) = limiter(bucket(1, 5));
    let admitted = [10, 5].iter().cycle().take(40).filter(|reading| {
        clock.set(secs(**reading));
        limiter.try_acquire(1).is_ok()
    });
    assert_eq!(admitted.count(), 5);
}

#[test]
fn step_back_leaves_the_tokens_usable() {
    for policy in policies(Rate::per_second(10)) {
        let (limiter, clock) = limiter(policy);
        clock.set(secs(10));
        limiter.try_acquire(1).unwrap();
        clock.set(millis(8_400));
        std::assert_matches!(drain(|| limiter.try_acquire(1)), 8 | 9, "{policy:?}");
    }
}

#[test]
fn reading_from_before_the_limiter_was_made_creates_no_tokens() {
    for policy in policies(Rate::per_second(10)) {
        let clock = ManualClock::new();
        clock.set(secs(10));
        let limiter = Limiter::with_clock(policy, clock.clone()).unwrap();
        limiter.try_acquire(10).unwrap();
        clock.set(secs(5));
        assert_eq!(limiter.available(), 0, "{policy:?}");
    }
}

#[test]
fn time_saturates_at_the_end_of_the_lifetime() {
    for policy in policies(Rate::per_second(1_000_000_000)) {
        let (limiter, clock) = limiter(policy);
        limiter.try_acquire(policy.limit()).unwrap();
        clock.set(Duration::MAX);
        assert_eq!(limiter.take_up_to(u64::MAX), policy.limit(), "{policy:?}");
        assert_eq!(wait(limiter.try_acquire(policy.limit())), None, "{policy:?}");
    }
}

#[test]
fn batch_shares_one_reading() {
    for policy in policies(Rate::per_second(10)) {
        let (limiter, clock) = limiter(policy);
        let reading = limiter.now();
        clock.advance(secs(5));
        assert_eq!(drain(|| limiter.try_acquire_at(1, reading)), 10);
        assert_eq!(drain(|| limiter.try_acquire_at(1, limiter.now())), 10);
        assert_eq!(drain(|| limiter.try_acquire_at(1, reading)), 0);
    }
}

#[track_caller]
fn assert_real_pace(clock: &dyn Clock) {
    let (outer, start, inner) = (Instant::now(), clock.now(), Instant::now());
    thread::sleep(millis(50));
    let (min, end, max) = (inner.elapsed(), clock.now(), outer.elapsed());
    let measured = Duration::from_nanos(end.as_nanos() - start.as_nanos());
    assert!((min * 99 / 100..max * 101 / 100).contains(&measured), "{measured:?}");
}

#[test]
fn real_clocks_keep_the_pace_of_the_operating_system() {
    real_clocks().iter().for_each(|clock| assert_real_pace(clock));
}

fn real_clocks() -> [Box<dyn Clock>; 3] {
    [Box::new(DefaultClock::new()), Box::new(MonotonicClock::new()), Box::new(SystemClock)]
}

#[test]
fn daily_windows_on_real_clocks_end_at_midnight_utc() {
    let since_epoch = || SystemTime::UNIX_EPOCH.elapsed().unwrap();
    // A pause while a `MonotonicClock` is made sets it back by as much, so this time counts too.
    let before = since_epoch() - millis(1);
    for clock in real_clocks() {
        let limiter = Limiter::with_clock(FixedWindow::new(Rate::per_day(1)), clock).unwrap();
        let (left, after) = (limiter.peek(1).unwrap().full_after(), since_epoch() + millis(1));
        let midnight = DAY * ((after + left).as_secs() / DAY.as_secs()) as u32;
        assert!((before + left..=after + left).contains(&midnight));
    }
}

#[test]
fn default_clock_keeps_wall_time_and_order_on_every_thread() {
    let (clock, slack) = (DefaultClock::new(), 100_000);
    let check = || {
        let (start, mut last) = (Instant::now(), clock.now());
        while start.elapsed() < millis(120) {
            let (before, now, after) = (SystemClock.now(), clock.now(), SystemClock.now());
            let around = before.as_nanos() - slack..=after.as_nanos() + slack;
            assert!(now >= last && around.contains(&now.as_nanos()), "{last:?} {now:?} {around:?}");
            last = now;
        }
    };
    thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(check)));
}

#[test]
fn default_clock_never_allocates() {
    let clock = DefaultClock::new();
    let read_for_a_while = move || {
        let start = clock.now().as_nanos();
        while clock.now().as_nanos() - start < 5_000_000 {}
    };
    let on_a_new_thread = thread::spawn(|| allocation_counter::measure(read_for_a_while));
    assert_eq!(on_a_new_thread.join().unwrap().count_total, 0);
}

/// A manual clock whose calendar starts 7 s after its zero.
struct LateOrigin(ManualClock);

impl Clock for LateOrigin {
    fn now(&self) -> Timestamp {
        self.0.now()
    }

    fn origin(&self) -> Timestamp {
        secs(7).into()
    }
}

#[test]
fn windows_count_from_the_clocks_origin() {
    let manual = ManualClock::new();
    manual.set(DAY * 3 - secs(5));
    let clocks: [(&dyn Clock, _); 2] = [(&manual, 5), (&LateOrigin(manual.clone()), 12)];
    for (clock, left) in clocks {
        let limiter = Limiter::with_clock(FixedWindow::new(Rate::per_day(1)), clock).unwrap();
        limiter.try_acquire(1).unwrap();
        assert_eq!(wait(limiter.try_acquire(1)), Some(secs(left)));
    }
}

#[test]
fn clock_chosen_at_run_time_can_be_shared_and_waited_on() {
    let clock: Arc<dyn Clock> = Arc::new(ManualClock::new());
    let limiter = Limiter::with_clock(bucket(1, 1).initial(0), Arc::clone(&clock)).unwrap();
    thread::spawn(move || limiter.acquire_blocking(1)).join().unwrap().unwrap();
    assert_eq!(clock.now(), secs(1).into());
}

#[test]
fn manual_clock_stops_at_its_end() {
    let clock = ManualClock::new();
    clock.clone().advance(Duration::MAX);
    clock.advance(secs(1));
    assert_eq!(clock.now(), Timestamp::from_nanos(u64::MAX));
}

#[cfg(feature = "tokio")]
mod paused_tokio_time {
    use tidegate::{Sharded, TokioClock};
    use tokio::runtime::{Builder, Handle, Runtime};
    use tokio::{task::yield_now, time};

    use super::*;

    fn paused_runtime() -> Runtime {
        Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn can_be_read_while_a_thread_ends() {
        let sharded = Arc::new(Sharded::new(bucket(1, 1_000_000)).unwrap());
        let (shared, clock) = (Arc::clone(&sharded), DefaultClock::new());
        time::advance(secs(7)).await;
        // The lease is released, and reads the clock, during the thread's destructors.
        let worker =
            thread::spawn(move || ((0..10).all(|_| shared.try_acquire(1).is_ok()), clock.now()));
        assert_eq!(worker.join().unwrap(), (true, secs(7).into()));
        assert_eq!(sharded.try_acquire(999_990).unwrap().remaining(), 0);
    }

    #[test]
    fn falls_back_to_real_time_after_runtime_shutdown() {
        for resumes in [false, true] {
            let clocks: [Box<dyn Clock>; 2] = paused_runtime().block_on(async {
                // The runtime's end must be noticed even after an earlier clock has come and gone.
                drop(DefaultClock::new());
                yield_now().await;
                let clocks = (DefaultClock::new(), TokioClock::new());
                time::advance(secs(7)).await;
                if resumes {
                    time::resume();
                }
                [Box::new(clocks.0) as _, Box::new(clocks.1) as _]
            });
            for clock in clocks {
                assert!(clock.now() >= secs(7).into() && !clock.skip_to(DAY.into()));
                assert_real_pace(&clock);
            }
        }
    }

    #[test]
    fn does_not_hold_a_clock_made_after_the_runtime_ended() {
        let handle = paused_runtime().handle().clone();
        let _entered = handle.enter();
        assert_real_pace(&DefaultClock::new());
    }

    #[tokio::test(start_paused = true)]
    async fn leaves_no_task_behind() {
        let tasks = || Handle::current().metrics().num_alive_tasks();
        let make = |_| Limiter::new(bucket(1, 1)).unwrap();
        (0..1_000).map(make).for_each(drop);
        let kept: Vec<_> = (0..1_000).map(make).collect();
        yield_now().await;
        assert_eq!(tasks(), 1);
        drop(kept);
        yield_now().await;
        assert_eq!(tasks(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn is_skipped_by_a_blocking_wait() {
        let (limiter, start) = (Limiter::new(bucket(100, 1)).unwrap(), time::Instant::now());
        for _ in 0..3 {
            limiter.acquire_blocking(1).unwrap();
        }
        assert_eq!((limiter.now(), start.elapsed()), (millis(20).into(), Duration::ZERO));

        // An async wait moves tokio's time instead, and by no more than is left to wait.
        limiter.acquire(1).await.unwrap();
        assert_eq!((limiter.now(), start.elapsed()), (millis(30).into(), millis(10)));
    }

    #[tokio::test(start_paused = true)]
    async fn is_not_skipped_once_resumed() {
        let clock = DefaultClock::new();
        time::resume();
        assert!(!clock.skip_to(DAY.into()) && clock.now() < DAY.into());
    }
}
