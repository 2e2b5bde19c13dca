//! Real threads on one limiter.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tidegate::{Clock, Combined, Limiter, ManualClock, Rate, Timestamp};

use crate::common::{bucket, buckets, limiter, millis, policies, race, secs};

#[test]
fn racing_threads_share_exactly_what_is_left() {
    for policy in policies(Rate::per_second(10)) {
        for (used, threads) in [(9, 2), (7, 10)] {
            let (limiter, clock) = limiter(policy);
            for _ in 0..5 {
                limiter.try_acquire(used).unwrap();
                assert_eq!(race(threads, |_| limiter.try_acquire(1).is_ok().into()), 10 - used);
                clock.advance(secs(2));
            }
        }
    }
}

#[test]
fn threads_that_race_into_a_new_period_get_one_limit() {
    for (limit, threads) in [(1, 2), (3, 10)] {
        for policy in policies(Rate::per_second(limit)) {
            let (limiter, clock) = limiter(policy);
            let refill = limiter.try_acquire(limit).unwrap().full_after();
            for _ in 0..10 {
                clock.advance(refill);
                let granted = race(threads, |_| {
                    let outcome = limiter.try_acquire(1);
                    assert!(outcome.err().is_none_or(|denied| denied.retry_after().is_some()));
                    outcome.is_ok().into()
                });
                assert_eq!(granted, limit, "{policy:?}");
            }
        }
    }
}

#[test]
fn mixed_costs_and_refunds_balance_exactly() {
    for policy in policies(Rate::per_hour(60_000)) {
        let (limiter, _) = limiter(policy);
        let kept = race(4, |thread| {
            let spend = |call: u64| match (call % 5 + thread, call % 3) {
                (cost, 0) => limiter.take_up_to(cost),
                (cost, _) if limiter.try_acquire(cost).is_err() => 0,
                (cost, 1) => cost,
                (cost, _) => {
                    limiter.refund(cost);
                    0
                }
            };
            (0..10_000).map(spend).sum()
        });
        assert_eq!(kept + limiter.available(), 60_000, "{policy:?}");
    }
}

#[test]
fn racing_rollbacks_spend_nothing() {
    for policy in policies(Rate::per_hour(50_000)) {
        let ((wide, _), (narrow, _)) = (limiter(policy), limiter(bucket(1, 2)));
        let granted = race(4, |_| {
            let both = Combined::new([wide.claim(1), narrow.claim(2)]);
            (0..5_000).filter(|_| both.try_acquire().inspect(|_| narrow.refund(2)).is_ok()).count()
                as u64
        });
        assert_eq!(wide.available(), 50_000 - granted, "{policy:?}");
    }
}

#[test]
fn real_clock_never_admits_more_than_the_rate() {
    for policy in buckets(Rate::per_second(100_000), 100) {
        let (start, limiter) = (Instant::now(), Limiter::new(policy).unwrap());
        let granted = race(4, |_| {
            let calls = (0..).take_while(|_| start.elapsed() < millis(60));
            calls.filter(|_| limiter.try_acquire(1).is_ok()).count() as u64
        });
        // The margin is for the clock's calibration.
        assert!(granted as f64 <= 100.0 + 101_000.0 * start.elapsed().as_secs_f64());
    }
}

type Interruption = Box<dyn FnOnce() + Send>;

/// Lets other calls run between a reading and its use, as if the reader had been paused.
#[derive(Clone, Default)]
struct PausingClock(ManualClock, Arc<Mutex<Option<Interruption>>>);

impl Clock for PausingClock {
    fn now(&self) -> Timestamp {
        let (reading, interruption) = (self.0.now(), self.1.lock().unwrap().take());
        interruption.into_iter().for_each(|others| others());
        reading
    }
}

#[test]
fn thread_paused_after_reading_the_clock_gains_and_loses_nothing() {
    for policy in policies(Rate::per_second(10)) {
        for (others_take, passes) in [(9, true), (10, false)] {
            let clock = PausingClock::default();
            let limiter = Arc::new(Limiter::with_clock(policy, clock.clone()).unwrap());
            let (others, time) = (Arc::clone(&limiter), clock.0.clone());
            *clock.1.lock().unwrap() = Some(Box::new(move || {
                others.try_acquire(10).unwrap();
                time.advance(millis(5_123));
                others.try_acquire(others_take).unwrap();
            }));
            assert_eq!(limiter.try_acquire(1).is_ok(), passes, "{policy:?}");
            assert_eq!(limiter.available(), 0, "{policy:?}");
        }
    }
}
