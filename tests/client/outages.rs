//! Every call ends in bounded time.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use tidegate::client::{RequestOptions, ResponseClass, Upstream};
use tidegate::{Denied, Plan, Quotas, Reason};
use tokio::time::{Instant, sleep, timeout};

use crate::{HOST, build_quotas, build_request, build_response, millis, secs, send_with_options};

/// Runs concurrent calls whose responses come from `respond`. Returns their results, and the time
/// until the last one ended.
async fn run_calls(
    upstream: &Upstream,
    call_count: usize,
    respond: impl Fn(Duration) -> (u16, String),
) -> (Vec<Result<u16, Denied>>, Duration) {
    fastrand::seed(1);
    let start = Instant::now();
    let transport = async |_| {
        sleep(millis(50)).await;
        let (status, headers) = respond(start.elapsed());
        build_response(status, &headers)
    };
    let call = async |_| Ok(upstream.send(build_request(), transport).await?.status().as_u16());
    (join_all((0..call_count).map(call)).await, start.elapsed())
}

async fn send_to_path(
    upstream: &Upstream,
    path: &str,
    status: u16,
    headers: &str,
) -> Result<Response<()>, Denied> {
    let request = Request::get(format!("https://{HOST}{path}")).body(()).unwrap();
    upstream.send(request, async |_| build_response(status, headers)).await
}

