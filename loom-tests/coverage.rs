//! Checks the checker: writing loads must reach exactly the outcomes of all interleavings.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::explore::{explore_with, in_parallel};
use super::race::interleavings;
use super::shim::{AtomicU64, Loads};

#[derive(Clone, Copy, Debug)]
enum Operation {
    Load,
    Store(u64),
    ReplaceZero(u64),
}

#[derive(Clone, Copy, Debug)]
struct Instruction {
    thread: usize,
    word: usize,
    operation: Operation,
}

/// What each thread read, and the words at the end.
type Outcome = (Vec<Vec<u64>>, [u64; 2]);

fn by_enumeration(program: &[Vec<Instruction>]) -> BTreeSet<Outcome> {
    let run = |order: Vec<Instruction>| {
        let (mut read, mut words) = (vec![Vec::new(); program.len()], [0; 2]);
        for Instruction { thread, word, operation } in order {
            let found = words[word];
            let (result, next) = match operation {
                Operation::Load => (found, found),
                Operation::Store(value) => (0, value),
                Operation::ReplaceZero(value) => (found, if found == 0 { value } else { found }),
            };
            read[thread].push(result);
            words[word] = next;
        }
        (read, words)
    };
    interleavings(program).into_iter().map(run).collect()
}

fn execute(word: &AtomicU64, operation: Operation) -> u64 {
    match operation {
        Operation::Load => word.load(Acquire),
        Operation::Store(value) => {
            word.store(value, Release);
            0
        }
        Operation::ReplaceZero(value) => {
            word.compare_exchange(0, value, AcqRel, Acquire).unwrap_or_else(|found| found)
        }
    }
}

fn by_loom(program: &Arc<[Vec<Instruction>]>) -> BTreeSet<Outcome> {
    let program = Arc::clone(program);
    let model = move || {
        let words = Arc::new([0, 0].map(AtomicU64::new));
        let (code, shared) = (Arc::clone(&program), Arc::clone(&words));
        let read = in_parallel(program.len(), move |thread| {
            code[thread].iter().map(|step| execute(&shared[step.word], step.operation)).collect()
        });
        (read, words.each_ref().map(|word| word.load(Acquire)))
    };
    explore_with(&[Loads::Writing], model).into_iter().collect()
}

#[test]
fn writing_loads_reach_every_interleaving_of_random_programs() {
    let mut random = fastrand::Rng::with_seed(392);
    for (threads, length) in [(2, 4), (2, 6), (3, 2)].repeat(50) {
        let mut instruction = |thread| {
            let value = random.u64(1..100);
            let writes = [Operation::Store(value), Operation::ReplaceZero(value)];
            let operation = writes.get(random.usize(..4)).copied().unwrap_or(Operation::Load);
            Instruction { thread, word: random.usize(..2), operation }
        };
        let program: Arc<[Vec<_>]> =
            (0..threads).map(|thread| (0..length).map(|_| instruction(thread)).collect()).collect();
        assert_eq!(by_loom(&program), by_enumeration(&program), "{program:?}");
    }
}
