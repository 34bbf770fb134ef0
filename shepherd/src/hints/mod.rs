//! What an MPI library cannot find out, or only slowly, and the launcher knows. Nobody says which
//! library a program uses, so each hint is given in the variables of all. A user who has set any
//! variable of a subject has decided that subject, and gets none of ours for it.

mod network;
mod topology;

use mpictl_proto::v1 as pb;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use self::network::Network;
pub use self::topology::Topology;
use super::environment::Environment;

/// MPICH 4.0 and MVAPICH 4 have no such setting.
const YIELD: [(&str, &str); 4] = [
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
    // At the default of 4096, a rank still spins for most of a time slice.
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "100"),
    ("I_MPI_WAIT_MODE", "1"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
];
const OTHER_WAYS_TO_YIELD: [&str; 2] = ["I_MPI_THREAD_YIELD", "I_MPI_SPIN_COUNT"];

#[derive(Default)]
pub struct Hints {
    network: Option<Network>,
    /// The agent reached its coordinator over loopback, and the host has no other network.
    offline: bool,
    /// Of world 0, on all agents of this host.
    ranks_on_host: usize,
}

impl Hints {
    pub fn new(setup: &pb::Setup, assign: &pb::Assign) -> Self {
        let network = setup.address.parse().ok().and_then(Network::around);
        let offline = network.is_none() && !setup.address.is_empty() && network::is_offline();
        Self { network, offline, ranks_on_host: assign.ranks_on_host as usize }
    }

    /// `spawned` counts the ranks here of the world that `env` is for, unless that is world 0.
    pub fn add_to(&self, env: &mut Environment, spawned: usize) {
        network::steer(self.network.as_ref(), env);
        if self.offline {
            network::allow_loopback(env);
        }
        let mut settings = YIELD.iter().map(|(name, _)| *name).chain(OTHER_WAYS_TO_YIELD);
        if usable_cpus().is_some_and(|cpus| self.ranks_on_host + spawned > cpus)
            && settings.all(|name| env.get(name).is_none())
        {
            YIELD.iter().for_each(|(name, value)| env.set(name, *value));
        }
    }
}

/// Not what `--cores` or a cgroup's quota says: yielding helps only ranks that wait for one CPU.
fn usable_cpus() -> Option<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
    Some((0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).count())
}
