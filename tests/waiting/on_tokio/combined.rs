//! Waiting for several limits.

use std::sync::Arc;

use fastrand::Rng;
use tidegate::{AnyPolicy, Combined, FixedWindow, Keyed, LeakyBucket, Limiter, Rate};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::{Waiting, finish, queue, shared, start};
use crate::common::model::assert_never_over;
use crate::common::{bucket, millis, policies, secs};

type Pair = Arc<[Limiter<AnyPolicy>; 2]>;

fn pair(first: impl Into<AnyPolicy>, second: impl Into<AnyPolicy>) -> Pair {
    Arc::new([first.into(), second.into()].map(|policy| Limiter::new(policy).unwrap()))
}

async fn queue_on_both(pair: &Pair, cost: u64) -> Waiting {
    let wait = |pair: Pair| async move {
        Combined::new(pair.each_ref().map(|limit| limit.claim(cost))).acquire().await
    };
    start(pair, wait).await
}

#[tokio::test(start_paused = true)]
async fn callers_wait_in_order_for_whichever_limit_is_tighter() {
    let (limits, mut tasks) =
        (pair(bucket(10, 1), FixedWindow::new(Rate::per_second(3))), Vec::new());
    for cost in [1, 1, 1, 1, 0, 1, 1, 1] {
        tasks.push(queue_on_both(&limits, cost).await);
    }
    assert_eq!(finish(tasks).await, [0, 100, 200, 1_000, 0, 1_100, 1_200, 2_000].map(Some));
}

