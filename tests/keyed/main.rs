//! One limit for each key.

#[path = "../common/mod.rs"]
mod common;

mod attacks;
mod clocks;
mod full;
mod keys;
mod memory;
mod pauses;
mod properties;
mod tiers;
mod turnover;
#[cfg(feature = "tokio")]
mod waiters;
