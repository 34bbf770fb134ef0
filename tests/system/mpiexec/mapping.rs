//! Tests where mpiexec puts ranks and to which CPUs it binds them. The tables are compared with the real
//! launchers, on recorded machines with several sockets.

use super::comparison::{Comparison, Launcher};
use super::nodes_of_ranks;
use crate::rig::{Cluster, FakeCpus, GATE, Invocation, Machine, Sandbox, assert_mentions, root};

/// Lines on which Open MPI 4.1 and 5 agree.
const OPEN_MPI: &[(&str, usize)] = &[
    ("-np 2 ./report", 2),
    ("-np 3 --bind-to none ./report", 3),
    ("-np 2 --use-hwthread-cpus ./report", 2),
    ("-np 3 --map-by core ./report", 3),
    ("-np 3 --map-by hwthread ./report", 3),
    ("-np 2 --map-by socket ./report", 2),
    ("-np 4 --map-by slot --bind-to core ./report", 4),
    ("-np 4 --map-by socket --rank-by slot --bind-to core ./report", 4),
    ("-np 3 --map-by l3cache --bind-to l2cache ./report", 3),
    ("-np 4 --map-by slot:PE=2 ./report", 4),
    ("-np 2 --map-by socket:pe=3 ./report", 2),
    ("--map-by ppr:2:socket --bind-to core ./report", 4),
    ("--map-by ppr:2:socket:PE=2 ./report", 4),
    ("--map-by ppr:1:node ./report", 1),
    ("-N 2 ./report", 2),
    ("-np 2 --cpu-set 1,2 ./report", 2),
];

/// Lines on which mpictl follows Open MPI 4.1.
const OPEN_MPI_4: &[(&str, usize)] = &[
    ("./report", 8),
    ("-np 3 ./report", 3),
    ("-np 9 --oversubscribe ./report", 9),
    ("--use-hwthread-cpus ./report", 16),
    ("-H localhost:10 ./report", 10),
    ("-np 3 --map-by node ./report", 3),
    ("-np 4 --map-by socket ./report", 4),
    ("-np 5 --map-by socket:PE=1 ./report", 5),
    ("-np 4 --map-by socket --rank-by core --bind-to core ./report", 4),
    ("-np 4 --map-by core --bind-to hwthread ./report", 4),
    ("-np 4 --map-by core --bind-to socket ./report", 4),
    ("-np 4 --map-by slot --bind-to socket ./report", 4),
    ("-np 3 --map-by node:PE=2 --use-hwthread-cpus ./report", 3),
    ("-np 9 --map-by numa --bind-to core:overload-allowed --oversubscribe ./report", 9),
    ("-np 3 --map-by ppr:2:socket --bind-to core ./report", 3),
    ("-np 3 --cpu-list 1,2,5 ./report", 3),
    ("-np 1 --map-by slot --bind-to core ./report a : -np 2 ./report b", 3),
    ("-rf ranks ./report", 5),
    ("-np 2 --map-by socket:PE=2 --report-bindings true", 2),
    ("-np 3 --map-by hwthread --report-bindings true", 3),
    ("OMPI_MCA_hwloc_base_binding_policy=none -np 2 ./report", 2),
];

/// Lines for several hosts. Each says how to bind, since agents that share a host get no default.
const OPEN_MPI_HOSTS: &[(&str, usize)] = &[
    ("-H @1:2,@2:3 --map-by node --bind-to core ./report", 5),
    ("-H @1,@2:5,@3:5 -np 8 --map-by node --bind-to none ./report", 8),
    ("-H @1,@2:3 -np 9 --map-by slot --oversubscribe ./report", 9),
    ("-H @1,@2:3 -np 7 --map-by node:OVERSUBSCRIBE ./report", 7),
    ("-H @1,@2,@1 --map-by core ./report", 3),
    ("-H @1:4,@2:4 -np 4 --map-by node --rank-by slot --bind-to core ./report", 4),
    ("-H @1:4,@2:4 -np 5 --map-by socket:span ./report", 5),
    ("-H @1:4,@2:4 -np 3 -N 2 --bind-to core ./report", 3),
    ("-H @1:4,@2:4 -pernode --bind-to none ./report", 2),
    ("-H @1:4,@2:4 -npersocket 1 --bind-to socket ./report", 4),
    ("-H @1:4,@2:4 --map-by ppr:2:socket --rank-by node --bind-to core ./report", 8),
    ("-H @1:4,@2:4 --map-by ppr:2:socket --rank-by socket:span --bind-to core ./report", 8),
    ("--hostfile bare --bind-to none ./report", 10),
    ("--hostfile bare -np 9 --map-by slot --bind-to none ./report", 9),
    ("--bind-to none -np 2 -H @1:2,@2:2 ./report a : -np 2 -H @1:2,@2:2 ./report b", 4),
    ("--bind-to none -H @1:2,@2:2 -N 1 ./report a : ./report b", 4),
    ("--default-hostfile none -np 1 --bind-to none ./report", 1),
    ("--default-hostfile comments -np 1 --bind-to none ./report", 1),
    ("--hostfile turns -np 3 --map-by seq --bind-to none ./report", 3),
    ("-H @1,@2:2 -rf spread ./report", 3),
];

