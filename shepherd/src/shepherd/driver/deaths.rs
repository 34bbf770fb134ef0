//! Tells the ranks here that others have died, each in the way that its MPI library expects.

use std::collections::BTreeSet;
use std::io;

use mpictl_common::ids::ProcessId;
use mpictl_proto::v1 as pb;
use nix::sys::signal::{Signal::SIGUSR1, kill};
use nix::unistd::Pid;

use super::Driver;
use crate::process_tree::{self, Entry};

impl Driver {
    pub(super) fn tell_of_deaths(&mut self, deaths: Vec<pb::Death>) -> io::Result<()> {
        let dead: Vec<ProcessId> = deaths.iter().map(|death| death.process.into()).collect();
        self.pmix.add_deaths(deaths);
        self.pmi.list_dead(&dead);
        let worlds: BTreeSet<u32> = dead.iter().map(|process| process.world).collect();
        let ranks = worlds.into_iter().flat_map(|world| self.rank_set.pids_without_pmix(world));
        for pid in catchers_of_sigusr1(ranks) {
            let _ = kill(Pid::from_raw(pid as i32), SIGUSR1);
        }
        for slot in dead.into_iter().filter_map(|process| self.launcher.slot_of(process)) {
            self.pmi.drop_rank(slot)?;
        }
        self.take_pmi_events();
        self.serve_pmix();
        Ok(())
    }
}

/// Lists the ranks that catch SIGUSR1, which would kill any other. For a rank that does not, such as a
/// wrapper script, it lists the processes of its group that do.
fn catchers_of_sigusr1(ranks: impl Iterator<Item = u32>) -> BTreeSet<u32> {
    let catches = |entry: &Entry| entry.catches(SIGUSR1);
    let (mut catchers, others): (BTreeSet<_>, BTreeSet<_>) =
        ranks.partition(|pid| Entry::read(*pid).as_ref().is_some_and(catches));
    if !others.is_empty() {
        let members = process_tree::table().into_iter().filter(|it| others.contains(&it.group));
        catchers.extend(members.filter(catches).map(|entry| entry.process.pid));
    }
    catchers
}
