//! Costs that are known only from the response.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{Response, StatusCode};
use futures_util::future::join_all;
use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{FixedWindow, Keyed, Limiter, Plan, Quotas, Rate, SlidingWindow, TokenBucket};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};

use crate::{client_request, collect_statuses, create_keyed, send_request};

fn create_failure_counter(limit: u64) -> RateLimitLayer {
    let failures = create_keyed(SlidingWindow::new(Rate::per_hour(limit)));
    RateLimitLayer::new(failures).cost_by_response(|status, _| match status.as_u16() {
        401 => 1,
        403 => 100,
        _ => 0,
    })
}

#[tokio::test]
async fn the_response_settles_the_cost() {
    let paths = |paths: [&str; 6]| paths.map(|path| client_request().uri(path));
    let requests = paths(["/200", "/401", "/200", "/200", "/401", "/200"]);
    assert_eq!(
        collect_statuses(&create_failure_counter(2), requests).await,
        [200, 401, 200, 200, 401, 429]
    );
    let requests = paths(["/401", "/401", "/403", "/200", "/200", "/200"]);
    assert_eq!(
        collect_statuses(&create_failure_counter(9), requests).await,
        [401, 401, 403, 429, 429, 429]
    );
}

#[tokio::test]
async fn concurrent_failures_do_not_exceed_limit() {
    let layer = create_failure_counter(3);
    let responses =
        join_all((0..50).map(|_| send_request(&layer, client_request().uri("/401")))).await;
    assert_eq!(responses.iter().filter(|response| response.status() == 401).count(), 3);
}

/// The status of a request that the inner service responds with `status` after `seconds`.
pub async fn send_slow_request(layer: RateLimitLayer, seconds: u64, status: u16) -> StatusCode {
    let inner = service_fn(move |_| async move {
        sleep(Duration::from_secs(seconds)).await;
        Ok::<_, Infallible>(Response::builder().status(status).body(()).unwrap())
    });
    layer.layer(inner).oneshot(client_request().body(()).unwrap()).await.unwrap().status()
}

