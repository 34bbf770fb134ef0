//! The commands that the engine takes, and what it does for each. `handle.rs` has a method of the
//! same name for each command, whose comment says what the command means.

use std::collections::HashSet;

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::files::Digest;
use mpictl_common::ids::{AttemptId, JobId, NodeName, ProcessId, UserName};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;
use tokio::sync::{oneshot, watch};

use super::Engine;
use super::job_watchers::{AttachmentId, SaveReceipt};
use super::node_links::{LinkId, NodeLink};
use crate::cluster::{
    ClientChange, Event, ExecRefusal, Hello, JobQuery, LiveUsage, ProviderNews, Refusal, Rules,
    RunningJob, Time, order_message,
};
use crate::metrics::MetricsSnapshot;
use crate::store::WriteOutcome;

/// Where the engine sends the answer to a command.
pub type Reply<T> = oneshot::Sender<T>;

/// The number of a client that only reads an ended job. No later client replaces it, and no job waits for it.
pub const ONLOOKER: u32 = u32::MAX;

/// A checked job that a user wants to run.
pub struct Submission {
    pub job: JobId,
    pub owner: UserName,
    /// The client's own name for this request, which makes a repeat harmless.
    pub request_id: String,
    pub spec: Spec,
}

/// A user's request to end a job.
pub struct Kill {
    pub job: JobId,
    pub signal: Signal,
    /// The ranks get no grace.
    pub now: bool,
    pub by: UserName,
    /// Tells a repeat of this request from a second one. It may be empty.
    pub request_id: String,
}

/// What came of a request to change a job's client.
pub struct ClientChanged {
    /// The number of the job's new client. `None` if nothing was changed.
    pub number: Option<u32>,
    pub pty_rank: Option<u32>,
    pub receipt: SaveReceipt,
}

/// A job cannot do without its `run`, which writes this result.
pub struct NeedsSubmitter(pub String);

/// What a node can say on its control link after its Hello.
pub enum NodeMessage {
    Ping(pb::Heartbeat),
    FreePort(u32),
    News(AttemptId, Box<pb::news::Kind>),
    Fault(String),
    Leaving,
    Goodbye,
}

pub enum Command {
    // A user changes a job.
    Submit(Box<Submission>, Reply<Result<(JobId, SaveReceipt), Refusal>>),
    Kill(Kill, Reply<SaveReceipt>),
    SetPriority(JobId, i32, Reply<SaveReceipt>),
    Signal(JobId, Signal),
    Stacks(JobId, Reply<Vec<pb::Stack>>),
    ChangeClient(JobId, ClientChange, Reply<Result<ClientChanged, NeedsSubmitter>>),
    OpenExec(AttemptId, NodeName, pb::OpenExec),

    // A service reads the state.
    Plan(Box<Spec>, UserName, Reply<Result<pb::PlanResponse, Refusal>>),
    JobStatus(JobId, Reply<Option<pb::JobStatus>>),
    JobSummary(JobId, Reply<Option<pb::JobStatus>>),
    LiveJobs(Box<JobQuery>, Reply<(Vec<pb::JobStatus>, u64)>),
    LiveUsage(Reply<(Time, Vec<LiveUsage>)>),
    Loads(Reply<(Time, Vec<RunningJob>)>),
    RunningCount(Reply<usize>),
    Now(Reply<Time>),
    WatchJob(JobId, Reply<Option<watch::Receiver<pb::JobStatus>>>),
    JobOnNode(NodeName, AttemptId, Reply<Option<(UserName, Spec)>>),
    ExecTarget(JobId, ProcessId, Reply<Result<(AttemptId, NodeName), ExecRefusal>>),
    NeededInputs(UserName, Reply<HashSet<Digest>>),
    Node(NodeName, Reply<Option<pb::NodeStatus>>),
    Nodes(Reply<Vec<pb::NodeStatus>>),
    Metrics(Reply<MetricsSnapshot>),
    HealthCheck(Reply<()>),

    // An attached client comes, speaks and goes.
    AttachClient(JobId, u32, Reply<Option<AttachmentId>>),
    ClientSpoke { job: JobId, id: AttachmentId, suspended: bool, reply: Reply<Option<SaveReceipt>> },
    ClientDown(JobId, AttachmentId),

    // A node comes, speaks and goes.
    OpenLink(NodeName, Box<Hello>, NodeLink, Reply<Option<LinkId>>),
    NodeSpoke(NodeName, LinkId, NodeMessage),
    LinkClosed(NodeName, LinkId),

    // An admin changes the rules or a node.
    SetRules(Box<Rules>),
    DrainNode { node: NodeName, reason: Option<String>, reply: Reply<Option<SaveReceipt>> },
    RemoveNode(NodeName, Reply<Option<SaveReceipt>>),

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
            Command::Kill(Kill { job, signal, now, by, request_id }, reply) => {
                self.apply(Event::Kill { job, signal, now, by, request_id });
                answer(reply, self.watchers.await_save(job));
            }
            Command::SetPriority(job, priority, reply) => {
                self.apply(Event::SetPriority(job, priority));
                answer(reply, self.watchers.await_save(job));
            }
            Command::Signal(job, signal) => self.apply(Event::Signal(job, signal)),
            Command::Stacks(job, reply) => {
                self.watchers.await_stacks(job, reply);
                self.apply(Event::Trace(job));
            }
            Command::ChangeClient(job, change, reply) => {
                answer(reply, self.change_client(job, change))
            }
            Command::OpenExec(id, node, open) => {
                if self
                    .links
                    .send(&node, order_message(id, pb::order::Kind::OpenExec(open)))
                    .is_err()
                {
                    self.close_link(&node);
                }
            }

