//! Standard input on its way to a rank.

use std::io::Write;
use std::process::Stdio;

use crate::rig::{Cluster, GATE, Sandbox, Terminal, everywhere, noise, peak_memory};

const REPORT: &str = r#"echo "$MPICTL_RANK read $(cat)""#;

everywhere! {
    fn the_chosen_rank_reads_it_and_the_others_read_the_end(client) {
        for (options, expected) in [
            ("", ["0 read text", "1 read "]),
            ("--stdin 1", ["0 read ", "1 read text"]),
            ("--stdin none", ["0 read ", "1 read "]),
        ] {
            let outcome = client.run(options).words("-n 2").sh(REPORT).input("text").finish();
            assert_eq!(outcome.sorted_lines(), expected, "with {options:?}");
        }
    }

    fn a_conversation_goes_line_by_line(client) {
        let mut run = client.run("-n 2 --stdin 1 cat").stdin(Stdio::piped()).start();
        let mut keyboard = run.take_stdin();
        for line in ["first\n", "second\n"] {
            keyboard.write_all(line.as_bytes()).unwrap();
            run.wait_for_output(line, 1);
        }
        drop(keyboard);
        assert_eq!(run.finish().success(), "first\nsecond\n");
    }

    fn input_that_is_unread_endless_silent_or_closed_is_no_error(client) {
        let endless = std::fs::File::open("/dev/zero").unwrap();
        assert_eq!(client.run("-n 2 head -c 3").stdin(endless).succeed(), "\0\0\0");
        assert_eq!(client.run("-n 2 true").stdin(Stdio::piped()).succeed(), "");
        let closed = ["sh", "-c", r#"exec "$@" <&-"#, "sh"];
        assert_eq!(client.run("-n 2 cat").under(&closed).succeed(), "");
        let as_nohup_leaves_it = std::fs::File::create("/dev/null").unwrap();
        assert_eq!(client.run("-n 2 cat").stdin(as_nohup_leaves_it).succeed(), "");
    }

    fn input_that_cannot_be_read_fails_the_job_and_is_no_end_of_file(client) {
        let directory = std::fs::File::open("/").unwrap();
        let outcome = client.run("-n 2").sh("cat && echo $MPICTL_RANK").stdin(directory).finish();
        let ended = client.assert_failed(&outcome, 125, "internal");
        assert!(ended.message().starts_with("cannot read standard input: Is a directory"));
        assert!(!outcome.text().contains('0'), "rank 0 saw an end of its input");
    }
}

#[test]
fn a_hundred_megabytes_reach_a_slow_remote_rank_intact() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    // This length shares no factor with any buffer, so that a lost or repeated piece shows.
    sandbox.write("sent", noise(1_000_003).repeat(100));
    // The rank reads nothing at first, and then in small pieces.
    let script = format!(
        "[ $MPICTL_RANK = 0 ] && exit; echo ready; {GATE}; dd bs=1000 status=none | cmp - sent && echo intact"
    );
    let sent = std::fs::File::open(sandbox.path("sent")).unwrap();
    let mut run = cluster.admin().run("--nodes 2 --stdin 1").sh(&script).stdin(sent).start();
    run.wait_for_output("ready", 1);
    sandbox.write("go", "");
    assert_eq!(run.finish().success(), "ready\nintact\n");
    sandbox.assert_nothing_left();
    for daemon in sandbox.mpictl_processes() {
        assert!(peak_memory(daemon) < 40_000_000, "{daemon} has held {}", peak_memory(daemon));
    }
}

#[test]
fn stdin_none_leaves_the_input_to_the_shell() {
    let sandbox = Sandbox::new();
    let each_line = ["sh", "-c", r#"while read -r line; do "$@" "$line"; done"#, "sh"];
    let run = sandbox.client().run("--stdin none echo").under(&each_line);
    assert_eq!(run.input("a\nb\n").succeed(), "a\nb\n");
}

#[test]
fn a_run_in_the_background_leaves_the_terminal_alone_until_fg() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::open(&sandbox.client());
    let script = format!("echo ready; {GATE}; echo alive; read -r line; echo read $line");
    terminal.press(&format!("$MPICTL run sh -c '{script}' &\n"));
    terminal.expect("ready");
    terminal.press("echo shell $((6 * 7))\n");
    terminal.expect("shell 42");
    sandbox.write("go", "");
    terminal.expect("alive");
    terminal.press("fg\n");
    terminal.expect("$MPICTL run");
    terminal.press("this\n");
    terminal.expect("read this");
}
