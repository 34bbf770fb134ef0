//! The `Exec` service, which joins a user's Run call to the Serve call of a node. `exec.proto` gives the
//! protocol. No byte of a command passes through the engine.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::{AttemptId, NodeName, ProcessId};
use mpictl_common::spec::MAX_BYTES;
use mpictl_common::units::{Size, show_duration};
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::exec_server::Exec;
use mpictl_proto::v1::{self as pb, from_command, to_command};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::jobs::require_ranks;
use super::{first_message, wrong_first_message};
use crate::Coordinator;
use crate::cluster::ExecRefusal;
use crate::engine::EngineHandle;
use crate::streams::replies;

/// How long a node has to make its call. It is less than a client waits for an answer.
const NODE_TIMEOUT: Duration = Duration::from_secs(10);
/// Each time that a command has been silent for this long, its node must still hold the job.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The Run calls that wait for their node's call, by node and ticket. Clones share them.
#[derive(Clone, Default)]
pub struct AwaitedNodes(Arc<Mutex<HashMap<TicketKey, oneshot::Sender<NodeCall>>>>);

type TicketKey = (NodeName, u64);

/// Both directions of a Serve call. Dropping it ends the call.
struct NodeCall {
    inbound: Streaming<pb::FromCommand>,
    outbound: mpsc::Sender<pb::ToCommand>,
}

/// Takes a ticket back when its Run call stops waiting.
struct Ticket<'a>(&'a AwaitedNodes, TicketKey);

impl AwaitedNodes {
    fn lock(&self) -> MutexGuard<'_, HashMap<TicketKey, oneshot::Sender<NodeCall>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

#[tonic::async_trait]
impl Exec for Coordinator {
    type RunStream = BoxStream<pb::FromCommand>;
    type ServeStream = BoxStream<pb::ToCommand>;

    async fn run(
        &self,
        request: Request<Streaming<pb::ToCommand>>,
    ) -> Result<Response<Self::RunStream>, Status> {
        let caller = Identity::user(&request)?;
        let mut from_user = request.into_inner();
        let Some(to_command::Message::Start(start)) = first_message(&mut from_user).await?.message
        else {
            return Err(wrong_first_message());
        };
        let (job, process) = (start.job.parse()?, ProcessId::from(start.process));
        require_ranks(&self.authorize_owner(&caller, job).await?, "run a command beside")?;
        check_command(&start)?;
        let target = self.engine.exec_target(job, process).await?;
        let (id, node) = target.map_err(|it| Status::failed_precondition(it.to_string()))?;
        self.audit(&caller, "exec", format!("{job} beside rank {process} on {node}"));
        let NodeCall { inbound, outbound } = self.call_node(id, &node).await?;

        let (to_user, queued) = mpsc::channel(1);
        let share = Share { engine: self.engine.clone(), id, node, process };
        Ok(Response::new(replies::from_task(queued, async move {
            tokio::select! {
                () = forward_input(start, from_user, outbound) => {}
                () = share.forward_output(inbound, &to_user) => {}
                () = to_user.closed() => {}
            }
            Ok(())
        })))
    }

    async fn serve(
        &self,
        request: Request<Streaming<pb::FromCommand>>,
    ) -> Result<Response<Self::ServeStream>, Status> {
        let node = Identity::node(&request)?;
        let mut inbound = request.into_inner();
        let Some(from_command::Message::Ticket(ticket)) =
            first_message(&mut inbound).await?.message
        else {
            return Err(wrong_first_message());
        };
        let gone = || Status::not_found("no command waits for this node with that ticket");
        let waiting = self.awaited_nodes.lock().remove(&(node, ticket)).ok_or_else(gone)?;
        let (outbound, queued) = mpsc::channel(1);
        waiting.send(NodeCall { inbound, outbound }).map_err(|_| gone())?;
        Ok(Response::new(Box::pin(ReceiverStream::new(queued).map(Ok))))
    }
}

impl Coordinator {
    /// Orders a node to make its Serve call, and waits for that.
    async fn call_node(&self, id: AttemptId, node: &NodeName) -> Result<NodeCall, Status> {
        let number = getrandom::u64().map_err(|error| Status::internal(error.to_string()))?;
        let (arrival, arrived) = oneshot::channel();
        let ticket = Ticket(&self.awaited_nodes, (node.clone(), number));
        self.awaited_nodes.lock().insert(ticket.1.clone(), arrival);
        self.engine.open_exec(id, node.clone(), number).await;
        timeout(NODE_TIMEOUT, arrived).await.ok().and_then(Result::ok).ok_or_else(|| {
            let limit = show_duration(NODE_TIMEOUT);
            Status::deadline_exceeded(format!(
                "node {node} did not take the command within {limit}"
            ))
        })
    }
}

fn check_command(start: &pb::StartCommand) -> Result<(), Status> {
    let fault = if start.argv.first().is_none_or(|program| program.is_empty()) {
        "names no program".to_owned()
    } else if start.argv.iter().chain([&start.term]).any(|word| word.contains(&0)) {
        "holds a NUL byte".to_owned()
    } else if start.encoded_len() > MAX_BYTES {
        format!("is over the limit of {}", Size(MAX_BYTES as u64))
    } else {
        return Ok(());
    };
    Err(Status::invalid_argument(format!("the command {fault}")))
}

/// Sends the node the command, and then all that the user sends. Returns when the user has gone.
async fn forward_input(
    start: pb::StartCommand,
    from_user: Streaming<pb::ToCommand>,
    to_node: mpsc::Sender<pb::ToCommand>,
) {
    let first = pb::ToCommand { message: Some(to_command::Message::Start(start)) };
    let mut messages = tokio_stream::once(Ok(first)).chain(from_user);
    while let Some(Ok(message)) = messages.next().await {
        // If the node has gone, the other direction reports that.
        let _ = to_node.send(message).await;
    }
}

/// The share in which a command runs.
struct Share {
    engine: EngineHandle,
    id: AttemptId,
    node: NodeName,
    process: ProcessId,
}

impl Share {
    /// Passes on the node's messages up to `end`. If the node is lost before that, it makes the `end`.
    async fn forward_output(
        &self,
        mut from_node: Streaming<pb::FromCommand>,
        to_user: &mpsc::Sender<Result<pb::FromCommand, Status>>,
    ) {
        loop {
            match timeout(CHECK_INTERVAL, from_node.message()).await {
                Ok(Ok(Some(message))) => {
                    let is_last = matches!(message.message, Some(from_command::Message::End(_)));
                    if to_user.send(Ok(message)).await.is_err() || is_last {
                        return;
                    }
                }
                Err(_) if self.is_open().await => {}
                _ => break,
            }
        }
        let message = "lost the connection to the node, which ends the command".to_owned();
        let end =
            from_command::Message::End(pb::CommandEnd { exit_code: EXIT_LAUNCHER.into(), message });
        let _ = to_user.send(Ok(pb::FromCommand { message: Some(end) })).await;
    }

    /// Whether the job still counts on this share. A link that is down may yet come back.
    async fn is_open(&self) -> bool {
        match self.engine.exec_target(self.id.job, self.process).await {
            Ok(Ok((id, node))) => id == self.id && node == self.node,
            Ok(Err(refusal)) => matches!(refusal, ExecRefusal::Unlinked(_)),
            Err(_) => false,
        }
    }
}
