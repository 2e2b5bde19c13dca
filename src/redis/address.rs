//! Server addresses: those in the settings, and those that servers announce.

use ::redis::io::tcp::TcpSettings;
use ::redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

use crate::error::ConfigError;

/// An error never quotes a URL, as it may hold a password.
pub(super) fn parse_urls(urls: &[String]) -> Result<Vec<ConnectionInfo>, ConfigError> {
    if urls.is_empty() {
        return Err(ConfigError::new("the list of Redis URLs is empty"));
    }
    urls.iter().map(|url| parse_url(url.trim())).collect()
}

fn parse_url(url: &str) -> Result<ConnectionInfo, ConfigError> {
    let malformed = || {
        ConfigError::new(
            "the Redis URL is not of the form redis://[user:password@]host[:port][/db]; \
             percent-encode any punctuation in the password",
        )
    };
    let (scheme, rest) = url.split_once(':').ok_or_else(malformed)?;
    if !cfg!(feature = "redis-tls") && matches!(scheme, "rediss" | "valkeys") {
        return Err(ConfigError::new("a rediss:// URL needs tidegate's feature redis-tls"));
    }
    let info = url.into_connection_info().map_err(|_| malformed())?;
    // An unescaped delimiter in a password ends the authority early, and the URL parser then takes
    // the user name for the host.
    let after_authority = rest.trim_start_matches('/').split_once(['/', '?', '#']);
    let is_tcp = matches!(info.addr(), ConnectionAddr::Tcp(..) | ConnectionAddr::TcpTls { .. });
    if url.contains('#') || is_tcp && after_authority.is_some_and(|(_, tail)| tail.contains('@')) {
        return Err(malformed());
    }
    Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

/// `info` for another server. An empty `new_host` means the same host.
pub(super) fn with_address(info: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let (mut address, new_host) = (info.addr().clone(), new_host.trim_matches(['[', ']']));
    match &mut address {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            *port = new_port;
            if !new_host.is_empty() {
                new_host.clone_into(host);
            }
        }
        _ => address = ConnectionAddr::Tcp(new_host.into(), new_port),
    }
    info.clone().set_addr(address)
}

#[cfg(all(test, feature = "redis-tls"))]
mod tests {
    use super::*;

    #[test]
    fn with_address_keeps_tls_and_defaults_to_the_same_host() {
        let info = "rediss://old.test:6379".into_connection_info().unwrap();
        for (named, expected) in [("", "old.test"), ("new.test", "new.test"), ("[::1]", "::1")] {
            let moved = with_address(&info, named, 7_000);
            let ConnectionAddr::TcpTls { host, port, .. } = moved.addr() else { panic!("no TLS") };
            assert_eq!((host.as_str(), *port), (expected, 7_000));
        }
    }
}
