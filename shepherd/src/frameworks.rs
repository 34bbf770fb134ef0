//! Tells PyTorch and JAX how to find the job. They do not use PMI: each rank reads its number from the
//! environment, and connects to a port of rank 0.

use std::ffi::{CString, NulError};
use std::net::IpAddr;

use mpictl_proto::v1 as pb;

use crate::environment::{Environment, LocalWorld};
use crate::hints::interface_with;

const TORCH_RANK: [&str; 2] = ["RANK", "ROLE_RANK"];
const TORCH_LOCAL_RANK: &str = "LOCAL_RANK";

/// Adds the variables that the ranks of a world share. `own_address` is this node's, or empty.
pub fn add_to(env: &mut Environment, spec: &pb::JobSpec, local: LocalWorld<'_>, own_address: &str) {
    let Some(leader) = local.leader.filter(|leader| leader.port != 0) else { return };
    add_jax(env, spec, leader);
    if spec.torch {
        add_torch(env, spec, local, leader);
        steer_gloo(env, leader, own_address);
    }
}

/// Returns torchrun's entries that differ from one rank to the next.
pub fn of_torch_rank(rank: u32, local_rank: usize) -> Result<Vec<CString>, NulError> {
    let rank = TORCH_RANK.map(|name| format!("{name}={rank}"));
    rank.into_iter().chain([format!("{TORCH_LOCAL_RANK}={local_rank}")]).map(CString::new).collect()
}

/// Lists the GPUs of all local ranks in their order. A script for torchrun picks its own by `LOCAL_RANK`.
pub fn torch_gpus<'a>(devices: impl Iterator<Item = &'a pb::RankDevices>) -> String {
    devices.filter_map(|rank| rank.gpus.as_deref()).collect::<Vec<_>>().join(",")
}

/// Lets `jax.distributed.initialize()` work with no arguments.
fn add_jax(env: &mut Environment, spec: &pb::JobSpec, leader: &pb::Leader) {
    // JAX reads Open MPI's ranks and sizes if this variable exists. Open MPI takes an empty one as unset.
    // Given a value, it would look for a launcher of its own there.
    env.set("OMPI_MCA_orte_hnp_uri", "");
    let pb::Leader { address, port } = leader;
    let host = if address.contains(':') { format!("[{address}]:") } else { format!("{address}:") };
    let chosen = env.get("JAX_COORDINATOR_PORT").filter(|port| !port.is_empty());
    let port = chosen.map_or_else(|| port.to_string().into_bytes(), Vec::from);
    env.set_default("JAX_COORDINATOR_ADDRESS", [host.into_bytes(), port].concat());
    // JAX would take the GPU whose number is the local rank, but a rank sees only its own.
    let gpus = spec.limits.map_or(0, |limits| limits.gpus);
    if gpus > 0 && !spec.torch {
        let all: Vec<_> = (0..gpus).map(|gpu| gpu.to_string()).collect();
        env.set_default("JAX_LOCAL_DEVICE_IDS", all.join(","));
    }
}

/// Sets what torchrun sets.
fn add_torch(
    env: &mut Environment,
    spec: &pb::JobSpec,
    local: LocalWorld<'_>,
    leader: &pb::Leader,
) {
    let restarts = spec.restart.as_ref().map_or(0, |policy| policy.restarts);
    for (name, value) in [
        ("WORLD_SIZE", local.size.to_string()),
        ("LOCAL_WORLD_SIZE", local.local_size.to_string()),
        ("GROUP_RANK", local.node_rank.to_string()),
        ("GROUP_WORLD_SIZE", local.nodes.to_string()),
        ("ROLE_NAME", "default".to_owned()),
        ("ROLE_WORLD_SIZE", local.size.to_string()),
        ("MASTER_ADDR", leader.address.clone()),
        ("MASTER_PORT", leader.port.to_string()),
        ("TORCHELASTIC_RUN_ID", local.id.job.to_string()),
        ("TORCHELASTIC_RESTART_COUNT", local.restarts_spent.to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", restarts.to_string()),
        // Rank 0 must serve the store, since no launcher does.
        ("TORCHELASTIC_USE_AGENT_STORE", "False".to_owned()),
    ] {
        env.set(name, value);
    }
    TORCH_RANK.iter().chain(&[TORCH_LOCAL_RANK]).for_each(|name| env.remove(name));
    env.set_default("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    if local.local_size > 1 {
        env.set_default("OMP_NUM_THREADS", "1");
    }
}

/// Names the interface that leads to the other nodes. Gloo would use the address of the host's name,
/// which is often loopback.
fn steer_gloo(env: &mut Environment, leader: &pb::Leader, own_address: &str) {
    let own = own_address.parse().ok().filter(|ip: &IpAddr| !ip.is_loopback());
    // A node that knows only its loopback address may be on the leader's host.
    if let Some(interface) = own.or(leader.address.parse().ok()).and_then(interface_with) {
        env.set_default("GLOO_SOCKET_IFNAME", interface);
    }
}
