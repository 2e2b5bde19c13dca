//! Sends the same traffic to two backends that slow down and recover, one of them behind an
//! `AdaptiveLimiter`, and draws the responses that arrive within the clients' deadline.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tidegate::{AdaptiveLimiter, Priority};
use tokio::sync::Semaphore;
use tokio::time::{Instant, interval, sleep, sleep_until};

const WORKER_COUNT: usize = 40;
const REQUESTS_PER_SECOND: u32 = 600;
/// One request in this many is a checkout, which has a high priority.
const CHECKOUT_INTERVAL: u32 = 5;
const CLIENT_DEADLINE: Duration = Duration::from_secs(1);
const TOTAL_SECONDS: u64 = 20;
const SLOW_SECONDS: std::ops::Range<u64> = 4..12;
const BAR_WIDTH: u32 = 20;

/// A worker pool that serves 800 requests a second, or 200 while it is slow.
struct Backend {
    workers: Semaphore,
    limiter: Option<AdaptiveLimiter>,
    start: Instant,
    /// Responses within the deadline since the last row was drawn.
    checkout_count: AtomicU32,
    other_count: AtomicU32,
}

impl Backend {
    fn new(limiter: Option<AdaptiveLimiter>, start: Instant) -> Arc<Self> {
        let (checkout_count, other_count) = Default::default();
        let workers = Semaphore::new(WORKER_COUNT);
        Arc::new(Self { workers, limiter, start, checkout_count, other_count })
    }

    async fn run_query(&self) {
        let _worker = self.workers.acquire().await;
        let is_slow = SLOW_SECONDS.contains(&self.start.elapsed().as_secs());
        let mean_millis = if is_slow { 200 } else { 50 };
        sleep(Duration::from_millis(fastrand::u64(mean_millis / 2..=mean_millis * 3 / 2))).await;
    }

    async fn handle_request(self: Arc<Self>, priority: Priority) {
        let sent_at = Instant::now();
        match &self.limiter {
            Some(limiter) => match limiter.acquire("shop", priority).await {
                Ok(guard) => guard.run(self.run_query()).await,
                Err(_denied) => return,
            },
            None => self.run_query().await,
        }
        if sent_at.elapsed() <= CLIENT_DEADLINE {
            let is_checkout = priority == Priority::High;
            if is_checkout { &self.checkout_count } else { &self.other_count }
                .fetch_add(1, Relaxed);
        }
    }

    /// Formats the counts as a bar, and resets them.
    fn take_bar(&self) -> String {
        let counts = [&self.checkout_count, &self.other_count].map(|count| count.swap(0, Relaxed));
        let [checkout_width, other_width] = counts.map(|count| {
            ((count * BAR_WIDTH + REQUESTS_PER_SECOND / 2) / REQUESTS_PER_SECOND) as usize
        });
        let bar = "█".repeat(checkout_width) + &"░".repeat(other_width);
        format!("{:>4} {bar:<24}", counts[0] + counts[1])
    }
}

async fn send_requests(backends: [Arc<Backend>; 2]) {
    let mut ticks = interval(Duration::from_secs(1) / REQUESTS_PER_SECOND);
    for index in (0..CHECKOUT_INTERVAL).cycle() {
        ticks.tick().await;
        let priority = if index == 0 { Priority::High } else { Priority::Normal };
        for backend in &backends {
            tokio::spawn(Arc::clone(backend).handle_request(priority));
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (limiter, start) = (AdaptiveLimiter::new(), Instant::now());
    let backends = [Backend::new(None, start), Backend::new(Some(limiter.clone()), start)];
    tokio::spawn(send_requests(backends.clone()));

    println!(
        "{REQUESTS_PER_SECOND} requests a second. Responses within 1 s: █ checkouts, ░ others\n"
    );
    println!("time backend {:<30} {:<29} limit", "no limiter", "AdaptiveLimiter");
    for second in 0..TOTAL_SECONDS {
        sleep_until(start + Duration::from_secs(second + 1)).await;
        let state = if SLOW_SECONDS.contains(&second) { "slow" } else { "normal" };
        let [unlimited, limited] = backends.each_ref().map(|backend| backend.take_bar());
        println!("{:>2} s {state:<6} {unlimited}  {limited}  {:>4}", second + 1, limiter.limit());
    }
}
