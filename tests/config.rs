//! Rates and policies as people write them.

#[cfg(feature = "serde")]
#[path = "fuzz/properties.rs"]
mod properties;

use std::time::Duration;

use tidegate::{
    AnyPolicy, FixedWindow, Funnel, LeakyBucket, Limiter, ManualClock, Rate, SlidingWindow,
    TokenBucket,
};

#[track_caller]
fn parsed(text: &str) -> Rate {
    text.parse().unwrap()
}

fn rate(amount: u64, millis: u64) -> Rate {
    Rate::new(amount, Duration::from_millis(millis))
}

#[test]
fn clear_forms_parse_in_any_case_and_spacing() {
    let forms = [
        ("100/s", rate(100, 1_000)),
        ("100 per minute", rate(100, 60_000)),
        ("5/15min", rate(5, 900_000)),
        ("5 per 15 minutes", rate(5, 900_000)),
        ("10r/s", rate(10, 1_000)),
        ("30 requests per hour", rate(30, 3_600_000)),
        ("1_000/day", rate(1_000, 86_400_000)),
        ("10 MB/s", rate(10_000_000, 1_000)),
        ("1.5 KiB/s", rate(1_536, 1_000)),
        ("64 bytes/250ms", rate(64, 250)),
        ("90k/min", rate(90_000, 60_000)),
        ("0.5/s", rate(1, 2_000)),
        ("0.125/s", rate(1, 8_000)),
        ("20.00/s", rate(20, 1_000)),
        ("1e+08/s", rate(100_000_000, 1_000)),
        ("100 rps", rate(100, 1_000)),
        ("500 rpm", rate(500, 60_000)),
        ("2M tpd", rate(2_000_000, 86_400_000)),
        ("90k tokens/min", rate(90_000, 60_000)),
        ("1.5M tokens/day", rate(1_500_000, 86_400_000)),
        ("2 million requests per day", rate(2_000_000, 86_400_000)),
        ("10 megabytes per second", rate(10_000_000, 1_000)),
        ("100 operations per second", rate(100, 1_000)),
        ("10 events/s", rate(10, 1_000)),
        ("5 per 100 milliseconds", rate(5, 100)),
        ("3/1.5h", rate(3, 5_400_000)),
        ("50/week", Rate::per_week(50)),
        ("50/7d", Rate::per_week(50)),
        ("1000 per month", Rate::per_month(1_000)),
        ("1/1month 14days 13h 26m 24s", rate(1, 45 * 86_400_000)),
        ("0/s", rate(0, 1_000)),
        ("1/1h 30m", rate(1, 5_400_000)),
    ];
    for (text, expected) in forms {
        let spaced = format!("\u{feff} \t{}\r\n", text.replace('/', " / "));
        for variant in [
            text.into(),
            text.to_uppercase(),
            text.replace(' ', ""),
            text.replace(' ', "\u{a0}"),
            spaced,
        ] {
            assert_eq!(variant.parse(), Ok(expected), "{variant:?}");
        }
    }
}

#[test]
fn forms_that_need_their_case_or_spaces_parse() {
    let forms = [
        ("5/15m", rate(5, 900_000)),
        ("10MBps", rate(10_000_000, 1_000)),
        ("64 KiBps", rate(65_536, 1_000)),
        ("1/250µs", Rate::new(1, Duration::from_micros(250))),
        ("5 attempts in 15 minutes", rate(5, 900_000)),
        ("100 operations every 2s", rate(100, 2_000)),
        ("60 an hour", rate(60, 3_600_000)),
        ("10 calls a day", rate(10, 86_400_000)),
        ("1/12 months", parsed("1/year")),
        ("1/1y 6mo", parsed("1/18 months")),
    ];
    for (text, expected) in forms {
        assert_eq!(text.parse(), Ok(expected), "{text:?}");
    }
    assert_eq!(parsed("1/year").period(), Duration::from_secs(31_557_600));
}

