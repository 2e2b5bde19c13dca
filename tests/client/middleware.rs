//! The reqwest adapter, against a server on loopback.

use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use reqwest_middleware::Error;
use tidegate::client::{ResponseClass, Upstream};
use tidegate::{Denied, Permit, Plan, Quotas, Reason};

use crate::server::{build_client, start_server};
use crate::{millis, secs};

/// Denies the first request, and echoes the others. Returns its `host:port`.
async fn start_echo_server(retry_after: &'static str) -> String {
    let status = Arc::new(Mutex::new(StatusCode::TOO_MANY_REQUESTS));
    let app = axum::Router::new().fallback(async move |body: String| {
        let status = std::mem::replace(&mut *status.lock().unwrap(), StatusCode::OK);
        (status, [("retry-after", retry_after)], body)
    });
    start_server(app).await
}

#[tokio::test]
async fn denied_post_is_retried_and_in_flight_until_body_ends() {
    let (host, quotas) =
        (start_echo_server("0").await, Quotas::in_memory(Plan::new().in_flight(1), 9).unwrap());
    let url = format!("http://{host}/echo");
    let client = build_client(Upstream::with(quotas.clone()));
    let mut response = client.post(&url).body("hello").send().await.unwrap();
    assert_eq!((response.url().as_str(), response.content_length()), (url.as_str(), Some(5)));
    response.extensions_mut().remove::<Arc<Permit>>().unwrap();
    assert_eq!(quotas.usage(&host).await.in_flight, 1);
    assert_eq!(response.text().await.unwrap(), "hello");
    assert_eq!(quotas.usage(&host).await.in_flight, 0);
}

#[tokio::test]
async fn streamed_body_is_not_retried_and_pause_above_max_wait_fails() {
    let url = format!("http://{}/", start_echo_server("600").await);
    let client = build_client(Upstream::new().max_wait(secs(1)));
    let stream = reqwest::Body::wrap(String::from("hello"));
    assert_eq!(client.post(&url).body(stream).send().await.unwrap().status(), 429);
    let Err(Error::Middleware(error)) = client.get(&url).send().await else {
        panic!("it was sent")
    };
    assert!(error.downcast_ref::<Denied>().unwrap().retry_after() > Some(secs(500)));
}

fn build_capped_upstream(max_in_flight: u64) -> Upstream {
    Upstream::with(Quotas::in_memory(Plan::new().in_flight(max_in_flight), 9).unwrap())
}

#[tokio::test]
async fn join_all_above_in_flight_cap_fails_with_the_cause() {
    let url = format!("http://{}/", start_echo_server("0").await);
    let client = build_client(build_capped_upstream(16));
    let results = join_all((0..17).map(|_| client.get(&url).send())).await;
    let errors: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    let [Error::Middleware(error)] = errors[..] else { panic!("expected one error: {errors:?}") };
    assert_eq!(error.downcast_ref::<Denied>().unwrap().reason(), Reason::InFlight);
    assert!(error.to_string().starts_with("unread responses hold every in_flight slot"), "{error}");
}

#[tokio::test]
async fn body_that_is_being_read_does_not_count_as_unread() {
    let stream_slowly = async || {
        let chunks = stream::once(tokio::time::sleep(millis(2_500)));
        axum::body::Body::from_stream(chunks.map(|()| Ok::<_, Denied>("done")))
    };
    let url =
        format!("http://{}/", start_server(axum::Router::new().fallback(stream_slowly)).await);
    let client = build_client(build_capped_upstream(1).unread_timeout(millis(500)));
    let fetch = async |_| client.get(&url).send().await.unwrap().text().await.unwrap();
    assert_eq!(join_all((0..2).map(fetch)).await, ["done", "done"]);
}

#[tokio::test]
async fn body_that_classifier_inspected_reaches_caller_whole() {
    let url = format!("http://{}/", start_echo_server("0").await);
    let client = build_client(Upstream::new().classify_response(|response| match response.body {
        None => Some(ResponseClass::ReadBody(9)),
        Some(b"permanent") => Some(ResponseClass::Permanent),
        Some(_) => None,
    }));
    let large_body = "permanent".repeat(100_000);
    for (body, expected_status) in [(&large_body[..], 429), ("short", 200), ("", 200)] {
        let response = client.post(&url).body(body.to_owned()).send().await.unwrap();
        let expected = (expected_status, Some(body.len() as u64));
        assert_eq!((response.status().as_u16(), response.content_length()), expected);
        assert!(response.text().await.unwrap() == body, "the body of {} bytes differs", body.len());
    }
}

#[tokio::test]
async fn github_secondary_limit_is_detected_in_body() {
    let message = r#"{"message":"You have exceeded a secondary rate limit."}"#;
    let denial = (StatusCode::FORBIDDEN, [("x-github-request-id", "1")], message);
    let host = start_server(axum::Router::new().fallback(async move || denial)).await;
    let upstream = Upstream::new().retries(0);
    let response = build_client(upstream.clone()).get(format!("http://{host}/")).send().await;
    assert_eq!(response.unwrap().text().await.unwrap(), message);
    assert!(upstream.status(&host).paused_for > Some(secs(30)));
}
