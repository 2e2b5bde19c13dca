//! Records a response, and decides whether and when to retry.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::{Call, InFlightRequest};
use crate::client::backoff::compute_backoff;
use crate::client::classify::{ResponseClass, ResponseInfo, classify_by_default};
use crate::client::headers::{Report, Unit};
use crate::client::state::{Admission, KeyState};
use crate::clock::Clock;
use crate::units::Nanos;

/// The retries of a fault that affects only this request, while the upstream accepts others.
const MAX_ISOLATED_FAULT_RETRIES: u32 = 5;

/// A limit that reports a remainder can still be the cause of a denial, since the request may cost
/// more. After this many retries, a call waits for the reset of a limit on tokens or bytes.
const RETRIES_BEFORE_TOKEN_RESET: u32 = 2;

/// The last retry waits for the reset of any reported limit, if this many retries preceded it.
const MIN_RETRIES_BEFORE_ANY_RESET: u32 = 4;

/// A response's class, and what its headers report.
pub(in crate::client) struct ClassifiedResponse {
    class: ResponseClass,
    report: Report,
    forbids_retry: bool,
}

impl ClassifiedResponse {
    /// How many bytes of the body the classifier requests, if any.
    pub fn requested_body_bytes(&self) -> Option<usize> {
        let ResponseClass::ReadBody(max_bytes) = self.class else { return None };
        Some(max_bytes)
    }

    fn is_throttled(&self) -> bool {
        matches!(self.class, ResponseClass::Throttled | ResponseClass::ThrottledFor(_))
    }

    fn to_admission(&self) -> Admission {
        let Report { retry_after, bare_reset, .. } = self.report;
        match self.class {
            ResponseClass::Accepted => Admission::Accepted,
            ResponseClass::Throttled => {
                Admission::Denied { retry_after: retry_after.or(bare_reset) }
            }
            ResponseClass::ThrottledFor(pause) => {
                Admission::Denied { retry_after: Some(pause.into()) }
            }
            ResponseClass::Unavailable => Admission::Denied { retry_after },
            ResponseClass::Transient | ResponseClass::Permanent | ResponseClass::ReadBody(_) => {
                Admission::Unknown
            }
        }
    }
}

