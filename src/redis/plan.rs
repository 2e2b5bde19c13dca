//! A plan as the script takes it.

use std::sync::Arc;
use std::time::Duration;

use sha1_smol::Sha1;

use super::limits::{Kind, Limit};
use super::numbers::{Pack, micros};
use crate::error::ConfigError;
use crate::name::LimitName;
use crate::outcome::Denied;
use crate::policy::Plan;
use crate::quotas::cost::Costs;
use crate::quotas::memory::PerLimit;
use crate::units::{Nanos, Tokens};

#[derive(Debug)]
pub(super) struct PackedPlan {
    pub source: Plan,
    pub limits: Box<[Limit]>,
    pub in_flight: Option<u64>,
    /// The limit that triggers a ban.
    pub ban: Option<LimitName>,
    pub lease_lifetime: Nanos,
    /// A key's own plan as the server stores it for other processes. Empty for a default plan.
    pub text: Box<[u8]>,
    pub packed: Box<[u8]>,
}

impl PackedPlan {
    pub fn as_default(plan: &Plan, max_lease_lifetime: Duration) -> Result<Arc<Self>, ConfigError> {
        Self::new(plan, Vec::new(), max_lease_lifetime)
    }

    pub fn as_own(plan: &Plan, max_lease_lifetime: Duration) -> Result<Arc<Self>, ConfigError> {
        let packed = Self::new(
            plan,
            serde_json::to_vec(plan).map_err(ConfigError::new)?,
            max_lease_lifetime,
        )?;
        // Other processes must be able to read it.
        serde_json::from_slice::<Plan>(&packed.text).map(|_| packed).map_err(ConfigError::new)
    }

    pub fn new(
        plan: &Plan,
        text: Vec<u8>,
        max_lease_lifetime: Duration,
    ) -> Result<Arc<Self>, ConfigError> {
        plan.check()?;
        let limit = |(name, policy)| {
            Limit::new(LimitName::intern(name)?, policy).map_err(|error| error.in_limit(name))
        };
        let limits: Box<[_]> = plan.limits().map(limit).collect::<Result<_, _>>()?;
        // A lease that is short beside the limit's own time scale holds little of the limit.
        let lease_lifetime =
            (limits.iter().map(|limit| Duration::from_micros(limit.duration() / 4)))
                .fold(max_lease_lifetime, Duration::min)
                .into();
        let ban = plan.ban.as_ref().map(|ban| LimitName::intern(&ban.limit)).transpose()?;
        let (in_flight, text, packed) = (plan.in_flight, text.into(), Box::default());
        let mut this =
            Self { source: plan.clone(), limits, in_flight, ban, lease_lifetime, text, packed };
        this.packed = this.pack().into();
        Ok(Arc::new(this))
    }

    /// First what `batch.lua` needs for a plain grant, led by its `struct` format, then the rest.
    fn pack(&self) -> Vec<u8> {
        let heads: Vec<_> = self.limits.iter().map(head).collect();
        let short_digest = |bytes: &[u8]| Sha1::from(bytes).digest().bytes()[..6].to_vec();
        let id = if self.text.is_empty() { vec![0; 6] } else { short_digest(&self.text) };
        let layout: Vec<_> =
            heads.iter().flat_map(|head| [&[head.len() as u8][..], head].concat()).collect();
        let format = format!("<c15B{}d", "ddd".repeat(heads.len()));
        let mut packed = vec![format.len() as u8];
        packed.extend([format.as_bytes(), b"tg2", &id, &short_digest(&layout)].concat());
        packed.push(heads.len() as u8);
        for Limit { kind, size, period, unit, pace, .. } in &self.limits {
            let (step, pace) = match kind {
                Kind::Bucket => (*unit, *pace),
                Kind::Fixed => (0, 0),
                Kind::Sliding => (0, *period),
            };
            packed.doubles([size.0 * unit, step, pace].map(|number| number as f64));
        }
        let cap = self.in_flight.map_or(f64::INFINITY, |cap| cap as f64);
        packed.doubles([cap, (self.lease_lifetime.0 / 1_000) as f64]);
        packed.push(self.ban.and_then(|name| self.index_of(name)).map_or(0, |at| at as u8 + 1));
        let bans =
            self.source.ban.as_ref().map_or([Duration::ZERO; 2], |ban| [ban.first, ban.longest]);
        packed.doubles(bans.map(|duration| micros(duration.into())));
        for (limit, head) in self.limits.iter().zip(heads) {
            packed.doubles([limit.size.0 as f64]);
            packed.extend([limit.shapes.into(), head.len() as u8]);
            packed.extend(head);
            packed.extend((limit.calendar.len() as u16).to_le_bytes());
            packed.extend(&limit.calendar);
        }
        packed
    }

    pub fn index_of(&self, name: LimitName) -> Option<usize> {
        self.limits.iter().position(|limit| limit.name == name)
    }

    /// Whether it spaces waiters out.
    pub fn shapes(&self) -> bool {
        self.limits.iter().any(|limit| limit.shapes)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.limits.iter().map(|limit| limit.name.as_str())
    }

    #[inline]
    pub fn costs(&self, costs: Costs) -> Result<PerLimit<Tokens>, Denied> {
        costs.on_each(self.names())
    }
}

/// What a stored record says of its limit.
fn head(limit: &Limit) -> Vec<u8> {
    let mut head = vec![limit.kind as u8];
    head.doubles([limit.period, limit.unit, limit.pace].map(|number| number as f64));
    head.extend(limit.name.as_str().bytes());
    head
}
