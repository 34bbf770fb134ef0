//! Limits and usage figures. The tests here need no cgroup; `kernel` holds the ones that do.

mod kernel;

use crate::rig::{
    Client, Cluster, Ended, GATE, HOLD, Outcome, Sandbox, assert_mentions, root, wait_for,
};

const MIB: u64 = 1 << 20;
/// A command that touches 200 MiB again and again.
const HOG: &str = "dd if=/dev/zero of=/dev/null bs=200M";

/// Returns a pipeline that holds this much memory until it is stopped, and says `ready` once it does.
fn hold_memory(mib: u64) -> String {
    format!(
        "dd if=/dev/zero bs={mib}M count=1 iflag=fullblock status=none | \
         {{ head -c 1 >/dev/null; echo ready; exec sleep 600; }}"
    )
}

/// Returns a script that spawns a world of one which runs [`HOG`], and then waits.
fn spawn_hog() -> String {
    format!("{}; exec sleep 600", spawn(HOG))
}

/// Returns a script that asks, over PMI, for a world of one which runs `command`.
fn spawn(command: &str) -> String {
    let words: Vec<_> = command.split(' ').collect();
    let (program, count) = (words[0], words.len() - 1);
    let arguments = words[1..].iter().zip(1..).map(|(word, n)| format!("arg{n}={word}\n"));
    format!(
        "echo 'cmd=init pmi_version=1 pmi_subversion=1' >&$PMI_FD; read reply <&$PMI_FD
         echo 'mcmd=spawn\nnprocs=1\nexecname={program}\ntotspawns=1\nspawnssofar=1\n{}argcnt={count}\n\
         preput_num=0\ninfo_num=0\nendcmd' >&$PMI_FD",
        arguments.collect::<String>()
    )
}

/// Checks that a job succeeded. Lines of progress are allowed, because a job can start slowly in an
/// emulated machine.
#[track_caller]
fn assert_went_well(outcome: &Outcome) {
    let only_progress = outcome.stderr.lines().all(|line| line.starts_with("mpictl: job "));
    assert!(outcome.code == 0 && only_progress, "{}: {}", outcome.code, outcome.stderr);
}

/// Checks that `rank` ran out of memory, in a job with `--mem-per-rank 64M`.
#[track_caller]
fn assert_out_of_memory(client: &Client, outcome: &Outcome, rank: usize) -> Ended {
    let ended = client.assert_failed(outcome, 137, "oom");
    ended.assert_blames(rank, "ran out of memory: its limit is 64 MiB and its peak was ");
    let peak = ended.rank(rank)["peak_memory_bytes"].as_u64().unwrap();
    assert!(peak >= 60 * MIB, "{:#}", ended.0);
    ended
}

/// Returns a client for a user who may make no cgroup.
fn unprivileged(sandbox: &Sandbox) -> Option<Client<'_>> {
    root()?;
    sandbox.command("chown nobody ../home ../run ../output").succeed();
    Some(sandbox.client().becoming("nobody"))
}

/// Checks the usage figures during and after a job. Rank 1's children hold memory and spin, while
/// rank 0 idles.
fn assert_usage_is_shown(runner: &Client, watcher: &Client, options: &str) {
    let busy = format!("{{ {} & while :; do :; done & }}", hold_memory(40));
    let script = format!("[ $MPICTL_RANK = 0 ] || {busy}; {GATE}");
    let run = runner.run("-n 2").words(options).sh(&script).start();
    let job = watcher.running_job();
    let used = |rank: &serde_json::Value| {
        Some((rank["cpu_ms"].as_u64()?, rank["peak_memory_bytes"].as_u64()?))
    };
    let live = wait_for("the rank's use to show", || {
        used(&watcher.status(&job)["ranks"][1]).filter(|it| it.0 >= 300 && it.1 >= 40 * MIB)
    });
    runner.sandbox.write("go", "");
    let outcome = run.finish();
    assert_went_well(&outcome);
    let [idle, last] = [0, 1].map(|rank| used(outcome.ended().rank(rank)).unwrap());
    assert!(last.0 >= live.0 && (live.1..100 * MIB).contains(&last.1), "{live:?} {last:?}");
    assert!((1..40 * MIB).contains(&idle.1), "{idle:?}");
}

#[test]
fn usage_is_shown_live_and_afterwards_without_limits() {
    let sandbox = Sandbox::new();
    assert_usage_is_shown(&sandbox.client(), &sandbox.client(), "");
}

