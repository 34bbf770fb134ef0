//! The variables that lead a rank to the PMIx port. They are written by hand, since the library
//! that would write them is not loaded until a rank uses them.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use mpictl_common::ids::AttemptId;

use crate::environment::Environment;
use crate::sidecar::{SERVER, namespace};

/// The variables that hold the server's address. Each generation of clients reads its own.
const ADDRESSES: [&str; 4] =
    ["PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI3", "PMIX_SERVER_URI21"];
/// The variables that say where Open MPI keeps shared memory. Open MPI 5 calls the first component
/// `sm`, and still takes the old name.
const SHARED_MEMORY: [&str; 3] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
];

/// The version that clients are told the server has, which is not known until one of them connects.
/// Clients from 4.1 on assume this one from `PMIX_SERVER_URI41`. Those of 3.2 would assume 3.0, and then
/// ask for a spawned world's facts in a way that no later server answers.
const SERVER_VERSION: &str = "4.1.0";

/// The values from which a rank's PMIx variables are made.
pub struct PmixVariables {
    pub id: AttemptId,
    pub share: u32,
    /// The name by which the server knows this node.
    pub host: String,
    pub port: u16,
    /// This share's own directory. Open MPI names its files so that two agents on one host would otherwise
    /// share them.
    pub shared_memory: PathBuf,
}

impl PmixVariables {
    pub fn add_to(&self, env: &mut Environment, world: u32) {
        let address = format!("{SERVER}.{};tcp4://127.0.0.1:{}", self.share, self.port);
        ADDRESSES.iter().for_each(|name| env.set(name, address.as_str()));
        env.set("PMIX_NAMESPACE", namespace(self.id, world));
        env.set("PMIX_VERSION", SERVER_VERSION);
        // By this, a client of 3.2 finds which ranks share its node.
        env.set("PMIX_HOSTNAME", self.host.as_str());
        env.set("PMIX_GDS_MODULE", "hash");
        env.set("PMIX_SECURITY_MODE", "native");
        // Open MPI 4 otherwise ignores the server, and runs each rank as a world of one.
        env.set_default("OMPI_MCA_schizo", "ompi");
        // MPICH 5 aborts if it is offered two protocols and not told which to take.
        env.set_default("MPIR_CVAR_PMI_VERSION", "1");
        // This component finds no route to its host's own IPv6 address, and then gives up on the
        // peer. Any two agents may share a host, now or after a spawn.
        env.set_default("OMPI_MCA_reachable", "^netlink");
        let renamed = env.get("OMPI_MCA_btl_sm_backing_directory").is_some();
        for name in &SHARED_MEMORY[usize::from(renamed)..] {
            env.set_default(name, self.shared_memory.as_os_str().as_bytes());
        }
    }
}
