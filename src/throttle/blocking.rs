//! std's `Read` and `Write`.

use std::io::{self, Read, Write};
use std::task::Poll;

use super::Throttled;
use crate::units::Tokens;

fn unwrap_ready<T>(poll: Poll<T>) -> T {
    let Poll::Ready(output) = poll else { unreachable!("a blocking wait returned Pending") };
    output
}

impl<T: Read> Read for Throttled<T> {
    /// Reads first and then waits, so that an idle reader holds no tokens.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.withheld.is_empty() {
            let size = self.reads.get_chunk_size(buffer.len());
            let read = self.inner.read(&mut buffer[..size])?;
            if self.reads.try_spend(Tokens(read as u64)) {
                return Ok(read);
            }
            self.withheld.extend(&buffer[..read]);
        }
        let size = unwrap_ready(self.poll_withheld(None, buffer.len()))?;
        self.withheld.read_exact(&mut buffer[..size])?;
        Ok(size)
    }
}

impl<T: Write> Write for Throttled<T> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let Self { inner, writes, .. } = self;
        unwrap_ready(writes.poll_write(None, buffer, |chunk| Poll::Ready(inner.write(chunk))))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
