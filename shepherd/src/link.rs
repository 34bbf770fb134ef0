//! The shepherd's end of `shepherd.proto`: the listening socket and one connection of each kind.

use nix::sys::prctl::set_name;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::rc::Rc;

use bytes::BytesMut;
use mpictl_proto::v1::{self as pb, from_ranks, news};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Uid, geteuid};
use prost::Message;
use tokio_util::codec::{Decoder, Encoder};

use crate::connection::Connection;
use crate::frame::{self, Codec};
use crate::poller::{Poller, READ, Token};

/// Connections that have not said what they are for. A further one closes the oldest.
const MAX_CALLERS: usize = 8;
/// With this much unsent, reports are dropped, and all is said again once the agent catches up.
const MAX_BACKLOG_BYTES: usize = frame::MAX_FRAME_BYTES;
const READ_BYTES: usize = 64 << 10;

#[expect(clippy::large_enum_variant, reason = "only a few exist at a time")]
pub enum Heard {
    /// Control is new, or reports were dropped.
    ControlOpened,
    Control(pb::to_shepherd::Message),
    ControlClosed,
    StreamsOpened,
    Streams(pb::to_ranks::Message),
}

struct Framed {
    connection: Connection,
    received: BytesMut,
}

impl Framed {
    /// Reads once. Closes the connection at its end, or on a message that makes no sense.
    fn read<M: Message + Default>(this: &mut Option<Self>, buffer: &mut [u8]) -> Vec<M> {
        let mut messages = Vec::new();
        if let Some(framed) = this
            && let Some(data) = framed.connection.read(buffer)
        {
            framed.received.extend_from_slice(data);
            loop {
                match Codec::<M>::default().decode(&mut framed.received) {
                    Ok(Some(message)) => messages.push(message),
                    Ok(None) => return messages,
                    Err(_) => break,
                }
            }
        }
        *this = None;
        messages
    }

    fn queue(&mut self, message: impl Message) -> io::Result<()> {
        Codec::<_>::default().encode(message, &mut self.connection.unsent)
    }
}

pub struct Link {
    listener: UnixListener,
    poller: Rc<Poller>,
    /// Who started us. Nobody else may connect.
    agent: Uid,
    callers: VecDeque<Connection>,
    control: Option<Framed>,
    streams: Option<Framed>,
    /// For the next staging child.
    pub files: Option<UnixStream>,
    dropped_reports: bool,
    buffer: Vec<u8>,
}

impl Link {
    pub fn check_stdin() -> io::Result<()> {
        let is_socket = getsockopt(&io::stdin(), sockopt::AcceptConn);
        is_socket.map(drop).map_err(|_| io::Error::other("only an agent can start this command"))
    }

    /// Waits until the agent has a job for us, and is listening on our behalf. False if it has gone.
    pub fn await_bell() -> io::Result<bool> {
        set_name(c"mpictl-spare")?;
        let rung = nix::unistd::read(io::stdout(), &mut [0])? == 1;
        set_name(c"mpictl-shepherd")?;
        nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
        Ok(rung)
    }

    pub fn on_stdin(poller: &Rc<Poller>) -> io::Result<Self> {
        let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        listener.set_nonblocking(true)?;
        poller.add(&listener, Token::Door, READ)?;
        Ok(Self {
            listener,
            poller: Rc::clone(poller),
            agent: geteuid(),
            callers: VecDeque::new(),
            control: None,
            streams: None,
            files: None,
            dropped_reports: false,
            buffer: vec![0; READ_BYTES],
        })
    }

    pub fn hear(&mut self, token: Token, heard: &mut VecDeque<Heard>) -> io::Result<()> {
        match token {
            Token::Door => self.admit(heard)?,
            Token::Control if self.control.is_some() => {
                let messages = Framed::read::<pb::ToShepherd>(&mut self.control, &mut self.buffer);
                heard.extend(messages.into_iter().filter_map(|m| m.message).map(Heard::Control));
                match &mut self.control {
                    None => heard.push_back(Heard::ControlClosed),
                    Some(Framed { connection, .. }) if self.dropped_reports => {
                        connection.flush(READ)?;
                        self.dropped_reports = connection.unsent.len() >= MAX_BACKLOG_BYTES;
                        heard.extend((!self.dropped_reports).then_some(Heard::ControlOpened));
                    }
                    Some(_) => {}
                }
            }
            Token::Streams => {
                let messages = Framed::read::<pb::ToRanks>(&mut self.streams, &mut self.buffer);
                heard.extend(messages.into_iter().filter_map(|m| m.message).map(Heard::Streams));
            }
            _ => {}
        }
        Ok(())
    }

    fn admit(&mut self, heard: &mut VecDeque<Heard>) -> io::Result<()> {
        for (socket, _) in std::iter::from_fn(|| self.listener.accept().ok()).take(MAX_CALLERS) {
            if getsockopt(&socket, sockopt::PeerCredentials)?.uid() == self.agent.as_raw() {
                self.callers.push_back(Connection::new(socket, &self.poller, Token::Door)?);
            }
        }
        for mut connection in std::mem::take(&mut self.callers) {
            let (place, token, news) = match connection.read(&mut [0]) {
                Some([frame::CONTROL]) => (&mut self.control, Token::Control, Heard::ControlOpened),
                Some([frame::STREAMS]) => (&mut self.streams, Token::Streams, Heard::StreamsOpened),
                Some([frame::FILES]) => {
                    self.files = Some(connection.hand_over()?);
                    continue;
                }
                Some([]) => {
                    self.callers.push_back(connection);
                    continue;
                }
                _ => continue,
            };
            connection.rename(token)?;
            *place = Some(Framed { connection, received: BytesMut::new() });
            heard.push_back(news);
        }
        self.callers.drain(..self.callers.len().saturating_sub(MAX_CALLERS));
        Ok(())
    }

    /// Queues news for the next `flush`.
    pub fn tell(&mut self, kind: news::Kind) -> io::Result<()> {
        let Some(control) = &mut self.control else { return Ok(()) };
        let behind = control.connection.unsent.len() >= MAX_BACKLOG_BYTES;
        if behind && matches!(kind, news::Kind::Report(_)) {
            self.dropped_reports = true;
            return Ok(());
        }
        control.queue(pb::News { kind: Some(kind) })
    }

    /// Sends what is queued, after as many of `next`'s messages as the streams' socket takes.
    pub fn flush(
        &mut self,
        mut next: impl FnMut() -> Option<from_ranks::Message>,
    ) -> io::Result<()> {
        if let Some(streams) = &mut self.streams {
            streams.connection.flush(READ)?;
            while streams.connection.unsent.is_empty()
                && let Some(message) = next()
            {
                streams.queue(pb::FromRanks { message: Some(message) })?;
                streams.connection.flush(READ)?;
            }
        }
        self.control.as_mut().map_or(Ok(()), |control| control.connection.flush(READ))
    }
}
