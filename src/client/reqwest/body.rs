//! A response body that holds its request's permit, and whose start can be inspected.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

use crate::client::unread::ReadTracker;
use crate::quotas::Permit;

/// A classifier receives the bytes that arrive within this time.
const PEEK_TIMEOUT: Duration = Duration::from_secs(5);

type FrameResult = reqwest::Result<Frame<Bytes>>;

pub(super) struct ResponseBody {
    /// What `peek_prefix` consumed from `inner`. `None` is the end of the stream.
    peeked_frames: VecDeque<Option<FrameResult>>,
    inner: reqwest::Body,
    /// Reading a body drops the response's extensions first, so the body holds the permit too. The
    /// request then stays in flight while its response streams.
    _permit: Arc<Permit>,
    pub read_tracker: Option<ReadTracker>,
}

impl ResponseBody {
    pub fn new(inner: reqwest::Body, permit: Arc<Permit>) -> Self {
        Self { peeked_frames: VecDeque::new(), inner, _permit: permit, read_tracker: None }
    }

    /// Returns up to `max_bytes` from the start. The caller still receives every frame and error.
    pub async fn peek_prefix(&mut self, max_bytes: usize) -> Vec<u8> {
        let mut prefix = Vec::new();
        let read_frames = async {
            while prefix.len() < max_bytes {
                let frame = self.inner.frame().await;
                let frame = self.peeked_frames.push_back_mut(frame);
                let Some(data) = get_data(frame) else { break };
                prefix.extend_from_slice(&data[..data.len().min(max_bytes - prefix.len())]);
            }
        };
        _ = tokio::time::timeout(PEEK_TIMEOUT, read_frames).await;
        prefix
    }
}

fn get_data(frame: &Option<FrameResult>) -> Option<&Bytes> {
    frame.as_ref()?.as_ref().ok()?.data_ref()
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = reqwest::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<FrameResult>> {
        let poll = match self.peeked_frames.pop_front() {
            Some(frame) => Poll::Ready(frame),
            None => Pin::new(&mut self.inner).poll_frame(cx),
        };
        if let Some(tracker) = &self.read_tracker {
            tracker.record_read(poll.is_pending());
        }
        poll
    }

    fn size_hint(&self) -> SizeHint {
        let peeked_bytes = self.peeked_frames.iter().filter_map(get_data).map(Bytes::len);
        self.inner.size_hint() + SizeHint::with_exact(peeked_bytes.sum::<usize>() as u64)
    }
}
