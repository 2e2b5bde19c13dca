//! What `src/sync.rs` uses in place of the real atomics.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use loom::sync::atomic::AtomicU64 as Word;
pub(crate) use loom::sync::atomic::fence;
pub(crate) use loom::thread::yield_now;

use super::repeats::{self, Access};
use crate::units::KeyHash;

/// The most threads that a model can race.
const THREADS: usize = 3;

/// How a load reaches loom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loads {
    /// As a read-modify-write. loom skips schedules in which a thread loads an atomic and then
    /// writes it (loom#392), so only this covers every interleaving.
    ///
    /// Each thread does that on its own copy of the atomic, and a write changes all copies in one
    /// step. Otherwise loom would also try every order of two loads, which changes nothing.
    Writing,
    /// As it is, which covers the stale values that a weak memory ordering allows.
    Plain,
}

// All threads of a model run on the thread of its test, so these reach them and no other test.
thread_local! {
    pub(super) static LOADS: Cell<Loads> = const { Cell::new(Loads::Writing) };
    /// The position that a table's tag match returns for every key, whether or not it is correct.
    pub(crate) static MATCHED_POSITION: Cell<Option<usize>> = const { Cell::new(None) };
    /// Whether every update is sampled, or none.
    pub(super) static SAMPLES_UPDATES: Cell<bool> = const { Cell::new(false) };
    /// Breaks every CAS into a load and a store, to show that the models notice.
    pub(super) static TORN: Cell<bool> = const { Cell::new(false) };
}

loom::thread_local! {
    /// Which of the racing threads this is.
    pub(super) static THREAD: Cell<usize> = Cell::new(0);
}

/// Aligned, so that a table starts at the same atomic in every schedule.
#[derive(Debug)]
#[repr(align(32))]
pub struct AtomicU64 {
    name: usize,
    copies: Vec<Word>,
}

impl AtomicU64 {
    pub(crate) fn new(value: u64) -> Self {
        let copies = if LOADS.get() == Loads::Writing { THREADS } else { 1 };
        Self {
            name: repeats::name_atomic(),
            copies: (0..copies).map(|_| Word::new(value)).collect(),
        }
    }

    pub(crate) fn load(&self, order: Ordering) -> u64 {
        match LOADS.get() {
            Loads::Writing => {
                let thread = THREAD.with(Cell::get);
                let value = self.copies[thread].fetch_add(0, order);
                repeats::record_step(Access { thread, atomic: self.name, writes: false });
                value
            }
            Loads::Plain => self.copies[0].load(order),
        }
    }

    /// Applies `operation` to every copy, with no other thread running in between.
    fn write<T>(&self, operation: impl Fn(&Word) -> T) -> T {
        let result = operation(&self.copies[0]);
        loom::stop_exploring();
        self.copies[1..].iter().for_each(|copy| _ = operation(copy));
        loom::explore();
        repeats::record_step(Access {
            thread: THREAD.with(Cell::get),
            atomic: self.name,
            writes: true,
        });
        result
    }

    pub(crate) fn store(&self, value: u64, order: Ordering) {
        match LOADS.get() {
            // loom leaves a store unordered against a racing read-modify-write, so a writing
            // load could bring the old value back.
            Loads::Writing => _ = self.write(|word| word.swap(value, order)),
            Loads::Plain => self.copies[0].store(value, order),
        }
    }

    pub(crate) fn compare_exchange(
        &self,
        expected: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        if !TORN.get() {
            return self.write(|word| word.compare_exchange(expected, new, success, failure));
        }
        let found = self.load(failure);
        if found != expected {
            return Err(found);
        }
        self.write(|word| word.swap(new, success));
        Ok(found)
    }

    pub(crate) fn try_update(
        &self,
        success: Ordering,
        failure: Ordering,
        mut change: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        let mut found = self.load(failure);
        while let Some(new) = change(found) {
            match self.compare_exchange(found, new, success, failure) {
                Ok(_) => return Ok(found),
                Err(latest) => found = latest,
            }
        }
        Err(found)
    }

    pub(crate) fn update(
        &self,
        success: Ordering,
        failure: Ordering,
        mut change: impl FnMut(u64) -> u64,
    ) -> u64 {
        self.try_update(success, failure, |value| Some(change(value))).unwrap()
    }

    pub(crate) fn fetch_max(&self, value: u64, order: Ordering) -> u64 {
        self.write(|word| word.fetch_max(value, order))
    }

    pub(crate) fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.write(|word| word.fetch_add(value, order))
    }

    pub(crate) fn fetch_sub(&self, value: u64, order: Ordering) -> u64 {
        let before = self.write(|word| word.fetch_sub(value, order));
        if order == Ordering::SeqCst {
            // loom takes SeqCst accesses for AcqRel. The one such write is followed by a SeqCst load.
            fence(Ordering::SeqCst);
        }
        before
    }
}

/// Replaces `ArcSwap`, which loom cannot see: an atomic index into every value ever stored.
pub(crate) struct Swap<T> {
    current: AtomicU64,
    values: Mutex<Vec<Arc<T>>>,
}

impl<T> Swap<T> {
    pub(crate) fn new(value: Arc<T>) -> Self {
        Self { current: AtomicU64::new(0), values: Mutex::new(vec![value]) }
    }

    pub(crate) fn load(&self) -> Arc<T> {
        let index = self.current.load(Ordering::Acquire);
        Arc::clone(&self.values.lock().unwrap()[index as usize])
    }

    pub(crate) fn load_full(&self) -> Arc<T> {
        self.load()
    }

    pub(crate) fn store(&self, value: Arc<T>) {
        let index = {
            let mut values = self.values.lock().unwrap();
            values.push(value);
            values.len() - 1
        };
        self.current.store(index as u64, Ordering::Release);
    }
}

/// Replaces papaya's map, which loom cannot see: each write stores a changed copy.
pub(crate) struct Map<V>(Swap<BTreeMap<KeyHash, V>>);

impl<V: Clone> Map<V> {
    pub(crate) fn new() -> Self {
        Self(Swap::new(Arc::default()))
    }

    pub(crate) fn get<T>(&self, key: KeyHash, read: impl FnOnce(&V) -> T) -> Option<T> {
        self.0.load().get(&key).map(read)
    }

    pub(crate) fn set(&self, key: KeyHash, value: Option<V>) {
        let mut entries = BTreeMap::clone(&self.0.load());
        entries.remove(&key);
        entries.extend(value.map(|value| (key, value)));
        self.0.store(Arc::new(entries));
    }
}

/// Restarts with each schedule, so that a model repeats itself.
pub(crate) fn next_serial() -> u64 {
    repeats::name_atomic() as u64
}

pub(crate) fn take_sample() -> bool {
    SAMPLES_UPDATES.get()
}

#[derive(Debug)]
pub(crate) struct Lock<T>(loom::sync::Mutex<T>);

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        repeats::stop_watching();
        self.0.lock().unwrap()
    }
}

/// Does nothing: a yield would let loom assume that another thread runs first.
pub(crate) fn spin(_rounds: u32) {}

pub(crate) fn zeroed(len: usize) -> Option<Box<[AtomicU64]>> {
    Some((0..len).map(|_| AtomicU64::new(0)).collect())
}
