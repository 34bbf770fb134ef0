//! The batch systems: how each shows that we are inside one of its allocations, and how it lists
//! the hosts.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;

use mpictl_common::hosts::{Host, Hosts};
use mpictl_common::ids::NodeName;
use mpictl_common::text_file::{self, FileError};
use mpictl_common::units::count;

use super::allocation::Error;
use super::slurm;
use crate::Variables;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum System {
    Slurm,
    LoadLeveler,
    /// OpenPBS, PBS Professional or Torque.
    Pbs,
    Lsf,
    GridEngine,
}

/// The variable that shows an allocation of each system. Slurm is first, because sites that have
/// moved to it often imitate another's variables.
pub const DETECTED_BY: [(&str, System); 5] = [
    ("SLURM_JOB_ID", System::Slurm),
    ("LOADLBATCH", System::LoadLeveler),
    ("PBS_NODEFILE", System::Pbs),
    ("LSB_MCPU_HOSTS", System::Lsf),
    ("PE_HOSTFILE", System::GridEngine),
];

impl System {
    /// Finds the system whose allocation this process is inside. It reads only variables.
    pub fn detect(variables: Variables<'_>) -> Option<Self> {
        let is_shown = |(name, system): &(&str, Self)| {
            let affirms = |value: String| value.trim().eq_ignore_ascii_case("yes");
            variables(name).is_some_and(|value| *system != Self::LoadLeveler || affirms(value))
        };
        DETECTED_BY.into_iter().find(is_shown).map(|(_, system)| system)
    }

    /// Reads the allocation's hosts and their slots.
    pub(super) fn hosts(self, variables: Variables<'_>) -> Result<Hosts, Error> {
        match self {
            Self::Slurm => {
                let tasks = "SLURM_TASKS_PER_NODE";
                let hosts = per_slurm_node(variables, tasks)?.into_iter();
                Hosts::new(hosts.map(|(name, slots)| Host { name, slots })).map_err(within(tasks))
            }
            Self::LoadLeveler => load_leveler(variables),
            Self::Pbs => read(variables, "PBS_NODEFILE", |path| Hosts::read(Path::new(path))),
            Self::Lsf => read(variables, "LSB_MCPU_HOSTS", lsf),
            Self::GridEngine => read(variables, "PE_HOSTFILE", |path| grid_engine(Path::new(path))),
        }
    }

    /// Reads the number of CPUs on each host. It is empty except under Slurm, which alone counts
    /// CPUs apart from slots.
    pub(super) fn cpus(self, variables: Variables<'_>) -> HashMap<NodeName, u32> {
        match self {
            Self::Slurm => per_slurm_node(variables, "SLURM_JOB_CPUS_PER_NODE").unwrap_or_default(),
            _ => Vec::new(),
        }
        .into_iter()
        .collect()
    }
}

fn read<T, E: Display>(
    variables: Variables<'_>,
    name: &'static str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, Error> {
    let value = variables(name).ok_or("it is not set").map_err(within(name))?;
    parse(value.trim()).map_err(within(name))
}

fn within<E: Display>(variable: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Hosts { variable, cause: cause.to_string() }
}

/// Pairs each Slurm node with its count in the variable `name`.
fn per_slurm_node(
    variables: Variables<'_>,
    name: &'static str,
) -> Result<Vec<(NodeName, u32)>, Error> {
    let nodes = read(variables, "SLURM_JOB_NODELIST", slurm::expand)?;
    let counts = read(variables, name, slurm::counts)?;
    // Inside a step of srun, the counts are those of the step's own nodes.
    let nodes = match variables("SLURM_STEP_NODELIST").filter(|_| nodes.len() != counts.len()) {
        Some(_) => read(variables, "SLURM_STEP_NODELIST", slurm::expand)?,
        None => nodes,
    };
    if nodes.len() != counts.len() {
        let (counts, nodes) = (count(counts.len(), "count"), count(nodes.len(), "node"));
        return Err(within(name)(format!("it has {counts} for {nodes}")));
    }
    Ok(nodes.into_iter().zip(counts).collect())
}

fn load_leveler(variables: Variables<'_>) -> Result<Hosts, Error> {
    let (file, list) = ("LOADL_HOSTFILE", "LOADL_PROCESSOR_LIST");
    let (source, hosts) = if variables(file).is_some() {
        (file, read(variables, file, |path| Hosts::read(Path::new(path)))?)
    } else if variables(list).is_some() {
        let parse = |text: &str| Hosts::parse_list(&text.replace(char::is_whitespace, ","));
        (list, read(variables, list, parse)?)
    } else {
        return Err(Error::LoadLevelerSilent);
    };
    let listed = hosts.slots();
    match variables("LOADL_TOTAL_TASKS").and_then(|total| total.trim().parse::<u64>().ok()) {
        Some(total) if total != listed => Err(within(source)(format!(
            "it lists {}, and LOADL_TOTAL_TASKS is {total}",
            count(listed, "task")
        ))),
        _ => Ok(hosts),
    }
}

/// Parses LSF's list, such as `hostA 4 hostB 2`.
fn lsf(text: &str) -> Result<Hosts, String> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let hosts = words.chunks(2).map(|pair| counted(pair.iter().copied()));
    Hosts::new(hosts.collect::<Result<Vec<_>, _>>()?).map_err(|error| error.to_string())
}

/// Reads Grid Engine's host file. Each line has a host, its slots, a queue and a binding.
fn grid_engine(path: &Path) -> Result<Hosts, FileError> {
    let mut hosts = Vec::new();
    for (number, line) in (1..).zip(text_file::read(path)?.lines().map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            let host = counted(line.split_whitespace());
            hosts.push(host.map_err(|cause| FileError::at(path, number, cause))?);
        }
    }
    Hosts::new(hosts).map_err(|error| FileError::new(path, error))
}

/// Parses a host's name and then its number of slots.
fn counted<'a>(mut words: impl Iterator<Item = &'a str>) -> Result<Host, String> {
    let name = words.next().unwrap_or_default().parse::<NodeName>();
    let name = name.map_err(|error| error.to_string())?;
    let slots = words.next().and_then(|slots| slots.parse().ok());
    let slots = slots.ok_or_else(|| format!("host {name} is not followed by a number of slots"))?;
    Ok(Host { name, slots })
}
