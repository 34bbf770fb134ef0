//! Makes the directories that a job names: those for its logs and its checkpoints. They often lie on
//! a network file system, which can hang, so a thread of its own makes them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, TryRecvError};

use mpictl_common::ids::AttemptId;
use mpictl_common::task;
use mpictl_proto::v1 as pb;

use crate::environment::{self, path};
use crate::shepherd::output::{LogDir, LogError};
use crate::shepherd::poller::{Poller, Waker};

/// The mode of flat logs, whatever the submitter's umask. A log collector reads them through the group.
const FLAT_LOG_MODE: u32 = 0o640;

/// The directories that one share needs.
pub struct Directories {
    id: AttemptId,
    /// A directory that exists and serves this job alone, so that logs go straight into it.
    flat_logs: Option<PathBuf>,
    /// The directories beneath which the attempt gets one of its own, each with the mode of that.
    log_roots: Vec<(PathBuf, u32)>,
    checkpoints: Option<PathBuf>,
}

/// Directories that a thread is making.
pub struct PendingDirectories {
    outcome: Receiver<Result<Vec<LogDir>, String>>,
    pub waker: Waker,
}

impl Directories {
    pub fn of(id: AttemptId, setup: &pb::Setup, spec: &pb::JobSpec) -> Self {
        let mut agents = path(&setup.log_dir).map(Path::to_owned);
        let flat_logs = agents.take_if(|_| setup.flat_logs);
        // The agent's directory is shared by all users, and output is for its owner alone.
        let roots = [(agents, 0o700), (path(&spec.log_dir).map(Path::to_owned), 0o777)];
        Self {
            id,
            flat_logs,
            log_roots: roots.into_iter().filter_map(|(root, mode)| Some((root?, mode))).collect(),
            checkpoints: environment::checkpoint_dir(spec).map(Path::to_owned),
        }
    }

    /// Returns the most files that each stream is written to.
    pub fn log_copies(&self) -> usize {
        self.flat_logs.iter().count() + self.log_roots.len()
    }

    /// Starts to make the directories, and wakes `poller` when that is over. Returns `None` if the
    /// share needs none.
    pub fn start(self, poller: &Poller) -> io::Result<Option<PendingDirectories>> {
        if self.log_copies() == 0 && self.checkpoints.is_none() {
            return Ok(None);
        }
        let ((sender, outcome), waker) = (mpsc::channel(), poller.waker()?);
        let theirs = waker.clone();
        task::thread("directories", move || {
            // Nobody is listening if the shepherd is exiting.
            let _ = sender.send(self.make());
            theirs.wake();
        })?;
        Ok(Some(PendingDirectories { outcome, waker }))
    }

    fn make(self) -> Result<Vec<LogDir>, String> {
        let flat = |path| LogDir {
            path,
            prefix: format!("{}-", self.id.attempt),
            mode: Some(FLAT_LOG_MODE),
        };
        let mut logs = Vec::from_iter(self.flat_logs.map(flat));
        for (root, mode) in self.log_roots {
            let dir = root.join(self.id.job.to_string()).join(self.id.attempt.to_string());
            let path = fs::create_dir_all(root)
                .and_then(|()| DirBuilder::new().recursive(true).mode(mode).create(&dir))
                .and_then(|()| dir.canonicalize())
                .map_err(|cause| LogError { dir, cause }.to_string())?;
            let dir = LogDir { path, prefix: String::new(), mode: None };
            if !logs.contains(&dir) {
                logs.push(dir);
            }
        }
        if let Some(dir) = self.checkpoints {
            fs::create_dir_all(&dir)
                .map_err(|error| format!("cannot make {dir:?}: {error}; check --checkpoint-dir"))?;
        }
        Ok(logs)
    }
}

impl PendingDirectories {
    /// Returns the log directories, or what went wrong. Returns `None` while the thread is at work.
    pub fn outcome(&self) -> Option<Result<Vec<LogDir>, String>> {
        match self.outcome.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => {
                Some(Err("the thread that makes the job's directories has died".into()))
            }
        }
    }
}
