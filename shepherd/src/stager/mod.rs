//! Moves one share's files: `mpictl stage`, a child that the shepherd starts as the job's user for
//! each step. So no disk or file server can block the shepherd, and a job without files pays nothing.
//!
//! `files.proto` says how it is spoken to. Clients use [`tree`] and [`hdfs`] to list inputs.

mod archive;
pub(crate) mod cache;
mod exchange;
mod fetch;
pub(crate) mod layout;
mod results;

use std::cell::Cell;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use mpictl_common::ids::AttemptId;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::{self as pb, StageStep, stage_news};

use self::exchange::{Exchange, receive, send};
use self::layout::Layout;
use mpictl_storage::hdfs::Hdfs;

/// Long enough for a NameNode to fail over.
const HDFS_PATIENCE: Duration = Duration::from_secs(60);
/// Clearing up may delay a kill by this much.
const DISCARD_PATIENCE: Duration = Duration::from_secs(4);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(400);

enum Stopped {
    /// The URI and the cause.
    Failed(String),
    /// The agent has closed the files connection.
    CutOff,
}

impl Stopped {
    fn at(uri: &str, cause: impl Display) -> Self {
        Self::Failed(format!("{uri}: {cause}"))
    }
}

/// What every step works with.
struct Work<'a> {
    id: AttemptId,
    task: &'a pb::StageTask,
    files: &'a pb::JobFiles,
    layout: Layout<'a>,
    exchange: Exchange,
    hdfs: Hdfs,
    meter: Meter<'a>,
}

/// Tells the shepherd how far the step has got.
struct Meter<'a> {
    shepherd: &'a File,
    transfer: Cell<pb::Transfer>,
    told_at: Cell<Instant>,
}

impl Meter<'_> {
    fn start(&self, total: u64) {
        self.transfer.set(pb::Transfer { done: 0, total });
        self.tell();
    }

    fn add(&self, bytes: u64) {
        let pb::Transfer { done, total } = self.transfer.get();
        self.transfer.set(pb::Transfer { done: total.min(done + bytes), total });
        let just_finished = done < total && done + bytes >= total;
        if just_finished || self.told_at.get().elapsed() >= PROGRESS_INTERVAL {
            self.tell();
        }
    }

    fn tell(&self) {
        self.told_at.set(Instant::now());
        let kind = Some(stage_news::Kind::Progress(self.transfer.get()));
        // If the shepherd has gone, we are about to exit.
        let _ = send(self.shepherd, &pb::StageNews { kind });
    }
}

pub fn main() -> ExitCode {
    match serve() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mpictl stage: only a shepherd can start this command: {error}");
            ExitCode::from(EXIT_LAUNCHER)
        }
    }
}

fn serve() -> io::Result<()> {
    let shepherd = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    nix::sys::socket::getsockopt(&shepherd, nix::sys::socket::sockopt::SockType)?;
    let task: pb::StageTask = receive(&shepherd)?;
    let step = task.step();
    std::thread::Builder::new().spawn(move || {
        match step {
            StageStep::Discard => std::thread::sleep(DISCARD_PATIENCE),
            _ => drop(io::copy(&mut io::stdin(), &mut io::sink())),
        }
        std::process::exit(EXIT_LAUNCHER.into())
    })?;
    let work = Work {
        id: AttemptId::try_from(&task.id.clone().unwrap_or_default()).map_err(io::Error::other)?,
        task: &task,
        files: task.files.as_ref().ok_or(io::ErrorKind::InvalidData)?,
        layout: Layout(Path::new(OsStr::from_bytes(&task.job_dir))),
        exchange: Exchange::new(io::stdout().as_fd().try_clone_to_owned()?.into(), task.shares),
        hdfs: Hdfs::new(if step == StageStep::Discard { Duration::ZERO } else { HDFS_PATIENCE }),
        meter: Meter {
            shepherd: &shepherd,
            transfer: Cell::default(),
            told_at: Instant::now().into(),
        },
    };
    let outcome = match step {
        StageStep::Fetch => work.fetch(),
        StageStep::Upload => work.upload(),
        StageStep::Commit => work.commit(),
        StageStep::Discard => work.discard(),
    };
    let kind = Some(match outcome {
        Ok(()) => stage_news::Kind::Done(true),
        Err(Stopped::Failed(cause)) => stage_news::Kind::Failed(cause),
        Err(Stopped::CutOff) => stage_news::Kind::CutOff(true),
    });
    send(&shepherd, &pb::StageNews { kind })
}
