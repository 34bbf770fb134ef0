//! Holds ranks to their limits, and measures what they use.
//!
//! Call [`LimitEnforcer::prepare`] before giving up privileges, `sample` at `deadline`, and
//! `reaped` for each child. The first sample comes a whole interval after the first rank starts, so
//! a launch never waits for one.

mod commands;
mod memory_use;
mod process_owners;

use std::fs::File;
use std::time::Duration;

use mpictl_common::ids::{NodeName, ProcessId};
use mpictl_common::signal::Signal;
use mpictl_common::units::Size;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1::{self as pb, Controller, Verdict};
use nix::time::ClockId;
use nix::unistd::geteuid;

use self::memory_use::MemoryUse;
use self::process_owners::{COMMANDS, ProcessOwners};
use crate::cgroup::rank::RankGroups;
use crate::cgroup::{CgroupError, demands, read_container_memory};
use crate::process_tree::Entry;
use crate::rank_set::{Event, Exit, RankEvent, RankUsage};
use crate::spawn::Ending;

/// The time between reports of what ranks use, and between samples unless memory is limited.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// The time between samples when memory is limited.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// An interval is at least this many times the CPU time of a sample, so many ranks are sampled
/// less often and never lose more than 1% of one core to it, or 5% when memory is limited.
const REPORT_COST_FACTOR: u32 = 100;
const WATCH_COST_FACTOR: u32 = 20;

/// What one rank has used, with all of its processes.
#[derive(Default)]
struct Usage {
    cpu: Duration,
    peak: u64,
    /// The CPU time of its orphans that we have reaped.
    orphans_cpu: Duration,
    /// The bytes that it held when it was last measured.
    held: u64,
    /// The last report, and when it was due. Before the first, that is when the rank started.
    reported: RankUsage,
    reported_at: Duration,
    /// Whether the last sample found it over a memory limit that is enforced by polling.
    was_over_limit: bool,
}

impl Usage {
    /// Makes a report, unless it would repeat the last one.
    fn report(&mut self, now: Duration) -> Option<RankUsage> {
        let passed = now.saturating_sub(std::mem::replace(&mut self.reported_at, now));
        let spent = self.cpu.saturating_sub(self.reported.cpu);
        let millicores = spent.as_micros().checked_div(passed.as_millis()).unwrap_or(0) as u32;
        let report =
            RankUsage { cpu: self.cpu, peak_bytes: self.peak, millicores, held_bytes: self.held };
        (std::mem::replace(&mut self.reported, report) != report).then_some(report)
    }
}

/// Enforces limits through cgroups where there are any. Otherwise it polls the ranks' memory.
#[derive(Default)]
pub struct LimitEnforcer {
    groups: RankGroups,
    limits: pb::RankLimits,
    container: Option<pb::Container>,
    /// How many processes had been killed for the container's memory before this share.
    earlier_kills: u64,
    /// Messages for the user, which the caller takes.
    pub notices: Vec<String>,
    process_owners: ProcessOwners,
    /// The usage of each rank that has started, by slot.
    usage: Vec<Usage>,
    /// Whether the last sample found the commands of `mpictl exec` over the limit on memory.
    commands_were_over_limit: bool,
    sample_at: Option<Duration>,
    report_at: Duration,
}

impl LimitEnforcer {
    /// Makes the cgroups of the ranks of world 0.
    pub fn prepare(
        &mut self,
        node: &NodeName,
        setup: &pb::Setup,
        assign: &pb::Assign,
    ) -> Result<(), Verdict> {
        self.limits = assign.spec.as_ref().and_then(|spec| spec.limits).unwrap_or_default();
        self.container = setup.container.clone().filter(|it| it.memory_group.is_some());
        let reading = self.container.as_ref().and_then(read_container_memory);
        self.earlier_kills = reading.map_or(0, |it| it.kills);
        let ranks = assign.plan.iter().flat_map(|plan| plan::ranks_of(plan, assign.share)).count();
        let changing_user = setup.account.as_ref().is_some_and(|to| to.uid != geteuid().as_raw());
        self.groups = RankGroups::make(&setup.cgroups, self.limits, ranks, changing_user)
            .map_err(|error| internal_error(node, error))?;
        Ok(())
    }

