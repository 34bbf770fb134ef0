//! Tests mpictl as `mpiexec`. [`hydra`] compares it with Hydra, and the tests here cover the rest.

mod callers;
mod compared_options;
mod comparison;
mod hydra;
mod mapping;
mod options;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use crate::rig::{Client, Cluster, HOLD, Library, Sandbox, assert_mentions, skip};

/// Skips the test and returns `None` if a program is not installed.
#[track_caller]
fn require_program(name: &str) -> Option<()> {
    let found = Command::new(name).arg("--version").output().is_ok();
    if !found {
        skip(&format!("it needs {name}, which scripts/test installs"));
    }
    found.then_some(())
}

/// Writes an executable shell script into the working directory.
fn script(sandbox: &Sandbox, name: &str, text: &str) {
    // `tee` writes the file, because another thread's child could inherit a descriptor of
    // ours, and then nobody could execute the file.
    let write = sandbox.command("tee").arg(name).input(format!("#!/bin/sh\n{text}\n"));
    write.succeed();
    fs::set_permissions(sandbox.path(name), Permissions::from_mode(0o755)).unwrap();
}

/// Links the binary into the sandbox's `bin` under another name, and returns the link.
fn install_as(sandbox: &Sandbox, name: &str) -> PathBuf {
    fs::create_dir_all(sandbox.path("bin")).unwrap();
    let link = sandbox.path("bin").join(name);
    symlink(env!("CARGO_BIN_EXE_mpictl"), &link).unwrap();
    link
}

/// Runs a job, and returns each rank's node in rank order.
#[track_caller]
fn nodes_of_ranks(client: &Client, options: &str) -> String {
    let run = client.mpictl("mpiexec -l").words(options).words("printenv MPICTL_NODE");
    run.finish().sorted_lines().iter().map(|line| &line[4..]).collect::<Vec<_>>().join(" ")
}

#[test]
fn named_hosts_select_the_nodes_of_a_cluster() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 3);
    let admin = cluster.admin();
    sandbox.write("hosts", "\u{feff}# from Notepad\r\nN3\tslots=2\r\n\r\nn1:1 # small\r\nn3\r\n");
    for (options, expected) in [
        ("--hostfile hosts -n 5", "n3 n3 n1 n3 n3"),
        ("-H n2:6", "n2 n2 n2 n2 n2 n2"),
        ("-hosts n2,localhost", "n2 n1"),
        ("-ppn 1 -n 2", "n1 n2"),
        ("-ppn 5 --oversubscribe", "n1 n1 n1 n1 n1"),
    ] {
        assert_eq!(nodes_of_ranks(&admin, options), expected, "with {options:?}");
    }
    let unknown = admin.mpictl("mpiexec -hosts n1,n9 true").finish();
    assert_mentions(unknown.refusal(125), &["host n9", "mpictl nodes"]);

    let by_option = format!("--profile {} -H n3", cluster.admin_profile().display());
    assert_eq!(nodes_of_ranks(&sandbox.client(), &by_option), "n3");
    let config = sandbox.root().join("home/.config/mpictl");
    fs::create_dir_all(&config).unwrap();
    fs::copy(cluster.admin_profile(), config.join("profile.toml")).unwrap();
    let elsewhere = sandbox.client().mpictl("mpiexec -H n3 true").finish();
    assert_mentions(elsewhere.refusal(125), &["n3 is not this machine", "-launcher fork"]);
}

#[test]
fn spawned_ranks_stay_on_the_named_hosts_which_are_the_universe() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let run = cluster.admin().mpictl("mpiexec -H n2:3 -usize SYSTEM -n 1").arg(program);
    let printed = run.words("universe spawn=1").succeed();
    assert_mentions(&printed, &["universe of 3", "child 0 of 1, 2 together", "on n2 in"]);
}

