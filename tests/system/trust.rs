//! Tokens and roles, as they look from the command line.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::rig::{Cluster, HOLD, Sandbox, assert_mentions, wait_until};

#[test]
fn a_token_admits_as_many_nodes_as_its_uses() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let token = cluster.token("--uses 2");
    assert_eq!(token.split_whitespace().count(), 1, "not only a token: {token}");
    for name in ["n1", "n2"] {
        let agent = cluster.agent(&sandbox.client(), name, &token).arg("--name").arg(name);
        cluster.adopt(name, agent.start_resident());
    }
    let third = cluster.agent(&sandbox.client(), "n3", &token).words("--name n3");
    third.finish().assert_refused(&["token"]);
    assert_eq!(cluster.admin().json("nodes").as_array().unwrap().len(), 2);
}

#[test]
fn an_expired_token_is_refused() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let token = cluster.token("--ttl 1s");
    // The coordinator's own clock shows that the time has passed.
    assert_eq!(cluster.admin().run("--queue-timeout 2s true").finish().code, 125);
    cluster.agent(&sandbox.client(), "n1", &token).finish().assert_refused(&["expired"]);
    assert_eq!(cluster.admin().json("nodes"), serde_json::json!([]));
}

#[test]
fn a_coordinator_with_another_ca_is_refused_by_agents_and_clients() {
    let sandbox = Sandbox::new();
    let ours = Cluster::with_agents(&sandbox, 0);
    let (address, token, admin) = (ours.address, ours.token(""), ours.admin());
    drop(ours);
    let other = Cluster::start(sandbox.client(), address, "other", "");

    other.agent(&sandbox.client(), "n1", &token).finish().assert_refused(&["CA"]);
    admin.mpictl("nodes").finish().assert_refused(&[&address.to_string()]);
    admin.run("touch started").finish().assert_refused(&[&address.to_string()]);
    assert_eq!(other.admin().json("nodes"), serde_json::json!([]));
    assert_eq!(other.admin().json("status"), serde_json::json!([]));
    assert!(!sandbox.path("started").exists());
}

#[test]
fn a_nodes_credentials_are_no_profile() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let job = cluster.admin().detach("", "echo private");
    let node = sandbox.client().with_profile(cluster.agent_dir("n1").join("credentials.toml"));
    for words in ["run touch started", "status", "nodes", "token create", &format!("logs {job}")] {
        node.mpictl(words).finish().assert_refused(&["node"]);
    }
    assert_eq!(cluster.admin().json("status").as_array().unwrap().len(), 1);
}

#[test]
fn a_token_gives_only_the_role_that_it_was_made_for() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let login = sandbox.client().mpictl("login --token-file - --profile mine.toml");
    login.input(cluster.token("")).finish().assert_refused(&["token"]);
    assert!(!sandbox.path("mine.toml").exists());
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("--user owner"));
    agent.finish().assert_refused(&["token"]);
    cluster.user("owner").mpictl("token create").finish().assert_refused(&["admin"]);
}

#[test]
fn login_takes_a_token_as_windows_saves_it_and_makes_the_default_profile() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = sandbox.client();
    sandbox.write("token", format!("\u{feff}{}\r\n", cluster.token("--user owner").trim()));
    assert_eq!(client.mpictl("login --token-file token").finish().code, 0);
    assert_eq!(client.json("nodes")[0]["name"], "n1");
    assert_eq!(client.run("--on local echo here").succeed(), "here\n");
    assert_eq!(cluster.admin().json("status"), serde_json::json!([]));
}

#[test]
fn only_the_owner_or_an_admin_may_read_or_signal_a_job() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let (owner, other) = (cluster.user("owner"), cluster.user("other"));
    let job = owner.detach("--queue-timeout 10m", "echo private");
    for verb in [format!("logs {job}"), format!("kill {job}"), format!("signal {job} USR1")] {
        other.mpictl(&verb).finish().assert_refused(&[&job]);
    }
    let seen = other.status(&job);
    assert!(seen["user"] == "owner" && seen["state"] == "PENDING" && seen["size"] == 1, "{seen}");
    assert!(!format!("{seen}{}", other.json("status")).contains("private"), "{seen}");
    for allowed in [&owner, &cluster.admin()] {
        assert_mentions(&allowed.status(&job).to_string(), &["private"]);
    }
    cluster.admin().mpictl(&format!("kill {job}")).succeed();
    owner.wait_for_state(&job, "KILLED");
}

#[test]
fn secrets_stay_in_private_files() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let token = cluster.token("").trim().to_owned();
    let agent = sandbox.client().mpictl("agent --name n1 --allow-root --state-dir");
    let agent = agent.arg(cluster.agent_dir("n1")).env("MPICTL_TOKEN", &token);
    cluster.adopt("n1", agent.start_resident());

    let script = format!("env; tr '\\0' ' ' < /proc/$PPID/environ; {HOLD}");
    let mut run = cluster.admin().run("").sh(&script).start();
    run.wait_for_output("ready", 1);
    assert!(!run.terminate().text().contains(&token));

    let profile = cluster.admin_profile();
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let modes = [&profile, profile.parent().unwrap(), &cluster.agent_dir("n1")].map(mode);
    assert_eq!(modes, [0o600, 0o700, 0o700]);
}

#[test]
fn an_agent_retries_until_the_coordinator_is_there_and_needs_its_token_once() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let token = cluster.token("");
    cluster.stop_coordinator(nix::sys::signal::Signal::SIGTERM);
    let agent = cluster.agent(&sandbox.client(), "n1", &token).words("--name n1").start_resident();
    let address = cluster.address.to_string();
    wait_until("the agent to say whom it cannot reach", || agent.stderr().contains(&address));
    cluster.start_coordinator();
    let whose = "--queue-timeout 10m printenv MPICTL_NODE";
    assert_eq!(cluster.admin().run(whose).finish().text(), "n1\n");
    assert_eq!(agent.terminate().code, 0);

    let again = sandbox.client().mpictl("agent --name n1 --allow-root --state-dir");
    cluster.adopt("n1", again.arg(cluster.agent_dir("n1")).start_resident());
    assert_eq!(cluster.admin().run(whose).finish().text(), "n1\n");
}
