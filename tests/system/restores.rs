//! A coordinator that is started from a backup, while its nodes have moved on.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};

use crate::restarts::EXCLUSIVE;
use crate::rig::{GATE, HOLD, Sandbox, Testbed, assert_mentions, wait_for, wait_until};
use crate::survival::SHORT_TIMEOUT;

/// Copies the state directory with the coordinator stopped, as the manual says.
fn back_up(bed: &mut Testbed, sandbox: &Sandbox) {
    bed.cluster.stop_coordinator(SIGKILL);
    sandbox.command("cp -a ../state ../backup").succeed();
    bed.cluster.start_coordinator();
}

fn restore(bed: &mut Testbed, sandbox: &Sandbox) {
    bed.cluster.stop_coordinator(SIGKILL);
    sandbox.command("").sh("rm -r ../state && cp -a ../backup ../state").succeed();
    bed.cluster.start_coordinator();
}

/// Drains this many nodes, so that the next job waits.
fn drain(bed: &Testbed, nodes: usize) {
    (1..=nodes).for_each(|node| drop(bed.user().mpictl(&format!("node drain n{node}")).succeed()));
}

#[test]
fn a_job_that_started_after_the_backup_fails_and_is_not_spliced() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let client = bed.user();
    drain(&bed, 1);
    let mut run = client.run("").sh(&format!("echo ready; {GATE}; echo done")).start();
    wait_for("the job", || client.json("status").get(0).cloned());
    back_up(&mut bed, &sandbox);
    client.mpictl("node resume n1").succeed();
    run.wait_for_output("ready", 1);
    restore(&mut bed, &sandbox);
    let outcome = run.finish();
    let ended = client.assert_failed(&outcome, 125, "node_lost");
    assert_mentions(ended.message(), &["restored from a backup", "attempt 1 on node n1"]);
    assert_eq!(outcome.text(), "ready\n");
}

#[test]
fn a_job_that_has_run_since_the_backup_gets_a_new_attempt_number_after_each_restore() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, SHORT_TIMEOUT);
    let client = bed.user();
    drain(&bed, 1);
    let job = client.detach("", "echo $MPICTL_ATTEMPT >>attempts");
    back_up(&mut bed, &sandbox);
    for restores in 0..3 {
        if restores > 0 {
            // The agent must remember the epoch across its own restart.
            bed.stop_agent(1, SIGKILL);
            restore(&mut bed, &sandbox);
            bed.start_agent(1);
        }
        client.mpictl("node resume n1").succeed();
        let notices = client.wait_for_state(&job, "FINISHED")["notices"].to_string();
        assert_eq!(notices.contains("may have run since"), restores > 0, "{notices}");
    }
    assert_eq!(sandbox.read("attempts"), "1\n9\n17\n");
    bed.assert_clean();
}

#[test]
fn an_attempt_that_the_backup_does_not_know_is_dead_before_the_next_although_its_node_is_silent() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "--node-timeout 5s --orphan-timeout 5s");
    let client = bed.user();
    drain(&bed, 2);
    let script = format!("{EXCLUSIVE}; [ $MPICTL_NODE = n2 ] && exit; touch started; {HOLD}");
    let job = client.detach("--restarts 1", &script);
    back_up(&mut bed, &sandbox);
    client.mpictl("node resume n1").succeed();
    wait_until("the rank to start", || sandbox.path("started").exists());
    bed.signal_agent(1, SIGSTOP);
    restore(&mut bed, &sandbox);
    client.mpictl("node resume n2").succeed();
    client.mpictl(&format!("wait {job}")).succeed();
    bed.signal_agent(1, SIGCONT);
    bed.assert_clean();
}

#[test]
fn a_job_that_ran_before_the_backup_and_still_does_carries_on() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "");
    let client = bed.user();
    let mut run = client.run("--nodes 2").sh(&format!("echo ready; {GATE}; echo done")).start();
    run.wait_for_output("ready", 2);
    client.running_job();
    back_up(&mut bed, &sandbox);
    (1..=2).for_each(|node| bed.wait_for_node(node, "INITIALIZED"));
    client.run("true").succeed();
    restore(&mut bed, &sandbox);
    wait_until("the restore to be noticed", || bed.cluster.log().contains("taken for a backup"));
    client.run("true").succeed();
    sandbox.write("go", "");
    let outcome = run.finish();
    assert_eq!((outcome.code, &*outcome.text()), (0, "ready\nready\ndone\ndone\n"));
    assert_eq!(outcome.ended().0["attempt"], 1);
}
