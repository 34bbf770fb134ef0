//! What an allocation holds: its hosts with their slots and CPUs, and the way to start agents there.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use mpictl_common::demand::Roster;
use mpictl_common::hosts::Hosts;
use mpictl_common::ids::NodeName;

use super::launcher::Launcher;
use super::system::{self, System};
use crate::Variables;
use crate::hosting::Hosting;
use crate::settings::{Settings, SettingsError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Setting(#[from] SettingsError),
    #[error(
        "this is not inside a batch allocation, since none of {} is set; \
         for another system, set batch.hostfile and batch.launcher",
        system::DETECTED_BY.map(|(name, _)| name).join(", ")
    )]
    Outside,
    #[error(
        "cannot read the allocation's hosts from {variable}: {cause}; \
         list them with --set batch.hostfile=FILE, or set MPICTL_ON=local to use only this machine"
    )]
    Hosts { variable: &'static str, cause: String },
    #[error(
        "LoadLeveler has not named this job's hosts: LOADL_HOSTFILE is not set, and \
         LOADL_PROCESSOR_LIST is empty, as it is for large jobs; \
         submit with `#@ job_type = MPICH`, list them with --set batch.hostfile=FILE, or set \
         MPICTL_ON=local to use only this machine"
    )]
    LoadLevelerSilent,
    #[error(
        "no batch system is here to start agents: set batch.launcher to a command that runs \
         another on a host, such as ssh"
    )]
    NoLauncher,
    #[error("cannot tell where this program is ({0}); set batch.binary to its path on the hosts")]
    Binary(String),
}

/// The hosts that a batch system has given to this job, with the user's `batch.*` settings.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allocation {
    /// The hosts as the system lists them, so one may come more than once.
    pub hosts: Hosts,
    pub hosting: Hosting,
    /// Holds each host once, in order of first mention.
    pub members: Vec<Member>,
    /// Says whether the members are all of the hosts that the system gave the job.
    pub whole: bool,
    pub launcher: Launcher,
    /// The id of the Slurm job that this is, if it is one.
    pub slurm_job: Option<String>,
    /// The path of mpictl on the hosts.
    pub binary: String,
    /// Where the token is left for the agents, if it cannot be their standard input.
    pub token_dir: Option<PathBuf>,
}

/// One host of an allocation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub name: NodeName,
    slots: u32,
    cpus: u32,
}

impl Allocation {
    /// Reads the allocation from the settings and the environment. `named` are hosts from the
    /// command line, which are used where nothing else lists any.
    pub fn read(
        settings: &Settings,
        variables: Variables<'_>,
        named: Option<&Hosts>,
    ) -> Result<Self, Error> {
        let system = System::detect(variables);
        let listed = settings.parse("batch.hostfile", |path| Hosts::read(Path::new(path)))?;
        let (hosts, cpus) = match (listed, system) {
            (Some(hosts), _) => (hosts, HashMap::new()),
            (None, Some(system)) => match system.hosts(variables) {
                Ok(hosts) => (hosts, system.cpus(variables)),
                Err(error) => (named.cloned().ok_or(error)?, HashMap::new()),
            },
            (None, None) => (named.cloned().ok_or(Error::Outside)?, HashMap::new()),
        };
        let launcher = settings.parse("batch.launcher", Launcher::parse)?;
        let launcher = launcher.or_else(|| Some(Launcher::of(system?, variables)));
        let launcher = launcher.ok_or(Error::NoLauncher)?;
        let home = || variables("HOME").unwrap_or_else(|| ".".into());
        let token_dir = settings.text("batch.token-dir").map(str::to_owned);
        let token_dir = token_dir.or_else(|| (!launcher.passes_input()).then(home));
        let members = members(&hosts, &cpus);
        Ok(Self {
            hosting: Hosting::read(settings)?,
            whole: members.len() == cpus.len(),
            binary: settings.text("batch.binary").map_or_else(own_binary, |it| Ok(it.into()))?,
            slurm_job: variables("SLURM_JOB_ID").map(|id| id.trim().to_owned()),
            token_dir: token_dir.map(PathBuf::from),
            hosts,
            members,
            launcher,
        })
    }

    pub fn host_count(&self) -> u32 {
        self.members.len() as u32
    }

    /// Returns how many ranks each host holds, in order: one in each slot, as far as its CPUs
    /// allow.
    pub fn room(&self, cpus_per_rank: u32) -> impl Iterator<Item = (&NodeName, u32)> {
        let each = cpus_per_rank.max(1);
        self.members.iter().map(move |host| (&host.name, host.slots.min(host.cpus / each)))
    }

    /// Describes the hosts for the coordinator. A host offers the cores of its slots and no more,
    /// so that ranks fill hosts slot by slot.
    pub fn roster(&self, cpus_per_rank: u32) -> Roster {
        let cores = |host: &Member| host.cpus.min(host.slots.saturating_mul(cpus_per_rank.max(1)));
        Roster {
            size: self.members.len(),
            cores: self.members.iter().map(|host| (host.name.clone(), cores(host))).collect(),
        }
    }
}

/// Merges the mentions of each host, and adds up their slots.
fn members(hosts: &Hosts, cpus: &HashMap<NodeName, u32>) -> Vec<Member> {
    let (mut members, mut places) = (Vec::<Member>::new(), HashMap::new());
    for host in hosts.as_slice() {
        let place = *places.entry(host.name.as_str().to_ascii_lowercase()).or_insert_with(|| {
            let cpus = cpus.get(&host.name).copied().unwrap_or(0);
            members.push(Member { name: host.name.clone(), slots: 0, cpus });
            members.len() - 1
        });
        let member = &mut members[place];
        member.slots = member.slots.saturating_add(host.slots);
        member.cpus = member.cpus.max(member.slots);
    }
    members
}

fn own_binary() -> Result<String, Error> {
    let path = std::env::current_exe().map_err(|error| Error::Binary(error.to_string()))?;
    path.into_os_string().into_string().map_err(|_| Error::Binary("its path is not UTF-8".into()))
}
