//! Stored format 1, from the bytes that commit 62b39fa wrote to `format1.txt`: a name and a value
//! on each line, in hex.
//!
//! Under the policies of `old_plan`, each of `keys` spent 40, 50, 100, 70 and 80 at the simulated
//! clock's zero, and again 900 s later. Then `secret-debtor` was charged 150 on the first limit and
//! 450 on the fourth. `secret-mixed` spent once, and then 5 through a limiter with only the fourth.

use tidegate::redis::Outage;
use tidegate::{FixedWindow, Funnel, LeakyBucket, Plan, Quotas, Rate, SlidingWindow};

use crate::block_on;
use crate::common::{race, secs};
use crate::server::Server;
use crate::simulated::{EPOCH_MICROS, Simulated};
use crate::support::{
    documented_acl, expect_denial, list_key_names, open_quotas, plan, remaining, strict_settings,
    try_acquire,
};

fn old_plan() -> Plan {
    plan("a: 100/h")
        .limit("b", LeakyBucket::new(Rate::per_day(200)).capacity(200))
        .limit("c", Funnel::new(Rate::per_hour(300)).capacity(300))
        .limit("d", FixedWindow::new(Rate::per_day(400)))
        .limit("e", SlidingWindow::new(Rate::per_hour(500)))
}

fn keys() -> [&'static [u8]; 6] {
    [b"secret-alice", b"", b"{a}", b"}x", b"\0\xff\r\n", &[b'k'; 200]]
}

pub fn from_hex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

/// Stores each key on whichever node takes it, after `edit` has seen its value.
fn load(nodes: &[Server], edit: impl Fn(&mut Vec<u8>)) {
    for line in include_str!("format1.txt").lines() {
        let (name, value) = line.split_once(' ').unwrap();
        let mut value = from_hex(value);
        edit(&mut value);
        let set = redis::cmd("SET").arg(from_hex(name)).arg(value).clone();
        assert!(nodes.iter().any(|node| set.exec(&mut node.client()).is_ok()));
    }
}

fn assert_usage_migrated(quotas: &Quotas) {
    for key in keys() {
        assert_eq!(remaining(quotas, key), [45, 102, 175, 260, 340], "{key:?}");
    }
    assert_eq!(remaining(quotas, "secret-debtor"), [0, 200, 300, 0, 500]);
    assert_eq!(remaining(quotas, "secret-mixed"), [60, 150, 200, 325, 420]);
}

fn assert_no_clear_key(nodes: &[Server]) {
    let mut stored = nodes.iter().flat_map(list_key_names).filter(|name| name != "expiries");
    assert!(stored.all(|name| name.starts_with("tidegate:{") && name.len() == 58));
}

fn load_at_last_write() -> (Simulated, Quotas) {
    let simulated = Simulated::start();
    let quotas = simulated.reset_and_open(old_plan());
    simulated.clock.set(secs(900));
    load(std::slice::from_ref(&simulated.server), |_| {});
    (simulated, quotas)
}

#[test]
fn format_1_opens_whole_and_recovers_as_it_would_have() {
    let (simulated, quotas) = load_at_last_write();
    assert_eq!(block_on(quotas.migrate("other", &old_plan())).unwrap(), 0);
    assert_eq!(block_on(quotas.migrate("test", &old_plan())).unwrap(), 8);
    assert_usage_migrated(&quotas);
    assert_no_clear_key(std::slice::from_ref(&simulated.server));
    let debt = block_on(quotas.peek("secret-debtor", [("d", 401)])).unwrap_err();
    assert_eq!((debt.limit_name(), debt.retry_after()), (Some("d"), None));
    simulated.clock.set(secs(3_825));
    assert_eq!(remaining(&quotas, "secret-alice"), [100, 108, 300, 260, 420]);
    assert_eq!(remaining(&quotas, "secret-debtor")[0], 31);
}

#[test]
fn usage_counts_once_after_a_crash_or_from_several_processes_at_once() {
    let (simulated, quotas) = load_at_last_write();
    let migrate = |_| block_on(simulated.join(old_plan()).migrate("test", &old_plan())).unwrap();
    assert_eq!(race(3, migrate), 8);
    // As if a migration had died before it deleted anything.
    load(std::slice::from_ref(&simulated.server), |_| {});
    assert_eq!(migrate(0), 8);
    assert_usage_migrated(&quotas);
}

#[test]
fn what_a_mixed_fleet_spent_in_both_formats_adds_up_under_the_new_plan() {
    let (simulated, _) = load_at_last_write();
    let quotas = simulated.join(plan("new: 50/s; d: 1000/day"));
    quotas.set_plan("{a}", plan("d: 2000/day")).unwrap();
    for key in ["secret-alice", "{a}"] {
        try_acquire(&quotas, key, 10).unwrap();
    }
    block_on(quotas.migrate("test", &old_plan())).unwrap();
    let left = ["secret-alice", "{a}", "}x"].map(|key| remaining(&quotas, key));
    assert_eq!(left, [vec![40, 850], vec![1_850], vec![50, 860]]);
    assert_eq!(expect_denial(&quotas, "{a}", 1_851).limit(), 2_000);
}

