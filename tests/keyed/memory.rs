//! Resident memory.

#![cfg(target_os = "linux")]

use tidegate::{Changeable, Rate};

use crate::common::{keyed, policies};

fn resident_megabytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1_024
}

#[test]
fn large_table_with_few_keys_stays_out_of_memory() {
    let before = resident_megabytes();
    // Over 4 GB of address space in all.
    let tables =
        policies(Rate::per_minute(5)).map(|policy| keyed(Changeable(policy), 25_000_000).0);
    for table in &tables {
        assert!((0..5).all(|key| table.try_acquire(&key, 1).is_ok()));
    }
    // The margin is for huge pages, and for the tests that run alongside.
    assert!(resident_megabytes() < before + 200);
}