#[test]
fn spawned_ranks_get_their_parents_variables() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    script(&sandbox, "child", &format!("echo \"<$A $B>\"; exec '{}' \"$@\"", program.display()));
    let run = sandbox.client().mpictl("mpiexec -genv A all -genv B all -env B own").arg(program);
    let printed = run.words("program=./child spawn=1").succeed();
    assert_mentions(&printed, &["<all own>", "1 parents, 2 together"]);
}

#[test]
fn hosts_may_be_this_machine_or_agents_that_stand_in() {
    let sandbox = Sandbox::new();
    let own = nix::unistd::gethostname().unwrap().into_string().unwrap();
    let here = nodes_of_ranks(&sandbox.client(), &format!("-H localhost,[::1]:2,{own}"));
    assert_eq!(here, [own.as_str(); 4].join(" "));
    let forked = nodes_of_ranks(&sandbox.client(), "-launcher fork -H b,[fd00::1]:2,B");
    assert_eq!(forked, "b fd00::1 fd00::1 b");
    sandbox.assert_nothing_left();
}

#[test]
fn bad_input_is_named_and_starts_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts", "a:2\r\nb slots=many\r\n");
    for (options, mentions) in [
        ("--colour red", &["--colour", "-help"][..]),
        ("--with-ft sometimes", &["--with-ft", "ulfm"]),
        ("-launcher manual", &["-launcher", "manual"]),
        ("-f hosts", &["hosts:2", "many"]),
        ("-f missing", &["missing", "No such file"]),
        ("-iface none0", &["-iface", "none0"]),
        ("-prepend-pattern %q", &["-prepend-pattern", "%r"]),
    ] {
        let outcome = sandbox.client().mpictl("mpiexec").words(options).words("touch ran").finish();
        assert_mentions(outcome.refusal(2), mentions);
    }
    let late = sandbox.client().mpictl("mpiexec touch ran").env("MPIEXEC_TIMEOUT", "soon");
    assert_mentions(late.finish().refusal(2), &["MPIEXEC_TIMEOUT", "soon"]);
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn open_mpis_everyday_options_work() {
    let sandbox = Sandbox::new();
    let options = "--allow-run-as-root --oversubscribe --tag-output -genvnone -x A -x B=2 -np 1";
    let run = sandbox.client().mpictl("mpiexec").words(options).env("A", "1").env("C", "3");
    let outcome = run.sh("echo $A$B$C; cat >&2").input("in\n").finish();
    assert_eq!((outcome.code, outcome.text().as_str()), (0, "[1,0]<stdout>:12\n"));
    assert_eq!(outcome.stderr, "[1,0]<stderr>:in\n");
}

#[test]
fn path_finds_only_its_own_program() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("tools")).unwrap();
    script(&sandbox, "tools/uname", "echo ours");
    let run = sandbox.client().mpictl("mpiexec -l -path /nowhere:tools uname : uname");
    assert_eq!(run.finish().sorted_lines(), ["[0] ours", "[1] Linux"]);
}

#[test]
fn exit_codes_are_ours() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let held = client.mpictl("mpiexec -n 2").env("MPIEXEC_TIMEOUT", "1").sh(HOLD);
    assert_eq!(held.finish().code, 124);

    let run = client.mpictl("mpiexec -print-all-exitcodes -launcher fork -H a,b -n 2 sleep 600 :");
    let outcome = run.words("-n 1").sh("exit 3").finish();
    assert_eq!(outcome.code, 3);
    let lines: Vec<_> = outcome.stderr.lines().collect();
    assert!(lines[0].starts_with("mpictl: exit codes on a: ") && lines[0].ends_with(",3"));
    assert!(lines[1].starts_with("mpictl: exit codes on b: "), "{lines:?}");
    assert!(lines[2].starts_with("mpictl: rank 2 on node a"), "{lines:?}");
    sandbox.assert_nothing_left();
}

#[test]
fn a_file_that_cannot_be_written_ends_the_job() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.client().mpictl("mpiexec -outfile-pattern no/%r").sh(HOLD).finish();
    assert_mentions(outcome.refusal(125), &["no/0", "No such file"]);
    sandbox.assert_nothing_left();
}
