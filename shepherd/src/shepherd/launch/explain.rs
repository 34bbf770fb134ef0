//! Puts into words why a rank did not start, or why it may not have run as part of the job.

use std::env::consts::ARCH;
use std::fmt::Display;

use mpictl_common::ids::ProcessId;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use nix::errno::Errno;

use super::RankLauncher;
use crate::linkage::mpi_library;
use crate::spawn::{Program, StartError, StartStep};

impl RankLauncher {
    /// Turns a failure to start a rank into a verdict with the cause and, where known, the remedy.
    pub(super) fn explain_start_error(
        &self,
        process: ProcessId,
        program: &Program,
        error: StartError,
    ) -> Verdict {
        let StartError { step, errno } = error;
        let (node, name, cause) = (&self.node, program.name(), errno.desc());
        let missing = matches!(errno, Errno::ENOENT | Errno::ENOTDIR);
        let verdict = if missing { verdict::not_found } else { verdict::not_executable };
        let cannot = |what| self.internal_error(format!("cannot {what} rank {process}: {cause}"));
        match step {
            StartStep::Process if errno == Errno::EAGAIN => self.internal_error(format!(
                "cannot start rank {process}: too many processes; check `ulimit -u` and TasksMax="
            )),
            StartStep::Process => cannot("start"),
            StartStep::Cgroup => cannot("apply the limits of"),
            StartStep::Affinity => cannot("bind"),
            StartStep::Directory => verdict(format!(
                "cannot enter {:?} on node {node}: {cause}; choose a directory with --wdir",
                program.directory()
            )),
            StartStep::Exec => {
                let found = program.candidates().find(|candidate| candidate.exists());
                let cause = match (missing, found) {
                    (true, Some(file)) => format!(
                        "{cause}: the interpreter or loader that {file:?} names is missing; \
                         check its #! line, which must not end in CRLF"
                    ),
                    (true, None) if !name.as_encoded_bytes().contains(&b'/') => {
                        "it is not in the job's PATH; write its path, such as ./NAME".to_owned()
                    }
                    (false, Some(file)) if file.is_dir() => format!("{cause}: it is a directory"),
                    _ if errno == Errno::ENOEXEC => {
                        format!("{cause}; check that it is a whole program, built for {ARCH}")
                    }
                    _ => cause.to_owned(),
                };
                verdict(format!("cannot run {name:?} on node {node}: {cause}"))
            }
        }
    }

    /// Returns a warning for a program that links MPI although no rank here has wired up. The text
    /// names no node, so that the user sees it once.
    pub fn unwired_warning(&self) -> Option<String> {
        let size: u32 = self.spec.apps.iter().map(|app| app.ranks).sum();
        let programs = self.programs.iter().filter(|_| size > 1);
        programs.filter_map(|prepared| prepared.program.as_ref().ok()).find_map(|program| {
            let library = mpi_library(&program.candidates().next()?)?;
            Some(format!(
                "warning: {:?} links {} but ended without wiring up, so if it called MPI_Init it \
                 probably ran as {size} separate worlds of one; check that its library was built \
                 for PMI or PMIx",
                program.name(),
                library.escape_debug()
            ))
        })
    }

    pub fn internal_error(&self, what: impl Display) -> Verdict {
        verdict::internal(format!("node {}: {what}", self.node))
    }
}
