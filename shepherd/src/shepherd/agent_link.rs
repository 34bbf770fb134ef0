//! The shepherd's end of `shepherd.proto`. Its standard input is a listening socket, to which the
//! agent makes one connection each for control, streams and files, and one for each `mpictl exec`.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::rc::Rc;

use bytes::BytesMut;
use mpictl_proto::v1::{self as pb, from_ranks, news};
use nix::sys::prctl::set_name;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Uid, geteuid};
use prost::Message;
use tokio_util::codec::{Decoder, Encoder};

use crate::frame::{self, Codec};
use crate::shepherd::polled_socket::PolledSocket;
use crate::shepherd::poller::{PollToken, Poller, READ};

/// The most connections that may wait without saying their kind. A further one closes the oldest.
const MAX_UNIDENTIFIED: usize = 8;
/// Reports are dropped while this much is unsent. The whole state is sent again once the agent
/// catches up.
const MAX_BACKLOG_BYTES: usize = frame::MAX_FRAME_BYTES;
/// Bulk news is encoded only while less than this is unsent, so that a report never waits behind more.
const BULK_AHEAD_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 64 << 10;

/// Something that the agent sent, or a change in its connections.
#[expect(clippy::large_enum_variant, reason = "only a few exist at a time")]
pub enum AgentEvent {
    /// The agent needs the whole state: the control connection is new, or reports were dropped.
    ControlOpened,
    Control(pb::to_shepherd::Message),
    ControlClosed,
    StreamsOpened,
    Streams(pb::to_ranks::Message),
}

/// A connection, with the bytes of a message that has not fully arrived.
pub struct FramedSocket {
    pub connection: PolledSocket,
    received: BytesMut,
}

impl FramedSocket {
    pub fn new(connection: PolledSocket) -> Self {
        Self { connection, received: BytesMut::new() }
    }

    /// Reads once, and returns the complete messages. Sets `this` to `None` if the peer has closed
    /// or a message cannot be decoded.
    pub fn read<M: Message + Default>(this: &mut Option<Self>, buffer: &mut [u8]) -> Vec<M> {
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

    pub fn queue(&mut self, message: impl Message) -> io::Result<()> {
        Codec::<_>::default().encode(message, &mut self.connection.unsent)
    }
}

/// The shepherd's connections with its agent. A new connection replaces the old one of its kind.
pub struct AgentLink {
    listener: UnixListener,
    poller: Rc<Poller>,
    /// The user who started the shepherd. Nobody else may connect.
    agent: Uid,
    /// Connections that have not yet sent the byte that gives their kind.
    unidentified: VecDeque<PolledSocket>,
    control: Option<FramedSocket>,
    streams: Option<FramedSocket>,
    /// The files connection, which the next stager takes.
    pub files: Option<UnixStream>,
    /// New connections for commands, which the loop takes after each wait.
    pub commands: Vec<FramedSocket>,
    dropped_reports: bool,
    /// News other than reports that waits for room on the control connection. It shares its data
    /// with what the rank set keeps.
    bulk_news: VecDeque<news::Kind>,
    buffer: Vec<u8>,
}

impl AgentLink {
    /// Fails unless standard input is a socket, as it is when an agent starts the shepherd.
    pub fn check_stdin() -> io::Result<()> {
        let is_socket = getsockopt(&io::stdin(), sockopt::AcceptConn);
        is_socket.map(drop).map_err(|_| io::Error::other("only an agent can start this command"))
    }

    /// Gives this process the name by which `ps` shows that it has no job.
    pub fn name_as_spare() -> io::Result<()> {
        Ok(set_name(c"mpictl-spare")?)
    }

    /// Waits as a spare until the agent has a job for us and has made our socket listen. The agent
    /// says so with one byte on the wake pipe, which is our standard output. Returns false if the
    /// agent has gone.
    pub fn wait_on_wake_pipe() -> io::Result<bool> {
        Self::name_as_spare()?;
        let woken = nix::unistd::read(io::stdout(), &mut [0])? == 1;
        set_name(c"mpictl-shepherd")?;
        nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
        Ok(woken)
    }

