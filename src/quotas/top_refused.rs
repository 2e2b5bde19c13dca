//! The most denied keys, by the Space-Saving algorithm: a key that is not in a table replaces the
//! one with the lowest count, and continues from that count. So a key with more than one in
//! [`MAX_ENTRIES`] of all denials is always listed.
//!
//! Each thread counts in a table of its own, and a reader adds them up. A denial never waits: if its
//! table is in use, it takes another.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Mutex;

use crossbeam_utils::CachePadded;

use crate::stripes::Stripes;
use crate::sync::lock;
use crate::units::KeyHash;

const MAX_ENTRIES: usize = 256;
const MAX_KEY_BYTES: usize = 128;

/// A key, and how often it has been denied; see [`Quotas::top_refused`](crate::Quotas::top_refused).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RefusedKey {
    /// The key's first 128 bytes, with U+FFFD for any that are not UTF-8. A client chose them, so
    /// escape them on a page or in a log.
    pub key: String,
    /// Never too high. It leaves out denials from before the key last entered the table.
    pub refusals: u64,
}

#[derive(Default)]
pub(super) struct TopRefused(Stripes<CachePadded<Mutex<Entries>>>);

/// Column by column, so that each search runs through one small array.
#[derive(Default)]
struct Entries {
    keys: Vec<KeyHash>,
    counts: Vec<u64>,
    /// The count that each key started from, and its bytes.
    details: Vec<(u64, Vec<u8>)>,
}

impl TopRefused {
    /// The denial goes uncounted only if every table is in use, by more threads than there are cores.
    pub fn record(&self, key: KeyHash, key_bytes: &[u8]) {
        let mut stripes = [self.0.local()].into_iter().chain(self.0.iter());
        let Some(mut entries) = stripes.find_map(|stripe| stripe.try_lock().ok()) else { return };
        let Entries { keys, counts, details } = &mut *entries;
        let index = keys.iter().position(|known| *known == key).unwrap_or_else(|| {
            if keys.len() < MAX_ENTRIES {
                keys.push(key);
                counts.push(0);
                details.push((0, Vec::new()));
            }
            let lowest = (0..counts.len()).min_by_key(|index| counts[*index]).unwrap_or_default();
            let (initial_count, stored) = &mut details[lowest];
            (keys[lowest], *initial_count) = (key, counts[lowest]);
            key_bytes[..key_bytes.len().min(MAX_KEY_BYTES)].clone_into(stored);
            lowest
        });
        counts[index] += 1;
    }

    pub fn list(&self, max_keys: usize) -> Vec<RefusedKey> {
        let mut totals = HashMap::new();
        for stripe in self.0.iter() {
            let Entries { keys, counts, details } = &*lock(stripe);
            for ((key, count), (initial_count, key_bytes)) in keys.iter().zip(counts).zip(details) {
                let new =
                    || RefusedKey { key: String::from_utf8_lossy(key_bytes).into(), refusals: 0 };
                totals.entry(*key).or_insert_with(new).refusals += count - initial_count;
            }
        }
        let mut top: Vec<_> = totals.into_values().collect();
        top.sort_by_key(|refused| Reverse(refused.refusals));
        top.truncate(max_keys.min(MAX_ENTRIES));
        top
    }
}
