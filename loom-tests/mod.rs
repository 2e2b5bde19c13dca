//! Model checks of the shipped code: `cargo test --features loom`.
//!
//! A model is a [`race::Race`]: a few calls on two or three threads. loom runs it under every
//! schedule, with no bound on preemptions, and each outcome is compared with what the same calls
//! give one at a time. Times are in milliseconds.
//!
//! A model runs once for each of [`shim::Loads`]. Under plain loads loom skips some schedules,
//! so a thread that should meet stale values goes last, after the writes that it could miss.

mod call;
mod clock;
mod coverage;
mod explore;
mod models;
mod policies;
mod process;
mod race;
mod repeats;
pub(crate) mod shim;
mod subject;
