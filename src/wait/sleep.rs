//! Runs a wait to completion in a future, on any executor. Inside tokio it uses that runtime's
//! timer and budget; elsewhere, the timer thread of `futures-timer`.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_timer::Delay;

use super::{Pause, Progress, Wait};
use crate::units::{Nanos, Timestamp};

pub(crate) async fn sleep_on<W: Wait>(wait: &mut W) -> W::Output {
    let mut timer = Sleeper::default();
    poll_cooperatively(|cx| timer.poll(wait, cx)).await
}

/// As [`poll_fn`], within the tokio task's budget; see [`TaskBudget`].
#[inline(always)]
pub(crate) fn poll_cooperatively<T>(
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> impl Future<Output = T> {
    let mut budget = TaskBudget::default();
    poll_fn(move |cx| budget.poll(cx, &mut poll))
}

/// One future's use of the tokio task's cooperative budget. Without it, a loop that never has to
/// wait would keep timeouts and other tasks from running.
#[derive(Debug, Default)]
pub(crate) struct TaskBudget {
    #[cfg(feature = "tokio")]
    has_yielded: bool,
}

impl TaskBudget {
    /// Counts a ready `poll` against the budget, and yields first if the budget is spent.
    ///
    /// Another executor's `block_on` inside a task never returns to tokio, which therefore neither
    /// wakes it nor renews the budget. So this wakes itself, and never yields twice in a row.
    #[inline(always)]
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        #[cfg(feature = "tokio")]
        let budget = tokio::task::coop::poll_proceed(cx);
        #[cfg(feature = "tokio")]
        {
            self.has_yielded = budget.is_pending() && !self.has_yielded;
            if self.has_yielded {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        let output = ready!(poll(cx));
        #[cfg(feature = "tokio")]
        if let Poll::Ready(budget) = budget {
            budget.made_progress();
        }
        Poll::Ready(output)
    }
}

#[derive(Debug, Default)]
struct Sleeper {
    running: Option<Sleep>,
    /// The total duration that this wait has slept.
    slept: Nanos,
}

/// One sleep, for all of a pause or the next part of it.
#[derive(Debug)]
struct Sleep {
    pause: Pause,
    from: Timestamp,
    duration: Nanos,
    timer: Timer,
}

impl Sleeper {
    fn poll<W: Wait>(&mut self, wait: &mut W, cx: &mut Context<'_>) -> Poll<W::Output> {
        loop {
            let pause = match wait.advance(cx.waker()) {
                Progress::Done(output) => return Poll::Ready(output),
                Progress::Paused(pause) => pause,
            };
            let clock = wait.clock();
            self.running = self.running.take().filter(|sleep| sleep.pause == pause).or_else(|| {
                let from = clock.now();
                let duration = pause.sleep_duration(from, self.slept);
                Some(Sleep { pause, from, duration, timer: Timer::start(duration.finite()?) })
            });
            let Some(Sleep { from, duration, timer, .. }) = &mut self.running else {
                return Poll::Pending;
            };
            ready!(timer.poll(cx));
            // The first waiter advances a simulated clock. Another does so only if the clock has
            // not moved during its sleep.
            if matches!(pause, Pause::ForTokens(_)) || clock.now() == *from {
                clock.skip_to(from.after(*duration));
            }
            self.slept = self.slept.saturating_add(*duration);
            self.running = None;
        }
    }
}

#[derive(Debug)]
enum Timer {
    /// Boxed, so that a future that never sleeps stays small.
    #[cfg(feature = "tokio")]
    Tokio(Pin<Box<tokio::time::Sleep>>),
    Portable(Delay),
}

impl Timer {
    fn start(duration: Duration) -> Self {
        #[cfg(feature = "tokio")]
        if tokio::runtime::Handle::try_current().is_ok() {
            return Self::Tokio(Box::pin(tokio::time::sleep(duration)));
        }
        Self::Portable(Delay::new(duration))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self {
            #[cfg(feature = "tokio")]
            // `TaskBudget` has applied the budget already.
            Self::Tokio(sleep) => Pin::new(&mut tokio::task::unconstrained(sleep)).poll(cx),
            Self::Portable(delay) => Pin::new(delay).poll(cx),
        }
    }
}
