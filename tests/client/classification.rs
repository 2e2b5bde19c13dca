//! Which responses are retried, by default and with a classifier.

use std::cell::Cell;
use std::time::Duration;

use http::{Request, Response};
use tidegate::client::{ResponseClass, Upstream};
use tokio::time::Instant;

use crate::{HOST, build_response, millis, secs};

/// The first attempt gets the given response, and any later one 200. Returns the number of attempts
/// and the call's duration.
async fn count_attempts(
    upstream: &Upstream,
    request: http::request::Builder,
    (status, headers, body): (u16, &str, &'static str),
) -> (u32, Duration) {
    let (attempt_count, start) = (Cell::new(0), Instant::now());
    let transport = async |_| match attempt_count.replace(attempt_count.get() + 1) {
        0 => build_response(status, headers).map(|response| response.map(|()| body)),
        _ => Ok(Response::new("")),
    };
    upstream.send_buffered(request.body(()).unwrap(), transport).await.unwrap();
    (attempt_count.get(), start.elapsed())
}

fn build_post() -> http::request::Builder {
    Request::post("https://api.test/orders")
}

#[tokio::test(start_paused = true)]
async fn vendor_throttling_pauses_and_is_retried() {
    let github = "x-github-request-id: 1\nx-ratelimit-remaining: 9";
    for (response, expected_pause) in [
        ((529, "retry-after: 7", ""), 7_000),
        ((200, "grpc-status: 8\ngrpc-retry-pushback-ms: 2500", ""), 2_500),
        ((400, "x-amzn-errortype: ThrottlingException", ""), 1_000),
        ((400, "x-amzn-errortype: com.amazon#ThrottlingException:http://a.test/", ""), 1_000),
        ((403, github, "You have exceeded a secondary rate limit."), 60_000),
    ] {
        let actual = count_attempts(&Upstream::new(), build_post(), response).await;
        assert_eq!(actual, (2, millis(expected_pause)), "{response:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn other_vendor_errors_are_returned_at_once() {
    for response in [
        (429, "x-should-retry: false", ""),
        (200, "grpc-status: 8", ""),
        (200, "grpc-status: 8\ngrpc-retry-pushback-ms: -1", ""),
        (400, "x-amzn-errortype: ValidationException", ""),
        (403, "x-github-request-id: 1", "Resource not accessible by integration"),
        (403, "", "secondary rate limit"),
    ] {
        let actual = count_attempts(&Upstream::new(), build_post(), response).await;
        assert_eq!(actual, (1, secs(0)), "{response:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn possibly_processed_request_is_retried_only_if_idempotent() {
    for (class, expected_post_attempts, expected_idempotent_attempts) in [
        (ResponseClass::Accepted, 1, 1),
        (ResponseClass::Permanent, 1, 1),
        (ResponseClass::Transient, 1, 2),
        (ResponseClass::Unavailable, 1, 2),
        (ResponseClass::Throttled, 2, 2),
    ] {
        let upstream = Upstream::new()
            .classify_response(move |response| (response.status == 418).then_some(class));
        for (request, expected) in [
            (build_post(), expected_post_attempts),
            (build_post().header("idempotency-key", ""), expected_post_attempts),
            (build_post().header("idempotency-key", "k1"), expected_idempotent_attempts),
            (build_post().method("PUT"), expected_idempotent_attempts),
        ] {
            assert_eq!(
                count_attempts(&upstream, request, (418, "", "")).await.0,
                expected,
                "{class:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn permanent_class_ignores_retry_after() {
    let upstream = Upstream::new().classify_response(|_| Some(ResponseClass::Permanent));
    assert_eq!(count_attempts(&upstream, build_post(), (429, "retry-after: 9", "")).await.0, 1);
    assert_eq!(upstream.status(HOST).paused_for, None);
}

#[tokio::test(start_paused = true)]
async fn classifier_receives_only_requested_prefix_of_body() {
    let upstream = Upstream::new().classify_response(|response| match response.body {
        Some(b"slow") => Some(ResponseClass::ThrottledFor(secs(3))),
        _ => Some(ResponseClass::ReadBody(4)),
    });
    assert_eq!(count_attempts(&upstream, build_post(), (200, "", "slow down")).await, (2, secs(3)));
    // A second `ReadBody` selects the default class.
    assert_eq!(count_attempts(&upstream, build_post(), (429, "", "other")).await.0, 2);
}
