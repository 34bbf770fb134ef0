//! Calls the asynchronous client of a storage server from blocking code, with time limits.

use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use mpictl_common::units::show_duration;
use tokio::runtime::{Builder, Runtime};

use crate::{Error, ErrorKind};

/// How long to wait for any one answer. Passing it is a temporary failure.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Runs the client libraries. It has a thread, so that they go on while the caller is busy with a disk.
static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

/// Blocks until a call has ended, or [`ANSWER_TIMEOUT`] has passed.
pub fn wait<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let runtime = RUNTIME
        .as_ref()
        .map_err(|error| Error::other(format!("cannot start a thread: {error}")))?;
    let answer = runtime.block_on(async { tokio::time::timeout(ANSWER_TIMEOUT, call).await });
    answer.unwrap_or_else(|_| {
        let cause = format!("its server gave no answer in {}", show_duration(ANSWER_TIMEOUT));
        Err(Error::new(ErrorKind::Temporary, cause))
    })
}

/// Repeats `work` while it fails temporarily, for `limit` from its first failure.
pub fn retry<T>(limit: Duration, mut work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let mut failing_since = None;
    loop {
        match work() {
            Err(error)
                if error.kind() == ErrorKind::Temporary
                    && failing_since.get_or_insert_with(Instant::now).elapsed() < limit =>
            {
                std::thread::sleep(RETRY_PAUSE);
            }
            outcome => return outcome,
        }
    }
}
