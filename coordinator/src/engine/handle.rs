//! How other tasks reach the engine. Each method sends the command of the same name.
//!
//! The engine knows only live jobs. A job that has ended must be looked for in the store.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::files::Digest;
use mpictl_common::ids::{AttemptId, JobId, NodeName, ProcessId, UserName};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;

use super::commands::{
    ClientChanged, Command, Kill, NeedsSubmitter, NodeMessage, Reply, Submission,
};
use super::job_watchers::{AttachmentId, SaveReceipt};
use super::node_links::{LinkId, NodeLink};
use super::{Engine, MAX_QUEUED_COMMANDS, lock};
use crate::cluster::{
    ClientChange, ExecRefusal, Hello, JobQuery, LiveUsage, ProviderNews, Refusal, Rules,
    RunningJob, Time,
};
use crate::metrics::MetricsSnapshot;
use crate::store::WriteOutcome;

/// The engine's task has ended. That happens only when the runtime stops, or the coordinator steps down.
#[derive(Debug, thiserror::Error)]
#[error("the coordinator is shutting down")]
pub struct EngineStopped;

impl From<EngineStopped> for Status {
    fn from(error: EngineStopped) -> Self {
        Self::unavailable(error.to_string())
    }
}

type Answer<T> = Result<T, EngineStopped>;

/// The sending end of the engine's queue of commands. Clones share the queue.
#[derive(Clone)]
pub struct EngineHandle {
    commands: mpsc::Sender<Command>,
    /// The engine itself, once it has started.
    engine: EngineSlot,
}

/// The receiving end of the engine's queue of commands.
pub struct Inbox {
    pub(super) commands: mpsc::Receiver<Command>,
    pub(super) engine: EngineSlot,
}

type EngineSlot = Arc<OnceLock<Weak<Mutex<Engine>>>>;

/// Makes the engine's queue. It comes before the engine, because the engine's store needs a handle.
pub fn channel() -> (EngineHandle, Inbox) {
    let (sender, receiver) = mpsc::channel(MAX_QUEUED_COMMANDS);
    let engine = EngineSlot::default();
    (
        EngineHandle { commands: sender, engine: engine.clone() },
        Inbox { commands: receiver, engine },
    )
}

impl EngineHandle {
    /// Adds a job to the queue, or finds the live job that the same request has made. The job exists
    /// only once the receipt says that it is stored.
    pub async fn submit(
        &self,
        submission: Submission,
    ) -> Answer<Result<(JobId, SaveReceipt), Refusal>> {
        self.request(|reply| Command::Submit(Box::new(submission), reply)).await
    }

    /// Ends a job.
    pub async fn kill(&self, kill: Kill) -> Answer<SaveReceipt> {
        self.request(|reply| Command::Kill(kill, reply)).await
    }

    /// Changes a job's priority.
    pub async fn set_priority(&self, job: JobId, priority: i32) -> Answer<SaveReceipt> {
        self.request(|reply| Command::SetPriority(job, priority, reply)).await
    }

    /// Delivers a signal to a job's ranks.
    pub async fn signal(&self, job: JobId, signal: Signal) {
        self.send(Command::Signal(job, signal)).await;
    }

    /// Has a job's ranks traced, and waits for their stacks. There are none if the job ends first.
    pub async fn stacks(&self, job: JobId) -> Answer<Vec<pb::Stack>> {
        let (reply, stacks) = oneshot::channel();
        self.commands.send(Command::Stacks(job, reply)).await.map_err(|_| EngineStopped)?;
        Ok(stacks.await.unwrap_or_default())
    }

    /// Detaches a job, or gives it a new client.
    pub async fn change_client(
        &self,
        job: JobId,
        change: ClientChange,
    ) -> Answer<Result<ClientChanged, NeedsSubmitter>> {
        self.request(|reply| Command::ChangeClient(job, change, reply)).await
    }

    /// Returns the attempt and the node to which a command beside this rank would go.
    pub async fn exec_target(
        &self,
        job: JobId,
        process: ProcessId,
    ) -> Answer<Result<(AttemptId, NodeName), ExecRefusal>> {
        self.request(|reply| Command::ExecTarget(job, process, reply)).await
    }

