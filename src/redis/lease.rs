//! Tokens that the server has counted in advance, for this process to spend without a round trip.

use std::iter;
use std::sync::Arc;

use super::keys::Key;
use super::outbox::Outbox;
use super::snapshot::Snapshot;
use crate::outcome::Status;
use crate::units::Tokens;

/// Dropping it refunds what is unspent, however it ends. The refund is sent before the key's next
/// request, by a flush, or by maintenance.
pub(super) struct Lease {
    pub key: Key,
    pub unspent: Tokens,
    /// The server's, in which the whole lease is spent.
    pub status: Status,
    pub receipt: Arc<Snapshot>,
    pub outbox: Arc<Outbox>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.unspent.is_zero() {
            let amounts = iter::repeat(self.unspent);
            self.outbox
                .change(self.key, |entry| entry.waiting.refund_grant(&self.receipt, amounts, true));
        }
    }
}
