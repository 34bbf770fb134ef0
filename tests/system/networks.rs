//! Which network a job's ranks are told to use, on hosts that have several or are joined by a router.

use std::net::Ipv4Addr;

use crate::rig::{Client, Cluster, Library, Network, Sandbox, assert_mentions};

/// Prints the node's address, its interface, and the address of rank 0's node.
const TOLD: &str =
    "echo $MPICTL_NODE $PMI_HOSTNAME,$OMPI_MCA_btl_tcp_if_include,$MPICTL_LEADER_ADDR";

fn ip(network: &Network, host: usize, commands: &str) {
    network.client(host).command("ip -batch -").input(commands).succeed();
}

/// Gives a host a second network, to which no other host has a way.
fn add_private_network(network: &Network, host: usize, address: &str) {
    let cable = "link add name private0 up type veth peer name stub\nlink set stub up";
    ip(network, host, &format!("{cable}\naddress add {address}/24 dev private0\n"));
}

/// Starts a coordinator on the first host that offers these addresses in turn, and an agent on every host.
fn cluster_on_all_hosts<'a>(network: &Network<'a>, advertise: &'a str) -> Cluster<'a> {
    let everywhere = (Ipv4Addr::UNSPECIFIED, 7000).into();
    let mut cluster = Cluster::start(network.client(0), everywhere, "coordinator", advertise);
    for host in 0..network.hosts() {
        let name = Network::name(host);
        let agent = cluster.agent(&network.client(host), &name, &cluster.token(""));
        cluster.adopt(&name, agent.start_resident());
    }
    cluster
}

fn told(client: &Client, options: &str) -> Vec<String> {
    client.run(options).sh(TOLD).finish().sorted_lines()
}

/// Checks that two ranks can reduce, with rank 0 on host `first` and rank 1 on the next.
fn assert_reduces(client: &Client, library: Library, first: usize) {
    let Some(program) = library.program("mpi") else { return };
    let next = Network::name(first + 1);
    let run = client.run(&format!("--hosts host{first},{next}")).arg(program).arg("allreduce");
    let expected = format!("rank 1 of 2: sum 3, node of 1 from rank 1, on {next}");
    assert_eq!(run.finish().sorted_lines()[1], expected);
}

#[test]
fn the_first_host_is_steered_to_the_shared_network_whichever_its_agent_took() {
    let sandbox = Sandbox::new();
    let Some(network) = Network::new(&sandbox, 1) else { return };
    add_private_network(&network, 0, "198.51.100.1");
    let cluster = cluster_on_all_hosts(&network, "--advertise 198.51.100.1,192.0.2.10");
    let client = cluster.admin();
    assert_eq!(client.json("nodes")[0]["address"], "198.51.100.1");

    assert_reduces(&client, Library::OpenMpi5, 0);
    assert_reduces(&client, Library::Mpich5, 0);
    assert_eq!(
        told(&client, "--nodes 2"),
        ["host0 192.0.2.10,eth0,192.0.2.10", "host1 192.0.2.11,,192.0.2.10"]
    );
    assert_eq!(
        client.run("--torch --nodes 2 printenv GLOO_SOCKET_IFNAME").succeed(),
        "eth0\neth0\n"
    );

    // The first world lies on the first host alone.
    let Some(program) = Library::OpenMpi5.program("dynamic") else { return };
    let spawned = client.run("-n 1").arg(program).words("host=host1 spawn=1").succeed();
    assert_mentions(&spawned, &["1 parents, 2 together", "on host1"]);
}

#[test]
fn hosts_on_routed_subnets_keep_their_addresses_and_one_with_no_known_way_gets_no_hint() {
    let sandbox = Sandbox::new();
    let Some(network) = Network::new(&sandbox, 2) else { return };
    // Each host has a subnet of its own, as a pod does, and the first routes between them.
    let router = "echo 1 >/proc/sys/net/ipv4/ip_forward";
    network.client(0).command("env").sh(router).succeed();
    for host in 1..=2 {
        ip(&network, 0, &format!("address add 10.244.{host}.1/24 dev eth0\n"));
        let own = format!("address flush dev eth0\naddress add 10.244.{host}.2/24 dev eth0");
        ip(&network, host, &format!("{own}\nroute add default via 10.244.{host}.1\n"));
    }
    let mut cluster = cluster_on_all_hosts(&network, "--advertise 192.0.2.10");
    let client = cluster.admin();
    assert_reduces(&client, Library::OpenMpi5, 1);
    let pods = told(&client, "--hosts host1,host2");
    assert_eq!(pods, ["host1 10.244.1.2,,10.244.1.2", "host2 10.244.2.2,,10.244.1.2"]);

    // This agent has two networks, and has reached the coordinator at an address that host1 did not use.
    add_private_network(&network, 2, "198.51.100.1");
    let token = cluster.token("").replace("192.0.2.10", "10.244.2.1");
    let agent = cluster.agent(&network.client(2), "other", &token).words("--name other");
    cluster.adopt("other", agent.start_resident());
    let unsure = told(&client, "--hosts host1,other");
    assert_eq!(unsure, ["host1 10.244.1.2,,10.244.1.2", "other ,,10.244.1.2"]);
}
