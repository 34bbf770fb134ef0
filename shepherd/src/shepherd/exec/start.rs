//! Starts the command of `mpictl exec`, in its runner.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, StreamKind, Verdict};
use nix::errno::Errno;

use crate::environment::{DEFAULT_PATH, path};
use crate::shepherd::output::Channel;
use crate::shepherd::pty::Pty;
use crate::spawn::{Inherited, Program, RankContext, StartError, StartStep};

const OOM_SCORE_FILE: &str = "/proc/self/oom_score_adj";
/// With this score, the kernel kills a command before any rank when a node or a container is out of memory.
const FIRST_TO_BE_KILLED: &str = "1000";

/// A command that has passed `exec`, with our ends of its streams.
pub struct Started {
    pub pid: u32,
    pub input: OwnedFd,
    pub outputs: Vec<(StreamKind, Channel)>,
}

/// Starts the command. A failure is given as it would be for a rank, with its code and its cause.
pub fn start(plan: &pb::CommandPlan) -> Result<Started, Verdict> {
    let failed = |error: io::Error| verdict::internal(format!("cannot start the command: {error}"));
    let mut program = prepare(plan).map_err(failed)?;
    let (theirs, input, outputs) = open_streams(plan.terminal).map_err(failed)?;
    // The command inherits the score. Where it cannot be set, the kernel picks the largest process.
    let own_score = fs::read(OOM_SCORE_FILE);
    let _ = fs::write(OOM_SCORE_FILE, FIRST_TO_BE_KILLED);
    let started = program.start(&RankContext {
        stdin: theirs[0].as_fd(),
        stdout: theirs[1].as_fd(),
        stderr: theirs[2].as_fd(),
        pmi: None,
        controls_terminal: plan.terminal.is_some(),
        env: &[],
        inherited: &Inherited::default(),
        cgroups: &[],
        cpus: None,
    });
    let _ = own_score.and_then(|score| fs::write(OOM_SCORE_FILE, score));
    Ok(Started { pid: started.map_err(|error| explain(&program, error))?, input, outputs })
}

fn prepare(plan: &pb::CommandPlan) -> io::Result<Program> {
    let (name, arguments) = plan.argv.split_first().ok_or(Errno::ENOENT)?;
    let entry = |it: &pb::Variable| CString::new([&it.name, &b"="[..], &it.value].concat());
    let env = plan.env.iter().map(entry).collect::<Result<_, _>>()?;
    let search_path = plan.env.iter().find(|it| it.name == "PATH");
    let search_path = search_path.map_or(DEFAULT_PATH.as_bytes(), |it| &it.value);
    let directory = path(&plan.directory).unwrap_or(Path::new("/"));
    Ok(Program::new(name, arguments, env, search_path, directory)?)
}

/// The command's three descriptors, our end of its input, and our ends of its output.
type Streams = ([OwnedFd; 3], OwnedFd, Vec<(StreamKind, Channel)>);

fn open_streams(terminal: Option<pb::TerminalSize>) -> io::Result<Streams> {
    if let Some(size) = terminal {
        let Pty { keyboard, screen, device } = Pty::open(size)?;
        let theirs = [device.try_clone()?, device.try_clone()?, device];
        return Ok((
            theirs,
            keyboard.into(),
            vec![(StreamKind::Stdout, Channel::Terminal(screen))],
        ));
    }
    let (stdin, input) = io::pipe()?;
    let ((output, stdout), (errors, stderr)) = (Channel::pipe()?, Channel::pipe()?);
    let outputs = vec![(StreamKind::Stdout, output), (StreamKind::Stderr, errors)];
    Ok(([stdin.into(), stdout, stderr], input.into(), outputs))
}

fn explain(program: &Program, StartError { step, errno }: StartError) -> Verdict {
    let is_missing = matches!(errno, Errno::ENOENT | Errno::ENOTDIR);
    let verdict = if is_missing { verdict::not_found } else { verdict::not_executable };
    let cause = errno.desc();
    match step {
        StartStep::Exec => verdict(format!("cannot run {:?}: {cause}", program.name())),
        StartStep::Directory => verdict(format!("cannot enter {:?}: {cause}", program.directory())),
        _ => verdict::internal(format!("cannot start the command: {cause}")),
    }
}
