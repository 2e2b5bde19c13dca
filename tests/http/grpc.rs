//! gRPC denials and statuses, with a tonic server and client on loopback.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Request, Response, Version};
use futures_util::stream::{self, BoxStream, StreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{FixedWindow, Limiter, ManualClock, Rate, SlidingWindow, TokenBucket};
use tonic::transport::{Channel, Endpoint, Server, server::TcpIncoming};
use tonic::{Code, Status};
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_client::HealthClient};
use tonic_types::StatusExt;
use tower::{Layer, ServiceExt, service_fn};

use crate::servers::bind_listener;
use crate::{client_request, create_hourly, send_request};

/// It reads a password from the request's `service` field.
struct Login;

fn check_password(request: &HealthCheckRequest) -> Result<HealthCheckResponse, Status> {
    match &*request.service {
        "wrong" => Err(Status::unauthenticated("invalid password")),
        _ => Ok(HealthCheckResponse::default()),
    }
}

#[tonic::async_trait]
impl Health for Login {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        check_password(request.get_ref()).map(tonic::Response::new)
    }

    /// Sends one message, and then checks the password. For "endless" the stream stays open.
    async fn watch(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<Self::WatchStream>, Status> {
        let rest = match &*request.get_ref().service {
            "endless" => stream::pending().boxed(),
            _ => stream::iter([check_password(request.get_ref())]).boxed(),
        };
        let first = stream::iter([Ok(HealthCheckResponse::default())]);
        Ok(tonic::Response::new(first.chain(rest).boxed()))
    }
}

async fn start_server(layer: RateLimitLayer) -> HealthClient<Channel> {
    let (listener, address) = bind_listener().await;
    let server = Server::builder().layer(layer).add_service(HealthServer::new(Login));
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))));
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    HealthClient::new(endpoint.connect().await.unwrap())
}

/// The final status of a unary or streaming call.
async fn call_login(client: &HealthClient<Channel>, password: &str, is_streaming: bool) -> Code {
    let (mut client, request) = (client.clone(), HealthCheckRequest { service: password.into() });
    let result = async {
        if is_streaming {
            let mut messages = client.watch(request).await?.into_inner();
            while messages.message().await?.is_some() {}
        } else {
            client.check(request).await?;
        }
        Ok::<_, Status>(())
    };
    result.await.map_or_else(|status| status.code(), |()| Code::Ok)
}

#[tokio::test]
async fn failure_counter_reads_grpc_status_from_headers_and_trailers() {
    for is_streaming in [false, true] {
        let policy = SlidingWindow::new(Rate::per_minute(5));
        let layer = RateLimitLayer::new(Limiter::with_clock(policy, ManualClock::new()).unwrap())
            .cost_by_response(|status, _| u64::from(status == 401));
        let client = start_server(layer).await;
        for _ in 0..20 {
            assert_eq!(call_login(&client, "correct", is_streaming).await, Code::Ok);
        }
        for attempt in 0..100 {
            let expected =
                if attempt < 5 { Code::Unauthenticated } else { Code::ResourceExhausted };
            assert_eq!(call_login(&client, "wrong", is_streaming).await, expected);
        }
    }
}

#[tokio::test]
async fn response_cost_receives_headers_merged_with_trailers() {
    let policy = FixedWindow::new(Rate::per_day(1_000));
    let tokens = Arc::new(Limiter::with_clock(policy, ManualClock::new()).unwrap());
    let layer = RateLimitLayer::new(tokens.clone()).cost_by_response(|status, fields| {
        assert_eq!(status, 403);
        let parse_field = |name| fields[name].to_str().unwrap().parse::<u64>().unwrap();
        parse_field("x-input-tokens") + parse_field("x-output-tokens")
    });
    let inner = service_fn(async |_: Request<()>| {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", 7.into());
        trailers.insert("x-output-tokens", 30.into());
        let frames = stream::iter([Ok::<Frame<Bytes>, Infallible>(Frame::trailers(trailers))]);
        let response = Response::builder().header("content-type", "application/grpc+proto");
        response.header("x-input-tokens", 200).body(StreamBody::new(frames))
    });
    let service = layer.cost_without_response(100).layer(inner);

    let response = service.clone().oneshot(Request::new(())).await.unwrap();
    assert_eq!(tokens.available(), 999);
    response.collect().await.unwrap();
    assert_eq!(tokens.available(), 770);
    drop(service.oneshot(Request::new(())).await.unwrap());
    assert_eq!(tokens.available(), 670, "a stream without a status has no response");
}

fn create_single_request_layer() -> RateLimitLayer {
    let policy = TokenBucket::new(Rate::new(1, Duration::from_millis(200_500)));
    RateLimitLayer::new(Limiter::with_clock(policy, ManualClock::new()).unwrap())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_denials_do_not_close_the_connection() {
    const DENIAL_COUNT: usize = 12_000;
    let mut client = start_server(create_single_request_layer()).await;
    let request = HealthCheckRequest { service: "endless".into() };
    let mut admitted = client.watch(request).await.unwrap().into_inner();
    admitted.message().await.unwrap();

    let calls = stream::iter(0..DENIAL_COUNT).map(|_| call_login(&client, "correct", false));
    let codes: Vec<_> = calls.buffer_unordered(64).collect().await;
    assert_eq!(codes.iter().filter(|code| **code == Code::ResourceExhausted).count(), DENIAL_COUNT);
    let next_message = tokio::time::timeout(Duration::from_millis(50), admitted.message()).await;
    assert!(next_message.is_err(), "the admitted stream ended with {next_message:?}");
}

#[tokio::test]
async fn denied_http2_body_is_drained_within_bounds() {
    let service = RateLimitLayer::new(Limit::from(create_hourly(1)).cost(|_| 2))
        .layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(()))));
    // The version, the number of 1 KiB frames before the body stalls, and how many are read.
    let cases = [(Version::HTTP_2, 3, 3), (Version::HTTP_2, 1_000, 65), (Version::HTTP_11, 3, 0)];
    for (version, frame_count, expected_count) in cases {
        let (sender, receiver) = std::sync::mpsc::channel();
        let frames =
            stream::iter(0..frame_count).map(move |_| sender.send(()).map(|()| vec![0; 1_024]));
        let body = Body::from_stream(frames.chain(stream::pending()));
        let request = client_request().version(version).body(body).unwrap();
        assert_eq!(service.clone().oneshot(request).await.unwrap().status(), 429);
        assert_eq!(receiver.try_iter().count(), expected_count);
    }
}

#[tokio::test]
async fn denial_has_retry_info() {
    let mut client = start_server(create_single_request_layer()).await;
    client.check(HealthCheckRequest::default()).await.unwrap();
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    let retry_delay = status.get_details_retry_info().unwrap().retry_delay;
    assert_eq!(retry_delay, Some(Duration::from_millis(200_500)));
}

#[tokio::test]
async fn denial_that_waiting_cannot_fix_has_no_retry_info() {
    let layer = RateLimitLayer::new(Limit::from(create_hourly(1)).cost(|_| 2));
    let request = client_request().header("content-type", "application/grpc");
    let status = Status::from_header_map(send_request(&layer, request).await.headers()).unwrap();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.get_details_retry_info().is_none());
}

#[tokio::test]
async fn overload_has_retry_info() {
    let empty = Limiter::new(TokenBucket::new(Rate::per_hour(1)).initial(0)).unwrap();
    let layer = RateLimitLayer::new(empty).delay_up_to(Duration::MAX).max_waiters(0);
    let mut client = start_server(layer).await;
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(Duration::from_secs(1)));
}
