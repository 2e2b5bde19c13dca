//! Queries Sentinels for the primary.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ::redis::ConnectionInfo;
use tokio::sync::mpsc;

use super::connection::Connector;
use super::node::Node;
use super::outage::Outage;
use crate::sync::lock;

pub(super) struct Sentinels(Vec<Arc<Sentinel>>);

struct Sentinel {
    node: Arc<Node>,
    primary_name: String,
    /// Its last response, unless it has failed since.
    latest: Mutex<Option<Primary>>,
}

#[derive(Clone)]
pub(super) struct Primary {
    pub host: String,
    pub port: u16,
    /// The number of the failover that made it the primary.
    pub epoch: u64,
}

impl Sentinels {
    pub fn new(infos: &[ConnectionInfo], primary_name: &str, connector: &Connector) -> Self {
        // A Sentinel uses the credentials in its URL, and has no databases to select.
        let mut connector = connector.clone();
        connector.credentials = None;
        let sentinel = |info: &ConnectionInfo| {
            let info = info.clone().set_redis_settings(info.redis_settings().clone().set_db(0));
            let node = Node::new(info, &connector);
            Arc::new(Sentinel { node, primary_name: primary_name.into(), latest: None.into() })
        };
        Self(infos.iter().map(sentinel).collect())
    }

    /// The newest primary that any Sentinel has named, as soon as one responds and that is no older
    /// than `min_epoch`. The fastest may be partitioned and stale, so the others are awaited in the
    /// background, and count from the next call on.
    pub async fn find_primary(&self, min_epoch: u64, timeout: Duration) -> Result<Primary, Outage> {
        let (sender, mut responses) = mpsc::unbounded_channel();
        for (sentinel, sender) in self.0.iter().cloned().zip(vec![sender; self.0.len()]) {
            tokio::spawn(async move { _ = sender.send(sentinel.refresh(timeout).await) });
        }
        let mut failure = Outage::Failed;
        while let Some(response) = responses.recv().await {
            match response.map(|primary| self.select_newest(primary)) {
                Ok(primary) if primary.epoch >= min_epoch => return Ok(primary),
                Err(outage) if !failure.is_configuration_error() => failure = outage,
                _ => {}
            }
        }
        Err(failure)
    }

    fn select_newest(&self, primary: Primary) -> Primary {
        let others = self.0.iter().filter_map(|sentinel| lock(&sentinel.latest).clone());
        others
            .fold(primary, |newest, other| if other.epoch > newest.epoch { other } else { newest })
    }
}

impl Sentinel {
    async fn refresh(&self, timeout: Duration) -> Result<Primary, Outage> {
        let response = self.query_primary(timeout).await;
        *lock(&self.latest) = response.clone().ok();
        response.inspect_err(|_| self.node.disconnect())
    }

    async fn query_primary(&self, timeout: Duration) -> Result<Primary, Outage> {
        let command =
            |subcommand| ::redis::cmd("SENTINEL").arg(subcommand).arg(&self.primary_name).clone();
        let fields: HashMap<String, String> = self.node.query(&command("MASTER"), timeout).await?;
        let epoch = fields.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
        // Unlike the fields above, this gives the new primary as soon as it has been promoted.
        let (host, port) = self.node.query(&command("GET-MASTER-ADDR-BY-NAME"), timeout).await?;
        Ok(Primary { host, port, epoch })
    }
}
