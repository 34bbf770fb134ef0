//! A coordinator's address, written `HOST[:PORT]`, or as several of those with commas between.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

/// The port of a coordinator whose address names none.
pub const DEFAULT_PORT: u16 = 7733;

const MAX_HOSTS: usize = 8;

/// One to eight ways to reach a coordinator or its standbys, the preferred one first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address(Vec<Host>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Host {
    pub name: String,
    pub port: u16,
}

/// Text that is not an address.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not an address: write HOST, HOST:PORT or [IPV6]:PORT, \
     or up to {MAX_HOSTS} of them with commas between"
)]
pub struct AddressError(String);

impl Address {
    /// Reads an address whose hosts take `port` unless they name their own.
    pub fn with_default_port(text: &str, port: u16) -> Result<Self, AddressError> {
        text.split(',')
            .map(|host| Host::parse(host.trim(), port).filter(|host| host.port != 0))
            .collect::<Option<Vec<_>>>()
            .filter(|hosts| hosts.len() <= MAX_HOSTS)
            .map(Self)
            .ok_or_else(|| AddressError(text.chars().take(80).collect()))
    }

    /// Returns these hosts, and after them those of `other` that are new, as far as there is room.
    pub fn followed_by(&self, other: &Self) -> Self {
        let new = other.0.iter().filter(|host| !self.0.contains(host));
        Self(self.0.iter().chain(new).take(MAX_HOSTS).cloned().collect())
    }

    /// Joins the addresses of several coordinators. Each one's preferred host comes before the others' further
    /// ones, since there may be no room for all.
    pub fn joined_with(&self, others: &[Self]) -> Self {
        let all = || [self].into_iter().chain(others);
        let hosts =
            (0..MAX_HOSTS).flat_map(|place| all().filter_map(move |address| address.0.get(place)));
        hosts.fold(Self(Vec::new()), |joined, host| joined.followed_by(&Self(vec![host.clone()])))
    }

    /// Splits the address into one for each of its hosts.
    pub fn each(&self) -> impl Iterator<Item = Self> {
        self.0.iter().map(|host| Self(vec![host.clone()]))
    }

    /// Lists the hosts' names or numeric addresses, with no brackets or ports.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|host| host.name.as_str())
    }

    /// Returns the port of the preferred host.
    pub fn port(&self) -> u16 {
        self.0.first().map_or(DEFAULT_PORT, |host| host.port)
    }

    pub(super) fn hosts(&self) -> &[Host] {
        &self.0
    }
}

impl Host {
    fn parse(text: &str, default_port: u16) -> Option<Self> {
        let ipv6 = |text: &str| text.parse::<Ipv6Addr>().ok().map(|ip| ip.to_string());
        let bracketed = |text: &str| ipv6(text.strip_prefix('[')?.strip_suffix(']')?);
        if let Some(name) = ipv6(text).or_else(|| bracketed(text)) {
            return Some(Self { name, port: default_port });
        }
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) => (name, port.parse().ok()?),
            None => (text, default_port),
        };
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let plain = (1..=253).contains(&name.len()) && name.chars().all(allowed);
        Some(Self { name: if plain { name.to_ascii_lowercase() } else { bracketed(name)? }, port })
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        Self::with_default_port(text, DEFAULT_PORT)
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(vec![Host { name: address.ip().to_canonical().to_string(), port: address.port() }])
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |Host { name, port }: &Host| match name.contains(':') {
            true => format!("[{name}]:{port}"),
            false => format!("{name}:{port}"),
        };
        formatter.pad(&self.0.iter().map(show).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_coordinator_has_a_place_in_a_joined_address() {
        let [a, b, c] =
            ["a1,a2,a3,a4,a5", "b1,a2,b3,b4,b5", "c1"].map(|text| text.parse::<Address>().unwrap());
        let names = |address: Address| address.names().collect::<Vec<_>>().join(" ");
        assert_eq!(names(c.followed_by(&b).followed_by(&c)), "c1 b1 a2 b3 b4 b5");
        assert_eq!(names(a.joined_with(&[b, c])), "a1 b1 c1 a2 a3 b3 a4 b4");
    }

    #[test]
    fn hosts_take_the_default_port_and_ipv6_takes_brackets() {
        for (text, shown) in [
            (" Head.Example ", "head.example:7733"),
            ("::1", "[::1]:7733"),
            ("[FD00::0:1]", "[fd00::1]:7733"),
            ("[::1]:80, 10.0.0.1", "[::1]:80,10.0.0.1:7733"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for bad in
            ["", "a:", "a:0", "a:65536", "a b", "a,", "[a]:1", "http://a", "a,b,c,d,e,f,g,h,i"]
        {
            assert!(bad.parse::<Address>().is_err(), "{bad:?}");
        }
    }
}
