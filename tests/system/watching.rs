//! Stacks, timestamps, tables on a terminal, the doctor, metrics and the daemons' logs.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::rig::{
    Cluster, GATE, HOLD, Library, Sandbox, Terminal, assert_mentions, everywhere, programs, root,
    wait_until,
};

#[test]
fn stacks_name_the_rank_that_the_others_wait_for() {
    let (Some(()), Some(program)) = (root(), Library::SystemMpich.program("stuck")) else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    std::fs::copy(program, sandbox.path("stuck")).unwrap();
    let user = cluster.user("nobody");
    let job = user.detach("-n 3 --nodes 2", "./stuck 1; exit");
    wait_until("the ranks to get stuck", || {
        user.mpictl("logs").arg(&job).succeed().matches(" of 3").count() == 3
    });
    let expected = "ranks 0,2 in MPI_Barrier; rank 1 in read\n\nranks 0,2 in main > MPI_Barrier\nrank 1 in main > load > read\n";
    wait_until("the stacks to show it", || user.mpictl("stacks").arg(&job).succeed() == expected);
    assert_eq!(user.status(&job)["state"], "RUNNING");
    user.mpictl("kill").arg(&job).succeed();
    assert_mentions(user.mpictl("stacks").arg(&job).finish().refusal(1), &["KILLED"]);
    sandbox.assert_nothing_left();
}

#[test]
fn gdb_takes_the_stacks_where_there_is_no_eu_stack() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let hide = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        "mount --bind /dev/null /usr/bin/eu-stack && exec \"$@\"",
        "-",
    ];
    let mut run = sandbox.client().run("").sh(HOLD).under(&hide).start();
    run.wait_for_output("ready", 1);
    let job = sandbox.client().running_job();
    wait_until("the rank to be asleep", || {
        sandbox.client().mpictl("stacks").arg(&job).succeed().contains("nanosleep")
    });
    assert_mentions(
        &sandbox.client().mpictl("doctor").under(&hide).finish().text(),
        &["uses /usr/bin/gdb"],
    );
    run.terminate();
}

everywhere! {
    fn stacks_on_timeout_come_before_the_verdict(client) {
        let outcome = client.run("-n 2 --timeout 2s --stacks-on-timeout sleep 600").finish();
        client.assert_failed(&outcome, 124, "timeout");
        assert_mentions(&outcome.stderr, &["mpictl: at the timeout: ranks 0-1 in "]);
    }
}

#[test]
fn a_range_of_ranks_is_followed_with_labels_and_times_across_restarts() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let (admin, start) = (cluster.admin(), jiff::Timestamp::now());
    let script =
        format!("echo attempt $MPICTL_ATTEMPT; [ $MPICTL_ATTEMPT = 2 ] || {{ {GATE}; exit 1; }}");
    let job = admin.detach("-n 4 --restarts 1 --restart-on any", &script);
    let logs = || admin.mpictl("logs --follow --label --timestamps --rank 1-2").arg(&job);
    let mut following = logs().start();
    following.wait_for_output("attempt 1", 2);
    cluster.stop_coordinator(Signal::SIGKILL);
    let between = jiff::Timestamp::now();
    cluster.start_coordinator();
    sandbox.write("go", "");

    let lines = following.finish().sorted_lines();
    assert_eq!(lines, logs().finish().sorted_lines());
    let mut said = Vec::new();
    for (time, rest) in lines.iter().map(|line| line.split_once(' ').unwrap()) {
        let time: jiff::Timestamp = time.parse().unwrap();
        assert!(start < time && (time <= between) == rest.ends_with('1'), "{lines:?}");
        said.push(rest);
    }
    said.sort();
    assert_eq!(said, ["[1] attempt 1", "[1] attempt 2", "[2] attempt 1", "[2] attempt 2"]);
    assert_mentions(admin.mpictl("logs --rank 2-1").arg(&job).finish().refusal(2), &["FIRST-LAST"]);
}

