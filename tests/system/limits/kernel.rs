//! The kernel enforces each limit. These run on the host's cgroups, and again on cgroup v2 through
//! scripts/test-cgroup2.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{
    HOG, MIB, assert_out_of_memory, assert_usage_is_shown, assert_went_well, hold_memory,
    spawn_hog, unprivileged,
};
use crate::rig::{
    Cluster, GATE, HOLD, Process, Sandbox, TestCgroup, assert_mentions, skip, wait_until,
};

const LIMITS: &str = "--mem-per-rank 64M --cpus-per-rank 1 --pids-per-rank 20 --require-limits";

/// Starts n1, or starts it again, and waits until it is in service.
fn start_agent(cluster: &Cluster, cgroup: &TestCgroup) -> Process {
    let agent = cluster.agent(&cgroup.client(), "n1", &cluster.token(""));
    let agent = agent.words("--name n1").start_resident();
    wait_until("the node to be in service", || {
        let node = &cluster.admin().json("nodes")[0];
        node["state"] == "INITIALIZED" && node["enforcement"] == cgroup.enforcement()
    });
    agent
}

fn parent_of(pid: Pid) -> Pid {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
    Pid::from_raw(parent.trim().parse().unwrap())
}

#[test]
fn a_rank_is_killed_at_its_memory_limit_and_cannot_swap() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let client = cgroup.client();
    let script = format!("[ $MPICTL_RANK = 1 ] || exec sleep 600; exec {HOG}");
    let outcome = client.run("-n 2 --mem-per-rank 64M --require-limits").sh(&script).finish();
    let ended = assert_out_of_memory(&client, &outcome, 1);
    assert!(ended.rank(1)["peak_memory_bytes"].as_u64().unwrap() <= 65 * MIB, "{:#}", ended.0);
    assert_eq!(ended.0["nodes"][0]["enforcement"], cgroup.enforcement());
    assert!(cgroup.contents().is_empty());
}

#[test]
fn a_child_that_runs_out_of_memory_fails_a_rank_that_lives_on_or_exits_well() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    for afterwards in ["exit 0", "trap '' TERM; exec sleep 600"] {
        let run = cgroup.client().run("--mem-per-rank 64M --grace 10m");
        assert_out_of_memory(
            &cgroup.client(),
            &run.sh(&format!("{HOG}; {afterwards}")).finish(),
            0,
        );
    }
    let killed = cgroup.client().run("--mem-per-rank 64M").sh("kill -KILL $$").finish();
    cgroup.client().assert_failed(&killed, 137, "rank_signal");
}

#[test]
fn each_rank_has_a_limit_of_its_own_and_the_shepherd_has_none() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let script = format!("{} & {GATE}", hold_memory(40));
    let mut run = cgroup.client().run("-n 2").words(LIMITS).sh(&script).start();
    run.wait_for_output("ready", 2);
    let ranks = sandbox.client().rank_pids(&sandbox.client().running_job());
    for controller in ["memory", "cpu", "pids"] {
        let [first, second, shepherd] =
            [ranks[0], ranks[1], parent_of(ranks[0])].map(|pid| cgroup.group_of(pid, controller));
        assert!(first.ends_with("rank-0") && second.ends_with("rank-1"), "{first:?} {second:?}");
        assert!(
            cgroup.contents().contains(&first) && !shepherd.starts_with(first.parent().unwrap())
        );
    }
    sandbox.write("go", "");
    assert_went_well(&run.finish());
    cgroup.assert_no_job_left();
}

#[test]
fn a_rank_is_throttled_at_its_cpu_quota() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return skip("it needs two CPUs");
    }
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    // To be throttled, a rank must first get more than one CPU on a busy machine.
    cgroup.raise_cpu_weight();
    let script = format!("for n in 1 2 3 4; do while :; do :; done & done; echo $$; {GATE}");
    let mut run = cgroup.client().run("--cpus-per-rank 1").sh(&script).start();
    run.wait_for_output("\n", 1);
    let group = cgroup.group_of(run.stdout().trim(), "cpu");
    let (file, one) =
        if cgroup.unified { ("cpu.max", "100000 100000") } else { ("cpu.cfs_quota_us", "100000") };
    assert_eq!(fs::read_to_string(group.join(file)).unwrap().trim(), one);
    wait_until("the kernel to throttle the rank", || {
        let stat = fs::read_to_string(group.join("cpu.stat")).unwrap();
        stat.lines().any(|line| line.strip_prefix("nr_throttled ").is_some_and(|n| n != "0"))
    });
    sandbox.write("go", "");
    assert_went_well(&run.finish());
}

#[test]
fn a_rank_cannot_fork_past_its_pids_limit() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let script = "for n in 2 3 4 5 6 7 8; do sleep 600 & echo $n; done";
    let outcome = cgroup.client().run("--pids-per-rank 5 dash -c").arg(script).finish();
    assert_eq!(outcome.text(), "2\n3\n4\n5\n");
    assert_mentions(&outcome.stderr, &["fork"]);
    sandbox.assert_nothing_left();
    cgroup.assert_no_job_left();
}

