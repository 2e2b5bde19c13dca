//! Rate-limited readers, writers and streams.

mod blocking;
mod budget;
#[cfg(feature = "tokio")]
mod stream;
#[cfg(feature = "tokio")]
mod tokio_io;
mod transfer;

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::hash::Hash;
use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker};

#[cfg(feature = "tokio")]
pub use stream::ThrottledStream;

use self::budget::Budget;
use self::transfer::Operation;
use crate::clock::Clock;
use crate::limiter::engine::DynLimiter;
use crate::limiter::{Keyed, Limiter};
use crate::state::Policy;
use crate::units::{KeyHash, Tokens};

/// A reader or writer that spends one token for each byte it moves.
///
/// It implements std's `Read` and `Write` and, with feature `tokio`, `AsyncRead` and `AsyncWrite`
/// (pin a `!Unpin` value with `Box::pin` first). Both directions use the same limit, which any
/// number of adapters can share. They wait in its queue, in order with every other waiter. Buffers
/// of any size work.
///
/// A limit that is exhausted and never refills gives an error of kind `QuotaExceeded`, unless a
/// reader is at the end of its input. Bytes that it has read beyond the limit stay buffered until
/// the limit allows them.
///
/// # Panics
///
/// If async I/O has to wait inside a tokio runtime that has no timer; see [`Limiter::acquire`].
///
/// ```
/// use std::{io, sync::Arc, time::Duration};
/// use tidegate::{Limiter, ManualClock, Rate, TokenBucket};
///
/// let policy = TokenBucket::new(Rate::per_second(1_000)).initial(0);
/// let bandwidth = Arc::new(Limiter::with_clock(policy, ManualClock::new())?);
/// let mut output = bandwidth.throttle(Vec::new());
/// io::copy(&mut &[7; 3_000][..], &mut output)?;
/// assert_eq!(bandwidth.now(), Duration::from_secs(3).into());
/// output.get_mut().pop();
/// assert_eq!(output.get_ref().len(), 2_999);
/// assert_eq!(output.into_inner()[0], 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Throttled<T> {
    inner: T,
    /// Each direction waits separately, since different tasks may drive them.
    reads: Budget,
    writes: Budget,
    /// Bytes that were read from `inner` and are waiting for tokens.
    withheld: VecDeque<u8>,
}

impl<T> Throttled<T> {
    fn new(inner: T, limiter: Arc<dyn DynLimiter>, key: KeyHash) -> Self {
        Self {
            inner,
            reads: Budget::new(limiter.clone(), key),
            writes: Budget::new(limiter, key),
            withheld: VecDeque::new(),
        }
    }

    /// Spends tokens for up to `max_len` withheld bytes, and returns how many may be delivered.
    fn poll_withheld(&mut self, waker: Option<&Waker>, max_len: usize) -> Poll<io::Result<usize>> {
        let cost = Tokens(self.withheld.len().min(max_len) as u64);
        self.reads.poll_spend(waker, Operation::Read, cost).map_ok(|spent| spent.0 as usize)
    }

    /// The reader or writer inside.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// The reader or writer inside. What passes through it directly is not limited.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// Removes the limit. Buffered bytes are lost: those of a cancelled async read, and those read
    /// beyond a limit that never refills.
    pub fn into_inner(self) -> T {
        self.inner
    }
}

impl<P: Policy, C: Clock + Send + Sync + 'static> Limiter<P, C> {
    /// Throttles a reader or writer to this limit, in bytes; see [`Throttled`] for an example.
    pub fn throttle<T>(self: &Arc<Self>, io: T) -> Throttled<T> {
        Throttled::new(io, self.clone(), KeyHash::NONE)
    }

    /// Throttles a stream to this limit, at `cost` for each item; see [`ThrottledStream`] for an
    /// example.
    #[cfg(feature = "tokio")]
    pub fn throttle_stream<S: futures_core::Stream, F: FnMut(&S::Item) -> u64>(
        self: &Arc<Self>,
        stream: S,
        cost: F,
    ) -> ThrottledStream<S, F> {
        ThrottledStream::new(stream, cost, Budget::new(self.clone(), KeyHash::NONE))
    }
}

impl<K: ?Sized + 'static, P: Policy, C: Clock + Send + Sync + 'static> Keyed<K, P, C> {
    /// See [`Limiter::throttle`].
    ///
    #[doc = example!(keyed "let users = std::sync::Arc::new(users);", "std::io::copy(&mut &b\"four\"[..], &mut users.throttle(\"alice\", Vec::new()))?;", "assert_eq!(users.available(\"alice\"), 6);")]
    pub fn throttle<Q: Hash + ?Sized, T>(self: &Arc<Self>, key: &Q, io: T) -> Throttled<T>
    where
        K: Borrow<Q>,
    {
        Throttled::new(io, self.clone(), self.hash(key))
    }

    /// See [`Limiter::throttle_stream`].
    ///
    #[doc = example!(async keyed "use futures_util::{StreamExt, stream};", "let events = std::sync::Arc::new(users).throttle_stream(\"alice\", stream::iter(0..20), |_| 1);", "assert_eq!(events.count().await, 20);")]
    #[cfg(feature = "tokio")]
    pub fn throttle_stream<Q: Hash + ?Sized, S: futures_core::Stream, F: FnMut(&S::Item) -> u64>(
        self: &Arc<Self>,
        key: &Q,
        stream: S,
        cost: F,
    ) -> ThrottledStream<S, F>
    where
        K: Borrow<Q>,
    {
        ThrottledStream::new(stream, cost, Budget::new(self.clone(), self.hash(key)))
    }
}
