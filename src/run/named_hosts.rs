//! Turns the hosts that a user names, to `run` or to mpiexec, into the hosts of a job. The rule for
//! names is in [`host_names`].

use mpictl_common::host_names;
use mpictl_common::hosts::Hosts;
use mpictl_proto::v1::HostRun;
use mpictl_providers::NodeKind;

use super::place::Place;
use crate::failure::Failure;

/// Returns the value of `Layout.hosts` for these runs. It is empty where the job has only one node.
pub fn resolve(mut runs: Vec<HostRun>, place: &Place) -> Result<Vec<HostRun>, Failure> {
    match place.node_kind() {
        NodeKind::ThisProcess => {
            match runs.iter().find(|it| !host_names::is_this_machine(&it.host)) {
                None => Ok(Vec::new()),
                Some(HostRun { host, .. }) => Err(Failure::launcher(format!(
                    "host {host} is not this machine, and no cluster is chosen: set MPICTL_PROFILE to \
                 reach it, or give mpiexec -launcher fork to stand in for it here"
                ))),
            }
        }
        NodeKind::Containers => Err(Failure::usage(
            "hosts cannot be named for containers: use `mpictl run --constraint host=A,B`",
        )),
        NodeKind::ThisMachine | NodeKind::Hosts => {
            let allocated = place.allocated_hosts().map_or(&[][..], Hosts::as_slice);
            let allocated = || allocated.iter().map(|host| host.name.as_str());
            // An allocation may call this machine by any of its names or addresses.
            let here = allocated().find(|name| host_names::is_this_machine(name));
            let stands_for_here = |host: &str| {
                (host_names::is_loopback(host)
                    || here.is_some() && host_names::is_this_machine(host))
                    && !allocated().any(|name| name.eq_ignore_ascii_case(host))
            };
            for run in runs.iter_mut().filter(|run| stands_for_here(&run.host)) {
                run.host = here.map_or_else(host_names::own_name, str::to_owned);
            }
            Ok(runs)
        }
    }
}
