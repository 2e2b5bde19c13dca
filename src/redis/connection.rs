//! Opens one connection: credentials, TCP, TLS and authentication.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ::redis::aio::MultiplexedConnection;
use ::redis::{AsyncConnectionConfig, Client, Cmd, ConnectionInfo, RedisResult, Value};
use tokio::task::AbortHandle;

use super::outage::Outage;
use super::settings::{CredentialsProvider, Settings};
use crate::error::ConfigError;

/// The minimum timeout of work that no request waits for, which leaves time for a slow handshake.
const MIN_BACKGROUND_TIMEOUT: Duration = Duration::from_millis(1_500);

#[derive(Clone)]
pub(super) struct Connector {
    /// Overrides the user and password in the URL.
    pub credentials: Option<CredentialsProvider>,
    pub background_timeout: Duration,
    #[cfg(feature = "redis-tls")]
    tls: Option<super::tls::TlsClient>,
}

/// Its atomics publish no other data, so they are `Relaxed`. A stale value costs one retry or one
/// step of a timeout.
pub(super) struct Connection {
    inner: MultiplexedConnection,
    response_count: AtomicU64,
    is_broken: AtomicBool,
    /// The I/O task, where redis-rs does not own it.
    driver: Option<AbortHandle>,
}

impl Connector {
    #[cfg_attr(not(feature = "redis-tls"), allow(unused_variables))]
    pub fn new(settings: &Settings, infos: &[ConnectionInfo]) -> Result<Self, ConfigError> {
        #[cfg(feature = "redis-tls")]
        let tls = {
            let is_tls = |info: &ConnectionInfo| {
                matches!(info.addr(), ::redis::ConnectionAddr::TcpTls { .. })
            };
            if settings.tls.0 != Default::default() && !infos.iter().all(is_tls) {
                return Err(ConfigError::new(
                    "certificates and tls_server_name need URLs that start with rediss://",
                ));
            }
            infos.iter().any(is_tls).then(|| super::tls::TlsClient::new(&settings.tls.0))
        };
        Ok(Self {
            credentials: settings.credentials.0.clone(),
            background_timeout: settings.timeout.max(MIN_BACKGROUND_TIMEOUT),
            #[cfg(feature = "redis-tls")]
            tls: tls.transpose()?,
        })
    }

    /// The caller bounds the time.
    pub async fn connect(&self, mut info: ConnectionInfo) -> Result<Connection, Outage> {
        if let Some(provider) = &self.credentials {
            let (user, password) = provider().await.ok_or(Outage::CredentialsUnavailable)?;
            let login = info.redis_settings().clone().set_username(user).set_password(password);
            info = info.set_redis_settings(login);
        }
        let (inner, driver) = self.open(info).await.map_err(|error| Outage::from_error(&error))?;
        Ok(Connection { inner, response_count: 0.into(), is_broken: false.into(), driver })
    }

    async fn open(
        &self,
        info: ConnectionInfo,
    ) -> RedisResult<(MultiplexedConnection, Option<AbortHandle>)> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        #[cfg(feature = "redis-tls")]
        if let (Some(tls), ::redis::ConnectionAddr::TcpTls { host, port, .. }) =
            (&self.tls, info.addr())
        {
            let stream = tls.connect(host, *port).await?;
            let (connection, driver) =
                MultiplexedConnection::new_with_config(info.redis_settings(), stream, config)
                    .await?;
            return Ok((connection, Some(tokio::spawn(driver).abort_handle())));
        }
        let client = Client::open(info)?;
        Ok((client.get_multiplexed_async_connection_with_config(&config).await?, None))
    }
}

impl Connection {
    /// It grows while the server responds to any command on this connection.
    pub fn response_count(&self) -> u64 {
        self.response_count.load(Relaxed)
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    /// With `is_asking`, the command directly follows `ASKING`.
    pub async fn send(&self, command: &Cmd, is_asking: bool) -> RedisResult<Value> {
        let mut inner = self.inner.clone();
        let result = if is_asking {
            let mut pipeline = ::redis::pipe();
            pipeline.cmd("ASKING").add_command(command.clone());
            let values = Box::pin(inner.send_packed_commands(&pipeline, 1, 1)).await;
            values.map(|mut values| values.pop().unwrap_or(Value::Nil))
        } else {
            inner.send_packed_command(command).await
        };
        match &result {
            Err(error) if error.is_io_error() => self.is_broken.store(true, Relaxed),
            _ => _ = self.response_count.fetch_add(1, Relaxed),
        }
        result?.extract_error()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.iter().for_each(AbortHandle::abort);
    }
}
