//! Decides how a client ends when its job goes on without it: the message, and the exit code.

use clap::ValueEnum;
use mpictl_common::ids::JobId;
use mpictl_common::verdict;
use mpictl_proto::v1::{ClientState, JobStatus, Verdict};
use nix::sys::signal::Signal;

/// The value of `--on-disconnect`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnDisconnect {
    Kill,
    Detach,
}

/// Returns how the client with this number ends, if `status` shows that the job has moved on from it.
///
/// Only `mpictl detach` gives 0, as `run --detach` does. A script must not take any other parting for the
/// job's success.
pub fn if_replaced(job: JobId, status: &JobStatus, number: u32) -> Option<Verdict> {
    let present = status.client.filter(|present| present.number > number)?;
    // After several changes, the last one need not be the one that this client was left by.
    let state = ClientState::try_from(present.state).ok().filter(|_| present.number == number + 1);
    Some(match state {
        Some(ClientState::Detached) => Verdict { message: detached(job, ""), ..Verdict::default() },
        Some(ClientState::Attached) => {
            verdict::internal(format!("another `mpictl attach` has taken job {job} over"))
        }
        Some(ClientState::Disconnected) | None => {
            verdict::internal(detached(job, " while this client was out of touch"))
        }
    })
}

/// Returns how a client ends that leaves its job because of a hang-up, or of a reader that has closed.
pub fn by_signal(job: JobId, signal: Signal) -> Verdict {
    Verdict { message: detached(job, ""), ..verdict::killed(signal.into(), "") }
}

/// Returns how a client ends that has lost the coordinator for `cause`, and whose job does not depend on it.
pub fn cut_off(job: JobId, cause: &Verdict) -> Verdict {
    let message =
        format!("{}; if the job still runs, `mpictl attach {job}` takes it up", cause.message);
    verdict::internal(message)
}

fn detached(job: JobId, when: &str) -> String {
    format!("job {job} was detached{when}; `mpictl attach {job}` takes it up again")
}
