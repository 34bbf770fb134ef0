//! Mistakes in setting up standbys, none of which may lose a cluster.

use nix::sys::signal::Signal::SIGTERM;

use super::PATIENT;
use crate::rig::{Cluster, Etcd, Outcome, Sandbox, wait_until};

fn coordinator(sandbox: &Sandbox, state: &str, options: &str) -> Outcome {
    let command =
        format!("coordinator --listen {} --state-dir ../{state}", Cluster::free_address());
    sandbox.client().mpictl(&command).words(options).finish()
}

#[test]
fn options_that_cannot_work_are_refused_with_the_remedy() {
    let sandbox = Sandbox::new();
    for (options, remedy) in [
        ("--etcd 127.0.0.1:1", "write https://HOST:PORT"),
        ("--etcd https://127.0.0.1:1", "give --etcd-ca"),
        ("--etcd https://127.0.0.1:1 --etcd-ca none.pem", "none.pem"),
        ("--etcd http://127.0.0.1:1 --leader-timeout 1s", "from 2s to 1h"),
    ] {
        coordinator(&sandbox, "state", options).assert_refused(&[remedy]);
    }
}

#[test]
fn a_directory_and_an_etcd_that_do_not_belong_together_are_refused() {
    let sandbox = Sandbox::new();
    let Some(etcd) = Etcd::on_loopback(&sandbox, 1) else { return };
    let options = format!("{} {PATIENT}", etcd.options());
    for (state, options) in [("alone", ""), ("first", &options)] {
        Cluster::start(sandbox.client(), Cluster::free_address(), state, options)
            .stop_coordinator(SIGTERM);
    }
    coordinator(&sandbox, "alone", &options).assert_refused(&["not in etcd", "--restore"]);
    coordinator(&sandbox, "keyless", &options).assert_refused(&["copy ca.key"]);
    coordinator(&sandbox, "first", "").assert_refused(&["would be lost"]);
    coordinator(&sandbox, "first", &format!("{options} --etcd-prefix /typo"))
        .assert_refused(&["would be lost"]);

    // A standby that has never led has only the key.
    sandbox.command("install -D ../first/ca.key ../standby/ca.key").succeed();
    coordinator(&sandbox, "standby", &format!("{options} --etcd-prefix /typo"))
        .assert_refused(&["would be lost"]);
}

#[test]
fn a_standby_does_not_start_an_empty_cluster_when_etcd_has_lost_the_state() {
    let sandbox = Sandbox::new();
    let Some(etcd) = Etcd::on_loopback(&sandbox, 1) else { return };
    let options = format!("{} {PATIENT}", etcd.options());
    let mut first = Cluster::start(sandbox.client(), Cluster::free_address(), "first", &options);
    sandbox.command("install -D ../first/ca.key ../standby/ca.key").succeed();
    let command =
        format!("coordinator --listen {} --state-dir ../standby", Cluster::free_address());
    let standby = sandbox.client().mpictl(&command).words(&options).start_resident();
    wait_until("the standby", || standby.stderr().contains("standing by"));
    etcd.etcdctl("del --prefix /mpictl/rows/").succeed();
    first.stop_coordinator(SIGTERM);
    let outcome = standby.finish();
    assert!(outcome.code == 1 && outcome.stderr.contains("would be lost"), "{}", outcome.stderr);
    coordinator(&sandbox, "standby", "").assert_refused(&["would be lost"]);
}
