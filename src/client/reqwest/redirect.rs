//! Detects a redirect that reqwest follows within one middleware call, even to the same URL.
//!
//! reqwest retains a request's headers until the final response, in order to resend them after a
//! redirect. It drops `Content-Type` and `Content-Length` when a 301, 302 or 303 turns the request into
//! a GET, and then yields. So if one is dropped while the response is still pending, such a redirect was
//! followed. The body would not do: the connection retains it for as long as the server does not read it.
//! The tests in `tests/client/redirects.rs` verify this behaviour of reqwest.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::HeaderValue;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Request};

/// The default is attached to nothing, and detects nothing.
#[derive(Default)]
pub(super) struct RedirectDetector(Option<Weak<[u8]>>);

impl RedirectDetector {
    /// Tracks the request's `Content-Type`, or else adds a tracked `Content-Length`. A request with a
    /// streamed body is not tracked, since it is never retried.
    pub fn attach(request: &mut Request) -> Self {
        let Some(body) = request.body().map_or(Some(&[][..]), Body::as_bytes) else {
            return Self::default();
        };
        let (name, value) = match request.headers().get(CONTENT_TYPE) {
            Some(value) if !value.is_empty() => (CONTENT_TYPE, value.clone()),
            _ => (CONTENT_LENGTH, body.len().into()),
        };
        let buffer = Arc::<[u8]>::from(value.as_bytes());
        let detector = Self(Some(Arc::downgrade(&buffer)));
        let mut value = HeaderValue::from_maybe_shared(Bytes::from_owner(buffer))
            .expect("the bytes are those of a header value");
        // This keeps the value out of HTTP/2's HPACK table, which would retain it.
        value.set_sensitive(true);
        request.headers_mut().insert(name, value);
        detector
    }

    /// Awaits `response`, and also returns whether a redirect was followed.
    pub async fn observe<F: Future>(self, response: F) -> (F::Output, bool) {
        let (mut response, mut was_redirected) = (pin!(response), false);
        let output = poll_fn(|cx| {
            let poll = response.as_mut().poll(cx);
            let is_dropped = self.0.as_ref().is_some_and(|buffer| buffer.strong_count() == 0);
            was_redirected |= poll.is_pending() && is_dropped;
            poll
        });
        (output.await, was_redirected)
    }
}
