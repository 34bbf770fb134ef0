//! Supervises one share: starts or adopts its shepherd, relays for it, and cleans up after it.
//!
//! ```text
//! assigned --start--> supervised --Release--> cleaned --> released
//! recorded --adopt-->      \--shepherd dies--> cleaned --> broken --Release--> released
//! ```
//!
//! A share that cannot be started or adopted is broken too. The agent does not manage the ranks;
//! the shepherd does.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::task::{self, TaskError, when_woken};
use mpictl_common::{capability, verdict};
use mpictl_proto::v1::{self as pb, Verdict, news};
use mpictl_shepherd::frame;
use mpictl_shepherd::rank_set::STUCK_SHEPHERD;
use nix::unistd::Uid;
use prost::Message;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::lease::{LeaseTerms, ShareLease};
use super::mailbox::Mailbox;
use super::resources::Resources;
use super::shepherd_process::ShepherdProcess;
use super::shepherd_socket::ShepherdSocket;
use super::watchdog::Watchdog;
use super::{NodeContext, account, control_relay, exec_relay, file_relay, stream_relay};
use crate::devices::DeviceError;
use crate::health::HookSubject;
use crate::link::{LinkWatch, on_each_link};
use crate::store::ShareRecord;

/// How long a shepherd has to exit, once it is released or has hung up, before it gets SIGKILL.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How the agent came to hold a share.
pub enum Origin {
    /// The coordinator has just assigned it.
    Assigned(NodeName, Box<pb::Assign>),
    /// An earlier agent left it in the state directory.
    Recorded(Box<ShareRecord>),
}

/// A shepherd with the agent's connections to it.
struct ConnectedShepherd {
    process: ShepherdProcess,
    socket: ShepherdSocket,
    control: UnixStream,
}

/// Looks after one share, in a task of its own.
pub struct ShareSupervisor {
    pub id: AttemptId,
    pub context: Arc<NodeContext>,
    pub link_watch: LinkWatch,
    pub mailbox: Mailbox,
}

