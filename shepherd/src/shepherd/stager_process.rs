//! Starts a stager (`crate::stager`) for each step that the rank set asks for, and turns its news
//! into events.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

use bytes::BytesMut;
use mpictl_common::ids::AttemptId;
use mpictl_common::{files, plan, verdict};
use mpictl_proto::v1::stage_news::Kind;
use mpictl_proto::v1::{self as pb, StageStep};
use nix::unistd::geteuid;
use tokio_util::codec::{Decoder, Encoder};

use crate::environment::path;
use crate::frame::Codec;
use crate::process_tree::Process;
use crate::rank_set::FileEvent;
use crate::shepherd::polled_socket::PolledSocket;
use crate::shepherd::poller::{PollToken, Poller, READ};
use crate::stager::cache;
use crate::stager::layout::Layout;

/// The shepherd's handle on the stager.
pub struct StagerProcess {
    task: pb::StageTask,
    env: Vec<pb::Variable>,
    node: String,
    cache: Option<OwnedFd>,
    outputs: PathBuf,
    /// Where the outputs are moved if they cannot be uploaded.
    kept: PathBuf,
    poller: Rc<Poller>,
    step: Option<StageStep>,
    /// The stager of the present step. It is `None` while the step waits for a files connection.
    child: Option<RunningStep>,
}

/// A running stager, which is killed when this is dropped.
struct RunningStep {
    process: Option<Process>,
    connection: PolledSocket,
    received: BytesMut,
}

impl Drop for RunningStep {
    fn drop(&mut self) {
        if let Some(process) = self.process {
            process.kill();
        }
    }
}

impl StagerProcess {
    /// Returns `None` for a job without files. Call this before becoming the job's user, because it
    /// opens that user's cache.
    pub fn new(
        id: AttemptId,
        setup: &pb::Setup,
        assign: &pb::Assign,
        poller: &Rc<Poller>,
    ) -> Option<Self> {
        let (spec, plan) = (assign.spec.as_ref()?, assign.plan.as_ref()?);
        let files = spec.files.clone()?;
        let uid = setup.account.as_ref().map_or(geteuid().as_raw(), |account| account.uid);
        let has_archive = files.inputs.iter().any(|input| input.kind() == pb::InputKind::Archive);
        let cache =
            path(&setup.cache_dir).filter(|_| has_archive || files::digests(spec).next().is_some());
        let cache = cache.and_then(|dir| cache::open_for(dir, uid).ok());
        let layout = Layout(path(&setup.job_dir).unwrap_or(Path::new("/")));
        // The stager is our own binary, so it must not load the job's libraries.
        let env = spec.env.iter().filter(|variable| !variable.name.starts_with(b"LD_"));
        Some(Self {
            task: pb::StageTask {
                step: 0,
                id: Some(id.into()),
                share: assign.share,
                ranks: plan::ranks_of(plan, assign.share).collect(),
                files: Some(files),
                job_dir: setup.job_dir.clone(),
                cache_bytes: cache.as_ref().map_or(0, |_| setup.cache_bytes),
                shares: plan::runs(plan).map(|(share, _)| share + 1).max().unwrap_or(1),
                size: plan::runs(plan).map(|(_, ranks)| ranks.end).max().unwrap_or(0),
                salvage: None,
                committer: 0,
                unpacked_archives: setup.container.clone().unwrap_or_default().unpacked_archives,
            },
            env: spec.storage_env.iter().chain(env).chain(&setup.staging_env).cloned().collect(),
            node: setup.node.clone(),
            cache,
            outputs: layout.outputs(),
            kept: layout.kept(id, &setup.node),
            poller: Rc::clone(poller),
            step: None,
            child: None,
        })
    }

    /// Ends the present step, and makes `step` the next. Call `pump` before the next wait.
    pub fn begin(&mut self, step: Option<StageStep>) {
        (self.step, self.child) = (step, None);
    }

    /// Names the share that commits the results which all shares write to, in the steps that follow.
    pub fn set_committer(&mut self, share: u32) {
        self.task.committer = share;
    }

    /// Has the steps that follow make partial results.
    pub fn salvage(&mut self, salvage: pb::Salvage) {
        self.task.salvage = Some(salvage);
    }

    /// Tells the stager that saves checkpoints to finish. Call `pump` before the next wait.
    pub fn save_last(&mut self, last: pb::LastSave) -> io::Result<()> {
        let Some(child) = &mut self.child else { return Ok(()) };
        Codec::<_>::default().encode(last, &mut child.connection.unsent)
    }