/// Lines in forms that only Open MPI 5 has, or on which mpictl follows it.
const OPEN_MPI_5: &[(&str, usize)] = &[
    ("-np 4 --bind-to core ./report", 4),
    ("-np 2 --map-by package --bind-to package ./report", 2),
    ("--map-by ppr:2:package ./report", 4),
    ("--map-by ppr:1:numa ./report", 4),
    ("--map-by slot:PE=2 ./report", 4),
    ("-np 2 --map-by :HWTCPUS ./report", 2),
    ("--map-by pe-list=5,2,1:ordered ./report", 3),
    ("--map-by rankfile:file=pair ./report", 2),
];

const HYDRA: &[(&str, usize)] = &[
    ("-n 3 ./report", 3),
    ("-n 9 -bind-to core ./report", 9),
    ("-n 3 -bind-to socket ./report", 3),
    ("-n 5 -bind-to l3cache ./report", 5),
    ("-n 3 -bind-to rr -map-by socket ./report", 3),
    ("-n 5 -bind-to user:0+2,1+4-5,3 ./report", 5),
    ("-n 9 -bind-to core -map-by socket ./report", 9),
    ("-n 9 -bind-to core:3 -map-by socket ./report", 9),
    ("-n 9 -bind-to core -map-by core:3 ./report", 9),
    ("-n 9 -bind-to core:2 -map-by core ./report", 9),
    ("-n 9 -bind-to hwthread -map-by numa ./report", 9),
    ("-n 5 -bind-to socket -map-by core ./report", 5),
    ("-hosts @2:2,@3 -n 5 -bind-to core -map-by socket ./report", 5),
];

const RANKS: &str = "rank 0=localhost slot=1:0-2\nrank 1=localhost slot=0:1\n\
    rank 2=localhost slot=1-2\nrank 3=localhost slot=1:*\nrank 4=localhost slot=0:1;1:2\n";

#[track_caller]
fn compare(launcher: Launcher, machine: Machine, table: &[(&str, usize)]) {
    let Some(mut both) = Comparison::new(launcher, machine) else { return };
    both.write("ranks", RANKS);
    both.write("pair", "rank 0=localhost slot=5\nrank 1=localhost slot=0:1-2\n");
    both.write("spread", "rank 0=@2 slot=3\nrank 1=@1 slot=1:0\nrank 2=@2 slot=0-1\n");
    both.write("bare", "@1\n@2 slots=2\n");
    both.write("comments", "# no host\n");
    both.write("turns", "@1\n@2\n@1\n");
    both.assert_all_same(table);
}

#[test]
fn open_mpi_4_maps_and_binds_the_same() {
    compare(Launcher::OpenMpi4, Machine::TwoSockets, &[OPEN_MPI, OPEN_MPI_4].concat());
}

#[test]
fn open_mpi_4_divides_ranks_among_hosts_the_same() {
    compare(Launcher::OpenMpi4, Machine::TwoSocketsInterleaved, OPEN_MPI_HOSTS);
}

#[test]
fn open_mpi_4_uses_four_sockets_the_same() {
    let table =
        [("./report", 4), ("-npersocket 1 ./report", 4), ("-np 3 --map-by socket ./report", 3)];
    compare(Launcher::OpenMpi4, Machine::FourSockets, &table);
}

#[test]
fn open_mpi_5_maps_and_binds_the_same() {
    compare(Launcher::OpenMpi5, Machine::TwoSocketsInterleaved, &[OPEN_MPI, OPEN_MPI_5].concat());
}

#[test]
fn hydra_4_binds_the_same() {
    compare(Launcher::Hydra4, Machine::TwoSockets, HYDRA);
}

#[test]
fn hydra_5_binds_the_same() {
    compare(Launcher::Hydra5, Machine::TwoSocketsInterleaved, HYDRA);
}

/// A script that prints a rank's number, node and CPUs.
fn show(cpus: &FakeCpus) -> String {
    format!("{}; echo $MPICTL_RANK $MPICTL_NODE:$cpus", cpus.read_mask())
}

