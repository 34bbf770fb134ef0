//! Does what must be done once before any rank starts: cgroups, the change of user, directories.

use std::fs;
use std::path::Path;

use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_common::spec::Spec;
use mpictl_common::units::count;
use mpictl_proto::v1::{self as pb, Verdict};
use nix::errno::Errno;
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};

use super::RankLauncher;
use crate::environment::{self, path};
use crate::hints::{Hints, Topology};
use crate::shepherd::output::RankOutput;
use crate::shepherd::pmi_host::PmiHost;

/// Descriptors kept for the shepherd's own sockets and pollers, and for the rank being started.
const SPARE_DESCRIPTORS: usize = 40;

impl RankLauncher {
    /// Makes the ranks' cgroups, becomes the job's user, makes the job's directories as that user,
    /// and adds world 0.
    pub fn prepare(
        &mut self,
        setup: &pb::Setup,
        assign: pb::Assign,
        output: &mut RankOutput,
        pmi: &mut PmiHost,
    ) -> Result<(), Verdict> {
        self.limits.prepare(&self.node, setup, &assign)?;
        if let Some(account) = &setup.account {
            let failed =
                |errno: Errno| format!("cannot become uid {}: {}", account.uid, errno.desc());
            become_user(account).map_err(|errno| self.internal_error(failed(errno)))?;
        }
        self.hints = Hints::new(setup, &assign);
        let spec =
            Spec::try_from(assign.spec.unwrap_or_default()).map_err(|e| self.internal_error(e))?;
        let spec = spec.message();
        // The agent's directory is shared by all users, and output is for its owner alone.
        for (root, mode, flat) in
            [(&setup.log_dir, 0o700, setup.flat_logs), (&spec.log_dir, 0o777, false)]
        {
            match path(root) {
                Some(root) if flat => output.logs.add_flat(root, self.id),
                Some(root) => output
                    .logs
                    .add(root, self.id, mode)
                    .map_err(|error| self.internal_error(error))?,
                None => {}
            }
        }
        if let Some(dir) = environment::checkpoint_dir(spec) {
            fs::create_dir_all(dir).map_err(|error| {
                self.internal_error(format!("cannot make {dir:?}: {error}; check --checkpoint-dir"))
            })?;
        }
        pmi.topology = Topology::new(spec);
        let stdin_rank = spec.stdin_rank.filter(|_| !spec.detached);
        self.stdin_rank = stdin_rank.map(|rank| ProcessId { world: 0, rank });
        self.devices.clone_from(&setup.devices);
        self.assigns_gpus = setup.has_gpus;
        let plan = assign.plan.unwrap_or_default();
        if plan::size(&plan) != spec.apps.iter().map(|app| app.ranks).sum::<u32>() {
            return Err(self.internal_error("the job's plan does not match its size"));
        }
        self.job_dir = path(&setup.job_dir).unwrap_or(Path::new("/")).to_owned();
        (self.spec, self.share) = (spec.clone(), assign.share);
        self.add_world(
            &pb::SpawnedWorld { plan: Some(plan), apps: spec.apps.clone(), ..Default::default() },
            pmi,
        );
        self.check_descriptors(output.logs.copies())
    }

    /// Fails if the limit on open files is too low for the ranks' pipes, sockets and logs.
    fn check_descriptors(&self, log_copies: usize) -> Result<(), Verdict> {
        let needed = self.slots.len() * (3 + 2 * log_copies) + SPARE_DESCRIPTORS;
        if needed as u64 <= self.limit.hard {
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

fn become_user(account: &pb::Account) -> Result<(), Errno> {
    let uid = Uid::from_raw(account.uid);
    // An unprivileged agent may not set its groups, even to what they are.
    if uid == geteuid() && !uid.is_root() {
        return Ok(());
    }
    setgroups(&account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    setgid(Gid::from_raw(account.gid))?;
    setuid(uid)
}
