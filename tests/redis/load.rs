//! A healthy server under load is never an outage.

use std::iter::repeat_n;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use redis::Commands;
use tidegate::Reason;
use tidegate::redis::Settings;

use crate::block_on;
use crate::common::{millis, secs};
use crate::proxy::Proxy;
use crate::server::{Server, wait_until};
use crate::simulated::Simulated;
use crate::support::{
    acquire_permits, count_admitted_concurrently, current_thread_runtime, expect_denial,
    list_key_names, open_quotas, plan, scaled, start_quotas, strict_settings, try_acquire,
    window_plan,
};

/// The defaults, but for a timeout that a loaded machine does not reach by descheduling the server.
fn default_settings(url: String) -> Settings {
    Settings::new(url).timeout(if cfg!(debug_assertions) { secs(3) } else { millis(500) })
}

#[tokio::test]
async fn a_burst_from_three_instances_admits_exactly_the_in_flight_cap() {
    let (server, plan) = (Server::start(), window_plan(1_000_000).in_flight(500));
    let instances = [(); 3].map(|()| open_quotas(default_settings(server.url()), plan.clone()));
    instances[0].block("blocked", secs(600)).await.unwrap();
    let requests = (0..9_000).map(|index| instances[index % 3].try_acquire("key", 1));
    let (results, blocked) = join(join_all(requests), instances[1].try_acquire("blocked", 1)).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 500);
    assert_eq!(blocked.unwrap_err().reason(), Reason::Blocked);
    assert!(instances.iter().all(|instance| instance.outage().is_none()));
}

/// The script's work depends only on its input: the command, and the stored value.
#[test]
fn the_stored_value_does_not_grow_with_the_requests_in_flight() {
    let (server, quotas) = start_quotas(window_plan(1_000_000).in_flight(100_000));
    let mut permits = Vec::new();
    let sizes = [1, 999, 2_000].map(|count| {
        permits.extend(acquire_permits(&quotas, repeat_n("key".into(), count), 1));
        server.client().strlen::<_, usize>(&list_key_names(&server)[0]).unwrap()
    });
    assert_eq!(sizes, [sizes[0]; 3]);
    assert_eq!(block_on(quotas.usage("key")).in_flight, 3_000);
}

#[test]
fn releases_free_their_slots_during_a_flood_of_denials() {
    let (server, quotas) = start_quotas(window_plan(1_000_000).in_flight(10));
    let observer = open_quotas(strict_settings(server.url()), window_plan(1_000_000).in_flight(10));
    let mut permits = acquire_permits(&quotas, repeat_n("key".into(), 10), 1);
    // The releases are reported while 200 earlier requests of the same instance are undecided.
    server.signal("STOP");
    let before = join_all((0..200).map(|_| quotas.try_acquire("key", 1)));
    let after = async {
        permits.truncate(6);
        join(join_all((0..200).map(|_| quotas.try_acquire("key", 1))), async {
            server.signal("CONT")
        })
        .await
        .0
    };
    let (before, after) = block_on(join(before, after));
    assert_eq!(before.iter().chain(&after).filter(|result| result.is_ok()).count(), 4);
    assert_eq!(expect_denial(&observer, "key", 1).reason(), Reason::InFlight);
    drop((before, after, permits));
    wait_until(|| block_on(observer.usage("key")).in_flight == 0);
}

#[tokio::test]
async fn a_flood_from_twenty_instances_is_no_outage() {
    let server = Server::start();
    let settings = default_settings(server.url()).remember_refusals(secs(0));
    let instances = [(); 20].map(|()| open_quotas(settings.clone(), window_plan(1_000)));
    let floods = instances.iter().map(|it| count_admitted_concurrently(it, scaled(10_000), 1));
    assert_eq!(join_all(floods).await.iter().sum::<usize>(), 1_000);
    assert!(instances.iter().all(|instance| instance.outage().is_none()));
}

#[tokio::test]
async fn a_backlog_longer_than_the_timeout_is_waited_for() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let quotas = open_quotas(strict_settings(proxy.url()).timeout(secs(1)), window_plan(1_000));
    quotas.connect().await.unwrap();
    // The last of 16 calls waits for 2.4 s.
    proxy.set_delay(millis(150));
    assert_eq!((count_admitted_concurrently(&quotas, 512, 1).await, quotas.outage()), (512, None));
}

