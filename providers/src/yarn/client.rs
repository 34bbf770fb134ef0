//! The edge node's connection to the cluster: it plans a job, lists applications, and sweeps up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use mpictl_common::files::Digest;
use mpictl_common::spec::Spec;
use mpictl_common::units::{count, show_duration};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::application::{Application, Prepared};
use super::bridge::{self, Bridge, Row};
use super::java::Java;
use super::plan::{Host, Limits, Plan, QueueShare, QueueShares};
use super::record::{JobRecord, RECORD_LIFE};
use super::report::{ApplicationId, Report};
use super::{Config, Error};

/// How long the ResourceManager has for its first answer. Hadoop's client would go on trying for a
/// quarter of an hour.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// A staging directory that YARN knows nothing of is removed at this age. A younger one may be
/// about to be submitted.
const STRAY_AGE: Duration = Duration::from_secs(86_400);
/// One sweep looks at no more staging directories than this, and removes no more from each other one.
const MAX_SWEPT: usize = 32;

/// A directory of things that outlast their application.
#[derive(Clone, Copy)]
pub enum Kept {
    /// What detached jobs leave.
    Results,
    Descriptions,
    Archives,
}

impl Kept {
    const ALL: [Self; 3] = [Self::Results, Self::Descriptions, Self::Archives];

    /// Returns the age at which an entry is removed. An archive's counts from its last use.
    fn life(self) -> Duration {
        match self {
            Self::Results => Duration::from_secs(7 * 86_400),
            Self::Descriptions => RECORD_LIFE,
            Self::Archives => Duration::from_secs(14 * 86_400),
        }
    }
}

/// All that is needed to start a bridge. It is saved with a job, so that later commands reach the
/// same Hadoop.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BridgeSetup {
    java: Java,
    pub jar: PathBuf,
    /// Which version of the bridge the jar holds.
    #[serde(default)]
    sources_key: u64,
    staging_dir: Option<String>,
}

/// A connection to the ResourceManager and to Hadoop's file systems.
#[derive(Clone)]
pub struct YarnClient {
    pub setup: BridgeSetup,
    pub bridge: Bridge,
    pub user: String,
    /// The staging root, which holds a directory for each live application.
    pub root: String,
    resource_managers: String,
    /// Containers are multiples of this many MiB.
    step: u64,
    pub ports_in_names: bool,
    /// Says whether the cluster uses Kerberos.
    pub secure: bool,
}

impl BridgeSetup {
    /// Finds Java and Hadoop, and compiles the bridge if need be. `cache` is where a compiled
    /// bridge is kept.
    pub async fn find(config: &Config, cache: &Path) -> Result<Self, Error> {
        let java = Java::find(config.classpath.as_deref()).await?;
        Self::with_jar(java, config.staging_dir.clone(), config, cache).await
    }

    /// Returns a setup for the same Hadoop, with a new jar if this one's is gone or another version's.
    pub async fn renewed(self, config: &Config, cache: &Path) -> Result<Self, Error> {
        if self.sources_key == bridge::sources_key() && self.jar.is_file() {
            return Ok(self);
        }
        Self::with_jar(self.java, self.staging_dir, config, cache).await
    }

    async fn with_jar(
        java: Java,
        staging_dir: Option<String>,
        config: &Config,
        cache: &Path,
    ) -> Result<Self, Error> {
        let jar = match &config.bridge_jar {
            Some(jar) => jar.clone(),
            None => bridge::jar_in(cache, &java).await?,
        };
        Ok(Self { java, jar, sources_key: bridge::sources_key(), staging_dir })
    }
}

