//! A bad setting is named, along with its limit.

use std::time::Duration;

use tidegate::{
    AnyPolicy, Funnel, LeakyBucket, Limiter, ManualClock, Rate, Sharded, SlidingWindow, TokenBucket,
};

use crate::common::{bucket, policies};

#[track_caller]
fn assert_rejected(policy: impl Into<AnyPolicy>, expected: &str) -> String {
    let message = Limiter::with_clock(policy.into(), ManualClock::new()).unwrap_err().to_string();
    assert!(message.starts_with(expected), "{message}");
    message
}

#[test]
fn out_of_range_rate_is_rejected_by_every_policy() {
    let cases = [
        (Rate::new(1, Duration::ZERO), "the period in nanoseconds is 0, but must be at least 1"),
        (Rate::new(1, Duration::MAX), "the period in nanoseconds is 18446744073709551615999999999"),
        (
            Rate::per_second(20_000_000_001),
            "the amount is 20000000001, but must be at most 20000000000",
        ),
    ];
    for (rate, expected) in cases {
        for policy in policies(rate) {
            assert_rejected(policy, expected);
        }
    }
}

#[test]
fn each_policy_names_its_own_setting() {
    let rate = Rate::per_second(10);
    assert_rejected(bucket(10, 0), "burst is 0, but must be at least 1");
    assert_rejected(bucket(10, 5).initial(6), "initial is 6, but must be at most 5");
    assert_rejected(LeakyBucket::new(rate).capacity(0), "capacity is 0, but must be at least 1");
    assert_rejected(Funnel::new(rate).capacity(u64::MAX), "capacity is 18446744073709551615, but");
    assert_rejected(SlidingWindow::new(rate).segments(0), "segments is 0, but must be at least 1");
    assert_rejected(
        SlidingWindow::new(rate).segments(1_025),
        "segments is 1025, but must be at most 1024",
    );
    assert!(Sharded::new(bucket(10, 0)).is_err());
}

#[test]
fn largest_burst_that_a_message_names_is_accepted() {
    let policy = TokenBucket::new(Rate::per_day(1));
    let prefix = "burst is 10000000000, but must be at most ";
    let message = assert_rejected(policy.burst(10_000_000_000), prefix);
    let largest: u64 = message[prefix.len()..].split(' ').next().unwrap().parse().unwrap();
    assert_eq!(Limiter::new(policy.burst(largest)).unwrap().take_up_to(u64::MAX), largest);
    assert_rejected(policy.burst(largest + 1), "burst is");
}

#[test]
fn burst_is_rejected_instead_of_losing_resolution() {
    // In whole tokens it would fit, but this rate is promised thousandths.
    assert_rejected(bucket(1_000_000, 10u64.pow(17)), "burst is");
}
