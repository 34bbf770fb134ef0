//! Nodes that cannot run jobs, and an operator's commands on them.

use serde_json::Value;

use crate::rig::{Client, Cluster, Sandbox, assert_mentions, root, wait_for, wait_until};

/// Waits until n1 is in this state, and returns it.
#[track_caller]
fn wait_for_n1(client: &Client<'_>, state: &str) -> Value {
    wait_for(&format!("n1 to be {state}"), || {
        Some(client.json("nodes")[0].clone()).filter(|it| it["state"] == state)
    })
}

/// Starts the agent n1 with these options, which may hold spaces.
fn add_n1<'a>(sandbox: &'a Sandbox, cluster: &mut Cluster<'a>, options: &[&str]) {
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt("n1", options.iter().fold(agent, |agent, word| agent.arg(word)).start_resident());
}

#[test]
fn a_node_without_its_tmpdir_passes_jobs_on_and_drains_itself_until_it_is_back() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let scratch = sandbox.path("scratch");
    std::fs::create_dir(&scratch).unwrap();
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).env("TMPDIR", &scratch);
    cluster.adopt("n1", agent.words("--name n1 --health-interval 1h").start_resident());
    cluster.add_agent("n2", "");
    let client = cluster.admin();
    sandbox.write("input", "");
    let run = || client.run("--file input printenv MPICTL_NODE").finish();
    assert_eq!(run().text(), "n1\n");

    std::fs::remove_dir(&scratch).unwrap();
    let moved = run();
    assert_eq!((moved.code, &*moved.text()), (0, "n2\n"));
    assert_mentions(&moved.stderr, &["node n1 cannot run the job", "moving the job"]);
    assert_mentions(wait_for_n1(&client, "DRAINING")["reason"].as_str().unwrap(), &["scratch"]);
    assert_mentions(&client.mpictl("doctor").finish().text(), &["n1 DRAINING", "scratch"]);
    assert_mentions(
        &client.mpictl("node resume n1").finish().stderr,
        &["until its own check passes"],
    );
    assert_eq!(run().finished(), "n2\n");

    std::fs::create_dir(&scratch).unwrap();
    wait_for_n1(&client, "INITIALIZED");
    assert_eq!(run().text(), "n1\n");
}

#[test]
fn a_users_bad_input_drains_no_node() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let client = cluster.admin();
    for options in [
        "./missing",
        "--wdir /missing true",
        "--log-dir /proc/none false",
        "--mem-per-rank 1M sort /dev/zero",
    ] {
        let outcome = client.run(options).finish();
        assert!(
            outcome.code != 0 && outcome.ended().0["attempt"] == 1,
            "{options}: {}",
            outcome.stderr
        );
    }
    assert_eq!(cluster.user("no-such-user").run("true").finish().code, 125);
    assert_eq!(client.run("--nodes 2 --queue-timeout 0 true").finish().code, 0);
}

#[test]
fn a_health_check_that_fails_or_hangs_drains_the_node_with_its_words() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let check = "[ ! -e hang ] || sleep 600; [ ! -e hot ] || { echo $MPICTL_NODE is hot; exit 1; }";
    add_n1(
        &sandbox,
        &mut cluster,
        &["--health-interval=200ms", "--hook-timeout=3s", "--health-check", check],
    );
    let client = cluster.admin();
    for (file, words) in [("hot", "n1 is hot"), ("hang", "took more than 3s")] {
        sandbox.write(file, "");
        wait_until(words, || client.mpictl("nodes").succeed().contains(words));
        let job = client.detach("", "true");
        assert_eq!(client.status(&job)["state"], "PENDING");
        std::fs::remove_file(sandbox.path(file)).unwrap();
        client.wait_for_state(&job, "FINISHED");
    }
}

#[test]
fn a_prolog_and_an_epilog_surround_each_job_and_their_failure_drains_the_node() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let hook =
        |name| format!("--{name}=echo {name} $MPICTL_JOB $MPICTL_USER >> log; [ ! -e bad-{name} ]");
    add_n1(&sandbox, &mut cluster, &["--health-interval=1h", &hook("prolog"), &hook("epilog")]);
    let client = cluster.admin();
    let jobs = [(); 2].map(|()| client.detach("-n 4", "[ $MPICTL_RANK != 0 ] || echo job >> log"));
    client.mpictl(&format!("wait {}", jobs.join(" "))).succeed();
    let user = client.status(&jobs[0])["user"].as_str().unwrap().to_owned();
    assert_eq!(
        sandbox.read("log"),
        jobs.map(|job| format!("prolog {job} {user}\njob\nepilog {job} {user}\n")).concat()
    );

    sandbox.write("bad-prolog", "");
    cluster.add_agent("n2", "");
    assert_eq!(client.run("printenv MPICTL_NODE").finish().text(), "n2\n");
    assert_mentions(
        wait_for_n1(&client, "DRAINING")["reason"].as_str().unwrap(),
        &["its prolog failed"],
    );
}

#[test]
fn a_job_is_not_blamed_for_a_failed_epilog() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    add_n1(&sandbox, &mut cluster, &["--health-interval=1h", "--epilog=echo GPU stuck; exit 1"]);
    let client = cluster.admin();
    assert_eq!(client.run("true").finish().code, 0);
    assert_mentions(
        client.json("nodes")[0]["reason"].as_str().unwrap(),
        &["its epilog failed", "GPU stuck"],
    );
}

#[test]
fn an_admins_reason_stays_text_and_outlasts_a_crash() {
    let sandbox = Sandbox::new();
    let metrics = Cluster::free_address();
    let options = format!("--metrics {metrics}");
    let mut cluster = Cluster::start(sandbox.client(), Cluster::free_address(), "state", &options);
    cluster.add_agent("n1", "");
    let client = cluster.admin();
    let drain = |reason: &str| client.mpictl("node drain n1 --reason").arg(reason).finish();
    assert_mentions(drain(&"x".repeat(257)).refusal(2), &["256"]);
    drain("new \"fan\"\n\x1b[2J").success();
    cluster.stop_coordinator(nix::sys::signal::Signal::SIGKILL);
    cluster.start_coordinator();
    assert_eq!(wait_for_n1(&client, "DRAINING")["reason"], "new \"fan\"\n\x1b[2J");
    assert_mentions(&client.mpictl("nodes").succeed(), &[r#"new "fan"\n\u{1b}[2J"#]);
    let scraped =
        client.command(&format!("curl -s --noproxy * http://{metrics}/metrics")).succeed();
    assert_mentions(
        &scraped,
        &[r#"mpictl_node_drained{node="n1",by="admin",reason="new 'fan'  [2J"} 1"#],
    );
    client.mpictl("node resume n1").succeed();
    assert!(wait_for_n1(&client, "INITIALIZED")["reason"].is_null());
}

#[test]
fn an_expired_account_runs_no_job() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    sandbox.write("shadow", "nobody:*:19000:0:99999:7::19001:\ndaemon:*:19000:0:99999:7::99999:\n");
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
    let own_shadow =
        ["unshare", "--mount", "sh", "-c", "mount --bind shadow /etc/shadow && exec \"$@\"", "sh"];
    cluster.adopt("n1", agent.under(&own_shadow).start_resident());
    assert_eq!(cluster.user("daemon").run("--wdir / id -un").finish().text(), "daemon\n");
    let refused = cluster.user("nobody").run("--wdir / id -un").finish();
    assert_mentions(refused.refusal(125), &["the Unix account of nobody has expired"]);
    assert_eq!(cluster.admin().json("nodes")[0]["state"], "INITIALIZED");
}
