//! Holds a job of two nodes at the moment when only the first has given its result its name.

use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Invocation, Outcome, Process, Testbed, is_stopped, wait_for, wait_until};

/// Each rank writes 1 KiB to a file that is named after the attempt. In the first attempt, rank 0 also
/// prints more than a pipe holds, which delays the commit until the test reads it.
const SCRIPT: &str =
    "head -c 1024 /dev/zero > {OUT}/$MPICTL_ATTEMPT; echo $PPID > shepherd$MPICTL_RANK
    [ $MPICTL_ATTEMPT$MPICTL_RANK != 10 ] || seq 40000";

/// A job in the middle of its commit.
pub struct HalfCommit {
    pub run: Process,
    /// The shepherds of ranks 0 and 1. The second is frozen.
    pub shepherds: [Pid; 2],
}

impl HalfCommit {
    /// Starts `run`, which must have an output `OUT` with a result for each rank. `is_committed` tells
    /// whether rank 0's result has its name.
    pub fn start(bed: &Testbed, run: Invocation, is_committed: impl Fn() -> bool) -> Self {
        let user = bed.user();
        let mut run = run.words("--nodes 2").sh(SCRIPT).stdout(Stdio::piped()).start();
        wait_until("both nodes to have uploaded", || {
            user.json("status").to_string().contains("staging out: 2 KiB of 2 KiB")
                && bed.processes("stage").is_empty()
        });
        let pid = |file| Pid::from_raw(user.sandbox.read(file).trim().parse().unwrap());
        let shepherds = ["shepherd0", "shepherd1"].map(pid);
        // A shepherd that sleeps after its stager has gone has reported the upload.
        wait_for("the second shepherd to be idle", || {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", shepherds[1])).unwrap();
            stat.contains(") S ").then_some(())
        });
        kill(shepherds[1], Signal::SIGSTOP).unwrap();
        wait_until("the second shepherd to stop", || is_stopped(shepherds[1]));
        assert!(!is_committed());
        let mut output = run.take_stdout();
        std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()));
        wait_until("the first result to have its name", is_committed);
        Self { run, shepherds }
    }

    /// Waits until the coordinator has decided to stop the job.
    #[track_caller]
    pub fn wait_until_stopping(bed: &Testbed) {
        let is_stopping = || bed.user().json("status").to_string().contains("stopping: ");
        wait_until("the job to be stopping", is_stopping);
    }

    /// Ends the job with `mpictl kill`, and waits until `run` exits.
    #[track_caller]
    pub fn kill(self, bed: &Testbed) -> Outcome {
        let kill = bed.user().mpictl("kill").arg(bed.user().running_job()).start();
        Self::wait_until_stopping(bed);
        let outcome = self.resume();
        kill.finish().success();
        outcome
    }

    /// Lets the second shepherd go on, and waits until `run` exits.
    #[track_caller]
    pub fn resume(self) -> Outcome {
        kill(self.shepherds[1], Signal::SIGCONT).unwrap();
        self.run.finish()
    }
}
