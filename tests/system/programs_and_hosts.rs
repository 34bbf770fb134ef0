//! `run` with several programs and with named hosts, and the names by which a node can be meant.

use crate::rig::{Cluster, Library, Sandbox, assert_mentions};

const WHERE: &str = "printenv MPICTL_NODE";

#[test]
fn a_colon_separates_programs_only_when_asked() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    assert_eq!(client.run("-np 2 echo a : -np b").succeed(), "a : -np b\n".repeat(2));
    std::fs::create_dir(sandbox.path("sub")).unwrap();
    sandbox.write("sub/file", "there\n");
    let line = "--programs --label --env A=all printenv A : -np 2 --env A=own printenv A \
                : --wdir sub cat file : printenv MPICTL_SIZE";
    let expected = ["[0] all", "[1] own", "[2] own", "[3] there", "[4] 5"];
    assert_eq!(client.run(line).finish().sorted_lines(), expected);
}

#[test]
fn programs_on_their_own_hosts_can_be_detached_named_and_limited() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 3);
    let admin = cluster.admin();
    sandbox.write("hosts", "\u{feff}N2\tslots=2\r\nn1 # small\r\n");
    let line = format!(
        "--detach --name pair --mem-per-rank 64M --programs --hosts n3 {WHERE} \
         : -n 3 --hostfile hosts {WHERE}"
    );
    let job = admin.mpictl("run").words(&line).succeed();
    admin.mpictl("wait").words(&job).succeed();
    assert_eq!(admin.status(job.trim())["name"], "pair");
    let logs = admin.mpictl("logs --label").words(&job).finish();
    assert_eq!(logs.sorted_lines(), ["[0] n3", "[1] n2", "[2] n2", "[3] n1"]);

    let crowded = admin.run("--hosts n1:500 true").finish();
    assert_mentions(crowded.refusal(125), &["500 cores", "n1"]);
}

#[test]
fn named_hosts_are_filled_in_order() {
    let sandbox = Sandbox::new();
    for (options, expected) in [
        ("--hosts n2:2,n1", "[0] n2 [1] n2 [2] n1"),
        ("--hosts n2,n1 -n 3", "[0] n2 [1] n1 [2] n2"),
        ("--hosts n2,localhost --ppn 2", "[0] n2 [1] n2 [2] n1 [3] n1"),
    ] {
        let run = sandbox.client().run("--local-agents 2 --label").words(options).words(WHERE);
        assert_eq!(run.finish().sorted_lines().join(" "), expected, "with {options:?}");
    }
}

#[test]
fn bad_programs_and_hosts_are_named() {
    let sandbox = Sandbox::new();
    for (line, code, mentions) in [
        ("--programs true :", 2, &["after a `:`", "PROGRAM"][..]),
        ("--programs : true", 2, &["missing"]),
        ("--programs true : --label true", 2, &["--label", "[-n N]"]),
        ("--programs true : --hosts localhost true", 2, &["first program"]),
        ("--hosts localhost --nodes 1 true", 2, &["--nodes"]),
        ("--hostfile absent true", 2, &["absent"]),
        ("--hosts elsewhere true", 125, &["elsewhere", "MPICTL_PROFILE"]),
    ] {
        assert_mentions(sandbox.client().run(line).finish().refusal(code), mentions);
    }
}

#[test]
fn an_allocation_may_call_this_machine_by_any_of_its_names() {
    let sandbox = Sandbox::new();
    sandbox.write("site.toml", "coordinator.listen = '127.0.0.1'");
    let own = mpictl_common::host_names::own_name();
    for listed in ["localhost", "127.0.0.1", &own] {
        sandbox.write("nodes", format!("{listed}\n{listed}\n"));
        for command in ["mpiexec", "mpiexec -host localhost:2", &format!("run --hosts {own}:2")] {
            let run = sandbox.client().mpictl(command).words(WHERE).env("PBS_NODEFILE", "nodes");
            let outcome = run.env("MPICTL_SITE_CONFIG", "site.toml").finish();
            assert_eq!(outcome.text(), format!("{listed}\n{listed}\n"), "{}", outcome.stderr);
        }
    }
}

#[test]
fn localhost_in_a_spawn_is_the_parents_node() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let run = sandbox.client().run("--local-agents 2 --hosts n2").arg(program);
    let printed =
        run.words("host=localhost spawn=1 host=[::1]:2 spawn=1 host=N1 spawn=1").succeed();
    assert_eq!(["on n2 in", "on n1 in"].map(|node| printed.matches(node).count()), [2, 1]);
}
