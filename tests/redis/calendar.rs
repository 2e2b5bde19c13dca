//! Windows of weeks, months and time zones turn on the server where they do locally.

use std::time::Duration;

use tidegate::{FixedWindow, Limiter, ManualClock};

use crate::common::{DAY, YEAR};
use crate::simulated::{EPOCH_MICROS, Simulated};
use crate::support::{expect_denial, tokens, try_acquire};

/// Thursday, 7 January 2027: the server's time when the simulated clock reads zero.
const EPOCH: Duration = Duration::from_micros(EPOCH_MICROS);
const MICRO: Duration = Duration::from_micros(1);

fn window(rate: &str) -> FixedWindow {
    FixedWindow::new(rate.parse().unwrap())
}

/// Walks over a few boundaries from each of `starts`, which are Unix times.
fn assert_same_boundaries(simulated: &Simulated, policy: FixedWindow, starts: &[Duration]) {
    for &start in starts {
        let (remote, clock) = (simulated.reset_and_open(tokens(policy)), ManualClock::new());
        let set = |now: Duration| (clock.set(now), simulated.clock.set(now - EPOCH));
        let mut now = start;
        set(now);
        let local = Limiter::with_clock(policy, clock.clone()).unwrap();
        for _ in 0..4 {
            set(now);
            let rest = local.try_acquire(1).unwrap().full_after();
            let context = format!("{policy:?} at {now:?}");
            assert_eq!(try_acquire(&remote, "key", 1).unwrap().full_after(), rest, "{context}");
            now += rest;
            set(now - MICRO);
            let wait = expect_denial(&remote, "key", 1).retry_after();
            assert_eq!(wait, Some(MICRO), "{context}");
        }
    }
}

#[test]
fn weeks_and_months_have_the_local_boundaries() {
    let simulated = Simulated::start();
    let starts = [0, 1, 23, 72, 73].map(|years| EPOCH + years * YEAR);
    for rate in ["1/week", "1/2 weeks", "1/month", "1/3 months", "1/year"] {
        assert_same_boundaries(&simulated, window(rate), &starts);
    }
}

#[cfg(feature = "time-zones")]
#[test]
fn zoned_windows_have_the_local_boundaries() {
    let simulated = Simulated::start();
    let zones = "Europe/Berlin America/Havana America/Santiago Australia/Lord_Howe Asia/Kathmandu";
    for zone in zones.split(' ') {
        let rules = jiff::tz::TimeZone::get(zone).unwrap();
        let changes = rules.following("2027-03-01T00:00Z".parse().unwrap()).step_by(55).take(4);
        let changes: Vec<_> =
            changes.map(|at| Duration::from_secs(at.timestamp().as_second() as u64)).collect();
        for rate in ["1/20m", "1/h", "1/2h", "1/day", "1/week", "1/month"] {
            let lead = rate.parse::<tidegate::Rate>().unwrap().period() * 3 / 2;
            let starts = Vec::from_iter(changes.iter().map(|at| *at - lead).chain([EPOCH]));
            assert_same_boundaries(&simulated, window(rate).time_zone(zone).unwrap(), &starts);
        }
    }
}

#[test]
fn a_clock_that_steps_back_into_last_month_adds_no_tokens() {
    let (quotas, clock) = crate::quotas(tokens(window("1/month")));
    clock.set(25 * DAY);
    try_acquire(&quotas, "key", 1).unwrap();
    clock.set(24 * DAY);
    assert_eq!(expect_denial(&quotas, "key", 1).retry_after(), Some(29 * DAY));
}
