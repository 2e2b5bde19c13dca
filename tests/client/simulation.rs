//! A seeded simulation that mixes limits, faults, outages, latencies and side effects.
//!
//! `TIDEGATE_SEEDS=500 cargo test --all-features --test client simulation` runs more seeds.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Method, Request, Response, StatusCode, Uri};
use tidegate::Denied;
use tidegate::client::{Redirected, Upstream};
use tokio::time::{Instant, sleep};

use crate::mock::{Family, Faults, Mock, REPORTING, SILENT};
use crate::{build_quotas, build_response, millis, secs};

const DEFAULT_SEED_COUNT: u64 = 12;
const CALLER_COUNT: usize = 30;

/// Throughput is measured for this long before the outage, and again from [`RECOVERY_SECONDS`] after.
const MEASURED_SECONDS: u64 = 30;
const WARM_UP_SECONDS: u64 = 10;
const RECOVERY_SECONDS: u64 = 40;

#[derive(Debug)]
struct Parameters {
    family: Family,
    rate: f64,
    has_plan: bool,
    fault_ratio: f64,
    max_one_way_millis: u64,
    outage_status: u16,
    outage_seconds: Range<u64>,
}

impl Parameters {
    fn generate(random: &mut fastrand::Rng) -> Self {
        let outage_start = WARM_UP_SECONDS + MEASURED_SECONDS;
        let families = if random.bool() { &SILENT[..] } else { &REPORTING };
        Self {
            family: *random.choice(families).unwrap(),
            rate: random.choice([20.0, 50.0]).unwrap(),
            has_plan: random.u8(..4) == 0,
            fault_ratio: random.choice([0.0, 0.005, 0.03]).unwrap(),
            max_one_way_millis: random.choice([2, 20, 150]).unwrap(),
            outage_status: random.choice([429, 503]).unwrap(),
            outage_seconds: outage_start..outage_start + random.choice([0, 3, 30, 400]).unwrap(),
        }
    }
}

struct Simulation {
    parameters: Parameters,
    mock: Mock,
    upstream: Upstream,
    start: Instant,
    random: RefCell<fastrand::Rng>,
    next_order_id: Cell<u64>,
    executed_orders: RefCell<HashSet<u64>>,
    /// The second in which the limit admitted each request.
    admitted_seconds: RefCell<Vec<u64>>,
    max_call_duration: Cell<Duration>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        fastrand::seed(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let parameters = Parameters::generate(&mut random);
        let mut mock = Mock::new(parameters.family, secs(1_800_000_000), seed);
        mock.set_rate(parameters.rate);
        mock.faults = Faults::new(parameters.fault_ratio * 0.8, &[429, 503]);
        mock.one_way_millis = 1..=parameters.max_one_way_millis;
        let upstream = match parameters.has_plan {
            true => Upstream::with(build_quotas(&format!("{}/s", parameters.rate - 1.0))),
            false => Upstream::new(),
        };
        Self {
            parameters,
            mock,
            upstream,
            start: Instant::now(),
            random: random.into(),
            next_order_id: Cell::default(),
            executed_orders: RefCell::default(),
            admitted_seconds: RefCell::default(),
            max_call_duration: Cell::default(),
        }
    }

    /// Executes an admitted POST. Some then fail, with a proxy's 503 or a redirect to a denied GET.
    async fn respond(&self, request: Request<u64>) -> Result<Response<()>, Denied> {
        if self.parameters.outage_seconds.contains(&self.start.elapsed().as_secs()) {
            sleep(millis(self.parameters.max_one_way_millis)).await;
            return build_response(self.parameters.outage_status, "");
        }
        let mut response = self.mock.respond().await.map(drop);
        if !response.status().is_success() {
            return Ok(response);
        }
        self.admitted_seconds.borrow_mut().push(self.start.elapsed().as_secs());
        if request.method() == Method::POST {
            let is_first = self.executed_orders.borrow_mut().insert(*request.body());
            assert!(is_first, "order {} was executed twice: {:?}", request.body(), self.parameters);
        }
        let random = &mut *self.random.borrow_mut();
        if random.f64() < self.parameters.fault_ratio * 0.2 {
            *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
            if random.bool() {
                *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
                response.extensions_mut().insert(Redirected(Uri::from_static("/orders")));
            }
        }
        Ok(response)
    }

    async fn run_caller(&self, end: Instant) {
        while Instant::now() < end {
            let order_id = self.next_order_id.replace(self.next_order_id.get() + 1);
            let method = if self.random.borrow_mut().bool() { Method::POST } else { Method::GET };
            let request = Request::builder().method(method).uri("https://api.test/orders");
            let (request, call_start) = (request.body(order_id).unwrap(), Instant::now());
            let result = self.upstream.send(request, |request| self.respond(request)).await;
            self.max_call_duration.update(|max| max.max(call_start.elapsed()));
            if let Err(denied) = result {
                let outage = &self.parameters.outage_seconds;
                assert!(outage.end - outage.start > 60, "{denied}: {:?}", self.parameters);
                sleep(denied.retry_after().unwrap()).await;
            }
        }
    }

    fn compute_used_ratio(&self, first_second: u64) -> f64 {
        let measured = first_second..first_second + MEASURED_SECONDS;
        let count = self.admitted_seconds.borrow().iter().filter(|s| measured.contains(s)).count();
        count as f64 / (self.parameters.rate * MEASURED_SECONDS as f64)
    }
}

#[tokio::test(start_paused = true)]
async fn simulation_keeps_throughput_bounds_time_and_repeats_no_side_effect() {
    let seed_count =
        std::env::var("TIDEGATE_SEEDS").map_or(DEFAULT_SEED_COUNT, |s| s.parse().unwrap());
    let mut failures = Vec::new();
    for seed in 0..seed_count {
        let simulation = Simulation::new(seed);
        let recovered_at = simulation.parameters.outage_seconds.end + RECOVERY_SECONDS;
        let end = simulation.start + secs(recovered_at + MEASURED_SECONDS);
        join_all((0..CALLER_COUNT).map(|_| simulation.run_caller(end))).await;

        let used =
            [WARM_UP_SECONDS, recovered_at].map(|start| simulation.compute_used_ratio(start));
        let min_used = if REPORTING.contains(&simulation.parameters.family) { 0.88 } else { 0.7 };
        let duration = simulation.max_call_duration.get();
        if used.iter().any(|used| *used < min_used) || duration > secs(150) {
            failures.push(format!(
                "seed {seed}: {used:.2?}, {duration:?}, {:?}",
                simulation.parameters
            ));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
