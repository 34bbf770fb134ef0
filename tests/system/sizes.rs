//! Lists and summaries stay small however large the jobs are, and each total has a cap.

use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use mpictl_proto::v1::ListRequest;
use mpictl_proto::v1::jobs_client::JobsClient;
use serde_json::Value;

use crate::rig::{Client, Cluster, Outcome, Sandbox, assert_mentions, programs};

/// Submits a job that waits for a node, with this many arguments of 100,000 bytes.
fn submit(client: &Client<'_>, words: usize) -> Outcome {
    let run = client.mpictl("run --detach --queue-timeout 10m true");
    run.words(&vec!["x".repeat(100_000); words].join(" ")).finish()
}

fn command_bytes(job: &Value) -> usize {
    job["command"].as_array().unwrap().iter().map(|word| word.as_str().unwrap().len()).sum()
}

#[test]
fn status_lists_jobs_with_long_arguments_and_shows_one_in_full() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let admin = cluster.admin();
    let mut jobs: Vec<_> =
        (0..70).map(|_| submit(&admin, 10).success().trim().to_owned()).collect();
    jobs.reverse();
    admin.mpictl("kill").arg(&jobs[1]).succeed();

    assert_eq!(admin.mpictl("status").succeed().lines().count(), 71);
    let listed = admin.json("status");
    let listed = listed.as_array().unwrap();
    assert_eq!(listed.iter().map(|job| job["id"].as_str().unwrap()).collect::<Vec<_>>(), jobs);
    assert!(listed.iter().all(|job| job["truncated"] == true && command_bytes(job) == 4094));
    for live_or_ended in &jobs[..2] {
        let status = admin.status(live_or_ended);
        assert!(status["truncated"] == false && command_bytes(&status) == 1_000_004);
    }

    // This is the call of a client that knows no pages.
    let route = Route::Tls(Credentials::load(&cluster.admin_profile()).unwrap().into());
    let plain = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut service = JobsClient::new(route.connect().await.unwrap().transport);
        service
            .list(ListRequest { ended_limit: 20, ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .jobs
    });
    assert_eq!(plain.into_iter().map(|job| job.id).collect::<Vec<_>>(), jobs);
}

#[test]
fn a_full_queue_refuses_its_user_first_and_takes_jobs_again_when_one_ends() {
    let sandbox = Sandbox::new();
    let cluster =
        Cluster::start(sandbox.client(), Cluster::free_address(), "state", "--queue-cap 2M");
    let users = ["u1", "u2", "u3", "u4", "u5"].map(|name| cluster.user(name));
    let first = submit(&users[0], 5).success();
    assert_mentions(submit(&users[0], 1).refusal(125), &["u1's", "512 KiB", "--queue-cap"]);
    for user in &users[1..4] {
        submit(user, 5).success();
    }
    assert_mentions(submit(&users[4], 1).refusal(125), &["all live jobs", "2 MiB", "--queue-cap"]);
    users[0].mpictl("kill").arg(first.trim()).succeed();
    submit(&users[0], 5).success();
}

#[test]
fn a_job_whose_barriers_pass_the_cap_fails_and_gives_its_room_back() {
    let sandbox = Sandbox::new();
    let mut cluster =
        Cluster::start(sandbox.client(), Cluster::free_address(), "state", "--barrier-cap 2M");
    cluster.add_agent("n1", "");
    cluster.add_agent("n2", "");
    let admin = cluster.admin();
    let run = |kib: u32| {
        let run = admin.run("--nodes 2").arg(programs::pmi_client());
        run.words(&format!("init fill={kib} exchange=10 finalize")).finish()
    };
    let ended = admin.assert_failed(&run(400), 125, "internal");
    assert_mentions(ended.message(), &["512 KiB", "--barrier-cap"]);
    // Together these pass the total, so each must have given its room back.
    for _ in 0..6 {
        assert_eq!(run(200).code, 0);
    }
}

#[test]
fn nodes_with_large_attributes_are_listed_whole_and_in_order() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let attributes: String =
        (0..240).map(|key| format!("--attr k{key}={} ", "v".repeat(250))).collect();
    let names: Vec<_> = (1..=6).map(|number| format!("n{number}")).collect();
    for name in &names {
        cluster.add_agent(name, &attributes);
    }
    let nodes = cluster.admin().json("nodes");
    let nodes = nodes.as_array().unwrap();
    assert_eq!(nodes.iter().map(|node| node["name"].as_str().unwrap()).collect::<Vec<_>>(), names);
    assert!(nodes.iter().all(|node| node["attributes"].as_object().unwrap().len() >= 240));
}
