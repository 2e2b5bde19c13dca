//! Redis as the back end of `Quotas`.

use std::sync::Arc;

use super::handle::Handle;
use super::operations::Grant;
use super::remote::Remote;
use crate::error::ConfigError;
use crate::outcome::{Denied, Outcome, Reason};
use crate::policy::Plan;
use crate::quotas::backend::{Backend, QuotaKey, Response};
use crate::quotas::cost::Costs;
use crate::quotas::memory::Operation;
use crate::quotas::{Outage, Permit, Usage};
use crate::units::{KeyHash, Nanos};

/// Nothing wakes a waiter for another process's refund, reset or release, so it retries after this
/// long at most.
const MAX_PAUSE: Nanos = Nanos(1_000_000_000);
const MAX_IN_FLIGHT_PAUSE: Nanos = Nanos(50_000_000);

fn defer<'a, T>(future: impl Future<Output = T> + Send + 'a) -> Response<'a, T> {
    Response::Pending(Box::pin(future))
}

impl Remote {
    #[inline(always)]
    fn build_permit(&self, key: KeyHash, grant: Grant) -> Permit {
        let admission = grant.admission.map_or_else(Default::default, |admission| *admission);
        Permit::new(grant.granted, key, &self.fallback.memory, admission, Some(grant.remote))
    }
}

impl Backend for Arc<Handle> {
    fn try_acquire_now(&self, key: QuotaKey, costs: Costs) -> Option<Result<Permit, Denied>> {
        Some(
            self.decide_from_cache(key.hash, costs)?
                .map(|grant| self.build_permit(key.hash, grant)),
        )
    }

    fn acquire<'a>(
        &'a self,
        key: QuotaKey<'a>,
        costs: Costs<'a>,
        operation: Operation,
    ) -> Response<'a, Result<Permit, Denied>> {
        defer(async move {
            let grant = self.acquire_grant(key.hash, key.bytes, costs, operation).await?;
            Ok(self.build_permit(key.hash, grant))
        })
    }

    fn peek<'a>(&'a self, key: QuotaKey<'a>, costs: Costs<'a>) -> Response<'a, Outcome> {
        defer(Remote::peek(self, key.hash, key.bytes, costs))
    }

    fn usage<'a>(&'a self, key: QuotaKey<'a>) -> Response<'a, Usage> {
        defer(Remote::usage(self, key.hash, key.bytes))
    }

    fn reset<'a>(&'a self, key: QuotaKey<'a>) -> Response<'a, Result<(), Outage>> {
        defer(self.reset_or_block(key.hash, key.bytes, None))
    }

    fn block<'a>(&'a self, key: QuotaKey<'a>, duration: Nanos) -> Response<'a, Result<(), Outage>> {
        defer(self.reset_or_block(key.hash, key.bytes, Some(duration)))
    }

    fn apply_ban<'a>(&'a self, key: QuotaKey<'a>, denied: Denied) -> Response<'a, Denied> {
        defer(self.ban_waiter(key.hash, key.bytes, denied))
    }

    fn set_plan(&self, key: QuotaKey, plan: Option<&Plan>) -> Result<(), ConfigError> {
        Remote::set_plan(self, key.hash, key.bytes, plan)
    }

    fn set_default_plan(&self, plan: &Plan) -> Result<(), ConfigError> {
        Remote::set_default_plan(self, plan)
    }

    fn set_name(&self, name: &str) {
        self.fallback.name.get_or_init(|| name.into());
    }

    fn prepare_wait<'a>(
        &'a self,
        key: QuotaKey<'a>,
        denied: Option<Denied>,
    ) -> Response<'a, Option<Denied>> {
        defer(async move {
            if denied.is_none() {
                Remote::usage(self, key.hash, key.bytes).await;
            }
            self.restore_fallback(key.hash);
            denied
        })
    }

    fn max_pause(&self, denied: Denied) -> Nanos {
        if denied.reason == Reason::InFlight { MAX_IN_FLIGHT_PAUSE } else { MAX_PAUSE }
    }
}
