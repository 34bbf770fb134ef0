//! Tests what the daemons keep on disk: its caps and expiry, a disk that is full, and directories
//! that they must refuse.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::rig::{
    Client, Cluster, Ended, GATE, HOLD, Sandbox, SmallDisk, Testbed, assert_mentions,
    bytes_written, wait_until,
};

/// Reads the contents of every file beneath `dir`.
fn contents(dir: &Path) -> Vec<Vec<u8>> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let read = |path: &Path| fs::read(path).map_or_else(|_| contents(path), |bytes| vec![bytes]);
    paths.flat_map(|path| read(&path)).collect()
}

/// Returns what `seq LAST` prints.
fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Runs `seq` as a job and returns the job's id. Checks that the output reaches `run` whole, whatever
/// becomes of the stored copy.
#[track_caller]
fn count_to(client: &Client, last: u32) -> String {
    let outcome = client.run(&format!("seq {last}")).finish();
    assert!(outcome.success() == numbers(last), "the output differs");
    outcome.ended().0["id"].as_str().unwrap().to_owned()
}

#[test]
fn past_a_ranks_cap_the_newest_output_is_kept_and_the_rest_is_counted() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--log-cap-rank 256K");
    let (job, whole) = (count_to(&bed.user(), 300_000), numbers(300_000));
    for _ in 0..2 {
        let logs = bed.user().mpictl(&format!("logs {job}")).finish();
        let kept = logs.text();
        assert!((128 << 10..=256 << 10).contains(&kept.len()), "{} bytes", kept.len());
        assert!(whole.ends_with(&format!("\n{kept}")));
        let gone = format!("{} bytes of rank 0's stdout", whole.len() - kept.len());
        assert_mentions(&logs.stderr.replace(',', ""), &[&gone]);
        bed.cluster.stop_coordinator(SIGKILL);
        bed.cluster.start_coordinator();
    }
}

#[test]
fn past_the_total_cap_the_oldest_jobs_lose_their_output_first() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 1, "--log-cap-total 1M");
    let client = bed.user();
    let [first, _, _, last] = [70_000; 4].map(|last| count_to(&client, last));
    assert!(contents(&sandbox.root().join("state/logs")).concat().len() <= 1 << 20);
    assert!(client.mpictl(&format!("logs {last}")).succeed() == numbers(70_000));
    let emptied = client.mpictl(&format!("logs {first}")).finish();
    assert_eq!((emptied.code, emptied.stdout.len()), (0, 0));
    assert_mentions(&emptied.stderr, &["gone", "cap"]);
}

#[test]
fn an_ended_job_expires_with_its_output_and_a_live_one_does_not() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--keep-jobs 2s");
    let client = bed.user();
    let live = client.detach("", &format!("echo still here; {GATE}"));
    let ended = count_to(&client, 10);
    wait_until("the job to expire", || {
        client.mpictl(&format!("status {ended}")).finish().code == 1
    });
    let output = sandbox.root().join("state/logs").join(&ended);
    wait_until("its output to go", || !output.exists());
    // Make what a crash leaves after it has deleted the job, but not yet the job's output.
    bed.cluster.stop_coordinator(SIGKILL);
    fs::create_dir(&output).unwrap();
    bed.cluster.start_coordinator();
    wait_until("what a crash left of its output to go", || !output.exists());
    client.mpictl(&format!("logs {ended}")).finish().assert_refused(&[&ended]);
    assert_eq!(client.mpictl(&format!("logs {live}")).succeed(), "still here\n");
    client.mpictl(&format!("kill {live}")).succeed();
}

#[test]
fn an_ended_jobs_environment_is_erased_from_every_state_directory() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let client = bed.user();
    let is_stored = || {
        let files = ["state", "agents"].map(|dir| contents(&sandbox.root().join(dir))).concat();
        files.iter().any(|bytes| String::from_utf8_lossy(bytes).contains("swordfish"))
    };
    // Try a database row that fits its page, and one that overflows into many pages.
    for repeats in [1, 5000] {
        let command = client.mpictl("run --detach").env("SECRET", "swordfish".repeat(repeats));
        let job = command.sh(HOLD).succeed();
        client.wait_for_state(job.trim(), "RUNNING");
        // One look can miss it, while a checkpoint moves it from the write-ahead log into the database.
        wait_until("the environment to be stored", is_stored);
        client.mpictl(&format!("kill {job}")).succeed();
        bed.cluster.stop_coordinator(SIGKILL);
        bed.cluster.start_coordinator();
        wait_until("the environment to be erased", || !is_stored());
    }
}

