//! Streams.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::budget::Budget;
use super::transfer::Operation;
use crate::units::Tokens;
use crate::wait::TaskBudget;

pin_project_lite::pin_project! {
    /// A stream that delays each item until its cost is acquired.
    ///
    /// The cost can be 1, to limit items, or an item's length, to limit bytes. A cost above the
    /// limit is acquired in chunks. Under a limit that is exhausted and never refills, the stream
    /// stays pending until the policy changes; it never drops an item.
    ///
    #[doc = example!(async
        "use futures_util::{StreamExt, stream};",
        "let words = stream::iter([\"longer than the burst\", \"short\"]);",
        "let words = std::sync::Arc::new(limiter).throttle_stream(words, |word| word.len() as u64);",
        "assert_eq!(words.count().await, 2);"
    )]
    #[derive(Debug)]
    #[must_use = "streams do nothing unless polled"]
    pub struct ThrottledStream<S: Stream, F> {
        #[pin]
        stream: S,
        cost: F,
        budget: Budget,
        task_budget: TaskBudget,
        // An item that is waiting for tokens, and its cost.
        withheld: Option<(S::Item, Tokens)>,
    }
}

impl<S: Stream, F> ThrottledStream<S, F> {
    pub(super) fn new(stream: S, cost: F, budget: Budget) -> Self {
        Self { stream, cost, budget, task_budget: TaskBudget::default(), withheld: None }
    }
}

impl<S: Stream, F: FnMut(&S::Item) -> u64> Stream for ThrottledStream<S, F> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        this.task_budget.poll(cx, |cx| {
            let cost = if let Some((_, cost)) = this.withheld {
                *cost
            } else {
                let Some(item) = ready!(this.stream.poll_next(cx)) else {
                    return Poll::Ready(None);
                };
                let cost = Tokens((this.cost)(&item));
                if this.budget.try_spend(cost) {
                    return Poll::Ready(Some(item));
                }
                *this.withheld = Some((item, cost));
                cost
            };
            let spent =
                ready!(this.budget.poll_spend(Some(cx.waker()), Operation::StreamItem, cost));
            debug_assert_eq!(spent.ok(), Some(cost), "a stream waits on an exhausted limit");
            Poll::Ready(this.withheld.take().map(|(item, _)| item))
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((lower, upper), withheld) =
            (self.stream.size_hint(), usize::from(self.withheld.is_some()));
        (lower.saturating_add(withheld), upper.and_then(|upper| upper.checked_add(withheld)))
    }
}
