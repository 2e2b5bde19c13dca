//! An admitted request, until its real cost is known and it has ended.

use std::fmt;
use std::ops::Deref;
use std::sync::{Mutex, PoisonError};

use super::cost::Costs;
use super::memory::{Admission, Memory, Operation, PerLimit};
use crate::error::ConfigError;
use crate::name::LimitName;
use crate::outcome::{Denied, Granted, Status};
use crate::sync::lock;
use crate::units::{KeyHash, Tokens};

/// An admitted request. Dropping it releases its in-flight slot, and leaves its cost spent.
///
/// It is owned and `Send`, so it can go along with a streamed response. It dereferences to the
/// [`Granted`] of the limit that had the least remaining.
///
#[doc = quotas_example!(
    "let permit = quotas.try_acquire(\"acme\", [(\"tokens\", 800)]).await?;",
    "assert_eq!((permit.limit_name(), permit.remaining()), (Some(\"requests\"), 59));",
    "permit.settle(\"tokens\", 650)?;",
    "assert_eq!(quotas.usage(\"acme\").await.limits[1].remaining, 350);",
    "permit.cancel();",
    "assert_eq!(quotas.usage(\"acme\").await.limits[1].remaining, 1_000);"
)]
pub struct Permit {
    granted: Granted,
    key: KeyHash,
    /// `None` only until the request is granted.
    memory: Option<Memory>,
    admission: Mutex<Admission>,
    remote: Option<Box<dyn RemoteAdmission>>,
}

/// The part of a permit that concerns a server. Dropping it releases the request there.
pub(crate) trait RemoteAdmission: Send + Sync {
    /// The limits that the request was charged on, first those of its plan in their order.
    fn names(&self) -> PerLimit<LimitName>;

    /// As [`Permit::settle`], but it wakes nobody. `local` is what was charged in memory.
    fn settle(&self, local: &mut Admission, name: &str, cost: Tokens) -> Result<(), ConfigError>;

    /// Wakes the waiters of any other `Quotas` that `settle` has changed.
    fn wake_waiters(&self) {}

    /// The number of `Quotas` levels behind the permit that can deny a request.
    #[cfg(feature = "tower")]
    fn count_enforced_levels(&self) -> usize {
        1
    }
}

impl Permit {
    #[cfg(any(feature = "redis", feature = "tower"))]
    #[inline(always)]
    pub(crate) fn new(
        granted: Granted,
        key: KeyHash,
        memory: &Memory,
        admission: Admission,
        remote: Option<Box<dyn RemoteAdmission>>,
    ) -> Self {
        Self { granted, key, memory: Some(memory.clone()), admission: admission.into(), remote }
    }

    /// Decides a request in `memory`. The permit is filled in where it lies, since each copy of it
    /// would show. `observe` is told whether the request was granted.
    #[inline(always)]
    pub(super) fn request(
        memory: &Memory,
        key: KeyHash,
        request: (Costs, Operation),
        observe: impl FnOnce(bool),
    ) -> Result<Self, Denied> {
        let granted = Granted { status: Status::UNLIMITED };
        let mut permit =
            Self { granted, key, memory: None, admission: Mutex::default(), remote: None };
        let admission = permit.admission.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(denied) = memory.decide_in_place(key, request, admission, &mut permit.granted) {
            observe(false);
            return Err(denied);
        }
        observe(true);
        permit.memory = Some(memory.clone());
        Ok(permit)
    }

    fn memory(&self) -> &Memory {
        self.memory.as_ref().expect("the request was granted")
    }

    #[cfg(feature = "tower")]
    pub(crate) fn count_enforced_levels(&self) -> usize {
        self.remote.as_ref().map_or(1, |remote| remote.count_enforced_levels())
    }

    pub(super) fn names(&self) -> PerLimit<LimitName> {
        match &self.remote {
            Some(remote) => remote.names(),
            None => lock(&self.admission).names(),
        }
    }

    /// The name of the limit that the [`Granted`] describes, unless the plan has no limits.
    pub fn limit_name(&self) -> Option<&'static str> {
        self.names().get(self.index()).map(|name| name.as_str())
    }

    /// Makes this request's cost on one limit come to `cost`. It can be called again.
    ///
    /// More is charged now, whether or not it fits, and debt holds up the key's later requests. Less
    /// is refunded as far as it still counts: never out of another request's cost, and never into
    /// a later window. On Redis it is sent in the background, ahead of this process's next request
    /// for the key.
    ///
    /// # Errors
    ///
    /// If the key's plan has no limit of that name, and had none when the request was admitted.
    pub fn settle(&self, name: &str, cost: u64) -> Result<(), ConfigError> {
        self.settle_without_waking(name, Tokens(cost))?;
        self.wake_waiters();
        Ok(())
    }

    pub(super) fn settle_without_waking(
        &self,
        name: &str,
        cost: Tokens,
    ) -> Result<(), ConfigError> {
        self.adjust(&mut lock(&self.admission), name, cost)
    }

    pub(super) fn wake_waiters(&self) {
        self.memory().queues().wake_first(self.key);
        self.remote.iter().for_each(|remote| remote.wake_waiters());
    }

    fn adjust(
        &self,
        admission: &mut Admission,
        name: &str,
        cost: Tokens,
    ) -> Result<(), ConfigError> {
        if let Some(remote) = &self.remote {
            return remote.settle(admission, name, cost);
        }
        self.memory().settle(self.key, admission, name, cost)
    }

    /// Settles every limit at zero, and releases the in-flight slot.
    pub fn cancel(self) {
        self.settle_all(Tokens::ZERO);
    }

    /// As [`cancel`](Self::cancel) for a shared permit, such as a handler's `Arc<Permit>`. The request
    /// stays in flight until the permit is dropped.
    ///
    #[doc = quotas_example!(
        "let permit = std::sync::Arc::new(quotas.try_acquire(\"acme\", 60).await?);",
        "permit.refund();",
        "assert_eq!(quotas.peek(\"acme\", 0).await?.remaining(), 60);"
    )]
    pub fn refund(&self) {
        self.settle_all(Tokens::ZERO);
    }

    pub(crate) fn settle_all(&self, cost: Tokens) {
        let (names, mut admission) = (self.names(), lock(&self.admission));
        for name in names {
            self.adjust(&mut admission, name.as_str(), cost)
                .expect("the request was charged on this limit");
        }
        // Waking runs other people's code.
        drop(admission);
        self.wake_waiters();
    }
}

impl Deref for Permit {
    type Target = Granted;

    #[inline]
    fn deref(&self) -> &Granted {
        &self.granted
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.admission.get_mut().unwrap_or_else(PoisonError::into_inner).is_in_flight {
            // The server's slot is released first, since releasing this one wakes a waiter.
            drop(self.remote.take());
            self.memory().release(self.key);
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.granted).finish()
    }
}
