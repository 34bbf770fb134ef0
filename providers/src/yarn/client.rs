//! The edge node's side: plan, stage, submit, ask after and kill an application.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use mpictl_common::spec::Spec;
use mpictl_common::units::{count, show_duration};
use mpictl_storage::Uri;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::bridge::{self, Bridge, Raw, Row};
use super::container::MASTER_COMMAND;
use super::java::Java;
use super::master::{self, Brief, MasterSecret};
use super::plan::{Host, Limits, Plan};
use super::report::{ApplicationId, Report};
use super::{Config, Error};
use crate::hosting::Hosting;

/// How long the ResourceManager has for its first answer. Hadoop's client would go on trying for a
/// quarter of an hour.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// A staging directory that YARN knows nothing of is removed at this age. A younger one may be
/// about to be submitted.
const STRAY_AGE: Duration = Duration::from_secs(86_400);
/// A detached job's result is removed at this age.
const RESULT_AGE: Duration = Duration::from_secs(7 * 86_400);
/// One sweep looks at no more staging directories than this, and removes no more results.
const MAX_SWEPT: usize = 32;

/// All that is needed to start a bridge. It is saved with a job, so that later commands reach the
/// same Hadoop.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BridgeSetup {
    java: Java,
    jar: PathBuf,
    staging_dir: Option<String>,
}

/// A connection to the ResourceManager and to Hadoop's file systems.
#[derive(Clone)]
pub struct YarnClient {
    setup: BridgeSetup,
    bridge: Bridge,
    user: String,
    /// The staging root, which holds a directory for each live application.
    root: String,
    resource_managers: String,
    /// Containers are multiples of this many MiB.
    step: u64,
    ports_in_names: bool,
    /// Says whether the cluster uses Kerberos.
    pub secure: bool,
}

/// An application that has an id and a plan that the cluster can hold. Nothing needs undoing yet.
pub struct Prepared {
    pub application: Application,
    pub plan: Plan,
}

/// One application, whether or not it has been submitted.
#[derive(Clone)]
pub struct Application {
    pub id: ApplicationId,
    yarn: YarnClient,
}

impl BridgeSetup {
    /// Finds Java and Hadoop, and compiles the bridge if need be. `cache` is where a compiled
    /// bridge is kept.
    pub async fn find(config: &Config, cache: &Path) -> Result<Self, Error> {
        let java = Java::find(config.classpath.as_deref()).await?;
        let jar = match &config.bridge_jar {
            Some(jar) => jar.clone(),
            None => bridge::compiled(&java, cache).await?,
        };
        Ok(Self { java, jar, staging_dir: config.staging_dir.clone() })
    }

    /// Says whether the bridge's jar still exists.
    pub fn is_usable(&self) -> bool {
        self.jar.is_file()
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
        // A queue that is not there yet may be made by a placement rule, so only submission refuses one.
        let shares = self.bridge.call("queue", &[&config.queue]).await.unwrap_or_default();
        let queue_shares = shares
            .into_iter()
            .filter_map(|mut row| Some((row.text(), row.parse().ok()?)))
            .collect();
        let (largest_memory, most_vcores, most_gpus) =
            (created.parse()?, created.parse()?, created.parse()?);
        let limits =
            Limits { hosts, step: self.step, largest_memory, most_vcores, most_gpus, queue_shares };
        Ok(Prepared { application, plan: Plan::new(spec, config, &limits)? })
    }

    /// Returns the earlier of this host's time and the time at which the file system made a new
    /// application's directory. Ages count up to it, so that one wrong clock makes nothing look old.
    pub async fn agreed_time(&self, new: &ApplicationId) -> Result<Option<SystemTime>, Error> {
        let made = self.entries(&self.root).await?.into_iter().find(|(id, _)| id == new);
        Ok(made.map(|(_, modified)| modified.min(SystemTime::now())))
    }

    /// Removes old results, and what applications left whose master and client both died.
    pub async fn sweep(&self, spare: &ApplicationId, now: SystemTime) -> Result<(), Error> {
        let age = |modified| now.duration_since(modified).unwrap_or_default();
        let staged = self.entries(&self.root).await?;
        for (id, modified) in staged.into_iter().filter(|(id, _)| id != spare).take(MAX_SWEPT) {
            let application = self.application(id);
            let stale = match application.report().await {
                Ok(report) => matches!(report, Report::Ended(_)),
                Err(error) => error.is_unknown_application() && age(modified) > STRAY_AGE,
            };
            if stale {
                application.unstage().await?;
            }
        }
        let results = self.entries(&format!("{}-results", self.root)).await?;
        for (id, _) in results.into_iter().filter(|(_, at)| age(*at) > RESULT_AGE).take(MAX_SWEPT) {
            self.bridge.call("fs.delete", &[&self.application(id).result_uri()]).await?;
        }
        Ok(())
    }

    /// Lists the applications that have an entry in `dir`, each with when the entry last changed.
    async fn entries(&self, dir: &str) -> Result<Vec<(ApplicationId, SystemTime)>, Error> {
        let entry = |mut row: Row| {
            Some((row.parse().ok()?, UNIX_EPOCH + Duration::from_millis(row.parse().ok()?)))
        };
        Ok(self.bridge.call("fs.list", &[&dir]).await?.into_iter().filter_map(entry).collect())
    }

