//! For each key, the changes that the server has yet to confirm.
//!
//! A key's changes are sent one batch at a time. A batch is kept, with its serial, until it is
//! confirmed, so it is never lost, overtaken or applied twice.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tokio::sync::watch;

use super::changes::{Changes, Charge, Sequence};
use super::keys::Key;
use super::outage::Outage;
use crate::sync::lock;
use crate::units::KeyHash;

/// Its atomics are written under the lock, which orders the writes, so they are `Relaxed`.
pub(super) struct Outbox {
    entries: Mutex<HashMap<KeyHash, Entry, ahash::RandomState>>,
    /// Their number, so that most requests need no lock. A caller sees its own earlier changes.
    len: AtomicUsize,
    max_keys: usize,
    writer_id: u64,
    last_serial: AtomicU64,
    /// Whether a batch was discarded since the last flush, as its key holds foreign data.
    has_discarded: AtomicBool,
}

pub(super) struct Entry {
    key: Key,
    pub waiting: Changes,
    sent: Option<(Sequence, Arc<Changes>)>,
    confirmed_count: u64,
    /// Whether a task is waiting for capacity to send it.
    is_scheduled: bool,
    /// Publishes `confirmed_count` while a task is sending. To use or drop it wakes callers, which
    /// runs user code, so that is done outside the lock.
    progress: Option<watch::Sender<Progress>>,
}

pub(super) type Progress = Result<u64, Outage>;

/// What a caller has to see confirmed, for its own changes to have arrived.
pub(super) struct Delivery {
    pub progress: watch::Receiver<Progress>,
    pub batch_count: u64,
    /// Whether the caller is to start the task that sends them.
    pub needs_task: bool,
}

impl Entry {
    fn batch_count(&self) -> u64 {
        u64::from(self.sent.is_some()) + self.waiting.batch_count()
    }

    fn is_needed(&self) -> bool {
        self.batch_count() > 0 || self.progress.is_some()
    }

    /// Returns whether the caller is to schedule its delivery.
    pub fn try_schedule(&mut self) -> bool {
        let is_idle = self.progress.is_none() && self.batch_count() > 0;
        is_idle && !std::mem::replace(&mut self.is_scheduled, true)
    }

    /// `None` if there are no changes.
    pub fn start_delivery(&mut self) -> Option<Delivery> {
        let (pending_count, needs_task) = (self.batch_count(), self.progress.is_none());
        (pending_count > 0).then(|| {
            let confirmed_count = self.confirmed_count;
            let progress =
                self.progress.get_or_insert_with(|| watch::Sender::new(Ok(confirmed_count)));
            let batch_count = confirmed_count + pending_count;
            Delivery { progress: progress.subscribe(), batch_count, needs_task }
        })
    }
}

impl Outbox {
    pub fn new(max_keys: usize, writer_id: u64) -> Self {
        let (entries, len, last_serial, has_discarded) = Default::default();
        Self { entries, len, max_keys, writer_id, last_serial, has_discarded }
    }

    pub fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    pub fn is_over_capacity(&self) -> bool {
        self.len.load(Relaxed) > self.max_keys
    }

    /// Runs `visit` on the key's entry, if it has one.
    pub fn visit<T>(&self, key: KeyHash, visit: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let mut entries = lock(&self.entries);
        let entry = entries.get_mut(&key)?;
        let result = visit(entry);
        if !entry.is_needed() {
            entries.remove(&key);
            self.len.store(entries.len(), Relaxed);
        }
        Some(result)
    }

    /// Makes a change, however many keys have changes.
    pub fn change<T>(&self, key: Key, change: impl FnOnce(&mut Entry) -> T) -> T {
        self.try_change(key, false, change).expect("only a bounded change can fail")
    }

    /// Makes a change, unless it `is_bounded`, the key is new and `max_keys` have changes.
    pub fn try_change<T>(
        &self,
        key: Key,
        is_bounded: bool,
        change: impl FnOnce(&mut Entry) -> T,
    ) -> Option<T> {
        let mut entries = lock(&self.entries);
        if is_bounded && entries.len() >= self.max_keys && !entries.contains_key(&key.hash) {
            return None;
        }
        let entry = entries.entry(key.hash).or_insert_with(|| Entry {
            key,
            waiting: Changes::default(),
            sent: None,
            confirmed_count: 0,
            is_scheduled: false,
            progress: None,
        });
        let result = change(entry);
        if !entry.is_needed() {
            entries.remove(&key.hash);
        }
        self.len.store(entries.len(), Relaxed);
        Some(result)
    }

