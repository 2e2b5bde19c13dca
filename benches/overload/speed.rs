//! The time of one admission and its release, with free capacity. The contenders take turns.

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use congestion_limiter::limiter::{DefaultLimiter, Limiter, Outcome};
use congestion_limiter::limits::Aimd;
use little_loadshedder::LoadShed;
use tidegate::{AdaptiveLimiter, Priority};
use tower::{Service, ServiceExt, service_fn};
use tower_resilience_adaptive as resilience;

const ROUND_COUNT: usize = 9;
const CALL_COUNT: u32 = 200_000;
/// Every limiter is kept at or above this limit, so that no call waits.
const MIN_LIMIT: usize = 64;

/// Returns wall-clock nanoseconds for each call. `call` returns whether it was admitted.
fn time_calls(thread_count: u32, call: impl AsyncFnMut() -> bool + Clone + Send) -> f64 {
    let start = Instant::now();
    thread::scope(|scope| {
        for _ in 0..thread_count {
            let mut call = call.clone();
            scope.spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
                runtime.unwrap().block_on(async {
                    for _ in 0..CALL_COUNT {
                        assert!(black_box(call().await), "a call was denied");
                    }
                });
            });
        }
    });
    start.elapsed().as_nanos() as f64 / f64::from(CALL_COUNT * thread_count)
}

fn time_service(thread_count: u32, mut service: impl Service<()> + Clone + Send) -> f64 {
    time_calls(thread_count, async move || match service.ready().await {
        Ok(service) => service.call(()).await.is_ok(),
        Err(_) => false,
    })
}

fn time_round(thread_count: u32) -> [f64; 5] {
    let inner = service_fn(|()| ready(Ok::<(), Infallible>(())));
    let limiter = &AdaptiveLimiter::new();
    let congestion = &DefaultLimiter::new(Aimd::new(MIN_LIMIT, MIN_LIMIT..=1_000));
    let acc = tower_acc::Gradient2::builder().initial_limit(MIN_LIMIT).min_limit(MIN_LIMIT).build();
    let aimd = resilience::Aimd::builder().initial_limit(MIN_LIMIT).min_limit(MIN_LIMIT).build();
    // It has no lower bound, so with two threads it sheds some calls, which count as calls here.
    let shedder = LoadShed::new(inner, 0.01, Duration::from_secs(1));
    [
        time_calls(thread_count, async || limiter.acquire("acme", Priority::Normal).await.is_ok()),
        time_calls(thread_count, async || match congestion.try_acquire().await {
            Some(token) => congestion.release(token, Some(Outcome::Success)).await > 0,
            None => false,
        }),
        time_service(thread_count, tower_acc::ConcurrencyLimit::new(inner, acc)),
        time_service(
            thread_count,
            resilience::AdaptiveService::new(inner, Arc::new(aimd.unwrap())),
        ),
        time_service(thread_count, shedder),
    ]
}

pub fn print_table() {
    println!(
        "| threads | tidegate | congestion-limiter | tower-acc | tower-resilience | little-loadshedder |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for thread_count in [1, 2] {
        let rounds: Vec<_> = (0..ROUND_COUNT).map(|_| time_round(thread_count)).collect();
        let medians: [String; 5] = std::array::from_fn(|column| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[column]).collect();
            times.sort_by(f64::total_cmp);
            format!("{:.0} ns", times[ROUND_COUNT / 2])
        });
        println!("| {thread_count} | {} |", medians.join(" | "));
    }
}
