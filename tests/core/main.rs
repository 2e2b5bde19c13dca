//! One limit: the arithmetic of each policy, clocks, and threads.

#[path = "../common/mod.rs"]
mod common;

mod calendar;
mod changes;
mod clocks;
mod config;
mod examples;
mod hostile;
mod outcomes;
mod precision;
mod properties;
mod reservations;
mod sharded;
mod sliding;
mod threads;
mod vectors;
