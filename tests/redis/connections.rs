//! Reaching a server: late, with a password, under TLS, and after an idle close.

use tidegate::Reason;
use tidegate::redis::{Outage, Settings};

use crate::server::{Server, wait_until};
use crate::support::{
    count_admitted, daily_plan, documented_acl, expect_denial, open_quotas, remaining,
    start_quotas, strict_settings, try_acquire, wait_for_recovery,
};

#[test]
fn it_starts_while_the_server_is_down() {
    let mut server = Server::start();
    server.kill();
    let quotas = open_quotas(server.url(), daily_plan(5));
    assert_eq!(
        (count_admitted(&quotas, "key", 3), quotas.outage()),
        (3, Some(Outage::Disconnected))
    );
    server.restart("");
    wait_for_recovery(&quotas);
    assert_eq!(remaining(&open_quotas(strict_settings(server.url()), daily_plan(5)), "key"), [2]);
}

#[test]
fn an_outage_ends_while_the_callers_runtime_is_idle() {
    let mut server = Server::start();
    server.kill();
    let quotas = open_quotas(server.url(), daily_plan(5));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(quotas.try_acquire("key", 3)).unwrap();
    assert_eq!(quotas.outage(), Some(Outage::Disconnected));
    server.restart("");
    wait_for_recovery(&quotas);
    assert_eq!(remaining(&open_quotas(strict_settings(server.url()), daily_plan(5)), "key"), [2]);
}

#[test]
fn an_idle_close_is_no_outage() {
    let (server, quotas) = start_quotas(daily_plan(1));
    server.run::<()>("CONFIG SET timeout 1");
    try_acquire(&quotas, "key", 1).unwrap();
    wait_until(|| !server.run::<String>("CLIENT LIST").contains("cmd=eval"));
    assert_eq!(
        (expect_denial(&quotas, "key", 1).reason(), quotas.outage()),
        (Reason::Exhausted, None)
    );
}

#[test]
fn a_user_who_is_missing_after_a_restart_is_tried_again() {
    const ADD_USER: &str = "ACL SETUSER limiter on >p@ss ~* +@all";
    let mut server = Server::start();
    server.run::<()>(ADD_USER);
    let quotas = open_quotas(
        strict_settings(format!("redis://limiter:p%40ss@127.0.0.1:{}/3", server.port)),
        daily_plan(5),
    );
    try_acquire(&quotas, "key", 1).unwrap();
    assert!(server.run::<String>("INFO keyspace").contains("db3:keys=1"));
    server.restart("");
    assert_eq!(try_acquire(&quotas, "key", 1).unwrap_err().reason(), Reason::Unavailable);
    let refused_logins = || server.run::<String>("INFO errorstats");
    wait_until(|| {
        (4..99).any(|count| refused_logins().contains(&format!("WRONGPASS:count={count}")))
    });
    assert_eq!(quotas.outage(), Some(Outage::Unauthorized));
    server.run::<()>(ADD_USER);
    wait_for_recovery(&quotas);
    try_acquire(&quotas, "key", 1).unwrap();
}

#[test]
fn the_documented_acl_rules_are_enough_for_a_sentinel_and_another_database() {
    let (server, sentinel) = (Server::start(), Server::start_with(|| "--sentinel".into()));
    sentinel.run::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", server.port));
    sentinel.run::<()>(documented_acl("finder on"));
    sentinel.run::<()>("ACL SETUSER default off");
    server.run::<()>(documented_acl("limiter on"));
    server.run::<()>("ACL SETUSER limiter +select");
    let through = |login: &str| {
        let url = format!("redis://{login}127.0.0.1:{}/3", sentinel.port);
        let settings = Settings::sentinel([url], "main").credentials("limiter", "secret");
        open_quotas(strict_settings(settings).prefix("myapp:"), daily_plan(2))
    };
    let unauthenticated = through("");
    assert_eq!(
        (count_admitted(&unauthenticated, "key", 3), unauthenticated.outage()),
        (0, Some(Outage::Unauthorized))
    );
    assert_eq!(count_admitted(&through("finder:secret@"), "key", 3), 2);
    assert!(server.run::<String>("INFO keyspace").contains("db3:keys=1"));
}

#[test]
fn a_unix_socket_and_a_plain_password_work() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket").display().to_string();
    let _server = Server::start_with(|| format!("--unixsocket {path} --requirepass secret"));
    let settings = strict_settings(Settings::new(format!("redis+unix://{path}")));
    wait_until(|| std::path::Path::new(&path).exists());
    try_acquire(
        &open_quotas(settings.clone().credentials("default", "secret"), daily_plan(1)),
        "key",
        1,
    )
    .unwrap();
    let unauthenticated = open_quotas(settings, daily_plan(1));
    assert_eq!(
        (count_admitted(&unauthenticated, "new", 1), unauthenticated.outage()),
        (0, Some(Outage::Unauthorized))
    );
}
