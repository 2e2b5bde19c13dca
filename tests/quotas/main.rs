//! Named limits for each customer, in memory. `tests/redis` runs the first six modules again on a
//! server, so they reach the quotas only through this file's helpers.

#[path = "../common/mod.rs"]
mod common;

mod blocks;
mod deciding;
mod edges;
mod plans;
mod raises;
mod settling;

mod floods;
mod pauses;
mod races;
#[cfg(feature = "tokio")]
mod waiting;

use futures_util::FutureExt;
use tidegate::{AnyPolicy, ManualClock, Plan, Quotas};

/// The random tests try every one of their seeds.
const SEED_STEP: usize = 1;

fn quotas(plan: Plan) -> (Quotas, ManualClock) {
    let clock = ManualClock::new();
    (Quotas::in_memory_with_clock(plan, 1_000, clock.clone()).unwrap(), clock)
}

fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

fn tokens(policy: AnyPolicy) -> Plan {
    Plan::new().limit("tokens", policy)
}

/// The result of a call that does not wait.
#[track_caller]
fn now<F: Future>(future: F) -> F::Output {
    future.now_or_never().expect("it is ready at once")
}

fn remaining(quotas: &Quotas, key: impl AsRef<[u8]>) -> Vec<u64> {
    now(quotas.usage(key)).into_iter().map(|limit| limit.remaining).collect()
}
