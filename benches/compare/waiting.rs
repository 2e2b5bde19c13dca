//! Large queues of waiters, and throttled copies.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use governor::{Quota, RateLimiter};
use tidegate::{LeakyBucket, Limiter, Policy, Rate, TokenBucket};
use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Runtime};

use crate::paired::Paired;
use crate::shared::direct::nonzero;

const WAITERS: u64 = 10_000;
const PER_SECOND: u32 = 20_000;
const BURST: u32 = 100;

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// The process's CPU nanoseconds per waiter, and the maximum poll count of any waiter.
fn measure_waiters<L, F>(limiter: L, wait: impl Fn(Arc<L>) -> F) -> [f64; 2]
where
    F: Future<Output = ()> + Send + 'static,
{
    let (limiter, max_polls, runtime) = (Arc::new(limiter), Arc::new(AtomicU64::new(0)), runtime());
    let start = ProcessTime::now();
    let spawn = |_| {
        let (future, max_polls) = (wait(limiter.clone()), max_polls.clone());
        runtime.spawn(async move {
            let (mut future, mut polls) = (pin!(future), 0);
            poll_fn(|cx| (polls += 1, future.as_mut().poll(cx)).1).await;
            max_polls.fetch_max(polls, Ordering::Relaxed);
        })
    };
    let tasks: Vec<_> = (0..WAITERS).map(spawn).collect();
    runtime.block_on(async {
        for task in tasks.into_iter().rev() {
            task.await.unwrap();
        }
    });
    [start.elapsed().as_nanos() as f64 / WAITERS as f64, max_polls.load(Ordering::Relaxed) as f64]
}

fn measure_all_waiters() -> [[f64; 2]; 4] {
    let policy = TokenBucket::new(Rate::per_second(PER_SECOND.into())).burst(BURST.into());
    let quota = Quota::per_second(nonzero(PER_SECOND)).allow_burst(nonzero(BURST));
    let mut leaky = leaky_bucket::RateLimiter::builder();
    leaky
        .max(BURST as usize)
        .interval(Duration::from_millis(1))
        .refill(PER_SECOND as usize / 1_000);
    let mut speed = <async_speed_limit::Limiter>::builder(PER_SECOND.into());
    speed.refill(Duration::from_secs(1) * BURST / PER_SECOND);
    [
        measure_waiters(Limiter::new(policy).unwrap(), |limiter| async move {
            assert!(limiter.acquire(1).await.is_ok())
        }),
        measure_waiters(RateLimiter::direct(quota), |limiter| async move {
            limiter.until_ready().await
        }),
        measure_waiters(leaky.build(), |limiter| async move { limiter.acquire_one().await }),
        measure_waiters(speed.build(), |limiter| async move { limiter.consume(1).await }),
    ]
}

/// By how many percent a copy misses the two seconds that it should take.
fn measure_copy_error(policy: impl Policy, initial_tokens: u64, blocking: bool) -> f64 {
    let (bytes, runtime) = (initial_tokens + 2 * policy.into().rate().amount(), runtime());
    let limiter = Arc::new(Limiter::new(policy).unwrap());
    let start = Instant::now();
    let copied = if blocking {
        std::io::copy(
            &mut std::io::Read::take(std::io::repeat(0), bytes),
            &mut limiter.throttle(std::io::sink()),
        )
    } else {
        let mut source = limiter.throttle(tokio::io::repeat(0).take(bytes));
        runtime.block_on(tokio::io::copy(&mut source, &mut tokio::io::sink()))
    };
    assert_eq!(copied.unwrap(), bytes);
    (start.elapsed().as_secs_f64() / 2.0 - 1.0).abs() * 100.0
}

pub fn run(paired: &mut Paired) {
    let names = ["tidegate", "governor", "leaky-bucket", "async-speed-limit"];
    for (index, (figure, unit, rounds)) in
        [("CPU time each", "ns", 5), ("most polls of any", "polls", 1)].into_iter().enumerate()
    {
        let case = format!("10,000 waiters, {figure}");
        paired.measure(("waiting", &case), (unit, rounds), &names, || {
            measure_all_waiters().map(|figures| figures[index]).into()
        });
    }
    for (label, speed) in [("10 KB/s", 10_000), ("3 MB/s", 3_000_000), ("1.5 GB/s", 1_500_000_000)]
    {
        let rate = Rate::per_second(speed);
        let copies: [(&str, &dyn Fn() -> f64); 3] = [
            ("AsyncRead", &|| measure_copy_error(TokenBucket::new(rate), speed, false)),
            ("Write", &|| measure_copy_error(TokenBucket::new(rate), speed, true)),
            ("AsyncRead on a LeakyBucket", &|| {
                measure_copy_error(LeakyBucket::new(rate), 0, false)
            }),
        ];
        for (through, error) in copies {
            let case = format!("error of a copy at {label}, {through}");
            paired.measure(("adapters", &case), ("%", 1), &names[..1], || vec![error()]);
        }
    }
}
