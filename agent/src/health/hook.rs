//! Runs one of the operator's commands, within a time limit.

use std::ffi::OsStr;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use mpictl_common::task;
use mpictl_common::units::show_duration;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::time::timeout;

use crate::shares::own_children;

/// How much of the end of a command's output is kept.
const KEPT_OUTPUT_BYTES: usize = 1024;

/// Runs `script` with `sh -c`. The error says how it failed, with the last line of its output. Whatever is
/// left in its process group is killed, even if the caller stops waiting.
pub async fn run(
    script: &OsStr,
    variables: &[(&str, String)],
    limit: Duration,
) -> Result<(), String> {
    let mut output = Vec::new();
    let how = match timeout(limit, run_to_end(script, variables, &mut output)).await {
        Ok(Ok(status)) if status.success() => return Ok(()),
        Ok(Ok(status)) => format!("failed ({status})"),
        Ok(Err(error)) => format!("could not be run ({error})"),
        Err(_) => format!("took more than {}", show_duration(limit)),
    };
    Err(match String::from_utf8_lossy(&output).trim().lines().last() {
        Some(line) => format!("{how}: {line}"),
        None => how,
    })
}

async fn run_to_end(
    script: &OsStr,
    variables: &[(&str, String)],
    output: &mut Vec<u8>,
) -> io::Result<ExitStatus> {
    let (reader, writer) = io::pipe()?;
    let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
    let (mut child, _group) = {
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(script).envs(variables.iter().cloned()).process_group(0);
        command.env_remove("MPICTL_TOKEN").env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let mut children = own_children();
        let child = command.spawn()?;
        children.extend(child.id());
        let group = child.id().map(ProcessGroup);
        (child, group)
    };
    let (mut buffer, mut is_open) = ([0; KEPT_OUTPUT_BYTES], true);
    let mut keep = |bytes: &[u8]| {
        output.extend_from_slice(bytes);
        output.drain(..output.len().saturating_sub(KEPT_OUTPUT_BYTES));
    };
    let status = loop {
        tokio::select! {
            read = reader.read(&mut buffer), if is_open => match read? {
                0 => is_open = false,
                length => keep(&buffer[..length]),
            },
            status = child.wait() => break status?,
        }
    };
    // A child of the command may hold the pipe open, so only what is there already is read.
    let mut rest = vec![0; 64 << 10];
    let length = nix::unistd::read(&reader, &mut rest).unwrap_or(0);
    keep(&rest[..length]);
    Ok(status)
}

/// Kills and reaps the process group of this leader when dropped.
struct ProcessGroup(u32);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        own_children().remove(&self.0);
        let leader = self.0 as i32;
        if killpg(Pid::from_raw(leader), Signal::SIGKILL).is_ok() {
            // The agent is a subreaper, so the orphans are its children.
            let _ = task::thread(
                "reap",
                move || while waitpid(Pid::from_raw(-leader), None).is_ok() {},
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn outcome(script: &str, limit: Duration) -> Result<(), String> {
        run(script.as_ref(), &[("WORD", "full".into())], limit).await
    }

    #[tokio::test]
    async fn a_failure_has_the_last_line_and_nothing_is_waited_for_past_the_end() {
        let hour = Duration::from_secs(3600);
        assert_eq!(outcome("sleep 3600 & echo fine", hour).await, Ok(()));
        let failed = outcome("seq 99999; echo disk $WORD >&2; exit 3", hour).await;
        assert_eq!(failed.unwrap_err(), "failed (exit status: 3): disk full");
        let slow = outcome("sleep 3600", Duration::from_millis(10)).await;
        assert_eq!(slow.unwrap_err(), "took more than 10ms");
    }
}
