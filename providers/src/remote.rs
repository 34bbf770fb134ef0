//! The traits of a provider that keeps a job's coordinator in its cluster, and not in `run`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_common::units::show_duration;
use mpictl_proto::v1::{Application, JobStatus, Verdict};

use crate::{ProviderError, Runtime};

/// A coordinator in the cluster, as the `run` that started it holds it. Dropping this without
/// [`Self::close`] leaves the coordinator running, which is how a job is detached.
#[async_trait(?Send)]
pub trait RemoteCoordinator {
    /// Returns the job as the cluster knows it.
    fn application(&self) -> Application;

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

/// The user's jobs in a provider's cluster, under whatever home directory they were submitted.
#[async_trait]
pub trait RemoteJobs {
    /// Lists the live jobs, and the last `ended_limit` to end. If the cluster cannot be asked, it returns
    /// those that this account knows of, and the first time also the error. Unless `is_wanted`, it asks
    /// only while this account has a job there that is not known to have ended.
    async fn list(
        &self,
        ended_limit: usize,
        is_wanted: bool,
    ) -> (Vec<Arc<dyn RemoteJob>>, Option<ProviderError>);

    /// Asks the cluster for a job that [`crate::Provider::find_job`] does not know.
    async fn search(&self, job: JobId) -> Result<Option<Arc<dyn RemoteJob>>, ProviderError>;
}

/// A job in the cluster, as a later command finds it. The job may have ended.
#[async_trait]
pub trait RemoteJob: Send + Sync {
    /// Returns the job as the cluster knows it.
    fn application(&self) -> Application;

    /// Returns what is known of the job without its coordinator, and asks nobody. It is `None` if the
    /// job's state is not known.
    fn summary(&self) -> Option<JobStatus>;

    /// Gets a certificate for a live job that was submitted under another home directory, if the job
    /// is the user's own. If that fails, the job stays foreign.
    async fn adopt(&self);

    /// Returns the route to the job's coordinator. Fails if the job is known to have ended, or if
    /// this account has no certificate for it.
    fn live_route(&self) -> Result<(Route, JobId), ProviderError>;

    /// Returns a route to a coordinator in this process that answers for the ended job. Returns
    /// `None` if the cluster still shows the job as live, after it has had time to learn otherwise. By then the
    /// live route leads to any coordinator that has taken the job over.
    async fn ended_route(&self) -> Result<Option<(Route, JobId)>, ProviderError>;

    /// Says whether this account has never had a certificate for the job. Its coordinator cannot then
    /// be reached, and only the cluster can be asked.
    fn is_foreign(&self) -> bool;

    /// Waits until the cluster shows the job as ended.
    async fn wait_for_end(&self) -> Result<(), ProviderError>;

    /// Has the cluster end a job whose coordinator cannot be reached. The ranks get no grace.
    async fn kill(&self) -> Result<(), ProviderError>;

    /// Has the cluster keep the job's result as it does a detached job's. Call it before a live job leaves
    /// its `run`.
    async fn keep_result(&self) -> Result<(), ProviderError> {
        Ok(())
    }

    /// Says whether the job has ended and left no output that mpictl can read.
    fn lacks_logs(&self) -> bool;

    /// Tells the user how to read the output that the cluster itself has kept.
    fn log_hint(&self) -> String;

    /// Returns the cluster's own word for the process that holds the coordinator.
    fn coordinator_title(&self) -> &'static str;
}

/// Waits up to `limit` for a cluster's answer. After that it fails with "`silence` in LIMIT".
pub(crate) async fn in_time<T>(
    silence: &str,
    limit: Duration,
    asking: impl Future<Output = Result<T, ProviderError>>,
) -> Result<T, ProviderError> {
    let silent = |_| ProviderError::internal(format!("{silence} in {}", show_duration(limit)));
    tokio::time::timeout(limit, asking).await.map_err(silent)?
}
