//! Backfill, an operator's policy, priorities and usage, on a standing cluster.

use nix::sys::signal::Signal;

use crate::rig::{Cluster, GATE, HOLD, Sandbox, Testbed, assert_mentions, root, wait_until};

#[test]
fn a_short_job_passes_a_large_one_which_shows_its_place_and_its_start() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 3);
    let client = cluster.admin();
    let first = client.detach("-n 2 --timeout 1h", GATE);
    client.wait_for_state(&first, "RUNNING");
    let large = client.detach("-n 12", "true");
    let long = client.detach("--timeout 2h", "true");
    assert_eq!(client.run("-n 10 --timeout 30m true").finish().code, 0);
    let report = client.mpictl(&format!("status {large}")).succeed();
    assert_mentions(
        &report,
        &["needs 12 cores, with 10 free", "position 1, to start within ", "Reserved 12 cores"],
    );
    assert!(client.status(&large)["expected_start"].is_string());
    assert_eq!(client.status(&long)["queue_position"], 2);

    client.mpictl(&format!("priority {long} 5")).succeed();
    client.wait_for_state(&long, "FINISHED");
    sandbox.write("go", "");
    client.mpictl(&format!("wait {first} {large}")).succeed();
}

#[test]
fn a_policy_is_read_again_on_sighup_and_a_bad_one_changes_nothing_even_after_a_crash() {
    let sandbox = Sandbox::new();
    sandbox.write("policy.toml", "default-timeout = '1h'\ndefault-mem-per-rank = '100M'\n");
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--policy policy.toml");
    let user = bed.user();
    let reserved = user.run("-n 5 --oversubscribe true").finish().ended().0["reserved"].clone();
    assert!(
        reserved["timeout_ms"] == 3_600_000 && reserved["memory_bytes"] == 500 << 20,
        "{reserved}"
    );

    let reload = |bed: &Testbed<'_>, text: &str, logged: &str| {
        sandbox.write("policy.toml", text);
        bed.signal_coordinator(Signal::SIGHUP);
        wait_until(logged, || bed.cluster.log().contains(logged));
    };
    let assert_in_force = || {
        assert_mentions(
            user.run("--oversubscribe true").finish().refusal(125),
            &["--oversubscribe"],
        );
        assert_mentions(user.run("-n 3 true").finish().refusal(125), &["3 cores", "allows you 2"]);
    };
    reload(&bed, "oversubscribe = false\nmax-cores = 2\n", "the policy is read again");
    assert_in_force();
    reload(&bed, "# new\nmax-cores = 'many'\n", "policy.toml:2: ");
    assert_in_force();
    bed.cluster.stop_coordinator(Signal::SIGKILL);
    bed.cluster.start_coordinator();
    assert_in_force();
    let fresh = sandbox
        .client()
        .mpictl("coordinator --state-dir new --listen 127.0.0.1:0 --policy policy.toml");
    assert_mentions(fresh.finish().refusal(2), &["policy.toml:2: "]);
}

#[test]
fn only_an_admin_raises_a_priority_and_a_second_admin_can() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    let user = cluster.user("analyst");
    assert_mentions(user.run("--priority 1 true").finish().refusal(125), &["only an admin"]);
    let [low, usual] =
        ["-1", "0"].map(|it| user.detach(&format!("--queue-timeout 1h --priority {it}"), "true"));
    assert!(user.status(&low)["queue_position"] == 2 && user.status(&usual)["queue_position"] == 1);
    assert_mentions(
        user.mpictl(&format!("priority {low} 1")).finish().refusal(1),
        &["only an admin"],
    );
    assert_eq!(user.mpictl("token create --admin --user analyst").finish().code, 1);

    let deputy = sandbox.client().with_profile(sandbox.path("deputy.toml"));
    let login = deputy
        .mpictl("login --token-file -")
        .input(cluster.token("--admin --user deputy"))
        .finish();
    assert_mentions(&login.stderr, &["logged in as admin deputy"]);
    deputy.mpictl(&format!("priority {low} 1")).succeed();
    assert_eq!(user.status(&low)["queue_position"], 1);
    assert_mentions(&deputy.mpictl("token list").succeed(), &["admin deputy", "user analyst"]);
}

#[test]
fn usage_counts_live_jobs_and_outlasts_a_crash_and_the_jobs_own_records() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--keep-jobs 1s");
    let (admin, nobody) = (bed.user(), bed.cluster.user("nobody"));
    let spin = "i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done";
    assert_eq!(admin.run("-n 2 --mem-per-rank 1G").sh(spin).finish().code, 0);
    let held = nobody.detach("--wdir /", HOLD);
    nobody.wait_for_state(&held, "RUNNING");
    wait_until("the first job to expire", || admin.json("status").as_array().unwrap().len() == 1);
    let before = admin.json("usage")[1].clone();
    bed.cluster.stop_coordinator(Signal::SIGKILL);
    bed.cluster.start_coordinator();

    let usage = admin.json("usage");
    let figure = |key: &str| usage[1][key].as_f64().unwrap();
    assert!(
        usage[0]["user"] == "nobody" && usage[0]["core_hours_booked"].as_f64() > Some(0.0),
        "{usage}"
    );
    assert!(usage[1] == before && before["jobs"] == 1, "{usage}");
    assert!(
        0.0 < figure("core_hours_used") && figure("core_hours_used") <= figure("core_hours_booked")
    );
    assert!((figure("memory_gib_hours_booked") / figure("core_hours_booked") - 1.0).abs() < 1e-6);
    assert!(0.0 < figure("memory_gib_hours_used") && figure("gpu_hours_booked") == 0.0, "{usage}");
    assert_eq!(admin.json("usage --since 500ms").as_array().unwrap().len(), 1);
    let csv = nobody.mpictl("usage --csv").succeed();
    assert!(csv.starts_with("user,jobs,core_hours_booked,") && csv.lines().count() == 2, "{csv}");
    admin.mpictl(&format!("kill {held}")).succeed();
}

#[test]
fn the_manuals_commands_for_a_shared_cluster_work_as_written() {
    let page = include_str!("../../docs/operations.md");
    let (_, rest) = page.split_once("## Share the cluster").unwrap();
    let (part, _) = rest.split_once("## Restart and stop").unwrap();
    let blocks = |language| -> String {
        part.split("```").filter_map(|block| block.strip_prefix(language)).collect()
    };
    let sandbox = Sandbox::new();
    sandbox.write("policy.toml", blocks("toml\n"));
    let bed = Testbed::on_loopback(&sandbox, 2, "--policy policy.toml");
    let prelude = r#"set -e; PATH=${1%/*}:$PATH USER=$(id -un); admin() { mpictl "$@"; }"#;
    sandbox.write("manual", format!("{prelude}\n{}", blocks("sh\n")));
    let shell = sandbox.command("bash manual").arg(crate::rig::binary());
    let outcome = shell.env("MPICTL_PROFILE", bed.cluster.admin_profile()).finish();
    assert_eq!((outcome.code, &*outcome.stderr), (0, "mpictl: killing 1 job\n"));
    assert_mentions(&outcome.text(), &["sweep", "\n17\n", "DRAINING", "new fan"]);
    assert_eq!(sandbox.read("usage.csv").lines().count(), 2);
    assert_eq!(bed.user().json("status --state killed")[0]["priority"], 100);
    bed.wait_for_node(2, "INITIALIZED");
}
