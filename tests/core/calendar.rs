//! Fixed windows that follow the calendar.

use std::time::Duration;

use tidegate::{
    AnyPolicy, Changeable, Clock, FixedWindow, Keyed, Limiter, ManualClock, Rate, SlidingWindow,
    Timestamp, TokenBucket,
};

use crate::common::{DAY, YEAR, limiter, race, secs, wait};

const NANO: Duration = Duration::from_nanos(1);

/// The time since the Unix epoch of `2027-01-31T12:00+01`, or of a date's start in UTC.
fn at(text: &str) -> Duration {
    let text = if text.contains('T') { text.into() } else { format!("{text}T00:00Z") };
    text.parse::<jiff::Timestamp>().unwrap().as_duration().try_into().unwrap()
}

fn window(rate: &str) -> FixedWindow {
    FixedWindow::new(rate.parse().unwrap())
}

fn clock_at(time: Duration) -> ManualClock {
    let clock = ManualClock::new();
    clock.set(time);
    clock
}

/// Spends everything at the first time, and checks that each later one is the next boundary.
#[track_caller]
fn assert_boundaries(policy: FixedWindow, times: &[Duration]) {
    // The boundaries are the same whenever the limiter was made.
    for created in [times[0], times[0].saturating_sub(400 * DAY + NANO)] {
        let clock = clock_at(created);
        let limiter = Limiter::with_clock(policy, clock.clone()).unwrap();
        for (&now, &boundary) in times.iter().zip(&times[1..]) {
            clock.set(now);
            let full_after = limiter.try_acquire(1).map(|granted| granted.full_after());
            assert_eq!(full_after, Ok(boundary - now), "{policy:?} at {now:?}");
            clock.set(boundary - NANO);
            assert_eq!(wait(limiter.try_acquire(1)), Some(NANO), "{policy:?} at {boundary:?}");
        }
    }
}

fn times(list: &str) -> Vec<Duration> {
    list.split_whitespace().map(at).collect()
}

#[test]
fn weeks_start_on_monday_and_months_on_the_first() {
    let cases = [
        ("1/day", "2027-01-31T09:30Z 2027-02-01 2027-02-02"),
        ("1/week", "2027-01-02T16:00Z 2027-01-04 2027-01-11"),
        ("1/week", "1970-01-01 1970-01-05 1970-01-12"),
        ("1/2 weeks", "1970-01-01 1970-01-12 1970-01-26"),
        ("1/month", "2027-01-31T12:00Z 2027-02-01 2027-03-01 2027-04-01 2027-05-01"),
        ("1/month", "1970-01-01 1970-02-01"),
        ("1/month", "2028-02-01 2028-03-01"),
        ("1/month", "2100-02-28 2100-03-01"),
        ("1/month", "2400-02-28 2400-03-01"),
        ("1/3 months", "2027-02-14 2027-04-01 2027-07-01 2027-10-01 2028-01-01"),
        ("1/year", "2027-12-31 2028-01-01 2029-01-01"),
        ("0.5/month", "2027-01-02 2027-03-01 2027-05-01"),
    ];
    for (rate, boundaries) in cases {
        assert_boundaries(window(rate), &times(boundaries));
    }
}

#[test]
fn every_month_of_a_century_starts_on_its_first() {
    let first = |month: i16| at(&format!("{}-{:02}-01", 2027 + month / 12, month % 12 + 1));
    assert_boundaries(FixedWindow::new(Rate::per_month(1)), &Vec::from_iter((0..1_186).map(first)));
}

#[test]
fn other_policies_take_a_month_at_its_average() {
    let average = secs(2_630_016);
    let (bucket, _) = limiter(TokenBucket::new(Rate::per_month(1)));
    assert_eq!(bucket.try_acquire(1).unwrap().full_after(), average);
    let (sliding, _) = limiter(SlidingWindow::new(Rate::per_month(1)));
    assert_eq!(sliding.try_acquire(1).unwrap().full_after(), average + average / 16);
}

#[test]
fn month_on_the_default_clock_ends_on_the_first() {
    let rest = Limiter::new(window("1/month")).unwrap().try_acquire(1).unwrap().full_after();
    // Half a minute on, to allow for the time between the two readings.
    let boundary = jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now() + rest + secs(30));
    assert_eq!((boundary.day(), boundary.hour(), boundary.minute()), (1, 0, 0));
}

#[test]
fn calendar_counts_from_the_clocks_origin() {
    struct Late(Duration);

    impl Clock for Late {
        fn now(&self) -> Timestamp {
            (self.0 + at("2027-01-31")).into()
        }

        fn origin(&self) -> Timestamp {
            self.0.into()
        }
    }

    let limiter = Limiter::with_clock(window("1/month"), Late(secs(123_456))).unwrap();
    assert_eq!(limiter.try_acquire(1).unwrap().full_after(), DAY);
}