/// Runs a job, and returns each rank's node and CPUs in rank order.
#[track_caller]
fn places(cpus: &FakeCpus, run: Invocation<'_>) -> String {
    let lines = run.sh(&show(cpus)).finish().sorted_lines();
    lines.iter().map(|line| &line[2..]).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_cluster_is_mapped_by_its_own_sockets_and_free_cores() {
    let sandbox = Sandbox::new();
    let cpus = FakeCpus::new(&sandbox, Machine::FourSockets);
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    for name in ["n1", "n2"] {
        let agent = sandbox.client().mpictl("agent --token-file - --cores 8 --allow-root --name");
        let agent = cpus.show_to(agent.arg(name).input(cluster.token("")));
        cluster.adopt(name, agent.start_resident());
    }
    let mpiexec = |options: &str| cluster.admin().mpictl("mpiexec").words(options);
    for (options, expected) in [
        ("-N 1 --bind-to core", "n1:0,1 n2:0,1"),
        ("-np 3 --map-by node --bind-to core", "n1:0,1 n2:0,1 n1:2,3"),
        ("-np 5 --map-by core", "n1:0,1 n1:2,3 n1:4,5 n1:6,7 n2:0,1"),
        ("-np 5 --map-by ppr:1:socket --rank-by node", "n1:0,1 n2:0,1 n1:2,3 n1:4,5 n1:6,7"),
        ("--map-by slot:PE=3", "n1:0,1,2,3,4,5 n2:0,1,2,3,4,5"),
        ("-H n2 -npersocket 1", "n2:0,1 n2:2,3 n2:4,5 n2:6,7"),
    ] {
        assert_eq!(places(&cpus, mpiexec(options)), expected, "{options}");
    }
    let unknown = mpiexec("--map-by ppr:1:l3cache true").finish();
    assert_mentions(unknown.refusal(2), &["L3 caches", "-N RANKS"]);

    let mut holder = mpiexec("-H n1:3").sh(&format!("{}; {GATE}", show(&cpus))).start();
    holder.wait_for_output("\n", 3);
    assert_eq!(places(&cpus, mpiexec("-H n1")), "n1:6,7");
    assert_eq!(places(&cpus, mpiexec("-H n1:2")), "n1:all n1:all");
    sandbox.write("go", "");
    assert_eq!(holder.finish().sorted_lines(), ["0 n1:0,1", "1 n1:2,3", "2 n1:4,5"]);
}

#[test]
fn a_rank_file_names_its_own_hosts_and_cpus() {
    let sandbox = Sandbox::new();
    let cpus = FakeCpus::new(&sandbox, Machine::TwoSockets);
    sandbox.write("ranks", "rank 1=a slot=1:0,2 # two cores\nrank 0=b slot=0:1:1\nrank 2=b\n");
    let run =
        |options| cpus.show_to(sandbox.client().mpictl("mpiexec -launcher fork").words(options));
    assert_eq!(places(&cpus, run("-rf ranks")), "b:3 a:8,9,12,13 b:all");
    assert_eq!(places(&cpus, run("-rf ranks -np 1")), "b:3");
    sandbox.write("numbered", "rank 0=+n1 slot=3\nrank 1=+n0 slot=0\n");
    assert_eq!(places(&cpus, run("-H a,b -rf numbered")), "b:6,7 a:0,1");
    assert_eq!(places(&cpus, run("-H a:2 --cpu-set 2-5 --bind-to core")), "a:4,5 a:6,7");
    assert_eq!(places(&cpus, run("-H a,b")), "a:all b:all", "agents on one host get no default");
    sandbox.write("bare", "a\nb\n");
    assert_eq!(nodes_of_ranks(&sandbox.client(), "-launcher fork -x A=1 -f bare -n 3"), "a b a");
    assert_eq!(nodes_of_ranks(&sandbox.client(), "-launcher fork -N 2 -H a,b"), "a a b b");
}

#[test]
fn the_line_wins_over_the_environment_which_wins_over_a_file() {
    let sandbox = Sandbox::new();
    let cpus = FakeCpus::new(&sandbox, Machine::TwoSockets);
    for (name, value, options, expected) in [
        ("MPICTL_DIALECT", "hydra", "-H a:2,b:2 --rank-by node", "a:all b:all a:all b:all"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none", "-H a:2 --bind-to-core", "a:0,1 a:2,3"),
        (
            "OMPI_MCA_rmaps_base_mapping_policy",
            "core",
            "-H a --bind-to core -npersocket 1",
            "a:0,1 a:8,9",
        ),
        ("OMPI_MCA_orte_default_hostfile", "/absent", "-H a --bind-to none", "a:all"),
        (
            "PRTE_MCA_rmaps_default_mapping_policy",
            ":oversubscribe",
            "-H a:2,b --mca rmaps_base_mapping_policy node",
            "a:all b:all a:all",
        ),
    ] {
        let run = sandbox.client().mpictl("mpiexec -launcher fork").words(options).env(name, value);
        assert_eq!(places(&cpus, cpus.show_to(run)), expected, "{name}");
    }
    sandbox.write("tuned", "pml = ob1\nbtl = self\n");
    let run =
        sandbox.client().mpictl("mpiexec -np 1 --tune tuned printenv OMPI_MCA_pml OMPI_MCA_btl");
    assert_eq!(run.env("OMPI_MCA_pml", "cm").succeed(), "cm\nself\n");
}

#[test]
fn two_names_of_one_node_count_once() {
    let (sandbox, own) = (Sandbox::new(), mpictl_common::host_names::own_name());
    sandbox.write("hosts", format!("{own} slots=2\n"));
    for (options, ranks) in
        [(format!("-H localhost,{own} -N 1"), 1), ("-H localhost --hostfile hosts".into(), 2)]
    {
        let run = sandbox.client().mpictl("mpiexec").words(&options).words("echo");
        assert_eq!(run.succeed().lines().count(), ranks, "{options}");
    }
}

#[test]
fn a_node_that_the_job_cannot_use_is_not_counted_and_has_no_stand_in() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 2);
    // Its name is also that of the other agents' host, and it runs no jobs of root.
    let own = mpictl_common::host_names::own_name();
    let agent = sandbox.client().mpictl("agent --token-file - --name").arg(&own);
    cluster.adopt(&own, agent.input(cluster.token("")).start_resident());
    let admin = cluster.admin();
    assert_eq!(nodes_of_ranks(&admin, "-N 1"), "n1 n2");
    assert_eq!(nodes_of_ranks(&admin, "-np 3 --map-by node"), "n1 n2 n1");
    assert_mentions(
        admin.mpictl("mpiexec -host").arg(&own).arg("true").finish().refusal(125),
        &["--allow-root"],
    );
    let constraint = format!("--constraint host={} printenv MPICTL_NODE", own.to_uppercase());
    assert_eq!(admin.run(&constraint).succeed(), "n1\n");
}

