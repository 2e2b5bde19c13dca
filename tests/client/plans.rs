//! The client on top of `Quotas`.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::join_all;
use tidegate::client::{RequestOptions, Upstream};
use tidegate::{Permit, Plan, Rate, Reason};
use tokio::join;
use tokio::time::sleep;

use crate::{
    HOST, build_quotas, build_request_with, build_response, measure_next_wait, receive_response,
    secs, send_with_options,
};

#[tokio::test(start_paused = true)]
async fn plan_sets_rate_from_first_request() {
    let upstream = Upstream::with(build_quotas("60/min"));
    let waits = join_all((0..62).map(|_| measure_next_wait(&upstream))).await;
    assert_eq!(waits[59..], [0, 1, 2].map(secs));
}

#[tokio::test(start_paused = true)]
async fn bare_rate_allows_one_period_at_once() {
    let upstream = Upstream::with(build_quotas("500/min")).max_wait(secs(0));
    for index in 0..=500 {
        assert_eq!(send_with_options(&upstream, RequestOptions::new()).await.is_ok(), index < 500);
    }
}

#[tokio::test(start_paused = true)]
async fn clients_on_the_same_quotas_share_a_pause() {
    for (status, headers) in [(429, "retry-after: 9"), (200, "ratelimit: a;r=0;t=9")] {
        let quotas = build_quotas("100/s");
        receive_response(&Upstream::with(quotas.clone()), status, headers).await;
        assert_eq!(measure_next_wait(&Upstream::with(quotas)).await, secs(9));
    }
}

#[tokio::test(start_paused = true)]
async fn block_delays_queued_requests() {
    let quotas = build_quotas("100/s");
    let upstream = Upstream::with(quotas.clone());
    receive_response(&upstream, 429, "retry-after: 2").await;
    let block = async {
        sleep(secs(1)).await;
        quotas.block(HOST, secs(9)).await.unwrap();
    };
    assert_eq!(join!(measure_next_wait(&upstream), block).0, secs(10));
}

#[tokio::test(start_paused = true)]
async fn denied_attempt_is_charged_a_request_but_no_tokens() {
    let (quotas, status) = (build_quotas("requests: 10/day; tokens: 1000/day"), Cell::new(429));
    let request = build_request_with(RequestOptions::new().cost("tokens", 800));
    let transport = |_| async { build_response(status.replace(200), "") };
    let response = Upstream::with(quotas.clone()).send(request, transport).await.unwrap();
    response.extensions().get::<Arc<Permit>>().unwrap().settle("tokens", 650).unwrap();
    let remaining: Vec<_> =
        quotas.usage(HOST).await.into_iter().map(|limit| limit.remaining).collect();
    assert_eq!(remaining, [8, 350]);
}

#[tokio::test(start_paused = true)]
async fn plan_denial_is_returned_as_error() {
    let upstream = Upstream::with(build_quotas("tokens: 1000/day"));
    send_with_options(&upstream, RequestOptions::new().cost("tokens", 1_000)).await.unwrap();
    for (name, cost, reason) in [
        ("tokns", 1, Reason::UnknownLimit),
        ("tokens", 1_001, Reason::TooLarge),
        ("tokens", 500, Reason::TimedOut),
    ] {
        let options = RequestOptions::new().cost(name, cost).max_wait(secs(60));
        assert_eq!(send_with_options(&upstream, options).await.unwrap_err().reason(), reason);
    }
}

#[tokio::test(start_paused = true)]
async fn token_cost_applies_to_limit_written_in_tokens() {
    let quotas = build_quotas("500 requests/min; 30000 tokens/day");
    let (upstream, mut sent_count) = (Upstream::with(quotas.clone()).max_wait(secs(0)), 0);
    for _ in 0..100 {
        let result =
            send_with_options(&upstream, RequestOptions::new().cost("tokens", 2_000)).await;
        sent_count += u32::from(result.is_ok());
    }
    let usage = quotas.usage(HOST).await.into_iter().map(|limit| (limit.name, limit.remaining));
    assert_eq!((sent_count, usage.collect()), (15, vec![("minute", 485), ("day", 0)]));
}

#[tokio::test(start_paused = true)]
async fn token_cost_is_charged_once_on_each_limit_in_tokens() {
    let tokens = RequestOptions::new().cost("tokens", 10);
    for (plan, options, expected) in [
        ("tokens: 100/min; 100 tokens/day", tokens.clone(), [90, 90]),
        ("tokens: 100 tokens/min; 100/day", tokens.clone(), [90, 99]),
        ("100 tps; 100 TPM", tokens.clone(), [99, 90]),
        ("output-tokens: 100 tokens/min; daily: 100 Tokens/day", tokens.clone(), [99, 90]),
        ("100 tokens/min; 100 tokens/day", tokens.clone().cost("day", 30), [90, 70]),
        ("100 tokens/min; 100 tokens/day", tokens.clone().cost("tokens", 5), [85, 85]),
    ] {
        let quotas = build_quotas(plan);
        send_with_options(&Upstream::with(quotas.clone()), options).await.unwrap();
        let usage = quotas.usage(HOST).await.into_iter();
        assert_eq!(usage.map(|limit| limit.remaining).collect::<Vec<_>>(), expected, "{plan}");
    }
}

#[tokio::test(start_paused = true)]
async fn limit_written_in_tokens_is_refunded_and_settled_by_its_name() {
    let (quotas, status) = (build_quotas("10/day"), Cell::new(429));
    quotas.set_plan(HOST, "1000 tokens/day".parse::<Plan>().unwrap()).unwrap();
    let request = build_request_with(RequestOptions::new().cost("tokens", 800));
    let transport = async |_| build_response(status.replace(200), "");
    let response = Upstream::with(quotas.clone()).send(request, transport).await.unwrap();
    assert_eq!(quotas.usage(HOST).await.limits[0].remaining, 200);
    response.extensions().get::<Arc<Permit>>().unwrap().settle("day", 650).unwrap();
    assert_eq!(quotas.usage(HOST).await.limits[0].remaining, 350);
}

#[test]
fn written_unit_changes_no_comparison_hash_or_serialized_form() {
    let rates = ["5 tokens/day", "5/day"].map(|text| text.parse::<Rate>().unwrap());
    assert_eq!(HashSet::from(rates), HashSet::from([Rate::per_day(5)]));
    let [with_unit, without_unit] = ["5 tokens/day", "5/day"].map(|text| {
        let plan: Plan = text.parse().unwrap();
        (serde_json::to_string(&plan).unwrap(), plan)
    });
    assert_eq!(with_unit, without_unit);
}