    /// Sends a node the order to serve a command. It is dropped if the node has no link.
    pub async fn open_exec(&self, id: AttemptId, node: NodeName, ticket: u64) {
        self.send(Command::OpenExec(id, node, pb::OpenExec { ticket })).await;
    }

    /// Says where a job would be placed, without submitting it.
    pub async fn plan(
        &self,
        spec: Spec,
        owner: UserName,
    ) -> Answer<Result<pb::PlanResponse, Refusal>> {
        self.request(|reply| Command::Plan(Box::new(spec), owner, reply)).await
    }

    /// Returns a live job's status, with its shares and ranks.
    pub async fn job_status(&self, job: JobId) -> Answer<Option<pb::JobStatus>> {
        self.ask(|reply| Command::JobStatus(job, reply)).await
    }

    /// Returns a live job's summary, which is its status without shares and ranks.
    pub async fn job_summary(&self, job: JobId) -> Answer<Option<pb::JobStatus>> {
        self.request(|reply| Command::JobSummary(job, reply)).await
    }

    /// Returns the summaries of the live jobs that a query asks for, and how many waiting ones are left out.
    pub async fn live_jobs(&self, query: JobQuery) -> Answer<(Vec<pb::JobStatus>, u64)> {
        self.ask(|reply| Command::LiveJobs(Box::new(query), reply)).await
    }

    /// Returns the time, and the usage of each live job that has started.
    pub async fn live_usage(&self) -> Answer<(Time, Vec<LiveUsage>)> {
        self.request(Command::LiveUsage).await
    }

    /// Returns the time, and what the ranks of each running job use now.
    pub async fn loads(&self) -> Answer<(Time, Vec<RunningJob>)> {
        self.request(Command::Loads).await
    }

    pub async fn running_count(&self) -> Answer<usize> {
        self.request(Command::RunningCount).await
    }

    /// Reads the clock that the times of jobs are on.
    pub async fn now(&self) -> Answer<Time> {
        self.request(Command::Now).await
    }

    /// Follows a live job's summary. The channel closes when the job is over.
    pub async fn watch_job(&self, job: JobId) -> Answer<Option<watch::Receiver<pb::JobStatus>>> {
        self.request(|reply| Command::WatchJob(job, reply)).await
    }

    /// Returns a job's owner and specification, if the node holds a share of this attempt.
    pub async fn job_on_node(
        &self,
        node: NodeName,
        id: AttemptId,
    ) -> Answer<Option<(UserName, Spec)>> {
        self.request(|reply| Command::JobOnNode(node, id, reply)).await
    }

    /// Returns the checksums of the uploaded files that a user's live jobs need.
    pub async fn needed_inputs(&self, user: UserName) -> Answer<HashSet<Digest>> {
        self.request(|reply| Command::NeededInputs(user, reply)).await
    }

    pub async fn node(&self, node: NodeName) -> Answer<Option<pb::NodeStatus>> {
        self.request(|reply| Command::Node(node, reply)).await
    }

    /// Returns the status of every node.
    pub async fn nodes(&self) -> Answer<Vec<pb::NodeStatus>> {
        self.ask(Command::Nodes).await
    }

    /// Returns everything that the metrics show, as of one moment.
    pub async fn metrics(&self) -> Answer<MetricsSnapshot> {
        self.request(Command::Metrics).await
    }

    /// Waits until the engine has reached this command, which shows that it is running.
    pub async fn health_check(&self) -> Answer<()> {
        self.request(Command::HealthCheck).await
    }

    /// Makes the caller the job's attached client, in place of any earlier one. Returns `None` if the
    /// job has moved on from the client with this number.
    pub async fn attach_client(&self, job: JobId, number: u32) -> Answer<Option<AttachmentId>> {
        self.request(|reply| Command::AttachClient(job, number, reply)).await
    }

    /// Reports a client's heartbeat. Returns `None` if the client was replaced or the job is over.
    pub async fn client_spoke(
        &self,
        job: JobId,
        id: AttachmentId,
        suspended: bool,
    ) -> Answer<Option<SaveReceipt>> {
        self.request(|reply| Command::ClientSpoke { job, id, suspended, reply }).await
    }

