//! Agents in pods that a manifest starts beside the one that `run` is in. Nothing here talks to the API.
//!
//! Launcher and workers start at the same time, so what they trust is made beforehand and mounted
//! from a Secret: the CA's `key` for the launcher, and a join `token` for all.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::demand::Roster;
use mpictl_common::hosts::MAX_HOSTS;
use mpictl_common::spec::Spec;
use mpictl_common::text_file::{self, FileError};
use mpictl_common::transport::Route;
use mpictl_common::trust::{JoinToken, Key};
use mpictl_common::units::count;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use tokio::time::timeout;

use crate::hosting::Hosting;
use crate::link::{ProviderLink, ProviderMessage};
use crate::settings::{Settings, SettingsError};
use crate::{Deployer, Deployment, DryRun, NodeKind, ProviderError, Runtime};

const SECRET_DIR: &str = "/etc/mpictl/secret";
/// How long dismissed workers have to say goodbye. One that missed its dismissal gives up by itself.
const LEAVING: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(
        "{0}; make a Secret from `mpictl token pair`, and mount it where kubernetes.secret says"
    )]
    Secret(#[from] FileError),
}

/// The pods that a manifest starts beside the one that `run` is in.
#[derive(Debug)]
pub struct MountedDeployer {
    workers: u32,
    hosting: Hosting,
    secret: PathBuf,
}

/// What a Secret holds: the key of the job's CA, and a join token that was made with that key.
pub struct Pair {
    pub key: Key,
    pub token: JoinToken,
}

#[async_trait(?Send)]
impl Deployer for MountedDeployer {
    fn node_kind(&self) -> NodeKind {
        NodeKind::Hosts
    }

    fn agent_count(&self) -> Option<u32> {
        Some(self.workers)
    }

    fn check(&self, spec: &Spec) -> Result<(), ProviderError> {
        match spec.message().detached || spec.message().detach_on_disconnect {
            true => Err(ProviderError::usage(
                "with kubernetes.workers, a job ends with its `mpictl run`: leave out --detach and --on-disconnect",
            )),
            false => Ok(()),
        }
    }

    async fn dry_run(&self, _spec: &Spec, _runtime: &dyn Runtime) -> Result<DryRun, ProviderError> {
        Err(ProviderError::usage("--dry-run cannot know the worker pods: leave it out"))
    }

    async fn deploy(
        &self,
        spec: &Spec,
        runtime: &dyn Runtime,
        deployment: &mut Deployment,
    ) -> Result<Route, ProviderError> {
        let (Pair { key, token }, hosting) = self.open_secret().map_err(ProviderError::usage)?;
        let (workers, ttl) = (self.workers, spec.queue_timeout().unwrap_or(spec.start_timeout()));
        let coordinator = runtime.host_coordinator(&hosting, key, None).await?;
        // Workers are already dialling, so nothing may be awaited before their token is known.
        coordinator.admit_nodes(workers, *token.secret(), ttl).await?;
        coordinator.expect_roster(Roster { size: workers as usize, ..Roster::default() }).await;
        deployment.provide_for(coordinator, move |link| provide(workers, link))
    }
}

impl MountedDeployer {
    /// Reads the settings. Returns `None` unless they say how many workers will join.
    pub fn read(settings: &Settings) -> Result<Option<Self>, SettingsError> {
        let workers = |text: &str| {
            let workers = text.parse().ok().filter(|it| (1..=MAX_HOSTS as u32).contains(it));
            workers.ok_or_else(|| format!("write a number from 1 to {MAX_HOSTS}"))
        };
        let Some(workers) = settings.parse("kubernetes.workers", workers)? else { return Ok(None) };
        Ok(Some(Self {
            workers,
            hosting: Hosting::read(settings)?,
            secret: settings.text("kubernetes.secret").unwrap_or(SECRET_DIR).into(),
        }))
    }

    /// Reads the mounted Secret, and works out where the coordinator listens. That is the token's
    /// port, unless the settings name another.
    fn open_secret(&self) -> Result<(Pair, Hosting), Error> {
        let key = read(&self.secret.join("key"), |text| {
            let line = text.trim();
            Key::from_pem(&format!(
                "-----BEGIN PRIVATE KEY-----\n{line}\n-----END PRIVATE KEY-----\n"
            ))
        })?;
        let token: JoinToken = read(&self.secret.join("token"), str::parse)?;
        if token.pin() != key.hash() {
            Err(FileError::new(&self.secret, "its token was not made with its key"))?;
        }
        let mut hosting = self.hosting.clone();
        hosting.advertise = Some(token.address().to_string());
        if hosting.ports == (0..=0) {
            hosting.ports = token.address().port()..=token.address().port();
        }
        Ok((Pair { key, token }, hosting))
    }
}

impl Pair {
    /// Returns the key and the token in the form that `kubectl create secret --from-env-file`
    /// reads.
    pub fn expose(&self) -> String {
        let pem = self.key.expose_pem();
        let key: String = pem.lines().filter(|line| !line.starts_with("-----")).collect();
        format!("key={key}\ntoken={}", self.token.expose())
    }
}

fn read<T, E: Display>(path: &Path, parse: impl Fn(&str) -> Result<T, E>) -> Result<T, FileError> {
    parse(&text_file::read(path)?).map_err(|error| FileError::new(path, error))
}

/// Reports how many workers have joined, and stays until they have heard that the job is over. It
/// starts nothing.
async fn provide(workers: u32, link: ProviderLink) -> Result<(), Verdict> {
    let mut wanted = link.wanted.clone();
    loop {
        let nodes = wanted.borrow_and_update().nodes.clone();
        let (joined, lost): (Vec<_>, Vec<_>) = nodes.iter().partition(|(_, alive)| **alive);
        // No pod takes its place, so the rest would be waited for in vain.
        if let Some((name, _)) = lost.first().filter(|_| nodes.len() < workers as usize) {
            let cause = "its pod ended before the other workers had joined";
            link.tell(ProviderMessage::Failed(verdict::node_lost(name, cause))).await;
        }
        let joined = joined.len();
        let progress = format!("{joined} of {} ready", count(workers, "worker"));
        link.tell(ProviderMessage::Progress(progress)).await;
        tokio::select! { () = link.closing() => break, Ok(()) = wanted.changed() => {} }
    }
    let _ = timeout(LEAVING, wanted.wait_for(|it| it.nodes.values().all(|alive| !alive))).await;
    Ok(())
}
