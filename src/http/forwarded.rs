//! Reads the hops of `X-Forwarded-For` and `Forwarded`, nearest first.
//!
//! Everything is read from the right, so that nothing a client sends can change how a proxy's own
//! entry is understood.

use std::net::IpAddr;

/// The maximum number of bytes parsed from the end of a header line.
const MAX_TAIL_BYTES: usize = 2_048;

/// The entries of a line from the right. `None` is one that names no address. Empty ones do not
/// count, as in any HTTP list.
pub(super) fn parse_hops(
    line: &[u8],
    parse: fn(&[u8]) -> Option<IpAddr>,
) -> impl Iterator<Item = Option<IpAddr>> {
    let tail = &line[line.len().saturating_sub(MAX_TAIL_BYTES)..];
    let is_truncated =
        move |entry: &[u8]| tail.len() < line.len() && entry.as_ptr() == tail.as_ptr();
    split_outside_quotes(tail, b',')
        .filter(move |entry| is_truncated(entry) || !entry.trim_ascii().is_empty())
        .map(move |entry| parse(entry).filter(|_| !is_truncated(entry)))
}

fn split_outside_quotes(input: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    input.rsplit(move |byte| {
        is_quoted ^= *byte == b'"';
        *byte == separator && !is_quoted
    })
}

/// An address with or without a port or a zone, as in `X-Forwarded-For`.
pub(super) fn parse_node(input: &[u8]) -> Option<IpAddr> {
    let input = str::from_utf8(input.trim_ascii()).ok()?;
    if let Ok(plain) = input.parse() {
        return Some(plain);
    }
    let host = match (input.strip_prefix('['), input.split_once(':')) {
        (Some(bracketed), _) => bracketed.split_once(']')?.0,
        (None, Some((host, port))) if !port.contains(':') => host,
        // Eight groups and a port, without brackets.
        _ if input.matches(':').count() == 8 => input.rsplit_once(':')?.0,
        _ => input,
    };
    match host.split_once('%') {
        Some((address, _zone)) => address.parse().ok().map(IpAddr::V6),
        None => host.parse().ok(),
    }
}

/// An address that is always followed by a port, without brackets. [`parse_node`] would take the
/// port of a compressed IPv6 address for its last group.
pub(super) fn parse_node_with_port(input: &[u8]) -> Option<IpAddr> {
    parse_node(&input[..input.iter().rposition(|byte| *byte == b':')?])
}

/// The one `for` parameter of a `Forwarded` element.
pub(super) fn parse_element(input: &[u8]) -> Option<IpAddr> {
    // An escaped quote would make the split incorrect, and no address needs an escape.
    if input.contains(&b'\\') {
        return None;
    }
    let mut values = split_outside_quotes(input, b';').filter_map(|pair| {
        let (name, value) = pair.trim_ascii().split_at_checked("for=".len())?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    match (values.next()?, values.next()) {
        ([b'"', value @ .., b'"'] | value, None) => parse_node(value),
        _ => None,
    }
}