#[test]
fn ambiguous_forms_report_valid_syntax() {
    let long = "1".repeat(1 << 20);
    let forms = [
        ("1,000/s", "write 1000 or 1_000"),
        ("1.000/s", "write 1000 or 1_000"),
        ("0,5/s", "for a fraction 1.5"),
        ("10 Mb/s", "capital B"),
        ("10 mb/s", "capital B"),
        ("10 Mbit/s", "divide bits by 8"),
        ("10 Mbps", "divide bits by 8"),
        ("10 MBPS", "divide bits by 8"),
        ("10m/s", "a million, megabytes or mebibytes"),
        ("10M/s", "write 10M requests, 10 MB or 10 MiB"),
        ("5 dozen/s", "unknown unit \"dozen\""),
        ("1 000/s", "as one number"),
        ("100 operations", "an amount and a period"),
        ("1000/1M", "minutes or months; write min or month"),
        ("1000/M", "minutes or months"),
        ("1000/1y 6M", "minutes or months"),
        ("10/s 5m", "one period or two"),
        ("10/min 5s", "one period or two"),
        ("10/1s 5m", "one period or two"),
        ("10/5m 5m", "one period or two"),
        ("10/1h s", "one period or two"),
        ("5/1 30m", "has no unit"),
        ("5/1h 30", "has no unit"),
        ("5/1.000s", "thousands separator or a decimal point"),
        ("5/1,5s", "thousands separator or a decimal point"),
        ("5/1.5 months", "write whole months, or days"),
        ("5/0.5ns", "whole nanoseconds"),
        ("5/", "not a period"),
        ("10/s/user", "not a period"),
        ("1/18446744073709551615s 1000ms", "too long"),
        ("0.3/18446744073709551615s", "too long"),
        ("1/4294967296 months", "too long"),
        ("1/1e99s", "too long"),
        ("1e99/s", "at most 18446744073709551615"),
        ("100", "an amount and a period"),
        ("", "an amount and a period"),
        ("-1/s", "not negative"),
        ("1.000.000/s", "write 1000 or 1_000"),
        ("1/0s", "longer than zero"),
        ("1/60", "has no unit"),
        ("1/fortnight", "not a period"),
        ("99999999999999999999/s", "at most 18446744073709551615"),
        ("0.0000000001/s", "at most 9 decimals"),
        (&long, "the limit is 128"),
    ];
    for (text, advice) in forms {
        let message = text.parse::<Rate>().unwrap_err().to_string();
        assert!(message.contains(advice) && message.len() < 400, "{message}");
    }
}

#[test]
fn every_rate_prints_as_text_that_parses_back() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let unit =
            rng.choice([1, 1_000_000, 1_000_000_000, 60_000_000_000, 86_400_000_000_000]).unwrap();
        let period =
            Duration::from_nanos((rng.u64(..) >> rng.u32(..64)).max(1).saturating_mul(unit));
        let rate = Rate::new(rng.u64(..) >> rng.u32(..64), period);
        assert_eq!(rate.to_string().parse(), Ok(rate), "{rate}");
    }
    let longest = Rate::new(u64::MAX, Duration::MAX);
    assert_eq!(longest.to_string().parse(), Ok(longest));
    assert_eq!(Rate::per_month(9).to_string(), "9/month");
    assert_eq!(rate(100, 1_000).to_string(), "100/s");
    assert_eq!(rate(5, 900_000).to_string(), "5/15m");
}

#[test]
fn fraction_prints_as_it_was_written() {
    for text in ["33.33/s", "0.0167/s", "1.2340/min", "2.5/month", "0.375/15m", "1.5/year"] {
        assert_eq!(parsed(text).to_string(), text);
    }
}

#[test]
fn fraction_does_not_inflate_the_burst() {
    let bursts = [
        ("0.0167/s", 1),
        ("33.33/s", 34),
        ("19.99 MiB/s", 20_961_035),
        ("2.5/s", 3),
        ("0.5/s", 1),
        ("7.5/10s", 8),
        ("3333/100s", 3_333),
    ];
    for (text, burst) in bursts {
        let rate = parsed(text);
        let buckets: [AnyPolicy; 3] = [
            TokenBucket::new(rate).into(),
            LeakyBucket::new(rate).into(),
            Funnel::new(rate).into(),
        ];
        for policy in buckets {
            let limiter = Limiter::with_clock(policy, ManualClock::new()).unwrap();
            assert_eq!(limiter.available(), burst, "{policy:?}");
        }
    }
}

