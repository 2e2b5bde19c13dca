//! Requests and replies as the script reads and writes them.

use std::sync::{Arc, LazyLock};

use ::redis::{Cmd, Script, Value};
use smallvec::SmallVec;

use super::in_flight::InFlightReport;
use super::keys::Names;
use super::numbers::{Pack, Reader, nanos};
use super::outage::Outage;
use super::plan::PackedPlan;
use super::request::{Action, Decision, Reply, Request};
use super::snapshot::{Record, Snapshot, Verdict};
use crate::units::{Nanos, Tokens};

const SOURCE: &str = concat!(
    include_str!("script/start.lua"),
    include_str!("script/in_flight.lua"),
    "local function define_decide()\n",
    include_str!("script/calendar.lua"),
    include_str!("script/rules.lua"),
    include_str!("script/stored.lua"),
    include_str!("script/changes.lua"),
    include_str!("script/merge.lua"),
    include_str!("script/decide.lua"),
    "end\n",
    include_str!("script/batch.lua")
);
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Which of the fast paths in `batch.lua` a request may take.
enum FastPath {
    None,
    Grant,
    CappedGrant,
    Report,
}

fn select_fast_path(request: &Request) -> FastPath {
    let has_costs = !request.costs.is_empty() && !request.costs.contains(&Tokens::ZERO);
    match request.action {
        Action::Take { waits: true, .. } if request.plan.shapes() => FastPath::None,
        Action::Take { lease: Tokens::ZERO, report, .. } if has_costs => {
            if report.is_some() {
                FastPath::CappedGrant
            } else {
                FastPath::Grant
            }
        }
        Action::Report(_) if !request.plan.limits.is_empty() => FastPath::Report,
        _ => FastPath::None,
    }
}

/// `is_repeated` says that the key has come earlier in the call.
fn pack_request(request: &Request, is_repeated: bool, plan_argument: u8, packed: &mut Vec<u8>) {
    let (operation, lease, report) = match request.action {
        Action::Take { waits, lease, report } => (waits.into(), lease, report),
        Action::Peek(report) => (2, Tokens::ZERO, report),
        Action::Ban => (3, Tokens::ZERO, None),
        Action::Change { .. } => (4, Tokens::ZERO, None),
        Action::Probe => (5, Tokens::ZERO, None),
        Action::Merge { .. } => (6, Tokens::ZERO, None),
        Action::Report(report) => (7, Tokens::ZERO, Some(report)),
    };
    let start = packed.len();
    packed.extend([select_fast_path(request) as u8, is_repeated.into(), plan_argument]);
    // The offset of the next request is filled in below.
    packed.extend([0, 0, 0, 0, operation]);
    // A cost that a double rounds is far above any limit.
    let cost = |index| request.costs.get(index).map_or(0.0, |cost: &Tokens| cost.0 as f64);
    packed.doubles((0..request.plan.limits.len().max(1)).map(cost));
    match (&request.action, report) {
        (Action::Change { packed: changes, .. }, _) => packed.extend(changes),
        (Action::Merge { source_id, value }, _) => {
            packed.doubles([*source_id as f64]);
            packed.extend((value.len() as u32).to_le_bytes());
            packed.extend(value);
        }
        (_, Some(InFlightReport { serial, released_total, held_count, pending_count })) => {
            let numbers = [lease.0, serial, released_total, held_count, pending_count];
            packed.doubles(numbers.map(|number| number as f64));
        }
        (_, None) => packed.doubles([lease.0 as f64, 0.0]),
    }
    let next_offset = packed.len() as u32 + 1;
    packed[start + 3..start + 7].copy_from_slice(&next_offset.to_le_bytes());
}

/// How a call names the script.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScriptReference {
    Digest,
    Source,
}

#[derive(Clone, Copy)]
pub(super) struct CallHeader {
    /// Whether the script fails unless the ACL allows all of its commands.
    pub checks_acl: bool,
    pub writer_id: u64,
}

