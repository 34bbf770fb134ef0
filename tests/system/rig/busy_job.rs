//! A job that keeps every mechanism busy until it is told to end: its ranks pass barriers and write
//! numbered lines, and rank 0 is fed input. Whatever happens meanwhile, all of it must arrive once.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::programs::pmi_client;
use super::{Client, Process, wait_until};

const RANKS: usize = 4;

/// A running job, with the clients that watch it.
pub struct BusyJob<'a> {
    client: Client<'a>,
    pub id: String,
    pub run: Process,
    follower: Process,
    waiter: Process,
    /// Dropping the sender ends the input, and the thread returns all that it sent.
    feeder: (mpsc::Sender<()>, JoinHandle<Vec<u8>>),
}

impl<'a> BusyJob<'a> {
    /// Starts the job on two nodes, watched by `run`, `logs --follow` and `wait`.
    pub fn start(client: Client<'a>) -> Self {
        let script =
            r#"exec 3<&0; cat <&3 >input$MPICTL_RANK & "$0" init busy=halt finalize && wait"#;
        let run = client.run(&format!("--nodes 2 -n {RANKS}")).sh(script).arg(pmi_client());
        let mut run = run.stdin(Stdio::piped()).start();
        let (mut pipe, (open, closed)) = (run.take_stdin(), mpsc::channel());
        let feed = std::thread::spawn(move || {
            let (mut sent, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
            while closed.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
                let mut chunk = [0; 3000];
                random.fill(&mut chunk);
                pipe.write_all(&chunk).unwrap();
                sent.extend(chunk);
            }
            sent
        });
        let job = client.running_job();
        let waiter = client.mpictl(&format!("wait {job}")).start();
        let follower = client.mpictl(&format!("logs {job} --follow")).start();
        let mut busy = Self { client, id: job, run, follower, waiter, feeder: (open, feed) };
        busy.wait_for_progress();
        busy
    }

    /// Waits until `run` and `logs --follow` have both printed several more rounds of output.
    #[track_caller]
    pub fn wait_for_progress(&mut self) {
        let enough = self.run.stdout().len().max(self.follower.stdout().len()) + RANKS * 5000;
        for (name, reader) in [("run", &mut self.run), ("logs", &mut self.follower)] {
            wait_until(&format!("more output from `{name}`"), || {
                assert!(reader.is_running(), "`{name}` has exited: {}", reader.stderr());
                reader.stdout().len() > enough
            });
        }
    }

    /// Ends the job, and checks that the first attempt went well for every reader.
    #[track_caller]
    pub fn finish(self) {
        let sandbox = self.client.sandbox;
        sandbox.write("halt", "");
        drop(self.feeder.0);
        let stored = || self.client.mpictl(&format!("logs {}", self.id)).finish();
        for outcome in [self.run.finish(), self.follower.finish(), stored()] {
            assert_eq!(outcome.code, 0, "{}", outcome.stderr);
            assert_no_line_lost(&outcome.text(), 1, RANKS);
        }
        assert_eq!(self.waiter.finish().code, 0);
        let (sent, received) =
            (self.feeder.1.join().unwrap(), std::fs::read(sandbox.path("input0")));
        assert!(!sent.is_empty() && sent == received.unwrap(), "the input differs");
    }
}

/// Checks the output of the step `busy` of `pmi_client`: no rank of any attempt skips or repeats a number, and every rank of
/// `last_attempt` gets to its end. Returns the number of lines.
#[track_caller]
pub fn assert_no_line_lost(output: &str, last_attempt: u64, ranks: usize) -> usize {
    let (mut next, mut ended) = (BTreeMap::new(), 0);
    for line in output.lines() {
        let [attempt, rank, number, filler] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("a damaged line: {line:?}");
        };
        assert!(filler == "end" || filler.len() == 60, "a damaged line: {line:?}");
        let expected: &mut u64 = next.entry((attempt, rank)).or_default();
        assert_eq!(number, expected.to_string(), "attempt {attempt}, rank {rank}");
        *expected += 1;
        ended += usize::from(filler == "end" && attempt == last_attempt.to_string());
    }
    assert_eq!(ended, ranks, "ranks of attempt {last_attempt} with a last line: {next:?}");
    output.lines().count()
}
