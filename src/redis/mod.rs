//! [`Quotas`](crate::Quotas) across many processes, kept in Redis or Valkey. Start at
//! [`Quotas::on_redis`](crate::Quotas::on_redis).
//!
#![doc = include_str!("../../docs/redis.md")]

/// An example with `quotas` on a server. It is only compiled.
macro_rules! redis_example {
    ($($line:literal),+) => {
        concat!(
            "```no_run\n# #[allow(unused_imports)] use {std::time::Duration, tidegate::{*, redis::*}};\n",
            "# async fn run() -> Result<(), Box<dyn std::error::Error>> {\n",
            "let plan = \"requests: 60/min; tokens: 1000/min\".parse::<Plan>()?.in_flight(4);\n",
            "let quotas = Quotas::on_redis(plan, \"redis://127.0.0.1\", \"llm\")?;\n",
            $($line, "\n",)+
            "# Ok(()) }\n```"
        )
    };
}

mod address;
mod backend;
mod batch;
mod cache;
mod changes;
mod connection;
mod delivery;
mod estimate;
mod fair_queue;
mod fallback;
mod handle;
mod in_flight;
mod keys;
mod lease;
mod limits;
mod link;
mod maintenance;
mod migration;
mod node;
mod numbers;
mod operations;
mod outage;
mod outbox;
mod permit;
mod plan;
mod plan_changes;
mod quotas;
mod receipt;
mod reconcile;
mod remote;
mod request;
mod routes;
mod runtime;
mod sentinel;
mod settings;
mod snapshot;
#[cfg(feature = "redis-tls")]
mod tls;
mod wire;

pub use self::outage::Outage;
pub use self::settings::{OnOutage, Settings};
