//! Finds a key's row: in the table, or for a key with a plan of its own in a concurrent map.
//!
//! While a key moves between the two, the map has a route from its source to its target. Callers
//! try the source, and go to the target only on finding the source `MOVED`. A caller may pause
//! after reading the map, so each change of a route advances a counter. A head that is read from
//! the table counts only if that counter is then unchanged.

use std::sync::Arc;

use super::head::Head;
use super::plan::CompiledPlan;
use super::row::{Pin, Row, Words, load};
use crate::algorithm::{State, Step};
use crate::clock::Clock;
use crate::state::{Call, Entry, Lookup, MOVED, Table, Versions};
use crate::sync::{AtomicU64, Map, Ordering, prefetch_slice, take_sample};
use crate::units::{KeyHash, Timestamp};

/// Keys share so many counters, so that a few own plans cost other keys no lookup in the map.
const COUNTERS: usize = if cfg!(all(test, feature = "loom")) { 1 } else { 64 };

pub(super) type RowTable = Table<CompiledPlan>;

pub(super) struct Rows {
    pub tables: Versions<RowTable>,
    routes: Map<Route>,
    route_changes: [AtomicU64; COUNTERS],
}

/// The row of a key with a plan of its own. Clones share it.
#[derive(Clone)]
pub(super) struct OwnRow {
    pub plan: CompiledPlan,
    /// The head, and then the other words.
    words: Arc<[AtomicU64]>,
}

/// Where a key's row is. `None` stands for the table.
#[derive(Clone)]
pub(super) enum Route {
    Own(OwnRow),
    Moving(Box<[Option<OwnRow>; 2]>),
}

/// Why a lookup has no result.
enum Miss {
    Moved,
    Retry,
}

impl OwnRow {
    pub fn new(plan: CompiledPlan) -> Self {
        Self { words: (0..=plan.word_count).map(|_| AtomicU64::new(0)).collect(), plan }
    }

    #[inline(always)]
    pub fn row(&self) -> Row<'_> {
        let (cell, words) = self.words.split_first().expect("a row has a head");
        let words = Words { plan: &self.plan, words };
        Row {
            words,
            cell: Some(cell),
            owner: None,
            head: load(cell),
            start_time: Timestamp::default(),
        }
    }

    #[inline(always)]
    fn visit<T>(&self, visit: &mut impl FnMut(&Row) -> Option<T>) -> Result<T, Miss> {
        // A plan of one key is seldom in cache, so the misses have to overlap.
        prefetch_slice(&self.plan.limits);
        prefetch_slice(&self.words);
        match self.row() {
            Row { head: MOVED, .. } => Err(Miss::Moved),
            row => visit(&row).ok_or(Miss::Retry),
        }
    }
}

#[inline(always)]
pub(super) fn table_row<'a>(
    table: &'a RowTable,
    Entry { cell, head, owner }: Entry<'a>,
) -> Row<'a> {
    let words = Words { plan: &table.rule, words: cell.ring };
    Row { words, cell: Some(cell.head), owner: Some(owner), head, start_time: Timestamp::default() }
}

/// The step that pins a row, for [`Table::update`]. It returns the time that the table gives it.
pub(super) fn pin_step(state: State, now: Timestamp) -> Step<Option<Timestamp>> {
    Head(state.word).add_pin(0).map_or(Step::Keep(None), |word| Step::Commit(word, Some(now)))
}

/// The row that `pin_step` has pinned.
pub(super) fn find_pinned(table: &RowTable, key: KeyHash) -> (Row<'_>, Pin<'_>) {
    match table.visit(key, |entry| entry.is_current().then(|| table_row(table, entry))) {
        Lookup::Found(row @ Row { cell: Some(head), .. }) => (row, Pin::adopt(head)),
        _ => unreachable!("a pinned row stays in its slot"),
    }
}

impl Rows {
    pub fn new(table: RowTable) -> Self {
        Self {
            tables: Versions::new(Arc::new(table)),
            routes: Map::new(),
            route_changes: std::array::from_fn(|_| AtomicU64::new(0)),
        }
    }

    #[inline(always)]
    fn route_changes(&self, key: KeyHash) -> &AtomicU64 {
        &self.route_changes[(key.0 as usize).rem_euclid(COUNTERS)]
    }

    /// Sets the key's route, or with `None` removes it. The caller lets one change run at a time.
    pub fn set_route(&self, key: KeyHash, route: Option<Route>) {
        self.routes.set(key, route);
        // Release: a caller that reads the new count finds the new route. The writes to heads that
        // follow are releases too, so a caller that reads one of those finds the new count.
        self.route_changes(key).fetch_add(1, Ordering::Release);
    }

