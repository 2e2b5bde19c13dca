//! Settling at the ends of a limit's range and across plans, and unusual waiters.

use fastrand::Rng;
use tidegate::{Permit, Plan, Quotas, Rate};

use crate::common::{millis, policies, secs};
use crate::{SEED_STEP, now, quotas, remaining, tokens};

#[test]
fn a_saturated_count_refunds_no_other_request() {
    for policy in policies(Rate::per_hour(10)) {
        let (quotas, _) = quotas(tokens(policy));
        let permit = now(quotas.try_acquire("a", 1)).unwrap();
        now(quotas.try_acquire("a", 9)).unwrap();
        permit.settle("tokens", u64::MAX).unwrap();
        assert_eq!(remaining(&quotas, "a"), [0], "{policy:?}");
        permit.settle("tokens", 1).unwrap();
        assert_eq!(remaining(&quotas, "a"), [0], "{policy:?}");
    }
}

#[test]
fn a_debt_that_was_counted_in_full_can_be_refunded() {
    for policy in policies(Rate::per_hour(10)) {
        let (quotas, _) = quotas(tokens(policy));
        let permit = now(quotas.try_acquire("a", 1)).unwrap();
        permit.settle("tokens", 100).unwrap();
        permit.settle("tokens", 3).unwrap();
        assert_eq!(remaining(&quotas, "a"), [7], "{policy:?}");
    }
}

#[test]
fn a_charge_that_saturates_the_next_plan_refunds_no_other_request() {
    const HUGE: u64 = 1 << 40;
    for new in policies(Rate::per_second(10)) {
        let (quotas, _) = quotas(tokens(policies(Rate::per_day(2 * HUGE))[3]));
        let permit = now(quotas.try_acquire("a", HUGE)).unwrap();
        now(quotas.try_acquire("a", 10)).unwrap();
        quotas.set_plan("a", tokens(new)).unwrap();
        permit.cancel();
        assert_eq!(remaining(&quotas, "a"), [0], "{new:?}");
    }
}

#[test]
fn expired_segments_allow_no_refund_in_the_next_plan() {
    let [bucket, .., sliding] = policies(Rate::per_minute(10));
    let (quotas, clock) = quotas(tokens(sliding));
    now(quotas.try_acquire("a", 8)).unwrap();
    clock.set(secs(55));
    let slow = now(quotas.try_acquire("a", 2)).unwrap();
    clock.set(secs(70));
    quotas.set_plan("a", tokens(bucket)).unwrap();
    clock.set(secs(85));
    now(quotas.try_acquire("a", 10)).unwrap();
    slow.cancel();
    assert_eq!(remaining(&quotas, "a"), [0]);
}

#[test]
fn a_refund_under_one_plan_is_not_repeated_under_the_next() {
    let [old, new] = [100, 200].map(|amount| policies(Rate::per_second(amount))[0]);
    let (quotas, clock) = quotas(tokens(old));
    let slow = now(quotas.try_acquire("a", 100)).unwrap();
    slow.settle("tokens", 50).unwrap();
    clock.advance(millis(500));
    now(quotas.try_acquire("a", 100)).unwrap();
    quotas.set_plan("a", tokens(new)).unwrap();
    slow.cancel();
    assert_eq!(remaining(&quotas, "a"), [100]);
}

/// On Redis a key moves to a new default plan at its next request.
fn change_default_plan(quotas: &Quotas, key: &str, plan: Plan) {
    quotas.set_default_plan(plan).unwrap();
    // A key that is in debt is refused, and moves all the same.
    let _ = now(quotas.try_acquire(key, 0));
}

#[test]
fn going_back_to_a_default_plan_keeps_what_was_spent_in_between() {
    let policies = policies(Rate::per_second(100));
    for (first, second) in policies.into_iter().flat_map(|a| policies.map(|b| (a, b))) {
        let (quotas, clock) = quotas(tokens(first));
        now(quotas.try_acquire("a", 100)).unwrap();
        change_default_plan(&quotas, "a", tokens(second));
        clock.advance(secs(2));
        now(quotas.try_acquire("a", 90)).unwrap();
        change_default_plan(&quotas, "a", tokens(first));
        assert_eq!(remaining(&quotas, "a"), [10], "{first:?} and {second:?}");
    }
}

