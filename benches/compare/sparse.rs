//! Tables that are sized for a flood, and hold few keys.

use std::hash::RandomState;
use std::net::IpAddr;
use std::time::Duration;

use tidegate::{Keyed, Rate, TokenBucket};

use crate::keyed::{Fold, Key, NAMES, governor, replay, resident_bytes, table};
use crate::paired::Paired;
use crate::quotas::generate_requests;
use crate::shared::{Driver, Expect, Load};

const MAX_KEYS: [(usize, &str); 2] = [(1_000_000, "1M"), (10_000_000, "10M")];
const LIVE_KEYS: [(usize, &str); 3] = [(2_000, "2k"), (25_000, "25k"), (200_000, "200k")];
const LOAD: Load = Load::on(1, Expect::Admit);

/// It runs before any memory has been freed, which would hide what a table takes.
pub fn run(paired: &mut Paired) {
    let mut tables = Vec::new();
    for ((max_keys, max_label), (live, live_label)) in
        MAX_KEYS.into_iter().flat_map(|max_keys| LIVE_KEYS.map(|live| (max_keys, live)))
    {
        let case = format!("{live_label} addresses in a table for {max_label}");
        if paired.is_selected("sparse", &case) {
            let before = resident_bytes();
            let ours = table::<IpAddr>(max_keys);
            assert!((0..live).all(|key| ours.try_acquire(&IpAddr::nth(key), 1).is_ok()));
            let megabytes = (resident_bytes() - before) / 1e6;
            let memory = format!("{case}, memory");
            paired.measure(("sparse", &memory), ("MB", 1), &NAMES[..1], || vec![megabytes]);
            tables.push((case, live, ours));
        }
    }
    for (case, live, table) in tables {
        let ours = |key: &IpAddr| table.try_acquire(key, 1).is_ok();
        let (default, fold) = (governor::<_, RandomState>(), governor::<_, Fold>());
        let requests = generate_requests(live);
        let contenders = vec![
            replay(NAMES[0], LOAD, &requests, &ours),
            replay(NAMES[1], LOAD, &requests, &default),
            replay(NAMES[2], LOAD, &requests, &fold),
        ];
        paired.race("sparse", &case, contenders);
    }
    time_after_flood(paired);
}

/// The regular keys first arrive while a flood fills the table, which is the worst case.
fn time_after_flood(paired: &mut Paired) {
    const CASE: &str = "25k addresses in a table for 1M, after a flood has recovered";
    if !paired.is_selected("sparse", CASE) {
        return;
    }
    // A key recovers between its calls, and a flooding one after a second.
    let policy = TokenBucket::new(Rate::per_second(1_000_000));
    let [flooded, unflooded] = [(); 2].map(|()| Keyed::<IpAddr>::new(policy, 1_000_000).unwrap());
    (25_000..1_000_000).for_each(|key| flooded.charge(&IpAddr::nth(key), 1_000_000));
    (0..25_000).for_each(|key| flooded.charge(&IpAddr::nth(key), 1));
    let ours = |key: &IpAddr| flooded.try_acquire(key, 1).is_ok();
    let never_flooded = |key: &IpAddr| unflooded.try_acquire(key, 1).is_ok();
    let (default, requests) = (governor::<_, RandomState>(), generate_requests(25_000));
    std::thread::sleep(Duration::from_secs(2));
    assert!(requests.iter().cycle().take(20_000_000).all(ours));
    let contenders = vec![
        replay(NAMES[0], LOAD, &requests, &ours),
        replay(NAMES[1], LOAD, &requests, &default),
        replay("never flooded", LOAD, &requests, &never_flooded),
    ];
    paired.race("sparse", CASE, contenders);
}
