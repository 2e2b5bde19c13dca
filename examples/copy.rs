//! Copies a file under a bandwidth limit, with a progress bar.
//!
//! `cargo run --release --example copy -- big.iso copy.iso --rate "10 MB/s"`

use std::error::Error;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tidegate::{Limiter, Rate, TokenBucket};

#[derive(Parser)]
struct Options {
    /// The file to copy.
    from: PathBuf,
    /// Where to put the copy. It must not exist yet.
    to: PathBuf,
    /// The bandwidth, such as "10 MB/s" or "500 KiB/s".
    #[arg(long, default_value = "1 MB/s")]
    rate: Rate,
}

fn copy(Options { from, to, rate }: Options) -> Result<(), Box<dyn Error>> {
    // Starting empty holds even the first second to the rate.
    let bandwidth = Arc::new(Limiter::new(TokenBucket::new(rate).initial(0))?);
    let source = File::open(&from).map_err(|error| format!("{}: {error}", from.display()))?;
    let target = File::create_new(&to).map_err(|error| format!("{}: {error}", to.display()))?;
    let style = ProgressStyle::with_template(
        "{wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}",
    )?;
    let progress = ProgressBar::new(source.metadata()?.len()).with_style(style);
    let bytes = io::copy(&mut bandwidth.throttle(source), &mut progress.wrap_write(target))?;
    progress.finish();
    println!("copied {bytes} bytes in {:.2?}", progress.elapsed());
    Ok(())
}

fn main() -> ExitCode {
    copy(Options::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
