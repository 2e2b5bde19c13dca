//! Random policies, and random calls that are checked against a [`Model`].

use std::time::Duration;

use fastrand::Rng;
use tidegate::{AnyPolicy, Clock, FixedWindow, Keyed, Limiter, ManualClock, Rate, SlidingWindow};

use super::model::Model;
use super::{Outcome, YEAR, buckets, secs};

/// The methods that a limiter and one key of a table have in common.
pub trait Subject {
    fn try_acquire(&self, cost: u64) -> Outcome;
    fn peek(&self, cost: u64) -> Outcome;
    fn available(&self) -> u64;
    fn take_up_to(&self, max: u64) -> u64;
    fn charge(&self, cost: u64);
    fn refund(&self, amount: u64);
    fn reset(&self);
}

macro_rules! subject {
    ($type:ty, |$this:ident| $limiter:expr $(, $key:expr)?) => {
        impl Subject for $type {
            fn try_acquire(&$this, cost: u64) -> Outcome { $limiter.try_acquire($($key,)? cost) }
            fn peek(&$this, cost: u64) -> Outcome { $limiter.peek($($key,)? cost) }
            fn available(&$this) -> u64 { $limiter.available($($key)?) }
            fn take_up_to(&$this, max: u64) -> u64 { $limiter.take_up_to($($key,)? max) }
            fn charge(&$this, cost: u64) { $limiter.charge($($key,)? cost) }
            fn refund(&$this, amount: u64) { $limiter.refund($($key,)? amount) }
            fn reset(&$this) { $limiter.reset($($key)?) }
        }
    };
}
subject!(Limiter<AnyPolicy, ManualClock>, |self| self);
subject!((&Keyed<u64, AnyPolicy, ManualClock>, u64), |self| self.0, &self.1);

/// A number from 1 to `max`, with every order of magnitude about as likely.
pub fn random_size(rng: &mut Rng, max: u64) -> u64 {
    let halvings = rng.u32(0..=max.max(1).ilog2());
    rng.u64(1..=(max >> halvings).max(1))
}

/// A policy from anywhere in the promised range, and for how many nanoseconds it keeps time.
pub fn random_model(rng: &mut Rng) -> (Model, u64) {
    let year = YEAR.as_nanos() as u64;
    let round = [1, 60, 3_600, 86_400, 31_557_600].map(|seconds| secs(seconds).as_nanos() as u64);
    let period =
        if rng.bool() { round[rng.usize(..5)] } else { 1_000 + random_size(rng, year - 1_000) };
    let amount = match rng.u8(..10) {
        0 => period * 20,
        1 => period,
        2..5 => random_size(rng, 1_000),
        _ => random_size(rng, period * 20),
    };
    let rate = Rate::new(amount, Duration::from_nanos(period));
    // Up to 30,000 years of refill.
    let max = (u128::from(amount).saturating_mul(10u128.pow(21)) / u128::from(period)).min(1 << 50)
        as u64;
    let burst = if rng.bool() { amount.min(max) } else { random_size(rng, max) };
    let segments = if rng.bool() { 16 } else { random_size(rng, 1_024) as u32 };
    let policy = match rng.usize(..7) {
        kind @ 0..3 => buckets(rate, burst)[kind],
        3 | 4 => FixedWindow::new(rate).into(),
        // The very largest counts do not fit beside many segments.
        _ if amount >= 1 << 35 => return random_model(rng),
        _ => SlidingWindow::new(rate).segments(segments).into(),
    };
    (Model::new(policy, segments), if amount <= period { 100 * year } else { 10 * year })
}

/// Moves the clock on by nothing, a little or decades, staying below 99% of `lifetime`.
pub fn advance_clock(rng: &mut Rng, clock: &ManualClock, policy: AnyPolicy, lifetime: u64) {
    let (period, now) = (policy.rate().period().as_nanos() as u64, clock.now().as_nanos());
    let step = match rng.u8(..100) {
        0 => lifetime - rng.u64(..lifetime / 10),
        1..30 => 0,
        30..35 => period - now % period - rng.u64(..2),
        35..55 => rng.u64(..=3 * period.div_ceil(policy.rate().amount())),
        55..75 => rng.u64(..=period / 8),
        _ => random_size(rng, 2 * period),
    };
    if now + step < lifetime / 100 * 99 {
        clock.advance(Duration::from_nanos(step));
    }
}

