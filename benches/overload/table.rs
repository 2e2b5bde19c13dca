//! Runs each scenario on every backend variant, and prints the mean and the worst variant.

use crate::peers::{Contender, CountingGate, PEERS};
use crate::simulation::gate::AdaptiveGate;
use crate::simulation::scenarios::Setup;
use crate::simulation::{Backend, Phase, Report, Scenario, simulate};

/// The fixed limits of the sweep, as multiples of the worker count.
const SWEEP: [f64; 5] = [1.0, 1.05, 1.1, 1.25, 2.0];

const TIDEGATE: [Contender; 2] = [
    ("tidegate acquire", |scenario, seed| simulate(scenario, AdaptiveGate::new(scenario), seed)),
    ("tidegate try_acquire", |scenario, seed| {
        simulate(scenario, AdaptiveGate::without_waiting(scenario), seed)
    }),
];

#[derive(clap::Args)]
pub struct Options {
    /// The mean service time. Durations other than the 5 s of recovery scale with it.
    #[arg(long, default_value_t = 50.0)]
    mean_millis: f64,
    #[arg(long, default_value_t = 10)]
    seed_count: u64,
    /// The length of the sustained overload, in simulated seconds at a mean of 50 ms.
    #[arg(long, default_value_t = 120.0)]
    sustained_seconds: f64,
    /// Runs only the limiters whose name contains one of these.
    #[arg(long)]
    limiter: Vec<String>,
    /// Runs only the scenarios whose name contains one of these.
    #[arg(long)]
    scenario: Vec<String>,
    /// Prints every backend variant in place of the mean and the worst.
    #[arg(long)]
    verbose: bool,
}

#[derive(Clone, Copy)]
enum Metric {
    Goodput,
    Denied,
    Latency,
    LastDenial,
    FirstStreamAdmitted,
    WeightError,
}

impl Metric {
    fn label(self) -> &'static str {
        match self {
            Self::Goodput => "goodput, %",
            Self::Denied => "denied, %",
            Self::Latency => "median latency, × unloaded",
            Self::LastDenial => "last denial, s",
            Self::FirstStreamAdmitted => "protected requests admitted, %",
            Self::WeightError => "error of slot time, %",
        }
    }

    fn evaluate(self, report: &Report, scenario: &Scenario, best_utilization: f64) -> f64 {
        match self {
            Self::Goodput => 100.0 * report.utilization / best_utilization,
            Self::Denied => 100.0 * report.compute_denied_share(),
            Self::Latency => report.latency_ratio,
            Self::LastDenial => (report.last_denial_time - scenario.last_phase().start).max(0.0),
            Self::FirstStreamAdmitted => 100.0 * report.streams[0].compute_admitted_share(),
            Self::WeightError => 100.0 * report.compute_weight_error(scenario),
        }
    }

    fn format_cell(self, values: &[f64], is_verbose: bool) -> String {
        let (select_worst, precision): (fn(f64, f64) -> f64, usize) = match self {
            Self::Goodput => (f64::min, 0),
            Self::FirstStreamAdmitted => (f64::min, 2),
            Self::Denied | Self::Latency => (f64::max, 2),
            Self::LastDenial | Self::WeightError => (f64::max, 1),
        };
        if is_verbose {
            return format!("{values:.precision$?}");
        }
        let worst = values.iter().copied().reduce(select_worst).unwrap();
        format!("{:.precision$} / {worst:.precision$}", compute_mean(values.iter().copied()))
    }
}

fn compute_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// The utilization under the best fixed limit, in the steady state of the scenario's last phase.
fn sweep_fixed_limits(scenario: &Scenario) -> f64 {
    let (first, last) = (scenario.phases[0], scenario.last_phase());
    let load = last.load * first.worker_count as f64 / last.worker_count as f64;
    let service_time = scenario.backend.mean_service_time * last.slowdown;
    let start = 20.0 * service_time;
    let measured = start..start + 60_000.0 * service_time / last.worker_count as f64;
    let phases = vec![Phase { start: 0.0, load, ..last }];
    let steady = Scenario { phases, measured, ..scenario.clone() };
    let utilizations = SWEEP.map(|multiple| {
        let limit = (multiple * last.worker_count as f64).ceil() as usize;
        simulate(&steady, CountingGate::new(limit, |_, _| limit), 0).utilization
    });
    utilizations.into_iter().fold(0.0, f64::max)
}

