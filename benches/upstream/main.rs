//! How much of an upstream's allowance each client uses, and how often it is denied.
//!
//! `cargo bench --features reqwest --bench upstream -- [FILTER]`, which needs nginx and npm. Several
//! rows run at once, each client against a limit of its own.

mod clients;
mod faults;
#[path = "../../tests/client/mock.rs"]
mod mock;
mod servers;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use clap::Parser;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use self::clients::{CLIENT_KINDS, Client, ClientKind};
use self::mock::{Family, Log, Mock, REPORTING, SILENT, STAGES};
use self::servers::{Server, serve_mock};

/// The upstreams' requests a second, before they halve it.
const RATE: u32 = STAGES[0].rate as u32;
const CALLER_COUNT: usize = 200;

/// Few enough that neither the processor nor 8,192 open files are what limits a client.
const MAX_CONCURRENT_ROWS: usize = 7;

#[derive(Parser)]
struct Options {
    /// Runs only the upstreams whose name contains one of these.
    filters: Vec<String>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Nginx { burst: u32 },
    Express(&'static str),
    Mock(Family),
}

impl Target {
    fn name(self) -> String {
        match self {
            Self::Nginx { burst } => format!("nginx, burst={burst}"),
            Self::Express(mode) => format!("express, {mode}"),
            Self::Mock(family) => format!("mock, {family:?}"),
        }
    }
}

/// The used and denied ratios of each stage, as a cell of the table.
async fn measure_cell(
    target: Target,
    kind: ClientKind,
    key: usize,
    (nginx, express): (u16, u16),
) -> String {
    // Real windows turn on whole seconds.
    let unix_time = || SystemTime::UNIX_EPOCH.elapsed().unwrap();
    sleep(Duration::from_secs(1) - Duration::from_nanos(unix_time().subsec_nanos().into())).await;
    let (mut mock, mut stages) = (None, &STAGES[..]);
    let (url, burst) = match target {
        Target::Nginx { burst } => {
            // Its rate is fixed in its configuration.
            stages = &STAGES[..1];
            (format!("http://127.0.0.1:{nginx}/{burst}/{key}"), burst.into())
        }
        Target::Express(mode) => {
            // Its windows start with a client's first request, at any point of a second.
            sleep(Duration::from_millis(300)).await;
            (format!("http://127.0.0.1:{express}/{mode}/{key}"), 0.0)
        }
        Target::Mock(family) => {
            let epoch = Duration::from_secs(unix_time().as_secs());
            let mock = mock.insert(Arc::new(Mock::new(family, epoch, key as u64)));
            (format!("http://127.0.0.1:{}/", serve_mock(Arc::clone(mock)).await), family.burst())
        }
    };
    let (client, control) = (Arc::new(Client::new(kind)), reqwest::Client::builder().no_proxy());
    let (control, log) = (control.build().unwrap(), Arc::new(Mutex::new(Log::default())));
    let (start, mut callers) = (Instant::now(), JoinSet::new());
    for stage in stages {
        mock.iter().for_each(|mock| mock.set_rate(stage.rate));
        if let Target::Express(_) = target {
            let response = control.put(format!("{url}/{}", stage.rate)).send().await;
            response.unwrap().error_for_status().unwrap();
        }
        while callers.len() < CALLER_COUNT {
            let (client, url, log) = (Arc::clone(&client), url.clone(), Arc::clone(&log));
            callers.spawn(async move {
                loop {
                    let is_accepted = client.send_request(&url).await;
                    log.lock().unwrap().record_response(start.elapsed(), is_accepted);
                    if !is_accepted && matches!(kind, ClientKind::ThrottleNetAdaptive) {
                        // On loopback even one request in flight would otherwise be a flood.
                        sleep(Duration::from_secs(2)).await;
                    }
                }
            });
        }
        sleep_until(start + Duration::from_secs(stage.end)).await;
    }
    assert!(callers.try_join_next().is_none(), "a caller of {kind:?} failed on {target:?}");
    let ratios = stages.iter().map(|stage| {
        let (used, denied) = log.lock().unwrap().compute_ratios(stage, burst);
        format!("{:.0} / {:.1}", 100.0 * used, 100.0 * denied)
    });
    ratios.collect::<Vec<_>>().join("; ")
}

#[tokio::main]
async fn main() {
    let Options { filters, bench } = Options::parse();
    if !bench {
        // `cargo test --all-targets` starts benchmarks too.
        return;
    }
    let is_selected = |name: &str| filters.is_empty() || filters.iter().any(|f| name.contains(f));
    print_limit_table(is_selected).await;
    faults::print_fault_table(is_selected).await;
}

async fn print_limit_table(is_selected: impl Fn(&str) -> bool) {
    let (nginx, express) = (Server::start_nginx(), Server::start_express());
    let targets = ([0, 10].map(|burst| Target::Nginx { burst }).into_iter())
        .chain(["draft-8", "legacy", "silent"].map(Target::Express))
        .chain(REPORTING.into_iter().chain(SILENT).map(Target::Mock))
        .filter(|target| is_selected(&target.name()));
    println!("% of the allowance used / % of requests denied: steady; halved; restored\n");
    println!("| upstream | {} |", CLIENT_KINDS.map(|(name, _)| name).join(" | "));
    println!("|---|{}", "---|".repeat(CLIENT_KINDS.len()));
    let (mut keys, ports) = (0.., (nginx.port, express.port));
    for batch in targets.collect::<Vec<_>>().chunks(MAX_CONCURRENT_ROWS) {
        let rows = batch.iter().map(|&target| {
            CLIENT_KINDS.map(|(_, kind)| {
                tokio::spawn(measure_cell(target, kind, keys.next().unwrap(), ports))
            })
        });
        for (target, cells) in batch.iter().zip(rows.collect::<Vec<_>>()) {
            let cells = futures_util::future::try_join_all(cells).await.unwrap();
            println!("| {} | {} |", target.name(), cells.join(" | "));
        }
    }
}
