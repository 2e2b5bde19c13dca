//! Quotas in this process's memory: a row of words for each key, in the lock-free table.
//!
//! Only changes of plan take a lock, which lets one of them run at a time.

mod admission;
mod ban;
mod decide;
mod eviction;
#[cfg(feature = "redis")]
mod fallback;
mod head;
mod ledger;
mod migrate;
mod operation;
mod plan;
mod row;
mod rows;

use std::sync::Mutex;

pub(crate) use self::admission::Admission;
use self::decide::Request;
pub(crate) use self::operation::Operation;
use self::plan::Compiler;
pub(crate) use self::plan::{CompiledPlan, PerLimit};
use self::row::{Row, Words};
use self::rows::Rows;
use super::cost::Costs;
use super::usage::Usage;
use crate::algorithm::{Ahead, Epoch};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::outcome::{Denied, Granted, Outcome, Status};
use crate::policy::{Plan, unknown_limit_error};
use crate::state::{Occupancy, Table, clear_future_state, refund_step};
use crate::striped_arc::StripedArc;
use crate::sync::lock;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};
use crate::wait::queues::WaitQueues;

/// Clones share everything. Each permit holds one, so threads count their references apart.
#[derive(Clone)]
pub(crate) struct Memory(StripedArc<Shared>);

struct Shared {
    rows: Rows,
    clock: Box<dyn Clock>,
    queues: WaitQueues,
    /// Its lock lets one change of plan run at a time.
    compiler: Mutex<Compiler>,
}

impl Memory {
    pub fn new(plan: &Plan, max_keys: usize, clock: Box<dyn Clock>) -> Result<Self, ConfigError> {
        let compiler = Compiler::new(Epoch::from_clock(&clock));
        let rows = Rows::new(Table::new(compiler.compile(plan, None, clock.now())?, max_keys)?);
        let (queues, compiler) = (WaitQueues::new(), compiler.into());
        Ok(Self(StripedArc::new(Shared { rows, clock, queues, compiler })))
    }

    pub fn clock(&self) -> &dyn Clock {
        &*self.0.clock
    }

    #[inline(always)]
    pub fn queues(&self) -> &WaitQueues {
        &self.0.queues
    }

    /// See [`Rows::visit`].
    #[inline(always)]
    fn visit<T>(&self, key: KeyHash, visit: impl FnMut(&Row) -> Option<T>) -> T {
        self.0.rows.visit(key, &self.0.clock, visit)
    }

    /// Reads the key's row, with loads only.
    fn read<T>(&self, key: KeyHash, read: impl Fn(&Row, Timestamp) -> T) -> T {
        self.visit(key, |row| row.validate(read(row, self.0.clock.now())))
    }

    /// Runs `write` once on the key's row, which is pinned meanwhile.
    fn write<T>(&self, key: KeyHash, mut write: impl FnMut(Words, Timestamp) -> T) -> T {
        self.visit(key, |row| {
            let _pin = row.pin(None)?;
            Some(write(row.words, self.0.clock.now().max(row.start_time)))
        })
    }

    /// `admission` is valid afterwards only if the request was granted.
    pub fn decide(
        &self,
        key: KeyHash,
        costs: Costs,
        operation: Operation,
        admission: &mut Admission,
    ) -> Outcome {
        let mut granted = Granted { status: Status::UNLIMITED };
        self.decide_in_place(key, (costs, operation), admission, &mut granted)
            .map_or(Ok(granted), Err)
    }

    /// As `decide`, without copying a grant. Returns any denial.
    #[inline(always)]
    pub fn decide_in_place(
        &self,
        key: KeyHash,
        (costs, operation): (Costs, Operation),
        admission: &mut Admission,
        granted: &mut Granted,
    ) -> Option<Denied> {
        let tightest = &mut granted.status;
        let mut request = Request {
            costs,
            operation,
            admission,
            denied: None,
            tightest,
            is_violation: false,
            has_rolled_back: false,
        };
        self.decide_request(key, &mut request);
        request.denied
    }

    fn decide_request(&self, key: KeyHash, request: &mut Request) {
        let Shared { rows, clock, queues, .. } = &*self.0;
        if request.operation != Operation::Peek {
            rows.maintain(key, clock);
        }
        rows.visit(
            key,
            clock,
            #[inline(never)]
            |row| row.decide(request, clock),
        );
        if request.has_rolled_back {
            queues.wake_first(key);
        }
    }