#[tokio::test]
async fn another_key_overtakes_a_flood() {
    let (_server, quotas) = start_quotas(window_plan(1_000_000));
    quotas.connect().await.unwrap();
    let finished_count = AtomicUsize::new(0);
    let flood = join_all((0..10_000).map(|_| async {
        quotas.try_acquire("flood", 1).await.unwrap();
        finished_count.fetch_add(1, SeqCst);
    }));
    let other = async {
        // `join_all` has queued the whole flood by the time that any of it has finished.
        while finished_count.load(SeqCst) == 0 {
            tokio::task::yield_now().await;
        }
        let start_count = finished_count.load(SeqCst);
        quotas.try_acquire("other", 1).await.unwrap();
        finished_count.load(SeqCst) - start_count
    };
    let overtaken_by = join(tokio::task::unconstrained(flood), other).await.1;
    assert!(overtaken_by < 2_000, "{overtaken_by}");
}

#[test]
fn an_instance_that_lost_its_count_restores_it_with_its_next_request() {
    let (server, quotas) = start_quotas(window_plan(100).in_flight(3));
    let _permits = acquire_permits(&quotas, repeat_n("key".into(), 3), 1);
    server.run::<()>("FLUSHALL");
    assert_eq!(try_acquire(&quotas, "key", 1).unwrap_err().reason(), Reason::InFlight);
    let observer = open_quotas(strict_settings(server.url()), window_plan(100).in_flight(3));
    assert_eq!(block_on(observer.usage("key")).in_flight, 3);
}

#[test]
fn a_grant_whose_response_is_lost_holds_no_in_flight_slot() {
    let (server, observer) = start_quotas(window_plan(100).in_flight(1));
    let proxy = Proxy::to(server.port);
    let quotas = open_quotas(strict_settings(proxy.url()), window_plan(100).in_flight(1));
    block_on(quotas.connect()).unwrap();
    proxy.hold_responses(true);
    let mut request = pin!(quotas.try_acquire("key", 1));
    assert!((&mut request).now_or_never().is_none());
    wait_until(|| block_on(observer.usage("key")).in_flight == 1);
    proxy.cut_connections();
    proxy.hold_responses(false);
    let _permit = block_on(request).unwrap();
    assert_eq!(block_on(observer.usage("key")).in_flight, 1);
}

#[test]
fn a_stale_report_does_not_lower_the_count() {
    let (server, observer) = start_quotas(window_plan(100).in_flight(9));
    let proxy = Proxy::to(server.port);
    let quotas = open_quotas(strict_settings(proxy.url()), window_plan(100).in_flight(9));
    block_on(quotas.connect()).unwrap();
    // Only the new runtime's connection goes through `delayed`.
    let delayed = Proxy::to(server.port);
    proxy.move_to(delayed.port);
    let runtime = current_thread_runtime();
    runtime.block_on(quotas.connect()).unwrap();
    delayed.hold_commands(true);
    let mut stale = Box::pin(quotas.try_acquire("key", 1));
    wait_until(|| {
        runtime.block_on(async { tokio::time::timeout(millis(5), &mut stale).await.is_err() })
            && !delayed.is_idle()
    });
    let _permits = acquire_permits(&quotas, repeat_n("key".into(), 3), 1);
    delayed.hold_commands(false);
    let _permit = runtime.block_on(stale).unwrap();
    assert_eq!(block_on(observer.usage("key")).in_flight, 4);
}

#[test]
fn an_in_flight_request_keeps_its_key_from_expiring() {
    let (simulated, plan) = (Simulated::start(), plan("100/s").in_flight(9));
    let quotas = simulated.reset_and_open(plan.clone());
    // The first request creates the key, and the second takes the fast path.
    let _permits = [0, 25].map(|seconds| {
        simulated.clock.set(secs(seconds));
        block_on(quotas.try_acquire("key", 1)).unwrap()
    });
    simulated.clock.set(secs(54));
    assert_eq!(block_on(simulated.join(plan.clone()).usage("key")).in_flight, 2);
    let _permit = block_on(quotas.try_acquire("new", 1)).unwrap();
    simulated.clock.set(secs(83));
    assert_eq!(block_on(simulated.join(plan).usage("new")).in_flight, 1);
}
