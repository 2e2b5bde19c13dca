//! Agreement with the verdicts of two other implementations.

use tidegate::{AnyPolicy, Changeable, Policy};

use crate::common::vectors::{Step, scenarios};
use crate::common::{keyed, limiter};

fn replay(policy: impl Policy + std::fmt::Debug, steps: &[Step]) {
    let ((single, single_clock), (table, table_clock)) = (limiter(policy), keyed(policy, 4));
    for step in steps {
        single_clock.set(step.at);
        table_clock.set(step.at);
        let outcome = single.try_acquire(step.cost);
        assert_eq!(outcome.is_ok(), step.allowed, "{policy:?} {step:?}");
        assert_eq!(table.try_acquire(&7, step.cost), outcome, "{policy:?} {step:?}");
    }
}

#[test]
fn every_verdict_matches() {
    let scenarios = scenarios();
    assert_eq!(scenarios.iter().map(|scenario| scenario.steps.len()).sum::<usize>(), 5 * 60 * 80);
    for scenario in scenarios {
        let steps = &scenario.steps;
        replay(scenario.policy, steps);
        replay(Changeable(scenario.policy), steps);
        match scenario.policy {
            AnyPolicy::TokenBucket(policy) => replay(policy, steps),
            AnyPolicy::LeakyBucket(policy) => replay(policy, steps),
            AnyPolicy::Funnel(policy) => replay(policy, steps),
            AnyPolicy::FixedWindow(policy) => replay(policy, steps),
            AnyPolicy::SlidingWindow(policy) => replay(policy, steps),
            other => panic!("no vectors were recorded for {other:?}"),
        }
    }
}