#[test]
fn a_coordinator_on_a_full_disk_refuses_new_jobs_and_harms_none() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "80M") else { return };
    let address = Cluster::free_address();
    let mut cluster = Cluster::start(disk.client.clone(), address, "work/disk/state", "");
    cluster.add_agent("n1", "");
    let client = cluster.admin();
    let earlier = count_to(&client, 10);
    let to_kill = client.detach("", HOLD);
    let mut run = client.run("").sh(&format!("echo ready; {GATE}; seq 100000")).start();
    run.wait_for_output("ready", 1);
    client.wait_for_state(&to_kill, "RUNNING");

    // The database may have room left in its files, and gives some back when it is quiet.
    let mut accepted = Vec::new();
    wait_until("a job to be refused", || {
        disk.fill();
        let outcome = client.mpictl("run --detach true").finish();
        match outcome.code {
            0 => accepted.push(outcome.text()),
            _ => assert_mentions(outcome.refusal(125), &["coordinator", "disk is full"]),
        }
        outcome.code != 0
    });
    disk.fill();
    sandbox.write("go", "");
    let outcome = run.finish();
    assert!(outcome.success() == format!("ready\n{}", numbers(100_000)));
    let unlogged = outcome.ended().0["id"].as_str().unwrap().to_owned();
    client.mpictl(&format!("kill {to_kill}")).succeed();
    assert_eq!(client.mpictl(&format!("logs {earlier}")).succeed(), numbers(10));
    assert_mentions(
        &client.mpictl(&format!("logs {unlogged}")).finish().stderr,
        &["disk was full"],
    );

    disk.free();
    count_to(&client, 10);
    accepted.iter().for_each(|job| drop(client.mpictl(&format!("wait {job}")).succeed()));
    sandbox.assert_nothing_left();
    cluster.stop_coordinator(SIGKILL);
    cluster.start_coordinator();
    Ended(client.status(&to_kill)).assert_is(143, "killed");
    assert_eq!(client.status(&unlogged)["state"], "FINISHED");
    assert_eq!(client.json("status").as_array().unwrap().len(), 4 + accepted.len());
}

#[test]
fn ends_and_drains_that_were_shown_on_a_full_disk_hold_after_a_restart() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "4M") else { return };
    let address = Cluster::free_address();
    let mut cluster = Cluster::start(disk.client.clone(), address, "work/disk/state", "");
    cluster.add_agent("n1", "");
    let client = cluster.admin();
    let jobs = [GATE, &format!("{GATE}; exit 7"), HOLD].map(|script| client.detach("", script));
    jobs.iter().for_each(|job| drop(client.wait_for_state(job, "RUNNING")));
    let queued = client.detach("-n 4", "touch ran");
    wait_until("a job to be refused", || {
        disk.fill();
        client.mpictl("run --detach true").finish().code != 0
    });
    for command in [&format!("kill {queued}"), "node drain n1", &format!("kill {}", jobs[2])] {
        disk.fill();
        client.mpictl(command).succeed();
    }
    disk.fill();
    sandbox.write("go", "");
    let codes = || jobs.each_ref().map(|job| client.mpictl(&format!("wait {job}")).finish().code);
    assert_eq!(codes(), [0, 7, 143]);
    cluster.stop_coordinator(SIGKILL);
    disk.free();
    cluster.start_coordinator();
    assert_eq!(codes(), [0, 7, 143]);
    Ended(client.status(&queued)).assert_is(143, "killed");
    wait_until("n1 to be draining", || client.json("nodes")[0]["state"] == "DRAINING");
    assert!(!sandbox.path("ran").exists());
    sandbox.assert_nothing_left();
}

#[test]
fn logs_leave_the_database_room_on_a_small_disk() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "66M") else { return };
    let address = Cluster::free_address();
    let mut cluster = Cluster::start(disk.client.clone(), address, "work/disk/state", "");
    cluster.add_agent("n1", "");
    let client = cluster.admin();
    let flood = client.detach("-n 2", "head -c 40M /dev/zero");
    client.mpictl(&format!("wait {flood}")).succeed();
    assert_mentions(&client.mpictl(&format!("logs {flood}")).finish().stderr, &["gone"]);
    count_to(&client, 10);
}

#[test]
fn a_gap_in_a_running_jobs_output_is_still_reported_after_a_restart() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "8M") else { return };
    let address = Cluster::free_address();
    let mut cluster = Cluster::start(disk.client.clone(), address, "work/disk/state", "");
    cluster.add_agent("n1", "");
    let client = cluster.admin();
    let job = client.detach("", &format!("echo dropped; {GATE}"));
    let reports_gap = || client.mpictl(&format!("logs {job}")).finish().stderr.contains("8 bytes");
    wait_until("the gap to be reported", reports_gap);
    cluster.stop_coordinator(SIGKILL);
    cluster.start_coordinator();
    sandbox.write("go", "");
    client.mpictl(&format!("wait {job}")).succeed();
    assert!(reports_gap());
}

#[test]
fn a_full_log_directory_is_reported_once_and_the_job_carries_on() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "256K") else { return };
    let outcome = disk.client.run("--log-dir disk/logs seq 200000").finish();
    assert!(outcome.code == 0 && outcome.text() == numbers(200_000), "{}", outcome.stderr);
    assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.stderr);
    assert_mentions(&outcome.stderr, &["disk/logs", "No space left"]);
    let kept = disk.client.command("").sh("cat disk/logs/*/1/0.0.stdout").succeed();
    assert!(!kept.is_empty() && outcome.text().starts_with(&kept));
}

