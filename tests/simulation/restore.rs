//! Restores the coordinator from an older copy of its store, and says what it must then keep to.
//!
//! A copy cannot show that it is old. Only a witness can: a node that the copy lists, and that was told
//! of later writes. While there is one, the rules hold as they do without a restore. If every witness is
//! lost or forgets before the restore is stored, the jobs of the copy are excused from them.

use std::collections::BTreeSet;

use mpictl_common::ids::JobId;

use crate::checker::Situation;
use crate::disk::Contents;
use crate::environment::{Ms, node_index, node_name};
use crate::network::Ending;
use crate::run::Simulation;

/// A restore that the store has no record of yet.
pub struct OpenRestore {
    /// The jobs that had not ended in the copy.
    jobs: Vec<JobId>,
    witnesses: BTreeSet<usize>,
    /// The count of restores in the copy.
    restores: u32,
}

impl Simulation {
    /// Follows the manual: it keeps the longest timeouts that were used, and stops the agents that
    /// joined after the copy was made.
    pub fn restore(&mut self, copy: Contents, until: Ms) {
        let Self { env, coordinator, machines, admin, .. } = self;
        coordinator.crash(until, Ending::Reset, env);
        coordinator.timeouts = coordinator.longest_timeouts;
        let mut witnesses = BTreeSet::new();
        for (node, machine) in machines.iter_mut().enumerate() {
            let Some(stored) = copy.nodes.get(&node_name(node)) else {
                machine.reboot(until, env);
                continue;
            };
            let known = (copy.epoch.restores, copy.epoch.writes);
            let knows_more = machine.last_epoch.is_some_and(|it| (it.restores, it.writes) > known);
            witnesses.extend((knows_more && !stored.lost).then_some(node));
        }
        for (name, _) in copy.nodes.iter().filter(|(_, node)| node.draining) {
            admin.resume_later(node_index(name), until);
        }
        env.promises.restore(&copy);
        env.storage.restore(&copy);
        env.checker.restore();
        let (jobs, restores) = (copy.live_jobs().collect(), copy.epoch.restores);
        self.open_restore = Some(OpenRestore { jobs, witnesses, restores });
        coordinator.disk.contents = copy;
        coordinator.lost.clear();
    }

    /// Closes the open restore, once it is stored or has no witness left.
    pub fn follow_restore(&mut self) {
        let Self { env, coordinator, machines, open_restore: Some(open), .. } = self else {
            return;
        };
        let is_witness =
            |node: &usize| machines[*node].last_epoch.is_some() && !coordinator.lost.contains(node);
        open.witnesses.retain(is_witness);
        if coordinator.disk.contents.epoch.restores > open.restores {
            env.checker.note(Situation::RestoreFound);
        } else if open.witnesses.is_empty() {
            env.checker.excused.extend(&open.jobs);
        } else {
            return;
        }
        self.open_restore = None;
    }
}
