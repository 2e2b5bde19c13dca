//! Waiting for a whole plan, on paused time.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::{Ban, Denied, LeakyBucket, Permit, Plan, Quotas, Rate, Reason};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::common::{millis, policies, secs};
use crate::{plan, remaining, tokens};

fn quotas(plan: Plan) -> Quotas {
    Quotas::in_memory(plan, 1_000).unwrap()
}

type Waited = (u128, Result<Permit, Denied>);

/// Starts a wait for the key "a", which ends with how many milliseconds it took.
fn spawn(quotas: &Quotas, cost: u64, max_wait: Duration) -> JoinHandle<Waited> {
    let (quotas, start) = (quotas.clone(), Instant::now());
    tokio::spawn(async move {
        let result = quotas.acquire_within("a", cost, max_wait).await;
        (start.elapsed().as_millis(), result)
    })
}

async fn finish(
    tasks: impl IntoIterator<Item = JoinHandle<Waited>>,
) -> Vec<(u128, Option<Reason>)> {
    let ends = join_all(tasks).await.into_iter().map(Result::unwrap);
    ends.map(|(millis, result)| (millis, result.err().map(|denied| denied.reason()))).collect()
}

#[tokio::test(start_paused = true)]
async fn a_stalled_waiter_is_left_out_of_wait_estimates() {
    let quotas = quotas(plan("10/s"));
    quotas.try_acquire("a", 10).await.unwrap();
    let mut stalled = Box::pin(quotas.acquire("a", 10));
    assert!(futures_util::poll!(&mut stalled).is_pending());
    // This one passes over it, and leaves the bucket empty.
    assert_eq!(finish([spawn(&quotas, 10, secs(60))]).await[0].1, None);
    assert_eq!(finish([spawn(&quotas, 1, millis(200))]).await, [(100, None)]);
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_turn_by_the_slowest_limit() {
    let quotas = quotas(plan("fast: 100/s; slow: 10/s"));
    let tasks = [10, 8, 1, 1].map(|cost| spawn(&quotas, cost, Duration::MAX));
    assert_eq!(finish(tasks).await, [0, 800, 900, 1_000].map(|millis| (millis, None)));
}

#[tokio::test(start_paused = true)]
async fn hopeless_callers_are_refused_at_once() {
    for policy in policies(Rate::per_second(10)) {
        let quotas = quotas(plan("other: 1000/s").limit("tokens", policy));
        let ends = finish((0..500).map(|_| spawn(&quotas, 1, secs(3))).collect::<Vec<_>>()).await;
        let granted = ends.iter().filter(|(_, refusal)| refusal.is_none()).count();
        assert!((10..=40).contains(&granted), "{granted} under {policy:?}");
        assert!(ends[granted..].iter().all(|(millis, _)| *millis == 0), "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_spaces_waiters_out() {
    let quotas = quotas(tokens(LeakyBucket::new(Rate::per_second(10)).capacity(3).into()));
    let ends = finish([1; 4].map(|cost| spawn(&quotas, cost, Duration::MAX))).await;
    assert_eq!(ends, [(0, None), (100, None), (200, None), (0, Some(Reason::QueueFull))]);
}

#[tokio::test(start_paused = true)]
async fn a_late_timer_does_not_slow_a_fast_leaky_bucket() {
    let quotas = quotas(tokens(LeakyBucket::new(Rate::per_second(5_000)).into()));
    let ends =
        finish((0..1_000).map(|_| spawn(&quotas, 1, Duration::MAX)).collect::<Vec<_>>()).await;
    assert_eq!(ends[999], (200, None));
}

#[tokio::test(start_paused = true)]
async fn waiters_obey_a_block_that_comes_while_they_wait() {
    let quotas = quotas(plan("1/s"));
    let tasks = [secs(9), secs(9), secs(3)].map(|max_wait| spawn(&quotas, 1, max_wait));
    sleep(millis(500)).await;
    quotas.block("a", secs(5)).await.unwrap();
    assert_eq!(finish(tasks).await, [(0, None), (5_500, None), (3_000, Some(Reason::Blocked))]);
}

#[tokio::test(start_paused = true)]
async fn a_release_admits_the_next_waiter() {
    let quotas = quotas(Plan::new().in_flight(1));
    let first = quotas.acquire("a", 1).await.unwrap();
    let [patient, hasty] = [Duration::MAX, secs(2)].map(|max_wait| spawn(&quotas, 1, max_wait));
    sleep(secs(7)).await;
    drop(first);
    assert_eq!(finish([patient, hasty]).await, [(7_000, None), (2_000, Some(Reason::InFlight))]);
}

#[tokio::test(start_paused = true)]
async fn settling_a_new_plan_and_a_reset_each_wake_a_waiter() {
    for relief in 0..4 {
        let quotas = quotas(plan("tokens: 10/h"));
        let permit = quotas.acquire("a", 10).await.unwrap();
        let waiter = spawn(&quotas, 5, Duration::MAX);
        sleep(millis(30)).await;
        match relief {
            0 => permit.settle("tokens", 5).unwrap(),
            1 => quotas.set_plan("a", plan("tokens: 20/h")).unwrap(),
            2 => quotas.set_default_plan(plan("tokens: 20/h")).unwrap(),
            _ => quotas.reset("a").await.unwrap(),
        }
        assert_eq!(finish([waiter]).await, [(30, None)], "relief {relief}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_spends_nothing_and_leaves_no_backlog() {
    let quotas = quotas(plan("10/s"));
    quotas.acquire("a", 10).await.unwrap();
    assert!(timeout(millis(500), quotas.acquire("a", 10)).await.is_err());
    assert_eq!(remaining(&quotas, "a"), [5]);
    assert_eq!(finish([spawn(&quotas, 6, millis(100))]).await, [(100, None)]);
}

#[tokio::test(start_paused = true)]
async fn waiting_is_no_offence_but_being_refused_is() {
    let quotas = quotas(plan("tries: 1/s").ban(Ban::new("tries", secs(60))));
    assert_eq!(
        finish([1; 2].map(|cost| spawn(&quotas, cost, secs(1)))).await,
        [(0, None), (1_000, None)]
    );
    let denied = quotas.acquire_within("a", 1, millis(10)).await.unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(secs(60))));
}

#[tokio::test]
async fn a_loop_of_granted_waits_lets_other_work_run() {
    let quotas = quotas(Plan::new());
    let endless = async { while quotas.acquire("a", 1).await.is_ok() {} };
    assert!(timeout(millis(20), endless).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_forecast_counts_the_named_costs_of_those_still_waiting() {
    let quotas = quotas(plan("requests: 100/s; tokens: 10/s"));
    let wait = |cost, max_wait| quotas.acquire_within("a", [("tokens", cost)], max_wait);
    wait(10, secs(0)).await.unwrap();
    let newcomer = async {
        sleep(millis(150)).await;
        wait(1, millis(900)).await.unwrap_err().retry_after()
    };
    let (first, second, hopeless) =
        tokio::join!(biased; wait(1, secs(9)), wait(10, secs(9)), newcomer);
    assert_eq!((first.is_ok(), second.is_ok(), hopeless), (true, true, Some(millis(1_050))));
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_a_shapers_capacity_is_too_large() {
    let quotas = quotas(tokens(LeakyBucket::new(Rate::per_second(5)).into()));
    let denied = quotas.acquire("a", 6).await.unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::TooLarge, None));
}
