//! Several processes, and many callers, on one server.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tidegate::{Ban, Reason};

use crate::block_on;
use crate::common::{race, secs};
use crate::server::wait_until;
use crate::simulated::Simulated;
use crate::support::{
    count_admitted_concurrently, daily_plan, expect_denial, open_quotas, plan, remaining,
    start_quotas, strict_settings, try_acquire,
};

#[test]
fn several_processes_together_admit_exactly_the_limit() {
    let (server, _) = start_quotas(daily_plan(1));
    assert_eq!(
        race(4, |_| block_on(count_admitted_concurrently(
            &open_quotas(strict_settings(server.url()), daily_plan(150)),
            500,
            5
        )) as u64),
        750
    );
}

#[tokio::test]
async fn concurrent_requests_share_calls_and_each_gets_its_own_response() {
    let (server, quotas) = start_quotas(daily_plan(1_000));
    for key in (0..300u64).step_by(3) {
        quotas.set_plan(key.to_string(), daily_plan(2_000 + key)).unwrap();
    }
    for round in 1..=2 {
        let send_request =
            async |key: u64| quotas.try_acquire(key.to_string(), key).await.unwrap().remaining();
        let expected =
            (0..300).map(|key| if key % 3 == 0 { 2_000 + key } else { 1_000 } - round * key);
        assert_eq!(join_all((0..300).map(send_request)).await, Vec::from_iter(expected));
    }
    assert!(server.script_calls() < 150, "{}", server.script_calls());
}

#[tokio::test]
async fn callers_who_leave_or_are_not_polled_block_no_request_and_keep_no_in_flight_slot() {
    let (_server, quotas) = start_quotas(daily_plan(1_000).in_flight(100));
    quotas.try_acquire("key", 1).await.unwrap();
    quotas.flush().await.unwrap();
    {
        let mut stalled = pin!(join_all((0..20).map(|_| quotas.try_acquire("key", 1))));
        assert!((&mut stalled).now_or_never().is_none());
        assert_eq!(count_admitted_concurrently(&quotas, 10, 10).await, 10);
    }
    assert_eq!(quotas.usage("key").await.in_flight, 0);
}

#[test]
fn a_keys_own_plan_is_shared_until_one_clears_it() {
    let (server, one) = start_quotas(daily_plan(5));
    let other = open_quotas(strict_settings(server.url()), daily_plan(6));
    try_acquire(&other, "key", 2).unwrap();
    let own = daily_plan(50).limit("extra", crate::common::bucket(0, 9)).in_flight(3);
    one.set_plan("key", own.clone()).unwrap();
    block_on(one.flush()).unwrap();
    block_on(other.try_acquire("key", [("extra", 4)])).unwrap();
    assert_eq!((other.plan("key"), remaining(&one, "key")), (own, vec![47, 5]));
    other.clear_plan("key");
    assert_eq!((remaining(&other, "key"), remaining(&one, "key")), (vec![3], vec![2]));
    assert_eq!(one.plan("key"), daily_plan(5));
}

#[test]
fn blocks_bans_and_settlements_reach_other_processes() {
    let plan = daily_plan(10).ban(Ban::new("tokens", secs(600)));
    let (server, one) = start_quotas(plan.clone());
    let other = open_quotas(strict_settings(server.url()), plan);
    block_on(one.block("blocked", secs(600))).unwrap();
    try_acquire(&one, "banned", 9).unwrap();
    expect_denial(&one, "banned", 2);
    assert_eq!(
        ["blocked", "banned"].map(|key| expect_denial(&other, key, 1).reason()),
        [Reason::Blocked; 2]
    );
    block_on(one.try_acquire("key", 8)).unwrap().settle("tokens", 3).unwrap();
    drop(one);
    wait_until(|| remaining(&other, "key") == [7]);
}

#[test]
fn a_crashed_process_in_flight_request_ends_after_thirty_seconds_and_a_live_ones_is_renewed() {
    let (simulated, plan) = (Simulated::start(), plan("100/s").in_flight(2));
    let live = simulated.reset_and_open(plan.clone());
    let other = simulated.join(plan.clone());
    let _held = block_on(live.try_acquire("key", 1)).unwrap();
    // To the server, a process that can no longer log in has crashed.
    simulated.server.run::<()>("ACL SETUSER crashing on >secret ~* +@all");
    let crashing =
        open_quotas(strict_settings(simulated.url().replace("//", "//crashing:secret@")), plan);
    let _lost = block_on(crashing.try_acquire("key", 1)).unwrap();
    simulated.server.run::<()>("ACL DELUSER crashing");
    simulated.clock.set(secs(29));
    assert_eq!(expect_denial(&other, "key", 1).reason(), Reason::InFlight);
    let calls = simulated.server.script_calls();
    wait_until(|| simulated.server.script_calls() > calls);
    simulated.clock.set(secs(30));
    assert_eq!(block_on(other.usage("key")).in_flight, 1);
}
