//! Starts the sidecar (`crate::sidecar`) as a child, exchanges messages with it, and explains its
//! death.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::rc::Rc;

use bytes::BytesMut;
use mpictl_common::signal::Signal;
use mpictl_proto::v1::{self as pb, from_sidecar, to_sidecar};
use tokio_util::codec::{Decoder, Encoder};

use super::library_choice::LibraryChoice;
use crate::shepherd::polled_socket::PolledSocket;
use crate::shepherd::poller::{PollToken, Poller, READ};
use crate::sidecar::Codec;
use crate::spawn::{Ending, output_file};

const READ_BYTES: usize = 64 << 10;
/// The most reads in one call. It is enough to empty the socket, and ends the call if the sidecar
/// keeps writing.
const DRAIN_READS: usize = 64;
/// How much of the end of its output goes into a verdict.
const OUTPUT_TAIL_BYTES: usize = 400;

/// The shepherd's handle on a running sidecar, which is killed when this is dropped.
pub struct SidecarProcess {
    child: Child,
    /// How it ended. This is set once it has been reaped, after which its pid is no longer ours.
    ending: Option<Ending>,
    output: File,
    socket: PolledSocket,
    buffer: Vec<u8>,
    received: BytesMut,
}

impl SidecarProcess {
    pub fn start(library: &LibraryChoice, poller: &Rc<Poller>) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let socket = PolledSocket::new(ours, poller, PollToken::Sidecar)?;
        let output = output_file("pmix-output")?;
        let child = Command::new("/proc/self/exe")
            .arg0("mpictl")
            .arg("pmix")
            .env_clear()
            .envs(library.env.iter().cloned())
            // These match what the ranks' environment tells them to expect.
            .envs([("PMIX_MCA_gds", "hash"), ("PMIX_MCA_psec", "native")])
            // Otherwise the library keeps a rank's lost connection from us for a second.
            .env("PMIX_MCA_pmix_event_caching_window", "0")
            .stdin(OwnedFd::from(theirs))
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        Ok(Self {
            child,
            ending: None,
            output,
            socket,
            buffer: vec![0; READ_BYTES],
            received: BytesMut::new(),
        })
    }

    /// Sends a message without blocking. What stays unsent is bounded by what the sidecar has asked
    /// for, and by the number of worlds.
    pub fn send(&mut self, message: to_sidecar::Message) -> io::Result<()> {
        Codec::<_>::default()
            .encode(pb::ToSidecar { message: Some(message) }, &mut self.socket.unsent)?;
        self.socket.flush(READ)
    }

    /// Adds what the sidecar has sent to `messages`. Returns whether it is still there.
    pub fn receive(&mut self, messages: &mut Vec<from_sidecar::Message>) -> io::Result<bool> {
        self.socket.flush(READ)?;
        for _ in 0..DRAIN_READS {
            match self.socket.read(&mut self.buffer) {
                None => return Ok(false),
                Some([]) => break,
                Some(data) => self.received.extend_from_slice(data),
            }
            while let Some(next) = Codec::<pb::FromSidecar>::default().decode(&mut self.received)? {
                messages.extend(next.message);
            }
        }
        Ok(self.ending.is_none())
    }

    pub fn reaped(&mut self, pid: u32, ending: Ending) {
        if pid == self.child.id() {
            self.ending.get_or_insert(ending);
        }
    }

    /// Says how the sidecar ended, with the end of its output. Call it only after the sidecar has
    /// hung up, since it kills the process and waits for it.
    pub fn cause_of_death(&mut self) -> String {
        if self.ending.is_none() {
            let status = self.child.kill().and_then(|()| self.child.wait()).unwrap_or_default();
            let signal = status.signal().and_then(|number| Signal::try_from(number).ok());
            self.ending =
                Some(signal.map_or(Ending::Code(status.code().unwrap_or(0) as u8), Ending::Signal));
        }
        let how = match self.ending {
            Some(Ending::Signal(signal) | Ending::DumpedCore(signal)) => {
                format!("was killed by {signal}")
            }
            Some(Ending::Code(code)) => format!("exited with code {code}"),
            None => "died".to_owned(),
        };
        let (pid, words) = (self.child.id(), self.output_tail());
        let colon = if words.is_empty() { "" } else { ": " };
        format!("the PMIx server (pid {pid}) {how}{colon}{words}")
    }

    fn output_tail(&self) -> String {
        let mut bytes = [0; OUTPUT_TAIL_BYTES];
        let end = self.output.metadata().map_or(0, |found| found.len());
        let length = self
            .output
            .read_at(&mut bytes, end.saturating_sub(OUTPUT_TAIL_BYTES as u64))
            .unwrap_or(0);
        String::from_utf8_lossy(&bytes[..length]).split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

impl Drop for SidecarProcess {
    /// Kills the sidecar. The shepherd reaps it with its other children.
    fn drop(&mut self) {
        if self.ending.is_none() {
            let _ = self.child.kill();
        }
    }
}
