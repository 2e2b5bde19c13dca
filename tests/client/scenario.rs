//! Runs callers in a closed loop against a mock, on simulated time, so that a seed determines a run.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use tidegate::Denied;
use tidegate::client::Upstream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::mock::{Family, Faults, Log, Mock, Stage};
use crate::{build_request, secs};

pub struct Scenario {
    pub upstream: Upstream,
    pub family: Family,
    pub faults: Faults,
    pub one_way_millis: RangeInclusive<u64>,
    pub caller_count: usize,
    pub seed: u64,
}

impl Scenario {
    pub fn new(family: Family, faults: Faults) -> Self {
        let upstream = Upstream::new();
        Self { upstream, family, faults, one_way_millis: 25..=100, caller_count: 50, seed: 7 }
    }

    /// Panics if a call fails.
    pub async fn run_stages(self, stages: &[Stage]) -> Log {
        // The client's jitter comes from this thread's generator.
        fastrand::seed(self.seed);
        let mut mock = Mock::new(self.family, secs(1_800_000_000), self.seed);
        (mock.faults, mock.one_way_millis) = (self.faults, self.one_way_millis);
        let (mock, start) = (Arc::new(mock), Instant::now());
        let log = Arc::new(Mutex::new(Log::default()));
        let mut callers = JoinSet::new();
        for _ in 0..self.caller_count {
            let (upstream, mock, log) =
                (self.upstream.clone(), Arc::clone(&mock), Arc::clone(&log));
            callers.spawn(async move {
                let transport = |_| async {
                    let response = mock.respond().await;
                    let is_accepted = response.status().is_success();
                    log.lock().unwrap().record_response(start.elapsed(), is_accepted);
                    Ok::<_, Denied>(response)
                };
                loop {
                    let result = upstream.send(build_request(), transport).await;
                    if !result.as_ref().is_ok_and(|response| response.status().is_success()) {
                        return result;
                    }
                }
            });
        }
        for stage in stages {
            mock.set_rate(stage.rate);
            sleep_until(start + secs(stage.end)).await;
        }
        let failure = callers.try_join_next();
        assert!(failure.is_none(), "{:?}, {:?}: {failure:?}", self.family, self.faults);
        std::mem::take(&mut log.lock().unwrap())
    }

    /// Returns the used share of the stage's rate, and the denied share of the requests.
    pub async fn measure_stage(self, stage: Stage) -> (f64, f64) {
        let burst = self.family.burst();
        self.run_stages(std::slice::from_ref(&stage)).await.compute_ratios(&stage, burst)
    }
}
