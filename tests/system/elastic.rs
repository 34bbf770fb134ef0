//! `--nodes MIN:MAX` and `--grow-after`: the size that each attempt gets.

use nix::sys::signal::Signal;

use crate::rig::programs::checkpoint;
use crate::rig::regrowth::lose_a_node_and_grow_back;
use crate::rig::{Cluster, GATE, HOLD, Sandbox, Testbed, assert_mentions, wait_until};

/// Prints what a rank is told of its attempt.
const FACTS: &str = "echo attempt $MPICTL_ATTEMPT of size $MPICTL_SIZE";

#[test]
fn a_job_starts_on_as_many_nodes_as_can_be_had() {
    let sandbox = Sandbox::new();
    let size = |client: &crate::rig::Client, options: &str| {
        let outcome = client.run(options).sh(FACTS).finish();
        let size = outcome.success().lines().count();
        assert_eq!(outcome.text(), format!("attempt 1 of size {size}\n").repeat(size));
        assert_eq!(outcome.ended().0["size"], size);
        size
    };
    assert_eq!(size(&sandbox.client(), "--nodes 1:4 --ppn 2"), 2);
    assert_eq!(size(&sandbox.client(), "--local-agents 3 --nodes 2:8"), 3);

    let cluster = Cluster::with_agents(&sandbox, 3);
    let admin = cluster.admin();
    assert_eq!(size(&admin, "--nodes 1:2"), 2);
    let busy = admin.detach("-n 3", HOLD);
    admin.wait_for_state(&busy, "RUNNING");
    assert_eq!(size(&admin, "--nodes 1:3 --ppn 2"), 4);
    let too_many = admin.run("--nodes 4:5 true").finish();
    admin.mpictl("kill").arg(&busy).succeed();
    assert_mentions(
        admin.assert_failed(&too_many, 125, "unschedulable").message(),
        &["needs 4 nodes"],
    );
}

#[test]
fn the_example_goes_from_four_nodes_to_three_and_back_to_four() {
    let Some(program) = checkpoint() else { return };
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 3, "--node-timeout 5s");
    bed.start_stateless_agent(4);
    let options = "--nodes 2:4 --restarts 1 --grow-after 1s --checkpoint-dir saved \
                   --checkpoint-signal USR1 --grace 10m";
    let paced = r#"exec "$0" $((MPICTL_ATTEMPT < 3 ? 1000 : 0))"#;
    let mut run = bed.user().run(options).sh(paced).arg(program).start();
    run.wait_for_output(" of 4 starts ", 4);
    bed.stop_agent(4, Signal::SIGTERM);
    run.wait_for_output(" of 3 starts ", 3);
    bed.start_stateless_agent(4);

    let outcome = run.finish();
    let text = outcome.finished();
    let second_attempt = text.split(" of 4 starts ").nth(4).unwrap();
    let step = second_attempt.lines().rev().find_map(|it| it.strip_prefix("saved step ")).unwrap();
    let resumed = format!("rank 3 of 4 starts on node n4 at step {step}\n");
    assert_mentions(&text, &[&resumed, "the sum is 333333833333500000\n"]);
    let grown = "the job has 3 nodes, and can have 4; starting attempt 3 of 3";
    assert_mentions(&outcome.stderr, &["node n4 was lost", "starting attempt 2 of 2", grown]);
    bed.assert_clean();
}

#[test]
fn a_job_grows_only_once_nothing_waits_and_torch_counts_no_restart() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let script = format!("echo $WORLD_SIZE $GROUP_WORLD_SIZE $TORCHELASTIC_RESTART_COUNT; {GATE}");
    let mut run =
        cluster.admin().run("--nodes 1:2 --ppn 4 --torch --grow-after 1s").sh(&script).start();
    run.wait_for_output("4 1 0\n", 4);
    let admin = cluster.admin();
    let job = admin.running_job();
    let waiting = admin.detach("--constraint node=n1", "true");
    cluster.add_agent("n2", "");
    // A job that starts later and has a longer limit shows that the first one's has passed.
    let clock = sandbox.client().run("--timeout 2s sleep 600").finish();
    assert_eq!((clock.code, &admin.status(&job)["attempt"]), (124, &1.into()));

    admin.mpictl("kill").arg(&waiting).succeed();
    run.wait_for_output("8 2 0\n", 8);
    wait_until("the new size to show", || admin.status(&job)["size"] == 8);
    sandbox.write("go", "");
    assert_eq!(run.finish().code, 0);
}

#[test]
fn a_job_that_has_gone_on_without_a_node_grows_when_it_is_back() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--node-timeout 10s");
    bed.start_stateless_agent(2);
    lose_a_node_and_grow_back(bed.user().run(""), || {
        bed.stop_agent(2, Signal::SIGTERM);
        bed.start_stateless_agent(2);
    });
    bed.assert_clean();
}
