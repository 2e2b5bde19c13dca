//! How reported outcomes and bounds affect the limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tidegate::{AdaptiveGuard, AdaptiveLimiter, ManualClock, Priority};

use crate::millis;

struct Fixture {
    clock: ManualClock,
    limiter: AdaptiveLimiter,
}

impl Fixture {
    fn new() -> Self {
        let clock = ManualClock::new();
        Self { limiter: AdaptiveLimiter::with_clock(clock.clone()), clock }
    }

    /// In each round, takes every slot until a denial, and passes each to `finish` after `latency`.
    fn run_rounds(
        &self,
        round_count: u32,
        latency: fn(u64) -> Duration,
        finish: fn(AdaptiveGuard),
    ) {
        for _ in 0..round_count {
            let acquire = || self.limiter.try_acquire("acme", Priority::Normal).ok();
            let guards: Vec<_> = std::iter::from_fn(acquire).collect();
            self.clock.advance(latency(guards.len() as u64));
            guards.into_iter().for_each(finish);
        }
    }

    fn run_instant_request(&self) {
        let _guard = self.limiter.try_acquire("acme", Priority::Normal).unwrap();
        self.clock.advance(Duration::from_micros(1));
    }

    /// A limiter that has converged on the backend of `compute_latency`.
    fn new_converged() -> Self {
        let fixture = Self::new();
        fixture.run_rounds(60, compute_latency, drop);
        assert!((30..80).contains(&fixture.limiter.limit()), "{:?}", fixture.limiter);
        fixture
    }
}

/// 50 workers that share their time, at 20 ms a request.
fn compute_latency(in_flight: u64) -> Duration {
    millis(20) * in_flight.max(50) as u32 / 50
}

fn cancel_request(guard: AdaptiveGuard) {
    drop(guard.run(std::future::pending::<()>()));
}

#[test]
fn skipped_and_cancelled_requests_change_neither_limit_nor_latency() {
    for finish in [AdaptiveGuard::skip_sample, cancel_request] {
        let fixture = Fixture::new_converged();
        // Completes the window in progress.
        fixture.run_rounds(20, |_| millis(2), finish);
        let expected = (fixture.limiter.limit(), fixture.limiter.latency());
        fixture.run_rounds(100, |_| millis(2), finish);
        assert_eq!((fixture.limiter.limit(), fixture.limiter.latency()), expected);
        assert!(expected.1 >= Some(millis(20)), "{expected:?}");
    }
}

#[test]
fn instant_responses_are_left_out_of_the_latency() {
    let fixture = Fixture::new_converged();
    for _ in 0..40 {
        (0..200).for_each(|_| fixture.run_instant_request());
        fixture.run_rounds(1, compute_latency, drop);
        assert!(fixture.limiter.latency() >= Some(millis(20)), "{:?}", fixture.limiter);
        assert!(fixture.limiter.limit() >= 20, "{:?}", fixture.limiter);
    }
}

#[test]
fn limit_grows_after_an_idle_period_of_health_checks() {
    let fixture = Fixture::new();
    for _ in 0..100 {
        fixture.run_instant_request();
        fixture.clock.advance(millis(1_000));
    }
    assert_eq!(fixture.limiter.limit(), 16);
    fixture.run_rounds(20, compute_latency, drop);
    assert!(fixture.limiter.limit() >= 30, "{:?}", fixture.limiter);
}

#[test]
fn overload_reports_and_timeouts_lower_the_limit_until_they_end() {
    for finish in [AdaptiveGuard::report_overload, cancel_request] {
        let fixture = Fixture::new_converged();
        fixture.run_rounds(40, |_| millis(1_000), finish);
        assert!(fixture.limiter.limit() < 10, "{:?}", fixture.limiter);
        fixture.run_rounds(150, compute_latency, drop);
        assert!(fixture.limiter.limit() >= 30, "{:?}", fixture.limiter);
    }
}

