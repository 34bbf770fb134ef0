//! Acquires and frees what a share takes from its node: a job directory, a socket, devices and
//! cgroups.
//!
//! With a state directory, each thing is recorded before it is made. Dropping [`Resources`] frees
//! nothing, because a share may outlive its agent. The next agent finds what is left through a
//! record, or through a job directory that nobody has locked.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::{task, temp_dir};
use mpictl_proto::v1::{Account, Assign, Cgroup, Lease, RankDevices};
use mpictl_shepherd::process_tree::Process;
use mpictl_shepherd::shared_memory;
use nix::unistd::Uid;
use socket2::Socket;

use super::shepherd_process::ShepherdProcess;
use super::shepherd_socket::ShepherdSocket;
use super::strays::{self, DeadShepherd, ShareMarks};
use super::supervisor::StartError;
use super::{NodeContext, job_dir};
use crate::cgroup;
use crate::store::{ShareRecord, short_path};

/// How long a job's end waits for its clean-up, which a file system that hangs can block for ever.
const CLEAN_TIMEOUT: Duration = Duration::from_secs(60);

/// What one share holds on this node.
pub struct Resources {
    id: AttemptId,
    context: Arc<NodeContext>,
    record: ShareRecord,
    job_dir: Option<PathBuf>,
    /// The open job directory. Its lock keeps sweeps out.
    job_dir_lock: Option<File>,
    /// How to recognise the share's processes. It is `None` when there can be none.
    marks: Option<ShareMarks>,
    /// The shepherd, if this agent saw it die.
    dead_shepherd: Option<DeadShepherd>,
    cgroup_locks: Vec<cgroup::share_group::Lock>,
}

impl Resources {
    pub fn new(id: AttemptId, context: Arc<NodeContext>) -> Self {
        let (record, cgroup_locks) = Default::default();
        Self {
            id,
            context,
            record,
            job_dir: None,
            job_dir_lock: None,
            marks: None,
            dead_shepherd: None,
            cgroup_locks,
        }
    }

    /// Binds the shepherd's socket and makes the job directory. Unless `holds_files`, any temporary
    /// directory will do for that.
    pub fn acquire(
        &mut self,
        node: &NodeName,
        account: Option<&Account>,
        listener: &Socket,
        holds_files: bool,
    ) -> Result<(ShepherdSocket, PathBuf), StartError> {
        let uid = account.map_or(Uid::current().as_raw(), |account| account.uid);
        let made = self.make_job_dir(&temp_dir::preferred(), node, uid);
        let (path, dir) = made.or_else(|error| {
            self.context.health.check_soon();
            let mut others = temp_dir::candidates().skip(1).filter(|_| !holds_files);
            others.find_map(|temp| self.make_job_dir(&temp, node, uid).ok()).ok_or(error)
        })?;
        let socket = match &self.context.store {
            Some(store) => store.socket(self.id),
            None => short_path(&dir, "socket"),
        };
        self.job_dir = Some(path.clone());
        let dir = self.job_dir_lock.insert(dir);
        let shepherd_socket = ShepherdSocket::bind(listener, &socket)?;
        if self.context.store.is_none() {
            fs::remove_file(socket)?;
        }
        if let Some(account) = account {
            std::os::unix::fs::fchown(dir, Some(uid), Some(account.gid))
                .map_err(|error| StartError::JobDir(temp_dir::preferred(), error))?;
        }
        self.marks = Some(ShareMarks { id: self.id, node: node.clone(), uid });
        Ok((shepherd_socket, path))
    }

    /// Makes the job directory in `temp`, and opens it.
    fn make_job_dir(
        &mut self,
        temp: &Path,
        node: &NodeName,
        uid: u32,
    ) -> Result<(PathBuf, File), StartError> {
        let no_dir = |error| StartError::JobDir(temp.to_owned(), error);
        let Some(store) = &self.context.store else {
            return job_dir::create_locked(temp, self.id, node).map_err(no_dir);
        };
        let path = job_dir::recorded_path(temp, self.id).map_err(no_dir)?;
        self.record = ShareRecord {
            incarnation: store.incarnation.clone(),
            node: node.to_string(),
            uid,
            job_dir: path.as_os_str().as_bytes().to_vec(),
            ..ShareRecord::default()
        };
        store.save(self.id, &self.record).map_err(StartError::Record)?;
        let dir = job_dir::create(&path).map_err(no_dir)?;
        Ok((path, dir))
    }

    /// Chooses the CPUs and GPUs of each rank of world 0. `record_shepherd` saves the claim, before
    /// any rank can use it.
    pub fn allocate_devices(
        &mut self,
        node: &NodeName,
        assign: &Assign,
    ) -> Result<Vec<RankDevices>, StartError> {
        let (claim, allocated) = self.context.devices.allocate(self.id, node, assign)?;
        self.record.devices = Some(claim);
        self.record.spawn_devices = self.context.devices.spawn_record(self.id);
        Ok(allocated)
    }

