//! Decides what the hosts on mpiexec's command line mean. They are nodes of a cluster or of a batch
//! allocation, or names for this machine. Under `-launcher fork`, each becomes a local agent. No
//! name is looked up in DNS.

use mpictl_common::hosts::{self, Host, Hosts};
use mpictl_common::ids::NodeName;
use mpictl_proto::v1 as pb;
use mpictl_providers::{NodeKind, Submitter};

use super::arguments::{Arguments, Program};
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::run::named_hosts;
use crate::run::options::MAX_LOCAL_AGENTS;
use crate::run::place::Place;

/// Chooses where the job runs. The default profile is never used, so that logging in to a cluster
/// does not send a build's tests there.
pub fn place(arguments: &Arguments, profiles: Profiles) -> Result<Place, Failure> {
    match &arguments.hosts {
        Some(hosts) if arguments.fork => agents(hosts).map(Place::local_agents),
        None if arguments.fork => Ok(Place::local()),
        _ => {
            let option = arguments.profile.clone().or(profiles.option);
            let profiles = Profiles { option, default: None, ..profiles };
            let variable = std::env::var_os("MPICTL_ON").unwrap_or_default();
            let submitter = Submitter { hosts: arguments.hosts.as_ref(), ..Submitter::default() };
            Place::choose(None, None, Some(&variable.to_string_lossy()), &profiles, &[], submitter)
        }
    }
}

/// Returns how ranks are dealt to nodes, and the number of slots, which is the default for `-n`.
pub fn layout(arguments: &Arguments, place: &Place) -> Result<(pb::Layout, u32), Failure> {
    let Arguments { hosts, ppn, oversubscribe, .. } = arguments;
    let Some(hosts) = hosts.clone().or_else(|| place.allocated_hosts().cloned()) else {
        let layout = pb::Layout {
            ranks_per_node: ppn.filter(|_| !place.is_this_machine()),
            oversubscribe: (*oversubscribe && !place.has_containers()) || place.is_this_machine(),
            ..Default::default()
        };
        return Ok((layout, ppn.unwrap_or(1)));
    };
    let with_ppn = |hosts: &Hosts| match ppn {
        Some(slots) => hosts.clone().with_slots(*slots).map_err(Failure::usage),
        None => Ok(hosts.clone()),
    };
    let hosts = with_ppn(&hosts)?;
    let slots = hosts.slots().try_into().unwrap_or(u32::MAX);
    let mut runs = hosts.runs();
    if arguments.programs.iter().any(|program| program.hosts.is_some()) {
        let of_program = |program: &Program| {
            let own = with_ppn(program.hosts.as_ref().unwrap_or(&hosts))?;
            Ok((own.runs(), program.ranks.or(program.slots(*ppn)).unwrap_or(slots)))
        };
        let each: Result<Vec<_>, Failure> = arguments.programs.iter().map(of_program).collect();
        runs = hosts::in_sequence(each?).map_err(Failure::usage)?;
    }
    // Under `-launcher fork`, each host is the name of its own agent.
    if place.node_kind() != NodeKind::ThisMachine {
        runs = named_hosts::resolve(runs, place)?;
    }
    // Free cores are not checked, because the slots say how many ranks each host can take.
    Ok((pb::Layout { hosts: runs, oversubscribe: true, ..Default::default() }, slots))
}

/// Returns the names of the local agents for `-launcher fork`: one for each distinct host.
fn agents(hosts: &Hosts) -> Result<Vec<NodeName>, Failure> {
    let mut names: Vec<NodeName> = Vec::new();
    for Host { name, .. } in hosts.as_slice() {
        if !names.iter().any(|known| known.as_str().eq_ignore_ascii_case(name.as_str())) {
            names.push(name.clone());
        }
        if names.len() as i64 > MAX_LOCAL_AGENTS {
            return Err(Failure::usage(format!(
                "-launcher fork takes at most {MAX_LOCAL_AGENTS} hosts"
            )));
        }
    }
    Ok(names)
}

/// Fails unless this machine has a network interface of this name.
pub fn require_interface(name: &str) -> Result<(), Failure> {
    nix::net::if_::if_nametoindex(name).map(drop).map_err(|_| {
        Failure::usage(format!(
            "-iface: this machine has no interface {name:?}; `ip link` lists them"
        ))
    })
}