/// Every scenario, with its name and metrics.
fn list_scenarios(
    backend: Backend,
    options: &Options,
) -> Vec<(&'static str, Scenario, &'static [Metric])> {
    use Metric::*;
    let scale = options.mean_millis / 50.0;
    let setup = Setup { backend, worker_count: 64, warm_up: 10.0 * scale, duration: 5.0 * scale };
    let lasting = |seconds: f64| Setup { duration: seconds * scale, ..setup };
    let sustained = lasting(options.sustained_seconds);
    let last_minute = Setup { warm_up: sustained.duration, ..lasting(60.0) };
    let wide = Setup { worker_count: 2_000, ..lasting(1.0) };
    vec![
        ("80% load", lasting(50.0).create_normal_load(), &[Denied]),
        ("3× load", sustained.create_overload(), &[Goodput, Latency]),
        ("drift: the minute after 3× load", last_minute.create_overload(), &[Goodput, Latency]),
        ("spike to 5×", setup.create_spike(), &[Goodput]),
        ("end of the spike", setup.create_spike_end(), &[LastDenial]),
        ("capacity falls to a quarter", setup.create_capacity_loss(), &[Goodput]),
        ("capacity returns", setup.create_capacity_return(), &[Goodput]),
        ("service 3× slower", setup.create_slowdown(), &[Goodput]),
        (
            "cold start, 4 workers",
            Setup { worker_count: 4, ..setup }.create_cold_start(),
            &[Goodput],
        ),
        ("cold start, 2,000 workers", wide.create_cold_start(), &[Goodput]),
        ("three priorities", setup.create_priorities(1.0), &[FirstStreamAdmitted]),
        ("the highest priority 10× cheaper", setup.create_priorities(0.1), &[Goodput]),
        ("one tenant at 10×", setup.create_flood(1), &[FirstStreamAdmitted]),
        ("invented tenants at 10×", setup.create_flood(1 << 40), &[FirstStreamAdmitted]),
        (
            "weights 1:2:4, costs 1:10:100",
            lasting(60.0).create_weights([0.1, 1.0, 10.0]),
            &[WeightError],
        ),
        (
            "weights 1:2:4, costs 100:10:1",
            lasting(60.0).create_weights([10.0, 1.0, 0.1]),
            &[WeightError],
        ),
        ("three retries", setup.create_retries(), &[Goodput]),
    ]
}

pub fn print_table(options: &Options) {
    let is_selected = |filters: &[String], name: &str| {
        filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
    };
    let contenders = TIDEGATE.into_iter().chain(PEERS);
    let contenders: Vec<_> =
        contenders.filter(|(name, _)| is_selected(&options.limiter, name)).collect();
    let names: Vec<_> = contenders.iter().map(|(name, _)| *name).collect();
    println!(
        "| scenario | measure | {} |\n|---|---|{}",
        names.join(" | "),
        "--:|".repeat(names.len())
    );

    let backends = Backend::list_variants(options.mean_millis / 1_000.0);
    let variants: Vec<_> = backends.map(|backend| list_scenarios(backend, options)).collect();
    for (index, (name, _, metrics)) in variants[0].iter().enumerate() {
        if !is_selected(&options.scenario, name) {
            continue;
        }
        // Indexed by metric, contender and backend variant.
        let mut values = vec![vec![Vec::new(); contenders.len()]; metrics.len()];
        for (_, scenario, _) in variants.iter().map(|scenarios| &scenarios[index]) {
            let needs_sweep = matches!(metrics[0], Metric::Goodput);
            let best = if needs_sweep { sweep_fixed_limits(scenario) } else { 1.0 };
            for (column, (_, run)) in contenders.iter().enumerate() {
                let reports: Vec<_> =
                    (0..options.seed_count).map(|seed| run(scenario, seed)).collect();
                for (metric, row) in metrics.iter().zip(&mut values) {
                    let samples =
                        reports.iter().map(|report| metric.evaluate(report, scenario, best));
                    row[column].push(compute_mean(samples));
                }
            }
        }
        for (metric, row) in metrics.iter().zip(values) {
            let cells: Vec<_> =
                row.iter().map(|cell| metric.format_cell(cell, options.verbose)).collect();
            println!("| {name} | {} | {} |", metric.label(), cells.join(" | "));
        }
    }
}
