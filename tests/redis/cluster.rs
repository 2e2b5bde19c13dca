use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::Instant;

use tidegate::redis::Settings;
use tidegate::{Quotas, Reason};

use crate::block_on;
use crate::common::{millis, secs};
use crate::keys::edge_case_keys;
use crate::server::{Server, free_port, wait_until};
use crate::support::{
    count_admitted_concurrently, daily_plan, documented_acl, expect_denial, list_key_names,
    open_quotas, strict_settings, try_acquire, wait_for_recovery,
};

#[tokio::test]
async fn a_cluster_admits_exactly_the_limit_in_shared_calls() {
    let nodes = Server::cluster();
    // One node's URL is enough, even for a first crowd whose keys are on all three.
    let quotas = open_quotas(strict_settings(nodes[0].url()), daily_plan(3));
    assert_eq!(count_admitted_concurrently(&quotas, 200, 100).await, 200);
    nodes[1].run::<()>("SCRIPT FLUSH");
    let calls = || nodes.iter().map(Server::script_calls).sum::<u64>();
    let before = calls();
    assert_eq!(count_admitted_concurrently(&quotas, 400, 100).await, 100);
    assert!(calls() - before < 100, "{}", calls() - before);
    assert!(nodes.iter().all(|node| (20..50).contains(&list_key_names(node).len())));
}

#[test]
fn the_documented_acl_rules_are_enough_under_a_prefix() {
    let nodes = Server::cluster();
    nodes.iter().for_each(|node| node.run(documented_acl("limiter on")));
    let dead = format!("redis://127.0.0.1:{}", free_port());
    let settings = Settings::cluster([dead, nodes[0].url()]).credentials("limiter", "secret");
    let quotas =
        open_quotas(strict_settings(settings).prefix("myapp:"), daily_plan(3).in_flight(9));
    for key in edge_case_keys() {
        try_acquire(&quotas, &key, 1).unwrap();
        try_acquire(&quotas, &key, 2).unwrap();
        assert_eq!(expect_denial(&quotas, &key, 1).reason(), Reason::Exhausted);
    }
    assert!(nodes.iter().flat_map(list_key_names).all(|name| name.starts_with("myapp:")));
}

fn count_undecided(quotas: &Quotas) -> usize {
    let is_undecided = |key: &u32| block_on(quotas.peek(key.to_string(), 0)).is_err();
    (0..300).filter(is_undecided).count()
}

#[test]
fn a_failing_node_affects_only_its_keys_and_is_waited_for_once() {
    let mut nodes = Server::cluster();
    let settings =
        strict_settings(Settings::cluster(nodes.iter().map(Server::url))).timeout(millis(1_500));
    let quotas = open_quotas(settings, daily_plan(3));
    assert_eq!(block_on(count_admitted_concurrently(&quotas, 300, 300)), 300);
    let lost = list_key_names(&nodes[0]).len();
    nodes[0].signal("STOP");
    let (mut denied_count, mut slow_count) = (0, 0);
    for key in 0..300 {
        let start = Instant::now();
        denied_count += usize::from(block_on(quotas.peek(key.to_string(), 0)).is_err());
        slow_count += usize::from(start.elapsed() >= millis(1_500));
    }
    assert_eq!((denied_count, slow_count), (lost, 1));
    nodes[0].signal("CONT");
    wait_for_recovery(&quotas);
    assert_eq!(count_undecided(&quotas), 0);
    nodes[0].kill();
    assert_eq!(count_undecided(&quotas), lost);
}

