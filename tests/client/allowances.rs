//! Limits that the upstream reports.

use std::time::Duration;

use futures_util::future::join_all;
use http::Request;
use tidegate::client::{RequestOptions, Upstream};
use tokio::join;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    HOST, build_request_with, build_response, measure_next_wait, millis, receive_response, secs,
    send_attempt, send_with_options,
};

fn format_headers(remaining: u64, reset: u64) -> String {
    format!("ratelimit: limit=10, remaining={remaining}, reset={reset}")
}

#[tokio::test(start_paused = true)]
async fn requests_in_flight_count_against_what_remains() {
    let (upstream, exhausted) = (Upstream::new(), format_headers(0, 58));
    receive_response(&upstream, 200, &format_headers(3, 60)).await;
    let waits = join_all((0..4).map(|_| send_attempt(&upstream, secs(2), 200, &exhausted))).await;
    assert_eq!(waits, [0, 0, 0, 60].map(secs));
}

#[tokio::test(start_paused = true)]
async fn reordered_response_does_not_raise_remaining() {
    let (upstream, earlier, later) =
        (Upstream::new(), format_headers(9, 60), format_headers(2, 60));
    join!(
        send_attempt(&upstream, secs(2), 200, &earlier),
        send_attempt(&upstream, secs(1), 200, &later)
    );
    assert_eq!(upstream.status(HOST).remaining, Some(2));
    receive_response(&upstream, 200, &earlier).await;
    assert_eq!(upstream.status(HOST).remaining, Some(9));
}

#[tokio::test(start_paused = true)]
async fn after_reset_requests_wait_for_probe_response_or_timeout() {
    for (latency, follow) in [(100, 100), (30_000, 1_000)] {
        let (upstream, full) = (Upstream::new(), format_headers(9, 60));
        receive_response(&upstream, 200, &format_headers(0, 5)).await;
        let waits =
            join_all((0..3).map(|_| send_attempt(&upstream, millis(latency), 200, &full))).await;
        assert_eq!(waits, [5_000, 5_000 + follow, 5_000 + follow].map(millis));
    }
}

#[tokio::test(start_paused = true)]
async fn request_dropped_in_flight_completes_and_counts() {
    let upstream = Upstream::new();
    receive_response(&upstream, 200, &format_headers(3, 60)).await;
    timeout(secs(1), send_attempt(&upstream, secs(9), 200, "")).await.unwrap_err();
    let status = upstream.status(HOST);
    assert_eq!((status.in_flight, status.remaining), (0, Some(2)));
}

#[tokio::test(start_paused = true)]
async fn unreported_limit_expires_after_reset() {
    let upstream = Upstream::new();
    receive_response(&upstream, 200, &format_headers(0, 5)).await;
    assert_eq!(
        [measure_next_wait(&upstream).await, measure_next_wait(&upstream).await],
        [5, 0].map(secs)
    );
    assert_eq!(upstream.status(HOST).remaining, None);
}

#[tokio::test(start_paused = true)]
async fn reported_concurrency_limit_is_enforced() {
    let upstream = Upstream::new();
    let headers = "ratelimit: c;r=0\nratelimit-policy: c;q=2;qu=\"concurrent-requests\"";
    receive_response(&upstream, 200, headers).await;
    let waits = join_all((0..5).map(|_| send_attempt(&upstream, secs(3), 200, headers))).await;
    assert_eq!(waits, [0, 0, 3, 3, 6].map(secs));
}