    /// The minimum wait of a request, as a denial. `ahead` gives what is queued on each limit.
    pub fn estimate_wait(
        &self,
        key: KeyHash,
        costs: Costs,
        ahead: impl Fn(&str) -> Ahead,
    ) -> Denied {
        self.read(key, |row, now| row.estimate_wait(costs, &ahead, now))
    }

    pub fn usage(&self, key: KeyHash) -> Usage {
        self.read(key, |row, now| row.usage(now))
    }

    pub fn block(&self, key: KeyHash, duration: Nanos) {
        self.write(key, |words, now| words.block(now.after(duration)));
        // The block may end after the first waiter's deadline.
        self.0.queues.wake_first(key);
    }

    /// Applies the plan's ban to a caller who would have waited for `denied`, had that been shorter.
    pub fn apply_ban(&self, key: KeyHash, denied: Denied) -> Denied {
        self.visit(key, |row| row.apply_ban(denied, self.0.clock.now()))
    }

    pub fn reset(&self, key: KeyHash) {
        self.visit(key, |row| {
            if row.cell.is_some() {
                let (_pin, words, now) = (row.pin(None)?, row.words, self.0.clock.now());
                // Once against refunds that race the reset, and once against charges that do.
                words.invalidate_charges();
                for limit in words.plan.limits.iter() {
                    let rule = &limit.rule;
                    words.update(limit, now, |state, now| clear_future_state(rule, state, now));
                    words.update(limit, now, |state, now| {
                        refund_step(rule, state, now, Tokens::MAX)
                    });
                }
                words.invalidate_charges();
                words.clear_penalties();
            }
            Some(())
        });
        self.0.queues.wake_first(key);
    }

    /// Makes the cost of `admission` on the limit `name` come to `cost`. It wakes nobody.
    pub fn settle(
        &self,
        key: KeyHash,
        admission: &mut Admission,
        name: &str,
        cost: Tokens,
    ) -> Result<(), ConfigError> {
        let total = admission.total(name);
        if total == Some(cost) {
            return Ok(());
        }
        self.visit(key, |row| {
            let plan = row.words.plan;
            let Some(limit) = plan.find(name) else {
                // A limit that has left the plan since has nothing to settle.
                return Some(
                    total.map(drop).ok_or_else(|| unknown_limit_error(name, plan.names())),
                );
            };
            // A key without a row has nothing to refund, and is not inserted for that.
            let is_unchanged = row.cell.is_none() && cost <= total.unwrap_or_default();
            let _pin = if is_unchanged { None } else { Some(row.pin(None)?) };
            let words = (!is_unchanged).then_some(row.words);
            admission.settle(words, limit, cost, self.0.clock.now().max(row.start_time));
            Some(Ok(()))
        })
    }

    /// Ends a request that counts as in flight.
    pub fn release(&self, key: KeyHash) {
        self.visit(key, |row| {
            assert!(row.cell.is_some(), "a key is never evicted while it has a request in flight");
            row.update_head(|head| (head.in_flight() > 0).then(|| head.0 - 1))
        });
        self.0.queues.wake_first(key);
    }

    pub fn plan(&self, key: KeyHash) -> CompiledPlan {
        self.with_plan(key, CompiledPlan::clone)
    }

    /// Runs `read` once on the key's plan.
    pub fn with_plan<T>(&self, key: KeyHash, mut read: impl FnMut(&CompiledPlan) -> T) -> T {
        self.visit(key, |row| Some(read(row.words.plan)))
    }

    /// Puts a key on a plan of its own, or with `None` on the default plan.
    pub fn set_plan(&self, key: KeyHash, plan: Option<&Plan>) -> Result<(), ConfigError> {
        let Shared { rows, clock, queues, compiler } = &*self.0;
        let mut compiler = lock(compiler);
        let plan = plan.map(|plan| compiler.compile_shared(plan, self.plan(key), clock.now()));
        rows.change_plan(key, plan.transpose()?, clock)?;
        // Waking runs other people's code.
        drop(compiler);
        queues.wake_first(key);
        Ok(())
    }

    pub fn set_default_plan(&self, plan: &Plan) -> Result<(), ConfigError> {
        let Shared { rows, clock, queues, compiler } = &*self.0;
        let compiler = lock(compiler);
        let previous = rows.tables.current().rule.clone();
        if *plan != previous.to_plan() {
            rows.change_default_plan(compiler.compile(plan, Some(&previous), clock.now())?, clock)?;
            drop(compiler);
            queues.wake_every_first();
        }
        Ok(())
    }

    pub fn occupancy(&self) -> Occupancy {
        self.0.rows.tables.current().occupancy(self.0.clock.now())
    }
}
