//! Heartbeats, leases and stops get past bulk data. The relay freezes just the connection that
//! carries the data, which is the slowest that a link can be.

use nix::sys::signal::Signal;

use crate::rig::{
    Client, Cluster, Direction, GATE, HOLD, Network, Process, Sandbox, StallingRelay,
};
use crate::rig::{noise, programs, skip, wait_until};

/// Silence loses a node or a client after 10 s.
const TIMEOUTS: &str = "--node-timeout 8s";

fn relayed_cluster(sandbox: &Sandbox) -> (StallingRelay, Cluster<'_>) {
    let (relay, mut cluster) = StallingRelay::with_cluster_options(sandbox, TIMEOUTS);
    cluster.add_agent("n1", "");
    cluster.add_agent("n2", "");
    (relay, cluster)
}

/// Starts two ranks that each bring 4 MB to a barrier. The job may restart, so its lease is short.
fn start_large_barrier(client: &Client<'_>) -> Process {
    let run = client.run("--nodes 2 --restarts 1").arg(programs::pmi_client());
    run.words("init fill=4000 exchange=100 say=through finalize").start()
}

/// Returns once the coordinator has lost a client that died at this moment. So anybody else who had
/// been silent since then would be lost too.
fn outlast_the_timeout(client: &Client<'_>) {
    let run = client.run("--nodes 9 --queue-timeout 10m --name clock true").start();
    let clock_is = |state: &str| {
        let jobs = client.json("status");
        jobs.as_array().unwrap().iter().any(|job| job["name"] == "clock" && job["state"] == state)
    };
    wait_until("the job to be queued", || clock_is("PENDING"));
    run.signal(Signal::SIGKILL);
    run.finish();
    wait_until("its client to be lost", || clock_is("ERROR_FINISHED"));
}

fn assert_a_stalled_barrier_loses_no_node(flow: Direction) {
    let sandbox = Sandbox::new();
    let (relay, cluster) = relayed_cluster(&sandbox);
    relay.close(flow);
    let run = start_large_barrier(&cluster.admin());
    relay.wait_for_transfer();
    outlast_the_timeout(&cluster.admin());
    assert_eq!(run.stdout(), "");
    relay.open();
    let outcome = run.finish();
    assert_eq!(
        (outcome.code, outcome.text().as_str()),
        (0, "through\nthrough\n"),
        "{}",
        outcome.stderr
    );
    assert_eq!(outcome.ended().0["attempt"], 1);
}

#[test]
fn stalled_contributions_lose_no_node() {
    assert_a_stalled_barrier_loses_no_node(Direction::ToCoordinator);
}

#[test]
fn a_stalled_result_of_a_barrier_loses_no_node() {
    assert_a_stalled_barrier_loses_no_node(Direction::FromCoordinator);
}

#[test]
fn a_kill_ends_a_job_whose_barrier_is_stalled_in_either_direction() {
    for flow in [Direction::ToCoordinator, Direction::FromCoordinator] {
        let sandbox = Sandbox::new();
        let (relay, cluster) = relayed_cluster(&sandbox);
        let admin = cluster.admin();
        relay.close(flow);
        let run = start_large_barrier(&admin);
        relay.wait_for_transfer();
        admin.mpictl("kill").arg(admin.running_job()).succeed();
        let ended = admin.assert_failed(&run.finish(), 143, "killed");
        // The nodes reported these ends themselves. The ranks of a lost node would have no code.
        assert_eq!([&ended.rank(0)["exit_code"], &ended.rank(1)["exit_code"]], [143, 143]);
        relay.open();
    }
}

#[test]
fn a_stop_that_overtakes_its_assignment_is_kept_for_it() {
    let sandbox = Sandbox::new();
    let (relay, cluster) = relayed_cluster(&sandbox);
    let admin = cluster.admin();
    let first = admin.detach("", HOLD);
    admin.wait_for_state(&first, "RUNNING");
    relay.close(Direction::FromCoordinator);
    let words = vec!["x".repeat(100_000); 13].join(" ");
    let large = [(); 2].map(|()| admin.mpictl("run --detach").sh(HOLD).words(&words).succeed());
    relay.wait_for_transfer();

    admin.mpictl("kill").arg(&first).succeed();
    let late = large[1].trim();
    let kill = admin.mpictl("kill").arg(late).start();
    wait_until("the kill to be taken in", || {
        admin.status(late)["progress"].as_str().is_some_and(|it| it.starts_with("stopping"))
    });
    relay.open();
    kill.finish().success();
    admin.mpictl("kill").arg(large[0].trim()).succeed();
    assert_eq!(admin.status(late)["state"], "KILLED");
    sandbox.assert_nothing_left();
}

#[test]
fn a_run_whose_output_or_input_is_stalled_stays_attached_and_can_interrupt_its_job() {
    for (flow, flood) in [
        (Direction::FromCoordinator, "cat /dev/urandom"),
        (Direction::ToCoordinator, "cat >/dev/null"),
    ] {
        let sandbox = Sandbox::new();
        let (relay, cluster) = relayed_cluster(&sandbox);
        let admin = cluster.admin();
        relay.close(flow);
        let script = format!("{GATE}; exec {flood}");
        let run = admin.run("").sh(&script).input(noise(8 << 20)).start();
        let job = admin.running_job();
        let rank = admin.rank_pids(&job)[0];
        wait_until("the run to have two connections", || connections(&sandbox, &run) == 2);
        sandbox.write("go", "");
        relay.wait_for_transfer();
        outlast_the_timeout(&admin);
        assert_eq!(admin.status(&job)["state"], "RUNNING");

        run.signal(Signal::SIGINT);
        wait_until("the rank to end", || nix::sys::signal::kill(rank, None).is_err());
        relay.open();
        let outcome = run.finish();
        outcome.ended().assert_is(130, "killed");
        assert!(!outcome.stderr.contains("cannot reach"), "{}", outcome.stderr);
    }
}

/// Counts a process's TCP connections.
fn connections(sandbox: &Sandbox, process: &Process) -> usize {
    let listed = sandbox.command("ss --no-header --tcp --processes state established").succeed();
    listed.matches(&format!("pid={},", process.pid())).count()
}

#[test]
fn a_large_barrier_on_a_slow_link_loses_no_node() {
    let sandbox = Sandbox::new();
    let Some(network) = Network::new(&sandbox, 2) else { return };
    let address = (network.address(0), 7000).into();
    let mut cluster = Cluster::start(network.client(0), address, "state", TIMEOUTS);
    for host in 1..=2 {
        let agent = cluster.agent(&network.client(host), &Network::name(host), &cluster.token(""));
        cluster.adopt(&Network::name(host), agent.start_resident());
    }
    let limit = "tc qdisc add dev eth0 root tbf rate 8mbit burst 32k latency 20ms";
    let limited = network.client(0).command(limit).finish();
    if limited.code != 0 {
        return skip(&format!("it needs tc and the tbf scheduler: {}", limited.stderr.trim()));
    }
    let outcome = start_large_barrier(&cluster.admin()).finish();
    assert_eq!(
        (outcome.code, outcome.text().as_str()),
        (0, "through\nthrough\n"),
        "{}",
        outcome.stderr
    );
    assert_eq!(outcome.ended().0["attempt"], 1);
}
