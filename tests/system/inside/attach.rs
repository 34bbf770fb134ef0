//! `mpictl detach`, `mpictl attach` and `run --on-disconnect`.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTSTP};

use super::start_job;
use crate::rig::{Cluster, GATE, HOLD, Sandbox, Testbed, assert_mentions, is_stopped, wait_until};

#[test]
fn a_job_moves_between_clients_with_its_output_input_and_exit_code() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let user = bed.user();
    // What it prints while it is detached is more than any window holds.
    let script = format!(
        "read a; echo got $a; {GATE}; seq 500000; touch printed; read b; echo got $b; read c; echo got $c; exit 3"
    );
    let mut run = user.run("").sh(&script).stdin(Stdio::piped()).start();
    let mut keys = run.take_stdin();
    writeln!(keys, "one").unwrap();
    run.wait_for_output("got one", 1);
    let job = user.running_job();
    assert_eq!(user.status(&job)["detached"], false);

    user.mpictl("detach").arg(&job).succeed();
    let left = run.finish();
    assert_eq!((left.code, left.text().as_str()), (0, "got one\n"));
    assert_mentions(&left.stderr, &[&format!("`mpictl attach {job}`")]);
    bed.cluster.stop_coordinator(SIGKILL);
    bed.cluster.start_coordinator();
    assert_eq!(user.status(&job)["detached"], true);
    sandbox.write("go", "");
    wait_until("the job to print with no client", || sandbox.path("printed").exists());

    let mut first = user.mpictl("attach").arg(&job).stdin(Stdio::piped()).start();
    let mut keys = first.take_stdin();
    writeln!(keys, "two").unwrap();
    first.wait_for_output("got two", 1);
    let second = user.mpictl("attach --tail 1").arg(&job).input("three\n").finish();
    assert_eq!((second.code, second.text().as_str()), (3, "got two\ngot three\n"));
    assert_mentions(&second.stderr, &["exited with code 3"]);

    let numbers: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
    let first = first.finish();
    assert!(first.text() == format!("got one\n{numbers}got two\n"));
    assert_eq!(first.code, 125);
    assert_mentions(&first.stderr, &["has taken job"]);

    let late = user.mpictl("attach --tail 1").arg(&job).finish();
    assert_eq!((late.code, late.text().as_str()), (3, "got three\n"));
    assert_mentions(user.mpictl("detach").arg(&job).finish().refusal(1), &["has ended"]);
    bed.assert_clean();
}

#[test]
fn a_job_outlives_a_client_that_sleeps_or_is_hung_up() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 1, "--node-timeout 4s");
    let user = bed.user();
    let (run, job) = start_job(&user, "--on-disconnect detach", HOLD);
    run.signal(SIGSTOP);
    wait_until("the job to be detached", || user.status(&job)["detached"] == true);
    run.signal(SIGCONT);
    let woken = run.finish();
    assert_eq!(woken.code, 125);
    assert_mentions(&woken.stderr, &["out of touch", "mpictl attach"]);

    let attach = || {
        let mut attach = user.mpictl("attach").arg(&job).start();
        attach.wait_for_output("ready", 2);
        attach
    };
    let hung_up = attach();
    hung_up.signal(SIGHUP);
    assert_eq!(hung_up.finish().code, 129);
    let status = user.status(&job);
    assert_eq!((&status["state"], &status["detached"]), (&"RUNNING".into(), &true.into()));

    let interrupted = attach();
    interrupted.signal(SIGINT);
    assert_eq!(interrupted.finish().code, 130);
    assert_eq!(user.status(&job)["state"], "KILLED");
    bed.assert_clean();
}

#[test]
fn detaching_a_suspended_job_resumes_it() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    let (run, job) = start_job(&admin, "", HOLD);
    let ranks = admin.rank_pids(&job);
    run.signal(SIGTSTP);
    wait_until("all to stop", || is_stopped(run.pid()) && ranks.iter().all(|it| is_stopped(*it)));
    admin.mpictl("detach").arg(&job).succeed();
    wait_until("the ranks to go on", || !ranks.iter().any(|it| is_stopped(*it)));
    run.signal(SIGCONT);
    assert_eq!(run.finish().code, 0);
    admin.mpictl("kill").arg(&job).succeed();
}

#[test]
fn a_former_client_that_is_hung_up_on_leaves_the_job_alone() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    let (run, job) = start_job(&admin, "", HOLD);
    run.signal(SIGTSTP);
    wait_until("the client to stop", || is_stopped(run.pid()));
    admin.mpictl("detach").arg(&job).succeed();
    // A shell sends these two to a stopped job when its terminal closes.
    run.signal(nix::sys::signal::SIGHUP);
    run.signal(SIGCONT);
    assert_mentions(&run.finish().stderr, &["was detached"]);
    admin.mpictl("kill").arg(&job).succeed();
    assert_eq!(admin.status(&job)["exit_code"], 143);
}

#[test]
fn a_job_that_needs_its_run_says_why_it_cannot_leave() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let refused = client.run("--on-disconnect detach true").finish();
    assert_mentions(refused.refusal(2), &["--on-disconnect detach needs a standing cluster"]);
    let (run, job) = start_job(&client, "", HOLD);
    for (command, code) in [("detach", 1), ("attach", 125)] {
        let refused = client.mpictl(command).arg(&job).finish();
        assert_mentions(refused.refusal(code), &["coordinator lives inside its `mpictl run`"]);
    }
    assert_eq!(run.terminate().code, 143);

    let cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    let refused = admin.run("--on-disconnect detach --stage-out out=./result true").finish();
    assert_mentions(refused.refusal(2), &["cannot deliver"]);
    let (run, job) = start_job(&admin, "--stage-out out=./result", HOLD);
    for (command, code) in [("detach", 1), ("attach", 125)] {
        assert_mentions(
            admin.mpictl(command).arg(&job).finish().refusal(code),
            &["must stay", "result"],
        );
    }
    assert_eq!(run.terminate().code, 143);
}
