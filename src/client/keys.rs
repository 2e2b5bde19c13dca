//! Each key's state and wait queues, in bounded memory.

use std::collections::HashMap;
use std::sync::Mutex;

use super::headers::PartitionId;
use super::state::{KeyState, KeyStatus};
use crate::clock::{Clock, DefaultClock};
use crate::sync::lock;
use crate::units::{KeyHash, Timestamp};
use crate::wait::queues::WaitQueues;

pub(super) const MAX_KEYS: usize = 10_000;

pub(super) struct Keys {
    pub clock: DefaultClock,
    pub queues: WaitQueues,
    pub hasher: ahash::RandomState,
    /// A queue's lock may be held while this is acquired, but never the reverse.
    table: Mutex<Table>,
}

struct Table {
    entries: HashMap<KeyHash, Entry>,
    /// A logical clock for LRU eviction.
    access_count: u64,
    eviction_threshold: usize,
}

struct Entry {
    state: KeyState,
    last_access: u64,
}

impl Keys {
    pub fn new() -> Self {
        let table =
            Table { entries: HashMap::new(), access_count: 0, eviction_threshold: MAX_KEYS };
        Self {
            clock: DefaultClock::new(),
            queues: WaitQueues::new(),
            hasher: ahash::RandomState::new(),
            table: Mutex::new(table),
        }
    }

    pub fn hash_key(&self, key_bytes: &[u8]) -> KeyHash {
        KeyHash::from_key(key_bytes, &self.hasher)
    }

    /// Each partition has its own queue, so that an exhausted one does not block the others.
    pub fn get_queue_id(&self, key: KeyHash, partition: Option<PartitionId>) -> KeyHash {
        partition.map_or(key, |partition| KeyHash::from_key(&(key, partition), &self.hasher))
    }

    pub fn with_state<T>(
        &self,
        key: KeyHash,
        operation: impl FnOnce(&mut KeyState, Timestamp) -> T,
    ) -> T {
        let table = &mut *lock(&self.table);
        if table.entries.len() >= table.eviction_threshold && !table.entries.contains_key(&key) {
            table.evict_entries();
        }
        table.access_count += 1;
        let new_entry = || Entry { state: KeyState::new(), last_access: 0 };
        let entry = table.entries.entry(key).or_insert_with(new_entry);
        entry.last_access = table.access_count;
        operation(&mut entry.state, self.clock.now())
    }

    fn list_queue_ids(&self, key: KeyHash) -> impl Iterator<Item = KeyHash> {
        let table = lock(&self.table);
        let entry = table.entries.get(&key).into_iter();
        let mut partitions: Vec<_> = entry.flat_map(|e| e.state.iter_partitions()).collect();
        partitions.sort_unstable();
        partitions.dedup();
        partitions.into_iter().map(Some).chain([None]).map(move |id| self.get_queue_id(key, id))
    }

    /// Wakes the first waiter of each of the key's queues.
    pub fn wake_waiters(&self, key: KeyHash) {
        self.list_queue_ids(key).for_each(|queue_id| self.queues.wake_first(queue_id));
    }

    pub fn count_waiters(&self, key: KeyHash) -> usize {
        let count = |queue_id| self.queues.lock(queue_id, |queue| queue.ahead().waiters);
        self.list_queue_ids(key).map(count).sum()
    }

    pub fn get_status(&self, key: KeyHash) -> KeyStatus {
        let waiting = self.count_waiters(key);
        let table = lock(&self.table);
        let status = table.entries.get(&key).map(|entry| entry.state.get_status(self.clock.now()));
        KeyStatus { waiting, ..status.unwrap_or_default() }
    }
}

impl Table {
    /// Evicts the least recently used quarter of the keys, so that this pass is rare. A key with a
    /// request in flight or an open response is retained, and a pause persists as a block in the quotas.
    fn evict_entries(&mut self) {
        let mut accesses: Vec<_> = self.entries.values().map(|entry| entry.last_access).collect();
        let quarter = accesses.len() / 4;
        let min_retained = *accesses.select_nth_unstable(quarter).1;
        self.entries.retain(|_, Entry { state, last_access }| {
            *last_access >= min_retained
                || state.has_requests_in_flight()
                || !state.open_responses.is_empty()
        });
        self.eviction_threshold = MAX_KEYS.max(self.entries.len() + MAX_KEYS / 8);
    }
}
