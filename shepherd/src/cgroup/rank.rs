//! The groups of a share's ranks, as its shepherd sees them.
//!
//! They are made and opened while the shepherd still has the agent's privileges. Afterwards it can
//! only read them, and let each rank in through the descriptors that it kept. Ranks that are
//! spawned after a change of user therefore share one group, which has no limits.

use std::fs::File;
use std::mem;
use std::path::{Path, PathBuf};

use mpictl_proto::v1::{self as pb, Controller};

use super::{CgroupError, MemoryReading, demands, files, version};

/// The most commands of `mpictl exec` that run in one share. A further one is refused.
pub const MAX_COMMANDS: usize = 16;

/// The cgroups of one share's ranks.
#[derive(Default)]
pub struct RankGroups {
    /// The job's group in each hierarchy, which the agent made.
    job: Vec<pb::Cgroup>,
    _locks: Vec<files::Lock>,
    limits: pb::RankLimits,
    /// The files through which each slot's rank joins its groups. They are kept until it starts.
    join_files: Vec<Vec<File>>,
    /// The same for later slots, if they cannot have groups of their own.
    shared: Option<Vec<File>>,
    /// The same for the commands of `mpictl exec`, once their group is made.
    of_commands: Option<Vec<File>>,
    /// Whether a rank can pass its memory limit in swap, because the kernel does not count it.
    pub swap_is_unlimited: bool,
}

impl RankGroups {
    /// Makes a group for each of the first `ranks` slots, beneath each of the job's groups.
    pub fn make(
        job: &[pb::Cgroup],
        limits: pb::RankLimits,
        ranks: usize,
        changing_user: bool,
    ) -> Result<Self, CgroupError> {
        let locks = job.iter().map(|group| files::hold(Path::new(&group.path)));
        let _locks = locks.collect::<Result<_, _>>()?;
        let mut groups = Self { job: job.to_vec(), _locks, limits, ..Self::default() };
        for slot in 0..ranks {
            let join_files = groups.make_for(slot)?;
            groups.join_files.push(join_files);
        }
        if changing_user && !job.is_empty() {
            groups.shared = Some(job.iter().map(make_shared).collect::<Result<_, _>>()?);
            groups.join_files_of_commands()?;
        }
        Ok(groups)
    }

    /// Whether this slot has a group of its own with this controller.
    pub fn enforces(&self, controller: Controller, slot: usize) -> bool {
        self.group_with(controller, slot).is_some()
    }

    /// Returns the files to which the rank must write "0". They are given once.
    pub fn take_join_files(&mut self, slot: usize) -> Result<Vec<File>, CgroupError> {
        match (self.join_files.get_mut(slot), &self.shared) {
            (Some(own), _) => Ok(mem::take(own)),
            (None, None) => self.make_for(slot),
            (None, Some(shared)) => {
                let copy = |(file, group): (&File, &pb::Cgroup)| {
                    file.try_clone().map_err(CgroupError::of("open", Path::new(&group.path)))
                };
                shared.iter().zip(&self.job).map(copy).collect()
            }
        }
    }

    /// Returns the files by which a command of `mpictl exec` joins its groups. All commands share one
    /// group with the limits of one rank. In the rank's own group, they could make it run out of memory.
    pub fn join_files_of_commands(&mut self) -> Result<&[File], CgroupError> {
        let join_files = match self.of_commands.take() {
            Some(made) => made,
            None => {
                let make = |job| make_for_commands(job, self.limits);
                self.job.iter().map(make).collect::<Result<_, _>>()?
            }
        };
        Ok(self.of_commands.insert(join_files))
    }

    /// Whether the group of commands holds them to a limit on memory.
    pub fn limits_memory_of_commands(&self) -> bool {
        self.job.iter().any(|group| has_controller(group, Controller::Memory))
    }

    pub fn read_memory(&self, slot: usize, limit: u64) -> Option<MemoryReading> {
        let group = self.group_with(Controller::Memory, slot)?;
        Some(version(group).read_memory(&path_of(group, slot), limit))
    }

    /// Removes the job's groups, for a shepherd whose agent is gone. What it may not remove is left
    /// to the next agent.
    pub fn remove(&self) {
        self.job.iter().for_each(|group| drop(files::remove(Path::new(&group.path))));
    }

    fn make_for(&mut self, slot: usize) -> Result<Vec<File>, CgroupError> {
        self.job.clone().iter().map(|group| self.make_one(group, slot)).collect()
    }

    fn make_one(&mut self, job: &pb::Cgroup, slot: usize) -> Result<File, CgroupError> {
        if job.controllers.is_empty() {
            return make_shared(job);
        }
        let group = path_of(job, slot);
        files::make(&group)?;
        self.swap_is_unlimited |= !set_limits(job, &group, self.limits)?;
        files::open(&group, version(job).join_file())
    }

    fn group_with(&self, controller: Controller, slot: usize) -> Option<&pb::Cgroup> {
        let has_own = self.shared.is_none() || slot < self.join_files.len();
        self.job.iter().find(|group| has_own && has_controller(group, controller))
    }
}

/// Sets those limits of `group` for which the job's group has a controller. Returns false if swap is
/// outside a limit on memory.
fn set_limits(job: &pb::Cgroup, group: &Path, limits: pb::RankLimits) -> Result<bool, CgroupError> {
    let mut covers_swap = true;
    for (controller, amount) in demands(limits).filter(|(each, _)| has_controller(job, *each)) {
        match controller {
            Controller::Memory => covers_swap = version(job).limit_memory(group, amount)?,
            Controller::Cpu => version(job).limit_cpus(group, amount)?,
            Controller::Pids => files::set(group, "pids.max", amount)?,
        }
    }
    Ok(covers_swap)
}

/// Makes the group for the commands of `mpictl exec`, and opens its join file.
fn make_for_commands(job: &pb::Cgroup, limits: pb::RankLimits) -> Result<File, CgroupError> {
    /// The highest `pids.max` that Linux takes.
    const MAX_PIDS: u32 = 1 << 22;
    if job.controllers.is_empty() {
        return make_shared(job);
    }
    let group = Path::new(&job.path).join("exec");
    // A try that failed may have left it.
    if !group.exists() {
        files::make(&group)?;
    }
    // Each command's runner is in the group too. It must outlive a command that runs out of memory.
    let pids = limits.pids.map(|most| most.saturating_add(MAX_COMMANDS as u32).min(MAX_PIDS));
    set_limits(job, &group, pb::RankLimits { pids, ..limits })?;
    if job.unified {
        files::set_if_present(&group, "memory.oom.group", 0)?;
    }
    files::open(&group, version(job).join_file())
}

/// Opens the join file of the group for ranks that have none of their own, and makes that group if
/// need be.
fn make_shared(job: &pb::Cgroup) -> Result<File, CgroupError> {
    let mut group = PathBuf::from(&job.path);
    if !job.controllers.is_empty() {
        group.push("spawned");
        files::make(&group)?;
    }
    files::open(&group, version(job).join_file())
}

fn has_controller(group: &pb::Cgroup, controller: Controller) -> bool {
    group.controllers().any(|each| each == controller)
}

fn path_of(job: &pb::Cgroup, slot: usize) -> PathBuf {
    Path::new(&job.path).join(format!("rank-{slot}"))
}
