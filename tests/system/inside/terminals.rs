//! `run --pty` and `exec` as a user at a real pseudo-terminal sees them.

use nix::sys::signal::Signal::SIGTERM;
use nix::sys::signal::kill;

use super::start_job;
use crate::rig::{
    Cluster, GATE, HOLD, Sandbox, Terminal, command_line, everywhere, programs, skip, wait_until,
};

/// An interactive shell, whose prompt tells it from the user's own.
const REMOTE_SHELL: &str = "env PS1='remote> ' bash --norc";

/// Checks that gdb is installed, and otherwise skips the test.
pub fn gdb(sandbox: &Sandbox) -> Option<()> {
    let found = sandbox.command("").sh("command -v gdb").finish().code == 0;
    if !found {
        skip("it needs gdb");
    }
    found.then_some(())
}

/// Uses a remote shell as over ssh, and leaves it with exit code 7. The terminal must be 100 by 30.
fn use_remote_shell(terminal: &mut Terminal) {
    terminal.expect("remote> ");
    terminal.wait_until_raw();
    terminal.press("echo $TERM $(stty size) $((6 * 7)) >/dev/tty\r");
    terminal.expect("vt100 30 100 42\r\n");

    // Dash starts commands with vfork, and never stops if Ctrl-Z catches one before its exec.
    terminal
        .press("bash -c 'trap \"stty size\" WINCH; echo be''gun; while :; do sleep 0.05; done'\r");
    terminal.expect("begun");
    terminal.resize(120, 40);
    terminal.expect("40 120");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.press("kill -9 %1; sh -c 'echo be''gun; exec sleep 600'\r");
    terminal.expect("begun");
    terminal.press("\x03");
    terminal.expect("remote> ");
    terminal.press("exit 7\r");
}

/// Checks that the user's shell is back with this exit code, on a terminal that is as it was.
#[track_caller]
fn assert_back(terminal: &mut Terminal, settings: &str, code: u8) {
    terminal.expect("prompt> ");
    assert_eq!(terminal.settings(), settings);
    terminal.press("echo \"code $?.\"\n");
    terminal.expect(&format!("code {code}."));
    terminal.expect("prompt> ");
}

everywhere! {
    fn a_rank_under_pty_has_a_terminal_like_a_login(client) {
        let mut terminal = Terminal::open(client);
        let settings = terminal.settings();
        terminal.resize(100, 30);
        // Rank 1 has the terminal. Rank 0 prints to a raw one, so its lines need carriage returns.
        let other = "until [ -e go ]; do sleep 0.05; done; echo one; echo two";
        client.sandbox.write("rank", format!("[ $MPICTL_RANK = 1 ] && exec {REMOTE_SHELL}; {other}"));
        let options = client.run_options();
        terminal.press(&format!("TERM=vt100 $MPICTL run --pty --stdin 1 -n 2 {options} sh rank\n"));
        terminal.expect("remote> ");
        terminal.wait_until_raw();
        terminal.press("touch go\r");
        terminal.expect("one\r\n");
        terminal.expect("two\r\n");
        terminal.press("\r");
        use_remote_shell(&mut terminal);
        terminal.expect("exited with code 7\r\n");
        assert_back(&mut terminal, &settings, 7);
        client.sandbox.assert_nothing_left();
    }

    fn a_command_of_exec_has_a_terminal_like_a_login(client) {
        let (run, job) = start_job(client, "", &format!("echo ready; {GATE}"));
        let mut terminal = Terminal::open(client);
        let settings = terminal.settings();
        terminal.resize(100, 30);
        terminal.press(&format!("TERM=vt100 $MPICTL exec {job} --rank 1 {REMOTE_SHELL}\n"));
        use_remote_shell(&mut terminal);
        assert_back(&mut terminal, &settings, 7);
        client.sandbox.write("go", "");
        run.finish().success();
    }
}

