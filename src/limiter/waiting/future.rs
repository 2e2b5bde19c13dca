//! The future of an async wait.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::acquire::Acquire;
use crate::limiter::Claim;
use crate::limiter::combined::Reservations;
use crate::outcome::{Granted, Outcome};
use crate::wait::queue::Caller;
use crate::wait::{TaskBudget, sleep_on};

pub(crate) async fn sleep(
    claims: &[Claim<'_>],
    max_wait: Duration,
    keep: Option<&mut Reservations>,
) -> Outcome {
    let mut acquire = Acquire::new(claims, max_wait.into(), Caller::Future);
    acquire.keep = keep;
    sleep_on(&mut acquire).await
}

/// Out of line and type-erased, so that it is compiled once for all limiters.
#[inline(never)]
pub(super) fn sleep_for_one(
    claim: Claim<'_>,
    max_wait: Duration,
) -> Pin<Box<dyn Future<Output = Outcome> + Send + '_>> {
    Box::pin(async move { sleep(&[claim], max_wait, None).await })
}

/// Runs `try_grant` if the task's budget allows, and counts a grant against that.
#[inline(always)]
pub(super) fn within_budget(
    budget: &mut TaskBudget,
    cx: &mut Context<'_>,
    try_grant: impl FnOnce() -> Option<Granted>,
) -> Poll<Option<Granted>> {
    let mut must_wait = false;
    let result = budget.poll(
        cx,
        #[inline(always)]
        |_| {
            let granted = try_grant();
            must_wait = granted.is_none();
            granted.map_or(Poll::Pending, Poll::Ready)
        },
    );
    if must_wait { Poll::Ready(None) } else { result.map(Some) }
}

/// Returns the grant from `try_grant`, or else the output of the future from `wait`. That future is
/// boxed, so that callers who never wait do not store a waiter's state.
///
/// It is not an `async fn`, so that its first poll is inlined, and costs what `try_acquire` does.
#[inline(always)]
pub(super) fn grant_or_wait<F: Future<Output = Outcome> + ?Sized>(
    try_grant: impl Fn(&mut TaskBudget, &mut Context<'_>) -> Poll<Option<Granted>>,
    wait: impl Fn() -> Pin<Box<F>>,
) -> impl Future<Output = Outcome> {
    GrantOrWait { try_grant, wait, budget: TaskBudget::default(), waiting: None }
}

struct GrantOrWait<P, W, F: ?Sized> {
    try_grant: P,
    wait: W,
    budget: TaskBudget,
    waiting: Option<Pin<Box<F>>>,
}

impl<P, W, F: ?Sized> Unpin for GrantOrWait<P, W, F> {}

impl<P, W, F> Future for GrantOrWait<P, W, F>
where
    P: Fn(&mut TaskBudget, &mut Context<'_>) -> Poll<Option<Granted>>,
    W: Fn() -> Pin<Box<F>>,
    F: Future<Output = Outcome> + ?Sized,
{
    type Output = Outcome;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let Self { try_grant, wait, budget, waiting } = self.get_mut();
        if waiting.is_none()
            && let Some(granted) = ready!(try_grant(budget, cx))
        {
            return Poll::Ready(Ok(granted));
        }
        waiting.get_or_insert_with(wait).as_mut().poll(cx)
    }
}