    /// Calls [`Table::rebalance`] now and then.
    #[inline(always)]
    pub fn maintain(&self, key: KeyHash, clock: &impl Clock) {
        if take_sample() {
            self.tables.with(|table, _| {
                table.rebalance(key, clock);
                Some(())
            });
        }
    }

    /// The key's own row, while no change is running.
    pub fn find_own_row(&self, key: KeyHash) -> Option<OwnRow> {
        self.routes.get(key, |route| match route {
            Route::Own(row) => Some(row.clone()),
            Route::Moving(_) => None,
        })?
    }

    /// Calls `visit` on the key's row until it returns a result. It must not return what it has read
    /// without pinning or validating the row.
    ///
    /// A key without a row is shown an empty one. If `visit` returns `None` for that, the key is
    /// inserted. A `visit` that only reads is repeated only after a change of plan.
    #[inline(always)]
    pub fn visit<T>(
        &self,
        key: KeyHash,
        clock: &impl Clock,
        mut visit: impl FnMut(&Row) -> Option<T>,
    ) -> T {
        loop {
            let changes = load(self.route_changes(key));
            let routed = if changes == 0 {
                None
            } else {
                self.visit_routed((key, changes), clock, &mut visit)
            };
            if let Ok(result) = routed.unwrap_or_else(
                #[inline(always)]
                || self.visit_table((key, changes), clock, &mut visit),
            ) {
                return result;
            }
        }
    }

    /// `None` if the key has no route.
    #[inline(never)]
    fn visit_routed<T>(
        &self,
        (key, changes): (KeyHash, u64),
        clock: &impl Clock,
        visit: &mut impl FnMut(&Row) -> Option<T>,
    ) -> Option<Result<T, Miss>> {
        self.routes.get(key, |route| match route {
            Route::Own(row) => row.visit(visit),
            Route::Moving(locations) => self.visit_moving(locations, (key, changes), clock, visit),
        })
    }

    #[cold]
    fn visit_moving<T>(
        &self,
        [source, target]: &[Option<OwnRow>; 2],
        key: (KeyHash, u64),
        clock: &impl Clock,
        mut visit: &mut dyn FnMut(&Row) -> Option<T>,
    ) -> Result<T, Miss> {
        let mut visit_at = |location: &Option<OwnRow>| match location {
            Some(row) => row.visit(&mut visit),
            None => self.visit_table(key, clock, &mut visit),
        };
        match visit_at(source) {
            Err(Miss::Moved) => visit_at(target),
            result => result,
        }
    }

    #[inline(always)]
    fn visit_table<T>(
        &self,
        (key, changes): (KeyHash, u64),
        clock: &impl Clock,
        visit: &mut impl FnMut(&Row) -> Option<T>,
    ) -> Result<T, Miss> {
        let counter = self.route_changes(key);
        let is_current = move || load(counter) == changes;
        self.tables.with(
            #[inline(always)]
            |table, predecessor| {
                let lookup = table.visit(
                    key,
                    #[inline(always)]
                    |entry| is_current().then(|| visit(&table_row(table, entry)))?,
                );
                match lookup {
                    Lookup::Found(result) => Some(Ok(result)),
                    Lookup::Retry => Some(Err(Miss::Retry)),
                    _ if !is_current() => Some(Err(Miss::Retry)),
                    Lookup::Moved if table.is_closed() => None,
                    Lookup::Moved => Some(Err(Miss::Moved)),
                    Lookup::Absent => {
                        let call = Call { key, clock, at: None, predecessor };
                        Some(visit_absent(table, call, is_current, visit).ok_or(Miss::Retry))
                    }
                }
            },
        )
    }
}

#[inline(never)]
fn visit_absent<T>(
    table: &RowTable,
    call: Call<RowTable, impl Clock>,
    is_current: impl Fn() -> bool,
    visit: &mut impl FnMut(&Row) -> Option<T>,
) -> Option<T> {
    let words = Words { plan: &table.rule, words: table.unused().ring };
    let empty = Row { words, cell: None, owner: None, head: 0, start_time: Timestamp::default() };
    visit(&empty).or_else(|| {
        // The pin keeps other new keys from taking the slot while it is still empty.
        let key = call.key;
        let step =
            |state: State, now| if is_current() { pin_step(state, now) } else { Step::Keep(None) };
        let start_time = table.update(call, step)??;
        let (row, _pin) = find_pinned(table, key);
        visit(&Row { start_time, ..row })
    })
}
