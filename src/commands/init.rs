//! Being process 1, as an agent is in a container. Every orphan becomes that process's child, and a
//! signal that it does not catch is dropped. So it runs the command as its child, and does only this.

use std::io;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::Failure;
use crate::signals::Signals;

/// Runs this command again as a child, reaps orphans, and forwards SIGTERM and SIGINT. Returns the
/// child's exit code.
pub async fn supervise() -> Result<u8, Failure> {
    let failed =
        |error: io::Error| Failure::launcher(format!("cannot start under process 1: {error}"));
    let mut forwarded = Signals::listen(&[Signal::SIGTERM, Signal::SIGINT])?;
    let mut exits = signal(SignalKind::child()).map_err(failed)?;
    let mut command = Command::new(std::env::current_exe().map_err(failed)?);
    let child = command.args(std::env::args_os().skip(1)).spawn().map_err(failed)?;
    let child = Pid::from_raw(child.id() as i32);
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, code)) if pid == child => return Ok(code as u8),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == child => {
                return Ok(128 + signal as u8);
            }
            Ok(WaitStatus::StillAlive) => tokio::select! {
                _ = exits.recv() => {}
                signal = forwarded.next() => { let _ = kill(child, signal); }
            },
            Err(nix::Error::ECHILD) => {
                return Err(Failure::launcher("the agent was killed by a real-time signal"));
            }
            // An orphan. It is an error if a real-time signal ended it, which nix cannot name.
            _ => {}
        }
    }
}
