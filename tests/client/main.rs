//! Calling an upstream within its limits.

mod allowances;
mod classification;
mod faults;
mod headers;
mod load;
mod middleware;
mod mock;
mod outages;
mod plans;
mod recovery;
mod redirects;
mod retries;
mod scenario;
mod server;
mod simulation;

use std::time::Duration;

use http::{Request, Response};
use tidegate::client::{RequestOptions, Upstream};
use tidegate::{Denied, Quotas};
use tokio::time::{Instant, sleep};

const HOST: &str = "api.test";

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn build_quotas(plan: &str) -> Quotas {
    Quotas::in_memory(plan.parse().unwrap(), 100).unwrap()
}

fn build_request() -> Request<()> {
    build_request_with(RequestOptions::new())
}

fn build_request_with(options: RequestOptions) -> Request<()> {
    Request::get("https://api.test/items").extension(options).body(()).unwrap()
}

/// `headers` has one header on each line.
fn build_response(status: u16, headers: &str) -> Result<Response<()>, Denied> {
    let lines = headers.lines().map(|line| line.split_once(':').unwrap());
    let add_header = |response: http::response::Builder, (name, value): (&str, &str)| {
        response.header(name.trim(), value.trim().as_bytes())
    };
    Ok(lines.fold(Response::builder().status(status), add_header).body(()).unwrap())
}

/// Sends one attempt, whose response arrives after `latency`. Returns the time until it was sent.
async fn send_attempt(
    upstream: &Upstream,
    latency: Duration,
    status: u16,
    headers: &str,
) -> Duration {
    let start = Instant::now();
    let transport = |_| async {
        sleep(latency).await;
        build_response(status, headers)
    };
    upstream.clone().retries(0).send(build_request(), transport).await.unwrap();
    start.elapsed() - latency
}

async fn receive_response(upstream: &Upstream, status: u16, headers: &str) -> Duration {
    send_attempt(upstream, Duration::ZERO, status, headers).await
}

/// How long the next request has to wait.
async fn measure_next_wait(upstream: &Upstream) -> Duration {
    receive_response(upstream, 200, "").await
}

async fn send_with_options(
    upstream: &Upstream,
    options: RequestOptions,
) -> Result<Response<()>, Denied> {
    upstream.send(build_request_with(options), |_| async { build_response(200, "") }).await
}
