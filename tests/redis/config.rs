use std::time::Duration;

use tidegate::redis::Settings;
use tidegate::{Ban, FixedWindow, Plan, Quotas, Rate, SlidingWindow};

use crate::common::{YEAR, bucket, policies, secs};
use crate::server::Server;
use crate::support::{
    charge, daily_plan, expect_denial, open_quotas, strict_settings, tokens, try_acquire,
};

#[test]
fn bad_settings_are_named_and_no_password_is_shown() {
    let check = |plan: Plan, settings: Settings, part: &str| {
        let shown = format!("{settings:?}");
        let message = Quotas::on_redis(plan, settings, "").unwrap_err().to_string();
        assert!(message.contains(part) && !(shown + &message).contains("hunter2"), "{message}");
    };
    let defaults = || Settings::new("redis://:hunter2@127.0.0.1:1").credentials("a", "hunter2");
    check(daily_plan(1_000_000), defaults(), "burst is 1000000, but must be at most 52124");
    let uneven = FixedWindow::new(Rate::new(1, Duration::from_nanos(1_000_500)));
    check(tokens(uneven), defaults(), r#""tokens": the period in nanoseconds is 1000500, but"#);
    let long = SlidingWindow::new(Rate::new(1, YEAR)).segments(1_024);
    check(tokens(long), defaults(), "the period in nanoseconds is 31557600000000000, but");
    for (settings, part) in [
        (defaults().timeout(Duration::ZERO), "the timeout in nanoseconds is 0"),
        (defaults().timeout(Duration::MAX), "the timeout"),
        (defaults().remember_refusals(Duration::MAX), "remember_refusals"),
        (defaults().leases(10, Duration::ZERO), "the lease lifetime"),
        (defaults().max_keys(0), "max_keys is 0"),
        (defaults().prefix("{a}"), "hash slot"),
        (Settings::new("http://:hunter2@host"), "not of the form"),
        (Settings::new("redis://:hunter2/#@host"), "percent-encode"),
        (Settings::new("redis://user:232#hunter2@host"), "percent-encode"),
        (Settings::new("redis://user:232?hunter2@host"), "percent-encode"),
        (defaults().slot_groups(0), "slot_groups is 0"),
        (defaults().slot_groups(1_025), "slot_groups is 1025"),
        (Settings::cluster([""; 0]), "empty"),
    ] {
        check(daily_plan(1), settings, part);
    }
    assert!(
        !format!("{:?}", open_quotas(defaults().max_keys(usize::MAX), daily_plan(1)))
            .contains("hunter2")
    );
}

#[test]
fn any_policy_is_either_denied_or_admits_its_limit_on_another_process() {
    let server = Server::start();
    let settings = strict_settings(server.url()).leases(u64::MAX, secs(1));
    let [setter, other] = [(); 2].map(|()| open_quotas(settings.clone(), daily_plan(1)));
    let mut random = fastrand::Rng::with_seed(1);
    let mut random_size = || random.u64(..) >> random.u32(0..64);
    let mut accepted = 0;
    for round in 0..300 {
        let rate = Rate::new(random_size(), Duration::from_micros(random_size()));
        let odd = bucket(random_size(), random_size()).into();
        let ban = Ban::new("tokens", Duration::from_nanos(random_size().max(1)))
            .doubling_up_to(Duration::MAX);
        for (number, policy) in policies(rate).into_iter().chain([odd]).enumerate() {
            let (key, plan) = (format!("{round} {number}"), tokens(policy).ban(ban.clone()));
            if Quotas::on_redis(plan.clone(), settings.clone(), "").is_err() {
                assert!(setter.set_plan(&key, plan).is_err());
                continue;
            }
            accepted += 1;
            setter.set_plan(&key, plan).unwrap();
            crate::block_on(setter.flush()).unwrap();
            assert_eq!(expect_denial(&other, &key, policy.limit() + 1).retry_after(), None);
            assert_eq!(other.plan(&key), setter.plan(&key));
            let granted = try_acquire(&other, &key, policy.limit());
            assert_eq!(granted.map(|granted| granted.remaining()), Ok(0), "{policy:?}");
            charge(&other, &key, u64::MAX);
        }
    }
    assert!(accepted > 300 && crate::block_on(other.flush()).is_ok(), "{accepted}");
}
