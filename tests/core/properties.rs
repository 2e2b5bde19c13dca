//! Random calls against exact models, across the whole promised range.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{Clock, Limiter, ManualClock, Rate, TokenBucket};

use crate::common::model::assert_never_over;
use crate::common::oracle::{Oracle, advance_clock, random_model, random_size};
use crate::common::{YEAR, limiter, secs};

#[test]
fn every_operation_agrees_with_the_exact_model() {
    for seed in 0..2_000 {
        let rng = &mut Rng::with_seed(seed);
        let (mut model, lifetime) = random_model(rng);
        let (policy, clock) = (model.policy, ManualClock::new());
        let subject = &Limiter::with_clock(policy, clock.clone())
            .unwrap_or_else(|error| panic!("{policy:?}: {error}"));
        let mut oracle = Oracle { subject, model: &mut model, clock: &clock, lifetime };
        for _ in 0..80 {
            advance_clock(rng, &clock, policy, lifetime);
            oracle.call(rng);
        }
    }
}

#[test]
fn clock_that_steps_back_creates_no_tokens() {
    for seed in 0..1_000 {
        let rng = &mut Rng::with_seed(seed);
        let (model, lifetime) = random_model(rng);
        let ((limiter, clock), true_time) = (limiter(model.policy), ManualClock::new());
        let (mut latest, mut total) = (0, 0);
        let mut spend_at = |reading: u64, cost: u64| {
            clock.set(Duration::from_nanos(reading));
            latest = reading.max(latest);
            total += u128::from(limiter.take_up_to(cost));
            (latest, total)
        };
        let (rate, limit) = (model.policy.rate(), model.policy.limit());
        for _ in 0..60 {
            advance_clock(rng, &true_time, model.policy, lifetime / 1_000);
            let now = true_time.now().as_nanos();
            let reading = now - if rng.bool() { 0 } else { random_size(rng, now).min(now) };
            let (latest, total) = spend_at(reading, random_size(rng, 2 * limit));
            let refill =
                (u128::from(latest) * u128::from(rate.amount())) / rate.period().as_nanos();
            assert!(total <= u128::from(limit) + refill + 1, "seed {seed}: {model:?}");
        }
    }
}

#[test]
fn repeating_a_stretch_of_time_refills_it_once() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let policy = random_model(rng).0.policy;
        let (limiter, clock) = limiter(policy);
        let late = random_size(rng, 9 * YEAR.as_nanos() as u64);
        let mut grants = Vec::new();
        for reading in (0..10).flat_map(|_| [late, late - random_size(rng, late)]) {
            clock.set(Duration::from_nanos(reading));
            grants.push((late, limiter.take_up_to(u64::MAX)));
        }
        assert_never_over(policy, &grants);
    }
}

#[test]
fn tokens_stay_usable_when_the_clock_steps_back() {
    for seed in 0..3_000 {
        let rng = &mut Rng::with_seed(seed);
        let period = secs(random_size(rng, 86_400));
        let rate = Rate::new(random_size(rng, 1_000 * period.as_secs()), period);
        let burst = random_size(rng, 10_000_000);
        let (limiter, clock) = limiter(TokenBucket::new(rate).burst(burst));
        let now = random_size(rng, 99 * YEAR.as_nanos() as u64);
        clock.set(Duration::from_nanos(now));
        let left = limiter.try_acquire(random_size(rng, burst)).unwrap().remaining();
        clock.set(Duration::from_nanos(now - random_size(rng, now)));
        let usable = limiter.take_up_to(u64::MAX);
        let min_available = left.saturating_sub(burst.div_ceil(100));
        assert!((min_available..=left).contains(&usable), "{usable} of {left}: {limiter:?}");
    }
}
