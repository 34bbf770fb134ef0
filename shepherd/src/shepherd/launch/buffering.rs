//! Keeps a rank's lines from waiting in its own buffers, where a crash would lose them.
//!
//! C's stdio writes each line at once only to a terminal. MPICH and its relatives turn that buffer off in
//! `MPI_Init`. Open MPI does not, since its own launcher gives a terminal.

use std::ffi::{CStr, CString};

use mpictl_proto::v1::{self as pb, StdoutChoice};

use crate::environment::Environment;
use crate::linkage;
use crate::spawn::Program;

/// The settings with which Open MPI 4 and 5 choose the buffers of stdout and stderr in `MPI_Init`.
const OPEN_MPI_BUFFERING: [&CStr; 2] =
    [c"OMPI_MCA_ess_base_stream_buffering=0", c"OMPI_MCA_ompi_stream_buffering=0"];
/// A pager would wait for keys that a rank's pseudo-terminal never gives.
const NO_PAGER: [&CStr; 2] = [c"PAGER=cat", c"GIT_PAGER=cat"];

/// Turns off the buffers of the runtimes that have a variable for it, unless the user has set that.
pub fn add_to(env: &mut Environment) {
    env.set_default("GFORTRAN_UNBUFFERED_PRECONNECTED", "y");
    env.set_default("PYTHONUNBUFFERED", "1");
}

/// Chooses the program's stdout, and gives it the variables that go with that. Returns the size of a
/// pseudo-terminal, or `None` for a pipe.
pub fn choose_stdout(spec: &pb::JobSpec, program: &mut Program) -> Option<pb::TerminalSize> {
    let is_open_mpi = || program.file().is_some_and(|file| linkage::is_open_mpi(&file));
    match spec.stdout() {
        StdoutChoice::Pipe => None,
        StdoutChoice::Automatic if spec.submitter_terminal.is_none() && !is_open_mpi() => {
            // This may be a wrapper around an Open MPI program. Buffering by line would not do for that:
            // it would hold back stderr too, and glibc ignores it on a stream that has been written to.
            if !OPEN_MPI_BUFFERING.iter().any(|entry| program.has_variable_of(entry)) {
                OPEN_MPI_BUFFERING.into_iter().for_each(|entry| program.set_env(entry.into()));
            }
            None
        }
        StdoutChoice::Automatic | StdoutChoice::Pty => {
            NO_PAGER.into_iter().for_each(|entry| program.set_env(entry.into()));
            Some(spec.submitter_terminal.unwrap_or_default())
        }
    }
}

/// Returns a copy of the program with the user's own choice of pager, for a terminal that gives keys.
pub fn with_pager(spec: &pb::JobSpec, program: &Program) -> Program {
    let mut program = program.clone();
    for ours in NO_PAGER {
        if !program.has_in_env(ours.to_bytes()) {
            continue;
        }
        program.remove_variable_of(ours);
        let name = ours.to_bytes().strip_suffix(b"=cat");
        let users = spec.env.iter().rfind(|it| Some(&it.name[..]) == name);
        if let Some(Ok(entry)) =
            users.map(|it| CString::new([&it.name, &b"="[..], &it.value].concat()))
        {
            program.set_env(entry);
        }
    }
    program
}