#[test]
fn keys_are_decided_while_their_slots_move() {
    let nodes = Server::cluster();
    let quotas = open_quotas(strict_settings(nodes[0].url()), daily_plan(4));
    assert_eq!(block_on(count_admitted_concurrently(&quotas, 100, 100)), 100);
    let (from, to, keys) = (&nodes[0], &nodes[1], list_key_names(&nodes[0]));
    let [from_id, to_id] = [from, to].map(|node| node.run::<String>("CLUSTER MYID"));
    let mut slots: Vec<u16> =
        keys.iter().map(|key| from.run(&format!("CLUSTER KEYSLOT {key}"))).collect();
    slots.sort_unstable();
    slots.dedup();
    for slot in &slots {
        to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    }
    for half in keys.chunks(keys.len().div_ceil(2)) {
        for key in half {
            let mut migrate = redis::cmd("MIGRATE");
            migrate.arg("127.0.0.1").arg(to.port).arg(key).arg(0).arg(30_000);
            migrate.exec(&mut from.client().get_connection().unwrap()).unwrap();
        }
        assert_eq!(block_on(count_admitted_concurrently(&quotas, 100, 100)), 100);
    }
    for slot in &slots {
        [to, from]
            .iter()
            .for_each(|node| node.run(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")));
    }
    assert_eq!(
        (block_on(count_admitted_concurrently(&quotas, 300, 100)), quotas.outage()),
        (100, None)
    );
}

/// Adds a replica of the first node.
fn add_replica(nodes: &[Server]) -> Server {
    let mut bus = 0;
    let replica = Server::start_with(|| {
        bus = free_port();
        format!("--cluster-enabled yes --cluster-port {bus} --cluster-require-full-coverage no")
    });
    nodes[0].run::<()>("CONFIG SET repl-diskless-sync-delay 0");
    nodes
        .iter()
        .for_each(|node| node.run(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", replica.port)));
    wait_until(|| replica.run::<String>("CLUSTER INFO").contains("slots_ok:16384"));
    replica.run::<()>(&format!("CLUSTER REPLICATE {}", nodes[0].run::<String>("CLUSTER MYID")));
    wait_until(|| replica.run::<String>("CLUSTER INFO").contains("state:ok"));
    replica
}

#[test]
fn a_replica_inherits_a_failed_nodes_keys() {
    let mut nodes = Server::cluster();
    let replica = add_replica(&nodes);
    let quotas = open_quotas(strict_settings(nodes[0].url()).timeout(secs(2)), daily_plan(2));
    assert_eq!(block_on(count_admitted_concurrently(&quotas, 100, 100)), 100);
    nodes[0].wait_for_replica();
    nodes[0].kill();
    replica.run::<()>("CLUSTER FAILOVER TAKEOVER");
    wait_until(|| count_undecided(&quotas) == 0);
    assert_eq!(block_on(count_admitted_concurrently(&quotas, 300, 100)), 100);
}

#[test]
fn a_silent_first_seed_does_not_hide_the_others() {
    let nodes = Server::cluster();
    let spender = open_quotas(strict_settings(nodes[0].url()), daily_plan(2));
    assert_eq!(block_on(count_admitted_concurrently(&spender, 600, 300)), 600);
    // It accepts connections, and never responds.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let urls = [format!("redis://{}", silent.local_addr().unwrap()), nodes[1].url()];
    let quotas = open_quotas(Settings::cluster(urls).timeout(secs(3)), daily_plan(2));
    assert_eq!(
        (block_on(count_admitted_concurrently(&quotas, 600, 300)), quotas.outage()),
        (0, None)
    );
}

#[test]
fn an_instance_that_uses_only_the_failed_node_finds_its_replica() {
    let mut nodes = Server::cluster();
    let replica = add_replica(&nodes);
    nodes.iter().chain([&replica]).for_each(|node| node.run(documented_acl("limiter on")));
    let settings =
        strict_settings(nodes[0].url()).credentials("limiter", "secret").prefix("myapp:");
    let quotas = open_quotas(settings.timeout(secs(2)), daily_plan(5));
    try_acquire(&quotas, "a", 2).unwrap();
    assert_eq!(list_key_names(&nodes[0]).len(), 1, "the key is on the first node");
    wait_until(|| nodes[0].run::<String>("INFO errorstats").contains("MOVED:count=8"));
    nodes[0].wait_for_replica();
    nodes[0].kill();
    replica.run::<()>("CLUSTER FAILOVER TAKEOVER");
    wait_until(|| block_on(quotas.peek("a", 0)).is_ok_and(|granted| granted.remaining() == 3));
}

#[test]
fn slot_groups_spread_keys_evenly_over_many_primaries() {
    let mut bus_port = 0;
    let server = Server::start_with(|| {
        bus_port = free_port();
        format!("--cluster-enabled yes --cluster-port {bus_port}")
    });
    server.run::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    wait_until(|| server.run::<String>("CLUSTER INFO").contains("state:ok"));
    for (group_count, primary_count) in [(1, 1), (7, 7), (11, 11), (96, 24), (100, 100)] {
        server.run::<()>("FLUSHALL");
        let quotas =
            open_quotas(strict_settings(server.url()).slot_groups(group_count), daily_plan(1));
        assert_eq!(block_on(count_admitted_concurrently(&quotas, 1_000, 1_000)), 1_000);
        let names = list_key_names(&server);
        let tags: BTreeSet<_> =
            names.iter().map(|name| name.split_inclusive('}').next().unwrap()).collect();
        let mut groups_per_primary = vec![0; primary_count];
        for tag in tags {
            let slot: usize = server.run(&format!("CLUSTER KEYSLOT {tag}"));
            groups_per_primary[slot * primary_count / 16_384] += 1;
        }
        assert_eq!(groups_per_primary, vec![group_count / primary_count; primary_count]);
    }
}
