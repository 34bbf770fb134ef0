//! One share as its agent sees it.
//!
//! ```text
//! assigned --start--> tended --Release--> cleaned --> released
//! recorded --adopt-->    \--shepherd dies--> cleaned --> broken --Release--> released
//! ```
//!
//! A share that cannot be started or adopted is broken too. Its ranks are the shepherd's business.

mod account;
mod control;
mod door;
mod files;
mod job_dir;
mod mailbox;
mod relay;
mod resources;
mod shepherd_process;
mod spare;
mod strays;
mod watchdog;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::units::Size;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, Verdict, news};
use nix::unistd::Uid;
use prost::Message;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use self::door::Door;
pub use self::mailbox::{Mailbox, Overflow};
use self::resources::Resources;
use self::shepherd_process::ShepherdProcess;
pub use self::spare::Spares;
use crate::cgroup::Home;
use crate::devices::{DeviceError, Devices};
use crate::store::{Record, Store};
use crate::uplink::{Signals, on_each_link};
use mpictl_shepherd::{frame, shared_memory};

/// How long a shepherd has to leave, once it is released or has hung up, before it gets SIGKILL.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// What all the shares of an agent have in common.
pub struct Site {
    pub store: Option<Store>,
    pub log_dir: Option<PathBuf>,
    pub flat_logs: bool,
    pub staging_env: Vec<pb::Variable>,
    pub allow_root: bool,
    /// The soft limit on open files that the agent was started with.
    pub open_files: Option<u64>,
    pub devices: Devices,
    pub cgroups: Home,
    pub spares: Spares,
    /// Holds a cache of this size for each user.
    pub cache: Option<(PathBuf, Size)>,
}

pub enum Origin {
    Assigned(NodeName, Box<pb::Assign>),
    /// An earlier agent left it.
    Recorded(Record),
}

