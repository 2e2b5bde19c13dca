//! A store that can be replaced while calls are using it.

use std::sync::{Arc, OnceLock};

use crate::sync::Swap;

pub(crate) struct Versions<S> {
    current: Swap<Version<S>>,
}

/// A store, and the one that replaces it.
struct Version<S> {
    store: Arc<S>,
    /// Set before the first key moves, so a thread that acquires a `MOVED` head finds it.
    next: OnceLock<Arc<Self>>,
}

impl<S> Version<S> {
    fn new(store: Arc<S>) -> Arc<Self> {
        Arc::new(Self { store, next: OnceLock::new() })
    }
}

impl<S> Drop for Version<S> {
    /// A paused caller keeps every later version alive, too many to drop by recursion.
    fn drop(&mut self) {
        let mut next = self.next.take();
        while let Some(mut version) = next.and_then(Arc::into_inner) {
            next = version.next.take();
        }
    }
}

impl<S> Versions<S> {
    pub fn new(store: Arc<S>) -> Self {
        Self { current: Swap::new(Version::new(store)) }
    }

    pub fn current(&self) -> Arc<S> {
        Arc::clone(&self.current.load().store)
    }

    /// Links `successor` behind the current store, runs `migrate`, and then makes it current. The
    /// caller lets one replacement run at a time.
    pub fn replace(&self, successor: S, migrate: impl FnOnce(&Arc<S>)) {
        let old = self.current.load_full();
        let new = old.next.get_or_init(|| Version::new(Arc::new(successor)));
        migrate(&new.store);
        self.current.store(Arc::clone(new));
    }

    /// Tries `attempt` on the current store, and on its successors while it returns `None`. Its
    /// second argument is the store that was tried just before.
    #[inline(always)]
    pub fn with<T>(&self, mut attempt: impl FnMut(&Arc<S>, Option<&S>) -> Option<T>) -> T {
        let current = self.current.load();
        let (mut version, mut predecessor): (&Version<S>, _) = (&current, None);
        loop {
            if let Some(result) = attempt(&version.store, predecessor) {
                return result;
            }
            predecessor = Some(&*version.store);
            version = version.next.get().expect("a key moves only after its successor is set");
        }
    }
}
