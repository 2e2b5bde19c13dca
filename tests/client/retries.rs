//! Pauses, retries and bounds on waiting.

use std::cell::Cell;

use futures_util::future::join_all;
use http::{Method, Request};
use tidegate::client::{RequestOptions, Upstream};
use tidegate::{Limiter, Rate, Reason, TokenBucket};
use tokio::join;
use tokio::time::{Instant, sleep};

use crate::{
    HOST, build_request, build_response, measure_next_wait, millis, receive_response, secs,
    send_attempt, send_with_options,
};

#[tokio::test(start_paused = true)]
async fn concurrent_denials_pause_once() {
    let upstream = Upstream::new();
    join_all((0..4).map(|_| send_attempt(&upstream, millis(100), 429, "retry-after: 2"))).await;
    assert_eq!(upstream.status(HOST).paused_for, Some(secs(2)));
    assert_eq!(measure_next_wait(&upstream).await, secs(2));
}

#[tokio::test(start_paused = true)]
async fn pause_applies_only_to_its_host_and_port() {
    let upstream = Upstream::new().max_wait(secs(0));
    receive_response(&upstream, 429, "retry-after: 60").await;
    for (url, is_paused) in [
        ("https://API.test:443/x", true),
        ("https://api.test:8443", false),
        ("http://b.test", false),
    ] {
        let request = Request::get(url).body(()).unwrap();
        let sent = upstream.send(request, |_| async { build_response(200, "") }).await;
        assert_eq!(sent.is_err(), is_paused, "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_are_sent_in_fifo_order() {
    let upstream = Upstream::new();
    receive_response(&upstream, 429, "retry-after: 1").await;
    let waits = join_all((0..20).map(|_| measure_next_wait(&upstream))).await;
    assert!(waits[0] == secs(1) && waits.is_sorted_by(|a, b| a < b), "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn retries_are_bounded_and_only_where_a_repeat_is_safe() {
    let (get, post) = (&Method::GET, &Method::POST);
    for (method, status, expected) in
        [(post, 429, 3), (get, 503, 3), (post, 503, 1), (get, 500, 1), (get, 403, 1)]
    {
        let (upstream, attempt_count, mut request) =
            (Upstream::new().retries(2), Cell::new(0), build_request());
        *request.method_mut() = method.clone();
        let transport = |_| async {
            attempt_count.set(attempt_count.get() + 1);
            build_response(status, "")
        };
        assert_eq!(upstream.send(request, transport).await.unwrap().status(), status);
        assert_eq!(attempt_count.get(), expected, "{method} {status}");
    }
}

#[tokio::test(start_paused = true)]
async fn max_wait_bounds_sum_of_waits() {
    let (upstream, start) = (Upstream::new().max_wait(secs(10)), Instant::now());
    let refuse = |_| async { build_response(429, "retry-after: 4") };
    let denied = upstream.send(build_request(), refuse).await.unwrap_err();
    assert_eq!(start.elapsed(), secs(8));
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(secs(4))));
}

#[tokio::test(start_paused = true)]
async fn queue_timeout_reports_estimated_queue_time() {
    let upstream = Upstream::new();
    let queued = join_all((0..30).map(|_| send_attempt(&upstream, secs(5), 200, "")));
    let with_timeout = send_with_options(&upstream, RequestOptions::new().max_wait(millis(120)));
    let denied = join!(biased; queued, with_timeout).1.unwrap_err();
    assert_eq!(denied.reason(), Reason::TimedOut);
    assert!((millis(800)..secs(1)).contains(&denied.retry_after().unwrap()), "{denied}");
}

#[tokio::test(start_paused = true)]
async fn slow_start_reaches_demand_without_limit() {
    let (upstream, start) = (Upstream::new(), Instant::now());
    let caller = || async {
        while start.elapsed() < secs(6) {
            send_attempt(&upstream, millis(100), 200, "").await;
        }
    };
    join_all((0..25).map(|_| caller())).await;
    assert!(upstream.status(HOST).rate > Some(250.0), "{:?}", upstream.status(HOST));
}

#[tokio::test(start_paused = true)]
async fn outage_is_probed_rarely_and_leaves_usable_rate() {
    let (upstream, start, mut probes) = (Upstream::new(), Instant::now(), 0);
    while start.elapsed() < secs(300) {
        match upstream
            .clone()
            .retries(0)
            .send(build_request(), async |_| build_response(503, ""))
            .await
        {
            Ok(_) => probes += 1,
            Err(denied) => sleep(denied.retry_after().unwrap()).await,
        }
    }
    assert!(probes <= 55, "{probes}");
    sleep(secs(10)).await;
    assert_eq!(measure_next_wait(&upstream).await, secs(0));
    assert_eq!(upstream.status(HOST).rate.map(f64::ceil), Some(5.0));
}

#[tokio::test(start_paused = true)]
async fn limit_without_burst_is_not_underestimated() {
    let strict = Limiter::new(TokenBucket::new(Rate::per_second(50)).burst(1)).unwrap();
    let (upstream, start, accepted) = (Upstream::new(), Instant::now(), Cell::new(0));
    let transport = |_| async {
        let is_accepted = strict.try_acquire(1).is_ok();
        accepted.set(accepted.get() + u32::from(is_accepted));
        sleep(millis(1)).await;
        build_response(if is_accepted { 200 } else { 503 }, "")
    };
    let caller = || async {
        while start.elapsed() < secs(30) {
            upstream.send(build_request(), transport).await.unwrap();
        }
    };
    join_all((0..10).map(|_| caller())).await;
    assert!(accepted.get() > 1_500 * 85 / 100, "{accepted:?}");
}
