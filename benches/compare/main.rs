//! Times every interface beside its peers and prints the paired ratios.
//!
//! `cargo bench --all-features --bench compare -- [FILTER] [--write]`

mod batches;
mod instructions;
mod keyed;
mod methods;
mod paired;
mod plain;
mod publish;
mod quotas;
mod redis;
mod server;
#[path = "../shared/mod.rs"]
mod shared;
mod shared_writes;
mod sparse;
mod turnover;
mod waiting;

use clap::Parser;

#[derive(Parser)]
struct Options {
    /// Runs only the cases whose "group: case" contains one of these.
    filters: Vec<String>,
    /// Updates the rows that docs/performance.md has, and redraws its chart.
    #[arg(long)]
    write: bool,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    if let Ok(case) = std::env::var(shared_writes::CASE) {
        return shared_writes::traced(&case);
    }
    if let Ok(case) = std::env::var(instructions::CASE) {
        return instructions::counted(&case);
    }
    let options = Options::parse();
    if !options.bench {
        // `cargo test --all-targets` starts benchmarks too, unoptimised.
        return;
    }
    let mut paired = paired::Paired::new(options.filters);
    // First, before any freed memory can be reused and hide a table's size.
    quotas::own_plans(&mut paired);
    quotas::measure_memory(&mut paired);
    sparse::run(&mut paired);
    keyed::filling(&mut paired);
    quotas::run(&mut paired);
    shared::direct::run(&mut paired);
    methods::run(&mut paired);
    keyed::run(&mut paired);
    batches::run(&mut paired);
    turnover::run(&mut paired);
    waiting::run(&mut paired);
    server::run(&mut paired);
    shared_writes::run(&mut paired);
    instructions::run(&mut paired);
    redis::run(&mut paired);
    if options.write {
        publish::publish(&paired.rows);
    }
}
