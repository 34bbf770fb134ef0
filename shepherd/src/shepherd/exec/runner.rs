//! `mpictl runner`: a shepherd's child that runs one command of `mpictl exec`.
//!
//! Its standard input is the agent's connection, and its standard output is a file that holds the
//! `CommandPlan`. It is a subreaper, so nothing that the command starts can outlive it.
//!
//! ```text
//! running --the command exits, the connection closes, or SIGTERM--> hung up
//! hung up --no process is left, or HANG_UP_TIMEOUT and SIGKILL--> the last output and `end` are sent
//! ```

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::signal::Signal;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::{self as pb, StreamKind, from_command, to_command};
use nix::sys::signal::Signal::{SIGCONT, SIGHUP};
use nix::unistd::Pid;
use prost::Message;

use super::start::{Started, start};
use super::{READ_BYTES, end};
use crate::process_tree;
use crate::shepherd::agent_link::FramedSocket;
use crate::shepherd::input::RankInput;
use crate::shepherd::output::Channel;
use crate::shepherd::own_process::{OwnProcess, now};
use crate::shepherd::polled_socket::PolledSocket;
use crate::shepherd::poller::{PollToken, Poller, READ};
use crate::spawn::{self, Ending};

/// The time from SIGHUP to SIGKILL. A debugger needs it to take its breakpoints out of the rank.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs the runner.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::from(EXIT_LAUNCHER),
    }
}

fn run() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // This fails unless a shepherd has started us.
    socket.local_addr()?;
    spawn::default_dispositions();
    nix::sys::prctl::set_name(c"mpictl-runner")?;
    let poller = Rc::new(Poller::new()?);
    let own_process = OwnProcess::new(&poller)?;
    let mut plan = Vec::new();
    File::from(io::stdout().as_fd().try_clone_to_owned()?).read_to_end(&mut plan)?;
    let agent = FramedSocket::new(PolledSocket::new(socket, &poller, PollToken::Control)?);
    let mut runner =
        Runner { poller, own_process, agent: Some(agent), buffer: vec![0; READ_BYTES] };
    let last = match start(&pb::CommandPlan::decode(&plan[..])?) {
        Ok(started) => runner.follow(started).or_else(|error| {
            runner.own_process.kill_descendants(None)?;
            io::Result::Ok(end(EXIT_LAUNCHER, format!("the command's runner failed: {error}")))
        })?,
        Err(verdict) => end(verdict.exit_code, verdict.message),
    };
    runner.send_last(last)
}

struct Runner {
    poller: Rc<Poller>,
    own_process: OwnProcess,
    /// It is `None` once the connection has closed.
    agent: Option<FramedSocket>,
    buffer: Vec<u8>,
}

impl Runner {
    /// Carries the command's streams until its processes are gone, and returns the `end` to send.
    fn follow(&mut self, started: Started) -> io::Result<pb::FromCommand> {
        let Started { pid, input, mut outputs } = started;
        let mut input = RankInput::new(0, input, &self.poller)?;
        let (mut ending, mut kill_at, mut was_stopped) = (None, None, false);
        loop {
            let exits = self.own_process.reap()?;
            ending = ending.or(exits.iter().find(|it| it.0 == pid).map(|it| it.1.ending));
            for message in self.receive() {
                match message {
                    to_command::Message::Input(data) => input.receive(data),
                    to_command::Message::Signal(number) if ending.is_none() => {
                        if let Ok(signal) = Signal::try_from(number) {
                            spawn::signal_group(pid, signal);
                        }
                    }
                    to_command::Message::Signal(_) | to_command::Message::Start(_) => {}
                }
            }
            if !self.own_process.has_descendants() || kill_at.is_some_and(|at| at <= now()) {
                break;
            }
            let is_over = ending.is_some() || self.agent.is_none() || self.own_process.terminated;
            if is_over && kill_at.is_none() {
                was_stopped = ending.is_none();
                hang_up();
                kill_at = Some(now() + HANG_UP_TIMEOUT);
                self.own_process.set_alarm(kill_at)?;
            }
            input.pump()?;
            self.flush()?;
            if self.has_room() {
                if let Some(wanted) = input.next_to_send() {
                    self.queue(from_command::Message::InputWanted(wanted))?;
                }
                self.read_outputs(&mut outputs)?;
                self.flush()?;
            }
            self.wait(if self.has_room() { &outputs } else { &[] })?;
        }
        input.close();
        self.own_process.set_alarm(None)?;
        self.own_process.kill_descendants(None)?;
        // The count is limited in case a process outside the job has the stream open.
        let reads = outputs.iter().map(|(_, channel)| channel.capacity().div_ceil(READ_BYTES));
        for _ in 0..reads.max().unwrap_or(0) {
            self.read_outputs(&mut outputs)?;
        }
        let code = match ending.unwrap_or(Ending::Signal(Signal::KILL)) {
            Ending::Code(code) => code.into(),
            Ending::Signal(signal) | Ending::DumpedCore(signal) => signal.exit_code(),
        };
        let message =
            if was_stopped { "the command was hung up, since the job is ending" } else { "" };
        Ok(end(code, message.into()))
    }

