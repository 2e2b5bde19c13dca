//! Several levels on a Redis server, where each stage takes a round trip.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate::http::{Limit, RateLimitLayer};
use tidegate::redis::Settings;
use tidegate::{InFlight, Plan, Quotas};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::servers::bind_listener;
use crate::{client_request, send_request};

const TIMEOUT: Duration = Duration::from_secs(60);

/// The server's process and URL.
async fn start_redis() -> (Child, String) {
    let address = bind_listener().await.1;
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--save", "", "--port", &address.port().to_string()]);
    let mut process =
        command.stdout(Stdio::null()).kill_on_drop(true).spawn().expect("redis-server is in PATH");
    while TcpStream::connect(address).await.is_err() {
        assert_eq!(process.try_wait().unwrap(), None, "redis-server has exited");
        sleep(Duration::from_millis(10)).await;
    }
    (process, format!("redis://{address}"))
}

/// A cap of one request in flight.
fn create_cap(url: &str, namespace: &str) -> Quotas {
    let plan = "1000/day".parse::<Plan>().unwrap().in_flight(1);
    Quotas::on_redis(plan, Settings::new(url).timeout(TIMEOUT), namespace).unwrap()
}

#[tokio::test]
async fn opposite_level_orders_charge_each_request_once() {
    let (_server, url) = start_redis().await;
    let [a, b] = ["a", "b"].map(|namespace| create_cap(&url, namespace));
    let layers = [(&a, &b), (&b, &a)].map(|(first, second)| {
        RateLimitLayer::new(Limit::from(first.clone()).and(second.clone()).unwrap())
            .delay_up_to(TIMEOUT)
    });
    let requests = layers.iter().cycle().take(6).map(|layer| send_request(layer, client_request()));
    let responses = join_all(requests).await;
    assert!(responses.iter().all(|response| response.status() == 200), "{responses:?}");
    for quotas in [a, b] {
        let usage = quotas.usage("192.0.2.1").await;
        assert_eq!(usage.in_flight, 0);
        assert!(usage.limits[0].remaining >= 993, "{usage:?}");
    }
}

#[tokio::test]
async fn waiter_on_redis_releases_earlier_levels() {
    let (_server, url) = start_redis().await;
    let (local, remote) = (Arc::new(InFlight::new(1).unwrap()), create_cap(&url, "remote"));
    let blocker = remote.try_acquire("192.0.2.1", 1).await.unwrap();
    let layer =
        RateLimitLayer::new(Limit::from(local.clone()).and(remote).unwrap()).delay_up_to(TIMEOUT);
    let unblock = async {
        assert_eq!(local.available(), 0, "the slot is held during the round trip");
        drop(timeout(TIMEOUT / 2, local.acquire(1)).await.unwrap().unwrap());
        drop(blocker);
    };
    let (response, ()) = tokio::join!(biased; send_request(&layer, client_request()), unblock);
    assert_eq!(response.status(), 200);
}

#[tokio::test]
async fn waiters_of_one_key_deny_no_other_key() {
    let (_server, url) = start_redis().await;
    let quotas = create_cap(&url, "waiters");
    let _blocker = quotas.try_acquire("busy", 1).await.unwrap();
    let limit = Limit::from(quotas).key_header("x-api-key".parse().unwrap());
    let layer = RateLimitLayer::new(limit).delay_up_to(TIMEOUT).max_waiters(1);
    let send = |key: &'static str| {
        let request = client_request().header("x-api-key", key);

        send_request(&layer, request)
    };
    let mut waiter = std::pin::pin!(send("busy"));
    assert!(futures_util::poll!(&mut waiter).is_pending());
    assert_eq!(send("other").await.status(), 200);
    assert_eq!(send("busy").await.status(), 503);
}