impl YarnClient {
    /// Starts a bridge. With `MPICTL_LOG=debug`, Hadoop's own log goes to stderr.
    pub async fn open(setup: BridgeSetup) -> Result<Self, Error> {
        let verbose =
            std::env::var("MPICTL_LOG").is_ok_and(|level| level.eq_ignore_ascii_case("debug"));
        let bridge = Bridge::start(&setup.java, &setup.jar, verbose)?;
        let mut site = bridge.ask("site", &[]).await?;
        let (user, home, resource_managers) = (site.text(), site.text(), site.text());
        let root = setup.staging_dir.clone().unwrap_or_else(|| format!("{home}/.mpictl"));
        let (step, ports_in_names, secure) = (site.parse()?, site.parse()?, site.parse()?);
        Ok(Self { setup, bridge, user, root, resource_managers, step, ports_in_names, secure })
    }

    pub fn application(&self, id: ApplicationId) -> Application {
        Application { id, yarn: self.clone() }
    }

    /// Returns a directory's URI. Several users may share a staging root.
    pub fn dir_of(&self, kept: Kept) -> String {
        let Self { root, user, .. } = self;
        match kept {
            Kept::Results => format!("{root}-results"),
            Kept::Descriptions => format!("{root}/jobs-{user}"),
            Kept::Archives => format!("{root}/archives-{user}"),
        }
    }

    /// Tells whether a recorded job was submitted with the same settings of Hadoop's.
    pub fn is_cluster_of(&self, record: &JobRecord) -> bool {
        record.bridge_setup().is_some_and(|its| its.java.classpath == self.setup.java.classpath)
    }

    /// Says in one line what the cluster has, for `mpictl doctor`.
    pub async fn describe(&self) -> Result<String, Error> {
        let hosts =
            count(self.first_call(self.bridge.call("nodes", &[])).await?.len(), "NodeManager");
        Ok(format!(
            "the ResourceManager at {} has {hosts}; {} stages in {}",
            self.resource_managers, self.user, self.root
        ))
    }

    /// Gets an application id, and plans the job's containers. Fails if the job can never fit.
    pub async fn prepare(&self, spec: &Spec, config: &Config) -> Result<Prepared, Error> {
        let mut created = self.first_call(self.bridge.ask("create", &[])).await?;
        let application = self.application(created.parse()?);
        let hosts = self
            .bridge
            .call("nodes", &[])
            .await?
            .into_iter()
            .map(host)
            .collect::<Result<_, _>>()?;
        let queue_shares = self.queue_shares(config.queue()).await;
        let (largest_memory, most_vcores, most_gpus) =
            (created.parse()?, created.parse()?, created.parse()?);
        let limits =
            Limits { hosts, step: self.step, largest_memory, most_vcores, most_gpus, queue_shares };
        let plan = Plan::new(spec, config, &limits)?;
        if let Some(queue) = &config.queue {
            self.check_user_limit(spec, &plan, queue).await?;
        }
        Ok(Prepared { application, plan })
    }

    /// Fails if one user can never have the job's containers in this queue, unless the job may wait.
    pub async fn check_user_limit(
        &self,
        spec: &Spec,
        plan: &Plan,
        queue: &str,
    ) -> Result<(), Error> {
        if spec.queue_timeout().is_some() {
            return Ok(());
        }
        match self.user_limit_factor(queue).await {
            Some(factor) => {
                plan.check_user_limit(&self.queue_shares(queue).await, factor, self.step)
            }
            None => Ok(()),
        }
    }

    /// Returns a queue's part of each partition. A queue that is not there yet may be made by a placement
    /// rule, so only submission refuses one.
    async fn queue_shares(&self, queue: &str) -> QueueShares {
        let share = |mut row: Row| {
            Some((
                row.text(),
                QueueShare { guaranteed: row.parse().ok()?, most: row.parse().ok()? },
            ))
        };
        self.bridge
            .call("queue", &[&queue])
            .await
            .unwrap_or_default()
            .into_iter()
            .filter_map(share)
            .collect()
    }

    /// Returns a queue's `user-limit-factor`, if it has one and the ResourceManager's web service shows it.
    async fn user_limit_factor(&self, queue: &str) -> Option<f64> {
        let rows = self.bridge.call("scheduler-page", &[]).await.ok()?;
        let page: Vec<u8> = rows.into_iter().flat_map(|mut row| row.bytes()).collect();
        super::scheduler_page::user_limit_factor(&serde_json::from_slice(&page).ok()?, queue)
    }

