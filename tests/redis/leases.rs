//! Leases neither waste tokens nor exceed the limit.

use std::cell::Cell;
use std::thread::sleep;

use futures_util::future::join_all;
use tidegate::{Ban, Permit, Plan, Quotas, Rate, Reason, TokenBucket};

use crate::block_on;
use crate::common::{millis, secs};
use crate::server::{Server, wait_until};
use crate::simulated::Simulated;
use crate::support::{
    count_admitted, daily_plan, expect_denial, open_quotas, remaining, start_quotas,
    strict_settings, tokens, window_plan,
};

fn open_leasing(server: &Server, plan: Plan) -> Quotas {
    open_quotas(strict_settings(server.url()).leases(1_000, millis(100)), plan)
}

#[tokio::test]
async fn cancellations_waste_none_of_the_quota() {
    // A bucket's refunds lose what it has leaked, which is less than a token here.
    for (plan, min_count) in [(window_plan(20_000), 20_000), (daily_plan(20_000), 19_999)] {
        let server = Server::start();
        let (quotas, kept_count) = (open_leasing(&server, plan), Cell::new(0));
        let run_task = async |_| {
            for index in 1.. {
                match quotas.try_acquire("key", 1).await {
                    Ok(permit) if index % 10 == 0 => permit.cancel(),
                    Ok(_) => kept_count.update(|count| count + 1),
                    Err(_) => break,
                }
            }
        };
        join_all((0..32).map(run_task)).await;
        assert!((min_count..=20_000).contains(&kept_count.get()), "{kept_count:?}");
        assert!(server.script_calls() < 10_000, "{}", server.script_calls());
    }
}

#[test]
fn unspent_tokens_are_refunded_on_expiry_flush_and_drop() {
    let (server, observer) = start_quotas(window_plan(20_000));
    let (quotas, mut spent) = (open_leasing(&server, window_plan(20_000)), 0);
    for burst_size in [20, 200, 75] {
        spent += count_admitted(&quotas, "key", burst_size) as u64;
        wait_until(|| remaining(&observer, "key") == [20_000 - spent]);
    }
    let settings = strict_settings(server.url()).leases(1_000, secs(3_600));
    let quotas = open_quotas(settings, window_plan(20_000));
    let mut spend_with_lease = || {
        wait_until(|| {
            spent += count_admitted(&quotas, "key", 101) as u64;
            remaining(&observer, "key")[0] < 20_000 - spent
        });
        spent
    };
    let spent = spend_with_lease();
    block_on(quotas.flush()).unwrap();
    assert_eq!(remaining(&observer, "key"), [20_000 - spent]);
    let spent = spend_with_lease();
    drop(quotas);
    assert_eq!(remaining(&observer, "key"), [20_000 - spent]);
}

/// Requests `cost` until the server counts more than was requested. Returns all permits, of which
/// the last has fetched a lease.
fn acquire_until_leased(quotas: &Quotas, observer: &Quotas, cost: u64) -> Vec<Permit> {
    let mut permits = Vec::new();
    loop {
        let before = remaining(observer, "key")[0];
        permits.push(block_on(quotas.try_acquire("key", cost)).unwrap());
        if remaining(observer, "key")[0] < before - cost {
            return permits;
        }
    }
}

#[test]
fn unspent_tokens_are_refunded_to_a_bucket_before_the_lease_ends() {
    let simulated = Simulated::start();
    let observer = simulated.reset_and_open(daily_plan(1_000));
    let settings = strict_settings(simulated.url()).leases(100, secs(600));
    let quotas = open_quotas(settings, daily_plan(1_000));
    let permits = acquire_until_leased(&quotas, &observer, 10);
    permits.into_iter().for_each(Permit::cancel);
    block_on(quotas.flush()).unwrap();
    // The lease has held back one lifetime's refill, which is less than a token.
    simulated.clock.set(secs(601));
    assert_eq!(remaining(&observer, "key"), [1_000]);
}

#[test]
fn no_refund_lets_leased_tokens_refill_before_they_are_spent() {
    let (simulated, plan) = (Simulated::start(), tokens(TokenBucket::new(Rate::per_hour(1_000))));
    // The cancellations come at the start of the lease or at its end, and are of the request that
    // fetched it or of every request.
    for (cancel_at, cancelled_count) in [(0, 1), (0, 99), (599, 1), (599, 99)] {
        let plain = simulated.reset_and_open(plan.clone());
        let leasing =
            open_quotas(strict_settings(simulated.url()).leases(200, secs(600)), plan.clone());
        let permits = acquire_until_leased(&leasing, &plain, 20);
        simulated.clock.set(secs(cancel_at));
        permits.into_iter().rev().take(cancelled_count).for_each(Permit::cancel);
        // This sends the refunds, and unlike a flush keeps the lease.
        block_on(leasing.usage("key"));
        simulated.clock.set(secs(599));
        let rest = remaining(&plain, "key")[0];
        block_on(plain.try_acquire("key", rest)).unwrap();
        let leased = count_admitted(&leasing, "key", 200) as u64;
        assert!(leased > 0 && rest + leased <= 1_000, "{rest} + {leased}");
    }
}

#[test]
fn a_ban_or_a_block_ends_the_lease_of_its_own_instance() {
    let plan = window_plan(1_000).ban(Ban::new("tokens", secs(600)));
    for is_ban in [true, false] {
        let (server, observer) = start_quotas(plan.clone());
        let quotas =
            open_quotas(strict_settings(server.url()).leases(100, secs(600)), plan.clone());
        let spent = 10 * acquire_until_leased(&quotas, &observer, 10).len() as u64;
        if is_ban {
            assert_eq!(expect_denial(&quotas, "key", 1_000).reason(), Reason::Blocked);
        } else {
            block_on(quotas.block("key", secs(600))).unwrap();
        }
        assert_eq!(count_admitted(&quotas, "key", 30), 0);
        sleep(millis(10));
        assert_eq!(block_on(observer.usage("key")).limits[0].remaining, 1_000 - spent);
    }
}

#[test]
fn a_refund_after_the_lease_does_not_remove_its_spent_tokens() {
    let (simulated, plan) = (Simulated::start(), tokens(TokenBucket::new(Rate::per_hour(1_000))));
    let observer = simulated.reset_and_open(plan.clone());
    let leasing = open_quotas(strict_settings(simulated.url()).leases(200, secs(600)), plan);
    let fetching_permit = acquire_until_leased(&leasing, &observer, 10).pop().unwrap();
    simulated.clock.set(secs(599));
    assert_eq!(count_admitted(&leasing, "key", 10), 10);
    simulated.clock.set(secs(601));
    fetching_permit.cancel();
    assert_eq!(remaining(&leasing, "key"), [990]);
}
