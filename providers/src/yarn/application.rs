//! One application, as the edge node sees it: its submission, its state, and its files.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::files::{self, Digest};
use mpictl_common::spec::Spec;
use mpictl_common::trust::JoinToken;
use mpictl_proto::v1::{JobStatus, Remains};
use mpictl_storage::Uri;
use prost::Message;

use super::bridge::{self, Raw};
use super::client::{BridgeSetup, Kept, YarnClient};
use super::container::MASTER_COMMAND;
use super::master::{self, Brief};
use super::plan::Plan;
use super::report::{ApplicationId, Report};
use super::{Config, Error};
use crate::cluster_coordinator::CoordinatorSecret;
use crate::hosting::Hosting;

/// The file in a staging directory that holds the token with which the job's owner enrols.
const TOKEN_FILE: &str = "token";

/// An application that has an id and a plan that the cluster can hold. Nothing needs undoing yet.
pub struct Prepared {
    pub application: Application,
    pub plan: Plan,
}

/// One application, whether or not it has been submitted.
#[derive(Clone)]
pub struct Application {
    pub id: ApplicationId,
    pub yarn: YarnClient,
}

pub fn is_hadoops(uri: &Uri) -> bool {
    matches!(uri.scheme(), "hdfs" | "viewfs")
}

/// Returns the roots of the Hadoop file systems that the job reads or writes. A delegation token
/// depends only on the root.
fn file_systems(spec: &Spec) -> BTreeSet<String> {
    let uris = files::uris(spec.message()).filter_map(|text| text.parse().ok()).filter(is_hadoops);
    uris.map(|uri| format!("{}://{}/", uri.scheme(), uri.authority())).collect()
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

impl Prepared {
    /// Stages the master's files and submits the application. Whatever comes of this,
    /// [`Application::unstage`] undoes the staging.
    pub async fn submit(
        self,
        spec: &Spec,
        config: &Config,
        hosting: Hosting,
        secret: &CoordinatorSecret,
        archives: BTreeMap<u32, String>,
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
        let result = application.uri_in(Kept::Results);
        let systems = [&dir, &binary, &result]
            .into_iter()
            .cloned()
            .chain(file_systems(spec))
            .chain(config.file_systems.iter().cloned())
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
            application: application.id.clone(),
            gather_timeout: config.gather_timeout,
            archives,
            has_successors: config.master_attempts > 1,
        };
        bridge.call("fs.put", &[&jar, &setup.jar.display()]).await.map_err(unstaged)?;
        bridge
            .call("fs.write", &[&brief_uri, &Raw(&master::json(&brief))])
            .await
            .map_err(unstaged)?;
        let (name, command) =
            (config.name.clone().unwrap_or_else(|| name(spec)), master::command(MASTER_COMMAND));
        let fields: [&(dyn bridge::Field + Sync); _] = [
            &config.master_attempts,
            &name,
            &config.queue(),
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
        Report::read(self.yarn.bridge.ask("report", &[&self.id]).await?)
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
    pub async fn result(&self) -> Result<Option<Remains>, Error> {
        Ok(self
            .read(&self.uri_in(Kept::Results))
            .await?
            .and_then(|bytes| Remains::decode(&bytes[..]).ok()))
    }

    /// Stores what a job is, for when its master can no longer say.
    pub async fn save_description(&self, status: &JobStatus) -> Result<(), Error> {
        self.write(&self.uri_in(Kept::Descriptions), &status.encode_to_vec()).await
    }

    pub async fn description(&self) -> Result<Option<JobStatus>, Error> {
        Ok(self
            .read(&self.uri_in(Kept::Descriptions))
            .await?
            .and_then(|bytes| JobStatus::decode(&bytes[..]).ok()))
    }

    /// Leaves a token in the private staging directory, for the owner's other home directories.
    pub async fn save_token(&self, token: &JoinToken) -> Result<(), Error> {
        self.write(&format!("{}/{TOKEN_FILE}", self.staging_uri()), token.expose().as_bytes()).await
    }

    pub async fn token(&self) -> Result<Option<JoinToken>, Error> {
        let saved = self.read(&format!("{}/{TOKEN_FILE}", self.staging_uri())).await?;
        Ok(saved.and_then(|bytes| String::from_utf8(bytes).ok()?.parse().ok()))
    }

    /// Uploads an archive of this host, unless an earlier job has. Returns its URI.
    pub async fn keep_archive(
        &self,
        path: &str,
        digest: Digest,
        ending: &str,
    ) -> Result<String, Error> {
        let (bridge, all) = (&self.yarn.bridge, self.yarn.dir_of(Kept::Archives));
        let dir = bridge.ask("fs.mkdir", &[&format!("{all}/{digest}")]).await?.text();
        // Writing this changes the directory's time, and leaves the archive's as it is. It fails if another
        // run is doing the same.
        let _ = self.write(&format!("{dir}/used"), &[]).await;
        let (uri, draft) = (format!("{dir}/archive{ending}"), format!("{dir}/{}", self.id));
        let kept = bridge.call("fs.keep", &[&uri, &draft, &path, &Raw(&digest.to_bytes())]).await;
        bridge.call("fs.delete", &[&draft]).await?;
        kept.map(|_| uri)
    }

    /// Reads a file. Returns `None` if it is missing, or is another user's and private.
    async fn read(&self, uri: &str) -> Result<Option<Vec<u8>>, Error> {
        match self.yarn.bridge.read(uri).await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error)
                if error.is("FileNotFoundException") || error.is("AccessControlException") =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    async fn write(&self, uri: &str, content: &[u8]) -> Result<(), Error> {
        self.yarn.bridge.call("fs.write", &[&uri, &Raw(content)]).await.map(drop)
    }

    fn staging_uri(&self) -> String {
        format!("{}/{}", self.yarn.root, self.id)
    }

    fn uri_in(&self, kept: Kept) -> String {
        format!("{}/{}", self.yarn.dir_of(kept), self.id)
    }
}
