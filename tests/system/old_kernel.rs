//! mpictl with only the system calls of Linux 3.10, which is the kernel of RHEL 7.

use nix::sys::signal::Signal::SIGKILL;
use nix::sys::signal::kill;

use crate::rig::busy_job::BusyJob;
use crate::rig::{Cluster, HOLD, Library, Process, Sandbox, assert_mentions, parent, wait_until};
use crate::survival::HOLD_WITH_DAEMON;

fn wait_for_nodes(cluster: &Cluster, state: &str) {
    wait_until(&format!("both nodes to be {state}"), || {
        let nodes = cluster.admin().json("nodes");
        nodes.as_array().unwrap().iter().filter(|node| node["state"] == state).count() == 2
    });
}

#[test]
fn restarted_agents_take_their_jobs_back_and_notice_a_shepherds_death() {
    let sandbox = Sandbox::new();
    let host = sandbox.client().on_an_old_kernel();
    let cluster = Cluster::start(host.clone(), Cluster::free_address(), "coordinator", "");
    let client = cluster.admin();
    let start_agents = || {
        let agents = ["n1", "n2"].map(|name| {
            cluster.agent(&host, name, &cluster.token("")).arg("--name").arg(name).start_resident()
        });
        wait_for_nodes(&cluster, "INITIALIZED");
        agents
    };
    let agents = start_agents();
    let mut busy = BusyJob::start(client.clone());
    let other = client.detach("", HOLD_WITH_DAEMON);
    let others_shepherd = parent(client.rank_pids(&other)[0]).unwrap();
    for agent in agents {
        agent.signal(SIGKILL);
        agent.finish();
    }
    wait_for_nodes(&cluster, "SUSPECT");
    let agents = start_agents();
    busy.wait_for_progress();
    busy.finish();

    assert_eq!(client.status(&other)["state"], "RUNNING");
    kill(others_shepherd, SIGKILL).unwrap();
    assert_eq!(client.wait_for_state(&other, "ERROR_FINISHED")["reason"], "internal");
    sandbox.assert_nothing_left();
    drop(agents.map(Process::terminate));
}

#[test]
fn files_logs_stacks_and_timers_work() {
    let sandbox = Sandbox::new();
    let client = sandbox.client().on_an_old_kernel().running_with("--local-agents 2");
    sandbox.write("input", "data\n");
    let run = client.run("--log-dir logs --file input --stage-out OUT=results");
    run.sh(r#"cp input "$0/$MPICTL_RANK""#).arg("{OUT}").succeed();
    assert_eq!(sandbox.read("results/0"), "data\n");

    let run = client.run("--timeout 3s --grace 100ms --stacks-on-timeout");
    let outcome = run.sh(&format!("trap '' TERM; {HOLD}")).finish();
    client.assert_failed(&outcome, 124, "timeout");
    assert_mentions(&outcome.stderr, &["at the timeout: ranks 0-1 in "]);
}

#[test]
fn ranks_wire_up_through_pmix() {
    let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let run = sandbox.client().on_an_old_kernel().run("-n 2").arg(program);
    assert_eq!(run.finish().sorted_lines(), ["rank 0 of 2", "rank 1 of 2"]);
}