#[test]
fn a_small_ranks_last_peak_is_its_own_and_not_its_shepherds() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    sandbox.command("mkfifo pipe").succeed();
    let run = client.run("dash -c").arg("read line <pipe").start();
    let job = client.running_job();
    let live =
        wait_for("a sample", || client.status(&job)["ranks"][0]["peak_memory_bytes"].as_u64());
    sandbox.write("pipe", "\n");
    let last = run.finish().ended().rank(0)["peak_memory_bytes"].as_u64().unwrap();
    assert!((live..live + MIB).contains(&last), "{live} {last}");
}

#[test]
fn polling_kills_a_rank_past_its_memory_limit() {
    let sandbox = Sandbox::new();
    let Some(client) = unprivileged(&sandbox) else { return };
    let script = format!("[ $MPICTL_RANK = 1 ] || exec sleep 600; trap '' TERM; exec {HOG}");
    let outcome = client.run("-n 2 --mem-per-rank 64M --grace 10m").sh(&script).finish();
    let ended = assert_out_of_memory(&client, &outcome, 1);
    assert_eq!(ended.0["nodes"][0]["enforcement"], "polling");
}

#[test]
fn polling_adds_up_a_ranks_processes_even_those_that_left_it() {
    let sandbox = Sandbox::new();
    let Some(client) = unprivileged(&sandbox) else { return };
    let part = hold_memory(25);
    let script = format!("(setsid sh -c '{part}' &); (env -i sh -c '{part}' &); {part}");
    assert_out_of_memory(&client, &client.run("--mem-per-rank 64M").sh(&script).finish(), 0);
}

#[test]
fn polling_counts_once_the_pages_that_forks_share() {
    let sandbox = Sandbox::new();
    let Some(client) = unprivileged(&sandbox) else { return };
    // Each subshell shares the 8 MB variable.
    let script = format!(
        "x=$(head -c 8000000 /dev/zero | tr '\\0' x)
         for n in $(seq 12); do (sleep 600; :) & done; echo ready; {GATE}"
    );
    let mut run = client.run("--mem-per-rank 64M").sh(&script).start();
    run.wait_for_output("ready", 1);
    let job = client.running_job();
    let cpu = || client.status(&job)["ranks"][0]["cpu_ms"].as_u64();
    let before = cpu();
    wait_for("another sample", || (cpu() > before).then_some(()));
    sandbox.write("go", "");
    run.finish().success();
}

#[test]
fn what_polling_cannot_enforce_is_said_once() {
    let sandbox = Sandbox::new();
    let Some(client) = unprivileged(&sandbox) else { return };
    let outcome =
        client.run("-n 4 --local-agents 2 --cpus-per-rank 1 --pids-per-rank 9 true").finish();
    assert_eq!((outcome.code, outcome.stderr.lines().count()), (0, 1), "{}", outcome.stderr);
    assert_mentions(&outcome.stderr, &["--cpus-per-rank and --pids-per-rank cannot be enforced"]);
    client.run("--mem-per-rank 64M true").succeed();
}

#[test]
fn require_limits_refuses_a_node_that_polls() {
    let sandbox = Sandbox::new();
    let Some(client) = unprivileged(&sandbox) else { return };
    let outcome = client.run("--mem-per-rank 64M --require-limits touch started").finish();
    assert_mentions(client.assert_failed(&outcome, 125, "unschedulable").message(), &["cgroups"]);
    assert!(!sandbox.path("started").exists());
}

#[test]
fn spawned_ranks_see_no_gpus_unless_the_job_has_asked_for_some() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    ["n1", "n2"].iter().for_each(|name| cluster.add_agent(name, "--gpus 2"));
    let show = "echo ${CUDA_VISIBLE_DEVICES-unset}/${ROCR_VISIBLE_DEVICES-unset}";
    sandbox.write("child", format!("{show} >$MPICTL_NODE; {HOLD}"));
    let script = format!("[ $MPICTL_RANK != 0 ] || {{ {}; }}; {HOLD}", spawn("sh child"));
    // Every second job fills n1, so its child goes where the job has no other rank.
    for (ranks, gpus, node, seen) in
        [(1, 0, "n1", "/\n"), (4, 0, "n2", "/\n"), (1, 1, "n1", "1/1\n"), (2, 1, "n2", "0/0\n")]
    {
        let run = cluster.admin().run(&format!("-n {ranks} --gpus-per-rank {gpus}"));
        let mut run = run.sh(&script).start();
        run.wait_for_output("ready", ranks + 1);
        assert_eq!(sandbox.read(node), seen);
        run.terminate();
    }
}
