//! The leader is lost under running jobs.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use super::PATIENT;
use crate::rig::busy_job::BusyJob;
use crate::rig::{GATE, Sandbox, Standbys, assert_mentions, wait_until};

/// Loses the leader with `lose`, and later brings it back with `regain`. Nothing that was acknowledged may be lost.
fn assert_outlived(lose: impl FnOnce(&mut Standbys), regain: impl FnOnce(&mut Standbys)) {
    let sandbox = Sandbox::new();
    let options = "--shared-dir ../both-heads --leader-timeout 10s --node-timeout 2m";
    let Some(mut bed) = Standbys::in_namespaces(&sandbox, options) else { return };
    let admin = bed.admin();
    let mut busy = BusyJob::start(admin.clone());
    let pids = admin.rank_pids(&busy.id);
    let restartable =
        admin.detach("--restarts 3 --nodes 2", &format!("echo $MPICTL_RANK >>starts; {GATE}"));
    admin.rank_pids(&restartable);
    let queued = admin.detach(&format!("--after {restartable}"), "echo queued >>starts");
    let token = |user| admin.mpictl("token create --user").arg(user).succeed();
    let (revoked, unused) = (bed.log_in("leaver", &token("leaver")), token("joiner"));
    admin.mpictl("user revoke leaver").succeed();

    lose(&mut bed);
    bed.wait_for_leader(1);
    busy.wait_for_progress();
    let later = admin.detach(&format!("--after {queued}"), "echo later >>starts");
    regain(&mut bed);
    bed.wait_for_standby(0);
    busy.wait_for_progress();

    assert_eq!(admin.rank_pids(&busy.id), pids);
    revoked.mpictl("status").finish().assert_refused(&["revoked"]);
    bed.log_in("joiner", &unused).mpictl("nodes").succeed();
    sandbox.write("go", "");
    admin.mpictl(&format!("wait {restartable} {queued} {later}")).succeed();
    let starts = sandbox.read("starts");
    assert!(["0\n1\nqueued\nlater\n", "1\n0\nqueued\nlater\n"].contains(&&*starts), "{starts}");
    busy.finish();
    sandbox.assert_nothing_left();
}

#[test]
fn the_leader_is_killed() {
    assert_outlived(|bed| bed.stop_coordinator(0, SIGKILL), |bed| bed.start_coordinator(0));
}

#[test]
fn the_leader_is_frozen() {
    assert_outlived(
        |bed| bed.signal_coordinator(0, SIGSTOP),
        |bed| bed.signal_coordinator(0, SIGCONT),
    );
}

#[test]
fn the_leader_is_cut_off_with_a_member_of_etcd() {
    assert_outlived(|bed| bed.network().cut(0), |bed| bed.network().reconnect(0));
}

#[test]
fn without_a_quorum_nothing_is_accepted_and_running_jobs_carry_on() {
    let sandbox = Sandbox::new();
    let Some(mut bed) = Standbys::on_loopback(&sandbox, 3, "--leader-timeout 10s") else { return };
    let admin = bed.admin();
    let mut run = admin.run("--nodes 2").sh(&format!("echo ready; {GATE}; echo done")).start();
    run.wait_for_output("ready", 2);
    (0..2).for_each(|member| bed.etcd.kill_member(member));
    wait_until("the leader to step down", || bed.log(0).contains("no longer leads"));
    admin.run("touch accepted").finish().refusal(125);

    bed.etcd.start_member(0);
    bed.wait_for_nodes();
    sandbox.write("go", "");
    let outcome = run.finish();
    assert_eq!(outcome.finished(), "ready\nready\ndone\ndone\n");
    assert_eq!(outcome.ended().0["attempt"], 1);
    assert_eq!(admin.json("status").as_array().unwrap().len(), 1);
    assert!(!sandbox.path("accepted").exists());
}

#[test]
fn a_standby_passes_callers_on_to_the_leader() {
    let sandbox = Sandbox::new();
    let Some(bed) = Standbys::on_loopback(&sandbox, 1, PATIENT) else { return };
    let (profile, standby) = (sandbox.read("../admin.toml"), bed.addresses[1]);
    let old = profile.lines().find(|line| line.contains(&standby.ip().to_string())).unwrap();
    let key = old.split_once('=').unwrap().0;
    sandbox.write("../admin.toml", profile.replace(old, &format!("{key}= \"{standby}\"")));
    assert_eq!(bed.admin().run("echo passed").succeed(), "passed\n");
}

#[test]
fn logs_names_the_coordinator_that_kept_the_output_unless_their_storage_is_shared() {
    for is_shared in [false, true] {
        let sandbox = Sandbox::new();
        let options =
            format!("{PATIENT} {}", if is_shared { "--shared-dir ../both-heads" } else { "" });
        let Some(mut bed) = Standbys::on_loopback(&sandbox, 1, &options) else { return };
        let admin = bed.admin();
        let job = admin.detach("", "echo kept");
        admin.mpictl("wait").arg(&job).succeed();
        bed.stop_coordinator(0, SIGTERM);
        bed.wait_for_leader(1);
        let logs = admin.mpictl("logs").arg(&job).finish();
        if is_shared {
            assert_eq!(logs.success(), "kept\n");
        } else {
            assert_eq!(logs.finished(), "");
            assert_mentions(&logs.stderr, &["may be missing", &bed.addresses[0].to_string()]);
        }
    }
}
