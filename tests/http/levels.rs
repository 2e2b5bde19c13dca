//! Several `Quotas` for one request, joined by `and` or in stacked layers.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::Response;
use axum::{Extension, Router};
use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{Denied, ManualClock, Permit, Plan, Quotas};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::client_request;
use crate::quotas::get_remaining;

const CLIENT: &str = "192.0.2.1";

fn create_quotas(plan: &str) -> Quotas {
    Quotas::in_memory_with_clock(plan.parse().unwrap(), 100, ManualClock::new()).unwrap()
}

fn estimate_tokens(quotas: &Quotas) -> Limit<Quotas> {
    Limit::from(quotas.clone()).cost_of("tokens", |_| 100)
}

/// The first of `layers` is the outermost. The path is the final cost in tokens, or `refund`. The
/// body is the permit's `limit_name` and `remaining`.
fn create_app(layers: impl AsRef<[RateLimitLayer]>) -> Router {
    let handler = async |Extension(permit): Extension<Arc<Permit>>, request: Request| {
        assert!(permit.settle("tokns", 1).unwrap_err().to_string().contains("\"tokens\""));
        match request.uri().path()[1..].parse() {
            Ok(cost) => permit.settle("tokens", cost).unwrap(),
            Err(_) => permit.refund(),
        }
        format!("{} {}", permit.limit_name().unwrap_or("none"), permit.remaining())
    };
    layers.as_ref().iter().cloned().rfold(Router::new().fallback(handler), Router::layer)
}

async fn call_app(app: &Router, path: &str) -> Response<String> {
    let request = client_request().uri(path).body(Body::empty()).unwrap();
    let (head, body) = app.clone().oneshot(request).await.unwrap().into_parts();
    let bytes = axum::body::to_bytes(body, 1_000).await.unwrap();
    Response::from_parts(head, String::from_utf8(bytes.into()).unwrap())
}

/// The two limits joined by `and` in one layer, or in two stacked layers.
fn create_layers(
    first: Limit<Quotas>,
    second: Limit<Quotas>,
    is_stacked: bool,
) -> Vec<RateLimitLayer> {
    if is_stacked {
        vec![RateLimitLayer::new(first), RateLimitLayer::new(second)]
    } else {
        vec![RateLimitLayer::new(first.and(second).unwrap())]
    }
}

#[tokio::test]
async fn handler_settles_every_level() {
    for (is_stacked, is_team_first) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let (team, key) =
            (create_quotas("tokens: 10000/day"), create_quotas("tokens: 1000000/day"));
        let [first, second] = if is_team_first { [&team, &key] } else { [&key, &team] };
        let app =
            create_app(create_layers(estimate_tokens(first), estimate_tokens(second), is_stacked));
        let mut admitted_count = 0;
        for _ in 0..100 {
            admitted_count += u32::from(call_app(&app, "/2000").await.status() == 200);
        }
        assert_eq!(admitted_count, 5);
        assert_eq!(get_remaining(&team, CLIENT).await, [0]);
    }
}

#[tokio::test]
async fn handler_refunds_every_level_and_settles_those_with_the_name() {
    for is_stacked in [false, true] {
        let (team, key) = (create_quotas("tokens: 1000/day"), create_quotas("requests: 10/day"));
        let app = create_app(create_layers(estimate_tokens(&team), key.clone().into(), is_stacked));
        assert_eq!(call_app(&app, "/650").await.body(), "requests 9");
        assert_eq!(call_app(&app, "/refund").await.body(), "requests 8");
        assert_eq!(get_remaining(&team, CLIENT).await, [350]);
        assert_eq!(get_remaining(&key, CLIENT).await, [9]);
    }
}

#[tokio::test]
async fn observing_layer_does_not_change_what_is_enforced_or_reported() {
    for is_observer_inner in [false, true] {
        let (enforced, observed) =
            (create_quotas("tokens: 5000/day"), create_quotas("tokens: 700/day"));
        let mut layers = [
            RateLimitLayer::new(estimate_tokens(&observed)).observe_only(),
            RateLimitLayer::new(estimate_tokens(&enforced)),
        ];
        layers.rotate_left(is_observer_inner.into());
        let app = create_app(layers);
        // The second request is over the observed limit.
        for (expected_body, expected_remaining) in [("tokens 4900", 4_350), ("tokens 4250", 3_700)]
        {
            let response = call_app(&app, "/650").await;
            assert_eq!(response.body(), expected_body);
            assert_eq!(response.headers()["ratelimit-policy"], r#""tokens";q=5000;w=86400"#);
            assert_eq!(get_remaining(&enforced, CLIENT).await, [expected_remaining]);
            assert_eq!(get_remaining(&observed, CLIENT).await, [50]);
        }
    }
}

#[tokio::test]
async fn lone_observing_layer_over_its_limit_provides_a_permit() {
    let quotas = create_quotas("tokens: 700/day");
    let app = create_app([RateLimitLayer::new(estimate_tokens(&quotas)).observe_only()]);
    for path in ["/650", "/650", "/refund"] {
        assert_eq!(call_app(&app, path).await.status(), 200);
        assert_eq!(get_remaining(&quotas, CLIENT).await, [50]);
    }
}

#[tokio::test(start_paused = true)]
async fn settling_wakes_the_waiters_of_every_level() {
    let create = || Quotas::in_memory("tokens: 100/day".parse::<Plan>().unwrap(), 10).unwrap();
    let (team, key) = (create(), create());
    let handler = async |Extension(permit): Extension<Arc<Permit>>| {
        sleep(Duration::from_millis(10)).await;
        permit.settle("tokens", 0).unwrap();
    };
    let layer = RateLimitLayer::new(estimate_tokens(&team).and(estimate_tokens(&key)).unwrap());
    let (app, started_at) = (Router::new().fallback(handler).layer(layer), Instant::now());
    tokio::spawn(async move { call_app(&app, "/").await });
    sleep(Duration::from_millis(1)).await;
    let (from_team, from_key) = tokio::join!(team.acquire(CLIENT, 50), key.acquire(CLIENT, 50));
    assert!(from_team.is_ok() && from_key.is_ok());
    assert_eq!(started_at.elapsed(), Duration::from_millis(10));
}

#[tokio::test]
async fn policy_name_does_not_depend_on_another_levels_plan() {
    for is_stacked in [false, true] {
        for key_plan in ["requests: 100/day; tokens: 9000/day", "tokens: 9000/day"] {
            let key = create_quotas("requests: 100/day").named("key");
            key.set_plan(CLIENT, key_plan.parse().unwrap()).unwrap();
            let team = create_quotas("requests: 1/day").named("team");
            let app = create_app(create_layers(key.clone().into(), team.into(), is_stacked));
            for expected_status in [200, 429] {
                let response = call_app(&app, "/1").await;
                assert_eq!(response.status(), expected_status);
                let state = response.headers()["ratelimit"].to_str().unwrap();
                assert!(state.starts_with(r#""requests-2";r=0;"#), "{state}");
            }
            assert!(call_app(&app, "/1").await.body().ends_with(r#"["requests-2"]}"#));

            key.set_plan(CLIENT, "requests: 1/day".parse().unwrap()).unwrap();
            key.try_acquire(CLIENT, 1).await.ok();
            let response = call_app(&app, "/1").await;
            assert!(response.body().ends_with(r#"["requests"]}"#), "{response:?}");
            assert_eq!(
                response.extensions().get::<Denied>().unwrap().limit_name(),
                Some("requests")
            );
        }
    }
}
