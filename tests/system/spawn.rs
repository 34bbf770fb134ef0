//! `MPI_Comm_spawn` as the launcher sees it: hints, refusals, and worlds that come and go.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;

use crate::rig::{Cluster, Library, Sandbox, assert_mentions, everywhere, wait_until};

/// Returns the line that a spawned rank of tests/programs/dynamic.c prints.
fn child(rank: u32, size: u32, together: u32, app: u32, place: &str) -> String {
    format!("child {rank} of {size}, {together} together, app {app}, \"a b=c\", on {place}")
}

#[test]
fn each_command_of_spawn_multiple_follows_its_own_hints() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    for dir in ["tools", "there"] {
        fs::create_dir(sandbox.path(dir)).unwrap();
    }
    symlink(&program, sandbox.path("tools/kid")).unwrap();
    let run = sandbox.client().run("--local-agents 3 -n 1").arg(program);
    let steps = "host=n3 wdir=there add=2 host=n2 path=tools program=kid spawn=1";
    let expected = [
        "1 parents, 4 together".to_owned(),
        child(0, 3, 4, 0, "n3 in there"),
        child(1, 3, 4, 0, "n3 in there"),
        child(2, 3, 4, 1, "n2 in work"),
    ];
    assert_eq!(run.words(steps).finish().sorted_lines(), expected);
    sandbox.assert_nothing_left();
}

everywhere! {
    fn a_spawn_that_cannot_start_is_an_mpi_error_and_the_job_goes_on(client) {
        let Some(program) = Library::Mpich5.program("dynamic") else { return };
        let steps = "program=./absent spawn=1 wdir=nowhere spawn=1 host=elsewhere spawn=1 \
                     add=1 program=./lacking spawn=1 spawn=1";
        let outcome = client.run("-n 2").arg(program).words(steps).finish();
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        assert_eq!(outcome.text().matches("spawn failed\n").count(), 4);
        assert_mentions(&outcome.text(), &["2 parents, 3 together", "child 0 of 1, 3 together"]);
        let causes = ["MPI_Comm_spawn failed", "./absent", "nowhere", "elsewhere", "./lacking"];
        assert_mentions(&outcome.stderr, &causes);
        client.sandbox.assert_nothing_left();
    }
}

#[test]
fn cores_come_back_from_each_world_and_a_spawn_beyond_them_is_refused() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let run = cluster.admin().run("-n 1 --cpus-per-rank 4").arg(program);
    let outcome = run.words("spawn=1 spawn=3 spawn=1 spawn=1").finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_eq!(outcome.text().matches(&child(0, 1, 2, 0, "n2 in work")).count(), 3);
    assert_eq!(outcome.text().matches("spawn failed").count(), 1);
    assert_mentions(&outcome.stderr, &["MPI_Comm_spawn failed: it needs"]);
    sandbox.assert_nothing_left();
}

#[test]
fn a_node_whose_ranks_have_ended_takes_another_world_and_all_are_in_status_and_logs() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let client = cluster.admin();
    let steps = "host=n2 spawn=1 wait=go host=n2 spawn=2";
    let run = client.run("-n 1").arg(program).words(steps).start();
    let job = client.running_job();
    wait_until("n2 to have finished", || client.status(&job)["nodes"][1]["state"] == "FINISHED");
    sandbox.write("go", "");
    assert_mentions(&run.finish().success(), &["1 parents, 2 together", "1 parents, 3 together"]);

    let status = client.status(&job);
    let ranks = status["ranks"].as_array().unwrap().iter();
    let ranks: Vec<_> = ranks
        .map(|it| format!("{}.{} {} {}", it["world"], it["rank"], it["node"], it["state"]))
        .collect();
    let expected = [r#"0.0 "n1""#, r#"1.0 "n2""#, r#"2.0 "n2""#, r#"2.1 "n2""#];
    assert_eq!(ranks, expected.map(|rank| format!("{rank} \"FINISHED\"")));
    let logged = client.mpictl(&format!("logs {job} --rank 2.1")).succeed();
    assert_eq!(logged, child(1, 2, 3, 0, "n2 in work\n"));
    assert_mentions(&client.mpictl(&format!("logs {job} --label")).succeed(), &["1.0] child 0"]);
    sandbox.assert_nothing_left();
}

#[test]
fn a_child_that_fails_ends_the_job_and_is_named_with_its_world() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client().running_with("--local-agents 2");
    for (kid, code, reason) in [("false", 1, "rank_exit"), ("true", 1, "no_finalize")] {
        let run = client.run("-n 1").arg(&program).arg(format!("program={kid}"));
        let ended = client.assert_failed(&run.words("host=n2 spawn=1").finish(), code, reason);
        assert_mentions(ended.message(), &["rank 1.0 on node n2"]);
    }
}

#[test]
fn worlds_and_names_outlive_the_coordinator() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 2);
    let steps = "publish=greeting host=n2 hold=go spawn=2 wait=go publish=greeting host=n2 spawn=1";
    let mut run = cluster.admin().run("-n 1").arg(program).words(steps).start();
    run.wait_for_output("3 together", 3);
    cluster.stop_coordinator(Signal::SIGKILL);
    sandbox.write("go", "");
    cluster.start_coordinator();

    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    let after = ["lookup greeting: port-of-greeting", "publish greeting: failed", "2 together"];
    assert_mentions(&outcome.text(), &after);
    let ended = outcome.ended();
    assert_eq!([0, 1, 2, 3].map(|index| &ended.rank(index)["world"]), [0, 1, 1, 2]);
    sandbox.assert_nothing_left();
}
