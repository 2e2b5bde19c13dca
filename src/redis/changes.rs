//! Pending changes to one key's account on the server. `changes.lua` applies them.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::estimate::UsageEstimate;
use super::limits::Kind;
use super::numbers::{Pack, micros};
use super::plan::PackedPlan;
use super::snapshot::Snapshot;
use crate::name::LimitName;
use crate::units::{Nanos, Tokens};

/// Bounds how long one batch blocks the server. Further refunds follow in later batches.
const MAX_REFUNDS_PER_BATCH: usize = 128;

/// Changes coalesce, except refunds, each of which replaces a part of a permit. So their size does
/// not grow with an outage's length. They apply in the order of the fields, which has the effect of
/// the order in which they were made.
#[derive(Default)]
pub(super) struct Changes {
    pub plan: Option<PlanChange>,
    pub resets: bool,
    pub charges: Vec<Charge>,
    refunds: Vec<Refund>,
    /// When it began, and for how long.
    block: Option<(Instant, Nanos)>,
    /// Records from format 1: a limit's index, then its numbers.
    imports: Vec<(usize, Vec<f64>)>,
}

pub(super) struct PlanChange {
    pub plan: Arc<PackedPlan>,
    /// The latest version of the key's plan that this process knew of, or 0.
    pub known_version: u64,
    pub set_at: Instant,
}

#[derive(Default)]
pub(super) struct Receipt {
    /// The account as a charge left it, once the server has replied. It stays empty if the charge is
    /// never sent, or the response is lost.
    pub snapshot: OnceLock<Arc<Snapshot>>,
    /// Whether some of the charge had expired, and was not sent. The outbox's lock orders every
    /// access, so it is `Relaxed`.
    pub is_trimmed: AtomicBool,
}

#[derive(Clone)]
pub(super) struct Charge {
    pub name: LimitName,
    /// What was settled above a cost that the server had admitted.
    pub settled: Tokens,
    /// What was admitted without the server.
    pub admitted: Tokens,
    /// How much of `admitted` still counts.
    pub estimate: UsageEstimate,
    pub receipt: Arc<Receipt>,
}

/// Part of what was `charged` on one limit. It takes its timestamp from the receipt of the `charge`,
/// or failing that from the `grant`, which is earlier and so only refunds less.
pub(super) struct Refund {
    pub name: LimitName,
    pub charge: Option<Arc<Receipt>>,
    pub grant: Option<Arc<Snapshot>>,
    pub charged: Tokens,
    pub amount: Tokens,
    /// Whether the tokens are part of the lease that came with `grant`.
    pub is_leased: bool,
}

/// Lets the server deduplicate a batch that is sent again.
#[derive(Clone, Copy, Default)]
pub(super) struct Sequence {
    pub writer_id: u64,
    pub serial: u64,
    pub is_resent: bool,
}

/// What the request's plan is to the key.
#[derive(Clone, Copy)]
pub(super) enum PlanRole<'a> {
    /// The one that it is on already.
    Current,
    New(&'a PlanChange),
    /// Its own, of which the server has lost this version.
    Restored {
        version: u64,
    },
    /// Unrelated to the key: the plan only describes the records that are imported.
    Foreign,
}

/// The time since `start` in whole seconds. So a change that is sent at once counts from its arrival.
fn elapsed_seconds(start: Instant) -> Nanos {
    Duration::from_secs(start.elapsed().as_secs()).into()
}

impl Charge {
    pub fn total(&self) -> Tokens {
        self.settled.saturating_add(self.admitted)
    }
}

impl Refund {
    /// The arguments of `refund` in `changes.lua`. `None` if no receipt shows the limit.
    fn pack_arguments(&self, writer_id: u64) -> Option<[f64; 10]> {
        let charge = self.charge.as_ref().and_then(|receipt| receipt.snapshot.get());
        let (limit, record) = charge.or(self.grant.as_ref())?.find(self.name)?;
        let level = record.used as u64 / limit.unit;
        let pace = if limit.kind == Kind::Bucket { limit.pace } else { 0 };
        let lease_writer = if self.is_leased { writer_id as f64 } else { 0.0 };
        let [amount, charged, level, pace, unit] =
            [self.amount.0, self.charged.0, level, pace, limit.unit].map(|number| number as f64);
        let (at, ends, refunded_total) = (record.at, record.ends, record.refunded_total);
        let generation = record.generation;
        Some([
            amount,
            charged,
            level,
            pace,
            unit,
            at,
            ends,
            refunded_total,
            generation,
            lease_writer,
        ])
    }
}

impl Changes {
    pub fn from_imports(imports: Vec<(usize, Vec<f64>)>) -> Self {
        Self { imports, ..Self::default() }
    }

