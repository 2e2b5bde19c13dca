//! A configuration error is reported, and is not an outage.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tidegate::redis::{OnOutage, Outage, Settings};
use tidegate::{Quotas, Reason};
use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, span};

use crate::block_on;
use crate::common::secs;
use crate::server::{Server, wait_until};
use crate::support::{
    count_admitted, daily_plan, documented_acl, open_quotas, remaining, try_acquire,
    wait_for_recovery,
};

/// Under the default `OnOutage`.
#[track_caller]
pub fn assert_rejected(settings: Settings, expected: Outage) -> Quotas {
    let quotas = open_quotas(settings.timeout(secs(30)), daily_plan(5));
    for _ in 0..2 {
        let denied = try_acquire(&quotas, "key", 1).unwrap_err();
        assert_eq!((denied.reason(), denied.outage()), (Reason::Unavailable, Some(expected)));
        assert!(
            denied.to_string().contains(&expected.to_string()) && denied.limit_name().is_none()
        );
    }
    assert!(block_on(quotas.connect()).is_err());
    quotas
}

#[test]
fn a_wrong_password_denies_until_the_server_accepts_it() {
    let mut server = Server::start_with(|| "--requirepass secret".into());
    assert_rejected(Settings::new(server.url()), Outage::Unauthorized);
    let wrong = Settings::new(server.url()).timeout(secs(30)).credentials("default", "wrong");
    let fail_open = open_quotas(wrong.clone().on_outage(OnOutage::Admit), daily_plan(5));
    assert_eq!(count_admitted(&fail_open, "open", 9), 9);

    let quotas = assert_rejected(wrong, Outage::Unauthorized);
    assert_eq!(block_on(quotas.connect()), Err(Outage::Unauthorized));
    server.kill();
    wait_until(|| quotas.outage() == Some(Outage::Disconnected));
    assert_eq!(try_acquire(&quotas, "key", 1).unwrap_err().outage(), Some(Outage::Unauthorized));
    server.restart("--requirepass wrong");
    assert_eq!((block_on(quotas.connect()), count_admitted(&quotas, "key", 2)), (Ok(()), 2));
    // From here on, a rejection is an outage.
    server.restart("--requirepass secret");
    assert_eq!(count_admitted(&quotas, "key", 9), 3);
}

#[test]
fn each_missing_permission_is_found_by_the_first_request() {
    let server = Server::start();
    let settings = Settings::new(server.url()).credentials("limiter", "secret").prefix("myapp:");
    server.run::<()>(documented_acl("limiter on"));
    assert_eq!(block_on(open_quotas(settings.clone(), daily_plan(5)).connect()), Ok(()));
    for rule in ["-evalsha", "-eval", "-time", "-mget", "-set", "-setrange", "-exists", "resetkeys"]
    {
        server.run::<()>(&format!("{} {rule}", documented_acl("limiter on")));
        assert_rejected(settings.clone(), Outage::Unauthorized);
    }
    server.run::<()>(documented_acl("limiter on"));
    let other_database =
        Settings::new(format!("redis://limiter:secret@127.0.0.1:{}/3", server.port));
    assert_rejected(other_database.prefix("myapp:"), Outage::Unauthorized);
    assert!(Outage::Unauthorized.to_string().contains("+time"));
}

#[test]
fn a_server_without_time_is_named() {
    let server = Server::start_with(|| "--rename-command TIME HIDDEN".into());
    assert_rejected(Settings::new(server.url()), Outage::TimeUnavailable);
}

#[test]
fn a_server_at_maxclients_is_an_outage() {
    let server = Server::start_with(|| "--requirepass secret --maxclients 1".into());
    let settings = Settings::new(server.url()).timeout(secs(30)).credentials("default", "secret");
    let [first, second] = [(); 2].map(|()| open_quotas(settings.clone(), daily_plan(5)));
    block_on(first.connect()).unwrap();
    assert_eq!(
        (count_admitted(&second, "key", 9), second.outage()),
        (5, Some(Outage::Disconnected))
    );
}

#[test]
fn rotated_credentials_are_fetched_for_each_connection() {
    let (server, rotation) = (Server::start(), Arc::new(AtomicUsize::new(0)));
    server.run::<()>("ACL SETUSER limiter on >token0 ~* +@all");
    let current = Arc::clone(&rotation);
    let settings = Settings::new(server.url()).timeout(secs(30)).credentials_provider(move || {
        let token = format!("token{}", current.load(SeqCst));
        async { Ok::<_, ()>(("limiter".into(), token)) }
    });
    let instances = [(); 2].map(|()| open_quotas(settings.clone(), daily_plan(240)));
    let mut admitted_count = 0;
    for index in 1..=3 {
        admitted_count += instances.iter().map(|it| count_admitted(it, "key", 80)).sum::<usize>();
        rotation.store(index, SeqCst);
        server.run::<()>(&format!("ACL SETUSER limiter resetpass >token{index}"));
        server.run::<()>("CLIENT KILL USER limiter");
    }
    assert_eq!(admitted_count, 240);
    let failing = Settings::new(server.url()).credentials_provider(|| async { Err(()) });
    assert_rejected(failing, Outage::CredentialsUnavailable);
}

#[test]
fn a_connection_that_is_slower_than_the_timeout_still_opens() {
    let server = Server::start_with(|| "--requirepass secret".into());
    let settings = Settings::new(server.url()).credentials_provider(|| async {
        tokio::time::sleep(std::time::Duration::from_millis(700)).await;
        Ok::<_, ()>(("default".into(), "secret".into()))
    });
    let quotas = open_quotas(settings.on_outage(OnOutage::Refuse), daily_plan(5));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    wait_until(|| runtime.block_on(quotas.try_acquire("key", 1)).is_ok());
    assert_eq!(remaining(&quotas, "key"), [4]);
}

/// Records each of tidegate's events as a line.
struct EventLog(Arc<Mutex<Vec<String>>>);

impl Subscriber for EventLog {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("tidegate")
    }

    fn event(&self, event: &Event) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        self.0.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn each_outage_logs_its_start_and_end_without_secrets() {
    let lines = Arc::new(Mutex::new(Vec::new()));
    tracing::subscriber::set_global_default(EventLog(Arc::clone(&lines))).unwrap();
    let mut server = Server::start_with(|| "--requirepass other".into());
    let settings = Settings::new(server.url()).timeout(secs(30)).credentials("default", "hunter2");
    let quotas = Quotas::on_redis(daily_plan(5), settings.max_keys(1), "logged").unwrap();
    assert_eq!(count_admitted(&quotas, "sk-secret", 3), 0);
    server.restart("--requirepass hunter2");
    wait_for_recovery(&quotas);
    server.kill();
    assert_eq!(["sk-secret", "b", "c"].map(|key| count_admitted(&quotas, key, 1)), [1; 3]);
    drop(quotas);
    let expected = [
        "ERROR message=Redis configuration error",
        "INFO message=Redis outage ended",
        "WARN message=Redis outage started",
        "WARN message=max_keys keys have unreported changes",
        "WARN message=Quotas dropped with changes not sent",
    ];
    let mut lines = lines.lock().unwrap().clone();
    assert!(!lines.iter().any(|line| line.contains("hunter2") || line.contains("sk-secret")));
    lines.retain(|line| line.contains("\"logged\""));
    let is_logged_once =
        |start: &&str| lines.iter().filter(|line| line.starts_with(start)).count() == 1;
    assert!(expected.iter().all(is_logged_once), "{lines:#?}");
}
