//! Waiting, combined limits, live changes and the adapters.

#[path = "../common/mod.rs"]
mod common;

mod blocking;
mod changes;
mod combined;
mod executors;
mod io;

#[cfg(feature = "tokio")]
mod on_tokio;