    /// Returns the process of the present step.
    pub fn process(&self) -> Option<Process> {
        self.child.as_ref()?.process
    }

    /// Moves the outputs to where they outlast the job. An error is a notice for the user.
    pub fn keep_results(&self) -> Result<(), String> {
        std::fs::rename(&self.outputs, &self.kept).map_err(|error| {
            format!("node {} could not keep its results in {:?}: {error}", self.node, self.kept)
        })
    }

    /// Starts the step if it can, which takes the agent's connection, and returns the stager's news
    /// as events.
    pub fn pump(&mut self, agent: &mut Option<UnixStream>) -> Vec<FileEvent> {
        let mut events = Vec::new();
        while let Some(step) = self.step {
            let news = self.next_news(step, agent);
            let news = news.unwrap_or_else(|error| Some(Kind::Failed(format!("files: {error}"))));
            let event = match news {
                None => break,
                Some(Kind::CutOff(_)) => {
                    self.child = None;
                    continue;
                }
                Some(Kind::Progress(transfer)) => FileEvent::Progress(transfer),
                Some(Kind::Restored(_)) => FileEvent::Restored,
                Some(Kind::SavedAtMs(at_ms)) => FileEvent::Saved { at_ms },
                Some(Kind::Notice(text)) => FileEvent::Notice(format!("node {} {text}", self.node)),
                Some(Kind::Done(_)) => FileEvent::Done,
                Some(Kind::Failed(cause)) => FileEvent::Failed(self.verdict(step, &cause)),
            };
            if matches!(event, FileEvent::Done | FileEvent::Failed(_)) {
                self.begin(None);
            }
            events.push(event);
        }
        events
    }

    /// Returns the stager's next message if one has come. It first starts the stager if need be.
    fn next_news(
        &mut self,
        step: StageStep,
        agent: &mut Option<UnixStream>,
    ) -> io::Result<Option<Kind>> {
        let child = match (&mut self.child, step) {
            (Some(child), _) => child,
            (None, StageStep::Discard | StageStep::Confirm | StageStep::Checkpoint) => {
                self.start(step, Stdio::null())?
            }
            (None, _) => match agent.take() {
                Some(agent) => self.start(step, OwnedFd::from(agent).into())?,
                None => return Ok(None),
            },
        };
        child.connection.flush(READ)?;
        loop {
            if let Some(pb::StageNews { kind }) =
                Codec::<_>::default().decode(&mut child.received)?
            {
                return Ok(kind);
            }
            match child.connection.read(&mut [0; 4096]) {
                Some([]) => return Ok(None),
                Some(data) => child.received.extend_from_slice(data),
                None => return Err(io::Error::other("the process that moves them has died")),
            }
        }
    }

    fn start(&mut self, step: StageStep, agent: Stdio) -> io::Result<&mut RunningStep> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut connection = PolledSocket::new(ours, &self.poller, PollToken::Wake)?;
        let task = pb::StageTask { step: step.into(), ..self.task.clone() };
        Codec::<_>::default().encode(task, &mut connection.unsent)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("mpictl").arg("stage").stdin(OwnedFd::from(theirs)).stdout(agent);
        for pb::Variable { name, value } in &self.env {
            command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
        }
        if let Some(cache) = self.cache.as_ref().filter(|_| step == StageStep::Fetch) {
            command.current_dir(format!("/proc/self/fd/{}", cache.as_raw_fd()));
        }
        // The shepherd reaps it, like any other child.
        let process = Process::identify(command.spawn()?.id());
        Ok(self.child.insert(RunningStep { process, connection, received: BytesMut::new() }))
    }

    fn verdict(&self, step: StageStep, cause: &str) -> pb::Verdict {
        let (node, kept) = (&self.node, self.kept.display());
        let others =
            if self.task.shares > 1 { ", and likewise on the job's other nodes" } else { "" };
        verdict::staging(match step {
            StageStep::Fetch => format!("node {node} cannot stage in {cause}"),
            StageStep::Checkpoint => format!("node {node} cannot transfer the checkpoint {cause}"),
            StageStep::Discard => format!(
                "node {node} cannot remove {cause}; the next run to that place removes a part that is left"
            ),
            _ => format!(
                "node {node} cannot stage out {cause}; its results are still in {kept}{others}"
            ),
        })
    }
}
