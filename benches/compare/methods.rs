//! Every method of every interface, for each policy, beside governor's nearest equivalent.

use std::hint::black_box;
use std::io::{Read, Write};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use governor::RateLimiter;
use governor::prelude::StreamRateLimitExt;
use tidegate::{
    AnyPolicy, Changeable, Combined, FixedWindow, Funnel, Keyed, LeakyBucket, Limiter, Policy,
    SlidingWindow,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::paired::Paired;
use crate::shared::direct::{ADMIT, DENY, governor, ours};
use crate::shared::{Contender, Driver, Expect, Load};

const LOAD: Load = Load::on(1, Expect::Admit);

/// The output of a future that does not have to wait.
#[inline(always)]
pub fn ready<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the future had to wait"),
    }
}

/// Gives a contender for each policy, with `$limiter` built by `$build` from `$policy`.
macro_rules! for_each_policy {
    (|$policy:ident| $build:expr, |$limiter:ident| $call:expr) => {{
        let rate = ADMIT.rate();
        for_each_policy!(@ |$policy| $build, |$limiter| $call;
            "token bucket" ADMIT.bucket(), "fixed window" FixedWindow::new(rate),
            "sliding window" SlidingWindow::new(rate), "AnyPolicy" AnyPolicy::from(Funnel::new(rate)))
    }};
    (@ |$policy:ident| $build:expr, |$limiter:ident| $call:expr; $($name:literal $each:expr),*) => {
        vec![$({
            let $policy = $each;
            let $limiter = $build;
            LOAD.contender($name, move || $call)
        }),*]
    };
}

/// Races each method on a `Limiter` and on a `Keyed`, whose calls take a key first.
macro_rules! race_methods {
    ($paired:ident, |$limiter:ident| $($case:literal => $method:ident($($argument:expr),*) $check:expr;)*) => {$(
        let direct = for_each_policy!(|policy| Limiter::new(policy).unwrap(), |$limiter| $check($limiter.$method($($argument),*)));
        $paired.race("methods", concat!("Limiter ", $case), and_governor(direct));
        let keyed = for_each_policy!(|policy| table(policy), |$limiter| $check($limiter.$method(black_box(&7), $($argument),*)));
        $paired.race("methods", concat!("Keyed ", $case), and_keyed_governor(keyed));
    )*};
}

fn table<P: Policy>(policy: P) -> Keyed<u64, P> {
    let table = Keyed::new(policy, 1_000).unwrap();
    table.charge(&7, 1);
    table
}

fn and_governor(mut contenders: Vec<Contender>) -> Vec<Contender> {
    contenders.push(("governor check", governor(LOAD, ADMIT).1));
    contenders
}

fn and_keyed_governor(mut contenders: Vec<Contender>) -> Vec<Contender> {
    let peer = RateLimiter::keyed(ADMIT.quota());
    contenders.push(
        LOAD.contender("governor check_key", move || peer.check_key(black_box(&7u64)).is_ok()),
    );
    contenders
}

fn ok<T, E>(result: Result<T, E>) -> bool {
    result.is_ok()
}

pub fn run(paired: &mut Paired) {
    race_methods! { paired, |limiter|
        "try_acquire" => try_acquire(1) ok;
        "try_acquire, cost 17, whole outcome" => try_acquire(black_box(17)) |outcome| ok(black_box(outcome));
        "try_acquire_at" => try_acquire_at(1, black_box(Default::default())) ok;
        "peek" => peek(1) ok;
        "available" => available() |tokens| tokens > 0;
        "take_up_to" => take_up_to(3) |taken| taken == 3;
        "charge" => charge(1) |()| true;
        "reserve" => reserve(1, Duration::MAX) ok;
        "reserve and cancel" => reserve(1, Duration::MAX) |reserved: Result<_, _>| reserved.map(tidegate::Reservation::cancel).is_ok();
        "acquire" => acquire(1) |future| ok(ready(future));
        "acquire_blocking" => acquire_blocking(1) ok;
    }
    let refunds = for_each_policy!(|policy| Limiter::new(policy).unwrap(), |limiter| {
        limiter.charge(10_000);
        limiter.refund(5_000);
        limiter.reset();
        true
    });
    paired.race("methods", "Limiter charge, refund and reset", and_governor(refunds));
    let refunds = for_each_policy!(|policy| table(policy), |table| {
        table.charge(&7, 10_000);
        table.refund(&7, 5_000);
        table.reset(&7);
        true
    });
    paired.race("methods", "Keyed charge, refund and reset", and_keyed_governor(refunds));
    interfaces(paired);
    adapters(paired);
}

