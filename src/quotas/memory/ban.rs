//! Blocks and bans. The row is pinned for each write.

use super::plan::CompiledBan;
use super::row::{Block, Words, load, store};
use crate::outcome::Denied;
use crate::sync::{Ordering, fence};
use crate::units::{Nanos, Timestamp};

impl Words<'_> {
    /// A block that ends later stays as it is.
    pub fn block(&self, until: Timestamp) {
        // Release: as for every store to a row.
        self.blocked_until().fetch_max(Block::until(until).0, Ordering::Release);
    }

    /// `block` is as read before the violation was checked. Nothing happens if it is in force or has
    /// changed, so racing violations start one ban between them, and none after a reset.
    pub fn start_ban(&self, ban: CompiledBan, block: Block, now: Timestamp) {
        let escalation = self.escalation();
        let last = escalation.filter(|[_, until]| now.0 < load(until));
        let last = Nanos(last.map_or(0, |[last, _]| load(last)));
        let duration = last.saturating_add(last).clamp(ban.first, ban.max_duration);
        let until = now.after(duration);
        // Release: as for every store to a row. A failed CAS reads nothing that is used.
        let replace = || {
            let (success, failure) = (Ordering::Release, Ordering::Relaxed);
            self.blocked_until().compare_exchange(block.0, Block::until(until).0, success, failure)
        };
        if block.remaining(now).is_none()
            && replace().is_ok()
            && let Some([last, escalates_until]) = escalation
        {
            store(last, duration.0);
            store(escalates_until, until.after(ban.max_duration).0);
            // SeqCst: pairs with the fence in `clear_penalties`, so one of the two clears these.
            fence(Ordering::SeqCst);
            if self.load_block().is_cleared() {
                store(escalates_until, 0);
            }
        }
    }

    /// For how long a ban would be longer than a new key's.
    pub fn escalates_for(&self, now: Timestamp) -> Nanos {
        self.escalation().map_or(Nanos::ZERO, |[_, until]| Timestamp(load(until)).since(now))
    }

    /// A reset calls it last: a key that is unblocked while still exhausted would be banned again.
    pub fn clear_penalties(&self) {
        // Release: a request that reads the cleared block also sees the limits reset.
        self.blocked_until()
            .update(Ordering::Release, Ordering::Relaxed, |block| Block(block).clear().0);
        // SeqCst: see `start_ban`.
        fence(Ordering::SeqCst);
        self.escalation().into_iter().flatten().for_each(|word| store(word, 0));
    }

    /// The denial of a blocked key, given any denial `by_limits`.
    #[inline(always)]
    pub fn check_block(&self, by_limits: Option<Denied>, now: Timestamp) -> Option<Denied> {
        Some(self.deny_blocked(by_limits, self.blocked_for(now)?, now))
    }

    #[cold]
    fn deny_blocked(&self, by_limits: Option<Denied>, wait: Nanos, now: Timestamp) -> Denied {
        let first = self.plan.limits.first().map(|limit| self.status(limit, now));
        Denied::blocked(by_limits, first, wait)
    }
}
