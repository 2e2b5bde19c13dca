//! Races some calls, and compares every outcome with making the same calls one at a time.

use std::fmt::Debug;
use std::sync::Arc;

use super::call::{Call, Operation, Reply};
use super::clock::{ScriptedClock, Time, timed};
use super::explore::{explore_with, in_parallel};
use super::shim::Loads;
use super::subject::Subject;

/// How every failed comparison begins.
pub const VIOLATION: &str = "no one-at-a-time order explains";

#[derive(Clone)]
pub struct Race {
    name: Arc<str>,
    build: Arc<dyn Fn(ScriptedClock) -> Arc<dyn Subject> + Send + Sync>,
    given: Vec<Call>,
    threads: Vec<Vec<Call>>,
    probes: Vec<Call>,
    loads: &'static [Loads],
}

/// A racing call and its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub call: Call,
    /// The call's last clock reading, which is when it counts as made.
    pub millis: u64,
    pub reply: Reply,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    pub threads: Vec<Vec<Event>>,
    /// The replies to the probes, which show the final state.
    pub probed: Vec<Reply>,
}

impl History {
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.threads.iter().flatten()
    }

    /// How many racing calls were granted.
    pub fn grants(&self) -> usize {
        self.events().filter(|event| matches!(event.reply, Reply::Granted(_))).count()
    }
}

/// How closely an outcome has to match some order that keeps each thread's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    /// Every field of every reply, and the final state.
    Exact,
    /// The same calls are granted and denied, and no count is higher.
    SameVerdicts,
    /// With the denied calls left out, the rest are granted, and no count is higher.
    NeverOver,
}

impl Race {
    pub fn new<S: Subject + 'static>(
        name: impl Debug,
        build: impl Fn(ScriptedClock) -> S + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: format!("{name:?}").into(),
            build: Arc::new(move |clock| Arc::new(build(clock))),
            given: Vec::new(),
            threads: Vec::new(),
            probes: Vec::new(),
            loads: &[Loads::Writing, Loads::Plain],
        }
    }

    /// Calls that are made before the race.
    pub fn given(mut self, calls: impl IntoIterator<Item = Call>) -> Self {
        self.given.extend(calls);
        self
    }

    pub fn thread(mut self, calls: impl Into<Vec<Call>>) -> Self {
        self.threads.push(calls.into());
        self
    }

    /// Calls that are made after the race.
    pub fn then(mut self, calls: impl IntoIterator<Item = Call>) -> Self {
        self.probes.extend(calls);
        self
    }

    /// Afterwards, reads what `target` has available at each of these times.
    pub fn probe(self, target: usize, millis: impl IntoIterator<Item = u64>) -> Self {
        self.then(millis.into_iter().map(|millis| Operation::Available.at(millis).on(target)))
    }

    /// Covers every interleaving but no stale reads, for a race with too many loads to try those.
    pub fn without_stale_reads(self) -> Self {
        Self { loads: &[Loads::Writing], ..self }
    }

    /// Every distinct outcome.
    pub fn histories(self) -> Vec<History> {
        let race = Arc::new(self);
        explore_with(race.loads, move || race.run())
    }

    /// Runs `check` on the outcome of each schedule, and so stops at the first that fails it.
    pub fn check_each(self, check: fn(&History)) {
        let race = Arc::new(self);
        explore_with(race.loads, move || check(&race.run()));
    }

    /// Checks every outcome against `guarantee`, and returns them for further checks.
    #[track_caller]
    pub fn assert_guarantee(self, guarantee: Guarantee) -> Vec<History> {
        let histories = self.clone().histories();
        for history in &histories {
            let mut orders = interleavings(&history.threads).into_iter();
            let explained = orders.any(|order| self.explains(order, &history.probed, guarantee));
            assert!(explained, "{VIOLATION} this as {guarantee:?} for {}: {history:?}", self.name);
        }
        histories
    }

    fn run(self: &Arc<Self>) -> History {
        let subject = (self.build)(ScriptedClock::default());
        perform(&*subject, &self.given);
        let (race, shared) = (Arc::clone(self), Arc::clone(&subject));
        let racer = move |index: usize| perform(&*shared, &race.threads[index]);
        let threads = in_parallel(self.threads.len(), racer);
        let probed = perform(&*subject, &self.probes).iter().map(|event| event.reply).collect();
        History { threads, probed }
    }

    fn explains(&self, mut order: Vec<Event>, probed: &[Reply], guarantee: Guarantee) -> bool {
        if guarantee == Guarantee::NeverOver {
            order.retain(|event| !event.reply.is_denied());
        } else if denies_on_a_stale_reading(&order) {
            return false;
        }
        let calls = order.iter().map(|event| Call { time: Time::At(event.millis), ..event.call });
        let alone = Self { threads: vec![calls.collect()], ..self.clone() }.histories().remove(0);
        let expected = alone.events().map(|event| &event.reply).chain(&alone.probed);
        let actual = order.iter().map(|event| &event.reply).chain(probed);
        actual.zip(expected).all(|(actual, expected)| match guarantee {
            Guarantee::Exact => actual == expected,
            Guarantee::SameVerdicts => {
                actual.is_denied() == expected.is_denied() && actual.is_within(expected)
            }
            Guarantee::NeverOver => actual.is_within(expected),
        })
    }
}

fn perform(subject: &dyn Subject, calls: &[Call]) -> Vec<Event> {
    let perform = |&call: &Call| {
        let (reply, millis) = timed(call.time, || subject.call(call.target, call.operation));
        Event { call, millis, reply }
    };
    calls.iter().map(perform).collect()
}

/// On a running clock, a denial may not rest on a time before that of a call ahead of it.
fn denies_on_a_stale_reading(order: &[Event]) -> bool {
    order.iter().enumerate().any(|(index, event)| {
        event.reply.is_denied()
            && matches!(event.call.time, Time::Running { .. })
            && order[..index].iter().any(|earlier| earlier.millis > event.millis)
    })
}

/// Every merge of the threads that keeps each one's order.
pub fn interleavings<T: Copy>(threads: &[Vec<T>]) -> Vec<Vec<T>> {
    let mut orders = Vec::new();
    for index in 0..threads.len() {
        let mut rest = threads.to_vec();
        if let Some(last) = rest[index].pop() {
            orders
                .extend(interleavings(&rest).into_iter().map(|order| [order, vec![last]].concat()));
        }
    }
    if orders.is_empty() { vec![Vec::new()] } else { orders }
}