    /// Makes a call that may be the first to the ResourceManager, and explains a failure to reach
    /// it.
    async fn first_call<T>(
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

/// Returns the roots of the Hadoop file systems that the job reads or writes. A delegation token
/// depends only on the root.
fn file_systems(spec: &Spec) -> BTreeSet<String> {
    let uris = spec.message().files.iter().flat_map(|all| {
        all.inputs.iter().map(|it| &it.uri).chain(all.outputs.iter().map(|it| &it.uri))
    });
    let root = |uri: &String| {
        uri.parse::<Uri>().ok().filter(Uri::is_reached_by_nodes)?;
        let (scheme, rest) = uri.split_once(':')?;
        let authority = rest.strip_prefix("//").and_then(|rest| rest.split('/').next());
        Some(format!("{}://{}/", scheme.to_ascii_lowercase(), authority.unwrap_or_default()))
    };
    uris.filter_map(root).collect()
}

/// Returns the application's name. Every user of the cluster can read it, so it holds no argument.
fn name(spec: &Spec) -> String {
    let spec = spec.message();
    let program = spec
        .apps
        .iter()
        .flat_map(|app| &app.argv)
        .next()
        .and_then(|path| path.rsplit(|byte| *byte == b'/').next());
    match spec.name.as_str() {
        "" => String::from_utf8_lossy(program.unwrap_or_default()).into_owned(),
        name => name.to_owned(),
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

impl Prepared {
    /// Stages the master's files and submits the application. Whatever comes of this,
    /// [`Application::unstage`] undoes the staging.
    pub async fn submit(
        self,
        spec: &Spec,
        config: &Config,
        hosting: Hosting,
        secret: &MasterSecret,
    ) -> Result<(), Error> {
        let Self { application, plan } = self;
        let YarnClient { bridge, setup, user, .. } = &application.yarn;
        let staging = application.staging_uri();
        let unstaged = |error| {
            Error::Setup(format!(
                "{user} cannot stage in {staging}: {error}; set yarn.staging-dir to a directory that they can write"
            ))
        };
        let dir = bridge.ask("fs.mkdir", &[&staging]).await.map_err(unstaged)?.text();
        let [jar, copy, brief_uri] =
            [master::JAR, master::BINARY, master::BRIEF].map(|name| format!("{dir}/{name}"));
        let binary = match &config.binary {
            Some(uri) if uri.contains("://") => uri.clone(),
            local => {
                let path =
                    local.clone().unwrap_or_else(|| format!("/proc/{}/exe", std::process::id()));
                std::fs::File::open(&path)
                    .map_err(|error| Error::Setup(format!("yarn.binary: {path}: {error}")))?;
                bridge.call("fs.put", &[&copy, &path]).await.map_err(unstaged)?;
                copy
            }
        };
        let (label, memory) = (plan.label.clone().unwrap_or_default(), plan.master_memory);
        let result = application.result_uri();
        let systems = [&dir, &binary, &result]
            .into_iter()
            .cloned()
            .chain(file_systems(spec))
            .collect::<Vec<_>>()
            .join("\n");
        let brief = Brief {
            plan,
            hosting,
            detached: spec.message().detached,
            binary: binary.clone(),
            staging: dir,
            result,
            ports_in_names: application.yarn.ports_in_names,
        };
        bridge.call("fs.put", &[&jar, &setup.jar.display()]).await.map_err(unstaged)?;
        bridge
            .call("fs.write", &[&brief_uri, &Raw(&master::json(&brief))])
            .await
            .map_err(unstaged)?;
        let (name, command) =
            (config.name.clone().unwrap_or_else(|| name(spec)), master::command(MASTER_COMMAND));
        let fields: [&(dyn bridge::Field + Sync); _] = [
            &name,
            &config.queue,
            &config.priority,
            &label,
            &config.tags.join("\n"),
            &memory,
            &systems,
            &command,
            &Raw(&master::json(secret)),
            &master::BINARY,
            &binary,
            &master::JAR,
            &jar,
            &master::BRIEF,
            &brief_uri,
        ];
        bridge.call("submit", &fields).await.map(drop)
    }
}

impl Application {
    pub fn bridge_setup(&self) -> &BridgeSetup {
        &self.yarn.setup
    }

    /// Asks for the application's state. This waits out a failover of the ResourceManager.
    pub async fn report(&self) -> Result<Report, Error> {
        Report::read(&self.id, self.yarn.bridge.ask("report", &[&self.id]).await?)
    }

    /// Asks for the application's state, with a time limit. It is for a command that has not heard
    /// from the ResourceManager yet.
    pub async fn first_report(&self) -> Result<Report, Error> {
        self.yarn.first_call(self.report()).await
    }

    pub async fn kill(&self, why: &str) -> Result<(), Error> {
        self.yarn.bridge.call("kill", &[&self.id, &why]).await.map(drop)
    }

    /// Removes the application's staging directory.
    pub async fn unstage(&self) -> Result<(), Error> {
        self.yarn.bridge.call("fs.delete", &[&self.staging_uri()]).await.map(drop)
    }

    /// Reads what the master left for a job that had no client at its end, if it left anything.
    pub async fn result(&self) -> Result<Option<Vec<u8>>, Error> {
        match self.yarn.bridge.ask("fs.read", &[&self.result_uri()]).await {
            Ok(mut row) => Ok(Some(row.bytes())),
            // Another user's result is private, and the report still says how their job ended.
            Err(error)
                if error.is("FileNotFoundException") || error.is("AccessControlException") =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn staging_uri(&self) -> String {
        format!("{}/{}", self.yarn.root, self.id)
    }

    fn result_uri(&self) -> String {
        format!("{}-results/{}", self.yarn.root, self.id)
    }
}
