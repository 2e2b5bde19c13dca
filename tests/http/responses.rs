//! Response status, headers and body.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::http::{Request, Response};
use tidegate::http::{Headers, Limit, RateLimitLayer};
use tidegate::{
    AnyPolicy, Changeable, Denied, FixedWindow, Keyed, ManualClock, Plan, Quotas, Rate,
    SlidingWindow, TokenBucket,
};
use tower::{Layer, ServiceExt, service_fn};

use crate::{client_request, create_hourly, create_keyed, send_request};

async fn get_second_response(layer: &RateLimitLayer) -> Response<String> {
    send_request(layer, client_request()).await;
    send_request(layer, client_request()).await
}

fn create_interval_layer(millis: u64) -> RateLimitLayer {
    RateLimitLayer::new(create_keyed(TokenBucket::new(Rate::new(1, Duration::from_millis(millis)))))
}

#[tokio::test]
async fn retry_after_rounds_up() {
    for (millis, seconds) in [(200, "1"), (2_000, "2"), (2_001, "3")] {
        let response = get_second_response(&create_interval_layer(millis)).await;
        assert_eq!(response.status(), 429);
        assert_eq!(response.headers()["retry-after"], seconds);
        assert_eq!(
            response.headers()["ratelimit"],
            format!("\"default\";r=0;t={seconds};a=0;w={seconds}")
        );
    }
}

#[tokio::test]
async fn a_cost_that_never_fits_has_no_retry_time() {
    let layer = RateLimitLayer::new(Limit::from(create_hourly(1)).cost(|_| 2));
    let response = send_request(&layer, client_request()).await;
    assert_eq!(response.status(), 429);
    assert!(!response.headers().contains_key("retry-after"));
    let response =
        send_request(&layer, client_request().header("content-type", "application/grpc")).await;
    assert_eq!(response.headers()["grpc-retry-pushback-ms"], "-1");
}

#[tokio::test]
async fn policies_are_stated_in_whole_seconds_and_fifteen_digits() {
    let rates = [
        (Rate::new(10, Duration::from_millis(250)), "q=40;w=1"),
        (Rate::new(10, Duration::from_millis(1_500)), "q=13;w=2"),
        (Rate::per_month(1_000), "q=1000;w=2630016"),
        (Rate::per_day(1_700_000_000_000_000), "q=999999999999999;w=86400"),
    ];
    for (rate, expected) in rates {
        let response = send_request(
            &RateLimitLayer::new(create_keyed(FixedWindow::new(rate))),
            client_request(),
        )
        .await;
        assert_eq!(response.headers()["ratelimit-policy"], format!("\"default\";{expected}"));
    }
}