/// A cluster's clock cannot be simulated, so the stored times are moved to where it stands still.
#[test]
fn format_1_opens_whole_on_a_cluster() {
    let nodes = Server::cluster();
    load(&nodes, |value| {
        for time in [0.0, 900e6].map(|micros| EPOCH_MICROS as f64 + micros) {
            while let Some(at) = value.windows(8).position(|bytes| bytes == time.to_le_bytes()) {
                value[at..at + 8].copy_from_slice(&(time + 2e15).to_le_bytes());
            }
        }
    });
    assert!(nodes.iter().all(|node| !list_key_names(node).is_empty()));
    let quotas = open_quotas(strict_settings(nodes[0].url()), old_plan());
    assert_eq!(block_on(quotas.migrate("test", &old_plan())).unwrap(), 8);
    assert_usage_migrated(&quotas);
    assert_no_clear_key(&nodes);
}

#[test]
fn the_documented_acl_rules_are_needed_and_enough() {
    for nodes in [vec![Server::start()], Server::cluster()] {
        load(&nodes, |_| {});
        nodes.iter().for_each(|node| node.run(documented_acl("limiter on")));
        let settings =
            strict_settings(nodes[0].url()).credentials("limiter", "secret").prefix("myapp:");
        let quotas = open_quotas(settings, old_plan());
        let denial = block_on(quotas.migrate("test", &old_plan())).unwrap_err();
        assert_eq!(denial.downcast_ref(), Some(&Outage::Unauthorized));
        nodes.iter().for_each(|node| node.run(documented_acl("limiter ~tidegate:*")));
        assert_eq!(block_on(quotas.migrate("test", &old_plan())).unwrap(), 8);
        assert!(nodes.iter().flat_map(list_key_names).all(|name| name.starts_with("myapp:")));
    }
}

#[test]
fn a_change_of_slot_groups_moves_whole_accounts_once() {
    let nodes = Server::cluster();
    let default_plan = plan("a: 100/year").limit("b", SlidingWindow::new(Rate::per_day(100)));
    let open = |group_count| {
        open_quotas(strict_settings(nodes[0].url()).slot_groups(group_count), default_plan.clone())
    };
    let (old, new) = (open(12), open(96));
    old.set_plan("own", plan("a: 500/year")).unwrap();
    old.set_plan("replanned", plan("a: 500/year")).unwrap();
    block_on(old.block("blocked", secs(600))).unwrap();
    for key in ["moved", "both", "own", "replanned"] {
        try_acquire(&old, key, 30).unwrap();
    }
    new.set_plan("replanned", plan("a: 900/year")).unwrap();
    for key in ["both", "own", "replanned"] {
        try_acquire(&new, key, 5).unwrap();
    }
    let other_namespace =
        Quotas::on_redis(default_plan.clone(), strict_settings(nodes[0].url()), "test:x");
    try_acquire(&other_namespace.unwrap(), "moved", 1).unwrap();

    assert_eq!(block_on(new.migrate("other", &default_plan)).unwrap(), 0);
    let stored = nodes.iter().flat_map(|node| {
        list_key_names(node)
            .into_iter()
            .map(move |name| (node, node.run::<Vec<u8>>(&format!("GET {name}")), name))
    });
    let stored: Vec<_> = stored.collect();
    assert_eq!(race(2, |_| block_on(open(96).migrate("test", &default_plan)).unwrap()), 5);
    // As if the migration had died before it deleted anything.
    for (node, value, name) in stored {
        redis::cmd("SET").arg(name).arg(value).arg("NX").exec(&mut node.client()).unwrap();
    }
    assert_eq!(block_on(new.migrate("test", &default_plan)).unwrap(), 5);
    let actual = ["moved", "both", "own", "replanned"].map(|key| remaining(&new, key));
    assert_eq!(actual, [vec![70, 70], vec![65, 65], vec![465], vec![865]]);
    assert!(block_on(new.usage("blocked")).blocked_for > Some(secs(500)));
    assert_eq!(nodes.iter().flat_map(list_key_names).count(), 6);
}

#[test]
fn moved_usage_expires_under_the_moved_plan() {
    let (simulated, default_plan) = (Simulated::start(), plan("a: 100/s"));
    let old = simulated.reset_and_open(default_plan.clone());
    let new = open_quotas(strict_settings(simulated.url()).slot_groups(5), default_plan.clone());
    old.set_plan("key", plan("a: 500/year")).unwrap();
    try_acquire(&old, "key", 30).unwrap();
    try_acquire(&new, "key", 5).unwrap();
    assert_eq!(block_on(new.migrate("test", &default_plan)).unwrap(), 1);
    simulated.clock.set(secs(10));
    assert_eq!(remaining(&new, "key"), [465]);
}
