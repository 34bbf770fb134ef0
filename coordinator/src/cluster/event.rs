//! What goes into the cluster, and what comes out.

use std::collections::BTreeSet;

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::ids::{AttemptId, JobId, NameError, NodeName, UserName};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

use super::{LargeResult, Record, Rules};

/// Something that has happened.
#[derive(Debug, Clone)]
pub enum Event {
    /// A node has made a new link, which replaces its last. Ask [`super::Cluster::turns_away`]
    /// first.
    LinkUp(NodeName, Box<Hello>),
    LinkDown(NodeName),
    Ping(NodeName, pb::Heartbeat),
    /// A node offers one more free port, in place of one that an attempt has taken.
    FreePort(NodeName, u32),
    /// A node says something about its share of an attempt.
    News(NodeName, AttemptId, Box<pb::news::Kind>),
    /// The node is known to have ended, with its ranks, for this cause.
    NodeGone(NodeName, String),
    /// An admin takes the node out of service for this reason, or with `None` puts it back.
    Drain(NodeName, Option<String>),
    /// The agent says why its node can take no job, or with an empty text that it can.
    Fault(NodeName, String),
    /// These rules hold from now on. Jobs keep the defaults that they were given.
    Rules(Box<Rules>),
    SetPriority(JobId, i32),
    /// The answer to an [`Effect::LookUpEnd`]. With no verdict, the store has no such ended job.
    EndFound(JobId, Option<pb::Verdict>),
    /// An admin removes the node.
    Remove(NodeName),
    /// The agent is stopping for good, and has killed its ranks.
    Goodbye(NodeName),
    /// A repeat of a live job's request makes no job, and has that job acknowledged again.
    Submit {
        job: JobId,
        owner: UserName,
        request_id: String,
        spec: Spec,
    },
    Kill {
        job: JobId,
        signal: Signal,
        /// Skip the grace.
        now: bool,
        by: UserName,
        /// Tells a repeat of this request from a second one. It may be empty.
        request_id: String,
    },
    /// A user asks for a signal to be delivered to the job's ranks.
    Signal(JobId, Signal),
    /// A user asks for the stacks of the job's ranks.
    Trace(JobId),
    /// The job's attached client has sent a heartbeat.
    ClientSpoke {
        job: JobId,
        suspended: bool,
    },
    /// The connection of the job's attached client has closed.
    ClientDown(JobId),
    /// A user detaches the job, or takes it over.
    ChangeClient(JobId, ClientChange),
    /// The outcome of the job's one outstanding [`Effect::Save`].
    Saved(JobId, Result<(), String>),
    /// The outcome of the node's one outstanding [`Effect::SaveNode`] or [`Effect::ForgetNode`].
    NodeSaved(NodeName, Result<(), String>),
    /// A Hello with this epoch did not become a link.
    TurnedAway(Option<pb::Epoch>),
    /// An [`Effect::SaveTerm`] has succeeded.
    TermSaved(u64),
    Provider(ProviderNews),
    /// The agents will be this fixed set. This must come before the job is submitted.
    Expect(Roster),
    /// The job is over, so the agents of a roster are to stop.
    Dismiss,
    /// The coordinator itself did not run for a while, so silence proves nothing.
    WasFrozen,
}

/// What a user asks to be done about a job's client.
#[derive(Debug, Clone, Copy)]
pub enum ClientChange {
    /// With `client`, only if that is the number of the job's client.
    Detach {
        client: Option<u32>,
    },
    TakeOver {
        detach_on_disconnect: bool,
    },
}

