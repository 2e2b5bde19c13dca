//! The models, one file for each protocol.

mod adaptive;
mod change;
mod clock;
mod eviction;
mod in_flight;
mod keyed;
mod limiter;
mod mutation;
mod queue;
mod quotas;
mod recent;
mod refund;
mod sharded;
mod sliding;
mod spills;
mod tiers;

use super::call::Operation::*;
use super::policies::*;
use super::process::in_own_process;
use super::race::Guarantee::*;
use super::race::{History, Race};

const ALICE: usize = 0;
const BOB: usize = 1;
const CAROL: usize = 2;
const DAVE: usize = 3;

#[track_caller]
fn assert_grants(histories: &[History], expected: usize) {
    for history in histories {
        assert_eq!(history.grants(), expected, "{history:?}");
    }
}

/// Bounds what the second thread's call and the probe take between them.
#[track_caller]
fn assert_takes_at_most(race: Race, max_tokens: u64) {
    for history in race.histories() {
        let taken = history.threads[1][0].reply.count() + history.probed[0].count();
        assert!(taken <= max_tokens, "{history:?}");
    }
}

/// Absolute figures, which also catch a fault that the one-at-a-time orders share.
#[track_caller]
fn assert_ends(histories: &[History], grants: usize, left: u64) {
    for history in histories {
        assert_eq!((history.grants(), history.probed[0].count()), (grants, left), "{history:?}");
    }
}