            Command::Plan(spec, owner, reply) => {
                let (cluster, _) = self.cluster_now();
                answer(reply, cluster.vet(&owner, *spec).map(|spec| cluster.plan(&spec, &owner)));
            }
            Command::JobStatus(job, reply) => answer(reply, self.cluster_now().0.status(job)),
            Command::JobSummary(job, reply) => answer(reply, self.cluster.summary(job)),
            Command::LiveJobs(query, reply) => answer(reply, self.cluster_now().0.list(&query)),
            Command::LiveUsage(reply) => {
                let (cluster, now) = self.cluster_now();
                answer(reply, (now, cluster.live_usage()));
            }
            Command::Loads(reply) => answer(reply, (self.clock.now(), self.cluster.loads())),
            Command::RunningCount(reply) => answer(reply, self.cluster.running_count()),
            Command::Now(reply) => answer(reply, self.clock.now()),
            Command::WatchJob(job, reply) => answer(reply, self.watchers.watch_summary(job)),
            Command::JobOnNode(node, id, reply) => {
                answer(reply, self.cluster.job_on_node(&node, id))
            }
            Command::ExecTarget(job, process, reply) => {
                answer(reply, self.cluster.exec_target(job, process))
            }
            Command::NeededInputs(user, reply) => answer(reply, self.cluster.needed_content(&user)),
            Command::Node(node, reply) => answer(reply, self.cluster.node_status(&node)),
            Command::Nodes(reply) => answer(reply, self.cluster.node_statuses()),
            Command::Metrics(reply) => {
                let (nodes, jobs) = (self.cluster.node_statuses(), self.cluster.summaries());
                answer(reply, MetricsSnapshot { totals: self.totals.clone(), nodes, jobs });
            }
            Command::HealthCheck(reply) => answer(reply, ()),

            Command::AttachClient(job, number, reply) => {
                let is_current = self
                    .cluster
                    .client_number(job)
                    .is_none_or(|it| (it..ONLOOKER).contains(&number));
                answer(reply, is_current.then(|| self.watchers.attach(job)));
            }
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

            Command::SetRules(rules) => self.apply(Event::Rules(rules)),
            Command::DrainNode { node, reason, reply } => {
                answer(reply, self.change_node(node.clone(), Event::Drain(node, reason)));
            }
            Command::RemoveNode(node, reply) => {
                answer(reply, self.change_node(node.clone(), Event::Remove(node)));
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

    fn submit(&mut self, submission: Submission) -> Result<(JobId, SaveReceipt), Refusal> {
        let Submission { job, owner, request_id, mut spec } = submission;
        let first = self.cluster.job_of_request(&owner, &request_id);
        if first.is_none() {
            spec = self.cluster.vet(&owner, spec)?;
        }
        let attached = !spec.message().detached;
        self.apply(Event::Submit { job, owner, request_id, spec });
        if first.is_none() {
            self.track_job(job, attached);
        }
        let job = first.unwrap_or(job);
        Ok((job, self.watchers.await_save(job)))
    }

    fn change_client(
        &mut self,
        job: JobId,
        change: ClientChange,
    ) -> Result<ClientChanged, NeedsSubmitter> {
        if let Some(uri) = self.cluster.output_for_submitter(job) {
            return Err(NeedsSubmitter(uri.to_owned()));
        }
        let before = self.cluster.client_number(job);
        self.apply(Event::ChangeClient(job, change));
        let number = self.cluster.client_number(job).filter(|number| Some(*number) != before);
        if number.is_some() {
            self.watchers.drop_attachment(job);
        }
        let pty_rank = self.cluster.pty_rank(job);
        Ok(ClientChanged { number, pty_rank, receipt: self.watchers.await_save(job) })
    }

    /// Applies an admin's change to a node. Returns `None` if there is no such node.
    fn change_node(&mut self, node: NodeName, change: Event) -> Option<SaveReceipt> {
        if !self.cluster.has_node(&node) {
            return None;
        }
        // An answer that is still to be sent is about an earlier change, so it goes out first.
        self.drain_effects();
        self.apply(change);
        let (sender, receipt) = oneshot::channel();
        self.node_receipts.entry(node).or_default().push(sender);
        Some(receipt)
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
        if self.cluster.turns_away(&node, &hello) {
            self.apply(Event::TurnedAway(hello.last_epoch));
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
                NodeMessage::News(attempt, news) => Event::News(node, attempt, news),
                NodeMessage::FreePort(port) => Event::FreePort(node, port),
                NodeMessage::Fault(fault) => {
                    match fault.is_empty() {
                        true => tracing::info!(%node, "node has passed its check"),
                        false => tracing::warn!(%node, ?fault, "node has drained itself"),
                    }
                    Event::Fault(node, fault)
                }
                NodeMessage::Leaving => Event::Provider(ProviderNews::Preempting(
                    node,
                    "its agent was told to stop".into(),
                )),
                NodeMessage::Goodbye => Event::Goodbye(node),
            });
        }
    }
}

/// Sends the answer to a command. The caller may have stopped waiting, which is no error.
fn answer<T>(reply: Reply<T>, value: T) {
    let _ = reply.send(value);
}