fn interfaces(paired: &mut Paired) {
    let fixed = || ours("try_acquire on a fixed Limiter", LOAD, ADMIT.bucket());
    let (limiter, peer) =
        (Limiter::new(ADMIT.bucket()).unwrap(), RateLimiter::direct(ADMIT.quota()));
    let shaper = Limiter::new(LeakyBucket::new(ADMIT.rate())).unwrap();
    let leaky = leaky_bucket::RateLimiter::builder().max(1 << 60).initial(1 << 60).build();
    let speed = <async_speed_limit::Limiter>::builder(1e15).build();
    let contenders = vec![
        LOAD.contender("tidegate", || ready(limiter.acquire(1)).is_ok()),
        fixed(),
        LOAD.contender("LeakyBucket", || ready(shaper.acquire(1)).is_ok()),
        LOAD.contender("governor", || (ready(peer.until_ready()), true).1),
        LOAD.contender("leaky-bucket", || (ready(leaky.acquire_one()), true).1),
        LOAD.contender("async-speed-limit", || (ready(speed.consume(1)), true).1),
    ];
    paired.race("waiting", "acquire with no need to wait", contenders);

    let mut changeable = for_each_policy!(
        |policy| Limiter::new(Changeable(policy)).unwrap(),
        |limiter| ok(limiter.try_acquire(1))
    );
    changeable.push(fixed());
    paired.race("changeable", "Limiter try_acquire", and_governor(changeable));
    let contenders = vec![
        in_turn("tidegate", || Changeable(ADMIT.bucket())),
        in_turn("fixed Limiters", || ADMIT.bucket()),
    ];
    paired.race("changeable", "256 Limiters in turn", contenders);
    let mut changeable = for_each_policy!(|policy| table(Changeable(policy)), |table| ok(
        table.try_acquire(black_box(&7), 1)
    ));
    let constant = table(ADMIT.bucket());
    changeable
        .push(LOAD.contender("a fixed Keyed", move || ok(constant.try_acquire(black_box(&7), 1))));
    paired.race("changeable", "Keyed try_acquire", and_keyed_governor(changeable));
    paired.measure(
        ("changeable", "set_policy, a key, with 1M live keys"),
        ("ns", 3),
        &["tidegate"],
        || {
            let policy = |amount| Changeable(FixedWindow::new(tidegate::Rate::per_day(amount)));
            let table = Keyed::<u64, _>::new(policy(5), 1_000_000).unwrap();
            (0..1_000_000).for_each(|key| table.charge(&key, 1));
            let start = std::time::Instant::now();
            table.set_policy(policy(6).0).unwrap();
            vec![start.elapsed().as_nanos() as f64 / 1e6]
        },
    );

    let keyed_peer = RateLimiter::keyed(ADMIT.quota());
    let two_checks = || {
        LOAD.contender("two governor checks", || {
            ok(keyed_peer.check_key(&7u64)) && ok(peer.check())
        })
    };
    let limiter = &limiter;
    let mut combined = for_each_policy!(|policy| table(policy), |table| {
        ok(Combined::new([table.claim(&7, 1), limiter.claim(1)]).try_acquire())
    });
    combined.push(two_checks());
    paired.race("combined", "a key and a global bucket, try_acquire", combined);
    let mut combined = for_each_policy!(|policy| table(policy), |table| {
        ok(ready(Combined::new([table.claim(&7, 1), limiter.claim(1)]).acquire()))
    });
    combined.push(two_checks());
    paired.race("combined", "a key and a global bucket, acquire", combined);

    let (users, spent) = (table(ADMIT.bucket()), Limiter::new(DENY.bucket()).unwrap());
    let claims = [users.claim(&7, 1), limiter.claim(1)];
    let in_a_slice = || ok(Combined::new(black_box(&claims[..])).try_acquire());
    let contenders = vec![LOAD.contender("tidegate", in_a_slice), two_checks()];
    paired.race("combined", "a key and a global bucket, in a slice", contenders);
    let spent_peer = RateLimiter::direct(DENY.quota());
    for (case, load, global, peer) in [
        ("a key and a global bucket, 2 threads", Load::on(2, Expect::Admit), limiter, &peer),
        ("a key and a global bucket that refuses", Load::on(1, Expect::Deny), &spent, &spent_peer),
    ] {
        let both = || ok(Combined::new([users.claim(&7, 1), global.claim(1)]).try_acquire());
        let checks = || ok(keyed_peer.check_key(&7u64)) && ok(peer.check());
        let contenders =
            vec![load.contender("tidegate", both), load.contender("two governor checks", checks)];
        paired.race("combined", case, contenders);
    }
}

