//! Which rank lands on which node.

use crate::rig::{Client, Cluster, Sandbox, TestCgroup, assert_mentions};

/// Runs a job, and returns each rank's node in rank order, as the ranks themselves report it.
#[track_caller]
pub fn nodes_of_ranks(client: &Client, options: &str) -> String {
    let run = client.run(options).sh(r#"printf '%03d %s\n' $MPICTL_RANK $MPICTL_NODE"#);
    let lines = run.finish().sorted_lines();
    lines.iter().map(|line| &line[4..]).collect::<Vec<_>>().join(" ")
}

#[test]
fn ranks_fill_a_cluster_in_blocks_in_natural_order_of_name() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    for name in ["n10", "n2", "n1"] {
        cluster.add_agent(name, "");
    }
    for (options, expected) in [
        ("", "n1"),
        ("-n 9", "n1 n1 n1 n1 n2 n2 n2 n2 n10"),
        ("-n 5 --ppn 2", "n1 n1 n2 n2 n10"),
        ("-n 7 --nodes 3", "n1 n1 n1 n2 n2 n10 n10"),
        ("--nodes 2 --ppn 3", "n1 n1 n1 n2 n2 n2"),
        ("--nodes 1 -n 6 --oversubscribe", "n1 n1 n1 n1 n1 n1"),
    ] {
        assert_eq!(nodes_of_ranks(&cluster.admin(), options), expected, "with {options:?}");
    }
    // Without cgroups this one warns that it cannot enforce its limit.
    if TestCgroup::new(&sandbox).is_some() {
        assert_eq!(nodes_of_ranks(&cluster.admin(), "-n 3 --cpus-per-rank 1 --ppn 1"), "n1 n2 n10");
    }
}

#[test]
fn local_agents_share_the_ranks_evenly_whatever_the_cores() {
    let sandbox = Sandbox::new();
    for (options, expected) in [
        ("--local-agents 3", "n1 n2 n3"),
        ("--local-agents 3 -n 7", "n1 n1 n1 n2 n2 n3 n3"),
        ("--local-agents 2 --ppn 3", "n1 n1 n1 n2 n2 n2"),
    ] {
        assert_eq!(nodes_of_ranks(&sandbox.client(), options), expected, "with {options:?}");
    }
    sandbox.assert_nothing_left();
}

#[test]
fn nodes_shows_what_each_agent_registered() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    cluster.add_agent("n2", "--memory 3G --attr rack=r7 --attr disk=ssd");
    let nodes = cluster.admin().json("nodes");
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    assert_eq!(nodes.as_array().unwrap().len(), 2);
    let node = &nodes[1];
    assert!(node["name"] == "n2" && node["host"] == *host && node["cores"] == 4, "{node}");
    assert_eq!(node["attributes"], serde_json::json!({"rack": "r7", "disk": "ssd"}));
    assert_eq!(node["memory_bytes"], 3u64 << 30);
    let table = cluster.admin().mpictl("nodes").succeed();
    assert_mentions(&table, &["n1", "n2", &host, "INITIALIZED", "rack=r7"]);
}

#[test]
fn an_agent_offers_only_the_cores_that_it_may_use() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let cpu = nix::sched::sched_getcpu().unwrap().to_string();
    let agent = sandbox.client().mpictl("agent --name pinned").under(&["taskset", "-c", &cpu]);
    cluster.adopt("pinned", agent.env("MPICTL_TOKEN", cluster.token("")).start_resident());
    assert_eq!(cluster.admin().json("nodes")[0]["cores"], 1);
}
