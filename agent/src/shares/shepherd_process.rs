//! Starts, watches and kills a shepherd's process.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use mpictl_common::ids::NodeName;
use mpictl_common::task;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use mpictl_shepherd::process_tree::{self, EXIT_POLL_INTERVAL, Process};
use mpictl_shepherd::spawn::output_file;
use nix::sys::signal::Signal;
use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::strays;

/// How much of a dead shepherd's standard error goes into the verdict.
const STDERR_EXCERPT_BYTES: usize = 400;
/// How long to wait for a shepherd after SIGKILL. One that lives longer is stuck in the kernel, and
/// is left there.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the killing of a shepherd waits for that of its descendants.
const DESCENDANTS_TIMEOUT: Duration = Duration::from_millis(200);

/// A shepherd that this agent started, or adopted from an earlier agent.
pub struct ShepherdProcess {
    process: Process,
    handle: Handle,
    status: Option<ExitStatus>,
}

enum Handle {
    Child {
        child: Child,
        stderr: File,
    },
    /// A template has forked it, and has left it to this process.
    Forked {
        /// Wakes at the end of any child.
        ends: unix::Signal,
        stderr: File,
    },
    /// Holds a pidfd, if the kernel gives one. It is never read: the pipe type is tokio's safe way to
    /// wait on a descriptor.
    Adopted(Option<pipe::Receiver>),
}

impl ShepherdProcess {
    /// Starts `mpictl shepherd`. It runs no code between fork and exec, so the cost does not grow
    /// with the agent's memory.
    pub fn start(stdin: OwnedFd, stdout: OwnedFd) -> io::Result<Self> {
        // A shepherd may outlive us, and must not keep a reader of our caller's pipes waiting.
        close_fds::set_fds_cloexec_threadsafe(3, &[]);
        let stderr = output_file("shepherd-stderr")?;
        let mut children = strays::own_children();
        let mut child = Command::new("/proc/self/exe")
            .arg0("mpictl")
            .arg("shepherd")
            .env_clear()
            .stdin(stdin)
            .stdout(stdout)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        let Some(process) = child.id().and_then(Process::identify) else {
            child.start_kill()?;
            return Err(io::Error::other("/proc does not show it; mount this pid namespace's own"));
        };
        children.insert(process.pid);
        Ok(Self { process, handle: Handle::Child { child, stderr }, status: None })
    }

    /// Starts to watch a shepherd that a template has forked.
    pub fn of_fork(pid: u32, stderr: File) -> io::Result<Self> {
        let ends = unix::signal(SignalKind::child())?;
        let process = Process::identify(pid).ok_or(io::ErrorKind::NotFound)?;
        strays::own_children().insert(pid);
        Ok(Self { process, handle: Handle::Forked { ends, stderr }, status: None })
    }

    /// Starts to watch a shepherd of an earlier agent. Returns `None` if it is gone.
    pub fn adopt(process: Process) -> Option<Self> {
        let pidfd = process.pidfd().and_then(pipe::Receiver::from_owned_fd_unchecked).ok();
        process.is_alive().then(|| Self { process, handle: Handle::Adopted(pidfd), status: None })
    }

    pub fn process(&self) -> Process {
        self.process
    }

    pub fn is_child(&self) -> bool {
        !matches!(self.handle, Handle::Adopted(_))
    }

    pub fn is_running(&mut self) -> bool {
        match &mut self.handle {
            Handle::Child { child, .. } => matches!(child.try_wait(), Ok(None)),
            Handle::Forked { .. } | Handle::Adopted(_) => self.process.is_alive(),
        }
    }

    /// Whether the shepherd has exited with 0. This is never true of an adopted one, because only a
    /// parent learns the status.
    pub fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    /// Waits for the shepherd to exit. It may be cancelled, and called again after it has returned.
    pub async fn exit(&mut self) {
        match &mut self.handle {
            Handle::Child { child, .. } => self.status = child.wait().await.ok(),
            Handle::Forked { .. } if self.status.is_some() => {}
            Handle::Forked { ends, .. } => self.status = reap(self.process, ends).await,
            Handle::Adopted(Some(pidfd)) => drop(pidfd.readable().await),
            Handle::Adopted(None) => {
                while self.process.is_alive() {
                    sleep(EXIT_POLL_INTERVAL).await;
                }
            }
        }
    }

    /// Kills the shepherd with all that is below it, and waits for it to exit.
    ///
    /// Its descendants come first. A shepherd that is stuck in the kernel does not take its ranks
    /// with it, and once it is dead they are harder to find.
    pub async fn kill(&mut self) {
        let (process, (done, finished)) = (self.process, oneshot::channel::<()>());
        let kill_descendants = move || {
            let find = || {
                let table = process_tree::table();
                let is_ours = table.iter().any(|entry| entry.process == process);
                process_tree::descendants_in(&table, is_ours.then_some(process.pid))
            };
            process_tree::kill_all(find, DESCENDANTS_TIMEOUT);
            drop(done);
        };
        // Reading /proc can block. With no thread, the search for strays kills them a little later.
        let _ = task::thread("kill", kill_descendants);
        let _ = timeout(DESCENDANTS_TIMEOUT, finished).await;
        self.kill_alone().await;
    }

    /// Kills only the shepherd, and waits for it to exit. That is enough for one that has no job.
    pub async fn kill_alone(&mut self) {
        self.process.kill();
        let _ = timeout(KILL_TIMEOUT, self.exit()).await;
    }

    /// Explains why the shepherd exited without a Release. It exits with 0 only when its lease has
    /// run out, or when a signal told it to.
    pub fn verdict(&self, node: &NodeName) -> Verdict {
        let how = match self.status.map(|status| (status.code(), status.signal())) {
            Some((Some(0), _)) => return verdict::node_lost(node, "the job's lease there ran out"),
            Some((Some(code), _)) => format!("exited with code {code}"),
            Some((_, Some(signal))) => {
                format!(
                    "was killed by {}",
                    Signal::try_from(signal).map_or("a signal", Signal::as_str)
                )
            }
            _ => "died".to_owned(),
        };
        let (pid, words) = (self.process.pid, self.stderr_excerpt());
        let colon = if words.is_empty() { "" } else { ": " };
        verdict::internal(format!("the shepherd on node {node} (pid {pid}) {how}{colon}{words}"))
    }

    fn stderr_excerpt(&self) -> String {
        let (Handle::Child { stderr, .. } | Handle::Forked { stderr, .. }) = &self.handle else {
            return String::new();
        };
        let mut bytes = [0; STDERR_EXCERPT_BYTES];
        let length = stderr.read_at(&mut bytes, 0).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..length]).split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

impl Drop for ShepherdProcess {
    /// Has a forked shepherd reaped whenever it exits, as tokio does for one that it has started.
    fn drop(&mut self) {
        let process = self.process;
        let forget = move || _ = strays::own_children().remove(&process.pid);
        match std::mem::replace(&mut self.handle, Handle::Adopted(None)) {
            Handle::Forked { mut ends, .. } if self.status.is_none() => {
                drop(task::spawn(async move {
                    reap(process, &mut ends).await;
                    forget();
                }))
            }
            _ => forget(),
        }
    }
}

/// Waits for a child to exit. `ends` wakes at the end of any.
async fn reap(child: Process, ends: &mut unix::Signal) -> Option<ExitStatus> {
    let pid = Pid::from_raw(child.pid as i32)?;
    loop {
        if let Some((_, status)) = waitpid(Some(pid), WaitOptions::NOHANG).ok()? {
            return Some(ExitStatus::from_raw(status.as_raw()));
        }
        ends.recv().await?;
    }
}
