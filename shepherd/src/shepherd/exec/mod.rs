//! Serves `mpictl exec` on the node.
//!
//! The shepherd reads only the first message of a command's connection. It then hands the connection to a
//! child, the [`runner`], which starts the command and carries its streams. So no flood, stalled client or
//! hanging file system holds up the shepherd's loop.

mod runner;
mod start;

use std::collections::BTreeSet;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use mpictl_common::signal::Signal;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::{self as pb, from_command, to_command};

pub use self::runner::main as runner_main;
use crate::cgroup::rank::MAX_COMMANDS;
use crate::shepherd::agent_link::FramedSocket;
use crate::shepherd::poller::READ;
use crate::{process_tree, spawn};

/// The most connections that may wait for their first message. A further one closes the oldest.
const MAX_WAITING: usize = 64;
const READ_BYTES: usize = 64 << 10;
/// How long the loop keeps killing commands. The share's sweep finds any that are left.
const KILL_TIMEOUT: Duration = Duration::from_millis(100);

/// The commands of one share.
#[derive(Default)]
pub struct Commands {
    waiting: Vec<FramedSocket>,
    /// The pids of the runners that are not yet reaped.
    runners: BTreeSet<u32>,
    is_hung_up: bool,
}

impl Commands {
    /// Takes new connections, and calls `start_runner` for each that has now said what to run. That returns
    /// the runner's pid, or a refusal for the user.
    pub fn serve(
        &mut self,
        new: &mut Vec<FramedSocket>,
        mut start_runner: impl FnMut(&pb::StartCommand, &UnixStream) -> Result<u32, String>,
    ) -> io::Result<()> {
        self.waiting.append(new);
        self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING));
        for socket in std::mem::take(&mut self.waiting) {
            let mut socket = Some(socket);
            let messages = FramedSocket::read(&mut socket, &mut vec![0; READ_BYTES]);
            let Some(mut socket) = socket else { continue };
            let Some(pb::ToCommand { message }) = messages.into_iter().next() else {
                self.waiting.push(socket);
                continue;
            };
            let Some(to_command::Message::Start(start)) = message else { continue };
            let started = match self.runners.len() < MAX_COMMANDS {
                true => start_runner(&start, socket.connection.socket()),
                false => Err(format!("the job already has {MAX_COMMANDS} commands on this node")),
            };
            match started {
                Ok(pid) => _ = self.runners.insert(pid),
                Err(refusal) => {
                    socket.queue(end(EXIT_LAUNCHER, refusal))?;
                    // The connection is new, so this fits. If it fails, the agent reports the close.
                    let _ = socket.connection.flush(READ);
                }
            }
        }
        Ok(())
    }

    /// Has the runners hang up their commands, the first time that the job is told to stop. A debugger
    /// then lets its rank go, so that the rank can use its grace.
    pub fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.is_hung_up, true) {
            self.runners.iter().for_each(|pid| spawn::signal_group(*pid, Signal::TERM));
        }
    }

    /// Kills every command. Call it when the ranks have been sent SIGKILL, because a rank cannot be
    /// reaped while a debugger holds it.
    pub fn kill(&self) {
        if !self.runners.is_empty() {
            let roots = || self.runners.iter().copied();
            let find = || process_tree::descendants_in(&process_tree::table(), roots());
            process_tree::kill_all(find, KILL_TIMEOUT);
        }
    }

    /// Forgets a child that has been reaped, since its pid can be reused.
    pub fn reaped(&mut self, pid: u32) {
        self.runners.remove(&pid);
    }

    /// Forgets the runners. Call it once a sweep has killed and reaped them.
    pub fn swept(&mut self) {
        self.runners.clear();
    }
}

/// Makes the last message of a connection.
fn end(exit_code: impl Into<u32>, message: String) -> pb::FromCommand {
    let end = pb::CommandEnd { exit_code: exit_code.into(), message };
    pb::FromCommand { message: Some(from_command::Message::End(end)) }
}
