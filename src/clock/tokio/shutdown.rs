//! Detects the shutdown of a tokio runtime.
//!
//! tokio has no hook for that, but it drops its tasks. So each watched runtime gets one idle task,
//! which all of its watches share, and which finishes when the last of them is gone.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::task::{Poll, Waker};
use std::time::Instant;

use tokio::runtime::{Handle, Id};

use crate::sync::lock;

/// Invariant: a runtime has an entry exactly while it has a task that will still notice its end.
static WATCHED: LazyLock<Mutex<HashMap<Id, Entry>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Entry {
    shutdown_time: Arc<OnceLock<Instant>>,
    watches: usize,
    task: Option<Waker>,
}

#[derive(Debug)]
pub(super) struct ShutdownWatch {
    runtime: Id,
    shutdown_time: Arc<OnceLock<Instant>>,
}

impl ShutdownWatch {
    pub fn new(handle: &Handle) -> Self {
        let (runtime, mut watched) = (handle.id(), lock(&WATCHED));
        let needs_task = !watched.contains_key(&runtime);
        let entry = watched.entry(runtime).or_default();
        entry.watches += 1;
        let shutdown_time = Arc::clone(&entry.shutdown_time);
        // A runtime that has shut down drops a new task immediately, and the drop takes this lock.
        drop(watched);
        if needs_task {
            let mut task = Task { runtime, is_finished: false };
            handle.spawn(poll_fn(move |cx| task.poll(cx.waker())));
        }
        Self { runtime, shutdown_time }
    }

    /// When the runtime ended, if it has.
    pub fn shutdown_time(&self) -> Option<Instant> {
        self.shutdown_time.get().copied()
    }
}

impl Drop for ShutdownWatch {
    fn drop(&mut self) {
        let mut watched = lock(&WATCHED);
        // The id of a runtime that has shut down may have been reused.
        let Some(entry) = watched.get_mut(&self.runtime).filter(|_| self.shutdown_time().is_none())
        else {
            return;
        };
        entry.watches -= 1;
        let task = entry.task.take_if(|_| entry.watches == 0);
        drop(watched);
        if let Some(task) = task {
            task.wake();
        }
    }
}

struct Task {
    runtime: Id,
    is_finished: bool,
}

impl Task {
    fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let mut watched = lock(&WATCHED);
        if let Some(entry) = watched.get_mut(&self.runtime).filter(|entry| entry.watches > 0) {
            entry.task = Some(waker.clone());
            return Poll::Pending;
        }
        watched.remove(&self.runtime);
        self.is_finished = true;
        Poll::Ready(())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let mut watched = lock(&WATCHED);
        if !self.is_finished
            && let Some(entry) = watched.remove(&self.runtime)
        {
            entry.shutdown_time.get_or_init(Instant::now);
        }
    }
}
