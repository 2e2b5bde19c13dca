//! One request, from its first wait to its last response. An adapter does the sending in between.

mod admission;
mod response;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method};

use super::allowance::SequenceNumber;
use super::classify::{ResponseClass, ResponseInfo};
use super::headers::Unit;
use super::keys::Keys;
use super::options::RequestOptions;
use super::scope::Fingerprint;
use super::state::{CountedDenials, Load, RequestProfile, SentRequest};
use super::unread::ReadTracker;
use crate::clock::Clock;
use crate::name::LimitName;
use crate::policy::Plan;
use crate::quotas::{Permit, Quotas};
use crate::units::{KeyHash, Nanos, Timestamp};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub retries: u32,
    pub max_wait: Duration,
    pub max_pause: Duration,
    /// `None` selects the adapter's default.
    pub unread_timeout: Option<Duration>,
    pub discovers_rate: bool,
    pub classifier: Option<Classifier>,
}

type ClassifyFn = dyn Fn(&ResponseInfo) -> Option<ResponseClass> + Send + Sync;

#[derive(Clone)]
pub(super) struct Classifier(pub Arc<ClassifyFn>);

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Classifier").finish_non_exhaustive()
    }
}

/// The parts of a request that the client inspects.
pub(super) struct RequestHead<'a> {
    pub method: &'a Method,
    /// `host` or `host:port`.
    pub authority: String,
    pub path_and_query: (&'a str, Option<&'a str>),
    pub headers: &'a HeaderMap,
    pub options: Option<&'a RequestOptions>,
}

pub(super) struct Call<'a> {
    keys: &'a Keys,
    quotas: &'a Quotas,
    settings: &'a Settings,
    pub authority: String,
    key_bytes: Vec<u8>,
    key: KeyHash,
    profile: RequestProfile,
    /// The costs on the plan's limits.
    costs: Vec<(&'static str, u64)>,
    has_in_flight_cap: bool,
    pub is_idempotent: bool,
    started_at: Timestamp,
    /// The remainder of `max_wait`.
    timeout: Nanos,
    retry_count: u32,
    /// The delay before the next attempt joins the queue.
    backoff: Nanos,
    /// The sum of the pauses that this call's own denials requested.
    total_pause: Nanos,
    previous_attempt: Option<SequenceNumber>,
    counted_denials: CountedDenials,
}

/// An attempt that may be sent now. If it is dropped without a response, it counts as received.
pub(super) struct InFlightRequest<'a> {
    keys: &'a Keys,
    key: KeyHash,
    sent: SentRequest,
    is_recorded: bool,
    pub permit: Arc<Permit>,
}

impl InFlightRequest<'_> {
    /// Records that the transport returned an error. Unlike a cancellation, that is evidence of an
    /// outage.
    pub fn record_transport_error(&self) {
        self.keys.with_state(self.key, |state, now| state.record_failure(&self.sent, now));
    }
}

impl Drop for InFlightRequest<'_> {
    fn drop(&mut self) {
        if !self.is_recorded {
            self.keys.with_state(self.key, |state, _| state.record_unreported(&self.sent));
        }
        self.keys.wake_waiters(self.key);
    }
}

/// Maps a request's estimates to costs on the limits of `plan`.
///
/// `tokens` also applies to each limit whose rate is written in tokens, unless that has an estimate of
/// its own or is named for another unit. A unit that upstreams report needs no limit in the plan.
fn resolve_costs(plan: &Plan, estimates: &[(&'static str, u64)]) -> Vec<(&'static str, u64)> {
    let mut costs = estimates.to_vec();
    costs.retain(|(name, _)| {
        let is_reported = Unit::from_name(name).is_some_and(Unit::is_estimated);
        !is_reported || plan.limits().any(|(limit, _)| limit == *name)
    });
    for (limit, policy) in plan.limits() {
        if policy.rate().counts_tokens()
            && Unit::from_name(limit).is_none()
            && estimates.iter().all(|(name, _)| *name != limit)
        {
            let limit = LimitName::intern(limit).expect("the quotas have interned the name");
            let token_estimates = estimates.iter().filter(|(name, _)| *name == "tokens");
            costs.extend(token_estimates.map(|(_, estimate)| (limit.as_str(), *estimate)));
        }
    }
    costs
}

impl<'a> Call<'a> {
    pub fn new(
        keys: &'a Keys,
        quotas: &'a Quotas,
        settings: &'a Settings,
        request: RequestHead,
    ) -> Self {
        let RequestHead { method, authority, path_and_query, headers, options } = request;
        let RequestOptions { key, costs, max_wait } = options.cloned().unwrap_or_default();
        let key_bytes = key.unwrap_or_else(|| authority.clone().into_bytes());
        let plan = quotas.plan(&key_bytes);
        let profile = RequestProfile {
            load: Load::from_costs(&costs),
            fingerprint: Fingerprint::new(&keys.hasher, method, path_and_query, headers),
            has_plan: plan.limits().len() > 0,
            discovers_rate: settings.discovers_rate,
            max_pause: settings.max_pause.into(),
        };
        let has_idempotency_key = headers.get("idempotency-key").is_some_and(|key| !key.is_empty());
        Self {
            keys,
            quotas,
            settings,
            authority,
            key: keys.hash_key(&key_bytes),
            key_bytes,
            profile,
            costs: resolve_costs(&plan, &costs),
            has_in_flight_cap: plan.in_flight.is_some(),
            is_idempotent: method.is_idempotent() || has_idempotency_key,
            started_at: keys.clock.now(),
            timeout: max_wait.unwrap_or(settings.max_wait).into(),
            retry_count: 0,
            backoff: Nanos::ZERO,
            total_pause: Nanos::ZERO,
            previous_attempt: None,
            counted_denials: CountedDenials::default(),
        }
    }

    /// Whether another attempt could follow this one, which requires a copy of the request.
    pub fn may_retry(&self) -> bool {
        self.retry_count < self.settings.retries
    }

    /// Registers the response that is returned to the caller, if it occupies a slot of an in-flight
    /// cap.
    pub fn track_response(
        &self,
        permit: &Arc<Permit>,
        default_timeout: Duration,
    ) -> Option<ReadTracker> {
        let timeout = self.settings.unread_timeout.unwrap_or(default_timeout).into();
        self.has_in_flight_cap.then(|| {
            self.keys.with_state(self.key, |state, now| {
                let tracker = ReadTracker::new(timeout, now);
                state.open_responses.insert(permit, tracker.clone());
                tracker
            })
        })
    }
}
