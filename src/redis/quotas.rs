//! The methods that only quotas on Redis have.

use std::error::Error;
use std::sync::Arc;

use super::handle::Handle;
use super::remote::Remote;
use super::settings::Settings;
use crate::clock::DefaultClock;
use crate::error::ConfigError;
use crate::policy::Plan;
use crate::quotas::memory::Memory;
use crate::quotas::{Outage, Quotas};

impl Quotas {
    /// Quotas that every process with the same server and `namespace` shares. `settings` is a URL,
    /// or [`Settings`] for a cluster, Sentinel and more; the [`redis`](super) module has
    /// the manual.
    ///
    /// Nothing is sent yet, so this succeeds while the server is down; [`connect`](Self::connect)
    /// checks it. A tokio runtime that calls the methods needs its I/O and its timer enabled.
    /// Dropping the last clone and the last permit blocks the thread until pending changes are
    /// stored, or the server has been silent for the timeout.
    ///
    /// # Errors
    ///
    /// If the plan, a URL or a setting is invalid.
    ///
    #[doc = redis_example!("let permit = quotas.try_acquire(\"acme\", [(\"tokens\", 800)]).await?;", "permit.settle(\"tokens\", 650)?;")]
    pub fn on_redis(
        plan: Plan,
        settings: impl Into<Settings>,
        namespace: &str,
    ) -> Result<Self, ConfigError> {
        let settings = settings.into();
        let memory = Memory::new(&plan, settings.max_keys, Box::new(DefaultClock::new()))?;
        let remote = Remote::new(&plan, &settings, namespace, memory.clone())?;
        Ok(Self::with_backend(Arc::new(Handle(remote)), memory))
    }

    /// Why the server, or some node of a cluster, is not deciding now; see [`Outage`] for an
    /// example. It is `None` in memory, and until a call has failed.
    pub fn outage(&self) -> Option<Outage> {
        self.remote()?.outage()
    }

    /// Checks the address, TLS, credentials and ACL now, with a write to every primary that has
    /// keys. In memory it does nothing.
    ///
    /// # Errors
    ///
    /// Why a server made no decision. The quotas stay usable, and keep trying to connect.
    ///
    #[doc = redis_example!("quotas.connect().await?;")]
    pub async fn connect(&self) -> Result<(), Outage> {
        match self.remote() {
            Some(remote) => remote.connect().await,
            None => Ok(()),
        }
    }

    /// Waits until the server has every plan, settlement, refund and release from before the call,
    /// and ends this process's leases. Changes are sent without it, so this is for a process that
    /// is about to exit, or to signal another process. In memory it does nothing.
    ///
    /// # Errors
    ///
    /// If some could not be sent. They are kept, and sent when the server is back, except those
    /// for a key that holds foreign data.
    ///
    #[doc = redis_example!("quotas.set_plan(\"acme\", \"tokens: 5000/min\".parse()?)?;", "quotas.flush().await?;")]
    pub async fn flush(&self) -> Result<(), Outage> {
        match self.remote() {
            Some(remote) => remote.flush().await,
            None => Ok(()),
        }
    }

    /// Adds the usage that stored format 1 holds under `namespace` to these quotas, deletes its
    /// keys, and says how many there were. `old` has the policies that wrote it, each under the
    /// name that it now goes by. If `namespace` is these quotas' own, it also moves the keys that
    /// were stored under another [`Settings::slot_groups`]. It is safe to repeat. In memory it does
    /// nothing.
    ///
    /// # Errors
    ///
    /// A [`ConfigError`] if `old` is invalid, or an [`Outage`]. Call it again to resume.
    ///
    #[doc = redis_example!("let moved = quotas.migrate(\"llm\", &\"tokens: 1000/min\".parse()?).await;", "println!(\"{moved:?}\");")]
    pub async fn migrate(
        &self,
        namespace: &str,
        old: &Plan,
    ) -> Result<u64, Box<dyn Error + Send + Sync>> {
        let Some(remote) = self.remote() else { return Ok(0) };
        let migration = remote.migrate(namespace, old)?;
        Ok(migration.await?)
    }

    fn remote(&self) -> Option<&Arc<Remote>> {
        self.backend::<Arc<Handle>>().map(|handle| &handle.0)
    }
}