/// Clients that time out bound the concurrency, so a limit from an earlier peak is never reached.
#[test]
fn timeouts_lower_a_limit_that_is_not_reached() {
    for (client_count, expected) in [(200, 1..=16), (4, 16..=16)] {
        let fixture = Fixture::new();
        let limiter = fixture.limiter.clone().initial_limit(2_000);
        for _ in 0..60 {
            let acquire = |_| limiter.try_acquire("acme", Priority::Normal).ok();
            let guards: Vec<_> = (0..client_count).filter_map(acquire).collect();
            fixture.clock.advance(millis(1_000));
            guards.into_iter().for_each(cancel_request);
        }
        assert!(expected.contains(&limiter.limit()), "{client_count} clients: {limiter:?}");
    }
}

/// A fixed pool of clients keeps a queue, but one too short for any wait to time out.
#[tokio::test(start_paused = true)]
async fn limit_follows_the_backend_without_denials() {
    let (limiter, is_scaled_out) = (AdaptiveLimiter::new(), Arc::new(AtomicBool::new(false)));
    for _ in 0..100 {
        let (limiter, is_scaled_out) = (limiter.clone(), Arc::clone(&is_scaled_out));
        tokio::spawn(async move {
            loop {
                let guard = limiter.acquire("acme", Priority::Normal).await;
                let latency = match is_scaled_out.load(Ordering::Relaxed) {
                    false => millis(limiter.in_flight().max(20)),
                    true => millis(60),
                };
                tokio::time::sleep(latency).await;
                drop(guard);
            }
        });
    }
    tokio::time::sleep(millis(3_000)).await;
    assert!(limiter.limit() < 40, "20 workers: {limiter:?}");
    is_scaled_out.store(true, Ordering::Relaxed);
    tokio::time::sleep(millis(5_000)).await;
    assert!(limiter.limit() >= 80, "unlimited slower workers: {limiter:?}");
}

#[test]
fn limit_recovers_after_a_long_idle_period() {
    let fixture = Fixture::new_converged();
    fixture.clock.advance(Duration::from_hours(24 * 30));
    fixture.run_rounds(60, compute_latency, drop);
    assert!((30..80).contains(&fixture.limiter.limit()), "{:?}", fixture.limiter);
    fixture.run_rounds(100, |in_flight| compute_latency(5 * in_flight), drop);
    assert!((5..20).contains(&fixture.limiter.limit()), "{:?}", fixture.limiter);
}

#[test]
fn limit_stays_within_its_bounds() {
    let fixture = Fixture::new();
    let limiter = fixture.limiter.clone().bounds(20..=40).unwrap();
    fixture.run_rounds(50, |_| millis(20), drop);
    assert_eq!(limiter.limit(), 40);
    fixture.run_rounds(50, |_| millis(20), AdaptiveGuard::report_overload);
    assert_eq!(limiter.limit(), 20);
}

#[test]
fn limit_adapts_after_the_clock_steps_back() {
    let fixture = Fixture::new();
    fixture.clock.set(Duration::from_hours(1));
    fixture.run_rounds(1, compute_latency, drop);
    fixture.clock.set(Duration::ZERO);
    fixture.run_rounds(60, compute_latency, drop);
    assert!((30..80).contains(&fixture.limiter.limit()), "{:?}", fixture.limiter);
}

#[test]
fn zero_and_extreme_latencies_do_not_panic() {
    let fixture = Fixture::new();
    let limiter = fixture.limiter.clone().bounds(1..=64).unwrap().max_wait(Duration::MAX);
    fixture.run_rounds(10, |_| Duration::ZERO, drop);
    fixture.run_rounds(10, |_| Duration::from_hours(24 * 365 * 100), drop);
    assert!(limiter.in_flight() == 0 && (1..=64).contains(&limiter.limit()), "{limiter:?}");
}

#[test]
fn invalid_settings_are_errors() {
    let describe = |min, max| AdaptiveLimiter::new().bounds(min..=max).unwrap_err().to_string();
    assert!(describe(0, 5).starts_with("the lower bound is 0, but must be at least 1"));
    assert_eq!(describe(6, 5), "the lower bound is 6, but must be at most 5 (the upper bound)");
    assert!(describe(1, u64::MAX).contains("must be at most 16777215"));
    let error = AdaptiveLimiter::new().set_weight("acme", 0).unwrap_err();
    assert!(error.to_string().starts_with("weight is 0, but must be at least 1"));
}
