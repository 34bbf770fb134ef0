//! The commands that the engine takes, and what it does for each. `handle.rs` has a method of the
//! same name for each command, whose comment says what the command means.

use std::collections::HashSet;

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::files::Digest;
use mpictl_common::ids::{AttemptId, JobId, NodeName, UserName};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;
use tokio::sync::{oneshot, watch};

use super::Engine;
use super::job_watchers::{AttachmentId, SaveReceipt};
use super::node_links::{LinkId, NodeLink};
use crate::cluster::{Event, Hello, ProviderNews, QueueFull};
use crate::metrics::MetricsSnapshot;
use crate::store::WriteOutcome;

/// Where the engine sends the answer to a command.
pub type Reply<T> = oneshot::Sender<T>;

/// A checked job that a user wants to run.
pub struct Submission {
    pub job: JobId,
    pub owner: UserName,
    /// The client's own name for this request, which makes a repeat harmless.
    pub request_id: String,
    pub spec: Spec,
}

/// What a node can say on its control link after its Hello.
pub enum NodeMessage {
    Ping(pb::Heartbeat),
    News(AttemptId, Box<pb::news::Kind>),
    Goodbye,
}

pub enum Command {
    // A user changes a job.
    Submit(Box<Submission>, Reply<Result<SaveReceipt, QueueFull>>),
    Kill { job: JobId, signal: Signal, now: bool, by: UserName, reply: Reply<SaveReceipt> },
    Signal(JobId, Signal),
    Stacks(JobId, Reply<Vec<pb::Stack>>),

    // A service reads the state.
    Plan(Box<Spec>, UserName, Reply<pb::PlanResponse>),
    JobStatus(JobId, Reply<Option<pb::JobStatus>>),
    JobSummary(JobId, Reply<Option<pb::JobStatus>>),
    LiveJobs(Reply<Vec<pb::JobStatus>>),
    WatchJob(JobId, Reply<Option<watch::Receiver<pb::JobStatus>>>),
    JobOnNode(NodeName, AttemptId, Reply<Option<(UserName, Spec)>>),
    NeededInputs(UserName, Reply<HashSet<Digest>>),
    Nodes(Reply<Vec<pb::NodeStatus>>),
    Metrics(Reply<MetricsSnapshot>),
    HealthCheck(Reply<()>),

    // An attached client comes, speaks and goes.
    AttachClient(JobId, Reply<AttachmentId>),
    ClientSpoke { job: JobId, id: AttachmentId, suspended: bool, reply: Reply<Option<SaveReceipt>> },
    ClientDown(JobId, AttachmentId),

    // A node comes, speaks and goes.
    OpenLink(NodeName, Box<Hello>, NodeLink, Reply<Option<LinkId>>),
    NodeSpoke(NodeName, LinkId, NodeMessage),
    LinkClosed(NodeName, LinkId),

    // An admin changes a node.
    DrainNode { node: NodeName, draining: bool, reply: Reply<bool> },
    RemoveNode(NodeName, Reply<bool>),

    // A provider follows the demand, and reports on its agents.
    WatchWanted(Reply<watch::Receiver<Wanted>>),
    WatchLinkCount(Reply<watch::Receiver<usize>>),
    ProviderSpoke(ProviderNews),
    NodeGone(NodeName, String),
    ExpectRoster(Roster),
    DismissRoster,

    // The store's thread reports a commit.
    ReportWrites(Vec<WriteOutcome>),
}

