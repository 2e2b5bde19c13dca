//! One reading of the default clock, shared by all the limiters in a call.

use super::{Clock, Private, Timestamp};

#[derive(Default)]
pub(crate) struct SharedReading(Option<Timestamp>);

impl SharedReading {
    /// The time on `clock`, or `None` if it is not the shared default clock.
    #[inline(always)]
    pub fn read(&mut self, clock: &impl Clock) -> Option<Timestamp> {
        if !clock.is_shared(Private) {
            return None;
        }
        let now = match self.0 {
            Some(now) => now,
            None => clock.now(),
        };
        self.0 = Some(now);
        Some(now)
    }
}
