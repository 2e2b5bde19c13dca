//! Each family of headers, and its edge cases.

use tidegate::client::{RequestOptions, Upstream};
use tokio::time::{Instant, sleep};

use crate::{
    HOST, build_request, build_response, measure_next_wait, millis, receive_response, secs,
    send_with_options,
};

/// 1,800,000,000 in Unix time. The test's own clock says 1970, so it is far from the upstream's.
const DATE: &str = "date: Fri, 15 Jan 2027 08:00:00 GMT";

#[tokio::test(start_paused = true)]
async fn every_form_of_reset_gives_its_wait() {
    let triple = |prefix, reset| format!("{prefix}-remaining: 0\n{prefix}-reset: {reset}");
    let cases = [
        (triple("ratelimit", "30") + "\nratelimit-limit: 10, 10;w=60", 30_000),
        (triple("ratelimit", "1800000030"), 30_000),
        (triple("x-ratelimit", "1800000030"), 30_000),
        (triple("x-ratelimit", "1800000030500"), 30_500),
        (triple("x-ratelimit", "1700000000"), 0),
        (triple("x-rate-limit", "Fri, 15 Jan 2027 08:00:30 GMT"), 30_000),
        (triple("x-ratelimit", "1800000099.5") + "\nx-ratelimit-reset-after: 1.25", 1_250),
        ("x-ratelimit-remaining: 0.9\nx-ratelimit-used: 99\nx-ratelimit-reset: 30".into(), 30_000),
        ("x-ratelimit-remaining: 0".into(), 1_000),
        ("ratelimit: limit=10, remaining=0, reset=30".into(), 30_000),
        ("ratelimit: \"a\"; r=0; t=30".into(), 30_000),
        ("ratelimit: a;a=0;w=30".into(), 30_000),
        ("ratelimit: \"a\";r=5;t=1\nratelimit: \"b,c\";r=0;t=30".into(), 30_000),
        ("ratelimit: Day;a=0\nratelimit-policy: \"day\";q=5;w=30".into(), 30_000),
        ("ratelimit: a;a=4;w=30;c=5".into(), 30_000),
        (triple("x-ratelimit", "31") + "\nratelimit: a;r=0;t=30", 30_000),
        ("x-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 6m0s".into(), 360_000),
        ("x-ratelimit-remaining-requests: 0\nx-ratelimit-reset-requests: 12ms".into(), 12),
        ("x-ratelimit-remaining-tokens: -1\nx-ratelimit-reset-tokens: -1".into(), 0),
        // A bucket's reset is when it is full, and one request fits long before.
        (
            "x-ratelimit-limit-requests: 60\nx-ratelimit-remaining-requests: 0
             x-ratelimit-reset-requests: 1m0s"
                .into(),
            1_000,
        ),
        (
            "anthropic-ratelimit-requests-limit: 10\nanthropic-ratelimit-requests-remaining: 0
             anthropic-ratelimit-requests-reset: 2027-01-15T08:01:00Z"
                .into(),
            6_000,
        ),
        (
            "x-ratelimit-remaining-project-tokens: 0\nx-ratelimit-reset-project-tokens: 9s".into(),
            9_000,
        ),
        ("x-rate-limit-remaining-tokens: 0\nx-rate-limit-reset-tokens: 9".into(), 9_000),
        ("ratelimit: a;r=0;t=30\nratelimit-policy: a;q=5;qu=\"request\"".into(), 30_000),
        // The counts in a cached response are stale.
        (triple("x-ratelimit", "1800") + "\nage: 7200", 0),
        (triple("x-ratelimit", "1800") + "\nage: 0", 1_800_000),
        ("x-shopify-shop-api-call-limit: 40/40".into(), 500),
        ("x-shopify-shop-api-call-limit: 0/40".into(), 0),
    ];
    for (headers, wait) in cases {
        let upstream = Upstream::new();
        receive_response(&upstream, 200, &format!("{DATE}\n{headers}")).await;
        assert_eq!(measure_next_wait(&upstream).await, millis(wait), "{headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_denial_pauses_and_retry_after_overrides_reset() {
    let cases = [
        (429, "retry-after: 7", 7_000),
        (429, "retry-after: 2.5", 2_500),
        (429, "retry-after: Fri, 15 Jan 2027 08:00:07 GMT", 7_000),
        (429, "retry-after: Friday, 15-Jan-27 08:00:07 GMT", 7_000),
        (429, "retry-after: 1\nretry-after-ms: 700", 700),
        (429, "retry-after: 7\nratelimit: a;r=0;t=30", 7_000),
        (429, "retry-after: 7\nx-ratelimit-remaining: 3\nx-ratelimit-reset-after: 1", 7_000),
        (429, "x-github-request-id: 1\nx-ratelimit-remaining: 9", 60_000),
        (503, "retry-after: 7", 7_000),
        (503, "retry-after: 7\nage: 5", 2_000),
        (403, "retry-after: 7", 7_000),
        (403, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1800000007", 7_000),
        (403, "x-github-request-id: 1\nx-ratelimit-remaining: 9", 0),
        (202, "retry-after: 7", 0),
    ];
    for (status, headers, wait) in cases {
        let upstream = Upstream::new();
        receive_response(&upstream, status, &format!("{DATE}\n{headers}")).await;
        assert_eq!(measure_next_wait(&upstream).await, millis(wait), "{status} {headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn rounded_token_count_uses_lower_bound() {
    let upstream = Upstream::new().max_wait(secs(0));
    let headers = "anthropic-ratelimit-input-tokens-remaining: 1000";
    receive_response(&upstream, 200, headers).await;
    assert!(
        send_with_options(&upstream, RequestOptions::new().cost("input-tokens", 501))
            .await
            .is_err()
    );
    assert!(
        send_with_options(&upstream, RequestOptions::new().cost("input-tokens", 500)).await.is_ok()
    );
}

#[tokio::test(start_paused = true)]
async fn one_resource_does_not_refill_another() {
    let upstream = Upstream::new();
    for (resource, remaining) in [("search", 2), ("core", 4_000), ("core", 3_999)] {
        let headers = format!(
            "x-ratelimit-resource: {resource}\nx-ratelimit-remaining: {remaining}\nx-ratelimit-reset: 60"
        );
        receive_response(&upstream, 200, &headers).await;
    }
    assert_eq!(upstream.status(HOST).remaining, Some(2));
}

#[tokio::test(start_paused = true)]
async fn malformed_headers_cause_no_panic_or_wait_above_max_pause() {
    let values: Vec<_> = "|0|0|1|-1|NaN|inf|1e308|1e-320|18446744073709551616|999999999999999|0/0|9/1|\
        1/1e300|9999999999h|-5s|PT1H|9999-12-30T00:00:00Z|0001-01-01T00:00:00Z|\
        Fri, 31 Dec 9999 23:59:59 GMT|a;r=0;t=999999999999999|a;a=1;c=999999999999999|a;r=-1|(a b);r=0|\
        a;q=0;qu=\"concurrent-requests\"|remaining=0, reset=999999999999999|\"|é"
        .split('|')
        .collect();
    let names: Vec<_> =
        "date retry-after retry-after-ms ratelimit ratelimit-policy x-ratelimit-limit \
        x-ratelimit-remaining x-ratelimit-used x-ratelimit-reset x-ratelimit-limit-tokens \
        x-ratelimit-remaining-tokens x-ratelimit-reset-tokens x-shopify-shop-api-call-limit"
            .split(' ')
            .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let upstream = Upstream::new().retries(0).max_pause(secs(40));
    for _ in 0..1_000 {
        let line = |name| format!("{name}: {}\n", random.choice(&values).unwrap());
        let headers: String = names.iter().map(line).collect();
        let (status, start) = (random.choice([200, 403, 429]).unwrap(), Instant::now());
        let result =
            upstream.send(build_request(), async |_| build_response(status, &headers)).await;
        let waited = start.elapsed();
        if let Err(denied) = result {
            let wait = denied.retry_after().unwrap();
            assert!(wait <= secs(40), "{denied}");
            sleep(wait).await;
        }
        assert!(waited <= secs(41), "waited {waited:?} before {headers}");
    }
}
