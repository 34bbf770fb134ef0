//! Starts, signals and reaps ranks. This and `sidecar::ffi` are the only unsafe code in the crate.
//!
//! Call [`prepare`] once, while the process has a single thread. From then on every descriptor
//! must be opened close-on-exec and no signal handler may be installed, which is what lets
//! [`Program::start`] share the caller's memory and do so little before `exec`.

mod child;
mod inheritance;
mod output_file;
mod pmi_socket;
mod program;
pub mod template;
mod wait;

pub use inheritance::{
    DescriptorLimit, Inherited, default_dispositions, prepare, set_up_helper_signals,
    start_unblocked, unblock_signals,
};
pub use output_file::output_file;
pub use pmi_socket::inherited_pmi_socket;
pub use program::{PMI_FD, Program, RankContext, StartError, StartStep};
pub use wait::{Ending, Exit, reap, signal_group};
