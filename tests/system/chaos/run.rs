//! Drives one cluster through its plan: it submits jobs, injects a group of faults, checks what it can, and repeats.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::causes::explains_exit;
use super::checks::{JobCheck, assert_nothing_undone, check_starts};
use super::commands::{Command, Drain, Request};
use super::faults::{AFTERMATH, Action, Fault, Plan, next_group};
use super::hosts::{CLIENT, COORDINATOR, Hosts, NODE_TIMEOUT, NODES};
use super::jobs::{Job, TURNS, Work, has_ended};
use super::journal::Journal;
use super::tally::{Section, Tally};
use crate::rig::{Library, Sandbox, wait_until};

/// How many jobs are kept busy. An older one is halted.
const BUSY_JOBS: usize = 3;
/// Faults stop while a job is unchecked and this many have been submitted after it.
const MAX_LAG: usize = 7;
/// The longest pause between the beginnings and ends of brief faults.
const MAX_PAUSE: Duration = Duration::from_millis(400);
/// Faults follow each other for this long before every node must be back. Otherwise brief outages could add up to one
/// that loses a node.
const MAX_UNSETTLED: Duration = Duration::from_millis(1500);
/// Most conditions take a command to check, so this pause between two checks leaves the CPU to the cluster.
const POLL_PAUSE: Duration = Duration::from_millis(100);
/// The run fails if this many groups of faults in a row find no target.
const MAX_IDLE_GROUPS: usize = 100;

/// How a cluster's run ended.
pub enum Ending {
    Passed(Tally),
    Failed,
}

/// One cluster under faults.
pub struct Run<'a> {
    pub hosts: Hosts<'a>,
    pub random: Rng,
    pub journal: Journal,
    pub tally: Tally,
    /// Every fault that has begun.
    pub history: Vec<Fault>,
    /// Every job that was submitted, by number.
    pub jobs: Vec<Job>,
    /// The numbers of the jobs that have yet to be checked, in order.
    pub unchecked: Vec<usize>,
    /// The commands whose answers have yet to be checked.
    pub commands: Vec<Command>,
    pub drain: Option<Drain>,
    /// When every node was last seen in service.
    settled: Instant,
    /// The program of the jobs that use PMIx.
    mpi: PathBuf,
}

