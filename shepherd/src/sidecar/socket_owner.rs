//! Finds which user holds the other end of a loopback TCP connection. TCP has no peer credentials,
//! but the kernel knows the owner of each of its sockets.

use std::io::{self, Read};
use std::net::{SocketAddr, SocketAddrV4, TcpStream};

use nix::unistd::geteuid;
use procfs::net::TcpState;
use socket2::{Domain, Protocol, Socket, Type};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The only TCP state that counts. A closed socket is in some other state, and may pass for root's.
const ESTABLISHED: u8 = 1;

/// Whether the peer has our uid, and has not hung up.
pub fn peer_is_our_user(stream: &TcpStream) -> io::Result<bool> {
    let (Ok(SocketAddr::V4(peer)), SocketAddr::V4(ours)) =
        (stream.peer_addr(), stream.local_addr()?)
    else {
        return Ok(false);
    };
    // Not every kernel has the first, and the second reads through all of the host's connections.
    let owner = ask_kernel(peer, ours).or_else(|_| search_table(peer, ours))?;
    Ok(owner == Some(geteuid().as_raw()))
}

/// Asks the kernel for the owner of one socket. The layouts are those of sock_diag(7).
fn ask_kernel(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Option<u32>> {
    let mut request = [0; 72];
    let mut put = |at: usize, bytes: &[u8]| request[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, &72u32.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    put(16, &[libc::AF_INET as u8, libc::IPPROTO_TCP as u8]);
    put(24, &from.port().to_be_bytes());
    put(26, &to.port().to_be_bytes());
    put(28, &from.ip().octets());
    put(44, &to.ip().octets());
    // All ones mean that the request has no cookie.
    put(64, &[0xff; 8]);
    let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
    let mut socket =
        Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM.nonblocking(), Some(protocol))?;
    // The kernel has answered by the time that this returns.
    socket.send(&request)?;
    let mut reply = [0; 84];
    if socket.read(&mut reply)? < reply.len() || reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let [.., a, b, c, d] = reply;
    Ok((reply[17] == ESTABLISHED).then_some(u32::from_ne_bytes([a, b, c, d])))
}

/// Looks for the owner of one socket in `/proc/net/tcp`.
fn search_table(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Option<u32>> {
    let table = procfs::net::tcp().map_err(io::Error::other)?;
    let socket = table.into_iter().find(|it| {
        it.local_address == from.into()
            && it.remote_address == to.into()
            && it.state == TcpState::Established
    });
    Ok(socket.map(|socket| socket.uid))
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener};

    use super::*;

    #[test]
    fn both_ways_find_the_owner_until_it_hangs_up() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        let ends = [accepted.peer_addr(), accepted.local_addr()];
        let [from, to] = ends.map(|end| end.unwrap().to_string().parse().unwrap());
        let us = Some(geteuid().as_raw());
        assert!(peer_is_our_user(&accepted).unwrap());
        assert_eq!(search_table(from, to).unwrap(), us);
        client.shutdown(Shutdown::Both).unwrap();
        assert!(!peer_is_our_user(&accepted).unwrap());
    }
}