#[test]
fn gdb_attaches_to_a_rank_and_takes_ctrl_c() {
    let sandbox = Sandbox::new();
    let Some(()) = gdb(&sandbox) else { return };
    let client = sandbox.client().running_with("--local-agents 2");
    let (run, job) = start_job(&client, "", HOLD);
    let rank = client.rank_pids(&job)[1];
    let mut terminal = Terminal::open(&client);
    let settings = terminal.settings();
    terminal.press(&format!("$MPICTL exec {job} --rank 1 gdb -q -nx -readnever -p {{pid}}\n"));
    terminal.expect(&format!("Attaching to process {rank}"));
    terminal.expect("(gdb) ");
    terminal.wait_until_raw();
    terminal.press("continue\r");
    terminal.expect("Continuing.");
    let state = || std::fs::read_to_string(format!("/proc/{rank}/status")).unwrap();
    wait_until("the rank to run again", || !state().contains("tracing stop"));
    terminal.press("\x03");
    terminal.expect("received signal SIGINT");
    terminal.press("detach\rquit\r");
    assert_back(&mut terminal, &settings, 0);
    assert_eq!(client.status(&job)["state"], "RUNNING");
    assert_eq!(run.terminate().code, 143);
}

#[test]
fn one_rank_of_an_mpi_job_runs_under_gdb_at_the_terminal() {
    let sandbox = Sandbox::new();
    let (Some(()), Some(pi)) = (gdb(&sandbox), programs::pi()) else { return };
    let mut terminal = Terminal::open(&sandbox.client());
    let settings = terminal.settings();
    let rank = "[ $MPICTL_RANK = 0 ] && exec gdb -q -nx -readnever $0; exec $0";
    terminal.press(&format!("$MPICTL run --pty -n 2 sh -c '{rank}' {}\n", pi.display()));
    terminal.expect("(gdb) ");
    terminal.wait_until_raw();
    terminal.press("run\r");
    terminal.expect("rank 0 of 2");
    terminal.expect("exited normally");
    terminal.press("quit\r");
    assert_back(&mut terminal, &settings, 0);
}

#[test]
fn the_terminal_is_restored_however_a_run_or_a_command_ends() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    let mut terminal = Terminal::open(&admin);
    let settings = terminal.settings();
    let terminate = |word: &str| {
        let is_client = |pid: &_| command_line(*pid).split(' ').nth(1) == Some(word);
        kill(sandbox.mpictl_processes().into_iter().find(is_client).unwrap(), SIGTERM).unwrap();
    };

    terminal.press("$MPICTL run --pty sleep 600\n");
    terminal.wait_until_raw();
    terminate("run");
    assert_back(&mut terminal, &settings, 143);

    // The job keeps its terminal while it has no client.
    terminal.press(&format!("$MPICTL run --pty {REMOTE_SHELL}\n"));
    terminal.wait_until_raw();
    terminal.press("KEPT=$((6 * 7)); echo set to $KEPT\r");
    terminal.expect("set to 42");
    let job = admin.running_job();
    admin.mpictl("detach").arg(&job).succeed();
    assert_back(&mut terminal, &settings, 0);

    terminal.press(&format!("$MPICTL exec {job} sleep 600\n"));
    terminal.wait_until_raw();
    terminate("exec");
    assert_back(&mut terminal, &settings, 143);

    terminal.resize(90, 20);
    terminal.press(&format!("$MPICTL attach {job}\n"));
    terminal.wait_until_raw();
    terminal.press("echo still $KEPT at $(stty size)\r");
    terminal.expect("still 42 at 20 90");
    admin.mpictl("kill --now").arg(&job).succeed();
    assert_back(&mut terminal, &settings, 143);
    sandbox.assert_nothing_left();
}

#[test]
fn input_that_is_no_terminal_is_typed_and_ends_with_ctrl_d() {
    let sandbox = Sandbox::new();
    let run = sandbox.client().run("--pty").sh("text=$(cat); test -t 0 && echo \"<$text>\" >&2");
    assert_eq!(run.input("no newline").succeed(), "no newline<no newline>\r\n");
}
