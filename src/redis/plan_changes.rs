//! Changes of plan, in the cache, the outbox and the fallback.
//!
//! The fallback wakes waiters when its plan changes, and waking runs user code. So it is
//! changed under no lock: first, as it may refuse the plan, and again to match the cache.

use std::sync::Arc;
use std::time::Instant;

use super::changes::PlanChange;
use super::keys::Key;
use super::plan::PackedPlan;
use super::remote::Remote;
use crate::error::ConfigError;
use crate::policy::Plan;
use crate::sync::lock;
use crate::units::KeyHash;

/// Applies what is `current` until that stays the same, so that of racing changes the last holds.
fn apply_until_stable(
    current: impl Fn() -> Option<Arc<PackedPlan>>,
    apply: impl Fn(Option<&Plan>) -> Result<(), ConfigError>,
) -> Result<(), ConfigError> {
    loop {
        let plan = current();
        apply(plan.as_ref().map(|plan| &plan.source))?;
        if current().as_ref().map(Arc::as_ptr) == plan.as_ref().map(Arc::as_ptr) {
            return Ok(());
        }
    }
}

impl Remote {
    /// Puts a key on a plan of its own, or with `None` on the default plan.
    pub fn set_plan(
        self: &Arc<Self>,
        hash: KeyHash,
        key_bytes: &[u8],
        plan: Option<&Plan>,
    ) -> Result<(), ConfigError> {
        let own = plan.map(|plan| PackedPlan::as_own(plan, self.max_lease_lifetime)).transpose()?;
        let key = Key::new(hash, key_bytes);
        self.change_plan(hash, plan, || {
            let known_version = self.cache.plan_version(hash);
            let plan = own.clone().unwrap_or_else(|| self.cache.default_plan());
            let change = PlanChange { plan, known_version, set_at: Instant::now() };
            self.outbox.change(key, |entry| entry.waiting.plan = Some(change));
            self.cache.set_plan(hash, own, known_version);
        })?;
        self.schedule_delivery(key);
        Ok(())
    }

    /// Adopts the plan that the server has for the key, unless a newer one is on its way there.
    pub(super) fn adopt_plan(
        &self,
        key: Key,
        text: Vec<u8>,
        version: u64,
    ) -> Option<Arc<PackedPlan>> {
        let mut own = None;
        if !text.is_empty() {
            let plan = serde_json::from_slice(&text).ok()?;
            own = Some(PackedPlan::new(&plan, text, self.max_lease_lifetime).ok()?);
        }
        if !self.outbox.has_plan(key.hash) {
            let keep = || {
                if !self.outbox.has_plan(key.hash) && self.cache.plan_version(key.hash) <= version {
                    self.cache.set_plan(key.hash, own.clone(), version);
                }
            };
            self.change_plan(key.hash, own.as_ref().map(|own| &own.source), keep).ok()?;
        }
        Some(own.unwrap_or_else(|| self.cache.default_plan()))
    }

    /// `commit` changes the cache and the outbox.
    fn change_plan(
        &self,
        key: KeyHash,
        plan: Option<&Plan>,
        commit: impl FnOnce(),
    ) -> Result<(), ConfigError> {
        let memory = &self.fallback.memory;
        memory.set_plan(key, plan)?;
        let guard = lock(&self.plan_lock);
        commit();
        drop(guard);
        apply_until_stable(|| self.cache.own_plan(key), |plan| memory.set_plan(key, plan))
    }

    pub fn set_default_plan(&self, plan: &Plan) -> Result<(), ConfigError> {
        let packed = PackedPlan::as_default(plan, self.max_lease_lifetime)?;
        if packed.packed != self.cache.default_plan().packed {
            let memory = &self.fallback.memory;
            memory.set_default_plan(plan)?;
            self.cache.set_default_plan(packed);
            apply_until_stable(
                || Some(self.cache.default_plan()),
                |plan| plan.map_or(Ok(()), |plan| memory.set_default_plan(plan)),
            )?;
            memory.queues().wake_every_first();
        }
        Ok(())
    }
}
