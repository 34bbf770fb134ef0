//! Starts a shepherd before there is a job for it, so that a launch does not wait for the binary to
//! load.
//!
//! Its standard input is a socket that is not bound yet, and its standard output a pipe on which it
//! waits for one byte. If the pipe closes instead, it exits.

use std::io::{self, PipeWriter, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::sync::Notify;

use super::shepherd_process::ShepherdProcess;

/// The time from a share's end to the next spare's start, which keeps that start from competing
/// with the job's ending.
const REFILL_DELAY: Duration = Duration::from_millis(100);

/// A shepherd that has started and waits for a job.
pub struct SpareShepherd {
    /// The socket that the shepherd will accept on. Bind it and listen before `wake`.
    pub socket: Socket,
    pub shepherd: ShepherdProcess,
    wake_pipe: PipeWriter,
}

impl SpareShepherd {
    fn start() -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        let (wake_reader, wake_pipe) = io::pipe()?;
        let shepherd = ShepherdProcess::start(socket.try_clone()?.into(), wake_reader.into())?;
        Ok(Self { socket, shepherd, wake_pipe })
    }

    /// Tells the shepherd that its socket is ready.
    pub fn wake(mut self) -> ShepherdProcess {
        // A shepherd that has just died is reported like any other.
        let _ = self.wake_pipe.write_all(b"!");
        self.shepherd
    }
}

/// Holds at most one spare shepherd.
#[derive(Default)]
pub struct SpareSlot {
    ready: Mutex<Option<SpareShepherd>>,
    wanted: Notify,
}

impl SpareSlot {
    /// Takes the waiting shepherd, or starts one if none is alive.
    pub fn take(&self) -> io::Result<SpareShepherd> {
        let alive = |mut spare: SpareShepherd| spare.shepherd.is_running().then_some(spare);
        self.ready().take().and_then(alive).map_or_else(SpareShepherd::start, Ok)
    }

    /// Starts a spare if there is none. A failure is ignored here, because the next job will meet
    /// it and report it.
    pub fn fill(&self) {
        let mut ready = self.ready();
        if ready.is_none() {
            *ready = SpareShepherd::start().ok();
        }
    }

    /// Asks `keep_filled` for a new spare.
    pub fn share_ended(&self) {
        self.wanted.notify_one();
    }

    /// Starts a new spare shortly after each share ends.
    pub async fn keep_filled(&self) -> std::convert::Infallible {
        loop {
            self.wanted.notified().await;
            tokio::time::sleep(REFILL_DELAY).await;
            self.fill();
        }
    }

    /// Kills the waiting shepherd, if there is one.
    pub async fn kill(&self) {
        let spare = self.ready().take();
        if let Some(mut spare) = spare {
            spare.shepherd.kill_alone().await;
        }
    }

    fn ready(&self) -> MutexGuard<'_, Option<SpareShepherd>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
