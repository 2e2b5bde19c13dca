//! The part of a permit that concerns the server.

use std::sync::{Arc, Mutex};

use super::changes::Changes;
use super::handle::Handle;
use super::keys::Key;
use super::plan::PackedPlan;
use super::receipt::{Grantor, LimitCharge};
use super::snapshot::Snapshot;
use crate::error::ConfigError;
use crate::name::LimitName;
use crate::policy::unknown_limit_error;
use crate::quotas::memory::{Admission, PerLimit};
use crate::quotas::permit::RemoteAdmission;
use crate::sync::lock;
use crate::units::Tokens;

pub(super) struct RemotePermit {
    handle: Arc<Handle>,
    key: Key,
    /// The account as the grant left it, unless the fallback made the grant.
    receipt: Option<Arc<Snapshot>>,
    /// First the limits of the plan at the time, in its order.
    charges: Mutex<PerLimit<LimitCharge>>,
    pub is_leased: bool,
    /// Whether it is counted in the in-flight table.
    pub is_in_flight: bool,
}

impl RemotePermit {
    #[inline]
    fn new(
        handle: &Arc<Handle>,
        key: Key,
        receipt: Option<Arc<Snapshot>>,
        charges: PerLimit<LimitCharge>,
    ) -> Box<Self> {
        let (handle, charges) = (Arc::clone(handle), Mutex::new(charges));
        Box::new(Self { handle, key, receipt, charges, is_leased: false, is_in_flight: false })
    }

    #[inline]
    pub fn from_server(
        handle: &Arc<Handle>,
        key: Key,
        receipt: Arc<Snapshot>,
        costs: &[Tokens],
    ) -> Box<Self> {
        let limits = receipt.plan.limits.iter().zip(costs);
        let charges = limits.map(|(limit, cost)| LimitCharge::new(limit.name, *cost)).collect();
        Self::new(handle, key, Some(receipt), charges)
    }

    /// Submits `costs` to the server, which has not counted them.
    pub fn from_fallback(
        handle: &Arc<Handle>,
        key: Key,
        plan: &PackedPlan,
        costs: &[Tokens],
    ) -> Box<Self> {
        let limits = plan.limits.iter();
        let mut charges: PerLimit<_> =
            limits.clone().map(|limit| LimitCharge::new(limit.name, Tokens::ZERO)).collect();
        let expiries: PerLimit<_> =
            limits.map(|limit| handle.fallback.find_expiry(key.hash, plan, limit.name)).collect();
        handle.submit_fallback_change(key, |changes| {
            for ((charge, cost), expiry) in charges.iter_mut().zip(costs).zip(expiries) {
                charge.settle(*cost, Grantor::Fallback { refunded: Tokens::ZERO, expiry }, changes);
            }
        });
        Self::new(handle, key, None, charges)
    }

    /// The index, name and total of the charge on a limit, which the plan may have gained since.
    fn find_charge(&self, name: &str) -> Result<(usize, LimitName, Tokens), ConfigError> {
        let mut charges = lock(&self.charges);
        let index = charges.iter().position(|charge| charge.name.as_str() == name);
        let index = index.unwrap_or(charges.len());
        if index == charges.len() {
            let plan = self.handle.cache.plan(self.key.hash);
            let limit = plan.limits.iter().find(|limit| limit.name.as_str() == name);
            let limit = limit.ok_or_else(|| unknown_limit_error(name, plan.names()))?;
            charges.push(LimitCharge::new(limit.name, Tokens::ZERO));
        }
        Ok((index, charges[index].name, charges[index].total()))
    }
}

impl RemoteAdmission for RemotePermit {
    fn names(&self) -> PerLimit<LimitName> {
        lock(&self.charges).iter().map(|charge| charge.name).collect()
    }

    /// `admission` is the fallback's, if that made the grant. Borrowing it excludes other
    /// settlements. It wakes no waiter, as the caller holds its lock.
    fn settle(
        &self,
        admission: &mut Admission,
        name: &str,
        cost: Tokens,
    ) -> Result<(), ConfigError> {
        let (index, name, previous_cost) = self.find_charge(name)?;
        let (remote, key, memory) = (&self.handle, self.key, &self.handle.fallback.memory);
        let settle = |grantor, changes: &mut Changes| {
            lock(&self.charges)[index].settle(cost, grantor, changes);
        };
        match &self.receipt {
            Some(_) if cost == previous_cost => return Ok(()),
            Some(grant) => {
                if cost > previous_cost && remote.cache.is_in_fallback(key.hash) {
                    memory.charge(key.hash, name, cost - previous_cost);
                }
                let grantor = Grantor::Server { grant, is_leased: self.is_leased };
                remote.submit_change(key, |changes| settle(grantor, changes));
            }
            None => {
                let spent = memory.spent(key.hash, name);
                // It fails only if the limit has left the plan, which leaves nothing to settle.
                let _ = memory.settle(key.hash, admission, name.as_str(), cost);
                let refunded = spent.saturating_sub(memory.spent(key.hash, name));
                let plan = remote.cache.plan(key.hash);
                let expiry = remote.fallback.find_expiry(key.hash, &plan, name);
                let grantor = Grantor::Fallback { refunded, expiry };
                remote.submit_fallback_change(key, |changes| settle(grantor, changes));
            }
        }
        remote.cache.invalidate_denial(key.hash);
        Ok(())
    }
}

impl Drop for RemotePermit {
    #[inline]
    fn drop(&mut self) {
        if self.is_in_flight {
            self.handle.in_flight.release(self.key);
            self.handle.schedule_report(self.key);
        }
    }
}