    /// Starts to accept connections on standard input.
    pub fn on_stdin(poller: &Rc<Poller>) -> io::Result<Self> {
        let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        listener.set_nonblocking(true)?;
        poller.add(&listener, PollToken::AgentSocket, READ)?;
        Ok(Self {
            listener,
            poller: Rc::clone(poller),
            agent: geteuid(),
            unidentified: VecDeque::new(),
            control: None,
            streams: None,
            files: None,
            commands: Vec::new(),
            dropped_reports: false,
            bulk_news: VecDeque::new(),
            buffer: vec![0; READ_BYTES],
        })
    }

    /// Reads from the socket that `token` names, and adds what happened to `events`.
    pub fn receive(
        &mut self,
        token: PollToken,
        events: &mut VecDeque<AgentEvent>,
    ) -> io::Result<()> {
        match token {
            PollToken::AgentSocket => self.accept(events)?,
            PollToken::Control if self.control.is_some() => {
                let messages =
                    FramedSocket::read::<pb::ToShepherd>(&mut self.control, &mut self.buffer);
                events.extend(
                    messages.into_iter().filter_map(|m| m.message).map(AgentEvent::Control),
                );
                match &mut self.control {
                    None => events.push_back(AgentEvent::ControlClosed),
                    Some(FramedSocket { connection, .. }) if self.dropped_reports => {
                        connection.flush(READ)?;
                        self.dropped_reports = connection.unsent.len() >= MAX_BACKLOG_BYTES;
                        events.extend((!self.dropped_reports).then_some(AgentEvent::ControlOpened));
                    }
                    Some(_) => {}
                }
            }
            PollToken::Streams => {
                let messages =
                    FramedSocket::read::<pb::ToRanks>(&mut self.streams, &mut self.buffer);
                events.extend(
                    messages.into_iter().filter_map(|m| m.message).map(AgentEvent::Streams),
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// Accepts new connections, and sorts them by their first byte.
    fn accept(&mut self, events: &mut VecDeque<AgentEvent>) -> io::Result<()> {
        for (socket, _) in std::iter::from_fn(|| self.listener.accept().ok()).take(MAX_UNIDENTIFIED)
        {
            if getsockopt(&socket, sockopt::PeerCredentials)?.uid() == self.agent.as_raw() {
                self.unidentified.push_back(PolledSocket::new(
                    socket,
                    &self.poller,
                    PollToken::AgentSocket,
                )?);
            }
        }
        for mut connection in std::mem::take(&mut self.unidentified) {
            let (place, token, event) = match connection.read(&mut [0]) {
                Some([frame::CONTROL]) => {
                    self.bulk_news.clear();
                    (&mut self.control, PollToken::Control, AgentEvent::ControlOpened)
                }
                Some([frame::STREAMS]) => {
                    (&mut self.streams, PollToken::Streams, AgentEvent::StreamsOpened)
                }
                Some([frame::FILES]) => {
                    self.files = Some(connection.into_socket()?);
                    continue;
                }
                Some([frame::COMMAND]) => {
                    connection.set_token(PollToken::Wake)?;
                    self.commands.push(FramedSocket::new(connection));
                    continue;
                }
                Some([]) => {
                    self.unidentified.push_back(connection);
                    continue;
                }
                _ => continue,
            };
            connection.set_token(token)?;
            *place = Some(FramedSocket::new(connection));
            events.push_back(event);
        }
        self.unidentified.drain(..self.unidentified.len().saturating_sub(MAX_UNIDENTIFIED));
        Ok(())
    }

    /// Queues news for the next `flush`. With no control connection, the news is dropped.
    pub fn queue_news(&mut self, kind: news::Kind) -> io::Result<()> {
        let Some(control) = &mut self.control else { return Ok(()) };
        let unsent = control.connection.unsent.len();
        let is_report = matches!(kind, news::Kind::Report(_));
        if !is_report && (unsent >= BULK_AHEAD_BYTES || !self.bulk_news.is_empty()) {
            self.bulk_news.push_back(kind);
            return Ok(());
        }
        if is_report && unsent >= MAX_BACKLOG_BYTES {
            self.dropped_reports = true;
            return Ok(());
        }
        control.queue(pb::News { kind: Some(kind) })
    }

    /// Sends as many of `next`'s messages as the streams socket takes, and then the queued news.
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
        let Some(control) = &mut self.control else { return Ok(()) };
        control.connection.flush(READ)?;
        while control.connection.unsent.is_empty()
            && let Some(kind) = self.bulk_news.pop_front()
        {
            control.queue(pb::News { kind: Some(kind) })?;
            control.connection.flush(READ)?;
        }
        Ok(())
    }
}
