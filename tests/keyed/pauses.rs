//! Calls that are paused at a reading of the clock, while others overtake them.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;

use tidegate::{
    AnyPolicy, Changeable, Clock, FixedWindow, Keyed, ManualClock, Rate, SlidingWindow, Timestamp,
    WhenFull,
};

use crate::common::{bucket, millis, secs};

type Table = Arc<Keyed<u64, Changeable<AnyPolicy>, PausingClock>>;

/// As many keys as a [`table`] has slots. Each may use any of them.
const KEYS: Range<u64> = 0..32;
const NEW_KEYS: Range<u64> = 100..116;
/// More readings than a change of policy takes.
const READINGS: Range<usize> = 0..70;

/// How many readings to let pass, and what to do after the next.
type Pause = (usize, Box<dyn FnOnce()>);

thread_local! {
    static PAUSE: Cell<Option<Pause>> = const { Cell::new(None) };
}

struct PausingClock(ManualClock);

impl Clock for PausingClock {
    fn now(&self) -> Timestamp {
        let now = self.0.now();
        match PAUSE.take() {
            Some((0, pause)) => pause(),
            Some((readings, pause)) => PAUSE.set(Some((readings - 1, pause))),
            None => {}
        }
        now
    }
}

fn table(policy: impl Into<AnyPolicy>, when_full: WhenFull) -> (Table, ManualClock) {
    let clock = ManualClock::new();
    let table = Keyed::with_clock(Changeable(policy.into()), 4, PausingClock(clock.clone()));
    (Arc::new(table.unwrap().when_full(when_full)), clock)
}

