//! IPv6 addresses that stand for an IPv4 client.
//!
//! Grouped by prefix, everyone behind one translator would share a limit, and the owner of one
//! 6to4 address would have 65,536.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The one client that `address` stands for, if it is in a range that embeds IPv4.
///
/// ISATAP is left out: it marks only the interface identifier, which any host can choose.
pub(super) fn extract_client(address: Ipv6Addr) -> Option<IpAddr> {
    let bits = address.to_bits();
    let ipv4 = |bits: u128| Some(Ipv4Addr::from_bits(bits as u32).into());
    match address.segments() {
        // NAT64 (RFC 6052) and IPv4-translated (RFC 2765).
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => ipv4(bits),
        // IPv4-compatible (RFC 4291), which `::1` is not.
        [0, 0, 0, 0, 0, 0, 0x100..=0xffff, _] => ipv4(bits),
        // Local-use NAT64 (RFC 8215). Only under a /96 can the last 24 bits be other than zero.
        [0x64, 0xff9b, 1, ..] if bits & 0xff_ffff != 0 => ipv4(bits),
        // Under a shorter prefix the offset of the IPv4 address is unknown, but all else is fixed.
        [0x64, 0xff9b, 1, ..] => Some(address.into()),
        // 6to4 (RFC 3056).
        [0x2002, ..] => ipv4(bits >> 80),
        // Teredo (RFC 4380), which inverts the bits.
        [0x2001, 0, ..] => ipv4(!bits),
        _ => None,
    }
}
