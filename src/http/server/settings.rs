//! A layer's configuration. Its services share one copy.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::sync::Semaphore;

use super::claims::Levels;
use super::request::RequestHead;
use super::unsettled::UnsettledRequests;
use crate::http::{ClientAddress, Headers};
use crate::outcome::Denied;
use crate::striped_arc::StripedArc;
use crate::units::Tokens;

type SelectFn = dyn Fn(RequestHead) -> Option<StripedArc<Levels>> + Send + Sync;
type ResponseCostFn = dyn Fn(StatusCode, &HeaderMap) -> u64 + Send + Sync;
type BodyFn = dyn Fn(&Denied) -> Bytes + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    pub selector: Selector,
    pub clients: ClientAddress,
    /// `None` if a request that does not fit is denied at once.
    pub max_wait: Option<Duration>,
    pub is_enforced: bool,
    /// A permit for each request that may be waiting.
    pub waiter_slots: Arc<Semaphore>,
    pub headers: Headers,
    pub response_cost: Option<Arc<ResponseCost>>,
    pub cost_without_response: Option<Tokens>,
    pub refusal_body: Option<(HeaderValue, Arc<BodyFn>)>,
}

#[derive(Clone)]
pub(super) enum Selector {
    Always(StripedArc<Levels>),
    PerRequest(Arc<SelectFn>),
}

pub(super) struct ResponseCost {
    pub compute: Box<ResponseCostFn>,
    pub unsettled: UnsettledRequests,
}

impl Settings {
    #[inline(always)]
    pub fn reports_grants(&self) -> bool {
        self.headers != Headers::None && self.is_enforced
    }

    #[inline(always)]
    pub fn will_settle(&self) -> bool {
        self.response_cost.is_some() || self.cost_without_response.is_some()
    }
}

pub(super) fn create_waiter_slots(slot_count: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(slot_count.min(Semaphore::MAX_PERMITS)))
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("clients", &self.clients)
            .field("max_wait", &self.max_wait)
            .field("is_enforced", &self.is_enforced)
            .field("headers", &self.headers)
            .finish_non_exhaustive()
    }
}