/// Why a share could not be started. Each text follows "node N cannot run the job: ".
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "it needs the capability {0:?}, which this agent (mpictl {version}) lacks; upgrade the agent",
        version = env!("CARGO_PKG_VERSION")
    )]
    UnknownCapability(String),
    #[error(transparent)]
    Account(#[from] account::AccountError),
    #[error("it was stopped while the node was still {0}")]
    Stopped(&'static str),
    #[error("{0}")]
    Prolog(String),
    #[error(transparent)]
    Task(#[from] TaskError),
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

impl StartError {
    /// Whether the cause lies with this node, and not with what the job asks for.
    fn is_of_node(&self) -> bool {
        match self {
            Self::UnknownCapability(_) | Self::Stopped(_) | Self::Devices(_) | Self::TooLarge => {
                false
            }
            Self::Account(_)
            | Self::Prolog(_)
            | Self::Task(_)
            | Self::JobDir(..)
            | Self::Record(_)
            | Self::Shepherd(_) => true,
        }
    }
}

/// Undoes a share whose agent died before it had a shepherd. No rank of it can have started, so the
/// coordinator is free to assign it again.
pub async fn discard(id: AttemptId, context: &Arc<NodeContext>, record: ShareRecord) {
    let mut resources = Resources::new(id, Arc::clone(context));
    resources.inherit(record);
    resources.clean().await;
    context.devices.free(id);
    if let Some(store) = &context.store {
        store.forget(id);
    }
}

impl ShareSupervisor {
    /// Takes the share through its whole life. Returns its id once it is released and nothing of it
    /// is left.
    pub async fn run(self, origin: Origin) -> AttemptId {
        let mut resources = Resources::new(self.id, Arc::clone(&self.context));
        let with = |verdict| pb::Broken { verdict: Some(verdict), ..Default::default() };
        let mut subject = None;
        let broken = match origin {
            Origin::Assigned(node, assign) => {
                match self.start(&node, *assign, &mut resources, &mut subject).await {
                    Ok(verdict) => verdict.map(with),
                    Err(error) => Some(self.unstarted(&node, &error)),
                }
            }
            Origin::Recorded(record) => {
                let (node, uid) = (record.node.parse().ok(), Uid::from_raw(record.uid));
                let verdict = self.adopt(*record, &mut resources).await;
                if let Some(node) = node.filter(|_| self.context.health.has_epilog()) {
                    let user =
                        task::blocking(move || account::name_of(uid)).await.unwrap_or_default();
                    subject = Some(HookSubject { id: self.id, node, user });
                }
                verdict.map(with)
            }
        };
        resources.clean().await;
        self.context.devices.free(self.id);
        if let Some(broken) = broken {
            let broken = &news::Kind::Broken(broken);
            let id = self.id;
            let repeat = on_each_link(&self.link_watch, |link| async move {
                link.send_news(id, broken.clone()).await
            });
            tokio::select! {
                biased;
                () = self.mailbox.released() => {}
                never = repeat => match never {},
            }
        }
        if let Some(subject) = &subject {
            self.context.health.run_epilog(subject).await;
        }
        if let Some(store) = &self.context.store {
            store.forget(self.id);
        }
        self.id
    }

    /// Words the news of a share that could not be started, and has the node checked if it may be to blame.
    fn unstarted(&self, node: &NodeName, error: &StartError) -> pb::Broken {
        if error.is_of_node() {
            tracing::warn!(share = %self.id, "cannot run the job: {error}");
            self.context.health.check_soon();
        }
        let verdict = verdict::internal(format!("node {node} cannot run the job: {error}"));
        pb::Broken { verdict: Some(verdict), never_started: true, may_move: error.is_of_node() }
    }

    /// Prepares the share's resources, gives them to a shepherd, and supervises it. Returns a
    /// verdict if the share broke, and `None` if it was released. It sets `subject` once an epilog is owed.
    async fn start(
        &self,
        node: &NodeName,
        assign: pb::Assign,
        resources: &mut Resources,
        subject: &mut Option<HookSubject>,
    ) -> Result<Option<Verdict>, StartError> {
        // A coordinator should never send such a job here. If one does, running the job would
        // silently ignore one of its options.
        let mut needs = assign.spec.iter().flat_map(|spec| &spec.needs);
        if let Some(unknown) = needs.find(|name| capability::named(name).is_none()) {
            return Err(StartError::UnknownCapability(unknown.clone()));
        }
        let account = match assign.user.clone() {
            Some(user) => {
                let allow_root = self.context.allow_root;
                let resolve = move || account::resolve(&user, Uid::effective(), allow_root);
                tokio::select! {
                    found = task::blocking(resolve) => found??,
                    () = self.mailbox.grace_over() => return Err(StartError::Stopped("looking up its user")),
                    () = self.mailbox.released() => None,
                }
            }
            None => None,
        };
        if !self.mailbox.is_released() {
            let (id, node, user) = (self.id, node.clone(), assign.user().to_owned());
            // No stop cuts it short, or a user could make the epilog fail and so drain the node.
            let ran =
                self.context.health.run_prolog(subject.insert(HookSubject { id, node, user }));
            if ran.await.map_err(StartError::Prolog)? && self.mailbox.is_stopped() {
                return Err(StartError::Stopped("running its prolog"));
            }
        }
        // This is read first, because a new link releases a share before it renews any lease.
        let renewed_at_ms = *self.link_watch.renewed_at_ms.borrow();
        if self.mailbox.is_released() {
            return Ok(None);
        }
        // Under cgroup v2 a group's children get controllers only if it holds no process. So the
        // agent must move out of its own before it has a shepherd there.
        let limits = assign.spec.as_ref().and_then(|spec| spec.limits).unwrap_or_default();
        let planned = self.context.cgroups.plan(self.id, limits, self.context.store.is_some());
        if !planned.is_empty() {
            drop(self.context.cgroups.move_to_leaf());
        }
        let spare = self.context.spare.take().await?;
        let has_files = assign.spec.as_ref().is_some_and(|spec| spec.files.is_some());
        let (shepherd_socket, job_dir) =
            resources.acquire(node, account.as_ref(), &spare.socket, has_files)?;
        let devices = resources.allocate_devices(node, &assign)?;
        let cgroups = resources.make_cgroups(planned)?;
        let bytes = |path: &Path| path.as_os_str().as_bytes().to_vec().into();
        let stages_as_agent = has_files && assign.user.is_none();
        let container = self.context.container.clone().filter(|_| assign.user.is_none());
        let lease = assign.lease;
        let cache = self.context.cache.as_ref();
        let setup = pb::Setup {
            id: Some(self.id.into()),
            assign: Some(assign),
            node: node.to_string(),
            account,
            job_dir: bytes(&job_dir),
            flat_logs: self.context.flat_logs,
            log_dir: self.context.log_dir.as_deref().map(bytes).unwrap_or_default(),
            beat: Some(self.link_watch.beat(renewed_at_ms)),
            open_files: self.context.open_files,
            devices,
            has_gpus: self.context.devices.has_gpus(),
            gpu_vendor: self.context.devices.gpu_vendor().into(),
            cgroups,
            address: self.link_watch.address.borrow().map(|ip| ip.to_string()).unwrap_or_default(),
            staging_env: if stages_as_agent {
                self.context.staging_env.clone()
            } else {
                Vec::new()
            },
            container,
            cache_dir: cache.map(|(dir, _)| bytes(dir)).unwrap_or_default(),
            cache_bytes: cache.map_or(0, |(_, size)| size.0),
        };
        let setup = pb::ToShepherd { message: Some(pb::to_shepherd::Message::Setup(setup)) };
        if setup.encoded_len() > frame::MAX_FRAME_BYTES {
            return Err(StartError::TooLarge);
        }
        // Connect before waking the shepherd, so that it notices if the agent dies just now.
        let control = shepherd_socket.connect(frame::CONTROL).await?;
        resources.record_shepherd(spare.shepherd.process(), lease)?;
        let shepherd =
            ConnectedShepherd { process: spare.wake(), socket: shepherd_socket, control };
        let terms = lease.map_or(LeaseTerms::None, |it| LeaseTerms::Known(it, renewed_at_ms));
        Ok(self.supervise(node, shepherd, Some(setup), terms, resources).await)
    }

    /// Reconnects to the shepherd of a recorded share, and supervises it. Returns a verdict if the
    /// share broke, and `None` if it was released.
    async fn adopt(&self, record: ShareRecord, resources: &mut Resources) -> Option<Verdict> {
        let renewed_at_ms = self.context.store.as_ref().map_or(0, |it| it.renewal.found_ms);
        let terms =
            record.lease.map_or(LeaseTerms::Unrecorded, |it| LeaseTerms::Known(it, renewed_at_ms));
        let Some((node, process, shepherd_socket)) = resources.inherit(record) else {
            return Some(verdict::internal("the node restarted while it held the job"));
        };
        if let Some(mut process) = process.and_then(ShepherdProcess::adopt) {
            if let Some(socket) = shepherd_socket
                && let Ok(control) = socket.connect(frame::CONTROL).await
            {
                let shepherd = ConnectedShepherd { process, socket, control };
                return self.supervise(&node, shepherd, None, terms, resources).await;
            }
            process.kill().await;
            resources.note_shepherd_exit(&process, false);
        }
        Some(verdict::node_lost(&node, "the job's shepherd was gone when its agent came back"))
    }

    /// Runs the relays until the shepherd is gone, and kills it if it is slow to exit or outlives its
    /// lease. Returns a verdict if the share broke, and `None` if it was released.
    async fn supervise(
        &self,
        node: &NodeName,
        shepherd: ConnectedShepherd,
        setup: Option<pb::ToShepherd>,
        terms: LeaseTerms,
        resources: &mut Resources,
    ) -> Option<Verdict> {
        let ConnectedShepherd { process: mut shepherd, socket, control } = shepherd;
        let (watchdog, mut lost) = (Watchdog::default(), None);
        // The job of an adopted share is not known here, so assume that it has files.
        let has_files = match setup.as_ref().and_then(|setup| setup.message.as_ref()) {
            Some(pb::to_shepherd::Message::Setup(pb::Setup { assign: Some(assign), .. })) => {
                assign.spec.as_ref().is_some_and(|spec| spec.files.is_some())
            }
            _ => true,
        };
        let overdue = async {
            self.mailbox.released().await;
            resources.remove_job_dir_if_empty();
            sleep(EXIT_TIMEOUT).await;
        };
        let streams =
            on_each_link(&self.link_watch, |link| stream_relay::run(self.id, &socket, link));
        let relay_until_exit = async {
            let others = async {
                tokio::select! {
                    biased;
                    () = shepherd.exit() => EXIT_TIMEOUT,
                    () = overdue => Duration::ZERO,
                    never = streams => match never {},
                    never = exec_relay::run(self, &socket) => match never {},
                    never = file_relay::run(self.id, &socket, &self.link_watch), if has_files => match never {},
                }
            };
            let exit_timeout = tokio::select! {
                biased;
                () = control_relay::run(self, control, setup, &watchdog, &mut lost) => EXIT_TIMEOUT,
                exit_timeout = when_woken(others) => exit_timeout,
            };
            timeout(exit_timeout, shepherd.exit()).await.is_ok()
        };
        let stuck = async {
            tokio::select! {
                () = watchdog.outlived_lease(ShareLease::new(self, terms), &self.mailbox) => {}
                () = watchdog.stuck_alone(terms, &self.link_watch) => {}
            }
        };
        let exited = tokio::select! {
            biased;
            exited = relay_until_exit => exited,
            () = when_woken(stuck) => {
                lost.get_or_insert_with(|| verdict::node_lost(node, STUCK_SHEPHERD));
                false
            }
        };
        if !exited {
            shepherd.kill().await;
        }
        let released = self.mailbox.is_released();
        resources.note_shepherd_exit(&shepherd, released);
        (!released).then(|| lost.unwrap_or_else(|| shepherd.verdict(node)))
    }
}
