//! What runs in the Job's own pod: `mpictl kubernetes-coordinator`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mpictl_common::trust::DEFAULT_PORT;
use mpictl_common::verdict;
use mpictl_proto::v1::{Remains, Verdict};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;

use super::api::{Api, Kind};
use super::cluster::Cluster;
use super::handover::{self, SENT_BINARY};
use super::manifests::{JobName, Owner, POD_ADDRESS, POD_NAME, POD_UID, Role};
use super::pod_state::Pod;
use super::result;
use super::supply::{Order, Supply};
use crate::cluster_coordinator::{
    CoordinatorSecret, ended_with, is_unwatched, keeps_output, linger, serve_job,
};
use crate::hosting::Hosting;
use crate::link::ProviderMessage;
use crate::runtime::HostedCoordinator;
use crate::{ProviderError, Runtime, variable};

pub const COMMAND: &str = "kubernetes-coordinator";

/// How long the coordinator of a detached job still answers once its result is saved. A command that
/// just missed the result is dialling in this time.
const LATE_CALLER_TIME: Duration = Duration::from_secs(2);
/// How long a coordinator that is told to stop tries to find out why.
const CAUSE_TIMEOUT: Duration = Duration::from_secs(2);

/// What `run` hands over to the coordinator's pod.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Instructions {
    pub secret: CoordinatorSecret,
    pub order: Order,
    /// The Job.
    pub owner: Owner,
    pub node_timeout: Duration,
    /// The pod was sent its binary, and must pass it on to the workers.
    pub sends_binary: bool,
    pub is_detached: bool,
}

/// Runs the job's coordinator until the job has ended and its result is saved.
pub async fn run(runtime: &dyn Runtime) -> Result<(), ProviderError> {
    runtime.start_log(LevelFilter::INFO)?;
    let Instructions { secret, order, owner, node_timeout, sends_binary, is_detached } =
        handover::receive().await?;
    let mut terminated = signal(SignalKind::terminate()).map_err(ProviderError::internal)?;
    let ((api, _), name) = (Cluster::default().open().await?, order.name);
    let binary = match sends_binary {
        true => Some(handover::read_binary(Path::new(SENT_BINARY)).await?),
        false => None,
    };
    let coordinator =
        secret.start_coordinator(name.0, &hosting(node_timeout)?, None, runtime).await?;
    handover::confirm();

    let own_pod =
        ObjectMeta { name: variable(POD_NAME), uid: variable(POD_UID), ..Default::default() };
    let supply = Supply {
        api: api.clone(),
        order,
        owner: Owner::new(Kind::Pod, own_pod),
        binary,
        node_timeout,
    };
    let stopped = async {
        terminated.recv().await;
        end_job(&*coordinator, why_stopped(&api, name).await).await
    };
    let served = tokio::select! {
        served = serve_job(&*coordinator, "the coordinator's pod", |link| supply.provide(link)) => served,
        verdict = stopped => Err(verdict),
    };
    let status = served.unwrap_or_else(ended_with);
    let unwatched = is_unwatched(&status, is_detached);
    let is_kept = keeps_output(&status, is_detached);
    let with_logs = if is_kept { coordinator.remains(status.clone()).await } else { None };
    let remains = with_logs.unwrap_or(Remains { status: Some(status), logs: Vec::new() });
    let saved = result::save(&api, name, &owner, remains).await;
    // The workers hold the output that an attached `run` has not taken yet.
    if !unwatched {
        linger(&*coordinator, false).await;
    }
    if let Err(error) = api.delete_pods(&name.pod_selector(Role::Worker), None).await {
        tracing::info!(%error, "the workers stay until the Job is deleted");
    }
    if unwatched {
        sleep(LATE_CALLER_TIME).await;
        linger(&*coordinator, true).await;
    }
    saved.map_err(|error| {
        ProviderError::internal(format!("the job's result was not saved: {error}"))
    })
}

/// Returns where the coordinator listens. A forwarded port comes in by loopback, so that is every address.
fn hosting(node_timeout: Duration) -> Result<Hosting, ProviderError> {
    let address = variable(POD_ADDRESS).and_then(|text| text.parse::<IpAddr>().ok());
    let address = address.ok_or_else(|| ProviderError::internal("the pod has no address"))?;
    Ok(Hosting {
        listen: if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        },
        ports: DEFAULT_PORT..=DEFAULT_PORT,
        advertise: Some(address.to_string()),
        node_timeout,
    })
}

/// Returns the verdict of a job whose coordinator has been sent SIGTERM.
async fn why_stopped(api: &Api, name: JobName) -> Verdict {
    let pods =
        timeout(CAUSE_TIMEOUT, api.list::<Pod>(Kind::Pod, &name.pod_selector(Role::Coordinator)))
            .await;
    // The pod's account is deleted together with the Job, so a refusal means the same.
    let pod = pods.ok().and_then(Result::ok).and_then(|mut pods| pods.items.pop());
    let cause = pod.and_then(|pod| pod.removal()).unwrap_or("its pod was deleted".into());
    verdict::internal(format!("the job's coordinator was lost: {cause}"))
}

/// Ends the job with this verdict. It returns only if no job has been submitted.
async fn end_job(coordinator: &dyn HostedCoordinator, verdict: Verdict) -> Verdict {
    if coordinator.wanted().has_changed().unwrap_or_default() {
        coordinator.hear(ProviderMessage::Failed(verdict)).await;
        return std::future::pending().await;
    }
    verdict
}
