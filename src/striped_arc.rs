//! A shared pointer that many threads can clone without writing the same memory.
//!
//! axum and hyper clone a service for each request, and the count of a plain `Arc` would then move
//! between cores twice a request. Here a thread clones a stripe of its own, and only the stripes
//! count towards the value. A pointer owns the stripes that were made from it, and none of them
//! points back, so the value is dropped with its last pointer.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use crate::stripes::{Stripes, local_index};

pub(crate) struct StripedArc<T> {
    stripe: Arc<Stripe<T>>,
    /// Made when another thread first clones this pointer.
    others: OnceLock<Stripes<OnceLock<Arc<Stripe<T>>>>>,
}

/// Its alignment puts the count of its `Arc` on a cache line of its own.
type Stripe<T> = CachePadded<Owned<T>>;

struct Owned<T> {
    index: usize,
    value: Arc<T>,
}

fn local_stripe<T>(value: Arc<T>) -> Arc<Stripe<T>> {
    Arc::new(CachePadded::new(Owned { index: local_index(), value }))
}

impl<T> StripedArc<T> {
    pub fn new(value: T) -> Self {
        Self { stripe: local_stripe(Arc::new(value)), others: OnceLock::new() }
    }

    /// A pointer to a changed copy.
    #[cfg(feature = "tower")]
    pub fn changed(&self, change: impl FnOnce(&mut T)) -> Self
    where
        T: Clone,
    {
        let mut value = T::clone(self);
        change(&mut value);
        Self::new(value)
    }
}

impl<T> Clone for StripedArc<T> {
    #[inline]
    fn clone(&self) -> Self {
        let stripe = if self.stripe.index == local_index() {
            &self.stripe
        } else {
            let others = self.others.get_or_init(Stripes::default);
            others.local().get_or_init(|| local_stripe(self.stripe.value.clone()))
        };
        Self { stripe: stripe.clone(), others: OnceLock::new() }
    }
}

impl<T> Deref for StripedArc<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.stripe.value
    }
}

impl<T: fmt::Debug> fmt::Debug for StripedArc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