    /// Reports that a client's call has ended. Nothing happens if the client was replaced.
    pub async fn client_down(&self, job: JobId, id: AttachmentId) {
        self.send(Command::ClientDown(job, id)).await;
    }

    /// Makes `link` the node's control link, in place of any earlier one. If the cluster turns
    /// the Hello away, this closes `link` and returns `None`.
    pub async fn open_link(
        &self,
        node: NodeName,
        hello: Hello,
        link: NodeLink,
    ) -> Answer<Option<LinkId>> {
        self.request(|reply| Command::OpenLink(node, Box::new(hello), link, reply)).await
    }

    /// Passes on a node's message. It is dropped if its link was replaced or closed.
    pub async fn node_spoke(&self, node: NodeName, id: LinkId, message: NodeMessage) {
        self.send(Command::NodeSpoke(node, id, message)).await;
    }

    /// Reports that a node's call has ended. Nothing happens if its link was replaced.
    pub async fn link_closed(&self, node: NodeName, id: LinkId) {
        self.send(Command::LinkClosed(node, id)).await;
    }

    /// Replaces the operator's rules.
    pub async fn set_rules(&self, rules: Rules) {
        self.send(Command::SetRules(Box::new(rules))).await;
    }

    /// Keeps a node from new jobs for this reason, or with `None` lets it have them. Returns `None` if there is
    /// no such node.
    pub async fn drain_node(
        &self,
        node: NodeName,
        reason: Option<String>,
    ) -> Answer<Option<SaveReceipt>> {
        self.request(|reply| Command::DrainNode { node, reason, reply }).await
    }

    /// Takes a node out of the cluster. Returns `None` if there is no such node.
    pub async fn remove_node(&self, node: NodeName) -> Answer<Option<SaveReceipt>> {
        self.request(|reply| Command::RemoveNode(node, reply)).await
    }

    /// Follows the agents that the cluster wants from its provider.
    pub async fn watch_wanted(&self) -> Answer<watch::Receiver<Wanted>> {
        self.request(Command::WatchWanted).await
    }

    /// Follows the number of nodes that have a control link.
    pub async fn watch_link_count(&self) -> Answer<watch::Receiver<usize>> {
        self.request(Command::WatchLinkCount).await
    }

    /// Passes on what the provider says about the agents that it was asked for.
    pub async fn provider_spoke(&self, news: ProviderNews) {
        self.send(Command::ProviderSpoke(news)).await;
    }

    /// Reports that a node is known to have ended, and its ranks with it.
    pub async fn node_gone(&self, node: NodeName, cause: String) {
        self.send(Command::NodeGone(node, cause)).await;
    }

    /// Says that the agents are a fixed set. It must come before the job.
    pub async fn expect_roster(&self, roster: Roster) {
        self.send(Command::ExpectRoster(roster)).await;
    }

    /// Tells the agents of the fixed set to stop.
    pub async fn dismiss_roster(&self) {
        self.send(Command::DismissRoster).await;
    }

    /// Reports the outcomes of a commit. It blocks, so only the store's own thread may call it.
    pub fn report_writes(&self, outcomes: Vec<WriteOutcome>) {
        let _ = self.commands.blocking_send(Command::ReportWrites(outcomes));
    }

    /// Queues a command, waiting for room. If the engine has stopped, the command is dropped.
    async fn send(&self, command: Command) {
        let _ = self.commands.send(command).await;
    }

    /// Queues a command that has a reply channel, and waits for the answer.
    async fn request<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Answer<T> {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply)).await;
        answer.await.map_err(|_| EngineStopped)
    }

    /// Runs a command that only shows a user something, on the caller's task. The engine's own task may be waiting
    /// for its turn behind those of thousands of nodes.
    async fn ask<T>(&self, question: impl FnOnce(Reply<T>) -> Command) -> Answer<T> {
        let (reply, answer) = oneshot::channel();
        let engine = self.engine.get().and_then(Weak::upgrade).ok_or(EngineStopped)?;
        lock(&engine).run_batch([question(reply)])?;
        answer.await.map_err(|_| EngineStopped)
    }
}
