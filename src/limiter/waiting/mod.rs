//! Waiting for the tokens of one or more claims, on the queue and drivers of [`crate::wait`].

mod acquire;
mod claim_waiter;
pub(crate) mod future;
mod methods;

pub(crate) use claim_waiter::ClaimWaiter;