    /// Returns the files to which the rank writes "0" to join its cgroups. A limit that cannot be
    /// enforced is added to `notices`, or is an error under `--require-limits`.
    pub fn take_join_files(&mut self, node: &NodeName, slot: usize) -> Result<Vec<File>, Verdict> {
        let join_files =
            self.groups.take_join_files(slot).map_err(|error| internal_error(node, error))?;
        match self.unenforced(slot) {
            Some(unenforced) if self.limits.require_cgroups => Err(verdict::unschedulable(
                format!("node {node} fails --require-limits: {unenforced}"),
            )),
            unenforced => {
                self.notices.extend(unenforced);
                Ok(join_files)
            }
        }
    }

    /// Describes the limits that cannot be enforced on this rank. The text names no node or rank,
    /// so that the user sees it once.
    fn unenforced(&self, slot: usize) -> Option<String> {
        let lacking = demands(self.limits).filter(|(each, _)| !self.groups.enforces(*each, slot));
        let options: Vec<_> = lacking
            .filter_map(|(controller, _)| match controller {
                Controller::Memory => self.limits.require_cgroups.then_some("--mem-per-rank"),
                Controller::Cpu => Some("--cpus-per-rank"),
                Controller::Pids => Some("--pids-per-rank"),
            })
            .collect();
        if !options.is_empty() {
            let options = options.join(" and ");
            return Some(format!(
                "{options} cannot be enforced on ranks that get no cgroup for it"
            ));
        }
        let has_swap = || nix::sys::sysinfo::sysinfo().is_ok_and(|it| it.swap_total() > 0);
        (self.groups.swap_is_unlimited && has_swap())
            .then(|| "--mem-per-rank does not cover swap, which the kernel does not count".into())
    }

    /// Begins to measure a rank.
    pub fn started(&mut self, slot: usize, process: ProcessId, pid: u32, now: Duration) {
        self.process_owners.add_rank(slot, process, pid);
        self.usage.resize_with(self.usage.len().max(slot + 1), Usage::default);
        self.usage[slot].reported_at = now;
        // A job that keeps spawning must not put its samples off for ever.
        let planned = self.sample_at.filter(|_| process.world > 0);
        self.sample_at = planned.or(Some(now + self.sampling_rate().0));
    }

    /// Returns when the next sample is due.
    pub fn deadline(&self) -> Option<Duration> {
        self.sample_at
    }

    /// Measures the ranks if a sample is due, and returns what to report. It kills any rank that
    /// has run out of memory, with all of its processes.
    pub fn sample(&mut self, now: Duration) -> Vec<Event> {
        if self.sample_at.is_none_or(|at| now < at) {
            return Vec::new();
        }
        let (start, mut events) = (cpu_time(), Vec::new());
        let trees = self.process_owners.scan();
        self.limit_commands(trees.get(&COMMANDS).map_or(&[], Vec::as_slice));
        let is_report_due = self.report_at <= now;
        for (&slot, tree) in &trees {
            if let Some(event) = self.measure(slot, tree, is_report_due) {
                tree.iter().for_each(|entry| _ = entry.process.kill());
                events.push(Event::Rank(slot, event));
            }
        }
        if is_report_due {
            self.report_at = now + REPORT_INTERVAL;
            events.extend(self.usage.iter_mut().enumerate().filter_map(|(slot, usage)| {
                Some(Event::Rank(slot, RankEvent::Used(usage.report(now)?)))
            }));
        }
        let (interval, cost_factor) = self.sampling_rate();
        self.sample_at = (!trees.is_empty())
            .then(|| now + interval.max(cpu_time().saturating_sub(start) * cost_factor));
        events
    }

