//! Keeps a rank's lines from waiting in its own buffers, where a crash would lose them.
//!
//! C's stdio writes each line at once only to a terminal. MPICH and its relatives turn that buffer off in
//! `MPI_Init`. Open MPI does not, since its own launcher gives a terminal.

use mpictl_proto::v1::{self as pb, StdoutChoice};

use crate::environment::Environment;
use crate::linkage;
use crate::spawn::Program;

/// The settings with which Open MPI 4 and 5 make stdout line-buffered in `MPI_Init`.
const OPEN_MPI_BUFFERING: [&str; 2] =
    ["OMPI_MCA_ess_base_stream_buffering", "OMPI_MCA_ompi_stream_buffering"];

/// Returns the size of the pseudo-terminal that the program's stdout should be, or `None` for a pipe.
pub fn terminal_for(spec: &pb::JobSpec, program: &Program) -> Option<pb::TerminalSize> {
    let is_open_mpi = || program.file().is_some_and(|file| linkage::is_open_mpi(&file));
    let is_wanted = match spec.stdout() {
        StdoutChoice::Automatic => spec.submitter_terminal.is_some() || is_open_mpi(),
        StdoutChoice::Pipe => false,
        StdoutChoice::Pty => true,
    };
    is_wanted.then(|| spec.submitter_terminal.unwrap_or_default())
}

/// Turns off the buffers of the runtimes that have a variable for it, unless the user has set that.
pub fn add_to(env: &mut Environment, spec: &pb::JobSpec) {
    env.set_default("GFORTRAN_UNBUFFERED_PRECONNECTED", "y");
    env.set_default("PYTHONUNBUFFERED", "1");
    // An Open MPI program behind a wrapper is not recognised, and so may get a pipe.
    let may_get_a_pipe =
        spec.stdout() == StdoutChoice::Automatic && spec.submitter_terminal.is_none();
    if may_get_a_pipe && OPEN_MPI_BUFFERING.iter().all(|name| env.get(name).is_none()) {
        OPEN_MPI_BUFFERING.iter().for_each(|name| env.set(name, "1"));
    }
}
