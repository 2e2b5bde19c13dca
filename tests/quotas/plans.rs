//! Plans as they are written, and as they change.

use tidegate::{Ban, Plan, Quotas, Rate, TokenBucket};

use crate::common::{bucket, millis, policies, secs};
use crate::{now, plan, quotas, remaining, tokens};

#[test]
fn usage_follows_a_limits_name_and_an_added_limit_starts_full() {
    let (olds, news) = (policies(Rate::per_day(100)), policies(Rate::per_day(300)));
    for (old, new) in olds.into_iter().flat_map(|old| news.map(|new| (old, new))) {
        let (quotas, _) = quotas(tokens(old));
        for key in ["own", "common"] {
            now(quotas.try_acquire(key, 50)).unwrap();
        }
        quotas.set_plan("own", plan("requests: 5/s").limit("tokens", new)).unwrap();
        assert_eq!(
            (remaining(&quotas, "own"), remaining(&quotas, "common")),
            (vec![5, 250], vec![50])
        );
        now(quotas.try_acquire("own", 5)).unwrap();
        quotas.set_default_plan(tokens(old).limit("requests", bucket(7, 7))).unwrap();
        assert_eq!(
            (remaining(&quotas, "own"), remaining(&quotas, "common")),
            (vec![0, 245], vec![50, 7])
        );
        quotas.clear_plan("own");
        assert_eq!(remaining(&quotas, "own"), [45, 2], "{old:?} and {new:?}");
    }
}

#[test]
fn keys_that_leave_the_same_plan_each_get_their_own() {
    let (quotas, _) = quotas(plan("a: 1/h"));
    let banning = plan("a: 2/h").ban(Ban::new("a", secs(9)));
    let plans =
        [plan("a: 2/h"), plan("a: 3/h"), plan("a: 2/h").in_flight(1), banning, plan("a: 2/h")];
    for (key, plan) in (0u8..).zip(plans) {
        quotas.set_plan([key], plan.clone()).unwrap();
        assert_eq!(quotas.plan([key]), plan);
    }
}

#[test]
fn a_limit_that_a_change_leaves_alone_expires_as_before() {
    let sliding = policies(Rate::per_second(10))[4];
    let (quotas, clock) = quotas(tokens(sliding));
    for time in [0, 500] {
        clock.set(millis(time));
        now(quotas.try_acquire("a", 4)).unwrap();
    }
    quotas.set_plan("a", Plan::new().limit("other", sliding).limit("tokens", sliding)).unwrap();
    clock.set(millis(1_100));
    assert_eq!(remaining(&quotas, "a"), [10, 6]);
}

#[test]
fn changing_to_a_fixed_window_at_every_boundary_gains_one_burst_in_all() {
    let [token, _, _, fixed, _] = policies(Rate::per_second(10));
    let ((quotas, clock), mut granted) = (quotas(tokens(token)), 0);
    for second in 1..=100 {
        for (time, policy) in [(secs(second) - millis(1), fixed), (secs(second), token)] {
            clock.set(time);
            granted += (0..10).filter(|_| now(quotas.try_acquire("a", 1)).is_ok()).count();
            quotas.set_plan("a", tokens(policy)).unwrap();
        }
    }
    assert!((900..=1_020).contains(&granted), "{granted}");
}

