//! `mpictl chapel`, with a stand-in for the launcher that Chapel builds.

use std::fs;

use crate::rig::{Cluster, GATE, HOLD, Library, Sandbox, assert_mentions, wait_until};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/chapel/launcher");
/// Stands in for the real program. It prints where and how it was started.
const LOCALE: &str = r#"#!/bin/sh
echo "$MPICTL_RANK/$PMI_SIZE $MPICTL_NODE $0 ${GASNET_SPAWN_CONTROL:-none}/$GASNET_OFI_SPAWNER $(printf '<%s>' "$@")"
exit ${FAIL:-0}"#;

/// Makes a sandbox with the two files that Chapel would build: `bin/prog` and `bin/prog_real`.
fn sandbox_with_program() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.command("install -D").arg(STAND_IN).arg("bin/prog").succeed();
    sandbox.write_program("bin/prog_real", LOCALE);
    sandbox
}

/// Returns the lines that two locales should print.
fn two_locales(program: &str, control: &str) -> [String; 2] {
    [0, 1]
        .map(|rank| format!("{rank}/2 n{} {program} {control}/pmi <-nl><2><--size=a b>", rank + 1))
}

#[test]
fn each_conduit_starts_the_shipped_program_once_on_each_node() {
    let sandbox = sandbox_with_program();
    let cluster = Cluster::with_agents(&sandbox, 2);
    for client in [sandbox.client(), cluster.admin()] {
        for conduit in ["ibv", "ofi", "mpi", "udp"] {
            let run =
                client.mpictl("chapel --locales 2 --no-inherit-env bin/prog").arg("--size=a b");
            let run = run.env("CONDUIT", conduit).env("GASNET_SPAWNFN", "S");
            assert_eq!(
                run.finish().sorted_lines(),
                two_locales("./prog_real", "none"),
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
            format!("[ $GASNET_IBV_SPAWNER = {spawner} ] && exec {} {words}", program.display());
        sandbox.write_program("bin/prog_real", format!("#!/bin/sh\n{check}"));
        let run = sandbox.client().mpictl("chapel --locales 3 bin/prog").env("CONDUIT", "ibv");
        let output = run.env("GASNET_IBV_SPAWNER", spawner).succeed();
        assert_eq!(output.matches(" of 3").count(), 3, "{output}");
    }
}

#[test]
fn locales_get_the_users_variables_unchanged_and_none_is_on_their_command_line() {
    let sandbox = sandbox_with_program();
    let show =
        "echo $FI_PROVIDER $A ${SECRET-none} ${LANG-none} ${LC_ALL-none} $CHPL_RT_FROM_LAUNCHER";
    sandbox.write_program("bin/prog_real", format!("#!/bin/sh\n{show}"));
    let cluster = Cluster::with_agents(&sandbox, 1);
    let chapel = |options: &str, conduit| {
        let run =
            cluster.admin().mpictl(&format!("chapel --locales 1 --env A=inner {options} bin/prog"));
        let run = run.env("FI_PROVIDER", "tcp;ofi_rxm").env("A", "outer").env("SECRET", "hunter2");
        run.env("LANG", "C.UTF-8").env("CONDUIT", conduit).succeed()
    };
    for conduit in ["ofi", "mpi", "udp"] {
        assert_eq!(chapel("", conduit), "tcp;ofi_rxm inner hunter2 C.UTF-8 none 1\n");
        assert_eq!(chapel("--no-inherit-env", conduit), "inner none none none 1\n");
    }
    let job = chapel("--detach", "ofi");
    let status = cluster.admin().wait_for_state(job.trim(), "FINISHED").to_string();
    assert!(status.contains("prog_real") && !status.contains("hunter2"), "{status}");
}

#[test]
fn the_launcher_gets_its_own_settings_and_may_put_several_locales_on_a_node() {
    let sandbox = sandbox_with_program();
    let script =
        "#!/bin/sh\necho $MPICTL_RANK $MPICTL_NODE $GASNET_UCX_SPAWNER $GASNET_WORKER_RANK";
    sandbox.write_program("bin/prog_real", script);
    let run = sandbox.client().mpictl("chapel --locales 4 --env GASNET_OFI_SPAWNER=mpi bin/prog");
    let lines = run.env("CONDUIT", "ofi").env("NODES", "2").finish().sorted_lines();
    assert_eq!(lines, ["0 n1", "1 n1", "2 n2", "3 n2"].map(|it| format!("{it} mpi MPICTL_RANK")));
}

#[test]
fn an_lsf_allocation_keeps_its_slots_and_does_not_limit_a_job_that_runs_elsewhere() {
    let sandbox = sandbox_with_program();
    sandbox.write_program("bin/prog_real", "#!/bin/sh\necho $MPICTL_NODE $LSB_MCPU_HOSTS");
    sandbox.write("start", "shift; exec sh -c \"exec $*\"");
    let chapel = |options| {
        let run = sandbox.client().mpictl("chapel --set coordinator.listen=127.0.0.1 --set");
        let run = run.arg("batch.launcher=sh start").words(options).arg("bin/prog");
        let outcome = run.env("CONDUIT", "ibv").env("LSB_MCPU_HOSTS", "b 2 a 2").finish();
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        outcome.text()
    };
    assert_mentions(&chapel("--locales 2 --cpus-per-rank 2"), &["a b 2 a 2\n", "b b 2 a 2\n"]);
    assert_eq!(chapel("--locales 3 --on local").lines().count(), 3);
}

#[test]
fn the_job_outlives_a_udp_launcher_and_neither_ones_failure_is_lost() {
    let sandbox = sandbox_with_program();
    let script = format!("#!/bin/sh\necho ready; {GATE}; echo last words");
    sandbox.write_program("bin/prog_real", script);
    let chapel =
        |words| sandbox.client().mpictl("chapel --locales 1").words(words).env("CONDUIT", "udp");
    let refused = chapel("--constraint a=b bin/prog").finish();
    assert_mentions(refused.refusal(125), &["a=b"]);

    let mut run = chapel("--wdir . bin/prog").start();
    run.wait_for_output("ready", 1);
    let children = format!("/proc/{0}/task/{0}/children", run.pid());
    let launcher = fs::read_to_string(children).unwrap().split(' ').next().unwrap().to_owned();
    sandbox.write("exit-code", "9");
    wait_until("the launcher to exit", || {
        fs::read(format!("/proc/{launcher}/cmdline")).unwrap_or_default().is_empty()
    });
    sandbox.write("go", "");
    let outcome = run.finish();
    assert_eq!((outcome.code, &*outcome.text()), (9, "ready\nlast words\n"));
    sandbox.assert_nothing_left();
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
    let alone = sandbox.client().mpictl("chapel --locales 1 bin/prog");
    sandbox.write_program("bin/prog", "#!/bin/sh\nexit 7");
    assert_eq!(alone.finish().code, 7);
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
fn a_launcher_that_stays_ends_with_the_command_and_its_job_cannot_be_detached() {
    let sandbox = sandbox_with_program();
    sandbox.write_program("bin/prog_real", format!("#!/bin/sh\n{HOLD}"));
    let mut run =
        sandbox.client().mpictl("chapel --locales 2 bin/prog").env("CONDUIT", "udp").start();
    run.wait_for_output("ready", 2);
    run.signal(nix::sys::signal::Signal::SIGKILL);
    wait_until("the job to end", || sandbox.mpictl_processes().is_empty());

    let cluster = Cluster::with_agents(&sandbox, 1);
    let detached = cluster.admin().mpictl("chapel --locales 1 --detach bin/prog");
    assert_mentions(detached.env("CONDUIT", "udp").finish().refusal(2), &["udp", "--detach"]);
}

#[test]
fn a_launcher_gets_our_signals_until_it_calls_back_and_may_not_make_an_allocation() {
    let sandbox = sandbox_with_program();
    let chapel = |launcher: &str| {
        sandbox.write_program("bin/prog", format!("#!/bin/sh\n{launcher}"));
        sandbox.client().mpictl("chapel --locales 1 bin/prog").env("CONDUIT", "ofi").start()
    };
    let mut waiting = chapel("trap 'exit 7' TERM; echo ready; while :; do sleep 0.1; done");
    waiting.wait_for_output("ready", 1);
    waiting.signal(nix::sys::signal::Signal::SIGTERM);
    assert_eq!(waiting.finish().code, 7);

    let allocated = chapel("SLURM_JOB_ID=7 ${PMIRUN_CMD%%[%]*} 1 /bin/true").finish();
    assert_mentions(allocated.refusal(2), &["an allocation of its own"]);
}
