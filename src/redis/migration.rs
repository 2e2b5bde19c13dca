//! Moves usage out of stored format 1, in which a key's name was its bytes and limits had no names,
//! and out of the names that another `slot_groups` gave.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ::redis::{FromRedisValue, Value, cmd};
use futures_util::future::try_join_all;
use sha1_smol::Sha1;

use super::changes::{Changes, PlanRole, Sequence};
use super::keys::{Digest, Key, Names};
use super::limits::{Kind, Limit};
use super::node::Node;
use super::numbers::Reader;
use super::outage::Outage;
use super::plan::PackedPlan;
use super::remote::Remote;
use super::request::{Action, Request};
use super::runtime;
use crate::error::ConfigError;
use crate::policy::Plan;
use crate::units::KeyHash;

/// No request waits for a migration, so its timeout is long.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(10);

/// One limit's record in format 1.
struct OldRecord {
    /// Whether the last writer had this limit.
    is_current: bool,
    kind: u8,
    period: f64,
    unit: f64,
    at: f64,
    used: f64,
    older: Vec<f64>,
}

/// `None` if the value is not in format 1.
fn read_records(value: &[u8]) -> Option<Vec<OldRecord>> {
    let (expiry_at, mut records) = (value.len().checked_sub(8)?, Vec::new());
    let mut reader = Reader(value[..expiry_at].strip_prefix(b"tg1")?);
    let [current] = reader.bytes()?;
    while !reader.0.is_empty() {
        let ([kind], [period, unit, at, used, _newest]) = (reader.bytes()?, reader.doubles()?);
        let (pairs, _) = reader.string()?.as_chunks();
        let older = pairs.iter().map(|bytes| f64::from_le_bytes(*bytes)).collect();
        let is_current = records.len() < current.into();
        records.push(OldRecord { is_current, kind, period, unit, at, used, older });
    }
    Some(records)
}

/// Gives each limit the record that format 1 would: one of the same kind and period, or else one of
/// the last writer's with the same period, or else the first of those that is left.
fn match_records(mut records: Vec<OldRecord>, plan: &PackedPlan) -> Vec<(usize, Vec<f64>)> {
    let match_score = |record: &OldRecord, limit: &Limit| match (
        record.period == limit.period as f64,
        record.kind == limit.kind as u8,
    ) {
        (true, true) => 3,
        _ if !record.is_current => 0,
        (same_period, _) => 1 + u8::from(same_period),
    };
    let mut imports: Vec<(usize, Vec<f64>)> = Vec::new();
    for min_value in [3, 2, 1] {
        for (index, limit) in plan.limits.iter().enumerate() {
            if imports.iter().all(|(done, _)| *done != index)
                && let Some(position) =
                    records.iter().position(|record| match_score(record, limit) >= min_value)
            {
                let OldRecord { unit, at, used, older, .. } = records.remove(position);
                let scale = limit.unit as f64;
                let mut numbers =
                    vec![at, if unit == scale { used } else { (used / unit * scale).ceil() }];
                numbers.extend(older.into_iter().filter(|_| limit.kind == Kind::Sliding));
                imports.push((index, numbers));
            }
        }
    }
    imports
}

fn parse_hex_digest(hex: &[u8]) -> Option<Digest> {
    let is_valid = hex.len() == 40 && hex.iter().all(u8::is_ascii_hexdigit);
    let text = str::from_utf8(hex).ok().filter(|_| is_valid)?;
    Some(text.parse::<sha1_smol::Digest>().ok()?.bytes())
}

fn escape_glob(text: &str) -> Vec<u8> {
    text.bytes().flat_map(|byte| [b'\\', byte]).collect()
}

/// The keys that a migration moves.
enum Source<'a> {
    /// Those in format 1 whose names start with `prefix`.
    Format1 { prefix: String },
    /// Those that differ from these names only in their hash tag.
    OtherGroups(&'a Names),
}

impl Source<'_> {
    fn scan_pattern(&self) -> Vec<u8> {
        match self {
            Self::Format1 { prefix } => [escape_glob(prefix), b"*".into()].concat(),
            Self::OtherGroups(names) => {
                let namespace = escape_glob(&format!("}}{}:", names.namespace));
                [escape_glob(&names.prefix), b"{*".into(), namespace, b"*".into()].concat()
            }
        }
    }

    /// The key that is stored under `name`, if it has to move.
    fn parse_name(&self, name: &[u8]) -> Option<Key> {
        let to_key = |digest| Key { hash: KeyHash::NONE, digest };
        match self {
            Self::Format1 { prefix } => match name.get(prefix.len()..)?.split_first()? {
                (b':', key_bytes) => Some(Key::new(KeyHash::NONE, key_bytes)),
                (b'#', hex) => parse_hex_digest(hex).map(to_key),
                _ => None,
            },
            Self::OtherGroups(names) => {
                let (_, rest) = str::from_utf8(name).ok()?.split_once('}')?;
                let hex = rest.strip_prefix(&names.namespace)?.strip_prefix(':')?;
                let (key, mut current_name) =
                    (to_key(parse_hex_digest(hex.as_bytes())?), Vec::new());
                names.write_name(&key, &mut current_name);
                (current_name != name).then_some(key)
            }
        }
    }

    /// What adds `value` to the new key once for each `source_id`. `None` if it is foreign data.
    fn build_action(&self, value: Vec<u8>, source_id: u64, plan: &PackedPlan) -> Option<Action> {
        match self {
            Self::Format1 { .. } => {
                let changes = Changes::from_imports(match_records(read_records(&value)?, plan));
                let sequence = Sequence { writer_id: source_id, ..Sequence::default() };
                let packed = changes.pack(plan, PlanRole::Foreign, sequence);
                Some(Action::Change { packed, changes: changes.into() })
            }
            Self::OtherGroups(_) => {
                value.starts_with(b"tg2").then_some(Action::Merge { source_id, value })
            }
        }
    }
}