#[test]
fn clock_that_steps_back_over_a_boundary_creates_no_tokens() {
    let clock = clock_at(at("2027-01-15"));
    let table = Keyed::<u64, _, _>::with_clock(window("1/month"), 8, clock.clone()).unwrap();
    clock.set(at("2027-02-01"));
    table.try_acquire(&1, 1).unwrap();
    for now in times("2027-01-31 2027-02-02 2026-06-01 2027-02-28") {
        clock.set(now);
        assert_eq!(wait(table.try_acquire(&1, 1)), Some(at("2027-03-01") - now));
    }
}

#[test]
fn time_saturates_at_the_end() {
    for created in [Duration::ZERO, 580 * YEAR] {
        for rate in ["1/week", "1/month", "1/500 years"] {
            let clock = clock_at(created);
            let limiter = Limiter::with_clock(window(rate), clock.clone()).unwrap();
            clock.set(Duration::MAX);
            limiter.try_acquire(1).unwrap();
            assert_eq!(wait(limiter.try_acquire(1)), None, "{rate}");
        }
    }
}

#[test]
fn table_gives_last_months_slots_to_new_keys() {
    let clock = ManualClock::new();
    let table = Keyed::<u64, _, _>::with_clock(window("1/month"), 100, clock.clone()).unwrap();
    for month in 1..=12 {
        clock.set(at(&format!("2027-{month:02}-01")));
        let keys = month * 100..(month + 1) * 100;
        assert!(keys.clone().all(|key| table.try_acquire(&key, 1).is_ok()));
        clock.advance(27 * DAY);
        assert!(keys.clone().all(|key| table.try_acquire(&key, 1).is_err()));
    }
}

#[test]
fn usage_survives_a_change_to_a_month_until_the_first() {
    let clock = clock_at(at("2027-01-20"));
    let limiter = Limiter::with_clock(Changeable(window("10/day")), clock.clone()).unwrap();
    limiter.try_acquire(7).unwrap();
    limiter.set_policy(window("100/month")).unwrap();
    clock.set(at("2027-02-01") - NANO);
    assert_eq!(limiter.available(), 93);
    clock.advance(NANO);
    assert_eq!(limiter.available(), 100);
}

#[test]
fn changing_to_a_month_just_before_each_first_gains_one_refill_at_most() {
    let clock = clock_at(at("2027-01-01"));
    let bucket = AnyPolicy::from(TokenBucket::new(Rate::per_month(100)));
    let limiter = Limiter::with_clock(Changeable(bucket), clock.clone()).unwrap();
    let mut admitted = limiter.take_up_to(u64::MAX);
    for month in 2..=12 {
        clock.set(at(&format!("2027-{month:02}-01")) - secs(1));
        admitted += limiter.take_up_to(u64::MAX);
        limiter.set_policy(window("100/month")).unwrap();
        clock.advance(secs(2));
        admitted += limiter.take_up_to(u64::MAX);
        limiter.set_policy(bucket).unwrap();
    }
    // The first burst, eleven months of refill, and a window's one double burst.
    assert!((1_100..=1_300).contains(&admitted), "{admitted}");
}

#[test]
fn limiter_created_on_fast_clock_still_resets_windows() {
    let clock = clock_at(at("2027-06-15"));
    let limiter = Limiter::with_clock(window("1/month"), clock.clone()).unwrap();
    for now in times("2027-01-31 2027-02-28") {
        clock.set(now);
        assert_eq!(limiter.try_acquire(1).unwrap().full_after(), DAY);
    }
}

#[test]
fn threads_on_both_sides_of_a_boundary_get_each_month_once() {
    let (limiter, clock) = limiter(window("1000/month"));
    clock.set(at("2027-01-31"));
    limiter.try_acquire(1_000).unwrap();
    let boundary = at("2027-02-01");
    let admitted = race(4, |_| {
        let admit = |turn: &u32| {
            clock.set(boundary - NANO * (turn % 2));
            limiter.try_acquire(1).is_ok()
        };
        (0..20_000).filter(admit).count() as u64
    });
    assert_eq!(admitted, 1_000);
}

#[cfg(feature = "time-zones")]
mod zones {
    use std::collections::HashSet;

    use jiff::tz::TimeZone;

    use super::*;

    fn zoned(rate: &str, zone: &str) -> FixedWindow {
        window(rate).time_zone(zone).unwrap()
    }

