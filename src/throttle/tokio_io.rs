//! tokio's `AsyncRead` and `AsyncWrite`.

use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Throttled;
use crate::units::Tokens;

impl<T: AsyncRead + Unpin> AsyncRead for Throttled<T> {
    /// Reads first and then waits, so that an idle reader holds no tokens.
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.withheld.is_empty() {
            let size = this.reads.get_chunk_size(buffer.remaining());
            let mut chunk = ReadBuf::new(buffer.initialize_unfilled_to(size));
            ready!(Pin::new(&mut this.inner).poll_read(cx, &mut chunk))?;
            let read = chunk.filled().len();
            if this.reads.try_spend(Tokens(read as u64)) {
                buffer.advance(read);
                return Poll::Ready(Ok(()));
            }
            this.withheld.extend(chunk.filled());
        }
        let size = ready!(this.poll_withheld(Some(cx.waker()), buffer.remaining()))?;
        this.withheld.read_exact(buffer.initialize_unfilled_to(size))?;
        buffer.advance(size);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Throttled<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { inner, writes, .. } = self.get_mut();
        writes.poll_write(Some(cx.waker()), buffer, |chunk| Pin::new(inner).poll_write(cx, chunk))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().inner).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().inner).poll_shutdown(cx)
    }
}
