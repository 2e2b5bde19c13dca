//! Login protection: 5 failures in 15 minutes for each account and 20 for each address, and then an
//! hour's ban. Real users and a guesser go on while a botnet tries a million made-up names.
//!
//! `cargo run --release --example login`

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use pollster::block_on;
use tidegate::{Ban, ConfigError, Denied, Plan, Quotas, Rate, SlidingWindow};

const MAX_KEYS: usize = 100_000;
const MADE_UP_NAMES: u32 = 1_000_000;

struct Logins {
    accounts: Quotas,
    addresses: Quotas,
}

impl Logins {
    fn new() -> Result<Self, ConfigError> {
        let failures = |most| {
            let window = SlidingWindow::new(Rate::new(most, Duration::from_secs(15 * 60)));
            let ban = Ban::new("failures", Duration::from_secs(60 * 60));
            Quotas::in_memory(Plan::new().limit("failures", window).ban(ban), MAX_KEYS)
        };
        Ok(Self { accounts: failures(5)?, addresses: failures(20)? })
    }

    /// Whether the password is right, unless the account or the address is locked out.
    async fn attempt(&self, from: Ipv4Addr, user: &str, password: &str) -> Result<bool, Denied> {
        // The attempt counts as a failure until it proves otherwise. Peeking here and charging
        // afterwards would let any number of parallel guesses through before the first had failed.
        let by_address = self.addresses.try_acquire(from.octets(), 1).await?;
        let is_right = self.accounts.try_acquire(user, 1).await.map(|by_account| {
            let is_right = password_is_right(user, password);
            // A `reset` here would give a guesser five more tries whenever the owner logged in.
            if is_right {
                by_account.cancel();
            }
            is_right
        });
        // Only a wrong password counts, so a locked-out user's retries ban none of its neighbours.
        if is_right != Ok(false) {
            by_address.cancel();
        }
        is_right
    }
}

/// Stands in for a check against stored password hashes.
fn password_is_right(user: &str, password: &str) -> bool {
    password.chars().eq(user.chars().rev())
}

fn main() -> Result<ExitCode, ConfigError> {
    let (logins, is_flooding) = (Logins::new()?, AtomicBool::new(true));
    // Bots, users and the guesser each have a range of addresses, and use a new one each time.
    let attempt = |range: u32, number: u32, user: &str, password: &str| {
        block_on(logins.attempt(Ipv4Addr::from_bits(range << 28 | number), user, password))
    };
    let (mut users, mut locked_out, mut checked) = (0, 0, 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..MADE_UP_NAMES).for_each(|bot| _ = attempt(1, bot, &format!("bot{bot}"), "123456"));
            is_flooding.store(false, Ordering::Relaxed);
        });
        while is_flooding.load(Ordering::Relaxed) {
            // A real user mistypes once, and then gets it right.
            let user = format!("user{users}");
            let password: String = user.chars().rev().collect();
            let is_in = attempt(2, users, &user, "typo").and(attempt(2, users, &user, &password));
            locked_out += u32::from(is_in != Ok(true));
            checked += u32::from(attempt(3, users, "alice", &format!("guess{users}")).is_ok());
            users += 1;
        }
    });
    let evicted = logins.accounts.occupancy().evicted;
    println!("{MADE_UP_NAMES} made-up names with room for {MAX_KEYS}: {evicted} forgotten");
    println!("{users} real users logged in meanwhile: {locked_out} locked out");
    println!("{users} guesses at alice's password: {checked} checked");
    if let Err(denied) = attempt(3, users, "alice", "one more") {
        println!("the guesser is still out: {denied}");
    }
    Ok(if locked_out == 0 && checked <= 5 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
