//! A call that is paused at a reading of the clock, while other calls run.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;

use tidegate::{Ban, Clock, Plan, Quotas, Rate, Reason, SlidingWindow, Timestamp};

use crate::common::{millis, secs};
use crate::{now, plan, remaining};

type Hook = Box<dyn FnMut()>;

thread_local!(static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) });

/// Stands still, and runs this thread's hook at each reading that the hook does not make itself.
struct HookClock;

impl Clock for HookClock {
    fn now(&self) -> Timestamp {
        if let Some(mut hook) = HOOK.take() {
            hook();
            HOOK.set(Some(hook));
        }
        Timestamp::default()
    }
}

/// Runs `call`, and `hook` with the index of each of its readings.
fn run_with_hook<T>(mut hook: impl FnMut(usize) + 'static, call: impl FnOnce() -> T) -> T {
    let mut indexes = 0..;
    HOOK.set(Some(Box::new(move || hook(indexes.next().unwrap()))));
    let result = call();
    HOOK.take();
    result
}

fn build_quotas(plan: Plan) -> Quotas {
    Quotas::in_memory_with_clock(plan, 10, HookClock).unwrap()
}

#[test]
fn a_first_request_follows_its_key_to_an_own_plan() {
    for reading in 0..3 {
        let quotas = build_quotas(plan("3/h"));
        let (other, (sender, receiver)) = (quotas.clone(), mpsc::channel());
        let change_plan = move |index| {
            if index == reading {
                // On a thread, since it has to wait if the request has pinned its row.
                let other = other.clone();
                let change = thread::spawn(move || other.set_plan("a", plan("5/h")).unwrap());
                (0..100)
                    .take_while(|_| !change.is_finished())
                    .for_each(|_| thread::sleep(millis(1)));
                sender.send(change).unwrap();
            }
        };
        run_with_hook(change_plan, || now(quotas.try_acquire("a", 1))).unwrap();
        receiver.try_recv().expect("the request reads the clock that often").join().unwrap();
        assert_eq!(remaining(&quotas, "a"), [4], "paused at reading {reading}");
    }
}

#[test]
fn a_request_that_loses_races_on_a_closed_table_stays_with_its_row() {
    let plan = |cap| Plan::new().limit("a", SlidingWindow::new(Rate::per_hour(100))).in_flight(cap);
    let (quotas, reason) = (build_quotas(plan(50)), Rc::new(Cell::new(None)));
    now(quotas.try_acquire("a", 60)).unwrap();
    let (inner, observed) = (quotas.clone(), Rc::clone(&reason));
    // The first reading is the new plan's, and the second comes after the table is closed.
    let request = move |index| {
        if index == 1 {
            let other = inner.clone();
            let race = move |index| _ = (index < 6).then(|| now(other.try_acquire("a", 1)));
            let result = run_with_hook(race, || now(inner.try_acquire("a", 100)));
            observed.set(result.err().map(|denied| denied.reason()));
        }
    };
    run_with_hook(request, || quotas.set_default_plan(plan(51))).unwrap();
    assert_eq!((reason.get(), remaining(&quotas, "a")), (Some(Reason::Exhausted), vec![34]));
}

/// For some counts of other keys, the slot's count of owners wraps to where it was.
#[test]
fn a_request_does_not_commit_on_a_slot_that_has_had_256_other_keys() {
    for key_count in
        (0..24).map(|trial| 1_000 + 8 * trial).chain((0..12).map(|trial| 8_150 + 8 * trial))
    {
        let quotas = build_quotas(Plan::new().in_flight(1));
        let other = quotas.clone();
        let replace_keys = move |count: u32| {
            (0..count).for_each(|key| drop(now(other.try_acquire(key.to_le_bytes(), 1))))
        };
        replace_keys(100);
        drop(now(quotas.try_acquire("a", 1)));
        let hook = move |index| replace_keys(if index == 0 { key_count } else { 0 });
        let _permit = run_with_hook(hook, || now(quotas.try_acquire("a", 1))).unwrap();
        assert_eq!(now(quotas.usage("a")).in_flight, 1, "after {key_count} keys");
    }
}

#[test]
fn a_violation_from_before_a_reset_starts_no_ban() {
    let quotas = build_quotas(plan("a: 5/h").ban(Ban::new("a", secs(3_600))));
    now(quotas.try_acquire("a", 5)).unwrap();
    let other = quotas.clone();
    // The first write makes the request check again, and its last reading comes after that check.
    let interfere = move |index| match index {
        0 => drop(now(other.try_acquire("a", 0))),
        2 => now(other.reset("a")).unwrap(),
        _ => {}
    };
    run_with_hook(interfere, || now(quotas.try_acquire("a", 1))).unwrap_err();
    assert_eq!((now(quotas.usage("a")).blocked_for, remaining(&quotas, "a")), (None, vec![5]));
}
