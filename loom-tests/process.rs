//! Gives a long model a process of its own.
//!
//! loom maps and unmaps a stack for each thread of each schedule. Models in one process contend for
//! its address space, and spend half of their time in the kernel.

use std::process::Command;
use std::{env, thread};

const IS_CHILD: &str = "TIDEGATE_MODEL_PROCESS";

/// Runs `test`, which must be the whole body of a test that is not meant to panic.
pub fn in_own_process(test: impl FnOnce()) {
    // The harness names each thread after its test, unless it runs them one at a time on `main`.
    let thread = thread::current();
    let name = thread.name().filter(|name| *name != "main" && env::var_os(IS_CHILD).is_none());
    let Some(name) = name else { return test() };
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.args(["--exact", name]).env(IS_CHILD, "1").output().unwrap();
    let report = [output.stdout, output.stderr].concat();
    let report = String::from_utf8_lossy(&report);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}
