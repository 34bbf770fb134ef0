//! The traits of a provider that keeps a job's coordinator in its cluster, and not in `run`.

use async_trait::async_trait;
use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_proto::v1::{JobStatus, Verdict};

use crate::{ProviderError, Runtime};

/// A coordinator in the cluster, as the `run` that started it holds it. Dropping this without
/// [`Self::close`] leaves the coordinator running, which is how a job is detached.
#[async_trait(?Send)]
pub trait RemoteCoordinator {
    /// Saves what [`crate::Provider::find_job`] needs. `route` is the one that `deploy` returned.
    fn publish(
        &mut self,
        job: JobId,
        route: &Route,
        runtime: &dyn Runtime,
    ) -> Result<(), ProviderError>;

    /// Waits until the cluster says that the coordinator has ended, and returns the cause.
    async fn died(&self) -> Verdict;

    /// Ends the coordinator and removes what it leaves. `status` is the job's last known status.
    /// Every connection to the coordinator is closed before this call.
    async fn close(self: Box<Self>, status: JobStatus, runtime: &dyn Runtime);
}

/// A job in the cluster, as a later command finds it. The job may have ended.
#[async_trait]
pub trait RemoteJob: Send + Sync {
    /// Returns the route to the job's coordinator. Fails if the job is known to have ended, or if
    /// this account has no certificate for it.
    fn live_route(&self) -> Result<(Route, JobId), ProviderError>;

    /// Returns a route to a coordinator in this process that answers for the ended job. Returns
    /// `None` if the cluster still shows the job as live, after it has had time to learn otherwise.
    async fn ended_route(&self) -> Result<Option<(Route, JobId)>, ProviderError>;

    /// Says whether the job was submitted under another home directory. Its coordinator cannot then
    /// be reached, and only the cluster can be asked.
    fn is_foreign(&self) -> bool;

    /// Waits until the cluster shows the job as ended.
    async fn wait_for_end(&self) -> Result<(), ProviderError>;

    /// Has the cluster end a job whose coordinator cannot be reached. The ranks get no grace.
    async fn kill(&self) -> Result<(), ProviderError>;

    /// Says whether the job has ended and left no output that mpictl can read.
    fn lacks_logs(&self) -> bool;

    /// Tells the user how to read the output that the cluster itself has kept.
    fn log_hint(&self) -> String;

    /// Returns the cluster's own word for the process that holds the coordinator.
    fn coordinator_title(&self) -> &'static str;
}
