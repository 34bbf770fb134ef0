//! The shepherd: one small process for each share, which starts its ranks, owns their pipes and
//! PMI sockets, and outlives them until the agent releases it.
//!
//! [`rank_set`] makes the decisions. Everything else here carries them out, on one thread around one
//! `epoll`, and speaks `shepherd.proto` on the listening socket that is its standard input.

pub mod cgroup;
mod connection;
mod driver;
mod environment;
pub mod frame;
mod hints;
mod input;
mod launch;
mod limits;
mod link;
mod linkage;
mod output;
mod pmi_host;
mod pmix;
mod poller;
mod process;
pub mod process_tree;
pub mod rank_set;
mod requests;
pub mod shared_memory;
pub mod sidecar;
#[allow(unsafe_code)]
pub mod spawn;
pub mod stager;
mod stager_process;
pub mod tracer;
mod tracer_process;

use std::io::{self, Write};
use std::process::ExitCode;

use mpictl_common::verdict::EXIT_LAUNCHER;

pub use self::environment::kvs_name;
pub use self::linkage::mpi_library;
pub use self::pmix::memory_twin;

/// Call this before any thread is started. If it fails, the ranks die with the process.
pub fn main() -> ExitCode {
    match driver::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "mpictl shepherd: {error}");
            ExitCode::from(EXIT_LAUNCHER)
        }
    }
}
