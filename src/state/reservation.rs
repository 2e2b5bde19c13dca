//! Tokens that are spent ahead of their use, or that may have to be refunded.

use crate::algorithm::{Generation, Receipt, Scheduled, State};
use crate::outcome::Granted;
use crate::state::{ActivePolicy, Expiry};
use crate::units::{Nanos, PolicyVersion, Timestamp, Tokens};

/// Tokens that have been spent, and can be used from `due`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawReservation {
    pub granted: Granted,
    pub wait: Nanos,
    pub due: Timestamp,
    /// For how long after `due` using the tokens cannot crowd later grants, provided that nothing
    /// is refunded meanwhile.
    pub leeway: Nanos,
    pub version: PolicyVersion,
    /// Whether nobody is known to have reserved behind it. Only a queue can know, and only for as
    /// long as it holds the reservation.
    pub is_last: bool,
    pub is_on_window: bool,
    pub generation: Generation,
    pub receipt: Receipt,
}

impl RawReservation {
    /// What `active` has scheduled on `state` at `now`.
    #[inline(always)]
    pub fn new<R>(
        scheduled: Scheduled,
        active: &ActivePolicy<R>,
        state: State,
        now: Timestamp,
    ) -> Self {
        Self {
            granted: scheduled.granted,
            wait: scheduled.wait,
            due: now.after(scheduled.wait),
            leeway: scheduled.leeway,
            version: active.version,
            is_last: false,
            is_on_window: active.policy.is_window(),
            generation: state.generation,
            receipt: scheduled.receipt,
        }
    }

    pub fn cost(&self) -> Tokens {
        self.receipt.cost
    }

    pub fn expiry(&self) -> Expiry {
        Expiry::new(self.granted.status, self.is_on_window)
    }
}