    pub fn unschedule(&self, key: KeyHash) {
        self.visit(key, |entry| entry.is_scheduled = false);
    }

    /// The key's charges that the server has not confirmed.
    pub fn charges(&self, key: KeyHash) -> Vec<Charge> {
        let charges = |entry: &mut Entry| {
            let sent = entry.sent.iter().filter(|_| !entry.waiting.resets);
            sent.flat_map(|(_, sent)| &sent.charges)
                .chain(&entry.waiting.charges)
                .cloned()
                .collect()
        };
        self.visit(key, charges).unwrap_or_default()
    }

    /// Whether a plan for the key has yet to be confirmed.
    pub fn has_plan(&self, key: KeyHash) -> bool {
        let has_plan = |entry: &mut Entry| {
            entry.waiting.plan.is_some() || entry.sent.iter().any(|(_, sent)| sent.plan.is_some())
        };
        self.visit(key, has_plan) == Some(true)
    }

    /// Serials increase, and follow the Unix time in microseconds so that the server can expire them.
    fn next_serial(&self) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        let serial = now.max(self.last_serial.load(Relaxed) + 1);
        self.last_serial.store(serial, Relaxed);
        serial
    }

    /// The batch to send next, which `seal` sees first if it is new. With none, the task is over.
    pub fn next_batch(
        &self,
        key: KeyHash,
        seal: impl FnOnce(&mut Changes),
    ) -> Option<(Sequence, Arc<Changes>)> {
        let mut finished = None;
        let next = |entry: &mut Entry| {
            match &mut entry.sent {
                Some((sequence, _)) => sequence.is_resent = true,
                None if entry.waiting.batch_count() == 0 => finished = entry.progress.take(),
                None => {
                    let mut batch = entry.waiting.take_batch();
                    seal(&mut batch);
                    let (writer_id, serial) = (self.writer_id, self.next_serial());
                    let sequence = Sequence { writer_id, serial, is_resent: false };
                    entry.sent = Some((sequence, batch.into()));
                }
            }
            entry.sent.clone()
        };
        self.visit(key, next).flatten()
    }

    pub fn confirm(&self, key: KeyHash) {
        let confirm = |entry: &mut Entry| {
            (entry.sent, entry.confirmed_count) = (None, entry.confirmed_count + 1);
            Some((entry.progress.clone()?, entry.confirmed_count))
        };
        if let Some((progress, batch_count)) = self.visit(key, confirm).flatten() {
            progress.send_modify(|progress| *progress = Ok(batch_count));
        }
    }

    /// Ends the task, and keeps the changes for a later one. A batch for an unreadable key is
    /// discarded, since no retry would succeed.
    pub fn fail_delivery(&self, key: KeyHash, outage: Outage) {
        let fail = |entry: &mut Entry| {
            if outage == Outage::UnreadableKey {
                entry.sent = None;
                self.has_discarded.store(true, Relaxed);
            }
            entry.progress.take()
        };
        if let Some(progress) = self.visit(key, fail).flatten() {
            progress.send_modify(|progress| *progress = Err(outage));
        }
    }

    /// Fails if a batch was discarded since the last call.
    pub fn check_discarded(&self) -> Result<(), Outage> {
        let _entries = lock(&self.entries);
        if self.has_discarded.swap(false, Relaxed) { Err(Outage::UnreadableKey) } else { Ok(()) }
    }

    /// The keys that have changes.
    pub fn collect_keys(&self) -> Vec<Key> {
        lock(&self.entries).values().map(|entry| entry.key).collect()
    }

    /// Some key whose changes no task is sending.
    pub fn find_idle_key(&self) -> Option<Key> {
        lock(&self.entries).values().find(|entry| entry.progress.is_none()).map(|entry| entry.key)
    }

    /// If `max_keys` have changes, evicts each charge that `is_expired`.
    pub fn evict_charges(&self, is_expired: impl Fn(KeyHash, &Charge) -> bool) {
        let mut entries = lock(&self.entries);
        if entries.len() >= self.max_keys {
            entries.retain(|key, entry| {
                entry.waiting.charges.retain(|charge| !is_expired(*key, charge));
                entry.is_needed()
            });
            self.len.store(entries.len(), Relaxed);
        }
    }
}
