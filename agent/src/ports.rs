//! Finds free TCP ports for rank 0 to listen on, and keeps them free until its job starts.
//!
//! A port is kept by binding it without listening. That must end before the rank can bind it, which the
//! rank may do much later. Two things protect the port in between. It lies above the range from which
//! Linux picks ports by default. And a [`PortClaim`] keeps other agents on the host from choosing it.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, SockAddr, Socket, Type};

const FIRST_PORT: u16 = 61_000;
/// How many ports the range has. It is a prime, so steps of any size visit every port.
const PORTS: u16 = 4523;
/// How many ports of the range are tried, before the kernel is asked for any free one.
const TRIES: usize = 32;
/// How many ports a Hello offers. Of more jobs that start at once, the rest wait for further offers.
pub const OFFERED: usize = 4;
/// The most ports that are kept. Past this, the oldest is let go, since its job may never come.
const MAX_KEPT: usize = 4 * OFFERED;

/// Keeps other agents from choosing a port, until it is dropped. It is an abstract Unix socket that is
/// named after the port. Like the port, it belongs to the network namespace and ends with its process.
pub struct PortClaim {
    _name: Socket,
}

struct KeptPort {
    port: u16,
    claim: PortClaim,
    _bound: Socket,
}

/// The ports that this agent keeps free.
pub struct Ports {
    kept: VecDeque<KeptPort>,
    /// The last port that was tried, counted from the start of the range.
    last: u16,
    /// The distance to the next. It is random, so that the agents of a host do not follow each other.
    step: u16,
}

impl Default for Ports {
    fn default() -> Self {
        Self { kept: VecDeque::new(), last: fastrand::u16(..PORTS), step: fastrand::u16(1..PORTS) }
    }
}

impl Ports {
    /// Finds a free port and keeps it. Returns 0 if there is none.
    pub fn offer(&mut self) -> u32 {
        let in_range = (0..TRIES).find_map(|_| {
            self.last = (self.last + self.step) % PORTS;
            keep(FIRST_PORT + self.last).ok()
        });
        let Some(found) = in_range.or_else(|| keep(0).ok()) else { return 0 };
        if self.kept.len() == MAX_KEPT {
            self.kept.pop_front();
        }
        let port = found.port;
        self.kept.push_back(found);
        port.into()
    }

    /// Lets a rank bind a port that was offered. Keep the claim for as long as the rank runs.
    pub fn hand_over(&mut self, port: u32) -> Option<PortClaim> {
        match self.kept.iter().position(|kept| u32::from(kept.port) == port) {
            Some(index) => self.kept.remove(index).map(|kept| kept.claim),
            None => claim(port.try_into().ok().filter(|port| *port != 0)?).ok(),
        }
    }
}

/// Claims a port, and binds it on every address. Port 0 means any.
fn keep(port: u16) -> io::Result<KeptPort> {
    // The claim comes first, so that a port which a rank is about to bind is never touched.
    let claimed = (port != 0).then(|| claim(port)).transpose()?;
    let (bound, address) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) if socket.set_only_v6(false).is_ok() => {
            (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))
        }
        _ => (Socket::new(Domain::IPV4, Type::STREAM, None)?, (Ipv4Addr::UNSPECIFIED, port).into()),
    };
    bound.bind(&address.into())?;
    let port = bound.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?.port();
    Ok(KeptPort { port, claim: claimed.map_or_else(|| claim(port), Ok)?, _bound: bound })
}

fn claim(port: u16) -> io::Result<PortClaim> {
    let name = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    name.bind(&SockAddr::unix(format!("\0mpictl-port-{port}"))?)?;
    Ok(PortClaim { _name: name })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_port_is_bound_until_it_is_handed_over_and_claimed_after_that() {
        let mut ports = Ports::default();
        let port = ports.offer();
        assert!(TcpListener::bind((Ipv4Addr::LOCALHOST, port as u16)).is_err());
        let _claim = ports.hand_over(port).unwrap();
        assert!(keep(port as u16).is_err());
        assert_ne!(ports.offer(), port);
    }
}
