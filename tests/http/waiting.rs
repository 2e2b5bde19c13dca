//! Requests that are delayed until they fit.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{Request, Response};
use futures_util::future::join_all;
use tidegate::http::{Limit, RateLimitLayer};
use tidegate::{Ban, InFlight, Keyed, Limiter, Plan, Quotas, Rate, Sharded, TokenBucket};
use tokio::time::{Instant, sleep, timeout};
use tower::buffer::Buffer;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::settling::send_slow_request;
use crate::{client_request, request_from, send_request};

const EACH_SECOND: TokenBucket = TokenBucket::new(Rate::per_second(1));
const MINUTE: Duration = Duration::from_secs(60);

fn create_keyed_limit() -> Limit<IpAddr> {
    Keyed::<IpAddr>::new(EACH_SECOND, 100_000).unwrap().into()
}

fn create_quotas() -> Quotas {
    Quotas::in_memory(Plan::new().limit("second", EACH_SECOND), 10).unwrap()
}

#[tokio::test(start_paused = true)]
async fn delay_admits_within_max_wait_and_denies_the_rest() {
    let limits: [Limit; 4] = [
        create_keyed_limit().erase(),
        create_keyed_limit().and(Limiter::new(EACH_SECOND).unwrap()).unwrap(),
        Sharded::new(EACH_SECOND).unwrap().into(),
        Limit::from(create_quotas()).erase(),
    ];
    for (index, limit) in limits.into_iter().enumerate() {
        let layer = RateLimitLayer::new(limit).delay_up_to(Duration::from_millis(2_500));
        let start = Instant::now();
        let timed = async |_| {
            (
                send_request(&layer, client_request()).await.status().as_u16(),
                start.elapsed().as_secs(),
            )
        };
        let mut results = join_all((0..5).map(timed)).await;
        results.sort_unstable();
        assert_eq!(results, [(200, 0), (200, 1), (200, 2), (429, 0), (429, 0)], "limit {index}");
    }
}

