//! `mpictl status` and `wait`, from a second terminal and afterwards.

use serde_json::{Value, json};

use crate::rig::programs::pmi_client;
use crate::rig::{
    Cluster, GATE, HOLD, Sandbox, assert_mentions, everywhere, sockets, wait_for, wait_until,
};

everywhere! {
    fn status_says_which_ranks_a_barrier_is_waiting_for(client) {
        let steps = "2:await=go 3:await=go init barrier finalize";
        let run = client.run("-n 4 --name stuck").arg(pmi_client()).words(steps).start();
        let job = client.running_job();
        let screen = wait_for("ranks 0 and 1 to wait", || {
            let screen = client.mpictl(&format!("status {job}")).succeed();
            screen.contains("waiting for ranks 2-3").then_some(screen)
        });
        assert_mentions(&screen, &[&job, "stuck", "RUNNING", "WIRING_UP", "STARTED"]);
        assert_mentions(&client.mpictl("status").succeed(), &[&job, "stuck", "RUNNING"]);

        let status = client.status(&job);
        for unknown in ["exit_code", "reason", "message"] {
            assert_eq!(status.get(unknown), Some(&Value::Null), "{unknown}");
        }
        assert!(status["id"] == *job && status["attempt"] == 1, "{status}");
        assert!(status["nodes"].as_array().unwrap().iter().all(|node| node["state"] == "RUNNING"));
        for (rank, state) in ["WIRING_UP", "WIRING_UP", "STARTED", "STARTED"].iter().enumerate() {
            let found = &status["ranks"][rank];
            let facts = ["world", "rank", "state", "exit_code"].map(|key| found.get(key));
            assert_eq!(json!(facts), json!([0, rank, state, null]));
        }
        client.sandbox.write("go", "");
        run.finish().success();
    }

    fn a_second_terminal_can_follow_the_logs_and_wait(client) {
        let script = format!("echo ready $MPICTL_RANK; {GATE}; echo bye; exit $((MPICTL_RANK * 4))");
        let run = client.run("-n 2").sh(&script).start();
        let job = client.running_job();
        let wait = client.mpictl(&format!("wait {job}")).start();
        let mut watch = client.mpictl(&format!("status {job} --watch")).start();
        let mut logs = client.mpictl(&format!("logs {job} --rank 1 --follow")).start();
        watch.wait_for_output("RUNNING", 1);
        logs.wait_for_output("ready 1", 1);
        // A job of one `run` can be found only while it lives, and `wait` prints nothing.
        wait_until("`wait` to have connected", || sockets(wait.pid()) >= sockets(logs.pid()));
        client.sandbox.write("go", "");
        assert_eq!(logs.finish().success(), "ready 1\nbye\n");
        assert_mentions(&watch.finish().success(), &["ERROR_FINISHED"]);
        assert_eq!((wait.finish().code, run.finish().code), (4, 4));
    }
}

#[test]
fn many_ranks_are_folded_onto_one_screen() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let steps = "77:await=go init barrier finalize";
    let run = client.run("-n 200 --local-agents 4").arg(pmi_client()).words(steps).start();
    let status = format!("status {}", client.running_job());
    let screen = wait_for("all but one to wait", || {
        Some(client.mpictl(&status).succeed()).filter(|screen| screen.contains("for rank 77 on n2"))
    });
    assert_mentions(&screen, &["0-76,78-199"]);
    assert!(screen.lines().count() <= 24, "{screen}");
    sandbox.write("go", "");
    run.finish().success();
}

#[test]
fn an_ended_job_reads_the_same_from_status_as_from_its_result_file() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let client = cluster.admin();
    let steps = "init barrier finalize 1:exit=9";
    let result = client.run("--nodes 2").arg(pmi_client()).words(steps).finish().ended().0;
    let job = result["id"].as_str().unwrap();
    let status = client.status(job);
    for key in ["id", "state", "exit_code", "reason", "message", "attempt", "ranks"] {
        assert_eq!(status[key], result[key], "{key}");
    }
    for record in [&status, &result] {
        let shares = [0, 1].map(|at| [&record["nodes"][at]["name"], &record["nodes"][at]["state"]]);
        assert_eq!(json!(shares), json!([["n1", "FINISHED"], ["n2", "ERROR_FINISHED"]]));
    }
    assert_mentions(&client.mpictl(&format!("status {job}")).succeed(), &["exited with code 9"]);
}

#[test]
fn jobs_logs_and_nodes_outlive_the_coordinators_process() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let job = client.detach("", "echo kept; exit 3");
    client.wait_for_state(&job, "ERROR_FINISHED");
    assert_eq!(client.mpictl(&format!("logs {job} --follow")).succeed(), "kept\n");
    sandbox.assert_nothing_left();

    cluster.stop_coordinator(nix::sys::signal::Signal::SIGTERM);
    cluster.start_coordinator();
    assert_eq!(client.status(&job)["exit_code"], 3);
    assert_eq!(client.mpictl(&format!("logs {job}")).succeed(), "kept\n");
    let next = client.detach("", "true");
    assert_ne!(next, job);
    client.wait_for_state(&next, "FINISHED");
}

#[test]
fn a_jobs_environment_is_never_shown() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let job = client.detach("--env PASSWORD=hunter2", HOLD);
    let json = client.wait_for_state(&job, "RUNNING").to_string();
    let screen = client.mpictl(&format!("status {job}")).succeed();
    assert!(!json.contains("hunter2") && !screen.contains("hunter2"));
    client.mpictl(&format!("kill {job}")).succeed();
    sandbox.assert_nothing_left();
}

#[test]
fn a_watched_list_shows_jobs_as_they_come() {
    let sandbox = Sandbox::new();
    let mut watch = sandbox.client().mpictl("status --watch").start();
    watch.wait_for_output("STATE", 1);
    let run = sandbox.client().run("--name newcomer").sh(GATE).start();
    watch.wait_for_output("newcomer", 1);
    sandbox.write("go", "");
    run.finish().success();
}
