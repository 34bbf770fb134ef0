//! Checkpoints and archives of jobs in containers, which share no file system.

use nix::sys::signal::{Signal, kill};

use super::edge_node::EdgeNode;
use crate::rig::{Library, assert_mentions, wait_until};

#[test]
fn the_example_loses_a_container_and_resumes_from_hdfs_on_another_node_manager() {
    let (Some(edge), Some(program)) =
        (EdgeNode::new(), Library::Mpich5.compile("examples/checkpoint.c"))
    else {
        return;
    };
    let dir = format!("/tmp/saved-{}", fastrand::u64(..));
    let options = format!(
        "-n 2 --distinct-hosts --restarts 1 --set coordinator.node-timeout=10s --checkpoint-dir hdfs://{dir}"
    );
    let mut run = edge.run(&options).arg(program).arg("150").start();
    run.wait_for_output("saved step 10\n", 1);
    let application = edge.application_id();
    wait_until("the upload", || edge.status(&application)["checkpoint_saved_at"].is_string());
    // Rank 0 alone saves and loads.
    let first = edge.status(&application)["ranks"][0].clone();
    let host = |node: &str| node.split_once('-').unwrap().0.to_owned();
    let lost = host(first["node"].as_str().unwrap());
    let is_there = |pid: &_| {
        std::fs::read_link(format!("/proc/{pid}/cwd")).unwrap().to_str().unwrap().contains(&lost)
    };
    kill(edge.processes("yarn-worker").into_iter().find(is_there).unwrap(), Signal::SIGKILL)
        .unwrap();

    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["the sum is 333333833333500000"]);
    assert_eq!(outcome.text().matches("at step 0\n").count(), 2, "{}", outcome.text());
    assert_ne!(host(outcome.ended().rank(0)["node"].as_str().unwrap()), lost);
    assert_eq!(
        edge.tool("hadoop", &format!("fs -cat {dir}/*")).finish().text(),
        "100 333333833333500000\n"
    );
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn an_archive_is_unpacked_once_on_a_host_and_no_job_changes_it_for_the_next() {
    let Some(edge) = EdgeNode::new() else { return };
    let name = format!("file{}", fastrand::u64(..));
    let pack = format!(
        "echo good > {name}; ln -s {name} link; tar czf env.packed {name} link; head -c 40 env.packed > cut.tgz"
    );
    edge.sandbox.command("").sh(&pack).succeed();
    let unpacked = || {
        let find = edge
            .sandbox
            .command("find")
            .arg(edge.home.join("work/local"))
            .words("-path */usercache/*/filecache/* -name");
        find.arg(&name).finish().text()
    };
    let run = |script: &str| {
        let run = edge.run("-n 2 --constraint host=127.0.0.2 --archive env.packed#env");
        let outcome = run.sh(&format!("cat env/link; {script}")).finish();
        assert_eq!(
            (outcome.code, outcome.text().as_str()),
            (0, "good\ngood\n"),
            "{}",
            outcome.stderr
        );
    };
    // Only a file that YARN has unpacked is executable, since YARN keeps no modes.
    run("test -x env/link && echo changed > env/link");
    let first = unpacked();
    assert_eq!(first.lines().count(), 1);
    run("test -x env/link");
    assert_eq!(unpacked(), first);
    edge.sandbox.command("").sh(&format!("chmod u+w {0}; echo evil > {0}", first.trim())).succeed();
    run("true");

    let damaged = edge.run("--archive cut.tgz true").finish();
    assert_eq!(damaged.code, 125);
    assert_mentions(&damaged.stderr, &["cannot stage in"]);
}
