//! The submitter's umask and soft limits reach the ranks, and a core dump reaches the verdict.

use std::os::unix::fs::MetadataExt;

use crate::rig::{Cluster, Invocation, Sandbox, everywhere, skip};

/// Runs a command from a shell that has first run `settings`.
fn after<'a>(settings: &str, command: Invocation<'a>) -> Invocation<'a> {
    command.under(&["bash", "-c", &format!(r#"{settings}; exec "$@""#), "bash"])
}

everywhere! {
    fn ranks_have_the_submitters_umask_and_soft_limits(client) {
        let settings = "umask 027; ulimit -Ss 4096 -Sn 300 -St 5000 -Sl 32 -Sv 900000000";
        let script = "echo $(umask; ulimit -s; ulimit -n; ulimit -t; ulimit -l; ulimit -v)";
        for front_end in ["run -n 2", "mpiexec -n 2"] {
            let printed = after(settings, client.mpictl(front_end).sh(script)).succeed();
            assert_eq!(printed, "0027 4096 300 5000 32 900000000\n".repeat(2));
        }
    }

    fn logs_checkpoints_and_results_follow_the_submitters_umask(client) {
        for (umask, directory, file) in [("077", 0o700, 0o600), ("002", 0o775, 0o664)] {
            let options = format!(
                "--log-dir logs{umask} --checkpoint-dir saved{umask} --stage-out out=out{umask} -n 1"
            );
            let run = client.run(&options).sh("mkdir {out}/sub; touch {out}/sub/file; echo $MPICTL_JOB");
            let job = after(&format!("umask {umask}"), run).succeed();
            let mode = |path: String| client.sandbox.path(&path).metadata().unwrap().mode() & 0o777;
            let logs = format!("logs{umask}/{}/1", job.trim());
            let files = [format!("{logs}/0.0.stdout"), format!("out{umask}/sub/file")];
            assert_eq!(files.map(mode), [file; 2]);
            let directories = [logs, format!("saved{umask}"), format!("out{umask}/sub")];
            assert_eq!(directories.map(mode), [directory; 3]);
        }
    }
}

#[test]
fn a_limit_is_cut_to_the_nodes_hard_one_and_locked_memory_is_as_much_as_the_node_allows() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt("n1", after("ulimit -t 4000 -l 48; ulimit -St 3000", agent).start_resident());
    let run = cluster.admin().run("").sh("ulimit -St; ulimit -Ht; ulimit -Sl");
    assert_eq!(after("ulimit -t 5000 -l 16", run).succeed(), "4000\n4000\n48\n");
}

#[test]
fn the_verdict_says_when_a_core_was_dumped() {
    let sandbox = Sandbox::new();
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    if pattern.contains('/') || sandbox.command("bash -c").arg("ulimit -c 9999").finish().code != 0
    {
        return skip("it needs core dumps that go to the working directory");
    }
    let cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    for (limit, ending) in [("0", "by SIGSEGV"), ("9999", "by SIGSEGV (core dumped)")] {
        let outcome =
            after(&format!("ulimit -Sc {limit}"), admin.run("").sh("kill -SEGV $$")).finish();
        let ended = admin.assert_failed(&outcome, 139, "rank_signal");
        assert!(ended.message().ends_with(ending), "{}", ended.message());
    }
}
