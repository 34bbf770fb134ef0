//! The ApplicationMaster's side: register, keep the containers that the job wants, and finish.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use mpictl_common::demand::Wanted;
use mpictl_common::units::count;
use mpictl_common::verdict;
use mpictl_proto::v1::{JobState, JobStatus, Verdict};
use serde::{Deserialize, Serialize};

use super::bridge::{Bridge, Raw, Row};
use super::container::WORKER_COMMAND;
use super::exits::{self, Role};
use super::gather::ContainerSet;
use super::java::{Java, variable};
use super::plan::{Host, Plan, mib};
use super::{Error, report};
use crate::hosting::Hosting;
use crate::link::{ProviderLink, ProviderMessage};

/// These three are the files in a container's directory.
pub(super) const BINARY: &str = "mpictl";
pub(super) const JAR: &str = "bridge.jar";
pub(super) const BRIEF: &str = "brief.json";

/// How often YARN is asked for news while containers are expected.
const FAST_POLL: Duration = Duration::from_millis(100);
/// How often it is asked otherwise.
const SLOW_POLL: Duration = Duration::from_secs(1);
/// How long a worker's token lasts. YARN gives a container as long to start.
const TOKEN_LIFE: Duration = Duration::from_secs(600);

/// What a client stages for its master. It holds no secret.
#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub(super) plan: Plan,
    pub hosting: Hosting,
    pub detached: bool,
    pub(super) binary: String,
    pub(super) staging: String,
    pub(super) result: String,
    /// The scheduler knows a NodeManager as `HOST:PORT`.
    pub(super) ports_in_names: bool,
}

/// The job's CA, and the single-use secret with which its client enrols.
#[derive(Serialize, Deserialize)]
pub struct MasterSecret {
    pub ca_key_pem: String,
    pub user: String,
    pub enrolment: mpictl_common::trust::Secret,
}

/// A single-use join token, and what the agent is to offer.
#[derive(Serialize, Deserialize)]
pub struct WorkerSecret {
    pub token: String,
    pub node: String,
    pub host: String,
    pub cores: u32,
    pub memory_bytes: u64,
    pub gpus: u32,
    pub attributes: BTreeMap<String, String>,
}

/// The ApplicationMaster's connection to YARN.
pub struct Master {
    bridge: Bridge,
    pub brief: Brief,
    /// The name by which YARN knows this host.
    pub host: String,
}

/// Returns a container's command. It holds no text of the user's, since YARN passes it through two
/// shells. glibc's arenas are limited, since they count as virtual memory.
pub(super) fn command(role: &str) -> String {
    format!(
        "MALLOC_ARENA_MAX=2 TMPDIR=$PWD exec ./{BINARY} {role} 1><LOG_DIR>/stdout 2><LOG_DIR>/stderr"
    )
}

pub(super) fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

impl Master {
    /// Reads the brief, and starts the bridge.
    pub fn start() -> Result<Self, Error> {
        let unread =
            |cause: &dyn std::fmt::Display| Error::Setup(format!("cannot read {BRIEF}: {cause}"));
        let brief = std::fs::read(BRIEF).map_err(|error| unread(&error))?;
        let brief = serde_json::from_slice(&brief).map_err(|error| unread(&error))?;
        let bridge = Bridge::start(&Java::of_container(), Path::new(JAR), true)?;
        Ok(Self { bridge, brief, host: variable("NM_HOST").unwrap_or_default() })
    }

    /// Registers with the ResourceManager. Fails if the job must not run. Call [`Self::finish`] in
    /// either case.
    pub async fn register(&self, port: u16, tracking_url: &str) -> Result<(), Verdict> {
        let mut largest =
            self.bridge.ask("master.register", &[&self.host, &port, &tracking_url]).await?;
        // YARN starts a master again after some losses, whatever the limit on attempts.
        let container = variable("CONTAINER_ID").unwrap_or_default();
        if container.rsplit('_').nth(1).and_then(|attempt| attempt.parse().ok()) > Some(1u32) {
            let lost = verdict::internal(
                "the ApplicationMaster was lost to preemption or with its host; run the job again",
            );
            return Err(Verdict { reason: mpictl_proto::v1::Reason::NodeLost.into(), ..lost });
        }
        // A queue's own maximum is known only now.
        Ok(self.brief.plan.check_size(largest.parse()?, largest.parse()?)?)
    }

    /// Keeps the job supplied with containers until it is over. They are given back by
    /// [`Self::finish`].
    pub async fn provide(&self, mut link: ProviderLink) -> Result<(), Verdict> {
        let mut allocator = Allocator {
            master: self,
            containers: ContainerSet::new(self.brief.plan.clone()),
            avoided: BTreeSet::new(),
            headroom: None,
            warned: BTreeSet::new(),
        };
        let mut told = String::new();
        loop {
            let wanted = link.wanted.borrow_and_update().clone();
            allocator.ask(&wanted).await?;
            for event in self.bridge.call("master.allocate", &[]).await.map_err(Verdict::from)? {
                allocator.hear(event, &link).await?;
            }
            let progress = allocator.progress(&wanted);
            if wanted.ranks > 0 && told != progress {
                told.clone_from(&progress);
                link.tell(ProviderMessage::Progress(progress)).await;
            }
            let closing = link.clone();
            tokio::select! {
                () = closing.closing() => return Ok(()),
                () = tokio::time::sleep(if wanted.ranks > 0 { FAST_POLL } else { SLOW_POLL }) => {}
                Ok(_) = link.wanted.wait_for(|now| now.ranks > 0), if wanted.ranks == 0 => {}
            }
        }
    }

