//! The fetcher, checksums, and what else lies in a task's sandbox.

#[path = "../batch/unstartable.rs"]
mod unstartable;

use std::fs;

use crate::master::Master;
use crate::rig::{Sandbox, assert_mentions};

const URI: &str = "hdfs:///apps/mpictl-1";

#[test]
fn a_fetched_copy_of_this_program_runs_and_keeps_logs_in_its_sandbox() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    master.double().host.files.insert(URI.into(), env!("CARGO_BIN_EXE_mpictl").into());
    let run = master.run(&format!("--set mesos.binary={URI} -n 2"));
    let outcome = run.sh("echo $MPICTL_RANK${MPICTL_TOKEN-}").finish();
    assert_eq!(master.assert_succeeded(&outcome), ["0", "1"]);
    let logs = master.double().host.sandbox("localhost-1").join("logs");
    let job = outcome.ended().0["id"].as_str().unwrap().to_owned();
    assert_eq!(fs::read_to_string(logs.join(job).join("1/0.1.stdout")).unwrap(), "1\n");
}

#[test]
fn another_file_runs_only_under_its_own_checksum() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    let ran = sandbox.path("ran");
    sandbox.write("other", format!("#!/bin/sh\ntouch {}\nexit 3\n", ran.display()));
    master.double().host.files.insert(URI.into(), sandbox.path("other"));
    let run = || master.run(&format!("--set mesos.binary={URI}"));
    let verdict = master.assert_failed(&run().arg("true").finish(), 125, "node_lost");
    assert_mentions(&verdict, &["wrong checksum", "mesos.binary-sha256"]);
    assert!(!ran.exists());

    let sum = sandbox.command("sha256sum other").succeed()[..64].to_uppercase();
    let outcome = run().words(&format!("--set mesos.binary-sha256={sum} true")).finish();
    assert_mentions(&master.assert_failed(&outcome, 125, "node_lost"), &["status 3", "stderr"]);
    assert!(ran.exists());
}

#[test]
fn a_binary_that_cannot_start_is_explained_with_its_remedy() {
    for make in [
        unstartable::needing_newer_glibc,
        unstartable::lacking_a_library,
        unstartable::for_another_machine,
        unstartable::not_executable,
    ] {
        let sandbox = Sandbox::new();
        let (master, binary) = (Master::usual(&sandbox), make(&sandbox));
        let run = master.run(&format!("--set mesos.binary={} true", binary.path.display()));
        let verdict = master.assert_failed(&run.finish(), 125, "node_lost");
        assert_mentions(&verdict, binary.mentions);
        assert_mentions(&verdict, &["before its agent started", "mesos.binary"]);
    }
}

#[test]
fn a_fetch_that_fails_names_the_uri() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    let outcome = master.run(&format!("--set mesos.binary={URI} true")).finish();
    let verdict = master.assert_failed(&outcome, 125, "node_lost");
    assert_mentions(&verdict, &["REASON_CONTAINER_LAUNCH_FAILED", URI]);
}

#[test]
fn a_task_tries_each_address_for_its_download() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    let run = |hosts| {
        master.run(&format!("--set mesos.binary= --set coordinator.advertise={hosts} echo ran"))
    };
    assert_eq!(master.assert_succeeded(&run("127.0.0.2,127.0.0.1").finish()), ["ran"]);
    let verdict = master.assert_failed(&run("127.0.0.2").finish(), 125, "node_lost");
    assert_mentions(&verdict, &["could not download", "coordinator.advertise"]);
}