#[test]
fn settling_across_plans_never_leaves_more_than_the_real_costs_would() {
    settle_across_plans(|quotas, key, plan| quotas.set_plan(key, plan).unwrap());
}

#[test]
fn settling_across_default_plans_never_leaves_more_than_the_real_costs_would() {
    settle_across_plans(change_default_plan);
}

/// A second key makes the same requests at their final costs.
fn settle_across_plans(change_plan: fn(&Quotas, &str, Plan)) {
    for seed in (0..1_500).step_by(SEED_STEP) {
        let rng = &mut Rng::with_seed(seed);
        let plan = |rng: &mut Rng| {
            tokens(policies(Rate::per_second(rng.choice([100, 150]).unwrap()))[rng.usize(..5)])
        };
        let (quotas, clock) = quotas(plan(rng));
        let mut open = Vec::<(Permit, u64)>::new();
        for step in 0..24 {
            clock.advance(millis(rng.u64(..300)));
            if step % 8 == 7 {
                let plan = plan(rng);
                for key in ["settled", "real"] {
                    change_plan(&quotas, key, plan.clone());
                }
            } else if rng.u8(..5) == 0 && !open.is_empty() {
                let (permit, real) = &open[rng.usize(..open.len())];
                permit.settle("tokens", real + rng.u64(..400)).unwrap();
            } else if rng.u8(..3) == 0 && !open.is_empty() {
                let (permit, real) = open.swap_remove(rng.usize(..open.len()));
                permit.settle("tokens", real).unwrap();
            } else if let cost = rng.u64(1..60)
                && let Ok(permit) = now(quotas.try_acquire("settled", cost))
            {
                let real = if rng.bool() { cost } else { rng.u64(..cost) };
                now(quotas.try_acquire("real", 0)).unwrap().settle("tokens", real).unwrap();
                open.push((permit, real));
            }
            let [settled, real] = ["settled", "real"].map(|key| remaining(&quotas, key)[0]);
            // Each change of plan rounds.
            assert!(settled <= real + 1, "seed {seed}, step {step}: {settled} > {real}");
        }
    }
}

#[cfg(feature = "tokio")]
mod on_tokio {
    use std::pin::pin;
    use std::sync::{Arc, mpsc};
    use std::task::{Context, Wake, Waker};

    use futures_util::poll;
    use tidegate::{Plan, Quotas};
    use tokio::time::{sleep, timeout};

    use crate::common::secs;
    use crate::now;

    #[tokio::test(start_paused = true)]
    async fn a_waiter_that_stalls_twice_delays_nobody() {
        let quotas = Quotas::in_memory(Plan::new().in_flight(1), 10).unwrap();
        let held = quotas.acquire("a", 1).await.unwrap();
        let mut stalled = pin!(quotas.acquire("a", 1));
        assert!(poll!(&mut stalled).is_pending());
        let next = tokio::spawn({
            let quotas = quotas.clone();
            async move { quotas.acquire("a", 1).await.is_ok() }
        });
        drop(held);
        let held = quotas.try_acquire("a", 1).await.unwrap();
        sleep(secs(5)).await;
        assert!(poll!(&mut stalled).is_pending(), "it is first again");
        drop(held);
        assert!(timeout(secs(5), next).await.expect("the in-flight slot is free").unwrap());
    }

    /// As on an executor that runs a task inside its waker.
    struct ChangesPlan(Quotas);

    impl Wake for ChangesPlan {
        fn wake(self: Arc<Self>) {
            self.0.clear_plan("other");
        }
    }

    #[test]
    fn a_change_of_plan_holds_no_lock_while_it_wakes() {
        let (done, is_done) = mpsc::channel();
        std::thread::spawn(move || {
            let quotas = Quotas::in_memory(Plan::new().in_flight(1), 10).unwrap();
            let _held = now(quotas.try_acquire("a", 1)).unwrap();
            let waker = Waker::from(Arc::new(ChangesPlan(quotas.clone())));
            let mut waiter = pin!(quotas.acquire("a", 1));
            assert!(waiter.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            quotas.set_default_plan(Plan::new().in_flight(2)).unwrap();
            quotas.set_plan("a", Plan::new().in_flight(3)).unwrap();
            done.send(now(waiter).is_ok()).unwrap();
        });
        assert_eq!(is_done.recv_timeout(secs(10)), Ok(true));
    }
}
