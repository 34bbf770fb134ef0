//! A command of `mpictl exec` never harms its job, and never waits for ever on a broken one.

use std::process::Stdio;

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};
use nix::sys::signal::kill;

use super::start_job;
use crate::rig::{
    Client, GATE, HOLD, Sandbox, TestCgroup, Testbed, assert_mentions, parent, root, wait_until,
};

/// Checks that a command dies at the job's limit on memory, and that the job does not.
fn assert_memory_is_limited(client: &Client, enforcement: &str) {
    let (run, job) = start_job(client, "--mem-per-rank 64M", &format!("echo ready; {GATE}"));
    assert_eq!(client.status(&job)["nodes"][0]["enforcement"], enforcement);
    let exec = |words: &str| client.mpictl(&format!("exec {job} {words}"));
    assert_eq!(exec("cat /proc/self/oom_score_adj").succeed(), "1000\n");
    assert_eq!(exec("dd if=/dev/zero of=/dev/null bs=200M").finish().code, 137);
    client.sandbox.write("go", "");
    assert_eq!(run.finish().code, 0);
}

#[test]
fn a_command_that_takes_too_much_memory_is_killed_alone_by_the_kernel() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    assert_memory_is_limited(&cgroup.client(), cgroup.enforcement());
    cgroup.assert_no_job_left();
}

#[test]
fn a_command_that_takes_too_much_memory_is_killed_alone_by_polling() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    sandbox.command("chown nobody ../home ../run ../output").succeed();
    assert_memory_is_limited(&sandbox.client().becoming("nobody"), "polling");
}

#[test]
fn a_flood_to_a_stalled_client_delays_no_kill() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 1, "");
    let user = bed.user();
    let job = user.detach("--grace 10m", HOLD);
    user.wait_for_state(&job, "RUNNING");
    let exec = |script: &str| user.mpictl("exec").arg(&job).sh(script);
    let mut stalled = exec("trap '' HUP; yes").stdout(Stdio::piped()).start();
    let mut quiet = exec(HOLD).start();
    quiet.wait_for_output("ready", 1);
    let pipe = stalled.take_stdout();
    wait_until("the flood to fill the pipe", || {
        rustix::io::ioctl_fionread(&pipe).unwrap() > 32 << 10
    });

    user.mpictl("kill").arg(&job).succeed();
    let quiet = quiet.finish();
    assert!(matches!(quiet.code, 129 | 137), "{}", quiet.stderr);
    assert_mentions(&quiet.stderr, &["the job"]);
    assert_eq!(stalled.terminate().code, 143);
    bed.assert_clean();
}

#[test]
fn a_command_ends_when_its_node_is_lost() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let user = bed.user();
    let job = user.detach("", HOLD);
    user.wait_for_state(&job, "RUNNING");
    let mut exec = user.mpictl("exec").arg(&job).sh(HOLD).start();
    exec.wait_for_output("ready", 1);
    bed.stop_agent(1, SIGKILL);
    let lost = exec.finish();
    assert_eq!(lost.code, 125);
    assert_mentions(&lost.stderr, &["lost the connection to the node"]);
    bed.wait_for_node(1, "SUSPECT");
    assert_mentions(
        user.mpictl(&format!("exec {job} true")).finish().refusal(125),
        &["no link to node n1"],
    );

    // The shepherd that the next agent takes over serves commands too.
    bed.start_agent(1);
    bed.wait_for_node(1, "INITIALIZED");
    assert_eq!(user.mpictl(&format!("exec {job} echo back")).succeed(), "back\n");
    user.mpictl("kill").arg(&job).succeed();
    bed.assert_clean();
}

#[test]
fn a_debugger_that_never_lets_go_does_not_keep_a_killed_rank() {
    let sandbox = Sandbox::new();
    let Some(()) = super::terminals::gdb(&sandbox) else { return };
    let client = sandbox.client();
    let (run, job) = start_job(&client, "", HOLD);
    let script = "echo $$ >gdb.pid; exec gdb -q -nx -readnever -p {pid}";
    let mut exec = client.mpictl("exec").arg(&job).sh(script).stdin(Stdio::piped()).start();
    exec.wait_for_output("(gdb)", 1);
    let debugger = nix::unistd::Pid::from_raw(sandbox.read("gdb.pid").trim().parse().unwrap());
    // With its runner stopped too, only the shepherd can end it.
    for pid in [parent(debugger).unwrap(), debugger] {
        kill(pid, SIGSTOP).unwrap();
    }
    client.mpictl("kill --now").arg(&job).succeed();
    assert_eq!((run.finish().code, exec.finish().code), (143, 137));
    sandbox.assert_nothing_left();
}
