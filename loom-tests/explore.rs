//! Runs a model under every schedule.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use corosensei::stack::DefaultStack;
use loom::model::Builder;

use super::repeats;
use super::shim::{LOADS, Loads, THREAD};

/// Every distinct result that `model` can have, under both kinds of load.
pub fn explore<T: PartialEq + Send + 'static>(
    model: impl Fn() -> T + Clone + Send + Sync + 'static,
) -> Vec<T> {
    explore_with(&[Loads::Writing, Loads::Plain], model)
}

pub fn explore_with<T: PartialEq + Send + 'static>(
    kinds: &[Loads],
    model: impl Fn() -> T + Clone + Send + Sync + 'static,
) -> Vec<T> {
    let results = Arc::new(Mutex::new(Vec::new()));
    for &loads in kinds {
        LOADS.set(loads);
        repeats::begin_search();
        let (model, results) = (model.clone(), Arc::clone(&results));
        unbounded().check(move || {
            repeats::begin_schedule();
            let result = on_large_stack(&model);
            let mut results = results.lock().unwrap();
            if !results.contains(&result) {
                results.push(result);
            }
        });
    }
    std::mem::take(&mut results.lock().unwrap())
}

/// Runs `racer` for each index at once: the first on this thread, and each other on its own.
pub fn in_parallel<T: Send + 'static>(
    threads: usize,
    racer: impl Fn(usize) -> T + Clone + Send + 'static,
) -> Vec<T> {
    if threads == 2 && LOADS.get() == Loads::Writing {
        repeats::watch();
    }
    let start = |index| {
        let racer = racer.clone();
        loom::thread::spawn(move || {
            on_large_stack(|| {
                THREAD.with(|thread| thread.set(index));
                racer(index)
            })
        })
    };
    let others: Vec<_> = (1..threads).map(start).collect();
    let first = racer(0);
    [first].into_iter().chain(others.into_iter().map(|thread| thread.join().unwrap())).collect()
}

/// Runs `run` on a stack large enough for unoptimised frames. loom's own stacks are small, and it
/// maps new ones for every schedule, so that their page faults would take longer than the model.
fn on_large_stack<T>(run: impl FnOnce() -> T) -> T {
    thread_local! {
        static IDLE: RefCell<Vec<DefaultStack>> = RefCell::default();
    }
    let mut stack = IDLE.with_borrow_mut(Vec::pop).unwrap_or_default();
    let result = corosensei::on_stack(&mut stack, run);
    IDLE.with_borrow_mut(|idle| idle.push(stack));
    result
}

/// A cap would end a model early as a pass, so those of the `LOOM_*` variables are cleared.
fn unbounded() -> Builder {
    let mut builder = Builder::new();
    builder.preemption_bound = None;
    builder.max_duration = None;
    builder.max_permutations = None;
    builder.checkpoint_file = None;
    // Exceeding this limit is a failure, and means that some call never returns.
    builder.max_branches = 5_000;
    builder
}
