//! The manual's table of outages, but for failovers and clocks.

use std::pin::pin;
use std::thread::sleep;

use futures_util::FutureExt;
use tidegate::redis::{OnOutage, Outage, Settings};
use tidegate::{Ban, Quotas, Rate, Reason, SlidingWindow};

use crate::block_on;
use crate::common::{YEAR, millis, policies, secs};
use crate::server::{Server, wait_until};
use crate::simulated::Simulated;
use crate::support::{
    count_admitted, count_admitted_concurrently, daily_plan, expect_denial, list_key_names,
    open_quotas, plan, remaining, scaled, start_quotas, strict_settings, tokens, try_acquire,
    wait_for_recovery, window_plan,
};

/// Runs `during` while the server keeps its data but runs no script for anyone.
fn during_outage(server: &Server, quotas: &Quotas, during: impl FnOnce()) {
    block_on(quotas.connect()).unwrap();
    wait_for_recovery(quotas);
    server.run::<()>("ACL SETUSER default -@scripting");
    during();
    assert_eq!(quotas.outage(), Some(Outage::Unauthorized));
    server.run::<()>("ACL SETUSER default +@all");
    wait_for_recovery(quotas);
}

fn long_timeout_settings(server: &Server) -> Settings {
    Settings::new(server.url()).timeout(secs(30))
}

#[test]
fn an_outage_gives_no_fresh_burst_and_loses_no_usage() {
    for policy in policies(Rate::new(10, 5 * YEAR)) {
        let (server, observer) = start_quotas(tokens(policy));
        let quotas = open_quotas(long_timeout_settings(&server), tokens(policy));
        try_acquire(&observer, "half", 5).unwrap();
        assert_eq!(
            (count_admitted(&quotas, "spent", 10), count_admitted(&quotas, "half", 1)),
            (10, 1)
        );
        block_on(quotas.peek("half", 3)).unwrap();
        during_outage(&server, &quotas, || {
            let counts = ["spent", "half", "new"].map(|key| count_admitted(&quotas, key, 7));
            assert_eq!(counts, [0, 4, 7], "{policy:?}");
        });
        assert_eq!(["spent", "half", "new"].map(|key| remaining(&observer, key)[0]), [0, 0, 3]);
    }
}

#[test]
fn each_process_can_spend_what_was_left_and_the_excess_becomes_debt() {
    let server = Server::start();
    let [one, other] =
        [(); 2].map(|()| open_quotas(long_timeout_settings(&server), daily_plan(10)));
    try_acquire(&one, "key", 6).unwrap();
    assert_eq!(remaining(&other, "key"), [4]);
    during_outage(&server, &one, || {
        assert_eq!([&one, &other].map(|it| count_admitted(it, "key", 9)), [4, 4])
    });
    wait_for_recovery(&other);
    assert!(expect_denial(&one, "key", 1).retry_after() > Some(secs(4 * 86_400)));
}

#[test]
fn every_change_in_an_outage_applies_here_at_once_and_there_afterwards() {
    let plan = daily_plan(100).in_flight(2).ban(Ban::new("tokens", secs(600)));
    let (server, observer) = start_quotas(plan.clone());
    let quotas = open_quotas(long_timeout_settings(&server), plan);
    let permit = |key| block_on(quotas.try_acquire(key, 50)).unwrap();
    let (more, less, mut in_flight) = (permit("more"), permit("less"), vec![permit("flying")]);
    try_acquire(&quotas, "reset", 100).unwrap();
    during_outage(&server, &quotas, || {
        more.settle("tokens", 70).unwrap();
        less.cancel();
        drop(more);
        permit("local").settle("tokens", 20).unwrap();
        in_flight.push(permit("flying"));
        assert_eq!(try_acquire(&quotas, "flying", 0).unwrap_err().reason(), Reason::InFlight);
        block_on(quotas.reset("reset")).unwrap_err();
        block_on(quotas.block("blocked", secs(600))).unwrap_err();
        quotas.set_plan("own", daily_plan(500)).unwrap();
        assert_eq!(
            ["reset", "own", "banned"].map(|key| count_admitted(&quotas, key, 101)),
            [100, 101, 100]
        );
        assert_eq!(
            (remaining(&quotas, "more"), count_admitted(&quotas, "blocked", 1)),
            (vec![30], 0)
        );
        assert_eq!(block_on(quotas.flush()), Err(Outage::Unauthorized));
    });
    let left = ["more", "less", "local", "reset", "own"].map(|key| remaining(&observer, key)[0]);
    assert_eq!(left, [30, 100, 80, 0, 399]);
    wait_until(|| ["more", "flying"].map(|key| block_on(observer.usage(key)).in_flight) == [0, 2]);
    assert_eq!(
        ["blocked", "banned"].map(|key| expect_denial(&observer, key, 0).reason()),
        [Reason::Blocked; 2]
    );
}

