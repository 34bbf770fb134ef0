//! Directories, networks and programs that cannot be used. A job that does not need them runs, and one that
//! does is told why at once.

use std::os::unix::fs::PermissionsExt;

use crate::rig::{Cluster, Library, Sandbox, assert_mentions, everywhere, root, skip};

const DIRECTORIES: [&str; 5] =
    ["TMPDIR", "HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"];

#[test]
fn a_job_needs_none_of_the_users_directories() {
    let sandbox = Sandbox::new();
    for options in ["-n 2", "--local-agents 2"] {
        for dir in ["/absent/job.1", "/dev/null", "/proc", "absent", ""] {
            let run = sandbox.client().run(options).sh(r#"test -w "$MPICTL_JOB_DIR""#);
            DIRECTORIES.iter().fold(run, |run, name| run.env(name, dir)).succeed();
        }
    }
}

#[test]
fn another_users_directories_stop_no_job() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let run = sandbox.client().becoming("nobody").mpictl("run --local-agents 2 true");
    let closed = sandbox.root().join("home");
    DIRECTORIES.iter().fold(run, |run, name| run.env(name, &closed)).succeed();
}

#[test]
fn open_mpi_runs_without_tmpdir_and_files_do_not() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt("n1", agent.env("TMPDIR", "/absent/job.1").start_resident());
    let admin = cluster.admin();
    sandbox.write("input", "");
    let outcome = admin.run("--file input true").finish();
    assert_mentions(admin.assert_failed(&outcome, 125, "internal").message(), &["/absent/job.1"]);

    let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
    let run = admin.run("-n 2").arg(program).arg("hello").env("TMPDIR", "/absent/job.1");
    assert_eq!(run.finish().sorted_lines(), ["rank 0 of 2", "rank 1 of 2"]);
}

#[test]
fn a_loopback_that_is_down_stops_only_local_agents() {
    let sandbox = Sandbox::new();
    if sandbox.command("unshare --net true").finish().code != 0 {
        return skip("it needs network namespaces");
    }
    let client = sandbox.client();
    client.run("-n 2 true").under(&["unshare", "--net"]).succeed();
    let outcome = client.run("--local-agents 2 true").under(&["unshare", "--net"]).finish();
    assert_mentions(client.assert_failed(&outcome, 125, "internal").message(), &["loopback"]);
}

everywhere! {
    fn a_file_that_cannot_be_executed_gives_the_kernels_reason(client) {
        let mut foreign = std::fs::read("/bin/true").unwrap();
        // These two bytes name the processor.
        foreign[18..20].fill(0xfe);
        let files: [(&str, &[u8]); 4] = [
            ("foreign", &foreign),
            ("data", b"MZ\x90\0echo"),
            ("indirect", b"#!./data\necho run by a shell\n"),
            ("plain", b"echo run by a shell; exit\n\0"),
        ];
        for (name, content) in files {
            // A file that this process wrote could still be open in another test's child.
            client.command("install -m 755 /dev/stdin").arg(name).input(content).succeed();
        }
        client.sandbox.write("closed", "");
        std::fs::set_permissions(client.sandbox.path("closed"), PermissionsExt::from_mode(0o644)).unwrap();
        for (program, reason) in [
            ("./foreign", "Exec format error"),
            ("./data", "Exec format error"),
            ("./indirect", "Exec format error"),
            ("./closed", "Permission denied"),
            ("/usr", "Permission denied: it is a directory"),
        ] {
            let ended = client.assert_failed(&client.run(program).finish(), 126, "exec_failed");
            assert_mentions(ended.message(), &[program, reason]);
        }
        assert_eq!(client.run("-n 1 ./plain").succeed(), "run by a shell\n");
    }
}
