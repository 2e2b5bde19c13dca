//! What the threads of the default clock share: the Unix time, and trust in the counter.

use std::sync::Arc;

use crate::clock::default::sources::OsClocks;
use crate::clock::default::unix_time::{Sample, UnixTime};
use crate::clock::default::watchdog::Watchdog;
use crate::loom_tests::explore::{explore, in_parallel};
use crate::units::{Nanos, Timestamp};

const SECOND: u64 = 1_000_000_000;

/// The OS clocks as one call finds them, in seconds.
#[derive(Clone, Copy)]
struct Os {
    monotonic: u64,
    wall: u64,
}

impl OsClocks for Os {
    fn monotonic(&self) -> Nanos {
        Nanos(self.monotonic * SECOND)
    }

    fn wall(&self) -> Timestamp {
        Timestamp(self.wall * SECOND)
    }
}

const START: Os = Os { monotonic: 0, wall: 5_000 };

#[test]
fn reader_that_skips_the_wall_clock_has_caught_up_with_it() {
    let resumed = Os { monotonic: 1_000, wall: 9_000 };
    let readings = explore(move || {
        let time = Arc::new(UnixTime::new(&START));
        in_parallel(2, move |_| time.now(&resumed))
    });
    assert_eq!(readings, [[resumed.wall(); 2]]);
}

#[test]
fn wall_clock_set_back_in_a_race_takes_no_reading_back() {
    let walls = [9_000, 7_000].map(|wall| Os { monotonic: 1_000, wall });
    let outcomes = explore(move || {
        let time = Arc::new(UnixTime::new(&START));
        let shared = Arc::clone(&time);
        let readings = in_parallel(2, move |thread| {
            [shared.follow(Sample::take(&walls[thread])), shared.now(&walls[1])]
        });
        (readings, time.now(&walls[1]))
    });
    assert!(outcomes.len() > 1, "the second thread may or may not see the first one's time");
    for (readings, last) in outcomes {
        assert!(readings.iter().all(|[first, second]| first <= second), "{readings:?}");
        assert_eq!((readings[0], last), ([walls[0].wall(); 2], walls[0].wall()));
    }
}

#[test]
fn one_racing_thread_queries_kernel() {
    for verdict in [false, true] {
        let outcomes = explore(move || {
            let watchdog = Arc::new(Watchdog::new());
            let shared = Arc::clone(&watchdog);
            let query_count = in_parallel(2, move |_| {
                let mut query_count = 0;
                shared.check(Nanos(SECOND), || {
                    query_count += 1;
                    verdict
                });
                query_count
            });
            (query_count.iter().sum::<u32>(), watchdog.has_rejected())
        });
        assert_eq!(outcomes, [(1, verdict)]);
    }
}

#[test]
fn check_never_undoes_a_rejection() {
    let outcomes = explore(|| {
        let watchdog = Arc::new(Watchdog::new());
        let shared = Arc::clone(&watchdog);
        in_parallel(2, move |thread| match thread {
            0 => shared.reject(),
            _ => shared.check(Nanos(SECOND), || false),
        });
        watchdog.has_rejected()
    });
    assert_eq!(outcomes, [true]);
}
