//! The groups beneath which this agent may make others. Finding them changes nothing and takes a
//! few system calls, since every `mpictl run` pays for it.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use mpictl_common::ids::AttemptId;
use mpictl_proto::v1::{self as pb, Controller, Enforcement};
use nix::unistd::{AccessFlags, access};

use super::{CgroupError, Membership, demands, files, job, name, v2};

const CONTROLLERS: [Controller; 3] = [Controller::Memory, Controller::Cpu, Controller::Pids];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Footing {
    #[default]
    Ready,
    /// This process is in the v2 group, and must leave it before it can be divided.
    InTheWay,
    SteppedAside,
}

/// The default has no cgroups.
#[derive(Default)]
pub struct Home {
    /// Each usable controller with our group in its hierarchy. Empty unless memory is among them.
    groups: Vec<(Controller, PathBuf)>,
    unified: bool,
    footing: Mutex<Footing>,
}

impl Home {
    pub fn find() -> Self {
        let own = Membership::own();
        let home = Self::find_v1(own).or_else(|| Self::find_v2(own));
        home.filter(|home| home.group(Controller::Memory).is_some()).unwrap_or_default()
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
        let footing = match () {
            () if v2::is_root(&group) => Footing::Ready,
            () if !v2::holds_no_other(&group) => return None,
            () if in_leaf => Footing::Ready,
            () => Footing::InTheWay,
        };
        let offered = files::text(&group, "cgroup.controllers");
        let is_offered = |each: &Controller| offered.split_whitespace().any(|it| it == name(*each));
        let groups = CONTROLLERS.into_iter().filter(is_offered).map(|each| (each, group.clone()));
        Some(Self { groups: groups.collect(), unified: true, footing: footing.into() })
    }

    /// For an agent that may run several jobs, whose first shepherd would otherwise be in the way
    /// of a later job's limits.
    pub fn settled(self) -> Self {
        match self.settle() {
            Ok(()) => self,
            Err(error) => {
                tracing::warn!(%error, "cgroups cannot be used, so memory is limited by polling");
                Self::default()
            }
        }
    }

    pub fn enforcement(&self) -> Enforcement {
        match (self.groups.is_empty(), self.unified) {
            (true, _) => Enforcement::Polling,
            (false, false) => Enforcement::CgroupV1,
            (false, true) => Enforcement::CgroupV2,
        }
    }

    /// Names the groups that a share needs, and makes none. With `always`, a share without limits
    /// gets one that only keeps track of its processes.
    pub fn plan(&self, id: AttemptId, limits: pb::RankLimits, always: bool) -> Vec<pb::Cgroup> {
        let mut planned: Vec<pb::Cgroup> = Vec::new();
        let leaf = job::new_name(id);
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

    /// If this fails, some of the groups may exist.
    pub fn make(&self, planned: &[pb::Cgroup]) -> Result<Vec<job::Lock>, CgroupError> {
        let make = |group: &pb::Cgroup| {
            self.settle()?;
            let path = Path::new(&group.path);
            let lock = job::make(path)?;
            if let Some(own) = path.parent().filter(|_| self.unified) {
                let controllers: Vec<_> = group.controllers().collect();
                v2::hand_down(own, &controllers)?;
                v2::hand_down(path, &controllers)?;
            }
            Ok(lock)
        };
        planned.iter().map(make).collect()
    }

    /// Removes the groups that neither an agent nor a shepherd holds, and kills what is in them.
    pub fn sweep(&self) {
        let mut groups: Vec<_> = self.groups.iter().map(|(_, group)| group).collect();
        groups.dedup();
        groups.into_iter().for_each(|group| job::sweep(group));
    }

    /// Call this last.
    pub fn leave(&self) {
        let footing = self.footing.lock().unwrap_or_else(PoisonError::into_inner);
        if let (Footing::SteppedAside, Some(own)) = (*footing, self.group(Controller::Memory))
            && let Err(error) = v2::step_back(own)
        {
            tracing::warn!(%error, "the agent's own cgroup is left divided");
        }
    }

    pub fn settle(&self) -> Result<(), CgroupError> {
        let mut footing = self.footing.lock().unwrap_or_else(PoisonError::into_inner);
        if let (Footing::InTheWay, Some(own)) = (*footing, self.group(Controller::Memory)) {
            v2::step_aside(own)?;
            *footing = Footing::SteppedAside;
        }
        Ok(())
    }

    fn group(&self, wanted: Controller) -> Option<&Path> {
        self.groups.iter().find(|(controller, _)| *controller == wanted).map(|(_, path)| &**path)
    }
}

/// False on a read-only mount too, which is how most containers have their cgroups.
fn may_write(path: &Path) -> bool {
    access(path, AccessFlags::W_OK).is_ok()
}
