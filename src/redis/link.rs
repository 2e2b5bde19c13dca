//! Sends a script call to the server that has its keys, and tracks whether that server responds.
//!
//! A cluster's layout is discovered from its redirections, which needs no ACL permission. After a
//! failure, a group's requests fail at once, until a probe has found a server that takes its writes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ::redis::{ConnectionInfo, RedisError, Value};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use super::address::{parse_urls, with_address};
use super::connection::Connector;
use super::keys::{Key, Names};
use super::node::{LateResponse, Node, SendError};
use super::outage::Outage;
use super::request::Request;
use super::routes::Routes;
use super::runtime::with_timeout;
use super::sentinel::Sentinels;
use super::settings::{Settings, Topology};
use super::wire::{CallHeader, ScriptReference, build_command};
use crate::error::ConfigError;
use crate::sync::lock;

/// Bounds the redirections, and the attempts on other nodes, of one call.
const MAX_HOPS: usize = 8;
/// The longest delay before the next node is tried beside one that has not connected yet.
const MAX_CONNECT_STAGGER: Duration = Duration::from_millis(100);

pub(super) struct Link {
    pub names: Names,
    pub timeout: Duration,
    /// Identifies this instance to the server. It is random, exact in a double, and never 0.
    pub writer_id: u64,
    pub connector: Connector,
    /// The scheme, credentials and database of a primary that a Sentinel names.
    template: ConnectionInfo,
    sentinels: Option<Sentinels>,
    /// Only ever set. A stale `false` costs a call that the cluster rejects without running it.
    is_cluster: AtomicBool,
    /// Whether any call has succeeded. Only ever set. A stale `false` costs one more ACL check, or
    /// denies a request that raced with the first success.
    has_succeeded: AtomicBool,
    routes: Mutex<Routes>,
}

/// Why a call has no response.
pub(super) enum Failure {
    Outage(Outage),
    TimedOut(LateResponse),
    /// Its keys are not all on one node, so each request has to be sent alone.
    Scattered,
}

impl Failure {
    pub fn outage(&self) -> Outage {
        match self {
            Self::Outage(outage) => *outage,
            Self::TimedOut(_) => Outage::TimedOut,
            Self::Scattered => Outage::Failed,
        }
    }
}

impl Link {
    pub fn new(settings: &Settings, namespace: &str) -> Result<Self, ConfigError> {
        let infos = parse_urls(&settings.urls.0)?;
        let connector = Connector::new(settings, &infos)?;
        let (sentinels, seeds) = match &settings.topology {
            Topology::Sentinel { primary } => {
                (Some(Sentinels::new(&infos, primary, &connector)), Vec::new())
            }
            _ => (None, infos.iter().map(|info| Node::new(info.clone(), &connector)).collect()),
        };
        Ok(Self {
            names: Names::new(&settings.prefix, namespace, settings.group_count),
            timeout: settings.timeout,
            writer_id: (ahash::RandomState::new().hash_one(Instant::now()) >> 12) + 1,
            connector,
            template: infos[0].clone(),
            sentinels,
            is_cluster: (settings.topology == Topology::Cluster).into(),
            has_succeeded: false.into(),
            routes: Mutex::new(Routes::new(seeds, settings.group_count)),
        })
    }

    pub fn is_cluster(&self) -> bool {
        self.is_cluster.load(Relaxed)
    }

    /// Requests can share a call if this is the same for their keys.
    pub fn route_index(&self, key: &Key) -> usize {
        if self.is_cluster() { self.names.group_index(key) } else { 0 }
    }

    /// Fails if the key's server is known to be down.
    pub fn check(&self, key: &Key) -> Result<(), Outage> {
        lock(&self.routes).groups[self.route_index(key)].outage.map_or(Ok(()), Err)
    }

    /// Each group that is down, and why.
    pub fn outages(&self) -> Vec<(usize, Outage)> {
        lock(&self.routes).outages().collect()
    }

    /// The configuration error of an instance whose calls have never succeeded.
    pub fn rejection(&self) -> Option<Outage> {
        if self.has_succeeded.load(Relaxed) { None } else { lock(&self.routes).rejection }
    }

    /// Runs requests whose keys have one route.
    pub async fn call(&self, requests: &[Request]) -> Result<Value, Failure> {
        self.check(&requests[0].key).map_err(Failure::Outage)?;
        self.attempt_call(requests, !self.has_succeeded.load(Relaxed), self.timeout).await
    }

