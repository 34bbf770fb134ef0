//! Runs a command line under a real launcher and under mpictl, on a recorded machine, and checks that
//! both write the same.
//!
//! In a line, or in a file that it names, `@2` stands for a host. Hosts are reached through a stand-in
//! for ssh, and no name is looked up. Leading `NAME=VALUE` words set variables. The programs are:
//!
//! | Program | Each rank prints |
//! |---|---|
//! | `./report` | One line: its ranks, host, CPUs, directory, arguments, and variables named `T_*` |
//! | `./talk` | Two lines on stdout and one on stderr |

use std::fs;
use std::process::Stdio;

use super::{require_program, script};
use crate::rig::{FakeCpus, Invocation, Library, Machine, Sandbox, skip};

/// Stands in for ssh. Each host gets a temporary directory of its own.
const SSH: &str = r#"while [ "${1#-}" != "$1" ]; do shift; done
export SSH_HOST=$1 TMPDIR=$TMPDIR/$1; shift; mkdir -p "$TMPDIR"; exec sh -c "$*""#;

/// Sets `rank` under any launcher.
const RANK: &str = "rank=${OMPI_COMM_WORLD_RANK-$PMI_RANK}";

/// It uses one write, since Hydra does not keep lines whole.
const REPORT: &str = r#"[ ! -e "${0%/*}/has-hosts" ] || host=${SSH_HOST-$MPICTL_NODE}
echo "$rank/${OMPI_COMM_WORLD_SIZE-$PMI_SIZE}" \
    "${OMPI_COMM_WORLD_LOCAL_RANK-$MPI_LOCALRANKID}/${OMPI_COMM_WORLD_LOCAL_SIZE-$MPI_LOCALNRANKS}" \
    "on ${host-this} cpus $cpus in ${PWD##*/} [$*]" $(env | grep ^T_ | sort)"#;

const TALK: &str = r#"printf "one $rank\ntwo\n"; echo "three $rank" >&2"#;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Launcher {
    Hydra4,
    Hydra5,
    OpenMpi4,
    /// It is compared only on one host, since its daemons do not use the loopback interface.
    OpenMpi5,
}

/// One real launcher and mpictl, in one sandbox.
pub struct Comparison {
    pub sandbox: Sandbox,
    launcher: Launcher,
    /// The path of the real launcher.
    program: String,
    cpus: FakeCpus,
    /// The files that name hosts.
    host_files: Vec<String>,
}

/// What a job wrote. Lines are sorted, since ranks print in any order.
#[derive(Debug, PartialEq)]
pub struct Written {
    pub stdout: Vec<String>,
    pub stderr: Vec<String>,
}

impl Comparison {
    /// Skips the test and returns `None` if the launcher is not installed.
    #[track_caller]
    pub fn new(launcher: Launcher, machine: Machine) -> Option<Self> {
        let from_conda = |library: Library| {
            let program = library.prefix().map(|prefix| prefix.join("bin/mpiexec"));
            let found = program.filter(|program| program.exists());
            if found.is_none() {
                skip(&format!("it needs {library:?}, which scripts/install-mpi installs"));
            }
            Some(found?.display().to_string())
        };
        let from_system = |name: &str| require_program(name).map(|()| name.to_owned());
        let program = match launcher {
            Launcher::Hydra4 => from_system("mpiexec.mpich"),
            Launcher::Hydra5 => from_conda(Library::Mpich5),
            Launcher::OpenMpi4 => from_system("mpiexec.openmpi"),
            Launcher::OpenMpi5 => from_conda(Library::OpenMpi5),
        }?;
        let sandbox = Sandbox::new();
        let cpus = FakeCpus::new(&sandbox, machine);
        script(&sandbox, "ssh", SSH);
        script(&sandbox, "report", &format!("{RANK}; {}\n{REPORT}", cpus.read_mask()));
        script(&sandbox, "talk", &format!("{RANK}; {TALK}"));
        Some(Self { sandbox, launcher, program, cpus, host_files: Vec::new() })
    }

    /// Writes a file for lines to name.
    pub fn write(&mut self, name: &str, text: &str) {
        self.sandbox.write(name, self.name_hosts(text));
        if text.contains('@') {
            self.host_files.push(name.to_owned());
        }
    }

