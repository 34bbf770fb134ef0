//! Where a job runs: on a standing cluster, or under a provider. The choice is made once, from what
//! the user said, and never from what happens to be reachable.

use std::path::PathBuf;
use std::sync::Arc;

use mpictl_common::hosts::Hosts;
use mpictl_common::ids::NodeName;
use mpictl_providers::local::{LocalAgents, LocalProvider};
use mpictl_providers::settings::Settings;
use mpictl_providers::{Deployer, NodeKind, PROVIDERS, Provider, Submitter};

use super::environment::Destination;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::settings;

/// The value of `--on` for a standing cluster. Every other value is a provider's name.
const CLUSTER: &str = "cluster";

#[derive(Debug, Clone)]
pub enum Place {
    /// The job goes to the standing cluster of this profile.
    Cluster(PathBuf),
    /// This provider gets the job a coordinator and agents of its own, with these settings.
    Provider(&'static dyn Provider, Arc<dyn Deployer>),
}

/// Lists the values of `--on`. The standing cluster comes after this machine.
pub fn names() -> Vec<&'static str> {
    let mut names: Vec<_> = PROVIDERS.iter().map(|provider| provider.name()).collect();
    names.insert(1, CLUSTER);
    names
}

/// Names the places whose coordinator is not inside `run`, for a message.
pub fn where_jobs_outlive_run() -> String {
    let able = PROVIDERS.iter().filter(|it| it.can_detach()).map(|it| it.title());
    one_of(&["a standing cluster"].into_iter().chain(able).collect::<Vec<_>>())
}

impl Place {
    /// Returns this machine, with one agent inside this process.
    pub fn local() -> Self {
        Self::Provider(&LocalProvider, Arc::new(LocalAgents::InProcess))
    }

    /// Returns this machine, with an agent of each name as a child process.
    pub fn local_agents(names: Vec<NodeName>) -> Self {
        Self::Provider(&LocalProvider, Arc::new(LocalAgents::Children(names)))
    }

    /// Takes the first of: `--on` or `--local-agents`, `--profile`, `MPICTL_ON`, `MPICTL_PROFILE`, an
    /// allocation that we are inside, the default profile, and this machine.
    ///
    /// `variable` is the value of `MPICTL_ON`, and `set` holds the values of `--set`.
    pub fn choose(
        on: Option<&str>,
        local_agents: Option<u32>,
        variable: Option<&str>,
        profiles: &Profiles,
        set: &[String],
        submitter: Submitter<'_>,
    ) -> Result<Self, Failure> {
        // A mistake is an error wherever the job runs, but a plain run reads no file.
        if !set.is_empty() {
            settings::load(set)?;
        }
        if let Some(count) = local_agents {
            if on.is_some_and(|on| !on.eq_ignore_ascii_case(LocalProvider.name())) {
                return Err(Failure::usage("--local-agents runs on this machine: leave out --on"));
            }
            let names = (1..=count).map(|number| format!("n{number}").parse());
            let names = names.collect::<Result<_, _>>().map_err(Failure::launcher)?;
            return Ok(Self::local_agents(names));
        }
        let variable = variable.filter(|text| !text.is_empty() && profiles.option.is_none());
        let provider = match on.or(variable) {
            Some(name) if name.trim().eq_ignore_ascii_case(CLUSTER) => None,
            // The parser has checked `--on`, so an unknown name came from the variable.
            Some(name) => Some(mpictl_providers::named(name.trim()).ok_or_else(|| {
                Failure::usage(format!("MPICTL_ON is {name:?}: write {}", one_of(&names())))
            })?),
            None if profiles.named().is_some() => None,
            None => match mpictl_providers::detect(submitter.variables) {
                None if profiles.chosen().is_none() => return Ok(Self::local()),
                detected => detected,
            },
        };
        let Some(provider) = provider else {
            return Ok(Self::Cluster(profiles.required()?.into()));
        };
        let settings = match provider.setting_keys() {
            [] => Settings::new([]),
            _ => settings::load(set)?,
        };
        Ok(Self::Provider(provider, provider.configure(&settings, submitter)?))
    }

    /// Returns the provider with its settings. A standing cluster has none.
    pub fn deployer(&self) -> Option<&dyn Deployer> {
        match self {
            Self::Cluster(_) => None,
            Self::Provider(_, deployer) => Some(&**deployer),
        }
    }

