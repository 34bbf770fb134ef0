//! Turns a `Setup` into running ranks, or into a verdict that says why not.

use std::ffi::{CString, NulError};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, NodeName, ProcessId};
use mpictl_common::spec::Spec;
use mpictl_common::units::count;
use mpictl_common::{plan, verdict};
use mpictl_pmi::{LocalRank, World, process_mapping};
use mpictl_proto::v1::{self as pb, StreamKind, Verdict};
use nix::errno::Errno;
use nix::sched::CpuSet;
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};

use crate::environment::{self, Environment, Place, kvs_name, path};
use crate::hints::{Hints, Topology};
use crate::limits::Limits;
use crate::linkage::mpi_library;
use crate::output::Output;
use crate::pmi_host::PmiHost;
use crate::pmix::Contact;
use crate::process::now;
use crate::requests::Parent;
use crate::spawn::{DescriptorLimit, Program, StartError, Step, Surroundings};
use crate::stager::layout::{Layout, substitute};
use mpictl_storage::tree::within;

/// For the shepherd's own sockets and pollers, and the rank that is being started.
const SPARE_DESCRIPTORS: usize = 40;

struct Slot {
    process: ProcessId,
    local_rank: usize,
    program: usize,
}

/// One app of a world, ready for its ranks here.
struct Prepared {
    app: pb::App,
    search_path: Vec<u8>,
    program: Result<Program, Verdict>,
}

pub struct Launcher {
    id: AttemptId,
    node: NodeName,
    limit: DescriptorLimit,
    null: File,
    spec: pb::JobSpec,
    share: u32,
    job_dir: PathBuf,
    programs: Vec<Prepared>,
    slots: Vec<Slot>,
    /// By slot. Empty if the agent dealt none.
    devices: Vec<pb::RankDevices>,
    deals_gpus: bool,
    /// The rank that reads the client's input.
    reader: Option<ProcessId>,
    hints: Hints,
    pub limits: Limits,
    pub pmix: Option<Contact>,
}

impl Launcher {
    pub fn new(id: AttemptId, node: NodeName, limit: DescriptorLimit) -> io::Result<Self> {
        let null = File::open("/dev/null")?;
        let (spec, share, job_dir, programs, slots, devices) = Default::default();
        Ok(Self {
            id,
            node,
            limit,
            null,
            spec,
            share,
            job_dir,
            programs,
            slots,
            devices,
            reader: None,
            hints: Hints::default(),
            limits: Limits::default(),
            deals_gpus: false,
            pmix: None,
        })
    }

    /// Becomes the job's user, and only then makes the job's directories.
    pub fn prepare(
        &mut self,
        setup: &pb::Setup,
        assign: pb::Assign,
        output: &mut Output,
        pmi: &mut PmiHost,
    ) -> Result<(), Verdict> {
        self.limits.prepare(&self.node, setup, &assign)?;
        if let Some(account) = &setup.account {
            let failed =
                |errno: Errno| format!("cannot become uid {}: {}", account.uid, errno.desc());
            become_user(account).map_err(|errno| self.trouble(failed(errno)))?;
        }
        self.hints = Hints::new(setup, &assign);
        let spec = Spec::try_from(assign.spec.unwrap_or_default()).map_err(|e| self.trouble(e))?;
        let spec = spec.message();
        // The agent's directory is shared by all users, and output is for its owner alone.
        for (root, mode, flat) in
            [(&setup.log_dir, 0o700, setup.flat_logs), (&spec.log_dir, 0o777, false)]
        {
            match path(root) {
                Some(root) if flat => output.logs.add_flat(root, self.id),
                Some(root) => {
                    output.logs.add(root, self.id, mode).map_err(|error| self.trouble(error))?
                }
                None => {}
            }
        }
        if let Some(dir) = environment::checkpoint_dir(spec) {
            fs::create_dir_all(dir).map_err(|error| {
                self.trouble(format!("cannot make {dir:?}: {error}; check --checkpoint-dir"))
            })?;
        }
        pmi.topology = Topology::new(spec);
        let reader = spec.stdin_rank.filter(|_| !spec.detached);
        self.reader = reader.map(|rank| ProcessId { world: 0, rank });
        self.devices.clone_from(&setup.devices);
        self.deals_gpus = setup.has_gpus;
        let plan = assign.plan.unwrap_or_default();
        if plan::size(&plan) != spec.apps.iter().map(|app| app.ranks).sum::<u32>() {
            return Err(self.trouble("the job's plan does not match its size"));
        }
        self.job_dir = path(&setup.job_dir).unwrap_or(Path::new("/")).to_owned();
        (self.spec, self.share) = (spec.clone(), assign.share);
        self.add_world(
            &pb::SpawnedWorld { plan: Some(plan), apps: spec.apps.clone(), ..Default::default() },
            pmi,
        );
        self.check_descriptors(output.logs.copies())
    }

