//! Moves the files of one share. This is `mpictl stage`, a child that the shepherd starts as the
//! job's user for each step: fetch, checkpoint, upload, commit, and then confirm or discard.
//!
//! Because it is a process of its own, no disk or file server can block the shepherd, and a job
//! without files pays nothing. `files.proto` describes the messages that it takes and sends.

mod archive;
pub(crate) mod cache;
mod checkpoints;
mod download;
mod exchange;
mod fetch;
mod input_file;
pub(crate) mod layout;
mod results;
mod unpacked;

use std::cell::Cell;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use mpictl_common::files;
use mpictl_common::ids::AttemptId;
use mpictl_common::task;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::{self as pb, StageStep, stage_news};
use mpictl_storage::{Storages, Uri};

use self::exchange::{Exchange, receive, send};
use self::layout::Layout;

/// How long a storage retries a temporary failure. This is long enough for a server to fail over.
const STORAGE_RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for a confirm or a discard, which delays the job's end, even after a kill.
const TIDY_RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a confirm or a discard may take before the process exits, and how much longer for each
/// result of the job.
const TIDY_TIMEOUT: Duration = Duration::from_secs(30);
const TIDY_TIMEOUT_PER_RESULT: Duration = Duration::from_millis(50);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(400);

/// Says why a step did not finish.
enum StepError {
    /// The step failed. The message gives the URI and the cause.
    Failed(String),
    /// The agent has closed the files connection, so the step must start again on the next one.
    CutOff,
}

impl StepError {
    fn at(uri: impl Display, cause: impl Display) -> Self {
        Self::Failed(format!("{uri}: {cause}"))
    }
}

/// Parses a URI of the job. That fails if the client knows a scheme that this node does not.
fn parse_uri(text: &str) -> Result<Uri, StepError> {
    text.parse().map_err(|error| StepError::at(text, error))
}

/// Carries out one step. The steps themselves are in [`fetch`] and [`results`].
struct StepRunner<'a> {
    id: AttemptId,
    task: &'a pb::StageTask,
    files: &'a pb::JobFiles,
    layout: Layout<'a>,
    exchange: Exchange,
    storages: Storages,
    progress: ProgressReporter<'a>,
}

/// Tells the shepherd how far the step has got.
struct ProgressReporter<'a> {
    shepherd: &'a File,
    transfer: Cell<pb::Transfer>,
    reported_at: Cell<Instant>,
}

impl ProgressReporter<'_> {
    fn start(&self, total: u64) {
        self.transfer.set(pb::Transfer { done: 0, total });
        self.report();
    }

    fn add(&self, bytes: u64) {
        let pb::Transfer { done, total } = self.transfer.get();
        self.transfer.set(pb::Transfer { done: total.min(done + bytes), total });
        let just_finished = done < total && done + bytes >= total;
        if just_finished || self.reported_at.get().elapsed() >= PROGRESS_INTERVAL {
            self.report();
        }
    }

    fn report(&self) {
        self.reported_at.set(Instant::now());
        self.tell(stage_news::Kind::Progress(self.transfer.get()));
    }

    fn tell(&self, news: stage_news::Kind) {
        // If the shepherd has gone, we are about to exit.
        let _ = send(self.shepherd, &pb::StageNews { kind: Some(news) });
    }
}

/// Runs `mpictl stage`.
pub fn main() -> ExitCode {
    crate::spawn::set_up_helper_signals();
    match run_task() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mpictl stage: only a shepherd can start this command: {error}");
            ExitCode::from(EXIT_LAUNCHER)
        }
    }
}

/// Reads the task from the shepherd, carries it out, and reports how it ended.
fn run_task() -> io::Result<()> {
    let shepherd = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    nix::sys::socket::getsockopt(&shepherd, nix::sys::socket::sockopt::SockType)?;
    let task: pb::StageTask = receive(&shepherd)?;
    let step = task.step();
    let files = task.files.as_ref().ok_or(io::ErrorKind::InvalidData)?;
    let time_limit = matches!(step, StageStep::Discard | StageStep::Confirm).then(|| {
        let results = files::destinations(&files.outputs, task.size).count();
        TIDY_TIMEOUT + TIDY_TIMEOUT_PER_RESULT * results as u32
    });
    // Exit when the shepherd closes its socket. A step with a time limit must outlive that.
    let ((wake, woken), socket) = (mpsc::channel(), shepherd.try_clone()?);
    let orders = wake.clone();
    let watch = task::thread("exit", move || {
        match time_limit {
            Some(limit) => std::thread::sleep(limit),
            None => {
                while let Ok(last) = receive(&socket) {
                    let _ = orders.send(checkpoints::Wake::Last(last));
                }
            }
        }
        std::process::exit(EXIT_LAUNCHER.into())
    });
    if let Err(error) = watch {
        let kind = Some(stage_news::Kind::Failed(error.to_string()));
        return send(&shepherd, &pb::StageNews { kind });
    }
    let retry_for = time_limit.map_or(STORAGE_RETRY_TIMEOUT, |_| TIDY_RETRY_TIMEOUT);
    let runner = StepRunner {
        id: AttemptId::try_from(&task.id.clone().unwrap_or_default()).map_err(io::Error::other)?,
        task: &task,
        files,
        layout: Layout(Path::new(OsStr::from_bytes(&task.job_dir))),
        exchange: Exchange::new(io::stdout().as_fd().try_clone_to_owned()?.into(), task.shares),
        storages: Storages::new(retry_for),
        progress: ProgressReporter {
            shepherd: &shepherd,
            transfer: Cell::default(),
            reported_at: Instant::now().into(),
        },
    };
    let outcome = match step {
        StageStep::Fetch => runner.fetch(),
        StageStep::Checkpoint => runner.keep_checkpoints(wake, woken),
        StageStep::Upload => runner.upload(),
        StageStep::Commit => runner.commit(),
        StageStep::Discard => runner.discard(),
        StageStep::Confirm => runner.confirm(),
    };
    let kind = Some(match outcome {
        Ok(()) => stage_news::Kind::Done(true),
        Err(StepError::Failed(cause)) => stage_news::Kind::Failed(cause),
        Err(StepError::CutOff) => stage_news::Kind::CutOff(true),
    });
    send(&shepherd, &pb::StageNews { kind })
}
