//! `mpictl shepherd`: one small process for each share. It starts the ranks, owns their pipes and
//! PMI sockets, and outlives them until the agent releases it.
//!
//! [`crate::rank_set`] makes the decisions, and this folder does the I/O for them. It runs on one
//! thread around one `epoll`. Other threads hold the lease, make the job's directories and write log
//! files. Start reading at `driver/startup.rs`.
//!
//! | Module | Job |
//! |---|---|
//! | [`driver`] | Runs the loop, which passes events to the rank set and carries out its effects. |
//! | [`agent_link`] | Speaks `shepherd.proto` with the agent. |
//! | [`exec`] | Starts a runner for each command of `mpictl exec`. |
//! | [`launch`] | Prepares the programs and starts each rank. |
//! | [`lease_guard`] | Kills the ranks at the end of the lease if the loop is held up. |
//! | [`limits`] | Holds ranks to their limits, and measures what they use. |
//! | [`input`], [`output`], [`pty`] | Carry the ranks' standard streams. |
//! | [`pmi_host`], [`pmi_requests`] | Serve PMI-1 and PMI-2. |
//! | [`pmix_proxy`] | Takes PMIx connections, starts the sidecar and relays them to it. |
//! | [`stager_process`], [`tracer_process`] | Start the stager and the tracer, and read their results. |
//! | [`poller`], [`polled_socket`], [`own_process`] | Wrap `epoll`, sockets, signals and the timer. |
//!
//! All of them name a local rank by its *slot*: its index among the ranks of this share, in the
//! order in which they were added. The ranks of a spawned world take the next free slots.

mod agent_link;
mod driver;
mod exec;
mod half_written;
mod input;
mod launch;
mod lease_guard;
mod limits;
mod new_files;
mod output;
mod own_process;
mod pmi_host;
mod pmi_requests;
mod pmix_proxy;
mod polled_socket;
mod poller;
mod pty;
mod stager_process;
mod tracer_process;

use std::io::{self, Write};
use std::process::ExitCode;

use mpictl_common::verdict::EXIT_LAUNCHER;

pub use self::exec::runner_main;

/// Runs the shepherd. Call this before any thread is started. If the shepherd fails, its ranks die
/// with it.
pub fn main() -> ExitCode {
    match driver::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "mpictl shepherd: {error}");
            ExitCode::from(EXIT_LAUNCHER)
        }
    }
}
