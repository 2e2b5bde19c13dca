//! One [`Permit`] for the permits of several `Quotas`.

use std::sync::Arc;

use super::memory::{Admission, PerLimit};
use super::permit::RemoteAdmission;
use super::{Permit, Quotas};
use crate::error::ConfigError;
use crate::name::LimitName;
use crate::outcome::{Granted, Status};
use crate::policy::unknown_limit_error;
use crate::units::{KeyHash, Tokens};

/// The parts of a joined permit.
#[derive(Default)]
pub(crate) struct JoinedPermits {
    /// Each permit, with its number of enforced levels.
    permits: Vec<(Arc<Permit>, usize)>,
    /// The limits of levels that charged nothing. Settling one of them succeeds and has no effect.
    pub uncharged_names: Vec<&'static str>,
}

impl JoinedPermits {
    pub fn push(&mut self, permit: Arc<Permit>, is_enforced: bool) {
        let level_count = if is_enforced { permit.count_enforced_levels() } else { 0 };
        self.permits.push((permit, level_count));
    }

    /// The result dereferences to the enforced grant with the least remaining. It charges nothing
    /// on `quotas`, which can be any of the levels.
    pub fn into_permit(mut self, quotas: &Quotas) -> Permit {
        // The reported permit is first, so its index is also valid in `names`.
        self.permits.sort_by_key(|(permit, level_count)| (*level_count == 0, permit.remaining()));
        let status = self.permits.first().map_or(Status::UNLIMITED, |(permit, _)| permit.status);
        let (memory, admission) = (&quotas.0.memory, Admission::default());
        Permit::new(Granted { status }, KeyHash::NONE, memory, admission, Some(Box::new(self)))
    }
}

impl RemoteAdmission for JoinedPermits {
    fn names(&self) -> PerLimit<LimitName> {
        let mut names = PerLimit::new();
        for name in self.permits.iter().flat_map(|(permit, _)| permit.names()) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    fn settle(&self, _: &mut Admission, name: &str, cost: Tokens) -> Result<(), ConfigError> {
        let mut is_known = self.uncharged_names.contains(&name);
        for (permit, _) in &self.permits {
            is_known |= permit.settle_without_waking(name, cost).is_ok();
        }
        is_known.then_some(()).ok_or_else(|| {
            let charged_names = self.names().into_iter().map(LimitName::as_str);
            unknown_limit_error(name, charged_names.chain(self.uncharged_names.iter().copied()))
        })
    }

    fn wake_waiters(&self) {
        self.permits.iter().for_each(|(permit, _)| permit.wake_waiters());
    }

    fn count_enforced_levels(&self) -> usize {
        self.permits.iter().map(|(_, level_count)| level_count).sum()
    }
}
