//! What each fault does to a run.

use std::time::Duration;

use mpictl_common::ids::AttemptId;
use mpictl_common::plan;
use mpictl_coordinator::cluster::Timeouts;

use crate::admin::NodeCommand;
use crate::checker::Situation;
use crate::disk::Contents;
use crate::environment::{Ms, TIMEOUTS, node_name};
use crate::faults::{Fault, FaultMix};
use crate::network::Ending;
use crate::run::Simulation;

impl Simulation {
    /// Causes a fault. `node` does not matter to a fault of the coordinator.
    pub fn inflict(&mut self, fault: Fault, node: usize, until: Ms) {
        let Self { env, coordinator, admin, provider, .. } = self;
        let machine = &mut self.machines[node];
        let takes_its_jobs =
            matches!(fault, Fault::KillAgent | Fault::StopAgent) && !machine.stateful;
        if takes_its_jobs && self.faults.mix == FaultMix::Survivable {
            return;
        }
        env.trace(format_args!("FAULT {fault:?} (n{node}) until {until}"));
        match fault {
            Fault::ResetLink(ending) => env.network.end_all_of(node, ending, env.now),
            Fault::StallLink => env.network.stall(node, until),
            Fault::Partition => env.network.partition(node, until),
            Fault::CrashCoordinator(ending) => coordinator.crash(until, ending, env),
            Fault::FreezeCoordinator => coordinator.freeze(until),
            Fault::CutLeaderOff => coordinator.cut_off_from_store(until),
            Fault::FreezeLeader => {
                coordinator.freeze(until);
                coordinator.cut_off_from_store(until);
            }
            Fault::FillDisk => coordinator.disk.full_until = until,
            Fault::BreakDisk => coordinator.disk.broken_until = until,
            // A copy does not know the leases that were granted after it was made.
            Fault::ShortenTimeouts if env.checker.seen.contains(&Situation::Restored) => {}
            Fault::ShortenTimeouts => self.change_timeouts(|time| time / 3, until),
            Fault::LengthenTimeouts => self.change_timeouts(|time| time * 3, until),
            Fault::BackUpOrRestore => match coordinator.disk.backup.take() {
                Some(copy) => self.restore(copy, until),
                None => coordinator.disk.backup = Some(coordinator.disk.contents.clone()),
            },
            Fault::KillAgent => machine.kill_agent(until, env),
            Fault::StopAgent => machine.stop_agent(until, env),
            Fault::FreezeAgent => machine.freeze_agent(until),
            Fault::LoseAgentState => machine.lose_state(until, env),
            Fault::LoseShareRecord => self.lose_share_record(node, until),
            Fault::KillShepherd => machine.kill_a_shepherd(env),
            Fault::FreezeShepherd => machine.freeze_a_shepherd(until, env),
            Fault::Reboot => machine.reboot(until, env),
            Fault::Drain => _ = admin.begin(node, NodeCommand::Drain, until),
            Fault::Remove => {
                if admin.begin(node, NodeCommand::Remove, until) {
                    machine.retired |= env.rng.u8(..3) == 0;
                }
            }
            Fault::Preempt => provider.preempt(node, until, env),
            Fault::Abandon => provider.abandon(node, until, env),
            Fault::FailProvider => provider.fail(env),
        }
    }

    /// Restarts the coordinator with other timeouts, within a factor of three of the first ones.
    fn change_timeouts(&mut self, change: impl Fn(Duration) -> Duration, until: Ms) {
        self.coordinator.crash(until, Ending::Reset, &mut self.env);
        let Timeouts { node, orphan } = self.coordinator.timeouts;
        let change = |time, first: Duration| change(time).clamp(first / 3, first * 3);
        self.coordinator.timeouts =
            Timeouts { node: change(node, TIMEOUTS.node), orphan: change(orphan, TIMEOUTS.orphan) };
        if self.coordinator.timeouts.node > self.coordinator.longest_timeouts.node {
            self.coordinator.longest_timeouts = self.coordinator.timeouts;
        }
        self.env.checker.note(Situation::TimeoutsChanged);
    }

    /// Loses the record of a share that the store knows to have started.
    ///
    /// Before that, nobody could tell this from an Assign that never arrived. So an agent that finds
    /// any trace of a share without its record takes a new incarnation.
    fn lose_share_record(&mut self, node: usize, until: Ms) {
        let Self { env, coordinator, machines, .. } = self;
        let (disk, name) = (&coordinator.disk, node_name(node).to_string());
        let has_started = |stored: &Contents, id: AttemptId| {
            stored.live(id.job).is_some_and(|job| {
                let mut shares = job.plan.iter().flat_map(plan::runs);
                let is_here = shares.any(|(share, _)| job.shares[share as usize].node == name);
                job.running && job.attempt == id.attempt && is_here
            })
        };
        let copies = || disk.backup.iter().chain([&disk.contents]);
        let id = machines[node].held().find(|id| copies().all(|it| has_started(it, *id)));
        if let Some(id) = id {
            machines[node].lose_record(id, until, env);
        }
    }
}
