//! This process's in-flight requests for each key, as counts.
//!
//! The server keeps one count for each process, and adds 1 for each grant. Every request with a cap
//! carries an [`InFlightReport`], and a release that no request follows is reported by itself.
//! Reports are cumulative and numbered, so they may be repeated, reordered or lost. The server
//! subtracts the releases that it has not seen, and clamps its count to what the process can hold.
//! That corrects it after a lost response, a failover or a restart.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::keys::Key;
use crate::sync::lock;
use crate::units::KeyHash;

/// A third of the time after which the server discards a count that has not been reported again.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct InFlightReport {
    /// Never 0.
    pub serial: u64,
    pub released_total: u64,
    /// The permits that exist.
    pub held_count: u64,
    /// The other requests that the server may have granted, and whose responses have not arrived.
    pub pending_count: u64,
}

#[derive(Default)]
pub(super) struct InFlightTable(Mutex<Table>);

#[derive(Default)]
struct Table {
    entries: HashMap<KeyHash, Entry, ahash::RandomState>,
    last_serial: u64,
}

struct Entry {
    key: Key,
    released_total: u64,
    held_count: u64,
    pending_count: u64,
    /// The server is up to date once it has a report with this serial or a later one.
    required_serial: Option<u64>,
    /// Whether the server may have a count. An outage's short requests never reach it.
    is_reported: bool,
    /// Whether a task is about to report it.
    is_scheduled: bool,
    renewed_at: Instant,
}

impl Entry {
    fn create_report(&mut self, last_serial: &mut u64) -> InFlightReport {
        (*last_serial, self.is_reported) = (*last_serial + 1, true);
        let Self { released_total, held_count, pending_count, .. } = *self;
        InFlightReport { serial: *last_serial, released_total, held_count, pending_count }
    }

    fn confirm(&mut self, serial: u64) {
        self.required_serial.take_if(|required| *required <= serial);
    }

    fn needs_report(&self) -> bool {
        self.required_serial.is_some() && (self.is_reported || self.held_count > 0)
    }

    fn is_needed(&self) -> bool {
        self.held_count + self.pending_count > 0 || self.needs_report() || self.is_scheduled
    }
}

impl InFlightTable {
    /// Runs `update` on the key's entry, with the last serial. The entry is kept only if needed.
    fn update<T>(&self, key: Key, update: impl FnOnce(&mut Entry, &mut u64) -> T) -> T {
        let Table { entries, last_serial } = &mut *lock(&self.0);
        let entry = entries.entry(key.hash).or_insert_with(|| Entry {
            key,
            released_total: 0,
            held_count: 0,
            pending_count: 0,
            required_serial: None,
            is_reported: false,
            is_scheduled: false,
            renewed_at: Instant::now(),
        });
        let result = update(entry, last_serial);
        if !entry.is_needed() {
            entries.remove(&key.hash);
        }
        result
    }

    /// The report for a request that may be granted. `finish_request` must follow.
    pub fn start_request(&self, key: Key) -> InFlightReport {
        self.update(key, |entry, last_serial| {
            let report = entry.create_report(last_serial);
            entry.pending_count += 1;
            report
        })
    }

    /// `is_granted` is `None` if the server's decision is unknown, or it has made none.
    pub fn finish_request(&self, key: Key, report: InFlightReport, is_granted: Option<bool>) {
        self.update(key, |entry, last_serial| {
            entry.pending_count -= 1;
            entry.held_count += u64::from(is_granted == Some(true));
            match is_granted {
                Some(_) => entry.confirm(report.serial),
                None => entry.required_serial = Some(*last_serial + 1),
            }
        });
    }

    /// Counts a request that the fallback has granted.
    pub fn add_local_grant(&self, key: Key) {
        self.update(key, |entry, last_serial| {
            entry.held_count += 1;
            entry.required_serial = Some(*last_serial + 1);
        });
    }

    pub fn release(&self, key: Key) {
        self.update(key, |entry, last_serial| {
            entry.held_count -= 1;
            entry.released_total += 1;
            entry.required_serial = Some(*last_serial + 1);
        });
    }

    /// `None` if the server is up to date.
    pub fn create_report(&self, key: Key) -> Option<InFlightReport> {
        self.update(key, |entry, serial| entry.needs_report().then(|| entry.create_report(serial)))
    }

    pub fn confirm(&self, key: Key, report: InFlightReport) {
        self.update(key, |entry, _| entry.confirm(report.serial));
    }

    /// Returns whether the caller is to start a task that reports the key and then calls `unschedule`.
    pub fn try_schedule(&self, key: Key) -> bool {
        self.update(key, |entry, _| {
            entry.needs_report() && !std::mem::replace(&mut entry.is_scheduled, true)
        })
    }

    pub fn unschedule(&self, key: Key) {
        self.update(key, |entry, _| entry.is_scheduled = false);
    }

    /// The keys that need a report. With `renews_all` that is every key with a permit, and otherwise
    /// those whose renewal is due.
    pub fn collect_due_keys(&self, renews_all: bool) -> Vec<Key> {
        let (Table { entries, last_serial }, now) = (&mut *lock(&self.0), Instant::now());
        let due = entries.values_mut().filter_map(|entry| {
            if entry.held_count > 0 && (renews_all || now >= entry.renewed_at + RENEWAL_INTERVAL) {
                (entry.required_serial, entry.renewed_at) = (Some(*last_serial + 1), now);
            }
            entry.needs_report().then_some(entry.key)
        });
        due.collect()
    }
}
