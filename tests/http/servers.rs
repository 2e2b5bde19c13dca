//! Real servers and clients on loopback.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Bytes;
use axum::http::{Request, Response};
use axum::{Router, routing::get};
use http_body_util::{BodyExt, Full};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tidegate::http::RateLimitLayer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower::ServiceBuilder;

use crate::create_hourly;

pub async fn bind_listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A whole reply, from a new connection and so from a new port.
async fn fetch_response(server: SocketAddr) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(server).await.unwrap(), String::new());
    stream.write_all(b"GET / HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    reply
}

async fn assert_admits_once(server: SocketAddr) {
    let reply = fetch_response(server).await;
    assert!(reply.starts_with("HTTP/1.1 200") && reply.ends_with("\r\n\r\nhello"), "{reply}");
    assert!(reply.contains("ratelimit: \"default\";r=0;t=3600;a=0;w=3600\r\n"), "{reply}");
    let reply = fetch_response(server).await;
    assert!(reply.starts_with("HTTP/1.1 429") && reply.ends_with("[\"default\"]}"), "{reply}");
    assert!(
        reply.contains("retry-after: 3600\r\n") && reply.contains("content-length: "),
        "{reply}"
    );
}

fn create_app() -> Router {
    Router::new().route("/", get("hello")).layer(RateLimitLayer::new(create_hourly(1)))
}

#[tokio::test]
async fn axum_limits_by_peer() {
    let (listener, address) = bind_listener().await;
    tokio::spawn(
        axum::serve(listener, create_app().into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    assert_admits_once(address).await;
}

/// The layer is outside axum's router here, which would otherwise strip the body itself.
#[tokio::test]
async fn denied_head_over_http2_has_no_body() {
    let ((listener, address), layer) =
        (bind_listener().await, RateLimitLayer::new(create_hourly(1)));
    let service = ServiceBuilder::new()
        .map_response(axum::response::IntoResponse::into_response)
        .layer(layer)
        .service(Router::new().route("/", get("hello")));
    let service =
        axum::ServiceExt::<Request<axum::body::Body>>::into_make_service_with_connect_info::<
            SocketAddr,
        >(service);
    tokio::spawn(axum::serve(listener, service).into_future());
    let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    for (method, status, has_body) in
        [("HEAD", 200, false), ("HEAD", 429, false), ("GET", 429, true)]
    {
        let request = Request::builder().method(method).uri("http://test/").body(String::new());
        let response = sender.send_request(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(response.collect().await.unwrap().to_bytes().is_empty(), !has_body);
    }
}

#[tokio::test]
async fn axum_without_connect_info_is_not_unlimited() {
    let (listener, address) = bind_listener().await;
    tokio::spawn(axum::serve(listener, create_app()).into_future());
    assert!(fetch_response(address).await.starts_with("HTTP/1.1 500"));
}

#[tokio::test]
async fn hyper_limits_by_peer() {
    let ((listener, address), layer) =
        (bind_listener().await, RateLimitLayer::new(create_hourly(1)));
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let service = ServiceBuilder::new()
                .map_request(move |mut request: Request<_>| {
                    request.extensions_mut().insert(peer);
                    request
                })
                .layer(layer.clone())
                .service_fn(async |_| {
                    Ok::<_, Infallible>(Response::new(Full::new(Bytes::from("hello"))))
                });
            tokio::spawn(
                http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)),
            );
        }
    });
    assert_admits_once(address).await;
}

#[tokio::test]
async fn a_tonic_client_gets_resource_exhausted_with_pushback() {
    use tonic::transport::{Endpoint, Server, server::TcpIncoming};
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let ((listener, address), (_reporter, health)) =
        (bind_listener().await, tonic_health::server::health_reporter());
    let server = Server::builder().layer(RateLimitLayer::new(create_hourly(1))).add_service(health);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let channel =
        Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
    let mut client = HealthClient::new(channel);

    let first = client.check(HealthCheckRequest::default()).await;
    if cfg!(not(feature = "tonic")) {
        return assert!(first.unwrap_err().message().contains("`tonic` feature"));
    }
    assert!(first.unwrap().metadata().contains_key("ratelimit"));
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "3600000");
}
