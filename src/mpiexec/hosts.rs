//! Decides what the hosts on mpiexec's command line mean. They are nodes of a cluster or of a batch
//! allocation, or names for this machine. Under `-launcher fork`, each becomes a local agent. No
//! name is looked up in DNS.

use std::net::IpAddr;

use mpictl_common::hosts::{Host, Hosts};
use mpictl_common::ids::NodeName;
use mpictl_proto::v1 as pb;
use mpictl_providers::{NodeKind, Submitter};
use nix::ifaddrs::getifaddrs;

use super::arguments::Arguments;
use crate::failure::Failure;
use crate::profile::Profiles;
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
    let hosts = match ppn {
        Some(slots) => hosts.with_slots(*slots).map_err(Failure::usage)?,
        None => hosts,
    };
    let slots = hosts.slots().try_into().unwrap_or(u32::MAX);
    let runs = match place.node_kind() {
        NodeKind::ThisProcess => require_this_machine(&hosts).map(|()| Vec::new())?,
        NodeKind::ThisMachine => hosts.runs(),
        NodeKind::Containers => {
            return Err(Failure::usage(
                "hosts cannot be named for containers: use `mpictl run --constraint host=A,B`",
            ));
        }
        NodeKind::Hosts => {
            let named = |run: pb::HostRun| pb::HostRun {
                host: if is_loopback(&run.host) { own_name() } else { run.host },
                ..run
            };
            hosts.runs().into_iter().map(named).collect()
        }
    };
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

/// Fails unless every host is a name or an address of this machine.
fn require_this_machine(hosts: &Hosts) -> Result<(), Failure> {
    let own = own_name();
    let is_local = |host: &str| is_loopback(host) || same_host(host, &own) || is_own_address(host);
    match hosts.as_slice().iter().find(|host| !is_local(host.name.as_str())) {
        None => Ok(()),
        Some(Host { name, .. }) => Err(Failure::launcher(format!(
            "host {name} is not this machine, and no cluster is chosen: set MPICTL_PROFILE to \
             reach it, or give -launcher fork to stand in for it here"
        ))),
    }
}

/// Fails unless this machine has a network interface of this name.
pub fn require_interface(name: &str) -> Result<(), Failure> {
    nix::net::if_::if_nametoindex(name).map(drop).map_err(|_| {
        Failure::usage(format!(
            "-iface: this machine has no interface {name:?}; `ip link` lists them"
        ))
    })
}

fn own_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_loopback(host: &str) -> bool {
    same_host(host, "localhost.localdomain")
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Returns whether two names mean the same host. Either may leave out the domain.
fn same_host(a: &str, b: &str) -> bool {
    let shortens = |short: &str, long: &str| {
        long.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short))
    };
    a.eq_ignore_ascii_case(b) || shortens(a, b) || shortens(b, a)
}

fn is_own_address(host: &str) -> bool {
    host.parse().is_ok_and(|wanted: IpAddr| {
        getifaddrs().into_iter().flatten().filter_map(|interface| interface.address).any(|own| {
            own.as_sockaddr_in().is_some_and(|own| own.ip() == wanted)
                || own.as_sockaddr_in6().is_some_and(|own| own.ip() == wanted)
        })
    })
}