    /// Accounts for a child that has ended. For a rank, it puts the final figures into `exit`, and
    /// returns an event if the rank ran out of memory.
    pub fn reaped(&mut self, pid: u32, slot: Option<usize>, exit: &mut Exit) -> Option<RankEvent> {
        let Some(slot) = slot else {
            self.process_owners.remove_runner(pid);
            self.usage.get_mut(self.process_owners.slot_of(pid)?)?.orphans_cpu += exit.cpu;
            return None;
        };
        // A shell whose child was killed exits with 137.
        let was_killed = matches!(exit.ending, Ending::Signal(Signal::KILL) | Ending::Code(137));
        let out_of_memory = (self.check_cgroup_memory(slot))
            .or_else(|| was_killed.then(|| self.check_container_memory())?);
        let usage = self.usage.get(slot)?;
        exit.cpu = usage.cpu.max(exit.cpu + usage.orphans_cpu);
        // The cgroup's figure is the one to compare with the limit, so it stands alone. So do the
        // samples when the kernel's figure may be ours: a rank lives in our memory until its exec.
        let measured = usage.peak > 0
            && (self.groups.enforces(Controller::Memory, slot)
                || memory_use::could_be_ours(exit.peak_memory_bytes));
        exit.peak_memory_bytes = usage.peak.max(if measured { 0 } else { exit.peak_memory_bytes });
        out_of_memory
    }

    /// Removes the job's cgroups when no agent is there to do it.
    pub fn remove_cgroups(&self) {
        self.groups.remove();
    }

    /// Returns the shortest interval between samples, and its cost factor.
    fn sampling_rate(&self) -> (Duration, u32) {
        match self.limits.memory_bytes {
            Some(_) => (WATCH_INTERVAL, WATCH_COST_FACTOR),
            None => (REPORT_INTERVAL, REPORT_COST_FACTOR),
        }
    }

    /// Updates a rank's usage from its processes. Returns an event if it is out of memory.
    fn measure(&mut self, slot: usize, tree: &[Entry], is_report_due: bool) -> Option<RankEvent> {
        let usage = self.usage.get_mut(slot)?;
        usage.cpu =
            usage.cpu.max(usage.orphans_cpu + tree.iter().map(|entry| entry.cpu).sum::<Duration>());
        if self.groups.enforces(Controller::Memory, slot) {
            if is_report_due {
                usage.held = MemoryUse::of(tree, self.limits.memory_bytes).held;
            }
            return self.check_cgroup_memory(slot);
        }
        let MemoryUse { held, high_water } = MemoryUse::of(tree, self.limits.memory_bytes);
        usage.held = held;
        let limit = self.limits.memory_bytes.filter(|limit| held > *limit);
        // Between `vfork` and `exec` a child shows all of its parent's memory as its own.
        let sure = std::mem::replace(&mut usage.was_over_limit, limit.is_some()) || tree.len() == 1;
        usage.peak = usage.peak.max(high_water).max(if sure || limit.is_none() { held } else { 0 });
        let limit = Size(limit.filter(|_| sure)?);
        Some(RankEvent::OutOfMemory { limit, peak: Size(usage.peak) })
    }

    /// Updates a rank's peak from its cgroup. Returns an event if it is out of memory.
    fn check_cgroup_memory(&mut self, slot: usize) -> Option<RankEvent> {
        let (limit, usage) = (self.limits.memory_bytes?, self.usage.get_mut(slot)?);
        let reading = self.groups.read_memory(slot, limit)?;
        usage.peak = usage.peak.max(reading.peak);
        let event = RankEvent::OutOfMemory { limit: Size(limit), peak: Size(usage.peak) };
        reading.out_of_memory.then_some(event)
    }

    /// Returns an event if the kernel has killed a process for the limit of the whole container.
    fn check_container_memory(&self) -> Option<RankEvent> {
        let container = self.container.as_ref()?;
        let reading = read_container_memory(container)
            .filter(|it| it.out_of_memory && it.kills > self.earlier_kills)?;
        let (limit, peak) = (Size(container.memory_limit_bytes), Size(reading.peak));
        Some(RankEvent::OutOfMemory { limit, peak })
    }
}

fn internal_error(node: &NodeName, error: CgroupError) -> Verdict {
    verdict::internal(format!("node {node}: {error}"))
}

/// Returns this thread's CPU time, by which the cost of a sample is measured. Elapsed time would
/// make samples rare on a busy node, where they matter most.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
