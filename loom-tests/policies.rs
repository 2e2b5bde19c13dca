//! The policies of the models. Each allows `limit` in two seconds, so a bucket refills half of it a
//! second, fixed windows start at even seconds, and a sliding grant counts for three segments.

use std::time::Duration;

use crate::{AnyPolicy, FixedWindow, Funnel, LeakyBucket, Rate, SlidingWindow, TokenBucket};

pub type Algorithm = fn(u64) -> AnyPolicy;

pub const ALL_FIVE: [Algorithm; 5] = [token_bucket, leaky_bucket, funnel, fixed, sliding];
pub const BUCKETS: [Algorithm; 3] = [token_bucket, leaky_bucket, funnel];
/// One policy for each arithmetic, for models of the code around them.
pub const EACH_RULE: [Algorithm; 3] = [token_bucket, fixed, sliding];

fn rate(limit: u64) -> Rate {
    Rate::new(limit, Duration::from_secs(2))
}

pub fn token_bucket(limit: u64) -> AnyPolicy {
    TokenBucket::new(rate(limit)).into()
}

fn leaky_bucket(limit: u64) -> AnyPolicy {
    LeakyBucket::new(rate(limit)).into()
}

fn funnel(limit: u64) -> AnyPolicy {
    Funnel::new(rate(limit)).into()
}

pub fn fixed(limit: u64) -> AnyPolicy {
    FixedWindow::new(rate(limit)).into()
}

pub fn sliding(limit: u64) -> AnyPolicy {
    SlidingWindow::new(rate(limit)).segments(2).into()
}

/// Once a second from `first`, until all that was spent by then has been refilled.
pub fn until_recovered(first: u64) -> [u64; 4] {
    [0, 1_000, 2_000, 3_000].map(|later| first + later)
}
