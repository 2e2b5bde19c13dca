//! Choosing limits and costs, and what happens to a request that is over.

use std::sync::Arc;

use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{Limiter, ManualClock, Rate, Sharded, TokenBucket};

use crate::{client_request, collect_statuses, create_hourly, request_from, send_request};

#[tokio::test]
async fn plans_and_exemptions_are_chosen_per_request() {
    let (free, pro) = (Limit::from(create_hourly(1)), Limit::from(create_hourly(2)));
    let layer = RateLimitLayer::select(move |request| match request.uri.path() {
        "/health" => None,
        "/pro" => Some(pro.clone()),
        _ => Some(free.clone()),
    });
    let requests = ["/", "/", "/pro", "/pro", "/pro", "/health", "/health"]
        .map(|path| client_request().uri(path));
    assert_eq!(collect_statuses(&layer, requests).await, [200, 429, 200, 200, 429, 200, 200]);
}

#[tokio::test]
async fn combined_limits_keep_their_own_keys_and_costs() {
    let everyone = Arc::new(Limiter::new(TokenBucket::new(Rate::per_day(25))).unwrap());
    let layer = RateLimitLayer::new(
        Limit::from(create_hourly(1)).and(Limit::from(everyone.clone()).cost(|_| 10)).unwrap(),
    );
    let requests = ["1.0.0.1", "1.0.0.1", "1.0.0.2", "1.0.0.3"].map(request_from);
    assert_eq!(collect_statuses(&layer, requests).await, [200, 429, 200, 429]);
    assert_eq!(everyone.available(), 5);
    let response = send_request(&layer, request_from("1.0.0.3")).await;
    assert!(response.body().contains("default-2"), "{response:?}");
}

#[tokio::test]
async fn a_sharded_limiter_combines_all_or_nothing() {
    let policy = TokenBucket::new(Rate::per_day(3));
    let sharded = Sharded::with_clock(policy, ManualClock::new()).unwrap();
    let layer = RateLimitLayer::new(Limit::from(sharded).and(create_hourly(1)).unwrap());
    let requests =
        ["1.0.0.1", "1.0.0.1", "1.0.0.1", "1.0.0.2", "1.0.0.3", "1.0.0.4"].map(request_from);
    assert_eq!(collect_statuses(&layer, requests).await, [200, 429, 429, 200, 200, 429]);
}

#[tokio::test]
async fn combined_sharded_limiter_accounts_for_its_leases() {
    let policy = TokenBucket::new(Rate::per_day(100_000));
    let sharded = Arc::new(Sharded::with_clock(policy, ManualClock::new()).unwrap());
    let direct = |calls| (0..calls).filter(|_| sharded.try_acquire(1).is_ok()).count();
    let (before, mut by_layer) = (direct(10), 0);
    let limit = Limit::from(sharded.clone()).cost(|_| 50).and(create_hourly(10_000)).unwrap();
    let layer = RateLimitLayer::new(limit);
    while send_request(&layer, client_request()).await.status() == 200 {
        by_layer += 50;
    }
    assert_eq!(before + by_layer + direct(10_000), 100_000);
}

#[test]
fn two_limiters_cannot_share_a_name() {
    let (first, second) = (Arc::new(create_hourly(1).named("api")), create_hourly(1).named("api"));
    assert!(Limit::from(first.clone()).and(first.clone()).is_ok());
    let error = Limit::from(first).and(second).unwrap_err();
    assert_eq!(error.to_string(), "two limiters are named \"api\"; limiter names must be unique");
}

#[test]
fn the_limiter_is_dropped_with_the_layers_last_clone() {
    let table = Arc::new(create_hourly(1));
    let layer = RateLimitLayer::new(table.clone());
    let clones: Vec<_> = std::thread::scope(|scope| {
        (0..20).map(|_| scope.spawn(|| layer.clone()).join().unwrap().clone()).collect()
    });
    drop(layer);
    assert_eq!(Arc::strong_count(&table), 2);
    drop(clones);
    assert_eq!(Arc::strong_count(&table), 1);
}

#[tokio::test]
async fn observe_only_denies_nothing_and_marks_the_request() {
    let layer = RateLimitLayer::new(create_hourly(1)).observe_only();
    for expected in ["inner", "denied"] {
        let response = send_request(&layer, client_request()).await;
        assert_eq!((response.status().as_u16(), response.body().as_str()), (200, expected));
        assert!(response.headers().is_empty());
    }
}

#[cfg(feature = "metrics")]
#[test]
fn rate_limiter_does_not_count_a_request_that_a_later_stage_denies() {
    let quotas = tidegate::Quotas::in_memory("35/day".parse().unwrap(), 10).unwrap();
    let limit = Limit::from(create_hourly(100).named("first_stage")).and(quotas).unwrap();
    let layer = RateLimitLayer::new(limit);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(collect_statuses(&layer, [(); 38].map(|()| client_request())));

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, tidegate::flush_metrics);
    let report = recorder.handle().render();
    assert!(report.contains("tidegate_admitted_total{limit=\"first_stage\"} 35\n"), "{report}");
}
