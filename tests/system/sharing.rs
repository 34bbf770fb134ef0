//! What an admin does to a cluster that several users share, and what is recorded of it.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use mpictl_common::trust::Credentials;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::rig::{Cluster, GATE, HOLD, Sandbox, assert_mentions, wait_for, wait_until};

/// Reads the coordinator's audit log.
fn audit(cluster: &Cluster) -> Vec<Value> {
    let text = fs::read_to_string(cluster.admin_profile().with_file_name("audit.log")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_revoked_token_admits_nobody_more() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let (admin, token) = (cluster.admin(), cluster.token("--user u1 --uses 3"));
    let login = |profile: &str| {
        sandbox
            .client()
            .mpictl("login --token-file - --profile")
            .arg(profile)
            .input(&token)
            .finish()
    };
    assert_eq!(login("first").code, 0);
    let listed = admin.json("token list");
    assert_eq!([&listed[0]["user"], &listed[0]["uses_left"]], [&json!("u1"), &json!(2)]);

    let id = listed[0]["id"].as_str().unwrap();
    admin.mpictl("token revoke").arg(id.to_uppercase()).succeed();
    assert_mentions(login("second").refusal(1), &["does not know this token"]);
    assert_eq!(admin.json("token list"), json!([]));
    assert_mentions(admin.mpictl("token revoke").arg(id).finish().refusal(1), &["token list"]);
    sandbox.client().mpictl("--profile first nodes").succeed();
}

#[test]
fn revoking_a_user_closes_their_streams_for_good_and_is_recorded() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let (admin, user, other) = (cluster.admin(), cluster.user("u1"), cluster.user("u2"));
    let job = user.detach("--queue-timeout 10m --env SECRET=hidden", "echo hidden");
    let mut watching = user.mpictl("status --watch").arg(&job).start();
    watching.wait_for_output("PENDING", 1);
    let spare = cluster.token("--user u1");
    for words in ["kill", "logs", "stacks"] {
        assert_mentions(other.mpictl(words).arg(&job).finish().refusal(1), &["belongs to u1"]);
    }
    assert_mentions(other.mpictl("user revoke u1").finish().refusal(1), &["an admin's"]);

    admin.mpictl("user revoke u1").succeed();
    let watched = watching.finish();
    assert!(watched.code == 1 && watched.stderr.contains("revoked"), "{}", watched.stderr);
    cluster.stop_coordinator(Signal::SIGKILL);
    cluster.start_coordinator();
    assert_mentions(user.mpictl("status").finish().refusal(1), &["revoked"]);
    assert_mentions(user.run("true").finish().refusal(125), &["revoked"]);
    assert_eq!(sandbox.client().mpictl("login --token-file -").input(&spare).finish().code, 1);
    assert!(!admin.mpictl("user list").succeed().contains("u1"));
    other.mpictl("status").succeed();
    cluster.user("u1").mpictl("kill").arg(&job).succeed();

    let entries = audit(&cluster);
    let has = |who: &str, action: &str, object: &str| {
        entries.iter().any(|it| {
            it["who"].as_str().unwrap().starts_with(who)
                && it["action"] == action
                && it["object"].as_str().unwrap().contains(object)
        })
    };
    assert!(
        has("user u1", "enrol", "from 127.")
            && has("user u1", "run", &job)
            && has("user u1", "kill", &job),
        "{entries:#?}"
    );
    assert!(
        has("admin ", "user revoke", "u1") && has("user u2", "refused", "Jobs/Kill"),
        "{entries:#?}"
    );
    assert!(!format!("{entries:?}").contains("hidden"));
}

#[test]
fn a_drained_node_finishes_its_job_and_takes_no_other_until_resumed() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 2);
    let admin = cluster.admin();
    let running = admin.detach("", GATE);
    admin.wait_for_state(&running, "RUNNING");
    admin.mpictl("node drain n1").succeed();
    assert_eq!(admin.run("printenv MPICTL_NODE").succeed(), "n2\n");
    let waiting = admin.detach("--nodes 2", "true");
    cluster.stop_coordinator(Signal::SIGKILL);
    cluster.start_coordinator();
    sandbox.write("go", "");
    admin.mpictl("wait").arg(&running).succeed();
    assert_eq!(admin.json("nodes")[0]["state"], "DRAINING");
    wait_until("the job to wait for the drained node", || {
        admin.status(&waiting)["progress"].as_str().unwrap().contains("DRAINING")
    });

    admin.mpictl("node resume n1").succeed();
    admin.mpictl("wait").arg(&waiting).succeed();
    assert_mentions(admin.mpictl("node drain n9").finish().refusal(1), &["no node n9"]);
}

