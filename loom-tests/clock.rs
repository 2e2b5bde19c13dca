//! A clock that gives each call the readings that its model specifies.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::shim::AtomicU64;
use crate::{Clock, Timestamp};

/// What the clock shows to one call, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Time {
    /// This, whatever other calls have seen.
    At(u64),
    /// Each reading by any thread is `step` after the one before.
    Running { from: u64, step: u64 },
}

loom::thread_local! {
    static CALL: (Cell<Time>, Cell<u64>) = (Cell::new(Time::At(0)), Cell::new(0));
}

#[derive(Clone, Debug)]
pub struct ScriptedClock {
    readings: Arc<AtomicU64>,
}

impl Default for ScriptedClock {
    fn default() -> Self {
        Self { readings: Arc::new(AtomicU64::new(0)) }
    }
}

impl Clock for ScriptedClock {
    fn now(&self) -> Timestamp {
        let millis = match CALL.with(|(time, _)| time.get()) {
            Time::At(millis) => millis,
            // AcqRel: as with real time, what came before one reading comes before later ones.
            Time::Running { from, step } => {
                from + step * self.readings.fetch_add(1, Ordering::AcqRel)
            }
        };
        CALL.with(|(_, last)| last.set(millis));
        Timestamp::from_nanos(millis * 1_000_000)
    }
}

/// Makes a call at `time`, and also returns the last reading that it took.
pub fn timed<T>(time: Time, call: impl FnOnce() -> T) -> (T, u64) {
    CALL.with(|(current, _)| current.set(time));
    (call(), CALL.with(|(_, last)| last.get()))
}
