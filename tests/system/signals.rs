//! Signals to `run`, `mpictl kill` and `mpictl signal`, and job control on a terminal.

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};

use crate::rig::{
    Cluster, Ended, GATE, HOLD, Sandbox, Terminal, assert_mentions, everywhere, is_stopped,
    wait_until,
};

/// Returns a script that prints the name of each signal that it gets, and runs until the file `go` exists.
fn reporter() -> String {
    // The shell's own remarks on a child that a signal killed are of no interest.
    format!(
        r#"for name in HUP INT TERM USR1 USR2; do trap "echo got $name" $name; done
           exec 2>/dev/null; echo ready; {GATE}"#
    )
}

everywhere! {
    fn an_ending_signal_is_forwarded_and_decides_the_code(client) {
        for (signal, name) in [(SIGINT, "INT"), (SIGTERM, "TERM"), (SIGHUP, "HUP")] {
            let script = format!("trap 'echo got {name}; exit 0' {name}; echo ready; {GATE}");
            let mut run = client.run("-n 2 --grace 10m").sh(&script).start();
            run.wait_for_output("ready", 2);
            run.signal(signal);
            let outcome = run.finish();
            let ended = client.assert_failed(&outcome, 128 + signal as i32, "killed");
            assert_mentions(ended.message(), &[signal.as_str()]);
            assert_eq!(outcome.text().matches(name).count(), 2);
        }
    }

    fn a_second_signal_kills_at_once(client) {
        let mut run = client.run("-n 2 --grace 10m").sh(&reporter()).start();
        run.wait_for_output("ready", 2);
        run.signal(SIGINT);
        run.wait_for_output("got INT", 2);
        run.signal(SIGTERM);
        let ended = client.assert_failed(&run.finish(), 130, "killed");
        assert_eq!(ended.rank(1)["exit_code"], 137);
    }

    fn user_signals_are_forwarded_and_end_nothing(client) {
        let mut run = client.run("-n 2").sh(&reporter()).start();
        run.wait_for_output("ready", 2);
        run.signal(SIGUSR1);
        run.wait_for_output("got USR1", 2);
        run.signal(SIGUSR2);
        run.wait_for_output("got USR2", 2);
        client.sandbox.write("go", "");
        assert_eq!(run.finish().success().lines().count(), 6);
    }

    fn signal_only_delivers_and_kill_always_ends(client) {
        let mut run = client.run("-n 2 --grace 200ms").sh(&reporter()).start();
        run.wait_for_output("ready", 2);
        let job = client.running_job();
        client.mpictl(&format!("signal {job} TERM")).succeed();
        run.wait_for_output("got TERM", 2);
        client.mpictl(&format!("signal {job} SIGUSR1")).succeed();
        run.wait_for_output("got USR1", 2);
        assert_eq!(client.status(&job)["state"], "RUNNING");
        client.mpictl(&format!("kill {job}")).succeed();
        client.assert_failed(&run.finish(), 143, "killed");
    }

    fn ctrl_z_stops_the_ranks_with_the_client_and_fg_resumes_them(client) {
        let mut terminal = Terminal::open(client);
        let options = client.run_options();
        terminal.press(&format!("$MPICTL run {options} -n 2 sh -c '{HOLD}'\n"));
        terminal.expect("ready");
        terminal.expect("ready");
        let ranks = client.rank_pids(&client.running_job());
        for _ in 0..2 {
            terminal.press("\x1a");
            terminal.expect("Stopped");
            wait_until("the ranks to stop", || ranks.iter().all(|pid| is_stopped(*pid)));
            terminal.press("fg\n");
            wait_until("the ranks to resume", || ranks.iter().all(|pid| !is_stopped(*pid)));
        }
        terminal.press("\x03");
        terminal.expect("mpictl: the job was killed with SIGINT");
        terminal.expect("prompt> ");
        terminal.press("echo code $?\n");
        terminal.expect("code 130");
        client.sandbox.assert_nothing_left();
    }
}

#[test]
fn a_job_may_stay_suspended_for_longer_than_the_node_timeout() {
    let sandbox = Sandbox::new();
    let address = Cluster::free_address();
    let mut cluster = Cluster::start(sandbox.client(), address, "coordinator", "--node-timeout 5s");
    cluster.add_agent("n1", "");
    let client = cluster.admin();
    let mut terminal = Terminal::open(&client);
    terminal.press(&format!("$MPICTL run sh -c 'echo ready; {GATE}; echo finished well'\n"));
    terminal.expect("ready");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    // The cluster's own clock shows that the node timeout has passed.
    assert_eq!(client.run("--timeout 7s sleep 600").finish().code, 124);
    sandbox.write("go", "");
    terminal.press("fg; echo code $?\n");
    terminal.expect("finished well");
    terminal.expect("code 0");
}

#[test]
fn a_signal_ignored_at_start_stays_ignored() {
    let sandbox = Sandbox::new();
    let command = sandbox.client().run("").sh(&reporter());
    let mut run = command.under(&["env", "--ignore-signal=HUP,INT"]).start();
    run.wait_for_output("ready", 1);
    for signal in [SIGHUP, SIGINT, SIGUSR1] {
        run.signal(signal);
    }
    run.wait_for_output("got USR1", 1);
    sandbox.write("go", "");
    assert_eq!(run.finish().success(), "ready\ngot USR1\n");
}

#[test]
fn a_run_that_holds_its_own_coordinator_takes_the_job_with_it() {
    for options in ["", "--local-agents 2"] {
        let sandbox = Sandbox::new();
        let mut run = sandbox.client().run(options).words("-n 2").sh(HOLD).start();
        run.wait_for_output("ready", 2);
        run.signal(SIGKILL);
        assert_eq!(run.finish().code, 137);
        sandbox.assert_no_process_left();
    }
}

#[test]
fn a_detached_job_is_not_touched_by_ctrl_c_on_wait_or_logs() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let client = cluster.admin();
    let job = client.detach("", &format!("echo ready; {GATE}; exit 6"));
    let wait = client.mpictl(&format!("wait {job}")).start();
    let mut logs = client.mpictl(&format!("logs {job} --follow")).start();
    logs.wait_for_output("ready", 1);
    for watcher in [wait, logs] {
        watcher.signal(SIGINT);
        watcher.finish();
    }
    sandbox.write("go", "");
    let outcome = client.mpictl(&format!("wait {job}")).finish();
    assert_eq!(outcome.code, 6);
    assert_mentions(&outcome.stderr, &["rank 0 on node n1", "exited with code 6"]);
    Ended(client.status(&job)).assert_is(6, "rank_exit");
    sandbox.assert_nothing_left();
}

#[test]
fn kill_ends_a_detached_job_and_is_harmless_to_repeat() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let client = cluster.admin();
    let job = client.detach("-n 8", HOLD);
    client.wait_for_state(&job, "RUNNING");
    for _ in 0..2 {
        client.mpictl(&format!("kill {job}")).succeed();
        assert_eq!(client.mpictl(&format!("wait {job}")).finish().code, 143);
        Ended(client.status(&job)).assert_is(143, "killed");
    }
    sandbox.assert_nothing_left();
}