#[test]
fn a_removed_node_is_lost_to_its_job_and_needs_a_new_token() {
    let sandbox = Sandbox::new();
    let mut cluster =
        Cluster::start(sandbox.client(), Cluster::free_address(), "state", "--node-timeout 10s");
    let (admin, token) = (cluster.admin(), cluster.token(""));
    let agent = |cluster: &Cluster| {
        cluster.agent(&sandbox.client(), "n1", &token).words("--name n1").start()
    };
    let first = agent(&cluster);
    let mut run = admin.run("--queue-timeout 10m").sh(HOLD).start();
    run.wait_for_output("ready", 1);
    admin.mpictl("node remove n1").succeed();
    let ended = admin.assert_failed(&run.finish(), 125, "node_lost");
    assert_eq!(ended.message(), "node n1 was lost: an admin removed it");
    assert_mentions(first.finish().refusal(1), &["revoked", "credentials.toml"]);
    wait_until("the node to be forgotten", || admin.json("nodes") == json!([]));

    fs::remove_file(cluster.agent_dir("n1").join("credentials.toml")).unwrap();
    assert_mentions(agent(&cluster).finish().refusal(1), &["spent"]);
    cluster.add_agent("n1", "");
    admin.run("true").succeed();
}

#[test]
fn certificates_renew_themselves_under_a_running_job() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::start(
        sandbox.client(),
        Cluster::free_address(),
        "state",
        "--certificate-life 20s",
    );
    cluster.add_agent("n1", "");
    let name = sandbox.command("id -un").succeed().trim().to_owned();
    let (user, files) = (
        cluster.user(&name),
        [
            sandbox.root().join(format!("{name}.toml")),
            cluster.agent_dir("n1").join("credentials.toml"),
        ],
    );
    let expiry = |file: &PathBuf| Credentials::load(file).unwrap().expires();
    let first_expiry = files.iter().map(expiry).max().unwrap();
    let mut run = user.run("").sh(&format!("echo before; {GATE}; echo after")).start();
    run.wait_for_output("before", 1);
    wait_until("the first certificates to expire", || {
        SystemTime::now() > first_expiry + Duration::from_secs(1)
    });
    assert!(files.iter().all(|file| expiry(file) > first_expiry));

    cluster.stop_coordinator(Signal::SIGKILL);
    cluster.start_coordinator();
    sandbox.write("go", "");
    assert_eq!(run.finish().success(), "before\nafter\n");
    user.mpictl("nodes").succeed();
}

#[test]
fn guessing_at_tokens_is_slowed_and_then_forgiven() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let (good, mut wrong) = (cluster.token("--user u1"), cluster.token("--user u1").into_bytes());
    let at = wrong.len() - 4;
    wrong[at] = if wrong[at] == b'A' { b'B' } else { b'A' };
    let login = |token: &[u8]| sandbox.client().mpictl("login --token-file -").input(token).start();
    wait_for("a try to be turned away unread", || {
        let tries: Vec<_> = (0..25).map(|_| login(&wrong)).collect();
        let outcomes: Vec<_> = tries.into_iter().map(|it| it.finish()).collect();
        outcomes.into_iter().find(|it| it.stderr.contains("too many tries"))
    });
    wait_until("a good token to get in", || login(good.as_bytes()).finish().code == 0);
}

#[test]
fn a_login_that_would_lose_a_profile_or_cannot_be_saved_spends_no_token() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let token = cluster.token("--user u1");
    let login = |profile: PathBuf| {
        sandbox
            .client()
            .mpictl("login --token-file - --profile")
            .arg(profile)
            .input(&token)
            .finish()
    };
    sandbox.write("notes", "mine");
    assert_mentions(login(cluster.admin_profile()).refusal(2), &["holds the login of admin"]);
    assert_mentions(login(sandbox.path("notes")).refusal(2), &["not a usable profile"]);
    assert_mentions(login(sandbox.path("notes/profile")).refusal(2), &["cannot write"]);
    assert_eq!(login(sandbox.path("profile")).code, 0);
}

#[test]
fn revoking_an_admin_revokes_the_tokens_they_made_and_a_moved_audit_log_starts_anew() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let admin = cluster.admin();
    cluster.token("--user u1");
    fs::remove_file(cluster.admin_profile().with_file_name("audit.log")).unwrap();
    let name = admin.json("token list")[0]["creator"].clone();
    admin.mpictl("user revoke").arg(name.as_str().unwrap()).succeed();
    assert_eq!(admin.json("token list"), json!([]));
    assert_eq!(audit(&cluster)[0]["action"], "user revoke");
}

#[test]
fn a_removed_node_s_credentials_stay_revoked_when_it_joins_again() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let credentials = cluster.agent_dir("n1").join("credentials.toml");
    let old = Credentials::load(&credentials).unwrap();
    cluster.admin().mpictl("node remove n1").succeed();
    let lock = fs::File::open(cluster.agent_dir("n1").join("lock")).unwrap();
    wait_until("the agent to leave", || lock.try_lock().is_ok());
    drop(lock);
    fs::remove_file(&credentials).unwrap();
    cluster.add_agent("n1", "");
    assert_ne!(Credentials::load(&credentials).unwrap().key().hash(), old.key().hash());
}
