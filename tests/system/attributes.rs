//! Placement by nodes' attributes: `--constraint`, `--spread`, `--pack` and `--dry-run`.

use crate::placement::nodes_of_ranks;
use crate::rig::{Cluster, Sandbox, assert_mentions};

/// Starts four agents of four cores with different attributes, all on one host.
fn cluster_with_racks(sandbox: &Sandbox) -> Cluster<'_> {
    let mut cluster = Cluster::with_agents(sandbox, 0);
    cluster.add_agent("n1", "--attr rack=a --attr ssd=1 --attr tachyon=true --attr us-east-1=true");
    cluster
        .add_agent("n2", "--attr rack=b --attr ssd=4 --attr tachyon=true --attr us-east-1=false");
    cluster.add_agent("n3", "--attr rack=b --attr ports=[80-90]");
    cluster.add_agent("n4", "");
    cluster
}

#[test]
fn attributes_choose_the_nodes() {
    let sandbox = Sandbox::new();
    let cluster = cluster_with_racks(&sandbox);
    let arch = format!("--constraint arch={};node=n4;hostname~.+", std::env::consts::ARCH);
    for (options, expected) in [
        ("--constraint tachyon=true;us-east-1=false", "n2"),
        ("--constraint ssd:2", "n2"),
        ("--constraint ports:85", "n3"),
        ("--constraint rack!=a --constraint rack!=b", "n4"),
        (&arch, "n4"),
        ("-n 4 --spread rack", "n1 n1 n2 n2"),
        ("-n 5 --pack rack", "n2 n2 n2 n2 n3"),
        ("-n 2 --distinct-hosts", "n1 n1"),
    ] {
        assert_eq!(nodes_of_ranks(&cluster.admin(), options), expected, "with {options:?}");
    }
}

#[test]
fn a_refusal_says_why_in_numbers() {
    let sandbox = Sandbox::new();
    let cluster = cluster_with_racks(&sandbox);
    for (options, why) in [
        ("-n 8 --constraint rack=a", "needs 8 cores, with 4 in the cluster; 3 nodes fail rack=a"),
        (
            "-n 9 --pack rack",
            "needs 9 ranks within one rack, which the 12 cores in the cluster on 3 nodes",
        ),
        ("-n 5 --distinct-hosts", "needs 5 ranks on distinct hosts"),
    ] {
        for dry in ["", "--dry-run"] {
            let outcome = cluster.admin().mpictl(&format!("run {options} {dry} true")).finish();
            assert_eq!(outcome.code, 125);
            assert_mentions(&outcome.stderr, &[why]);
        }
    }
    let mistake = cluster.admin().mpictl("run --constraint ssd>4 true").finish();
    assert_eq!(mistake.code, 2);
    assert_mentions(&mistake.stderr, &["\"ssd>4\"", "K>=N"]);
}

#[test]
fn a_dry_run_shows_the_placement_and_starts_nothing() {
    let sandbox = Sandbox::new();
    let cluster = cluster_with_racks(&sandbox);
    let table =
        cluster.admin().mpictl("run --dry-run -n 6 --constraint rack=b touch started").succeed();
    let rows: Vec<Vec<&str>> =
        table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows, [["NODE", "COUNT", "RANKS"], ["n2", "4", "0-3"], ["n3", "2", "4-5"]]);
    assert_eq!(cluster.admin().json("status"), serde_json::json!([]));
    assert!(!sandbox.path("started").exists());
}
