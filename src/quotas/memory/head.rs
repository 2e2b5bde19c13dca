//! The head word of a row, which orders writers against eviction and migration.
//!
//! ```text
//! [ version: 17 | used: 1 | held: 1 | pins: 12 | in flight: 24 ]     below the table's owner count
//! ```
//!
//! A thread pins a row while it writes the row's other words. Each pin changes the version. An
//! eviction or a migration reads a head without pins, reads the row, and replaces that head by CAS.
//! So it succeeds only if nothing was written meanwhile, and no writer ever finds its row gone.

pub(super) const MASK: u64 = (1 << 55) - 1;
pub(super) const MAX_IN_FLIGHT: u64 = (1 << 24) - 1;
pub(super) const PIN: u64 = 1 << 24;
const PINS: u64 = HELD - PIN;
/// Set while the row is being migrated. It prevents eviction, and makes writers back off.
pub(super) const HELD: u64 = 1 << 36;
/// Always set in the table, where a head of zero is a slot that was never used.
const USED: u64 = 1 << 37;
const VERSION: u64 = 1 << 38;

/// The word of a new key's head. Its version comes from the row's serial, so a paused thread seldom
/// finds an equal head, and the table reuses free slots in turn.
pub(super) fn start(serial: u64) -> u64 {
    serial.wrapping_mul(VERSION) & MASK | USED
}

/// Each method reads only the bits of [`MASK`].
#[derive(Clone, Copy)]
pub(super) struct Head(pub u64);

impl Head {
    #[inline(always)]
    pub fn in_flight(self) -> u64 {
        self.0 & MAX_IN_FLIGHT
    }

    pub fn is_pinned(self) -> bool {
        self.0 & PINS != 0
    }

    #[inline(always)]
    pub fn is_evictable(self) -> bool {
        self.0 & (USED - 1) == 0
    }

    #[inline(always)]
    pub fn is_held(self) -> bool {
        self.0 & HELD != 0
    }

    /// The word with one more pin and `requests` more in flight, unless no pin is left.
    #[inline(always)]
    pub fn add_pin(self, requests: u64) -> Option<u64> {
        (self.0 & PINS != PINS).then_some(((self.0 & MASK) + VERSION + PIN + requests) & MASK)
    }
}
