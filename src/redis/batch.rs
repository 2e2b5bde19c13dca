//! Batches concurrent requests into shared script calls. Each runtime has its own queue.
//!
//! A request that finds few calls in progress is sent by its own task. Others queue until a call
//! returns, they fill a batch or a timer fires, and a spawned task sends them. So no request depends
//! on another caller's future being polled.
//!
//! Each route has a bounded number of calls in progress, and its backlog is served round-robin by
//! key. So one key's flood waits in this process, and other keys overtake it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ::redis::Value;
use futures_util::future::{BoxFuture, join_all};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout};

use super::fair_queue::FairQueue;
use super::link::{Failure, Link};
use super::outage::Outage;
use super::request::{Reply, Request};
use super::runtime::{self, PerRuntime};
use super::wire::Replies;
use crate::sync::lock;

/// Requests queue once this many rounds are in progress. A cluster's requests are split among the
/// groups, so they start to queue sooner and are sent later.
const MAX_DIRECT_ROUNDS: usize = 3;
const MAX_DIRECT_CLUSTER_ROUNDS: usize = 1;
const CLUSTER_ROUND_SIZE: usize = 128;
/// Bounds how long one call blocks the server's other clients.
const MAX_BATCH_SIZE: usize = 32;
/// Bounds the server's backlog of one route's calls, which another key's request has to wait for.
const MAX_CALLS_PER_ROUTE: usize = 16;
/// The rounds in progress may never end, if their callers have stopped polling them.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(5);
/// How long the response to a call that has timed out is still awaited, to reconcile its requests.
const LATE_RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Batcher {
    pub link: Arc<Link>,
    queues: PerRuntime<Queue>,
}

struct Queue {
    link: Arc<Link>,
    runtime: Handle,
    state: Mutex<State>,
    /// Lets one batch at a time dispatch its responses.
    dispatch_lock: tokio::sync::Mutex<()>,
    /// The IDs of requests whose callers have been cancelled, until they are reconciled.
    cancelled_ids: watch::Sender<BTreeSet<u64>>,
}

#[derive(Default)]
struct State {
    last_request_id: u64,
    round_count: usize,
    /// Indexed by route, and grown on demand.
    routes: Vec<RouteQueue>,
    /// The requests in `routes`. It is 0 unless a round is in progress, whose end sends them.
    queued_count: usize,
    /// How many of them have arrived since the last round started.
    arrival_count: usize,
    /// When the latest timer sends whatever has queued.
    timer: Option<Instant>,
}

struct RouteQueue {
    requests: FairQueue<(Request, Responder)>,
    call_count: usize,
}

type Batch = Vec<(Request, Responder)>;

struct Responder {
    request_id: u64,
    sender: oneshot::Sender<Result<Request, Outage>>,
}

/// Calls that start together: one, or on a cluster one for each route. It is counted in
/// `round_count`, and its end sends whatever has queued.
struct Round(Arc<Queue>);

/// One of a route's `call_count`.
struct CallSlot {
    queue: Arc<Queue>,
    route_index: usize,
}

/// The caller's side of a request. If it is dropped early, the call goes on without it.
struct PendingResponse {
    queue: Arc<Queue>,
    request_id: u64,
    /// `None` once the response has been received.
    receiver: Option<oneshot::Receiver<Result<Request, Outage>>>,
    direct_call: Option<BoxFuture<'static, ()>>,
}

impl Batcher {
    pub fn new(link: Link) -> Self {
        Self { link: Arc::new(link), queues: PerRuntime::new() }
    }

    pub async fn send_request(&self, request: Request) -> Result<Reply, Outage> {
        runtime::enter(async {
            let queue = self.queues.get_or_init(|runtime| Queue {
                link: Arc::clone(&self.link),
                runtime: runtime.clone(),
                state: Mutex::default(),
                dispatch_lock: tokio::sync::Mutex::default(),
                cancelled_ids: watch::Sender::default(),
            });
            queue.submit(request).receive().await
        })
        .await
    }

