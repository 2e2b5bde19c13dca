//! Decides whether a request is forwarded, denied or delayed. It reads only the request's head, so
//! little of it is compiled again for each inner service.

use std::mem;
use std::pin::Pin;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};

use super::admission::{Admission, Interruption};
use super::claims::Levels;
use super::denial::Denial;
use super::request::RequestHead;
use super::retained::Retained;
use super::settings::{Selector, Settings};
use super::settlement::Settlement;
use super::unsettled::Registration;
use super::waiting::PendingAdmission;
use crate::http::Headers;
use crate::http::headers::Report;
use crate::outcome::{Denied, Reason};
use crate::striped_arc::StripedArc;

pub(super) enum Decision {
    Forward(ResponseActions),
    /// The request is over the limit, and the layer only observes.
    ForwardMarked(Box<Denied>, Option<Box<Retained>>),
    Deny(Box<Response<Bytes>>),
    Wait(Pending),
}

pub(super) type Pending = Pin<Box<dyn Future<Output = WaitResult> + Send>>;

pub(super) struct WaitResult {
    settings: StripedArc<Settings>,
    pending: PendingAdmission,
    registration: Option<Registration>,
    result: Result<(), Interruption>,
}

/// The actions to run on the inner service's response.
#[derive(Default)]
pub(super) struct ResponseActions {
    report: Option<(Report, Headers)>,
    pub retained: Option<Box<Retained>>,
}

/// One request, with the configuration that applies to it.
#[derive(Clone, Copy)]
struct RequestContext<'a> {
    settings: &'a StripedArc<Settings>,
    levels: &'a StripedArc<Levels>,
    request: RequestHead<'a>,
}

impl Decision {
    pub fn from_request(settings: &StripedArc<Settings>, request: RequestHead) -> Self {
        let selected;
        let levels = match &settings.selector {
            Selector::Always(levels) => levels,
            Selector::PerRequest(select) => {
                selected = select(request);
                let Some(levels) = &selected else {
                    return Self::Forward(ResponseActions::default());
                };
                levels
            }
        };
        // A single rate limiter that neither waits nor settles has nothing to roll back or retain.
        // Skipping the `Admission` saves a quarter of its time, and lets a `Sharded` use its leases.
        if let ([level], None) = (&*levels.rates, settings.max_wait)
            && levels.has_only_rates()
            && !settings.will_settle()
            && let Some(key) = level.hash_key(&settings.clients, request)
        {
            // By reference: copying an outcome that has just been written stalls the CPU.
            return match &level.target.limiter.try_acquire(key, level.extract_cost(request)) {
                Ok(_) if !settings.reports_grants() => Self::Forward(ResponseActions::default()),
                Ok(granted) => {
                    let report = levels.report_rate_grant(levels.describe_rates(), granted);
                    let report = report.map(|report| (report, settings.headers));
                    Self::Forward(ResponseActions { report, retained: None })
                }
                Err(denied) => {
                    let denial = Denial::Denied(*denied, levels.describe_rates());
                    Self::from_denial(denial, settings, request, None)
                }
            };
        }
        RequestContext { settings, levels, request }.decide()
    }

    /// `retained` is for a request that an observing layer forwards.
    #[inline(never)]
    fn from_denial(
        denial: Denial,
        settings: &Settings,
        request: RequestHead,
        retained: Option<Box<Retained>>,
    ) -> Self {
        match denial {
            _ if settings.is_enforced => Self::Deny(denial.into_response(settings, request)),
            Denial::Denied(denied, _) if denied.reason != Reason::Unavailable => {
                Self::ForwardMarked(Box::new(denied), retained)
            }
            _ => Self::Forward(retained.into()),
        }
    }

    pub fn from_wait_result(wait_result: WaitResult, request: RequestHead) -> Self {
        let WaitResult { settings, mut pending, mut registration, result } = wait_result;
        let mut admission = mem::take(&mut pending.admission);
        let context = RequestContext { settings: &settings, levels: &pending.levels, request };
        match &result {
            Ok(()) => context.admit(&mut admission, &mut registration),
            Err(interruption) => context.deny(&mut admission, &mut registration, interruption),
        }
    }
}

