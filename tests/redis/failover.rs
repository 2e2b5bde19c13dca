//! Two processes under load hold one limit through the failure of their primary.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use tidegate::redis::Settings;
use tidegate::{Quotas, Reason};

use crate::block_on;
use crate::common::{millis, secs};
use crate::proxy::Proxy;
use crate::server::{Server, wait_until};
use crate::support::{
    count_admitted, daily_plan, list_key_names, open_quotas, remaining, strict_settings,
    try_acquire, wait_for_recovery,
};

const LIMIT: u64 = 50_000;

/// Runs `fail` while two processes ask for a key that is spent and for one that is not.
fn assert_limit_survives(
    settings: Settings,
    old: &mut Server,
    new: &Server,
    fail: impl FnOnce(&mut Server),
) {
    let instances = [(); 2].map(|()| open_quotas(settings.clone(), daily_plan(LIMIT)));
    try_acquire(&instances[0], "spent", LIMIT).unwrap();
    assert!(instances.iter().all(|instance| try_acquire(instance, "spent", 1).is_err()));
    instances.iter().for_each(wait_for_recovery);
    old.wait_for_replica();
    let (is_over, granted, leaked) = (AtomicBool::new(false), AtomicU64::new(0), AtomicU64::new(0));
    let deadline = Instant::now() + secs(90);
    thread::scope(|scope| {
        for instance in &instances {
            scope.spawn(|| {
                while !is_over.load(SeqCst) && Instant::now() < deadline {
                    leaked.fetch_add(count_admitted(instance, "spent", 1) as u64, SeqCst);
                    granted.fetch_add(count_admitted(instance, "busy", 1) as u64, SeqCst);
                    thread::sleep(millis(5));
                }
            });
        }
        wait_until(|| granted.load(SeqCst) > 50);
        fail(old);
        // Only a process that is on the new primary can have written there.
        for (number, instance) in instances.iter().enumerate() {
            let (key, observer) =
                (number.to_string(), open_quotas(strict_settings(new.url()), daily_plan(LIMIT)));
            wait_until(|| {
                let before = remaining(&observer, &key);
                try_acquire(instance, &key, 1).is_ok() && remaining(&observer, &key) < before
            });
        }
        is_over.store(true, SeqCst);
    });
    instances.iter().for_each(wait_for_recovery);
    let counted =
        LIMIT - remaining(&open_quotas(strict_settings(new.url()), daily_plan(LIMIT)), "busy")[0];
    let (granted, leaked) = (granted.into_inner(), leaked.into_inner());
    // A call that was in progress can count twice, and the last few may not have been replicated.
    assert!(leaked == 0 && counted.abs_diff(granted) <= 20, "{leaked}, {counted} of {granted}");
}

fn fail_over_by_address(retire: fn(&mut Server, &Server)) {
    let mut old = Server::start();
    let (new, address) = (old.replica(), Proxy::to(old.port));
    assert_limit_survives(address.url().into(), &mut old, &new, |old| {
        retire(old, &new);
        address.move_to(new.port);
        new.run::<()>("REPLICAOF NO ONE");
    });
}

#[test]
fn the_address_moves_and_the_old_primary_is_dead() {
    fail_over_by_address(|old, _| old.kill());
}

#[test]
fn the_address_moves_and_the_old_primary_is_silent() {
    fail_over_by_address(|old, _| old.signal("STOP"));
}

#[test]
fn the_address_moves_and_the_old_primary_is_read_only() {
    fail_over_by_address(|old, new| old.run(&format!("REPLICAOF 127.0.0.1 {}", new.port)));
}

#[test]
fn a_sentinel_promotes_the_replica_of_a_dead_primary() {
    let mut old = Server::start();
    let (new, sentinel) = (old.replica(), old.sentinel());
    let dead = format!("redis://127.0.0.1:{}", crate::server::free_port());
    assert_limit_survives(
        Settings::sentinel([dead, sentinel.url()], "main"),
        &mut old,
        &new,
        Server::kill,
    );
}

#[test]
fn a_planned_failover_is_followed_though_the_old_primary_still_takes_writes() {
    let old = Server::start();
    let (new, sentinel) = (old.replica(), old.sentinel());
    let quotas = open_quotas(
        strict_settings(Settings::sentinel([sentinel.url()], "main")),
        daily_plan(LIMIT),
    );
    try_acquire(&quotas, "key", 1).unwrap();
    sentinel.run::<()>("SENTINEL FAILOVER main");
    wait_until(|| {
        sentinel.run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1 == new.port
    });
    wait_until(|| try_acquire(&quotas, "key", 1).is_ok() && new.script_calls() > 0);
}

#[test]
fn a_sentinel_that_missed_the_failover_is_overruled_though_it_responds_first() {
    let mut old = Server::start();
    let (new, informed) = (old.replica(), old.sentinel());
    old.kill();
    wait_until(|| {
        informed.run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1 == new.port
    });
    let cut_off = Server::start_with(|| "--sentinel".into());
    cut_off.run::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 2", old.port));
    let distant = Proxy::rewriting(informed.port, |_| thread::sleep(millis(100)));
    let quotas = open_quotas(
        strict_settings(Settings::sentinel([cut_off.url(), distant.url()], "main")),
        daily_plan(9),
    );
    wait_until(|| try_acquire(&quotas, "key", 1).is_ok());
    assert_eq!(remaining(&open_quotas(strict_settings(new.url()), daily_plan(9)), "key"), [8]);
}

#[test]
fn what_the_replica_never_received_can_be_admitted_again() {
    let mut old = Server::start();
    let (new, address) = (old.replica(), Proxy::to(old.port));
    let quotas = open_quotas(strict_settings(address.url()), daily_plan(10));
    try_acquire(&quotas, "key", 6).unwrap();
    old.wait_for_replica();
    new.run::<()>("REPLICAOF NO ONE");
    try_acquire(&quotas, "key", 4).unwrap();
    address.move_to(new.port);
    old.kill();
    assert_eq!((count_admitted(&quotas, "key", 9), list_key_names(&new).len()), (4, 1));
    assert_eq!(try_acquire(&quotas, "key", 1).unwrap_err().reason(), Reason::Exhausted);
}

#[test]
fn an_in_flight_request_whose_end_the_replica_never_received_blocks_no_request() {
    let mut old = Server::start();
    let (new, address) = (old.replica(), Proxy::to(old.port));
    let [quotas, other] =
        [(); 2].map(|()| open_quotas(strict_settings(address.url()), daily_plan(100).in_flight(3)));
    let acquire_permit = |quotas: &Quotas| block_on(quotas.try_acquire("key", 1));
    let (ended, _own, _others) = (
        acquire_permit(&quotas),
        acquire_permit(&quotas).unwrap(),
        acquire_permit(&other).unwrap(),
    );
    old.wait_for_replica();
    new.run::<()>("REPLICAOF NO ONE");
    drop(ended);
    block_on(quotas.flush()).unwrap();
    address.move_to(new.port);
    old.kill();
    let _third = acquire_permit(&quotas).unwrap();
    assert_eq!(acquire_permit(&quotas).unwrap_err().reason(), Reason::InFlight);
}
