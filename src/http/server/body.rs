//! The response body: the inner service's, or a denial's.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::retained::Retained;

pin_project_lite::pin_project! {
    /// The body of a [`RateLimit`](super::RateLimit) response: the inner service's, or a denial's.
    ///
    /// It keeps the request's permits and in-flight slots until it has ended or is dropped.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        origin: Origin<B>,
    }
}

pin_project_lite::pin_project! {
    #[project = Projected]
    #[derive(Debug)]
    enum Origin<B> {
        Inner { #[pin] body: B, retained: Option<Box<Retained>> },
        Owned { bytes: Option<Bytes> },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, retained: Option<Box<Retained>>) -> Self {
        Self { origin: Origin::Inner { body, retained } }
    }

    pub(super) fn own(bytes: Bytes) -> Self {
        Self { origin: Origin::Owned { bytes: (!bytes.is_empty()).then_some(bytes) } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::own(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().origin.project() {
            Projected::Inner { mut body, retained } => {
                let frame = ready!(body.as_mut().poll_frame(cx));
                if let Some(trailers) = frame.iter().flatten().find_map(Frame::trailers_ref)
                    && let Some(settlement) =
                        retained.as_mut().and_then(|retained| retained.settlement.take())
                {
                    settlement.handle_trailers(trailers);
                }
                if !matches!(frame, Some(Ok(_))) || body.is_end_stream() {
                    *retained = None;
                }
                Poll::Ready(frame)
            }
            Projected::Owned { bytes } => {
                Poll::Ready(bytes.take().map(|bytes| Ok(Frame::data(bytes))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.origin {
            Origin::Inner { body, .. } => body.is_end_stream(),
            Origin::Owned { bytes } => bytes.is_none(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.origin {
            Origin::Inner { body, .. } => body.size_hint(),
            Origin::Owned { bytes } => {
                SizeHint::with_exact(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64))
            }
        }
    }
}
