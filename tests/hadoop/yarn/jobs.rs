//! Jobs that go well.

use std::collections::BTreeSet;
use std::path::Path;

use super::edge_node::{CLUSTER, EdgeNode};
use crate::rig::regrowth::lose_a_node_and_grow_back;
use crate::rig::{HOLD, Library, assert_mentions, programs, skip, wait_for};

/// The hosts of the nodes that the lines name after `before`.
fn hosts<'a>(text: &'a str, before: &str) -> Vec<&'a str> {
    let mut hosts: Vec<_> = text
        .lines()
        .filter_map(|line| Some(line.split_once(before)?.1.split_once('-')?.0))
        .collect();
    hosts.sort();
    hosts
}

#[test]
fn pi_runs_on_mpich_over_three_hosts_with_nothing_installed() {
    let (Some(edge), Some(pi)) = (EdgeNode::new(), programs::pi()) else { return };
    edge.provide(pi, "pi");
    let outcome = edge
        .mpictl(
            "run --on yarn -n 3 --distinct-hosts --mem-per-rank 512M --set yarn.priority=0 ./pi",
        )
        .finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["rank 2 of 3", "pi is about 3.14159"]);
    assert_eq!(hosts(&outcome.text(), "on node "), ["127.0.0.2", "127.0.0.3", "127.0.0.4"]);
    let application = edge.assert_ended("SUCCEEDED");
    assert_eq!([application.name, application.kind], ["pi", "mpictl"]);

    let logs = edge.container_logs();
    assert!(
        logs.iter().any(|(name, text)| name == "1-0.2.stdout" && text.contains("rank 2 of 3")),
        "{logs:?}"
    );
    assert_eq!(logs.iter().filter(|(name, _)| name == "launch_container.sh").count(), 4);
    assert!(
        logs.iter().all(|(_, text)| !text.contains("mpictl1:") && !text.contains("PRIVATE KEY"))
    );
}