#[tokio::test]
async fn denial_names_the_limit_and_never_the_key() {
    let keys =
        Keyed::<str, _, _>::with_clock(create_hourly(1).policy(), 10, ManualClock::new()).unwrap();
    let by_key = Limit::from(keys.named("a \"quoted\\\r\n név")).key(|_| Some("secret".into()));
    let layer = RateLimitLayer::new(Limit::from(create_hourly(5)).and(by_key).unwrap());
    let response = get_second_response(&layer).await;
    assert_eq!(response.headers()["content-type"], "application/problem+json");
    assert_eq!(response.headers()["ratelimit"], r#""a \"quoted\\?? n?v";r=0;t=3600;a=0;w=3600"#);
    let problem: serde_json::Value = serde_json::from_str(response.body()).unwrap();
    assert_eq!(problem["violated-policies"], serde_json::json!(["a \"quoted\\?? n?v"]));
    assert_eq!(problem["status"], 429);
    let everything = format!("{response:?}{layer:?}");
    assert!(!everything.contains("secret") && !everything.contains("192.0.2"), "{everything}");
}

#[tokio::test]
async fn header_sets_can_be_chosen() {
    let sets = [
        (Headers::Ietf, true, false),
        (Headers::XRateLimit, false, true),
        (Headers::Both, true, true),
        (Headers::None, false, false),
    ];
    for (headers, ietf, legacy) in sets {
        let response = get_second_response(&create_interval_layer(9_000).headers(headers)).await;
        let value = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
        assert_eq!(value("retry-after"), Some("9"));
        assert_eq!(value("ratelimit-policy"), ietf.then_some("\"default\";q=1;w=9"));
        let reported =
            ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"].map(value);
        assert_eq!(reported, ["1", "0", "9"].map(|expected| legacy.then_some(expected)));
    }
}

#[tokio::test]
async fn headers_follow_a_live_change() {
    let limiter = Arc::new(create_keyed(Changeable(FixedWindow::new(Rate::per_minute(1)))));
    let layer = RateLimitLayer::new(limiter.clone());
    assert_eq!(get_second_response(&layer).await.status(), 429);
    limiter.set_policy(FixedWindow::new(Rate::per_minute(3))).unwrap();
    let response = send_request(&layer, client_request()).await;
    assert_eq!(response.headers()["ratelimit-policy"], "\"default\";q=3;w=60");
    assert_eq!(response.headers()["ratelimit"], "\"default\";r=1;t=60;a=1;w=60");
}

#[tokio::test]
async fn the_body_can_be_replaced() {
    let layer = create_interval_layer(1_000)
        .refusal_body("text/html".parse().unwrap(), |_| "<p>Slow down</p>");
    let response = get_second_response(&layer).await;
    assert_eq!((response.status().as_u16(), response.body().as_str()), (429, "<p>Slow down</p>"));
    assert_eq!(response.headers()["content-type"], "text/html");
}

#[tokio::test]
async fn grpc_pushback_fits_32_bits() {
    let layer = create_interval_layer(100 * 86_400_000);
    send_request(&layer, client_request()).await;
    let response =
        send_request(&layer, client_request().header("content-type", "Application/GRPC+proto"))
            .await;
    assert_eq!((response.status().as_u16(), response.body().as_str()), (200, ""));
    assert_eq!(response.headers()["grpc-status"], "8");
    assert_eq!(response.headers()["grpc-retry-pushback-ms"], "2147483647");
}

#[tokio::test]
async fn the_default_field_has_both_drafts_names() {
    let logins = create_keyed(TokenBucket::new(Rate::per_minute(2)).burst(1)).named("login");
    let response = get_second_response(&RateLimitLayer::new(logins)).await;
    assert_eq!(response.headers()["ratelimit"], r#""login";r=0;t=30;a=0;w=30"#);
}

#[tokio::test]
async fn stacked_layers_report_most_restrictive_under_distinct_names() {
    let cases = [
        (2, 100, ["\"default-2\";q=2;w=60", "\"default\";q=100;w=60"], "\"default-2\";r=1;"),
        (100, 2, ["\"default\";q=2;w=60", "\"default-2\";q=100;w=60"], "\"default\";r=1;"),
    ];
    for (outer, inner, policies, first) in cases {
        let layer = |amount| {
            RateLimitLayer::new(create_keyed(TokenBucket::new(Rate::per_minute(amount))))
                .headers(Headers::Both)
        };
        let app = Router::new().fallback("ok").layer(layer(inner)).layer(layer(outer));
        let response = app.oneshot(client_request().body(String::new()).unwrap()).await.unwrap();
        let lines = |name| -> Vec<_> {
            response.headers().get_all(name).iter().map(|line| line.to_str().unwrap()).collect()
        };
        assert_eq!(lines("x-ratelimit-limit"), ["2"]);
        assert_eq!(lines("x-ratelimit-remaining"), ["1"]);
        assert_eq!(lines("ratelimit-policy"), policies);
        assert!(
            matches!(lines("ratelimit")[..], [most_restrictive, _] if most_restrictive.starts_with(first))
        );
    }
}

#[tokio::test]
async fn headers_are_correct_when_intern_table_is_full() {
    let policy = |amount| FixedWindow::new(Rate::per_minute(amount));
    let limiter = Arc::new(tidegate::Limiter::new(Changeable(policy(10_000))).unwrap());
    let layer = RateLimitLayer::new(limiter.clone());
    for amount in 10_000..13_000 {
        limiter.set_policy(policy(amount)).unwrap();
        let response = send_request(&layer, client_request()).await;
        assert_eq!(response.headers()["ratelimit-policy"], format!("\"default\";q={amount};w=60"));
    }
}

#[tokio::test]
async fn the_fields_for_other_frameworks_are_the_layers() {
    let (table, address) = (Arc::new(create_hourly(1).named("api")), "192.0.2.1".parse().unwrap());
    let response =
        get_second_response(&RateLimitLayer::new(table.clone()).headers(Headers::Both)).await;
    let outcome = table.try_acquire::<std::net::IpAddr>(&address, 1);
    let fields = Headers::Both.fields([("api", table.policy())], outcome);
    assert_eq!(fields.len(), 6);
    assert!(fields.iter().all(|(name, value)| response.headers()[*name] == value), "{fields:?}");
    assert_eq!(Headers::Ietf.fields([], outcome), [("retry-after", "3600".into())]);
}

/// hyper ends an HTTP/2 stream with its headers only if the body says that it is empty.
#[tokio::test]
async fn body_reports_size_hint_and_end_of_stream() {
    let inner = service_fn(async |request: Request<&'static str>| {
        Ok::<_, std::convert::Infallible>(Response::new(Body::from(*request.body())))
    });
    let service = RateLimitLayer::new(create_hourly(2)).layer(inner);
    let cases = [
        ("GET", "", 200, true),
        ("GET", "four", 200, false),
        ("GET", "", 429, false),
        ("HEAD", "", 429, true),
    ];
    for (method, text, status, is_empty) in cases {
        let request = client_request().method(method).body(text).unwrap();
        let response = service.clone().oneshot(request).await.unwrap();
        let (body, length) = (response.body(), response.body().size_hint().exact());
        assert_eq!((response.status().as_u16(), body.is_end_stream()), (status, is_empty));
        let bytes = axum::body::to_bytes(Body::new(response.into_body()), 1_000).await.unwrap();
        assert_eq!(length, Some(bytes.len() as u64));
    }
}

/// The `a` and `w` of the response's `RateLimit`.
fn parse_state(response: &Response<String>) -> (u64, u64) {
    let state = response.headers()["ratelimit"].to_str().unwrap();
    let (available, window) = state.split_once(";a=").unwrap().1.split_once(";w=").unwrap();
    (available.parse().unwrap(), window.parse().unwrap())
}

/// A layer on `Keyed` and one on `Quotas`, each with `policy` and a cost of `cost`.
fn create_layer_pair(policy: AnyPolicy, cost: u64) -> [RateLimitLayer; 2] {
    let quotas =
        Quotas::in_memory_with_clock(Plan::new().limit("api", policy), 10, ManualClock::new());
    [Limit::from(create_keyed(policy)).erase(), Limit::from(quotas.unwrap()).erase()]
        .map(|limit| RateLimitLayer::new(limit.cost(move |_| cost)))
}

#[tokio::test]
async fn window_of_a_grant_ends_when_more_is_available() {
    let rate = Rate::per_hour(10);
    let cases: [(AnyPolicy, [u64; 3]); 2] = [
        (TokenBucket::new(rate).into(), [3_240, 360, 360]),
        (FixedWindow::new(rate).into(), [3_600; 3]),
    ];
    for (policy, [first, ninth, tenth]) in cases {
        for layer in create_layer_pair(policy, 1) {
            let mut states = Vec::new();
            for _ in 0..10 {
                states.push(parse_state(&send_request(&layer, client_request()).await));
            }
            assert_eq!([states[0], states[8], states[9]], [(9, first), (1, ninth), (0, tenth)]);
        }
    }
}

#[tokio::test]
async fn reported_ratio_never_exceeds_the_policys_rate() {
    let mut rng = fastrand::Rng::with_seed(21);
    for _ in 0..100 {
        let (amount, seconds) = (rng.u64(1..200), rng.u64(1..4_000));
        let rate = Rate::new(amount, Duration::from_secs(seconds));
        let policies: [AnyPolicy; 3] = [
            TokenBucket::new(rate).burst(rng.u64(1..500)).into(),
            FixedWindow::new(rate).into(),
            SlidingWindow::new(rate).into(),
        ];
        let policy = rng.choice(policies).unwrap();
        for layer in create_layer_pair(policy, rng.u64(1..=policy.limit())) {
            for _ in 0..5 {
                let (available, window) =
                    parse_state(&send_request(&layer, client_request()).await);
                assert!(
                    available * seconds <= amount * window,
                    "a={available};w={window} {policy:?}"
                );
            }
        }
    }
}

#[tokio::test]
async fn policy_names_are_distinct_ignoring_case() {
    let create_limit = |name| Limit::from(create_hourly(5).named(name));
    let joined = RateLimitLayer::new(create_limit("API").and(create_limit("api")).unwrap());
    let response = send_request(&joined, client_request()).await;
    assert_eq!(response.headers()["ratelimit-policy"], r#""API";q=1;w=3600, "api-2";q=1;w=3600"#);

    let [inner, outer] = ["API", "api"].map(|name| RateLimitLayer::new(create_limit(name)));
    let app = Router::new().fallback("ok").layer(inner).layer(outer);
    let response = app.oneshot(client_request().body(String::new()).unwrap()).await.unwrap();
    let lines: Vec<_> = response.headers().get_all("ratelimit-policy").iter().collect();
    assert_eq!(lines, [r#""API";q=1;w=3600"#, r#""api-2";q=1;w=3600"#]);
}

#[tokio::test]
async fn redirect_has_no_rate_limit_fields() {
    let layer = RateLimitLayer::new(create_hourly(9)).headers(Headers::Both);
    for (path, expected_count) in [("/200", 5), ("/301", 0), ("/304", 0), ("/308", 0), ("/404", 5)]
    {
        assert_eq!(
            send_request(&layer, client_request().uri(path)).await.headers().len(),
            expected_count
        );
    }
}

#[tokio::test]
async fn only_a_denials_response_has_the_denied_extension() {
    let layer = create_interval_layer(9_000);
    assert!(send_request(&layer, client_request()).await.extensions().get::<Denied>().is_none());
    for content_type in ["text/plain", "application/grpc"] {
        let response =
            send_request(&layer, client_request().header("content-type", content_type)).await;
        let denied = response.extensions().get::<Denied>().unwrap();
        assert_eq!(denied.retry_after(), Some(Duration::from_secs(9)));
    }
}
