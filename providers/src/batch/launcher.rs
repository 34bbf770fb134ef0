//! The commands that start agents on an allocation's hosts.

use std::path::PathBuf;

use mpictl_common::ids::NodeName;
use tokio::process::Command;

use super::system::System;
use crate::Variables;

/// In `batch.launcher`, this stands for the host's name.
const HOST: &str = "{host}";

/// The way to start agents on other hosts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Launcher {
    /// `srun` starts the agents of many hosts at once. See [`super::srun`].
    Srun,
    EachHost(Remote),
}

/// A command that runs another on one host, and lasts as long as that does.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Remote {
    program: PathBuf,
    /// The words before the agent's command. At least one of them holds [`HOST`].
    options: Vec<String>,
    /// Says whether it joins its arguments and gives them to a shell, as rsh does.
    through_shell: bool,
    passes_input: bool,
}

impl Launcher {
    /// Returns the batch system's own launcher.
    pub fn of(system: System, variables: Variables<'_>) -> Self {
        let find = |name, usual: Option<String>| find(name, usual, variables);
        let remote = |name, usual, options: &[&str], like_rsh| Remote {
            program: find(name, usual).unwrap_or_else(|| name.into()),
            options: options.iter().chain(&[HOST]).map(ToString::to_string).collect(),
            through_shell: like_rsh,
            passes_input: like_rsh,
        };
        Self::EachHost(match system {
            System::Slurm => return Self::Srun,
            System::LoadLeveler => {
                let usual = "/opt/ibmll/LoadL/scheduler/full/bin".to_owned();
                remote("llspawn.stdio", Some(usual), &[], true)
            }
            // Both families have a pbsdsh, but only Torque's can name a host.
            System::Pbs => {
                let usual = variables("PBS_EXEC").unwrap_or_else(|| "/opt/pbs".into()) + "/bin";
                match find("pbs_tmrsh", Some(usual.clone())) {
                    Some(_) => remote("pbs_tmrsh", Some(usual), &[], false),
                    None => remote("pbsdsh", None, &["-h"], false),
                }
            }
            System::Lsf => remote("blaunch", variables("LSF_BINDIR"), &[], true),
            System::GridEngine => {
                let parts = variables("SGE_ROOT").zip(variables("ARC"));
                let usual = parts.map(|(root, arch)| format!("{root}/bin/{arch}"));
                let mut qrsh = remote("qrsh", usual, &["-inherit", "-V"], true);
                // A shell that stayed would die of the signals of `qsub -notify`, and end the task.
                qrsh.options.push("exec".into());
                qrsh
            }
        })
    }

    /// Reads `batch.launcher`.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut words = shlex::split(text).ok_or("a quotation is not closed")?.into_iter();
        let program = words.next().ok_or("write a command, such as ssh")?.into();
        let mut options: Vec<String> = words.collect();
        if !options.iter().any(|word| word.contains(HOST)) {
            options.push(HOST.into());
        }
        Ok(Self::EachHost(Remote { program, options, through_shell: true, passes_input: true }))
    }

    /// Says whether an agent gets the launcher's standard input.
    pub fn passes_input(&self) -> bool {
        matches!(self, Self::Srun | Self::EachHost(Remote { passes_input: true, .. }))
    }
}

impl Remote {
    /// Builds the command that runs `agent` on `host`.
    pub fn command(&self, host: &NodeName, agent: &[String]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(self.options.iter().map(|word| word.replace(HOST, host.as_str())));
        for word in agent {
            // Only a NUL cannot be quoted, and `spawn` refuses that.
            let quoted = shlex::try_quote(word).ok().filter(|_| self.through_shell);
            command.arg(quoted.as_deref().unwrap_or(word));
        }
        command
    }
}

/// Finds a program in PATH, or else in the directory where the system usually keeps it.
fn find(name: &str, usual: Option<String>, variables: Variables<'_>) -> Option<PathBuf> {
    let path = variables("PATH").unwrap_or_default();
    let dirs: Vec<_> =
        path.split(':').chain(usual.as_deref()).filter(|it| !it.is_empty()).collect();
    which::which_in(name, Some(dirs.join(":")), ".").ok()
}