#[test]
fn pi_runs_on_open_mpi_spread_over_racks() {
    let (Some(edge), Some(pi)) = (EdgeNode::new(), Library::SystemOpenMpi.compile("examples/pi.c"))
    else {
        return;
    };
    edge.provide(&pi, "pi");
    let outcome = edge.run("-n 4 --ppn 2 --spread rack --constraint host!=127.0.0.2 ./pi").finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["rank 3 of 4", "pi is about 3.14159"]);
    assert_eq!(
        hosts(&outcome.text(), "on node "),
        ["127.0.0.3", "127.0.0.3", "127.0.0.4", "127.0.0.4"]
    );
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn four_parents_spawn_four_children_into_new_containers() {
    let (Some(edge), Some(program)) = (EdgeNode::new(), Library::Mpich5.program("dynamic")) else {
        return;
    };
    let outcome = edge.run("-n 4 --ppn 2").arg(program).arg("spawn=4").finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["4 parents, 8 together", "child 3 of 4, 8 together"]);
    let ranks = outcome.ended().0["ranks"].as_array().unwrap().clone();
    let nodes = |world: u32| {
        ranks
            .iter()
            .filter(|rank| rank["world"] == world)
            .map(|rank| rank["node"].to_string())
            .collect::<BTreeSet<_>>()
    };
    assert!(nodes(1).len() == 2 && nodes(1).is_disjoint(&nodes(0)), "{ranks:?}");
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn variables_and_input_arrive_unchanged_on_a_node_with_an_attribute() {
    let Some(edge) = EdgeNode::new() else { return };
    let awkward = "\"a\" 'b' $HOME {{x}} <CPS> `id`\n\\";
    let run = edge.run("--constraint disk=ssd").env("AWKWARD", awkward).input("typed\n");
    let outcome = run.sh(r#"printf '%s|' "$AWKWARD" "${MPICTL_NODE%-*}"; cat"#).finish();
    assert_eq!(
        (outcome.code, outcome.text()),
        (0, format!("{awkward}|127.0.0.4|typed\n")),
        "{}",
        outcome.stderr
    );
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn a_job_reads_split_input_from_hdfs_and_writes_its_model_back() {
    let Some(edge) = EdgeNode::new() else { return };
    let dir = format!("/tmp/yarn-{}", fastrand::u64(..));
    std::fs::create_dir(edge.sandbox.path("in")).unwrap();
    edge.sandbox.write("in/part-0", "one\n");
    edge.sandbox.write("in/part-1", "two\n");
    edge.tool("hadoop", "fs -put in").arg(&dir).succeed();
    let options =
        format!("-n 2 --stage-split IN=hdfs://{dir} --stage-out MODEL=hdfs://{dir}/model-{{rank}}");
    let outcome = edge
        .run(&options)
        .sh(r#"cat "$MPICTL_PATH_IN"/* | tr a-z A-Z >"$MPICTL_PATH_MODEL/weights""#)
        .finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    let models = edge.tool("hadoop", &format!("fs -cat {dir}/model-*/weights")).finish();
    assert_eq!(models.sorted_lines(), ["ONE", "TWO"]);
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn a_detached_job_is_found_by_either_id_while_it_runs_and_afterwards() {
    let Some(edge) = EdgeNode::new() else { return };
    let job = edge.detach("-n 2", HOLD);
    let application = edge.application_id();
    wait_for("both ranks", || {
        (edge.mpictl("logs").arg(&application).succeed() == "ready\nready\n").then_some(())
    });
    assert_eq!(edge.status(&job)["state"], "RUNNING");
    assert_mentions(&edge.mpictl("status").succeed(), &[&job]);
    let page = edge.get(&format!("{}api/jobs/{job}", edge.application().unwrap().tracking_url));
    assert!(page.contains("STARTED") && !page.contains("sleep"), "{page}");
    let waiting = edge.mpictl("wait").arg(&job).start();
    edge.mpictl("kill").arg(&application).succeed();
    assert_eq!(waiting.finish().code, 143);
    edge.wait_for_end();
    edge.assert_ended("KILLED");

    let status = edge.status(&application);
    assert_eq!(
        [&status["id"], &status["reason"], &status["ranks"][1]["state"]],
        [&job, "killed", "KILLED"]
    );
    // As on another edge node, which has no record of the job.
    let elsewhere = |words: &str| {
        edge.mpictl(words)
            .arg(&application)
            .env("XDG_STATE_HOME", Path::new("/nonexistent"))
            .finish()
    };
    assert_eq!(elsewhere("logs --label --rank 1").success(), "[1] ready\n");
    assert_mentions(elsewhere("wait").refusal(143), &["killed with SIGTERM"]);
}

#[test]
fn a_lost_container_is_replaced_under_restarts() {
    let Some(edge) = EdgeNode::new() else { return };
    let script = r#"echo attempt $MPICTL_ATTEMPT; [ $MPICTL_ATTEMPT = 2 ] || exec sleep 600"#;
    let mut run =
        edge.run("-n 2 --restarts 1 --set coordinator.node-timeout=20s").sh(script).start();
    run.wait_for_output("attempt 1", 2);
    edge.kill_container("yarn-worker");
    let outcome = run.finish();
    assert_eq!(
        (outcome.code, outcome.text().matches("attempt 2").count()),
        (0, 2),
        "{}",
        outcome.stderr
    );
    assert_mentions(
        &outcome.stderr,
        &["killed with SIGKILL (exit status 137)", "starting attempt 2 of 2"],
    );
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn a_job_goes_on_without_a_container_and_grows_into_another() {
    let Some(edge) = EdgeNode::new() else { return };
    let run = edge.run("--set coordinator.node-timeout=20s");
    lose_a_node_and_grow_back(run, || edge.kill_container("yarn-worker"));
}

#[test]
fn an_elastic_job_starts_with_the_containers_that_it_can_get() {
    let Some(edge) = EdgeNode::new() else { return };
    let sizes =
        edge.run("--nodes 1:9 --distinct-hosts").sh("echo $MPICTL_SIZE").finish().finished();
    let size = sizes.lines().count();
    assert!(size < 9 && sizes == format!("{size}\n").repeat(size), "{sizes}");
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn a_job_carries_on_and_spawns_across_a_failover_of_the_resource_manager() {
    let _alone = CLUSTER.write().unwrap_or_else(|poisoned| poisoned.into_inner());
    let (Some(edge), Some(program)) = (EdgeNode::unshared(), Library::Mpich5.program("dynamic"))
    else {
        return;
    };
    if !edge.has_two_resource_managers() {
        return skip("it needs scripts/with-hadoop --set rig.yarn.ha=true");
    }
    let gate = format!("wait={}", edge.sandbox.path("go").display());
    let mut run = edge.run("-n 2").arg(program).arg(gate).arg("spawn=1").start();
    run.wait_for_output("waiting", 1);
    let first =
        edge.tool("yarn", "rmadmin -getServiceState rm1").finish().text().contains("active");
    let (from, to) = if first { ("rm1", "rm2") } else { ("rm2", "rm1") };
    for step in [
        format!("rmadmin -transitionToStandby {from}"),
        format!("rmadmin -transitionToActive {to}"),
    ] {
        assert_eq!(edge.tool("yarn", &step).finish().code, 0);
    }
    edge.sandbox.write("go", "");
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["2 parents, 3 together"]);
    edge.assert_ended("SUCCEEDED");
}
