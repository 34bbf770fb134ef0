//! Finds the rank that a command of `mpictl exec` is to run beside.

use std::io;

use mpictl_common::ids::ProcessId;

use super::Driver;

impl Driver {
    /// Starts the commands that have been asked for.
    pub(super) fn start_commands(&mut self) -> io::Result<()> {
        let Self { commands, agent, launcher, rank_set, .. } = self;
        commands.serve(&mut agent.commands, |start, connection| {
            let process = ProcessId::from(start.process);
            let running = launcher.slot_of(process).and_then(|slot| {
                Some((slot, rank_set.live_pids().find(|pid| rank_set.slot_of(*pid) == Some(slot))?))
            });
            let (slot, pid) = running.ok_or_else(|| format!("rank {process} is not running"))?;
            let started = launcher.start_runner(slot, pid, start, connection);
            started.map_err(|error| format!("cannot start the command: {error}"))
        })
    }
}
