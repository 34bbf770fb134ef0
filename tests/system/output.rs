//! Ranks' output on its way to an attached `run`.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::programs::pmi_client;
use crate::rig::{
    Client, GATE, Process, Sandbox, bytes_written, everywhere, noise, peak_memory, wait_until,
};

/// Checks what `pmi_client lines=COUNT` wrote: every line whole, in order, and none missing.
fn assert_whole_lines<'a>(lines: impl Iterator<Item = &'a str>, ranks: usize, count: usize) {
    let fillers: Vec<_> = ('a'..).take(ranks).map(|letter| letter.to_string().repeat(63)).collect();
    let mut next = vec![0; ranks];
    for line in lines {
        assert_eq!(line.len(), 79, "spliced: {line:?}");
        let rank: usize = line[..5].parse().unwrap();
        assert_eq!((line[6..15].parse(), &line[16..]), (Ok(next[rank]), &*fillers[rank]));
        next[rank] += 1;
    }
    assert_eq!(next, vec![count; ranks]);
}

/// Starts two ranks that write without end to a reader that takes nothing, and waits until they
/// are held back. Returns the job's `run` and its id.
fn stalled_flood(client: &Client, options: &str) -> (Process, String) {
    let run = client.run(options).words("-n 2 yes flood").stdout(Stdio::piped()).start();
    let job = client.running_job();
    let ranks = client.rank_pids(&job);
    let (mut last, mut unchanged) = (0, 0);
    wait_until("the ranks to be held back", || {
        let written = ranks.iter().map(|pid| bytes_written(*pid)).sum();
        unchanged = if written > 0 && written == last { unchanged + 1 } else { 0 };
        last = written;
        unchanged == 25
    });
    (run, job)
}

fn wait_until_dead(ranks: &[Pid]) {
    wait_until("the ranks to die", || ranks.iter().all(|pid| kill(*pid, None).is_err()));
}

everywhere! {
    fn stdout_and_stderr_stay_apart(client) {
        let outcome = client.run("-n 2").sh("echo out; echo err >&2").finish();
        assert_eq!((outcome.code, &*outcome.text(), &*outcome.stderr), (0, "out\nout\n", "err\nerr\n"));
    }

    fn any_bytes_pass_unchanged(client) {
        let bytes = [noise(1 << 20), vec![0xff; 200_000]].concat();
        client.sandbox.write("bytes", &bytes);
        let outcome = client.run("-n 2").sh("[ $MPICTL_RANK = 0 ] || cat bytes").finish();
        outcome.success();
        assert!(outcome.stdout == bytes, "{} bytes of {}", outcome.stdout.len(), bytes.len());
    }

    fn eight_ranks_of_100_000_lines_splice_none(client) {
        let printed = client.run("-n 8").arg(pmi_client()).arg("lines=100000").succeed();
        assert_whole_lines(printed.lines(), 8, 100_000);
    }

    fn a_prompt_appears_without_its_newline(client) {
        let script = format!("[ $MPICTL_RANK = 0 ] && exit; printf 'name? '; {GATE}; echo thanks");
        let mut run = client.run("-n 2").sh(&script).start();
        run.wait_for_output("name? ", 1);
        client.sandbox.write("go", "");
        assert_eq!(run.finish().success(), "name? thanks\n");
    }

    fn a_prompt_appears_when_it_ends_a_write_of_whole_blocks(client) {
        for size in [4096, 8192, 65_536] {
            let prompt = format!("\nafter {size} bytes, press Enter");
            let lines = "a line of the menu\n".repeat(size);
            client.sandbox.write("menu", [&lines[..size - prompt.len()], &prompt].concat());
            let script = format!("[ $MPICTL_RANK = 0 ] || dd if=menu bs={size} status=none; exec sleep 600");
            let mut run = client.run("-n 2").sh(&script).start();
            run.wait_for_output(&prompt, 1);
            run.terminate();
        }
    }

    fn a_reader_that_closes_ends_the_job_quietly(client) {
        let mut run = client.run("-n 2 yes").stdout(Stdio::piped()).start();
        let first = BufReader::new(run.take_stdout()).lines().next().unwrap().unwrap();
        let outcome = run.finish();
        assert_eq!((&*first, outcome.code, &*outcome.stderr), ("y", 141, ""));
        outcome.ended().assert_is(141, "killed");
        client.sandbox.assert_nothing_left();
    }

    fn a_stalled_reader_costs_little_memory_and_never_delays_a_kill(client) {
        let (mut run, job) = stalled_flood(client, "--grace 10m");
        let processes = client.sandbox.mpictl_processes();
        assert!(processes.len() >= 2, "a client and a shepherd at least");
        for pid in processes {
            assert!(peak_memory(pid) < 40_000_000, "{pid} has held {} bytes", peak_memory(pid));
        }
        let ranks = client.rank_pids(&job);
        client.mpictl(&format!("kill {job}")).succeed();
        wait_until_dead(&ranks);
        let mut rest = String::new();
        run.take_stdout().read_to_string(&mut rest).unwrap();
        assert!(rest.len() > 65_536, "what was written before the kill is delivered");
        client.assert_failed(&run.finish(), 143, "killed");
    }

    fn signals_end_a_run_whose_reader_never_returns(client) {
        let (run, job) = stalled_flood(client, "");
        let ranks = client.rank_pids(&job);
        run.signal(Signal::SIGINT);
        wait_until_dead(&ranks);
        run.signal(Signal::SIGINT);
        assert_eq!(run.finish().code, 130);
        client.sandbox.assert_nothing_left();
    }
}

#[test]
fn lines_of_64_kib_are_not_spliced() {
    let sandbox = Sandbox::new();
    let lines = ["0", "1", "2", "3"].map(|rank| rank.repeat(65_535));
    for (rank, line) in lines.iter().enumerate() {
        sandbox.write(&format!("long{rank}"), format!("{line}\n").repeat(50));
    }
    let run = sandbox.client().run("-n 4 --local-agents 2").sh("exec cat long$MPICTL_RANK");
    let printed = run.succeed();
    let counts = lines.map(|line| printed.lines().filter(|found| *found == line).count());
    assert_eq!((counts, printed.lines().count()), ([50; 4], 200));
}

#[test]
fn lines_that_stdio_cuts_stay_whole_while_their_ranks_pause() {
    let sandbox = Sandbox::new();
    let text: String =
        (0..1000).map(|step| format!("step {step}: the residual is small\n")).collect();
    sandbox.write("report", &text);
    // The sleep is the pause, which is longer than `run` holds other ranks' lines for an unfinished one.
    let script = "exec <report; dd bs=4096 count=1 status=none; sleep 1; exec cat";
    let lines = sandbox.client().run("-n 2").sh(script).finish().sorted_lines();
    let mut expected: Vec<_> = text.lines().chain(text.lines()).collect();
    expected.sort_unstable();
    assert!(lines == expected);
}

#[test]
fn a_label_starts_every_line_with_its_rank() {
    let sandbox = Sandbox::new();
    let run = sandbox.client().run("-n 4 --local-agents 2 --label");
    let printed = run.arg(pmi_client()).arg("lines=5000").succeed();
    let unlabelled = printed.lines().map(|line| {
        let (label, rest) = line.split_once(' ').unwrap();
        assert_eq!(label, format!("[{}]", &rest[4..5]));
        rest
    });
    assert_whole_lines(unlabelled, 4, 5000);
}
