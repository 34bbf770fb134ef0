//! Tells MPI libraries what they cannot find out themselves, or only slowly: which network to use,
//! whether to yield the CPU, and the node's hardware.
//!
//! We do not know which library a program uses, so each hint sets the variables of all libraries.
//! If the user has set any variable of a hint, we set none of that hint's variables.

mod network;
mod topology;

use mpictl_proto::v1 as pb;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use self::network::Network;
pub use self::network::interface_with;
pub use self::topology::Topology;
use super::environment::Environment;

/// The settings that make a waiting rank yield its CPU. MPICH 4.0 and MVAPICH 4 have none.
const YIELD: [(&str, &str); 4] = [
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
    // At the default of 4096, a rank still spins for most of a time slice.
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "100"),
    ("I_MPI_WAIT_MODE", "1"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
];
/// Variables that we never set, but which show that the user has made a choice about yielding.
const OTHER_WAYS_TO_YIELD: [&str; 2] = ["I_MPI_THREAD_YIELD", "I_MPI_SPIN_COUNT"];

/// The facts about this node from which the network and yielding hints are made.
#[derive(Default)]
pub struct Hints {
    network: Option<Network>,
    /// Whether the agent reached its coordinator over loopback, and the host has no other network.
    offline: bool,
    /// How many ranks of world 0 run on this host, over all of its agents.
    ranks_on_host: usize,
}

impl Hints {
    pub fn new(setup: &pb::Setup, assign: &pb::Assign) -> Self {
        let address = assign.address.as_ref().unwrap_or(&setup.address);
        let network = address.parse().ok().and_then(Network::with_address);
        let offline = network.is_none() && !setup.address.is_empty() && network::is_offline();
        Self { network, offline, ranks_on_host: assign.ranks_on_host as usize }
    }

    /// Adds the hints to the environment of one world's ranks. `spawned` is how many of them run on
    /// this node, or 0 for world 0, whose ranks are already counted.
    pub fn add_to(&self, env: &mut Environment, spawned: usize) {
        network::steer(self.network.as_ref(), env);
        if self.offline {
            network::allow_loopback(env);
        }
        let mut settings = YIELD.iter().map(|(name, _)| *name).chain(OTHER_WAYS_TO_YIELD);
        if usable_cpus().is_some_and(|cpus| self.ranks_on_host + spawned > cpus)
            && settings.all(|name| env.get(name).is_none())
        {
            for (name, value) in YIELD {
                env.set(name, value);
            }
        }
    }
}

/// Counts the CPUs in this process's affinity mask. It ignores `--cores` and cgroup quotas, because
/// yielding helps only ranks that wait for the same CPU.
fn usable_cpus() -> Option<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
    Some((0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).count())
}
