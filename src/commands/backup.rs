//! Implements `mpictl backup`.

use std::path::PathBuf;

use clap::Args;
use futures_util::TryFutureExt;
use mpictl_coordinator::backup::BackupWriter;
use mpictl_proto::v1::BackupRequest;
use mpictl_proto::v1::backups_client::BackupsClient;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use tonic::Response;

use crate::client::{Client, answer, explain_newer_call};
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::run::options::local_path;
use crate::signals::Signals;

#[derive(Args)]
pub struct Backup {
    /// The file to write; it holds the key that controls the cluster
    #[arg(value_parser = local_path())]
    file: PathBuf,
    /// Leave out the jobs' stored output
    #[arg(long)]
    no_logs: bool,
}

impl Backup {
    /// A failure or a signal leaves no draft behind, and an earlier file as it was.
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let mut signals = Signals::listen(&[SIGINT, SIGTERM, SIGHUP])?;
        tokio::select! {
            taken = self.take(profiles) => taken,
            signal = signals.next() => Err(Failure::launcher(format!("the backup was given up at {signal}"))),
        }
    }

    async fn take(&self, profiles: &Profiles) -> Result<(), Failure> {
        let mut writer = BackupWriter::create(&self.file).map_err(Failure::refused)?;
        let client = Client::of_cluster(profiles).await?;
        let explain = |status| explain_newer_call(&client.route, &status, "backup");
        let mut backups =
            BackupsClient::new(client.transport.clone()).max_decoding_message_size(usize::MAX);
        let mut parts = answer(backups.take(BackupRequest { without_logs: self.no_logs }))
            .await
            .map_err(explain)?;
        while let Some(part) =
            answer(parts.message().map_ok(Response::new)).await.map_err(explain)?
        {
            writer.add(&part).map_err(Failure::refused)?;
        }
        writer.finish().map_err(Failure::refused)
    }
}
