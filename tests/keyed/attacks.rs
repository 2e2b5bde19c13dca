//! The cost of forcing a key's eviction. The figures in docs/guarantees.md come from
//! `cargo test --release --test keyed attacks -- --include-ignored --nocapture`.

use std::ops::RangeFrom;
use std::time::Duration;

use tidegate::{AnyPolicy, Keyed, ManualClock, Rate};

use crate::common::{keyed, policies};

const VICTIM: u64 = 0;

/// An attacker who sends a million requests a second, and sees for free when the victim is gone.
struct Attack {
    table: Keyed<u64, AnyPolicy, ManualClock>,
    clock: ManualClock,
    decoys: RangeFrom<u64>,
    /// How many requests each decoy makes.
    weight: u64,
}

impl Attack {
    /// The table starts out full of decoys, which is the attacker's best case, and is not counted.
    fn new(policy: AnyPolicy, max_keys: u64, weight: u64) -> Self {
        let (table, clock) = keyed(policy, max_keys as usize);
        let mut attack = Self { table, clock, decoys: 1.., weight };
        (0..5 * max_keys).for_each(|_| attack.send_decoy());
        attack
    }

    fn send_decoy(&mut self) {
        self.clock.advance(Duration::from_micros(self.weight));
        self.table.try_acquire(&self.decoys.next().unwrap(), self.weight).unwrap();
    }

    /// The number of requests that evicts a victim that has spent `spent`, if `max_requests` are
    /// enough.
    fn count_requests_to_evict(&mut self, spent: u64, max: u64) -> Option<u64> {
        let full = self.table.try_acquire(&VICTIM, spent).unwrap().limit();
        (self.weight..=max).step_by(self.weight as usize).find(|_| {
            self.send_decoy();
            self.table.available(&VICTIM) == full
        })
    }
}

fn measure(max_keys: u64, rounds: u64) {
    let in_tables = |requests: u64| requests as f64 / max_keys as f64;
    // One policy for each rule: the token bucket and the two windows.
    for kind in [0, 3, 4] {
        let policy = |limit| policies(Rate::per_day(limit))[kind];
        println!("{:?}, in multiples of max_keys", policy(5));
        for weight in [1, 4] {
            let requests =
                Attack::new(policy(5), max_keys, weight).count_requests_to_evict(5, 40 * max_keys);
            assert_eq!(requests, None, "decoys with less to lose always go first");
        }
        for limit in [1, 5] {
            let mut attack = Attack::new(policy(limit), max_keys, limit);
            let mut costs: Vec<_> = (0..rounds)
                .map(|_| attack.count_requests_to_evict(limit, u64::MAX).unwrap())
                .collect();
            costs.sort_unstable();
            let [min, median] = [costs[0], costs[costs.len() / 2]].map(in_tables);
            println!("  a spent key, limit {limit}: at least {min:.2}, median {median:.2}");
            assert!(median > 1.5 * limit as f64 && min > limit as f64, "{costs:?}");
        }
        for spent in [1, 4] {
            // The cheapest decoys whose usage is higher than the victim's.
            let (mut attack, rounds) = (Attack::new(policy(5), max_keys, spent + 1), 20 * rounds);
            let total =
                (0..rounds).map(|_| attack.count_requests_to_evict(spent, u64::MAX).unwrap());
            let each = in_tables(total.sum::<u64>()) / (rounds * spent) as f64;
            println!("  each token gained by a key that spends {spent} of 5: {each:.3}");
            assert!(each > 0.04, "{each}");
        }
    }
}

#[test]
fn evicting_a_key_takes_a_flood_of_higher_usage() {
    measure(200, 9);
}

#[test]
#[ignore = "slow unless built with --release"]
fn evicting_a_key_in_a_large_table() {
    measure(20_000, 60);
}