#[tokio::test(start_paused = true)]
async fn abandoned_wait_spends_neither_limit() {
    for policy in policies(Rate::per_minute(10)) {
        for max_wait in [millis(500), secs(2)] {
            let limits = pair(bucket(1, 1).initial(0), policy);
            limits[1].charge(9);
            let both = Combined::new([limits[0].claim(1), limits[1].claim(1)]);
            // The first limit is free after a second, but by then the other is not.
            let competitor = async {
                sleep(millis(100)).await;
                limits[1].charge(1)
            };
            let (outcome, ()) = tokio::join!(timeout(max_wait, both.acquire()), competitor);
            assert!(!matches!(outcome, Ok(Ok(_))));
            sleep(millis(500)).await;
            limits[1].refund(10);
            assert_eq!([limits[0].available(), limits[1].available()], [1, 10], "{policy:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn wait_that_is_too_long_names_its_limit_at_once() {
    let (limits, since) =
        (pair(bucket(1, 1).initial(0), FixedWindow::new(Rate::per_hour(1))), Instant::now());
    limits[1].charge(1);
    let both = Combined::new([limits[0].claim(1), limits[1].claim(1)]);
    let denied = both.acquire_within(secs(5)).await.unwrap_err();
    assert_eq!((denied.index(), denied.retry_after()), (1, Some(secs(3_600))));
    assert!(since.elapsed().is_zero());
}

#[tokio::test(start_paused = true)]
async fn everyone_who_can_be_served_in_time_is() {
    let (limits, mut tasks) = (pair(bucket(1, 1), bucket(9, 9)), Vec::new());
    for _ in 0..4 {
        let wait = |pair: Pair| async move {
            Combined::new([pair[0].claim(1), pair[1].claim(1)]).acquire_within(millis(2_500)).await
        };
        tasks.push(start(&limits, wait).await);
    }
    assert_eq!(finish(tasks).await, [Some(0), Some(1_000), Some(2_000), None]);
}

#[tokio::test(start_paused = true)]
async fn user_who_waits_holds_nothing_of_the_global_limit() {
    let users = Keyed::<u64>::new(bucket(1, 1), 10).unwrap();
    users.charge(&0, 60);
    let (limits, mut tasks) = (Arc::new((users, Limiter::new(bucket(10, 1)).unwrap())), Vec::new());
    for user in 0..3 {
        let wait = |limits: Arc<(Keyed<u64>, Limiter)>| async move {
            Combined::new([limits.1.claim(1), limits.0.claim(&user, 1)]).acquire().await
        };
        tasks.push(start(&limits, wait).await);
    }
    assert_eq!(finish(tasks).await, [60_000, 0, 100].map(Some));
}

#[tokio::test(start_paused = true)]
async fn callers_with_timeouts_in_either_order_keep_both_limits_and_the_rate() {
    for (tight, loose) in policies(Rate::per_second(40))
        .into_iter()
        .flat_map(|tight| policies(Rate::per_second(90)).map(|loose| (tight, loose)))
    {
        let (limits, end, mut callers) =
            (pair(tight, loose), Instant::now() + secs(5), JoinSet::new());
        for (seed, limits) in (0..20).zip(std::iter::repeat(limits)) {
            callers.spawn(async move {
                let (mut rng, mut grants) = (Rng::with_seed(seed), Vec::new());
                while Instant::now() < end {
                    let mut claims = [limits[0].claim(1), limits[1].claim(1)];
                    rng.shuffle(&mut claims);
                    match timeout(millis(rng.u64(1..400)), Combined::new(claims).acquire()).await {
                        Ok(Ok(_)) => grants.push((limits[0].now().as_nanos(), 1)),
                        _ => sleep(millis(1)).await,
                    }
                }
                grants
            });
        }
        let grants = callers.join_all().await.concat();
        assert_never_over(tight, &grants);
        assert_never_over(loose, &grants);
        assert!(grants.len() >= 190, "{} under {tight:?} and {loose:?}", grants.len());
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_that_keep_both_limits_exhausted_do_not_starve_it() {
    let mut policies = policies(Rate::per_second(10));
    policies[1] = LeakyBucket::new(Rate::per_second(10)).capacity(50).into();
    for (first, second) in policies.into_iter().flat_map(|one| policies.map(|other| (one, other))) {
        let (limits, mut competitors) = (pair(first, second), JoinSet::new());
        let third_limiter = Arc::new(Limiter::new(bucket(1_000, 1_000)).unwrap());
        for competitor in 0..4 {
            let (limits, third_limiter) = (Arc::clone(&limits), Arc::clone(&third_limiter));
            competitors.spawn(async move {
                // Half of them wait on the third limiter too, and so arrive from another queue.
                let claims = [limits[competitor % 2].claim(3), third_limiter.claim(1)];
                while Combined::new(&claims[..1 + competitor / 2]).acquire().await.is_ok() {}
            });
        }
        sleep(millis(3_050)).await;
        let both = Combined::new([limits[0].claim(8), limits[1].claim(8)]);
        let outcome = timeout(secs(20), both.acquire()).await;
        std::assert_matches!(outcome, Ok(Ok(_)), "under {first:?} and {second:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn callers_holding_positions_never_deadlock() {
    let limits = Arc::new([(); 3].map(|()| Limiter::new(bucket(10, 5)).unwrap()));
    let mut callers = JoinSet::new();
    for names in [&[0, 1][..], &[1, 2], &[2, 0], &[2, 1, 0], &[0], &[1], &[2]] {
        let limits = Arc::clone(&limits);
        callers.spawn(async move {
            for _ in 0..30 {
                let claims = Vec::from_iter(names.iter().map(|name| limits[*name].claim(4)));
                Combined::new(claims).acquire().await.unwrap();
            }
        });
    }
    // One at a time, they would take 84 s.
    assert_eq!(timeout(secs(84), callers.join_all()).await.unwrap().len(), 7);
}

#[tokio::test(start_paused = true)]
async fn claims_that_fit_do_not_overtake_a_waiter_on_any_of_their_limits() {
    for others in [1, 5] {
        let window = shared(FixedWindow::new(Rate::per_second(10)));
        let large = Vec::from_iter((0..others).map(|_| Limiter::new(bucket(9, 9)).unwrap()));
        window.charge(8);
        let (first, since) = (queue(&window, 5).await, Instant::now());
        let claims = large.iter().map(|limiter| limiter.claim(1)).chain([window.claim(1)]);
        Combined::new(Vec::from_iter(claims)).acquire().await.unwrap();
        assert_eq!((since.elapsed(), finish([first]).await), (secs(1), vec![Some(1_000)]));
    }
}

#[tokio::test(start_paused = true)]
async fn wait_that_others_with_the_same_claims_make_too_long_is_denied_at_once() {
    let limits = pair(bucket(9, 9), bucket(1, 1).initial(0));
    let (first, since) = (queue_on_both(&limits, 1).await, Instant::now());
    let both = Combined::new([limits[0].claim(1), limits[1].claim(1)]);
    let denied = both.acquire_within(millis(1_500)).await.unwrap_err();
    assert_eq!((denied.index(), denied.retry_after()), (1, Some(secs(2))));
    assert!(since.elapsed().is_zero());
    assert_eq!(finish([first]).await, [Some(1_000)]);
}

#[tokio::test(start_paused = true)]
async fn callers_from_other_queues_leave_tokens_for_held_position() {
    let (limits, mut competitors) = (pair(bucket(10, 10), bucket(10, 10)), JoinSet::new());
    for competitor in 0..2 {
        let (limits, own) = (Arc::clone(&limits), Limiter::new(bucket(10, 1)).unwrap());
        // Each takes a token as soon as there is one, at the end of a wait for its own limit.
        competitors.spawn(async move {
            while Combined::new([own.claim(1), limits[competitor].claim(1)]).acquire().await.is_ok()
            {
            }
        });
    }
    limits.iter().for_each(|limit| limit.charge(10));
    sleep(millis(1_050)).await;
    let both = Combined::new([limits[0].claim(10), limits[1].claim(10)]);
    timeout(secs(20), both.acquire()).await.unwrap().unwrap();
}