pub(super) fn build_command(
    reference: ScriptReference,
    header: CallHeader,
    names: &Names,
    requests: &[Request],
) -> Cmd {
    debug_assert!(requests.len() < 254, "a byte numbers the plans");
    let mut command = Cmd::with_capacity(5 + requests.len(), 384 + 128 * requests.len());
    match reference {
        ScriptReference::Digest => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        ScriptReference::Source => command.arg("EVAL").arg(SOURCE),
    };
    command.arg(requests.len());
    let (mut name, mut packed) = (Vec::with_capacity(96), Vec::with_capacity(72 * requests.len()));
    packed.push(header.checks_acl.into());
    packed.doubles([header.writer_id as f64]);
    let mut plans = SmallVec::<&[u8], 4>::new();
    for (index, request) in requests.iter().enumerate() {
        names.write_name(&request.key, &mut name);
        command.arg(name.as_slice());
        let plan = &*request.plan.packed;
        let plan_index = plans.iter().position(|known| *known == plan).unwrap_or_else(|| {
            plans.push(plan);
            plans.len() - 1
        });
        let is_repeated =
            requests[..index].iter().any(|other| other.key.digest == request.key.digest);
        pack_request(request, is_repeated, plan_index as u8 + 2, &mut packed);
    }
    command.arg(packed.as_slice());
    plans.into_iter().for_each(|plan| _ = command.arg(plan));
    command
}

/// Reads a call's replies, one request's at a time.
pub(super) struct Replies<'a> {
    reader: Reader<'a>,
    now: f64,
    position: u8,
}

impl<'a> Replies<'a> {
    pub fn new(value: &'a Value) -> Self {
        let mut reader = Reader(if let Value::BulkString(bytes) = value { bytes } else { &[] });
        let [now] = reader.doubles().unwrap_or_default();
        Self { reader, now, position: 0 }
    }

    /// Sets `request.reply`.
    pub fn read_reply(&mut self, request: &mut Request) -> Result<(), Outage> {
        self.position += 1;
        request.reply = match self.reader.bytes() {
            Some([0..100]) => self.read_fast_grant(&request.plan).map(Reply::Decided),
            Some([100]) => self.read_decision(&request.plan).map(Reply::Decided),
            Some([101]) => self.read_version().and_then(|version| {
                Some(Reply::OtherPlan { text: self.reader.string()?.into(), version })
            }),
            Some([102]) => Some(Reply::LostPlan),
            Some([103]) => return Err(Outage::UnreadableKey),
            Some([104]) => self.read_version().map(|plan_version| Reply::Done { plan_version }),
            _ => None,
        };
        request.reply.as_ref().map(drop).ok_or(Outage::Failed)
    }

    fn read_version(&mut self) -> Option<u64> {
        self.reader.doubles().map(|[version]| version as u64)
    }

    fn read_snapshot(&mut self, plan: &Arc<PackedPlan>) -> Option<Snapshot> {
        let mut records = Vec::with_capacity(plan.limits.len());
        for _ in &plan.limits {
            let [at, used, ends, refunded_total, generation] = self.reader.doubles()?;
            records.push(Record { at, used, ends, refunded_total, generation });
        }
        let Self { now, position, .. } = *self;
        let (plan, records, older) = (Arc::clone(plan), records.into(), [].into());
        let (blocked_for, in_flight) = (Nanos::ZERO, 0);
        Some(Snapshot { plan, now, position, records, older, blocked_for, in_flight })
    }

    fn read_fast_grant(&mut self, plan: &Arc<PackedPlan>) -> Option<Decision> {
        let (snapshot, verdict) = (Arc::new(self.read_snapshot(plan)?), Verdict::Granted);
        let (leased, lease_lifetime) = (Tokens::ZERO, Nanos::ZERO);
        Some(Decision { snapshot, verdict, leased, lease_lifetime, plan_version: 0 })
    }

    fn read_decision(&mut self, plan: &Arc<PackedPlan>) -> Option<Decision> {
        let [is_granted, index] = self.reader.bytes()?;
        let [wait, blocked_for, in_flight, leased, lifetime] = self.reader.doubles()?;
        let plan_version = self.read_version()?;
        let (snapshot, mut older) = (self.read_snapshot(plan)?, Vec::new());
        for index in 0..plan.limits.len() {
            for _ in 0..u16::from_le_bytes(self.reader.bytes()?) {
                older.push((index, self.reader.doubles()?));
            }
        }
        let (older, blocked_for, in_flight) = (older.into(), nanos(blocked_for), in_flight as u64);
        Some(Decision {
            snapshot: Arc::new(Snapshot { older, blocked_for, in_flight, ..snapshot }),
            verdict: match is_granted {
                0 => Verdict::Denied { index: index.into(), wait: nanos(wait) },
                _ => Verdict::Granted,
            },
            leased: Tokens(leased as u64),
            lease_lifetime: nanos(lifetime),
            plan_version,
        })
    }
}
