//! One limit with no keys, beside the other limiters.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use governor::clock::{Clock, QuantaUpkeepClock};
use governor::{Quota, RateLimiter};
use tidegate::{
    FixedWindow, Funnel, LeakyBucket, Limiter, Policy, Rate, Sharded, SlidingWindow, Timestamp,
    TokenBucket,
};

use super::{Contender, Driver, Expect, Load, plural};

/// Rounds that take about 45 ns.
const WORK: u32 = 60;

#[derive(Clone, Copy)]
pub struct Regime {
    pub name: &'static str,
    per_second: u32,
    burst: u32,
    pub expect: Expect,
}

pub const ADMIT: Regime = Regime {
    name: "admit",
    per_second: 4_000_000_000,
    burst: 4_000_000_000,
    expect: Expect::Admit,
};
pub const DENY: Regime = Regime { name: "deny", per_second: 1, burst: 1, expect: Expect::Deny };
const SATURATED: Regime =
    Regime { name: "saturated", per_second: 1_000_000, burst: 10_000, expect: Expect::Either };

impl Regime {
    pub fn rate(self) -> Rate {
        Rate::per_second(self.per_second.into())
    }

    pub fn bucket(self) -> TokenBucket {
        TokenBucket::new(self.rate()).burst(self.burst.into())
    }

    /// governor counts whole nanoseconds, so it stops at 10^9 a second.
    pub fn quota(self) -> Quota {
        Quota::per_second(nonzero(self.per_second.min(1_000_000_000)))
            .allow_burst(nonzero(self.burst))
    }
}

pub fn nonzero(n: u32) -> NonZeroU32 {
    NonZeroU32::new(n).unwrap()
}

struct MutexBucket(Mutex<(f64, Instant)>, Regime);

impl MutexBucket {
    fn try_acquire(&self) -> bool {
        let (mut state, now) = (self.0.lock().unwrap(), Instant::now());
        let refill = (now - state.1).as_secs_f64() * f64::from(self.1.per_second);
        let tokens = (state.0 + refill).min(self.1.burst.into());
        *state = (if tokens >= 1.0 { tokens - 1.0 } else { tokens }, now);
        tokens >= 1.0
    }
}

pub fn ours(name: &'static str, load: Load, policy: impl Policy) -> Contender<'static> {
    let limiter = Limiter::new(policy).unwrap();
    load.contender(name, move || limiter.try_acquire(1).is_ok())
}

pub fn governor(load: Load, regime: Regime) -> Contender<'static> {
    let limiter = RateLimiter::direct(regime.quota());
    load.contender("governor", move || limiter.check().is_ok())
}

fn peers(load: Load, regime: Regime, upkeep: &QuantaUpkeepClock) -> Vec<Contender<'static>> {
    let Regime { per_second, burst, .. } = regime;
    let with_upkeep = RateLimiter::direct_with_clock(regime.quota(), upkeep.clone());
    let ratelimit = ratelimit::Ratelimiter::builder(per_second.into()).max_tokens(burst.into());
    let ratelimit = ratelimit.initial_available(burst.into()).build().unwrap();
    let better =
        better_bucket::Bucket::builder().capacity(burst).refill(per_second, Duration::from_secs(1));
    let better = better.build().unwrap();
    let limit = gardal::Limit::per_second_and_burst(nonzero(per_second), nonzero(burst));
    let gardal = gardal::AtomicTokenBucket::new(limit, gardal::QuantaClock);
    gardal.add_tokens(burst);
    let mutex = MutexBucket(Mutex::new((burst.into(), Instant::now())), regime);
    vec![
        governor(load, regime),
        load.contender("governor, upkeep clock", move || with_upkeep.check().is_ok()),
        load.contender("ratelimit", move || ratelimit.try_wait().is_ok()),
        load.contender("better-bucket", move || better.try_acquire(1)),
        load.contender("gardal", move || gardal.consume_one().is_some()),
        load.contender("mutex", move || mutex.try_acquire()),
    ]
}

pub fn run(driver: &mut impl Driver) {
    let upkeep = QuantaUpkeepClock::from_interval(Duration::from_millis(1)).unwrap();
    for regime in [ADMIT, DENY, SATURATED] {
        for (threads, work) in [(1, 0), (2, 0), (8, 0), (1, WORK), (2, WORK), (8, WORK)] {
            let load = Load { threads, work, expect: regime.expect };
            let case = format!(
                "{}, {}{}",
                regime.name,
                plural(threads),
                if work > 0 { ", with work" } else { "" }
            );
            let with_peers =
                |first| [first].into_iter().chain(peers(load, regime, &upkeep)).collect();
            driver.race("limiter", &case, with_peers(ours("tidegate", load, regime.bucket())));

            let (rate, capacity) = (regime.rate(), regime.burst.into());
            let policies = vec![
                ours("token bucket", load, regime.bucket()),
                ours("leaky bucket", load, LeakyBucket::new(rate).capacity(capacity)),
                ours("funnel", load, Funnel::new(rate).capacity(capacity)),
                ours("fixed window", load, FixedWindow::new(rate)),
                ours("sliding window", load, SlidingWindow::new(rate)),
            ];
            driver.race("policies", &case, policies);

            if work == 0 {
                let sharded = Sharded::new(regime.bucket()).unwrap();
                let sharded = load.contender("tidegate", move || sharded.try_acquire(1).is_ok());
                driver.race("sharded", &case, with_peers(sharded));
            }
        }
    }
    against_the_clock(driver);
    spread_usage(driver);
}

/// A flood spends a limit in one segment. Other traffic leaves counts in a sliding window's ring.
fn spread_usage(driver: &mut impl Driver) {
    const SEGMENT_NANOS: u64 = 3_600_000_000_000 / 16;
    let load = Load::on(1, Expect::Deny);
    let sliding = |name, limit, segments_ago: &[u64]| {
        let limiter = Limiter::new(SlidingWindow::new(Rate::per_hour(limit))).unwrap();
        for ago in segments_ago {
            let then = Timestamp::from_nanos(limiter.now().as_nanos() - ago * SEGMENT_NANOS);
            limiter.try_acquire_at(limit / segments_ago.len() as u64, then).unwrap();
        }
        load.contender(name, move || limiter.try_acquire(1).is_ok())
    };
    let contenders = vec![
        ours("token bucket", load, DENY.bucket()),
        sliding("sliding window of 100", 100, &[12, 9, 5, 1]),
        sliding("sliding window of 10^6", 1_000_000, &[3, 0]),
    ];
    driver.race("policies", "deny, usage spread over the window", contenders);
}

fn against_the_clock(driver: &mut impl Driver) {
    let (load, clock) = (Load::on(1, Expect::Admit), quanta::Clock::new());
    let read = load.contender("one quanta read", move || clock.raw() > 0);
    driver.race(
        "limiter",
        "admit, beside the clock",
        vec![ours("tidegate", load, ADMIT.bucket()), read],
    );

    let load = Load::on(1, Expect::Deny);
    let (limiter, peer) = (Limiter::new(DENY.bucket()).unwrap(), RateLimiter::direct(DENY.quota()));
    let contenders = vec![
        load.contender("tidegate", || {
            limiter.try_acquire(1).map_err(|denied| black_box(denied.retry_after())).is_ok()
        }),
        load.contender("governor", || {
            peer.check()
                .map_err(|denied| black_box(denied.wait_time_from(peer.clock().now())))
                .is_ok()
        }),
    ];
    driver.race("limiter", "deny and read the wait", contenders);
}
