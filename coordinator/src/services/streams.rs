//! The `Streams` service. It checks who may open which of the ranks' streams, and hands each call
//! to `crate::streams`.

use mpictl_common::identity::Identity;
use mpictl_common::ids::AttemptId;
use mpictl_proto::v1::streams_server::Streams;
use mpictl_proto::v1::{self as pb, from_ranks, from_terminal};
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::jobs::require_no_array;
use super::{first_message, wrong_first_message};
use crate::Coordinator;

#[tonic::async_trait]
impl Streams for Coordinator {
    type UploadStream = BoxStream<pb::ToRanks>;
    type TerminalStream = BoxStream<pb::ToTerminal>;
    type LogsStream = BoxStream<pb::LogsResponse>;

    async fn upload(
        &self,
        request: Request<Streaming<pb::FromRanks>>,
    ) -> Result<Response<Self::UploadStream>, Status> {
        let node = Identity::node(&request)?;
        let mut inbound = request.into_inner();
        let Some(from_ranks::Message::Open(id)) = first_message(&mut inbound).await?.message else {
            return Err(wrong_first_message());
        };
        self.streams.upload(node, AttemptId::try_from(&id)?, inbound).map(Response::new)
    }

    async fn terminal(
        &self,
        request: Request<Streaming<pb::FromTerminal>>,
    ) -> Result<Response<Self::TerminalStream>, Status> {
        let caller = Identity::user(&request)?;
        let mut inbound = request.into_inner();
        let (job, client) = match first_message(&mut inbound).await?.message {
            Some(from_terminal::Message::Open(job)) => (job, 0),
            Some(from_terminal::Message::OpenAs(open)) => (open.job, open.client),
            _ => return Err(wrong_first_message()),
        };
        let job = job.parse()?;
        self.authorize_owner(&caller, job).await?;
        self.streams.attach_client(job, client, inbound).map(Response::new)
    }

    async fn logs(
        &self,
        request: Request<pb::LogsRequest>,
    ) -> Result<Response<Self::LogsStream>, Status> {
        let caller = Identity::user(&request)?;
        let request = request.into_inner();
        let job = request.job.parse()?;
        let summary = self.authorize(&caller, job).await?;
        require_no_array(&summary)?;
        let size = summary.size;
        // While the job lasts, a world may still be spawned.
        if let Some(world) =
            request.processes.iter().map(|process| process.world).max().filter(|world| *world > 0)
            && summary.verdict.is_some()
            && summary.attempt <= 1
        {
            let ranks =
                self.find_job(job, true).await?.shares.into_iter().flat_map(|share| share.ranks);
            if ranks.filter_map(|rank| rank.process).all(|process| process.world < world) {
                return Err(Status::not_found(format!("job {job} has no world {world}")));
            }
        }
        if let Some(process) =
            request.processes.iter().find(|process| process.world == 0 && process.rank >= size)
        {
            return Err(Status::not_found(format!(
                "job {job} has no rank {}: the last is {}",
                process.rank,
                size - 1
            )));
        }
        self.audit(&caller, "logs", job);
        let missing = self.log_history.missing(&summary);
        let missing = missing.map(|missing| Ok(pb::LogsResponse { missing, ..Default::default() }));
        let logs = self.streams.logs(job, request)?;
        Ok(Response::new(Box::pin(futures_util::StreamExt::chain(
            tokio_stream::iter(missing),
            logs,
        ))))
    }
}
