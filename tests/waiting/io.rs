//! Throttled `Read` and `Write`.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use tidegate::{Changeable, Rate};

use crate::common::model::assert_never_over;
use crate::common::{bucket, keyed, limiter, millis, policies, race};

pub fn payload(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// A writer that returns the closure's result.
struct Scripted<F>(F);

impl<F: FnMut(&[u8]) -> io::Result<usize>> Write for Scripted<F> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.0(buffer)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn buffer_above_the_burst_is_written_at_the_rate() {
    for policy in policies(Rate::per_second(1_000)) {
        for max_write_size in [usize::MAX, 7] {
            let (limiter, data) = (Arc::new(limiter(policy).0), payload(10_000));
            let (mut grants, mut written) = (Vec::new(), Vec::new());
            let output = Scripted(|buffer: &[u8]| {
                let size = buffer.len().min(max_write_size);
                grants.push((limiter.now().as_nanos(), size as u64));
                written.write(&buffer[..size])
            });
            limiter.throttle(output).write_all(&data).unwrap();
            assert_eq!(written, data);
            assert_never_over(policy, &grants);
            assert!(limiter.now() <= millis(10_010).into(), "{limiter:?} at {:?}", limiter.now());
        }
    }
}

#[test]
fn buffer_above_the_burst_is_read_at_the_rate() {
    for policy in policies(Rate::per_second(1_000)) {
        let (table, data) = (Arc::new(keyed(policy, 1).0), payload(10_000));
        let mut read = vec![0; data.len()];
        table.throttle(&1, &data[..]).read_exact(&mut read).unwrap();
        assert_eq!(read, data);
        assert!(
            (millis(9_000).into()..=millis(10_000).into()).contains(&table.now()),
            "{policy:?}"
        );
    }
}

#[test]
fn only_bytes_that_move_are_charged() {
    for policy in policies(Rate::per_second(1_000)) {
        let limiter = Arc::new(limiter(policy).0);
        let mut failing = limiter.throttle(Scripted(|_: &[u8]| Err(ErrorKind::BrokenPipe.into())));
        assert_eq!(failing.write(&[0; 500]).unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(limiter.throttle(io::empty()).read(&mut [0; 500]).unwrap(), 0);
        assert_eq!(limiter.throttle(io::sink()).write(&[]).unwrap(), 0);
        assert_eq!(limiter.throttle(Scripted(|_: &[u8]| Ok(3))).write(&[0; 500]).unwrap(), 3);
        assert_eq!(limiter.available(), 997, "{policy:?}");
        limiter.reset();
        assert_eq!(limiter.throttle(&b"four"[..]).read(&mut [0; 500]).unwrap(), 4);
        assert_eq!(limiter.available(), 996, "{policy:?}");
    }
}

#[test]
fn quota_that_never_refills_ends_in_an_error() {
    let quota = Arc::new(limiter(bucket(0, 100)).0);
    let mut output = quota.throttle(Vec::new());
    assert_eq!(output.write_all(&[1; 150]).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    assert_eq!(output.into_inner(), [1; 100]);
    let error = quota.throttle(io::repeat(1)).read(&mut [0; 1]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
}

#[test]
fn reader_of_exactly_the_quota_reaches_eof() {
    let (quota, mut read) = (Arc::new(limiter(bucket(0, 1_000)).0), Vec::new());
    assert_eq!(quota.throttle(&payload(1_000)[..]).read_to_end(&mut read).unwrap(), 1_000);
}

#[test]
fn reader_past_the_quota_loses_no_byte() {
    let (quota, data, mut read) = (Arc::new(limiter(bucket(0, 100)).0), payload(150), Vec::new());
    let mut input = quota.throttle(&data[..]);
    for _ in 0..2 {
        assert_eq!(input.read_to_end(&mut read).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    }
    assert_eq!(read.len(), 100);
    quota.reset();
    input.read_to_end(&mut read).unwrap();
    assert_eq!((read, quota.available()), (data, 50));
}

#[test]
fn short_write_across_policy_change_refunds_only_unexpired_tokens() {
    let [token, _, _, fixed, sliding] = policies(Rate::per_second(100));
    for new in [bucket(1, 100).into(), fixed, sliding] {
        // The write's 50 tokens have drained in 500 ms, and others then take the whole burst.
        for (delay, others, left) in [(0, 30, 70), (600, 100, 0)] {
            let (limiter, clock) = limiter(Changeable(token));
            let limiter = Arc::new(limiter);
            let mut output = limiter.throttle(Scripted(|_: &[u8]| {
                clock.advance(millis(delay));
                limiter.try_acquire(others).unwrap();
                limiter.set_policy(new).unwrap();
                Ok(0)
            }));
            assert_eq!(output.write(&[0; 50]).unwrap(), 0);
            // A bucket's coarse stamp can keep a token back.
            assert!((left.max(1) - 1..=left).contains(&limiter.available()), "{limiter:?}");
        }
    }
}

/// A reader or writer that blocks twice on the barrier in its first call: once to signal that the
/// call has started, and once to be released.
struct Stalled<'a, T>(Option<&'a Barrier>, T);

impl<T> Stalled<'_, T> {
    fn block_first_call(&mut self) {
        if let Some(barrier) = self.0.take() {
            barrier.wait();
            barrier.wait();
        }
    }
}

impl<T: Read> Read for Stalled<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.block_first_call();
        self.1.read(buffer)
    }
}

impl<T: Write> Write for Stalled<'_, T> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.block_first_call();
        self.1.write(buffer)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

#[test]
fn idle_readers_receive_exactly_a_quota_that_never_refills() {
    for input_len in [5_000, 300] {
        let (quota, barrier) = (Arc::new(limiter(bucket(0, 1_000)).0), Barrier::new(8));
        let received = race(8, |_| {
            let mut input = quota.throttle(Stalled(Some(&barrier), io::repeat(1).take(input_len)));
            let (mut buffer, mut received) = ([0; 4_096], 0);
            loop {
                match input.read(&mut buffer) {
                    Ok(0) => return received,
                    Ok(read) => received += read as u64,
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
                        return received;
                    }
                }
            }
        });
        assert_eq!(received, 1_000);
    }
}

