//! What runs in YARN's containers: `mpictl yarn-master` and `mpictl yarn-worker`.

use std::time::Duration;

use mpictl_agent::{Config, Join};
use mpictl_common::trust::Key;
use mpictl_common::units::Size;
use mpictl_common::verdict;
use mpictl_proto::v1::{JobStatus, Reason, Verdict};
use mpictl_providers::hosting::Hosting;
use mpictl_providers::yarn::{Master, MasterSecret, WorkerSecret, of_container};
use prost::Message;
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;

use crate::commands::daemon;
use crate::failure::Failure;
use crate::hosted::Hosted;

/// From registering until the client, which is asking YARN for our address, has dialled.
const CLIENT_PATIENCE: Duration = Duration::from_secs(120);
/// After the job's end, for an attached client to take the rest of its output, and for other
/// commands to get their last answers.
const ATTACHED_LINGER: Duration = Duration::from_secs(300);
const DETACHED_LINGER: Duration = Duration::from_secs(5);

pub async fn master() -> Result<(), Failure> {
    daemon::Logging::default().start(LevelFilter::INFO)?;
    let master = Master::start()?;
    let MasterSecret { ca_key_pem, user, enrolment } = of_container()?;
    let hosting = Hosting { advertise: Some(master.host.clone()), ..master.brief.hosting.clone() };
    let hosted =
        Hosted::open(&hosting, Key::from_pem(&ca_key_pem).map_err(Failure::launcher)?).await?;
    let user = user.parse().map_err(Failure::launcher)?;
    hosted
        .trust
        .expect_user(user, enrolment, CLIENT_PATIENCE * 10)
        .await
        .map_err(Failure::launcher)?;

    let status = serve(&master, &hosted).await.unwrap_or_else(|verdict| JobStatus {
        state: verdict::final_state(&verdict).into(),
        verdict: Some(verdict),
        ..JobStatus::default()
    });
    let unwatched = master.brief.detached
        || status.verdict.as_ref().is_some_and(|it| it.reason() == Reason::ClientLost);
    let _ = timeout(
        if unwatched { DETACHED_LINGER } else { ATTACHED_LINGER },
        hosted.trust.users_gone(),
    )
    .await;
    let remains = match unwatched {
        true => hosted
            .coordinator
            .remains(status.clone())
            .await
            .ok()
            .map(|remains| remains.encode_to_vec()),
        false => None,
    };
    Ok(master.finish(&status, remains.as_deref()).await?)
}

async fn serve(master: &Master, hosted: &Hosted) -> Result<JobStatus, Verdict> {
    let page = tokio::net::TcpListener::bind((master.brief.hosting.listen, 0))
        .await
        .and_then(|it| Ok((it.local_addr()?.port(), it)));
    let tracking_url = page.map(|(port, listener)| {
        hosted.coordinator.serve_page(listener);
        format!("http://{}:{port}/", master.host)
    });
    master.register(hosted.port, &tracking_url.unwrap_or_default()).await?;
    // A client that is connected may be uploading files.
    let deserted = async {
        sleep(CLIENT_PATIENCE).await;
        hosted.trust.users_gone().await;
    };
    tokio::select! {
        biased;
        () = hosted.submitted() => {}
        () = deserted => {
            let (host, port) = (&master.host, hosted.port);
            return Err(verdict::internal(format!("no `mpictl run` gave the ApplicationMaster at {host}:{port} its job")));
        }
    }
    let ended = async { drop(hosted.coordinator.end_of_job().await) };
    hosted.provide(ended, |link| master.provide(link)).await;
    hosted.coordinator.end_of_job().await.map_err(|status| verdict::internal(status.message()))
}

pub async fn worker() -> Result<(), Failure> {
    daemon::Logging::default().start(LevelFilter::WARN)?;
    let WorkerSecret { token, node, host, cores, memory_bytes, gpus, attributes } = of_container()?;
    let log_dirs = std::env::var("LOG_DIRS").unwrap_or_default();
    let config = Config {
        name: Some(node.parse().map_err(Failure::launcher)?),
        host: Some(host),
        cores: Some(cores),
        memory: Some(Size(memory_bytes)),
        gpus,
        attributes,
        log_dir: log_dirs.split(',').find(|dir| !dir.is_empty()).map(Into::into),
        flat_logs: true,
        ..crate::commands::agent::base_config()
    };
    let join = Join::Token(Some(token.parse().map_err(Failure::launcher)?));
    mpictl_agent::run(config, join, daemon::shutdown()?).await.map_err(Failure::launcher)
}