/// Something that the caller must do.
#[derive(Debug, Clone)]
pub enum Effect {
    Send(NodeName, Box<pb::to_node::Message>),
    /// Pack a barrier's result on another thread, and send it. Other orders may overtake it.
    SendLargeResult(Box<LargeResult>),
    CloseLink(NodeName),
    /// Store the job, and then answer with [`Event::Saved`].
    Save(JobId, Record),
    /// Read how a job has ended from the store, and answer with [`Event::EndFound`].
    LookUpEnd(JobId),
    /// The cluster has made or restored this member of an array. It is attached if its array was submitted so.
    MemberAdded(JobId, bool),
    /// Store the node, and then answer with [`Event::NodeSaved`].
    SaveNode(NodeName, Box<pb::StoredNode>),
    /// Delete what `SaveNode` stored, and answer in the same way.
    ForgetNode(NodeName),
    /// Everything asked of the node so far is stored, or it could not be for this cause.
    AnswerNode(NodeName, Result<(), String>),
    /// Store all of this but `term` and `writes`, which the store counts. It needs no answer: if it is lost, the
    /// nodes tell the next coordinator.
    SaveEpoch(pb::StoredEpoch),
    /// Raise the stored term to this, and answer with [`Event::TermSaved`] if that succeeds.
    SaveTerm(u64),
    /// A node with no state is lost, so another agent may take its name.
    FreeName(NodeName),
    /// Everything asked of the job so far is stored, so those who asked may be answered.
    Acknowledge(JobId),
    /// What was asked of the job could not be stored, for this cause. It will be tried again.
    Unstored(JobId, String),
    /// The submission could not be stored. The job never existed.
    Reject(JobId, String),
    /// Show this summary to the job's watchers. It may be the same as the last.
    Publish(JobId, Box<pb::JobStatus>),
    /// The attempt has shares on these nodes. It comes again when a spawn adds some.
    AttemptPlaced(AttemptId, Vec<NodeName>),
    AttemptOver(AttemptId),
    /// The attached client is gone for good.
    Detach(JobId),
    /// The job has a new client, or none.
    ClientChanged(JobId, pb::JobClient),
    /// The job has ended. This is the last effect that its watchers need.
    Over(JobId),
    /// The stacks that an [`Event::Trace`] asked for.
    Traced(JobId, Vec<pb::Stack>),
    /// Tell the provider which agents are lacking. It may be the same as the last.
    Wanted(Wanted),
}

/// An agent's first message on a link, once it is checked. `node.proto` describes the fields.
#[derive(Debug, Clone)]
pub struct Hello {
    pub facts: pb::NodeFacts,
    pub incarnation: String,
    pub stateful: bool,
    pub shares: BTreeSet<AttemptId>,
    pub sent_at_ms: u64,
    pub last_epoch: Option<pb::Epoch>,
    pub free_ports: Vec<u32>,
    pub fault: String,
}

impl TryFrom<pb::Hello> for Hello {
    type Error = NameError;

    fn try_from(hello: pb::Hello) -> Result<Self, NameError> {
        Ok(Self {
            shares: hello.shares.iter().map(AttemptId::try_from).collect::<Result<_, _>>()?,
            facts: hello.facts.unwrap_or_default(),
            incarnation: hello.incarnation,
            stateful: hello.stateful,
            sent_at_ms: hello.sent_at_ms,
            last_epoch: hello.last_epoch,
            free_ports: hello.free_ports,
            fault: hello.fault,
        })
    }
}

/// What a provider tells the coordinator of a cluster for one job.
#[derive(Debug, Clone)]
pub enum ProviderNews {
    /// What the provider is waiting for. It is shown in place of the job's own shortfall.
    Progress(String),
    /// Something to tell the user once.
    Notice(String),
    /// This node is about to be taken away, for this cause.
    Preempting(NodeName, String),
    /// The provider has given this node up for this cause, but its ranks may still be running.
    Abandoned(NodeName, String),
    /// The job's agents are suspended, so their silence until now does not count.
    Suspended,
    /// The provider cannot go on.
    Failed(pb::Verdict),
}

impl Effect {
    /// Sends an order about one attempt to a node.
    pub(super) fn order(node: &NodeName, id: AttemptId, kind: pb::order::Kind) -> Self {
        Self::Send(node.clone(), order_message(id, kind).into())
    }
}

/// Wraps an order about one attempt in a message for a node.
pub(crate) fn order_message(id: AttemptId, kind: pb::order::Kind) -> pb::to_node::Message {
    let order = Some(pb::Order { kind: Some(kind) });
    pb::to_node::Message::Order(pb::ShareOrder { id: Some(id.into()), order })
}
