//! `mpictl chapel`, with a stand-in for the launcher that Chapel builds.

use std::fs;

use crate::rig::{Cluster, HOLD, Library, Sandbox, assert_mentions, wait_until};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/chapel/launcher");
/// Stands in for the real program. It prints where and how it was started.
const LOCALE: &str = r#"#!/bin/sh
echo "$MPICTL_RANK/$PMI_SIZE $MPICTL_NODE $0 ${GASNET_SPAWN_CONTROL:-none} $(printf '<%s>' "$@")"
exit ${FAIL:-0}"#;

/// Makes a sandbox with the two files that Chapel would build: `bin/prog` and `bin/prog_real`.
fn sandbox_with_program() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.command("install -D").arg(STAND_IN).arg("bin/prog").succeed();
    sandbox.write("locale", LOCALE);
    sandbox.command("install locale bin/prog_real").succeed();
    sandbox
}

/// Returns the lines that two locales should print.
fn two_locales(program: &str, control: &str) -> [String; 2] {
    [0, 1].map(|rank| format!("{rank}/2 n{} {program} {control} <-nl><2><--size=a b>", rank + 1))
}

#[test]
fn each_conduit_starts_the_shipped_program_once_on_each_node() {
    let sandbox = sandbox_with_program();
    let cluster = Cluster::with_agents(&sandbox, 2);
    for client in [sandbox.client(), cluster.admin()] {
        for (conduit, control) in [("ibv", "pmi"), ("ofi", "pmi"), ("mpi", "none"), ("udp", "none")]
        {
            let run =
                client.mpictl("chapel --locales 2 --no-inherit-env bin/prog").arg("--size=a b");
            let run = run.env("CONDUIT", conduit).env("GASNET_SPAWNFN", "S");
            assert_eq!(
                run.finish().sorted_lines(),
                two_locales("./prog_real", control),
                "{conduit}"
            );
            sandbox.assert_nothing_left();
        }
    }
}

#[test]
fn a_program_with_no_launcher_is_run_directly_and_wdir_runs_it_in_place() {
    let sandbox = sandbox_with_program();
    let run = |words| {
        let run = sandbox.client().mpictl("chapel --locales 2").words(words).arg("--size=a b");
        run.env("CONDUIT", "udp").env("PATH", "bin:/usr/bin:/bin").finish().sorted_lines()
    };
    assert_eq!(run("bin/prog_real"), two_locales("./prog_real", "pmi"));
    let in_place = fs::canonicalize(sandbox.path("bin/prog_real")).unwrap();
    assert_eq!(run("--wdir . prog"), two_locales(in_place.to_str().unwrap(), "none"));
}

#[test]
fn locales_wire_up_with_the_pmi_2_client_that_gasnet_uses_and_with_mpi() {
    let sandbox = sandbox_with_program();
    for (library, source, spawner, words) in
        [(Library::SlurmPmi2, "slurm_pmi2", "pmi", "$@"), (Library::SystemMpich, "mpi", "mpi", "")]
    {
        let Some(program) = library.program(source) else { return };
        let check =
            format!("[ $GASNET_SPAWN_CONTROL = {spawner} ] && exec {} {words}", program.display());
        sandbox.write("bin/prog_real", format!("#!/bin/sh\n{check}"));
        let run = sandbox.client().mpictl("chapel --locales 3 bin/prog").env("CONDUIT", "ibv");
        let output = run.env("GASNET_IBV_SPAWNER", spawner).succeed();
        assert_eq!(output.matches(" of 3").count(), 3, "{output}");
    }
}

#[test]
fn failures_and_mistakes_keep_their_codes() {
    let sandbox = sandbox_with_program();
    let chapel =
        |words| sandbox.client().mpictl("chapel").words(words).env("CONDUIT", "ibv").finish();
    let failed = chapel("--locales 2 --env FAIL=9 bin/prog");
    assert_eq!(failed.code, 9);
    assert_mentions(&failed.stderr, &["mpictl: rank "]);
    assert_mentions(chapel("--locales 2 ./absent").refusal(127), &["./absent"]);
    assert_mentions(chapel("--locales 2 -n 4 bin/prog").refusal(2), &["--locales", "-n"]);
    assert_mentions(chapel("--locales 257 bin/prog").refusal(2), &["256 locales"]);
    assert_mentions(chapel("bin/prog").refusal(2), &["--locales"]);
    assert_mentions(&chapel("--locales 2 --dry-run bin/prog").success(), &["n1", "n2"]);
    sandbox.client().mpictl("chapel-spawn 1 true").finish().assert_refused(&["mpictl chapel"]);
}

#[test]
fn an_argument_that_holds_the_programs_path_arrives_unchanged() {
    let sandbox = sandbox_with_program();
    let log = format!("{}.log", fs::canonicalize(sandbox.path("bin/prog_real")).unwrap().display());
    for conduit in ["ibv", "udp"] {
        let run = sandbox.client().mpictl("chapel --locales 1 bin/prog").arg(&log);
        assert_mentions(
            &run.env("CONDUIT", conduit).succeed(),
            &["./prog_real", &format!("<{log}>")],
        );
    }
}

#[test]
fn the_job_ends_with_a_launcher_that_stays_and_cannot_be_detached_from_it() {
    let sandbox = sandbox_with_program();
    sandbox.write("bin/prog_real", format!("#!/bin/sh\n{HOLD}"));
    let mut run =
        sandbox.client().mpictl("chapel --locales 2 bin/prog").env("CONDUIT", "udp").start();
    run.wait_for_output("ready", 2);
    run.signal(nix::sys::signal::Signal::SIGKILL);
    wait_until("the job to end", || sandbox.mpictl_processes().is_empty());

    let cluster = Cluster::with_agents(&sandbox, 1);
    let detached = cluster.admin().mpictl("chapel --locales 1 --detach bin/prog");
    assert_mentions(detached.env("CONDUIT", "udp").finish().refusal(2), &["udp", "--detach"]);
}