#[test]
fn fraction_refills_exactly() {
    let clock = ManualClock::new();
    let policy = TokenBucket::new(parsed("33.33/s")).initial(0);
    let limiter = Limiter::with_clock(policy, clock.clone()).unwrap();
    let tick = |_| {
        clock.advance(Duration::from_millis(500));
        limiter.take_up_to(u64::MAX)
    };
    assert_eq!((0..200).map(tick).sum::<u64>(), 3_333);
}

#[test]
fn window_rejects_fraction_and_suggests_alternatives() {
    let advice = [
        ("33.33/s", "write 33/s, or 3333/100s"),
        ("0.0167/s", "write 1/min, or 167/10000s"),
        ("2.5/month", "write 2/month, or 5/2months"),
    ];
    for (text, advice) in advice {
        let rate = parsed(text);
        for policy in [AnyPolicy::from(FixedWindow::new(rate)), SlidingWindow::new(rate).into()] {
            let message = Limiter::with_clock(policy, ManualClock::new()).unwrap_err().to_string();
            assert!(message.contains(text) && message.contains(advice), "{message}");
        }
    }
}

#[cfg(feature = "serde")]
mod policies {
    use std::collections::BTreeMap;

    use serde::Deserialize;
    use serde::de::DeserializeOwned;
    use serde_json::json;
    use tidegate::{AnyPolicy, FixedWindow, Funnel, LeakyBucket, Rate, SlidingWindow, TokenBucket};

    use crate::properties::{check_policy, check_rate};

    const RATE: Rate = Rate::per_second(10);

    #[test]
    fn every_policy_round_trips_through_every_format() {
        let policies: [AnyPolicy; 6] = [
            TokenBucket::new(RATE).into(),
            TokenBucket::new(RATE).burst(20).initial(3).into(),
            LeakyBucket::new(RATE).capacity(7).into(),
            Funnel::new(RATE).capacity(8).into(),
            FixedWindow::new(RATE).into(),
            SlidingWindow::new(RATE).segments(4).into(),
        ];
        for policy in policies {
            assert_eq!(toml::from_str(&toml::to_string(&policy).unwrap()), Ok(policy));
            assert_eq!(
                serde_json::from_str(&serde_json::to_string(&policy).unwrap()).ok(),
                Some(policy)
            );
            assert_eq!(
                serde_norway::from_str(&serde_norway::to_string(&policy).unwrap()).ok(),
                Some(policy)
            );
        }
    }

    #[test]
    fn names_are_read_as_people_type_them() {
        for name in ["sliding_window", "SlidingWindow", "Sliding Window", " sliding-window "] {
            let text = format!("\u{feff}algorithm = '{name}'\r\nrate = '10 PER SECOND'\r\n");
            assert_eq!(toml::from_str(&text), Ok(AnyPolicy::from(SlidingWindow::new(RATE))));
        }
        assert_eq!(toml::from_str("rate = '10/s'"), Ok(AnyPolicy::from(TokenBucket::new(RATE))));
        assert_eq!(toml::from_str("rate = '10/s'"), Ok(Funnel::new(RATE)));
    }