/// Runs `call` up to that reading of the clock, or to its end. The result runs the rest.
fn begin<F: FnOnce(Table) + Send + 'static>(
    table: &Table,
    reading: usize,
    call: F,
) -> impl FnOnce() + use<F> {
    let ((running, stopped), (held, released)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
    let table = Arc::clone(table);
    let thread = thread::spawn(move || {
        let pause = move || {
            drop(running);
            let _ = released.recv();
        };
        PAUSE.set(Some((reading, Box::new(pause))));
        call(table);
        PAUSE.take();
    });
    let _ = stopped.recv();
    move || {
        drop(held);
        thread.join().unwrap();
    }
}

fn begin_change(table: &Table, reading: usize, policy: AnyPolicy) -> impl FnOnce() + use<> {
    begin(table, reading, move |table| table.set_policy(policy).unwrap())
}

#[test]
fn refusing_table_evicts_nobody_for_a_key_that_recovers_while_it_is_copied() {
    for reading in READINGS {
        let (table, clock) = table(bucket(1, 5), WhenFull::Refuse);
        KEYS.for_each(|key| table.charge(&key, 1 + key % 2 * 4));
        let finish_change = begin_change(&table, reading, bucket(1, 6).into());
        clock.advance(secs(1));
        let recovered = KEYS.step_by(2);
        let admitted = NEW_KEYS.chain(recovered).filter(|key| table.try_acquire(key, 4).is_ok());
        let admitted = Vec::from_iter(admitted);
        finish_change();
        assert_eq!(table.occupancy().evicted, 0, "at reading {reading}");
        // Only the slot that is being copied can be held back.
        let new_keys = admitted.iter().filter(|key| NEW_KEYS.contains(key)).count();
        assert!(new_keys >= NEW_KEYS.count() - 1, "at reading {reading}");
        let mut spent = KEYS.filter(|key| key % 2 == 1).chain(admitted);
        assert!(spent.all(|key| table.available(&key) == 2), "at reading {reading}");
    }
}

#[test]
fn reset_during_a_change_holds_when_a_new_key_requests_the_slot() {
    for reading in READINGS {
        let (table, _) = table(bucket(0, 5), WhenFull::Refuse);
        KEYS.for_each(|key| table.charge(&key, 3));
        let finish_change = begin_change(&table, reading, bucket(0, 6).into());
        table.reset(&0);
        table.charge(&NEW_KEYS.start, 1);
        table.reset(&NEW_KEYS.start);
        finish_change();
        assert_eq!(table.available(&0), 6, "at reading {reading}");
    }
}

#[test]
fn reset_during_a_change_holds_when_an_earlier_new_key_requests_the_slot() {
    for reading in READINGS {
        let (table, _) = table(bucket(0, 5), WhenFull::Evict);
        KEYS.for_each(|key| table.charge(&key, 3));
        let finish_charge = begin(&table, 0, |table| table.charge(&NEW_KEYS.start, 4));
        let finish_change = begin_change(&table, reading, bucket(0, 6).into());
        table.reset(&0);
        finish_charge();
        table.reset(&NEW_KEYS.start);
        finish_change();
        assert_eq!(table.available(&0), 6, "at reading {reading}");
    }
}

/// A window counts a bucket's debt from when it falls due, by which time all others have recovered.
#[test]
fn migrated_debt_takes_no_live_keys_slot() {
    for reading in READINGS {
        let (table, _) = table(bucket(1, 5), WhenFull::Evict);
        (0..8).for_each(|key| table.charge(&key, 100));
        let fixed = FixedWindow::new(Rate::per_second(5)).into();
        let finish_change = begin_change(&table, reading, fixed);
        NEW_KEYS.for_each(|key| table.charge(&key, 5));
        assert_eq!(table.available(&NEW_KEYS.start), 0, "at reading {reading}");
        finish_change();
        assert!((0..8).chain(NEW_KEYS).all(|key| table.available(&key) == 0), "at {reading}");
    }
}

#[test]
fn paused_new_key_follows_a_change_without_being_denied() {
    for when_full in [WhenFull::Evict, WhenFull::Refuse] {
        let (table, _) = table(bucket(0, 5), when_full);
        KEYS.for_each(|key| table.charge(&key, 3));
        table.reset(&0);
        let finish_charge = begin(&table, 0, |table| table.charge(&NEW_KEYS.start, 4));
        table.set_policy(bucket(0, 6)).unwrap();
        finish_charge();
        assert_eq!((table.available(&NEW_KEYS.start), table.occupancy().refused), (2, 0));
    }
}

#[test]
fn copy_that_is_made_again_keeps_its_slot_and_none_of_its_old_times() {
    let sliding = |limit| SlidingWindow::new(Rate::per_second(limit));
    for reading in READINGS {
        let (table, clock) = table(sliding(10), WhenFull::Refuse);
        for now in [0, 300, 600] {
            clock.set(millis(now));
            KEYS.for_each(|key| table.charge(&key, 2));
        }
        let finish_change = begin_change(&table, reading, sliding(11).into());
        clock.set(millis(1_100));
        KEYS.for_each(|key| table.charge(&key, 3));
        finish_change();
        assert!(KEYS.into_iter().all(|key| table.available(&key) == 4), "at reading {reading}");
    }
}

/// The first caller is paused with its slot pending, after it has found the table still open.
#[test]
fn pending_slot_is_not_opened_behind_a_change() {
    let competitors =
        [(WhenFull::Evict, 0), (WhenFull::Refuse, 0), (WhenFull::Refuse, NEW_KEYS.start)];
    for (reading, (when_full, competitor)) in
        READINGS.flat_map(|at| competitors.map(|competitor| (at, competitor)))
    {
        let (table, clock) = table(bucket(1, 4), when_full);
        // A key is evicted and the clock steps back, so that opening a slot takes a new reading.
        table.charge(&0, 1);
        clock.set(secs(2));
        table.set_policy(bucket(1, 5)).unwrap();
        clock.set(secs(1));
        KEYS.skip(1).for_each(|key| table.charge(&key, 5));

        let (grants, granted) = mpsc::channel();
        let acquire = move |table: &Table, key| {
            table.try_acquire(&key, 4).into_iter().for_each(|_| grants.send(key).unwrap());
        };
        let first = acquire.clone();
        let finish_first = begin(&table, 1, move |table| first(&table, 0));
        let finish_change = begin_change(&table, reading, bucket(1, 6).into());
        acquire(&table, competitor);
        finish_first();
        finish_change();
        clock.set(millis(2_500));
        let left = Vec::from_iter(granted.try_iter().map(|key| table.available(&key)));
        assert_eq!(left, [2], "{when_full:?} at reading {reading}, against key {competitor}");
    }
}

#[test]
fn key_evicted_by_change_gains_nothing_from_stale_reading() {
    for when_full in [WhenFull::Evict, WhenFull::Refuse] {
        for reading in READINGS {
            let (table, clock) = table(bucket(4, 4), when_full);
            KEYS.for_each(|key| table.charge(&key, if key == 0 { 4 } else { 100 }));
            clock.set(secs(2));
            let finish_change = begin_change(&table, reading, bucket(5, 4).into());
            let is_granted = table.try_acquire_at(&0, 4, Timestamp::default()).is_ok();
            finish_change();
            let left = if is_granted { 0 } else { 4 };
            assert_eq!(table.available(&0), left, "{when_full:?} at reading {reading}");
        }
    }
}

/// Some of the keys are outside their home group, where a lost CAS is tried again in place.
#[test]
fn paused_charge_does_not_land_on_the_evictor() {
    for victim in KEYS {
        let (table, _) = table(bucket(0, 9), WhenFull::Evict);
        KEYS.for_each(|key| table.charge(&key, if key == victim { 1 } else { 2 }));
        let finish_charge = begin(&table, 0, move |table| table.charge(&victim, 4));
        table.charge(&NEW_KEYS.start, 3);
        finish_charge();
        assert_eq!([victim, NEW_KEYS.start].map(|key| table.available(&key)), [5, 6]);
    }
}

#[test]
fn key_is_not_denied_for_having_taken_the_last_slot_itself() {
    let calls: [fn(Table); 2] = [
        |table| assert!(table.try_acquire(&0, 1).is_ok()),
        |table| assert!(table.peek(&0, 1).is_ok()),
    ];
    for call in calls {
        let (table, _) = table(bucket(0, 5), WhenFull::Refuse);
        KEYS.skip(1).for_each(|key| table.charge(&key, 1));
        let finish_call = begin(&table, 0, call);
        table.charge(&0, 1);
        finish_call();
    }
}
