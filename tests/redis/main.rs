//! Quotas on Redis, against servers that these tests start and stop.
//!
//! The tests call the operations from plain threads, except those that are about tokio's tasks.
#[path = "../common/mod.rs"]
mod common;
mod proxy;
mod server;
mod simulated;
mod support;

// The conformance suite, which `tests/quotas` runs in memory.
#[path = "../quotas/blocks.rs"]
mod blocks;
#[path = "../quotas/deciding.rs"]
mod deciding;
#[path = "../quotas/edges.rs"]
mod edges;
#[path = "../quotas/plans.rs"]
mod plans;
#[path = "../quotas/raises.rs"]
mod raises;
#[path = "../quotas/settling.rs"]
mod settling;

mod arithmetic;
mod cache;
mod calendar;
mod cluster;
mod config;
mod connections;
mod delivery;
mod failover;
mod faults;
mod format2;
mod keys;
#[cfg(feature = "tower")]
mod layer;
mod leases;
mod load;
mod migration;
mod outages;
mod rejections;
mod rollouts;
mod sharing;
#[cfg(feature = "redis-tls")]
mod tls;
mod waiting;
mod wakers;

// The conformance suite calls it `now`.
use futures_executor::{block_on, block_on as now};

use crate::simulated::quotas;
use crate::support::{plan, remaining, tokens};

/// The suite's random tests try a sample of their seeds, as each step is a round trip here.
const SEED_STEP: usize = 19;
