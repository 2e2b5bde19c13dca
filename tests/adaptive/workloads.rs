//! Short runs of the benchmark's scenarios. Goodput is relative to the backend's capacity here,
//! which thrashing puts out of reach of any limit.

use crate::simulation::gate::AdaptiveGate;
use crate::simulation::scenarios::Setup;
use crate::simulation::{Backend, Distribution, Report, Scenario, simulate};

const BACKEND: Backend = Backend {
    mean_service_time: 0.05,
    distribution: Distribution::Exponential,
    is_thrashing: true,
};
const SETUP: Setup = Setup { backend: BACKEND, worker_count: 32, warm_up: 3.0, duration: 4.0 };
const CONSTANT: Setup =
    Setup { backend: Backend { distribution: Distribution::Constant, ..BACKEND }, ..SETUP };

fn run_scenario(scenario: &Scenario) -> Report {
    simulate(scenario, AdaptiveGate::new(scenario), 1)
}

#[track_caller]
fn assert_utilization(scenario: Scenario, min_utilization: f64) {
    let report = run_scenario(&scenario);
    assert!(report.utilization >= min_utilization, "{report:?}");
}

#[test]
fn normal_load_with_health_checks_is_not_denied() {
    for backend in Backend::list_variants(0.05).filter(|backend| backend.is_thrashing) {
        let report =
            run_scenario(&Setup { backend, worker_count: 64, ..SETUP }.create_normal_load());
        assert!(report.compute_denied_share() < 0.001, "{backend:?}: {report:?}");
    }
}

#[test]
fn sustained_overload_keeps_goodput_and_latency() {
    let report = run_scenario(&Setup { warm_up: 20.0, duration: 10.0, ..SETUP }.create_overload());
    assert!(report.utilization > 0.88 && report.latency_ratio < 2.0, "{report:?}");
}

#[test]
fn denials_end_after_a_spike() {
    let scenario = Setup { duration: 0.0, ..SETUP }.create_spike_end();
    let delay = run_scenario(&scenario).last_denial_time - scenario.last_phase().start;
    assert!((-0.1..2.0).contains(&delay), "the last denial came {delay} s after the spike");
}

#[test]
fn limit_follows_changes_of_the_backend() {
    assert_utilization(CONSTANT.create_capacity_loss(), 0.88);
    assert_utilization(CONSTANT.create_capacity_return(), 0.88);
    assert_utilization(CONSTANT.create_slowdown(), 0.88);
}

#[test]
fn cold_start_finds_few_and_many_workers() {
    assert_utilization(Setup { worker_count: 4, ..CONSTANT }.create_cold_start(), 0.85);
    let wide = Setup { worker_count: 400, warm_up: 2.0, duration: 0.5, ..CONSTANT };
    assert_utilization(wide.create_overload(), 0.85);
}

#[test]
fn highest_priority_is_served_and_lowest_is_shed() {
    let scenario = SETUP.create_priorities(1.0);
    for (gate, min_share) in
        [(AdaptiveGate::new as fn(&_) -> _, 0.999), (AdaptiveGate::without_waiting, 0.95)]
    {
        let report = simulate(&scenario, gate(&scenario), 1);
        let shares: Vec<_> =
            report.streams.iter().map(|counts| counts.compute_admitted_share()).collect();
        assert!(shares[0] >= min_share && shares[1] > 0.3 && shares[2] < 0.1, "{shares:?}");
    }
}

#[test]
fn cheap_high_priority_requests_do_not_lower_the_limit() {
    assert_utilization(CONSTANT.create_priorities(0.1), 0.88);
}

#[test]
fn light_tenants_are_served_beside_a_flood() {
    let setup = Setup { warm_up: 2.0, duration: 2.0, ..SETUP };
    for flood_tenant_count in [1, 1 << 40] {
        let report = run_scenario(&setup.create_flood(flood_tenant_count));
        assert!(report.streams[0].compute_admitted_share() >= 0.99, "{report:?}");
    }
    let scenario = setup.create_flood(1);
    let report = simulate(&scenario, AdaptiveGate::without_waiting(&scenario), 1);
    assert!(report.streams[0].compute_admitted_share() >= 0.8, "{report:?}");
}

#[test]
fn slot_time_follows_weights_and_not_costs() {
    for costs in [[0.1, 1.0, 10.0], [10.0, 1.0, 0.1]] {
        let scenario = Setup { warm_up: 5.0, duration: 10.0, ..CONSTANT }.create_weights(costs);
        let report = run_scenario(&scenario);
        assert!(report.compute_weight_error(&scenario) < 0.05, "{costs:?}: {report:?}");
    }
}

#[test]
fn retries_do_not_lower_goodput() {
    assert_utilization(CONSTANT.create_retries(), 0.9);
}
