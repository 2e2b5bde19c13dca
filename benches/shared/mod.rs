//! What the criterion and the paired benchmarks have in common.

pub mod direct;

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

/// A name, and how long it takes for a given number of calls.
pub type Contender<'a> = (&'static str, Box<dyn FnMut(u64) -> Duration + 'a>);

pub trait Driver {
    /// Times the contenders side by side. The first is the one under test.
    fn race(&mut self, group: &str, case: &str, contenders: Vec<Contender>);
}

/// What the calls must come to, or the case is not measuring what it says.
#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    Admit,
    Deny,
    Either,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub threads: u64,
    /// Rounds of private arithmetic after each call.
    pub work: u32,
    pub expect: Expect,
}

impl Load {
    pub const fn on(threads: u64, expect: Expect) -> Self {
        Self { threads, work: 0, expect }
    }

    pub fn contender<'a>(
        self,
        name: &'static str,
        call: impl Fn() -> bool + Sync + 'a,
    ) -> Contender<'a> {
        (name, Box::new(move |calls| self.time(calls, |_, _| call())))
    }

    /// Wall time for `calls` calls, split over the threads. `call` gets its thread and its number.
    pub fn time(self, calls: u64, call: impl Fn(u64, u64) -> bool + Sync) -> Duration {
        let (each, barrier) = (calls.div_ceil(self.threads), Barrier::new(self.threads as usize));
        let run = |thread| {
            barrier.wait();
            let start = Instant::now();
            let admitted = match self.work {
                0 => count(each, |number| call(thread, number)),
                rounds => count(each, |number| call(thread, number) & work(rounds)),
            };
            match self.expect {
                Expect::Admit => assert_eq!(admitted, each, "calls were refused"),
                Expect::Deny => assert!(admitted <= each / 100, "calls were admitted"),
                Expect::Either => {}
            }
            (start, Instant::now())
        };
        let spans: Vec<_> = thread::scope(|scope| {
            let others: Vec<_> =
                (1..self.threads).map(|thread| scope.spawn(move || run(thread))).collect();
            [run(0)]
                .into_iter()
                .chain(others.into_iter().map(|other| other.join().unwrap()))
                .collect()
        });
        let start = spans.iter().map(|span| span.0).min().unwrap();
        spans.iter().map(|span| span.1).max().unwrap() - start
    }
}

#[inline(never)]
fn count(calls: u64, call: impl Fn(u64) -> bool) -> u64 {
    // The barrier keeps the compiler from carrying a limiter's state from one call to the next.
    (0..calls).map(|number| u64::from(black_box(call(number)))).sum()
}

#[inline(always)]
fn work(rounds: u32) -> bool {
    let mixed =
        (0..rounds).fold(black_box(1u64), |x, _| (x ^ x >> 7).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    black_box(mixed) != 0
}

pub fn plural(threads: u64) -> String {
    format!("{threads} thread{}", if threads == 1 { "" } else { "s" })
}
