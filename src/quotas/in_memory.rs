//! Memory as the back end of `Quotas`. Every response is ready at once.

use super::backend::{Backend, QuotaKey, Response};
use super::cost::Costs;
use super::memory::{Admission, Memory, Operation};
use super::{Outage, Permit, Usage};
use crate::error::ConfigError;
use crate::outcome::{Denied, Outcome};
use crate::policy::Plan;
use crate::units::Nanos;

impl Backend for Memory {
    fn try_acquire_now(&self, key: QuotaKey, costs: Costs) -> Option<Result<Permit, Denied>> {
        Some(Permit::request(self, key.hash, (costs, Operation::Take), drop))
    }

    fn acquire(
        &self,
        key: QuotaKey,
        costs: Costs,
        operation: Operation,
    ) -> Response<'_, Result<Permit, Denied>> {
        Response::Ready(Permit::request(self, key.hash, (costs, operation), drop))
    }

    fn peek(&self, key: QuotaKey, costs: Costs) -> Response<'_, Outcome> {
        Response::Ready(self.decide(key.hash, costs, Operation::Peek, &mut Admission::default()))
    }

    fn usage(&self, key: QuotaKey) -> Response<'_, Usage> {
        Response::Ready(self.usage(key.hash))
    }

    fn reset(&self, key: QuotaKey) -> Response<'_, Result<(), Outage>> {
        self.reset(key.hash);
        Response::Ready(Ok(()))
    }

    fn block(&self, key: QuotaKey, duration: Nanos) -> Response<'_, Result<(), Outage>> {
        self.block(key.hash, duration);
        Response::Ready(Ok(()))
    }

    fn apply_ban(&self, key: QuotaKey, denied: Denied) -> Response<'_, Denied> {
        Response::Ready(self.apply_ban(key.hash, denied))
    }

    fn set_plan(&self, key: QuotaKey, plan: Option<&Plan>) -> Result<(), ConfigError> {
        self.set_plan(key.hash, plan)
    }

    fn set_default_plan(&self, plan: &Plan) -> Result<(), ConfigError> {
        self.set_default_plan(plan)
    }
}
