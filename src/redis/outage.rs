//! Classifies the errors of redis-rs.

use std::error::Error;
use std::io;
use std::sync::Arc;

use ::redis::{ErrorKind, RedisError};

pub use crate::quotas::Outage;

/// An ACL denial inside a script or a handshake has no code of its own, and its text differs
/// between server versions.
const ACL_DENIALS: [&str; 3] = ["The user executing", "ACL failure", "no permissions"];

/// rustls reports certificate errors and the peer's alerts as `InvalidData`.
fn is_tls_error(error: &RedisError) -> bool {
    let source = error.source().and_then(<dyn Error>::downcast_ref::<Arc<dyn Error + Send + Sync>>);
    let io_error = source.and_then(|source| source.downcast_ref::<io::Error>());
    io_error.is_some_and(|error| error.kind() == io::ErrorKind::InvalidData)
}

impl Outage {
    pub(super) fn from_error(error: &RedisError) -> Self {
        let detail = error.detail().unwrap_or_default();
        match error.code() {
            _ if error.is_timeout() => Self::TimedOut,
            _ if is_tls_error(error) => Self::TlsRejected,
            // A server at `maxclients` sends this in response to any command, `AUTH` included.
            _ if error.is_io_error() || detail.contains("max number of clients") => {
                Self::Disconnected
            }
            _ if error.kind() == ErrorKind::AuthenticationFailed => Self::Unauthorized,
            _ if ACL_DENIALS.iter().any(|text| detail.contains(text)) => Self::Unauthorized,
            Some("NOAUTH" | "NOPERM" | "WRONGPASS" | "DENIED") => Self::Unauthorized,
            Some("NOTIME") => Self::TimeUnavailable,
            Some("READONLY" | "NOREPLICAS") => Self::ReadOnly,
            Some("OOM") => Self::OutOfMemory,
            _ => Self::Failed,
        }
    }

    /// Whether only a change of configuration can end it.
    pub(super) fn is_configuration_error(self) -> bool {
        matches!(
            self,
            Self::Unauthorized
                | Self::CredentialsUnavailable
                | Self::TlsRejected
                | Self::TimeUnavailable
        )
    }
}