#[test]
fn usage_is_shown_live_and_afterwards_under_cgroups() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    assert_usage_is_shown(
        &cgroup.client(),
        &sandbox.client(),
        "--mem-per-rank 128M --require-limits",
    );
}

#[test]
fn a_user_with_a_delegated_cgroup_needs_no_root_and_spawned_ranks_are_held_too() {
    let sandbox = Sandbox::new();
    let Some((cgroup, _)) = TestCgroup::new(&sandbox).zip(unprivileged(&sandbox)) else { return };
    cgroup.delegate("nobody");
    let client = cgroup.client().becoming("nobody");
    let outcome = client.run(LIMITS).sh(&spawn_hog()).finish();
    assert_mentions(client.assert_failed(&outcome, 137, "oom").message(), &["rank 1.0 "]);
    cgroup.assert_no_job_left();
}

#[test]
fn a_v2_group_with_other_processes_is_left_alone() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let mut neighbour = cgroup.client().command("").sh(HOLD).start_resident();
    neighbour.wait_for_output("ready", 1);
    let before = cgroup.group_of(neighbour.pid(), "memory");
    let outcome = cgroup.client().run("--mem-per-rank 64M").words(HOG).finish();
    let ended = assert_out_of_memory(&cgroup.client(), &outcome, 0);
    let expected = if cgroup.unified { "polling" } else { "cgroup-v1" };
    assert_eq!(ended.0["nodes"][0]["enforcement"], expected);
    assert!(cgroup.contents().is_empty() && cgroup.group_of(neighbour.pid(), "memory") == before);
}

#[test]
fn the_next_start_sweeps_up_after_a_crash() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let script = format!("env -i setsid sleep 600 & echo $PPID; {HOLD}");
    let mut run = cgroup.client().run(LIMITS).sh(&script).start();
    run.wait_for_output("ready", 1);
    let shepherd = Pid::from_raw(run.stdout().lines().next().unwrap().parse().unwrap());
    // Both are stopped first, so that neither can clear up after the other.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        [shepherd, run.pid()].iter().for_each(|pid| kill(*pid, signal).unwrap());
    }
    run.finish();
    let left = cgroup.contents().into_iter().find(|group| group.ends_with("rank-0")).unwrap();

    let next = cgroup.client().run("").sh(GATE).start();
    cgroup.assert_no_job_left();
    assert!(!left.exists());
    sandbox.write("go", "");
    assert_went_well(&next.finish());
    sandbox.assert_no_process_left();
}

#[test]
fn a_shepherd_that_outlives_its_run_leaves_nothing() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let mut run = cgroup.client().run(LIMITS).sh(&format!("setsid sleep 600 & {HOLD}")).start();
    run.wait_for_output("ready", 1);
    run.signal(Signal::SIGKILL);
    run.finish();
    sandbox.assert_no_process_left();
    cgroup.assert_no_job_left();
}

#[test]
fn the_jobs_user_can_neither_raise_nor_leave_its_limits() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let cluster = Cluster::with_agents(&sandbox, 0);
    let agent = start_agent(&cluster, &cgroup);
    let nobody = cluster.user("nobody");
    let mut run = nobody.run(LIMITS).sh(&format!("echo $$; {GATE}; exec {HOG}")).start();
    run.wait_for_output("\n", 1);
    for controller in ["memory", "cpu", "pids"] {
        let group = cgroup.group_of(run.stdout().trim(), controller);
        let find = sandbox.command("setpriv --reuid=nobody --regid=65534 --clear-groups find");
        // Anyone may ask a v1 group for notifications.
        let writable =
            find.arg(group.join("../..")).words("-writable ! -name cgroup.event_control");
        assert_eq!(writable.succeed(), "");
    }
    sandbox.write("go", "");
    assert_out_of_memory(&nobody, &run.finish(), 0);

    let outcome = nobody.run("--mem-per-rank 64M").sh(&spawn_hog()).finish();
    assert_mentions(nobody.assert_failed(&outcome, 137, "oom").message(), &["rank 1.0 "]);
    cgroup.assert_no_job_left();
    agent.terminate();
    assert!(cgroup.contents().is_empty());
}

#[test]
fn a_restarted_agent_keeps_a_jobs_cgroup_and_kills_by_it() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let cluster = Cluster::with_agents(&sandbox, 0);
    let agent = start_agent(&cluster, &cgroup);
    let admin = cluster.admin();
    let job = admin.detach("", &format!("(env -i setsid sleep 600 &); touch up; {HOLD}"));
    let rank = admin.rank_pids(&job)[0];
    wait_until("the daemon to start", || sandbox.path("up").exists());
    agent.signal(Signal::SIGKILL);
    agent.finish();
    let agent = start_agent(&cluster, &cgroup);
    assert_went_well(&admin.run(LIMITS).arg("true").finish());
    assert!(cgroup.contents().contains(&cgroup.group_of(rank, "pids")));

    // The daemon now has no parent, session or variable that ties it to the job.
    kill(parent_of(rank), Signal::SIGKILL).unwrap();
    admin.wait_for_state(&job, "ERROR_FINISHED");
    sandbox.assert_nothing_left();
    cgroup.assert_no_job_left();
    agent.terminate();
}
