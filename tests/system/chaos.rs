//! Injects seeded faults, one after another, under jobs that pass barriers and write numbered lines.
//! `scripts/chaos` sets CHAOS_FAULTS and CHAOS_SEED for a long run. The seed fixes the faults and
//! the jobs; where in a job each fault lands is up to the machine.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;

use crate::rig::busy_job::assert_no_line_lost;
use crate::rig::programs::pmi_client;
use crate::rig::{Process, Sandbox, Testbed, wait_for, wait_until};

const NODES: usize = 3;
/// How many jobs are kept busy. It is fewer than a node's cores, so that a job that is told to end
/// never waits behind these.
const BUSY_JOBS: usize = 3;
/// How many jobs may be waiting to be checked. The older ones have been told to end, and faults go on
/// while they do.
const MAX_UNCHECKED_JOBS: usize = 6;
const FAULTS_PER_JOB: u64 = 2;

/// The script of each rank. It writes to the file `broken` if it was started before, or if its last attempt is still alive.
const RANK: &str = r#"me=ranks/$MPICTL_JOB.$MPICTL_RANK
mkdir $me.$MPICTL_ATTEMPT || echo "$me started twice" >>broken
exec 9>$me; flock --nonblock 9; [ $? != 1 ] || echo "$me overlaps its last attempt" >>broken
exec "$0" init busy=$HALT finalize"#;

#[derive(Debug, Clone, Copy)]
enum Outage {
    KillAgent,
    FreezeAgent,
    CutNode,
}

struct Job {
    /// The job's name, which is also that of the file that ends it.
    name: String,
    submitter: Process,
    ranks: usize,
    detached: bool,
    restartable: bool,
    /// A shepherd or a node was lost under it, so its first attempt may fail.
    exposed: bool,
}

struct Chaos<'a> {
    sandbox: &'a Sandbox,
    bed: Testbed<'a>,
    random: Rng,
    jobs: VecDeque<Job>,
    tally: BTreeMap<String, usize>,
}

impl Chaos<'_> {
    fn count(&mut self, what: impl Into<String>, amount: usize) {
        *self.tally.entry(what.into()).or_default() += amount;
    }

    fn pause(&mut self) {
        std::thread::sleep(Duration::from_millis(self.random.u64(..600)));
    }

    /// Submits a job. It does not wait for an answer, so the next fault may meet the submission itself.
    fn submit(&mut self, number: u64) {
        let (name, ranks) = (format!("job{number}"), self.random.usize(2..=NODES));
        let (detached, restartable) = (self.random.bool(), self.random.bool());
        let user = self.bed.user();
        let command = if detached { user.mpictl("run --detach") } else { user.run("") };
        let submitter = command
            .words(&format!("--name {name} --env HALT={name} --nodes {ranks} --queue-timeout 1h"))
            .words(if restartable { "--restarts 100 --restart-on any" } else { "" })
            .sh(RANK)
            .arg(pmi_client())
            .start();
        self.jobs.push_back(Job { name, submitter, ranks, detached, restartable, exposed: false });
        if let Some(old) = self.jobs.iter().rev().nth(BUSY_JOBS) {
            self.sandbox.write(&old.name, "");
        }
    }

    /// Injects one random fault.
    fn inject_fault(&mut self) {
        let (node, pick) = (self.random.usize(1..=NODES), self.random.usize(..));
        let outage = [Outage::KillAgent, Outage::FreezeAgent, Outage::CutNode][pick % 3];
        let fault = match self.random.u8(..100) {
            0..20 => {
                self.bed.cluster.stop_coordinator(SIGKILL);
                self.pause();
                self.bed.cluster.start_coordinator();
                "KillCoordinator".to_owned()
            }
            20..40 => {
                self.bed.reset(pick % (self.bed.client_host + 1));
                "ResetLinks".to_owned()
            }
            40..52 => {
                self.kill_shepherd(pick);
                "KillShepherd".to_owned()
            }
            52..97 => {
                self.interrupt(outage, node, Self::pause);
                format!("{outage:?}")
            }
            _ => {
                self.jobs.iter_mut().for_each(|job| job.exposed = true);
                self.interrupt(outage, node, |chaos| chaos.bed.wait_for_node(node, "LOST"));
                self.bed.wait_for_node(node, "INITIALIZED");
                format!("{outage:?} until the node is LOST")
            }
        };
        eprintln!("{fault} (node {node}) under {:?}", self.jobs.back().map(|job| &job.name));
        self.count(format!("faults: {fault}"), 1);
    }

    fn interrupt(&mut self, outage: Outage, node: usize, meanwhile: impl FnOnce(&mut Self)) {
        match outage {
            Outage::KillAgent => self.bed.stop_agent(node, SIGKILL),
            Outage::FreezeAgent => self.bed.signal_agent(node, SIGSTOP),
            Outage::CutNode => self.bed.cut(node),
        }
        meanwhile(self);
        match outage {
            Outage::KillAgent => self.bed.start_agent(node),
            Outage::FreezeAgent => self.bed.signal_agent(node, SIGCONT),
            Outage::CutNode => self.bed.reconnect(node),
        }
    }

    fn kill_shepherd(&mut self, pick: usize) {
        let all = self.bed.processes("shepherd");
        let Some(&victim) = all.get(pick % all.len().max(1)) else {
            return self.count("faults that found no shepherd to kill", 1);
        };
        let owner = job_of(victim);
        for job in &mut self.jobs {
            job.exposed |= owner.as_ref().is_none_or(|name| *name == job.name);
        }
        _ = kill(victim, SIGKILL);
    }

    /// Ends the oldest job, and checks its verdict and its output.
    fn check_oldest(&mut self) {
        let job = self.jobs.pop_front().unwrap();
        self.sandbox.write(&job.name, "");
        let (user, answer) = (self.bed.cluster.admin(), job.submitter.finish());
        let id = match job.detached {
            true => (answer.code == 0).then(|| answer.text().trim().to_owned()),
            false => answer.ended().0["id"].as_str().map(str::to_owned),
        };
        let Some(id) = id else {
            assert_eq!(answer.code, 125, "{}", answer.stderr);
            eprintln!("{} was not acknowledged: {}", job.name, answer.stderr.trim());
            return self.count("jobs: not acknowledged, as the coordinator was unreachable", 1);
        };
        let status =
            wait_for(&format!("{} to end", job.name), || Some(user.status(&id)).filter(has_ended));
        let attempt = status["attempt"].as_u64().unwrap();
        assert!(job.detached || status["exit_code"] == answer.code, "{}{status}", answer.stderr);
        if status["state"] != "FINISHED" {
            let by_fault = status["reason"] == "node_lost" || status["reason"] == "internal";
            assert!(job.exposed && !job.restartable && by_fault, "{status}");
            return self.count("jobs: failed with a lost shepherd or node, and no --restarts", 1);
        }
        assert!(job.exposed || attempt == 1, "{status}");
        let stored = user.mpictl(&format!("logs {id}")).succeed();
        let lines = assert_no_line_lost(&stored, attempt, job.ranks);
        if !job.detached {
            assert_no_line_lost(&answer.text(), attempt, job.ranks);
        }
        self.count("lines checked", lines);
        self.count(
            if attempt == 1 { "jobs: finished" } else { "jobs: finished after restarts" },
            1,
        );
    }
}