#[test]
fn the_map_is_shown_without_running_the_program() {
    let sandbox = Sandbox::new();
    let cpus = FakeCpus::new(&sandbox, Machine::FourSockets);
    let options =
        "-launcher fork -H a:2,b -np 1 --display map,allocation --do-not-launch touch ran";
    let shown = cpus.show_to(sandbox.client().mpictl("mpiexec").words(options)).succeed();
    assert_eq!(
        shown,
        "ALLOCATED NODES\n\ta: slots=2\n\tb: slots=1\nData for node: a\tNum procs: 1\t\
         Process rank: 0 Bound: socket 0[core 0[hwt 0-1]]: [BB][..][..][..]\n"
    );
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_mapping_that_cannot_be_served_says_what_to_write() {
    let sandbox = Sandbox::new();
    let cpus = FakeCpus::new(&sandbox, Machine::TwoSockets);
    sandbox.write("gap", "rank 0=localhost slot=0\nrank 2=localhost slot=1\n");
    sandbox.write("far", "rank 0=localhost slot=2:0\n");
    for (options, code, mentions) in [
        ("--map-by dist:mlx5_0", 2, &["--map-by", "write numa"][..]),
        ("--map-by socket:wide --rank-by rack", 2, &["\"wide\"", "PE=N", "\"rack\""]),
        ("--map-by slot:PE=2 -bind-to rr", 2, &["cannot be mixed"]),
        ("-np 5 --map-by ppr:2:socket", 2, &["5 ranks", "allows 4"]),
        ("-np 9 --nooversubscribe", 2, &["9 ranks", "8 slots"]),
        ("--map-by slot:PE=2 true : --map-by slot:PE=1", 2, &["another mapping"]),
        ("-np 3 --cpu-list 1 --bind-to cpu-list:ordered", 2, &["CPUs for every rank"]),
        ("--foo 3 --bar 4 --xml", 2, &["--foo", "--bar", "--xml"]),
        ("-rf gap", 2, &["gap", "rank 1 has no line"]),
        ("-rf far -np 2", 2, &["2 ranks", "1 line"]),
        ("-rf far", 125, &["rank 0 asks for socket 2, and the last is 1"]),
        ("--cpu-set 7-8", 125, &["core 8", "the last is 7"]),
        ("-np 3 --map-by socket:PE=3", 125, &["3 ranks of 3 cores", "overload-allowed"]),
    ] {
        let run = sandbox.client().mpictl("mpiexec").words(options).words("touch ran");
        assert_mentions(cpus.show_to(run).finish().refusal(code), mentions);
    }
    assert!(!sandbox.path("ran").exists());
    sandbox.assert_nothing_left();
}
