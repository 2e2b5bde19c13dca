//! Answers without the server: cached denials and leases.

use std::thread::sleep;
use std::time::Duration;

use tidegate::{Rate, TokenBucket};

use crate::block_on;
use crate::common::{YEAR, millis, policies, race, secs};
use crate::server::{Server, wait_until};
use crate::simulated::Simulated;
use crate::support::{
    charge, count_admitted, daily_plan, expect_denial, open_quotas, remaining, strict_settings,
    tokens, try_acquire,
};

const HOUR: Duration = secs(3_600);

#[test]
fn a_denial_is_repeated_locally_for_the_same_key_and_cost() {
    let server = Server::start();
    let quotas = open_quotas(strict_settings(server.url()).remember_refusals(HOUR), daily_plan(3));
    try_acquire(&quotas, "key", 2).unwrap();
    let first = expect_denial(&quotas, "key", 2);
    sleep(millis(20));
    for _ in 0..100 {
        let again = expect_denial(&quotas, "key", 2);
        let sooner = first.retry_after().unwrap() - again.retry_after().unwrap();
        assert!((millis(15)..secs(60)).contains(&sooner));
        assert_eq!((again.remaining(), again.limit_name()), (1, Some("tokens")));
    }
    assert_eq!(server.script_calls(), 2);
    try_acquire(&quotas, "key", 1).unwrap();
    try_acquire(&quotas, "other", 2).unwrap();
}

#[test]
fn a_denial_ends_on_a_local_change_or_at_its_ttl() {
    let server = Server::start();
    let quotas = open_quotas(strict_settings(server.url()).remember_refusals(HOUR), daily_plan(1));
    let permit = block_on(quotas.try_acquire("key", 1)).unwrap();
    assert_eq!(count_admitted(&quotas, "key", 3), 0);
    permit.cancel();
    assert_eq!(count_admitted(&quotas, "key", 3), 1);
    block_on(quotas.reset("key")).unwrap();
    assert_eq!(count_admitted(&quotas, "key", 3), 1);
    quotas.set_default_plan(daily_plan(2)).unwrap();
    assert_eq!(count_admitted(&quotas, "key", 3), 1);
    quotas.set_plan("key", daily_plan(3)).unwrap();
    assert_eq!(count_admitted(&quotas, "key", 3), 1);

    let other =
        open_quotas(strict_settings(server.url()).remember_refusals(millis(50)), daily_plan(1));
    assert_eq!(count_admitted(&other, "key", 2), 0);
    block_on(quotas.reset("key")).unwrap();
    sleep(millis(60));
    assert_eq!(count_admitted(&other, "key", 4), 3);
}

#[test]
fn leases_save_calls_and_processes_still_share_exactly_the_limit() {
    for policy in policies(Rate::new(10_000, 5 * YEAR)) {
        let server = Server::start();
        let settings = strict_settings(server.url()).leases(500, HOUR).remember_refusals(HOUR);
        let total = race(3, |_| {
            count_admitted(&open_quotas(settings.clone(), tokens(policy)), "key", 11_000) as u64
        });
        // A bucket holds back what it refills in one lifetime, here under a token.
        assert!((9_999..=10_000).contains(&total), "{total}: {policy:?}");
        assert!(server.script_calls() < 500, "{}", server.script_calls());
    }
}

#[test]
fn a_quiet_key_is_not_leased_and_a_lease_runs_out() {
    let server = Server::start();
    let quotas =
        open_quotas(strict_settings(server.url()).leases(100, millis(50)), daily_plan(50_000));
    let mut spent = count_admitted(&quotas, "key", 7) as u64;
    assert_eq!(remaining(&quotas, "key"), [50_000 - 7]);
    wait_until(|| {
        spent += count_admitted(&quotas, "key", 101) as u64;
        remaining(&quotas, "key")[0] < 50_000 - spent
    });
    sleep(millis(50));
    let other = open_quotas(strict_settings(server.url()), daily_plan(50_000));
    block_on(other.block("key", HOUR)).unwrap();
    assert_eq!(count_admitted(&quotas, "key", 1), 0);
}

/// A process leases, the server's clock runs to the lease's last moment, and then everything
/// that can be had is spent at once.
#[test]
fn a_lease_spent_late_never_adds_to_a_full_burst() {
    let (simulated, plan) = (Simulated::start(), tokens(TokenBucket::new(Rate::per_hour(1_000))));
    let plain = simulated.reset_and_open(plan.clone());
    let leasing = open_quotas(strict_settings(simulated.url()).leases(100, secs(600)), plan);
    assert_eq!(count_admitted(&leasing, "key", 100), 100);
    simulated.clock.set(secs(599));
    let (rest, leased) =
        (count_admitted(&plain, "key", 1_100), count_admitted(&leasing, "key", 100));
    assert!(leased > 0 && rest + leased <= 1_000, "{rest} + {leased}");
}

#[test]
fn a_lease_ends_with_its_window_or_segment() {
    let simulated = Simulated::start();
    let [.., fixed, sliding] = policies(Rate::per_hour(1_000));
    for (policy, boundary) in [(fixed, HOUR), (sliding, HOUR / 16)] {
        let plain = simulated.reset_and_open(tokens(policy));
        let leasing =
            open_quotas(strict_settings(simulated.url()).leases(100, secs(600)), tokens(policy));
        simulated.clock.set(boundary - millis(20));
        count_admitted(&leasing, "key", 100);
        charge(&plain, "key", 1_000);
        block_on(plain.flush()).unwrap();
        sleep(millis(20));
        assert_eq!(count_admitted(&leasing, "key", 100), 0, "{policy:?}");
    }
}
