//! Which client an address stands for, and which addresses count as one client.
//!
//! Translators and tunnels give an IPv4 client an IPv6 address. By its prefix alone, all the clients of one
//! translator would share a counter, and a tunnel's client could pick from many. None of this says who is a
//! trusted proxy: that goes by the address as it is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The public IPv4 address that `address` stands for, or else `address` itself.
#[inline]
pub fn client_address(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => embedded(address).filter(is_public).map_or(address.into(), IpAddr::V4),
        address => address,
    }
}

/// The network that counts as one client, as its first address and its length. That of an IPv6 client
/// is `ipv6_prefix` bits long.
#[inline]
pub fn client_network(address: IpAddr, ipv6_prefix: u8) -> (IpAddr, u8) {
    match client_address(address) {
        IpAddr::V4(address) => (address.into(), 32),
        // Each such address is another IPv4 client, though it does not say for certain which.
        IpAddr::V6(address) if is_translated(address) => (address.into(), 128),
        IpAddr::V6(address) => {
            let host_bits = u128::MAX.unbounded_shr(ipv6_prefix.into());
            (Ipv6Addr::from_bits(address.to_bits() & !host_bits).into(), ipv6_prefix)
        }
    }
}

/// Whether a translator, and not the client, has chosen every bit of an address.
fn is_translated(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64: the well-known prefix (RFC 6052), and the one for local use (RFC 8215).
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0x64, 0xff9b, 1, ..] => true,
        // IPv4-translated (RFC 2765).
        [0, 0, 0, 0, 0xffff, 0, ..] => true,
        // IPv4-compatible (RFC 4291), which `::1` and its neighbors are not.
        [0, 0, 0, 0, 0, 0, high, _] => high > 0xff,
        _ => false,
    }
}

fn embedded(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    let found = match address.segments() {
        // Under a local prefix shorter than /96 the IPv4 address is elsewhere, and the last 24 bits are 0.
        [0x64, 0xff9b, 1, ..] if bits & 0xff_ffff == 0 => return None,
        _ if is_translated(address) => bits,
        // 6to4 (RFC 3056) gives a whole /48 to each IPv4 address.
        [0x2002, ..] => bits >> 80,
        // Teredo (RFC 4380) starts with a server of the client's choice, and ends with the client, inverted.
        [0x2001, 0, ..] => !bits,
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(found as u32))
}

/// A private address behind a translator or tunnel need not be the one of the gateway's own network, so it
/// gets neither that one's counter nor its exceptions.
fn is_public(address: &Ipv4Addr) -> bool {
    let is_reserved = matches!(address.octets(), [0 | 224..=255, ..] | [100, 64..=127, ..]);
    !(is_reserved || address.is_private() || address.is_loopback() || address.is_link_local())
}
