//! The holder of a policy that can change.

use std::sync::{Arc, Mutex};

use super::early_refills::EarlyRefills;
use super::recent::{Recent, address_of};
use super::{ActivePolicy, Holder, Store, Versions};
use crate::algorithm::Epoch;
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::policy::AnyPolicy;
use crate::sync::{AtomicU64, Counter, Ordering, lock};

pub(crate) struct Changing<S> {
    versions: Versions<S>,
    /// The address of the current store, by which a thread tells that its [`Recent`] one still is.
    address: AtomicU64,
    recent: Recent,
    changes: Counter,
    epoch: Epoch,
    /// Its lock lets one change run at a time. Deciding never takes it.
    early_refills: Mutex<EarlyRefills>,
}

impl<S: Store> Changing<S> {
    /// Puts `policy` in force, keeping usage. On an error nothing changes.
    pub(crate) fn change(
        &self,
        policy: AnyPolicy,
        compile: impl Fn(Epoch) -> Result<S::Rule, ConfigError>,
        clock: &impl Clock,
    ) -> Result<(), ConfigError> {
        let mut early_refills = lock(&self.early_refills);
        let old = self.versions.current();
        let before = old.active();
        if policy == before.policy {
            return Ok(());
        }
        let since = clock.now();
        let (rule, account) =
            early_refills.compile_successor(&before.rule, compile, self.epoch, since)?;
        let active = ActivePolicy { rule, policy, version: before.version.next(), since };
        let successor = old.successor(active)?;
        *early_refills = account;
        self.versions.replace(successor, |new| {
            old.migrate(new, clock);
            // Relaxed: `replace` publishes it, so a thread that has seen the new store, or that this
            // call has returned, never uses the old one again. Until then the old one's `MOVED` head
            // redirects callers.
            self.address.store(address_of(new), Ordering::Relaxed);
        });
        // Release: a thread that sees this count finds the new policy.
        self.changes.fetch_add(1, Ordering::Release);
        Ok(())
    }
}

impl<S: Store> Holder for Changing<S> {
    type Store = S;

    fn new(store: S, epoch: Epoch) -> Self {
        let first = Arc::new(store);
        Self {
            address: AtomicU64::new(address_of(&first)),
            recent: Recent::new(),
            versions: Versions::new(first),
            changes: Counter::new(0),
            epoch,
            early_refills: Mutex::default(),
        }
    }

    #[cfg(feature = "tower")]
    fn changes(&self) -> u64 {
        // Acquire: see `change`.
        self.changes.load(Ordering::Acquire)
    }

    #[inline(always)]
    fn with<T>(&self, mut attempt: impl FnMut(&S, Option<&S>) -> Option<T>) -> T {
        if S::IS_SMALL
            && let Some(result) = self.recent.with(
                // Relaxed: see `change`.
                self.address.load(Ordering::Relaxed),
                #[inline(always)]
                |store| attempt(store, None),
            )
        {
            return result;
        }
        self.versions.with(
            #[inline(always)]
            |store, predecessor| {
                if S::IS_SMALL && predecessor.is_none() {
                    self.recent.missed(store);
                }
                attempt(store, predecessor)
            },
        )
    }
}

impl<S> std::fmt::Debug for Changing<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Changing").finish_non_exhaustive()
    }
}