impl Remote {
    /// The outer error is an error in `plan`. The future gives the number of keys that it moved.
    pub fn migrate<'a>(
        self: &'a Arc<Self>,
        namespace: &str,
        plan: &Plan,
    ) -> Result<impl Future<Output = Result<u64, Outage>> + use<'a>, ConfigError> {
        let (plan, names) = (PackedPlan::as_default(plan, Duration::ZERO)?, &self.link().names);
        let prefix = format!("tidegate:{}:{namespace}", namespace.len());
        let mut sources = vec![Source::Format1 { prefix }];
        sources.extend((namespace == names.namespace).then_some(Source::OtherGroups(names)));
        self.ensure_maintenance();
        Ok(runtime::enter(async move {
            let mut moved_count = 0;
            for node in self.list_primaries().await? {
                for source in &sources {
                    moved_count += self.migrate_node(&node, source, &plan).await?;
                }
            }
            Ok(moved_count)
        }))
    }

    async fn list_primaries(&self) -> Result<Vec<Arc<Node>>, Outage> {
        let (node, _) = self.link().find_node(&Key::probe(0)).await?;
        let info: String = node.query(cmd("INFO").arg("cluster"), MIGRATION_TIMEOUT).await?;
        if !info.contains("cluster_enabled:1") {
            return Ok(vec![node]);
        }
        let ranges: Vec<Vec<Value>> =
            node.query(cmd("CLUSTER").arg("SLOTS"), MIGRATION_TIMEOUT).await?;
        let parse_address = |range: &Vec<Value>| match range.get(2)?.as_sequence()? {
            [host, Value::Int(port), ..] => {
                let host = Option::<String>::from_redis_value_ref(host).ok()?.unwrap_or_default();
                Some((host, u16::try_from(*port).ok()?))
            }
            _ => None,
        };
        let addresses = ranges.iter().map(parse_address).collect::<Option<BTreeSet<_>>>();
        let addresses = addresses.ok_or(Outage::Failed)?.into_iter();
        Ok(addresses.map(|(host, port)| self.link().get_node(&node.info, &host, port)).collect())
    }

    async fn migrate_node(
        &self,
        node: &Arc<Node>,
        source: &Source<'_>,
        plan: &Arc<PackedPlan>,
    ) -> Result<u64, Outage> {
        let (pattern, mut cursor, mut moved_count) = (source.scan_pattern(), 0u64, 0);
        loop {
            let mut scan = cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(&pattern).arg(&["COUNT", "500", "TYPE", "string"]);
            let names: BTreeSet<Vec<u8>>;
            (cursor, names) = node.query(&scan, MIGRATION_TIMEOUT).await?;
            let moves = names.iter().map(|name| self.migrate_key(node, name, source, plan));
            let moves: Vec<_> = moves.collect();
            moved_count += try_join_all(moves).await?.into_iter().sum::<u64>();
            if cursor == 0 {
                return Ok(moved_count);
            }
        }
    }

    /// Adds the old key's usage to the new, and only then deletes it. A digest of the old bytes acts
    /// as a writer ID, so they count once however many processes read them, or if this one dies.
    async fn migrate_key(
        &self,
        node: &Arc<Node>,
        name: &[u8],
        source: &Source<'_>,
        plan: &Arc<PackedPlan>,
    ) -> Result<u64, Outage> {
        let Some(key) = source.parse_name(name) else { return Ok(0) };
        let value: Option<Vec<u8>> = node.query(cmd("GET").arg(name), MIGRATION_TIMEOUT).await?;
        let value = value.unwrap_or_default();
        let [a, b, c, d, e, f, ..] = Sha1::from([name, &value].concat()).digest().bytes();
        let source_id = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]);
        let Some(action) = source.build_action(value, source_id, plan) else { return Ok(0) };
        self.batcher.send_request(Request::new(key, Arc::clone(plan), action)).await?;
        node.query(cmd("DEL").arg(name), MIGRATION_TIMEOUT).await
    }
}