    /// Waits until every request that has been cancelled so far is reconciled.
    pub async fn wait_for_cancelled(&self) -> Result<(), Outage> {
        for queue in self.queues.values() {
            let mut ids = queue.cancelled_ids.subscribe();
            let Some(last_id) = ids.borrow().last().copied() else { continue };
            let reconciled = async {
                _ = ids.wait_for(|ids| ids.first().is_none_or(|id| *id > last_id)).await;
            };
            // The queue's runtime may be idle.
            let read_progress = || queue.cancelled_ids.borrow().first().copied();
            let waiting = runtime::with_idle_timeout(self.link.timeout, read_progress, reconciled);
            runtime::enter(waiting).await?;
        }
        Ok(())
    }
}

impl Queue {
    fn submit(self: Arc<Self>, request: Request) -> PendingResponse {
        let (max_rounds, round_size) = if self.link.is_cluster() {
            (MAX_DIRECT_CLUSTER_ROUNDS, CLUSTER_ROUND_SIZE)
        } else {
            (MAX_DIRECT_ROUNDS, MAX_BATCH_SIZE)
        };
        let ((sender, receiver), mut state) = (oneshot::channel(), lock(&self.state));
        state.last_request_id += 1;
        let request_id = state.last_request_id;
        let (responder, mut direct_call) = (Responder { request_id, sender }, None);
        if state.round_count < max_rounds && state.queued_count == 0 {
            state.round_count += 1;
            drop(state);
            direct_call = Some(Round(Arc::clone(&self)).send_direct(request, responder));
        } else {
            let route_index = self.link.route_index(&request.key);
            if state.routes.len() <= route_index {
                let new = || RouteQueue { requests: FairQueue::new(MAX_BATCH_SIZE), call_count: 0 };
                state.routes.resize_with(route_index + 1, new);
            }
            state.routes[route_index].requests.push(request.key.hash, (request, responder));
            state.queued_count += 1;
            state.arrival_count += 1;
            match state.arrival_count {
                1 => self.start_timer(state),
                count if count >= round_size => self.send_queued(state),
                _ => drop(state),
            }
        }
        PendingResponse { queue: self, request_id, receiver: Some(receiver), direct_call }
    }

    fn send_queued(self: &Arc<Self>, mut guard: MutexGuard<State>) {
        if guard.queued_count == 0 {
            return;
        }
        let (state, mut calls) = (&mut *guard, Vec::new());
        state.arrival_count = 0;
        for (route_index, route) in state.routes.iter_mut().enumerate() {
            while route.call_count < MAX_CALLS_PER_ROUTE && !route.requests.is_empty() {
                let batch = route.requests.pop_batch();
                route.call_count += 1;
                state.queued_count -= batch.len();
                calls.push((CallSlot { queue: Arc::clone(self), route_index }, batch));
            }
        }
        let is_one_round = self.link.is_cluster() && !calls.is_empty();
        state.round_count += if is_one_round { 1 } else { calls.len() };
        drop(guard);
        if is_one_round {
            self.runtime.spawn(Round(Arc::clone(self)).send_to_cluster(calls));
        } else {
            for (slot, batch) in calls {
                self.runtime.spawn(Round(Arc::clone(self)).send_batch(slot, batch));
            }
        }
    }

    /// One timer at a time serves every batch that starts to queue before it fires.
    fn start_timer(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let now = Instant::now();
        if state.timer.is_none_or(|timer| timer <= now) {
            let (timer, queue) = (*state.timer.insert(now + MAX_BATCH_DELAY), Arc::clone(self));
            drop(state);
            self.runtime.spawn(async move {
                sleep_until(timer).await;
                queue.send_queued(lock(&queue.state));
            });
        }
    }

    /// Runs one call, without the requests that have been cancelled while they were queued.
    /// `before_dispatch` runs between the response and its dispatch. Returns its result.
    async fn call<T>(&self, batch: Batch, before_dispatch: impl Future<Output = T>) -> Option<T> {
        let mut requests = Vec::with_capacity(batch.len());
        let mut responders = Vec::with_capacity(batch.len());
        for (request, responder) in batch {
            if responder.sender.is_closed() {
                self.respond(responder, Ok(request));
            } else {
                requests.push(request);
                responders.push(responder);
            }
        }
        if requests.is_empty() {
            return None;
        }
        let result = self.link.call(&requests).await;
        let output = before_dispatch.await;
        match result {
            Ok(value) => self.dispatch_replies(&value, requests, responders),
            Err(Failure::Scattered) if requests.len() > 1 => {
                let calls = requests.into_iter().zip(responders).map(|one| self.call_alone(one));
                join_all(calls.collect::<Vec<_>>()).await;
            }
            Err(failure) => {
                let outage = failure.outage();
                self.reconcile_failure(failure, requests);
                responders.into_iter().for_each(|responder| self.respond(responder, Err(outage)));
            }
        }
        Some(output)
    }

