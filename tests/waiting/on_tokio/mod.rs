//! Async waits, under paused time and with the default clock.

mod adapters;
mod cancelling;
mod changes;
mod combined;
mod denials;
mod fairness;
mod stalled;
mod timers;
mod traces;

use std::sync::Arc;
use std::time::Duration;

use tidegate::{Limiter, Policy};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::Instant;

use crate::common::Outcome;

fn shared<P: Policy>(policy: P) -> Arc<Limiter<P>> {
    Arc::new(Limiter::new(policy).unwrap())
}

/// Ends with how long a wait took, or with `None` if it was denied.
type Waiting = JoinHandle<Option<Duration>>;

/// Starts a wait in its own task, and lets it join the queue.
async fn start<L: Send + Sync + 'static, F: Future<Output = Outcome> + Send + 'static>(
    limits: &Arc<L>,
    wait: impl FnOnce(Arc<L>) -> F,
) -> Waiting {
    let (since, wait) = (Instant::now(), wait(Arc::clone(limits)));
    let task = tokio::spawn(async move { wait.await.ok().map(|_| since.elapsed()) });
    yield_now().await;
    task
}

async fn queue<P: Policy>(limiter: &Arc<Limiter<P>>, cost: u64) -> Waiting {
    start(limiter, |limiter| async move { limiter.acquire(cost).await }).await
}

async fn queue_all<P: Policy>(limiter: &Arc<Limiter<P>>, costs: &[u64]) -> Vec<Waiting> {
    let mut tasks = Vec::new();
    for cost in costs {
        tasks.push(queue(limiter, *cost).await);
    }
    tasks
}

/// How many milliseconds each wait took.
async fn finish(tasks: impl IntoIterator<Item = Waiting>) -> Vec<Option<u128>> {
    let waits = futures_util::future::try_join_all(tasks).await.unwrap();
    waits.into_iter().map(|wait| Some(wait?.as_millis())).collect()
}
