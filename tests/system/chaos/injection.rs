//! Begins and ends each kind of fault.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::kill;

use super::commands::Request;
use super::faults::Action::*;
use super::faults::Fault;
use super::hosts::{COORDINATOR, NODE_TIMEOUT, PORT};
use super::jobs::Job;
use super::run::Run;
use crate::rig::Role;

/// How far a clock is stepped. Certificates renew after 10 days and last 30, and ended jobs are kept for 7.
const CLOCK_STEPS: [&str; 7] = ["-40d", "-2d", "-1h", "+1h", "+8d", "+12d", "+40d"];
/// The rates at which a host with a slow link sends.
const SLOW_RATES: [&str; 3] = ["500kbit", "2mbit", "10mbit"];

impl Run<'_> {
    /// Puts the fault in force. Returns false if it has no target now, such as a job to kill.
    pub fn begin(&mut self, fault: &mut Fault) -> bool {
        let (host, pick) = (fault.host, self.random.usize(..));
        let shell = self.hosts.network.client(host);
        fault.began = Instant::now();
        match fault.kind.action {
            Kill => {
                self.hosts.daemons[host].signal(SIGKILL);
                self.reap(host);
            }
            Freeze => self.hosts.daemons[host].signal(SIGSTOP),
            Cut => self.hosts.network.cut(host),
            Reset => {
                // The connections between ranks are spared, since they are the MPI library's.
                let ours = format!("state established ( sport = {PORT} or dport = {PORT} )");
                assert_eq!(shell.command("ss --kill --tcp").words(&ours).finish().code, 0);
            }
            SlowLink => {
                let limit = format!("rate {} burst 16k latency 100ms", SLOW_RATES[pick % 3]);
                shell.command("tc qdisc add dev eth0 root tbf").words(&limit).succeed();
            }
            FillDisk => self.hosts.daemons[host].disk.fill(),
            LimitPids => self.hosts.daemons[host].limit_pids(pick % 3),
            StepClock => {
                let step = CLOCK_STEPS[pick % CLOCK_STEPS.len()];
                self.journal.note(format!("the step is {step}"));
                self.hosts.daemons[host].clock.set(step);
            }
            KillShepherd => {
                let all = self.hosts.daemons[host].shepherds();
                fault.shepherd = all.get(pick % all.len().max(1)).copied();
                return fault.shepherd.is_some_and(|pid| kill(pid, SIGKILL).is_ok());
            }
            Drain if self.drain.is_some() => return false,
            Drain => self.type_command(Request::Drain(host)),
            Remove => self.type_command(Request::Remove(host)),
            KillJob | SignalJob => {
                let Some(job) = self.pick_job(pick, |_| true) else { return false };
                let is_kill = fault.kind.action == KillJob;
                self.type_command(if is_kill { Request::Kill(job) } else { Request::Signal(job) });
            }
            StopRun => {
                let is_attached = |job: &Job| !job.detached && job.submitter.is_some();
                let Some(job) = self.pick_job(pick, is_attached) else { return false };
                self.journal.note(format!("stop `run` of job{job}"));
                self.jobs[job].killed = true;
                self.jobs[job].submitter.as_ref().unwrap().signal(SIGTERM);
            }
        }
        true
    }

    /// Chooses a job that has an id, and has neither ended nor been killed. Half the time it is the oldest, which
    /// is the nearest to its end.
    fn pick_job(&self, pick: usize, fits: impl Fn(&Job) -> bool) -> Option<usize> {
        let is_live = |job: &&Job| job.id().is_some() && job.seen_ended.is_none() && !job.killed;
        let jobs: Vec<_> = self.jobs.iter().filter(is_live).filter(|job| fits(job)).collect();
        jobs.get(pick % (2 * jobs.len()).max(1)).or(jobs.first()).map(|job| job.number)
    }

    /// Ends the fault. A slow link, a limit on pids and a long fault may first last some time more.
    pub fn end(&mut self, fault: &Fault) {
        let host = fault.host;
        if fault.kind.long {
            self.outlast_leases(fault);
        }
        if fault.kind.replaces_leader {
            self.wait_until("the standby to lead", |run| {
                run.hosts.standby_role() == Some(Role::Leader)
            });
        }
        match fault.kind.action {
            Kill => self.hosts.start(host),
            Freeze => self.hosts.daemons[host].signal(SIGCONT),
            Cut => self.hosts.network.reconnect(host),
            SlowLink => {
                self.pause_up_to(Duration::from_secs(2));
                self.hosts.network.client(host).command("tc qdisc del dev eth0 root").succeed();
            }
            FillDisk => self.hosts.daemons[host].disk.free(),
            LimitPids => {
                // Some limits outlast the 3 s for which mpictl tries to start a thread.
                let seconds = self.random.choice([0, 0, 0, 4]).unwrap();
                self.pause(Duration::from_secs(seconds));
                self.hosts.daemons[host].cgroup.limit_pids(None);
            }
            StepClock => self.hosts.daemons[host].clock.set("+0"),
            Remove => self.enrol_again(host),
            Reset | KillShepherd | Drain | KillJob | SignalJob | StopRun => {}
        }
    }

    /// Waits until a silent node is lost, and then for up to the time that a next attempt needs to start.
    fn outlast_leases(&mut self, fault: &Fault) {
        // The lease is the node timeout and two heartbeats.
        let lease_end = fault.began + NODE_TIMEOUT + NODE_TIMEOUT / 4;
        self.pause(lease_end.saturating_duration_since(Instant::now()));
        if fault.host != COORDINATOR {
            self.wait_until(&format!("n{} to be lost", fault.host), |run| run.is_gone(fault.host));
        }
        self.pause_up_to(Duration::from_secs(3));
    }

    /// Whether the coordinator shows the node as lost, or does not know it.
    fn is_gone(&self, node: usize) -> bool {
        self.ask_for_nodes()
            .is_some_and(|nodes| nodes.get(&node).is_none_or(|it| it["state"] == "LOST"))
    }

    /// Sees a node's removal through, and lets the node join again as docs/commands.md says.
    fn enrol_again(&mut self, node: usize) {
        let is_this = |request: &Request| matches!(request, Request::Remove(it) if *it == node);
        self.wait_until("the removal to be acknowledged", |run| {
            // An answer can be lost, and the node is then unknown to the next command.
            let is_done = run.finish_commands().iter().any(is_this)
                || run.ask_for_nodes().is_some_and(|nodes| !nodes.contains_key(&node));
            if !is_done {
                run.type_command(Request::Remove(node));
            }
            is_done
        });
        let what = format!("the agent of n{node} to exit, since it was removed");
        self.wait_until(&what, |run| run.hosts.daemons[node].has_exited());
        self.reap(node);
        self.look_at_jobs();
        assert!(self.is_gone(node), "n{node} is back after its removal");
        self.hosts.enrol(node);
        self.wait_for_nodes();
    }
}
