//! Tests transfers that are large, slow or interrupted.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::{files_in, shell};
use crate::rig::{
    Cluster, Direction, Sandbox, StallingRelay, Terminal, assert_mentions, noise, wait_until,
};

const COPY: &str = "--file data --stage-out OUT=out cp data {OUT}";

/// Starts a cluster of one agent whose traffic passes a relay, and writes the file `data`.
fn with_relay(sandbox: &Sandbox) -> (StallingRelay, Cluster<'_>) {
    let (relay, mut cluster) = StallingRelay::with_cluster(sandbox);
    cluster.add_agent("n1", "");
    sandbox.write("data", noise(6 << 20));
    (relay, cluster)
}

#[test]
fn every_leg_of_a_transfer_survives_a_reset() {
    let sandbox = Sandbox::new();
    let (relay, cluster) = with_relay(&sandbox);
    relay.close(Direction::ToCoordinator);
    let run = cluster.admin().run(COPY).start();
    for next in [Some(Direction::FromCoordinator), Some(Direction::ToCoordinator), None] {
        relay.wait_for_transfer();
        assert!(!sandbox.path("out").exists());
        relay.reset(next);
    }
    assert_eq!(run.finish().code, 0);
    assert_eq!(shell(&sandbox, "cmp data out/data; ls -A"), "data\nout\n");
    sandbox.assert_nothing_left();
}

#[test]
fn a_transfer_survives_restarts_of_the_agent_and_the_coordinator() {
    let sandbox = Sandbox::new();
    let (relay, mut cluster) = StallingRelay::with_cluster(&sandbox);
    sandbox.write("data", noise(6 << 20));
    let token = cluster.token("");
    let start = |cluster: &Cluster| {
        cluster.agent(&sandbox.client(), "n1", &token).words("--name n1").start_resident()
    };
    let mut agent = start(&cluster);
    relay.close(Direction::FromCoordinator);
    let run = cluster.admin().run("--queue-timeout 10m").words(COPY).start();
    for next in [Some(Direction::ToCoordinator), None] {
        relay.wait_for_transfer();
        agent.signal(Signal::SIGKILL);
        agent.finish();
        cluster.stop_coordinator(Signal::SIGKILL);
        relay.reset(next);
        cluster.start_coordinator();
        agent = start(&cluster);
    }
    assert_eq!(run.finish().code, 0);
    assert_eq!(shell(&sandbox, "cmp data out/data; ls -A"), "data\nout\n");
    sandbox.assert_nothing_left();
    agent.terminate();
}

#[test]
fn an_interrupted_transfer_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    let (relay, cluster) = with_relay(&sandbox);
    let admin = cluster.admin();
    for (flow, emptied) in [
        (Direction::ToCoordinator, "coordinator/files"),
        (Direction::FromCoordinator, "agents/n1/cache"),
        (Direction::ToCoordinator, "work/out"),
    ] {
        relay.close(flow);
        let run = admin.run(COPY).start();
        relay.wait_for_transfer();
        if flow == Direction::FromCoordinator {
            assert_eq!(admin.json("status")[0]["state"], "STARTING");
        }
        run.signal(Signal::SIGINT);
        let stopped =
            || admin.json("status").as_array().unwrap().iter().all(|it| it["state"] == "KILLED");
        wait_until("no job to be live", stopped);
        relay.reset(None);
        admin.assert_failed(&run.finish(), 130, "killed");
        wait_until("the half-written file to be gone", || files_in(&sandbox, emptied).is_empty());
        assert_eq!(shell(&sandbox, "ls -A"), "data\n");
    }
}

