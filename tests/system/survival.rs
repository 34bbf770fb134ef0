//! Jobs under reset connections, silent links, and the death of each of mpictl's own processes in the middle of a job.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::kill;

use crate::rig::busy_job::BusyJob;
use crate::rig::programs::pmi_client;
use crate::rig::{
    Client, Ended, GATE, HOLD, Process, Sandbox, Terminal, Testbed, assert_mentions, is_stopped,
    wait_until,
};

/// A node timeout for tests that wait for it to pass. Other tests keep one that a loaded machine cannot reach.
pub const SHORT_TIMEOUT: &str = "--node-timeout 5s";

/// A script like `HOLD`, which first starts a child that leaves the rank's session.
pub const HOLD_WITH_DAEMON: &str = "setsid -f sleep 600; echo ready; exec sleep 600";

/// Starts a job on two nodes that runs until it is stopped. Returns its `run` and its id.
fn start_endless_job(client: &Client, options: &str) -> (Process, String) {
    let mut run = client.run("--nodes 2").words(options).sh(HOLD_WITH_DAEMON).start();
    run.wait_for_output("ready", 2);
    (run, client.running_job())
}

/// Checks that n1 and n2 can run a new job, and that nothing is left afterwards.
pub fn assert_usable(bed: &Testbed) {
    bed.wait_for_node(2, "INITIALIZED");
    let nodes = bed.user().run("--nodes 2 printenv MPICTL_NODE").finish();
    assert_eq!((nodes.code, nodes.text().len()), (0, "n1\nn2\n".len()), "{}", nodes.stderr);
    bed.assert_clean();
}

#[test]
fn resets_of_any_link_lose_and_repeat_nothing() {
    let sandbox = Sandbox::new();
    let Some(bed) = Testbed::in_namespaces(&sandbox, 2, "") else { return };
    let mut busy = BusyJob::start(bed.user());
    for host in [1, 2, bed.client_host, 0].repeat(3) {
        assert!(bed.reset(host) > 0, "`ss --kill` needs CONFIG_INET_DIAG_DESTROY");
        busy.wait_for_progress();
    }
    busy.finish();
    bed.assert_clean();
}

#[test]
fn a_silence_shorter_than_the_node_timeout_loses_and_repeats_nothing() {
    let sandbox = Sandbox::new();
    let Some(bed) = Testbed::in_namespaces(&sandbox, 2, "--node-timeout 20s") else { return };
    let mut busy = BusyJob::start(bed.user());
    bed.cut(1);
    bed.cut(bed.client_host);
    bed.wait_for_node(1, "SUSPECT");
    bed.reconnect(1);
    bed.reconnect(bed.client_host);
    busy.wait_for_progress();
    busy.finish();
    bed.assert_clean();
}

#[test]
fn a_job_and_its_clients_carry_on_through_coordinator_restarts() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "");
    let mut busy = BusyJob::start(bed.user());
    for signal in [SIGKILL, SIGTERM, SIGKILL] {
        bed.cluster.stop_coordinator(signal);
        bed.cluster.start_coordinator();
        busy.wait_for_progress();
    }
    busy.finish();
    bed.assert_clean();
}

/// This is what happens when the coordinator's machine loses power: no peer is told that its connection has closed.
#[test]
fn clients_find_a_coordinator_that_restarted_without_closing_their_connections() {
    let sandbox = Sandbox::new();
    let Some(mut bed) = Testbed::in_namespaces(&sandbox, 2, "") else { return };
    let mut busy = BusyJob::start(bed.user());
    bed.cut(0);
    bed.signal_coordinator(SIGSTOP);
    bed.reset(0);
    bed.cluster.stop_coordinator(SIGKILL);
    bed.cluster.start_coordinator();
    bed.reconnect(0);
    busy.wait_for_progress();
    busy.finish();
    bed.assert_clean();
}

#[test]
fn a_barrier_and_the_queue_outlive_a_coordinator() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "");
    let client = bed.user();
    let steps = "init 7:await=go exchange=100 say=through finalize";
    let run = client.run("-n 8").arg(pmi_client()).words(steps).start();
    let job = client.running_job();
    wait_until("all but one rank to be in the barrier", || {
        let status = client.status(&job);
        status["ranks"].as_array().unwrap().iter().filter(|it| it["barriers"] == 1).count() == 7
    });
    let queued = [1, 2, 3].map(|number| {
        client.detach("-n 8", &format!("[ $MPICTL_RANK != 0 ] || echo {number} >>order"))
    });
    bed.cluster.stop_coordinator(SIGKILL);
    bed.cluster.start_coordinator();
    queued.iter().for_each(|job| assert_eq!(client.status(job)["state"], "PENDING"));
    sandbox.write("go", "");
    let outcome = run.finish();
    assert_eq!((outcome.code, outcome.text()), (0, "through\n".repeat(8)), "{}", outcome.stderr);
    queued.iter().for_each(|job| drop(client.mpictl(&format!("wait {job}")).succeed()));
    assert_eq!(sandbox.read("order"), "1\n2\n3\n");
    bed.assert_clean();
}