    /// Ends the outage of the request's route, if the request succeeds.
    pub async fn probe(&self, request: Request, timeout: Duration) -> Result<(), Outage> {
        let (key, route) = (request.key, self.route_index(&request.key));
        let result = self.attempt_call(&[request], true, timeout).await;
        result.map_err(|failure| failure.outage())?;
        let mut routes = lock(&self.routes);
        // The call may have revealed a cluster, which changes the key's route.
        let ended = [route, self.route_index(&key)].map(|index| routes.groups[index].outage.take());
        if ended != [None; 2] && routes.outages().next().is_none() {
            drop(routes);
            tracing::info!(namespace = self.names.namespace, "Redis outage ended");
        }
        Ok(())
    }

    async fn attempt_call(
        &self,
        requests: &[Request],
        checks_acl: bool,
        timeout: Duration,
    ) -> Result<Value, Failure> {
        let (header, mut node) = (CallHeader { checks_acl, writer_id: self.writer_id }, None);
        let result = self.send_with_redirects(requests, header, timeout, &mut node).await;
        match &result {
            Ok(_) if checks_acl => self.has_succeeded.store(true, Relaxed),
            Ok(_) | Err(Failure::Scattered) => {}
            Err(failure) => self.record_failure(&requests[0].key, node.as_ref(), failure.outage()),
        }
        result
    }

    /// Sends a call to the node that will run it. `last_node` is set to each node that is tried.
    async fn send_with_redirects(
        &self,
        requests: &[Request],
        header: CallHeader,
        timeout: Duration,
        last_node: &mut Option<Arc<Node>>,
    ) -> Result<Value, Failure> {
        let key = &requests[0].key;
        let (mut node, mut is_owner) = self.find_node(key).await.map_err(Failure::Outage)?;
        let (mut reference, mut is_asking) = (ScriptReference::Digest, false);
        let mut unreachable: Option<Arc<Node>> = None;
        for _ in 0..MAX_HOPS {
            let command = build_command(reference, header, &self.names, requests);
            let sent = last_node.insert(Arc::clone(&node)).send(command, is_asking, timeout);
            let error = match sent.await {
                Ok(value) => {
                    if !is_owner && !is_asking {
                        lock(&self.routes).groups[self.route_index(key)].owner = Some(node);
                    }
                    return Ok(value);
                }
                Err(SendError::TimedOut(late)) => return Err(Failure::TimedOut(late)),
                // Another node may know of a failover.
                Err(SendError::Unreachable(Outage::Disconnected))
                    if self.is_cluster() && unreachable.is_none() =>
                {
                    let other = Box::pin(self.connect_to_any()).await.map_err(Failure::Outage)?;
                    unreachable = Some(std::mem::replace(&mut node, other));
                    (is_asking, is_owner) = (false, false);
                    continue;
                }
                Err(SendError::Unreachable(outage)) => return Err(Failure::Outage(outage)),
                Err(SendError::Redis(error)) => error,
            };
            if matches!(error.code(), Some("MOVED" | "ASK" | "CROSSSLOT" | "TRYAGAIN")) {
                self.become_cluster();
            }
            match error.code() {
                // EVAL caches the script on just the node that lacks it, and cannot miss again.
                Some("NOSCRIPT") if reference == ScriptReference::Digest => {
                    reference = ScriptReference::Source;
                }
                Some("ASK" | "CROSSSLOT" | "TRYAGAIN") if requests.len() > 1 => {
                    return Err(Failure::Scattered);
                }
                Some(code @ ("MOVED" | "ASK")) => {
                    node = self
                        .parse_redirect(&node, &error)
                        .ok_or(Failure::Outage(Outage::Failed))?;
                    (is_asking, is_owner) = (code == "ASK", false);
                }
                _ => return Err(Failure::Outage(Outage::from_error(&error))),
            }
        }
        Err(Failure::Outage(Outage::Failed))
    }

    /// The owner of the single route is not necessarily that of the first group.
    fn become_cluster(&self) {
        if !self.is_cluster.swap(true, Relaxed) {
            lock(&self.routes).groups[0].owner = None;
        }
    }