    pub fn parent(&self, slot: usize) -> Parent<'_> {
        let Slot { process, program, .. } = self.slots[slot];
        let Prepared { app, search_path, .. } = &self.programs[program];
        Parent { process, app, search_path }
    }

    pub fn slot_of(&self, process: ProcessId) -> Option<usize> {
        self.slots.binary_search_by_key(&process, |slot| slot.process).ok()
    }

    /// Whether this rank was started with this variable.
    pub fn gave(&self, slot: usize, pb::Variable { name, value }: &pb::Variable) -> bool {
        let program = self.programs[self.slots[slot].program].program.as_ref();
        program.is_ok_and(|program| program.has_in_env(&[name, &b"="[..], value].concat()))
    }

    pub fn process(&self, slot: usize) -> Option<ProcessId> {
        self.slots.get(slot).map(|slot| slot.process)
    }

    pub fn reads_input(&self, slot: usize) -> bool {
        Some(self.slots[slot].process) == self.reader
    }

    /// Returns the rank's pid. Without `stdin` it reads end of file.
    pub fn start(
        &mut self,
        slot: usize,
        stdin: Option<PipeReader>,
        output: &mut Output,
        pmi: &mut PmiHost,
    ) -> Result<u32, Verdict> {
        let Slot { process, local_rank, program } = self.slots[slot];

        let cgroups = self.limits.admit(&self.node, slot)?;
        let devices = self.devices.get(slot);
        let cpus = devices
            .filter(|devices| !devices.cpus.is_empty())
            .map(|devices| cpu_set(&devices.cpus));
        // Spawned ranks are dealt nothing: they see what a rank that asked for no GPU would.
        let asked = self.spec.limits.is_some_and(|limits| limits.gpus > 0);
        let shown = devices.or(self.devices.first().filter(|_| !asked));
        let gpus = shown.map_or(self.deals_gpus.then_some(""), |devices| devices.gpus.as_deref());
        let mut wire = || -> io::Result<(_, _, UnixStream, _)> {
            let stdout = output.open(process, StreamKind::Stdout)?;
            let stderr = output.open(process, StreamKind::Stderr)?;
            Ok((
                stdout,
                stderr,
                pmi.connect(slot)?,
                environment::of_rank(process.rank, local_rank, gpus)?,
            ))
        };
        let (stdout, stderr, socket, mut env) = wire()
            .map_err(|error| self.trouble(format!("cannot start rank {process}: {error}")))?;
        if self.spec.files.is_some() {
            env.extend(self.fill_in_paths(process, program).map_err(|error| self.trouble(error))?);
        }
        let ready = self.programs[program].program.as_mut().map_err(|verdict| verdict.clone())?;
        let started = ready.start(&Surroundings {
            stdin: stdin.as_ref().map_or(self.null.as_fd(), AsFd::as_fd),
            stdout: stdout.as_fd(),
            stderr: stderr.as_fd(),
            pmi: socket.as_fd(),
            env: &env,
            descriptor_limit: self.limit,
            cgroups: &cgroups.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
            cpus: cpus.as_ref(),
        });
        let ready = self.programs[program].program.as_ref().map_err(Clone::clone)?;
        let pid = started.map_err(|error| self.explain(process, ready, error))?;
        self.limits.started(slot, process, pid, now());
        Ok(pid)
    }

    /// The world's ranks in this share take the next slots.
    pub fn add_world(&mut self, spawned: &pb::SpawnedWorld, pmi: &mut PmiHost) {
        let Some(plan) = &spawned.plan else { return };
        let ranks: Vec<u32> = plan::ranks_of(plan, self.share).collect();
        let (world, size) = (plan.world, plan::size(plan));
        let place = Place { id: self.id, node: &self.node, world, size, local_size: ranks.len() };
        let (mut local, mut end) = (Vec::new(), 0);
        for (appnum, app) in (0..).zip(&spawned.apps) {
            end += app.ranks;
            let own = local.len()..ranks.partition_point(|rank| *rank < end);
            let Some((name, arguments)) = app.argv.split_first().filter(|_| !own.is_empty()) else {
                continue;
            };
            for local_rank in own {
                let process = ProcessId { world, rank: ranks[local_rank] };
                self.slots.push(Slot { process, local_rank, program: self.programs.len() });
                local.push(LocalRank { rank: process.rank, appnum });
            }
            let directory = &within(&self.job_dir, path(&app.working_dir).unwrap_or(Path::new("")));
            let name = &substitute(name, &self.named_paths(None));
            let mut env = Environment::new(&self.spec, app, directory, place);
            self.hints.add_to(&mut env, if world == 0 { 0 } else { ranks.len() });
            self.pmix.iter().for_each(|contact| contact.add_to(&mut env, world));
            if self.deals_gpus {
                env.forget_gpus();
            }
            let program = env
                .entries()
                .and_then(|all| Program::new(name, arguments, all, env.search_path(), directory))
                .and_then(|program| pmi.topology.add_to(program))
                .map_err(|error| self.trouble(error));
            self.programs.push(Prepared {
                app: app.clone(),
                search_path: env.search_path().to_vec(),
                program,
            });
        }
        if local.is_empty() {
            return;
        }
        let runs = plan::runs(plan).map(|(share, ranks)| (share, ranks.end - ranks.start));
        let hosted = World {
            kvs_name: kvs_name(self.id, world),
            size,
            universe_size: self.spec.universe_size,
            spawned_by: spawned.parent.map(|parent| kvs_name(self.id, parent.world)),
            local,
            mapping: process_mapping(runs),
        };
        pmi.add_world(world, hosted, &spawned.preput);
    }

    /// What to tell the user if no rank here has wired up. It names no node, so it is said once.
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

    /// Without a rank of world 0, only those that ranks share.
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
        if let Prepared { app, program: Ok(program), .. } = &mut self.programs[program] {
            program.set_arguments(app.argv.iter().skip(1).map(|word| substitute(word, &named)))?;
        }
        environment::of_files(&self.job_dir, &named)
    }

    fn check_descriptors(&self, log_copies: usize) -> Result<(), Verdict> {
        let needed = self.slots.len() * (3 + 2 * log_copies) + SPARE_DESCRIPTORS;
        if needed as u64 <= self.limit.hard {
            return Ok(());
        }
        Err(self.trouble(format!(
            "starting {} takes {needed} open files and the hard limit is {}; \
             raise it with `ulimit -Hn` or LimitNOFILE=",
            count(self.slots.len(), "rank"),
            self.limit.hard
        )))
    }

    fn explain(&self, process: ProcessId, program: &Program, error: StartError) -> Verdict {
        let StartError { step, errno } = error;
        let (node, name, cause) = (&self.node, program.name(), errno.desc());
        let missing = matches!(errno, Errno::ENOENT | Errno::ENOTDIR);
        let verdict = if missing { verdict::not_found } else { verdict::not_executable };
        let cannot = |what| self.trouble(format!("cannot {what} rank {process}: {cause}"));
        match step {
            Step::Process if errno == Errno::EAGAIN => self.trouble(format!(
                "cannot start rank {process}: too many processes; check `ulimit -u` and TasksMax="
            )),
            Step::Process => cannot("start"),
            Step::Cgroup => cannot("apply the limits of"),
            Step::Affinity => cannot("bind"),
            Step::Directory => verdict(format!(
                "cannot enter {:?} on node {node}: {cause}; choose a directory with --wdir",
                program.directory()
            )),
            Step::Exec => {
                let found = program.candidates().find(|candidate| candidate.exists());
                let cause = match (missing, found) {
                    (true, Some(file)) => format!(
                        "the interpreter or loader that {file:?} names is missing; \
                         check its #! line, which must not end in CRLF"
                    ),
                    (true, None) if !name.as_encoded_bytes().contains(&b'/') => {
                        "it is not in the job's PATH; write its path, such as ./NAME".to_owned()
                    }
                    (false, Some(file)) if file.is_dir() => "it is a directory".to_owned(),
                    _ => cause.to_owned(),
                };
                verdict(format!("cannot run {name:?} on node {node}: {cause}"))
            }
        }
    }

    fn trouble(&self, what: impl Display) -> Verdict {
        verdict::internal(format!("node {}: {what}", self.node))
    }
}

/// The numbers came from an affinity mask, so each fits one.
fn cpu_set(cpus: &[u32]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu as usize).unwrap_or_default());
    set
}

fn become_user(account: &pb::Account) -> Result<(), Errno> {
    let uid = Uid::from_raw(account.uid);
    // An unprivileged agent may not set its groups, even to what they are.
    if uid == geteuid() && !uid.is_root() {
        return Ok(());
    }
    setgroups(&account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    setgid(Gid::from_raw(account.gid))?;
    setuid(uid)
}
