//! Prunes the schedules that only reorder independent steps of one that loom has run.
//!
//! This is the sleep-set reduction, which loom lacks. Once everything that follows one thread's
//! next step has been explored, trying the other thread there finds something new only if the
//! first thread sleeps until a step conflicts with its own. It applies to writing loads in races
//! of two threads, and `coverage` checks that it loses no outcome.

use std::cell::RefCell;

/// One step of one thread.
#[derive(Clone, Copy)]
pub struct Access {
    pub thread: usize,
    pub atomic: usize,
    pub writes: bool,
}

#[derive(Default)]
struct Search {
    /// For each step of the current schedule, what has been tried there. The last is in progress.
    tried: Vec<Vec<Access>>,
    schedule: Schedule,
}

#[derive(Default)]
struct Schedule {
    atomics: usize,
    is_watched: bool,
    depth: usize,
    asleep: Option<Access>,
}

thread_local! {
    static SEARCH: RefCell<Search> = RefCell::default();
}

pub fn begin_search() {
    SEARCH.take();
}

pub fn begin_schedule() {
    SEARCH.with_borrow_mut(|search| search.schedule = Schedule::default());
}

/// Marks the start of a race between two threads.
pub fn watch() {
    SEARCH.with_borrow_mut(|search| search.schedule.is_watched = true);
}

/// Leaves the rest of this schedule to loom, since a thread that can block is not free to step.
pub fn stop_watching() {
    SEARCH.with_borrow_mut(|search| search.schedule.is_watched = false);
}

/// A number for a new atomic, which is the same in every schedule.
pub fn name_atomic() -> usize {
    SEARCH.with_borrow_mut(|search| {
        search.schedule.atomics += 1;
        search.schedule.atomics
    })
}

/// Records a step that has just run, and stops loom branching below it if it is a repeat.
pub fn record_step(access: Access) {
    SEARCH.with_borrow_mut(|search| {
        if search.schedule.is_watched && !search.advance(access) {
            search.schedule.is_watched = false;
            loom::skip_branch();
        }
    });
}

impl Search {
    /// Whether anything new can follow `access`.
    fn advance(&mut self, access: Access) -> bool {
        let Schedule { depth, asleep, .. } = &mut self.schedule;
        if asleep.is_some_and(|asleep| asleep.thread == access.thread) {
            return false;
        }
        if self.tried.len() == *depth {
            self.tried.push(vec![access]);
        }
        match self.tried[*depth][..] {
            [only] if only.thread == access.thread => {}
            [finished] => {
                self.tried.truncate(*depth + 1);
                self.tried[*depth].push(access);
                *asleep = Some(finished);
            }
            [finished, current] if current.thread == access.thread => *asleep = Some(finished),
            _ => return false,
        }
        asleep.take_if(|other| other.atomic == access.atomic && (other.writes || access.writes));
        *depth += 1;
        true
    }
}
