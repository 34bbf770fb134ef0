//! What runs in each worker's pod: `mpictl kubernetes-worker`.

use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use mpictl_common::units::Size;
use mpictl_proto::v1::{Container, Variable};
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use super::handover;
use super::manifests::{POD_HOST, POD_NAME};
use super::size::PodSize;
use crate::runtime::AgentOptions;
use crate::{ProviderError, Runtime, variable};

pub const COMMAND: &str = "kubernetes-worker";

/// The variables of the pod that are not for its ranks. Any other is, unless the job sets it.
const OWN_VARIABLES: [&str; 4] = ["PWD", "SHLVL", "TMPDIR", "_"];

/// What the coordinator hands over to a worker's pod.
#[derive(Serialize, Deserialize)]
pub struct Instructions {
    /// A join token with one use.
    pub token: String,
    pub size: PodSize,
    pub node_timeout: Duration,
}

/// Runs the pod's agent. It exits by itself if it loses the coordinator, which no other pod replaces.
pub async fn run(runtime: &dyn Runtime) -> Result<(), ProviderError> {
    runtime.start_log(LevelFilter::WARN)?;
    let Instructions { token, size, node_timeout } = handover::receive().await?;
    handover::confirm();
    let options = AgentOptions {
        name: variable(POD_NAME).and_then(|name| name.parse().ok()),
        host: variable(POD_HOST),
        cores: Some(size.cpus),
        memory: Some(Size(size.rank_memory_bytes)),
        gpus: size.gpus,
        join_timeout: Some(node_timeout),
        reconnect_timeout: Some(node_timeout * 2),
        stops_when_idle: true,
        container: Some(Container { default_env: image_variables(), ..Container::default() }),
        ..AgentOptions::default()
    };
    let ended = runtime.run_agent(token.parse().map_err(ProviderError::internal)?, options).await;
    // The settings that the agent's own advice names do not apply in a pod.
    ended.map_err(|error| {
        let text = error.to_string();
        let Some((cause, _)) = text.split_once("; check coordinator.") else { return error };
        ProviderError::internal(format!(
            "{cause}; a NetworkPolicy must let the job's pods reach each other"
        ))
    })
}

/// Lists what the image and the pod's manifest have set.
fn image_variables() -> Vec<Variable> {
    let all = std::env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec()));
    let is_own = |name: &[u8]| {
        name.starts_with(b"MPICTL_POD_") || OWN_VARIABLES.iter().any(|it| it.as_bytes() == name)
    };
    let variable =
        |(name, value): (Vec<u8>, Vec<u8>)| Variable { name: name.into(), value: value.into() };
    all.filter(|(name, _)| !is_own(name)).map(variable).collect()
}
