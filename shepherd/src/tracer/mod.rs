//! `mpictl trace PROCESS=PID...`: a shepherd's child that runs eu-stack or gdb on its ranks, as the
//! job's user, and writes a `Traced` to its standard output.

mod frames;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use mpictl_common::ids::ProcessId;
use mpictl_common::stacks;
use mpictl_proto::v1::{Stack, Traced};
use prost::Message;
use tokio::process::Command;
use tokio::time::{Instant, timeout_at};

/// The time allowed for all traces together. It is less than the coordinator waits.
const TRACE_TIMEOUT: Duration = Duration::from_secs(25);
const MAX_CONCURRENT_TRACES: usize = 8;
/// Where the debugger is looked for. The job has no say in this, since the debugger runs outside
/// the job's limits.
const DIRECTORIES: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

/// The debuggers in order of preference, each with the arguments that come before the pid. eu-stack
/// is by far the quicker.
const TOOLS: [(&str, &[&str]); 2] = [
    ("eu-stack", &["-1", "-n", "200", "-p"]),
    ("gdb", &["-nx", "-batch", "-readnever", "-iex", "set auto-load off", "-ex", "bt 200", "-p"]),
];

/// Runs the tracer on the processes that its arguments name.
pub fn main() -> ExitCode {
    crate::spawn::set_up_helper_signals();
    let target = |word: String| {
        let (process, pid) = word.split_once('=')?;
        Some((process.parse().ok()?, pid.parse().ok()?))
    };
    let targets = std::env::args().skip(2).filter_map(target);
    let written =
        tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
            let deadline = Instant::now() + TRACE_TIMEOUT;
            let traces = stream::iter(targets).map(|(process, pid)| stack(process, pid, deadline));
            let stacks = stacks::group(
                runtime
                    .block_on(traces.buffer_unordered(MAX_CONCURRENT_TRACES).collect::<Vec<_>>()),
            );
            io::stdout()
                .write_all(&Traced { stacks }.encode_to_vec())
                .and_then(|()| io::stdout().flush())
        });
    if written.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the debugger that would be used on this machine, with its arguments.
pub fn tool() -> Option<(PathBuf, &'static [&'static str])> {
    let places = TOOLS
        .into_iter()
        .flat_map(|(name, args)| DIRECTORIES.map(|dir| (PathBuf::from(dir).join(name), args)));
    places.into_iter().find(|(path, _)| path.is_file())
}

async fn stack(process: ProcessId, pid: u32, deadline: Instant) -> Stack {
    let traced = timeout_at(deadline, trace(inside_wrappers(pid))).await;
    let (frames, error) = match traced.unwrap_or_else(|_| Err("its node ran out of time".into())) {
        Ok(frames) => (frames, String::new()),
        Err(error) => (Vec::new(), error),
    };
    Stack { processes: vec![process.into()], frames, error }
}

async fn trace(pid: u32) -> Result<Vec<String>, String> {
    let (tool, args) = tool().ok_or("install elfutils or gdb on its node")?;
    let mut command = Command::new(&tool);
    command.args(args).arg(pid.to_string()).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.map_err(|error| format!("{}: {error}", tool.display()))?;
    let frames = frames::read(&String::from_utf8_lossy(&output.stdout));
    if frames.is_empty() {
        // Without the pid, ranks that fail alike form one group.
        let stderr = String::from_utf8_lossy(&output.stderr).replace(&pid.to_string(), "PID");
        return Err(stderr
            .lines()
            .next()
            .unwrap_or("the debugger printed nothing")
            .chars()
            .take(200)
            .collect());
    }
    Ok(frames)
}

/// Returns the pid of the real program. A rank that only waits for its one child is taken for a
/// script around that program.
fn inside_wrappers(mut pid: u32) -> u32 {
    while let Some(child) = awaited_only_child(pid) {
        pid = child;
    }
    pid
}

/// Returns the process's child, if it has exactly one and is blocked in `wait`.
fn awaited_only_child(pid: u32) -> Option<u32> {
    let process = procfs::process::Process::new(pid.try_into().ok()?).ok()?;
    process.wchan().ok().filter(|function| function == "do_wait")?;
    match process.task_main_thread().ok()?.children().ok()?[..] {
        [child] => Some(child),
        _ => None,
    }
}
