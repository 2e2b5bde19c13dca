//! Every accepted change reaches the server exactly once.

use std::iter::repeat_n;
use std::pin::pin;
use std::thread::sleep;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tidegate::redis::{Outage, Settings};
use tidegate::{Quotas, Rate, Reason, TokenBucket};

use crate::common::{millis, secs};
use crate::proxy::Proxy;
use crate::server::{Server, wait_until};
use crate::support::{
    acquire_permits, count_admitted, current_thread_runtime, expect_denial, open_quotas, remaining,
    scaled, start_quotas, strict_settings, tokens, try_acquire, wait_for_recovery, window_plan,
};
use crate::{block_on, quotas};

const MAX_KEYS: usize = scaled(scaled(100_000));

#[test]
fn a_block_and_a_reset_are_stored_while_max_keys_are_in_flight() {
    let plan = window_plan(10).in_flight(1);
    let (server, observer) = start_quotas(plan.clone());
    let quotas = open_quotas(strict_settings(server.url()).max_keys(MAX_KEYS), plan);
    try_acquire(&quotas, "reset", 10).unwrap();
    let _permits = acquire_permits(&quotas, (0..MAX_KEYS).map(|key| key.to_string()), 1);
    block_on(quotas.block("blocked", secs(600))).unwrap();
    block_on(quotas.reset("reset")).unwrap();
    assert_eq!(expect_denial(&observer, "blocked", 1).reason(), Reason::Blocked);
    assert_eq!(remaining(&observer, "reset"), [10]);
}

#[tokio::test]
async fn changes_are_stored_behind_more_plans_than_max_keys() {
    let (server, observer) = start_quotas(window_plan(100));
    let quotas = open_quotas(strict_settings(server.url()).max_keys(MAX_KEYS), window_plan(100));
    let (permit, plan_count) = (quotas.try_acquire("settled", 10).await.unwrap(), MAX_KEYS * 6 / 5);
    server.signal("STOP");
    (0..plan_count).for_each(|key| quotas.set_plan(key.to_string(), window_plan(7)).unwrap());
    permit.settle("tokens", 60).unwrap();
    let mut block = pin!(quotas.block("blocked", secs(600)));
    assert!((&mut block).now_or_never().is_none());
    server.signal("CONT");
    block.await.unwrap();
    quotas.flush().await.unwrap();
    assert_eq!(observer.try_acquire("blocked", 1).await.unwrap_err().reason(), Reason::Blocked);
    assert_eq!(observer.usage("settled").await.limits[0].remaining, 40);
    let usages = join_all((0..plan_count).map(|key| observer.usage(key.to_string()))).await;
    assert!(usages.iter().all(|usage| usage.limits[0].remaining == 7));
}

#[test]
fn ten_thousand_cancellations_are_all_refunded() {
    let (server, quotas) = start_quotas(window_plan(1_000_000));
    let permits = acquire_permits(&quotas, repeat_n("key".into(), 10_000), 100);
    server.signal("STOP");
    permits.into_iter().for_each(|permit| permit.cancel());
    server.signal("CONT");
    assert_eq!(remaining(&quotas, "key"), [1_000_000]);
}

#[test]
fn refunds_across_a_plan_change_equal_those_in_memory() {
    let bucket_plan = |amount| tokens(TokenBucket::new(Rate::per_day(amount)));
    for order in [[0, 1], [1, 0]] {
        let (remote, clock) = quotas(bucket_plan(200));
        let local = Quotas::in_memory_with_clock(bucket_plan(200), 10, clock.clone()).unwrap();
        let both = [remote, local];
        let mut permits = both
            .each_ref()
            .map(|quotas| [(); 2].map(|()| block_on(quotas.try_acquire("key", 50)).ok()));
        clock.advance(millis(10));
        both.iter().for_each(|quotas| quotas.set_plan("key", bucket_plan(300)).unwrap());
        clock.advance(millis(10));
        for index in order {
            permits.iter_mut().for_each(|permits| permits[index].take().unwrap().cancel());
        }
        let [remote, local] = both.each_ref().map(|quotas| remaining(quotas, "key")[0]);
        assert!(remote >= 298 && remote.abs_diff(local) <= 1, "{remote}, in memory {local}");
    }
    // Half of the charge has been refilled by the time of the change.
    let (quotas, clock) = quotas(bucket_plan(200));
    let permit = block_on(quotas.try_acquire("key", 50)).unwrap();
    clock.advance(secs(3 * 3_600));
    try_acquire(&quotas, "key", 100).unwrap();
    quotas.set_plan("key", bucket_plan(300)).unwrap();
    permit.cancel();
    assert_eq!(remaining(&quotas, "key"), [200]);
}

