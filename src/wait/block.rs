//! Runs a wait to completion on a thread.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Pause, Progress, Wait};

/// A clock that does not advance for this long is simulated, and no earlier waiter will advance it.
const STOPPED_CLOCK_TIMEOUT: Duration = Duration::from_millis(250);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn block_on<W: Wait>(wait: &mut W) -> W::Output {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // When the first pause began, and when the clock first showed its latest reading.
    let (mut started, mut last_moved) = (None, None);
    loop {
        let pause = match wait.advance(&waker) {
            Progress::Done(output) => return output,
            Progress::Paused(pause) => pause,
        };
        let (clock, real_now) = (wait.clock(), Instant::now());
        let now = clock.now();
        last_moved.take_if(|(reading, _)| *reading != now);
        let stopped_for = real_now - last_moved.get_or_insert((now, real_now)).1;
        let slept = real_now - *started.get_or_insert(real_now);
        let Some(duration) = pause.sleep_duration(now, slept.into()).finite() else {
            thread::park();
            continue;
        };
        let may_skip = matches!(pause, Pause::ForTokens(_)) || stopped_for > STOPPED_CLOCK_TIMEOUT;
        if !(may_skip && clock.skip_to(pause.until())) {
            thread::park_timeout(duration);
        }
    }
}