    /// Sends what is queued and then `last`. The wait ends when the client goes or the job ends.
    fn send_last(&mut self, last: pb::FromCommand) -> io::Result<()> {
        self.agent.iter_mut().try_for_each(|agent| agent.queue(last.clone()))?;
        loop {
            self.own_process.reap()?;
            self.receive();
            self.flush()?;
            if self.has_room() {
                return Ok(());
            }
            self.wait(&[])?;
        }
    }

    fn receive(&mut self) -> Vec<to_command::Message> {
        let messages = FramedSocket::read::<pb::ToCommand>(&mut self.agent, &mut self.buffer);
        messages.into_iter().filter_map(|it| it.message).collect()
    }

    /// Reads each stream once, queues what it had, and drops those that have ended.
    fn read_outputs(&mut self, outputs: &mut Vec<(StreamKind, Channel)>) -> io::Result<()> {
        for (kind, mut channel) in std::mem::take(outputs) {
            match channel.read(&mut self.buffer) {
                Ok(count @ 1..) => {
                    let data = Bytes::copy_from_slice(&self.buffer[..count]);
                    self.queue(match kind {
                        StreamKind::Stdout => from_command::Message::Stdout(data),
                        StreamKind::Stderr => from_command::Message::Stderr(data),
                    })?;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => continue,
            }
            outputs.push((kind, channel));
        }
        Ok(())
    }

    /// Waits for the agent, a signal, the alarm, room for input, or output from one of `outputs`.
    fn wait(&self, outputs: &[(StreamKind, Channel)]) -> io::Result<()> {
        outputs.iter().try_for_each(|(_, it)| self.poller.add(it, PollToken::Wake, READ))?;
        self.poller.ready(true)?;
        outputs.iter().for_each(|(_, channel)| self.poller.remove(channel));
        Ok(())
    }

    /// Whether nothing waits to be sent. Output is read only then, so a slow client slows the command.
    fn has_room(&self) -> bool {
        self.agent.as_ref().is_none_or(|agent| agent.connection.unsent.is_empty())
    }

    fn queue(&mut self, message: from_command::Message) -> io::Result<()> {
        let Some(agent) = &mut self.agent else { return Ok(()) };
        agent.queue(pb::FromCommand { message: Some(message) })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.agent.iter_mut().try_for_each(|agent| agent.connection.flush(READ))
    }
}

/// Sends SIGHUP to every process of the command, and continues those that are stopped.
fn hang_up() {
    for process in process_tree::descendants(std::process::id()) {
        for signal in [SIGHUP, SIGCONT] {
            // The process may have just ended.
            let _ = nix::sys::signal::kill(Pid::from_raw(process.pid as i32), signal);
        }
    }
}