impl Run<'_> {
    /// Makes a cluster and takes it through the plan. Skips the test and returns `None` if this machine cannot.
    pub fn carry_out(name: &str, plan: Plan, has_standby: bool, random: Rng) -> Option<Ending> {
        let sandbox = Sandbox::new();
        let mut run = Run {
            hosts: Hosts::new(&sandbox, has_standby)?,
            mpi: Library::SystemOpenMpi.program("mpi")?,
            random,
            journal: Journal::default(),
            tally: Tally::default(),
            history: Vec::new(),
            jobs: Vec::new(),
            unchecked: Vec::new(),
            commands: Vec::new(),
            drain: None,
            settled: Instant::now(),
        };
        Some(catch_unwind(AssertUnwindSafe(|| run.follow(plan))).unwrap_or_else(|_| {
            run.report_failure(name);
            Ending::Failed
        }))
    }

    fn follow(&mut self, mut plan: Plan) -> Ending {
        self.hosts.start(COORDINATOR);
        self.look_at_jobs();
        self.hosts.start_standby();
        NODES.for_each(|node| self.hosts.enrol(node));
        self.wait_for_nodes();
        let (first_turn, mut idle_groups) = (self.random.usize(..TURNS.len()), 0);
        let mut turns = TURNS.into_iter().cycle().skip(first_turn);
        turns.by_ref().take(BUSY_JOBS).for_each(|work| self.submit(work));
        while !plan.is_empty() {
            let planned = plan.len();
            self.inject_group(&mut plan, turns.next().unwrap());
            idle_groups = if plan.len() < planned { 0 } else { idle_groups + 1 };
            assert!(idle_groups < MAX_IDLE_GROUPS, "{} never finds a target", plan[0].name);
            if self.settled.elapsed() > MAX_UNSETTLED {
                self.wait_for_nodes();
            }
            self.check_jobs_before(self.jobs.len().saturating_sub(MAX_LAG));
        }
        self.finish_jobs();
        let tally = std::mem::take(&mut self.tally);
        self.check_recovery();
        Ending::Passed(tally)
    }

    /// Submits a job and halts an old one, under the next faults that come together.
    fn inject_group(&mut self, plan: &mut Plan, work: Work) {
        let group = next_group(plan, &mut self.random);
        // The jobs change before this fault of the group, or after the last.
        let change_at = if self.random.bool() { 0 } else { self.random.usize(..=group.len()) };
        let (first, size) = (self.history.len(), group.len());
        self.resume_when_due();
        for (index, mut fault) in group.into_iter().enumerate() {
            if index == change_at {
                self.change_jobs(work);
            }
            if self.begin(&mut fault) {
                self.journal.note(format!("begin {fault}"));
                self.history.push(fault);
            } else {
                plan.push_back(fault.kind);
            }
            // What comes with a long fault may come at any time until the node is lost.
            self.pause_up_to(if fault.kind.long {
                NODE_TIMEOUT + NODE_TIMEOUT / 4
            } else {
                MAX_PAUSE
            });
        }
        if change_at == size {
            self.change_jobs(work);
        }
        if self.random.bool() {
            self.type_command(Request::Status);
        }
        self.end_faults((first..self.history.len()).collect());
        self.hosts.follow_leader();
        self.finish_commands();
    }

    /// Ends these faults of the history, in random order. Those that take time to end come last.
    fn end_faults(&mut self, mut group: Vec<usize>) {
        let company = ["", "alone", "two at once", "three at once"][group.len()];
        self.random.shuffle(&mut group);
        group.sort_by_key(|index| {
            let kind = self.history[*index].kind;
            let is = |action| kind.action == action;
            (is(Action::Remove), kind.long, is(Action::SlowLink), is(Action::LimitPids))
        });
        for index in group {
            self.pause_up_to(MAX_PAUSE);
            let fault = self.history[index];
            self.end(&fault);
            self.history[index].ended = Some(Instant::now());
            self.journal.note(format!("end {fault}"));
            self.tally.add(Section::Faults, fault.kind.name, 1);
            self.tally.add(Section::Overlaps, company, 1);
            let overran = self.history[index].overran().into();
            self.tally.add(Section::Other, "brief outages that a busy machine made long", overran);
        }
    }

    fn submit(&mut self, work: Work) {
        let (user, number) = (self.hosts.admin_on(CLIENT), self.jobs.len());
        let job = Job::submit(&user, number, work, &self.mpi, &mut self.random);
        let Job { name, ranks, detached, restartable, .. } = &job;
        self.journal.note(format!(
            "submit {name}: {work:?}, {ranks} nodes, detached {detached}, restartable {restartable}"
        ));
        self.jobs.push(job);
        self.unchecked.push(number);
    }

    /// Submits a job, halts the oldest busy one, and pauses. The pause ends early when that job's results begin to be
    /// uploaded or committed, since a random moment would seldom be one of those.
    fn change_jobs(&mut self, work: Work) {
        self.submit(work);
        let number = self.jobs.len() - 1 - BUSY_JOBS;
        self.journal.note(format!("halt job{number}"));
        self.jobs[number].halt();
        let (job, awaits_commit) = (&self.jobs[number], self.random.bool());
        let is_awaited = |name: &String| !(awaits_commit && name.starts_with('.'));
        let deadline = Instant::now() + MAX_PAUSE.mul_f64(self.random.f64());
        while Instant::now() < deadline && !job.results().iter().any(is_awaited) {
            std::thread::sleep(Duration::from_millis(if job.work == Work::Staging {
                1
            } else {
                20
            }));
        }
    }

    pub fn pause_up_to(&mut self, longest: Duration) {
        let length = longest.mul_f64(self.random.f64());
        self.pause(length);
    }

    /// Lets time pass under the faults that are in force. A full disk is kept full, so it may lose its reserve too.
    pub fn pause(&mut self, length: Duration) {
        let end = Instant::now() + length;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            std::thread::sleep(left.min(MAX_PAUSE));
            for host in self.hosts_under(Action::FillDisk) {
                self.hosts.daemons[host].disk.fill();
            }
            self.restart_daemons();
        }
    }

    /// Waits until `holds` is true, and meanwhile restarts the daemons that exit.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        wait_until(what, || {
            self.restart_daemons();
            let held = holds(self);
            if !held {
                std::thread::sleep(POLL_PAUSE);
            }
            held
        });
    }

    /// Starts each daemon that has exited by itself, as systemd would. A fault must explain the exit.
    fn restart_daemons(&mut self) {
        for host in COORDINATOR..CLIENT {
            if !self.hosts_under(Action::Remove).contains(&host)
                && self.hosts.daemons[host].has_exited()
            {
                let (log, name) = (self.reap(host), Hosts::name(host));
                assert!(
                    self.explains_exit(host, &log),
                    "no fault explains the exit of {name}: {log}"
                );
                self.journal.note(format!("start {name}, which has exited"));
                self.tally.add(Section::Other, "daemons that exited, for lack of pids or room", 1);
                self.hosts.start(host);
            }
        }
    }

    /// Waits for a daemon to exit, and returns its log. A fault must explain any panic in it.
    pub fn reap(&mut self, host: usize) -> String {
        let log = self.hosts.daemons[host].reap().stderr;
        assert!(
            !log.contains("panicked") || self.explains_exit(host, &log),
            "a daemon panicked: {log}"
        );
        log
    }

    fn explains_exit(&self, host: usize, log: &str) -> bool {
        let faults = self.faults_during(&(self.hosts.daemons[host].started..=Instant::now()));
        faults.iter().any(|fault| fault.host == host && explains_exit(fault, log))
    }

    /// Lists the hosts on which such a fault is in force.
    pub fn hosts_under(&self, action: Action) -> Vec<usize> {
        let is_in_force = |fault: &&Fault| fault.kind.action == action && fault.ended.is_none();
        self.history.iter().filter(is_in_force).map(|fault| fault.host).collect()
    }

    pub fn faults_during(&self, span: &RangeInclusive<Instant>) -> Vec<Fault> {
        self.history.iter().filter(|fault| fault.touches(span)).copied().collect()
    }

    /// Runs a command with `--json` on the coordinator's host. Returns `None` if it fails.
    pub fn ask(&self, words: &str) -> Option<Value> {
        let outcome = self.hosts.admin_on(COORDINATOR).mpictl(words).arg("--json").finish();
        if outcome.code != 0 {
            self.journal.note(format!("`{words}` failed: {}", outcome.stderr.trim()));
        }
        (outcome.code == 0).then(|| serde_json::from_str(&outcome.text()).unwrap())
    }

    /// Returns the nodes that the coordinator shows, by host.
    pub fn ask_for_nodes(&self) -> Option<BTreeMap<usize, Value>> {
        let numbered =
            |node: &Value| (node["name"].as_str().unwrap()[1..].parse().unwrap(), node.clone());
        Some(self.ask("nodes")?.as_array().unwrap().iter().map(numbered).collect())
    }

    /// Waits until every node is in service, and checks which of them are draining.
    pub fn wait_for_nodes(&mut self) {
        self.wait_until("every node to be in service", |run| {
            let mut nodes = run.ask_for_nodes().unwrap_or_default();
            nodes.retain(|_, node| node["state"] == "INITIALIZED" || node["state"] == "DRAINING");
            // A node that has drained itself must come back by itself.
            nodes.retain(|_, node| node["reason"].is_null());
            nodes.iter().for_each(|(node, shown)| run.check_drain(*node, shown));
            nodes.len() == NODES.count()
        });
        self.settled = Instant::now();
    }

    /// Waits until the coordinator lists its jobs, and takes the list in.
    pub fn look_at_jobs(&mut self) {
        self.wait_until("the coordinator to list its jobs", |run| {
            run.ask("status").map(|list| run.take_in(&list)).is_some()
        });
    }

    /// Checks a list of the cluster's jobs against what was shown before, and remembers it.
    pub fn take_in(&mut self, list: &Value) {
        let mut listed = BTreeMap::new();
        for status in list.as_array().unwrap() {
            let twin = listed.insert(status["name"].as_str().unwrap(), status);
            assert!(twin.is_none(), "one submission made two jobs: {status} and {twin:?}");
        }
        for job in &mut self.jobs {
            let Some(&status) = listed.get(&*job.name) else {
                let was_known = job.shown.is_some() || job.acknowledged_id().is_some();
                assert!(!was_known, "{} is missing, and was {:?}", job.name, job.shown);
                continue;
            };
            if let Some(earlier) = &job.shown {
                if earlier == status {
                    continue;
                }
                assert_nothing_undone(earlier, status);
            }
            if job.shown.as_ref().is_none_or(|earlier| earlier["state"] != status["state"]) {
                self.journal
                    .note(format!("{} ({}) is {}", job.name, status["id"], status["state"]));
            }
            job.seen_ended = job.seen_ended.or(has_ended(status).then(Instant::now));
            job.shown = Some(status.clone());
        }
    }

    /// Checks each job that is over, and waits for those with a lower number than this.
    fn check_jobs_before(&mut self, number: usize) {
        self.wait_until(&format!("the jobs before job{number} to end"), |run| {
            run.check_ended_jobs();
            let is_done = run.unchecked.first().is_none_or(|oldest| *oldest >= number);
            if !is_done {
                run.resume_now();
            }
            is_done
        });
    }

    fn check_ended_jobs(&mut self) {
        // The order matters: what a `run` was told before it exited must be in the list.
        self.jobs.iter_mut().for_each(Job::poll_submitter);
        self.look_at_jobs();
        for number in self.unchecked.clone() {
            let job = &self.jobs[number];
            if job.answer.is_some() && job.shown.as_ref().is_none_or(has_ended) {
                self.journal.note(format!("check {}", job.name));
                let check = JobCheck {
                    job,
                    faults: self.faults_during(&job.life()),
                    tally: &mut self.tally,
                };
                check.run(&self.hosts.admin_on(COORDINATOR));
                self.unchecked.retain(|it| *it != number);
            }
        }
    }

    /// Halts every job, and checks them all.
    fn finish_jobs(&mut self) {
        self.resume_now();
        self.wait_for_nodes();
        self.jobs.iter_mut().for_each(Job::halt);
        self.check_jobs_before(self.jobs.len());
    }

    /// Checks that the cluster still does each kind of work, that nothing is left, and that its daemons stop well.
    fn check_recovery(&mut self) {
        self.wait_until("the last fault's aftermath to pass", |run| {
            run.history.iter().all(|fault| fault.ended.is_some_and(|end| end.elapsed() > AFTERMATH))
        });
        let first = self.jobs.len();
        for work in [Work::Pmix, Work::Staging, Work::Spawn] {
            self.submit(work);
        }
        self.finish_jobs();
        for status in self.jobs[first..].iter().map(|job| job.shown.clone().unwrap_or_default()) {
            assert!(status["state"] == "FINISHED", "a job failed after the last fault: {status}");
        }
        self.wait_until("jobs that were stored but not acknowledged to end", |run| {
            run.look_at_jobs();
            run.jobs.iter().all(|job| job.shown.as_ref().is_none_or(has_ended))
        });
        self.hosts.assert_nothing_left();
        self.wait_until("every core to be free", |run| {
            let is_free = |node: &Value| node["free_cores"] == node["cores"];
            run.ask_for_nodes().is_some_and(|nodes| nodes.values().all(is_free))
        });
        self.jobs.iter().for_each(check_starts);
        self.hosts.stop_standby();
        for host in (COORDINATOR..CLIENT).rev() {
            self.hosts.daemons[host].signal(Signal::SIGTERM);
            self.reap(host);
        }
    }
}
