//! Counts the instructions of a call with callgrind. They decide when a core's other thread is busy.

use std::hint::black_box;
use std::net::IpAddr;
use std::process::Command;

use governor::RateLimiter;
use tidegate::Limiter;

use crate::keyed::{Key, governor, table};
use crate::paired::Paired;
use crate::shared::direct::ADMIT;

/// The environment variable that makes this program run one contender, to be counted.
pub const CASE: &str = "TIDEGATE_COUNTED_CASE";
const CALLS: usize = 200_000;
const KEYS: usize = 1_024;

/// callgrind counts only inside this function.
#[inline(never)]
fn counted_calls(call: &impl Fn(usize) -> bool) {
    assert!((0..CALLS).all(|number| black_box(call)(number)));
}

fn count(call: impl Fn(usize) -> bool) {
    assert!((0..KEYS).all(&call));
    counted_calls(&call);
}

pub fn counted(case: &str) {
    let keys: [_; KEYS] = std::array::from_fn(IpAddr::nth);
    let (limiter, peer) =
        (Limiter::new(ADMIT.bucket()).unwrap(), RateLimiter::direct(ADMIT.quota()));
    let (keyed, keyed_peer) = (table::<IpAddr>(KEYS), governor::<IpAddr, std::hash::RandomState>());
    match case {
        "Limiter tidegate" => count(|_| limiter.try_acquire(1).is_ok()),
        "Limiter governor" => count(|_| peer.check().is_ok()),
        "Keyed tidegate" => count(|call| keyed.try_acquire(&keys[call % KEYS], 1).is_ok()),
        "Keyed governor" => count(|call| keyed_peer(&keys[call % KEYS])),
        _ => panic!("no case {case}"),
    }
}

fn instructions(case: &str) -> f64 {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg("--toggle-collect=*counted_calls*")
        .arg(std::env::current_exe().unwrap())
        .env(CASE, case)
        .output()
        .expect("valgrind is installed");
    let report = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{report}");
    let total = report.lines().find_map(|line| line.split_once("Collected :")).unwrap().1;
    total.trim().parse::<f64>().unwrap() / CALLS as f64
}

pub fn run(paired: &mut Paired) {
    let names = ["tidegate", "governor"];
    for limiter in ["Limiter", "Keyed"] {
        let row = ("instructions", &*format!("{limiter}, admit"));
        let each = || names.map(|name| instructions(&format!("{limiter} {name}"))).into();
        paired.measure(row, ("instructions", 1), &names, each);
    }
}
