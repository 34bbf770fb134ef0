//! Starts the tracer (`crate::tracer`) and reads its result. It is a child process, so that the
//! shepherd goes on serving its ranks meanwhile.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use mpictl_common::ids::ProcessId;
use mpictl_proto::v1::{Stack, Traced};
use prost::Message;

use crate::spawn::output_file;

/// The most that is read of a result. It fits well within one message to the agent.
const MAX_BYTES: u64 = 4 << 20;

/// The shepherd's handle on the tracer, of which at most one runs at a time.
#[derive(Default)]
pub struct TracerProcess {
    running: Option<RunningTrace>,
}

struct RunningTrace {
    pid: u32,
    /// A file in memory, which is the tracer's standard output.
    output: File,
    processes: Vec<ProcessId>,
}

impl TracerProcess {
    /// Starts a tracer for these ranks and pids, unless one is running, whose result then answers
    /// both requests. Returns an answer at once only if the tracer cannot be started.
    pub fn start(&mut self, ranks: Vec<(ProcessId, u32)>) -> Option<Traced> {
        if self.running.is_some() {
            return None;
        }
        let processes = ranks.iter().map(|(process, _)| *process).collect();
        match spawn(&ranks) {
            Ok((pid, output)) => self.running = Some(RunningTrace { pid, output, processes }),
            Err(error) => return Some(failed(processes, &error.to_string())),
        }
        None
    }

    /// Returns the backtraces if `pid` was the tracer.
    pub fn reaped(&mut self, pid: u32) -> Option<Traced> {
        let RunningTrace { mut output, processes, .. } =
            self.running.take_if(|trace| trace.pid == pid)?;
        let mut bytes = Vec::new();
        let read = output.rewind().and_then(|()| output.take(MAX_BYTES).read_to_end(&mut bytes));
        let traced = read
            .ok()
            .filter(|length| *length > 0 || processes.is_empty())
            .and_then(|_| Traced::decode(&bytes[..]).ok());
        Some(traced.unwrap_or_else(|| failed(processes, "the tracer died")))
    }
}

fn spawn(ranks: &[(ProcessId, u32)]) -> io::Result<(u32, File)> {
    let output = output_file("stacks")?;
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("mpictl")
        .arg("trace")
        .args(ranks.iter().map(|(process, pid)| format!("{process}={pid}")));
    command.env_clear().stdin(Stdio::null()).stdout(output.try_clone()?).stderr(Stdio::null());
    Ok((command.spawn()?.id(), output))
}

fn failed(processes: Vec<ProcessId>, error: &str) -> Traced {
    let processes = processes.into_iter().map(Into::into).collect();
    Traced { stacks: vec![Stack { processes, frames: Vec::new(), error: error.to_owned() }] }
}