#[test]
fn stalled_writer_does_not_exhaust_a_quota_for_others() {
    // The stalled write reserves the whole quota, and then writes `written` bytes.
    for (written, expected) in [(10, 990), (1_000, 0)] {
        let (quota, barrier) = (Arc::new(limiter(bucket(0, 1_000)).0), Barrier::new(2));
        thread::scope(|scope| {
            let output = Stalled(Some(&barrier), Scripted(move |_: &[u8]| Ok(written)));
            scope.spawn(|| quota.throttle(output).write(&[0; 1_000]).unwrap());
            barrier.wait();
            let writer = scope.spawn(|| {
                let mut output = quota.throttle(Vec::new());
                let error = output.write_all(&[0; 2_000]).unwrap_err();
                (error.kind(), output.into_inner().len())
            });
            let reader = scope.spawn(|| {
                let mut received = Vec::new();
                let error = quota.throttle(io::repeat(1)).read_to_end(&mut received).unwrap_err();
                (error.kind(), received.len())
            });
            thread::sleep(millis(50));
            let has_failed_early = writer.is_finished() || reader.is_finished();
            barrier.wait();
            let (writer, reader) = (writer.join().unwrap(), reader.join().unwrap());
            assert!(!has_failed_early);
            assert_eq!([writer.0, reader.0], [ErrorKind::QuotaExceeded; 2]);
            assert_eq!(writer.1 + reader.1, expected);
        });
    }
}

#[test]
fn racing_short_writes_fail_only_when_the_quota_is_exhausted() {
    for _ in 0..50 {
        let (quota, total) = (Arc::new(limiter(bucket(0, 1_000)).0), AtomicUsize::new(0));
        race(4, |_| {
            let mut output = quota.throttle(Scripted(|buffer: &[u8]| {
                let written = buffer.len().min(7);
                total.fetch_add(written, Ordering::SeqCst);
                Ok(written)
            }));
            assert_eq!(output.write_all(&[0; 2_000]).unwrap_err().kind(), ErrorKind::QuotaExceeded);
            assert_eq!(total.load(Ordering::SeqCst), 1_000);
            0
        });
    }
}
