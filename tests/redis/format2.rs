//! Stored format 2, from the bytes that commit d1a22fe wrote to `format2.txt`: the server's Unix time
//! in seconds, then a name and a value in hex on each line.
//!
//! Under `default_plan`, `used`, `own`, `cleared` and `banned` each spent 40. `used` then spent 10
//! and settled `b` at 25. `own` and `cleared` were given the plan `a: 1000/h`, which `cleared` lost
//! again. `banned` was denied 70, `blocked` was blocked for 900 s, and `in flight` kept two permits.

use std::time::Duration;

use redis::Commands;
use tidegate::{Ban, FixedWindow, Plan, Quotas, Rate, Reason, SlidingWindow};

use crate::block_on;
use crate::common::secs;
use crate::migration::from_hex;
use crate::simulated::{EPOCH_MICROS, Simulated};
use crate::support::{expect_denial, plan, remaining};

fn default_plan() -> Plan {
    plan("a: 100/h")
        .limit("b", FixedWindow::new(Rate::per_day(400)))
        .limit("c", SlidingWindow::new(Rate::per_hour(500)))
        .in_flight(3)
        .ban(Ban::new("a", secs(600)).doubling_up_to(secs(6_000)))
}

/// The clock is set to about a second after the writes.
fn load_fixture() -> (Simulated, Quotas) {
    let (simulated, mut lines) = (Simulated::start(), include_str!("format2.txt").lines());
    let written_at = secs(lines.next().unwrap().parse().unwrap());
    simulated.clock.set(written_at + secs(1) - Duration::from_micros(EPOCH_MICROS));
    for (name, value) in lines.map(|line| line.split_once(' ').unwrap()) {
        simulated.server.client().set::<_, _, ()>(name, from_hex(value)).unwrap();
    }
    let quotas = simulated.join(default_plan());
    (simulated, quotas)
}

#[test]
fn usage_plans_blocks_and_bans_open_without_a_migration() {
    let (simulated, quotas) = load_fixture();
    let actual = ["used", "own", "cleared"].map(|key| remaining(&quotas, key));
    assert_eq!(actual, [vec![50, 335, 450], vec![960], vec![60, 400, 500]]);
    let blocked_seconds =
        |key| block_on(quotas.usage(key)).blocked_for.unwrap().as_secs_f64().round();
    assert_eq!(["blocked", "banned"].map(blocked_seconds), [899.0, 599.0]);
    simulated.clock.advance(secs(601));
    assert_eq!(expect_denial(&quotas, "banned", 100).retry_after(), Some(secs(1_200)));
    quotas.set_plan("own", plan("a: 2000/h")).unwrap();
    assert_eq!(expect_denial(&quotas, "own", 2_001).limit(), 2_000);
}

#[test]
fn stored_in_flight_requests_count_until_they_expire() {
    let (simulated, quotas) = load_fixture();
    let _third = block_on(quotas.try_acquire("in flight", 1)).unwrap();
    assert_eq!(expect_denial(&quotas, "in flight", 1).reason(), Reason::InFlight);
    simulated.clock.advance(secs(30) - Duration::from_millis(1));
    assert_eq!(block_on(quotas.usage("in flight")).in_flight, 1);
}
