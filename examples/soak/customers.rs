//! Quotas whose permits are settled, and caps on work in flight.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use tidegate::{AnyPolicy, ConfigError, InFlight, KeyedInFlight, Plan, Quotas};

use crate::audit::Audit;
use crate::{MAX_KEYS, WATCHED};

pub const CAP: u64 = 3;

pub struct Customers {
    quotas: Quotas,
    by_key: KeyedInFlight<u64>,
    overall: InFlight,
    /// One for each watched key.
    pub audits: Vec<Mutex<Audit>>,
    /// What is held at once: by each watched key on the quotas, by each on `by_key`, and overall.
    held: Vec<AtomicU64>,
    pub most_held: AtomicU64,
}

fn plan(policy: AnyPolicy) -> Plan {
    Plan::new().limit("tokens", policy).in_flight(CAP)
}

impl Customers {
    pub fn new(policy: AnyPolicy) -> Result<Self, ConfigError> {
        let customers = Self {
            quotas: Quotas::in_memory(plan(policy), MAX_KEYS)?,
            by_key: KeyedInFlight::new(CAP, MAX_KEYS)?,
            overall: InFlight::new(CAP)?,
            audits: (0..WATCHED).map(|_| Mutex::new(Audit::new(policy))).collect(),
            held: (0..=2 * WATCHED).map(|_| AtomicU64::new(0)).collect(),
            most_held: AtomicU64::new(0),
        };
        customers.change(policy).map(|()| customers)
    }

    pub fn change(&self, policy: AnyPolicy) -> Result<(), ConfigError> {
        self.quotas.set_default_plan(plan(policy))?;
        (0..WATCHED).try_for_each(|key| self.quotas.set_plan(key.to_le_bytes(), plan(policy)))
    }

    pub fn evicted(&self) -> u64 {
        self.quotas.occupancy().evicted
    }

    /// Counts `weight` as held while other threads get a turn.
    fn hold(&self, counter: u64, weight: u64) {
        let held = &self.held[counter as usize];
        self.most_held.fetch_max(held.fetch_add(weight, SeqCst) + weight, SeqCst);
        std::thread::yield_now();
        held.fetch_sub(weight, SeqCst);
    }

    /// Makes one random call, and logs what it really cost.
    pub async fn call(&self, rng: &mut Rng, churn: usize) {
        let (key, cost) = (rng.u64(..WATCHED), rng.u64(1..=CAP));
        let patience = Duration::from_millis(if rng.u8(..50) == 0 { rng.u64(..15) } else { 0 });
        match rng.u8(..4) {
            0 => {
                let start = crate::now();
                let permit = self.quotas.acquire_within(key.to_le_bytes(), cost, patience).await;
                let (Ok(permit), end, real) = (permit, crate::now(), rng.u64(..=cost)) else {
                    return;
                };
                self.hold(key, 1);
                permit.settle("tokens", real).expect("every plan has this limit");
                let mut audit = self.audits[key as usize].lock().expect("no audit panics");
                audit.log(start..end, real as i64);
            }
            1 if rng.u8(..20) == 0 => {
                if let Ok(_place) = self.by_key.acquire_within(&key, cost, patience).await {
                    self.hold(WATCHED + key, cost);
                }
            }
            2 if rng.u8(..20) == 0 => {
                if let Ok(_place) = self.overall.acquire_within(cost, patience).await {
                    self.hold(2 * WATCHED, cost);
                }
            }
            _ => {
                for stranger in (0..churn).map(|_| rng.u64(WATCHED..)) {
                    let _place = self.by_key.try_acquire(&stranger, 1);
                    let permit = self.quotas.try_acquire(stranger.to_le_bytes(), cost).await;
                    assert!(permit.is_ok(), "a flood refuses no newcomer");
                }
            }
        }
    }
}
