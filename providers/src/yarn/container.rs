//! What runs in YARN's containers: `mpictl yarn-master` and `mpictl yarn-worker`.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::time::{Duration, Instant};

use mpictl_common::units::Size;
use mpictl_proto::v1::{Container, JobStatus, Variable, Verdict};
use prost::Message;
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;

use super::java::variable;
use super::master::{Master, WorkerSecret, archive_link};
use super::{allocator, secret, succession};
use crate::cluster_coordinator::{
    CoordinatorSecret, ended_with, is_unwatched, keeps_output, linger, serve_job,
};
use crate::hosting::Hosting;
use crate::runtime::{AgentOptions, HostedCoordinator};
use crate::{ProviderError, Runtime};

pub const MASTER_COMMAND: &str = "yarn-master";
pub const WORKER_COMMAND: &str = "yarn-worker";

/// The variables of the container that ranks get, whatever the job has under those names.
const CONTAINER_VARIABLES: [&str; 3] = ["CONTAINER_ID", "LOCAL_DIRS", "LOG_DIRS"];
/// Those that ranks get unless the job sets them.
const DEFAULT_VARIABLES: [&str; 2] = ["HADOOP_CONF_DIR", "HADOOP_USER_NAME"];
/// The file in the container's directory that holds the ranks' tokens.
const TOKEN_FILE: &str = "rank_tokens";
/// Within this time of its first connection to a new master, a client has made all of them.
const REDIAL_TIME: Duration = Duration::from_secs(5);

/// Runs the ApplicationMaster, which holds the job's coordinator.
pub async fn run_master(runtime: &dyn Runtime) -> Result<(), ProviderError> {
    runtime.start_log(LevelFilter::INFO)?;
    let master = Master::start()?;
    let secret: CoordinatorSecret = secret::of_container()?;
    let hosting = Hosting { advertise: Some(master.host.clone()), ..master.brief.hosting.clone() };
    let job = master.brief.application.job_id();
    let lasting = master.lasting_state().await?;
    let has_state = lasting.is_some();
    let coordinator = secret.start_coordinator(job, &hosting, lasting, runtime).await?;

    let began = Instant::now();
    let status = serve(&master, &*coordinator, has_state).await.unwrap_or_else(ended_with);
    let unwatched = is_unwatched(&status, master.brief.detached);
    // The job may have ended before its users have found this master.
    if has_state && master.attempt > 1 && began.elapsed() < hosting.node_timeout {
        if !unwatched {
            let _ = timeout(hosting.node_timeout, coordinator.user_came()).await;
        }
        sleep(REDIAL_TIME).await;
    }
    linger(&*coordinator, unwatched).await;
    // A command that comes later would be cut off by this process's exit. Once refused, it asks YARN instead.
    coordinator.close_port();
    let is_kept = keeps_output(&status, master.brief.detached);
    let remains = if is_kept { coordinator.remains(status.clone()).await } else { None };
    let remains = remains.map(|remains| remains.encode_to_vec());
    Ok(master.finish(&status, remains.as_deref()).await?)
}

/// Registers with YARN, waits for the job, and keeps it supplied with containers until it ends.
async fn serve(
    master: &Master,
    coordinator: &dyn HostedCoordinator,
    has_state: bool,
) -> Result<JobStatus, Verdict> {
    let page = tokio::net::TcpListener::bind((master.brief.hosting.listen, 0))
        .await
        .and_then(|it| Ok((it.local_addr()?.port(), it)));
    let mut tracking_url = String::new();
    if let Ok((port, listener)) = page {
        coordinator.serve_page(listener);
        tracking_url = format!("http://{}:{port}/", master.host);
    }
    let kept = master.register(coordinator.port(), &tracking_url, has_state).await?;
    let title = format!("the ApplicationMaster at {}:{}", master.host, coordinator.port());
    serve_job(coordinator, &title, |link| allocator::provide(master, kept, link)).await
}

/// Runs the agent of one container, as the master's secret describes it.
pub async fn run_worker(runtime: &dyn Runtime) -> Result<(), ProviderError> {
    runtime.start_log(LevelFilter::WARN)?;
    let WorkerSecret {
        token,
        node,
        host,
        cores,
        memory_bytes,
        gpus,
        attributes,
        archives,
        address_file,
    } = secret::of_container()?;
    let log_dirs = std::env::var("LOG_DIRS").unwrap_or_default();
    let options = AgentOptions {
        name: Some(node.parse().map_err(ProviderError::internal)?),
        host: Some(host),
        cores: Some(cores),
        memory: Some(Size(memory_bytes)),
        gpus,
        attributes,
        container: Some(offer_to_job(&archives)?),
        locator: address_file.map(succession::locator),
        flat_log_dir: log_dirs.split(',').find(|dir| !dir.is_empty()).map(Into::into),
        ..AgentOptions::default()
    };
    runtime.run_agent(token.parse().map_err(ProviderError::internal)?, options).await
}

/// Describes what this container offers to the job, and writes the token file for its ranks.
fn offer_to_job(archives: &[u32]) -> Result<Container, ProviderError> {
    let own =
        |name: &'static str| Some(Variable { name: name.into(), value: variable(name)?.into() });
    let tokens = secret::write_tokens_alone(Path::new(TOKEN_FILE))?.into_os_string().into_vec();
    let tokens = Variable { name: secret::FILE_VARIABLE.into(), value: tokens.into() };
    let unpacked = |index: &u32| {
        let dir = std::fs::canonicalize(archive_link(*index)).ok()?;
        Some((*index, dir.into_os_string().into_vec().into()))
    };
    Ok(Container {
        env: CONTAINER_VARIABLES.into_iter().filter_map(own).chain([tokens]).collect(),
        default_env: DEFAULT_VARIABLES.into_iter().filter_map(own).collect(),
        unpacked_archives: archives.iter().filter_map(unpacked).collect(),
        ..Container::default()
    })
}
