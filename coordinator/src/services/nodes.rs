//! The `Nodes` service: listing, draining and removing nodes.

use mpictl_common::identity::Identity;
use mpictl_common::ids::NodeName;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::nodes_server::Nodes;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use super::wait_until_saved;
use crate::clock::wall_clock_ms;
use crate::cluster::MAX_REASON_CHARS;
use crate::{Coordinator, pages};

fn unknown(node: &NodeName) -> Status {
    Status::not_found(format!("there is no node {node}; `mpictl nodes` lists them"))
}

#[tonic::async_trait]
impl Nodes for Coordinator {
    type ListPagesStream = BoxStream<pb::ListNodesResponse>;

    async fn list(
        &self,
        request: Request<pb::ListNodesRequest>,
    ) -> Result<Response<pb::ListNodesResponse>, Status> {
        Identity::user(&request)?;
        let nodes = pages::as_many_as_fit(self.engine.nodes().await?);
        Ok(Response::new(pb::ListNodesResponse { nodes, now_ms: wall_clock_ms() }))
    }

    async fn list_pages(
        &self,
        request: Request<pb::ListNodesRequest>,
    ) -> Result<Response<Self::ListPagesStream>, Status> {
        Identity::user(&request)?;
        let (nodes, now_ms) = (self.engine.nodes().await?, wall_clock_ms());
        Ok(Response::new(pages::stream(nodes, move |nodes| pb::ListNodesResponse {
            nodes,
            now_ms,
        })))
    }

    async fn drain(
        &self,
        request: Request<pb::DrainRequest>,
    ) -> Result<Response<pb::NodeResponse>, Status> {
        let admin = Identity::admin(&request)?;
        let pb::DrainRequest { node, draining, reason } = request.into_inner();
        let node: NodeName = node.parse()?;
        if reason.chars().count() > MAX_REASON_CHARS {
            let message = format!("--reason takes at most {MAX_REASON_CHARS} characters");
            return Err(Status::invalid_argument(message));
        }
        let receipt = self.engine.drain_node(node.clone(), draining.then_some(reason)).await?;
        wait_until_saved(receipt.ok_or_else(|| unknown(&node))?, "the change").await?;
        self.audit(
            Identity::Admin(admin),
            if draining { "node drain" } else { "node resume" },
            &node,
        );
        Ok(Response::new(pb::NodeResponse { node: self.engine.node(node).await? }))
    }

    async fn remove(
        &self,
        request: Request<pb::RemoveNodeRequest>,
    ) -> Result<Response<pb::NodeResponse>, Status> {
        let admin = Identity::admin(&request)?;
        let node: NodeName = request.get_ref().node.parse()?;
        // Revoke the certificates first, so that the agent cannot connect again in between.
        let certified = match &self.trust {
            Some(trust) => trust.revoke_node(&node).await?,
            None => false,
        };
        let receipt = self.engine.remove_node(node.clone()).await?;
        if receipt.is_none() && !certified {
            return Err(unknown(&node));
        }
        self.audit(Identity::Admin(admin), "node remove", node);
        if let Some(receipt) = receipt {
            wait_until_saved(receipt, "the node's removal").await?;
        }
        Ok(Response::new(pb::NodeResponse::default()))
    }
}
