//! What can go wrong for a job, and how that is read from a node's report.

use std::time::Duration;

use mpictl_common::ids::UserName;
use mpictl_common::signal::Signal;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, FailureKind, Reason};

use super::Stop;

/// Texts from a node are cut to this many characters.
const MAX_TEXT_CHARS: usize = 2000;

/// Something that went wrong for a job.
pub enum Fault {
    /// A node reported this.
    Reported(FailureKind, pb::Verdict),
    /// A node could not prepare its share, and the other nodes could hold the job.
    Unprepared(pb::Verdict),
    /// The fate of other jobs has decided this one's: its predecessors', its array's or its members'.
    Inherited(pb::Verdict, Stop),
    /// Ranks have died in a job that may go on without them, and this many are left.
    Died {
        verdict: pb::Verdict,
        ranks_left: u32,
    },
    /// An elastic attempt that has run long enough could have more nodes.
    TooSmall {
        nodes: u32,
        possible: u32,
    },
    /// The coordinator found that the attempt cannot go on: it does not fit, it is slow to start, it has
    /// stalled, or one of its barriers can never end.
    CannotProceed(pb::Verdict),
    /// A node with a share of the attempt is lost. `was_silent_first` means that it had gone quiet
    /// before any rank failed.
    NodeLost {
        verdict: pb::Verdict,
        was_silent_first: bool,
    },
    /// A lost share has no lease that runs out, so its ranks may never end and no other attempt is safe.
    RanksUnreachable(pb::Verdict),
    /// A provider is about to take away a node with a share of the attempt.
    Preempted(pb::Verdict),
    /// The ranks that were left to finish have done so, and their shares wait to upload results.
    NothingLeftToFinish,
    /// A share was told to stop for this cause. That is news if the coordinator restarted before it was stored.
    Recalled(pb::StopCause, Stop),
    /// A share was told to stop, and neither it nor the coordinator knows why.
    StoppedForLostCause,
    /// The job's submission could not be stored.
    NotStored(String),
    ProviderFailed(pb::Verdict),
    TimedOut(Duration),
    /// The attached client has been silent for this long.
    ClientLost(Duration),
    Killed {
        signal: Signal,
        skip_grace: bool,
        by: UserName,
        request_id: String,
    },
}

/// The failures in a share's report, in the order that they happened.
pub fn reported_in(report: &pb::Report) -> impl Iterator<Item = Fault> {
    // A kind from a later release reads as `Share`, which is never tolerated.
    let listed = report.failures.iter().map(|failure| (failure.kind(), failure.verdict.clone()));
    // A shepherd of protocol 1 sends no list, and tells only these two kinds apart.
    let kind = if report.fatal { FailureKind::Share } else { FailureKind::RankEndedAfterFinalize };
    let first = report.failure.iter().filter(|_| report.failures.is_empty());
    let all = listed.chain(first.map(move |verdict| (kind, Some(verdict.clone()))));
    all.map(|(kind, verdict)| Fault::Reported(kind, verdict.unwrap_or_default()))
}

/// The fault that a share's report recalls, if the share was told why it must stop.
pub fn recalled_in(report: &pb::Report) -> Option<Fault> {
    let pb::Stop { signal, hurried, cause, .. } = report.stop?;
    let stop = Stop { signal: signal.try_into().unwrap_or(Signal::TERM), skip_grace: hurried };
    Some(Fault::Recalled(cause?, stop))
}

/// Cuts a text from a node to a size that is fit to store.
pub fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

/// Makes a verdict from a node fit to store and to exit with.
pub(super) fn sanitised(verdict: pb::Verdict) -> pb::Verdict {
    match verdict.reason() {
        // This is also how a reason from a later release reads.
        Reason::None => {
            verdict::internal("a node reported a failure that this coordinator does not know")
        }
        _ => pb::Verdict {
            message: shortened(&verdict.message),
            exit_code: verdict.exit_code.min(255),
            ..verdict
        },
    }
}
