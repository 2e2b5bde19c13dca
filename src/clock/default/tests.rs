//! The default clock on a simulated host, with faults injected into its counter and OS clocks.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::calibration::{Scale, Ticks};
use super::interpolator::{Interpolator, Timekeeper};
use super::sources::{CpuCounter, OsClocks};
use crate::units::{Nanos, Timestamp};
use crate::{AnyPolicy, Clock, FixedWindow, Limiter, Rate, SlidingWindow, TokenBucket};

const MICRO: i64 = 1_000;
const MILLI: i64 = 1_000 * MICRO;
const SECOND: i64 = 1_000 * MILLI;
const HOUR: i64 = 3_600 * SECOND;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 365 * DAY;
/// 08:00 UTC on 15 January 2027.
const START: i64 = 1_800_000_000 * SECOND;
const TICKS_PER_NANO: i64 = 3;

#[derive(Default)]
struct State {
    /// True nanoseconds since the process started, less any suspend.
    awake: i64,
    /// The wall clock less `awake`.
    wall_offset: i64,
    /// How far the current core's counter is ahead of `awake`, in nanoseconds.
    counter_offset: i64,
    counter_ppm: i64,
    monotonic_ppm: i64,
    is_rejected: bool,
    /// The time that a reading of the wall clock takes to return.
    wall_delay: i64,
    counter_reads: u64,
    monotonic_reads: u64,
    kernel_checks: u64,
}

impl State {
    fn awake_off_by(&self, ppm: i64) -> i64 {
        self.awake + (i128::from(self.awake) * i128::from(ppm) / 1_000_000) as i64
    }
}

#[derive(Clone)]
struct FakeHost(Arc<Mutex<State>>);