    /// Makes the planned cgroups, and returns them. If that fails it returns none, and the shepherd
    /// tells the user which limits are not enforced.
    pub fn make_cgroups(&mut self, mut planned: Vec<Cgroup>) -> Result<Vec<Cgroup>, StartError> {
        self.record.cgroups = planned.iter().map(|group| group.path.clone()).collect();
        if let Some(store) = self.context.store.as_ref().filter(|_| !planned.is_empty()) {
            store.save(self.id, &self.record).map_err(StartError::Record)?;
        }
        match self.context.cgroups.make(&planned) {
            Ok(locks) => self.cgroup_locks = locks,
            Err(error) => {
                tracing::warn!(share = %self.id, %error, "the job runs without cgroups");
                planned.clear();
            }
        }
        Ok(planned)
    }

    /// Saves the shepherd's identity and lease in the state directory, so that a later agent can
    /// adopt it.
    pub fn record_shepherd(
        &mut self,
        shepherd: Process,
        lease: Option<Lease>,
    ) -> Result<(), StartError> {
        let Some(store) = &self.context.store else { return Ok(()) };
        self.record.lease = lease;
        self.record.shepherd_pid = Some(shepherd.pid);
        self.record.shepherd_started = shepherd.started;
        store.save(self.id, &self.record).map_err(StartError::Record)
    }

    /// Takes over what an earlier agent recorded, and returns the node's name, the shepherd and its
    /// socket. Returns `None` after a reboot, when only files are left to remove.
    pub fn inherit(
        &mut self,
        record: ShareRecord,
    ) -> Option<(NodeName, Option<Process>, Option<ShepherdSocket>)> {
        let path = PathBuf::from(OsString::from_vec(record.job_dir));
        self.job_dir = path.is_absolute().then_some(path);
        let store =
            self.context.store.as_ref().filter(|it| it.incarnation == record.incarnation)?;
        let node: NodeName = record.node.parse().ok()?;
        self.marks = Some(ShareMarks { id: self.id, node: node.clone(), uid: record.uid });
        self.record.cgroups = record.cgroups;
        self.context.devices.restore(
            self.id,
            record.devices.unwrap_or_default(),
            record.spawn_devices,
        );
        let process = |pid| Process { pid, started: record.shepherd_started };
        Some((
            node,
            record.shepherd_pid.map(process),
            ShepherdSocket::open(&store.socket(self.id)).ok(),
        ))
    }

    /// Notes how the shepherd exited. One that exited with 0 after a Release has killed everything
    /// itself, so `clean` need not search for strays.
    pub fn note_shepherd_exit(&mut self, shepherd: &ShepherdProcess, released: bool) {
        if released && shepherd.succeeded() {
            self.marks = None;
        }
        self.dead_shepherd =
            Some(DeadShepherd { process: shepherd.process(), was_child: shepherd.is_child() });
    }

    /// Removes the job directory if it is empty. Call this on release, so that the disk's work
    /// overlaps the shepherd's exit.
    pub fn remove_job_dir_if_empty(&mut self) {
        if self.job_dir.take_if(|dir| fs::remove_dir(dir).is_ok()).is_some() {
            self.job_dir_lock = None;
        }
    }

    /// Kills strays, and removes the cgroups, shared memory and job directory. It leaves the
    /// record. Call this once the shepherd is gone.
    pub async fn clean(mut self) {
        if self.marks.is_none() {
            self.remove_job_dir_if_empty();
        }
        if self.marks.is_some() || self.job_dir.is_some() || !self.record.cgroups.is_empty() {
            let share = self.id;
            let cleaning = task::blocking_or_inline(move || self.clean_thoroughly());
            match tokio::time::timeout(CLEAN_TIMEOUT, cleaning).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::error!(%share, %error, "cannot clean up"),
                Err(_) => tracing::warn!(%share, "cleaning up carries on in the background"),
            }
        }
    }

    fn clean_thoroughly(self) {
        let share = self.id;
        for path in &self.record.cgroups {
            if let Err(error) = cgroup::share_group::destroy(path.as_ref()) {
                tracing::warn!(%share, %error, "a cgroup is left for the agent's next start");
            }
        }
        for process in self.marks.iter().flat_map(|marks| strays::kill(marks, self.dead_shepherd)) {
            tracing::warn!(%share, pid = process.pid, "a process has survived SIGKILL");
        }
        if let (Some(marks), Some(job_dir)) = (&self.marks, &self.job_dir) {
            shared_memory::remove_noted(shared_memory::DIRECTORY.as_ref(), job_dir, marks.uid);
        }
        if let Some(path) = &self.job_dir
            && let Err(error) = job_dir::remove(path)
        {
            tracing::warn!(%share, ?path, %error, "cannot remove the job directory");
        }
    }
}
