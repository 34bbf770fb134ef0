//! Agents that are children of this process, for `--local-agents`.
//!
//! Each reads its token from its standard input and shuts down when that closes, so none outlives
//! us, however we end. What they log is kept from the user unless one of them is lost.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use mpictl_common::ids::NodeName;
use mpictl_common::trust::JoinToken;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// How long agents have to exit before they are killed. It is longer than the time that an agent
/// gives a shepherd to leave.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const KEPT_STDERR_BYTES: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot start the local agent {0}: {1}; ask for fewer with --local-agents")]
    Start(NodeName, io::Error),
}

/// The running child agents. Dropping this tells them to shut down, and does not wait for them.
#[derive(Default)]
pub struct ChildAgents {
    stdins: Vec<ChildStdin>,
    ends: JoinSet<(NodeName, String)>,
    kill: watch::Sender<()>,
}

impl ChildAgents {
    /// Starts an agent for each name, and returns without waiting for them to join.
    pub async fn start(names: &[NodeName], token: &JoinToken) -> Result<Self, StartError> {
        let mut agents = Self::default();
        let line = format!("{}\n", token.expose());
        for name in names {
            let mut command = Command::new("/proc/self/exe");
            command.arg0("mpictl").env_remove("MPICTL_TOKEN");
            command.args(["agent", "--token-file", "-", "--name", name.as_str(), "--until-eof"]);
            if let Err(error) = agents.add(name.clone(), command, &line).await {
                agents.stop().await;
                return Err(StartError::Start(name.clone(), error));
            }
        }
        Ok(agents)
    }

    /// Waits for the next agent to exit, and returns its name and the cause. It is safe to cancel.
    pub async fn lost(&mut self) -> (NodeName, String) {
        while let Some(ended) = self.ends.join_next().await {
            if let Ok(loss) = ended {
                return loss;
            }
        }
        std::future::pending().await
    }

    /// Returns when every agent has cleaned up and exited, or has been killed for taking too long.
    pub async fn stop(mut self) {
        self.stdins.clear();
        if tokio::time::timeout(STOP_TIMEOUT, self.all_ended()).await.is_err() {
            self.kill.send_replace(());
            let _ = tokio::time::timeout(STOP_TIMEOUT, self.all_ended()).await;
        }
    }

    async fn all_ended(&mut self) {
        while self.ends.join_next().await.is_some() {}
    }

    /// Starts one agent, and writes `line` to its input. It gets a process group of its own, which
    /// keeps the terminal's signals away: `run` forwards those itself.
    async fn add(&mut self, name: NodeName, mut command: Command, line: &str) -> io::Result<()> {
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null());
        let mut child = command.stderr(Stdio::piped()).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // An agent that is already dead is reported by `lost`, with its cause.
            let _ = stdin.write_all(line.as_bytes()).await;
            self.stdins.push(stdin);
        }
        let kill = self.kill.subscribe();
        self.ends.spawn(async move { (name, end_of(child, kill).await) });
        Ok(())
    }
}

/// Waits for an agent to exit, and says how it did, with the last line of its stderr.
async fn end_of(mut child: Child, mut kill: watch::Receiver<()>) -> String {
    let (mut tail, mut buffer) = (Vec::new(), [0; KEPT_STDERR_BYTES]);
    if let Some(mut stderr) = child.stderr.take() {
        let read = async {
            while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
                tail.extend_from_slice(&buffer[..length]);
                tail.drain(..tail.len().saturating_sub(KEPT_STDERR_BYTES));
            }
        };
        tokio::select! {
            () = read => {}
            Ok(()) = kill.changed() => drop(child.start_kill()),
        }
    }
    let status = child.wait().await;
    // The last line of an agent that was killed says nothing of why.
    let exited = status.as_ref().is_ok_and(|status| status.code().is_some());
    let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
    match String::from_utf8_lossy(&tail).trim().lines().last().filter(|_| exited) {
        Some(line) => format!("its agent ended ({status}): {line}"),
        None => format!("its agent ended ({status})"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn add(agents: &mut ChildAgents, name: &str, script: &str) {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        agents.add(name.parse().unwrap(), command, "word\n").await.unwrap();
    }

    #[tokio::test]
    async fn a_loss_gives_the_status_and_the_last_line() {
        let mut agents = ChildAgents::default();
        add(&mut agents, "n1", "cat").await;
        add(&mut agents, "n2", "read got; seq 9999 >&2; echo bad $got >&2; exit 3").await;
        let (name, cause) = agents.lost().await;
        assert_eq!((name.as_str(), &*cause), ("n2", "its agent ended (exit status: 3): bad word"));
        agents.stdins.clear();
        assert_eq!(agents.lost().await.1, "its agent ended (exit status: 0)");
    }
}
