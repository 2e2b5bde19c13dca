//! A queue that serves keys round-robin, and each key's items in order.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::mem;

use crate::units::KeyHash;

pub(super) struct FairQueue<T> {
    batch_size: usize,
    /// The next batch, which spares a short queue the hashing. It is older than all of `backlog`.
    head: Vec<T>,
    backlog: HashMap<KeyHash, VecDeque<T>, ahash::RandomState>,
    /// Each key of `backlog` once, in the order in which they are served.
    keys: VecDeque<KeyHash>,
}

impl<T> FairQueue<T> {
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, head: Vec::new(), backlog: HashMap::default(), keys: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.head.is_empty() && self.keys.is_empty()
    }

    pub fn push(&mut self, key: KeyHash, item: T) {
        if self.keys.is_empty() && self.head.len() < self.batch_size {
            return self.head.push(item);
        }
        let items = self.backlog.entry(key).or_insert_with(|| {
            self.keys.push_back(key);
            VecDeque::with_capacity(1)
        });
        items.push_back(item);
    }

    /// Removes up to `batch_size` items.
    pub fn pop_batch(&mut self) -> Vec<T> {
        let mut batch = mem::take(&mut self.head);
        while batch.len() < self.batch_size
            && let Some(key) = self.keys.pop_front()
            && let Entry::Occupied(mut items) = self.backlog.entry(key)
        {
            batch.extend(items.get_mut().pop_front());
            if items.get().is_empty() {
                items.remove();
            } else {
                self.keys.push_back(key);
            }
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_is_served_round_robin_and_in_order_within_each_key() {
        let mut queue = FairQueue::new(3);
        for item in [10, 11, 12, 13, 14, 15, 16, 20, 21, 30] {
            queue.push(KeyHash(item / 10), item as u8);
        }
        let batches = [(); 4].map(|()| queue.pop_batch());
        assert_eq!(batches, [&[10, 11, 12][..], &[13, 20, 30], &[14, 21, 15], &[16]]);
        assert!(queue.is_empty());
    }
}
