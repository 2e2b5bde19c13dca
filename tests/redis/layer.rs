//! The tower layer over Redis.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::{Request, Response};
use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{Limiter, Rate, TokenBucket};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::{daily_plan, open_quotas, start_quotas, strict_settings};

async fn status(layer: &RateLimitLayer) -> u16 {
    let request = Request::builder().extension(SocketAddr::from(([192, 0, 2, 1], 80))).body(());
    let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    layer.layer(inner).oneshot(request.unwrap()).await.unwrap().status().into()
}

#[tokio::test]
async fn two_servers_share_one_limit_and_failing_closed_is_not_a_429() {
    let (mut server, quotas) = start_quotas(daily_plan(2).in_flight(2));
    let other = open_quotas(strict_settings(server.url()), daily_plan(2).in_flight(2));
    let [one, other] = [quotas, other].map(RateLimitLayer::new);
    assert_eq!([status(&one).await, status(&other).await, status(&one).await], [200, 200, 429]);
    server.kill();
    assert_eq!([status(&one).await, status(&other.observe_only()).await], [503, 200]);
}

#[tokio::test]
async fn a_local_limit_beside_redis_is_charged_once_and_only_for_a_grant() {
    let (_server, quotas) = start_quotas(daily_plan(2));
    let local = Arc::new(Limiter::new(TokenBucket::new(Rate::per_day(10))).unwrap());
    let layer = RateLimitLayer::new(Limit::from(local.clone()).and(quotas).unwrap());
    assert_eq!([status(&layer).await, status(&layer).await, status(&layer).await], [200, 200, 429]);
    assert_eq!(local.available(), 8);
}
