//! The baseline for the layer: the minimal service that limits by address with a `Keyed`.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::extract::ConnectInfo;
use axum::http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use tidegate::{Granted, Keyed};
use tower::Service;

/// `table` is an `Arc`, or a reference to a table that has been leaked so that a clone costs nothing.
#[derive(Clone)]
pub struct Plain<T, S> {
    pub table: T,
    pub has_headers: bool,
    pub inner: S,
}

pub struct PlainFuture<F> {
    response: Option<F>,
    report: Option<Granted>,
}

impl<T: Deref<Target = Keyed<IpAddr>>, S, B: Default> Service<Request<()>> for Plain<T, S>
where
    S: Service<Request<()>, Response = Response<B>, Future: Unpin>,
{
    type Response = Response<B>;
    type Error = S::Error;
    type Future = PlainFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<()>) -> Self::Future {
        let granted = match request.extensions().get() {
            Some(ConnectInfo(SocketAddr::V4(peer))) => {
                self.table.try_acquire(&IpAddr::V4(*peer.ip()), 1).ok()
            }
            _ => None,
        };
        let response = granted.map(|_| self.inner.call(request));
        PlainFuture { response, report: granted.filter(|_| self.has_headers) }
    }
}

impl<F: Future<Output = Result<Response<B>, E>> + Unpin, B: Default, E> Future for PlainFuture<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Some(response) = &mut self.response else {
            let mut denial = Response::default();
            *denial.status_mut() = StatusCode::TOO_MANY_REQUESTS;
            return Poll::Ready(Ok(denial));
        };
        let mut response = ready!(Pin::new(response).poll(cx))?;
        if let Some(granted) = self.report {
            let [left, reset] = &mut [(); 2].map(|()| core::fmt::NumBuffer::new());
            let (left, reset) = (
                granted.remaining().format_into(left),
                granted.full_after().as_secs().format_into(reset),
            );
            let state = ["\"default\";r=", left, ";t=", reset, ";a=", left, ";w=", reset].concat();
            let policy = const { HeaderValue::from_static("\"default\";q=1000000000;w=1") };
            let headers = response.headers_mut();
            headers
                .append(const { HeaderName::from_static("ratelimit") }, state.try_into().unwrap());
            headers.append(const { HeaderName::from_static("ratelimit-policy") }, policy);
        }
        Poll::Ready(Ok(response))
    }
}