    /// Lists the user's applications that the ResourceManager remembers.
    pub async fn reports(&self) -> Result<Vec<Report>, Error> {
        self.first_call(self.bridge.call("reports", &[]))
            .await?
            .into_iter()
            .map(Report::read)
            .collect()
    }

    /// Returns the earlier of this host's time and the time at which the file system made a new
    /// application's directory. Ages count up to it, so that one wrong clock makes nothing look old.
    pub async fn agreed_time(&self, new: &ApplicationId) -> Result<Option<SystemTime>, Error> {
        let made =
            self.entries(&self.root).await?.into_iter().find(|(name, _)| *name == new.to_string());
        Ok(made.map(|(_, modified)| modified.min(SystemTime::now())))
    }

    /// Removes what has been kept long enough, and what applications left whose master and client both died.
    pub async fn sweep(&self, spare: &ApplicationId, now: SystemTime) -> Result<(), Error> {
        let age = |modified| now.duration_since(modified).unwrap_or_default();
        let staged = self.entries(&self.root).await?.into_iter();
        let staged = staged.filter_map(|(name, modified)| Some((name.parse().ok()?, modified)));
        for (id, modified) in staged.filter(|(id, _)| id != spare).take(MAX_SWEPT) {
            let application = self.application(id);
            let stale = match application.report().await {
                Ok(report) => report.has_ended(),
                Err(error) => error.is_unknown_application() && age(modified) > STRAY_AGE,
            };
            if stale {
                application.unstage().await?;
            }
        }
        for kept in Kept::ALL {
            let (dir, life) = (self.dir_of(kept), kept.life());
            let is_ours = |name: &str| {
                name.parse::<ApplicationId>().is_ok() || name.parse::<Digest>().is_ok()
            };
            let old = self
                .entries(&dir)
                .await?
                .into_iter()
                .filter(|(name, at)| is_ours(name) && age(*at) > life);
            for (name, _) in old.take(MAX_SWEPT) {
                self.bridge.call("fs.delete", &[&format!("{dir}/{name}")]).await?;
            }
        }
        Ok(())
    }

    /// Lists the names in `dir`, which may be missing, each with when it last changed.
    async fn entries(&self, dir: &str) -> Result<Vec<(String, SystemTime)>, Error> {
        let entry = |mut row: Row| {
            Some((row.text(), UNIX_EPOCH + Duration::from_millis(row.parse().ok()?)))
        };
        match self.bridge.call("fs.list", &[&dir]).await {
            Err(error) if error.is("FileNotFoundException") => Ok(Vec::new()),
            listed => Ok(listed?.into_iter().filter_map(entry).collect()),
        }
    }

    /// Makes a call that may be the first to the ResourceManager, and explains a failure to reach
    /// it.
    pub async fn first_call<T>(
        &self,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let address = &self.resource_managers;
        let remedy =
            if self.secure { "check `klist` and yarn-site.xml" } else { "check yarn-site.xml" };
        let cause = match timeout(FIRST_ANSWER_TIMEOUT, call).await {
            Ok(Err(error)) if error.is("IOException") || error.is("ConnectException") => {
                error.to_string()
            }
            Ok(answer) => return answer,
            Err(_) => format!("no answer in {}", show_duration(FIRST_ANSWER_TIMEOUT)),
        };
        Err(Error::Setup(format!(
            "cannot reach the ResourceManager at {address}: {cause}; {remedy}"
        )))
    }
}

fn host(mut row: Row) -> Result<Host, Error> {
    let (name, port, memory, used) = (row.text(), row.parse()?, row.parse()?, row.parse()?);
    let mut attributes =
        BTreeMap::from([("rack".to_owned(), row.text()), ("label".to_owned(), row.text())]);
    attributes.retain(|_, value| !value.is_empty());
    while !row.is_empty() {
        attributes.entry(row.text()).or_insert(row.text());
    }
    Ok(Host { name, port, memory, used, attributes })
}