    #[test]
    fn invalid_fields_are_rejected_by_name() {
        let invalid_inputs = [
            ("rate = '10/s'\nbrust = 5", "line 2"),
            ("rate = '10/s'\nbrust = 5", "unknown field `brust`"),
            ("rate = '10/s'\ncapacity = 5", "unknown field `capacity`: token_bucket takes"),
            ("algorithm = 'fixed_window'\nrate = '10/s'\nburst = 5", "unknown field `burst`"),
            ("algorithm = 'gcra'\nrate = '10/s'", "unknown algorithm \"gcra\""),
            ("burst = 5", "missing field `rate`"),
            ("burst = 5\nrate = '1,000/s'", "line 2"),
            ("rate = 10", "a rate such as \"100/s\""),
        ];
        for (text, expected) in invalid_inputs {
            let message = toml::from_str::<AnyPolicy>(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
        let message = toml::from_str::<Funnel>("algorithm = 'fixed_window'\nrate = '1/s'")
            .unwrap_err()
            .to_string();
        assert!(message.contains("must be funnel"), "{message}");
    }

    const BERLIN: &str = "algorithm = 'fixed_window'\nrate = '3/day'\ntime_zone = 'Europe/Berlin'";

    #[cfg(feature = "time-zones")]
    #[test]
    fn time_zone_is_read_and_written() {
        let policy = FixedWindow::new(Rate::per_day(3)).time_zone("Europe/Berlin").unwrap();
        assert_eq!(toml::from_str(BERLIN), Ok(policy));
        assert_eq!(toml::from_str(&toml::to_string(&policy).unwrap()), Ok(policy));
        for (right, wrong, expected) in [
            ("Europe/", "", "invalid `time_zone`: unknown time zone \"Berlin\""),
            ("day", "5h", "windows of 5h cannot follow a time zone"),
            ("fixed", "sliding", "sliding_window has no time zone"),
        ] {
            let error = toml::from_str::<AnyPolicy>(&BERLIN.replace(right, wrong)).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[cfg(not(feature = "time-zones"))]
    #[test]
    fn time_zone_names_the_feature_that_it_needs() {
        let error = toml::from_str::<AnyPolicy>(BERLIN).unwrap_err();
        assert!(error.to_string().contains("feature `time-zones`"), "{error}");
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct File<P = AnyPolicy> {
        limit: P,
    }

    #[test]
    fn bare_rate_is_a_policy() {
        let file = File { limit: AnyPolicy::from(TokenBucket::new(RATE)) };
        assert_eq!(toml::from_str::<File>("limit = '10/s'").unwrap(), file);
        assert_eq!(serde_json::from_str::<File>(r#"{ "limit": "10/s" }"#).unwrap(), file);
        assert_eq!(serde_norway::from_str::<File>("limit: 10 rps").unwrap(), file);
        assert_eq!(from_variables::<File>(&[("LIMIT", "10/s")]).unwrap(), file);
        assert_eq!(toml::from_str("limit = '10/s'"), Ok(File { limit: FixedWindow::new(RATE) }));
    }

    #[test]
    fn count_may_be_a_string_or_a_whole_float() {
        let forms = [
            ("20", 20),
            ("\"20\"", 20),
            ("\" 20 \"", 20),
            ("20.0", 20),
            ("1e+08", 100_000_000),
            ("\"1e+08\"", 100_000_000),
            ("\"1_000\"", 1_000),
            ("\"64 KiB\"", 65_536),
        ];
        for (text, burst) in forms {
            let policy = Some(TokenBucket::new(RATE).burst(burst));
            assert_eq!(toml::from_str(&format!("rate = '10/s'\nburst = {text}")).ok(), policy);
            let json = format!(r#"{{ "rate": "10/s", "burst": {text}, "initial": null }}"#);
            assert_eq!(serde_json::from_str(&json).ok(), policy);
            assert_eq!(serde_norway::from_str(&format!("rate: 10/s\nburst: {text}")).ok(), policy);
        }
    }

    #[test]
    fn fraction_in_a_file_keeps_its_burst() {
        let rate: Rate = "33.33/s".parse().unwrap();
        assert_eq!(toml::from_str("rate = '33.33/s'"), Ok(TokenBucket::new(rate).burst(34)));
        assert_eq!(toml::from_str("rate = '33.33/s'"), Ok(Funnel::new(rate).capacity(34)));
    }

    fn from_variables<T: DeserializeOwned>(variables: &[(&str, &str)]) -> Result<T, envy::Error> {
        envy::from_iter(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())))
    }

    #[test]
    fn flattened_policy_takes_its_own_variables_and_leaves_the_rest() {
        #[derive(Debug, Deserialize)]
        struct Settings {
            port: u16,
            #[serde(flatten)]
            limit: AnyPolicy,
            #[serde(flatten)]
            rest: BTreeMap<String, String>,
        }

        let variables = |burst| [("PORT", "80"), ("RATE", "10/s"), ("BURST", burst), ("TERM", "x")];
        let Settings { port, limit, rest } = from_variables(&variables("20")).unwrap();
        assert_eq!((port, limit), (80, TokenBucket::new(RATE).burst(20).into()));
        assert_eq!(rest, [("term".into(), "x".into())].into());

        let message = from_variables::<Settings>(&variables("lots")).unwrap_err().to_string();
        assert!(message.contains("invalid `burst` \"lots\""), "{message}");
    }

    #[test]
    fn error_reports_its_line_in_every_format() {
        let invalid_inputs = [
            (r#""1,000/s""#, "write 1000"),
            ("10", "a policy such as \"10/s\""),
            (r#"{ "rate": "1/s", "burst": 2.5 }"#, "`burst` to be a whole number"),
            (r#"{ "rate": "1/s", "burst": "2.5" }"#, "`burst` \"2.5\": write a whole number"),
            (r#"{ "rate": "1/s", "burst": "1.000" }"#, "write 1000"),
            (r#"{ "rate": "1/s", "initial": -1 }"#, "`initial` to be a whole number"),
            (r#"{ "rate": "1/s", "initial": -1.0 }"#, "`initial` to be a whole number"),
            (r#"{ "rate": "1/s", "burst": true }"#, "`burst` to be a whole number"),
            (r#"{ "rate": "1/s", "burst": 1e17 }"#, "`burst` 1e17: a float this large"),
            (r#"{ "rate": "1/s", "segments": 4294967297 }"#, "`segments` to be a whole number"),
            (r#"{ "rate": "1/s", "capacity": 1 }"#, "unknown field `capacity`"),
            (r#"{ "rate": "33.33/s", "algorithm": "fixed_window" }"#, "write 33/s, or 3333/100s"),
            (r#"{ "rate": "33.33/s", "algorithm": "sliding_window" }"#, "write 33/s"),
        ];
        for (value, expected) in invalid_inputs {
            let json = format!("{{\n\n\"limit\": {value}\n}}");
            let toml = format!("\n\nlimit = {}", value.replace("\":", "\" ="));
            for message in [
                serde_json::from_str::<File>(&json).unwrap_err().to_string(),
                serde_norway::from_str::<File>(&json).unwrap_err().to_string(),
                toml::from_str::<File>(&toml).unwrap_err().to_string(),
            ] {
                assert!(message.contains(expected) && message.contains("line 3"), "{message}");
            }
        }
    }

    /// An amount and a period, built from fragments at or beyond the limits of what parses.
    fn any_text(rng: &mut fastrand::Rng) -> String {
        const NUMBERS: &str = "|||0|1|1|7|25|.5|.33|.000|,|_|e9|e-9|e32767|-|999999999|4294967295|\
                               18446744073709551615";
        const UNITS: &str = "||||k|M|m|TiB|b| requests|operations|é|İ|\u{feff}";
        const SEPARATORS: &str = "/|/|/| per |per| a |rps|Bps|";
        const PERIODS: &str = "s|s|m|M|h |ms|ns|µs|week|month|y|";
        let parts = [NUMBERS, NUMBERS, UNITS, SEPARATORS, NUMBERS, PERIODS, NUMBERS, PERIODS];
        let count = rng.choice([4, 6, 6, 8]).unwrap();
        let mut pick =
            |pieces: &'static str| rng.choice(Vec::from_iter(pieces.split('|'))).unwrap();
        parts[..count].iter().map(|pieces| pick(pieces)).collect()
    }

    #[test]
    fn random_text_is_rejected_or_round_trips() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut rates, mut policies) = (0, 0);
        for _ in 0..50_000 {
            let text = any_text(&mut rng);
            rates += u32::from(check_rate(&text));
            let burst = any_text(&mut rng);
            let burst = burst.split('/').next().unwrap();
            policies +=
                u32::from(check_policy(&json!({ "rate": text, "burst": burst }).to_string()));
        }
        assert!(rates > 1_000 && policies > 100, "{rates} rates, {policies} policies");
    }
}
