//! Turns a `Setup` into running ranks, or into a verdict that says why they cannot run.
//!
//! Call [`RankLauncher::prepare`] once, [`RankLauncher::add_world`] for each spawned world, and
//! [`RankLauncher::start`] for each slot.

mod beside;
mod buffering;
mod directories;
mod explain;
mod prepare;
mod worlds;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::{CString, NulError};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, NodeName, ProcessId};
use mpictl_proto::v1::{self as pb, StreamKind, Verdict};
use nix::sched::CpuSet;

pub use self::directories::{Directories, PendingDirectories};
pub use self::prepare::become_user;
use crate::hints::Hints;
use crate::shepherd::limits::LimitEnforcer;
use crate::shepherd::output::RankOutput;
use crate::shepherd::own_process::now;
use crate::shepherd::pmi_host::PmiHost;
use crate::shepherd::pmi_requests::RequestingRank;
use crate::shepherd::pmix_proxy::PmixVariables;
use crate::shepherd::pty::Pty;
use crate::spawn::{DescriptorLimit, Inherited, Program, RankContext};
use crate::stager::layout::{Layout, substitute};
use crate::{environment, frameworks, gpu_variables};

/// One local rank.
struct Slot {
    process: ProcessId,
    local_rank: usize,
    /// An index into `programs`.
    program: usize,
    /// Its CPUs and GPUs, as the agent dealt them.
    devices: pb::RankDevices,
}

/// One app of a world, ready for its local ranks to start.
struct PreparedApp {
    app: pb::App,
    search_path: Vec<u8>,
    program: Result<Program, Verdict>,
    /// The pseudo-terminal that its ranks print to, if any. It is chosen when the first of them starts,
    /// since a shipped program arrives only just before.
    terminal: OnceCell<Option<pb::TerminalSize>>,
}

/// The ends of the stream from which a rank reads the client's input.
pub struct InputEnd {
    /// The rank's end.
    reader: OwnedFd,
    /// Our end of the rank's output, if `reader` is a terminal.
    screen: Option<File>,
}

/// Knows which program each local rank runs, and starts it.
pub struct RankLauncher {
    id: AttemptId,
    node: NodeName,
    limit: DescriptorLimit,
    /// The umask and limits that every rank gets.
    inherited: Inherited,
    null: File,
    spec: pb::JobSpec,
    share: u32,
    job_dir: PathBuf,
    /// This node's address on the job's network, or else the one from which it reached the coordinator.
    /// It is empty if that took no network.
    address: String,
    leader: Option<pb::Leader>,
    restarts_spent: u32,
    container: pb::Container,
    programs: Vec<PreparedApp>,
    slots: Vec<Slot>,
    /// The vendor of this node's GPUs, if it gives each rank its own list of them.
    gpu_vendor: Option<pb::GpuVendor>,
    /// The rank that reads the client's input.
    stdin_rank: Option<ProcessId>,
    /// Keeps the stderr of a rank that has a terminal open, for what mpictl adds to it.
    unused_stderr: Option<OwnedFd>,
    /// The variables that each started slot has besides those of its program.
    own_env: HashMap<usize, Vec<CString>>,
    hints: Hints,
    pub limits: LimitEnforcer,
    /// What leads a rank to the PMIx port. It is `None` if there is no such port.
    pub pmix: Option<PmixVariables>,
}

impl RankLauncher {
    pub fn new(id: AttemptId, node: NodeName, limit: DescriptorLimit) -> io::Result<Self> {
        let null = File::open("/dev/null")?;
        let (spec, share, job_dir, programs, slots) = Default::default();
        Ok(Self {
            id,
            node,
            limit,
            inherited: Inherited::new(limit, None),
            null,
            spec,
            share,
            job_dir,
            address: String::new(),
            leader: None,
            restarts_spent: 0,
            container: pb::Container::default(),
            programs,
            slots,
            stdin_rank: None,
            unused_stderr: None,
            own_env: HashMap::new(),
            hints: Hints::default(),
            limits: LimitEnforcer::default(),
            gpu_vendor: None,
            pmix: None,
        })
    }

