//! Circuit breakers: for a key whose upstream denies every request, and for a single route.

use super::allowance::{Delay, PROBE_TIMEOUT};
use super::scope::RouteId;
use crate::name::LimitName;
use crate::outcome::Denied;
use crate::units::{Nanos, Timestamp};

/// A run of denials up to this long may be an unreported window of a minute.
const MAX_SILENT_WINDOW: Nanos = Nanos(61_000_000_000);

/// The circuit opens only if this many calls were denied, so one failing request cannot open it.
const MIN_DENIED_CALLS: u32 = 3;

/// Likewise for other failures, since a few can come from connections that closed during a pause.
const MIN_LATE_FAILURES: u32 = 3;

const PROBE_INTERVAL: Nanos = Nanos(10_000_000_000);

const MAX_BLOCKED_ROUTES: usize = 64;

/// Why a call fails without waiting.
#[derive(Clone, Copy, Debug)]
pub(super) enum BreakerCause {
    CircuitOpen,
    MaxPause,
}

impl BreakerCause {
    /// A denial whose `limit_name` is the cause, and whose `retry_after` is `wait`.
    pub fn build_denial(self, wait: Nanos) -> Denied {
        let name = LimitName::intern(match self {
            Self::CircuitOpen => "upstream denies every request",
            Self::MaxPause => "upstream pause exceeds max_pause",
        });
        let denied = Denied::blocked(None, None, wait);
        name.map_or(denied, |name| denied.named(name))
    }
}

/// Consecutive denials, with no accepted request between them.
#[derive(Clone, Copy, Debug)]
struct DenialRun {
    started_at: Timestamp,
    denied_calls: u32,
    /// The attempts sent after [`MAX_SILENT_WINDOW`] that were neither accepted nor denied.
    late_failures: u32,
    /// When the next request could be sent after the last denial.
    resumes_at: Timestamp,
    /// The end of the last pause that is waited out before the circuit opens.
    final_pause_end: Option<Timestamp>,
    /// Present while the circuit is open.
    next_probe_at: Option<Timestamp>,
}

impl DenialRun {
    /// Whether the run is too long for a silent window, as of a request that was `sent_at`.
    fn is_outage(&self, sent_at: Timestamp) -> bool {
        self.denied_calls >= MIN_DENIED_CALLS && sent_at.since(self.started_at) >= MAX_SILENT_WINDOW
    }
}

#[derive(Debug, Default)]
pub(super) struct KeyBreaker(Option<DenialRun>);

impl KeyBreaker {
    pub fn denied_since(&self) -> Option<Timestamp> {
        self.0.map(|run| run.started_at)
    }

    /// If the circuit is open, the time until a request may be sent as a probe.
    pub fn time_until_probe(&self, now: Timestamp) -> Option<Nanos> {
        Some(self.0?.next_probe_at?.since(now))
    }

    /// Discards the run if the key has been idle for so long that it is no longer evidence.
    pub fn expire_run(&mut self, now: Timestamp) {
        self.0.take_if(|run| now.since(run.resumes_at) > MAX_SILENT_WINDOW);
    }

    pub fn record_send(&mut self, now: Timestamp) {
        if let Some(run) = &mut self.0 {
            run.resumes_at = run.resumes_at.max(now);
            run.next_probe_at = run.next_probe_at.map(|_| now.after(PROBE_INTERVAL));
        }
    }

    pub fn record_acceptance(&mut self) {
        self.0 = None;
    }

    /// Records an attempt that was neither accepted nor denied. It continues a run, since the queue
    /// would otherwise drain at the low rate that the run's denials left.
    pub fn record_failure(&mut self, sent_at: Timestamp, now: Timestamp) {
        let Some(run) = self.0.as_mut().filter(|run| run.is_outage(sent_at)) else { return };
        run.late_failures = run.late_failures.saturating_add(1);
        if run.late_failures >= MIN_LATE_FAILURES {
            run.next_probe_at.get_or_insert(now.after(PROBE_INTERVAL));
        }
    }

    /// Records the denial of a request that was `sent_at`, after which the key is paused for `pause`.
    /// `counted_run` is the start of the last run in which the call was counted.
    ///
    /// Before the circuit opens, one more `pause` is waited out, or else any reported `reset`, in case a
    /// working limit is the cause. Returns the resulting pause.
    pub fn record_denial(
        &mut self,
        counted_run: &mut Option<Timestamp>,
        sent_at: Timestamp,
        (mut pause, reset): (Nanos, Option<Nanos>),
        now: Timestamp,
    ) -> Nanos {
        let run = self.0.get_or_insert(DenialRun {
            started_at: now,
            denied_calls: 0,
            late_failures: 0,
            resumes_at: now,
            final_pause_end: None,
            next_probe_at: None,
        });
        let is_new_call = counted_run.replace(run.started_at) != Some(run.started_at);
        run.denied_calls = run.denied_calls.saturating_add(is_new_call.into());
        if run.is_outage(sent_at) {
            if run.final_pause_end.is_none() {
                pause = reset.filter(|_| pause.is_zero()).unwrap_or(pause);
            }
            let end = *run.final_pause_end.get_or_insert(if pause.is_zero() {
                sent_at
            } else {
                now.after(pause)
            });
            if sent_at >= end {
                run.next_probe_at = Some(now.after(pause.max(PROBE_INTERVAL)));
            }
        }
        run.resumes_at = run.resumes_at.max(now.after(pause));
        pause
    }
}

/// Handles a `Retry-After` above `max_pause`, which may apply to one route or to the whole key. The
/// route is blocked, and a probe of another route determines whether the key must pause too.
#[derive(Debug, Default)]
pub(super) struct RouteBreaker {
    /// Each route and the end of its block, oldest first.
    blocked_routes: Vec<(RouteId, Timestamp)>,
    pending_probe: Option<PendingProbe>,
}

#[derive(Clone, Copy, Debug)]
struct PendingProbe {
    /// The end of the block that the probe tests.
    expires_at: Timestamp,
    next_send_at: Timestamp,
}

impl RouteBreaker {
    pub fn block_route(&mut self, route: RouteId, until: Timestamp, now: Timestamp) {
        self.blocked_routes.retain(|&(other, until)| other != route && now < until);
        if self.blocked_routes.len() == MAX_BLOCKED_ROUTES {
            self.blocked_routes.remove(0);
        }
        self.blocked_routes.push((route, until));
        self.pending_probe.get_or_insert(PendingProbe { expires_at: until, next_send_at: now });
    }

    pub fn blocked_for(&self, route: RouteId, now: Timestamp) -> Nanos {
        let block = self.blocked_routes.iter().find(|(other, _)| *other == route);
        block.map_or(Nanos::ZERO, |(_, until)| until.since(now))
    }

    /// Other requests wait while the probe is in flight.
    pub fn compute_delay(&self, now: Timestamp) -> Delay {
        let max = self.pending_probe.map_or(Nanos::ZERO, |probe| probe.next_send_at.since(now));
        Delay { min: Nanos::ZERO, max }
    }

    /// Returns whether the request is a probe.
    pub fn record_send(&mut self, now: Timestamp) -> bool {
        self.pending_probe.take_if(|probe| now >= probe.expires_at);
        let Some(probe) = &mut self.pending_probe else { return false };
        probe.next_send_at = now.after(PROBE_TIMEOUT);
        true
    }

    pub fn complete_probe(&mut self) {
        self.pending_probe = None;
    }
}
