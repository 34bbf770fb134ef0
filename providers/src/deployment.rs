//! What a provider holds for one run, and the order in which it is given back.

use std::sync::Arc;

use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_proto::v1::{Application, JobStatus, Verdict};
use mpictl_storage::Uri;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::link::{self, ProviderLink};
use crate::runtime::HostedCoordinator;
use crate::{ProviderError, RemoteCoordinator, Runtime};

/// The tasks and the remote coordinator of one run.
///
/// A provider fills it in [`crate::Deployer::deploy`]. `run` calls [`Self::publish`] once the job
/// has an id, [`Self::stop_agents`] when the job has ended, and [`Self::close`] last of all.
#[derive(Default)]
pub struct Deployment {
    tasks: JoinSet<()>,
    stopping: watch::Sender<()>,
    remote: Option<Box<dyn RemoteCoordinator>>,
    /// Inputs of the submitting host that the provider has copied to a storage, each by its index.
    pub input_copies: Vec<(usize, Uri)>,
}

impl Deployment {
    /// Runs `task` in the background. It must end soon after [`Self::stopping`] resolves, because
    /// [`Self::stop_agents`] waits for it.
    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Returns a future that resolves when the run is over.
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut stopping = self.stopping.subscribe();
        async move { drop(stopping.changed().await) }
    }

    /// Runs `provide` for a coordinator in this process, from the job's submission until the run is
    /// over. Returns the route by which the job is submitted.
    pub fn provide_for<F>(
        &mut self,
        coordinator: Arc<dyn HostedCoordinator>,
        provide: impl FnOnce(ProviderLink) -> F + Send + 'static,
    ) -> Result<Route, ProviderError>
    where
        F: Future<Output = Result<(), Verdict>> + Send,
    {
        let (route, stopping) = (coordinator.user_route()?, self.stopping());
        self.spawn(async move { link::connect(&*coordinator, stopping, provide).await });
        Ok(route)
    }

    /// Takes charge of a coordinator in the provider's cluster.
    pub fn set_remote(&mut self, coordinator: impl RemoteCoordinator + 'static) {
        self.remote = Some(Box::new(coordinator));
    }

    /// Lets the user's later commands find a job whose coordinator is remote.
    pub fn publish(
        &mut self,
        job: JobId,
        route: &Route,
        runtime: &dyn Runtime,
    ) -> Result<(), ProviderError> {
        self.remote.as_mut().map_or(Ok(()), |remote| remote.publish(job, route, runtime))
    }

    /// Returns the job as the provider's cluster knows it, if its coordinator is there.
    pub fn application(&self) -> Option<Application> {
        self.remote.as_ref().map(|remote| remote.application())
    }

    /// Waits until a remote coordinator is known to have ended. Without one, it waits for ever.
    pub async fn coordinator_died(&self) -> Verdict {
        match &self.remote {
            Some(remote) => remote.died().await,
            None => std::future::pending().await,
        }
    }

    /// Tells the tasks that the run is over, and waits while they give their agents back.
    pub async fn stop_agents(&mut self) {
        self.stopping.send_replace(());
        std::mem::take(&mut self.tasks).join_all().await;
    }

    /// Ends a remote coordinator. Call this once every connection to it is closed.
    pub async fn close(self, status: JobStatus, runtime: &dyn Runtime) {
        if let Some(remote) = self.remote {
            remote.close(status, runtime).await;
        }
    }
}