#[test]
fn on_a_terminal_a_table_fits_and_has_colour() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 0);
    cluster.admin().detach(&format!("--queue-timeout 10m --name {}", "x".repeat(55)), "true");
    assert!(!cluster.admin().mpictl("status").env("TERM", "xterm").succeed().contains('\x1b'));
    let mut terminal = Terminal::open(&cluster.admin());
    terminal.press("stty cols 70; export TERM=xterm; $MPICTL status\n");
    terminal.expect("\x1b[33mPENDING\x1b[0m");
    terminal.press("NO_COLOR=1 $MPICTL status\n");
    // With the job's id, that makes 70 columns.
    let user = sandbox.command("id -un").succeed().trim().to_owned();
    terminal.expect(&format!(
        "PENDING  -     1      -     {}…\r\n",
        "x".repeat(25 - user.len().max(4))
    ));
}

#[test]
fn the_doctor_finds_what_is_wrong_and_gives_the_remedy() {
    let Some(program) = programs::mpich() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    let healthy = admin.mpictl("doctor").arg(program).succeed();
    assert_mentions(
        &healthy,
        &[
            "ok    certificate",
            "ok    coordinator",
            "ok    clock",
            "1 node in service",
            "libmpich",
            "wired up by PMI\n",
        ],
    );

    cluster.stop_coordinator(Signal::SIGTERM);
    let sick = admin
        .mpictl("doctor ./absent")
        .env("HADOOP_HOME", "/nowhere")
        .under(&["prlimit", "--nofile=256"])
        .finish();
    assert_eq!(sick.code, 1);
    assert_mentions(
        &sick.text(),
        &[
            "FAIL  coordinator",
            "is it running?",
            "warn  descriptors",
            "LimitNOFILE",
            "no ./absent",
            "FAIL  Hadoop",
            "set HADOOP_HOME",
        ],
    );
}

#[test]
fn a_job_shows_in_the_metrics_and_adds_two_lines_of_json_to_the_log() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::start(
        sandbox.client(),
        Cluster::free_address(),
        "state",
        "--metrics 0 --log-format json",
    );
    cluster.add_agent("n1", "");
    let log = || {
        cluster
            .log()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>()
    };
    let before = log();
    assert_eq!(cluster.admin().run("false").finish().code, 1);
    let added = log().split_off(before.len());
    assert_eq!(
        added.iter().map(|line| &line["message"]).collect::<Vec<_>>(),
        ["job placed", "job ended"]
    );

    let url = before.iter().find_map(|line| line["url"].as_str()).unwrap();
    let metrics = sandbox.command("curl --silent --fail").arg(url).succeed();
    assert_mentions(
        &metrics,
        &[
            "mpictl_nodes{state=\"INITIALIZED\"} 1\n",
            "mpictl_cores_free 4",
            "mpictl_jobs_ended_total{reason=\"rank_exit\"} 1\n",
            "mpictl_job_wait_seconds_count 1\n",
        ],
    );
    assert_mentions(cluster.admin().mpictl("web").finish().refusal(1), &["--web"]);
}

#[test]
fn a_watch_outlasts_a_restart_of_the_coordinator() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let admin = cluster.admin();
    let job = admin.detach("--queue-timeout 10m --name \u{9b}2J", "true");
    assert!(admin.mpictl("status --json").succeed().contains(r"\u009b2J"));
    let mut one = admin.mpictl("status --watch").arg(&job).start();
    let mut all = admin.mpictl("status --watch").start();
    one.wait_for_output("PENDING", 1);
    all.wait_for_output("PENDING", 1);
    cluster.stop_coordinator(nix::sys::signal::Signal::SIGKILL);
    all.wait_for_output("mpictl: ", 1);
    cluster.start_coordinator();
    admin.mpictl("kill").arg(&job).succeed();
    all.wait_for_output("KILLED", 1);
    assert_mentions(&one.finish().success(), &["KILLED"]);
    all.terminate();
}
