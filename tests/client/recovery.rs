//! How a discovered rate recovers from faults and changes of the limit.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use futures_util::future::join_all;
use tidegate::client::Upstream;
use tokio::time::{Instant, sleep, timeout};

use crate::mock::{Family, Mock};
use crate::{HOST, build_request, build_response, millis, secs, send_attempt};

/// Keeps `clients` busy against one upstream of 50 a second that sends no headers. `fault` is given
/// the second, and may return a status instead. Returns each client's accepted requests a second
/// during `measured`.
async fn measure_rates(
    clients: usize,
    measured: Range<u64>,
    fault: impl Fn(u64, &Mock) -> Option<u16>,
) -> Vec<f64> {
    fastrand::seed(1);
    let (mock, start) = (Mock::new(Family::SilentBucket, secs(0), 7), Instant::now());
    let clients: Vec<_> = (0..clients).map(|_| (Upstream::new(), Cell::new(0))).collect();
    let transport = async |accepted: &Cell<u32>| {
        if let Some(status) = fault(start.elapsed().as_secs(), &mock) {
            sleep(millis(100)).await;
            return build_response(status, "");
        }
        let status = mock.respond().await.status();
        let is_counted = status.is_success() && measured.contains(&start.elapsed().as_secs());
        accepted.set(accepted.get() + u32::from(is_counted));
        build_response(status.as_u16(), "")
    };
    let caller = async |(upstream, accepted): &(Upstream, Cell<u32>)| {
        while upstream.send(build_request(), |_| transport(accepted)).await.is_ok() {}
    };
    let callers = clients.iter().cycle().take(25 * clients.len()).map(caller);
    timeout(secs(measured.end), join_all(callers)).await.expect_err("no caller fails");
    let duration = (measured.end - measured.start) as f64;
    clients.iter().map(|(_, accepted)| f64::from(accepted.get()) / duration).collect()
}

#[tokio::test(start_paused = true)]
async fn rate_recovers_within_ten_seconds_of_outage() {
    for (status, end) in [(503, 23), (503, 35), (429, 35)] {
        let outage = |second, _: &_| (20..end).contains(&second).then_some(status);
        let rate = measure_rates(1, end + 10..end + 15, outage).await[0];
        assert!(rate > 45.0, "{rate} after {status} until {end}");
    }
}

#[tokio::test(start_paused = true)]
async fn single_early_denial_does_not_set_rate() {
    let requests = Cell::new(0);
    let single_denial = |_, _: &_| (requests.replace(requests.get() + 1) == 15).then_some(429);
    let rate = measure_rates(1, 3..8, single_denial).await[0];
    assert!(rate > 42.0, "{rate}");
}

#[tokio::test(start_paused = true)]
async fn random_faults_do_not_lower_discovered_rate() {
    let random = RefCell::new(fastrand::Rng::with_seed(3));
    let random_fault = |_, _: &_| (random.borrow_mut().u32(..100) == 0).then_some(503);
    let rate = measure_rates(1, 10..60, random_fault).await[0];
    assert!(rate > 45.0, "{rate}");
}

#[tokio::test(start_paused = true)]
async fn neither_of_two_clients_starves_when_the_limit_is_halved_and_restored() {
    let halve = |second, mock: &Mock| {
        mock.set_rate(if (20..40).contains(&second) { 25.0 } else { 50.0 });
        None
    };
    let rates = measure_rates(2, 50..70, halve).await;
    assert!(rates.iter().all(|rate| *rate > 10.0) && rates[0] + rates[1] > 45.0, "{rates:?}");
}

#[tokio::test(start_paused = true)]
async fn rate_stays_near_actual_send_rate() {
    let (upstream, start) = (Upstream::new(), Instant::now());
    while start.elapsed() < secs(60) {
        join_all((0..15).map(|_| send_attempt(&upstream, millis(300), 200, ""))).await;
    }
    assert!(upstream.status(HOST).rate < Some(300.0), "{:?}", upstream.status(HOST));
}

#[tokio::test(start_paused = true)]
async fn idle_period_does_not_raise_discovered_rate() {
    let (mock, upstream) = (Mock::new(Family::SilentBucket, secs(0), 7), Upstream::new());
    let send = || {
        upstream.send(build_request(), async |_| {
            build_response(mock.respond().await.status().into(), "")
        })
    };
    let caller = async |_| while send().await.is_ok() {};
    timeout(secs(30), join_all((0..25).map(caller))).await.expect_err("no caller fails");
    for _ in 0..2_000 {
        sleep(millis(500)).await;
        send().await.unwrap();
    }
    let rate = upstream.status(HOST).rate.unwrap();
    assert!((35.0..65.0).contains(&rate), "{rate}");
}