#[test]
fn a_response_that_is_read_late_gives_no_fresh_burst() {
    let server = Server::start();
    let quotas =
        open_quotas(long_timeout_settings(&server).remember_refusals(secs(0)), daily_plan(10));
    try_acquire(&quotas, "key", 1).unwrap();
    server.signal("STOP");
    let mut late = pin!(quotas.try_acquire("key", 1));
    assert!((&mut late).now_or_never().is_none());
    server.signal("CONT");
    assert_eq!(count_admitted(&quotas, "key", 9), 8);
    block_on(late).unwrap();
    during_outage(&server, &quotas, || assert_eq!(count_admitted(&quotas, "key", 9), 0));
}

#[test]
fn a_grant_from_an_outage_is_settled_afterwards_as_far_as_it_still_counts() {
    let (server, observer) = start_quotas(daily_plan(1_000));
    let (quotas, mut permits) =
        (open_quotas(long_timeout_settings(&server), daily_plan(1_000)), Vec::new());
    during_outage(&server, &quotas, || {
        permits.extend(["key", "reset"].map(|key| block_on(quotas.try_acquire(key, 800)).unwrap()));
        block_on(quotas.reset("reset")).unwrap_err();
        try_acquire(&quotas, "reset", 900).unwrap();
        permits[1].settle("tokens", 400).unwrap();
    });
    assert_eq!(remaining(&observer, "reset"), [100]);
    for cost in [100, 300, 200] {
        permits[0].settle("tokens", cost).unwrap();
        wait_for_recovery(&quotas);
        assert_eq!(remaining(&observer, "key"), [1_000 - cost]);
    }
}

#[test]
fn a_grant_that_expired_in_an_outage_refunds_no_other_request() {
    let server = Server::start();
    let (quotas, mut slow) =
        (open_quotas(long_timeout_settings(&server), plan("tokens: 1000/100ms")), None);
    during_outage(&server, &quotas, || {
        slow = block_on(quotas.try_acquire("key", 800)).ok();
        sleep(millis(150));
        quotas.set_plan("key", daily_plan(1_000)).unwrap();
        try_acquire(&quotas, "key", 900).unwrap();
    });
    slow.unwrap().cancel();
    assert_eq!(remaining(&quotas, "key"), [100]);
}

#[test]
fn a_long_outages_ordinary_traffic_leaves_no_debt() {
    let server = Server::start();
    let quotas = open_quotas(long_timeout_settings(&server), plan("tokens: 10/100ms"));
    during_outage(&server, &quotas, || {
        let mut count = 0;
        wait_until(|| {
            count += count_admitted(&quotas, "key", 10);
            count > 200
        });
    });
    assert!(block_on(quotas.usage("key")).limits[0].full_after <= millis(100));
}

#[test]
fn usage_is_reported_for_max_keys_though_the_fallback_evicts_them() {
    const MAX_KEYS: usize = scaled(scaled(100_000));
    for plan in [daily_plan(5), window_plan(5)] {
        let (server, observer) = start_quotas(plan.clone());
        let quotas = open_quotas(long_timeout_settings(&server).max_keys(MAX_KEYS), plan);
        during_outage(&server, &quotas, || {
            let key_count = (5 * MAX_KEYS).max(50_000);
            assert!((0..key_count).all(|key| try_acquire(&quotas, key.to_string(), 1).is_ok()));
            // Unlike usage, a block is kept past the bound.
            block_on(quotas.block("blocked", secs(600))).unwrap_err();
        });
        assert_eq!(list_key_names(&server).len(), MAX_KEYS + 1);
        assert_eq!([0, MAX_KEYS - 1].map(|key| remaining(&observer, key.to_string())), [[4]; 2]);
        assert_eq!(expect_denial(&observer, "blocked", 1).reason(), Reason::Blocked);
    }
}

#[test]
fn failing_open_admits_and_reports_and_failing_closed_denies() {
    let (server, observer) = start_quotas(daily_plan(5));
    let open =
        open_quotas(long_timeout_settings(&server).on_outage(OnOutage::Admit), daily_plan(5));
    during_outage(&server, &open, || {
        assert_eq!(count_admitted(&open, "key", 8), 8);
        let denied = block_on(observer.acquire("key", 1)).unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::Unavailable, Some(secs(1))));
    });
    wait_for_recovery(&observer);
    assert!(expect_denial(&observer, "key", 1).retry_after() > Some(secs(3 * 86_400)));
}

