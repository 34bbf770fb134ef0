//! Real MPI programs, and the PMI wire-up that they rely on.

use std::path::Path;

use crate::rig::programs::{mpich, pi, pmi_client};
use crate::rig::{Cluster, Library, Network, Sandbox, assert_mentions, everywhere, wait_until};

everywhere! {
    fn mpich_ranks_form_one_world(client) {
        let Some(program) = mpich() else { return };
        let outcome = client.run("-n 2").arg(program).arg("hello").finish();
        assert_eq!(outcome.sorted_lines(), ["rank 0 of 2", "rank 1 of 2"]);
        client.sandbox.assert_nothing_left();
    }

    fn every_rank_reads_what_every_other_put(client) {
        let steps = "init exchange=600 rounds=20 exchange=10 say=agreed finalize";
        assert_eq!(client.run("-n 8").arg(pmi_client()).words(steps).succeed(), "agreed\n".repeat(8));
    }
}

#[test]
fn an_mpich_rank_that_fails_is_named_after_its_last_words() {
    let Some(program) = mpich() else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client().running_with("--local-agents 2");
    for (mode, code, reason, cause) in [
        ("abort 1 7", 7, "abort", "called MPI_Abort with code 7"),
        ("exit 1 3", 3, "rank_exit", "exited with code 3"),
        ("exit 1 0", 1, "no_finalize", "exited without calling MPI_Finalize"),
        ("segv 1", 139, "rank_signal", "was killed by SIGSEGV"),
    ] {
        let run = client.run("-n 2").arg(program).words(mode);
        let outcome = run.under(&["prlimit", "--core=0"]).finish();
        client.assert_failed(&outcome, code, reason).assert_blames(1, cause);
        assert_mentions(&outcome.stderr, &["rank 1 of 2 gives up"]);
    }
}

#[test]
fn the_example_computes_pi_across_three_local_agents() {
    let Some(program) = pi() else { return };
    let printed = Sandbox::new().client().run("--local-agents 3").arg(program).succeed();
    assert_mentions(&printed, &["rank 2 of 3, on node n3", "pi is about 3.14159265"]);
}

#[test]
fn the_process_mapping_tells_ranks_who_shares_their_node() {
    let sandbox = Sandbox::new();
    let run = sandbox.client().run("--local-agents 3 --ppn 2 -n 5").arg(pmi_client());
    assert_eq!(run.words("init 4:mapping finalize").succeed(), "(vector,(0,2,2),(2,1,1))\n");
}

/// This uses MPICH 5, because MPICH 4.0 can hang in `MPI_Finalize` between hosts (see docs/mpi.md).
#[test]
fn mpich_reduces_across_three_hosts_with_no_dns_and_no_sshd() {
    let Some(program) = Library::Mpich5.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let Some(network) = Network::new(&sandbox, 3) else { return };
    let cluster = Cluster::across(&network);
    let client = cluster.admin();

    let nodes = client.json("nodes");
    for host in 1..=3 {
        assert_eq!(nodes[host - 1]["host"], Network::name(host));
        let node = network.client(host);
        assert_eq!(node.command("getent hosts host0").finish().code, 2, "the name resolves");
        assert_eq!(node.command("ss --no-header --listening --tcp --udp").succeed(), "");
    }

    let run = client.run("-n 5 --ppn 2").arg(program).words("allreduce go").start();
    let job = client.running_job();
    let mut tail = client.mpictl(&format!("logs {job} --rank 3 --follow")).start();
    tail.wait_for_output("rank 3 of 5: sum 15", 1);
    assert_eq!(client.status(&job)["state"], "RUNNING");
    sandbox.write("go", "");

    let tailed = "rank 3 of 5: sum 15, node of 2 from rank 2, on host2\nrank 3 of 5: done\n";
    assert_eq!(tail.finish().success(), tailed);
    let mut lines = run.finish().sorted_lines();
    lines.retain(|line| !line.ends_with("of 5: done"));
    let expected = [
        "rank 0 of 5: sum 15, node of 2 from rank 0, on host1",
        "rank 1 of 5: sum 15, node of 2 from rank 0, on host1",
        "rank 2 of 5: sum 15, node of 2 from rank 2, on host2",
        "rank 3 of 5: sum 15, node of 2 from rank 2, on host2",
        "rank 4 of 5: sum 15, node of 1 from rank 4, on host3",
    ];
    assert_eq!(lines, expected);
    sandbox.assert_nothing_left();
}

#[test]
fn the_hang_of_mpich_4_0_in_finalize_is_named_by_doctor_status_and_run() {
    let (Some(program), Some(sound)) = (mpich(), Library::Mpich5.program("mpi")) else { return };
    let sandbox = Sandbox::new();
    if !sandbox.command("mpichversion --version").succeed().contains("\t4.0") {
        // Only Debian 12's version has the fault, so there is nothing to name.
        assert!(!sandbox.client().mpictl("doctor").arg(program).succeed().contains("MPI_Finalize"));
        return;
    }
    let Some(network) = Network::new(&sandbox, 2) else { return };
    let cluster = Cluster::across(&network);
    let client = cluster.admin();
    let doctor = |program: &Path| client.mpictl("doctor").arg(program).succeed();
    assert_mentions(&doctor(program), &["warn  MPI_Finalize MPICH 4.0", "Open MPI or MPICH 5"]);
    assert!(!doctor(&sound).contains("MPI_Finalize"));

    // The ranks are scripts, so the shepherd has to look at their children.
    let run = client.run("--nodes 2").sh(r#""$0" late go; exit"#);
    let mut run = run.arg(program).start();
    run.wait_for_output("is ready", 2);
    let job = client.running_job();
    wait_until("rank 0 to wait in the last barrier", || {
        let ranks = &client.status(&job)["ranks"];
        ranks[0]["barriers"].as_u64() > ranks[1]["barriers"].as_u64()
    });
    // The cluster's own clock shows that rank 0 has been inspected. It only waits for a slower rank.
    assert_eq!(client.run("--timeout 12s sleep 600").finish().code, 124);
    assert_eq!(client.status(&job)["notices"], serde_json::json!([]));

    sandbox.write("go", "");
    let notice = "hang in MPI_Finalize, which is a known fault of MPICH 4.0";
    wait_until("`run` to name the hang", || run.stderr().contains(notice));
    assert_mentions(&client.mpictl("status").arg(&job).succeed(), &[notice]);
    client.mpictl("kill").arg(&job).succeed();
    client.assert_failed(&run.finish(), 143, "killed");
}
