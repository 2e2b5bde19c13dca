//! `AdaptiveLimitLayer`.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{StatusCode, Uri};
use axum::{Router, routing::any};
use futures_util::future::join_all;
use tidegate::http::AdaptiveLimitLayer;
use tidegate::{AdaptiveLimiter, ManualClock, Priority};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;

use crate::{create_fixed_limiter, millis};

fn create_request(method: &str, path: &str) -> Request {
    Request::builder().method(method).uri(path).body(Body::empty()).unwrap()
}

fn create_app(limiter: &AdaptiveLimiter) -> Router {
    Router::new().fallback(any("ok")).layer(AdaptiveLimitLayer::new(limiter.clone()))
}

#[tokio::test(start_paused = true)]
async fn shed_request_gets_503_with_a_jittered_retry_time() {
    let limiter = create_fixed_limiter(1);
    let (app, guard) = (create_app(&limiter), limiter.try_acquire("holder", Priority::Normal));
    let mut retry_times = BTreeSet::new();
    for method in ["GET", "HEAD"].repeat(100) {
        let response = app.clone().oneshot(create_request(method, "/")).await.unwrap();
        assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
        retry_times.insert(response.headers()["retry-after"].to_str().unwrap().to_owned());
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        assert_eq!(body.is_empty(), method == "HEAD");
    }
    assert_eq!(Vec::from_iter(retry_times), ["1", "2", "3"]);

    drop(guard);
    let response = app.oneshot(create_request("GET", "/")).await.unwrap();
    assert_eq!((response.status(), limiter.in_flight()), (StatusCode::OK, 0));
}

#[tokio::test]
async fn tonic_server_answers_unavailable() {
    let limiter = create_fixed_limiter(1).max_waiters(0);
    let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let mut server =
        tonic::transport::Server::builder().layer(AdaptiveLimitLayer::new(limiter.clone()));
    let (_reporter, service) = tonic_health::server::health_reporter();
    tokio::spawn(server.add_service(service).serve_with_incoming(incoming));
    let channel = tonic::transport::Endpoint::new(url).unwrap().connect().await.unwrap();
    let mut client = HealthClient::new(channel);
    client.check(HealthCheckRequest::default()).await.unwrap();

    let _guard = limiter.try_acquire("holder", Priority::Normal).unwrap();
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::Unavailable);
    let pushback = status.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap();
    assert!((500..=3_000).contains(&pushback.parse::<u32>().unwrap()), "{pushback}");
}

#[tokio::test(start_paused = true)]
async fn closures_select_priority_and_weighted_tenant() {
    let (limiter, served) = (create_fixed_limiter(1), Arc::new(Mutex::new(Vec::new())));
    limiter.set_weight("/gold", 100).unwrap();
    let layer = AdaptiveLimitLayer::new(limiter)
        .tenant(|request| Some(request.uri.path().into()))
        .priority(|request| if request.uri == "/high" { Priority::High } else { Priority::Normal });
    let log = Arc::clone(&served);
    let handler = async move |uri: Uri| log.lock().unwrap().push(uri.to_string());
    let app = Router::new().fallback(handler).layer(layer);
    let paths = ["/first", "/plain", "/gold", "/high"];
    join_all(paths.map(|path| app.clone().oneshot(create_request("GET", path)))).await;
    assert_eq!(*served.lock().unwrap(), ["/first", "/high", "/gold", "/plain"]);
}

/// Without the layer's yield, each of these requests would finish before the next was polled.
#[tokio::test(start_paused = true)]
async fn run_queue_of_handlers_that_never_await_is_limited() {
    let app = create_app(&create_fixed_limiter(4).max_waiters(0));
    let tasks = (0..20).map(|_| tokio::spawn(app.clone().oneshot(create_request("GET", "/"))));
    let statuses =
        join_all(tasks).await.into_iter().map(|result| result.unwrap().unwrap().status());
    assert_eq!(statuses.filter(StatusCode::is_success).count(), 4);
}

#[tokio::test(start_paused = true)]
async fn errors_and_cancellations_are_not_latency_samples() {
    let limiter = AdaptiveLimiter::new();
    let handler = async |uri: Uri| {
        let is_error = uri == "/error";
        tokio::time::sleep(millis(if is_error { 5 } else { 40 })).await;
        if is_error { StatusCode::BAD_GATEWAY } else { StatusCode::OK }
    };
    let app = Router::new().fallback(handler).layer(AdaptiveLimitLayer::new(limiter.clone()));
    let send = |path| app.clone().oneshot(create_request("GET", path));
    for _ in 0..20 {
        send("/").await.unwrap();
        send("/error").await.unwrap();
        tokio::time::timeout(millis(5), send("/")).await.unwrap_err();
    }
    assert_eq!((limiter.latency(), limiter.in_flight()), (Some(millis(40)), 0));
}

/// One thread serves Poisson arrivals at 80% load with a handler that computes for 4 ms. Time is
/// simulated, and the process stalls once, for longer than the maximum wait.
#[tokio::test]
async fn cpu_bound_server_below_capacity_sheds_only_after_a_stall() {
    let (clock, now) = (ManualClock::new(), Arc::new(Mutex::new(Duration::ZERO)));
    let limiter = AdaptiveLimiter::with_clock(clock.clone());
    let advance_time = move |duration| {
        let mut now = now.lock().unwrap();
        *now += duration;
        clock.set(*now);
        *now
    };
    let advance_in_handler = advance_time.clone();
    let handler = any(async move || _ = advance_in_handler(millis(4)));
    let app = Router::new().fallback(handler).layer(AdaptiveLimitLayer::new(limiter.clone()));
    let (mut random, mut due, mut tasks) = (fastrand::Rng::with_seed(0), Duration::ZERO, vec![]);
    let mut stall_end = Duration::ZERO;
    for index in 0..1_500 {
        due += millis(5).mul_f64(-(1.0 - random.f64()).ln());
        while let Some(gap) = due.checked_sub(advance_time(Duration::ZERO)) {
            tokio::task::yield_now().await;
            if limiter.in_flight() == 0 && advance_time(Duration::ZERO) + gap == due {
                advance_time(gap);
                break;
            }
        }
        if index == 500 {
            stall_end = advance_time(millis(600));
        }
        tasks.push((due, tokio::spawn(app.clone().oneshot(create_request("GET", "/")))));
    }
    let mut denial_times = Vec::new();
    for (due, task) in tasks {
        denial_times
            .extend((task.await.unwrap().unwrap().status() != StatusCode::OK).then_some(due));
    }
    let expected = stall_end - millis(700)..stall_end + millis(2_000);
    let unexpected_count = denial_times.iter().filter(|time| !expected.contains(time)).count();
    assert_eq!(
        unexpected_count,
        0,
        "last denial at {:?}, expected in {expected:?}",
        denial_times.last()
    );
}
