//! Has a shepherd ready when a job comes, so that a launch does not wait for the binary to load.
//!
//! The first is started before there is a job, and many agents need no other. Later ones are forked from a template.
//! A shepherd's standard input is a socket that is not bound yet, and its standard output a pipe on which it waits
//! for one byte. If the pipe closes instead, it exits.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use mpictl_shepherd::spawn::{output_file, template};
use nix::sys::prctl::get_child_subreaper;
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::shepherd_process::ShepherdProcess;

/// A template that has not answered within this time is replaced.
const FORK_TIMEOUT: Duration = Duration::from_secs(5);

/// A shepherd that has started and waits for a job.
pub struct SpareShepherd {
    /// The socket that the shepherd will accept on. Bind it and listen before `wake`.
    pub socket: Socket,
    pub shepherd: ShepherdProcess,
    wake_pipe: PipeWriter,
}

impl SpareShepherd {
    /// Makes the standard input and output, and has `start` start a process on them.
    async fn start(
        start: impl AsyncFnOnce(OwnedFd, OwnedFd) -> io::Result<ShepherdProcess>,
    ) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        let (wake_reader, wake_pipe) = io::pipe()?;
        let shepherd = start(socket.try_clone()?.into(), wake_reader.into()).await?;
        Ok(Self { socket, shepherd, wake_pipe })
    }

    async fn load() -> io::Result<Self> {
        Self::start(async |stdin, stdout| ShepherdProcess::start(stdin, stdout)).await
    }

    /// Tells the shepherd that its socket is ready.
    pub fn wake(mut self) -> ShepherdProcess {
        // A shepherd that has just died is reported like any other.
        let _ = self.wake_pipe.write_all(b"!");
        self.shepherd
    }
}

/// A process that forks shepherds. [`template`] gives the protocol.
struct Template {
    process: ShepherdProcess,
    socket: UnixStream,
}

impl Template {
    fn start() -> io::Result<Self> {
        let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
        let process = ShepherdProcess::start(theirs.into(), File::open("/dev/null")?.into())?;
        socket.set_nonblocking(true)?;
        Ok(Self { process, socket: UnixStream::from_std(socket)? })
    }

    async fn fork(&mut self, stdin: OwnedFd, stdout: OwnedFd) -> io::Result<ShepherdProcess> {
        let (stderr, mut answers) = (output_file("shepherd-stderr")?, [[0; 4]; 2]);
        template::request(self.socket.as_fd(), [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?;
        timeout(FORK_TIMEOUT, self.socket.read_exact(answers.as_flattened_mut())).await??;
        match i32::from_ne_bytes(answers[0]) {
            pid @ 1.. => ShepherdProcess::of_fork(pid as u32, stderr),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }
}

/// Holds the one process that waits for jobs, if there is any.
#[derive(Default)]
pub struct SpareSlot(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    first: Option<SpareShepherd>,
    has_had_job: bool,
    template: Option<Template>,
}

impl SpareSlot {
    /// Starts the first shepherd. A failure is ignored here, because the first job will meet it and report it.
    pub async fn fill(&self) {
        self.0.lock().await.first = SpareShepherd::load().await.ok();
    }

    /// Returns a shepherd for a job. If none waits and none can be forked, it loads one.
    pub async fn take(&self) -> io::Result<SpareShepherd> {
        let mut waiting = self.0.lock().await;
        let spare = match std::mem::replace(&mut waiting.has_had_job, true) {
            false => waiting.first.take().and_then(|mut it| it.shepherd.is_running().then_some(it)),
            true => waiting.fork().await,
        };
        match spare {
            Some(spare) => Ok(spare),
            None => SpareShepherd::load().await,
        }
    }

    /// Kills the waiting process, if there is one.
    pub async fn kill(&self) {
        let Waiting { first, template, .. } = std::mem::take(&mut *self.0.lock().await);
        if let Some(mut process) = first.map(|it| it.shepherd).or(template.map(|it| it.process)) {
            process.kill_alone().await;
        }
    }
}

impl Waiting {
    /// Has the template fork a shepherd. One that fails is killed, which also frees its place among a limited number
    /// of processes.
    async fn fork(&mut self) -> Option<SpareShepherd> {
        // Only a subreaper becomes the parent of what the template forks.
        get_child_subreaper().ok().filter(|is_one| *is_one)?;
        let mut template = self.template.take().map_or_else(Template::start, Ok).ok()?;
        let spare =
            SpareShepherd::start(async |stdin, stdout| template.fork(stdin, stdout).await).await;
        match spare {
            Ok(_) => self.template = Some(template),
            Err(_) => template.process.kill_alone().await,
        }
        spare.ok()
    }
}
