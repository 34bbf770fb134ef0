//! Starts tasks and threads so that no failure of theirs is lost.
//!
//! A panic ends the whole process, wherever it happens. Every part of mpictl is made to survive the
//! sudden death of any other, but not a part that is half alive. Only work that has a caller to
//! answer is excepted: [`catch`] and [`blocking`] return its panic as an error.
//!
//! `clippy.toml` forbids the calls that these functions replace. Those drop a task's result, or
//! panic or hang when no thread can be started.

#![allow(clippy::disallowed_methods, reason = "this module wraps them")]

use std::any::Any;
use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::task::Poll;
use std::thread::ThreadId;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep};

use crate::verdict::EXIT_LAUNCHER;

/// How many calls of [`blocking`] run at once. Further ones wait for their turn.
const MAX_BLOCKING: usize = 512;
/// How long blocking work waits for the kernel to allow a thread, as at a limit on pids.
const THREAD_TIMEOUT: Duration = Duration::from_secs(3);
const THREAD_RETRY_PAUSE: Duration = Duration::from_millis(20);
/// How long a thread waits for more blocking work before it ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the last message may wait for a stalled stderr. SIGALRM then ends the process.
const LAST_MESSAGE_SECONDS: u32 = 5;

/// What [`fatal`] calls first.
static BEFORE_FATAL: OnceLock<fn()> = OnceLock::new();

thread_local! {
    /// Whether a panic on this thread would be returned to a caller.
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Why work gave no result.
#[derive(Debug, thiserror::Error)]
pub enum TaskError {
    #[error("cannot start a thread: {0}; raise the limit on processes")]
    NoThread(io::Error),
    #[error("internal error: {0}")]
    Panicked(String),
}

impl From<TaskError> for io::Error {
    fn from(error: TaskError) -> Self {
        Self::other(error)
    }
}

impl From<TaskError> for tonic::Status {
    fn from(error: TaskError) -> Self {
        Self::internal(error.to_string())
    }
}

/// Makes every panic that is not caught call [`fatal`]. Call it first in `main`.
pub fn exit_on_panic() {
    panic::set_hook(Box::new(|info| {
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            let _ = writeln!(io::stderr(), "{backtrace}");
        }
        let place = info.location().map(ToString::to_string).unwrap_or_default();
        let message = format!("internal error: panicked at {place}: {}", text_of(info.payload()));
        if CATCHING.get() { tracing::error!("{message}") } else { fatal(message) }
    }));
}

/// Has [`fatal`] call `clean_up`, since it runs no destructors. Only the first call has an effect.
pub fn before_fatal(clean_up: fn()) {
    let _ = BEFORE_FATAL.set(clean_up);
}

/// Ends the process at once with exit code 125, which makes systemd start a daemon again. The
/// message goes to the log if there is one, and otherwise to stderr.
pub fn fatal(message: impl Display) -> ! {
    nix::unistd::alarm::set(LAST_MESSAGE_SECONDS);
    if let Some(clean_up) = BEFORE_FATAL.get() {
        clean_up();
    }
    let line = message.to_string().replace(char::is_control, " ");
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{line}");
    } else {
        let _ = io::stderr().write_all(format!("mpictl: {line}\n").as_bytes());
    }
    std::process::exit(EXIT_LAUNCHER.into())
}

/// Runs a task in the background. It returns nothing, so it must deal with its own errors, and its
/// handle may be dropped.
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> tokio::task::JoinHandle<()> {
    tokio::spawn(task)
}

/// Starts a thread. As with [`spawn`], its handle may be dropped.
pub fn thread(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<std::thread::JoinHandle<()>, TaskError> {
    std::thread::Builder::new().name(name.into()).spawn(work).map_err(TaskError::NoThread)
}

/// Runs `work`, and returns its panic as an error. Use it only for one request or one connection,
/// which the rest of the process does not depend on.
pub async fn catch<T>(work: impl Future<Output = T>) -> Result<T, TaskError> {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| match catching(|| work.as_mut().poll(context)) {
        Ok(polled) => polled.map(Ok),
        Err(error) => Poll::Ready(Err(error)),
    })
    .await
}

/// Runs a future in the caller's task, and polls it only when it has itself been woken. Use it for the quiet
/// branches of a `select!` that has a busy one.
pub async fn when_woken<T>(future: impl Future<Output = T>) -> T {
    FuturesUnordered::from_iter([future]).select_next_some().await
}

/// Runs work that may block on another thread, and waits for its result. Once the work has
/// begun, it carries on even if the caller stops waiting.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, TaskError> {
    static TURNS: Semaphore = Semaphore::const_new(MAX_BLOCKING);
    let turn = TURNS.acquire().await;
    let work = move || {
        let _turn = turn;
        work()
    };
    Worker::start().await?.run(work).await
}

/// Does the same as [`blocking`], for work that must not be left undone. If no thread can be
/// started, the work blocks the caller's.
pub async fn blocking_or_inline<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, TaskError> {
    match Worker::start().await {
        Ok(worker) => worker.run(work).await,
        Err(_) => catching(work),
    }
}

