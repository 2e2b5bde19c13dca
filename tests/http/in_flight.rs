//! `InFlight` and `KeyedInFlight` in the layer, and slots that outlive the response.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{Response, StatusCode, request};
use axum::{Extension, Router};
use hyper_util::rt::TokioIo;
use tidegate::http::{InFlightSlots, Limit, RateLimitLayer, ResponseBody};
use tidegate::{Denied, InFlight, KeyedInFlight, Permit, Plan, Quotas, Reason};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower::{Layer, ServiceExt, service_fn};

use crate::servers::bind_listener;
use crate::{client_request, collect_statuses, create_hourly, request_from};

/// An admitted request stays in flight until the result is dropped.
async fn open_request(
    layer: &RateLimitLayer,
    request: request::Builder,
) -> Response<ResponseBody<()>> {
    let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(())));
    layer.layer(inner).oneshot(request.body(()).unwrap()).await.unwrap()
}

#[tokio::test]
async fn slots_are_held_until_the_body_is_dropped() {
    let cap = Arc::new(InFlight::new(3).unwrap());
    let layer = RateLimitLayer::new(Limit::from(cap.clone()).cost(|_| 2));
    let admitted = open_request(&layer, request::Builder::new()).await;
    assert_eq!((admitted.status(), cap.available()), (StatusCode::OK, 1));
    assert!(admitted.headers().is_empty());

    let denied = open_request(&layer, request::Builder::new()).await;
    assert_eq!(denied.status(), 429);
    assert_eq!(denied.headers()["retry-after"], "1");
    assert_eq!(denied.extensions().get::<Denied>().unwrap().reason(), Reason::InFlight);
    drop(admitted);
    assert_eq!(cap.available(), 3);
}

#[tokio::test]
async fn keyed_cap_uses_the_handlers_key() {
    let addresses = Arc::new(KeyedInFlight::<IpAddr>::new(1, 10).unwrap());
    let _response =
        open_request(&RateLimitLayer::new(addresses.clone()), request_from("2001:db8::7")).await;
    assert_eq!(addresses.available(&"2001:db8::".parse::<IpAddr>().unwrap()), 0);

    let texts = Arc::new(KeyedInFlight::<str>::new(1, 10).unwrap());
    let _response = open_request(&RateLimitLayer::new(texts.clone()), client_request()).await;
    assert_eq!(texts.available("192.0.2.1"), 0);

    let numbers = Arc::new(KeyedInFlight::<u64>::new(1, 10).unwrap());
    let layer = RateLimitLayer::new(Limit::from(numbers.clone()).key(|_| Some(7.into())));
    let _response = open_request(&layer, client_request()).await;
    assert_eq!((numbers.available(&7), numbers.available(&8)), (0, 1));
}

#[tokio::test]
async fn request_without_key_is_capped_by_a_distinct_fallback_key() {
    let texts = Limit::from(KeyedInFlight::<String>::new(1, 10).unwrap());
    let numbers = Limit::from(KeyedInFlight::<u64>::new(1, 10).unwrap());
    let text_layer = RateLimitLayer::new(texts.key_header("x-api-key".parse().unwrap()));
    for layer in [&text_layer, &RateLimitLayer::new(numbers)] {
        let _admitted = open_request(layer, client_request()).await;
        assert_eq!(open_request(layer, client_request()).await.status(), 429);
        assert_eq!(open_request(layer, request_from("192.0.2.2")).await.status(), 200);
        assert_eq!(open_request(layer, request::Builder::new()).await.status(), 500);
    }
    let _admitted =
        open_request(&text_layer, client_request().header("x-api-key", "192.0.2.1")).await;
    assert_eq!(open_request(&text_layer, client_request()).await.status(), 200);
}

#[tokio::test]
async fn cap_and_other_limiters_are_all_or_nothing() {
    let (rate, cap) = (Arc::new(create_hourly(5)), Arc::new(InFlight::new(1).unwrap()));
    let quotas = Quotas::in_memory("2/day".parse().unwrap(), 10).unwrap();
    let limit = Limit::from(cap.clone()).and(rate.clone()).unwrap().and(quotas).unwrap();
    let layer = RateLimitLayer::new(limit);
    let admitted = open_request(&layer, client_request()).await;
    let denied = crate::send_request(&layer, client_request()).await;
    assert!(denied.body().ends_with(r#"["in_flight"]}"#), "{denied:?}");
    drop(admitted);
    assert_eq!(collect_statuses(&layer, [client_request(), client_request()]).await, [200, 429]);
    assert_eq!((rate.available(&"192.0.2.1".parse::<IpAddr>().unwrap()), cap.available()), (3, 1));
}

/// The manual's recipe, with both kinds of extension.
async fn upgrade_connection(
    permit: Option<Extension<Arc<Permit>>>,
    slots: Option<Extension<InFlightSlots>>,
    request: Request,
) -> impl axum::response::IntoResponse {
    tokio::spawn(async move {
        let _in_flight = (permit, slots);
        let mut socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        socket.write_u8(b'!').await.unwrap();
        socket.read_to_end(&mut Vec::new()).await.ok();
    });
    (StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "websocket")])
}

/// The open socket, or `None` if the upgrade is denied.
async fn open_socket(server: SocketAddr) -> Option<TcpStream> {
    let (mut socket, mut status_line) = (TcpStream::connect(server).await.unwrap(), [0; 12]);
    let head = b"GET / HTTP/1.1\r\nhost: test\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    socket.write_all(head).await.unwrap();
    socket.read_exact(&mut status_line).await.unwrap();
    if &status_line == b"HTTP/1.1 429" {
        return None;
    }
    assert_eq!(&status_line, b"HTTP/1.1 101");
    while socket.read_u8().await.unwrap() != b'!' {}
    Some(socket)
}

#[tokio::test]
async fn upgraded_connection_stays_in_flight_until_it_closes() {
    let create_quotas = |cap| {
        let plan = "1000000/s".parse::<Plan>().unwrap().in_flight(cap);
        RateLimitLayer::new(Quotas::in_memory(plan, 10).unwrap())
    };
    let create_cap = |cap| RateLimitLayer::new(InFlight::new(cap).unwrap());
    for [outer, inner] in [[1, 9], [9, 1]]
        .into_iter()
        .flat_map(|caps| [caps.map(create_quotas), caps.map(create_cap)])
    {
        let (listener, address) = bind_listener().await;
        let app = Router::new().fallback(upgrade_connection).layer(inner).layer(outer);
        let service = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, service).into_future());

        let socket = open_socket(address).await.unwrap();
        for _ in 0..4 {
            assert!(open_socket(address).await.is_none());
        }
        drop(socket);
        let reopen = async {
            while open_socket(address).await.is_none() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), reopen).await.unwrap();
    }
}
