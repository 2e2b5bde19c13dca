//! One server, and a connection to it for each runtime, opened when first needed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ::redis::{Cmd, ConnectionInfo, FromRedisValue, RedisError, RedisResult, Value};
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::connection::{Connection, Connector};
use super::outage::Outage;
use super::runtime::{PerRuntime, with_idle_timeout, with_timeout};
use crate::sync::lock;

pub(super) struct Node {
    pub info: ConnectionInfo,
    connector: Connector,
    /// Connections of an earlier generation are not used again. It publishes no other data, so it
    /// is `Relaxed`.
    generation: AtomicU64,
    attempts: PerRuntime<Mutex<Option<Attempt>>>,
}

/// A task that connects, and then its result: the connection and its generation. The task outlives
/// a caller's timeout, so that a slow handshake still completes.
type Attempt = watch::Receiver<Option<Result<(Arc<Connection>, u64), Outage>>>;

/// The response to a command that has timed out, which the server may still run.
pub(super) type LateResponse = BoxFuture<'static, RedisResult<Value>>;

pub(super) enum SendError {
    /// There is no connection.
    Unreachable(Outage),
    /// The connection was silent for the whole timeout.
    TimedOut(LateResponse),
    Redis(RedisError),
}

impl SendError {
    pub fn outage(&self) -> Outage {
        match self {
            Self::Unreachable(outage) => *outage,
            Self::TimedOut(_) => Outage::TimedOut,
            Self::Redis(error) => Outage::from_error(error),
        }
    }
}

impl Node {
    pub fn new(info: ConnectionInfo, connector: &Connector) -> Arc<Self> {
        let (connector, attempts) = (connector.clone(), PerRuntime::new());
        Arc::new(Self { info, connector, generation: 0.into(), attempts })
    }

    /// Each runtime's next command resolves the address again, connects and authenticates.
    pub fn disconnect(&self) {
        self.generation.fetch_add(1, Relaxed);
    }

    /// Returns the current runtime's connection, and whether it is new.
    pub async fn connect(self: &Arc<Self>) -> Result<(Arc<Connection>, bool), Outage> {
        let mut attempt = {
            let slot = self.attempts.get_or_init(|_| Mutex::default());
            let mut slot = lock(&slot);
            if let Some(attempt) = &*slot
                && let Some(Ok((connection, generation))) = &*attempt.borrow()
                && !connection.is_broken()
                && *generation == self.generation.load(Relaxed)
            {
                return Ok((Arc::clone(connection), false));
            }
            // The sender is dropped when its task ends.
            slot.take_if(|attempt| attempt.has_changed().is_err() || attempt.borrow().is_some());
            slot.get_or_insert_with(|| self.start_attempt()).clone()
        };
        let result = attempt.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        Ok((result.unwrap_or(Err(Outage::Disconnected))?.0, true))
    }

    fn start_attempt(self: &Arc<Self>) -> Attempt {
        let (node, (sender, attempt)) = (Arc::clone(self), watch::channel(None));
        tokio::spawn(async move {
            let connecting = node.connector.connect(node.info.clone());
            let result = with_timeout(node.connector.background_timeout, connecting).await;
            let generation = node.generation.load(Relaxed);
            sender.send_replace(Some(result.flatten().map(|opened| (opened.into(), generation))));
        });
        attempt
    }

    /// Waits for as long as the server keeps responding to other commands: only silence times out.
    pub async fn send(
        self: &Arc<Self>,
        command: Cmd,
        is_asking: bool,
        timeout: Duration,
    ) -> Result<Value, SendError> {
        let (command, mut may_retry) = (Arc::new(command), true);
        loop {
            let connected = with_timeout(timeout, self.connect()).await.flatten();
            let (connection, is_new) = connected.map_err(SendError::Unreachable)?;
            let (owned_connection, command) = (Arc::clone(&connection), Arc::clone(&command));
            let mut response: LateResponse =
                Box::pin(async move { owned_connection.send(&command, is_asking).await });
            match with_idle_timeout(timeout, || connection.response_count(), &mut response).await {
                // Servers and proxies close idle connections, which shows only at the next command.
                Ok(Err(error)) if error.is_io_error() && may_retry && !is_new => may_retry = false,
                Ok(result) => return result.map_err(SendError::Redis),
                Err(_) => return Err(SendError::TimedOut(response)),
            }
        }
    }

    pub async fn query<T: FromRedisValue>(
        self: &Arc<Self>,
        command: &Cmd,
        timeout: Duration,
    ) -> Result<T, Outage> {
        let value = self.send(command.clone(), false, timeout).await;
        ::redis::from_redis_value(value.map_err(|error| error.outage())?)
            .map_err(|_| Outage::Failed)
    }
}
