//! Says which faults may cause which failures. Any failure that nothing here explains fails the run.

use super::faults::Action::*;
use super::faults::Fault;
use super::hosts::{CLIENT, COORDINATOR};
use super::jobs::{Job, Work};

/// How it reads when no process or thread can be started, in the kernel's words and in mpictl's.
const NO_PIDS: [&str; 3] =
    ["temporarily unavailable", "too many processes", "cannot start a thread"];
/// How a full disk reads, in the kernel's words and in SQLite's.
const NO_ROOM: [&str; 2] = ["No space left", "disk is full"];

fn mentions_no_pids(message: &str) -> bool {
    NO_PIDS.iter().any(|words| message.contains(words))
}

pub fn mentions_full_disk(message: &str) -> bool {
    NO_ROOM.iter().any(|words| message.contains(words))
}

/// Whether this is the verdict of a job that was stopped while nothing could be stored, and whose coordinator then
/// restarted. Such a job does not start again.
pub fn is_lost_cause(message: &str) -> bool {
    message.starts_with("the job was stopped while the coordinator could not write")
}

/// Whether the fault can make this attempt of the job fail with this message.
pub fn explains_failure(fault: &Fault, job: &Job, attempt: u64, message: &str) -> bool {
    let node = format!("n{}", fault.host);
    let names_node = message.contains(&format!("node {node}"));
    let lost = message.starts_with(&format!("node {node} was lost"));
    let any_lost = message.starts_with("node ") && message.contains(" was lost");
    let client_lost = message.starts_with("the job's `mpictl run` was gone");
    let is_long = fault.kind.long || fault.overran();
    let had_started = job.starts().iter().any(|it| it.attempt == attempt && it.node == node);
    // A rank of Open MPI may notice that its peer is dead before mpictl does, and fail first.
    let peer_noticed = job.work == Work::Pmix && message.starts_with("rank ");
    let has_short_lease = job.restartable || job.work == Work::Outliving;
    match (fault.kind.action, fault.host) {
        (Kill | Freeze, COORDINATOR) => is_long && has_short_lease && (any_lost || peer_noticed),
        (Cut, COORDINATOR) => is_long && (any_lost || peer_noticed || client_lost),
        (Cut, CLIENT) => is_long && client_lost,
        (FillDisk, COORDINATOR) => is_lost_cause(message),
        (_, COORDINATOR | CLIENT) => false,
        (Kill | Freeze | Cut, _) if is_long => lost || peer_noticed,
        (Remove, _) => lost || peer_noticed,
        // The agent died between starting a shepherd and giving it the job.
        (Kill, _) => lost && !had_started,
        (KillShepherd, _) => {
            let names_it = message.contains(&format!("(pid {})", fault.shepherd.unwrap()));
            (names_node && names_it)
                || (lost && message.contains("shepherd was gone"))
                || peer_noticed
        }
        (FillDisk, _) => names_node && !had_started && mentions_full_disk(message),
        (LimitPids, _) => {
            let refused_spawn =
                message.contains("exited with code 99") && spawn_lacked_pids(job, &node);
            // An agent at its limit may exit, and libpmix and Open MPI fail in their own ways without threads.
            let agent_exited = lost && !had_started;
            let library_failed = job.work == Work::Pmix && (names_node || peer_noticed);
            (names_node && mentions_no_pids(message))
                || refused_spawn
                || agent_exited
                || library_failed
        }
        (
            Freeze | Cut | Reset | SlowLink | StepClock | Drain | KillJob | SignalJob | StopRun,
            _,
        ) => false,
    }
}

/// Whether the job has a notice that a spawn failed because this node was at its limit on pids.
fn spawn_lacked_pids(job: &Job, node: &str) -> bool {
    let notices = job.shown.iter().flat_map(|status| status["notices"].as_array().unwrap());
    let is_refusal =
        |notice: &str| notice.contains("MPI_Comm_spawn failed") && notice.contains(node);
    notices
        .filter_map(|it| it.as_str())
        .any(|notice| is_refusal(notice) && mentions_no_pids(notice))
}

/// Whether the fault can fail one attempt of a job after another. Any other fault explains only one failure of a job.
pub fn can_repeat(fault: &Fault) -> bool {
    matches!(fault.kind.action, FillDisk | LimitPids)
}

/// Whether the fault can make a command on the client's host fail, or lose its answer.
pub fn explains_refusal(fault: &Fault) -> bool {
    let stops_calls =
        matches!(fault.kind.action, Kill | Cut | Reset | FillDisk | LimitPids | StepClock);
    (stops_calls || fault.kind.replaces_leader) && matches!(fault.host, COORDINATOR | CLIENT)
}

/// Whether the fault can make the daemon on its host exit by itself, with these last words.
pub fn explains_exit(fault: &Fault, log: &str) -> bool {
    match fault.kind.action {
        LimitPids => mentions_no_pids(log),
        // A daemon that runs must bear a full disk, but one that starts may need room.
        FillDisk => log.lines().last().is_some_and(mentions_full_disk),
        _ => false,
    }
}
