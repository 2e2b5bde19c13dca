//! Many callers against a mock of each family, with no faults.

use crate::mock::{Family, Faults, REPORTING, SILENT, STAGES};
use crate::scenario::Scenario;

/// Checks each family at a steady limit, and from 10 s after it is halved and after it is restored.
async fn check_families(families: &[Family], min_used: f64, max_denied: f64) {
    let mut failures = Vec::new();
    for &family in families {
        let log = Scenario::new(family, Faults::NONE).run_stages(&STAGES).await;
        for stage in &STAGES {
            let (used, denied) = log.compute_ratios(stage, family.burst());
            if used < min_used || denied > max_denied {
                failures.push((family, stage.start, used, denied));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}

#[tokio::test(start_paused = true)]
async fn reported_limit_is_fully_used_and_tracked() {
    check_families(&REPORTING, 0.95, 0.01).await;
}

#[tokio::test(start_paused = true)]
async fn unreported_limit_is_discovered_and_tracked() {
    check_families(&SILENT, 0.85, 0.05).await;
}