#[test]
fn requests_and_changes_that_time_out_count_once() {
    let (server, observer) = start_quotas(window_plan(100));
    let quotas = open_quotas(Settings::new(server.url()).timeout(secs(1)), window_plan(100));
    let [more, less] = ["more", "less"].map(|key| block_on(quotas.try_acquire(key, 30)).unwrap());
    try_acquire(&quotas, "less", 30).unwrap();
    server.signal("STOP");
    more.settle("tokens", 40).unwrap();
    less.settle("tokens", 20).unwrap();
    assert_eq!((count_admitted(&quotas, "key", 5), quotas.outage()), (5, Some(Outage::TimedOut)));
    server.signal("CONT");
    wait_for_recovery(&quotas);
    wait_until(|| ["more", "less", "key"].map(|key| remaining(&observer, key)[0]) == [60, 50, 95]);
    more.cancel();
    assert_eq!(remaining(&quotas, "more"), [100]);
}

#[test]
fn a_restart_loses_usage_but_a_keys_own_plan_is_restored() {
    let (mut server, quotas) = start_quotas(daily_plan(5));
    quotas.set_plan("own", daily_plan(7)).unwrap();
    assert_eq!(["own", "key"].map(|key| count_admitted(&quotas, key, 9)), [7, 5]);
    server.restart("");
    assert_eq!(["own", "key"].map(|key| count_admitted(&quotas, key, 9)), [7, 5]);
    assert_eq!(
        expect_denial(&open_quotas(strict_settings(server.url()), daily_plan(5)), "own", 1).limit(),
        7
    );
}

#[test]
fn a_flushed_script_is_sent_again() {
    let (server, quotas) = start_quotas(daily_plan(5));
    try_acquire(&quotas, "key", 3).unwrap();
    server.run::<()>("SCRIPT FLUSH");
    assert_eq!(count_admitted(&quotas, "key", 9), 2);
}

#[test]
fn a_full_server_is_an_outage_until_it_takes_writes_again() {
    let (server, observer) = start_quotas(daily_plan(5));
    let quotas = open_quotas(long_timeout_settings(&server), daily_plan(5));
    try_acquire(&quotas, "key", 2).unwrap();
    server.run::<()>("CONFIG SET maxmemory 1");
    assert_eq!(count_admitted(&quotas, "key", 9), 3);
    sleep(millis(600));
    assert_eq!(quotas.outage(), Some(Outage::OutOfMemory));
    server.run::<()>("CONFIG SET maxmemory 0");
    wait_for_recovery(&quotas);
    assert_eq!(remaining(&observer, "key"), [0]);
}

#[tokio::test]
async fn a_flood_against_a_healthy_server_is_no_outage() {
    let server = Server::start();
    let settings = Settings::new(server.url()).timeout(secs(2)).remember_refusals(secs(0));
    let [one, other] = [(); 2].map(|()| open_quotas(settings.clone(), daily_plan(200)));
    assert_eq!(count_admitted_concurrently(&one, 200, 1).await, 200);
    assert_eq!((count_admitted_concurrently(&other, 50_000, 1).await, other.outage()), (0, None));
}

#[test]
fn five_hundred_customers_take_little_memory_even_in_an_outage() {
    let mut server = Server::start();
    server.kill();
    let memory = allocation_counter::measure(|| {
        let quotas = open_quotas(server.url(), daily_plan(1));
        for customer in 1..=500 {
            let own = plan(&format!("a: {customer}/s; b: {customer}/h; c: {customer}/day"));
            quotas.set_plan(customer.to_string(), own).unwrap();
            try_acquire(&quotas, customer.to_string(), 1).unwrap();
        }
    });
    assert!(memory.bytes_max < 5_000_000, "{memory:?}");
}

#[test]
fn an_outage_continues_from_every_segment_of_a_sliding_window() {
    let simulated = Simulated::start();
    let settings = Settings::new(simulated.url()).timeout(secs(30));
    let quotas = open_quotas(settings, tokens(SlidingWindow::new(Rate::per_day(20))));
    for (hour, cost) in [(0, 3), (4, 5), (8, 7)] {
        simulated.clock.set(secs(hour * 3_600));
        try_acquire(&quotas, "key", cost).unwrap();
    }
    assert_eq!(remaining(&quotas, "key"), [5]);
    during_outage(&simulated.server, &quotas, || assert_eq!(count_admitted(&quotas, "key", 20), 5));
}

#[test]
fn a_grant_from_one_outage_is_refunded_in_the_next() {
    let (server, observer) = start_quotas(window_plan(100));
    let (quotas, mut permit) =
        (open_quotas(long_timeout_settings(&server), window_plan(100)), None);
    during_outage(&server, &quotas, || permit = block_on(quotas.try_acquire("key", 30)).ok());
    during_outage(&server, &quotas, || {
        try_acquire(&quotas, "key", 5).unwrap();
        permit.unwrap().cancel();
    });
    assert_eq!(remaining(&observer, "key"), [95]);
}