    /// Refuses `option` unless a job here can outlive its `run`.
    pub fn require_detaching(&self, option: &str) -> Result<(), Failure> {
        if !matches!(self, Self::Provider(provider, _) if !provider.can_detach()) {
            return Ok(());
        }
        Err(Failure::usage(format!(
            "{option} needs {}: elsewhere a job ends with its `mpictl run`",
            where_jobs_outlive_run()
        )))
    }

    pub fn node_kind(&self) -> NodeKind {
        self.deployer().map_or(NodeKind::Hosts, Deployer::node_kind)
    }

    /// Returns the hosts and slots of the allocation that the job runs in, if it runs in one.
    pub fn allocated_hosts(&self) -> Option<&Hosts> {
        self.deployer()?.allocated_hosts()
    }

    /// Says whether nodes are sized for the job, and have none of the submitter's files. Ranks then
    /// start in the job directory, and a program with a relative path is shipped to them.
    pub fn has_containers(&self) -> bool {
        self.node_kind() == NodeKind::Containers
    }

    pub fn destination(&self) -> Destination {
        if self.is_this_machine() {
            Destination::ThisHost
        } else if self.deployer().is_some_and(Deployer::has_image) {
            Destination::Image
        } else {
            Destination::OtherHosts
        }
    }

    pub fn is_this_machine(&self) -> bool {
        matches!(self.node_kind(), NodeKind::ThisProcess | NodeKind::ThisMachine)
    }
}

/// Joins words as in "a, b or c".
fn one_of(words: &[&str]) -> String {
    match words {
        [most @ .., last] if !most.is_empty() => format!("{} or {last}", most.join(", ")),
        _ => words.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the chosen place as its `Debug` text, by which places can be compared.
    fn choose(
        on: Option<&str>,
        agents: Option<u32>,
        variable: Option<&str>,
        profiles: &Profiles,
    ) -> Result<String, Failure> {
        let submitter = Submitter { variables: &|_| None, hosts: None };
        Place::choose(on, agents, variable, profiles, &[], submitter).map(shown)
    }

    fn shown(place: Place) -> String {
        format!("{place:?}")
    }

    #[test]
    fn each_source_beats_the_ones_after_it() {
        let default = tempfile::NamedTempFile::new().unwrap();
        let cluster = |path: &str| Ok(shown(Place::Cluster(path.into())));
        let local = Ok(shown(Place::local()));
        let mut profiles = Profiles {
            option: Some("option".into()),
            variable: Some("variable".into()),
            default: Some(default.path().into()),
        };
        let agents = Place::local_agents(["n1", "n2"].map(|name| name.parse().unwrap()).into());
        assert_eq!(choose(None, Some(2), None, &profiles), Ok(shown(agents)));
        assert_eq!(choose(Some("local"), None, None, &profiles), local);
        assert_eq!(choose(None, None, Some("local"), &profiles), cluster("option"));
        profiles.option = None;
        assert_eq!(choose(None, None, Some("LOCAL"), &profiles), local);
        assert_eq!(choose(None, None, Some(""), &profiles), cluster("variable"));
        profiles.variable = None;
        let path = default.path().to_str().unwrap();
        assert_eq!(choose(None, None, None, &profiles), cluster(path));
        drop(default);
        assert_eq!(choose(None, None, None, &profiles), local);
    }

    #[test]
    fn a_cluster_that_is_asked_for_never_becomes_this_machine() {
        let none = Profiles::default();
        assert!(choose(Some("cluster"), None, None, &none).is_err());
        assert!(choose(Some("cluster"), Some(2), None, &none).is_err());
        assert!(choose(None, None, Some("cluster"), &none).is_err());
        assert!(choose(None, None, Some("elsewhere"), &none).is_err());
    }

    #[test]
    fn refusals_list_the_places_that_would_do() {
        let unknown = choose(None, None, Some("x"), &Profiles::default()).unwrap_err().message;
        assert!(unknown.ends_with("write local, cluster, yarn, mesos, batch or kubernetes"));
        let attached = Place::local().require_detaching("--detach").unwrap_err().message;
        assert!(attached.starts_with("--detach needs a standing cluster, YARN or Kubernetes: "));
    }
}
