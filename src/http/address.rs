//! Resolves the client address of a request.

use std::net::IpAddr;

use http::header::{FORWARDED, HeaderName};
use ipnetwork::{IpNetwork, Ipv4Network};

use super::forwarded;
use crate::address_key::Ipv6Prefix;
use crate::error::ConfigError;

const MAX_HOPS: usize = 32;

/// The header in which trusted proxies name the client. Choose one that your proxy writes itself:
/// it passes on any other as the client sent it.
///
/// ```
/// use axum::http::HeaderName;
/// use tidegate::http::{ClientAddress, ProxyHeader};
///
/// static TRUE_CLIENT_IP: HeaderName = HeaderName::from_static("true-client-ip");
/// let clients = ClientAddress::new().trust_hops(ProxyHeader::Other(&TRUE_CLIENT_IP), 1);
/// let found = clients.find(None, |name| (name == "true-client-ip").then_some("203.0.113.7"));
/// assert_eq!(found, "203.0.113.7".parse().ok());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProxyHeader {
    /// `X-Forwarded-For`, to which each proxy appends its peer.
    XForwardedFor,
    /// `Forwarded`, of RFC 7239, to which each proxy appends its peer.
    Forwarded,
    /// `X-Real-IP`, which holds one address.
    XRealIp,
    /// Cloudflare's `CF-Connecting-IP`, which holds one address.
    CfConnectingIp,
    /// Fly.io's `Fly-Client-IP`, which holds one address.
    FlyClientIp,
    /// Amazon CloudFront's `CloudFront-Viewer-Address`, which holds one address and its port.
    CloudFrontViewerAddress,
    /// Any other header that holds one address.
    Other(&'static HeaderName),
}

impl ProxyHeader {
    fn name(self) -> &'static HeaderName {
        static NAMES: [HeaderName; 6] = [
            HeaderName::from_static("x-forwarded-for"),
            FORWARDED,
            HeaderName::from_static("x-real-ip"),
            HeaderName::from_static("cf-connecting-ip"),
            HeaderName::from_static("fly-client-ip"),
            HeaderName::from_static("cloudfront-viewer-address"),
        ];
        match self {
            Self::XForwardedFor => &NAMES[0],
            Self::Forwarded => &NAMES[1],
            Self::XRealIp => &NAMES[2],
            Self::CfConnectingIp => &NAMES[3],
            Self::FlyClientIp => &NAMES[4],
            Self::CloudFrontViewerAddress => &NAMES[5],
            Self::Other(name) => name,
        }
    }

    /// How many entries, from the right, can be the proxies' own.
    fn max_entries(self) -> usize {
        if matches!(self, Self::XForwardedFor | Self::Forwarded) { MAX_HOPS } else { 1 }
    }

    /// Calls `visit` with each entry of `lines`, nearest first, until it returns `false`. `None` is an
    /// entry that names no address.
    fn visit_hops(
        self,
        lines: impl DoubleEndedIterator<Item: AsRef<[u8]>>,
        mut visit: impl FnMut(Option<IpAddr>) -> bool,
    ) {
        let parse = match self {
            Self::Forwarded => forwarded::parse_element,
            // By name, so that `Other` with this header has the same result.
            _ if self.name() == Self::CloudFrontViewerAddress.name() => {
                forwarded::parse_node_with_port
            }
            _ => forwarded::parse_node,
        };
        let mut hops_left = self.max_entries();
        for line in lines.rev() {
            for hop in forwarded::parse_hops(line.as_ref(), parse) {
                hops_left -= 1;
                if !visit(hop.map(|hop| hop.to_canonical())) || hops_left == 0 {
                    return;
                }
            }
        }
    }
}

/// Finds the address to limit a request by, in any framework.
///
/// By default that is the socket's peer, and no header is trusted. An IPv6 address that stands for
/// an IPv4 one becomes that, and any other is truncated to its /64.
///
/// ```
/// use tidegate::http::{ClientAddress, ProxyHeader};
///
/// let clients = ClientAddress::new().trust_proxies(ProxyHeader::XForwardedFor, ["10.0.0.0/8".parse()?]);
/// let header = |_name| ["198.51.100.1, 203.0.113.7"];
/// assert_eq!(clients.find("10.0.0.1".parse().ok(), header), "203.0.113.7".parse().ok());
/// assert_eq!(clients.find("192.0.2.1".parse().ok(), header), "192.0.2.1".parse().ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientAddress {
    trust: Trust,
    ipv6_prefix: Ipv6Prefix,
}

#[derive(Clone, Debug)]
enum Trust {
    NoProxy,
    Networks(ProxyHeader, Vec<IpNetwork>),
    /// At least one.
    Hops(ProxyHeader, usize),
}

impl Default for ClientAddress {
    fn default() -> Self {
        Self::new()
    }
}

impl ClientAddress {
    /// Uses the socket's peer address as the client address.
    pub const fn new() -> Self {
        Self { trust: Trust::NoProxy, ipv6_prefix: Ipv6Prefix::DEFAULT }
    }

