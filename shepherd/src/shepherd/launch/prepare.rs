//! Does what must be done once before any rank starts: the change of user, and the checks of the job.

use std::io;
use std::path::Path;

use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_common::spec::Spec;
use mpictl_common::units::count;
use mpictl_proto::v1::{self as pb, Verdict};
use nix::errno::Errno;
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};

use super::{Directories, RankLauncher};
use crate::environment::path;
use crate::hints::{Hints, Topology};
use crate::shepherd::pmi_host::PmiHost;
use crate::spawn::Inherited;

/// Descriptors kept for the shepherd's own sockets and pollers, and for the rank being started.
const SPARE_DESCRIPTORS: usize = 40;

impl RankLauncher {
    /// Checks the job and adds world 0. Call it as the job's user, before any thread is started.
    /// Returns the directories that must be made before a rank starts.
    pub fn prepare(
        &mut self,
        setup: &pb::Setup,
        assign: pb::Assign,
        pmi: &mut PmiHost,
    ) -> Result<Directories, Verdict> {
        self.hints = Hints::new(setup, &assign);
        let spec =
            Spec::try_from(assign.spec.unwrap_or_default()).map_err(|e| self.internal_error(e))?;
        let spec = spec.message();
        self.inherited = Inherited::new(self.limit, spec.submitter.as_ref());
        self.inherited.share_umask();
        let directories = Directories::of(self.id, setup, spec);
        pmi.topology = Topology::new(spec);
        let stdin_rank = spec.stdin_rank.filter(|_| !spec.detached);
        self.stdin_rank = stdin_rank.map(|rank| ProcessId { world: 0, rank });
        self.container = setup.container.clone().unwrap_or_default();
        self.gpu_vendor = setup.has_gpus.then(|| setup.gpu_vendor());
        let shared = assign.address.filter(|address| !address.is_empty());
        self.address = shared.unwrap_or_else(|| setup.address.clone());
        (self.leader, self.restarts_spent) = (assign.leader, assign.restarts_spent);
        if spec.torch && self.leader.as_ref().is_none_or(|leader| leader.port == 0) {
            return Err(self.internal_error("rank 0's node has no free port for --torch"));
        }
        let plan = assign.plan.unwrap_or_default();
        if plan::size(&plan) != spec.apps.iter().map(|app| app.ranks).sum::<u32>() {
            return Err(self.internal_error("the job's plan does not match its size"));
        }
        self.job_dir = path(&setup.job_dir).unwrap_or(Path::new("/")).to_owned();
        (self.spec, self.share) = (spec.clone(), assign.share);
        let devices = Some(pb::WorldDevices { ranks: setup.devices.clone(), ..Default::default() });
        let (plan, apps) = (Some(plan), spec.apps.clone());
        self.add_world(&pb::SpawnedWorld { plan, apps, devices, ..Default::default() }, pmi);
        self.reserve_descriptors(directories.log_copies())?;
        Ok(directories)
    }

    /// Makes room for the ranks' pipes, sockets and logs. Fails if the limit on open files is too low.
    fn reserve_descriptors(&self, log_copies: usize) -> Result<(), Verdict> {
        let needed = self.slots.len() * (3 + 2 * log_copies) + SPARE_DESCRIPTORS;
        if needed as u64 <= self.limit.hard {
            // One high descriptor grows the kernel's table now. Once the process has a second
            // thread, each growth would make it wait for milliseconds.
            let highest = i32::try_from(needed - 1).unwrap_or(i32::MAX);
            drop(rustix::io::fcntl_dupfd_cloexec(&self.null, highest));
            return Ok(());
        }
        Err(self.internal_error(format!(
            "starting {} takes {needed} open files and the hard limit is {}; \
             raise it with `ulimit -Hn` or LimitNOFILE=",
            count(self.slots.len(), "rank"),
            self.limit.hard
        )))
    }
}

/// Gives up the agent's privileges for good. After an error the process may still have them, so it
/// must exit without cleaning anything up.
pub fn become_user(account: &pb::Account) -> io::Result<()> {
    set_ids(account).map_err(|errno| {
        io::Error::other(format!("cannot become uid {}: {}", account.uid, errno.desc()))
    })
}

fn set_ids(account: &pb::Account) -> Result<(), Errno> {
    let uid = Uid::from_raw(account.uid);
    // An unprivileged agent may not set its groups, even to what they are.
    if uid == geteuid() && !uid.is_root() {
        return Ok(());
    }
    setgroups(&account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    setgid(Gid::from_raw(account.gid))?;
    setuid(uid)
}
