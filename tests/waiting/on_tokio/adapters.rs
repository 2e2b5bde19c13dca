//! Throttled `AsyncRead`, `AsyncWrite` and `Stream`.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tidegate::{Changeable, FixedWindow, LeakyBucket, Limiter, Rate, Throttled, TokenBucket};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, duplex, repeat, sink};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::shared;
use crate::common::{bucket, millis, policies, secs};
use crate::io::payload;

#[track_caller]
fn assert_took(since: Instant, min_duration: Duration, max_duration: Duration) {
    assert!(
        (min_duration..=max_duration).contains(&since.elapsed()),
        "{:?} for {max_duration:?}",
        since.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn short_and_pending_transfers_arrive_whole_and_at_the_rate() {
    for policy in policies(Rate::per_second(1_000)) {
        for pipe_size in [13, 100_000] {
            let ((near, far), data, since) = (duplex(pipe_size), payload(6_000), Instant::now());
            let mut received = vec![0; data.len()];
            let (mut output, mut input) = (shared(policy).throttle(near), far);
            tokio::try_join!(output.write_all(&data), input.read_exact(&mut received)).unwrap();
            assert_eq!(received, data);
            assert_took(since, secs(5), secs(6));

            let (mut echoed, since) = (vec![0; data.len()], Instant::now());
            let mut near = shared(policy).throttle(output.into_inner());
            tokio::try_join!(input.write_all(&data), near.read_exact(&mut echoed)).unwrap();
            assert_eq!(echoed, data);
            assert_took(since, secs(5), secs(6));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn stalled_pipe_is_charged_only_for_what_it_took() {
    for policy in policies(Rate::per_day(100_000)) {
        let (limiter, (near, _far)) = (shared(policy), duplex(1));
        let mut stalled = limiter.throttle(near);
        assert!(timeout(millis(10), stalled.write_all(&[0; 900])).await.is_err());
        assert!(timeout(millis(10), stalled.read(&mut [0; 900])).await.is_err());
        drop(stalled);
        assert_eq!(limiter.available(), 99_999, "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn cancelled_read_loses_no_bytes() {
    let (data, mut received) = (payload(300), Vec::<u8>::new());
    let mut input = shared(bucket(1_000, 100).initial(0)).throttle(&data[..]);
    for size in [64, 3, 1].into_iter().cycle() {
        let buffer = &mut [0; 64][..size];
        match timeout(millis(2), input.read(buffer)).await.map(Result::unwrap) {
            Ok(0) => break,
            Ok(read) => received.extend(&buffer[..read]),
            Err(_) => {}
        }
    }
    assert_eq!(received, data);
}

#[tokio::test(start_paused = true)]
async fn adapters_share_one_limit_evenly() {
    let rate = Rate::per_second(10_000);
    for policy in [TokenBucket::new(rate).initial(0).into(), policies(rate)[1]] {
        let (limiter, since, mut copies) = (shared(policy), Instant::now(), JoinSet::new());
        for _ in 0..10 {
            let mut output = limiter.throttle(sink());
            copies.spawn(async move {
                output.write_all(&[0; 5_000]).await.unwrap();
                assert_took(since, millis(4_800), secs(5));
            });
        }
        assert_eq!(copies.join_all().await.len(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn copy_is_within_a_percent_of_its_rate_despite_coarse_timers() {
    for bytes in [10_000, 1_000_000, 1_500_000_000] {
        let (rate, length) =
            (Rate::per_second(bytes), millis(if bytes > 1_000_000 { 200 } else { 3_000 }));
        for policy in [
            TokenBucket::new(rate).initial(0).into(),
            tidegate::AnyPolicy::from(LeakyBucket::new(rate)),
        ] {
            let (mut input, since) =
                (repeat(0).take(bytes * length.as_millis() as u64 / 1_000), Instant::now());
            copy(&mut input, &mut shared(policy).throttle(sink())).await.unwrap();
            assert_took(since, length * 99 / 100, length * 101 / 100);
        }
    }
}

async fn arrivals(items: impl Stream<Item = u64>) -> Vec<(u64, u128)> {
    let since = Instant::now();
    items.map(|item| (item, since.elapsed().as_millis())).collect().await
}

#[tokio::test(start_paused = true)]
async fn stream_charges_each_item_of_any_size() {
    let items =
        shared(bucket(10, 10)).throttle_stream(stream::iter([10, 0, 5, 35, 1]), |cost| *cost);
    assert_eq!(items.size_hint(), (5, Some(5)));
    assert_eq!(arrivals(items).await, [(10, 0), (0, 0), (5, 500), (35, 4_000), (1, 4_100)]);
}

#[tokio::test(start_paused = true)]
async fn stream_dropped_while_it_waits_spends_nothing() {
    let limiter = shared(bucket(10, 10).initial(0));
    let items = limiter.throttle_stream(stream::iter([10]), |cost| *cost);
    assert!(timeout(millis(500), items.count()).await.is_err());
    assert_eq!(limiter.available(), 5);
}

#[tokio::test(start_paused = true)]
async fn stream_waits_on_exhausted_limit_until_policy_changes() {
    let limiter = shared(Changeable(bucket(0, 1)));
    let items = limiter.throttle_stream(stream::iter(0..3), |_| 1);
    let reopen = async {
        sleep(millis(4_500)).await;
        limiter.set_policy(bucket(1, 1)).unwrap();
    };
    assert_eq!(tokio::join!(arrivals(items), reopen).0, [(0, 0), (1, 5_500), (2, 6_500)]);
}

#[tokio::test(start_paused = true)]
async fn reader_distinguishes_eof_from_exhausted_quota() {
    let (quota, data, mut read) = (shared(bucket(0, 1_000)), payload(2_000), Vec::new());
    let mut input = quota.throttle(&data[..]);
    assert_eq!(input.read_to_end(&mut read).await.unwrap_err().kind(), ErrorKind::QuotaExceeded);
    assert_eq!(read.len(), 1_000);
    quota.reset();
    input.read_to_end(&mut read).await.unwrap();
    assert_eq!((read, quota.available()), (data, 0));
}

/// Writes to every output concurrently for `duration`, and returns each one's byte count.
async fn write_for(
    duration: Duration,
    outputs: impl IntoIterator<Item: AsyncWrite + Unpin + Send + 'static>,
) -> Vec<usize> {
    let deadline = Instant::now() + duration;
    let tasks = outputs.into_iter().map(|mut output| {
        tokio::spawn(async move {
            let (buffer, mut total) = (vec![0; 65_536], 0);
            while let Ok(written) = timeout_at(deadline, output.write(&buffer)).await {
                total += written.unwrap();
            }
            total
        })
    });
    futures_util::future::try_join_all(tasks).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn repeated_policy_changes_keep_the_rate() {
    for index in 0..5 {
        let policy = |second: u64| policies(Rate::per_second(1_000_000 + second % 2))[index];
        let limiter = shared(Changeable(policy(0)));
        limiter.charge(1_000_000);
        let change_policy = async {
            for second in 1..10 {
                sleep(secs(1)).await;
                limiter.set_policy(policy(second)).unwrap();
            }
        };
        let outputs = (0..200).map(|_| limiter.throttle(sink()));
        let (totals, ()) = tokio::join!(write_for(millis(10_999), outputs), change_policy);
        let total: usize = totals.iter().sum();
        assert!((9_000_000..=11_000_000).contains(&total), "{total} for {:?}", policy(0));
        assert!(totals.iter().all(|total| *total >= 30_000), "{totals:?} for {:?}", policy(0));
    }
}

#[tokio::test(start_paused = true)]
async fn adapters_share_a_window_evenly_and_use_its_remainder() {
    // A chunk is 400 bytes, which does not divide the limit.
    let limiter = shared(FixedWindow::new(Rate::new(1_000, millis(25))));
    limiter.charge(1_000);
    let totals = write_for(millis(2_510), (0..4).map(|_| limiter.throttle(sink()))).await;
    assert_eq!(totals.iter().sum::<usize>(), 100_000);
    assert!(totals.iter().all(|total| total.abs_diff(25_000) <= 1_000), "{totals:?}");
}

#[tokio::test(start_paused = true)]
async fn nested_adapters_share_the_outer_limit() {
    let overall = shared(bucket(1_000_000, 20_000).initial(0));
    let users = Vec::from_iter((0..10).map(|_| shared(bucket(200_000, 16_000))));
    // Each user has two connections.
    let outputs = users.iter().chain(&users).map(|user| overall.throttle(user.throttle(sink())));
    let totals = write_for(secs(10), outputs).await;
    assert!(totals.iter().all(|total| total.abs_diff(500_000) <= 25_000), "{totals:?}");
}

#[tokio::test(start_paused = true)]
async fn saturated_inner_limit_starves_no_nested_adapter() {
    let (overall, user) = (shared(bucket(1_000_000, 20_000)), shared(bucket(20_000, 2_000)));
    let nested = (0..4).map(|_| overall.throttle(user.throttle(sink())));
    let direct = (0..10).map(|_| overall.throttle(sink()));
    let (nested, direct) = tokio::join!(write_for(secs(20), nested), write_for(secs(20), direct));
    let total: usize = nested.iter().chain(&direct).sum();
    // An equal share is 100,000. A connection is skipped in the inner queue while it waits in the
    // outer one, so the shares differ.
    assert!(nested.iter().all(|total| *total >= 25_000), "{nested:?}");
    assert!(total >= 19_000_000, "{total}");
}

#[tokio::test(start_paused = true)]
async fn abandoned_adapters_are_skipped() {
    let limiter = shared(bucket(1_000, 1_000).initial(0));
    let mut abandoned = Vec::from_iter((0..5).map(|_| limiter.throttle(sink())));
    for output in &mut abandoned {
        assert!(output.write(&[0; 100]).now_or_never().is_none());
    }
    let (mut output, since) = (limiter.throttle(sink()), Instant::now());
    output.write_all(&[0; 10]).await.unwrap();
    assert_took(since, millis(10), millis(80));
    // The abandoned adapters have spent nothing.
    output.write_all(&[0; 990]).await.unwrap();
    assert_took(since, secs(1), secs(1));
    abandoned[0].write_all(&[0; 100]).await.unwrap();
    assert_took(since, millis(1_100), millis(1_100));
}

#[tokio::test(start_paused = true)]
async fn adapter_does_not_overtake_a_waiter_and_ignores_max_waiters() {
    let limiter = Arc::new(Limiter::new(bucket(100, 100).initial(0)).unwrap().max_waiters(2));
    let (waiters, since) = (super::queue_all(&limiter, &[50, 50]).await, Instant::now());
    limiter.throttle(sink()).write_all(&[0]).await.unwrap();
    assert_eq!(since.elapsed(), millis(1_010));
    assert_eq!(super::finish(waiters).await, [Some(500), Some(1_000)]);
}

#[tokio::test(start_paused = true)]
async fn idle_async_readers_receive_exactly_a_quota_that_never_refills() {
    let (quota, mut readers) = (shared(bucket(0, 1_000)), JoinSet::new());
    for _ in 0..8 {
        let (near, mut far) = duplex(4_096);
        let mut input = quota.throttle(near);
        readers.spawn(async move {
            let mut received = Vec::new();
            let send = async move {
                sleep(secs(1)).await;
                far.write_all(&[0; 300]).await.unwrap();
            };
            let _ = tokio::join!(input.read_to_end(&mut received), send);
            received.len()
        });
    }
    assert_eq!(readers.join_all().await.iter().sum::<usize>(), 1_000);
}

const _: fn() = || {
    fn assert_auto_traits<T: Send + Sync + Unpin>() {}
    assert_auto_traits::<Throttled<Vec<u8>>>();
};