impl Engine {
    /// Runs one command. Its effects are carried out after the whole batch of commands.
    pub(super) fn execute(&mut self, command: Command) {
        match command {
            Command::Submit(submission, reply) => answer(reply, self.submit(*submission)),
            Command::Kill { job, signal, now, by, reply } => {
                self.apply(Event::Kill { job, signal, now, by });
                answer(reply, self.watchers.await_save(job));
            }
            Command::Signal(job, signal) => self.apply(Event::Signal(job, signal)),
            Command::Stacks(job, reply) => {
                self.watchers.await_stacks(job, reply);
                self.apply(Event::Trace(job));
            }

            Command::Plan(spec, owner, reply) => answer(reply, self.cluster.plan(&spec, &owner)),
            Command::JobStatus(job, reply) => answer(reply, self.cluster.status(job)),
            Command::JobSummary(job, reply) => answer(reply, self.cluster.summary(job)),
            Command::LiveJobs(reply) => answer(reply, self.cluster.summaries()),
            Command::WatchJob(job, reply) => answer(reply, self.watchers.watch_summary(job)),
            Command::JobOnNode(node, id, reply) => {
                answer(reply, self.cluster.job_on_node(&node, id))
            }
            Command::NeededInputs(user, reply) => answer(reply, self.cluster.needed_content(&user)),
            Command::Nodes(reply) => answer(reply, self.cluster.node_statuses()),
            Command::Metrics(reply) => {
                let (nodes, jobs) = (self.cluster.node_statuses(), self.cluster.summaries());
                answer(reply, MetricsSnapshot { totals: self.totals.clone(), nodes, jobs });
            }
            Command::HealthCheck(reply) => answer(reply, ()),

            Command::AttachClient(job, reply) => answer(reply, self.watchers.attach(job)),
            Command::ClientSpoke { job, id, suspended, reply } => {
                answer(reply, self.client_spoke(job, id, suspended));
            }
            Command::ClientDown(job, id) => {
                if self.watchers.is_attached(job, id) {
                    self.apply(Event::ClientDown(job));
                }
            }

            Command::OpenLink(node, hello, link, reply) => {
                answer(reply, self.open_link(node, hello, link));
            }
            Command::NodeSpoke(node, id, message) => self.node_spoke(node, id, message),
            Command::LinkClosed(node, id) => {
                if self.links.is_current(&node, id) {
                    self.close_link(&node);
                }
            }

            Command::DrainNode { node, draining, reply } => {
                let known = self.cluster.has_node(&node);
                self.apply(Event::Drain(node, draining));
                answer(reply, known);
            }
            Command::RemoveNode(node, reply) => {
                let known = self.cluster.has_node(&node);
                self.apply(Event::Remove(node));
                answer(reply, known);
            }

            Command::WatchWanted(reply) => answer(reply, self.wanted.subscribe()),
            Command::WatchLinkCount(reply) => answer(reply, self.links.watch_count()),
            Command::ProviderSpoke(news) => self.apply(Event::Provider(news)),
            Command::NodeGone(node, cause) => self.apply(Event::NodeGone(node, cause)),
            Command::ExpectRoster(roster) => self.apply(Event::Expect(roster)),
            Command::DismissRoster => self.apply(Event::Dismiss),

            Command::ReportWrites(outcomes) => self.apply_write_outcomes(outcomes),
        }
    }

    fn submit(&mut self, submission: Submission) -> Result<SaveReceipt, QueueFull> {
        self.cluster.check_room(&submission.owner, &submission.spec)?;
        let Submission { job, owner, request_id, spec } = submission;
        let attached = !spec.message().detached;
        self.apply(Event::Submit { job, owner, request_id, spec });
        self.track_job(job, attached);
        Ok(self.watchers.await_save(job))
    }

    fn client_spoke(
        &mut self,
        job: JobId,
        id: AttachmentId,
        suspended: bool,
    ) -> Option<SaveReceipt> {
        if !self.watchers.is_attached(job, id) {
            return None;
        }
        self.apply(Event::ClientSpoke { job, suspended });
        Some(self.watchers.await_save(job))
    }

    fn open_link(&mut self, node: NodeName, hello: Box<Hello>, link: NodeLink) -> Option<LinkId> {
        // Whatever is still to be sent was meant for the old link, so it goes out first.
        self.drain_effects();
        if self.cluster.is_overtaken(&node, &hello) {
            return None;
        }
        let id = self.links.insert(node.clone(), link);
        self.apply(Event::LinkUp(node, hello));
        Some(id)
    }

    fn node_spoke(&mut self, node: NodeName, id: LinkId, message: NodeMessage) {
        if self.links.is_current(&node, id) {
            self.apply(match message {
                NodeMessage::Ping(heartbeat) => Event::Ping(node, heartbeat),
                NodeMessage::News(attempt, news) => Event::News(node, attempt, *news),
                NodeMessage::Goodbye => Event::Goodbye(node),
            });
        }
    }
}

/// Sends the answer to a command. The caller may have stopped waiting, which is no error.
fn answer<T>(reply: Reply<T>, value: T) {
    let _ = reply.send(value);
}
