//! The options that name hosts, or say how to reach them.

use std::path::Path;

use mpictl_common::hosts::Hosts;

use super::Owner::{Both, Hydra, OpenMpi};
use super::{Row, accepted, applied, refused};
use crate::mpiexec::parser::Line;
use crate::mpiexec::values::{Values, choose, set, set_once};

/// The values of `-launcher`, and whether each starts local agents. Those that name a batch system
/// change nothing, because an allocation is found and used without them.
const LAUNCHERS: &[(&str, bool)] = &[
    ("fork", true),
    ("ssh", false),
    ("rsh", false),
    ("slurm", false),
    ("lsf", false),
    ("sge", false),
    ("pbs", false),
];

pub const ROWS: &[Row] = &[
    applied("host hosts hostlist machine machines machinelist", 1, Both, list),
    applied("H", 1, OpenMpi, list),
    applied("f hostfile machinefile", 1, Both, |line, values| {
        let hosts = line.all.placement.read_host_file(Path::new(&values.word()?))?;
        set_once(&mut line.own_hosts().file, hosts)
    }),
    applied("default-hostfile", 1, OpenMpi, |line, values| {
        set_once(&mut line.default_host_file, values.word()?.into())
    }),
    refused("add-host add-hostfile", 1, OpenMpi, "name every host with --host or --hostfile"),
    applied("launcher bootstrap", 1, Hydra, |line, values| {
        set(&mut line.all.fork, choose(&values.text()?, LAUNCHERS)?)
    }),
    applied("rmk", 1, Hydra, |_, values| {
        choose(&values.text()?, &["user", "slurm", "lsf", "sge", "pbs"].map(|name| (name, ())))
    }),
    applied("--profile", 1, Both, |line, values| set(&mut line.all.profile, Some(values.path()?))),
    applied("iface", 1, Hydra, |line, values| {
        let name = values.text()?;
        line.all.variables.assign("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE", &name);
        set_once(&mut line.all.interface, name)
    }),
    // No ssh is run, no name is looked up, and agents dial the coordinator.
    accepted("launcher-exec bootstrap-exec bootstrap-exec-args localhost", 1, Hydra),
    accepted("disable-x enable-hostname-propagation", 0, Hydra),
    accepted("launch-agent", 1, OpenMpi),
    accepted("do-not-resolve fwd-mpirun-port use-regexp novm hetero-nodes", 0, OpenMpi),
    refused(
        "enable-x",
        0,
        Hydra,
        "write -genv DISPLAY HOST:0, with a display that the nodes reach",
    ),
    refused(
        "disable-hostname-propagation",
        0,
        Hydra,
        "write -iface NAME to choose the network that MPI uses",
    ),
    refused("rankmap", 1, Hydra, "list the hosts in the order of the ranks, as in -hosts a,b:2,a"),
    refused("order-nodes", 1, Hydra, "list the hosts in the order that you want"),
    refused("max-vm-size", 1, OpenMpi, "name only the hosts that the job may use, with --host"),
];

fn list(line: &mut Line, values: &mut Values) -> Result<(), String> {
    let hosts = Hosts::parse_list(&values.text()?).map_err(|error| error.to_string())?;
    line.own_hosts().listed.extend_from_slice(hosts.as_slice());
    Ok(())
}
