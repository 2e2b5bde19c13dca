//! What must hold for any text. The fuzzer and the seeded tests in tests/config.rs share it.

use tidegate::{AnyPolicy, FixedWindow, Limiter, ManualClock, Rate, SlidingWindow, TokenBucket};

/// Returns whether the text is a rate.
pub fn check_rate(text: &str) -> bool {
    let rate = match text.parse::<Rate>() {
        Ok(rate) => rate,
        Err(error) => {
            assert!(error.to_string().len() < 4_000, "an error repeats little of its input");
            return false;
        }
    };
    let printed = rate.to_string();
    assert_eq!(printed.parse(), Ok(rate), "{text:?}");

    let written: f64 = printed.split('/').next().unwrap().parse().unwrap();
    let burst = AnyPolicy::from(TokenBucket::new(rate)).limit() as f64;
    assert!((written..=written + 1.0).contains(&burst), "{text:?} has a burst of {burst}");

    starts_full(TokenBucket::new(rate).into());
    for window in [FixedWindow::new(rate).into(), SlidingWindow::new(rate).into()] {
        assert!(!(starts_full(window) && printed.contains('.')), "{text:?} made a window");
    }
    true
}

/// Returns whether the text is a policy in JSON.
pub fn check_policy(text: &str) -> bool {
    let Ok(policy) = serde_json::from_str::<AnyPolicy>(text) else { return false };
    let printed = serde_json::to_string(&policy).unwrap();
    assert_eq!(serde_json::from_str(&printed).ok(), Some(policy), "{text:?}");
    if let Ok(limiter) = Limiter::with_clock(policy, ManualClock::new()) {
        assert!(limiter.take_up_to(u64::MAX) <= policy.limit(), "{text:?}");
    }
    true
}

/// Returns whether the policy is within range.
fn starts_full(policy: AnyPolicy) -> bool {
    let Ok(limiter) = Limiter::with_clock(policy, ManualClock::new()) else { return false };
    assert_eq!(limiter.take_up_to(u64::MAX), policy.limit(), "{policy:?}");
    true
}