#[tokio::test]
async fn a_request_dropped_during_its_round_trip_is_refunded() {
    let plan = window_plan(1_000).in_flight(500);
    let (server, observer) = start_quotas(plan.clone());
    let proxy = Proxy::to(server.port);
    let quotas = open_quotas(strict_settings(proxy.url()), plan);
    quotas.try_acquire("key", 1).await.unwrap();
    // One request is sent by its own task, and 100 are batched.
    for count in [1, 100] {
        proxy.hold_responses(true);
        let requests = join_all((0..count).map(|_| quotas.try_acquire("key", 5)));
        tokio::select! {
            _ = requests => panic!("the responses are held"),
            () = async { while observer.usage("key").await.limits[0].remaining == 999 {} } => {}
        }
        proxy.hold_responses(false);
        quotas.flush().await.unwrap();
        let usage = observer.usage("key").await;
        assert_eq!((usage.limits[0].remaining, usage.in_flight), (999, 0));
    }
}

#[tokio::test]
async fn requests_that_are_answered_after_the_timeout_count_once() {
    let (server, observer) = start_quotas(window_plan(10_000));
    let quotas = open_quotas(Settings::new(server.url()), window_plan(10_000));
    let admit = async |count| {
        let results = join_all((0..count).map(|_| quotas.try_acquire("key", 1))).await;
        assert!(results.iter().all(Result::is_ok));
    };
    admit(300).await;
    server.signal("STOP");
    admit(600).await;
    assert_eq!(quotas.outage(), Some(Outage::TimedOut));
    server.signal("CONT");
    // The late responses arrive on this runtime, so it has to keep running.
    tokio::task::spawn_blocking(move || {
        wait_until(|| block_on(quotas.flush()).is_ok() && remaining(&observer, "key") == [9_100]);
        sleep(millis(300));
        assert_eq!((block_on(quotas.flush()), remaining(&observer, "key")), (Ok(()), vec![9_100]));
    })
    .await
    .unwrap();
}

#[test]
fn a_batch_whose_response_is_lost_applies_once_among_many_writers() {
    let (server, observer) = start_quotas(window_plan(1_000));
    let proxy = Proxy::to(server.port);
    let quotas = open_quotas(strict_settings(proxy.url()), window_plan(1_000));
    let permit = block_on(quotas.try_acquire("key", 10)).unwrap();
    proxy.hold_responses(true);
    permit.settle("tokens", 100).unwrap();
    wait_until(|| remaining(&observer, "key") == [900]);
    for _ in 0..20 {
        let other = open_quotas(strict_settings(server.url()), window_plan(1_000));
        block_on(other.try_acquire("key", 0)).unwrap().settle("tokens", 1).unwrap();
    }
    proxy.cut_connections();
    proxy.hold_responses(false);
    wait_for_recovery(&quotas);
    assert_eq!(remaining(&observer, "key"), [880]);
}

#[test]
fn the_newest_plan_is_restored_after_a_restart() {
    let (mut server, stale) = start_quotas(window_plan(5));
    let current = open_quotas(strict_settings(server.url()), window_plan(5));
    for key in ["raised", "cleared"] {
        stale.set_plan(key, window_plan(1_000)).unwrap();
    }
    block_on(stale.flush()).unwrap();
    current.set_plan("raised", window_plan(50_000)).unwrap();
    current.clear_plan("cleared");
    block_on(current.flush()).unwrap();
    server.restart("");
    let read_limits = |quotas| ["raised", "cleared"].map(|key| remaining(quotas, key)[0]);
    assert_eq!(read_limits(&stale), [1_000, 1_000]);
    assert_eq!([&current, &stale].map(read_limits), [[50_000, 5]; 2]);
}

