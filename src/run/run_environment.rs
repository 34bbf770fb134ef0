//! What a run sets up in order to have a coordinator to talk to, and takes down afterwards.
//!
//! Call `open`, and then `publish` once the job has an id. Whatever came of those, call
//! `stop_agents` when the job has ended, and `close` when its output is written. A detached job
//! gets no `close`: dropping the environment leaves the job running.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use mpictl_common::files::Digest;
use mpictl_common::identity::Identity;
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::transport::{Acceptance, Route};
use mpictl_proto::v1::{Application, JobStatus, Verdict};
use mpictl_providers::Deployment;
use mpictl_storage::Uri;
use tokio::time::sleep;

use super::Unstarted;
use super::place::Place;
use crate::client::Client;
use crate::failure::Failure;
use crate::runtime::ThisProcess;
use crate::{live_jobs, profile};

/// Dead runs' sockets are swept once a job has lasted this long, which keeps it off the launch path.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

/// All that one run holds. It stays empty for a standing cluster.
#[derive(Default)]
pub struct RunEnvironment {
    process: ThisProcess,
    deployment: Deployment,
    is_this_machine: bool,
}

impl RunEnvironment {
    /// Connects to the place's coordinator, after its provider has started one.
    pub async fn open(
        &mut self,
        place: &Place,
        spec: &Spec,
        acceptance: Acceptance,
    ) -> Result<Client, Unstarted> {
        self.is_this_machine = place.is_this_machine();
        let route = match place {
            Place::Cluster(profile) => profile::route(profile)?,
            Place::Provider(_, deployer) => {
                deployer.check(spec)?;
                deployer.deploy(spec, &self.process, &mut self.deployment).await?
            }
        };
        Ok(Client::connect_with(route, acceptance).await.map_err(Failure::from)?)
    }

    /// Lets the coordinator read a file in place, which saves its upload. Returns false, and does
    /// nothing, unless the whole job is on this machine.
    pub fn lend(&self, digest: Digest, path: &Path, range: Range<u64>) -> bool {
        let Some((coordinator, Identity::User(user))) =
            self.process.own_coordinator().filter(|_| self.is_this_machine)
        else {
            return false;
        };
        coordinator.lend(user, digest, path.into(), range);
        true
    }

    /// Takes the inputs that the provider has copied to a storage, each by its index.
    pub fn take_input_copies(&mut self) -> Vec<(usize, Uri)> {
        std::mem::take(&mut self.deployment.input_copies)
    }

    /// Returns the job as the provider's cluster knows it, if its coordinator is there.
    pub fn application(&self) -> Option<Application> {
        self.deployment.application()
    }

    /// Lets the user's other commands find the job, which was submitted by `route`. An attached run
    /// can carry on if this fails.
    pub fn publish(&mut self, job: JobId, route: &Route) -> Result<(), Failure> {
        self.serve_socket(job);
        Ok(self.deployment.publish(job, route, &self.process)?)
    }

    /// Waits until a provider reports that the coordinator in its cluster has ended.
    pub async fn coordinator_died(&self) -> Verdict {
        self.deployment.coordinator_died().await
    }

    /// Returns when the agents have cleaned up, and other commands have had their last answers.
    pub async fn stop_agents(&mut self) {
        self.deployment.stop_agents().await;
    }

    /// Ends a coordinator in a provider's cluster. Every connection to it must be closed by now.
    pub async fn close(self, status: JobStatus) {
        self.deployment.close(status, &self.process).await;
    }

    /// Serves a coordinator in this process on the job's Unix socket, until the run is over.
    fn serve_socket(&mut self, job: JobId) {
        let Some((coordinator, user)) = self.process.own_coordinator().cloned() else { return };
        let Ok(directory) = live_jobs::Directory::open() else { return };
        let Ok((listener, entry)) = directory.publish(job) else { return };
        let stopping = self.deployment.stopping();
        self.deployment.spawn(async move {
            let stop = async {
                let sweep = async {
                    sleep(SWEEP_DELAY).await;
                    directory.sweep().await;
                    std::future::pending().await
                };
                tokio::select! { () = stopping => {}, () = sweep => {} }
                drop(entry);
            };
            coordinator.serve_unix(listener, user, stop).await;
        });
    }
}
