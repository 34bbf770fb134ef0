//! Upgrades a standing cluster one daemon at a time, while a job runs on it.
//!
//! `scripts/test-upgrade` names the old release's binary in `MPICTL_TEST_OLD_BINARY`. Without that
//! variable the present binary plays both parts, which keeps the test itself in working order.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal::SIGTERM;
use nix::unistd::Pid;

use crate::rig::busy_job::BusyJob;
use crate::rig::programs::pmi_client;
use crate::rig::{Client, Process, Sandbox, Testbed, parent, wait_until};

/// A job of two ranks on n1 and n2, in which one rank fails when the test tells it to.
struct FailingJob {
    run: Process,
    id: String,
    failing_rank: usize,
    /// The start of the names of the files that the ranks wait for.
    gate: String,
}

impl FailingJob {
    /// Starts the job, and waits until both ranks have taken the steps in `first`. The failing rank
    /// then waits to exit with code 5, and the other waits to print "finished".
    fn start(client: &Client, failing_rank: usize, first: &str) -> Self {
        let gate = format!("gate{}", fastrand::u64(..));
        let steps = format!(
            "{first} say=ready {failing_rank}:await={gate}.fail {failing_rank}:exit=5 \
             await={gate}.finish say=finished"
        );
        let run = client.run("--nodes 2 --grace 0s --name").arg(&gate);
        let mut run = run.arg(pmi_client()).words(&steps).start();
        run.wait_for_output("ready", 2);
        let jobs = client.json("status");
        let job = jobs.as_array().unwrap().iter().find(|job| job["name"] == gate).unwrap();
        Self { run, id: job["id"].as_str().unwrap().to_owned(), failing_rank, gate }
    }

    /// Lets the rank fail, and waits until the coordinator knows.
    fn fail(&self, client: &Client) {
        client.sandbox.write(&format!("{}.fail", self.gate), "");
        wait_until("the failing rank to exit", || {
            client.status(&self.id)["ranks"][self.failing_rank]["exit_code"] == 5
        });
    }

    /// Checks the verdict, the job's output, and the final state of the rank that did not fail.
    #[track_caller]
    fn assert_ends_with(self, output: &str, other_ranks_state: &str) {
        let outcome = self.run.finish();
        assert_eq!((outcome.code, outcome.text().as_str()), (5, output), "{}", outcome.stderr);
        let ended = outcome.ended();
        ended.assert_is(5, "rank_exit");
        ended.assert_blames(self.failing_rank, "exited with code 5");
        assert!(outcome.stderr.ends_with(&format!("mpictl: {}\n", ended.message())));
        assert_eq!(ended.rank(1 - self.failing_rank)["state"], other_ranks_state);
    }
}

/// Starts two jobs, calls `meanwhile`, and then lets a rank of each job fail on node `node`. A failure
/// before finalizing must end the other rank, and one after finalizing must let it finish.
fn assert_failures_are_judged(client: &Client, node: usize, meanwhile: impl FnOnce()) {
    let early = FailingJob::start(client, node - 1, "init barrier");
    let late = FailingJob::start(client, node - 1, "init barrier finalize");
    meanwhile();

    late.fail(client);
    early.fail(client);
    early.assert_ends_with("ready\nready\n", "KILLED");
    client.sandbox.write(&format!("{}.finish", late.gate), "");
    late.assert_ends_with("ready\nready\nfinished\n", "FINISHED");
}

/// Checks that a new job can wire up across `nodes` nodes, and that its output is stored.
#[track_caller]
fn assert_runs_a_job(client: &Client, nodes: usize) {
    let run = client.run(&format!("--nodes {nodes}")).arg(pmi_client());
    let outcome = run.words("init exchange=100 say=agreed finalize").finish();
    assert_eq!((outcome.code, outcome.text()), (0, "agreed\n".repeat(nodes)), "{}", outcome.stderr);
    let ended = outcome.ended();
    let logs = client.mpictl("logs").arg(ended.0["id"].as_str().unwrap());
    assert_eq!(logs.succeed(), outcome.text());
}

fn binary_of(process: Pid) -> PathBuf {
    fs::read_link(format!("/proc/{process}/exe")).unwrap()
}

#[test]
fn a_job_runs_through_a_rolling_upgrade() {
    let new = Path::new(env!("CARGO_BIN_EXE_mpictl")).canonicalize().unwrap();
    let old = std::env::var_os("MPICTL_TEST_OLD_BINARY").map_or(new.clone(), |path| {
        fs::canonicalize(path).expect("MPICTL_TEST_OLD_BINARY names a file")
    });
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback_with_binary(&sandbox, 2, "", &old);
    let (old_client, new_client) = (bed.user(), bed.user().with_binary(&new));

    // All daemons are old. The busy job's `run`, `logs --follow` and `wait` stay old to the end.
    let mut busy = BusyJob::start(old_client.clone());
    let ranks = old_client.rank_pids(&busy.id);
    assert_eq!(new_client.rank_pids(&busy.id), ranks);
    assert_runs_a_job(&new_client, 2);
    assert_failures_are_judged(&new_client, 2, || {});

    // The coordinator is replaced, on the same state directory.
    bed.set_binary(&new);
    assert_failures_are_judged(&old_client, 2, || {
        bed.cluster.stop_coordinator(SIGTERM);
        bed.cluster.start_coordinator();
        busy.wait_for_progress();
    });
    assert_eq!(binary_of(bed.processes("coordinator")[0]), new);
    assert!(bed.processes("agent").into_iter().all(|agent| binary_of(agent) == old));
    assert_runs_a_job(&old_client, 2);
    assert_runs_a_job(&new_client, 2);

    // Each agent is replaced in turn. The failures happen under old shepherds that it has taken over.
    for node in 1..=2 {
        assert_failures_are_judged(&new_client, node, || {
            bed.stop_agent(node, SIGTERM);
            bed.wait_for_node(node, "SUSPECT");
            bed.start_agent(node);
            bed.wait_for_node(node, "INITIALIZED");
            busy.wait_for_progress();
        });
        assert_runs_a_job(&old_client, 2);
    }
    assert!(bed.processes("agent").into_iter().all(|agent| binary_of(agent) == new));
    assert_failures_are_judged(&old_client, 1, || {});

    // A machine that still has the old release can join.
    let late = bed.cluster.agent(&sandbox.client().with_binary(&old), "n3", &bed.cluster.token(""));
    bed.cluster.adopt("n3", late.words("--name n3").start_resident());
    assert_runs_a_job(&new_client, 3);

    assert_eq!(new_client.rank_pids(&busy.id), ranks);
    assert!(ranks.iter().all(|rank| binary_of(parent(*rank).unwrap()) == old));
    busy.wait_for_progress();
    busy.finish();
    bed.assert_clean();
}
