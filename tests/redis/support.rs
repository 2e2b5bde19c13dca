use std::time::Duration;

use futures_util::future::join_all;
use tidegate::redis::{OnOutage, Settings};
use tidegate::{AnyPolicy, Denied, FixedWindow, Permit, Plan, Quotas, Rate, Reason, TokenBucket};

use crate::block_on;
use crate::common::{Outcome, YEAR, secs};
use crate::server::{Server, wait_until};

pub fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

pub fn tokens(policy: impl Into<AnyPolicy>) -> Plan {
    Plan::new().limit("tokens", policy)
}

/// Too slow to refill during a test.
pub fn daily_plan(amount: u64) -> Plan {
    tokens(TokenBucket::new(Rate::per_day(1)).burst(amount))
}

/// The server decides everything, however slow the process.
pub fn strict_settings(settings: impl Into<Settings>) -> Settings {
    settings.into().timeout(secs(30)).on_outage(OnOutage::Refuse).remember_refusals(Duration::ZERO)
}

pub fn open_quotas(settings: impl Into<Settings>, plan: Plan) -> Quotas {
    Quotas::on_redis(plan, settings, "test").unwrap()
}

/// A new server, and quotas that only it decides.
pub fn start_quotas(plan: Plan) -> (Server, Quotas) {
    let server = Server::start();
    let quotas = open_quotas(strict_settings(server.url()), plan);
    (server, quotas)
}

pub fn try_acquire(quotas: &Quotas, key: impl AsRef<[u8]>, cost: u64) -> Outcome {
    block_on(quotas.try_acquire(key, cost)).map(|permit| *permit)
}

/// The denial that a limit must have given.
#[track_caller]
pub fn expect_denial(quotas: &Quotas, key: impl AsRef<[u8]>, cost: u64) -> Denied {
    let denied = try_acquire(quotas, key, cost).unwrap_err();
    assert_ne!(denied.reason(), Reason::Unavailable, "{:?}", quotas.outage());
    denied
}

pub fn charge(quotas: &Quotas, key: &str, cost: u64) {
    block_on(quotas.try_acquire(key, 0)).unwrap().settle("tokens", cost).unwrap();
}

pub fn remaining(quotas: &Quotas, key: impl AsRef<[u8]>) -> Vec<u64> {
    block_on(quotas.usage(key)).into_iter().map(|limit| limit.remaining).collect()
}

/// How many of `calls` requests, one after another, are admitted.
pub fn count_admitted(quotas: &Quotas, key: &str, calls: usize) -> usize {
    (0..calls).filter(|_| try_acquire(quotas, key, 1).is_ok()).count()
}

/// How many of `calls` concurrent requests, spread evenly over `keys` keys, are admitted.
pub async fn count_admitted_concurrently(quotas: &Quotas, calls: usize, keys: usize) -> usize {
    let requests = (0..calls).map(|call| quotas.try_acquire((call % keys).to_string(), 1));
    join_all(requests).await.iter().filter(|result| result.is_ok()).count()
}

/// Waits until the server decides again, and has received all changes.
pub fn wait_for_recovery(quotas: &Quotas) {
    wait_until(|| quotas.outage().is_none() && block_on(quotas.flush()).is_ok());
}

/// The manual's command `ACL SETUSER` that goes on with `arguments`.
pub fn documented_acl(arguments: &str) -> &'static str {
    let (manual, start) =
        (include_str!("../../docs/redis.md"), format!("ACL SETUSER {arguments} "));
    manual.lines().find(|line| line.starts_with(&start)).unwrap()
}

/// The names of all that a server holds, but for probes.
pub fn list_key_names(server: &Server) -> Vec<String> {
    let names = server.run::<Vec<Vec<u8>>>("KEYS *");
    let names = names.iter().map(|name| String::from_utf8_lossy(name).into_owned());
    names.filter(|name| !name.ends_with(&"0".repeat(36))).collect()
}

/// A window that does not turn during a test, so that refunds are exact.
pub fn window_plan(amount: u64) -> Plan {
    tokens(FixedWindow::new(Rate::new(amount, 5 * YEAR)))
}

/// `size` in an optimized build, and a tenth of it otherwise.
pub const fn scaled(size: usize) -> usize {
    if cfg!(debug_assertions) { size / 10 } else { size }
}

/// Permits of `cost` for each of `keys`, requested concurrently.
pub fn acquire_permits(
    quotas: &Quotas,
    keys: impl IntoIterator<Item = String>,
    cost: u64,
) -> Vec<Permit> {
    let requests = keys.into_iter().map(|key| quotas.try_acquire(key, cost));
    block_on(join_all(requests)).into_iter().map(Result::unwrap).collect()
}

pub fn current_thread_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