#[tokio::test(start_paused = true)]
async fn slow_successes_do_not_refund_later_failures() {
    let policy = SlidingWindow::new(Rate::per_minute(5));
    let create_keyed_limit = || RateLimitLayer::new(Keyed::<IpAddr, _>::new(policy, 10).unwrap());
    let quotas = Quotas::in_memory(Plan::new().limit("failures", policy), 10).unwrap();
    for layer in [
        create_keyed_limit(),
        create_keyed_limit().delay_up_to(Duration::ZERO),
        RateLimitLayer::new(quotas),
    ] {
        let layer = layer.cost_by_response(|status, _| u64::from(status == 401));
        // Five start in each of three minutes, and all of them end during the attack.
        let mut successes = Vec::new();
        for minute in 0..3u64 {
            let seconds = |number: u64| (3 - minute) * 70 + minute * 5 + number + 1;
            let start =
                |number| tokio::spawn(send_slow_request(layer.clone(), seconds(number), 200));
            successes.extend((0..5).map(start));
            sleep(Duration::from_secs(70)).await;
        }
        let mut failures = 0;
        for _ in 0..200 {
            failures +=
                u64::from(send_request(&layer, client_request().uri("/401")).await.status() == 401);
            sleep(Duration::from_millis(100)).await;
        }
        assert_eq!(failures, 5);
        assert!(join_all(successes).await.into_iter().all(|status| status.unwrap() == 200));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_success_does_not_refill_a_bucket_that_others_have_drained() {
    let bucket = Arc::new(Limiter::new(TokenBucket::new(Rate::per_minute(5))).unwrap());
    let layer = RateLimitLayer::new(bucket.clone()).cost_by_response(|_, _| 0);
    let success = tokio::spawn(send_slow_request(layer, 61, 200));
    sleep(Duration::from_secs(60)).await;
    bucket.try_acquire(5).unwrap();
    assert_eq!((success.await.unwrap(), bucket.available()), (StatusCode::OK, 0));
}

#[tokio::test(start_paused = true)]
async fn only_estimates_are_corrected() {
    let daily = FixedWindow::new(Rate::per_day(10_000));
    for (actual, left) in [(2_000, 8_000), (100, 9_900)] {
        let [requests, tokens] = [(); 2].map(|()| Arc::new(Limiter::new(daily).unwrap()));
        let plan = Plan::new().limit("requests", daily).limit("tokens", daily);
        let quotas = Quotas::in_memory(plan, 10).unwrap();
        let limit = Limit::from(requests.clone())
            .and(Limit::from(tokens.clone()).cost(|_| 500))
            .and_then(|limit| limit.and(Limit::from(quotas.clone()).cost_of("tokens", |_| 500)));
        let layer = RateLimitLayer::new(limit.unwrap()).cost_by_response(move |_, _| actual);
        assert_eq!(collect_statuses(&layer, [client_request()]).await, [200]);
        assert_eq!([requests.available(), tokens.available()], [9_999, left]);
        assert_eq!(crate::quotas::get_remaining(&quotas, "192.0.2.1").await, [9_999, left]);
    }
}

#[tokio::test(start_paused = true)]
async fn only_limits_with_estimates_are_settled() {
    let daily = FixedWindow::new(Rate::per_day(1_000));
    for (kind, left) in [[900, 999, 999], [999, 900, 900], [999, 999, 900]].into_iter().enumerate()
    {
        let limiter = Arc::new(Limiter::new(daily).unwrap());
        let quotas =
            Quotas::in_memory(Plan::new().limit("a", daily).limit("b", daily), 10).unwrap();
        let (plain, named) = (Limit::from(limiter.clone()), Limit::from(quotas.clone()));
        let limit = match kind {
            0 => plain.cost(|_| 500).and(named),
            1 => plain.and(named.cost(|_| 500)),
            _ => plain.and(named.cost_of("b", |_| 500)),
        };
        let layer = RateLimitLayer::new(limit.unwrap()).cost_by_response(|_, _| 100);
        assert_eq!(collect_statuses(&layer, [client_request()]).await, [200]);
        let of_quotas = crate::quotas::get_remaining(&quotas, "192.0.2.1").await;
        assert_eq!([limiter.available(), of_quotas[0], of_quotas[1]], left);
    }
}

#[tokio::test(start_paused = true)]
async fn denial_caused_by_unsettled_estimates_reports_a_short_wait() {
    let policy = SlidingWindow::new(Rate::per_minute(5));
    let create_limits = || {
        let quotas = Quotas::in_memory(Plan::new().limit("failures", policy), 10).unwrap();
        [Limit::from(create_keyed(policy)).erase(), Limit::from(quotas).erase()]
    };
    for (limit, max_wait) in create_limits()
        .into_iter()
        .map(|limit| (limit, None))
        .chain(create_limits().map(|limit| (limit, Some(Duration::from_secs(2)))))
    {
        let layer =
            RateLimitLayer::new(limit).cost_by_response(|status, _| u64::from(status == 401));
        let layer = max_wait.into_iter().fold(layer, RateLimitLayer::delay_up_to);
        for (path, expected_status) in [("/200", 200), ("/401", 401)] {
            let responses =
                join_all((0..8).map(|_| send_request(&layer, client_request().uri(path)))).await;
            assert!(responses[..5].iter().all(|response| response.status() == expected_status));
            assert!(responses[5..].iter().all(|response| response.headers()["retry-after"] == "1"));
        }
        // Only another key has an unsettled request now, so the wait is the real one.
        let requests = [crate::request_from("192.0.2.2"), client_request()];
        let responses = join_all(requests.map(|request| send_request(&layer, request))).await;
        let retry_after = responses[1].headers()["retry-after"].to_str().unwrap();
        assert!(retry_after.parse::<u64>().unwrap() >= 60, "{retry_after}");
    }
}

#[tokio::test(start_paused = true)]
async fn denial_by_a_limit_that_is_never_settled_reports_its_full_wait() {
    let quotas =
        Quotas::in_memory("requests: 1/min; tokens: 900/min".parse().unwrap(), 10).unwrap();
    let layer = RateLimitLayer::new(Limit::from(quotas).cost_of("tokens", |_| 100))
        .cost_by_response(|_, _| 0);
    let responses = join_all((0..2).map(|_| send_request(&layer, client_request()))).await;
    assert_eq!(responses[1].headers()["retry-after"], "60");
}

#[tokio::test(start_paused = true)]
async fn request_without_response_is_charged() {
    for (estimate, cost_without_response, expected_cost) in [(0, Some(400), 400), (7, None, 7)] {
        let daily = FixedWindow::new(Rate::per_day(1_000));
        let limiter = Arc::new(Limiter::new(daily).unwrap());
        let quotas = Quotas::in_memory(Plan::new().limit("tokens", daily), 10).unwrap();
        let limit =
            Limit::from(limiter.clone()).and(quotas.clone()).unwrap().cost(move |_| estimate);
        let layer = RateLimitLayer::new(limit).cost_by_response(|_, _| 10);
        let layer =
            cost_without_response.into_iter().fold(layer, RateLimitLayer::cost_without_response);

        let disconnect =
            tokio::time::timeout(Duration::from_secs(1), send_slow_request(layer.clone(), 5, 200));
        assert!(disconnect.await.is_err());
        let failing = layer.layer(service_fn(async |_| Err::<Response<()>, _>("failed")));
        assert!(failing.oneshot(client_request().body(()).unwrap()).await.is_err());
        assert_eq!(send_slow_request(layer, 1, 200).await, 200);

        let expected_remaining = 1_000 - 2 * expected_cost - 10;
        assert_eq!(limiter.available(), expected_remaining);
        assert_eq!(crate::quotas::get_remaining(&quotas, "192.0.2.1").await, [expected_remaining]);
    }
}