/// `inner` has capacity for one request.
async fn assert_waiter_does_not_block_others<S>(inner: S)
where
    S: Service<Request<()>, Response = Response<()>, Error: std::fmt::Debug + Send, Future: Send>,
    S: Clone + Send + 'static,
{
    let call_service = |service: &tidegate::http::RateLimit<S>, peer| {
        tokio::spawn(service.clone().oneshot(request_from(peer).body(()).unwrap()))
    };
    let service =
        RateLimitLayer::new(create_keyed_limit()).delay_up_to(MINUTE).layer(inner.clone());
    let waiting: Vec<_> = (0..5).map(|_| call_service(&service, "192.0.2.1")).collect();
    sleep(Duration::from_millis(10)).await;
    let start = Instant::now();
    assert_eq!(call_service(&service, "192.0.2.2").await.unwrap().unwrap().status(), 200);
    assert_eq!(start.elapsed(), Duration::ZERO);
    for response in join_all(waiting).await {
        assert_eq!(response.unwrap().unwrap().status(), 200);
    }

    let mut denied = RateLimitLayer::new(create_keyed_limit().cost(|_| 2)).layer(inner);
    let response = denied.ready().await.unwrap().call(client_request().body(()).unwrap());
    assert_eq!(response.await.unwrap().status(), 429);
    assert!(timeout(MINUTE, call_service(&service, "192.0.2.3")).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn waiting_or_denied_request_holds_no_inner_capacity() {
    let inner = service_fn(async |_: Request<()>| Ok::<_, Infallible>(Response::new(())));
    assert_waiter_does_not_block_others(ConcurrencyLimit::new(inner, 1)).await;
    assert_waiter_does_not_block_others(Buffer::new(inner, 1)).await;
}

#[tokio::test(start_paused = true)]
async fn the_number_waiting_is_bounded_over_all_clients() {
    let by_default = RateLimitLayer::new(create_keyed_limit()).delay_up_to(MINUTE);
    let two = RateLimitLayer::new(create_keyed_limit()).delay_up_to(MINUTE).max_waiters(2);
    for (layer, max_waiters) in [(by_default, 10_000u32), (two, 2)] {
        // The second round shows that the waiter slots were released.
        for _ in 0..2 {
            let twice = |number: u32| {
                let (layer, peer) = (layer.clone(), IpAddr::from(number.to_be_bytes()).to_string());
                tokio::spawn(async move {
                    assert_eq!(send_request(&layer, request_from(&peer)).await.status(), 200);
                    let response = send_request(&layer, request_from(&peer)).await;
                    let retry_after = response.headers().get("retry-after");
                    assert_eq!(
                        retry_after.is_some_and(|wait| wait == "1"),
                        response.status() == 503
                    );
                    response.status()
                })
            };
            let statuses = join_all((0..max_waiters + 3).map(twice)).await;
            let count =
                |code| statuses.iter().filter(|found| *found.as_ref().unwrap() == code).count();
            assert_eq!((count(200), count(503)), (max_waiters as usize, 3));
            sleep(MINUTE).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn disconnect_while_waiting_spends_nothing() {
    let daily = Arc::new(Limiter::new(TokenBucket::new(Rate::per_day(10))).unwrap());
    let limit = Limit::from(daily.clone()).and(create_quotas()).unwrap();
    let layer = RateLimitLayer::new(limit).delay_up_to(MINUTE);
    assert_eq!(send_request(&layer, client_request()).await.status(), 200);
    assert!(
        timeout(Duration::from_millis(500), send_request(&layer, client_request())).await.is_err()
    );
    assert_eq!(daily.available(), 9);
}

/// A cap of one request in flight.
fn create_cap(is_quotas: bool) -> Limit {
    if is_quotas {
        let plan = "1000000/s".parse::<Plan>().unwrap().in_flight(1);
        Limit::from(Quotas::in_memory(plan, 10).unwrap()).erase()
    } else {
        InFlight::new(1).unwrap().into()
    }
}

fn create_delay_layer(first: &Limit, second: &Limit) -> RateLimitLayer {
    RateLimitLayer::new(first.clone().and(second.clone()).unwrap()).delay_up_to(MINUTE)
}

#[tokio::test(start_paused = true)]
async fn waiter_holds_nothing_on_other_levels() {
    let rates = || [create_keyed_limit().erase(), Limit::from(create_quotas()).erase()];
    let create_limits = || rates().into_iter().chain([true, false].map(create_cap));
    for (free_index, busy_index) in (0..4).flat_map(|free| (0..4).map(move |busy| (free, busy))) {
        let [free, busy] =
            [free_index, busy_index].map(|index| create_limits().nth(index).unwrap());
        let blocker = send_slow_request(RateLimitLayer::new(busy.clone()), 1, 200);
        let started_at = Instant::now();
        let waiter = async {
            let status =
                send_request(&create_delay_layer(&free, &busy), client_request()).await.status();
            (status.as_u16(), started_at.elapsed().as_secs())
        };
        let other = async {
            sleep(Duration::from_millis(1)).await;
            send_request(&RateLimitLayer::new(free.clone()), client_request()).await.status()
        };
        let (_, waiter, other) = tokio::join!(biased; blocker, waiter, other);
        assert_eq!(
            (waiter, other.as_u16()),
            ((200, 1), 200),
            "free {free_index}, busy {busy_index}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn opposite_level_orders_neither_deadlock_nor_livelock() {
    const REQUEST_COUNT: usize = 20;
    for kinds in [[true, true], [true, false], [false, false]] {
        let [a, b] = kinds.map(create_cap);
        let layers = [create_delay_layer(&a, &b), create_delay_layer(&b, &a)];
        let started_at = Instant::now();
        // Both caps are full at first, so requests queue on each.
        let blockers = [a, b].map(RateLimitLayer::new);
        let requests = blockers.into_iter().chain(layers.into_iter().cycle().take(REQUEST_COUNT));
        let statuses =
            join_all(requests.map(|layer| tokio::spawn(send_slow_request(layer, 1, 200)))).await;
        assert!(statuses.into_iter().all(|status| status.unwrap() == 200), "{kinds:?}");
        assert_eq!(started_at.elapsed().as_secs(), REQUEST_COUNT as u64 + 1, "{kinds:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_later_level_starts_no_ban() {
    let plan = Plan::new().limit("second", EACH_SECOND).ban(Ban::new("second", 60 * MINUTE));
    let with_ban = Limit::from(Quotas::in_memory(plan, 10).unwrap()).erase();
    let layer = create_delay_layer(&create_cap(false), &with_ban);
    let responses = join_all((0..5).map(|_| send_request(&layer, client_request()))).await;
    assert!(responses.iter().all(|response| response.status() == 200), "{responses:?}");
}

#[tokio::test(start_paused = true)]
async fn observe_only_and_delay_both_apply_in_either_order() {
    let (create_layer, max_wait) =
        (|| RateLimitLayer::new(create_keyed_limit()), Duration::from_millis(1_500));
    for layer in [
        create_layer().observe_only().delay_up_to(max_wait),
        create_layer().delay_up_to(max_wait).observe_only(),
    ] {
        let started_at = Instant::now();
        let send_timed = async |_| {
            let response = send_request(&layer, client_request()).await;
            assert!(response.status() == 200 && response.headers().is_empty());
            format!("{} after {} s", response.body(), started_at.elapsed().as_secs())
        };
        let results = join_all((0..3).map(send_timed)).await;
        assert_eq!(results, ["inner after 0 s", "inner after 1 s", "denied after 0 s"]);
    }
}
