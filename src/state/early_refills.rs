//! Keeps repeated changes of algorithm from admitting more than the rate.
//!
//! A fixed window refills in full at each boundary, however briefly it was in force. So a limiter
//! that changes to one just before a boundary, and back just after, gets a whole period's refill
//! early. One such refill is no more than a window's usual double burst. This balance prevents a
//! second one: when a whole period has been refilled early, a boundary is skipped.
//!
//! A key with reservations is in debt, and a window clears that debt at the first boundary after it
//! is due. That is an early refill too, but it is per key, so this balance cannot track it. It also
//! happens only once: later windows keep the debt for a whole window after it is due.

use crate::algorithm::{Epoch, Rule};
use crate::error::ConfigError;
use crate::units::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct EarlyRefills {
    /// How many nanoseconds of refill fixed windows have granted early.
    ahead: i64,
    /// Whether the limiter has ever changed to a fixed window from another algorithm.
    has_changed_to_fixed: bool,
}

impl EarlyRefills {
    /// Compiles the rule that replaces `old` at `now`, and returns it with the new balance. Every
    /// rule of a limiter is compiled for its first `epoch`, so that migrated usage keeps its
    /// timestamps.
    pub fn compile_successor<R: Rule>(
        self,
        old: &R,
        compile: impl Fn(Epoch) -> Result<R, ConfigError>,
        epoch: Epoch,
        now: Timestamp,
    ) -> Result<(R, Self), ConfigError> {
        let epoch = Epoch { defers_debt: self.has_changed_to_fixed, ..epoch };
        let new = compile(epoch)?;
        Ok(match self.apply_change(old, &new, now) {
            (balance, true) => {
                (compile(Epoch { created: now, skips_boundary: true, ..epoch })?, balance)
            }
            (balance, false) => (new, balance),
        })
    }

    /// The balance after a change from `old` to `new` at `now`, and whether `new` has to skip its
    /// next boundary.
    fn apply_change(self, old: &impl Rule, new: &impl Rule, now: Timestamp) -> (Self, bool) {
        let into = |start: Timestamp| i128::from(now.0) - i128::from(start.0);
        let has_changed_to_fixed =
            self.has_changed_to_fixed || old.window(now).is_none() && new.window(now).is_some();
        let balance = |ahead: i128| Self {
            ahead: ahead.clamp(i64::MIN.into(), i64::MAX.into()) as i64,
            has_changed_to_fixed,
        };
        // The time since the old window's start has earned a refill that will no longer be granted.
        let ahead = i128::from(self.ahead) - old.window(now).map_or(0, |(start, _)| into(start));
        let Some((start, end)) = new.window(now) else { return (balance(ahead), false) };
        let (ahead, length) = (ahead + into(start), i128::from(end.since(start).0));
        match ahead >= length {
            // After a change of period, the balance can exceed what one skipped boundary offsets.
            // The excess is discarded.
            true => (balance((ahead - length).min(length - 1)), true),
            false => (balance(ahead.max(0)), false),
        }
    }
}
