//! Finds the agent's own cgroups, and plans and makes the shares' groups beneath them. Every
//! `mpictl run` waits for the search, so it takes only a few system calls, and changes nothing.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use mpictl_common::ids::AttemptId;
use mpictl_proto::v1::{self as pb, Controller, Enforcement};
use nix::unistd::{AccessFlags, access};

use super::{CgroupError, Membership, demands, files, name, share_group, v2};

const CONTROLLERS: [Controller; 3] = [Controller::Memory, Controller::Cpu, Controller::Pids];

/// Where this process is, relative to the group that it makes children in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Position {
    /// It need not move: this is v1, the root group, or the process started in the leaf.
    #[default]
    Ready,
    /// It is in the v2 group, and must leave before controllers can be enabled there.
    InOwnGroup,
    /// It has moved into the leaf, and moves back when it stops.
    MovedToLeaf,
}

/// The groups beneath which this agent may make others. The default value has none, and memory is
/// then limited by polling.
#[derive(Default)]
pub struct Cgroups {
    /// Each usable controller with our group in its hierarchy. Empty unless memory is among them.
    groups: Vec<(Controller, PathBuf)>,
    /// Whether this is cgroup v2.
    unified: bool,
    position: Mutex<Position>,
}

impl Cgroups {
    /// Finds the groups that this process may write to. It returns none unless the memory
    /// controller is among them.
    pub fn find() -> Self {
        let own = Membership::own();
        let found = Self::find_v1(own).or_else(|| Self::find_v2(own));
        found.filter(|found| found.group(Controller::Memory).is_some()).unwrap_or_default()
    }

    fn find_v1(own: &Membership) -> Option<Self> {
        own.v1("memory")?;
        let usable = |each| Some((each, own.v1(name(each)).filter(|group| may_write(group))?));
        let mut groups: Vec<_> = CONTROLLERS.into_iter().filter_map(usable).collect();
        // A kernel may be built without quotas.
        groups
            .retain(|(each, at)| *each != Controller::Cpu || at.join("cpu.cfs_quota_us").exists());
        Some(Self { groups, ..Self::default() })
    }

    fn find_v2(own: &Membership) -> Option<Self> {
        let mut group = own.v2()?;
        let in_leaf = group.ends_with(v2::LEAF) && group.pop();
        let delegated = ["", "cgroup.procs", "cgroup.subtree_control"];
        if !delegated.iter().all(|file| may_write(&group.join(file))) {
            return None;
        }
        let position = match () {
            () if v2::is_root(&group) => Position::Ready,
            () if !v2::holds_no_other_process(&group) => return None,
            () if in_leaf => Position::Ready,
            () => Position::InOwnGroup,
        };
        let offered = files::text(&group, "cgroup.controllers");
        let is_offered = |each: &Controller| offered.split_whitespace().any(|it| it == name(*each));
        let groups = CONTROLLERS.into_iter().filter(is_offered).map(|each| (each, group.clone()));
        Some(Self { groups: groups.collect(), unified: true, position: position.into() })
    }

    /// Moves into the leaf now, and gives up on cgroups if that fails. An agent that may run
    /// several jobs calls this at its start. Otherwise its first shepherd would stay in the agent's
    /// group, and prevent the limits of a later job.
    pub fn move_to_leaf_or_disable(self) -> Self {
        match self.move_to_leaf() {
            Ok(()) => self,
            Err(error) => {
                tracing::warn!(%error, "cgroups cannot be used, so memory is limited by polling");
                Self::default()
            }
        }
    }

    /// Returns the way in which this node enforces limits.
    pub fn enforcement(&self) -> Enforcement {
        match (self.groups.is_empty(), self.unified) {
            (true, _) => Enforcement::Polling,
            (false, false) => Enforcement::CgroupV1,
            (false, true) => Enforcement::CgroupV2,
        }
    }

    /// Names the groups that a share needs, without making them. With `always`, a share without
    /// limits gets a group that only keeps track of its processes. Shares that can outlive their
    /// agent need that.
    pub fn plan(&self, id: AttemptId, limits: pb::RankLimits, always: bool) -> Vec<pb::Cgroup> {
        let mut planned: Vec<pb::Cgroup> = Vec::new();
        let leaf = share_group::new_name(id);
        let beneath = |own: &Path| pb::Cgroup {
            path: own.join(&leaf).to_string_lossy().into_owned(),
            unified: self.unified,
            controllers: Vec::new(),
        };
        for (controller, _) in demands(limits) {
            let Some(mut group) = self.group(controller).map(beneath) else { continue };
            group.push_controllers(controller);
            match planned.iter_mut().find(|earlier| earlier.path == group.path) {
                Some(earlier) => earlier.push_controllers(controller),
                None => planned.push(group),
            }
        }
        if always && planned.is_empty() {
            // Under v1 this hierarchy is the one whose groups change nothing for their processes.
            planned.extend(self.group(Controller::Pids).map(beneath));
        }
        planned
    }

    /// Makes and locks the planned groups. If this fails, some of them may exist.
    pub fn make(&self, planned: &[pb::Cgroup]) -> Result<Vec<share_group::Lock>, CgroupError> {
        let make = |group: &pb::Cgroup| {
            self.move_to_leaf()?;
            let path = Path::new(&group.path);
            let lock = share_group::make(path)?;
            if let Some(own) = path.parent().filter(|_| self.unified) {
                let controllers: Vec<_> = group.controllers().collect();
                v2::enable_controllers(own, &controllers)?;
                v2::enable_controllers(path, &controllers)?;
            }
            Ok(lock)
        };
        planned.iter().map(make).collect()
    }

    /// Removes the groups that neither an agent nor a shepherd holds, and kills what is in them.
    pub fn sweep(&self) {
        let mut groups: Vec<_> = self.groups.iter().map(|(_, group)| group).collect();
        groups.dedup();
        groups.into_iter().for_each(|group| share_group::sweep(group));
    }

    /// Undoes `move_to_leaf`, unless the groups are still in use. Call this last.
    pub fn restore(&self) {
        let position = self.position.lock().unwrap_or_else(PoisonError::into_inner);
        if let (Position::MovedToLeaf, Some(own)) = (*position, self.group(Controller::Memory))
            && let Err(error) = v2::move_back(own)
        {
            tracing::warn!(%error, "the agent's own cgroup is left divided");
        }
    }

    /// Moves this process out of its v2 group and into the leaf, if it has to and has not yet done
    /// so.
    pub fn move_to_leaf(&self) -> Result<(), CgroupError> {
        let mut position = self.position.lock().unwrap_or_else(PoisonError::into_inner);
        if let (Position::InOwnGroup, Some(own)) = (*position, self.group(Controller::Memory)) {
            v2::move_to_leaf(own)?;
            *position = Position::MovedToLeaf;
        }
        Ok(())
    }

    fn group(&self, wanted: Controller) -> Option<&Path> {
        self.groups.iter().find(|(controller, _)| *controller == wanted).map(|(_, path)| &**path)
    }
}

/// Whether this process may write to `path`. It is false on a read-only mount too, which is how
/// most containers have their cgroups.
fn may_write(path: &Path) -> bool {
    access(path, AccessFlags::W_OK).is_ok()
}
