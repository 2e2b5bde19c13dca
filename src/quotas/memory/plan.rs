//! A plan with a rule for each limit, and the layout of its rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::head::MAX_IN_FLIGHT;
use crate::algorithm::{AnyRule, Epoch, Rule};
use crate::error::ConfigError;
use crate::name::LimitName;
use crate::outcome::Denied;
use crate::policy::{AnyPolicy, Ban, Plan};
use crate::quotas::cost::Costs;
use crate::state::EarlyRefills;
use crate::sync::{Counter, Ordering};
use crate::units::{Nanos, Timestamp, Tokens};

/// The words of a row before its first limit's.
const HEADER_WORDS: u16 = 2;

/// More than a service has tiers.
const MAX_RECENT_CHANGES: usize = 32;

/// A value for each limit of a plan. Up to four need no allocation.
pub(crate) type PerLimit<T> = SmallVec<T, 4>;

/// Clones share their limits.
#[derive(Clone, Debug)]
pub(crate) struct CompiledPlan {
    pub(super) limits: Arc<[CompiledLimit]>,
    pub in_flight: Option<u64>,
    pub(super) ban: Option<CompiledBan>,
    /// The words of a row, without its head.
    pub(super) word_count: usize,
}

#[derive(Clone, Debug)]
pub(super) struct CompiledLimit {
    pub name: LimitName,
    pub rule: AnyRule,
    /// The rule's mask, and whether it is a window's, without a dispatch.
    pub mask: u64,
    pub is_window: bool,
    /// The share of the limit that one unit of [`Rule::spent`] is.
    pub share_per_unit: f32,
    /// Whether the plan's ban watches it.
    pub is_watched: bool,
    /// Its index in the plan, and the range of its words in a row.
    pub index: u8,
    pub offset: u16,
    pub end: u16,
    /// A limit that a change of plan leaves alone keeps this, and its words are copied as they are.
    pub id: u64,
    policy: AnyPolicy,
    early_refills: EarlyRefills,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct CompiledBan {
    /// The index of the limit that it watches.
    pub limit: u8,
    pub first: Nanos,
    pub max_duration: Nanos,
}

/// Compiles the plans of one `Quotas`.
pub(super) struct Compiler {
    epoch: Epoch,
    /// The latest changes of single keys' plans, each from one plan to another.
    recent_changes: VecDeque<[CompiledPlan; 2]>,
}

impl Compiler {
    pub fn new(epoch: Epoch) -> Self {
        Self { epoch, recent_changes: VecDeque::new() }
    }

    /// `plan`, for keys that are on `previous` until `now`.
    pub fn compile(
        &self,
        plan: &Plan,
        previous: Option<&CompiledPlan>,
        now: Timestamp,
    ) -> Result<CompiledPlan, ConfigError> {
        plan.check()?;
        let mut end = HEADER_WORDS;
        let limits = plan.limits().zip(0..).map(|((name, policy), index)| {
            let previous = previous.and_then(|previous| previous.find(name));
            let limit = self.compile_limit(name, policy, previous, now)?;
            // A ring has at most 1,026 words.
            let offset = end;
            end += 2 + limit.rule.ring_len() as u16;
            let is_watched = plan.ban.as_ref().is_some_and(|ban| ban.limit == name);
            Ok(CompiledLimit { is_watched, index, offset, end, ..limit })
        });
        let limits = limits.collect::<Result<_, ConfigError>>()?;
        let mut compiled =
            CompiledPlan { limits, in_flight: plan.in_flight, ban: None, word_count: end.into() };
        compiled.ban = plan.ban.as_ref().and_then(|Ban { limit, first, longest }| {
            let (first, max_duration) = (Nanos::from(*first), Nanos::from(*longest));
            Some(CompiledBan { limit: compiled.find(limit)?.index, first, max_duration })
        });
        compiled.word_count += 2 * usize::from(compiled.escalates());
        Ok(compiled)
    }

