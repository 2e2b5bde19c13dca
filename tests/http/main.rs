//! The tower layer, in process and over loopback sockets.

mod addresses;
mod cors;
mod grpc;
mod in_flight;
mod levels;
mod modes;
#[cfg(target_os = "linux")]
mod nginx;
mod quotas;
#[cfg(feature = "redis")]
mod redis;
mod responses;
mod servers;
mod settling;
mod waiting;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};

use axum::body::Bytes;
use axum::http::{Request, Response, request};
use http_body_util::{BodyExt, Full};
use tidegate::http::RateLimitLayer;
use tidegate::{Keyed, ManualClock, Policy, Rate, TokenBucket};
use tower::{Layer, ServiceExt, service_fn};

fn create_keyed<P: Policy>(policy: P) -> Keyed<IpAddr, P, ManualClock> {
    Keyed::with_clock(policy, 1_000, ManualClock::new()).unwrap()
}

fn create_hourly(burst: u64) -> Keyed<IpAddr, TokenBucket, ManualClock> {
    create_keyed(TokenBucket::new(Rate::per_hour(1)).burst(burst))
}

fn request_from(peer: &str) -> request::Builder {
    Request::builder().extension(SocketAddr::new(peer.parse().unwrap(), 4_711))
}

fn client_request() -> request::Builder {
    request_from("192.0.2.1")
}

/// Sends a request to a service that responds with the status in its path, or else 200.
async fn send_request(layer: &RateLimitLayer, request: request::Builder) -> Response<String> {
    let inner = service_fn(|request: Request<()>| async move {
        tokio::task::yield_now().await;
        let status = request.uri().path()[1..].parse().unwrap_or(200u16);
        let body = if request.extensions().get::<tidegate::Denied>().is_some() {
            "denied"
        } else {
            "inner"
        };
        Ok::<_, Infallible>(
            Response::builder().status(status).body(Full::new(Bytes::from(body))).unwrap(),
        )
    });
    let (head, body) =
        layer.layer(inner).oneshot(request.body(()).unwrap()).await.unwrap().into_parts();
    Response::from_parts(
        head,
        String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
    )
}

async fn collect_statuses<const N: usize>(
    layer: &RateLimitLayer,
    requests: [request::Builder; N],
) -> Vec<u16> {
    let mut statuses = Vec::new();
    for request in requests {
        statuses.push(send_request(layer, request).await.status().as_u16());
    }
    statuses
}
