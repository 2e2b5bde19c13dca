//! A key's account as the server last described it.

use std::sync::Arc;
use std::time::Duration;

use super::limits::{Kind, Limit};
use super::numbers::nanos;
use super::plan::PackedPlan;
use crate::algorithm;
use crate::name::LimitName;
use crate::outcome::{Denied, Granted, Outcome, Status};
use crate::quotas::usage::{LimitUsage, Usage};
use crate::units::{Nanos, Timestamp, Tokens};

/// One limit's numbers; see `rules.lua`. Times are the server's microseconds.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub at: f64,
    pub used: f64,
    pub ends: f64,
    pub refunded_total: f64,
    pub generation: f64,
}

pub(super) struct Snapshot {
    pub plan: Arc<PackedPlan>,
    /// The server's time.
    pub now: f64,
    /// Orders the responses of one call, which share that time.
    pub position: u8,
    pub records: Box<[Record]>,
    /// Sliding windows' earlier segments: the limit's index, then a time and a count. A plain grant
    /// leaves them out, which makes all usage seem as late as the newest.
    pub older: Box<[(usize, [f64; 2])]>,
    pub blocked_for: Nanos,
    pub in_flight: u64,
}

/// The script's verdict on a request.
#[derive(Clone, Copy)]
pub(super) enum Verdict {
    Granted,
    /// The limit with the longest wait. If that is zero, a block or the cap on in-flight requests denied it.
    Denied {
        index: usize,
        wait: Nanos,
    },
}

impl Snapshot {
    fn each(&self) -> impl Iterator<Item = (&Limit, &Record)> {
        self.plan.limits.iter().zip(&self.records)
    }

    pub fn find(&self, name: LimitName) -> Option<(&Limit, &Record)> {
        self.each().find(|(limit, _)| limit.name == name)
    }

    pub fn status(&self, index: usize) -> Option<Status> {
        let (limit, record) = (self.plan.limits.get(index)?, self.records[index]);
        let remaining =
            limit.size.saturating_sub(Tokens((record.used as u64).div_ceil(limit.unit)));
        let full_after =
            if record.used > 0.0 { nanos(record.ends - self.now) } else { Nanos::ZERO };
        Some(Status { index, ..Status::new(limit.size, remaining, full_after) })
    }

    /// That of the limit with the least remaining.
    pub fn tightest_status(&self) -> Status {
        let statuses = (0..self.records.len()).filter_map(|index| self.status(index));
        statuses.min_by_key(|status| status.remaining).unwrap_or(Status::UNLIMITED)
    }

    pub fn outcome(&self, verdict: Verdict, costs: &[Tokens]) -> Outcome {
        let Verdict::Denied { index, wait } = verdict else {
            return Ok(Granted { status: self.tightest_status() });
        };
        let status = self.status(index);
        let by_limits = status.filter(|_| !wait.is_zero()).map(|status| {
            let is_too_large = costs[index] > status.limit;
            let denied = if is_too_large { status.too_large() } else { status.deny(wait) };
            denied.named(self.plan.limits[index].name)
        });
        Err(match (by_limits, self.blocked_for) {
            (Some(denied), Nanos::ZERO) => denied,
            (None, Nanos::ZERO) => {
                let cap = Tokens(self.plan.in_flight.unwrap_or_default());
                Denied::in_flight(cap, Tokens(self.in_flight), Tokens(1))
            }
            (_, wait) => Denied::blocked(by_limits, status, wait),
        })
    }

    pub fn usage(&self) -> Usage {
        let limits = self.plan.names().enumerate();
        let limits =
            limits.filter_map(|(index, name)| Some(LimitUsage::new(name, self.status(index)?)));
        let blocked_for = (!self.blocked_for.is_zero())
            .then(|| self.blocked_for.finite().unwrap_or(Duration::MAX));
        Usage { limits: limits.collect(), in_flight: self.in_flight, blocked_for }
    }

    /// The largest share of a limit that is still in use after `age`, or more if the key is blocked.
    pub fn eviction_priority(&self, age: Nanos) -> f64 {
        let counting = self.each().filter(|(_, record)| nanos(record.ends - self.now) > age);
        let shares =
            counting.map(|(limit, record)| record.used / (limit.size.0 * limit.unit).max(1) as f64);
        if self.blocked_for > age { f64::INFINITY } else { shares.fold(0.0, f64::max) }
    }

    /// What still counts after `age`, oldest first, on a local clock that then reads `now`.
    pub fn spent(&self, age: Nanos, now: Timestamp) -> Vec<(LimitName, algorithm::Usage)> {
        let (present, mut spent) = (self.now + (age.0 / 1_000) as f64, Vec::new());
        for (index, (limit, record)) in self.each().enumerate() {
            let mut report = |time: f64, units: f64| {
                let at = Timestamp(now.0.saturating_sub(nanos(present - time).0));
                let usage =
                    algorithm::Usage { at, due: at, amount: units as u64, per_token: limit.unit };
                spent.push((limit.name, usage));
            };
            match limit.kind {
                _ if record.ends <= present => {}
                Kind::Bucket => report(
                    present,
                    record.used - (present - record.at).max(0.0) * limit.pace as f64,
                ),
                Kind::Fixed => report(present, record.used),
                Kind::Sliding => {
                    let mut newest = record.used;
                    for (_, [time, count]) in self.older.iter().filter(|(of, _)| *of == index) {
                        report(*time, *count);
                        newest -= count;
                    }
                    report(record.at, newest);
                }
            }
        }
        spent
    }
}
