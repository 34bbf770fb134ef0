//! Lines arrive as they are printed: which ranks get a pseudo-terminal, and which variables. Each MPI
//! library's part is in `libraries`.

use crate::rig::programs::{fortran, pmi_client};
use crate::rig::{GATE, Library, Sandbox, Terminal, everywhere, noise, root};

/// Prints what stdout and stderr are.
const KINDS: &str = r#"for it in 1 2; do
    if [ -t $it ]; then printf 'pty '; elif [ -p /dev/fd/$it ]; then printf 'pipe '; fi
done; echo"#;

everywhere! {
    fn only_an_option_gives_a_redirected_plain_program_a_terminal(client) {
        for (option, kinds) in [("", "pipe pipe "), ("--stdout pipe", "pipe pipe "), ("--stdout PTY", "pty pipe ")] {
            assert_eq!(client.run("-n 2").words(option).sh(KINDS).finish().sorted_lines(), [kinds; 2]);
        }
    }

    fn any_bytes_pass_a_terminal_unchanged(client) {
        let bytes = [noise(1 << 20), b"\r\n\n\x03\x04\x13\t".repeat(50_000)].concat();
        client.sandbox.write("bytes", &bytes);
        let outcome = client.run("-n 2 --stdout pty").sh("[ $MPICTL_RANK = 0 ] || cat bytes").finish();
        outcome.success();
        assert!(outcome.stdout == bytes, "{} bytes of {}", outcome.stdout.len(), bytes.len());
    }

    fn pythons_lines_survive_a_kill(client) {
        let mut run = client.run("-n 2 python3 -c").arg("import time; print(1); time.sleep(600)").start();
        run.wait_for_output("1\n", 2);
        assert_eq!(run.terminate().text(), "1\n1\n");
    }
}

#[test]
fn fortrans_lines_appear_at_once() {
    let Some(program) = fortran() else { return };
    for option in ["", "--stdout pty"] {
        let sandbox = Sandbox::new();
        let mut run = sandbox.client().run(option).arg(program).start();
        run.wait_for_output("a line of Fortran\n", 1);
        assert_eq!(run.terminate().text(), "a line of Fortran\n");
    }
}

#[test]
fn the_users_own_choice_of_buffering_is_kept() {
    let sandbox = Sandbox::new();
    let script = "echo [$PYTHONUNBUFFERED] $GFORTRAN_UNBUFFERED_PRECONNECTED \
                  [$OMPI_MCA_ess_base_stream_buffering] $OMPI_MCA_ompi_stream_buffering";
    assert_eq!(sandbox.client().run("").sh(script).succeed(), "[1] y [0] 0\n");
    let run = sandbox.client().run("--env OMPI_MCA_ompi_stream_buffering=2").sh(script);
    let run = run.env("PYTHONUNBUFFERED", "").env("GFORTRAN_UNBUFFERED_PRECONNECTED", "n");
    assert_eq!(run.succeed(), "[] n [] 2\n");
}

#[test]
fn ranks_get_a_terminal_of_the_users_size_unless_their_output_goes_to_files() {
    let sandbox = Sandbox::new();
    sandbox.write("kinds", KINDS);
    let mut terminal = Terminal::open(&sandbox.client());
    for (line, expected) in [
        ("$MPICTL run sh kinds", "pty pipe "),
        ("$MPICTL mpiexec -n 1 sh kinds", "pty pipe "),
        ("$MPICTL run --stdout pipe sh kinds", "pipe pipe "),
        ("$MPICTL mpiexec --stdout pipe -n 1 sh kinds", "pipe pipe "),
        ("$MPICTL run sh kinds | cat", "pipe pipe "),
        ("$MPICTL mpiexec -n 1 -outfile-pattern out sh kinds; cat out", "pipe pipe "),
        ("PAGER=more $MPICTL run sh -c 'seq 200 | $PAGER'", "199\r\n200"),
        ("stty rows 31 cols 117; $MPICTL run sh -c 'stty size <&1'", "31 117"),
    ] {
        terminal.press(&format!("{line}\n"));
        terminal.expect(&format!("{expected}\r\nprompt> "));
    }
}

#[test]
fn an_open_mpi_program_gets_a_terminal_even_when_it_is_shipped() {
    let Some(program) = Library::SystemOpenMpi.program("unflushed") else { return };
    for (options, device) in
        [("", "/dev/pts/"), ("--file app", "/dev/pts/"), ("--stdout pipe", "pipe:")]
    {
        let sandbox = Sandbox::new();
        let client = sandbox.client();
        std::os::unix::fs::symlink(&program, sandbox.path("app")).unwrap();
        let run = client.run(options).arg("./app").start();
        let rank = client.rank_pids(&client.running_job())[0];
        let stdout = std::fs::read_link(format!("/proc/{rank}/fd/1")).unwrap();
        assert!(stdout.to_string_lossy().starts_with(device), "{options}: {stdout:?}");
        run.terminate();
    }
}

#[test]
fn lines_through_terminals_are_whole_and_none_is_lost() {
    let sandbox = Sandbox::new();
    let lines = |option| {
        let run = sandbox.client().run("-n 4 --local-agents 2 --stdout").arg(option);
        run.arg(pmi_client()).arg("lines=20000").finish().sorted_lines()
    };
    let through_terminals = lines("pty");
    assert!(through_terminals.len() == 80_000 && through_terminals == lines("pipe"));
}

#[test]
fn a_child_that_keeps_the_terminal_does_not_delay_the_end() {
    let sandbox = Sandbox::new();
    let script = format!("setsid sleep 600 & printf last; {GATE}");
    let mut run = sandbox.client().run("--stdout pty").sh(&script).start();
    run.wait_for_output("last", 1);
    sandbox.write("go", "");
    assert_eq!(run.finish().success(), "last");
    sandbox.assert_nothing_left();
}

#[test]
fn ranks_get_pipes_once_the_terminals_have_run_out() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let two_terminals = r#"mount -t devpts -o newinstance,max=2,ptmxmode=666 devpts /dev/pts &&
        mount --bind /dev/pts/ptmx /dev/ptmx && exec "$@""#;
    let run = sandbox.client().run("-n 3 --stdout pty").sh(&format!("{KINDS}; {GATE}"));
    let mut run = run.under(&["unshare", "--mount", "sh", "-c", two_terminals, "sh"]).start();
    run.wait_for_output("\n", 3);
    sandbox.write("go", "");
    assert_eq!(run.finish().sorted_lines(), ["pipe pipe ", "pty pipe ", "pty pipe "]);
}