pub struct Oracle<'a> {
    pub subject: &'a dyn Subject,
    pub model: &'a mut Model,
    pub clock: &'a ManualClock,
    pub lifetime: u64,
}

impl Oracle<'_> {
    /// Makes one random call and checks everything that it reports.
    pub fn call(&mut self, rng: &mut Rng) {
        let (subject, now) = (self.subject, self.clock.now().as_nanos());
        let (limit, available) = (self.model.policy.limit(), self.check_available(now));
        let cost = match rng.u8(..8) {
            0 => available,
            1 => available + 1,
            2 => rng.u64(0..3),
            3 => rng.u64(..=limit),
            _ => random_size(rng, limit + 1),
        };
        // A window need not count exactly once it is charged past its limit.
        let is_countable = !self.model.is_window() || *self.model.spent(now).end() <= limit.into();
        let rate = self.model.policy.rate();
        let debt = (self.model.spent(now).end() + u128::from(cost)).saturating_sub(limit.into());
        let debt_ends =
            debt * rate.period().as_nanos() / u128::from(rate.amount()) + u128::from(now);
        match rng.u8(..20) {
            0 if self.model.is_window() || debt_ends < self.lifetime.into() => {
                subject.charge(cost);
                self.model.spend(now, cost);
            }
            1 | 2 if is_countable => {
                subject.refund(cost);
                self.model.refund(cost);
            }
            3 if rng.bool() => {
                subject.reset();
                self.model.reset();
            }
            4 | 5 => {
                assert_eq!(subject.take_up_to(cost), cost.min(available));
                self.model.spend(now, cost.min(available));
            }
            _ => self.acquire(now, cost, available),
        }
    }

    fn check_available(&self, at: u64) -> u64 {
        let (available, allowed) = (self.subject.available(), self.model.available(at));
        assert!(
            allowed.contains(&available),
            "{available} not in {allowed:?} at {at}: {:?}",
            self.model
        );
        available
    }

    fn acquire(&mut self, now: u64, cost: u64, available: u64) {
        let (limit, peeked) = (self.model.policy.limit(), self.subject.peek(cost));
        let outcome = self.subject.try_acquire(cost);
        assert_eq!(outcome, peeked, "{:?}", self.model);
        assert_eq!(outcome.is_ok(), cost <= available, "{:?}", self.model);
        match outcome {
            Ok(granted) => {
                self.model.spend(now, cost);
                assert_eq!((granted.limit(), granted.remaining()), (limit, available - cost));
                self.check_wait(now, limit, granted.full_after(), cost > 0);
            }
            Err(denied) => {
                assert_eq!((denied.limit(), denied.remaining()), (limit, available));
                // A refund can leave a sliding window's newest segment empty.
                let is_tight = !matches!(self.model.policy, AnyPolicy::SlidingWindow(_));
                self.check_wait(now, limit, denied.full_after(), is_tight);
                match denied.retry_after() {
                    wait if cost > limit => assert_eq!(wait, None),
                    wait => self.check_wait(now, cost, wait.unwrap_or(Duration::MAX), true),
                }
            }
        }
    }

    /// Waiting is enough for `cost`, and if `is_tight` a microsecond less is not.
    fn check_wait(&self, now: u64, cost: u64, wait: Duration, is_tight: bool) {
        let available_at = |at: u64| {
            self.clock.set(Duration::from_nanos(at));
            self.check_available(at)
        };
        let end = wait.as_nanos() + u128::from(now);
        if end <= self.lifetime.into() {
            assert!(available_at(end as u64) >= cost, "{wait:?} is too short: {:?}", self.model);
        }
        let too_early = (end.min(self.lifetime.into()) as u64).saturating_sub(1_001);
        if is_tight && too_early > now {
            assert!(available_at(too_early) < cost, "{wait:?} is too long: {:?}", self.model);
        }
        self.clock.set(Duration::from_nanos(now));
    }
}
