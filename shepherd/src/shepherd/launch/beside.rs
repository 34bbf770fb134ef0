//! Starts the runner of a command beside a rank, with what that rank was started with.

use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use bytes::Bytes;
use mpictl_proto::v1 as pb;
use prost::Message;

use super::{RankLauncher, buffering, cpu_set};
use crate::spawn::{Program, RankContext, output_file};

impl RankLauncher {
    /// Starts a runner that serves `connection`, and returns its pid. The rank in `slot` must be
    /// running as `rank_pid`.
    pub fn start_runner(
        &mut self,
        slot: usize,
        rank_pid: u32,
        start: &pb::StartCommand,
        connection: &UnixStream,
    ) -> io::Result<u32> {
        let mut plan = output_file("command")?;
        plan.write_all(&self.plan_command(slot, rank_pid, start)?.encode_to_vec())?;
        plan.rewind()?;
        let cgroups = self.limits.join_files_of_commands().map_err(io::Error::other)?;
        let devices = Some(&self.slots[slot].devices).filter(|devices| !devices.cpus.is_empty());
        // The command inherits its cgroups, CPUs, umask and limits from the runner.
        let started = Program::own_binary(c"runner").start(&RankContext {
            stdin: connection.as_fd(),
            stdout: plan.as_fd(),
            stderr: self.null.as_fd(),
            pmi: None,
            controls_terminal: false,
            env: &[],
            inherited: &self.inherited,
            cgroups: &cgroups.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
            cpus: devices.map(|devices| cpu_set(&devices.cpus)).as_ref(),
        });
        let pid = started.map_err(|error| error.errno)?;
        self.limits.runner_started(pid);
        Ok(pid)
    }

    fn plan_command(
        &self,
        slot: usize,
        rank_pid: u32,
        start: &pb::StartCommand,
    ) -> io::Result<pb::CommandPlan> {
        let program = self.programs[self.slots[slot].program].program.as_ref();
        let program = program.map_err(|verdict| io::Error::other(verdict.message.clone()))?;
        let program = buffering::with_pager(&self.spec, program);
        let entries = program.env().iter().chain(self.own_env.get(&slot).into_iter().flatten());
        let variables = entries.filter_map(|entry| {
            let entry = Bytes::copy_from_slice(entry.as_bytes());
            let equals = memchr::memchr(b'=', &entry)?;
            Some(pb::Variable { name: entry.slice(..equals), value: entry.slice(equals + 1..) })
        });
        let mut env: Vec<_> = variables.filter(|it| !leads_to_pmi(&it.name)).collect();
        if !start.term.is_empty() {
            env.retain(|it| it.name != "TERM");
            env.push(pb::Variable { name: "TERM".into(), value: start.term.clone() });
        }
        Ok(pb::CommandPlan {
            argv: start.argv.iter().map(|word| fill_in_pid(word, rank_pid)).collect(),
            env,
            directory: Bytes::copy_from_slice(program.directory().as_os_str().as_bytes()),
            terminal: start.terminal,
        })
    }
}

/// Whether an MPI library could find the job by this variable, and so join it in the rank's place.
fn leads_to_pmi(name: &[u8]) -> bool {
    name.starts_with(b"PMI_") || (name.starts_with(b"PMIX_") && !name.starts_with(b"PMIX_MCA_"))
}

/// Replaces each `{pid}` in a word.
fn fill_in_pid(word: &[u8], pid: u32) -> Bytes {
    const MARK: &[u8] = b"{pid}";
    let (mut filled, mut copied) = (Vec::new(), 0);
    for at in memchr::memmem::find_iter(word, MARK) {
        filled.extend_from_slice(&word[copied..at]);
        filled.extend_from_slice(pid.to_string().as_bytes());
        copied = at + MARK.len();
    }
    filled.extend_from_slice(&word[copied..]);
    filled.into()
}
