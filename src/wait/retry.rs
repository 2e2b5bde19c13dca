//! Waiting without a reservation: once a waiter is first, it repeats an attempt until that
//! succeeds.
//!
//! An attempt runs outside the queue's lock, so it may wake waiters itself. A wake-up that comes
//! while it runs is not lost: the waiter tries again at once.

use std::task::Waker;

use super::waiter::{TimedOut, Waiter};
use super::{Pause, Progress, Wait};
use crate::clock::Clock;
use crate::units::Nanos;

/// The result of one attempt.
pub(crate) enum Attempt<T> {
    /// The wait is over, with a grant or a denial.
    Done(T),
    /// Try again after this long, or sooner if woken. With [`Nanos::NEVER`], only if woken.
    RetryAfter(Nanos),
}

impl Waiter<'_> {
    /// The pause after an attempt that failed, which ends by the deadline.
    fn pause_for(&self, wait: Nanos) -> Result<Pause, TimedOut> {
        let now = self.clock.now();
        let pause = match wait {
            _ if now >= self.deadline => return Err(TimedOut),
            Nanos::NEVER => Pause::ForOthers(self.deadline),
            wait => Pause::ForTokens(now.after(wait).min(self.deadline)),
        };
        self.lock(|queue, ticket| queue.set_due(ticket, pause.until()));
        Ok(pause)
    }
}

/// A wait whose attempts are synchronous calls. Each receives the remaining timeout.
pub(crate) struct Retry<'a, F> {
    pub waiter: Waiter<'a>,
    pub attempt: F,
}

impl<T, F: FnMut(Nanos) -> Attempt<T>> Wait for Retry<'_, F> {
    type Output = Result<T, TimedOut>;

    fn advance(&mut self, waker: &Waker) -> Progress<Self::Output> {
        match (WaitUntilFirst { waiter: &self.waiter, pause: None }).advance(waker) {
            Progress::Done(Ok(())) => {}
            Progress::Done(Err(TimedOut)) => return Progress::Done(Err(TimedOut)),
            Progress::Paused(pause) => return Progress::Paused(pause),
        }
        match (self.attempt)(self.waiter.timeout()) {
            Attempt::Done(output) => Progress::Done(Ok(output)),
            Attempt::RetryAfter(wait) => match self.waiter.pause_for(wait) {
                Ok(pause) => Progress::Paused(pause),
                Err(TimedOut) => Progress::Done(Err(TimedOut)),
            },
        }
    }

    fn clock(&self) -> &dyn Clock {
        self.waiter.clock
    }
}

impl Waiter<'_> {
    /// As [`Retry`], for async attempts. One is made only when the previous one's wait has elapsed
    /// or the waiter is woken.
    pub async fn retry<T, F: Future<Output = Attempt<T>>>(
        &self,
        mut attempt: impl FnMut(Nanos) -> F,
    ) -> Result<T, TimedOut> {
        let mut pause = None;
        loop {
            super::sleep::sleep_on(&mut WaitUntilFirst { waiter: self, pause }).await?;
            match self.keep_active(attempt(self.timeout())).await {
                Attempt::Done(output) => return Ok(output),
                Attempt::RetryAfter(wait) => pause = Some(self.pause_for(wait)?),
            }
        }
    }

    /// Awaits `work`, and registers each poll so that the waiter is not skipped as stalled.
    pub async fn keep_active<F: Future>(&self, work: F) -> F::Output {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|cx| {
            self.lock(|queue, ticket| queue.register_waker(ticket, cx.waker()));
            work.as_mut().poll(cx)
        })
        .await
    }
}

/// Waits until the waiter is first, and then until it is woken or `pause` is over.
struct WaitUntilFirst<'a> {
    waiter: &'a Waiter<'a>,
    pause: Option<Pause>,
}

impl Wait for WaitUntilFirst<'_> {
    type Output = Result<(), TimedOut>;

    fn advance(&mut self, waker: &Waker) -> Progress<Self::Output> {
        self.waiter.when_first(waker, |queue, ticket| {
            let (is_woken, now) = (queue.take_wakeup(ticket), self.waiter.clock.now());
            match self.pause {
                Some(pause) if !is_woken && now < pause.until() => Progress::Paused(pause),
                _ => {
                    queue.set_due(ticket, now);
                    Progress::Done(())
                }
            }
        })
    }

    fn clock(&self) -> &dyn Clock {
        self.waiter.clock
    }
}