#[test]
fn a_plan_that_was_delayed_by_an_outage_does_not_replace_a_later_one() {
    let (server, current) = start_quotas(window_plan(5));
    server.run::<()>("ACL SETUSER delayed on >secret ~* +@all");
    let settings = strict_settings(server.url()).credentials("delayed", "secret");
    let delayed = open_quotas(settings, window_plan(5));
    let permit = block_on(delayed.try_acquire("replaced", 1)).unwrap();
    current.set_plan("kept", window_plan(50)).unwrap();
    block_on(current.flush()).unwrap();
    server.run::<()>("ACL SETUSER delayed -@scripting");
    for key in ["replaced", "kept"] {
        delayed.set_plan(key, window_plan(1_000)).unwrap();
    }
    permit.settle("tokens", 3).unwrap();
    // The age of a change is rounded down to whole seconds.
    sleep(millis(1_100));
    current.set_plan("replaced", window_plan(50_000)).unwrap();
    block_on(current.flush()).unwrap();
    sleep(millis(1_100));
    server.run::<()>("ACL SETUSER delayed +@all");
    wait_for_recovery(&delayed);
    let read_limits = |quotas| ["replaced", "kept"].map(|key| remaining(quotas, key)[0]);
    assert_eq!([&delayed, &current].map(read_limits), [[49_997, 1_000]; 2]);
}

#[test]
fn dropping_the_last_handle_flushes() {
    let (server, observer) = start_quotas(window_plan(100_000));
    current_thread_runtime().block_on(async {
        let quotas = open_quotas(strict_settings(server.url()), window_plan(100_000));
        let permit = quotas.try_acquire("key", 0).await.unwrap();
        (0..50).for_each(|key| quotas.set_plan(key.to_string(), window_plan(7)).unwrap());
        drop(quotas);
        permit.settle("tokens", 50_000).unwrap();
    });
    assert_eq!(remaining(&observer, "key"), [50_000]);
    assert!((0..50).all(|key| remaining(&observer, key.to_string()) == [7]));
}

#[test]
fn a_permit_in_scope_at_exit_is_released() {
    let server = Server::start();
    for _ in 0..10 {
        current_thread_runtime().block_on(async {
            let quotas = open_quotas(strict_settings(server.url()), window_plan(99).in_flight(1));
            let _permit = quotas.try_acquire("key", 1).await.unwrap();
            quotas.flush().await.unwrap();
        });
    }
}

#[test]
fn dropping_waits_one_timeout_for_a_silent_server_and_probes_one_that_is_back() {
    let mut server = Server::start();
    let quotas = open_quotas(server.url(), window_plan(10));
    server.signal("STOP");
    quotas.set_plan("key", window_plan(20)).unwrap();
    let start = Instant::now();
    drop(quotas);
    assert!(start.elapsed() < secs(10), "{:?}", start.elapsed());

    server.kill();
    let quotas = open_quotas(Settings::new(server.url()).timeout(secs(30)), window_plan(10));
    assert_eq!(count_admitted(&quotas, "key", 3), 3);
    server.restart("");
    drop(quotas);
    assert_eq!(remaining(&open_quotas(strict_settings(server.url()), window_plan(10)), "key"), [7]);
}

#[test]
fn an_idle_runtime_delays_no_other() {
    let plan = window_plan(10_000).in_flight(5);
    let (server, observer) = start_quotas(plan.clone());
    let quotas = open_quotas(strict_settings(server.url()).timeout(secs(5)), plan);
    let acquire_and_settle = async |cost| {
        quotas.try_acquire("key", 1).await.unwrap().settle("tokens", cost).unwrap();
    };
    let idle = current_thread_runtime();
    idle.block_on(acquire_and_settle(2));
    current_thread_runtime().block_on(async {
        for _ in 0..6 {
            acquire_and_settle(1_000).await;
        }
        quotas.flush().await.unwrap();
    });
    assert_eq!(remaining(&observer, "key"), [10_000 - 6_002]);
}

#[test]
fn a_runtime_that_shuts_down_leaves_no_connection() {
    let (server, quotas) = start_quotas(window_plan(100));
    for _ in 0..10 {
        current_thread_runtime().block_on(quotas.try_acquire("key", 1)).unwrap();
    }
    // The background runtime's, and the one that asks.
    wait_until(|| server.run::<String>("CLIENT LIST").lines().count() <= 2);
}