    #[test]
    fn windows_follow_the_local_clock() {
        let cases = [
            // Days of 23 and 25 hours.
            ("1/day", "Europe/Berlin", "2027-03-28T00:00+01 2027-03-29T00:00+02"),
            ("1/day", "Europe/Berlin", "2027-10-31T00:00+02 2027-11-01T00:00+01"),
            ("1/week", "Europe/Berlin", "2027-03-24 2027-03-29T00:00+02 2027-04-05T00:00+02"),
            ("1/month", "Europe/Berlin", "2027-02-02 2027-03-01T00:00+01 2027-04-01T00:00+02"),
            ("1/year", "Pacific/Kiritimati", "2027-06-01 2028-01-01T00:00+14"),
            ("1/month", "America/New_York", "1970-01-01 1970-01-01T00:00-05 1970-02-01T00:00-05"),
            // Midnight does not exist, comes twice, or is put off at the last moment.
            ("1/day", "America/Havana", "2024-03-10 2024-03-10T01:00-04 2024-03-11T00:00-04"),
            ("1/day", "America/Havana", "2024-11-03 2024-11-03T00:00-04 2024-11-04T00:00-05"),
            ("1/day", "America/Santiago", "2024-04-06T00:00-03 2024-04-07T00:00-04"),
            // Samoa left out 30 December 2011.
            ("1/day", "Pacific/Apia", "2011-12-30 2011-12-31T00:00+14 2012-01-01T00:00+14"),
            ("1/day", "Asia/Kolkata", "2027-01-02 2027-01-03T00:00+05:30"),
            ("1/h", "Asia/Kolkata", "2027-01-02 2027-01-02T06:00+05:30 2027-01-02T07:00+05:30"),
            ("1/30m", "Asia/Kathmandu", "2027-01-02 2027-01-02T06:00+05:45"),
            // An hour is an hour, also when the clocks skip or repeat one.
            ("1/h", "Europe/Berlin", "2027-03-28T01:00+01 2027-03-28T03:00+02 2027-03-28T04:00+02"),
            ("1/h", "Europe/Berlin", "2027-10-31T02:00+02 2027-10-31T02:00+01 2027-10-31T03:00+01"),
            ("1/min", "Europe/Berlin", "2027-10-31T02:59+02 2027-10-31T02:00+01"),
            ("1/6h", "Europe/Berlin", "2027-10-31T00:00+02 2027-10-31T06:00+01"),
            (
                "1/2h",
                "Europe/Berlin",
                "2027-03-28T00:00+01 2027-03-28T03:00+02 2027-03-28T04:00+02",
            ),
            // Lord Howe Island moves its clocks by half an hour.
            ("1/h", "Australia/Lord_Howe", "2024-10-06T01:00+10:30 2024-10-06T03:00+11"),
            ("1/h", "Australia/Lord_Howe", "2024-04-07T01:30+10:30 2024-04-07T02:00+10:30"),
        ];
        for (rate, zone, boundaries) in cases {
            assert_boundaries(zoned(rate, zone), &times(boundaries));
        }
    }

    #[test]
    fn days_start_when_jiff_says_in_every_zone() {
        let names: Vec<_> = jiff::tz::db().available().collect();
        assert!(names.len() > 300);
        for name in names {
            let policy = zoned("1/day", name.as_str());
            let zone = TimeZone::get(name.as_str()).unwrap();
            let changes = zone.following("2024-01-01T00:00Z".parse().unwrap());
            for change in changes.step_by(25).take(4) {
                let date = zone.to_datetime(change.timestamp()).date();
                let days = date.yesterday().unwrap().series(jiff::Span::new().days(1)).take(4);
                let start = |day: jiff::civil::Date| zone.to_timestamp(day.into()).unwrap();
                let starts = days.map(|day| start(day).as_duration().try_into().unwrap());
                assert_boundaries(policy, &Vec::from_iter(starts));
            }
        }
    }

    #[test]
    fn zone_is_the_same_however_it_is_typed() {
        let names = ["Europe/Berlin", " europe/berlin ", "Asia/Tokyo", "UTC", "utc"];
        let policies: HashSet<_> = names.map(|name| zoned("1/day", name)).into();
        assert_eq!(policies.len(), 3);
        assert!(policies.contains(&window("1/day")));
    }

    #[test]
    fn errors_suggest_valid_values() {
        let long = "x".repeat(100_000);
        for name in ["Berlin", "", "+01:00", "Etc/Unknown", "Europe", &long] {
            let message = window("1/day").time_zone(name).unwrap_err().to_string();
            assert!(message.contains("such as Europe/Berlin") && message.len() < 200, "{message}");
        }
        for rate in ["1/7m", "1/90m", "1/5h", "1/36h", "1/90s"] {
            let message = window(rate).time_zone("Europe/Berlin").unwrap_err().to_string();
            assert!(message.contains("cannot follow a time zone"), "{message}");
        }
        let never = FixedWindow::new(Rate::new(1, Duration::ZERO)).time_zone("Europe/Berlin");
        assert!(never.unwrap_err().to_string().contains("a rate needs a period"));
    }
}