    /// Checks each line of a table, which also says how many lines of output the job writes.
    #[track_caller]
    pub fn assert_all_same(&self, table: &[(&str, usize)]) {
        let differs = |&(line, count): &(&str, usize)| {
            let (theirs, ours) = (self.run(line, true), self.run(line, false));
            let is_same = ours == theirs && ours.stdout.len() + ours.stderr.len() == count;
            (!is_same).then(|| format!("{line}, {count} lines\ntheirs {theirs:#?}\nours {ours:#?}"))
        };
        let differences: Vec<_> = table.iter().filter_map(differs).collect();
        assert!(differences.is_empty(), "{:?}:\n{}", self.launcher, differences.join("\n"));
    }

    /// Runs a line under the real launcher, or else under mpictl. The job must succeed.
    #[track_caller]
    pub fn run(&self, line: &str, is_real: bool) -> Written {
        let has_hosts = line.contains('@') || self.host_files.iter().any(|it| line.contains(it));
        let _ = fs::remove_file(self.sandbox.path("has-hosts"));
        if has_hosts {
            self.sandbox.write("has-hosts", "");
        }
        self.cpus.forget_masks();
        let launcher = if is_real { self.real(has_hosts) } else { self.ours(has_hosts) };
        let mut command = self.cpus.show_to(launcher);
        let line = self.name_hosts(line);
        let (variables, words) = line.split_at(line.find(['-', '.']).unwrap());
        for (name, value) in variables.split_whitespace().filter_map(|it| it.split_once('=')) {
            command = command.env(name, value);
        }
        // Hydra can die of passing on the end of its input to a rank that has gone.
        let outcome = command.words(words).stdin(Stdio::piped()).finish();
        assert_eq!(outcome.code, 0, "{line}: {}", outcome.stderr);
        Written { stdout: sorted(&outcome.text()), stderr: sorted(&outcome.stderr) }
    }

    fn is_hydra(&self) -> bool {
        matches!(self.launcher, Launcher::Hydra4 | Launcher::Hydra5)
    }

    /// Hydra looks up any name but an address, and Open MPI takes a loopback address for this host.
    fn name_hosts(&self, text: &str) -> String {
        text.replace('@', if self.is_hydra() { "127.0.0." } else { "host" })
    }

    fn real(&self, has_hosts: bool) -> Invocation<'_> {
        let (command, ssh) =
            (self.sandbox.command("").arg(&self.program), self.sandbox.path("ssh"));
        match self.launcher {
            Launcher::Hydra4 | Launcher::Hydra5 if has_hosts => {
                command.words("-localhost 127.0.0.1 -launcher ssh -launcher-exec").arg(ssh)
            }
            Launcher::Hydra4 | Launcher::Hydra5 => command.words("-localhost 127.0.0.1"),
            Launcher::OpenMpi4 => command
                .words("--allow-run-as-root --do-not-resolve --mca oob_tcp_if_include lo")
                .words(
                    "--mca rtc_hwloc_vmhole none --mca plm_rsh_no_tree_spawn 1 --mca plm_rsh_agent",
                )
                .arg(ssh),
            Launcher::OpenMpi5 => {
                assert!(!has_hosts);
                command.words("--allow-run-as-root --prtemca prte_do_not_resolve 1")
            }
        }
    }

    fn ours(&self, has_hosts: bool) -> Invocation<'_> {
        let command = self.sandbox.client().mpictl("mpiexec");
        let command = if has_hosts { command.words("-launcher fork") } else { command };
        if self.is_hydra() { command } else { command.arg("--allow-run-as-root") }
    }
}

/// Sorts lines. It takes the launcher's host and process id off a report of a binding, and drops the
/// warning that Open MPI gives when the stand-in for ssh starts quickly.
fn sorted(text: &str) -> Vec<String> {
    let lines = text.split_inclusive('\n').filter(|line| !line.contains("Warning: setpgid("));
    let mut lines: Vec<_> =
        lines.map(|line| line[line.find("MCW rank").unwrap_or(0)..].to_owned()).collect();
    lines.sort();
    lines
}
