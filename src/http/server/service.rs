//! The service and its response future.
//!
//! A service that has been polled ready may have reserved capacity for its next request, as tower's
//! `ConcurrencyLimit` and `Buffer` do. A clone has not. So a request that is denied or has to wait
//! swaps the ready service for a clone, and after its wait polls that ready again.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use bytes::Bytes;
use http::{Request, Response};
use tower_service::Service;

use super::body::ResponseBody;
use super::decision::{Decision, Pending, ResponseActions};
use super::drain::{Drain, drain_request};
use super::settings::Settings;
use crate::striped_arc::StripedArc;

/// The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) settings: StripedArc<Settings>,
}

pin_project_lite::pin_project! {
    /// The response future of [`RateLimit`].
    pub struct ResponseFuture<S: Service<Request<B>>, B> {
        #[pin]
        stage: Stage<S::Future, S, B>,
    }
}

pin_project_lite::pin_project! {
    #[project = Projected]
    enum Stage<F, S, B> {
        Forwarded { #[pin] response: F, actions: ResponseActions },
        Denied { response: Box<Response<Bytes>>, drain: Option<Drain> },
        Waiting { waiting: Option<Box<Waiting<S, B>>> },
    }
}

/// A request that is waiting for its decision, and then for the inner service.
struct Waiting<S, B> {
    decision: Decision,
    inner: S,
    is_ready: bool,
    request: Request<B>,
}

impl<S: Service<Request<B>> + Clone, B: 'static> Stage<S::Future, S, B> {
    /// `inner` is ready, unless the decision is a denial.
    #[inline(never)]
    fn from_decision(decision: Decision, inner: &mut S, mut request: Request<B>) -> Self {
        let actions = match decision {
            Decision::Forward(actions) => actions,
            Decision::ForwardMarked(denied, retained) => {
                request.extensions_mut().insert(*denied);
                retained.into()
            }
            Decision::Deny(response) => {
                *inner = inner.clone();
                return Self::Denied { response, drain: drain_request(request) };
            }
            Decision::Wait(_) => {
                let inner = mem::replace(inner, inner.clone());
                return Self::Waiting {
                    waiting: Some(Box::new(Waiting { decision, inner, is_ready: true, request })),
                };
            }
        };
        if let Some(retained) = &actions.retained {
            retained.insert_extensions(request.extensions_mut());
        }
        Self::Forwarded { response: inner.call(request), actions }
    }

    #[inline(never)]
    fn poll_waiting(
        waiting: &mut Option<Box<Waiting<S, B>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self, S::Error>> {
        const ENDED: &str = "the stage changes when the wait ends";
        let Waiting { decision, inner, is_ready, request } = &mut **waiting.as_mut().expect(ENDED);
        if let Decision::Wait(pending) = decision {
            let Poll::Ready(waited) = Pending::as_mut(pending).poll(cx) else {
                if mem::take(is_ready) {
                    *inner = inner.clone();
                }
                return Poll::Pending;
            };
            *decision = Decision::from_wait_result(waited, (&*request).into());
        }
        if !*is_ready && !matches!(decision, Decision::Deny(_)) {
            ready!(inner.poll_ready(cx))?;
        }
        let Waiting { decision, mut inner, request, .. } = *waiting.take().expect(ENDED);
        Poll::Ready(Ok(Self::from_decision(decision, &mut inner, request)))
    }
}

impl<S, B, R> Service<Request<B>> for RateLimit<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    B: 'static,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, B>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let stage = match Decision::from_request(&self.settings, (&request).into()) {
            // The usual case, in which the request is not changed and so need not be copied.
            Decision::Forward(actions) if actions.retained.is_none() => {
                Stage::Forwarded { response: self.inner.call(request), actions }
            }
            decision => Stage::from_decision(decision, &mut self.inner, request),
        };
        ResponseFuture { stage }
    }
}

impl<S, B, R> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    B: 'static,
{
    type Output = Result<Response<ResponseBody<R>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut stage = self.project().stage;
        loop {
            match stage.as_mut().project() {
                Projected::Forwarded { response, actions } => {
                    let mut response = ready!(response.poll(cx))?;
                    let retained = actions.handle_head(response.status(), response.headers_mut());
                    return Poll::Ready(Ok(
                        response.map(|body| ResponseBody::inner(body, retained))
                    ));
                }
                Projected::Denied { response, drain } => {
                    if let Some(pending) = drain {
                        ready!(pending.as_mut().poll(cx));
                        *drain = None;
                    }
                    return Poll::Ready(Ok(mem::take(&mut **response).map(ResponseBody::own)));
                }
                Projected::Waiting { waiting } => {
                    let next = ready!(Stage::poll_waiting(waiting, cx))?;
                    stage.set(next);
                }
            }
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
