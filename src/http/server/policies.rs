//! Lists a request's limits for the response headers, and finds the one that decided.

use std::sync::Arc;

use smallvec::SmallVec;

use super::admission::{Admission, Stage};
use super::claims::{Claims, Levels};
use super::request::RequestHead;
use crate::http::description::{DescriptionRef, NamedRate};
use crate::http::headers::Report;
use crate::outcome::{Denied, Granted, Status};
use crate::quotas::Permit;

/// The index of a decision that no rate limit made.
const NO_INDEX: usize = usize::MAX;

impl Levels {
    pub fn iter_rates(&self) -> impl Iterator<Item = NamedRate<'_>> {
        self.rates.iter().map(|level| {
            let name = level.target.name.as_deref().unwrap_or("default");
            NamedRate { name, level_index: 0, rate: level.target.limiter.policy().rate() }
        })
    }

    #[inline(always)]
    pub fn describe_rates(&self) -> DescriptionRef {
        let change_count = self.rates.iter().map(|level| level.target.limiter.changes()).sum();
        let cached = self.last_description.get(change_count);
        cached.unwrap_or_else(|| self.rebuild_description(change_count))
    }

    #[cold]
    fn rebuild_description(&self, change_count: u64) -> DescriptionRef {
        let description = DescriptionRef::intern(&self.iter_rates().collect::<SmallVec<_, 4>>());
        self.last_description.set(change_count, &description);
        description
    }

    /// Describes every limit. Also returns the index of `target`, which is the index of a `Quotas`
    /// level and the name of a limit. A name is used because the plan may have changed since.
    #[inline(never)]
    fn describe_all(
        &self,
        claims: &Claims,
        request: RequestHead,
        target: Option<(usize, &str)>,
    ) -> (DescriptionRef, usize) {
        // The outer layers' levels are numbered first, since they run for every response.
        let outer_permit = request.extensions.get::<Arc<Permit>>();
        let outer_level_count = outer_permit.map_or(0, |permit| permit.count_enforced_levels());
        let (mut rates, mut target_index) = (SmallVec::<_, 4>::new(), NO_INDEX);
        self.iter_rates().for_each(|rate| rates.push(rate));
        for (index, (level, claim)) in self.quotas.iter().zip(&claims.quotas).enumerate() {
            level.target.quotas.rates(&claim.key_bytes, |name, rate| {
                if target == Some((index, name)) {
                    target_index = rates.len();
                }
                rates.push(NamedRate { name, level_index: outer_level_count + index, rate });
            });
        }
        (DescriptionRef::intern(&rates), target_index)
    }

    /// Describes every limit, and gives `denied` the index of its limit among them.
    pub fn describe_denial(
        &self,
        claims: &Claims,
        request: RequestHead,
        (stage, denied): (Stage, Denied),
    ) -> (DescriptionRef, Denied) {
        let (description, index) = match stage {
            _ if self.quotas.is_empty() => (self.describe_rates(), NO_INDEX),
            Stage::Quotas(index) => {
                self.describe_all(claims, request, denied.limit_name().map(|name| (index, name)))
            }
            _ => self.describe_all(claims, request, None),
        };
        (description, if stage == Stage::Rates { denied } else { denied.at_index(index) })
    }

    /// Reports the grant with the least remaining. `None` if no rate limit applies.
    #[inline(always)]
    pub fn report_grant(&self, admission: &Admission, request: RequestHead) -> Option<Report> {
        if self.quotas.is_empty() {
            self.report_rate_grant(self.describe_rates(), admission.grants.rates.as_ref()?)
        } else {
            self.report_grant_with_quotas(admission, request)
        }
    }

    #[inline(always)]
    pub fn report_rate_grant(
        &self,
        description: DescriptionRef,
        granted: &Granted,
    ) -> Option<Report> {
        let is_window = || self.rates[granted.index()].target.limiter.policy().is_window();
        Report::from_grant(description, granted.status, is_window)
    }

    #[inline(never)]
    fn report_grant_with_quotas(
        &self,
        Admission { claims, grants }: &Admission,
        request: RequestHead,
    ) -> Option<Report> {
        let (level_index, permit) =
            grants.permits.iter().min_by_key(|(index, permit)| (permit.remaining(), *index))?;
        if let Some(granted) = grants.rates.filter(|rates| rates.remaining() <= permit.remaining())
        {
            return self.report_rate_grant(self.describe_all(claims, request, None).0, &granted);
        }
        let name = permit.limit_name()?;
        let (description, index) = self.describe_all(claims, request, Some((*level_index, name)));
        Report::from_grant(description, Status { index, ..permit.status }, || {
            let key_bytes = &claims.quotas[*level_index].key_bytes;
            let plan = self.quotas[*level_index].target.quotas.plan(key_bytes);
            plan.limits().any(|(other, policy)| other == name && policy.is_window())
        })
    }
}