    /// Where to send a call first, and whether that node is known to have the key.
    pub async fn find_node(&self, key: &Key) -> Result<(Arc<Node>, bool), Outage> {
        if let Some(owner) = &lock(&self.routes).groups[self.route_index(key)].owner {
            return Ok((Arc::clone(owner), true));
        }
        Ok(match &self.sentinels {
            Some(sentinels) => (Box::pin(self.query_sentinels(sentinels)).await?, true),
            None => (Box::pin(self.connect_to_any()).await?, false),
        })
    }

    /// The first node that accepts a connection. Attempts overlap, and all start within half of
    /// the timeout, so a silent node does not hide the others.
    async fn connect_to_any(&self) -> Result<Arc<Node>, Outage> {
        let nodes = lock(&self.routes).candidates();
        if let [node] = &nodes[..] {
            return Ok(Arc::clone(node));
        }
        let stagger = (self.timeout / 2 / nodes.len() as u32).min(MAX_CONNECT_STAGGER);
        let connect = |(index, node): (u32, Arc<Node>)| async move {
            if index > 0 {
                tokio::time::sleep(stagger * index).await;
            }
            with_timeout(self.timeout, node.connect()).await.flatten().map(|_| node)
        };
        let mut attempts: FuturesUnordered<_> = (0..).zip(nodes).map(connect).collect();
        let mut failure = Outage::Disconnected;
        while let Some(result) = attempts.next().await {
            match result {
                Ok(node) => {
                    lock(&self.routes).prefer_node(&node);
                    return Ok(node);
                }
                Err(outage) if !failure.is_configuration_error() => failure = outage,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// Discovers the primary of every group, so that another node is known when the only one in
    /// use fails. Returns whether a server responded.
    pub async fn discover_nodes(&self) -> bool {
        if self.sentinels.is_some() {
            return true;
        }
        let Ok((node, _)) = self.find_node(&Key::probe(0)).await else { return false };
        let locate_group = async |group| {
            let (mut command, mut name) = (::redis::cmd("EXISTS"), Vec::new());
            self.names.write_name(&Key::probe(group), &mut name);
            command.arg(name);
            match node.send(command, false, self.connector.background_timeout).await {
                Err(SendError::Redis(error)) if error.code() == Some("MOVED") => {
                    self.become_cluster();
                    self.parse_redirect(&node, &error).is_some()
                }
                result => result.is_ok(),
            }
        };
        !join_all((0..self.names.group_count()).map(locate_group)).await.contains(&false)
    }

    /// Follows a failover that leaves the old primary running, and so causes no error.
    pub async fn follow_sentinels(&self) {
        if let Some(sentinels) = &self.sentinels {
            // While no Sentinel responds, the primary stays as it is.
            let _ = self.query_sentinels(sentinels).await;
        }
    }

    async fn query_sentinels(&self, sentinels: &Sentinels) -> Result<Arc<Node>, Outage> {
        let min_epoch = {
            let routes = lock(&self.routes);
            // With no primary that works, any response is worth trying.
            if routes.groups[0].owner.is_some() { routes.epoch } else { 0 }
        };
        let primary = sentinels.find_primary(min_epoch, self.timeout).await?;
        let node = self.get_node(&self.template, &primary.host, primary.port);
        let mut routes = lock(&self.routes);
        (routes.epoch, routes.groups[0].owner) = (primary.epoch, Some(Arc::clone(&node)));
        Ok(node)
    }

    fn parse_redirect(&self, from: &Node, error: &RedisError) -> Option<Arc<Node>> {
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        Some(self.get_node(&from.info, host, port.parse().ok()?))
    }

    /// The node at an address that a server announced, with the other settings of `template`.
    pub fn get_node(&self, template: &ConnectionInfo, host: &str, port: u16) -> Arc<Node> {
        let node = Node::new(with_address(template, host, port), &self.connector);
        lock(&self.routes).get_or_insert(node)
    }

    fn record_failure(&self, key: &Key, node: Option<&Arc<Node>>, outage: Outage) {
        let mut routes = lock(&self.routes);
        let (was_healthy, rejection) = (routes.outages().next().is_none(), routes.rejection);
        routes.record_failure(self.route_index(key), node, outage);
        let is_new_rejection = routes.rejection != rejection && !self.has_succeeded.load(Relaxed);
        drop(routes);
        let namespace = &self.names.namespace;
        if is_new_rejection {
            tracing::error!(namespace, cause = %outage, "Redis configuration error");
        } else if was_healthy {
            tracing::warn!(namespace, cause = %outage, "Redis outage started");
        }
    }
}
