//! Finds out whether this node can take jobs, and runs the operator's commands around each.
//!
//! A node with a *fault* is drained. A fault comes from the node's check or from a failed prolog or epilog, and
//! goes when a later check passes. Nothing that a job asks for has a part in any of these.

mod hook;

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::units::show_duration;
use mpictl_common::{task, temp_dir};
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

/// The longest pause between the checks of a node that has a fault.
const SICK_INTERVAL: Duration = Duration::from_secs(5);
/// The shortest pause before a check that a job's trouble has brought forward.
const LEAST_PAUSE: Duration = Duration::from_millis(200);

/// The settings of an agent that watches its own health. Each command is a script for `sh -c`.
#[derive(Debug, Clone, Default)]
pub struct HealthConfig {
    pub check: Option<OsString>,
    pub prolog: Option<OsString>,
    pub epilog: Option<OsString>,
    /// The pause between checks.
    pub interval: Duration,
    /// The time that each command may take.
    pub timeout: Duration,
}

/// The share that a prolog or an epilog is about.
pub struct HookSubject {
    pub id: AttemptId,
    pub node: NodeName,
    pub user: String,
}

/// The default checks nothing, and never has a fault.
#[derive(Default)]
pub struct Health {
    config: Option<HealthConfig>,
    /// The directories that the agent must be able to write in.
    directories: Vec<PathBuf>,
    /// It is empty while the node is well.
    fault: watch::Sender<String>,
    /// No check that began before this clears a fault.
    sick_until: watch::Sender<Option<Instant>>,
    suspicion: Notify,
}

impl Health {
    pub fn new(config: Option<HealthConfig>, state_dir: Option<&Path>) -> Self {
        let Some(config) = config else { return Self::default() };
        let (temp, preferred) = (temp_dir::usable(), temp_dir::preferred());
        if temp != preferred {
            tracing::warn!(
                "cannot write in {preferred:?}, so jobs with files cannot run here; set TMPDIR"
            );
        }
        let unchecked = config.check.as_ref().map(|_| "its first health check has not ended yet");
        Self {
            directories: [temp].into_iter().chain(state_dir.map(Into::into)).collect(),
            fault: watch::Sender::new(unchecked.unwrap_or_default().to_owned()),
            config: Some(config),
            ..Self::default()
        }
    }

    /// Follows the node's fault.
    pub fn faults(&self) -> watch::Receiver<String> {
        self.fault.subscribe()
    }

    pub fn has_epilog(&self) -> bool {
        self.config.as_ref().is_some_and(|config| config.epilog.is_some())
    }

    /// Brings the next check forward, since something has gone wrong for a job.
    pub fn check_soon(&self) {
        self.suspicion.notify_one();
    }

    /// Checks the node again and again.
    pub async fn keep_checking(&self, node: &NodeName) -> Infallible {
        let Some(config) = &self.config else { return std::future::pending().await };
        loop {
            let began = Instant::now();
            match self.check(node, config).await {
                Err(fault) => self.set_fault(fault),
                Ok(()) if *self.sick_until.borrow() > Some(began) => {}
                Ok(()) => self.set_fault(String::new()),
            }
            let is_sick = !self.fault.borrow().is_empty();
            let pause = if is_sick { config.interval.min(SICK_INTERVAL) } else { config.interval };
            sleep(LEAST_PAUSE).await;
            let _ = timeout(pause.saturating_sub(LEAST_PAUSE), self.suspicion.notified()).await;
        }
    }

    /// Runs the prolog, and returns whether there is one. Its failure is the node's fault, and is returned too.
    pub async fn run_prolog(&self, subject: &HookSubject) -> Result<bool, String> {
        self.run_hook("prolog", |config| &config.prolog, subject).await
    }

    pub async fn run_epilog(&self, subject: &HookSubject) {
        let _ = self.run_hook("epilog", |config| &config.epilog, subject).await;
    }

    async fn run_hook(
        &self,
        name: &str,
        choose: fn(&HealthConfig) -> &Option<OsString>,
        HookSubject { id, node, user }: &HookSubject,
    ) -> Result<bool, String> {
        let chosen = self.config.as_ref().and_then(|it| Some((it, choose(it).as_ref()?)));
        let Some((config, script)) = chosen else { return Ok(false) };
        let variables = [
            ("MPICTL_NODE", node.to_string()),
            ("MPICTL_JOB", id.job.to_string()),
            ("MPICTL_ATTEMPT", id.attempt.to_string()),
            ("MPICTL_USER", user.clone()),
        ];
        let ran = hook::run(script, &variables, config.timeout).await;
        ran.map(|()| true).map_err(|how| format!("its {name} {how}")).inspect_err(|fault| {
            self.sick_until.send_replace(Some(Instant::now() + config.interval));
            self.set_fault(fault.clone());
            self.check_soon();
        })
    }

    async fn check(&self, node: &NodeName, config: &HealthConfig) -> Result<(), String> {
        for dir in &self.directories {
            let path = dir.clone();
            let mut looking = std::pin::pin!(task::blocking(move || check_directory(&path)));
            // A file system that hangs keeps its thread, so no second one is sent after it.
            let looked = match timeout(config.timeout, &mut looking).await {
                Ok(looked) => looked,
                Err(_) => {
                    self.set_fault(format!(
                        "{dir:?} has not answered for {}",
                        show_duration(config.timeout)
                    ));
                    looking.await
                }
            };
            looked
                .map_err(|error| error.to_string())?
                .map_err(|it| format!("cannot write in {dir:?}: {it}"))?;
        }
        let Some(script) = &config.check else { return Ok(()) };
        let ran = hook::run(script, &[("MPICTL_NODE", node.to_string())], config.timeout).await;
        ran.map_err(|how| format!("its health check {how}"))
    }

    fn set_fault(&self, fault: String) {
        if *self.fault.borrow() == fault {
            return;
        }
        match fault.is_empty() {
            true => tracing::info!("the node has passed its check, and takes jobs"),
            false => tracing::warn!(?fault, "the node takes no jobs until its check passes"),
        }
        self.fault.send_replace(fault);
    }
}

/// Checks that files could be made in a directory, without making any.
fn check_directory(dir: &Path) -> Result<(), &'static str> {
    access(&dir.join("."), AccessFlags::W_OK | AccessFlags::X_OK).map_err(|errno| errno.desc())?;
    let space = statvfs(dir).map_err(|errno| errno.desc())?;
    // A file system without a limit has a total of 0.
    let is_full = (space.blocks() > 0 && space.blocks_available() == 0)
        || (space.files() > 0 && space.files_available() == 0);
    if is_full { Err("its file system is full") } else { Ok(()) }
}
