//! Exact reference models of the algorithms, which define the results that the guarantees allow.

use std::ops::RangeInclusive;

use tidegate::AnyPolicy;

#[derive(Clone, Debug)]
pub struct Model {
    pub policy: AnyPolicy,
    amount: u128,
    period: u128,
    /// A bucket's spent tokens at the time `level_at`, multiplied by the period to stay an integer.
    level: u128,
    level_at: u64,
    /// A window's `(time, cost)` of each grant, oldest first.
    grants: Vec<(u64, u64)>,
    segments: u128,
}

impl Model {
    /// `segments` is a sliding window's, and means nothing under other policies.
    pub fn new(policy: AnyPolicy, segments: u32) -> Self {
        let (amount, period) = (policy.rate().amount().into(), policy.rate().period().as_nanos());
        let segments = segments.into();
        Self { policy, amount, period, level: 0, level_at: 0, grants: Vec::new(), segments }
    }

    pub fn is_window(&self) -> bool {
        matches!(self.policy, AnyPolicy::FixedWindow(_) | AnyPolicy::SlidingWindow(_))
    }

    /// A bucket's error bound, in the units of `level`: 1 µs of refill, and a token or less. The
    /// rate is a 64-bit fraction, which adds up to a sixth of that in a century.
    fn resolution(&self, now: u64) -> u128 {
        let is_slow = self.amount * 1_000 <= self.period;
        let unit =
            (self.amount * 1_000).min(if is_slow { self.period / 1_000 } else { self.period });
        unit + ((unit * u128::from(now)) >> 64)
    }

    fn drained_by(&self, now: u64) -> u128 {
        self.amount * u128::from(now - self.level_at)
    }

    /// The minimum and maximum whole tokens that may count as spent.
    pub fn spent(&self, now: u64) -> RangeInclusive<u128> {
        let counted = |counts: &dyn Fn(u128) -> bool| -> u128 {
            let counting = self.grants.iter().filter(|(at, _)| counts(u128::from(*at)));
            counting.map(|(_, cost)| u128::from(*cost)).sum()
        };
        let (time, period) = (u128::from(now), self.period);
        match self.policy {
            AnyPolicy::FixedWindow(_) => {
                let count = counted(&|at| at / period == time / period);
                count..=count
            }
            AnyPolicy::SlidingWindow(_) => {
                let longest = period + period.div_ceil(self.segments);
                counted(&|at| time - at < period)..=counted(&|at| time - at < longest)
            }
            _ => {
                let tokens =
                    |level: u128| level.saturating_sub(self.drained_by(now)).div_ceil(period);
                let margin = if self.grants.is_empty() { 0 } else { self.resolution(now) };
                tokens(self.level.saturating_sub(margin))..=tokens(self.level + margin)
            }
        }
    }

    /// The minimum and maximum whole tokens that may be available.
    pub fn available(&self, now: u64) -> RangeInclusive<u64> {
        let left = |spent: &u128| u128::from(self.policy.limit()).saturating_sub(*spent) as u64;
        let spent = self.spent(now);
        left(spent.end())..=left(spent.start())
    }

    pub fn spend(&mut self, now: u64, cost: u64) {
        if cost > 0 {
            self.level =
                self.level.saturating_sub(self.drained_by(now)) + u128::from(cost) * self.period;
            self.level_at = now;
            self.grants.push((now, cost));
        }
    }

    pub fn refund(&mut self, mut amount: u64) {
        self.level = self.level.saturating_sub(u128::from(amount) * self.period);
        for (_, cost) in self.grants.iter_mut().rev() {
            let back = amount.min(*cost);
            (*cost, amount) = (*cost - back, amount - back);
        }
    }

    pub fn reset(&mut self) {
        self.level = 0;
        self.grants.clear();
    }
}

/// Checks that `(time, cost)` grants, in any order, never went over the policy.
#[track_caller]
pub fn assert_never_over(policy: AnyPolicy, grants: &[(u64, u64)]) {
    let mut grants = grants.to_vec();
    grants.sort_unstable();
    let mut model = Model::new(policy, 1);
    for &(at, cost) in &grants {
        model.spend(at, cost);
        let spent = *model.spent(at).start();
        assert!(spent <= policy.limit().into(), "{spent} at {at} ns under {policy:?}: {grants:?}");
    }
}
