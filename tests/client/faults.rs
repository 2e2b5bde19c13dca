//! Random errors do not lower the rate.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;
use http::Request;
use tidegate::client::Upstream;
use tokio::time::{Instant, sleep, timeout};

use crate::mock::{Family, Faults, Stage};
use crate::scenario::Scenario;
use crate::{HOST, build_quotas, build_request, build_response, millis, secs};

const MIXED_FAULTS: Faults = Faults::new(0.03, &[429, 503]);

/// 20 callers with a latency of 20 ms send 1,000 requests a second.
async fn measure_unlimited(faults: Faults) -> f64 {
    let scenario = Scenario::new(Family::Unlimited, faults);
    let scenario = Scenario { caller_count: 20, one_way_millis: 10..=10, ..scenario };
    scenario.measure_stage(Stage { rate: 1_000.0, start: 0, end: 10 }).await.0
}

#[tokio::test(start_paused = true)]
async fn random_errors_without_limit_keep_90_percent_of_throughput() {
    let baseline = measure_unlimited(Faults::NONE).await;
    assert!(baseline > 0.6, "{baseline}");
    for (ratio, statuses) in [(0.001, &[429]), (0.01, &[429]), (0.05, &[429]), (0.05, &[503])] {
        let used = measure_unlimited(Faults::new(ratio, statuses)).await;
        assert!(used >= 0.9 * baseline, "{used} of {baseline} with {ratio} of {statuses:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn plan_or_headers_outweigh_random_errors() {
    let upstream = Upstream::with(build_quotas("49/s"));
    let with_plan = Scenario { upstream, ..Scenario::new(Family::Unlimited, MIXED_FAULTS) };
    let (used, _) = with_plan.measure_stage(Stage { rate: 49.0, start: 1, end: 61 }).await;
    assert!(used >= 0.95, "{used} of the plan");
    for family in [Family::Draft10, Family::GitHub, Family::OpenAi] {
        let stage = Stage { rate: 50.0, start: 0, end: 60 };
        let (used, _) = Scenario::new(family, MIXED_FAULTS).measure_stage(stage).await;
        assert!(used >= 0.95, "{used} with {family:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn unreported_limit_is_discovered_despite_random_errors() {
    for family in [Family::SilentBucket, Family::SilentWindow] {
        for seed in 0..2 {
            let scenario = Scenario { seed, ..Scenario::new(family, MIXED_FAULTS) };
            let stage = Stage { rate: 50.0, start: 0, end: 60 };
            let (used, denied) = scenario.measure_stage(stage).await;
            assert!(used >= 0.85 && denied < 0.08, "{family:?}, seed {seed}: {used}, {denied}");
        }
    }
}

/// Runs 20 callers with a latency of 40 ms on distinct URLs, and returns the accepted requests a
/// second over the last 10 s. `select_status` receives the URL's index and the elapsed seconds.
async fn measure_throughput(seconds: u64, select_status: impl Fn(u64, u64) -> u16) -> f64 {
    fastrand::seed(1);
    let (upstream, start) = (Upstream::new(), Instant::now());
    let (next_index, accepted_count) = (Cell::new(0), Cell::new(0));
    let run_caller = async |_| {
        loop {
            let index = next_index.replace(next_index.get() + 1);
            let request = Request::get(format!("https://{HOST}/{index}")).body(()).unwrap();
            let transport = async |_| {
                sleep(millis(40)).await;
                build_response(select_status(index, start.elapsed().as_secs()), "")
            };
            let is_accepted = upstream.send(request, transport).await.unwrap().status() == 200;
            let is_measured = start.elapsed() >= secs(seconds - 10);
            accepted_count.update(|count| count + u32::from(is_accepted && is_measured));
        }
    };
    timeout(secs(seconds), join_all((0..20).map(run_caller))).await.unwrap_err();
    f64::from(accepted_count.get()) / 10.0
}

#[tokio::test(start_paused = true)]
async fn permanently_failing_urls_do_not_slow_other_urls() {
    let throughput =
        measure_throughput(15, |index, _| if index % 100 == 7 { 503 } else { 200 }).await;
    assert!(throughput >= 450.0, "{throughput} of 500");
}

#[tokio::test(start_paused = true)]
async fn rate_is_restored_when_slowing_does_not_lower_denial_ratio() {
    for (fault_percent, min_throughput) in [(5, 450.0), (10, 400.0)] {
        for seed in 0..1 {
            let random = RefCell::new(fastrand::Rng::with_seed(seed));
            let is_fault = |second| second >= 8 && random.borrow_mut().u32(..100) < fault_percent;
            let throughput =
                measure_throughput(25, |_, second| if is_fault(second) { 429 } else { 200 }).await;
            assert!(throughput >= min_throughput, "{throughput}, {fault_percent}%, seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn retries_of_one_request_are_one_piece_of_evidence() {
    let upstream = Upstream::new();
    let response = upstream.send(build_request(), async |_| build_response(429, "")).await;
    assert_eq!(response.unwrap().status(), 429);
    let status = upstream.status(HOST);
    assert_eq!((status.rate, status.is_circuit_open), (Some(20.0), false));
}

#[tokio::test(start_paused = true)]
async fn disabled_rate_discovery_paces_nothing() {
    let (upstream, start) = (Upstream::new().rate_discovery(false).retries(0), Instant::now());
    for status in [200, 429, 200] {
        let send =
            |_| upstream.send(build_request(), move |_| async move { build_response(status, "") });
        assert!(join_all((0..100).map(send)).await.iter().all(Result::is_ok));
    }
    assert_eq!((start.elapsed(), upstream.status(HOST).rate), (secs(0), None));
}
