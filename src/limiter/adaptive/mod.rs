//! A concurrency limit that is derived from measured latency, with priorities and fair shares.
//!
//! `slots` is the atomic word that admits requests, and `samples` collects their latencies. Under
//! one mutex, `controller` turns each `window` of samples into a latency `profile` and a limit, and
//! `fair_queue` orders the waiters by the accounts in `flows`. `shared` connects them.

/// A doctest with an `AdaptiveLimiter` named `limiter`, in an async block.
macro_rules! adaptive_example {
    ($($line:literal),+) => {
        concat!(
            "```\n# #[allow(unused_imports)] use {std::time::Duration, tidegate::*};\n",
            "# futures_executor::block_on(async {\nlet limiter = AdaptiveLimiter::new();\n",
            $($line, "\n",)+
            "# Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();\n```"
        )
    };
}

mod controller;
mod fair_queue;
mod flows;
mod guard;
mod limiter;
mod priority;
mod profile;
mod samples;
pub(crate) mod shared;
mod slots;
mod statistics;
pub(crate) mod waiter;
mod window;

pub use guard::AdaptiveGuard;
pub use limiter::AdaptiveLimiter;
pub use priority::Priority;
