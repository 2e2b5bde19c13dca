//! Moves a key's row to another plan, while other threads go on deciding.
//!
//! The row is copied while it has no pins, and its head is then replaced by `MOVED`. If a writer gets
//! in between, that CAS fails and the copy is made again. So a commit never finds its row moved
//! halfway, and callers never wait for a copy.

use std::cell::Cell;

use super::head::{self, Head};
use super::ledger::{CHANGE, Serial, UNTRACEABLE, is_saturated};
use super::plan::{CompiledLimit, CompiledPlan};
use super::row::{Row, Words, load, store};
use super::rows::{OwnRow, Route, RowTable, Rows, find_pinned, pin_step, table_row};
use crate::algorithm::{Position, Rule, Usage};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::state::{Call, Destination, Entry, MOVED, SlotRule, copy_usage};
use crate::sync::{Ordering, yield_now};
use crate::units::{KeyHash, Timestamp};

/// A limit of the target row, which notes whether any usage was too large for it to count.
struct TargetLimit<'a> {
    words: Words<'a>,
    limit: &'a CompiledLimit,
    is_saturated: Cell<bool>,
}

impl Destination for TargetLimit<'_> {
    fn import_usage(&self, usage: Usage, now: Timestamp) {
        let rule = &self.limit.rule;
        (rule, self.words.cell(self.limit)).import_usage(usage, now);
        let is_saturated = is_saturated(rule, self.words.state(self.limit), rule.date(usage, now));
        self.is_saturated.update(|was_saturated| was_saturated || is_saturated);
    }

    fn discard(&self) {
        (&self.limit.rule, self.words.cell(self.limit)).discard();
    }
}

/// Overwrites `target`. Usage goes to the limit of the same name.
fn copy_words(source: Words, target: Words, now: Timestamp) {
    let copy = |(from, to)| store(to, load(from));
    let serial = Serial(load(source.serial()).wrapping_add(UNTRACEABLE));
    target.words.iter().for_each(|word| store(word, 0));
    store(target.serial(), serial.0);
    copy((source.blocked_until(), target.blocked_until()));
    if let (Some(from), Some(to)) = (source.escalation(), target.escalation()) {
        from.iter().zip(to).for_each(copy);
    }
    for limit in target.plan.limits.iter() {
        let ledger = target.ledger(limit);
        match source.plan.find(limit.name.as_str()) {
            None => store(ledger, serial.new_ledger().0),
            Some(old) if old.id == limit.id => {
                let (from, to) = (&source.words[old.range()], &target.words[limit.range()]);
                from.iter().zip(to).for_each(copy);
            }
            Some(old) => {
                let destination = TargetLimit { words: target, limit, is_saturated: false.into() };
                copy_usage(&old.rule, source.state(old), &destination, now);
                let change = if destination.is_saturated.get() { UNTRACEABLE } else { CHANGE };
                store(ledger, load(source.ledger(old)).wrapping_add(change));
            }
        }
    }
}

/// Marks a row as held, after which it cannot be evicted. `None` if it was evicted first.
fn hold(row: &Row) -> Option<()> {
    row.update_head(|head| Some(head.0 | head::HELD))
}

/// Moves a held row to one that no caller uses yet. Returns the source's last head.
fn move_row(source: &Row, target: &Row, clock: &impl Clock) -> u64 {
    let (from, to) = source.head_cell().zip(target.cell).expect("both rows exist");
    let mut copied_in_flight = 0;
    loop {
        let head = from.load();
        if Head(head).is_pinned() {
            yield_now();
            continue;
        }
        copy_words(source.words, target.words, clock.now());
        // Relaxed: the CAS below publishes it.
        to.fetch_add(Head(head).in_flight().wrapping_sub(copied_in_flight), Ordering::Relaxed);
        copied_in_flight = Head(head).in_flight();
        if from.replace(head, MOVED).is_ok() {
            return head;
        }
    }
}

fn out_of_memory() -> ConfigError {
    ConfigError::new(
        "there is no memory to grow the table, and each key in it has a request in flight",
    )
}

/// The caller lets one change run at a time.
impl Rows {
    /// Puts a key on a `plan` of its own, or with `None` on the default plan.
    pub fn change_plan(
        &self,
        key: KeyHash,
        plan: Option<CompiledPlan>,
        clock: &impl Clock,
    ) -> Result<(), ConfigError> {
        let (table, source, target) =
            (self.tables.current(), self.find_own_row(key), plan.map(OwnRow::new));
        // A key that enters or leaves the table has a slot there first, which callers cannot miss.
        let (slot, pin) = match (&source, &target) {
            (None, None) => return Ok(()),
            (Some(_), Some(_)) => (None, None),
            _ => {
                let call = Call { key, clock, at: None, predecessor: None };
                table.update(call, pin_step).flatten().ok_or_else(out_of_memory)?;
                Some(find_pinned(&table, key)).unzip()
            }
        };
        let [from, to] = [&source, &target]
            .map(|own| own.as_ref().map(OwnRow::row).or(slot).expect("the key has a slot"));
        hold(&from).expect("neither a pinned row nor an own row is evicted");
        let _target_pin = pin.filter(|_| target.is_none());
        self.set_route(key, Some(Route::Moving(Box::new([source.clone(), target.clone()]))));
        let last_head = move_row(&from, &to, clock);
        self.set_route(key, target.clone().map(Route::Own));
        if let (None, Some(cell)) = (&source, from.head_cell()) {
            table.free_moved_slot(cell, last_head);
        }
        Ok(())
    }

    pub fn change_default_plan(
        &self,
        plan: CompiledPlan,
        clock: &impl Clock,
    ) -> Result<(), ConfigError> {
        let old = self.tables.current();
        self.tables.replace(old.build_successor(plan)?, |new| {
            old.migrate_with(new, clock, |key, entry, index| {
                let (cell, head, now) = (entry.cell, entry.cell.load(), clock.now());
                let Some(state) = cell.state(head) else { return };
                let source = table_row(&old, Entry { head, ..entry });
                if old.rule.recovered(state, Position(now.0)) {
                    new.record_idle_key(now);
                    // If this fails, the table offers the slot again.
                    _ = cell.replace(head, MOVED);
                } else if hold(&source).is_some() {
                    let call =
                        || Call::<RowTable, _> { key, clock, at: Some(now), predecessor: None };
                    // It fails only while no memory is left, and the row must not be lost.
                    while new.update_migrating(call(), (index, now), pin_step).flatten().is_none() {
                        yield_now();
                    }
                    let (target, _pin) = find_pinned(new, key);
                    move_row(&source, &target, clock);
                }
            });
        });
        Ok(())
    }
}
