//! Bad usage and input: a short message that names the thing, and nothing started.

use crate::rig::{Cluster, Sandbox, assert_mentions};

#[test]
fn bad_options_of_run_exit_2_and_start_nothing() {
    let sandbox = Sandbox::new();
    for (options, named) in [
        ("--no-such-option", "--no-such-option"),
        ("-n 0", "-n"),
        ("-n many", "many"),
        ("-n 5 --nodes 2 --ppn 2", "5"),
        ("-n 2 --stdin 2", "--stdin"),
        ("--env NO_VALUE", "NO_VALUE"),
        ("--timeout soon", "soon"),
        ("--mem-per-rank 512", "512"),
        ("--local-agents 0", "--local-agents"),
        ("--on nowhere", "nowhere"),
        ("--detach", "--detach"),
        ("--profile absent.toml", "absent.toml"),
        ("--result-file absent/result.json", "absent/result.json"),
    ] {
        let outcome = sandbox.client().mpictl("run").words(options).words("touch started").finish();
        assert_mentions(outcome.refusal(2), &[named]);
    }
    assert_mentions(sandbox.client().mpictl("run").finish().refusal(2), &["PROGRAM"]);
    assert!(!sandbox.path("started").exists());
    sandbox.assert_nothing_left();
}

#[test]
fn an_unreachable_cluster_is_named_and_never_falls_back_to_this_machine() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let (client, address) = (cluster.admin(), cluster.address.to_string());
    drop(cluster);
    let outcome = client.run("touch started").finish();
    assert_mentions(client.assert_failed(&outcome, 125, "internal").message(), &[&address]);
    assert_mentions(client.mpictl("nodes").finish().refusal(125), &[&address]);
    assert!(!sandbox.path("started").exists());
}

#[test]
fn a_job_that_does_not_exist_is_named() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let elsewhere = sandbox.client().run("true").finish().ended().0["id"].take();
    for client in [sandbox.client(), cluster.admin()] {
        for job in [elsewhere.as_str().unwrap(), "not/an/id"] {
            for verb in ["status", "logs", "wait", "kill"] {
                client.mpictl(verb).arg(job).finish().assert_refused(&[job]);
            }
        }
    }
    assert_eq!(sandbox.client().json("status"), serde_json::json!([]));
}

#[test]
fn a_damaged_token_is_refused_without_being_repeated() {
    let sandbox = Sandbox::new();
    for words in ["login --token-file -", "agent --token-file -"] {
        let outcome = sandbox.client().mpictl(words).input("half-a-secret").finish();
        assert_mentions(outcome.refusal(2), &["token"]);
        assert!(!outcome.stderr.contains("half-a-secret"), "{}", outcome.stderr);
    }
}

#[test]
fn a_state_directory_or_a_port_in_use_is_named() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = sandbox.client();
    let same_state = format!("coordinator --listen {} --state-dir", Cluster::free_address());
    let outcome =
        client.mpictl(&same_state).arg(cluster.admin_profile().parent().unwrap()).finish();
    outcome.assert_refused(&["/coordinator", "another process"]);
    let same_port = format!("coordinator --state-dir other --listen {}", cluster.address);
    client.mpictl(&same_port).finish().assert_refused(&[&cluster.address.to_string()]);
    cluster
        .agent(&client, "n1", &cluster.token(""))
        .finish()
        .assert_refused(&["/n1", "another process"]);
}

#[test]
fn a_result_file_that_is_our_own_stream_erases_nothing() {
    let sandbox = Sandbox::new();
    let script = r#"echo earlier >log; "$0" run --result-file /dev/stdout echo rank >>log
        "$0" mpiexec -outfile /dev/stdout echo later >>log"#;
    sandbox.command("").sh(script).arg(env!("CARGO_BIN_EXE_mpictl")).succeed();
    assert_mentions(&sandbox.read("log"), &["earlier\n", "rank\n", "FINISHED", "later\n"]);
}

#[test]
fn mistakes_that_would_show_only_at_the_end_are_refused_at_the_start() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink("/no/such/directory", sandbox.path("link")).unwrap();
    for (options, mention) in [
        ("--stage-out A=out --stage-out B=out/sub", "two outputs"),
        ("--stage-out A=out --log-dir out/logs", "--log-dir"),
        ("--result-file link", "link"),
    ] {
        let run = sandbox.client().mpictl("run").words(options).arg("true");
        assert_mentions(run.finish().refusal(2), &[mention]);
    }
}