#[test]
fn what_ranks_did_while_no_coordinator_ran_is_learnt_afterwards() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, SHORT_TIMEOUT);
    let client = bed.user();
    // The sleep is the outage: longer than the node timeout, and shorter than the orphan timeout.
    let script = format!("{GATE}; sleep 8; echo last words; touch done; exit 7");
    let run = client.run("").sh(&script).start();
    client.running_job();
    bed.cluster.stop_coordinator(SIGKILL);
    sandbox.write("go", "");
    wait_until("the rank to finish", || sandbox.path("done").exists());
    bed.cluster.start_coordinator();
    let outcome = run.finish();
    client.assert_failed(&outcome, 7, "rank_exit");
    assert_eq!(outcome.text(), "last words\n");
}

#[test]
fn ranks_and_run_give_up_at_the_orphan_timeout() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "--node-timeout 5s --orphan-timeout 7s");
    let (run, job) = start_endless_job(&bed.user(), "");
    bed.cluster.stop_coordinator(SIGKILL);
    let outcome = run.finish();
    assert_eq!(outcome.code, 125);
    assert_mentions(&outcome.stderr, &[&bed.cluster.address.to_string()]);
    sandbox.assert_nothing_left();
    bed.cluster.start_coordinator();
    let ended = Ended(bed.user().wait_for_state(&job, "ERROR_FINISHED"));
    ended.assert_is(125, "node_lost");
    assert_mentions(ended.message(), &["could not reach the coordinator"]);
    assert_usable(&bed);
}

#[test]
fn a_frozen_coordinator_blames_no_node_for_its_own_silence() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, SHORT_TIMEOUT);
    let mut busy = BusyJob::start(bed.user());
    bed.signal_coordinator(SIGSTOP);
    sandbox.command("sleep 8").succeed();
    bed.signal_coordinator(SIGCONT);
    busy.wait_for_progress();
    busy.finish();
}

#[test]
fn a_restarted_agent_takes_its_shepherds_back() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "");
    let mut busy = BusyJob::start(bed.user());
    let ranks = bed.user().rank_pids(&busy.id);
    for (node, signal) in [(1, SIGKILL), (2, SIGKILL), (1, SIGTERM), (1, SIGKILL)] {
        bed.stop_agent(node, signal);
        bed.wait_for_node(node, "SUSPECT");
        bed.start_agent(node);
        busy.wait_for_progress();
    }
    assert_eq!(bed.user().rank_pids(&busy.id), ranks);
    busy.finish();
    bed.assert_clean();
}

#[test]
fn an_agent_that_died_while_it_prepared_a_job_starts_that_job_afresh() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let client = bed.user();
    bed.signal_agent(1, SIGSTOP);
    let job = client.detach("", "echo once");
    client.wait_for_state(&job, "STARTING");
    bed.stop_agent(1, SIGKILL);
    // No signal can be timed to land between the record and the shepherd, so this writes the record.
    std::fs::write(bed.cluster.agent_dir("n1").join(format!("shares/{job}.1")), "").unwrap();
    bed.start_agent(1);
    client.mpictl(&format!("wait {job}")).succeed();
    assert_eq!(client.mpictl(&format!("logs {job}")).succeed(), "once\n");
    bed.assert_clean();
}

/// Breaks n2 under a job, and later repairs it. Its ranks must die before that, with no order to do so.
fn lose_a_node(mut bed: Testbed, break_it: fn(&mut Testbed), repair_it: fn(&mut Testbed)) {
    let client = bed.user();
    let (run, job) = start_endless_job(&client, "");
    break_it(&mut bed);
    bed.wait_for_node(2, "SUSPECT");
    bed.wait_for_node(2, "LOST");
    let outcome = run.finish();
    assert_eq!(outcome.code, 125, "{}", outcome.stderr);
    outcome.ended().assert_is(125, "node_lost");
    assert!(outcome.stderr.lines().last().unwrap().starts_with("mpictl: node n2 was lost"));
    client.sandbox.assert_nothing_left();
    repair_it(&mut bed);
    assert_usable(&bed);
    Ended(client.status(&job)).assert_is(125, "node_lost");
}

#[test]
fn a_dead_agent_loses_its_node_until_it_is_started_again() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, SHORT_TIMEOUT);
    lose_a_node(bed, |bed| bed.stop_agent(2, SIGKILL), |bed| bed.start_agent(2));
}

#[test]
fn a_frozen_agent_loses_its_node_until_it_thaws() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, SHORT_TIMEOUT);
    lose_a_node(bed, |bed| bed.signal_agent(2, SIGSTOP), |bed| bed.signal_agent(2, SIGCONT));
}

#[test]
fn a_node_that_is_cut_off_is_lost_until_it_is_mended() {
    let sandbox = Sandbox::new();
    let options = "--node-timeout 5s --orphan-timeout 9s";
    let Some(bed) = Testbed::in_namespaces(&sandbox, 2, options) else { return };
    lose_a_node(bed, |bed| bed.cut(2), |bed| bed.reconnect(2));
}