/// Finds the addresses of a host. A numeric one needs no thread.
pub async fn lookup_host(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(numeric) = host.parse::<IpAddr>() {
        return Ok(vec![(numeric, port).into()]);
    }
    let name = (host.to_owned(), port);
    blocking(move || name.to_socket_addrs().map(Iterator::collect)).await?
}

/// A thread that waits for one piece of work. It is found or started first, so that a failure to start it
/// does not use the work up.
struct Worker(mpsc::SyncSender<Work>);

type Work = Box<dyn FnOnce() + Send>;

impl Worker {
    async fn start() -> Result<Self, TaskError> {
        let deadline = Instant::now() + THREAD_TIMEOUT;
        loop {
            if let Some((_, idle)) = Self::idle().pop() {
                return Ok(idle);
            }
            let (sender, given) = mpsc::sync_channel(1);
            match thread("blocking", move || Self::serve(given)) {
                Ok(_) => return Ok(Self(sender)),
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => sleep(THREAD_RETRY_PAUSE).await,
            }
        }
    }

    /// Locks the list of threads that wait for more work.
    fn idle() -> MutexGuard<'static, Vec<(ThreadId, Self)>> {
        static IDLE: Mutex<Vec<(ThreadId, Worker)>> = Mutex::new(Vec::new());
        IDLE.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does one piece of work after another, until none has come for [`IDLE_TIMEOUT`].
    fn serve(first: mpsc::Receiver<Work>) {
        let (id, mut next) = (std::thread::current().id(), first.recv());
        while let Ok(work) = next {
            work();
            let (sender, given) = mpsc::sync_channel(1);
            Self::idle().push((id, Self(sender)));
            next = given.recv_timeout(IDLE_TIMEOUT).or_else(|_| {
                // This closes the channel, unless a caller has just taken it.
                Self::idle().retain(|(other, _)| *other != id);
                given.recv()
            });
        }
    }

    async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, TaskError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Box::new(move || drop(reply.send(catching(work)))));
        answer.await.map_err(|_| TaskError::Panicked("a thread ended without a result".into()))?
    }
}

fn catching<T>(work: impl FnOnce() -> T) -> Result<T, TaskError> {
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    result.map_err(|payload| TaskError::Panicked(text_of(&*payload).to_owned()))
}

fn text_of(payload: &(dyn Any + Send)) -> &str {
    let formatted = || payload.downcast_ref::<String>().map(String::as_str);
    payload.downcast_ref::<&str>().copied().or_else(formatted).unwrap_or("no message")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Tells a copy of the test program where to panic.
    const PLACE_VARIABLE: &str = "MPICTL_TEST_PANIC_IN";

    /// Panics in work that is caught, and then in `place`, which must end the process.
    async fn panic_in(place: &str) {
        exit_on_panic();
        let caught: [Result<(), _>; 3] = [
            catch(async { panic!("one") }).await,
            blocking(|| panic!("one")).await,
            blocking_or_inline(|| panic!("{}", String::from("one"))).await,
        ];
        for result in caught {
            assert_eq!(result.unwrap_err().to_string(), "internal error: one");
        }
        let mut set = tokio::task::JoinSet::<()>::new();
        match place {
            "task" => drop(spawn(async { panic!("two\nlines") })),
            "thread" => drop(thread("any", || panic!("two\nlines"))),
            "set" => drop(set.spawn(async { panic!("two\nlines") })),
            _ => drop(catch(async { drop(spawn(async { panic!("two\nlines") })) }).await),
        }
        sleep(Duration::from_secs(90)).await;
    }

    #[tokio::test]
    async fn blocking_work_shares_threads_and_never_waits_for_other_work() {
        let mut threads = std::collections::HashSet::new();
        while threads.insert(blocking(|| std::thread::current().id()).await.unwrap()) {
            assert!(threads.len() < 10_000, "no thread was used twice");
        }
        let all_running = std::sync::Arc::new(std::sync::Barrier::new(8));
        let meet = |barrier: std::sync::Arc<std::sync::Barrier>| {
            blocking(move || barrier.wait().is_leader())
        };
        let met = futures_util::future::try_join_all(vec![all_running; 8].into_iter().map(meet));
        assert_eq!(met.await.unwrap().into_iter().filter(|is_leader| *is_leader).count(), 1);
    }

    #[tokio::test]
    async fn a_panic_reaches_its_caller_or_ends_the_process() {
        if let Ok(place) = std::env::var(PLACE_VARIABLE) {
            return panic_in(&place).await;
        }
        for place in ["task", "thread", "set", "a task of a request"] {
            let mut copy = Command::new(std::env::current_exe().unwrap());
            copy.arg("a_panic_reaches_its_caller_or_ends_the_process");
            let ended =
                copy.env(PLACE_VARIABLE, place).env("RUST_BACKTRACE", "0").output().unwrap();
            let stderr = String::from_utf8(ended.stderr).unwrap();
            assert_eq!((ended.status.code(), stderr.lines().count()), (Some(125), 1), "{stderr}");
            assert!(stderr.starts_with("mpictl: internal error: panicked at "), "{stderr}");
            assert!(stderr.ends_with(": two lines\n"), "{stderr}");
        }
    }
}
