//! An additional charge is dated by itself and not by its admission.

use tidegate::Rate;

use crate::common::{policies, secs};
use crate::{now, plan, quotas, remaining, tokens};

#[test]
fn an_additional_charge_can_be_corrected() {
    let policies = policies(Rate::per_hour(1_000));
    for (policy, wait) in policies.into_iter().flat_map(|policy| [(policy, 0), (policy, 5_000)]) {
        let (quotas, clock) = quotas(tokens(policy));
        let permit = now(quotas.try_acquire("a", 0)).unwrap();
        clock.advance(secs(wait));
        for cost in [500, 800, 300, 400, 0] {
            permit.settle("tokens", cost).unwrap();
            assert_eq!(remaining(&quotas, "a"), [1_000 - cost], "{policy:?} after {wait} s");
        }
    }
}

#[test]
fn an_additional_charge_can_be_corrected_at_once() {
    for policy in policies(Rate::per_hour(1_000)) {
        let (quotas, clock) = quotas(tokens(policy));
        let permit = now(quotas.try_acquire("a", 100)).unwrap();
        clock.advance(secs(5_000));
        now(quotas.try_acquire("a", 50)).unwrap();
        for cost in (0..200).flat_map(|more| [700 + more, 300]) {
            permit.settle("tokens", cost).unwrap();
        }
        assert_eq!(remaining(&quotas, "a"), [750], "{policy:?}");
        permit.cancel();
        assert_eq!(remaining(&quotas, "a"), [950], "{policy:?}");
    }
}

#[test]
fn an_expired_additional_charge_refunds_no_other_request() {
    for policy in policies(Rate::per_minute(10)) {
        let (quotas, clock) = quotas(tokens(policy));
        let slow = now(quotas.try_acquire("a", 0)).unwrap();
        slow.settle("tokens", 6).unwrap();
        clock.advance(secs(70));
        now(quotas.try_acquire("a", 10)).unwrap();
        slow.cancel();
        assert_eq!(remaining(&quotas, "a"), [0], "{policy:?}");
    }
}

#[test]
fn an_additional_charge_after_a_reset_or_on_an_added_limit_can_be_corrected() {
    for policy in policies(Rate::per_hour(1_000)) {
        let (quotas, _) = quotas(tokens(policy));
        let permit = now(quotas.try_acquire("a", 100)).unwrap();
        permit.settle("tokens", 200).unwrap();
        now(quotas.reset("a")).unwrap();
        quotas.set_plan("a", plan("added: 1000/h").limit("tokens", policy)).unwrap();
        now(quotas.try_acquire("a", 50)).unwrap();
        for (cost, left) in [(500, [450, 650]), (300, [650, 850]), (0, [950, 950])] {
            for name in ["added", "tokens"] {
                permit.settle(name, cost).unwrap();
            }
            assert_eq!(remaining(&quotas, "a"), left, "{policy:?}");
        }
    }
}
