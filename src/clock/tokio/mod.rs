//! A clock for tests on tokio's simulated time.

mod shutdown;

use std::sync::Arc;

use tokio::{runtime::Handle, time::Instant};

use self::shutdown::ShutdownWatch;
use super::{Clock, Timestamp};
use crate::sync::{Counter, Ordering};
use crate::units::Nanos;

/// tokio's clock, for tests. It follows `tokio::time::pause` and `advance`, and starts at zero,
/// which stands for the Unix epoch.
///
/// A [`DefaultClock`](crate::DefaultClock) made while time is paused is one of these already; this
/// one is for tests that pause after building their limiter.
///
/// While time is paused, a blocking wait moves this clock and its clones to the wait's end at once.
/// tokio's own time stays where it is.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use tidegate::{Limiter, Rate, TokenBucket, TokioClock};
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_hour(1)), TokioClock::new())?;
/// tokio::time::pause();
/// limiter.acquire(1).await?;
/// limiter.acquire(1).await?; // an hour passes at once
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct TokioClock(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    zero: Instant,
    runtime: Option<Runtime>,
    /// How far blocking waits have moved this clock ahead of tokio's, in nanoseconds.
    // SeqCst throughout: like real time, a move is seen by every later reading on any thread.
    skipped: Counter,
}

#[derive(Debug)]
struct Runtime {
    /// Lets threads outside the runtime see its time.
    handle: Handle,
    shutdown: ShutdownWatch,
}

impl TokioClock {
    /// A clock that reads zero now.
    pub fn new() -> Self {
        let watch = |handle| Runtime { shutdown: ShutdownWatch::new(&handle), handle };
        let runtime = Handle::try_current().ok().map(watch);
        Self(Arc::new(Shared { zero: Instant::now(), runtime, skipped: Counter::new(0) }))
    }

    /// A clock on the current runtime, if its time is paused.
    pub(super) fn if_paused() -> Option<Self> {
        (Handle::try_current().is_ok() && is_paused()).then(Self::new)
    }

    /// Runs `read` in the context of this clock's runtime.
    fn on_runtime<T>(&self, read: impl FnOnce() -> T) -> Option<T> {
        // tokio panics on a thread that is ending.
        if Handle::try_current().is_err_and(|error| error.is_thread_local_destroyed()) {
            return None;
        }
        let _entered = self.0.runtime.as_ref().map(|runtime| runtime.handle.enter());
        Some(read())
    }

    /// When the runtime ended, in real time.
    fn shutdown_time(&self) -> Option<std::time::Instant> {
        self.0.runtime.as_ref()?.shutdown.shutdown_time()
    }

    /// The elapsed time, excluding `skipped`. Call it in the runtime's context.
    fn elapsed(&self) -> Timestamp {
        // A runtime that ends while paused stays paused. The clock runs on in real time, since a
        // limiter in a `static` outlives the test that first used it.
        let since_end = self
            .shutdown_time()
            .filter(|_| is_paused())
            .map(|shutdown_time| shutdown_time.elapsed());
        self.0.zero.elapsed().saturating_add(since_end.unwrap_or_default()).into()
    }
}

/// tokio has no getter for this, so check whether its time stays constant while real time advances.
fn is_paused() -> bool {
    let (simulated, real) = (Instant::now(), std::time::Instant::now());
    while real.elapsed().is_zero() {}
    simulated.elapsed().is_zero()
}

impl Default for TokioClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for TokioClock {
    fn now(&self) -> Timestamp {
        // On a thread that is exiting, this is a backward step, which creates no tokens.
        let elapsed = self.on_runtime(|| self.elapsed()).unwrap_or_default();
        elapsed.after(Nanos(self.0.skipped.load(Ordering::SeqCst)))
    }

    fn skip_to(&self, deadline: Timestamp) -> bool {
        let gap = || {
            (self.shutdown_time().is_none() && is_paused()).then(|| deadline.since(self.elapsed()))
        };
        let Some(gap) = self.on_runtime(gap).flatten() else { return false };
        // A deadline that has passed, as it has once its tokio timer fires, changes nothing.
        self.0.skipped.fetch_max(gap.0, Ordering::SeqCst);
        true
    }
}
