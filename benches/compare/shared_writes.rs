//! Counts a request's writes to cache lines that another thread's requests write too. Two cores hide
//! what those cost on many, so they are read from valgrind's trace of every store.

use std::collections::HashSet;
use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{Changeable, Keyed, MonotonicClock, Policy};
use tower::{Layer, service_fn};

use crate::paired::Paired;
use crate::server::{Served, direct, handler, send_request};
use crate::shared::direct::ADMIT;

/// The environment variable that makes this program run one case, to be traced.
pub const CASE: &str = "TIDEGATE_TRACED_CASE";
const REQUESTS: u64 = 20;
const CACHE_LINE: usize = 64;

/// A store here opens or closes a thread's part of the trace.
static MARK: AtomicU64 = AtomicU64::new(0);

/// The default clock is left out. It writes a shared word about once a millisecond, and under the
/// trace a request takes that long.
fn table<P: Policy>(policy: P) -> Keyed<IpAddr, P, MonotonicClock> {
    Keyed::with_clock(policy, 100_000, MonotonicClock::new()).unwrap()
}

const CASES: [(&str, fn()); 5] = [
    ("by default", || through(RateLimitLayer::new(table(ADMIT.bucket())))),
    ("with metrics", || through(RateLimitLayer::new(table(ADMIT.bucket()).named("api")))),
    ("after a live change", || {
        let table = table(Changeable(ADMIT.bucket().burst(1)));
        table.set_policy(ADMIT.bucket()).unwrap();
        through(RateLimitLayer::new(table));
    }),
    ("with select", || {
        let limit = Limit::from(table(ADMIT.bucket()));
        through(RateLimitLayer::select(move |_| Some(limit.clone())));
    }),
    // It shows that the count can see a shared write.
    ("a control that clones an Arc", || {
        let shared = Arc::new(());
        take_turns(service_fn(move |request| handler(black_box((request, &shared)).0)));
    }),
];

fn through(layer: RateLimitLayer) {
    take_turns(layer.layer(service_fn(handler)));
}

/// Two threads serve a client each, first to warm up and then one after the other between marks.
fn take_turns<B>(service: impl Served<B>) {
    let barrier = Barrier::new(2);
    let serve = |client| {
        let requests =
            || (0..REQUESTS).for_each(|_| assert_eq!(send_request(&service, direct(client)), 200));
        requests();
        for turn in 0..2 {
            barrier.wait();
            if turn == client {
                // Lets the other thread get out of the barrier's code and go to sleep.
                thread::sleep(std::time::Duration::from_millis(20));
                black_box(&MARK).store(1, Ordering::SeqCst);
                requests();
                black_box(&MARK).store(0, Ordering::SeqCst);
            }
        }
        barrier.wait();
    };
    thread::scope(|scope| (0..2).for_each(|client| _ = scope.spawn(move || serve(client))));
}

pub fn traced(case: &str) {
    // In one write, or the trace would go on in the middle of the line.
    let line = format!("mark {:x}\n", std::ptr::from_ref(&MARK).addr());
    eprint!("{line}");
    CASES.iter().filter(|(name, _)| *name == case).for_each(|(_, run)| run());
}

fn shared_writes(case: &str) -> f64 {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=lackey", "--trace-mem=yes"]).arg(std::env::current_exe().unwrap());
    let mut child =
        valgrind.env(CASE, case).stderr(Stdio::piped()).spawn().expect("valgrind is installed");
    let (mut mark, mut parts) = (None, vec![Vec::new()]);
    let address = |hex: &str| usize::from_str_radix(hex.split(',').next()?, 16).ok();
    for line in BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap) {
        mark = mark.or_else(|| address(line.strip_prefix("mark ")?));
        match line.strip_prefix(" S ").or(line.strip_prefix(" M ")).and_then(address) {
            Some(written) if Some(written) == mark => parts.push(Vec::new()),
            Some(written) => parts.last_mut().unwrap().push(written / CACHE_LINE),
            None => {}
        }
    }
    assert!(child.wait().unwrap().success());
    let [_, first, _, second, _] = &parts[..] else { panic!("the trace has no four marks") };
    let first: HashSet<_> = first.iter().collect();
    second.iter().filter(|line| first.contains(line)).count() as f64 / REQUESTS as f64
}

pub fn run(paired: &mut Paired) {
    for (case, _) in CASES {
        let row = ("shared writes", &*format!("an admitted request, {case}"));
        paired.measure(row, ("writes", 1), &["tidegate"], || vec![shared_writes(case)]);
    }
}
