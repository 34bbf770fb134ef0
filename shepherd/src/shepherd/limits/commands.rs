//! Holds the commands of `mpictl exec` to the limits of one rank, all of them together. What they use
//! counts for no rank, so they never make the job fail.

use std::fs::File;

use super::LimitEnforcer;
use super::memory_use::MemoryUse;
use crate::cgroup::CgroupError;
use crate::process_tree::Entry;

impl LimitEnforcer {
    /// Returns the files to which a runner writes "0" to join the cgroups of commands.
    pub fn join_files_of_commands(&mut self) -> Result<&[File], CgroupError> {
        self.groups.join_files_of_commands()
    }

    pub fn runner_started(&mut self, pid: u32) {
        self.process_owners.add_runner(pid);
    }

    /// Kills the commands if no cgroup limits their memory, and two samples in a row find them over the
    /// limit. Their runners are left to report that.
    pub(super) fn limit_commands(&mut self, processes: &[Entry]) {
        let limit = self.limits.memory_bytes.filter(|_| !self.groups.limits_memory_of_commands());
        let Some(limit) = limit else { return };
        let is_command = |entry: &&Entry| !self.process_owners.is_runner(entry.process.pid);
        let commands: Vec<_> = processes.iter().filter(is_command).copied().collect();
        let is_over = MemoryUse::of(&commands, Some(limit)).held > limit;
        if std::mem::replace(&mut self.commands_were_over_limit, is_over) && is_over {
            commands.iter().for_each(|entry| _ = entry.process.kill());
        }
    }
}