#[test]
fn a_file_that_changes_on_its_way_fails_and_a_copy_that_does_is_sent_again() {
    let sandbox = Sandbox::new();
    let (relay, cluster) = with_relay(&sandbox);
    let admin = cluster.admin();
    let run_and_damage = |flow, file| {
        relay.close(flow);
        let run = admin.run(COPY).start();
        relay.wait_for_transfer();
        let damage = format!("echo $$ | dd conv=notrunc status=none seek=12000 of=$(echo {file})");
        shell(&sandbox, &damage);
        relay.reset(None);
        run.finish()
    };
    let changed = run_and_damage(Direction::ToCoordinator, "data");
    assert_mentions(admin.assert_failed(&changed, 125, "staging").message(), &["data", "changed"]);
    assert_eq!(run_and_damage(Direction::FromCoordinator, "../coordinator/files/*/*").code, 0);
    shell(&sandbox, "cmp data out/data; cmp data ../coordinator/files/*/*");
}

#[test]
fn a_terminal_shows_how_far_files_have_got() {
    let sandbox = Sandbox::new();
    let (relay, cluster) = with_relay(&sandbox);
    let mut terminal = Terminal::open(&cluster.admin());
    relay.close(Direction::ToCoordinator);
    terminal.press(&format!("TERM=xterm $MPICTL run --stdin none {COPY}; echo ended $?\n"));
    for (text, next) in [
        ("sending files: ", Some(Direction::FromCoordinator)),
        ("staging in: ", Some(Direction::ToCoordinator)),
        ("staging out: ", None),
    ] {
        relay.wait_for_transfer();
        terminal.expect(text);
        terminal.expect(" of 6 MiB");
        relay.reset(next);
    }
    terminal.expect("\x1b[Kended 0");
}

/// Reads the number after `label` in a file of /proc/PID. Returns `None` once the process is gone.
fn proc_number(pid: Pid, file: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// Sums what those of these processes that are alive have read and written.
fn bytes_moved<'a>(pids: impl Iterator<Item = &'a Pid>) -> u64 {
    pids.flat_map(|pid| ["rchar:", "wchar:"].map(|label| proc_number(*pid, "io", label)))
        .flatten()
        .sum()
}

#[test]
fn two_gigabytes_take_little_memory_and_travel_only_once() {
    const SIZE: u64 = 2 << 30;
    /// These are the coordinator, the agent, the client, the shepherd and the stager.
    const PROCESSES: usize = 5;
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let coordinator = sandbox.mpictl_processes()[0];
    cluster.add_agent("n1", "");
    File::create(sandbox.path("large")).unwrap().write_all_at(b"end", SIZE - 3).unwrap();
    let traffic =
        || ["rchar:", "wchar:"].map(|label| proc_number(coordinator, "io", label).unwrap());
    let stage = || {
        let before = traffic();
        let mut run =
            cluster.admin().run("--file large").sh("stat -c %s large; tail -c 3 large").start();
        let mut peaks = std::collections::HashMap::new();
        while run.is_running() {
            // Wait in steps, because one wait's deadline is too short for the whole transfer. Every
            // process's I/O counts as a step, since hashing the file causes no traffic.
            let seen = bytes_moved(peaks.keys());
            wait_until("the transfer to move", || {
                let all_known = peaks.len() >= PROCESSES;
                let pids = if all_known {
                    peaks.keys().copied().collect()
                } else {
                    sandbox.mpictl_processes()
                };
                for pid in pids {
                    peaks.extend(proc_number(pid, "status", "VmHWM:").map(|kib| (pid, kib * 1024)));
                }
                !run.is_running() || bytes_moved(peaks.keys()).abs_diff(seen) > SIZE / 64
            });
        }
        assert_eq!(run.finish().text(), format!("{SIZE}\nend"));
        assert!(
            peaks.len() >= PROCESSES && peaks.values().all(|peak| *peak < 100_000_000),
            "{peaks:?}"
        );
        eprintln!("peak memory: {peaks:?}");
        [0, 1].map(|index| traffic()[index] - before[index])
    };
    assert!(stage().iter().all(|bytes| *bytes >= SIZE));
    let again = stage();
    assert!(again.iter().all(|bytes| *bytes < 1 << 20), "{again:?}");
    sandbox.assert_nothing_left();
}