    /// Trusts `header` when the peer is one of `proxies`: the client is then the rightmost entry
    /// that is not one of them. This replaces any earlier trust.
    pub fn trust_proxies(
        self,
        header: ProxyHeader,
        proxies: impl IntoIterator<Item = IpNetwork>,
    ) -> Self {
        Self {
            trust: Trust::Networks(header, proxies.into_iter().map(unmap_network).collect()),
            ..self
        }
    }

    /// Trusts `header` from any peer, for a server that can be reached only through `hops`
    /// proxies whose addresses are not known, or over a Unix socket. The client is that many
    /// entries from the right; if there is no such address, it is the peer. This replaces any
    /// earlier trust.
    ///
    /// A client that can reach the server directly can claim any address.
    ///
    /// ```
    /// use tidegate::http::{ClientAddress, ProxyHeader};
    ///
    /// let clients = ClientAddress::new().trust_hops(ProxyHeader::XForwardedFor, 1);
    /// assert_eq!(clients.find(None, |_| ["198.51.100.1, 203.0.113.7"]), "203.0.113.7".parse().ok());
    /// ```
    pub fn trust_hops(self, header: ProxyHeader, hops: usize) -> Self {
        let trust = if hops == 0 { Trust::NoProxy } else { Trust::Hops(header, hops) };
        Self { trust, ..self }
    }

    /// Sets how many leading bits of an IPv6 address make one client. The default is 64.
    ///
    /// # Errors
    ///
    /// If `bits` is above 128.
    ///
    /// ```
    /// use tidegate::http::ClientAddress;
    ///
    /// let found = ClientAddress::new().ipv6_prefix(48)?.find("2001:db8:1:2::3".parse().ok(), |_| None::<&str>);
    /// assert_eq!(found, "2001:db8:1::".parse().ok());
    /// # Ok::<(), tidegate::ConfigError>(())
    /// ```
    pub fn ipv6_prefix(self, bits: u8) -> Result<Self, ConfigError> {
        Ok(Self { ipv6_prefix: Ipv6Prefix::new(bits)?, ..self })
    }

    /// The client of a request from `peer`. `header` is given a lower-case name, and returns that
    /// header's values in order. The result is `None` only if `peer` is, and no trusted header
    /// names the client.
    pub fn find<L>(
        &self,
        peer: Option<IpAddr>,
        header: impl FnOnce(&'static str) -> L,
    ) -> Option<IpAddr>
    where
        L: IntoIterator<Item: AsRef<[u8]>, IntoIter: DoubleEndedIterator>,
    {
        self.find_lazily(|| peer, |name| header(name.as_str()).into_iter())
    }

    /// Whether an IPv4 peer is the client, whatever the headers say.
    #[cfg(feature = "tower")]
    #[inline]
    pub(super) fn trusts_no_proxy(&self) -> bool {
        matches!(self.trust, Trust::NoProxy)
    }

    /// As [`find`](Self::find), but calls `peer` only if the result depends on it.
    pub(super) fn find_lazily<L: DoubleEndedIterator<Item: AsRef<[u8]>>>(
        &self,
        peer: impl FnOnce() -> Option<IpAddr>,
        lines: impl FnOnce(&'static HeaderName) -> L,
    ) -> Option<IpAddr> {
        let peer = || peer().map(|peer| peer.to_canonical());
        let client = match &self.trust {
            Trust::NoProxy => peer()?,
            Trust::Networks(header, proxies) => {
                let trusts = |address| proxies.iter().any(|proxy| proxy.contains(address));
                let mut client = peer()?;
                if trusts(client) {
                    // If an entry is missing or invalid, the last trusted hop is the client.
                    header.visit_hops(lines(header.name()), |hop| {
                        client = hop.unwrap_or(client);
                        hop.is_some_and(trusts)
                    });
                }
                client
            }
            Trust::Hops(header, hops) => {
                let (mut hops_left, mut client) = (header.max_entries().min(*hops), None);
                header.visit_hops(lines(header.name()), |hop| {
                    hops_left -= 1;
                    client = hop.filter(|_| hops_left == 0);
                    hops_left > 0
                });
                client.or_else(peer)?
            }
        };
        // After the trust checks: a tunnel address that embeds a proxy's address is not a proxy.
        Some(self.ipv6_prefix.normalize_address(client))
    }
}

/// A range within `::ffff:0:0/96` as the IPv4 range that it means, since hops are unmapped too.
fn unmap_network(network: IpNetwork) -> IpNetwork {
    let as_ipv4 = |range: ipnetwork::Ipv6Network| {
        Ipv4Network::new(range.ip().to_ipv4_mapped()?, range.prefix().checked_sub(96)?).ok()
    };
    match network {
        IpNetwork::V6(range) => as_ipv4(range).map_or(network, IpNetwork::V4),
        ipv4 => ipv4,
    }
}
