//! Jobs that must wait on a standing cluster, and jobs that could never run there.

use crate::rig::{Cluster, Ended, GATE, HOLD, Sandbox, assert_mentions, wait_until};

#[test]
fn jobs_wait_in_order_of_arrival_until_all_their_ranks_fit() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let first = client.detach("-n 3", GATE);
    client.wait_for_state(&first, "RUNNING");
    let large = client.detach("-n 4", "echo large >> order");
    // It would fit beside the first, but must not pass the large one.
    let mut small = client.run("-n 1").sh("echo small >> order").start();
    wait_until("the small job to say that it waits", || small.stderr().contains("waiting"));
    assert!(small.is_running());
    let pending = client.status(&large);
    assert!(pending["state"] == "PENDING" && pending["exit_code"].is_null(), "{pending}");

    sandbox.write("go", "");
    assert_eq!(small.finish().code, 0);
    assert_eq!(sandbox.read("order"), "large\n".repeat(4) + "small\n");
    assert_eq!(client.mpictl(&format!("wait {large}")).finish().code, 0);
    sandbox.assert_nothing_left();
}

#[test]
fn a_job_that_can_never_fit_is_refused_with_the_shortfall() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let client = cluster.admin();
    for (options, numbers) in [
        ("-n 9", &["9", "8"][..]),
        ("--nodes 3", &["3", "2"]),
        ("-n 5 --ppn 5", &["5"]),
        ("--mem-per-rank 7T", &["7 TiB"]),
    ] {
        let outcome = client.run(options).words("touch started").finish();
        assert_mentions(client.assert_failed(&outcome, 125, "unschedulable").message(), numbers);
    }
    assert!(!sandbox.path("started").exists());
}

#[test]
fn a_job_gives_up_after_its_queue_timeout() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let outcome = client.run("-n 7 --queue-timeout 300ms true").finish();
    assert_mentions(client.assert_failed(&outcome, 125, "unschedulable").message(), &["7", "4"]);
}

#[test]
fn a_queue_timeout_lets_a_job_wait_for_a_node_that_joins_later() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let job = client.detach("--nodes 2 --queue-timeout 10m", "true");
    assert_eq!(client.status(&job)["state"], "PENDING");
    cluster.add_agent("n2", "");
    assert_eq!(client.wait_for_state(&job, "FINISHED")["ranks"][1]["node"], "n2");
}

#[test]
fn killing_a_waiting_job_starts_nothing_and_frees_those_behind_it() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let first = client.detach("", HOLD);
    let (blocked, behind) = (client.detach("-n 4", "touch started"), client.detach("", "true"));
    client.mpictl(&format!("kill {blocked}")).succeed();
    Ended(client.wait_for_state(&blocked, "KILLED")).assert_is(143, "killed");
    client.wait_for_state(&behind, "FINISHED");
    client.mpictl(&format!("kill {first}")).succeed();
    sandbox.assert_nothing_left();
    assert!(!sandbox.path("started").exists());
}

#[test]
fn on_a_terminal_a_wait_is_drawn_in_place_and_erased() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let mut terminal = crate::rig::Terminal::open(&cluster.admin());
    terminal.press("TERM=xterm $MPICTL run --queue-timeout 10m echo started\n");
    terminal.expect("no node can take it\x1b[?7h");
    cluster.add_agent("n1", "");
    terminal.expect("\r\x1b[Kstarted\r\n");
}
