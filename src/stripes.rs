//! One value for each thread, so that threads do not write each other's memory.

use std::sync::LazyLock;
use std::thread;

use crate::sync::{Counter, Ordering};

/// Threads beyond this many share stripes, which costs only speed.
static COUNT: LazyLock<usize> =
    LazyLock::new(|| (2 * thread::available_parallelism().map_or(1, usize::from)).max(8));

/// The calling thread's stripe. Threads take them in turn, so a runtime's workers differ.
#[inline]
pub(crate) fn local_index() -> usize {
    static NEXT: Counter = Counter::new(0);
    thread_local! {
        // Relaxed: any index is correct.
        static INDEX: usize = NEXT.fetch_add(1, Ordering::Relaxed) as usize % *COUNT;
    }
    INDEX.with(|index| *index)
}

#[derive(Debug)]
pub(crate) struct Stripes<T>(Box<[T]>);

impl<T: Default> Default for Stripes<T> {
    fn default() -> Self {
        Self((0..*COUNT).map(|_| T::default()).collect())
    }
}

impl<T> Stripes<T> {
    /// The calling thread's.
    #[inline]
    pub fn local(&self) -> &T {
        &self.0[local_index()]
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}