    /// Describes a rank for the purpose of a request that it makes, such as a spawn.
    pub fn requesting_rank(&self, slot: usize) -> RequestingRank<'_> {
        let Slot { process, program, .. } = self.slots[slot];
        let PreparedApp { app, search_path, .. } = &self.programs[program];
        RequestingRank { process, app, search_path }
    }

    pub fn slot_of(&self, process: ProcessId) -> Option<usize> {
        self.slots.binary_search_by_key(&process, |slot| slot.process).ok()
    }

    /// Whether this rank was started with this variable.
    pub fn was_started_with(
        &self,
        slot: usize,
        pb::Variable { name, value }: &pb::Variable,
    ) -> bool {
        let program = self.programs[self.slots[slot].program].program.as_ref();
        program.is_ok_and(|program| program.has_in_env(&[name, &b"="[..], value].concat()))
    }

    pub fn process(&self, slot: usize) -> Option<ProcessId> {
        self.slots.get(slot).map(|slot| slot.process)
    }

    pub fn reads_input(&self, slot: usize) -> bool {
        Some(self.slots[slot].process) == self.stdin_rank
    }

    /// Makes the pipe or the terminal for the client's input. Also returns the end to write to.
    pub fn open_input(&self) -> Result<(InputEnd, OwnedFd), Verdict> {
        let ends = match self.spec.pty {
            Some(size) => Pty::open(size).map(|Pty { keyboard, screen, device }| {
                (InputEnd { reader: device, screen: Some(screen) }, keyboard.into())
            }),
            None => io::pipe().map(|(reader, writer)| {
                (InputEnd { reader: reader.into(), screen: None }, writer.into())
            }),
        };
        let what = if self.spec.pty.is_some() { "a terminal for --pty" } else { "a pipe" };
        ends.map_err(|error| self.internal_error(format!("cannot open {what}: {error}")))
    }

    /// Starts the rank in `slot`, and returns its pid. Without `stdin`, the rank reads end of file.
    pub fn start(
        &mut self,
        slot: usize,
        stdin: Option<InputEnd>,
        output: &mut RankOutput,
        pmi: &mut PmiHost,
    ) -> Result<u32, Verdict> {
        let Slot { process, local_rank, program, ref devices } = self.slots[slot];

        let cgroups = self.limits.take_join_files(&self.node, slot)?;
        let cpus = (!devices.cpus.is_empty()).then(|| cpu_set(&devices.cpus));
        let gpus = self.gpu_entries(slot);
        let for_torch = self.spec.torch && process.world == 0;
        let PreparedApp { program: ready, terminal, .. } = &mut self.programs[program];
        let ready = ready.as_mut().map_err(|verdict| verdict.clone())?;
        let terminal = *terminal.get_or_init(|| buffering::choose_stdout(&self.spec, ready));
        let (stdin, screen) = stdin.map_or((None, None), |end| (Some(end.reader), end.screen));
        let controls_terminal = screen.is_some();
        let open_rank_io = || -> io::Result<(_, _, UnixStream, _)> {
            let stdout = match screen.zip(stdin.as_ref()) {
                Some((screen, device)) => {
                    output.open_screen(process, screen)?;
                    device.try_clone()?
                }
                None => output.open(process, StreamKind::Stdout, terminal)?,
            };
            let stderr = output.open(process, StreamKind::Stderr, None)?;
            write_heading(&stdout, &devices.stdout_heading)?;
            write_heading(&stderr, &devices.stderr_heading)?;
            Ok((
                stdout,
                stderr,
                pmi.connect(slot)?,
                environment::of_rank(process.rank, local_rank, slot, gpus)?,
            ))
        };
        let (stdout, stderr, socket, mut env) = open_rank_io().map_err(|error| {
            self.internal_error(format!("cannot start rank {process}: {error}"))
        })?;
        if for_torch {
            let own = frameworks::of_torch_rank(process.rank, local_rank);
            env.extend(own.map_err(|error| self.internal_error(error))?);
        }
        if self.spec.files.is_some() {
            env.extend(
                self.fill_in_paths(process, program).map_err(|error| self.internal_error(error))?,
            );
        }
        let ready = self.programs[program].program.as_mut().map_err(|verdict| verdict.clone())?;
        let mut interactive = controls_terminal.then(|| buffering::with_pager(&self.spec, ready));
        let started = interactive.as_mut().unwrap_or(ready).start(&RankContext {
            stdin: stdin.as_ref().map_or(self.null.as_fd(), AsFd::as_fd),
            stdout: stdout.as_fd(),
            stderr: if controls_terminal { stdout.as_fd() } else { stderr.as_fd() },
            pmi: Some(socket.as_fd()),
            controls_terminal,
            env: &env,
            inherited: &self.inherited,
            cgroups: &cgroups.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
            cpus: cpus.as_ref(),
        });
        let ready = self.programs[program].program.as_ref().map_err(Clone::clone)?;
        let pid = started.map_err(|error| self.explain_start_error(process, ready, error))?;
        self.limits.started(slot, process, pid, now());
        self.own_env.insert(slot, env);
        if controls_terminal {
            self.unused_stderr = Some(stderr);
        }
        Ok(pid)
    }

    /// Returns the entries that name a rank's GPUs. There are none on a node that deals out no GPUs.
    fn gpu_entries(&self, slot: usize) -> Vec<String> {
        let Some(vendor) = self.gpu_vendor else { return Vec::new() };
        let own = &self.slots[slot];
        let asked = self.spec.limits.is_some_and(|limits| limits.gpus > 0);
        if self.spec.torch && asked && own.process.world == 0 {
            let local = self.slots.iter().take_while(|it| it.process.world == 0);
            return gpu_variables::entries(
                vendor,
                &frameworks::torch_gpus(local.map(|it| &it.devices)),
            );
        }
        gpu_variables::entries(vendor, own.devices.gpus())
    }

    /// Lists the job's named inputs and outputs with their paths. `rank` is a rank of world 0;
    /// without one, only the paths that all ranks share are listed.
    fn named_paths(&self, rank: Option<u32>) -> Vec<(Bytes, PathBuf)> {
        self.spec.files.iter().flat_map(|files| Layout(&self.job_dir).named(files, rank)).collect()
    }

    /// Gives the program the arguments of this rank, and returns the variables that go with them.
    fn fill_in_paths(
        &mut self,
        process: ProcessId,
        program: usize,
    ) -> Result<Vec<CString>, NulError> {
        let named = self.named_paths((process.world == 0).then_some(process.rank));
        if let PreparedApp { app, program: Ok(program), .. } = &mut self.programs[program] {
            program.set_arguments(app.argv.iter().skip(1).map(|word| substitute(word, &named)))?;
        }
        environment::of_files(&named)
    }
}

/// Writes the line that a rank's stream starts with, if it has one. The stream is new, so the line fits.
fn write_heading(stream: impl AsFd, line: &str) -> io::Result<()> {
    if !line.is_empty() {
        nix::unistd::write(stream, line.as_bytes())?;
    }
    Ok(())
}

/// Builds an affinity mask. The numbers came from such a mask, so each of them fits.
fn cpu_set(cpus: &[u32]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu as usize).unwrap_or_default());
    set
}
