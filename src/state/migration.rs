//! Moves one cell's usage to a new policy without blocking any caller.
//!
//! The usage is copied first, and the old head is then replaced by `MOVED`. If a caller gets in
//! between, that CAS fails, and the copy is discarded and made again. Callers use the new cell only
//! after seeing `MOVED`, so they find all of the usage there and never wait.

use super::cell::{Cell, MOVED};
use crate::algorithm::{Rule, State, Usage, erase};
use crate::clock::Clock;
use crate::sync::Ordering;
use crate::units::Timestamp;

/// Where usage is copied to. No caller reads it until the old head has moved.
pub(crate) trait Destination {
    /// Spends usage that was reported at `now`.
    fn import_usage(&self, usage: Usage, now: Timestamp);

    /// Notes that there was no usage at `now`, so that a reading from before then cannot earn the
    /// refill since then a second time.
    fn date_unused(&self, now: Timestamp) {
        self.import_usage(Usage { at: now, due: now, amount: 0, per_token: 1 }, now);
    }

    /// Discards all that was imported.
    fn discard(&self);
}

impl<R: Rule> Destination for (&R, Cell<'_>) {
    fn import_usage(&self, usage: Usage, now: Timestamp) {
        let (rule, cell) = self;
        let step = &mut |state: State, at| rule.import_usage(state, at, usage);
        cell.update(cell.load(), || rule.date(usage, now), || true, step);
    }

    fn discard(&self) {
        // Relaxed: the swap of the old head publishes whatever is copied next.
        self.1.head.store(0, Ordering::Relaxed);
        erase(self.1.ring);
    }
}

/// Imports what counts in `state` at `now`. Returns how much of that is dated `now` or later.
pub(crate) fn copy_usage(
    rule: &impl Rule,
    state: State,
    to: &impl Destination,
    now: Timestamp,
) -> u64 {
    let (mut recent, mut is_used) = (0, false);
    rule.usage(state, now, &mut |usage| {
        if usage.amount > 0 {
            to.import_usage(usage, now);
            is_used = true;
            recent += if usage.at >= now { usage.amount } else { 0 };
        }
    });
    if !is_used {
        to.date_unused(now);
    }
    recent
}

/// Returns without moving if the head is or becomes a marker.
pub(crate) fn migrate(rule: &impl Rule, cell: Cell, to: &impl Destination, clock: &impl Clock) {
    let mut head = cell.load();
    while let Some(state) = cell.state(head) {
        let now = clock.now();
        let recent = copy_usage(rule, state, to, now);
        match cell.replace(head, MOVED) {
            Ok(_) => return recount(rule, state, now, recent, to),
            Err(latest) if cell.state(latest).is_some() => to.discard(),
            // The key has lost its slot, and may be using the copy already.
            Err(_) => return,
        }
        head = cell.load();
    }
}

/// A cancel of old usage and a new grant can leave a head as it was, and change only its ring. That
/// grant must not expire when the cancelled usage would have, so it is counted again.
fn recount(rule: &impl Rule, state: State, now: Timestamp, mut copied: u64, to: &impl Destination) {
    if state.ring.is_empty() {
        return;
    }
    rule.usage(state, now, &mut |usage| {
        if usage.at >= now {
            let missed = usage.amount.saturating_sub(copied);
            copied = copied.saturating_sub(usage.amount);
            if missed > 0 {
                to.import_usage(Usage { amount: missed, ..usage }, now);
            }
        }
    });
}