// These methods borrow the admission, because moving it would copy it on every request.
impl RequestContext<'_> {
    #[inline(never)]
    fn decide(self) -> Decision {
        let Self { settings, levels, request } = self;
        let mut admission = Admission::default();
        if admission.claims.resolve(levels, &settings.clients, request).is_none() {
            // A configuration error, which even an observing layer has to report.
            return Decision::Deny(Denial::NoPeer.into_response(settings, request));
        }
        let mut registration = (settings.response_cost.as_ref())
            .map(|cost| cost.unsettled.register(levels, &admission.claims));
        let result = match settings.max_wait {
            None => admission.try_acquire(levels, settings.will_settle()),
            Some(_) => Err(Interruption::Pending),
        };
        match &result {
            Ok(()) => self.admit(&mut admission, &mut registration),
            Err(Interruption::Pending) => self.wait(&mut admission, &mut registration),
            Err(interruption) => self.deny(&mut admission, &mut registration, interruption),
        }
    }

    #[inline(always)]
    fn admit(self, admission: &mut Admission, registration: &mut Option<Registration>) -> Decision {
        let Self { settings, levels, request } = self;
        let mut actions = ResponseActions::default();
        if settings.reports_grants() {
            let report = levels.report_grant(admission, request);
            actions.report = report.map(|report| (report, settings.headers));
        }
        if let Some(receipt) = &admission.grants.rate_receipt {
            receipt.record_grant(&levels.rates);
        }
        if levels.has_only_rates() && !settings.will_settle() {
            return Decision::Forward(actions);
        }
        let mut retained = Retained::new(levels, admission, request, settings.is_enforced);
        if settings.will_settle() {
            let (admission, registration) = (mem::take(admission), registration.take());
            retained.settlement = Some(Settlement::new(settings, levels, admission, registration));
        }
        actions.retained = Some(retained);
        Decision::Forward(actions)
    }

    #[inline(never)]
    fn wait(self, admission: &mut Admission, registration: &mut Option<Registration>) -> Decision {
        let (settings, registration) = (self.settings.clone(), registration.take());
        let mut pending =
            PendingAdmission { levels: self.levels.clone(), admission: mem::take(admission) };
        Decision::Wait(Box::pin(async move {
            let result = pending.acquire(settings.max_wait, &settings.waiter_slots).await;
            WaitResult { settings, pending, registration, result }
        }))
    }

    /// An `interruption` that is `Pending` means that too many requests are waiting.
    #[inline(never)]
    fn deny(
        self,
        admission: &mut Admission,
        registration: &mut Option<Registration>,
        interruption: &Interruption,
    ) -> Decision {
        let Self { settings, levels, request } = self;
        let Admission { claims, grants } = admission;
        grants.roll_back(levels, claims);
        *registration = None;
        let denial = match *interruption {
            Interruption::Pending => Denial::Overloaded,
            Interruption::Denied(stage, mut denied) => {
                if let Some(cost) = &settings.response_cost {
                    cost.unsettled.shorten_wait(levels, claims, (stage, &mut denied));
                }
                let (description, denied) =
                    levels.describe_denial(claims, request, (stage, denied));
                Denial::Denied(denied, description)
            }
        };
        let retained =
            (!settings.is_enforced).then(|| Retained::new(levels, admission, request, false));
        Decision::from_denial(denial, settings, request, retained)
    }
}

impl From<Option<Box<Retained>>> for ResponseActions {
    fn from(retained: Option<Box<Retained>>) -> Self {
        Self { report: None, retained }
    }
}

impl ResponseActions {
    /// Returns what the response body has to retain.
    #[inline(always)]
    pub fn handle_head(
        &mut self,
        status: StatusCode,
        headers: &mut HeaderMap,
    ) -> Option<Box<Retained>> {
        let mut retained = self.retained.take();
        if let Some(Retained { settlement, .. }) = retained.as_deref_mut() {
            *settlement =
                settlement.take().and_then(|settlement| settlement.handle_head(status, headers));
        }
        // A client could apply a redirect's fields to the request that follows the redirect.
        if let Some((report, header_set)) = &self.report
            && !status.is_redirection()
        {
            report.write(*header_set, headers);
        }
        retained
    }
}
