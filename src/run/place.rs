//! Where a job runs. The choice is made once, from what the user said, and never from what happens
//! to be reachable.

use std::path::PathBuf;

use clap::ValueEnum;
use mpictl_common::hosts::Hosts;
use mpictl_common::ids::NodeName;
use mpictl_providers::batch::{self, Allocation, System};
use mpictl_providers::kubernetes;

use crate::failure::Failure;
use crate::profile::Profiles;
use crate::{mesos, settings, yarn};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum On {
    Local,
    Cluster,
    Yarn,
    Mesos,
    Batch,
    Kubernetes,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Place {
    /// A coordinator and an agent inside this process.
    Local,
    /// A coordinator inside this process, and agents of these names as its children.
    LocalAgents(Vec<NodeName>),
    /// The standing cluster of this profile.
    Cluster(PathBuf),
    /// An application of its own, whose master holds the coordinator.
    Yarn(Box<yarn::Request>),
    /// A coordinator inside this process, and agents as the tasks of a framework.
    Mesos(Box<mesos::Request>),
    /// A coordinator inside this process, and an agent on each host of a batch allocation.
    Batch(Box<Allocation>),
    /// A coordinator inside this process, and agents in pods that were started beside its own.
    Kubernetes(kubernetes::Request),
}

/// Where a batch allocation would show.
#[derive(Clone, Copy)]
pub struct Clues<'a> {
    pub variables: batch::Variables<'a>,
    /// Those that the command line names.
    pub hosts: Option<&'a Hosts>,
}

impl Default for Clues<'_> {
    fn default() -> Self {
        Self { variables: &batch::variable, hosts: None }
    }
}

impl Place {
    /// `variable` is the value of `MPICTL_ON`, and `set` holds those of `--set`.
    pub fn choose(
        on: Option<On>,
        local_agents: Option<u32>,
        variable: Option<&str>,
        profiles: &Profiles,
        set: &[String],
        clues: Clues<'_>,
    ) -> Result<Self, Failure> {
        // A mistake is an error wherever the job runs, but a plain run reads no file.
        if !set.is_empty() {
            settings::load(set)?;
        }
        let on = match (on, local_agents, variable.filter(|text| !text.is_empty())) {
            (None | Some(On::Local), Some(count), _) => {
                let names = (1..=count).map(|number| format!("n{number}").parse());
                return names
                    .collect::<Result<_, _>>()
                    .map(Self::LocalAgents)
                    .map_err(Failure::launcher);
            }
            (Some(_), Some(_), _) => {
                return Err(Failure::usage("--local-agents runs on this machine: leave out --on"));
            }
            (Some(on), None, _) => on,
            (None, None, Some(text)) if profiles.option.is_none() => On::from_str(
                text.trim(),
                true,
            )
            .map_err(|_| {
                Failure::usage(format!(
                    "MPICTL_ON is {text:?}: write local, cluster, yarn, mesos, batch or kubernetes"
                ))
            })?,
            _ if profiles.named().is_none() && System::detect(clues.variables).is_some() => {
                On::Batch
            }
            _ if profiles.chosen().is_some() => On::Cluster,
            _ => On::Local,
        };
        match on {
            On::Local => Ok(Self::Local),
            On::Cluster => Ok(Self::Cluster(profiles.required()?.into())),
            On::Yarn => Ok(Self::Yarn(yarn::Request::read(&settings::load(set)?)?.into())),
            On::Mesos => Ok(Self::Mesos(mesos::Request::read(&settings::load(set)?)?.into())),
            On::Kubernetes => kubernetes::Request::read(&settings::load(set)?)
                .map(Self::Kubernetes)
                .map_err(Failure::usage),
            On::Batch => Allocation::read(&settings::load(set)?, clues.variables, clues.hosts)
                .map(|allocation| Self::Batch(allocation.into()))
                .map_err(Failure::usage),
        }
    }

    /// Whether a job can be detached.
    pub fn outlives_run(&self) -> bool {
        matches!(self, Self::Cluster(_) | Self::Yarn(_))
    }

    /// Whether nodes are made to measure, and have none of the submitter's files. Ranks then start
    /// in the job directory, and a relative program is shipped to them.
    pub fn has_containers(&self) -> bool {
        matches!(self, Self::Yarn(_) | Self::Mesos(_))
    }

    pub fn is_this_machine(&self) -> bool {
        matches!(self, Self::Local | Self::LocalAgents(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(
        on: Option<On>,
        agents: Option<u32>,
        variable: Option<&str>,
        profiles: &Profiles,
    ) -> Result<Place, Failure> {
        Place::choose(
            on,
            agents,
            variable,
            profiles,
            &[],
            Clues { variables: &|_| None, hosts: None },
        )
    }

    #[test]
    fn each_source_beats_the_ones_after_it() {
        let default = tempfile::NamedTempFile::new().unwrap();
        let cluster = |path: &str| Ok(Place::Cluster(path.into()));
        let mut profiles = Profiles {
            option: Some("option".into()),
            variable: Some("variable".into()),
            default: Some(default.path().into()),
        };
        let agents = Place::LocalAgents(["n1", "n2"].map(|name| name.parse().unwrap()).into());
        assert_eq!(choose(None, Some(2), None, &profiles), Ok(agents));
        assert_eq!(choose(Some(On::Local), None, None, &profiles), Ok(Place::Local));
        assert_eq!(choose(None, None, Some("local"), &profiles), cluster("option"));
        profiles.option = None;
        assert_eq!(choose(None, None, Some("LOCAL"), &profiles), Ok(Place::Local));
        assert_eq!(choose(None, None, Some(""), &profiles), cluster("variable"));
        profiles.variable = None;
        let path = default.path().to_str().unwrap();
        assert_eq!(choose(None, None, None, &profiles), cluster(path));
        drop(default);
        assert_eq!(choose(None, None, None, &profiles), Ok(Place::Local));
    }

    #[test]
    fn a_cluster_that_is_asked_for_never_becomes_this_machine() {
        let none = Profiles::default();
        assert!(choose(Some(On::Cluster), None, None, &none).is_err());
        assert!(choose(Some(On::Cluster), Some(2), None, &none).is_err());
        assert!(choose(None, None, Some("cluster"), &none).is_err());
        assert!(choose(None, None, Some("elsewhere"), &none).is_err());
    }
}
