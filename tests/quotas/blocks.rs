//! Blocks, bans, and the list of the most refused.

use std::time::Duration;

use tidegate::{Ban, Quotas, Reason};

use crate::common::{secs, wait};
use crate::{now, plan, quotas, remaining};

#[test]
fn blocks_never_stack_or_shorten() {
    let (quotas, clock) = quotas(plan("5/s"));
    for seconds in [10, 10, 3] {
        now(quotas.block("a", secs(seconds))).unwrap();
    }
    clock.advance(secs(4));
    now(quotas.block("a", secs(7))).unwrap();
    quotas.set_plan("a", plan("6/s")).unwrap();
    let denied = now(quotas.try_acquire("a", 0)).unwrap_err();
    assert_eq!(
        (denied.reason(), denied.remaining(), denied.retry_after()),
        (Reason::Blocked, 0, Some(secs(7)))
    );
    assert_eq!(now(quotas.usage("a")).blocked_for, Some(secs(7)));
    assert!(now(quotas.try_acquire("b", 1)).is_ok());
    clock.advance(secs(7));
    assert!(now(quotas.try_acquire("a", 6)).is_ok());
    now(quotas.block("a", Duration::MAX)).unwrap();
    assert_eq!(wait(now(quotas.try_acquire("a", 1))), None);
}

/// Spends the limit, asks once more, and says for how long that is refused.
fn violate_limit(quotas: &Quotas) -> Duration {
    now(quotas.try_acquire("a", [("tries", 2)])).unwrap();
    let denied = now(quotas.try_acquire("a", 1)).unwrap_err();
    assert_eq!((denied.reason(), denied.limit_name()), (Reason::Blocked, Some("tries")));
    assert_eq!(now(quotas.try_acquire("a", 1)).unwrap_err(), denied, "asking again adds nothing");
    denied.retry_after().unwrap()
}

#[test]
fn a_ban_doubles_up_to_its_cap_and_restarts_after_as_long() {
    let ban = Ban::new("tries", secs(100)).doubling_up_to(secs(500));
    let (quotas, clock) = quotas(plan("other: 9/s; tries: 2/s").ban(ban));
    for (expected, clear) in [(100, 0), (200, 499), (400, 0), (500, 0), (500, 500), (100, 0)] {
        assert_eq!(violate_limit(&quotas), secs(expected));
        clock.advance(secs(expected + clear));
    }
    now(quotas.reset("a")).unwrap();
    assert_eq!(violate_limit(&quotas), secs(100));
}

#[test]
fn only_a_refusal_by_the_named_limit_bans() {
    let (quotas, _) = quotas(plan("other: 1/h; tries: 2/min").ban(Ban::new("tries", secs(60))));
    now(quotas.try_acquire("a", 1)).unwrap();
    assert_eq!(now(quotas.try_acquire("a", 1)).unwrap_err().reason(), Reason::Exhausted);
    assert_eq!(now(quotas.try_acquire("a", 3)).unwrap_err().reason(), Reason::TooLarge);
    assert_eq!(now(quotas.peek("a", [("tries", 2)])).unwrap_err().reason(), Reason::Exhausted);
    assert_eq!((now(quotas.usage("a")).blocked_for, remaining(&quotas, "a")), (None, vec![0, 1]));
    // The other limit has the longer wait, which the refusal must cover.
    assert_eq!(wait(now(quotas.try_acquire("a", [("tries", 2)]))), Some(secs(3_600)));
    assert_eq!(now(quotas.usage("a")).blocked_for, Some(secs(60)));
}

#[test]
fn the_most_refused_keys_stand_out_of_a_flood() {
    let (quotas, _) = quotas(plan("0/s"));
    now(quotas.try_acquire("early", 1)).unwrap_err();
    assert_eq!(quotas.top_refused(10), []);
    let (quotas, long) = (quotas.track_refused(), [0xff; 10_000]);
    for round in 0..5_000u32 {
        now(quotas.try_acquire(round.to_le_bytes(), 1)).unwrap_err();
        let keys: [(&[u8], u32); 2] = [(b"worst", 10), (&long, 50)];
        for (key, _) in keys.iter().filter(|(_, every)| round % every == 0) {
            now(quotas.try_acquire(key, 1)).unwrap_err();
        }
    }
    let top: Vec<_> =
        quotas.top_refused(3).into_iter().map(|top| (top.key, top.refusals)).collect();
    assert_eq!(top[..2], [("worst".into(), 500), ("\u{fffd}".repeat(128), 100)]);
    assert_eq!((top[2].1, quotas.top_refused(usize::MAX).len()), (1, 256));
}