fn in_turn<P: Policy>(name: &'static str, policy: impl Fn() -> P) -> Contender<'static> {
    let limiters: Vec<_> = (0..256).map(|_| Limiter::new(policy()).unwrap()).collect();
    let call = move |_, number: u64| ok(limiters[number as usize % 256].try_acquire(1));
    (name, Box::new(move |calls| LOAD.time(calls, &call)))
}

/// A contender for an adapter, which its calls borrow mutably.
fn adapter<'a>(name: &'static str, mut call: impl FnMut() + 'a) -> Contender<'a> {
    let time = move |calls| {
        let start = std::time::Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed()
    };
    (name, Box::new(time))
}

fn adapters(paired: &mut Paired) {
    let limiter = Arc::new(Limiter::new(ADMIT.bucket()).unwrap());
    let speed = <async_speed_limit::Limiter>::builder(1e15).build();
    let (mut writer, mut reader) =
        (limiter.throttle(std::io::sink()), limiter.throttle(std::io::repeat(0)));
    let (mut sink, mut source) =
        (limiter.throttle(tokio::io::sink()), limiter.throttle(tokio::io::repeat(0)));
    let contenders = vec![
        adapter("Write", || assert_eq!(writer.write(&[0; 16]).unwrap(), 16)),
        adapter("Read", || assert_eq!(reader.read(&mut [0; 16]).unwrap(), 16)),
        adapter("AsyncWrite", || {
            assert_eq!(ready(tokio::task::unconstrained(sink.write(&[0; 16]))).unwrap(), 16)
        }),
        adapter("AsyncRead", || {
            assert_eq!(ready(tokio::task::unconstrained(source.read(&mut [0; 16]))).unwrap(), 16)
        }),
        adapter("async-speed-limit consume", || ready(speed.consume(16))),
    ];
    paired.race("adapters", "Write of 16 bytes with no need to wait", contenders);

    let peer = RateLimiter::direct(ADMIT.quota());
    let (mut items, mut peer_items) = (
        limiter.throttle_stream(stream::repeat(()), |()| 1),
        stream::repeat(()).ratelimit_stream(&peer),
    );
    let contenders = vec![
        adapter("tidegate", || ready(items.next()).unwrap()),
        adapter("governor", || ready(peer_items.next()).unwrap()),
    ];
    paired.race("adapters", "a stream item with no need to wait", contenders);
}