#[test]
fn an_agent_on_a_full_disk_fails_only_the_jobs_that_it_cannot_record() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "1M") else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&disk.client, "../work/disk/agent", &cluster.token(""));
    cluster.adopt("n1", agent.words("--name n1").start_resident());
    let client = cluster.admin();
    let mut run = client.run("").sh(&format!("echo ready; {GATE}; echo unharmed")).start();
    run.wait_for_output("ready", 1);
    disk.fill();
    let refused = client.run("true").finish();
    refused.ended().assert_is(125, "internal");
    assert_mentions(refused.refusal(125), &["node n1", "state directory", "No space left"]);
    wait_until("n1 to drain itself", || client.json("nodes")[0]["state"] == "DRAINING");
    sandbox.write("go", "");
    assert_eq!(run.finish().success(), "ready\nunharmed\n");
    disk.free();
    wait_until("n1 to take jobs", || client.json("nodes")[0]["state"] == "INITIALIZED");
    count_to(&client, 10);
    sandbox.assert_nothing_left();
}

#[test]
fn a_state_directory_that_is_in_use_newer_or_another_roles_is_refused() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let (state, agent) = (sandbox.root().join("state"), bed.cluster.agent_dir("n1"));
    let coordinator = &*format!("coordinator --listen {}", Cluster::free_address());
    let refuses = |role: &str, dir: &Path, why: &str| {
        let outcome = sandbox.client().mpictl(role).arg("--state-dir").arg(dir).finish();
        outcome.assert_refused(&[dir.to_str().unwrap(), why]);
    };
    refuses(coordinator, &state, "another process is using it");
    refuses("agent", &agent, "another process is using it");
    count_to(&bed.user(), 10);

    bed.stop_agent(1, SIGTERM);
    bed.cluster.stop_coordinator(SIGTERM);
    refuses(coordinator, &agent, "state of an mpictl agent");
    refuses("agent", &state, "state of an mpictl coordinator");
    for (role, dir) in [(coordinator, &state), ("agent", &agent)] {
        let file = dir.join("layout.toml");
        let ours = fs::read_to_string(&file).unwrap();
        let layout = ours.replace("version = ", "version = 99");
        fs::write(&file, &layout).unwrap();
        refuses(role, dir, "a newer mpictl wrote it");
        assert_eq!(fs::read_to_string(&file).unwrap(), layout);
        fs::write(&file, ours).unwrap();
    }
    bed.cluster.start_coordinator();
    bed.start_agent(1);
    bed.wait_for_node(1, "INITIALIZED");
    count_to(&bed.user(), 10);
}

#[test]
fn a_state_directory_that_has_lost_a_database_is_refused_until_that_is_accepted() {
    let name = "state.db";
    for truncated in [false, true] {
        let sandbox = Sandbox::new();
        let mut cluster = Cluster::with_agents(&sandbox, 0);
        cluster.stop_coordinator(SIGKILL);
        let state = sandbox.root().join("coordinator");
        fs::remove_file(state.join(name)).unwrap();
        if truncated {
            fs::write(state.join(name), "").unwrap();
        }
        let start = sandbox.client().mpictl(&format!("coordinator --listen {}", cluster.address));
        let outcome = start.arg("--state-dir").arg(&state).finish();
        outcome.assert_refused(&[name, "missing or empty", "--accept-lost-state"]);
        cluster.set_options("--accept-lost-state");
        cluster.start_coordinator();
    }
}

#[test]
fn a_state_directory_that_has_lost_its_key_is_refused() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.stop_coordinator(SIGKILL);
    let state = sandbox.root().join("coordinator");
    fs::remove_file(state.join("ca.key")).unwrap();
    let start = sandbox.client().mpictl(&format!("coordinator --listen {}", cluster.address));
    start.arg("--state-dir").arg(&state).finish().assert_refused(&["ca.key", "is missing"]);
}

#[test]
fn published_names_cost_the_disk_their_own_size_and_outlive_the_coordinator() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let script = format!(
        r#"ask() {{ echo "cmd=$1" >&$PMI_FD; read -r reply <&$PMI_FD; }}
           ask 'init pmi_version=1 pmi_subversion=1'
           for i in $(seq $1); do printf -v port %0200d $i; ask "publish_name service=s$i port=$port"; done
           ask 'unpublish_name service=s2'; echo ready; {GATE}
           for i in 1 2 $1; do ask "lookup_name service=s$i"; echo "$reply" | grep -c 00$i; done
           ask finalize"#
    );
    sandbox.write("rank", script);
    let [few, many] = [60, 600].map(|names| {
        let coordinator = bed.processes("coordinator")[0];
        let before = bytes_written(coordinator);
        let mut run = bed.user().run(&format!("bash rank {names}")).start();
        run.wait_for_output("ready", 1);
        let written = bytes_written(coordinator) - before;
        bed.cluster.stop_coordinator(SIGKILL);
        bed.cluster.start_coordinator();
        sandbox.write("go", "");
        assert_eq!(run.finish().text(), "ready\n1\n0\n1\n");
        fs::remove_file(sandbox.path("go")).unwrap();
        written
    });
    assert!(many < 20 * few, "{few} and {many} bytes");
}