    /// The caller sets the index and the range.
    fn compile_limit(
        &self,
        name: &str,
        policy: AnyPolicy,
        previous: Option<&CompiledLimit>,
        now: Timestamp,
    ) -> Result<CompiledLimit, ConfigError> {
        static NEXT_ID: Counter = Counter::new(0);
        let compile = |epoch| AnyRule::new(policy, epoch).map_err(|error| error.in_limit(name));
        let (rule, early_refills) = match previous {
            Some(previous) if previous.policy == policy => return Ok(previous.clone()),
            Some(previous) => previous.early_refills.compile_successor(
                &previous.rule,
                compile,
                self.epoch,
                now,
            )?,
            None => (compile(self.epoch)?, EarlyRefills::default()),
        };
        // Relaxed: it only has to be unique.
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (name, mask, is_window) = (LimitName::intern(name)?, rule.mask(), policy.is_window());
        let units_per_token = match &rule {
            AnyRule::Bucket(bucket) => bucket.units_per_token(),
            AnyRule::Fixed(_) | AnyRule::Sliding(_) => 1,
        };
        Ok(CompiledLimit {
            share_per_unit: (policy.limit().max(1) as f32 * units_per_token as f32).recip(),
            name,
            rule,
            mask,
            is_window,
            is_watched: false,
            index: 0,
            offset: 0,
            end: 0,
            id,
            policy,
            early_refills,
        })
    }

    /// As `compile`, but keys that make the same change share one plan, which then stays in cache.
    pub fn compile_shared(
        &mut self,
        plan: &Plan,
        from: CompiledPlan,
        now: Timestamp,
    ) -> Result<CompiledPlan, ConfigError> {
        let to = self.compile(plan, Some(&from), now)?;
        let is_same = |[other_from, other_to]: &&[CompiledPlan; 2]| {
            Arc::ptr_eq(&other_from.limits, &from.limits) && other_to.is_equivalent(&to, now)
        };
        if let Some([_, shared]) = self.recent_changes.iter().find(is_same) {
            return Ok(shared.clone());
        }
        self.recent_changes.truncate(MAX_RECENT_CHANGES - 1);
        self.recent_changes.push_front([from, to.clone()]);
        Ok(to)
    }
}

impl CompiledLimit {
    pub fn range(&self) -> Range<usize> {
        self.offset.into()..self.end.into()
    }
}

impl CompiledPlan {
    /// The plan that this was compiled from.
    pub fn to_plan(&self) -> Plan {
        let name = |limit: &CompiledLimit| String::from(limit.name.as_str());
        let duration = |nanos: Nanos| nanos.finite().unwrap_or(Duration::MAX);
        Plan {
            limits: self.limits.iter().map(|limit| (name(limit), limit.policy)).collect(),
            in_flight: self.in_flight,
            ban: self.ban.map(|CompiledBan { limit, first, max_duration }| {
                Ban::new(name(&self.limits[usize::from(limit)]), duration(first))
                    .doubling_up_to(duration(max_duration))
            }),
        }
    }

    /// Whether a key could not tell the two apart from `now` on.
    fn is_equivalent(&self, other: &Self, now: Timestamp) -> bool {
        let describe = |limit: &CompiledLimit| {
            (limit.name, limit.policy, limit.early_refills, limit.rule.window(now))
        };
        (self.in_flight, self.ban) == (other.in_flight, other.ban)
            && self.limits.iter().map(describe).eq(other.limits.iter().map(describe))
    }

    /// The cap on requests in flight, as far as a head can count.
    #[inline(always)]
    pub(super) fn max_in_flight(&self) -> Option<u64> {
        self.in_flight.map(|cap| cap.min(MAX_IN_FLIGHT))
    }

    /// Whether repeated bans grow.
    #[inline(always)]
    pub(super) fn escalates(&self) -> bool {
        self.ban.is_some_and(|ban| ban.max_duration > ban.first)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.limits.iter().map(|limit| limit.name.as_str())
    }

    /// The name and policy of each limit.
    #[cfg(feature = "tower")]
    pub fn policies(&self) -> impl Iterator<Item = (&'static str, &AnyPolicy)> {
        self.limits.iter().map(|limit| (limit.name.as_str(), &limit.policy))
    }

    pub(super) fn find(&self, name: &str) -> Option<&CompiledLimit> {
        self.limits.iter().find(|limit| limit.name.as_str() == name)
    }

    /// The cost on each limit, unless a cost names one that the plan does not have.
    pub fn costs(&self, costs: Costs) -> Result<PerLimit<Tokens>, Denied> {
        costs.on_each(self.names())
    }
}