impl Call<'_> {
    /// `body` is `None` at first, and the start of the body if the result then requests it.
    pub fn classify_response(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        body: Option<&[u8]>,
    ) -> ClassifiedResponse {
        let response = ResponseInfo { status, headers, body };
        let report = Report::parse(headers, self.keys.clock.now(), self.profile.max_pause);
        // The body is read only once, so a second request for it selects the default class.
        let custom_class = (self.settings.classifier.as_ref())
            .and_then(|classifier| classifier.0(&response))
            .filter(|class| body.is_none() || !matches!(class, ResponseClass::ReadBody(_)));
        let class = custom_class.unwrap_or_else(|| classify_by_default(&response, &report));
        let forbids_retry = custom_class.is_none() && response.forbids_retry();
        ClassifiedResponse { class, report, forbids_retry }
    }

    /// Records the response, and returns whether to send the request again. If the request was
    /// redirected, `redirect_authority` is the `host` or `host:port` that sent the response.
    pub async fn handle_response(
        &mut self,
        request: &mut InFlightRequest<'_>,
        response: &ClassifiedResponse,
        redirect_authority: Option<&str>,
    ) -> bool {
        // A redirect can mean that the request was processed (RFC 9110, section 15.4.4).
        let is_unprocessed = response.is_throttled() && redirect_authority.is_none();
        if is_unprocessed {
            for (name, _) in self.costs.iter().filter(|(name, _)| *name != "requests") {
                let result = request.permit.settle(name, 0);
                debug_assert!(result.is_ok(), "the request was charged on the limit {name:?}");
            }
        }
        let other_host = redirect_authority.filter(|authority| *authority != self.authority);
        let pause = self.record_response(request, response, other_host).await;
        let is_retryable = match response.class {
            _ if response.forbids_retry || !self.may_retry() => false,
            ResponseClass::Accepted | ResponseClass::Permanent | ResponseClass::ReadBody(_) => {
                false
            }
            _ => is_unprocessed || self.is_idempotent,
        };
        is_retryable && self.schedule_retry(request, response, pause, other_host.is_some())
    }

    /// Records the response under the key of the host that sent it, and returns that key's pause.
    async fn record_response(
        &mut self,
        request: &mut InFlightRequest<'_>,
        response: &ClassifiedResponse,
        other_host: Option<&str>,
    ) -> Nanos {
        let (admission, report) = (response.to_admission(), &response.report);
        let (profile, counted) = (&self.profile, &mut self.counted_denials);
        let mut record = |state: &mut KeyState, sent, now| {
            state.record_response(&sent, admission, report, counted, now)
        };
        request.is_recorded = true;
        let (key_bytes, pause) = match other_host {
            None => {
                let pause = self.keys.with_state(self.key, |s, now| record(s, request.sent, now));
                (&self.key_bytes[..], pause)
            }
            Some(host) => {
                let pause =
                    self.keys.with_state(self.keys.hash_key(host.as_bytes()), |state, now| {
                        let sent = state.record_send(profile, now);
                        record(state, sent, now)
                    });
                // The first host accepted the request, and its headers are not available.
                self.keys.with_state(self.key, |state, now| {
                    let (admission, report) = (Admission::Accepted, &Report::default());
                    state.record_response(&request.sent, admission, report, counted, now)
                });
                (host.as_bytes(), pause)
            }
        };
        if !pause.is_zero() {
            // If a shared store is unavailable, the pause still holds in this process.
            _ = self.quotas.block(key_bytes, Duration::from_nanos(pause.0)).await;
        }
        pause
    }

    /// Sets the backoff, unless the call must end with this response. `pause` is the pause of the
    /// key that sent it, which the queue enforces unless that `is_other_host`.
    fn schedule_retry(
        &mut self,
        request: &InFlightRequest<'_>,
        response: &ClassifiedResponse,
        pause: Nanos,
        is_other_host: bool,
    ) -> bool {
        let previous_attempt = self.previous_attempt.replace(request.sent.sequence);
        let (is_tripped, are_others_accepted, now) =
            self.keys.with_state(self.key, |state, now| {
                let is_tripped = self.check_breakers(state, now).is_err();
                (is_tripped, previous_attempt.is_some_and(|s| state.has_accepted_after(s)), now)
            });
        let retry_after = match response.to_admission() {
            Admission::Denied { retry_after } => retry_after,
            _ => response.report.retry_after,
        };
        let is_isolated_fault = !response.is_throttled()
            && retry_after.is_none()
            && are_others_accepted
            && !is_other_host;
        let reset = self.select_reset(response).filter(|_| retry_after.is_none());
        let requested_delay = retry_after.or(reset).unwrap_or_default();
        self.total_pause = self.total_pause.saturating_add(requested_delay.max(pause));

        let latency = now.since(request.sent.record.sent_at);
        self.backoff = compute_backoff(self.retry_count, latency, is_isolated_fault);
        if is_other_host || requested_delay > pause {
            self.backoff = self.backoff.max(requested_delay).max(pause);
        } else if self.backoff <= pause {
            self.backoff = Nanos::ZERO;
        }
        let is_final = is_tripped
            || self.total_pause > self.profile.max_pause
            || response.report.exceeds_max_pause && retry_after.is_none()
            || self.backoff > self.timeout
            || is_isolated_fault && self.retry_count >= MAX_ISOLATED_FAULT_RETRIES;
        self.retry_count += 1;
        !is_final
    }

    /// The reported reset to wait for, if quick retries have not cleared an unexplained denial.
    fn select_reset(&self, response: &ClassifiedResponse) -> Option<Nanos> {
        let is_last_retry = self.retry_count + 1 == self.settings.retries;
        let filter: fn(Unit) -> bool = match self.retry_count {
            _ if !response.is_throttled() || response.report.is_exhausted() => return None,
            MIN_RETRIES_BEFORE_ANY_RESET.. if is_last_retry => |_| true,
            RETRIES_BEFORE_TOKEN_RESET.. => Unit::is_estimated,
            _ => return None,
        };
        response.report.find_latest_reset(filter)
    }
}
