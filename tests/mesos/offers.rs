//! Agents that differ, and offers that go wrong.

use crate::double::Machine;
use crate::master::Master;
use crate::rig::{HOLD, Sandbox, assert_mentions, wait_until};

/// Prints the host of the rank's node.
const HOST: &str = "echo ${MPICTL_NODE%-*}";

fn racks(sandbox: &Sandbox) -> Master<'_> {
    let machines =
        [("a1", 3, "rack:a"), ("b1", 2, "rack:b;fast:1"), ("b2", 2, "rack:b"), ("c1", 1, "")];
    Master::of(
        sandbox,
        machines.map(|(host, cpus, attributes)| Machine::new(host, cpus, attributes)),
    )
}

#[test]
fn constraints_and_arrangements_choose_among_offers() {
    let sandbox = Sandbox::new();
    let master = racks(&sandbox);
    for (options, hosts) in [
        ("-n 4", "a1 a1 a1 b1"),
        ("-n 2 --constraint fast", "b1 b1"),
        ("-n 4 --pack rack", "b1 b1 b2 b2"),
        ("-n 4 --spread rack", "a1 a1 b1 b1"),
        ("--nodes 2 --constraint host=a1", "a1 a1"),
        ("--nodes 4 --distinct-hosts", "a1 b1 b2 c1"),
    ] {
        let outcome = master.run(options).sh(HOST).finish();
        assert_eq!(master.assert_succeeded(&outcome).join(" "), hosts, "{options}");
    }
}

#[test]
fn a_job_that_waits_says_for_what_and_starts_when_an_agent_joins() {
    let sandbox = Sandbox::new();
    let master = Master::of(&sandbox, ["h1", "h1", "h2"].map(|host| Machine::new(host, 2, "")));
    let run = master.run("--nodes 3 --distinct-hosts").sh(HOST).start();
    wait_until("two nodes", || run.stderr().contains("2 of 3 nodes ready"));
    assert_mentions(&run.stderr(), &["cannot hold the job on distinct hosts"]);
    assert_eq!(master.tasks().len(), 2);
    master.double().add(Machine::new("h3", 2, ""));
    assert_eq!(master.assert_succeeded(&run.finish()), ["h1", "h2", "h3"]);
}

#[test]
fn an_arrangement_that_cannot_be_had_launches_nothing() {
    let sandbox = Sandbox::new();
    let master = racks(&sandbox);
    let outcome = master.run("-n 5 --pack rack --queue-timeout 3s true").finish();
    let verdict = master.assert_failed(&outcome, 125, "unschedulable");
    assert_mentions(
        &verdict,
        &["3 offers so far cannot hold the job within one rack; 1 Mesos agent fails rack"],
    );
    assert_eq!(master.double().count("ACCEPT"), 0);
}

#[test]
fn a_machine_whose_agent_turns_out_unfit_is_tried_once() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    let run = master.run("--constraint cpu_model=abacus true").start();
    wait_until("both to be tried", || {
        run.stderr().contains("2 Mesos agents fail cpu_model=abacus")
    });
    wait_until("both to be given back", || master.tasks().is_empty() && master.holds_no_offer());
    master.assert_failed(&run.terminate(), 143, "killed");
    assert_eq!(master.double().count("ACCEPT"), 2);

    let fitting = format!("--constraint arch={} echo ran", std::env::consts::ARCH);
    assert_eq!(master.assert_succeeded(&master.run(&fitting).finish()), ["ran"]);
}

#[test]
fn a_rescinded_offer_and_a_lost_call_each_cost_one_more_try() {
    let sandbox = Sandbox::new();
    let master = Master::usual(&sandbox);
    master.double().lost_accepts = 1;
    master.double().rescinds = 1;
    assert_eq!(
        master.assert_succeeded(&master.run("").sh("echo $MPICTL_NODE").finish()),
        ["localhost-3"]
    );
    assert_eq!(master.double().tasks.len(), 1);
}

#[test]
fn a_task_that_mesos_takes_away_is_no_fault_of_its_ranks() {
    let sandbox = Sandbox::new();
    let master = racks(&sandbox);
    let mut run = master.run("--nodes 2").sh(HOLD).start();
    run.wait_for_output("ready", 2);
    wait_until("offers to be suppressed", || {
        master.double().framework.as_ref().unwrap().suppressed
    });
    master.double().kill("b1-2", "REASON_AGENT_DRAINING");
    let verdict = master.assert_failed(&run.finish(), 125, "node_lost");
    assert_mentions(
        &verdict,
        &["node b1-2 was lost: Mesos reports TASK_KILLED (REASON_AGENT_DRAINING)"],
    );
}