#[tokio::test(start_paused = true)]
async fn an_estimate_waits_for_the_reported_tokens_to_refill() {
    let upstream = Upstream::new();
    let headers = "x-ratelimit-limit-tokens: 6000\nx-ratelimit-remaining-tokens: 0
                   x-ratelimit-reset-tokens: 60s";
    receive_response(&upstream, 200, headers).await;
    for (estimate, wait) in [(800, 8), (u64::MAX, 60)] {
        let options = RequestOptions::new().cost("tokens", estimate).max_wait(secs(1));
        assert_eq!(
            send_with_options(&upstream, options).await.unwrap_err().retry_after(),
            Some(secs(wait))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn eviction_preserves_pauses_and_in_flight_requests() {
    let upstream = Upstream::new().retries(0);
    receive_response(&upstream, 429, "retry-after: 100\nx-ratelimit-remaining: 5").await;
    let slow = upstream.send(build_request_with(RequestOptions::new().key("slow")), |_| async {
        sleep(secs(1)).await;
        build_response(200, "")
    });
    let flood = async {
        for key in 0..11_000u32 {
            send_with_options(&upstream, RequestOptions::new().key(key.to_le_bytes()))
                .await
                .unwrap();
        }
        assert_eq!((upstream.status(HOST).remaining, upstream.status("slow").in_flight), (None, 1));
    };
    join!(biased; slow, flood).0.unwrap();
    assert_eq!(measure_next_wait(&upstream).await, secs(99));
}

#[tokio::test(start_paused = true)]
async fn named_limits_are_tracked_separately_by_unit() {
    let upstream = Upstream::new();
    receive_response(&upstream, 200, "ratelimit: hour;r=5;t=60").await;
    let headers = "ratelimit: day;r=50;t=60, bytes;r=2;t=60
                   ratelimit-policy: bytes;q=9;qu=\"content-bytes\"";
    receive_response(&upstream, 200, headers).await;
    assert_eq!(upstream.status(HOST).remaining, Some(5));
}

#[tokio::test(start_paused = true)]
async fn the_earliest_report_of_one_reset_is_kept_but_not_for_a_later_window() {
    for (reset, wait) in [(5, 4_400), (9, 9_000)] {
        let upstream = Upstream::new();
        receive_response(&upstream, 200, &format_headers(1, 5)).await;
        sleep(millis(600)).await;
        receive_response(&upstream, 200, &format_headers(0, reset)).await;
        assert_eq!(measure_next_wait(&upstream).await, millis(wait));
    }
}

#[tokio::test(start_paused = true)]
async fn exhausted_key_reports_waiter_count_and_limit() {
    let upstream = Upstream::new();
    receive_response(&upstream, 200, &format_headers(0, 5)).await;
    let inspect = async {
        let denied = send_with_options(&upstream, RequestOptions::new().max_wait(secs(1)))
            .await
            .unwrap_err();
        (upstream.status(HOST).waiting, denied.limit())
    };
    assert_eq!(join!(biased; measure_next_wait(&upstream), inspect).1, (1, 10));
}

#[tokio::test(start_paused = true)]
async fn only_repeated_unexplained_denials_start_pacing() {
    for (status, remaining, denial_count, is_paced) in
        [(429, 0, 8, false), (429, 5, 1, false), (503, 5, 1, false), (429, 5, 8, true)]
    {
        let upstream = Upstream::new();
        receive_response(&upstream, 200, &format_headers(9, 60)).await;
        for _ in 0..denial_count {
            receive_response(&upstream, status, &format_headers(remaining, 1)).await;
        }
        assert_eq!(upstream.status(HOST).rate.is_some(), is_paced, "{status} with {remaining}");
    }
}

/// Returns how long the request waited.
async fn send_as_user(
    upstream: &Upstream,
    user: &str,
    path: &str,
    status: u16,
    headers: &str,
) -> Duration {
    let request = Request::get(format!("https://{HOST}{path}")).header("authorization", user);
    let (upstream, start) = (upstream.clone().retries(0), Instant::now());
    upstream
        .send(request.body(()).unwrap(), async |_| build_response(status, headers))
        .await
        .unwrap();
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn exhausted_partition_delays_only_its_own_requests() {
    for status in [200, 429] {
        let upstream = Upstream::new();
        send_as_user(&upstream, "a", "/x", 200, "ratelimit: user;r=1;t=30;pk=:YQ==:").await;
        send_as_user(
            &upstream,
            "a",
            "/y",
            status,
            "ratelimit: user;r=0;t=30;pk=:YQ==:\nretry-after: 30",
        )
        .await;
        let waits = join!(
            biased;
            send_as_user(&upstream, "a", "/z", 200, ""),
            send_as_user(&upstream, "b", "/x", 200, "ratelimit: user;r=9;t=30;pk=:Yg==:"),
            send_as_user(&upstream, "b", "/x", 200, "ratelimit: user;r=8;t=30;pk=:Yg==:"),
            async { upstream.status(HOST).waiting },
        );
        assert_eq!(waits, (secs(30), secs(0), secs(0), 1), "{status}");
    }
}
