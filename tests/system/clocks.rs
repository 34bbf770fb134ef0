//! Wall clocks that are wrong, at a start or by a step. Once they are right again, nobody has lost
//! their place in the cluster, and no job has been lost.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use mpictl_common::trust::Credentials;
use nix::sys::signal::Signal::SIGTERM;
use serde_json::json;

use crate::rig::{Client, Cluster, FakeClock, GATE, Process, Sandbox, assert_mentions, wait_until};

const DIFFER: &str = "the clocks differ";
const DAY_MS: u64 = 86_400_000;

/// Replaces the cluster's coordinator with one that reads `clock`.
fn restart_under(clock: &FakeClock, cluster: &mut Cluster) -> Process {
    cluster.stop_coordinator(SIGTERM);
    start_under(clock, cluster)
}

fn start_under(clock: &FakeClock, cluster: &Cluster) -> Process {
    let command = cluster.admin().mpictl(&format!("coordinator --listen {}", cluster.address));
    let command = command.arg("--state-dir").arg(state_dir(cluster));
    let coordinator = clock.apply_to(command).start_resident();
    await_log(&coordinator, "listening");
    coordinator
}

fn state_dir(cluster: &Cluster) -> std::path::PathBuf {
    cluster.admin_profile().with_file_name("")
}

fn start_agent(cluster: &Cluster, clock: &FakeClock, token: &str) -> Process {
    let agent = cluster.agent(&cluster.admin(), "n1", token).words("--name n1");
    clock.apply_to(agent).start_resident()
}

#[track_caller]
fn await_log(daemon: &Process, text: &str) {
    wait_until(&format!("a daemon to log {text:?}"), || daemon.stderr().contains(text));
}

/// Waits until the client is let in, and then runs a job on the node.
#[track_caller]
fn assert_serves(client: &Client) {
    wait_until("the client to be let in", || client.mpictl("nodes").finish().code == 0);
    assert_eq!(client.run("--queue-timeout 10m echo works").finish().text(), "works\n");
}

fn expiry(profile: &Path) -> SystemTime {
    Credentials::load(profile).unwrap().expires()
}

#[test]
fn a_start_with_a_wrong_clock_loses_no_member_token_or_job() {
    for offset in ["+40d", "-40d"] {
        let sandbox = Sandbox::new();
        let Some(clock) = FakeClock::new(&sandbox, "head") else { return };
        let mut cluster = Cluster::with_agents(&sandbox, 0);
        let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
        let agent = agent.start_resident();
        let (admin, user, token) = (cluster.admin(), cluster.user("u1"), cluster.token(""));
        assert_serves(&admin);
        let ended = admin.json("status")[0]["id"].as_str().unwrap().to_owned();

        clock.set(offset);
        let wrong = restart_under(&clock, &mut cluster);
        await_log(&wrong, "than when the coordinator last ran");
        await_log(&agent, DIFFER);
        user.mpictl("nodes").finish().assert_refused(&[DIFFER]);
        wrong.terminate();

        cluster.start_coordinator();
        assert_serves(&admin);
        user.mpictl("nodes").succeed();
        assert_eq!(admin.mpictl("logs").arg(&ended).succeed(), "works\n");
        let second = cluster.agent(&sandbox.client(), "n2", &token).words("--name n2");
        cluster.adopt("n2", second.start_resident());
        assert_eq!(agent.terminate().code, 0);
    }
}

#[test]
fn a_clock_that_is_set_right_while_the_coordinator_runs_lets_everyone_in_again() {
    for offset in ["+40d", "-40d"] {
        let sandbox = Sandbox::new();
        let Some(clock) = FakeClock::new(&sandbox, "head") else { return };
        let mut cluster = Cluster::with_agents(&sandbox, 1);
        let user = cluster.user("u1");
        clock.set(offset);
        let coordinator = restart_under(&clock, &mut cluster);
        user.mpictl("nodes").finish().assert_refused(&[DIFFER]);

        clock.set("+0");
        await_log(&coordinator, "the clock was set");
        user.mpictl("nodes").succeed();
        assert_serves(&cluster.admin());
    }
}

#[test]
fn an_agent_with_a_wrong_clock_says_so_and_keeps_trying() {
    let sandbox = Sandbox::new();
    let Some(clock) = FakeClock::new(&sandbox, "node") else { return };
    let cluster = Cluster::with_agents(&sandbox, 0);
    let (admin, token) = (cluster.admin(), cluster.token(""));
    // The second start has a certificate that seems to have expired, and a token that has gone.
    for _ in 0..2 {
        clock.set("+40d");
        let agent = start_agent(&cluster, &clock, &token);
        await_log(&agent, DIFFER);
        clock.apply_to(admin.mpictl("nodes")).finish().assert_refused(&[DIFFER]);
        clock.set("+0");
        assert_serves(&admin);
        assert_eq!(agent.terminate().code, 0);
        for listed in admin.json("token list").as_array().unwrap() {
            admin.mpictl("token revoke").arg(listed["id"].as_str().unwrap()).succeed();
        }
    }
    clock.set("-40d");
    let _agent = start_agent(&cluster, &clock, &token);
    assert_serves(&admin);
}

