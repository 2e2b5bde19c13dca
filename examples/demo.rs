//! Sends the same bursty traffic from several threads through all five algorithms on the real
//! clock, and draws what each admitted. With `--svg FILE` it also saves the picture.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use clap::Parser;
use tidegate::{
    AnyPolicy, FixedWindow, Funnel, LeakyBucket, Limiter, Rate, SlidingWindow, TokenBucket,
};

const THREADS: u32 = 4;
const COLUMN: Duration = Duration::from_millis(50);
const COLUMNS: usize = 80;
/// Each stretch of traffic: its first column, the one after its last, and requests a column.
const TRAFFIC: [(u32, u32, u32); 4] = [(2, 4, 24), (16, 24, 12), (32, 36, 4), (46, 70, 8)];

type Counts = [u32; COLUMNS];

#[derive(Parser)]
struct Options {
    /// Also saves the picture here.
    #[arg(long)]
    svg: Option<PathBuf>,
}

fn policies(rate: Rate) -> [(&'static str, AnyPolicy); 5] {
    let half = rate.amount() / 2;
    [
        ("TokenBucket", TokenBucket::new(rate).into()),
        ("LeakyBucket", LeakyBucket::new(rate).capacity(half).into()),
        ("Funnel", Funnel::new(rate).capacity(half / 2).into()),
        ("FixedWindow", FixedWindow::new(rate).into()),
        ("SlidingWindow", SlidingWindow::new(rate).into()),
    ]
}

/// One thread's share of the traffic. Returns when each limiter let each request go.
fn send(limiters: &[Limiter<AnyPolicy>], start: Instant, thread: u32) -> Vec<(usize, Duration)> {
    let mut departures = Vec::new();
    for (first, end, each) in TRAFFIC {
        for request in (thread..(end - first) * each).step_by(THREADS as usize) {
            let due = COLUMN * first + COLUMN * (2 * request + 1) / (2 * each);
            thread::sleep(due.saturating_sub(start.elapsed()));
            departures.push((0, start.elapsed()));
            for (index, limiter) in limiters.iter().enumerate() {
                // The leaky bucket is here to shape: it says when each request may leave.
                let shapes = matches!(limiter.policy(), AnyPolicy::LeakyBucket(_));
                let max_wait = if shapes { Duration::MAX } else { Duration::ZERO };
                if let Ok(reservation) = limiter.reserve(1, max_wait) {
                    departures.push((index + 1, start.elapsed() + reservation.delay()));
                }
            }
        }
    }
    departures
}

fn on_threads<T: Send>(run: impl Fn(u32) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let run = &run;
        let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || run(thread))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no thread panics")).collect()
    })
}

fn decisions_per_second(limiter: &Limiter<AnyPolicy>) -> f64 {
    const CALLS: u32 = 3_000_000;
    let start = Instant::now();
    on_threads(|_| (0..CALLS).filter(|_| limiter.try_acquire(1).is_ok()).count());
    f64::from(THREADS * CALLS) / start.elapsed().as_secs_f64()
}

fn bars(counts: &Counts) -> String {
    const LEVELS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    counts.iter().map(|count| LEVELS[(*count as usize).div_ceil(3).min(8)]).collect()
}

fn svg(rows: &[(String, Counts)]) -> Result<String, std::fmt::Error> {
    let height = 30 + 62 * rows.len();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 860 {height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    for second in 0..=4 {
        let (x, bottom) = (200 + 160 * second, height - 22);
        write!(svg, "<path d='M{x} 8V{bottom}' stroke='#ddd'/>")?;
        writeln!(svg, "<text x='{x}' y='{}' text-anchor='middle'>{second} s</text>", bottom + 16)?;
    }
    for (row, (label, counts)) in rows.iter().enumerate() {
        let (base, colour) = (62 * (row + 1), if row == 0 { "#888" } else { "#1f77b4" });
        let total: u32 = counts.iter().sum();
        write!(
            svg,
            "<text x='10' y='{}'>{label}: {total}</text><path fill='{colour}' d='",
            base - 4
        )?;
        for (column, count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            write!(svg, "M{} {base}v-{}h7V{base}z", 200 + 8 * column, 2 * count)?;
        }
        writeln!(svg, "'/>")?;
    }
    Ok(svg + "</svg>\n")
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    let rate = Rate::per_second(40);
    println!(
        "The same traffic from {THREADS} threads, limited to {rate}. A column is {COLUMN:?}.\n"
    );

    let named = policies(rate);
    let limiters =
        named.iter().map(|(_, policy)| Limiter::new(*policy)).collect::<Result<Vec<_>, _>>()?;
    let labels = named.iter().map(|(name, policy)| format!("{name} of {}", policy.limit()));
    let mut rows: Vec<_> =
        ["offered".into()].into_iter().chain(labels).map(|label| (label, [0; COLUMNS])).collect();
    let start = Instant::now();
    for (row, time) in on_threads(|thread| send(&limiters, start, thread)).concat() {
        rows[row].1[(time.div_duration_f64(COLUMN) as usize).min(COLUMNS - 1)] += 1;
    }
    for (label, counts) in &rows {
        println!("{label:<20}{:>4} {}", counts.iter().sum::<u32>(), bars(counts).trim_end());
    }
    println!("{:25}{:<20}{:<20}{:<20}3 s\n", "", "0 s", "1 s", "2 s");
    if let Some(path) = options.svg {
        fs::write(path, svg(&rows)?)?;
    }

    println!("Flat out from {THREADS} threads, limited to 10 million a second:");
    for (name, policy) in policies(Rate::per_second(10_000_000)) {
        let millions = decisions_per_second(&Limiter::new(policy)?) / 1e6;
        println!("{name:<20}{millions:>4.0} million decisions per second");
    }
    Ok(())
}
