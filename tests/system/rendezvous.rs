//! How ranks find their place and each other without MPI: the variables for wrappers, the leader's address
//! and port, `--torch`, and JAX.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::rig::{Client, Cluster, Invocation, Network, Sandbox, everywhere, wait_until};

/// Builds a run of tests/programs/meet.py.
fn meet<'a>(client: &Client<'a>, options: &str) -> Invocation<'a> {
    client.run(options).words("python3 -c").arg(include_str!("../programs/meet.py"))
}

/// Returns how many nodes an `everywhere!` test has.
fn nodes(client: &Client) -> usize {
    if client.run_options().is_empty() { 1 } else { 2 }
}

everywhere! {
    fn wrappers_know_their_place_by_every_launchers_names(client) {
        let script = r#"echo $MPICTL_RANK/$MPICTL_SIZE $PMI_RANK/$PMI_SIZE \
            $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE, $MPICTL_LOCAL_RANK/$MPICTL_LOCAL_SIZE \
            $MPI_LOCALRANKID/$MPI_LOCALNRANKS $OMPI_COMM_WORLD_LOCAL_RANK/$OMPI_COMM_WORLD_LOCAL_SIZE \
            $OMPI_COMM_WORLD_NODE_RANK, $MPICTL_NODE_RANK/$MPICTL_NODES $OMPI_UNIVERSE_SIZE $RANK
            test -d "$MPICTL_JOB_DIR""#;
        let (nodes, each) = (nodes(client), 4 / nodes(client));
        let expected = [0, 1, 2, 3].map(|rank| {
            let (all, local, node) = (format!("{rank}/4"), rank % each, rank / each);
            let here = format!("{local}/{each}");
            format!("{all} {all} {all}, {here} {here} {here} {local}, {node}/{nodes} 9")
        });
        assert_eq!(client.run("-n 4 --universe-size 9").sh(script).finish().sorted_lines(), expected);
    }

    fn ranks_meet_at_the_leaders_port(client) {
        assert!(meet(client, "-n 3").succeed().starts_with("met at 127.0.0.1 "));
    }

    fn torch_gets_what_torchrun_sets_and_a_new_port_for_each_attempt(client) {
        // Rank 3 fails the first attempt once all ranks have written their line.
        let script = r#"set -e
            [ $MASTER_ADDR:$MASTER_PORT = $MPICTL_LEADER_ADDR:$MPICTL_LEADER_PORT ]
            [ $TORCHELASTIC_RUN_ID = $MPICTL_JOB ]
            echo $MASTER_PORT >> ports
            echo $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS $RANK/$WORLD_SIZE \
                $ROLE_RANK/$ROLE_WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE \
                $OMP_NUM_THREADS $TORCHELASTIC_USE_AGENT_STORE $GLOO_SOCKET_IFNAME >> seen
            [ $MPICTL_ATTEMPT.$RANK = 1.3 ] || exit 0
            until [ $(wc -l < seen) = 4 ]; do sleep 0.05; done
            kill -KILL $$"#;
        let run = client.run("--torch -n 4 --restarts 1").env("RANK", "7").env("MASTER_PORT", "1");
        let outcome = run.sh(script).finish();
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        let (nodes, each) = (nodes(client), 4 / nodes(client));
        let line = |index: usize| {
            let (restart, rank) = (index / 4, index % 4);
            let (local, node) = (rank % each, rank / each);
            format!("{restart}/1 {rank}/4 {rank}/4 {local}/{each} {node}/{nodes} 1 False lo")
        };
        let lines = |file| client.sandbox.read(file).lines().map(String::from).collect::<BTreeSet<_>>();
        assert_eq!(lines("seen"), (0..8).map(line).collect());
        assert_eq!(lines("ports").len(), 2);
    }

    fn cpus_for_each_rank_set_the_threads_unless_the_user_has(client) {
        let threads = |run: Invocation| run.sh("echo ${OMP_NUM_THREADS-unset}").finish().text();
        assert_eq!(threads(client.run("-n 1")), "unset\n");
        assert_eq!(threads(client.run("-n 1 --cpus-per-rank 2")), "2\n");
        assert_eq!(threads(client.run("-n 1 --cpus-per-rank 2").env("OMP_NUM_THREADS", "5")), "5\n");
    }
}

#[test]
fn more_jobs_than_a_node_has_offered_ports_start_at_once_and_each_gets_its_own() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    let options = "--nodes 2 --oversubscribe --queue-timeout 10m";
    let runs: Vec<_> = (0..7).map(|_| meet(&admin, options).start()).collect();
    wait_until("every job to wait for a second node", || {
        admin.json("status").as_array().unwrap().len() == runs.len()
    });
    cluster.add_agent("n2", "");
    let met: BTreeSet<_> = runs.into_iter().map(|run| run.finish().text()).collect();
    assert!(met.len() == 7 && met.iter().all(|line| line.starts_with("met at")), "{met:?}");

    // The ports are offered again on a new link.
    cluster.stop_coordinator(Signal::SIGKILL);
    cluster.start_coordinator();
    assert!(meet(&admin, options).finish().text().starts_with("met at"));
}

#[test]
fn the_leaders_address_is_the_one_that_other_hosts_reach() {
    let sandbox = Sandbox::new();
    let Some(network) = Network::new(&sandbox, 2) else { return };
    let cluster = Cluster::across(&network);
    let met = meet(&cluster.admin(), "--nodes 2").succeed();
    assert!(met.starts_with(&format!("met at {} ", network.address(1))), "{met}");
    let run = cluster.admin().run("--torch --nodes 2 printenv GLOO_SOCKET_IFNAME");
    assert_eq!(run.succeed(), "eth0\neth0\n");
}

#[test]
fn torch_picks_among_the_nodes_gpus_and_jax_takes_the_ranks_own() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.add_agent("n1", "--gpus 4");
    let seen = |options| {
        let script = "echo $CUDA_VISIBLE_DEVICES $LOCAL_RANK $JAX_LOCAL_DEVICE_IDS";
        cluster.admin().run(options).sh(script).finish().sorted_lines()
    };
    assert_eq!(seen("-n 2 --gpus-per-rank 1 --torch"), ["0,1 0", "0,1 1"]);
    assert_eq!(seen("-n 2 --gpus-per-rank 2"), ["0,1 0,1", "2,3 0,1"]);
}

#[test]
fn jax_is_led_to_its_own_job_and_not_to_an_outer_one() {
    let sandbox = Sandbox::new();
    let script = r#"[ $JAX_COORDINATOR_ADDRESS = $MPICTL_LEADER_ADDR:$MPICTL_LEADER_PORT ] &&
        echo "<${OMPI_MCA_orte_hnp_uri-unset}> $OMPI_COMM_WORLD_SIZE $OMPI_UNIVERSE_SIZE.""#;
    let outer = sandbox.client().run("--universe-size 9").arg(env!("CARGO_BIN_EXE_mpictl"));
    assert_eq!(outer.words("run -n 2").sh(script).succeed(), "<> 2 .\n<> 2 .\n");
    let chosen =
        sandbox.client().run("--env JAX_COORDINATOR_ADDRESS=a:1 printenv JAX_COORDINATOR_ADDRESS");
    assert_eq!(chosen.succeed(), "a:1\n");
}
