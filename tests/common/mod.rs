//! Pieces that several test binaries share.

// Each binary uses a different part.
#![allow(dead_code)]

pub mod model;
pub mod oracle;
pub mod vectors;

use std::time::Duration;

use tidegate::{
    AnyPolicy, Denied, FixedWindow, Funnel, Granted, Keyed, LeakyBucket, Limiter, ManualClock,
    Policy, Rate, SlidingWindow, TokenBucket,
};

pub type Outcome = Result<Granted, Denied>;

pub const DAY: Duration = secs(24 * 60 * 60);
pub const YEAR: Duration = secs(31_557_600);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn bucket(per_second: u64, burst: u64) -> TokenBucket {
    TokenBucket::new(Rate::per_second(per_second)).burst(burst)
}

/// All five policies, each with the rate's amount as its limit.
pub fn policies(rate: Rate) -> [AnyPolicy; 5] {
    let [token, leaky, funnel] = buckets(rate, rate.amount());
    [token, leaky, funnel, FixedWindow::new(rate).into(), SlidingWindow::new(rate).into()]
}

pub fn buckets(rate: Rate, limit: u64) -> [AnyPolicy; 3] {
    [
        TokenBucket::new(rate).burst(limit).into(),
        LeakyBucket::new(rate).capacity(limit).into(),
        Funnel::new(rate).capacity(limit).into(),
    ]
}

pub fn limiter<P: Policy>(policy: P) -> (Limiter<P, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::with_clock(policy, clock.clone()).unwrap(), clock)
}

pub fn keyed<P: Policy>(policy: P, max_keys: usize) -> (Keyed<u64, P, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (Keyed::with_clock(policy, max_keys, clock.clone()).unwrap(), clock)
}

/// How many calls in a row are admitted.
pub fn drain(mut call: impl FnMut() -> Outcome) -> u64 {
    (0..10_000_000).take_while(|_| call().is_ok()).count() as u64
}

/// The wait that a denial reports.
#[track_caller]
pub fn wait<T: std::fmt::Debug>(outcome: Result<T, Denied>) -> Option<Duration> {
    outcome.unwrap_err().retry_after()
}

/// Runs `work` on several threads that start together, and adds up what they return.
pub fn race(threads: u64, work: impl Fn(u64) -> u64 + Sync) -> u64 {
    let (start, work) = (&std::sync::Barrier::new(threads as usize), &work);
    std::thread::scope(|scope| {
        let spawn = |thread| {
            scope.spawn(move || {
                start.wait();
                work(thread)
            })
        };
        let running: Vec<_> = (0..threads).map(spawn).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// Asserts that two outcomes are equal to within a microsecond, to which a server rounds its times.
#[track_caller]
pub fn assert_agree(one: Outcome, other: Outcome, context: &str) {
    let parts = |outcome: Outcome| match outcome {
        Ok(ok) => ((None, ok.index(), ok.limit(), ok.remaining()), [ok.full_after(); 2]),
        Err(no) => (
            (Some(no.reason()), no.index(), no.limit(), no.remaining()),
            [no.full_after(), no.retry_after().unwrap_or(Duration::MAX)],
        ),
    };
    let ((counts, times), (other_counts, other_times)) = (parts(one), parts(other));
    let is_close = |index: usize| times[index].abs_diff(other_times[index]).as_nanos() <= 1_000;
    assert!(counts == other_counts && is_close(0) && is_close(1), "{context}\n{one:?}\n{other:?}");
}