#[tokio::test(start_paused = true)]
async fn permanent_denial_ends_every_call_within_150_seconds() {
    for (status, plan) in [(429, None), (503, None), (429, Some("1/s")), (429, Some("500/s"))] {
        for call_count in [1, 2, 3, 20, 100, 300] {
            let upstream =
                plan.map_or_else(Upstream::new, |plan| Upstream::with(build_quotas(plan)));
            let (results, elapsed) =
                run_calls(&upstream, call_count, |_| (status, String::new())).await;
            assert!(elapsed <= secs(150), "{elapsed:?}: {call_count} calls, {status}, {plan:?}");
            for result in results {
                match result {
                    Ok(actual) => assert_eq!(actual, status),
                    Err(denied) => assert_eq!(
                        (denied.reason(), denied.limit_name()),
                        (Reason::Blocked, Some("upstream denies every request"))
                    ),
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn open_circuit_fails_at_once_until_probe_succeeds() {
    let upstream = Upstream::new();
    run_calls(&upstream, 100, |_| (429, String::new())).await;
    assert!(upstream.status(HOST).is_circuit_open);
    sleep(secs(10)).await;

    let (results, elapsed) = run_calls(&upstream, 10, |_| (429, String::new())).await;
    assert_eq!((results[0], elapsed), (Ok(429), millis(50)));
    assert!(results[1..].iter().all(|result| result.unwrap_err().retry_after() == Some(secs(10))));

    sleep(secs(10)).await;
    assert_eq!(run_calls(&upstream, 1, |_| (200, String::new())).await.0, [Ok(200)]);
    let (results, elapsed) = run_calls(&upstream, 100, |_| (200, String::new())).await;
    assert!(results == [Ok(200); 100] && elapsed < secs(5), "{elapsed:?}, {results:?}");
}

#[tokio::test(start_paused = true)]
async fn retries_outlast_silent_window_of_one_minute() {
    for (status, call_count) in [(429, 1), (503, 1), (429, 5), (429, 100), (503, 100)] {
        let respond = |elapsed| (if elapsed < secs(60) { status } else { 200 }, String::new());
        let (results, _) = run_calls(&Upstream::new(), call_count, respond).await;
        assert_eq!(results, vec![Ok(200); call_count], "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_fails_against_silent_rolling_window() {
    for (window, caller_count) in [(10, 1), (60, 1), (60, 500)] {
        fastrand::seed(1);
        let (upstream, accepted_times) = (Upstream::new(), RefCell::new(VecDeque::new()));
        let transport = async |_| {
            sleep(millis(10)).await;
            let mut times = accepted_times.borrow_mut();
            times.retain(|time: &Instant| time.elapsed() < secs(window));
            let is_accepted = times.len() < 100;
            times.extend(is_accepted.then(Instant::now));
            build_response(if is_accepted { 200 } else { 429 }, "")
        };
        let run_caller = async |_| {
            for _ in 0..500 / caller_count {
                let response = upstream.send(build_request(), transport).await.unwrap();
                assert_eq!(response.status(), 200, "{window} s, {caller_count} callers");
            }
        };
        join_all((0..caller_count).map(run_caller)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn queue_behind_working_limit_waits_longer_than_max_pause() {
    let (window_index, used) = (Cell::new(0), Cell::new(0));
    let respond = |elapsed: Duration| {
        let index = elapsed.as_secs() / 600;
        used.set(if window_index.replace(index) == index { used.get() + 1 } else { 1 });
        let retry_after = format!("retry-after: {}", 600 - elapsed.as_secs() % 600);
        if used.get() <= 20 { (200, String::new()) } else { (429, retry_after) }
    };
    let (results, elapsed) = run_calls(&Upstream::new(), 200, respond).await;
    assert!(results == [Ok(200); 200] && elapsed > secs(5_000), "{elapsed:?}, {results:?}");
}

#[tokio::test(start_paused = true)]
async fn pauses_of_one_call_total_at_most_max_pause() {
    for retry_after in [3_600, 1_000] {
        for call_count in [1, 2, 50] {
            let respond = |_| (503, format!("retry-after: {retry_after}"));
            let (_, elapsed) = run_calls(&Upstream::new(), call_count, respond).await;
            assert!(elapsed <= secs(3_601), "{elapsed:?}: {call_count} calls, {retry_after} s");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_above_max_pause_blocks_only_its_url() {
    let (upstream, start) = (Upstream::new(), Instant::now());
    let response = send_to_path(&upstream, "/export", 429, "retry-after: 86400").await;
    assert_eq!(response.unwrap().status(), 429);
    for path in ["/a", "/b", "/c"] {
        assert_eq!(send_to_path(&upstream, path, 200, "").await.unwrap().status(), 200);
    }
    let denied = send_to_path(&upstream, "/export", 200, "").await.unwrap_err();
    assert_eq!(denied.limit_name(), Some("upstream pause exceeds max_pause"));
    assert_eq!((denied.retry_after(), start.elapsed()), (Some(secs(3_600)), secs(0)));
}

#[tokio::test(start_paused = true)]
async fn key_pauses_if_probe_of_other_url_is_denied_too() {
    let (upstream, attempt_count) = (Upstream::new().max_wait(secs(60)), Cell::new(0));
    send_to_path(&upstream, "/export", 429, "retry-after: 86400").await.unwrap();
    let respond = |_| {
        attempt_count.update(|count| count + 1);
        (429, "retry-after: 86400".into())
    };
    let (results, elapsed) = run_calls(&upstream, 5, respond).await;
    assert_eq!((attempt_count.get(), results[0], elapsed), (1, Ok(429), millis(50)));
    assert!(results[1..].iter().all(|result| result.unwrap_err().reason() == Reason::Blocked));
    assert_eq!(upstream.status(HOST).paused_for, Some(secs(3_600)));
}

#[tokio::test(start_paused = true)]
async fn denial_with_only_a_reset_succeeds_at_the_reset() {
    for (headers, reset) in [
        ("x-ratelimit-reset-tokens", 40),
        ("x-rate-limit-reset-tokens", 40),
        ("x-ratelimit-remaining-tokens: 700\nx-ratelimit-reset-tokens", 600),
        ("x-ratelimit-remaining: 700\nx-ratelimit-reset", 600),
    ] {
        for call_count in [1, 20] {
            let respond = |elapsed: Duration| match secs(reset).checked_sub(elapsed) {
                Some(left) if !left.is_zero() => {
                    (429, format!("{headers}: {}", left.as_secs_f64()))
                }
                _ => (200, String::new()),
            };
            let (results, elapsed) = run_calls(&Upstream::new(), call_count, respond).await;
            assert_eq!(results, vec![Ok(200); call_count], "{headers}");
            assert!(elapsed < secs(reset + 5), "{elapsed:?}: {call_count} calls, {headers}");
        }
    }
}

fn build_capped_upstream(max_in_flight: u64) -> Upstream {
    Upstream::with(Quotas::in_memory(Plan::new().in_flight(max_in_flight), 10).unwrap())
}

#[tokio::test(start_paused = true)]
async fn unread_responses_fail_calls_above_in_flight_cap() {
    let (upstream, start) = (build_capped_upstream(16).unread_timeout(secs(5)), Instant::now());
    let results = join_all((0..40).map(|_| send_to_path(&upstream, "/", 200, ""))).await;
    assert!(results[..16].iter().all(Result::is_ok) && start.elapsed() < secs(7));
    for result in &results[16..] {
        assert_eq!(result.as_ref().unwrap_err().reason(), Reason::InFlight);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_requests_do_not_fail_calls_above_in_flight_cap() {
    let upstream = build_capped_upstream(2);
    let _unread = send_to_path(&upstream, "/", 200, "").await.unwrap();
    let call = async |_| {
        let transport = async |_| {
            sleep(secs(300)).await;
            build_response(200, "")
        };
        let _response = upstream.send(build_request(), transport).await.unwrap();
        sleep(secs(30)).await;
    };
    let start = Instant::now();
    join_all((0..3).map(call)).await;
    assert_eq!(start.elapsed(), secs(990));
}

#[tokio::test(start_paused = true)]
async fn retry_after_that_ends_early_does_not_open_circuit() {
    let respond = |elapsed: Duration| match elapsed.as_secs() {
        0 => (429, "retry-after: 120".into()),
        1..121 => (429, "retry-after: 1".into()),
        _ => (200, String::new()),
    };
    let (results, _) = run_calls(&Upstream::with(build_quotas("100/s")), 50, respond).await;
    assert_eq!(results, [Ok(200); 50]);
}

#[tokio::test(start_paused = true)]
async fn random_error_on_probe_of_other_url_does_not_pause_key() {
    for status in [429, 503] {
        let upstream = Upstream::new();
        send_to_path(&upstream, "/export", 429, "retry-after: 86400").await.unwrap();
        let status = Cell::new(status);
        let (results, elapsed) =
            run_calls(&upstream, 5, |_| (status.replace(200), String::new())).await;
        assert!(results == [Ok(200); 5] && elapsed < secs(1), "{elapsed:?}, {results:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn outage_that_changes_from_denials_to_other_failures_ends_every_call() {
    for (is_transport_error, denial_seconds) in [(true, 20), (true, 55), (false, 55)] {
        fastrand::seed(1);
        let upstream = Upstream::new().classify_response(|response| {
            (response.status == 502).then_some(ResponseClass::Transient)
        });
        let start = Instant::now();
        let transport = async |_| -> Result<_, Box<dyn std::error::Error>> {
            sleep(millis(50)).await;
            match start.elapsed() < secs(denial_seconds) {
                true => Ok(build_response(503, "")?),
                false if is_transport_error => Err("connection refused".into()),
                false => Ok(build_response(502, "")?),
            }
        };
        join_all((0..1_000).map(|_| upstream.send(build_request(), transport))).await;
        let elapsed = start.elapsed();
        assert!(elapsed <= secs(150), "{elapsed:?}: {is_transport_error}, {denial_seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn unread_response_is_detected_after_eviction_of_other_keys() {
    let quotas = Quotas::in_memory(Plan::new().in_flight(1), 20_000).unwrap();
    let upstream = Upstream::with(quotas);
    let _unread = send_to_path(&upstream, "/", 200, "").await.unwrap();
    for index in 0..10_001_u32 {
        send_with_options(&upstream, RequestOptions::new().key(index.to_le_bytes())).await.unwrap();
    }
    let denied = send_with_options(&upstream, RequestOptions::new().max_wait(secs(600))).await;
    assert_eq!(denied.unwrap_err().reason(), Reason::InFlight);
}

#[tokio::test(start_paused = true)]
async fn cancelled_calls_leave_no_waiter_slot_or_reduced_rate() {
    fastrand::seed(1);
    let upstream = build_capped_upstream(16);
    let call = async |_| {
        let transport = async |_| {
            sleep(millis(50)).await;
            build_response(if fastrand::u8(..100) < 3 { 429 } else { 200 }, "")
        };
        let send = upstream.send(build_request(), transport);
        timeout(millis(fastrand::u64(..5_000)), send).await.is_ok_and(|result| result.is_ok())
    };
    let completed = join_all((0..2_000).map(call)).await;
    assert!(completed.contains(&true) && completed.contains(&false));
    let status = upstream.status(HOST);
    assert_eq!((status.in_flight, status.waiting, status.is_circuit_open), (0, 0, false));
    let (results, elapsed) = run_calls(&upstream, 160, |_| (200, String::new())).await;
    assert!(results == [Ok(200); 160] && elapsed < secs(2), "{elapsed:?}");
}
