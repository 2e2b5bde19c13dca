//! The only file that names an atomic type, so that loom can check the shipped code.

pub(crate) use core::sync::atomic::Ordering;

#[cfg(all(test, feature = "loom"))]
pub(crate) use crate::loom_tests::shim::{
    AtomicU64, Lock, Map, Swap, fence, next_serial, spin, take_sample, yield_now, zeroed,
};
#[cfg(not(all(test, feature = "loom")))]
pub(crate) use native::*;

/// An atomic that is part of no protocol, such as a statistic, and so stays hidden from loom.
pub(crate) type Counter = core::sync::atomic::AtomicU64;

/// What this crate keeps behind a mutex is valid between any two statements, so poison is ignored.
#[cfg(feature = "std")]
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Starts to fetch the cache line of `word`, without waiting for it.
#[cfg(feature = "std")]
#[inline(always)]
pub(crate) fn prefetch(word: &AtomicU64) {
    prefetch_slice(core::slice::from_ref(word));
    // Relaxed: the value is unused. Tests leave it out, since loom would interleave it.
    #[cfg(not(any(test, all(target_arch = "x86_64", target_feature = "sse"))))]
    word.load(Ordering::Relaxed);
}

/// Starts to fetch the cache lines of `values`, where the target has an instruction for that.
#[cfg(feature = "std")]
#[inline(always)]
#[allow(unused_variables, reason = "other targets have nothing to do")]
pub(crate) fn prefetch_slice<T>(values: &[T]) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    for offset in (0..size_of_val(values)).step_by(64) {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        #[allow(unsafe_code, reason = "a batch on a large table takes half as long as with a load")]
        // SAFETY: the target has SSE, as checked above. The instruction is a hint that reads and
        // writes nothing, and the address is within a live slice anyway.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().cast::<i8>().wrapping_add(offset));
        }
    }
}

#[cfg(not(all(test, feature = "loom")))]
mod native {
    #[cfg(feature = "std")]
    use crate::units::KeyHash;
    pub(crate) use core::sync::atomic::AtomicU64;
    #[cfg(feature = "std")]
    pub(crate) use {arc_swap::ArcSwap as Swap, core::sync::atomic::fence, std::thread::yield_now};

    /// A mutex under which atomics are used while others wait for it, so that loom has to see it.
    #[cfg(feature = "std")]
    #[derive(Debug)]
    pub(crate) struct Lock<T>(std::sync::Mutex<T>);

    #[cfg(feature = "std")]
    impl<T> Lock<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(std::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> std::sync::MutexGuard<'_, T> {
            super::lock(&self.0)
        }
    }

    /// A concurrent map whose readers take no lock.
    #[cfg(feature = "std")]
    pub(crate) struct Map<V>(papaya::HashMap<KeyHash, V, ahash::RandomState>);

    #[cfg(feature = "std")]
    impl<V> Map<V> {
        pub(crate) fn new() -> Self {
            Self(papaya::HashMap::default())
        }

        #[inline(always)]
        pub(crate) fn get<T>(&self, key: KeyHash, read: impl FnOnce(&V) -> T) -> Option<T> {
            self.0.pin().get(&key).map(read)
        }

        /// `None` removes the key.
        pub(crate) fn set(&self, key: KeyHash, value: Option<V>) {
            match value {
                Some(value) => _ = self.0.pin().insert(key, value),
                None => _ = self.0.pin().remove(&key),
            }
        }
    }

    /// A number that is higher than any before it in the process.
    #[cfg(feature = "std")]
    pub(crate) fn next_serial() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        // Relaxed: it publishes nothing.
        NEXT.fetch_add(1, super::Ordering::Relaxed)
    }

    /// Returns `true` for one call in 127 on each thread. The interval is prime, so that a loop over
    /// several tables samples each of them.
    #[cfg(feature = "std")]
    #[inline(always)]
    pub(crate) fn take_sample() -> bool {
        thread_local!(static COUNTDOWN: core::cell::Cell<u8> = const { core::cell::Cell::new(0) });
        COUNTDOWN.with(|count| count.replace(count.get().checked_sub(1).unwrap_or(126))) == 0
    }

    /// Pauses for `rounds` spin-loop hints.
    #[cfg(feature = "std")]
    #[inline]
    pub(crate) fn spin(rounds: u32) {
        for _ in 0..rounds {
            core::hint::spin_loop();
        }
    }

    /// Zeroed words whose pages stay untouched until used, or `None` if memory is refused.
    #[cfg(feature = "std")]
    pub(crate) fn zeroed(len: usize) -> Option<Box<[AtomicU64]>> {
        bytemuck::try_zeroed_slice_box(len).ok()
    }
}
