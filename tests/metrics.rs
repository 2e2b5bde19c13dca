//! What named limits report through the `metrics` facade.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use tidegate::{
    Combined, Keyed, Limiter, ManualClock, Quotas, Rate, TokenBucket, WhenFull, flush_metrics,
};

/// The recorder of the whole process, so each test has names of its own.
static EXPORTER: LazyLock<PrometheusHandle> =
    LazyLock::new(|| PrometheusBuilder::new().install_recorder().unwrap());

fn shows(exporter: &PrometheusHandle, line: &str) -> bool {
    exporter.render().lines().any(|found| found == line)
}

fn hourly(amount: u64) -> TokenBucket {
    TokenBucket::new(Rate::per_hour(amount))
}

#[test]
fn named_limits_report_counts_waits_and_occupancy() {
    LazyLock::force(&EXPORTER);
    let (policy, clock) = (TokenBucket::new(Rate::per_second(2)), ManualClock::new());
    let users = Keyed::<str, _, _>::with_clock(policy, 10, clock.clone()).unwrap().named("users");
    let global = Limiter::with_clock(policy.burst(9), clock.clone()).unwrap().named("global");
    assert!(Limiter::with_clock(policy, clock).unwrap().try_acquire(1).is_ok());

    let both = Combined::new([users.claim("alice", 2), global.claim(1)]);
    assert!(both.try_acquire().is_ok() && both.try_acquire().is_err());
    assert!(users.try_acquire("alice", 1).is_err() && users.peek("alice", 1).is_err());
    assert!(users.acquire_blocking("alice", 1).is_ok());
    assert_eq!(users.occupancy().live_keys, 1);

    for (name, when_full) in [("evicting", WhenFull::Evict), ("refusing", WhenFull::Refuse)] {
        let table = Keyed::<u64, _, _>::with_clock(policy, 1, ManualClock::new()).unwrap();
        let table = table.when_full(when_full).named(name);
        (0..40).for_each(|key| table.charge(&key, 1));
        assert_eq!(table.occupancy().live_keys, 32);
    }
    flush_metrics();
    let text = EXPORTER.render();
    let expected = [
        "tidegate_admitted_total{limit=\"users\"} 2",
        "tidegate_admitted_total{limit=\"global\"} 1",
        "tidegate_refused_total{limit=\"users\"} 2",
        "tidegate_refused_total{limit=\"global\"} 0",
        "tidegate_delayed_total{limit=\"users\"} 1",
        "tidegate_wait_seconds_sum{limit=\"users\"} 0.5",
        "tidegate_live_keys{limit=\"users\"} 1",
        "tidegate_max_keys{limit=\"users\"} 10",
        "tidegate_evicted_total{limit=\"users\"} 0",
        "tidegate_evicted_total{limit=\"evicting\"} 8",
        "tidegate_table_full_total{limit=\"evicting\"} 0",
        "tidegate_table_full_total{limit=\"refusing\"} 8",
    ];
    for line in expected {
        assert!(text.lines().any(|found| found == line), "no {line} in\n{text}");
    }
    assert!(!text.contains("default"), "an unnamed limit reports nothing");
    assert!(!text.contains("alice"));
}

#[test]
fn counts_add_up_over_threads_and_over_limiters_of_one_name() {
    LazyLock::force(&EXPORTER);
    for round in 1..=2 {
        let limiter = Limiter::new(hourly(100)).unwrap().named("replaced");
        thread::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| (0..10).for_each(|_| _ = limiter.try_acquire(1)));
            }
        });
        drop(limiter);
        flush_metrics();
        for series in ["admitted", "refused"] {
            let line = format!("tidegate_{series}_total{{limit=\"replaced\"}} {}", 100 * round);
            wait_for_line(&line);
        }
    }
}

/// The publishing thread keeps real time, so this has to wait for it.
fn wait_for_line(line: &str) {
    let deadline = Instant::now() + Duration::from_secs(10);
    while !shows(&EXPORTER, line) {
        assert!(Instant::now() < deadline, "no {line} in\n{}", EXPORTER.render());
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn counts_and_occupancy_arrive_without_polling() {
    LazyLock::force(&EXPORTER);
    let quotas = Quotas::in_memory("5/hour".parse().unwrap(), 10).unwrap().named("plans");
    futures_executor::block_on(quotas.try_acquire("alice", 1)).unwrap();
    #[cfg(feature = "tower")]
    {
        let table = std::sync::Arc::new(Keyed::<str>::new(hourly(5), 10).unwrap().named("layer"));
        let _layer = tidegate::http::RateLimitLayer::new(table.clone());
        table.charge("alice", 1);
        wait_for_line("tidegate_live_keys{limit=\"layer\"} 1");
    }
    wait_for_line("tidegate_admitted_total{limit=\"plans\"} 1");
    wait_for_line("tidegate_live_keys{limit=\"plans\"} 1");
}

#[test]
fn series_returns_after_the_exporter_has_dropped_it_as_idle() {
    let builder = PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(Duration::ZERO));
    let recorder = builder.build_recorder();
    let (exporter, clock) = (recorder.handle(), ManualClock::new());
    metrics::with_local_recorder(&recorder, || {
        let limiter = Limiter::with_clock(hourly(1).initial(0), clock).unwrap().named("idle");
        for round in 1..=2 {
            limiter.acquire_blocking(1).unwrap();
            flush_metrics();
            let text = exporter.render();
            assert!(text.contains(&format!("tidegate_admitted_total{{limit=\"idle\"}} {round}")));
            assert!(text.contains("tidegate_wait_seconds_count{limit=\"idle\"} 1"), "{text}");
            assert!(
                (0..1_000).any(|_| !exporter.render().contains("idle")),
                "it was never dropped"
            );
        }
    });
}