    /// Saves `result` for `status` and `logs`, removes the staged files, and ends the application.
    /// The files go first, since tokens end with the application.
    pub async fn finish(&self, status: &JobStatus, result: Option<&[u8]>) -> Result<(), Error> {
        if let Some(result) = result {
            let written = self.bridge.call("fs.write", &[&self.brief.result, &Raw(result)]).await;
            if let Err(error) = written {
                tracing::warn!(%error, "cannot keep the job's result");
            }
        }
        if let Err(error) = self.bridge.call("fs.delete", &[&self.brief.staging]).await {
            tracing::warn!(%error, "cannot remove the staging directory");
        }
        let state = match status.state() {
            JobState::Finished => "SUCCEEDED",
            JobState::Killed => "KILLED",
            _ => "FAILED",
        };
        self.bridge.call("master.finish", &[&state, &report::diagnostics(status)]).await.map(drop)
    }
}

/// Makes the calls that get and release the containers of a [`ContainerSet`].
struct Allocator<'a> {
    master: &'a Master,
    containers: ContainerSet,
    /// The hosts that YARN has been told to avoid.
    avoided: BTreeSet<String>,
    /// What the queue could still give, in MiB.
    headroom: Option<u64>,
    /// The containers whose preemption has been reported.
    warned: BTreeSet<String>,
}

impl Allocator<'_> {
    /// Releases the containers of dead nodes, and tells YARN how many more are wanted, and where
    /// not.
    async fn ask(&mut self, wanted: &Wanted) -> Result<(), Error> {
        let Master { bridge, brief, .. } = self.master;
        for id in self.containers.take_dead(wanted) {
            bridge.call("master.release", &[&id]).await?;
        }
        let lacking = self.containers.lacking(wanted);
        if lacking > 0 {
            let name = |host: &Host| {
                if brief.ports_in_names {
                    format!("{}:{}", host.name, host.port)
                } else {
                    host.name.clone()
                }
            };
            let avoid: BTreeSet<String> = self.containers.to_avoid(wanted).map(name).collect();
            let only =
                |a: &BTreeSet<String>, b| a.difference(b).cloned().collect::<Vec<_>>().join("\n");
            bridge
                .call("master.avoid", &[&only(&avoid, &self.avoided), &only(&self.avoided, &avoid)])
                .await?;
            self.avoided = avoid;
        }
        let Plan { memory, vcores, gpus, label, .. } = &brief.plan;
        bridge
            .call(
                "master.ask",
                &[&lacking, memory, vcores, gpus, &label.as_deref().unwrap_or_default()],
            )
            .await
            .map(drop)
    }

    /// Acts on one event of a heartbeat. Returns a verdict if the job cannot go on.
    async fn hear(&mut self, mut event: Row, link: &ProviderLink) -> Result<(), Verdict> {
        let (kind, id) = (event.text(), event.text());
        let wanted = link.wanted.borrow().clone();
        let (cause, fatal) = match kind.as_str() {
            "granted" => {
                return self.start(&id, &event.text(), event.parse()?, &wanted, link).await;
            }
            "headroom" => {
                self.headroom = id.parse().ok();
                return Ok(());
            }
            "preempting" => {
                if let Some(node) =
                    self.containers.node(&id).filter(|_| self.warned.insert(id.clone()))
                {
                    link.tell(ProviderMessage::Preempting(
                        node.clone(),
                        exits::cause(Role::Worker, -102, ""),
                    ))
                    .await;
                }
                return Ok(());
            }
            "ended" => {
                let status = event.parse()?;
                (exits::cause(Role::Worker, status, &event.text()), !exits::is_taken_away(status))
            }
            _ => (
                format!(
                    "its NodeManager did not start its container: {}",
                    exits::detail(&event.text())
                ),
                true,
            ),
        };
        let Some(node) = self.containers.forget(&id) else { return Ok(()) };
        tracing::warn!(%node, container = id, cause, "lost");
        // Another container would most likely fail in the same way, for ever.
        if fatal && !wanted.nodes.contains_key(&node) {
            return Err(verdict::node_lost(&node, format!("before its agent started, {cause}")));
        }
        // The ResourceManager reports a container that it takes away before any NodeManager has stopped it.
        let loss = if fatal { ProviderMessage::Lost } else { ProviderMessage::Abandoned };
        link.tell(loss(node, cause)).await;
        Ok(())
    }

    /// Starts an agent in a container that was granted, or else gives the container back.
    async fn start(
        &mut self,
        id: &str,
        name: &str,
        port: u16,
        wanted: &Wanted,
        link: &ProviderLink,
    ) -> Result<(), Verdict> {
        let Master { bridge, brief, .. } = self.master;
        let Some((node, host)) = self.containers.accept(id, name, port, wanted) else {
            return Ok(bridge.call("master.release", &[&id]).await.map(drop)?);
        };
        tracing::info!(%node, container = id, "starting");
        let secret = WorkerSecret {
            token: link.token(1, TOKEN_LIFE).await?.expose(),
            node: node.to_string(),
            host: host.name,
            cores: brief.plan.vcores,
            memory_bytes: mib(brief.plan.memory).0,
            gpus: brief.plan.gpus,
            attributes: host.attributes,
        };
        Ok(bridge
            .call(
                "master.start",
                &[&id, &command(WORKER_COMMAND), &Raw(&json(&secret)), &BINARY, &brief.binary],
            )
            .await
            .map(drop)?)
    }

    fn progress(&self, wanted: &Wanted) -> String {
        let (held, lacking) = (self.containers.held(), self.containers.lacking(wanted));
        let mut text = format!("{held} of {}", count(held + lacking, "container"));
        match self.headroom.filter(|spare| *spare < self.master.brief.plan.memory) {
            _ if lacking == 0 => text += ", starting",
            Some(spare) => text += &format!("; YARN has {} to spare in the queue", mib(spare)),
            None => {}
        }
        text
    }
}