    /// How many calls of `take_batch` empty it.
    pub fn batch_count(&self) -> u64 {
        let has_others =
            self.plan.is_some() || self.resets || self.block.is_some() || !self.charges.is_empty();
        self.refunds.len().div_ceil(MAX_REFUNDS_PER_BATCH).max(has_others.into()) as u64
    }

    /// Takes everything but the refunds that do not fit in one batch.
    pub fn take_batch(&mut self) -> Self {
        let mut batch = mem::take(self);
        if batch.refunds.len() > MAX_REFUNDS_PER_BATCH {
            self.refunds = mem::take(&mut batch.refunds);
            batch.refunds = self.refunds.drain(..MAX_REFUNDS_PER_BATCH).collect();
        }
        batch
    }

    pub fn get_or_insert_charge(&mut self, name: LimitName) -> &mut Charge {
        let index =
            self.charges.iter().position(|charge| charge.name == name).unwrap_or_else(|| {
                let (settled, admitted, receipt) = (Tokens::ZERO, Tokens::ZERO, Arc::default());
                let estimate = UsageEstimate::new();
                self.charges.push(Charge { name, settled, admitted, estimate, receipt });
                self.charges.len() - 1
            });
        &mut self.charges[index]
    }

    /// Records the account as this batch has left it.
    pub fn set_receipts(&self, snapshot: &Arc<Snapshot>) {
        for charge in &self.charges {
            charge.receipt.snapshot.get_or_init(|| Arc::clone(snapshot));
        }
    }

    pub fn add_refund(&mut self, refund: Refund) {
        if !refund.amount.is_zero() {
            self.refunds.push(refund);
        }
    }

    /// Refunds, on each limit of `grant`, the corresponding one of `amounts` in full.
    pub fn refund_grant(
        &mut self,
        grant: &Arc<Snapshot>,
        amounts: impl IntoIterator<Item = Tokens>,
        is_leased: bool,
    ) {
        for (limit, amount) in grant.plan.limits.iter().zip(amounts) {
            let (name, grant) = (limit.name, Some(Arc::clone(grant)));
            self.add_refund(Refund {
                name,
                charge: None,
                grant,
                charged: amount,
                amount,
                is_leased,
            });
        }
    }

    pub fn block(&mut self, duration: Nanos) {
        if self.remaining_block(|start| start.elapsed().into()).is_none_or(|left| left < duration) {
            self.block = Some((Instant::now(), duration));
        }
    }

    fn remaining_block(&self, elapsed_since: fn(Instant) -> Nanos) -> Option<Nanos> {
        self.block.map(|(start, duration)| match duration {
            Nanos::NEVER => duration,
            _ => duration.saturating_sub(elapsed_since(start)),
        })
    }

    pub fn reset(&mut self) {
        (self.resets, self.block) = (true, None);
        self.charges.clear();
        self.refunds.clear();
    }

    /// A change to a limit that `plan` does not have is left out.
    pub fn pack(&self, plan: &PackedPlan, role: PlanRole, sequence: Sequence) -> Vec<u8> {
        let (role_code, version, age, text) = match role {
            PlanRole::Current => (0, 0, Nanos::ZERO, &[][..]),
            PlanRole::New(change) => {
                (1, change.known_version, elapsed_seconds(change.set_at), &*plan.text)
            }
            PlanRole::Restored { version } => (2, version, Nanos::ZERO, &*plan.text),
            PlanRole::Foreign => (3, 0, Nanos::ZERO, &[][..]),
        };
        let mut packed = Vec::with_capacity(160);
        packed.doubles([sequence.writer_id as f64, sequence.serial as f64]);
        packed.extend([sequence.is_resent.into(), self.resets.into(), role_code]);
        packed.doubles([version as f64, micros(age)]);
        packed.extend((text.len() as u32).to_le_bytes());
        packed.extend(text);

        let (mut step_count, mut steps) = (0u32, Vec::new());
        let mut add_step = |code: u8, limit_index: Option<usize>, numbers: &[f64]| {
            let Some(index) = limit_index else { return };
            step_count += 1;
            steps.extend([code, index as u8 + 1]);
            steps.extend((numbers.len() as u16).to_le_bytes());
            steps.doubles(numbers.iter().copied());
        };
        for charge in &self.charges {
            add_step(0, plan.index_of(charge.name), &[charge.total().0 as f64]);
        }
        for refund in &self.refunds {
            if let Some(numbers) = refund.pack_arguments(sequence.writer_id) {
                add_step(1, plan.index_of(refund.name), &numbers);
            }
        }
        if let Some(duration) = self.remaining_block(elapsed_seconds) {
            add_step(2, Some(0), &[micros(duration)]);
        }
        self.imports.iter().for_each(|(index, numbers)| add_step(3, Some(*index), numbers));
        packed.extend(step_count.to_le_bytes());
        packed.extend(steps);
        packed
    }
}
