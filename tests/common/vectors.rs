//! Verdicts recorded from Go's `x/time/rate` 0.3.0 and Python's `limits` 5.8.0.
//!
//! Steps within the promised resolution were left out, so every verdict must match.

use std::time::Duration;

use serde_json::Value;
use tidegate::{AnyPolicy, FixedWindow, Funnel, LeakyBucket, Rate, SlidingWindow, TokenBucket};

/// Calls on one limiter that is made at time zero.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub policy: AnyPolicy,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub at: Duration,
    pub cost: u64,
    pub allowed: bool,
}

/// Every scenario; a token bucket's comes once for each of the three bucket policies.
pub fn scenarios() -> Vec<Scenario> {
    let buckets = include_str!("../vectors/token_bucket.jsonl");
    let fixed = include_str!("../vectors/fixed_window.jsonl");
    let sliding = include_str!("../vectors/sliding_window.jsonl");
    [
        read(buckets, |rate, burst| TokenBucket::new(rate).burst(burst).into()),
        read(buckets, |rate, burst| LeakyBucket::new(rate).capacity(burst).into()),
        read(buckets, |rate, burst| Funnel::new(rate).capacity(burst).into()),
        read(fixed, |rate, _| FixedWindow::new(rate).into()),
        read(sliding, |rate, _| SlidingWindow::new(rate).into()),
    ]
    .concat()
}

fn read(lines: &str, policy: fn(Rate, u64) -> AnyPolicy) -> Vec<Scenario> {
    let scenario = |line| {
        let json: Value = serde_json::from_str(line).unwrap();
        let number = |field| json[field].as_u64().unwrap();
        let rate = Rate::new(number("amount"), Duration::from_nanos(number("period_ns")));
        let steps: Vec<(u64, u64, bool)> = serde_json::from_value(json["steps"].clone()).unwrap();
        let step = |(at, cost, allowed)| Step { at: Duration::from_nanos(at), cost, allowed };
        Scenario {
            policy: policy(rate, number("burst")),
            steps: steps.into_iter().map(step).collect(),
        }
    };
    lines.lines().map(scenario).collect()
}
