//! A `--log-dir` that hangs. A FIFO in a log file's place stands in for a network file system: its
//! opening blocks while it has no reader, and a write blocks while its reader takes nothing.

use std::fs::{self, File};
use std::path::PathBuf;

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use nix::sys::stat::Mode;

use crate::leases::ALONE;
use crate::rig::{
    HOLD, Process, Sandbox, Testbed, assert_mentions, bytes_written, peak_memory, wait_for,
    wait_until,
};
use crate::survival::{SHORT_TIMEOUT, assert_usable};

/// Starts a job on n1 of two nodes, with a FIFO for the log of its stdout. Returns its `run`, its id
/// and the FIFO.
fn start_job(bed: &Testbed, options: &str, script: &str) -> (Process, String, PathBuf) {
    let client = bed.user();
    let set_node = |words: &str| assert_eq!(client.mpictl(words).finish().code, 0);
    set_node("node drain n1");
    set_node("node drain n2");
    let run = client.run("--log-dir logs --queue-timeout 10m").words(options).sh(script).start();
    let job = wait_for("the job", || Some(client.json("status")[0]["id"].as_str()?.to_owned()));
    let dir = client.sandbox.path(&format!("logs/{job}/1"));
    fs::create_dir_all(&dir).unwrap();
    let fifo = dir.join("0.0.stdout");
    nix::unistd::mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    set_node("node resume n1");
    wait_until("the job to be placed", || client.status(&job)["state"] != "PENDING");
    set_node("node resume n2");
    (run, job, fifo)
}

/// Waits until a process has written something and then no more.
fn wait_until_held_back(pid: nix::unistd::Pid) {
    let (mut last, mut unchanged) = (0, 0);
    wait_until("the rank to be held back", || {
        let written = bytes_written(pid);
        unchanged = if written > 0 && written == last { unchanged + 1 } else { 0 };
        last = written;
        unchanged == 25
    });
}

#[test]
fn a_stalled_log_lets_no_attempt_outlive_its_lease() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, SHORT_TIMEOUT);
    let script = format!("{ALONE}; seq 50000; {HOLD}");
    let (mut run, _, fifo) = start_job(&bed, "--restarts 1", &script);
    let _idle_reader = File::open(fifo).unwrap();
    run.wait_for_output("ready", 1);
    bed.signal_agent(1, SIGSTOP);
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.stderr, &["node n1 was lost", "attempt 2 of 2"]);
    sandbox.assert_nothing_left();
    bed.signal_agent(1, SIGCONT);
}

#[test]
fn a_stalled_log_costs_little_memory_and_never_delays_a_kill() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "");
    let client = bed.user();
    let (run, job, _) = start_job(&bed, "--grace 10m", "exec yes");
    let rank = client.rank_pids(&job)[0];
    wait_until_held_back(rank);
    assert!(bytes_written(rank) < 4 << 20);
    assert!(peak_memory(bed.shepherd_of(rank)) < 40_000_000);
    client.mpictl(&format!("kill {job}")).succeed();
    let outcome = run.finish();
    client.assert_failed(&outcome, 143, "killed");
    assert!(!outcome.stderr.contains("--log-dir"), "the kill waited: {}", outcome.stderr);
    assert_usable(&bed);
}

#[test]
fn a_log_that_catches_up_loses_nothing() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "");
    let (run, job, fifo) = start_job(&bed, "", "exec seq 1000000");
    wait_until_held_back(bed.user().rank_pids(&job)[0]);
    let logged = fs::read_to_string(fifo).unwrap();
    let outcome = run.finish();
    assert_eq!((outcome.code, logged.lines().count()), (0, 1_000_000), "{}", outcome.stderr);
    assert!(logged == outcome.text());
}

#[test]
fn a_log_that_stays_stalled_is_given_up_with_one_notice() {
    // One job fills the queue, and the other waits only at its end.
    std::thread::scope(|scope| {
        for lines in [1_000_000, 10] {
            scope.spawn(move || {
                let sandbox = Sandbox::new();
                let bed = Testbed::on_loopback(&sandbox, 2, "");
                let outcome = start_job(&bed, "", &format!("seq {lines}")).0.finish();
                let printed = outcome.text().lines().count();
                assert_eq!((outcome.code, printed), (0, lines), "{}", outcome.stderr);
                assert_eq!(outcome.stderr.matches("check --log-dir").count(), 1);
                assert_mentions(&outcome.stderr, &["has not answered for 30s"]);
                bed.assert_clean();
            });
        }
    });
}
