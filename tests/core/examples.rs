//! The textbook examples.

use tidegate::{Funnel, LeakyBucket, Rate};

use crate::common::{bucket, limiter, secs};

#[test]
fn leaky_bucket_denies_the_packets_that_would_overflow() {
    let (limiter, _) = limiter(LeakyBucket::new(Rate::per_second(10)).capacity(100));
    let passed = [50, 80, 30, 50].map(|packet| limiter.try_acquire(packet).is_ok());
    assert_eq!(passed, [true, false, true, false]);
}

#[test]
fn empty_token_bucket_admits_one_of_two_each_second() {
    let (limiter, clock) = limiter(bucket(1, 10).initial(0));
    for second in 1..=3 {
        clock.set(secs(second));
        assert_eq!([(); 2].map(|()| limiter.try_acquire(1).is_ok()), [true, false]);
    }
}

#[test]
fn funnel_replies_as_redis_cell_does() {
    let (limiter, _) = limiter(Funnel::new(Rate::per_minute(30)).max_burst(15));
    assert_eq!(Funnel::reply(limiter.try_acquire(1)), [0, 16, 15, -1, 2]);
    assert_eq!(Funnel::reply(limiter.try_acquire(16)), [1, 16, 15, 2, 2]);
    assert_eq!(Funnel::reply(limiter.try_acquire(17)), [1, 16, 15, -1, 2]);
}
