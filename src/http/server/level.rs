//! One limiter of a [`Limit`](super::Limit), with the functions that give a request's key and cost.

use std::sync::Arc;

use super::key::AnyKey;
use super::request::RequestHead;
use crate::units::Tokens;

pub(super) type KeyFn = dyn for<'a> Fn(RequestHead<'a>) -> Option<AnyKey<'a>> + Send + Sync;
pub(super) type CostFn = dyn Fn(RequestHead) -> u64 + Send + Sync;

#[derive(Clone)]
pub(super) struct Level<T> {
    pub target: T,
    pub extractors: Extractors,
}

#[derive(Clone, Default)]
pub(super) struct Extractors {
    /// If it is unset, the key is the client address. If it returns `None`, the key is a fallback
    /// that is derived from that address and equals no text or number. Otherwise a client could
    /// spend another's limit by sending that client's address as its key.
    pub key: Option<Arc<KeyFn>>,
    /// If it is unset, the cost is 1.
    pub cost: Option<Arc<CostFn>>,
}

impl<T> Level<T> {
    pub fn new(target: T) -> Self {
        Self { target, extractors: Extractors::default() }
    }

    #[inline(always)]
    pub fn extract_key<'a>(&self, request: RequestHead<'a>) -> Option<AnyKey<'a>> {
        self.extractors.key.as_ref()?(request)
    }

    #[inline(always)]
    pub fn extract_cost(&self, request: RequestHead) -> Tokens {
        Tokens(self.extractors.cost.as_ref().map_or(1, |cost| cost(request)))
    }
}