fn has_ended(job: &Value) -> bool {
    ["FINISHED", "ERROR_FINISHED", "KILLED"].iter().any(|state| job["state"] == *state)
}

/// Returns the name of a shepherd's job, or `None` while the shepherd has no rank.
fn job_of(shepherd: Pid) -> Option<String> {
    let ranks = fs::read_to_string(format!("/proc/{shepherd}/task/{shepherd}/children")).ok()?;
    let rank = ranks.split_whitespace().next()?;
    let environment = fs::read_to_string(format!("/proc/{rank}/environ")).ok()?;
    environment.split('\0').find_map(|set| set.strip_prefix("HALT=")).map(str::to_owned)
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

#[test]
fn no_job_or_line_is_lost_and_nothing_is_left() {
    let (faults, seed) = (setting("CHAOS_FAULTS", 30), setting("CHAOS_SEED", 1));
    let (sandbox, start) = (&Sandbox::new(), Instant::now());
    let Some(bed) = Testbed::in_namespaces(sandbox, NODES, "--node-timeout 10s") else { return };
    fs::create_dir(sandbox.path("ranks")).unwrap();
    sandbox.write("broken", "");
    let (random, jobs, tally) = (Rng::with_seed(seed), VecDeque::new(), BTreeMap::new());
    let mut chaos = Chaos { sandbox, bed, random, jobs, tally };
    for fault in 0..faults {
        if fault % FAULTS_PER_JOB == 0 {
            chaos.submit(fault / FAULTS_PER_JOB);
        }
        chaos.pause();
        chaos.inject_fault();
        if chaos.jobs.len() > MAX_UNCHECKED_JOBS {
            chaos.check_oldest();
        }
    }
    while !chaos.jobs.is_empty() {
        chaos.check_oldest();
    }
    wait_until("jobs that were stored but not acknowledged to end", || {
        chaos.bed.user().json("status").as_array().unwrap().iter().all(has_ended)
    });
    (1..=NODES).for_each(|node| chaos.bed.wait_for_node(node, "INITIALIZED"));
    chaos.bed.assert_clean();
    assert_eq!(sandbox.read("broken"), "");
    assert!(chaos.tally.contains_key("lines checked"), "no job finished");

    println!("{faults} faults from seed {seed} in {} s:", start.elapsed().as_secs());
    chaos.tally.iter().for_each(|(what, count)| println!("{count:>9}  {what}"));
}
