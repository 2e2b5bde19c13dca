//! Executors that run a task inside its waker, which must therefore find no lock held.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;

use tidegate::{Permit, Quotas};

use crate::block_on;
use crate::common::{millis, secs};
use crate::server::{Server, wait_until};
use crate::support::{daily_plan, open_quotas, strict_settings};

struct Task {
    quotas: Quotas,
    permit: Permit,
    runs: AtomicUsize,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.quotas.clear_plan("other");
        self.permit.settle("requests", 1).unwrap_err();
        self.runs.fetch_add(1, SeqCst);
    }
}

/// Runs `test` with a task that holds all of a key's tokens. A deadlock stays on a thread and a
/// runtime of its own.
fn with_task(test: impl FnOnce(&Task, &mut Context) + Send + 'static) {
    let (server, (done, is_done)) = (Server::start(), mpsc::channel());
    let quotas = open_quotas(strict_settings(server.url()), daily_plan(10));
    thread::spawn(move || {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _entered = runtime.enter();
        let permit = block_on(quotas.try_acquire("key", 10)).unwrap();
        let task = Arc::new(Task { quotas, permit, runs: 0.into() });
        test(&task, &mut Context::from_waker(&Waker::from(Arc::clone(&task))));
        done.send(()).unwrap();
    });
    assert_eq!(is_done.recv_timeout(secs(30)), Ok(()));
}

fn wakes_a_waiter(free_capacity: fn(&Task)) {
    with_task(move |task, context| {
        let mut waiter = pin!(task.quotas.acquire("key", 5));
        // Time for the round trips that come before it sleeps.
        for _ in 0..20 {
            assert!(waiter.as_mut().poll(context).is_pending());
            thread::sleep(millis(10));
        }
        free_capacity(task);
        block_on(waiter).unwrap();
    });
}

#[test]
fn settling_holds_no_lock_while_it_wakes() {
    wakes_a_waiter(|task| task.permit.settle("tokens", 5).unwrap());
}

#[test]
fn a_new_plan_holds_no_lock_while_it_wakes() {
    wakes_a_waiter(|task| task.quotas.set_plan("key", daily_plan(15)).unwrap());
    wakes_a_waiter(|task| task.quotas.set_default_plan(daily_plan(15)).unwrap());
}

#[test]
fn a_confirmed_change_holds_no_lock_while_it_wakes() {
    with_task(|task, context| {
        wait_until(|| {
            let mut reset = pin!(task.quotas.reset("key"));
            if reset.as_mut().poll(context).is_pending() {
                wait_until(|| task.runs.load(SeqCst) > 0);
            }
            task.runs.load(SeqCst) > 0
        });
    });
}
