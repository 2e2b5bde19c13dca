//! What is stored, under which name, and for how long.

use std::sync::{Arc, Mutex};

use redis::Commands;
use tidegate::redis::Outage;
use tidegate::{Quotas, Reason};

use crate::block_on;
use crate::common::secs;
use crate::proxy::Proxy;
use crate::server::Server;
use crate::support::{
    daily_plan, expect_denial, list_key_names, open_quotas, plan, remaining, start_quotas,
    strict_settings, try_acquire,
};

pub fn edge_case_keys() -> Vec<Vec<u8>> {
    let short: [&[u8]; 10] =
        [b"", b":", b"b", b"b:c", b"c", b"{}", b"}x", b"{a}", b"\0\xff\r\n", b"#0"];
    short.map(<[u8]>::to_vec).into_iter().chain([vec![b'k'; 100_000]]).collect()
}

#[test]
fn every_key_in_every_namespace_has_its_own_limit() {
    let server = Server::start();
    for is_first in [true, false] {
        for namespace in ["", "a", "a:", "a:b", "1:a", "{a}"] {
            let quotas =
                Quotas::on_redis(daily_plan(1), strict_settings(server.url()), namespace).unwrap();
            assert!(
                edge_case_keys().iter().all(|key| try_acquire(&quotas, key, 1).is_ok() == is_first)
            );
        }
    }
}

#[test]
fn no_operation_sends_a_key_in_clear() {
    let (server, traffic) = (Server::start(), Arc::new(Mutex::new(Vec::new())));
    let seen = traffic.clone();
    let proxy = Proxy::rewriting(server.port, move |arguments| {
        seen.lock().unwrap().extend(arguments.concat())
    });
    let (quotas, key) = (open_quotas(strict_settings(proxy.url()), daily_plan(5)), "sk-secret");
    quotas.set_plan(key, daily_plan(9).in_flight(1)).unwrap();
    let permit = block_on(quotas.acquire(key, 3)).unwrap();
    let shown = format!("{quotas:?} {permit:?} {:?}", block_on(quotas.peek(key, 99)));
    permit.cancel();
    block_on(quotas.block(key, secs(1))).unwrap();
    block_on(quotas.reset(key)).unwrap();
    let traffic = String::from_utf8_lossy(&traffic.lock().unwrap()).into_owned();
    assert!(traffic.contains("tidegate:{") && !(traffic + &shown).contains(key));
}

#[test]
fn a_key_lives_a_little_past_its_recovery_and_looking_or_a_denial_writes_nothing() {
    let (server, quotas) = start_quotas(plan("tokens: 100/100s"));
    block_on(quotas.peek("alice", 1)).unwrap();
    expect_denial(&quotas, "alice", 101);
    assert_eq!((remaining(&quotas, "alice"), list_key_names(&server)), (vec![100], vec![]));
    for spent in 1..=100 {
        try_acquire(&quotas, "alice", 1).unwrap();
        let needed = block_on(quotas.usage("alice")).limits[0].full_after.as_secs();
        let left: u64 = server.run(&format!("TTL {}", list_key_names(&server)[0]));
        assert!(
            (needed.saturating_sub(2)..=spent * 5 / 4 + 11).contains(&left),
            "{left} for {needed}"
        );
    }
    let changes = || {
        server
            .run::<String>("INFO persistence")
            .lines()
            .find(|line| line.contains("changes_since"))
            .map(String::from)
    };
    let before = changes();
    expect_denial(&quotas, "alice", 100);
    assert_eq!(changes(), before);
}

#[test]
fn the_stored_name_and_value_are_as_documented() {
    let simulated = crate::simulated::Simulated::start();
    let quotas = simulated.reset_and_open(plan("tokens: 10/s"));
    try_acquire(&quotas, "alice", 4).unwrap();
    let name = "tidegate:{ib}test:522b276a356bdf39013dfabea2cd43e141ecc9e8";
    let doubles =
        |numbers: &[f64]| numbers.iter().flat_map(|n| n.to_le_bytes()).collect::<Vec<_>>();
    let head = [&[0][..], &doubles(&[1e6, 1e5, 1.0]), b"tokens"].concat();
    let layout = redis::Script::new("return redis.sha1hex(ARGV[1])")
        .arg([&[31][..], &head].concat())
        .invoke::<String>(&mut simulated.server.client().get_connection().unwrap());
    let at = crate::simulated::EPOCH_MICROS as f64;
    let expected = [
        &b"tg2\0\0\0\0\0\0"[..],
        &crate::migration::from_hex(&layout.unwrap()[..12]),
        &doubles(&[at + 10.5e6, 0.0]),
        &[1],
        &doubles(&[at, 4e5, at + 4e5, 0.0, at]),
        b"\x96\x91\x96\xbf",
        &head,
        b"\x90\0\0\0\0\x90\x90\0\0\xc2",
    ];
    assert_eq!(simulated.server.client().get(name), Ok(expected.concat()));
}

#[test]
fn foreign_data_is_left_alone_and_affects_only_its_key() {
    let (server, quotas) = start_quotas(daily_plan(5));
    try_acquire(&quotas, "key", 1).unwrap();
    let name = list_key_names(&server).remove(0);
    let whole: Vec<u8> = server.client().get(&name).unwrap();
    let newer = [b"tg3", &whole[3..]].concat();
    for value in [&b""[..], b"text", &newer, &whole[..60], b"a list"] {
        server.run::<()>(&format!("DEL {name}"));
        let command = if value == b"a list" { "LPUSH" } else { "SET" };
        redis::cmd(command).arg(&name).arg(value).exec(&mut server.client()).unwrap();
        let before: Vec<u8> = server.run(&format!("DUMP {name}"));
        assert_eq!(block_on(quotas.reset("key")), Err(Outage::UnreadableKey));
        assert_eq!(
            [(); 2].map(|()| block_on(quotas.flush())),
            [Err(Outage::UnreadableKey), Ok(())]
        );
        assert_eq!(try_acquire(&quotas, "key", 1).unwrap_err().reason(), Reason::Unavailable);
        assert_eq!((try_acquire(&quotas, "other", 1).is_ok(), quotas.outage()), (true, None));
        assert_eq!(server.run::<Vec<u8>>(&format!("DUMP {name}")), before);
    }
}
