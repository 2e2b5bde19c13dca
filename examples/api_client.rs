//! Fifty callers share an API whose limit they are not given, and a line each second shows the result.
//!
//! The API runs in this process. It sends no rate-limit headers, halves its limit after 8 s, and is
//! down for maintenance for 2 s after 16 s.
//!
//! `cargo run --features reqwest --example api_client`

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tidegate::client::Upstream;
use tidegate::{Plan, Quotas, Rate, Reason, TokenBucket};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (api, host) = Api::start().await?;

    let upstream = Upstream::new();
    let client = reqwest::Client::builder().no_proxy().build()?;
    let client = reqwest_middleware::ClientBuilder::new(client).with(upstream.clone()).build();
    for _ in 0..50 {
        let (client, url) = (client.clone(), format!("http://{host}/"));
        tokio::spawn(async move { while client.get(&url).send().await.is_ok() {} });
    }

    println!("time  limit  our rate  accepted   denied  waiting");
    let (mut limit, mut ticks) = (60, tokio::time::interval(Duration::from_secs(1)));
    ticks.tick().await;
    for second in 1..=24 {
        ticks.tick().await;
        let status = upstream.status(&host);
        let (rate, waiting) = (status.rate.unwrap_or_default(), status.waiting);
        let [accepted, denied] = [&api.accepted, &api.denied].map(|count| count.swap(0, Relaxed));
        let chart = match status.paused_for {
            Some(pause) => format!("paused for {pause:.1?}"),
            None => "#".repeat(accepted as usize / 2),
        };
        println!(
            "{second:>2} s {limit:>6} {rate:>9.1} {accepted:>9} {denied:>8} {waiting:>8}  {chart}"
        );
        match second {
            8 => {
                limit /= 2;
                api.quotas.set_default_plan(build_plan(limit))?;
            }
            16 => api.quotas.block("everyone", Duration::from_secs(2)).await.unwrap(),
            _ => {}
        }
    }
    Ok(())
}

/// A mock of a third-party API.
struct Api {
    quotas: Quotas,
    accepted: AtomicU64,
    denied: AtomicU64,
}

fn build_plan(limit: u64) -> Plan {
    Plan::new().limit("requests", TokenBucket::new(Rate::per_second(limit)).burst(10))
}

impl Api {
    async fn start() -> Result<(Arc<Self>, String), Box<dyn Error>> {
        let quotas = Quotas::in_memory(build_plan(60), 1)?;
        let api = Arc::new(Self { quotas, accepted: 0.into(), denied: 0.into() });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let (host, shared_api) = (listener.local_addr()?.to_string(), Arc::clone(&api));
        let app = axum::Router::new().fallback(async move || shared_api.respond().await);
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok((api, host))
    }

    async fn respond(&self) -> Response {
        let Err(denied) = self.quotas.try_acquire("everyone", 1).await else {
            self.accepted.fetch_add(1, Relaxed);
            return StatusCode::OK.into_response();
        };
        self.denied.fetch_add(1, Relaxed);
        match denied.reason() {
            Reason::Blocked => {
                (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", 2)]).into_response()
            }
            _ => StatusCode::TOO_MANY_REQUESTS.into_response(),
        }
    }
}
