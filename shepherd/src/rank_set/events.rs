//! What goes into a [`RankSet`], and what comes out.

use std::time::Duration;

use bytes::Bytes;
use mpictl_common::ids::ProcessId;
use mpictl_common::signal::Signal;
use mpictl_common::units::Size;
use mpictl_proto::v1::{self as pb, news, order};

#[cfg(doc)]
use super::RankSet;
use super::{Exit, FileEvent};

/// Something that has happened to the share.
#[derive(Debug, Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "events are handled as they are made")]
pub enum Event {
    Order(order::Kind),
    Beat(pb::Beat),
    /// The agent has connected anew, or asked to hear everything again.
    Repeat,
    /// The agent's control connection has closed.
    AgentGone,
    /// A batch system has sent this signal to the shepherd, and so to the ranks too.
    SignalledBySystem(Signal),
    /// A rank has written something, or is held up until what it wrote can be delivered.
    Wrote,
    /// Kill the ranks, report the node as lost for this cause, and exit.
    Abandon(String),
    /// Limits are in place.
    Prepared,
    /// News from the step that [`Effect::Stage`] last began.
    Files(FileEvent),
    /// The job cannot go on, through no act of a rank.
    Failed(pb::Verdict),
    /// The rank in this slot could not be started.
    Unstartable(usize, pb::Verdict),
    Notice(String),
    /// A warning that holds only if no other share wires up either.
    Unwired(String),
    /// The ranks made files that will be deleted with the job directory. This names one.
    Discarding(String),
    Rank(usize, RankEvent),
    /// Every living local rank of this world is in its barrier, having put this data.
    Contributed {
        world: u32,
        data: Bytes,
    },
    /// Every local participant is in this PMIx collective.
    Collective(pb::Collective),
    /// The sweep that [`Effect::Sweep`] asked for is done.
    Swept,
    /// All output has been acknowledged. This comes only after `Swept`.
    Drained,
}

/// Something that one rank has done.
#[derive(Debug, Clone, PartialEq)]
pub enum RankEvent {
    Started {
        pid: u32,
    },
    Initialized,
    /// It has connected through PMIx, where no single rank is seen to enter a barrier. The first
    /// connection counts as one, since every `MPI_Init` goes on to wait for the whole world.
    Joined,
    EnteredBarrier,
    Finalized,
    Aborted {
        code: i32,
    },
    /// It sent something that is not PMI.
    Violated(String),
    Used(RankUsage),
    /// It passed its limit, and it or one of its processes has been killed for that.
    OutOfMemory {
        limit: Size,
        peak: Size,
    },
    Exited(Exit),
}

/// What a live rank has used so far, and what it uses now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RankUsage {
    pub cpu: Duration,
    pub peak_bytes: u64,
    /// The thousandths of a core that it has used since the last report.
    pub millicores: u32,
    pub held_bytes: u64,
}

/// Something that the driver must do.
#[derive(Debug, Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "only a few exist at a time")]
pub enum Effect {
    /// Send this to the agent. It may be dropped while there is no connection.
    Send(news::Kind),
    /// Signal the process group of every live rank.
    Signal(Signal),
    /// Signal the process group of the rank with this pid.
    SignalRank(u32, Signal),
    /// Pass on the answer to a [`RankSet::ask`]. Each request gets one.
    Answered(pb::Answer),
    /// Another share wants what this process has posted: send `Fetched`.
    Fetch(ProcessId),
    /// The job goes on without these ranks: tell the others, and let barriers end without them.
    Deaths(Vec<pb::Death>),
    /// Give the ranks here an event that a rank elsewhere has raised.
    RaiseEvent(pb::PmixEvent),
    /// The share of this number commits the results that all shares write to.
    Committer(u32),
    /// The ranks are about to be killed: note what they would leave behind.
    Inspect,
    /// Let this world's local ranks out of their barrier.
    ReleaseBarrier { world: u32, data: Bytes },
    /// Ends the oldest [`Event::Collective`] with this id.
    ReleaseCollective(pb::Collective),
    /// End the present step of moving files, and begin this one.
    Stage(Option<pb::StageStep>),
    /// Tell the stager that no rank is left, so that it saves the last checkpoints and ends.
    SaveLast,
    /// The attempt has failed, so the steps that follow make partial results.
    Salvage(pb::Salvage),
    /// Move the outputs out of the job directory.
    KeepResults,
    /// No rank is left: kill their descendants and read what their pipes hold.
    Sweep,
    /// Exit. This is the last effect. An abandoned share cannot count on its agent to clean up.
    Exit { abandoned: bool },
}
