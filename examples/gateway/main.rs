//! A gateway to a language model. Each customer has requests and tokens a minute, a monthly quota
//! and four requests in flight, from a file that can be edited while it runs.
//!
//! ```sh
//! cargo run --release --all-features --example gateway -- examples/gateway.toml --listen 127.0.0.1:8080
//! curl -i '127.0.0.1:8080/complete?max_tokens=100' -H 'X-API-Key: free-demo-key' -d 'to be or not'
//! curl 127.0.0.1:8080/usage -H 'X-API-Key: free-demo-key'
//! curl 127.0.0.1:8080/metrics
//! ```
//!
//! With `--redis redis://127.0.0.1`, any number of gateways hold the same limits together.

mod api;
mod config;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use clap::Parser;
use metrics_exporter_prometheus::PrometheusBuilder;
use tidegate::redis::Settings;
use tidegate::{Plan, Quotas};
use tokio::net::TcpListener;

use crate::api::Gateway;

const POLL: Duration = Duration::from_millis(200);

#[derive(Parser)]
struct Options {
    /// The plans and customers, as in examples/gateway.toml.
    file: PathBuf,
    /// The address and port to serve on.
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: String,
    /// Shares the limits through this server or cluster node, such as redis://127.0.0.1:6379.
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Takes --redis for a Sentinel, which knows the server by this name.
    #[arg(long, value_name = "NAME", requires = "redis")]
    sentinel: Option<String>,
}

async fn read(file: &Path) -> Result<String, String> {
    tokio::fs::read_to_string(file).await.map_err(|error| error.to_string())
}

/// Puts a version of the file in force.
fn apply(gateway: &Gateway, text: &str) -> Result<(), String> {
    let customers = config::parse(text)?;
    for customer in customers.values() {
        let changed = gateway.quotas.set_plan(&customer.name, customer.plan.clone());
        changed.map_err(|error| format!("the plan of {:?}: {error}", customer.name))?;
    }
    gateway.customers.store(customers.into());
    Ok(())
}

/// Follows the file for as long as the process runs.
async fn watch(gateway: Gateway, file: PathBuf, text: String) {
    let (mut applied, mut previous) = (Ok(text.clone()), Ok(text));
    loop {
        tokio::time::sleep(POLL).await;
        let current = read(&file).await;
        // A file that differs from one look to the next may be half written.
        if current == previous && current != applied {
            applied = current.clone();
            match current.clone().and_then(|text| apply(&gateway, &text)) {
                Ok(()) => eprintln!("{}: reloaded", file.display()),
                Err(error) => eprintln!("{}: not reloaded: {error}", file.display()),
            }
        }
        previous = current;
    }
}

async fn serve(Options { file, listen, redis, sentinel }: Options) -> Result<(), Box<dyn Error>> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let redis = redis.map(|url| match sentinel {
        Some(primary) => Settings::sentinel([url], primary),
        None => Settings::new(url),
    });
    // Every customer has a plan of its own, so the default one admits nothing.
    let closed = Plan::new().in_flight(0);
    let quotas = match redis {
        Some(settings) => Quotas::on_redis(closed, settings, "gateway")?,
        None => Quotas::in_memory(closed, 1_000)?,
    };
    let gateway = Gateway { quotas: quotas.named("gateway"), customers: Default::default() };
    let in_file = |error| format!("{}: {error}", file.display());
    let text = read(&file).await.map_err(in_file)?;
    apply(&gateway, &text).map_err(in_file)?;

    let scrape = async move || ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render());
    let app = api::routes(gateway.clone()).route("/metrics", get(scrape));
    let listener =
        TcpListener::bind(&listen).await.map_err(|error| format!("{listen}: {error}"))?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    tokio::spawn(watch(gateway.clone(), file, text));
    let interrupted = async { _ = tokio::signal::ctrl_c().await };
    axum::serve(listener, app).with_graceful_shutdown(interrupted).await?;
    Ok(gateway.quotas.flush().await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    match serve(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
