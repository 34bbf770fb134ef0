//! Finds the node on which a command of `mpictl exec` is to run. The cluster keeps nothing about commands,
//! so none can change what happens to a job.

use mpictl_common::capability;
use mpictl_common::ids::{AttemptId, JobId, NodeName, ProcessId};

use super::Cluster;

/// Why no command can run beside a rank now.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExecRefusal {
    #[error("job {0} has no running rank {1}; `mpictl status {0}` lists its ranks")]
    NoRank(JobId, ProcessId),
    #[error("there is no link to node {0} now; try again when `mpictl nodes` shows it in service")]
    Unlinked(NodeName),
    #[error("the agent of node {0} lacks exec; upgrade the agent")]
    OldAgent(NodeName),
}

impl Cluster {
    /// The attempt and the node of a rank, if a command can be sent there. Only that node knows whether
    /// the rank is still alive.
    pub fn exec_target(
        &self,
        id: JobId,
        process: ProcessId,
    ) -> Result<(AttemptId, NodeName), ExecRefusal> {
        let found = self.jobs.get(id).and_then(|job| {
            Some((job.attempt_id(), self.context.nodes.get(job.attempt()?.open_node_of(process)?)?))
        });
        let (attempt, node) = found.ok_or(ExecRefusal::NoRank(id, process))?;
        let (name, stated) = (node.name().clone(), node.facts().capabilities.as_ref());
        if !capability::EXEC.is_in(stated) {
            return Err(ExecRefusal::OldAgent(name));
        }
        if node.is_linked() { Ok((attempt, name)) } else { Err(ExecRefusal::Unlinked(name)) }
    }
}
