//! A server that runs the shipped script, unchanged, on a `ManualClock`.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::Script;
use tidegate::{Clock, ManualClock, Plan, Quotas, Timestamp};

use crate::block_on;
use crate::proxy::Proxy;
use crate::server::Server;
use crate::support::{open_quotas, strict_settings};

/// The server's time when the clock reads zero: as large as real readings are, and on the edge of
/// every window that the tests use.
pub const EPOCH_MICROS: u64 = 2_975 * 7 * 86_400 * 1_000_000;

pub struct Simulated {
    pub clock: ManualClock,
    pub server: Server,
    proxy: Proxy,
}

impl Simulated {
    pub fn start() -> Self {
        let (server, clock) = (Server::start(), ManualClock::new());
        let (time, digest) = (clock.clone(), Arc::new(OnceLock::new()));
        let proxy = Proxy::rewriting(server.port, move |arguments| {
            if arguments[0] == b"EVAL" {
                arguments[1].splice(..0, include_bytes!("simulated.lua").iter().copied());
                let script = Script::new(str::from_utf8(&arguments[1]).unwrap());
                digest.get_or_init(|| script.get_hash().as_bytes().to_vec());
            } else if let (b"EVALSHA", Some(digest)) = (&*arguments[0], digest.get()) {
                arguments[1].clone_from(digest);
            } else {
                return;
            }
            arguments.push((EPOCH_MICROS + time.now().as_nanos() / 1_000).to_string().into());
        });
        Self { clock, server, proxy }
    }

    pub fn url(&self) -> String {
        self.proxy.url()
    }

    /// Another process's quotas.
    pub fn join(&self, plan: Plan) -> Quotas {
        open_quotas(strict_settings(self.url()), plan)
    }

    /// Quotas on an empty server whose clock reads zero.
    pub fn reset_and_open(&self, plan: Plan) -> Quotas {
        self.server.run::<()>("FLUSHALL");
        self.clock.set(Duration::ZERO);
        self.join(plan)
    }
}

/// The server's clock. It moves only once the server has the changes that were made before.
#[derive(Clone)]
pub struct ServerClock(ManualClock, Quotas);

impl ServerClock {
    pub fn set(&self, time: Duration) {
        block_on(self.1.flush()).unwrap();
        self.0.set(time);
    }

    pub fn advance(&self, duration: Duration) {
        self.set(Duration::from_nanos(self.now().as_nanos()) + duration);
    }
}

impl Clock for ServerClock {
    fn now(&self) -> Timestamp {
        self.0.now()
    }
}

/// Quotas in a new namespace of this thread's server, whose clock is set to zero.
pub fn quotas(plan: Plan) -> (Quotas, ServerClock) {
    thread_local!(static SIMULATED: Simulated = Simulated::start());
    SIMULATED.with(|simulated| {
        simulated.clock.set(Duration::ZERO);
        let namespace = fastrand::u64(..).to_string();
        let quotas = Quotas::on_redis(plan, strict_settings(simulated.url()), &namespace).unwrap();
        (quotas.clone(), ServerClock(simulated.clock.clone(), quotas))
    })
}