#[test]
fn an_invalid_plan_is_rejected_by_name_and_the_old_one_stays() {
    let (quotas, _) = quotas(plan("5/s"));
    let many = (0..17).fold(Plan::new(), |plan, n| plan.limit(n.to_string(), bucket(1, 1)));
    for (bad, message) in [
        (plan("a: 1/s").limit("a", bucket(1, 1)), r#"two limits are named "a""#),
        (Plan::new().limit("", bucket(1, 1)), "needs a name"),
        (Plan::new().limit("a".repeat(65), bucket(1, 1)), "must be at most 64"),
        (Plan::new().limit("a", bucket(1, 0)), r#"the limit "a": burst is 0"#),
        (Plan::new().limit("a", bucket(1, 5).initial(0)), r#"the limit "a": initial is 0"#),
        (many, "the number of limits is 17"),
        (
            plan("a: 1/s").ban(Ban::new("b", secs(1))),
            r#"no limit is named "b"; the plan has ["a"]"#,
        ),
        (plan("a: 1/s").ban(Ban::new("a", secs(0))), "longer than zero"),
        (
            plan("a: 1/s").ban(Ban::new("a", secs(9)).doubling_up_to(secs(1))),
            "cannot double up to 1s",
        ),
    ] {
        let results = [
            Quotas::in_memory(bad.clone(), 1).map(drop),
            quotas.set_plan("k", bad.clone()),
            quotas.set_default_plan(bad),
        ];
        for error in results.map(|result| result.unwrap_err().to_string()) {
            assert!(error.contains(message), "{error}");
        }
        assert_eq!(quotas.plan("k"), plan("5/s"));
    }
}

#[test]
fn a_plan_parses_as_people_write_it() {
    let expected = Plan::new()
        .limit("day", TokenBucket::new(Rate::per_day(200)))
        .limit("hour", TokenBucket::new(Rate::per_hour(50)));
    for text in [
        "200 per day; 50 per hour",
        "\u{feff} 200/DAY ;50/60min; ",
        "200/24h\r\n50/h\r\n",
        "day : 200/d; hour:50/h",
    ] {
        assert_eq!(text.parse(), Ok(expected.clone()), "{text:?}");
    }
    for (text, message) in [
        (" ; ", "the plan is empty"),
        ("200 per day, 50 per hour", "put ; between"),
        ("requests: 60/min, tokens: 9k/min", "put ; between"),
        ("requests = 60/min", "put : between"),
        ("requests 60/min", "put : between"),
        ("5 logins/min; in_flight: 4", "write the plan as a table"),
        ("1/h; 2/60min", r#"two limits are named "hour""#),
        ("1/h; fifty/s", r#"invalid rate "fifty/s""#),
        (&"1/s;".repeat(2_000), "must be at most 4096"),
    ] {
        let error = text.parse::<Plan>().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[cfg(feature = "serde")]
#[test]
fn a_plan_loads_from_a_file_and_round_trips() {
    let file = "in_flight = '4'\nban = { limit = 'tokens', duration = '1 Hour', doubling_up_to = '1d' }\n\
                [limits]\ntokens = { algorithm = 'fixed_window', rate = '1000/month' }\n";
    let expected = Plan::new()
        .limit("tokens", tidegate::FixedWindow::new(Rate::per_month(1_000)))
        .in_flight(4)
        .ban(Ban::new("tokens", secs(3_600)).doubling_up_to(secs(86_400)));
    assert_eq!(toml::from_str::<Plan>(file).unwrap(), expected);
    let longer = expected.limit("requests", bucket(1, 2));
    assert_eq!(
        serde_json::from_str::<Plan>(&serde_json::to_string(&longer).unwrap()).unwrap(),
        longer
    );
    assert_eq!(serde_norway::from_str::<Plan>("5 per hour; 1/s").unwrap(), plan("5/h; 1/s"));
    assert_eq!(serde_norway::from_str::<Plan>("limits: 5/h").unwrap(), plan("5/h"));
    for (json, message) in [
        (r#"{"requests": "5/s"}"#, "unknown field `requests`"),
        (r#"{"in_flight": 4}"#, "missing field `limits`"),
        (r#"{"limits": {"a": "5/s", "a": "6/s"}}"#, r#"two limits are named "a""#),
        (r#"{"limits": "a: 5/s", "ban": {"limit": "a", "duration": "1M"}}"#, "invalid duration"),
    ] {
        let error = serde_json::from_str::<Plan>(json).unwrap_err().to_string();
        assert!(error.contains(message) && error.contains("line 1"), "{error}");
    }
}

#[test]
fn a_plan_may_be_as_large_as_its_stated_bounds() {
    let name = |number: u64| format!("{number:064}");
    let plan = (0..16).fold(Plan::new(), |plan, n| plan.limit(name(n), bucket(1, 20 - n)));
    let permit = now(Quotas::in_memory(plan, 1).unwrap().try_acquire("key", 1)).unwrap();
    assert_eq!((permit.limit_name(), permit.remaining()), (Some(&*name(15)), 4));
}