    fn call_alone(&self, request: (Request, Responder)) -> BoxFuture<'_, Option<()>> {
        Box::pin(self.call(vec![request], async {}))
    }

    fn dispatch_replies(&self, value: &Value, requests: Vec<Request>, responders: Vec<Responder>) {
        let mut replies = Replies::new(value);
        for (mut request, responder) in requests.into_iter().zip(responders) {
            let result = replies.read_reply(&mut request).map(|()| request);
            self.respond(responder, result);
        }
    }

    /// Dropping a request reconciles it. After a timeout that waits for the late response.
    fn reconcile_failure(&self, failure: Failure, mut requests: Vec<Request>) {
        if let Failure::TimedOut(late_response) = failure {
            self.runtime.spawn(async move {
                if let Ok(Ok(value)) = timeout(LATE_RESPONSE_TIMEOUT, late_response).await {
                    let mut replies = Replies::new(&value);
                    requests.iter_mut().for_each(|request| _ = replies.read_reply(request));
                }
            });
        }
    }

    fn respond(&self, responder: Responder, result: Result<Request, Outage>) {
        if let Err(unclaimed) = responder.sender.send(result) {
            self.finish_cancelled(responder.request_id, unclaimed);
        }
    }

    fn finish_cancelled(&self, request_id: u64, unclaimed: Result<Request, Outage>) {
        drop(unclaimed);
        self.cancelled_ids.send_modify(|ids| _ = ids.remove(&request_id));
    }
}

impl Round {
    fn send_direct(self, request: Request, responder: Responder) -> BoxFuture<'static, ()> {
        Box::pin(async move { _ = self.0.call(vec![(request, responder)], async {}).await })
    }

    async fn send_batch(self, slot: CallSlot, batch: Batch) {
        let queue = Arc::clone(&self.0);
        // Callers who send again at once queue during the first yield, and their batch is written
        // during the second. Only then is the next batch dispatched. So the server works on one
        // batch while this process handles another, where they would otherwise alternate.
        let lock_dispatch = async { timeout(MAX_BATCH_DELAY, queue.dispatch_lock.lock()).await };
        let _guard = queue.call(batch, lock_dispatch).await;
        yield_now().await;
        drop((slot, self));
        yield_now().await;
    }

    async fn send_to_cluster(self, calls: Vec<(CallSlot, Batch)>) {
        let mut futures = Vec::with_capacity(calls.len());
        for (slot, batch) in calls {
            futures.push(async move {
                _ = slot.queue.call(batch, async {}).await;
                drop(slot)
            });
        }
        join_all(futures).await;
        // Callers who send again at once queue meanwhile, and go out together.
        yield_now().await;
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.round_count -= 1;
        self.0.send_queued(state);
    }
}

impl Drop for CallSlot {
    fn drop(&mut self) {
        let mut state = lock(&self.queue.state);
        let route = &mut state.routes[self.route_index];
        route.call_count -= 1;
        if route.call_count + 1 == MAX_CALLS_PER_ROUTE {
            self.queue.send_queued(state);
        }
    }
}

impl PendingResponse {
    async fn receive(mut self) -> Result<Reply, Outage> {
        if let Some(call) = &mut self.direct_call {
            call.await;
            self.direct_call = None;
        }
        let response = match &mut self.receiver {
            Some(receiver) => receiver.await.ok(),
            None => None,
        };
        self.receiver = None;
        // The sender is dropped if its runtime shuts down.
        response.ok_or(Outage::Disconnected)??.claim_reply().ok_or(Outage::Failed)
    }
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        let Some(mut receiver) = self.receiver.take() else { return };
        self.queue.cancelled_ids.send_modify(|ids| _ = ids.insert(self.request_id));
        // A response that is sent after this fails to send, and `respond` finishes the request.
        receiver.close();
        if let Ok(unclaimed) = receiver.try_recv() {
            self.queue.finish_cancelled(self.request_id, unclaimed);
        }
        if let Some(call) = self.direct_call.take() {
            self.queue.runtime.spawn(call);
        }
    }
}
