//! Finding the leader, proving who we are, and outliving masters.

use nix::sys::signal::Signal;

use crate::master::Master;
use crate::rig::{GATE, HOLD, Sandbox, assert_mentions, wait_until};

#[test]
fn a_standby_redirects_and_the_credentials_go_along() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    master.double().leader = Some(1);
    master.double().login = Some(("ada", "open sesame"));
    let refused =
        |options| master.assert_failed(&master.run(options).arg("true").finish(), 125, "internal");
    assert_mentions(&refused(""), &["wants credentials", "mesos.secret-file"]);

    let login = "--set mesos.principal=ada --set mesos.secret-file=secret";
    sandbox.write("secret", "open barley\n");
    let verdict = refused(login);
    assert!(
        verdict.contains("refused the credentials") && !verdict.contains("barley"),
        "{verdict}"
    );
    sandbox.write("secret", "open sesame\r\n");
    assert_eq!(master.assert_succeeded(&master.run(login).words("echo in").finish()), ["in"]);
}

#[test]
fn a_dead_master_is_passed_over_and_named_if_there_is_no_other() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    let alive = master.double().masters[0];
    let dead = format!("127.0.0.2:{}", alive.port());
    let outcome = master.run(&format!("--set mesos.master={dead} true")).finish();
    assert_mentions(&master.assert_failed(&outcome, 125, "internal"), &[&dead, "mesos.master"]);
    let outcome = master.run(&format!("--set mesos.master={dead},{alive} echo ran")).finish();
    assert_eq!(master.assert_succeeded(&outcome), ["ran"]);
}

#[test]
fn an_election_is_waited_for() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    master.double().leader = None;
    let [abandoned, run] = [(); 2].map(|()| master.run("echo ran").start());
    for run in [&abandoned, &run] {
        wait_until("word of the election", || run.stderr().contains("No leader elected"));
    }
    abandoned.signal(Signal::SIGINT);
    assert_eq!(abandoned.finish().code, 130);
    master.double().elect(Some(1));
    assert_eq!(master.assert_succeeded(&run.finish()), ["ran"]);
}

#[test]
fn a_job_outlives_a_failover_and_a_silent_stream() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    let script = format!("echo ready; {GATE}; echo $MPICTL_ATTEMPT");
    let mut run = master.run("--nodes 2 --wdir").arg(sandbox.path("")).sh(&script).start();
    run.wait_for_output("ready", 2);
    let is_back = |reconciled| {
        let double = master.double();
        let suppressed = double.framework.as_ref().is_some_and(|framework| framework.suppressed);
        double.count("RECONCILE") > reconciled && double.is_subscribed() && suppressed
    };
    master.double().elect(Some(1));
    wait_until("the new leader to be found", || is_back(0));
    let reconciled = master.double().count("RECONCILE");
    master.double().mute = true;
    wait_until("the silent stream to be given up", || is_back(reconciled) && !master.double().mute);
    sandbox.write("go", "");
    assert_eq!(master.assert_succeeded(&run.finish()), ["1", "1", "ready", "ready"]);
    assert_eq!(master.double().tasks.len(), 2);
}

#[test]
fn a_task_that_ended_while_no_master_led_is_still_the_verdict() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    let mut run = master.run("").sh(HOLD).start();
    run.wait_for_output("ready", 1);
    master.double().elect(None);
    master.double().kill("localhost-1", "REASON_AGENT_DRAINING");
    wait_until("the task to end", || master.double().tasks["localhost-1"].state == "TASK_KILLED");
    master.double().elect(Some(1));
    assert_mentions(
        &master.assert_failed(&run.finish(), 125, "node_lost"),
        &["localhost-1", "REASON_AGENT_DRAINING"],
    );
}

#[test]
fn the_tasks_of_a_killed_run_end_even_if_mesos_forgets_them() {
    for forgets in [false, true] {
        let sandbox = Sandbox::new();
        let master = Master::usual(&sandbox);
        let options =
            if forgets { "coordinator.node-timeout=3s" } else { "mesos.failover-timeout=1s" };
        let mut run = master.run("--set").arg(options).sh(HOLD).start();
        run.wait_for_output("ready", 1);
        run.signal(Signal::SIGKILL);
        run.finish();
        if forgets {
            master.double().orphan_tasks();
        }
        sandbox.assert_no_process_left();
        assert!(master.double().framework.is_none());
    }
}

#[test]
fn bad_usage_reaches_no_master() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    for (options, complaint) in [
        ("--detach", "--detach needs"),
        ("--set mesos.master=", "mesos.master=HOST"),
        ("--set mesos.rol=a", "mesos.role"),
        ("--constraint node=a", "constrain host"),
        ("--set mesos.binary= --set coordinator.ports=50000", "second port"),
    ] {
        let run = sandbox.client().mpictl("run --on mesos --set coordinator.listen=127.0.0.1");
        let run = run.words(&format!("--set mesos.master={}", master.double().masters[0]));
        assert_mentions(run.words(options).arg("true").finish().refusal(2), &[complaint]);
    }
    assert!(master.double().calls.is_empty());
}
