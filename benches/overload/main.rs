//! Compares `AdaptiveLimiter` with other adaptive limiters, and prints Markdown tables.
//!
//! `cargo bench --all-features --bench overload -- simulate|speed|server`

mod peers;
mod server;
#[path = "../../tests/adaptive/simulation/mod.rs"]
mod simulation;
mod speed;
mod table;

use clap::{Parser, Subcommand};

#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    /// Passed by cargo.
    #[arg(long, hide = true, global = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Runs the scenarios on simulated time.
    Simulate(table::Options),
    /// Times an admission and its release.
    Speed,
    /// Overloads a CPU-bound axum server on loopback.
    Server,
}

fn main() {
    let options = Options::parse();
    match options.command {
        Some(Command::Simulate(options)) => table::print_table(&options),
        Some(Command::Speed) => speed::print_table(),
        Some(Command::Server) => server::print_table(),
        None if options.bench => eprintln!("overload: expected simulate, speed or server"),
        // `cargo test --all-targets` starts benchmarks too, unoptimised.
        None => {}
    }
}