#[test]
fn an_agent_waits_for_a_coordinator_that_takes_its_token_for_expired() {
    let sandbox = Sandbox::new();
    let Some(clock) = FakeClock::new(&sandbox, "head") else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let token = cluster.token("");
    let _coordinator = restart_under(&clock, &mut cluster);
    clock.set("+2h");
    let agent = cluster.agent(&sandbox.client(), "n1", &token).start_resident();
    await_log(&agent, DIFFER);
    clock.set("+0");
    assert_serves(&cluster.admin());
}

#[test]
fn an_agent_outlasts_a_time_when_every_clock_is_wrong() {
    let sandbox = Sandbox::new();
    let Some(clock) = FakeClock::new(&sandbox, "all") else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = start_agent(&cluster, &clock, &cluster.token(""));
    assert_serves(&cluster.admin());
    clock.set("+40d");
    let _coordinator = restart_under(&clock, &mut cluster);
    await_log(&agent, "our certificate has expired");
    clock.set("+0");
    assert_serves(&cluster.admin());
}

#[test]
fn a_renewal_under_wrong_clocks_locks_nobody_out() {
    for (offset, is_replaced) in [("+15d", true), ("-40d", false)] {
        let sandbox = Sandbox::new();
        let Some(clock) = FakeClock::new(&sandbox, "all") else { return };
        let mut cluster = Cluster::with_agents(&sandbox, 0);
        let (user, profile) = (cluster.user("u1"), sandbox.root().join("u1.toml"));
        let first_expiry = expiry(&profile);
        clock.set(offset);
        let wrong = restart_under(&clock, &mut cluster);
        clock.apply_to(user.mpictl("nodes")).succeed();
        assert_mentions(
            &fs::read_to_string(state_dir(&cluster).join("audit.log")).unwrap(),
            &["renew"],
        );
        assert_eq!(expiry(&profile) != first_expiry, is_replaced);
        wrong.terminate();

        cluster.start_coordinator();
        user.mpictl("nodes").succeed();
        assert_mentions(&cluster.admin().mpictl("user list").succeed(), &["u1"]);
    }
}

#[test]
fn a_wrong_clock_neither_spends_nor_stretches_a_jobs_time_limits() {
    // With the clock behind, a short limit must still pass. With it ahead, a long one must not.
    for (offset, limit, codes) in [("+5d", "1h", [0, 0]), ("-5d", "10s", [124, 125])] {
        let sandbox = Sandbox::new();
        let Some(clock) = FakeClock::new(&sandbox, "head") else { return };
        let mut cluster = Cluster::with_agents(&sandbox, 1);
        let admin = cluster.admin();
        let running = admin.detach(&format!("--timeout {limit}"), GATE);
        admin.wait_for_state(&running, "RUNNING");
        let queued = admin.detach(&format!("--nodes 2 --queue-timeout {limit}"), "true");
        clock.set(offset);
        let _coordinator = restart_under(&clock, &mut cluster);
        if codes == [0, 0] {
            cluster.add_agent("n2", "");
            sandbox.write("go", "");
        }
        assert_eq!([running, queued].map(|job| admin.mpictl("wait").arg(job).finish().code), codes);
    }
}

#[test]
fn a_job_submitted_under_a_clock_that_is_behind_keeps_its_place_in_the_queue() {
    let sandbox = Sandbox::new();
    let Some(clock) = FakeClock::new(&sandbox, "head") else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let admin = cluster.admin();
    let submit = |name: &str| {
        admin.detach("--queue-timeout 1h --cpus-per-rank 4", &format!("echo {name} >> order"))
    };
    let first = submit("first");
    clock.set("-5d");
    let behind = restart_under(&clock, &mut cluster);
    let second = submit("second");
    behind.terminate();

    cluster.start_coordinator();
    cluster.add_agent("n1", "");
    for job in [first, second] {
        admin.wait_for_state(&job, "FINISHED");
    }
    assert_eq!(sandbox.read("order"), "first\nsecond\n");
}

#[test]
fn jobs_and_keys_are_deleted_only_after_enough_running_time() {
    let sandbox = Sandbox::new();
    let Some(clock) = FakeClock::new(&sandbox, "head") else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    // A job that ends under a clock that is behind looks old as soon as the clock is right.
    clock.set("-10d");
    let behind = restart_under(&clock, &mut cluster);
    assert_serves(&admin);
    behind.terminate();

    // The step shows that the coordinator has had its chance to delete things.
    for (offset, step) in [("+0", "+1h"), ("+100d", "+101d")] {
        clock.set(offset);
        let coordinator = start_under(&clock, &cluster);
        clock.set(step);
        await_log(&coordinator, "the clock was set");
        coordinator.terminate();
    }
    cluster.start_coordinator();
    assert_eq!(admin.json("status").as_array().unwrap().len(), 1);
    assert_serves(&admin);

    // Write the history of a coordinator that has really run for those 100 days.
    cluster.stop_coordinator(SIGTERM);
    let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let spans = json!([{ "start_ms": now_ms, "length_ms": 100 * DAY_MS }]);
    let history = json!({ "jobs": spans, "system": spans }).to_string();
    fs::write(state_dir(&cluster).join("clock.json"), history).unwrap();
    clock.set("+100d");
    let _coordinator = start_under(&clock, &cluster);
    wait_until("the jobs to expire", || admin.json("status") == json!([]));
    clock.set("+0");
    let node = sandbox.client().with_profile(cluster.agent_dir("n1").join("credentials.toml"));
    wait_until("the node's key to be deleted", || {
        node.mpictl("nodes").finish().stderr.contains("revoked")
    });
}
