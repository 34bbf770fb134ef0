//! No process that mpictl starts inherits a blocked signal, from a shepherd or from mpictl's caller.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal::{SIGTERM, SIGUSR1, SIGUSR2};

use crate::rig::programs::threads;
use crate::rig::{
    HOLD, Sandbox, assert_mentions, blocked_signals, parent, root, wait_for, wait_until,
};

const BLOCK_ALL: [&str; 2] = ["env", "--block-signal"];
const NONE_BLOCKED: &str = "SigBlk:\t0000000000000000\n";

#[test]
fn run_and_its_agents_unblock_what_their_caller_blocked() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let mut run = client.run("--local-agents 1").sh(HOLD).under(&BLOCK_ALL).start();
    run.wait_for_output("ready", 1);
    let rank = client.rank_pids(&client.running_job())[0];
    let agent = parent(rank).and_then(parent).unwrap();
    assert_eq!([run.pid(), agent, rank].map(blocked_signals), [Some(0); 3]);
    client.assert_failed(&run.terminate(), 143, "killed");
}

#[test]
fn the_stager_and_the_sidecar_block_nothing_and_survive_signals_to_the_whole_job() {
    let sandbox = Sandbox::new();
    for role in ["stage", "pmix"] {
        let (shepherd, theirs) = UnixStream::pair().unwrap();
        let helper = sandbox.client().mpictl(role).under(&BLOCK_ALL);
        let helper = helper.stdin(OwnedFd::from(theirs)).start();
        wait_until("its mask to be clear", || {
            sandbox.mpictl_processes() == [helper.pid()] && blocked_signals(helper.pid()) == Some(0)
        });
        [SIGUSR1, SIGUSR2, SIGTERM].into_iter().for_each(|signal| helper.signal(signal));
        drop(shepherd);
        assert!(helper.finish().code < 128, "`{role}` died of a signal");
    }
}

#[test]
fn the_debugger_and_lstopo_start_with_no_signal_blocked() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let tools = ["eu-stack", "lstopo-no-graphics"];
    let masks = tools.map(|tool| sandbox.path(&format!("{tool}.mask")));
    for (tool, mask) in tools.iter().zip(&masks) {
        let script = format!("#!/bin/sh\nexec grep SigBlk /proc/self/status >{}\n", mask.display());
        sandbox.write("script", script);
        sandbox.command(&format!("install -D script bin/{tool}")).succeed();
    }
    let with_tools =
        ["unshare", "--mount", "sh", "-c", r#"mount --bind bin /usr/local/bin && exec "$@""#, "-"];
    let ask_for_topology = r#"ask() { echo "$1" >&$PMI_FD; read -r answer <&$PMI_FD; }
        ask 'cmd=init pmi_version=1 pmi_subversion=1'; ask cmd=get_my_kvsname; name=${answer##*kvsname=}
        ask "cmd=get kvsname=${name%% *} key=PMI_hwloc_xmlfile""#;
    let run = sandbox.client().run("").sh(&format!("{ask_for_topology}; {HOLD}"));
    let mut run = run.under(&with_tools).start();
    run.wait_for_output("ready", 1);
    sandbox.client().mpictl("stacks").arg(sandbox.client().running_job()).finish();
    for mask in masks {
        let read = || std::fs::read_to_string(&mask).ok().filter(|text| !text.is_empty());
        assert_eq!(wait_for("a tool to run", read), NONE_BLOCKED, "{mask:?}");
    }
    run.terminate();
}

/// With SIGCHLD blocked, gdb often misses the news that a thread has stopped, and waits for ever.
#[test]
fn gdb_traces_ranks_that_have_threads() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let hide = r#"mount --bind /dev/null /usr/bin/eu-stack && exec "$@""#;
    let run = client.run("-n 8").arg(threads());
    let mut run = run.under(&["unshare", "--mount", "sh", "-c", hide, "-"]).start();
    run.wait_for_output("ready", 8);
    let stacks = client.mpictl("stacks").arg(client.running_job()).succeed();
    assert_mentions(&stacks, &["ranks 0-7 in "]);
    run.terminate();
}
