//! The interface between the simulation and a limiter, and its implementation for the shipped code.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tidegate::{AdaptiveGuard, AdaptiveLimiter, ManualClock, Priority};
use tokio::runtime::{Builder, EnterGuard, Runtime};

use super::Scenario;

/// Every waiter is polled this often, in place of its timer.
const TIMER_INTERVAL: f64 = 0.05;

/// Waiters register their timers here. It is never run, so no timer fires on real time.
static IDLE_RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub stream_index: usize,
    pub tenant: u64,
    pub priority: Priority,
    pub created_at: f64,
    pub denial_count: u32,
}

pub trait Gate {
    type Permit;

    fn set_time(&mut self, now: f64);
    fn submit(&mut self, request: Request);
    /// Returns a decided request, with a permit if it was admitted.
    fn take_decision(&mut self) -> Option<(Request, Option<Self::Permit>)>;
    fn release(&mut self, permit: Self::Permit, latency: f64);
}

type ReadyQueue = Arc<Mutex<VecDeque<u64>>>;

struct TaskWaker {
    task_id: u64,
    ready_queue: ReadyQueue,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.ready_queue.lock().unwrap().push_back(self.task_id);
    }
}

struct Task {
    request: Request,
    future: Pin<Box<dyn Future<Output = Option<AdaptiveGuard>>>>,
    waker: Waker,
}

/// An `AdaptiveLimiter` with default settings, and an executor for its futures.
pub struct AdaptiveGate {
    limiter: AdaptiveLimiter,
    clock: ManualClock,
    /// Whether requests call `acquire` and not `try_acquire`.
    is_waiting: bool,
    tasks: BTreeMap<u64, Task>,
    next_task_id: u64,
    ready_queue: ReadyQueue,
    next_timer_poll: f64,
    decided: Option<(Request, Option<AdaptiveGuard>)>,
    _runtime: EnterGuard<'static>,
}

impl AdaptiveGate {
    pub fn new(scenario: &Scenario) -> Self {
        let clock = ManualClock::new();
        let limiter = AdaptiveLimiter::with_clock(clock.clone());
        for stream in &scenario.streams {
            limiter.set_weight(&stream.tenants.start, stream.weight).unwrap();
        }
        Self {
            limiter,
            clock,
            is_waiting: true,
            tasks: BTreeMap::new(),
            next_task_id: 0,
            ready_queue: ReadyQueue::default(),
            next_timer_poll: 0.0,
            decided: None,
            _runtime: IDLE_RUNTIME.enter(),
        }
    }

    pub fn without_waiting(scenario: &Scenario) -> Self {
        Self { is_waiting: false, ..Self::new(scenario) }
    }

    fn poll_task(&mut self, task_id: u64, mut task: Task) {
        match task.future.as_mut().poll(&mut Context::from_waker(&task.waker)) {
            Poll::Ready(guard) => self.decided = Some((task.request, guard)),
            Poll::Pending => _ = self.tasks.insert(task_id, task),
        }
    }
}

impl Gate for AdaptiveGate {
    type Permit = AdaptiveGuard;

    fn set_time(&mut self, now: f64) {
        self.clock.set(Duration::from_nanos((now * 1e9) as u64));
        if now >= self.next_timer_poll {
            self.next_timer_poll = now + TIMER_INTERVAL;
            self.ready_queue.lock().unwrap().extend(self.tasks.keys());
        }
    }

    fn submit(&mut self, request: Request) {
        let Request { tenant, priority, .. } = request;
        if !self.is_waiting {
            self.decided = Some((request, self.limiter.try_acquire(&tenant, priority).ok()));
            return;
        }
        let (limiter, task_id) = (self.limiter.clone(), self.next_task_id);
        self.next_task_id += 1;
        let future = Box::pin(async move { limiter.acquire(&tenant, priority).await.ok() });
        let waker = Arc::new(TaskWaker { task_id, ready_queue: self.ready_queue.clone() }).into();
        self.poll_task(task_id, Task { request, future, waker });
    }

    fn take_decision(&mut self) -> Option<(Request, Option<AdaptiveGuard>)> {
        while self.decided.is_none() {
            let task_id = self.ready_queue.lock().unwrap().pop_front()?;
            if let Some(task) = self.tasks.remove(&task_id) {
                self.poll_task(task_id, task);
            }
        }
        self.decided.take()
    }

    fn release(&mut self, guard: AdaptiveGuard, _latency: f64) {
        drop(guard);
    }
}
