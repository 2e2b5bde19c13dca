//! Reads and discards the body of a denied HTTP/2 request.
//!
//! Dropping an unfinished body resets its stream. h2 tracks a bounded number of reset streams, and
//! counts a late frame on any other as a protocol error. After 1,024 such errors it sends GOAWAY,
//! which also ends the connection's admitted streams.

use std::any::Any;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_timer::Delay;
use http::{Request, Version};
use http_body::Body;

/// A body that is longer or slower than these bounds is reset.
const MAX_BYTES: usize = 64 * 1_024;
const TIMEOUT: Duration = Duration::from_millis(250);

pub(super) type Drain = Pin<Box<dyn Future<Output = ()> + Send>>;

/// `None` if there is nothing to drain. The service accepts any body type, so this downcasts to
/// those of the supported servers.
#[inline(always)]
pub(super) fn drain_request<B: 'static>(request: Request<B>) -> Option<Drain> {
    if request.version() != Version::HTTP_2 {
        return None;
    }
    drain_any_body(&mut Some(request.into_body()))
}

fn drain_any_body(body: &mut dyn Any) -> Option<Drain> {
    let drain = try_drain::<axum::body::Body>(body);
    #[cfg(feature = "tonic")]
    let drain = drain.or_else(|| try_drain::<tonic::body::Body>(body));
    drain.or_else(|| try_drain::<hyper::body::Incoming>(body))
}

/// `None` unless `body` is an `Option<B>` with an unfinished body.
fn try_drain<B: Body<Data = Bytes> + Send + Unpin + 'static>(body: &mut dyn Any) -> Option<Drain> {
    let mut body = body.downcast_mut::<Option<B>>()?.take_if(|body| !body.is_end_stream())?;
    // Not tokio's timer: a layer that does not delay works on a runtime without one.
    let (mut byte_count, mut timer) = (0, None);
    Some(Box::pin(poll_fn(move |cx| {
        while byte_count <= MAX_BYTES {
            match Pin::new(&mut body).poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) => {
                    byte_count += frame.data_ref().map_or(0, Bytes::len).max(1);
                }
                Poll::Ready(_) => break,
                Poll::Pending => {
                    return Pin::new(timer.get_or_insert_with(|| Delay::new(TIMEOUT))).poll(cx);
                }
            }
        }
        Poll::Ready(())
    })))
}
