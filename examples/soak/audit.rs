//! Checks a log of grants against the limit, with no knowledge of the limiter's state.

use std::ops::Range;

use tidegate::AnyPolicy;

/// Tokens that were granted, or refunded if negative, at some time from `start` to `end`.
#[derive(Clone, Copy, Debug)]
struct Event {
    start: u64,
    end: u64,
    tokens: i64,
}

pub struct Audit {
    policy: AnyPolicy,
    /// When the run began.
    began: u64,
    events: Vec<Event>,
    /// The net of the events that are no longer kept.
    earlier: i64,
}

impl Audit {
    pub fn new(policy: AnyPolicy) -> Self {
        Self { policy, began: crate::now(), events: Vec::new(), earlier: 0 }
    }

    pub fn log(&mut self, Range { start, end }: Range<u64>, tokens: i64) {
        self.events.push(Event { start, end, tokens });
    }

    /// The most that may be admitted from `start` to `end`.
    fn allowed(&self, start: u64, end: u64) -> f64 {
        const RESOLUTION: f64 = 1e-3;
        let (rate, limit) = (self.policy.rate(), self.policy.limit() as f64);
        let period = rate.period().as_nanos() as u64;
        match self.policy {
            AnyPolicy::FixedWindow(_) => limit * (1 + end / period - start / period) as f64,
            AnyPolicy::SlidingWindow(_) => limit * (1 + (end - start) / period) as f64,
            _ => limit + rate.amount() as f64 * (end - start) as f64 / period as f64 + RESOLUTION,
        }
    }

    /// The largest share of its allowance that any interval ending by `settled` used, the run so
    /// far included. Events that ended before `keep_from` are then dropped.
    pub fn check(&mut self, settled: u64, keep_from: u64) -> f64 {
        // A grant counts if it is surely inside an interval, and a refund if it may be.
        let counts_by = |event: &Event| if event.tokens > 0 { event.end } else { event.start };
        let counts_from = |event: &Event| if event.tokens > 0 { event.start } else { event.end };
        self.events.sort_unstable_by_key(|event| (counts_by(event), event.tokens));
        let starts = self
            .events
            .iter()
            .filter(|event| event.start >= keep_from)
            .map(|event| (event.start, 0));
        let mut worst = 0.0f64;
        for (start, mut net) in starts.chain([(self.began, self.earlier)]) {
            for event in self
                .events
                .iter()
                .filter(|event| counts_from(event) >= start && counts_by(event) <= settled)
            {
                net += event.tokens;
                worst = worst.max(net as f64 / self.allowed(start, counts_by(event).max(start)));
            }
        }
        self.earlier += self
            .events
            .extract_if(.., |event| event.end < keep_from)
            .map(|event| event.tokens)
            .sum::<i64>();
        worst
    }
}
