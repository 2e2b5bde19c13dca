//! The gateway's routes.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::header::RETRY_AFTER;
use axum::http::{StatusCode, request::Parts};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tidegate::{Denied, Quotas, Reason};

use crate::config::{Customers, TOKEN_LIMITS};

#[derive(Clone)]
pub struct Gateway {
    pub quotas: Quotas,
    pub customers: Arc<ArcSwap<Customers>>,
}

pub fn routes(gateway: Gateway) -> Router {
    Router::new().route("/complete", post(complete)).route("/usage", get(usage)).with_state(gateway)
}

/// The name of the customer whose key is in `X-API-Key`.
struct Caller(String);

impl FromRequestParts<Gateway> for Caller {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Gateway,
    ) -> Result<Self, Self::Rejection> {
        let (key, customers) = (parts.headers.get("x-api-key"), gateway.customers.load());
        let customer = key.and_then(|key| customers.get(key.as_bytes()));
        let unknown = (StatusCode::UNAUTHORIZED, "X-API-Key is missing or unknown\n");
        customer.map(|customer| Self(customer.name.clone())).ok_or(unknown)
    }
}

#[derive(Deserialize)]
struct Completion {
    max_tokens: Option<u32>,
}

/// Admits the most that the completion could cost, and settles for what it did.
async fn complete(
    State(Gateway { quotas, .. }): State<Gateway>,
    Caller(customer): Caller,
    Query(Completion { max_tokens }): Query<Completion>,
    prompt: String,
) -> Response {
    let (prompt_tokens, max_tokens) = (count_tokens(&prompt), max_tokens.unwrap_or(256));
    let estimate = TOKEN_LIMITS.map(|limit| (limit, prompt_tokens + u64::from(max_tokens)));
    let permit = match quotas.try_acquire(&customer, estimate).await {
        Ok(permit) => permit,
        Err(denied) => return refusal(denied),
    };
    let text = model(&prompt, max_tokens).await;
    let tokens = prompt_tokens + count_tokens(&text);
    for limit in TOKEN_LIMITS {
        permit.settle(limit, tokens).expect("the permit has paid on this limit");
    }
    Json(json!({ "text": text, "tokens": tokens })).into_response()
}

fn refusal(denied: Denied) -> Response {
    let status = match denied.reason() {
        Reason::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        _ => StatusCode::TOO_MANY_REQUESTS,
    };
    let retry_after = denied.retry_after().map(|wait| (RETRY_AFTER, wait.as_secs() + 1));
    (status, AppendHeaders(retry_after), format!("{denied}\n")).into_response()
}

async fn usage(
    State(Gateway { quotas, .. }): State<Gateway>,
    Caller(customer): Caller,
) -> Json<Value> {
    let usage = quotas.usage(&customer).await;
    let limits = usage.limits.iter().map(|it| {
        let full_after = it.full_after.as_secs();
        (it.name, json!({ "limit": it.limit, "remaining": it.remaining, "full_after": full_after }))
    });
    Json(
        json!({ "customer": customer, "in_flight": usage.in_flight, "limits": Value::from_iter(limits) }),
    )
}

fn count_tokens(text: &str) -> u64 {
    text.split_whitespace().count() as u64
}

/// Stands in for an upstream model: it says the prompt backwards, at 100 words a second.
async fn model(prompt: &str, max_tokens: u32) -> String {
    let words: Vec<_> = prompt.split_whitespace().rev().take(max_tokens as usize).collect();
    tokio::time::sleep(Duration::from_millis(10 * words.len() as u64)).await;
    words.join(" ")
}
