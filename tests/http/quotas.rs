//! `Quotas` in the layer.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::{Extension, Router};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{ManualClock, Permit, Plan, Quotas};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::ServiceExt;

use crate::servers::bind_listener;
use crate::{client_request, collect_statuses, create_hourly, request_from, send_request};

const CLIENT: &str = "192.0.2.1";

fn create_plan() -> Plan {
    "requests: 60/min; tokens: 1000/min".parse().unwrap()
}

fn create_quotas(plan: Plan) -> Quotas {
    Quotas::in_memory_with_clock(plan, 100, ManualClock::new()).unwrap()
}

pub async fn get_remaining(quotas: &Quotas, key: &str) -> Vec<u64> {
    quotas.usage(key).await.into_iter().map(|limit| limit.remaining).collect()
}

#[tokio::test]
async fn each_key_has_its_plan_and_each_limit_its_cost() {
    let quotas = create_quotas(create_plan());
    quotas.set_plan("clé", "tokens: 9000/min".parse().unwrap()).unwrap();
    let limit = Limit::from(quotas.clone()).key_header("x-api-key".parse().unwrap());
    let layer = RateLimitLayer::new(limit.cost(|_| 2).cost_of("tokens", |_| 800));
    let with_key = |key: &str| client_request().header("x-api-key", key.as_bytes());

    let response = send_request(&layer, with_key("free")).await;
    assert_eq!(response.headers()["ratelimit"], r#""requests";r=58;t=58;a=58;w=58"#);
    let response = send_request(&layer, with_key("free")).await;
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["ratelimit"], r#""tokens";r=200;t=36;a=200;w=36"#);
    let policies = r#""requests";q=60;w=60, "tokens";q=1000;w=60"#;
    assert_eq!(response.headers()["ratelimit-policy"], policies);
    assert!(response.body().ends_with(r#"["tokens"]}"#));
    assert_eq!(get_remaining(&quotas, "free").await, [58, 200]);

    let response = send_request(&layer, with_key("clé")).await;
    assert_eq!(response.headers()["ratelimit-policy"], r#""tokens";q=9000;w=60"#);
    assert_eq!(get_remaining(&quotas, "clé").await, [8_200]);
}

#[tokio::test]
async fn a_client_is_blocked_by_the_text_of_its_address() {
    let quotas = create_quotas(create_plan());
    quotas.block("2001:db8::", Duration::from_secs(90)).await.unwrap();
    let layer = RateLimitLayer::new(quotas);
    assert_eq!(
        send_request(&layer, request_from("2001:db8::7")).await.headers()["retry-after"],
        "90"
    );
    assert_eq!(send_request(&layer, client_request()).await.status(), 200);
}

#[tokio::test]
async fn key_does_not_collide_with_fallback_address() {
    let limit = Limit::from(create_quotas("1/day".parse().unwrap()));
    let layer = RateLimitLayer::new(limit.key_header("x-api-key".parse().unwrap()));
    let marked = [b"\xff", CLIENT.as_bytes()].concat();
    let colliding =
        [CLIENT.as_bytes(), &marked].map(|key| request_from("192.0.2.9").header("x-api-key", key));
    assert_eq!(collect_statuses(&layer, colliding).await, [200, 200]);
    assert_eq!(collect_statuses(&layer, [client_request(), client_request()]).await, [200, 429]);
}

#[tokio::test]
async fn cost_for_unknown_limit_returns_500() {
    let layer =
        RateLimitLayer::new(Limit::from(create_quotas(create_plan())).cost_of("tokns", |_| 1));
    let response = send_request(&layer, client_request()).await;
    assert_eq!(response.status(), 500);
    assert!(response.body().contains("cost_of"));
}

#[tokio::test]
async fn quotas_and_plain_limiters_are_all_or_nothing() {
    for max_wait in [None, Some(Duration::ZERO)] {
        let (table, first) =
            (Arc::new(create_hourly(5)), create_quotas(create_plan().in_flight(9)));
        let last = create_quotas("daily: 2/day".parse().unwrap());
        let limit = Limit::from(first.clone()).and(table.clone()).unwrap().and(last.clone());
        let layer = max_wait
            .into_iter()
            .fold(RateLimitLayer::new(limit.unwrap()), RateLimitLayer::delay_up_to);
        let response = send_request(&layer, client_request()).await;
        assert!(response.headers()["ratelimit"].as_bytes().starts_with(b"\"daily-2\";r=1;"));
        assert_eq!(
            collect_statuses(&layer, [client_request(), client_request()]).await,
            [200, 429]
        );
        assert!(send_request(&layer, client_request()).await.body().ends_with(r#"["daily-2"]}"#));
        let address: std::net::IpAddr = CLIENT.parse().unwrap();
        assert_eq!(table.available(&address), 3);
        assert_eq!(get_remaining(&first, CLIENT).await, [58, 998]);
        assert_eq!(first.usage(CLIENT).await.in_flight, 0);

        last.reset(CLIENT).await.unwrap();
        table.charge(&address, 3);
        assert!(send_request(&layer, client_request()).await.body().ends_with(r#"["default"]}"#));
        assert_eq!(get_remaining(&last, CLIENT).await, [2]);
    }
}

#[tokio::test]
async fn handler_settles_and_slot_is_held_until_body_ends() {
    let quotas = create_quotas(create_plan().in_flight(1));
    let handler = async |Extension(permit): Extension<Arc<Permit>>| {
        let last = stream::once(async move { permit.settle("tokens", 650).map(|()| "b") });
        Body::from_stream(stream::iter([Ok("a")]).chain(last).chain(stream::iter([Ok("c")])))
    };
    let layer = RateLimitLayer::new(Limit::from(quotas.clone()).cost_of("tokens", |_| 100));
    let app = Router::new().fallback(handler).layer(layer);
    let call_service =
        async || app.clone().oneshot(client_request().body(Body::empty()).unwrap()).await.unwrap();

    let mut body = call_service().await.into_body();
    for tokens_left in [900, 350, 350] {
        body.frame().await.unwrap().unwrap();
        let denial = call_service().await;
        assert_eq!((denial.status().as_u16(), &denial.headers()["retry-after"]), (429, &1.into()));
        assert!(!denial.headers().contains_key("ratelimit"), "no rate was exceeded");
        assert!(denial.collect().await.unwrap().to_bytes().ends_with(br#"["in_flight"]}"#));
        assert_eq!(get_remaining(&quotas, CLIENT).await, [59, tokens_left]);
    }
    assert!(body.frame().await.is_none());
    assert_eq!(call_service().await.status(), 200);
}

#[tokio::test]
async fn disconnect_releases_in_flight_slot() {
    let (quotas, (listener, address)) =
        (create_quotas(create_plan().in_flight(1)), bind_listener().await);
    let endless = async || {
        Body::from_stream(stream::iter([Ok::<_, Infallible>("a")]).chain(stream::pending()))
    };
    let limit = Limit::from(quotas.clone()).key(|_| Some("acme".into()));
    let app = Router::new().fallback(endless).layer(RateLimitLayer::new(limit));
    tokio::spawn(axum::serve(listener, app).into_future());

    let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
    stream.read_u8().await.unwrap();
    assert_eq!(quotas.usage("acme").await.in_flight, 1);
    drop(stream);
    assert!(
        tokio::time::timeout(Duration::from_secs(10), quotas.acquire("acme", 0))
            .await
            .unwrap()
            .is_ok()
    );
}

#[tokio::test]
async fn a_later_cost_replaces_only_that_of_its_own_limit() {
    let quotas = create_quotas(create_plan());
    let limit = Limit::from(quotas.clone()).cost_of("requests", |_| 5).cost_of("tokens", |_| 300);
    send_request(&RateLimitLayer::new(limit.cost_of("tokens", |_| 40)), client_request()).await;
    assert_eq!(get_remaining(&quotas, CLIENT).await, [55, 960]);
}
