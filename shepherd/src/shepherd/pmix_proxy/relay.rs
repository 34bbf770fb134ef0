//! Carries each admitted connection on to the library's own port, in bounded memory.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::rc::Rc;

use bytes::{Buf, BytesMut};
use nix::sys::epoll::EpollFlags;
use socket2::{Domain, Socket, Type};

use crate::shepherd::poller::{PollToken, Poller, READ, WRITE};

const EDGES: EpollFlags = READ.union(WRITE).union(EpollFlags::EPOLLET);
const READ_BYTES: usize = 64 << 10;
/// After this many reads in one direction, everything else gets a turn.
const READS_IN_A_TURN: usize = 16;

/// The open relays. Each joins a rank's connection to a connection with the library.
pub struct Relays {
    poller: Rc<Poller>,
    open: BTreeMap<usize, [RelayEnd; 2]>,
    made: usize,
    buffer: Vec<u8>,
}

struct RelayEnd {
    stream: TcpStream,
    /// Bytes for this end. Nothing more is read from the other end until they are sent.
    unsent: BytesMut,
}

impl Relays {
    pub fn new(poller: &Rc<Poller>) -> Self {
        Self {
            poller: Rc::clone(poller),
            open: BTreeMap::new(),
            made: 0,
            buffer: vec![0; READ_BYTES],
        }
    }

    pub fn add(&mut self, client: TcpStream, library_port: u16) -> io::Result<()> {
        self.made += 1;
        let server = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        match server.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, library_port)).into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => client.set_nonblocking(true)?,
        }
        let ends =
            [client, server.into()].map(|stream| RelayEnd { stream, unsent: BytesMut::new() });
        for RelayEnd { stream, .. } in &ends {
            stream.set_nodelay(true)?;
            self.poller.add(stream, PollToken::Relay(self.made), EDGES)?;
        }
        self.open.insert(self.made, ends);
        Ok(())
    }

    /// Moves what it can in both directions of one relay. If either end has closed, it closes both.
    pub fn pump(&mut self, number: usize) -> io::Result<()> {
        let Some([client, server]) = self.open.get_mut(&number) else { return Ok(()) };
        match (forward(client, server, &mut self.buffer), forward(server, client, &mut self.buffer))
        {
            (Flow::Waiting, Flow::Waiting) => {}
            (Flow::Closed, _) | (_, Flow::Closed) => {
                for end in [client, server] {
                    self.poller.remove(&end.stream);
                }
                self.open.remove(&number);
            }
            // Renewing an interest raises its edge again.
            _ => {
                for end in [client, server] {
                    self.poller.change(&end.stream, PollToken::Relay(number), EDGES)?;
                }
            }
        }
        Ok(())
    }
}

/// Why copying in one direction stopped.
enum Flow {
    Waiting,
    Unfinished,
    Closed,
}

fn forward(from: &mut RelayEnd, to: &mut RelayEnd, buffer: &mut [u8]) -> Flow {
    let mut turn = || -> io::Result<Flow> {
        for _ in 0..READS_IN_A_TURN {
            while !to.unsent.is_empty() {
                let sent = to.stream.write(&to.unsent)?;
                to.unsent.advance(sent);
            }
            match from.stream.read(buffer)? {
                0 => return Ok(Flow::Closed),
                count => to.unsent.extend_from_slice(&buffer[..count]),
            }
        }
        Ok(Flow::Unfinished)
    };
    match turn() {
        Ok(flow) => flow,
        Err(error) if error.kind() == ErrorKind::WouldBlock => Flow::Waiting,
        Err(_) => Flow::Closed,
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    #[test]
    fn two_relays_carry_more_than_sockets_hold() {
        let poller = Rc::new(Poller::new().unwrap());
        let mut relays = Relays::new(&poller);
        let [front, back] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let data: Vec<u8> = (0..251).collect::<Vec<u8>>().repeat(40_000);
        thread::scope(|scope| {
            for _ in 0..2 {
                let mut client = TcpStream::connect(front.local_addr().unwrap()).unwrap();
                relays.add(front.accept().unwrap().0, back.local_addr().unwrap().port()).unwrap();
                let (mut server, _) = back.accept().unwrap();
                let data = &data;
                scope.spawn(move || server.write_all(data).unwrap());
                scope.spawn(move || {
                    let mut received = Vec::new();
                    client.read_to_end(&mut received).unwrap();
                    assert!(received == *data);
                });
            }
            while !relays.open.is_empty() {
                for token in poller.ready(true).unwrap() {
                    let PollToken::Relay(number) = token else { panic!("{token:?}") };
                    relays.pump(number).unwrap();
                }
            }
        });
    }
}
