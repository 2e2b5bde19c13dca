//! Redirects that reqwest follows inside one middleware call.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use tidegate::client::{RequestOptions, Upstream};

use crate::secs;
use crate::server::{build_client, start_server};

/// A POST gets `status` and `location`, and a GET 429. Returns `host:port`, and the number of POSTs.
async fn start_order_server(status: u16, location: String) -> (String, Arc<AtomicU32>) {
    let post_count = Arc::new(AtomicU32::new(0));
    let counter = Arc::clone(&post_count);
    let app = Router::new().fallback(async move |method: Method, _body: axum::body::Bytes| {
        if method != Method::POST {
            return StatusCode::TOO_MANY_REQUESTS.into_response();
        }
        counter.fetch_add(1, Relaxed);
        (StatusCode::from_u16(status).unwrap(), [("location", location.clone())]).into_response()
    });
    (start_server(app).await, post_count)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn redirected_post_is_sent_once_and_denied_post_is_retried() {
    for (status, expected_posts) in [(301, 1), (302, 1), (303, 1), (429, 3)] {
        for location in ["/orders/1", "/orders", ""] {
            for body_bytes in [None, Some(0), Some(5), Some(1_000_000)] {
                let (host, post_count) = start_order_server(status, location.into()).await;
                let client = build_client(Upstream::new().retries(2));
                let mut request = client.post(format!("http://{host}/orders#fragment"));
                if let Some(body_bytes) = body_bytes {
                    request = request.body(vec![b'x'; body_bytes]);
                }
                assert_eq!(request.send().await.unwrap().status(), 429);
                let actual = post_count.load(Relaxed);
                assert_eq!(actual, expected_posts, "{status} to {location:?}, body {body_bytes:?}");
            }
        }
    }
}

#[tokio::test]
async fn redirected_post_with_idempotency_key_is_retried() {
    let (host, post_count) = start_order_server(303, "/orders".into()).await;
    let request = build_client(Upstream::new().retries(2)).post(format!("http://{host}/orders"));
    request.header("idempotency-key", "k1").send().await.unwrap();
    assert_eq!(post_count.load(Relaxed), 3);
}

#[tokio::test]
async fn response_pauses_host_that_sent_it() {
    let denial = (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")]);
    let second_host = start_server(Router::new().fallback(async move || denial)).await;
    let (first_host, _) = start_order_server(303, format!("http://{second_host}/")).await;
    for key in [&first_host, "account"] {
        let upstream = Upstream::new();
        let request = build_client(upstream.clone()).post(format!("http://{first_host}/"));
        request.with_extension(RequestOptions::new().key(key)).send().await.unwrap();
        assert_eq!((upstream.status(key).paused_for, upstream.status(key).in_flight), (None, 0));
        assert!(upstream.status(&second_host).paused_for > Some(secs(500)));
    }
}

/// The server retains each body unread, so the client's connection cannot finish writing it.
#[tokio::test]
async fn post_is_sent_once_if_redirect_precedes_end_of_upload() {
    for (status, expected_posts) in [(303, 1), (429, 3)] {
        for content_type in [None, Some("application/json")] {
            let bodies = Arc::new(Mutex::new(Vec::new()));
            let unread_bodies = Arc::clone(&bodies);
            let app =
                Router::new().fallback(async move |method: Method, body: axum::body::Body| {
                    if method != Method::POST {
                        return StatusCode::TOO_MANY_REQUESTS.into_response();
                    }
                    unread_bodies.lock().unwrap().push(body);
                    (StatusCode::from_u16(status).unwrap(), [("location", "/orders")])
                        .into_response()
                });
            let url = format!("http://{}/orders", start_server(app).await);
            let mut request = build_client(Upstream::new().retries(2)).post(url);
            if let Some(content_type) = content_type {
                request = request.header("content-type", content_type);
            }
            assert_eq!(request.body(vec![0; 32 << 20]).send().await.unwrap().status(), 429);
            assert_eq!(bodies.lock().unwrap().len(), expected_posts, "{status}, {content_type:?}");
        }
    }
}
