//! Where connections and tasks run. Requests use the caller's tokio runtime, if it has one. Changes
//! use a background runtime, since a program may run its own only now and then, or shut it down.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::runtime::{Builder, Handle, Id};
use tokio::sync::oneshot;

use super::outage::Outage;
use crate::sync::lock;

thread_local!(static IS_BACKGROUND_THREAD: Cell<bool> = const { Cell::new(false) });

/// `None` if the system will not start a thread.
fn background_runtime() -> Option<&'static Handle> {
    static RUNTIME: OnceLock<Option<Handle>> = OnceLock::new();
    let start = || {
        let runtime = Builder::new_current_thread().enable_all().build().ok()?;
        let handle = runtime.handle().clone();
        let run = move || {
            IS_BACKGROUND_THREAD.set(true);
            runtime.block_on(pending::<()>());
        };
        thread::Builder::new().name("tidegate-redis".into()).spawn(run).ok()?;
        Some(handle)
    };
    RUNTIME.get_or_init(start).as_ref()
}

/// Spawns `task` on the background runtime, or failing that on the caller's.
pub(super) fn spawn_background(task: impl Future<Output = ()> + Send + 'static) {
    if let Some(runtime) = background_runtime() {
        runtime.spawn(task);
    } else if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(task);
    }
}

/// Spawns `task` on the background runtime, and blocks this thread until it ends. The background
/// thread cannot wait for itself, so there it returns at once.
pub(super) fn run_blocking(task: impl Future<Output = ()> + Send + 'static) {
    let (sender, receiver) = mpsc::channel::<()>();
    spawn_background(async move {
        task.await;
        drop(sender);
    });
    if background_runtime().is_some() && !IS_BACKGROUND_THREAD.get() {
        // It returns once the sender is dropped.
        let _ = receiver.recv();
    }
}

/// Lets `work` use tokio's timers, sockets and `spawn` under any executor.
pub(super) async fn enter<T>(work: impl Future<Output = Result<T, Outage>>) -> Result<T, Outage> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        let _entered = match Handle::try_current() {
            Ok(_) => None,
            Err(_) => Some(background_runtime().ok_or(Outage::Disconnected)?.enter()),
        };
        work.as_mut().poll(cx)
    })
    .await
}

/// As [`with_idle_timeout`], for `work` that shows no progress.
pub(super) fn with_timeout<T>(
    timeout: Duration,
    work: impl Future<Output = T>,
) -> impl Future<Output = Result<T, Outage>> {
    with_idle_timeout(timeout, || (), work)
}

/// Fails once `read_progress` has returned the same value for `timeout`.
///
/// The time is counted in steps. A process that is too busy to read a response then loses one
/// step, and does not attribute its own delay to the server.
pub(super) async fn with_idle_timeout<T, P: PartialEq>(
    timeout: Duration,
    read_progress: impl Fn() -> P,
    work: impl Future<Output = T>,
) -> Result<T, Outage> {
    const STEP_COUNT: u32 = 5;
    let idle = async {
        let (mut last_progress, mut idle_steps) = (read_progress(), 0);
        while idle_steps < STEP_COUNT {
            tokio::time::sleep(timeout / STEP_COUNT).await;
            let progress = read_progress();
            idle_steps = if progress == last_progress { idle_steps + 1 } else { 0 };
            last_progress = progress;
        }
    };
    match select(pin!(work), pin!(idle)).await {
        Either::Left((result, _)) => Ok(result),
        Either::Right(_) => Err(Outage::TimedOut),
    }
}

/// One `T` for each runtime, dropped when that runtime shuts down. Sockets and tasks make progress
/// only while their own runtime runs, so no runtime may depend on another's.
pub(super) struct PerRuntime<T>(Arc<Slots<T>>);

type Slots<T> = Mutex<Vec<Slot<T>>>;

struct Slot<T> {
    runtime_id: Id,
    value: Arc<T>,
    /// Dropping it ends the task that holds the slot's `SlotGuard`.
    _sender: oneshot::Sender<()>,
}

/// Removes a slot when its runtime drops the task that holds this.
struct SlotGuard<T>(Weak<Slots<T>>, Id);

impl<T: Send + Sync + 'static> PerRuntime<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// The current runtime's value. Call it inside [`enter`] or a task.
    pub fn get_or_init(&self, init: impl FnOnce(&Handle) -> T) -> Arc<T> {
        let (runtime, mut slots) = (Handle::current(), lock(&self.0));
        let runtime_id = runtime.id();
        if let Some(slot) = slots.iter().find(|slot| slot.runtime_id == runtime_id) {
            return Arc::clone(&slot.value);
        }
        let (value, (_sender, receiver)) = (Arc::new(init(&runtime)), oneshot::channel());
        slots.push(Slot { runtime_id, value: Arc::clone(&value), _sender });
        // A runtime that is shutting down drops the guard inside `spawn`.
        drop(slots);
        let guard = SlotGuard(Arc::downgrade(&self.0), runtime_id);
        runtime.spawn(async move {
            let _ = receiver.await;
            drop(guard);
        });
        value
    }

    pub fn values(&self) -> Vec<Arc<T>> {
        lock(&self.0).iter().map(|slot| Arc::clone(&slot.value)).collect()
    }
}

impl<T> Drop for SlotGuard<T> {
    fn drop(&mut self) {
        if let Some(slots) = self.0.upgrade() {
            let removed = lock(&slots).extract_if(.., |slot| slot.runtime_id == self.1).next();
            // Outside the lock, since dropping a value can wake callers.
            drop(removed);
        }
    }
}
