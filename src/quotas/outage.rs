//! Why the server made no decision.

use std::error::Error;
use std::fmt;

use crate::name::LimitName;
use crate::outcome::{Denied, Reason};

/// Why the server made no decision. Its own message is left out, as that can quote a secret.
///
#[doc = quotas_example!("let result: Result<(), Outage> = quotas.reset(\"acme\").await;", "assert_eq!(result, Ok(()), \"memory has no outages\");")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// The server sent no response within the timeout. It may still run the request.
    TimedOut,
    /// The connection could not be made, or was lost.
    Disconnected,
    /// The server is a replica, or has no replicas to write to.
    ReadOnly,
    /// The server is at its `maxmemory`.
    OutOfMemory,
    /// The server rejected the credentials, or its ACL denied a command or a key.
    Unauthorized,
    /// The key holds another type, other data or a newer format. Other keys are not affected.
    UnreadableKey,
    /// Any other error, such as a cluster that is down.
    Failed,
    /// The TLS handshake failed, as when either side rejects the other's certificate.
    TlsRejected,
    /// The credentials provider returned an error.
    CredentialsUnavailable,
    /// The server does not support `TIME` in scripts.
    TimeUnavailable,
}

/// In the order of the variants.
static DESCRIPTIONS: [(Outage, &str); 10] = [
    (Outage::TimedOut, "Redis did not respond within the timeout"),
    (Outage::Disconnected, "there is no connection to Redis; check its address"),
    (Outage::ReadOnly, "Redis rejects writes (READONLY or NOREPLICAS)"),
    (Outage::OutOfMemory, "Redis is out of memory"),
    (
        Outage::Unauthorized,
        "Redis rejected the user or password, or the ACL user lacks access to the keys or to a \
         command (it needs +evalsha +eval +time +mget +set +setrange +exists)",
    ),
    (Outage::UnreadableKey, "the Redis key holds data that is not in a known quota format"),
    (Outage::Failed, "Redis returned an error"),
    (
        Outage::TlsRejected,
        "the TLS handshake with Redis failed; check root_certificate, client_certificate and \
         tls_server_name",
    ),
    (Outage::CredentialsUnavailable, "the Redis credentials provider returned an error"),
    (Outage::TimeUnavailable, "the Redis server does not support the TIME command in scripts"),
];

impl Outage {
    /// What a denial with [`Reason::Unavailable`] holds in place of a limit's name.
    pub(crate) fn label(self) -> LimitName {
        LimitName::from_static(&DESCRIPTIONS[self as usize].1)
    }
}

impl Denied {
    /// The cause of a denial with [`Reason::Unavailable`], which its `Display` shows too.
    ///
    #[doc = quotas_example!("assert_eq!(quotas.try_acquire(\"acme\", 61).await.unwrap_err().outage(), None);")]
    pub fn outage(&self) -> Option<Outage> {
        let label = self.name.filter(|_| self.reason == Reason::Unavailable)?;
        DESCRIPTIONS.iter().map(|(outage, _)| *outage).find(|outage| outage.label() == label)
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label().as_str())
    }
}

impl Error for Outage {}

#[cfg(test)]
mod tests {
    use super::DESCRIPTIONS;

    #[test]
    fn each_variant_displays_its_own_description() {
        for (outage, description) in DESCRIPTIONS {
            assert_eq!(outage.to_string(), description);
        }
    }
}
