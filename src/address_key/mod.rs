//! The key of a client's IP address.

mod embedded;

use std::fmt;
use std::io::Write;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::error::ConfigError;

/// The length of the longest IPv6 address in text form.
const MAX_TEXT_LENGTH: usize = 39;

/// The key that the tower layer uses for a client's IP address.
///
/// An IPv6 address that embeds an IPv4 one becomes that address, and any other is truncated to its
/// /64. The key's bytes are the result in text form. Creating a key does not allocate.
///
/// ```
/// use std::net::IpAddr;
/// use tidegate::{AddressKey, Quotas};
///
/// let key = AddressKey::from("2001:db8::7".parse::<IpAddr>()?);
/// assert_eq!(key.as_str(), "2001:db8::");
/// assert_eq!(key.address(), "2001:db8::".parse::<IpAddr>()?);
///
/// let quotas = Quotas::in_memory("1/day".parse()?, 1_000)?;
/// # futures_executor::block_on(async {
/// assert!(quotas.try_acquire(key, 1).await.is_ok());
/// assert!(quotas.try_acquire("2001:db8::", 1).await.is_err());
/// # });
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AddressKey {
    text: [u8; MAX_TEXT_LENGTH],
    text_length: u8,
    address: IpAddr,
}

impl AddressKey {
    /// The key of `address` in a layer whose `ipv6_prefix` is `bits`.
    ///
    /// # Errors
    ///
    /// If `bits` is above 128.
    ///
    /// ```
    /// let key = tidegate::AddressKey::with_ipv6_prefix("2001:db8:1:2::3".parse()?, 48)?;
    /// assert_eq!(key.as_str(), "2001:db8:1::");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_ipv6_prefix(address: IpAddr, bits: u8) -> Result<Self, ConfigError> {
        Ok(Self::from_normalized(Ipv6Prefix::new(bits)?.normalize_address(address)))
    }

    /// `address` is a result of [`Ipv6Prefix::normalize_address`].
    #[inline]
    pub(crate) fn from_normalized(address: IpAddr) -> Self {
        let (mut text, mut length) = ([0; MAX_TEXT_LENGTH], 0);
        match address {
            // `Display` would take longer than the decision.
            IpAddr::V4(address) => {
                for octet in address.octets() {
                    // Each digit is written, and a leading zero is then overwritten.
                    text[length] = b'0' + octet / 100;
                    length += usize::from(octet >= 100);
                    text[length] = b'0' + octet / 10 % 10;
                    length += usize::from(octet >= 10);
                    (text[length], text[length + 1]) = (b'0' + octet % 10, b'.');
                    length += 2;
                }
                length -= 1;
            }
            IpAddr::V6(address) => {
                let mut unused = &mut text[..];
                write!(unused, "{address}").expect("an address fits in `MAX_TEXT_LENGTH` bytes");
                length = MAX_TEXT_LENGTH - unused.len();
            }
        }
        Self { text, text_length: length as u8, address }
    }

    /// The key for a `Keyed<IpAddr>`; see [`AddressKey`] for an example.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// The key for a `Keyed<str>`; see [`AddressKey`] for an example.
    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_ref()).expect("an address in text form is ASCII")
    }
}

impl From<IpAddr> for AddressKey {
    fn from(address: IpAddr) -> Self {
        Self::from_normalized(Ipv6Prefix::DEFAULT.normalize_address(address))
    }
}

impl From<SocketAddr> for AddressKey {
    fn from(address: SocketAddr) -> Self {
        address.ip().into()
    }
}

impl AsRef<[u8]> for AddressKey {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.text[..self.text_length.into()]
    }
}

impl fmt::Debug for AddressKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AddressKey").field(&self.address).finish()
    }
}

/// The number of leading bits of an IPv6 address that identify one client.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ipv6Prefix(u8);

impl Ipv6Prefix {
    pub const DEFAULT: Self = Self(64);

    pub fn new(bits: u8) -> Result<Self, ConfigError> {
        if bits > 128 {
            return Err(ConfigError::above("ipv6_prefix", bits, 128u8, "the bits of an address"));
        }
        Ok(Self(bits))
    }

    /// Maps all of one client's addresses to the same address.
    pub fn normalize_address(self, address: IpAddr) -> IpAddr {
        match address.to_canonical() {
            IpAddr::V6(address) => embedded::extract_client(address).unwrap_or_else(|| {
                let network_mask = !u128::MAX.unbounded_shr(self.0.into());
                Ipv6Addr::from_bits(address.to_bits() & network_mask).into()
            }),
            ipv4 => ipv4,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_equals_std_display() {
        let v4 = (0..=u8::MAX).map(|octet| IpAddr::from([octet, !octet, octet / 3, octet]));
        for address in v4.chain([[0; 8], [0xfedc; 8]].map(IpAddr::from)) {
            assert_eq!(AddressKey::from_normalized(address).as_str(), address.to_string());
        }
    }
}