pub struct Share {
    pub id: AttemptId,
    pub site: Arc<Site>,
    pub signals: Signals,
    pub mailbox: Mailbox,
}

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Account(#[from] account::AccountError),
    #[error(transparent)]
    Devices(#[from] DeviceError),
    #[error("its arguments and environment are over the limit of {} MiB", frame::MAX_FRAME_BYTES >> 20)]
    TooLarge,
    #[error("cannot make a job directory in {0:?}: {1}; set TMPDIR for the agent")]
    JobDir(PathBuf, std::io::Error),
    #[error("cannot write to the agent's state directory: {0}")]
    Record(std::io::Error),
    #[error("cannot start a shepherd: {0}")]
    Shepherd(#[from] std::io::Error),
}

/// Clears away what crashed stateless agents left. No launch waits for it, nor does our exit.
pub fn sweep_in_background(site: Arc<Site>) {
    let sweep = move || {
        site.cgroups.sweep();
        job_dir::sweep(&job_dir::temp_dir(), |job_dir, marks| {
            strays::kill(&marks, None);
            shared_memory::remove_noted(shared_memory::DIRECTORY.as_ref(), job_dir, marks.uid);
        });
    };
    // If no thread can be had, the next agent sweeps.
    let _ = std::thread::Builder::new().name("sweep".into()).spawn(sweep);
}

/// Undoes a share whose agent died before it had a shepherd. No rank of it can have started, so the
/// coordinator is free to assign it again.
pub async fn discard(id: AttemptId, site: &Arc<Site>, record: Record) {
    let mut resources = Resources::new(id, Arc::clone(site));
    resources.inherit(record);
    resources.clean().await;
    site.devices.give_back(id);
    site.store.iter().for_each(|store| store.forget(id));
}

impl Share {
    /// Returns once the share is released and nothing of it is left.
    pub async fn live(self, origin: Origin) -> AttemptId {
        let mut resources = Resources::new(self.id, Arc::clone(&self.site));
        let verdict = match origin {
            Origin::Assigned(node, assign) => {
                self.start(&node, *assign, &mut resources).await.unwrap_or_else(|error| {
                    Some(verdict::internal(format!("node {node} cannot run the job: {error}")))
                })
            }
            Origin::Recorded(record) => self.adopt(record, &mut resources).await,
        };
        resources.clean().await;
        self.site.devices.give_back(self.id);
        if let Some(verdict) = verdict {
            let broken = &news::Kind::Broken(pb::Broken { verdict: Some(verdict) });
            let id = self.id;
            let repeat = on_each_link(&self.signals, |uplink| async move {
                uplink.tell(id, broken.clone()).await
            });
            tokio::select! {
                biased;
                () = self.mailbox.released() => {}
                never = repeat => match never {},
            }
        }
        if let Some(store) = &self.site.store {
            store.forget(self.id);
        }
        self.site.spares.share_ended();
        self.id
    }

    /// Like `adopt` and `tend`, this gives a verdict if the share broke, and none if released.
    async fn start(
        &self,
        node: &NodeName,
        assign: pb::Assign,
        resources: &mut Resources,
    ) -> Result<Option<Verdict>, StartError> {
        let account = match assign.user.clone() {
            Some(user) => {
                let allow_root = self.site.allow_root;
                let resolve = move || account::resolve(&user, Uid::effective(), allow_root);
                tokio::select! {
                    found = tokio::task::spawn_blocking(resolve) => found.map_err(std::io::Error::other)??,
                    () = self.mailbox.released() => None,
                }
            }
            None => None,
        };
        if self.mailbox.is_released() {
            return Ok(None);
        }
        // A cgroup v2 home can be divided only while it holds no shepherd.
        let limits = assign.spec.as_ref().and_then(|spec| spec.limits).unwrap_or_default();
        let planned = self.site.cgroups.plan(self.id, limits, self.site.store.is_some());
        if !planned.is_empty() {
            drop(self.site.cgroups.settle());
        }
        let spare = self.site.spares.take()?;
        let (door, job_dir) = resources.acquire(node, account.as_ref(), &spare.socket)?;
        let devices = resources.deal_devices(&assign)?;
        let cgroups = resources.make_cgroups(planned)?;
        let bytes = |path: &Path| path.as_os_str().as_bytes().to_vec().into();
        let has_files = assign.spec.as_ref().is_some_and(|spec| spec.files.is_some());
        let as_agent = has_files && assign.user.is_none();
        let cache = self.site.cache.as_ref();
        let setup = pb::Setup {
            id: Some(self.id.into()),
            assign: Some(assign),
            node: node.to_string(),
            account,
            job_dir: bytes(&job_dir),
            flat_logs: self.site.flat_logs,
            log_dir: self.site.log_dir.as_deref().map(bytes).unwrap_or_default(),
            beat: Some(pb::Beat { renewed_at_ms: *self.signals.renewed_at_ms.borrow() }),
            open_files: self.site.open_files,
            devices,
            has_gpus: self.site.devices.has_gpus(),
            cgroups,
            address: self.signals.address.borrow().map(|ip| ip.to_string()).unwrap_or_default(),
            staging_env: if as_agent { self.site.staging_env.clone() } else { Vec::new() },
            cache_dir: cache.map(|(dir, _)| bytes(dir)).unwrap_or_default(),
            cache_bytes: cache.map_or(0, |(_, size)| size.0),
        };
        let setup = pb::ToShepherd { message: Some(pb::to_shepherd::Message::Setup(setup)) };
        if setup.encoded_len() > frame::MAX_FRAME_BYTES {
            return Err(StartError::TooLarge);
        }
        // Connecting first means that a shepherd whose agent dies just now sees it go.
        let control = door.connect(frame::CONTROL).await?;
        resources.note_shepherd(spare.shepherd.process())?;
        Ok(self.tend(node, spare.wake(), &door, control, Some(setup), resources).await)
    }

    async fn adopt(&self, record: Record, resources: &mut Resources) -> Option<Verdict> {
        let Some((node, process, door)) = resources.inherit(record) else {
            return Some(verdict::internal("the node restarted while it held the job"));
        };
        if let Some(mut shepherd) = process.and_then(ShepherdProcess::adopt) {
            if let Some(door) = door
                && let Ok(control) = door.connect(frame::CONTROL).await
            {
                return self.tend(&node, shepherd, &door, control, None, resources).await;
            }
            shepherd.kill().await;
        }
        Some(verdict::node_lost(&node, "the job's shepherd was gone when its agent came back"))
    }

    /// Relays until the shepherd is gone.
    async fn tend(
        &self,
        node: &NodeName,
        mut shepherd: ShepherdProcess,
        door: &Door,
        control: UnixStream,
        setup: Option<pb::ToShepherd>,
        resources: &mut Resources,
    ) -> Option<Verdict> {
        let mut lost = None;
        // Of a share that an earlier agent started, we cannot tell.
        let has_files = match setup.as_ref().and_then(|setup| setup.message.as_ref()) {
            Some(pb::to_shepherd::Message::Setup(pb::Setup { assign: Some(assign), .. })) => {
                assign.spec.as_ref().is_some_and(|spec| spec.files.is_some())
            }
            _ => true,
        };
        let overdue = async {
            self.mailbox.released().await;
            resources.remove_job_dir_if_empty();
            sleep(EXIT_PATIENCE).await;
        };
        let patience = tokio::select! {
            biased;
            () = control::talk(self, control, setup, &mut lost) => EXIT_PATIENCE,
            () = shepherd.exit() => EXIT_PATIENCE,
            () = overdue => Duration::ZERO,
            never = on_each_link(&self.signals, |up| relay::run(self.id, door, up)) => match never {},
            never = files::relay(self.id, door, &self.signals), if has_files => match never {},
        };
        if timeout(patience, shepherd.exit()).await.is_err() {
            shepherd.kill().await;
        }
        let released = self.mailbox.is_released();
        resources.shepherd_left(&shepherd, released);
        (!released).then(|| lost.unwrap_or_else(|| shepherd.verdict(node)))
    }
}