impl FakeHost {
    fn new(configure: impl FnOnce(&mut State)) -> Self {
        let mut state = State { wall_offset: START, counter_offset: 5 * HOUR, ..State::default() };
        configure(&mut state);
        Self(Arc::new(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn run(&self, nanos: i64) {
        self.state().awake += nanos;
    }

    /// The first thread of a new process.
    fn start(&self) -> Thread {
        let keeper = Arc::new(Timekeeper::new(self.clone()));
        Thread { host: self.clone(), keeper, interpolator: Mutex::new(Interpolator::new()) }
    }
}

impl OsClocks for FakeHost {
    fn monotonic(&self) -> Nanos {
        let mut state = self.state();
        state.monotonic_reads += 1;
        Nanos(state.awake_off_by(state.monotonic_ppm) as u64)
    }

    fn wall(&self) -> Timestamp {
        let mut state = self.state();
        let wall = (state.wall_offset as u64).saturating_add(state.awake as u64);
        state.awake += state.wall_delay;
        Timestamp(wall)
    }
}

impl CpuCounter for FakeHost {
    fn ticks(&self) -> Ticks {
        let mut state = self.state();
        state.counter_reads += 1;
        let nanos = state.awake_off_by(state.counter_ppm) + state.counter_offset;
        Ticks((nanos * TICKS_PER_NANO) as u64)
    }

    fn nominal_scale(&self) -> Scale {
        Scale::new(Nanos(1), Ticks(TICKS_PER_NANO as u64))
    }

    fn is_rejected_by_kernel(&self) -> bool {
        let mut state = self.state();
        state.kernel_checks += 1;
        state.is_rejected
    }
}

/// The clock as one thread sees it.
struct Thread {
    host: FakeHost,
    keeper: Arc<Timekeeper<FakeHost>>,
    interpolator: Mutex<Interpolator>,
}

impl Thread {
    fn spawn(&self) -> Self {
        let (host, keeper) = (self.host.clone(), Arc::clone(&self.keeper));
        Self { host, keeper, interpolator: Mutex::new(Interpolator::new()) }
    }

    /// How far a reading is ahead of the wall clock.
    fn error(&self) -> i64 {
        let now = self.now().0 as i64;
        let state = self.host.state();
        now - (state.wall_offset + state.awake)
    }

    /// The largest error in `count` readings, `gap` apart. None of them may step back.
    fn measure_max_error(&self, count: usize, gap: i64) -> i64 {
        let mut last = self.now();
        let error = |_| {
            self.host.run(gap);
            let now = self.now();
            assert!(now >= last, "{now:?} after {last:?}");
            last = now;
            self.error().abs()
        };
        (0..count).map(error).max().unwrap()
    }
}

impl Clock for Thread {
    fn now(&self) -> Timestamp {
        let interpolator = self.interpolator.lock().unwrap();
        interpolator.at(self.host.ticks()).unwrap_or_else(|| interpolator.refresh(&self.keeper))
    }
}

fn policies(rate: Rate) -> [AnyPolicy; 3] {
    [TokenBucket::new(rate).into(), FixedWindow::new(rate).into(), SlidingWindow::new(rate).into()]
}

/// How many of `count` calls, `gap` apart, are denied.
fn count_denials(
    limiter: &Limiter<AnyPolicy, &Thread>,
    on: &FakeHost,
    count: usize,
    gap: i64,
) -> usize {
    let is_denied = |_: &usize| {
        on.run(gap);
        limiter.try_acquire(1).is_err()
    };
    (0..count).filter(is_denied).count()
}

#[test]
fn reliable_counter_avoids_os_clock_reads() {
    let host = FakeHost::new(|_| {});
    let clock = host.start();
    assert!(clock.measure_max_error(100_000, MICRO) <= 2);
    let state = host.state();
    assert!((100..=105).contains(&state.monotonic_reads), "{}", state.monotonic_reads);
    assert_eq!(state.kernel_checks, 1);
}

#[test]
fn every_call_passes_after_the_counter_restarts_in_a_suspend() {
    for policy in policies(Rate::per_second(10)) {
        let host = FakeHost::new(|_| {});
        let clock = host.start();
        let limiter = Limiter::with_clock(policy, &clock).unwrap();
        assert_eq!(count_denials(&limiter, &host, 60, SECOND), 0);

        host.state().wall_offset += 8 * HOUR;
        host.state().counter_offset = -60 * SECOND;
        assert_eq!(count_denials(&limiter, &host, 3_600, SECOND), 0, "{policy:?}");
        assert!(!clock.keeper.uses_counter());
        assert!(clock.measure_max_error(1_000, 10 * MICRO) <= MICRO);
    }
}

#[test]
fn suspend_counts_whether_or_not_the_counter_ran_through_it() {
    for counted in [0, 8 * HOUR] {
        let host = FakeHost::new(|_| {});
        let clock = host.start();
        clock.now();
        host.run(100 * MILLI);
        host.state().wall_offset += 8 * HOUR;
        host.state().counter_offset += counted;
        assert!(clock.measure_max_error(1_000, 10 * MICRO) <= 2);
        assert!(clock.keeper.uses_counter());
    }
}

#[test]
fn nothing_is_denied_on_cores_whose_counters_are_apart() {
    for (policy, first_hop) in
        policies(Rate::per_second(100)).into_iter().flat_map(|policy| [(policy, 1), (policy, -1)])
    {
        let host = FakeHost::new(|_| {});
        let clock = host.start();
        let limiter = Limiter::with_clock(policy, &clock).unwrap();
        for hop in [first_hop, -first_hop].repeat(100) {
            host.state().counter_offset += hop * 1_600 * MILLI;
            assert!(clock.error().abs() <= MILLI);
            assert_eq!(count_denials(&limiter, &host, 7, 20 * MILLI), 0, "{policy:?}");
        }
        assert!(!clock.keeper.uses_counter());
    }
}

#[test]
fn step_back_that_cancels_the_time_passed_is_over_in_a_millisecond() {
    let host = FakeHost::new(|_| {});
    let clock = host.start();
    let before = clock.now();
    host.run(1_600 * MILLI);
    host.state().counter_offset -= 1_600 * MILLI;
    assert_eq!(clock.now(), before);
    host.run(MILLI);
    assert!(clock.error().abs() <= 2);
}

#[test]
fn threads_that_stay_on_cores_whose_counters_are_apart_agree() {
    let host = FakeHost::new(|_| {});
    let first = host.start();
    let second = first.spawn();
    for _ in 0..10_000 {
        for (thread, ahead) in [(&first, 0), (&second, 1_600 * MILLI)] {
            host.run(7 * MICRO);
            host.state().counter_offset = ahead;
            assert!(thread.error().abs() <= 2);
        }
    }
    assert!(first.keeper.uses_counter());
}

#[test]
fn day_ends_at_midnight_after_a_month_of_drift() {
    let drifts = [(400, 0), (-400, 0), (400, 400), (-400, -400)];
    for ((counter_ppm, monotonic_ppm), gap) in
        drifts.into_iter().flat_map(|drift| [(drift, 60 * SECOND), (drift, 30 * DAY)])
    {
        let host = FakeHost::new(|state| {
            (state.counter_ppm, state.monotonic_ppm) = (counter_ppm, monotonic_ppm);
        });
        let clock = host.start();
        let limiter = Limiter::with_clock(FixedWindow::new(Rate::per_day(1)), &clock).unwrap();
        assert!(clock.measure_max_error((30 * DAY / gap) as usize, gap) <= MICRO);

        limiter.try_acquire(1).unwrap();
        let wait = limiter.try_acquire(1).unwrap_err().retry_after().unwrap();
        assert!(wait.abs_diff(Duration::from_secs(16 * 3_600)) <= Duration::from_micros(1));
    }
}

#[test]
fn wrong_calibration_is_corrected_without_a_step_back() {
    for ppm in [400, -400, 16_000, -16_000] {
        let clock = FakeHost::new(|state| state.counter_ppm = ppm).start();
        // At first a reading is off by up to a segment's drift: about 1 ns for each ppm.
        assert!(clock.measure_max_error(60_000, MICRO) <= ppm.abs() * 102 / 100, "{ppm}");
        assert!(clock.measure_max_error(60_000, MICRO) <= 5, "{ppm}");
        assert!(clock.keeper.uses_counter());
    }
}

#[test]
fn wall_clock_set_back_only_slows_time_by_a_thousandth() {
    for (policy, is_rejected) in policies(Rate::per_second(10))
        .into_iter()
        .flat_map(|policy| [(policy, false), (policy, true)])
    {
        let host = FakeHost::new(|state| state.is_rejected = is_rejected);
        let clock = host.start();
        let limiter = Limiter::with_clock(policy, &clock).unwrap();
        host.state().wall_offset -= 10 * SECOND;
        assert_eq!(count_denials(&limiter, &host, 5_000, SECOND / 5), 0, "{policy:?}");
        assert!((clock.error() - 9 * SECOND).abs() <= MICRO);
        assert!(clock.measure_max_error(10_000, 300) <= 9 * SECOND + MICRO);

        host.run(9_000 * SECOND);
        assert!(clock.measure_max_error(10_000, MICRO) <= MICRO);
    }
}

#[test]
fn wall_clock_that_flaps_refills_only_once() {
    let host = FakeHost::new(|_| {});
    let clock = host.start();
    let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_hour(5)), &clock).unwrap();
    let taken = [0, DAY, -DAY, DAY, -DAY].map(|step| {
        host.state().wall_offset += step;
        host.run(SECOND);
        limiter.take_up_to(u64::MAX)
    });
    assert_eq!(taken, [5, 5, 0, 0, 0]);
}

#[test]
fn jump_past_limiter_lifetime_is_ignored() {
    for policy in policies(Rate::per_second(10)) {
        let host = FakeHost::new(|_| {});
        let clock = host.start();
        let limiter = Limiter::with_clock(policy, &clock).unwrap();
        host.state().wall_offset += 200 * YEAR;
        assert_eq!(count_denials(&limiter, &host, 100, SECOND), 0, "{policy:?}");
        host.state().wall_offset -= 200 * YEAR;
        host.run(SECOND);
        assert!(clock.error().abs() <= 2);
    }
}

#[test]
fn wall_clock_at_either_end_of_its_range_is_survived() {
    for (wall, expected) in [(0, 2 * MILLI as u64), (u64::MAX, u64::MAX)] {
        let host = FakeHost::new(|state| state.wall_offset = wall as i64);
        let clock = host.start();
        for _ in 0..4 {
            clock.now();
            host.run(500 * MICRO);
        }
        assert!(clock.now().0.abs_diff(expected) <= 2);
    }
}

#[test]
fn counter_that_the_kernel_has_rejected_is_never_used() {
    let host = FakeHost::new(|state| (state.is_rejected, state.counter_ppm) = (true, 500_000));
    let clock = host.start();
    assert!(!clock.keeper.uses_counter());
    clock.interpolator.lock().unwrap().refresh(&clock.keeper);
    assert_eq!(host.state().counter_reads, 0);
    assert!(clock.measure_max_error(10_000, MICRO) <= MICRO);
}

#[test]
fn later_rejection_reaches_every_thread_within_ten_seconds() {
    let host = FakeHost::new(|_| {});
    let first = host.start();
    let second = first.spawn();
    host.state().is_rejected = true;
    host.run(10 * SECOND - 500 * MICRO);
    second.now();
    assert!(first.keeper.uses_counter());

    host.run(500 * MICRO);
    first.now();
    host.run(MILLI);
    for thread in [first, second] {
        thread.now();
        assert_eq!(thread.interpolator.lock().unwrap().at(host.ticks()), None);
    }
    assert_eq!(host.state().kernel_checks, 2);
}

#[test]
fn pause_while_reading_the_os_clocks_leaves_no_error_behind() {
    let host = FakeHost::new(|_| {});
    let clock = host.start();
    clock.now();
    host.run(100 * SECOND);
    host.state().wall_delay = 10 * MILLI;
    clock.now();
    host.state().wall_delay = 0;
    assert!(clock.error().abs() <= 2);
}

#[test]
fn slow_os_clocks_are_still_read_only_once_a_millisecond() {
    let host = FakeHost::new(|state| state.wall_delay = 5 * MICRO);
    let clock = host.start();
    assert!(clock.measure_max_error(10_000, MICRO) <= 6 * MICRO);
    assert!(host.state().monotonic_reads <= 15);
}

#[test]
fn no_mix_of_counter_faults_runs_more_than_a_millisecond_ahead() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let host = FakeHost::new(|state| state.counter_ppm = random.i64(-20_000..20_000));
        let clock = host.start();
        for _ in 0..500 {
            let size = 10i64.pow(random.u32(..11));
            // Odd seeds only jump ahead, so that their counter stays in use.
            let min_jump = if seed % 2 == 0 { -size } else { 0 };
            if random.u8(..8) == 0 {
                host.state().counter_offset += random.i64(min_jump..=size);
            } else {
                host.run(random.i64(0..size));
            }
            assert!(clock.error() <= MILLI, "seed {seed}");
        }
    }
}
