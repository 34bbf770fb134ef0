//! The helpers that all system tests use. A test makes a [`Sandbox`], perhaps a [`Cluster`] in it, and
//! types commands through a [`Client`]. Nothing here has a fixed port, path or name, so any number
//! of tests and of checkouts can run at once.

mod browser;
pub mod busy_job;
mod cgroup;
mod client;
mod cluster;
mod command;
mod etcd;
mod fake_clock;
mod half_commit;
mod isolated;
mod libraries;
mod machine;
mod network;
mod processes;
pub mod programs;
pub mod regrowth;
mod relay;
mod sandbox;
mod small_disk;
mod standbys;
mod terminal;
mod testbed;
mod thread_disk;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use browser::Browser;
pub use cgroup::TestCgroup;
pub use client::{Client, Ended};
pub use cluster::Cluster;
pub use command::{Invocation, Outcome, Process};
pub use etcd::{Etcd, EtcdHost};
pub use fake_clock::FakeClock;
pub use half_commit::HalfCommit;
pub use libraries::Library;
pub use machine::{FakeCpus, Machine};
pub use network::Network;
pub use processes::{
    blocked_signals, bytes_written, command_line, is_spare, is_stopped, parent, peak_memory,
    real_uid, sockets,
};
pub use relay::{Direction, StallingRelay};
pub use sandbox::Sandbox;
pub use small_disk::SmallDisk;
pub use standbys::{Role, Standbys};
pub use terminal::Terminal;
pub use testbed::Testbed;
pub use thread_disk::ThreadDisk;

/// How long a test waits for anything. Only a failing test reaches it, so it is far above what a loaded
/// machine needs. Ranks that must not end by themselves, and graces that must not pass, last ten minutes.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// A shell script for a rank that prints `ready`, and then runs until it is stopped.
pub const HOLD: &str = "echo ready; exec sleep 600";
/// A shell command that returns once the test has written the file `go`.
pub const GATE: &str = "until [ -e go ]; do sleep 0.05; done";

/// Returns the build of mpictl that clients and daemons run: the file that `MPICTL_TEST_BINARY` names, or else
/// the one that was built with the tests.
pub fn binary() -> PathBuf {
    std::env::var_os("MPICTL_TEST_BINARY").map_or(env!("CARGO_BIN_EXE_mpictl").into(), |path| {
        std::fs::canonicalize(path).expect("MPICTL_TEST_BINARY names a file")
    })
}

/// Returns where the scripts install the program or library `name` for the tests.
fn installed(name: &str) -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty());
    let cache = cache.map_or_else(|| std::env::home_dir().unwrap().join(".cache"), Into::into);
    cache.join("mpictl-tests").join(name)
}

/// Returns the first value that `probe` gives, or panics after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        let waited = start.elapsed();
        assert!(waited < WAIT_TIMEOUT, "waited {WAIT_TIMEOUT:?} for {what}");
        std::thread::sleep(
            (waited / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

/// Waits until `holds` is true, or panics after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Says why the calling test cannot run here. Under `CI=true` that is a failure.
#[track_caller]
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI skips no test: {why}");
    // This avoids eprintln!, whose output is hidden when a test passes.
    let test = std::thread::current();
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {why}", test.name().unwrap_or("a test"));
}

/// Checks that the test runs as root. For any other user, it calls [`skip`] and returns `None`.
#[track_caller]
pub fn root() -> Option<()> {
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        skip("it needs root");
    }
    is_root.then_some(())
}

/// Checks that `text` contains every one of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Returns whether a line is one with which `run` shows a wait. A busy machine brings those about.
pub fn is_progress(line: &str) -> bool {
    line.starts_with("mpictl: job ") && (line.contains("waiting for") || line.contains(" ready"))
}

/// Returns random-looking bytes, which are the same on every call.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Makes three tests of each function: on one machine, on two local agents, and on a standing
/// cluster of two agents. With agents, the first half of the ranks is on n1 and the rest on n2.
macro_rules! everywhere {
    ($(fn $name:ident($client:ident) $body:block)*) => {$(
        fn $name($client: &$crate::rig::Client) $body

        mod $name {
            use $crate::rig::{Cluster, Sandbox};

            #[test]
            fn on_one_machine() {
                super::$name(&Sandbox::new().client());
            }

            #[test]
            fn on_local_agents() {
                super::$name(&Sandbox::new().client().running_with("--local-agents 2"));
            }

            #[test]
            fn on_a_cluster() {
                let sandbox = Sandbox::new();
                let cluster = Cluster::with_agents(&sandbox, 2);
                super::$name(&cluster.admin().running_with("--nodes 2"));
            }
        }
    )*};
}
pub(crate) use everywhere;