#[test]
fn a_node_that_comes_back_kills_the_ranks_of_a_job_that_ended_without_it() {
    let sandbox = Sandbox::new();
    let Some(bed) = Testbed::in_namespaces(&sandbox, 2, SHORT_TIMEOUT) else { return };
    let (run, job) = start_endless_job(&bed.user(), "");
    let ranks = bed.user().rank_pids(&job);
    bed.cut(2);
    run.finish().ended().assert_is(125, "node_lost");
    assert_eq!(kill(ranks[1], None), Ok(()), "its lease is the orphan timeout");
    bed.reconnect(2);
    assert_usable(&bed);
}

#[test]
fn a_node_with_no_state_is_lost_and_then_forgotten() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--node-timeout 4s --orphan-timeout 4s");
    let client = bed.user();
    bed.start_stateless_agent(2);
    let (run, _) = start_endless_job(&client, "");
    bed.stop_agent(2, SIGTERM);
    let ended = client.assert_failed(&run.finish(), 125, "node_lost");
    assert_eq!(ended.message(), "node n2 was lost: its agent was stopped");
    bed.stop_agent(1, SIGKILL);
    let names = || {
        Vec::from_iter(client.json("nodes").as_array().unwrap().iter().map(|it| it["name"].clone()))
    };
    wait_until("n2 to be forgotten", || names() == ["n1"]);
    // Writes are made in order, so this is acknowledged after the forgetting is stored.
    client.detach("--queue-timeout 1ms", "true");
    bed.cluster.stop_coordinator(SIGKILL);
    bed.cluster.start_coordinator();
    assert_eq!(names(), ["n1"]);
    bed.start_agent(1);
    bed.start_stateless_agent(2);
    bed.wait_for_node(1, "INITIALIZED");
    assert_usable(&bed);
}

#[test]
fn kill_ends_a_job_whose_shepherd_is_frozen() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "");
    let client = bed.user();
    let (run, job) = start_endless_job(&client, "");
    kill(bed.shepherd_of(client.rank_pids(&job)[1]), SIGSTOP).unwrap();
    client.mpictl(&format!("kill --now {job}")).succeed();
    client.assert_failed(&run.finish(), 143, "killed");
    assert_usable(&bed);
}

#[test]
fn a_job_ends_when_its_run_is_dead_frozen_or_cut_off_and_a_detached_one_does_not() {
    let sandbox = Sandbox::new();
    let Some(bed) = Testbed::in_namespaces(&sandbox, 1, SHORT_TIMEOUT) else { return };
    let admin = bed.cluster.admin();
    let detached = bed.user().detach("", GATE);
    let [dead, frozen, cut_off] = [&admin, &admin, &bed.user()].map(|client| {
        let mut run = client.run("").sh(HOLD).start();
        run.wait_for_output("ready", 1);
        run
    });
    dead.signal(SIGKILL);
    frozen.signal(SIGSTOP);
    bed.cut(bed.client_host);
    wait_until("three jobs to lose their clients", || {
        let jobs = admin.json("status");
        let lost =
            |job: &&serde_json::Value| job["reason"] == "client_lost" && job["exit_code"] == 125;
        jobs.as_array().unwrap().iter().filter(lost).count() == 3
    });
    frozen.signal(SIGCONT);
    bed.reconnect(bed.client_host);
    for run in [frozen, cut_off] {
        let outcome = run.finish();
        assert_eq!(outcome.code, 125, "{}", outcome.stderr);
        outcome.ended().assert_is(125, "client_lost");
        assert!(!outcome.stderr.contains("detached"), "{}", outcome.stderr);
    }
    sandbox.write("go", "");
    admin.mpictl(&format!("wait {detached}")).succeed();
    bed.assert_clean();
}

/// The module `signals` tests a job that stays suspended past the node timeout.
#[test]
fn a_suspended_job_outlives_a_coordinator_restart_but_not_its_run() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, SHORT_TIMEOUT);
    let client = bed.user();
    let mut terminal = Terminal::open(&client);
    terminal.press(&format!("$MPICTL run sh -c '{HOLD}'\n"));
    terminal.expect("ready");
    let job = client.running_job();
    let rank = client.rank_pids(&job)[0];
    terminal.press("\x1a");
    terminal.expect("Stopped");
    wait_until("the rank to stop", || is_stopped(rank));
    bed.cluster.stop_coordinator(SIGKILL);
    bed.cluster.start_coordinator();
    // The cluster's own clock shows that the node timeout has passed.
    assert_eq!(client.run("--timeout 7s sleep 600").finish().code, 124);
    assert!(is_stopped(rank));
    terminal.press("fg\n");
    wait_until("the rank to resume", || !is_stopped(rank));
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.press("kill -KILL %1\n");
    Ended(client.wait_for_state(&job, "ERROR_FINISHED")).assert_is(125, "client_lost");
    bed.assert_clean();
}
