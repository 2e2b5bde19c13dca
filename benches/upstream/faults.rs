//! The rows with random errors. Every client retries here, and every attempt is counted.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use tidegate::Quotas;
use tidegate::client::Upstream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::RATE;
use crate::clients::{Client, build_leaky_bucket, build_throttle};
use crate::mock::{Family, Faults, Log, Mock, Stage};
use crate::servers::serve_mock;

const SECONDS: u64 = 40;
const CALLER_COUNT: usize = 50;

/// With no limit, the callers send about 400 requests a second, and the peers are set far above that.
const UNLIMITED_PEER_RATE: u32 = 1_000;

const MIXED_FAULTS: Faults = Faults::new(0.03, &[429, 503]);

#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    family: Family,
    faults: Faults,
    has_plan: bool,
}

impl Row {
    const fn new(name: &'static str, family: Family, faults: Faults) -> Self {
        Self { name, family, faults, has_plan: false }
    }

    fn is_unlimited(self) -> bool {
        self.family == Family::Unlimited && !self.has_plan
    }
}

const BASELINE: Row = Row::new("no errors", Family::Unlimited, Faults::NONE);
const ROWS: [Row; 8] = [
    Row::new("no limit, 0.1% 429", Family::Unlimited, Faults::new(0.001, &[429])),
    Row::new("no limit, 1% 429", Family::Unlimited, Faults::new(0.01, &[429])),
    Row::new("no limit, 5% 429", Family::Unlimited, Faults::new(0.05, &[429])),
    Row::new("no limit, 5% 503", Family::Unlimited, Faults::new(0.05, &[503])),
    Row { has_plan: true, ..Row::new("a plan, 3% errors", Family::Unlimited, MIXED_FAULTS) },
    Row::new("IETF headers, 3% errors", Family::Draft10, MIXED_FAULTS),
    Row::new("a silent bucket, 3% errors", Family::SilentBucket, MIXED_FAULTS),
    Row::new("a silent window, 3% errors", Family::SilentWindow, MIXED_FAULTS),
];

#[derive(Clone, Copy)]
enum RetryingClient {
    Tidegate,
    ReqwestRetry,
    ThrottleNet,
}

const CLIENTS: [(&str, RetryingClient); 3] = [
    ("tidegate", RetryingClient::Tidegate),
    ("reqwest-retry over leaky-bucket, given the limit", RetryingClient::ReqwestRetry),
    ("throttle-net, given the limit", RetryingClient::ThrottleNet),
];

/// The innermost middleware, which logs each attempt.
struct AttemptLogger {
    start: Instant,
    log: Mutex<Log>,
}

#[async_trait::async_trait]
impl Middleware for AttemptLogger {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let response = next.run(request, extensions).await?;
        self.log
            .lock()
            .unwrap()
            .record_response(self.start.elapsed(), response.status().is_success());
        Ok(response)
    }
}

fn build_client(row: Row, kind: RetryingClient, logger: Arc<AttemptLogger>) -> Client {
    let rate = if row.is_unlimited() { UNLIMITED_PEER_RATE } else { RATE };
    let builder = ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap());
    let mut throttle = None;
    let builder = match kind {
        RetryingClient::Tidegate if row.has_plan => {
            let quotas = Quotas::in_memory(format!("{RATE}/s").parse().unwrap(), 10).unwrap();
            builder.with(Upstream::with(quotas))
        }
        RetryingClient::Tidegate => builder.with(Upstream::new()),
        RetryingClient::ReqwestRetry => {
            let policy = ExponentialBackoff::builder().build_with_max_retries(10);
            builder
                .with(RetryTransientMiddleware::new_with_policy(policy))
                .with(build_leaky_bucket(rate))
        }
        // Its callers send the next request at once, which is a retry with no backoff.
        RetryingClient::ThrottleNet => {
            throttle = Some(build_throttle(rate));
            builder
        }
    };
    Client::from_parts(builder.with_arc(logger).build(), throttle)
}

/// Returns the accepted requests as a share of [`RATE`], and the denied share of the attempts.
async fn measure_cell(row: Row, kind: RetryingClient, seed: u64) -> (f64, f64) {
    let epoch = Duration::from_secs(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs());
    let mut mock = Mock::new(row.family, epoch, seed);
    mock.faults = row.faults;
    let url = format!("http://127.0.0.1:{}/", serve_mock(Arc::new(mock)).await);
    let logger = Arc::new(AttemptLogger { start: Instant::now(), log: Mutex::default() });
    let client = Arc::new(build_client(row, kind, Arc::clone(&logger)));
    let mut callers = JoinSet::new();
    for _ in 0..CALLER_COUNT {
        let (client, url) = (Arc::clone(&client), url.clone());
        callers.spawn(async move {
            loop {
                client.send_request(&url).await;
            }
        });
    }
    sleep(Duration::from_secs(SECONDS)).await;
    assert!(callers.try_join_next().is_none(), "a caller failed on {:?}", row.name);
    // A plan's first burst is excluded, as the peers' bursts differ from it.
    let stage = Stage { rate: RATE.into(), start: row.has_plan.into(), end: SECONDS };
    logger.log.lock().unwrap().compute_ratios(&stage, row.family.burst())
}

pub async fn print_fault_table(is_selected: impl Fn(&str) -> bool) {
    let rows: Vec<_> = ROWS.into_iter().filter(|row| is_selected(row.name)).collect();
    if rows.is_empty() {
        return;
    }
    let mut seeds = 0..;
    let mut spawn_row = |row| {
        try_join_all(
            CLIENTS.map(|(_, kind)| tokio::spawn(measure_cell(row, kind, seeds.next().unwrap()))),
        )
    };
    let baseline = spawn_row(BASELINE);
    let results: Vec<_> = rows.iter().copied().map(spawn_row).collect();
    let baseline = baseline.await.unwrap();
    println!(
        "\n% of the allowance, or of the client's rate with no errors / % of attempts denied\n"
    );
    println!("| upstream | {} |", CLIENTS.map(|(name, _)| name).join(" | "));
    println!("|---|{}", "---|".repeat(CLIENTS.len()));
    for (row, cells) in rows.into_iter().zip(results) {
        let cells = cells.await.unwrap().into_iter().zip(&baseline);
        let cells = cells.map(|((used, denied), (baseline, _))| {
            let used = if row.is_unlimited() { used / baseline } else { used };
            format!("{:.0} / {:.1}", 100.0 * used, 100.0 * denied)
        });
        println!("| {} | {} |", row.name, cells.collect::<Vec<_>>().join(" | "));
    }
    let rates = baseline.iter().map(|(used, _)| format!("{:.0}", used * f64::from(RATE)));
    println!("\nRequests a second with no errors: {}", rates.collect::<Vec<_>>().join(", "));
}
