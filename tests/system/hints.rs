//! The hints that MPI libraries get about their node, and the warning for a program that never wires up.

use std::fs::{self, File};
use std::io::Read;

use rustix::fs::inotify;

use crate::rig::programs::mpich;
use crate::rig::{Client, Cluster, Library, Network, Sandbox, assert_mentions, skip, wait_for};

#[test]
fn a_program_that_never_wires_up_gets_one_warning_whatever_its_library() {
    for library in [Library::SystemMpich, Library::SystemOpenMpi, Library::OpenMpi5] {
        let Some(program) = library.program("mpi") else { return };
        let sandbox = Sandbox::new();
        let outcome = sandbox.client().run("--local-agents 2").arg(program).arg("alone").finish();
        assert_eq!((outcome.code, outcome.text()), (0, "rank 0 of 1\n".repeat(2)));
        assert_eq!(outcome.stderr.matches("as 2 separate worlds of one").count(), 1);
        assert_mentions(&outcome.stderr, &["mpictl: warning: ", "links libmpi"]);
    }
}

#[test]
fn a_lone_rank_that_never_wires_up_gets_no_warning() {
    let Some(program) = mpich() else { return };
    assert_eq!(
        Sandbox::new().client().run("").arg(program).arg("alone").succeed(),
        "rank 0 of 1\n"
    );
}

#[test]
fn ranks_yield_when_they_outnumber_their_hosts_cpus_unless_the_user_has_decided() {
    let sandbox = Sandbox::new();
    let cpu = nix::sched::sched_getcpu().unwrap().to_string();
    let told = |options| {
        let run = sandbox.client().run(options).under(&["taskset", "--cpu-list", &cpu]);
        run.sh(
            "echo $MPIR_CVAR_CH4_PROGRESS_THROTTLE,$I_MPI_WAIT_MODE,$OMPI_MCA_mpi_yield_when_idle",
        )
        .succeed()
    };
    assert_eq!(told("-n 1"), ",,\n");
    assert_eq!(told("-n 2"), "1,1,1\n".repeat(2));
    assert_eq!(told("--local-agents 2"), "1,1,1\n".repeat(2));
    assert_eq!(told("-n 2 --env I_MPI_WAIT_MODE=0"), ",0,\n".repeat(2));
}

#[test]
fn the_first_job_caches_the_topology_and_mpich_loads_it_in_the_next() {
    assert_caches_the_topology(Library::Mpich5);
    assert_caches_the_topology(Library::SystemMpich);
}

fn assert_caches_the_topology(library: Library) {
    let Some(program) = library.program("mpi") else { return };
    let sandbox = Sandbox::new();
    if sandbox.command("lstopo-no-graphics --version").finish().code != 0 {
        return skip("it needs hwloc, which scripts/install-mpi installs");
    }
    let client = sandbox.client();
    let first = client.run("").arg(&program).words("allreduce go").start();
    let file = wait_for("a topology file", || {
        let entries = fs::read_dir(sandbox.root().join("home/.cache/mpictl/topologies")).ok()?;
        entries.flatten().map(|it| it.path()).find(|path| path.extension() == Some("xml".as_ref()))
    });
    sandbox.write("go", "");
    first.finish().success();

    let is_read_by = |options| {
        let watch =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK).unwrap();
        inotify::add_watch(&watch, &file, inotify::WatchFlags::OPEN).unwrap();
        let lines = client.run(options).words("-n 2").arg(&program).finish().sorted_lines();
        assert_eq!(lines, ["rank 0 of 2", "rank 1 of 2"]);
        File::from(watch).read(&mut [0; 1024]).is_ok()
    };
    assert!(is_read_by(""));
    assert!(!is_read_by("--env HWLOC_HIDE_ERRORS=1"));

    fs::write(&file, "<topology").unwrap();
    client.run("").arg(&program).finish().success();
    assert!(fs::read(&file).ok().is_none_or(|content| content != b"<topology"));
    sandbox.assert_nothing_left();
}

/// Runs `test` on two nodes. Each has a second interface that leads nowhere, with the same address on both.
fn with_dead_end_interfaces(test: impl FnOnce(&Client)) {
    let sandbox = Sandbox::new();
    let Some(network) = Network::new(&sandbox, 2) else { return };
    let commands = "link add name docker0 up type veth peer name stub\n\
                 link set stub up\naddress add 198.51.100.1/24 dev docker0\n";
    for host in 1..=2 {
        network.client(host).command("ip -batch -").input(commands).succeed();
    }
    test(&Cluster::across(&network).admin().running_with("--nodes 2"));
}

#[test]
fn ranks_are_told_the_shared_network_unless_the_user_has_chosen_one() {
    with_dead_end_interfaces(|client| {
        let script = "echo $PMI_HOSTNAME,$FI_TCP_IFACE,$OMPI_MCA_btl_tcp_if_include";
        let told = |options| client.run(options).sh(script).finish().sorted_lines();
        assert_eq!(told(""), ["192.0.2.11,eth0,eth0", "192.0.2.12,eth0,eth0"]);
        assert_eq!(told("--env FI_TCP_IFACE=docker0"), [",docker0,"; 2]);
        let chosen = client.mpictl("mpiexec -iface docker0").sh(script).succeed();
        assert_eq!(chosen, ",docker0,docker0\n");

        let dir = client.sandbox.root().join("home/.openmpi");
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("mca-params.conf"), "# ours\r\n btl_tcp_if_exclude = lo\r\n").unwrap();
        assert_eq!(told(""), ["192.0.2.11,eth0,", "192.0.2.12,eth0,"]);
    });
}

#[test]
fn no_library_is_misled_by_an_interface_that_leads_nowhere() {
    with_dead_end_interfaces(|client| {
        let expected = "rank 1 of 2: sum 3, node of 1 from rank 1, on host2";
        for library in [
            Library::Mpich5,
            Library::Mvapich,
            Library::IntelMpi,
            Library::SystemOpenMpi,
            Library::OpenMpi5,
        ] {
            let Some(program) = library.program("mpi") else { return };
            let lines = client.run("").arg(program).arg("allreduce").finish().sorted_lines();
            assert_eq!(lines[1], expected);
        }

        // MPICH 4.0 can hang in MPI_Finalize between hosts, so this job is ended before it gets there.
        let Some(program) = mpich() else { return };
        let mut run = client.run("").arg(program).words("allreduce never").start();
        run.wait_for_output("\n", 2);
        assert_mentions(&run.terminate().text(), &[expected]);
    });
}

#[test]
fn a_job_that_wired_up_on_another_node_gets_no_warning() {
    let Some(program) = mpich() else { return };
    let sandbox = Sandbox::new();
    let run =
        sandbox.client().mpictl("mpiexec -launcher fork -hosts a,b -n 1").arg(program).arg("hello");
    let outcome = run.words(": -n 1").arg(program).arg("alone").finish();
    assert_eq!(outcome.code, 1, "{}", outcome.stderr);
    assert!(!outcome.stderr.contains("separate worlds"), "{}", outcome.stderr);
}
