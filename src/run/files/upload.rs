//! Sends the coordinator the content that it lacks. Small files go in groups. What a broken connection cuts
//! short is sent again.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use mpictl_common::files::{CHUNK_BYTES, Digest, in_groups};
use mpictl_common::task;
use mpictl_common::transport::MAX_MESSAGE_BYTES;
use mpictl_proto::v1::files_client::FilesClient;
use mpictl_proto::v1::{MissingRequest, PutGroupRequest, PutRequest};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::progress::TransferProgress;
use super::survey::input_error;
use super::{LocalFile, Shipment};
use crate::client::{Client, answer, is_broken};
use crate::run::run_environment::RunEnvironment;

const CALLS_AT_ONCE: usize = 8;
/// How long the coordinator may be unreachable before the upload fails.
const REDIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// The upload fails when the connection breaks this many times in a row with no file finished.
const MAX_BREAKS: usize = 5;
/// A connection that takes nothing for this long counts as broken.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

impl Shipment {
    /// Gives the coordinator the content of the local inputs. If the whole job is on this machine,
    /// it reads them where they are, and nothing is sent. An error names the file and the cause.
    pub async fn send(
        &self,
        client: &mut Client,
        environment: &RunEnvironment,
    ) -> Result<(), String> {
        let lent = |(digest, it): (&Digest, &LocalFile)| {
            environment.lend(*digest, &it.path, it.range.clone())
        };
        if self.contents.iter().all(lent) {
            return Ok(());
        }
        let progress = TransferProgress::default();
        progress.show("sending files", self.upload(client, &progress)).await
    }

    /// Uploads the content, and connects again after each break.
    async fn upload(&self, client: &mut Client, progress: &TransferProgress) -> Result<(), String> {
        let (mut breaks, mut fewest_left) = (0, usize::MAX);
        loop {
            let mut left = self.contents.clone();
            progress.restart();
            // A link may be too slow to finish a group in time, and still carry single files.
            let sends_groups = AtomicBool::new(breaks == 0);
            let Err((digest, status)) =
                upload_missing(client, &mut left, &sends_groups, progress).await
            else {
                return Ok(());
            };
            breaks = if left.len() < fewest_left { 1 } else { breaks + 1 };
            fewest_left = fewest_left.min(left.len());
            let recovered = match breaks {
                ..MAX_BREAKS => client.recover(&status, REDIAL_TIMEOUT).await,
                _ => Err(crate::client::explain(&client.route, &status)),
            };
            if let Err(failure) = recovered {
                let largest = || left.values().max_by_key(|content| content.size());
                let blamed = digest.and_then(|digest| left.get(&digest)).or_else(largest);
                let path = blamed.map(|content| content.path.to_string_lossy());
                return Err(input_error(path.unwrap_or_default(), failure.message));
            }
        }
    }
}

/// Asks which of `left` the coordinator lacks, and uploads those. Removes from `left` whatever the
/// coordinator then holds. An error has the digest of the file that failed, if there was one.
async fn upload_missing(
    client: &Client,
    left: &mut HashMap<Digest, LocalFile>,
    sends_groups: &AtomicBool,
    progress: &TransferProgress,
) -> Result<(), (Option<Digest>, Status)> {
    let mut files =
        FilesClient::new(client.transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let size = |all: &HashMap<Digest, LocalFile>| all.values().map(|content| content.size()).sum();
    let sha256 = left.keys().map(|digest| digest.to_bytes()).collect();
    let missing = answer(files.missing(MissingRequest { sha256, size: size(left) })).await;
    let missing = missing.map_err(|status| (None, status))?.sha256;
    let missing = missing.iter().filter_map(|bytes| left.remove_entry(&Digest::from_bytes(bytes)?));
    *left = missing.collect();
    progress.set_total(size(left));

    let mut all = Vec::from_iter(left.clone());
    all.sort_by_key(|(_, content)| content.size());
    let groups: Vec<_> = match sends_groups.load(Relaxed) {
        true => in_groups(&all, |(_, content)| content.size()).map(<[_]>::to_vec).collect(),
        false => all.into_iter().map(|file| vec![file]).collect(),
    };
    let put = |group: Vec<_>| async move {
        put_all(client, &group, sends_groups, progress).await.map(|()| group)
    };
    let mut puts = stream::iter(groups).map(put).buffer_unordered(CALLS_AT_ONCE);
    loop {
        let before = progress.done();
        match timeout(STALL_TIMEOUT, puts.next()).await {
            Ok(None) => return Ok(()),
            Ok(Some(Ok(group))) => group.iter().for_each(|(digest, _)| drop(left.remove(digest))),
            Ok(Some(Err((digest, status)))) => return Err((Some(digest), status)),
            Err(_) if progress.done() > before => {}
            Err(_) => return Err((None, Status::unavailable("it takes no more data"))),
        }
    }
}

/// Uploads a group of files in one call. If that is refused, each is sent alone, which shows the file at fault,
/// and works with a coordinator that knows no groups.
async fn put_all(
    client: &Client,
    group: &[(Digest, LocalFile)],
    sends_groups: &AtomicBool,
    progress: &TransferProgress,
) -> Result<(), (Digest, Status)> {
    if let [(first, _), _, ..] = group
        && sends_groups.load(Relaxed)
    {
        match put_group(client, group.to_vec()).await {
            Ok(()) => {
                progress.add(group.iter().map(|(_, content)| content.size()).sum());
                return Ok(());
            }
            Err(status) if is_broken(&status) => return Err((*first, status)),
            Err(status) if status.code() == Code::Unimplemented => {
                sends_groups.store(false, Relaxed)
            }
            Err(_) => {}
        }
    }
    for (digest, content) in group {
        put(client, *digest, content.clone(), progress)
            .await
            .map_err(|status| (*digest, status))?;
    }
    Ok(())
}

async fn put_group(client: &Client, group: Vec<(Digest, LocalFile)>) -> Result<(), Status> {
    let read = |(digest, content): (Digest, LocalFile)| {
        let mut data = vec![0; content.size() as usize];
        File::open(&content.path)?.read_exact_at(&mut data, content.range.start)?;
        Ok(PutRequest { sha256: digest.to_bytes(), size: content.size(), data: data.into() })
    };
    let contents = task::blocking(move || group.into_iter().map(read).collect::<io::Result<_>>());
    let contents =
        contents.await?.map_err(|error| Status::failed_precondition(error.to_string()))?;
    FilesClient::new(client.transport.clone())
        .put_group(PutGroupRequest { contents })
        .await
        .map(drop)
}

/// Uploads one file in chunks.
pub(super) async fn put(
    client: &Client,
    digest: Digest,
    content: LocalFile,
    progress: &TransferProgress,
) -> Result<(), Status> {
    let (size, LocalFile { path, range }) = (content.size(), content);
    let (chunks, outbound) = mpsc::channel(1);
    let read = async move {
        let file = Arc::new(task::blocking(move || File::open(path)).await??);
        for offset in (0..size).step_by(CHUNK_BYTES) {
            let mut data = vec![0; (size - offset).min(CHUNK_BYTES as u64) as usize];
            let file = Arc::clone(&file);
            let read = move || file.read_exact_at(&mut data, range.start + offset).map(|()| data);
            let data = task::blocking(read).await??;
            progress.add(data.len() as u64);
            let request = PutRequest { sha256: digest.to_bytes(), size, data: Bytes::from(data) };
            if chunks.send(request).await.is_err() {
                break;
            }
        }
        io::Result::Ok(())
    };
    let mut files = FilesClient::new(client.transport.clone());
    tokio::select! {
        biased;
        Err(error) = read => Err(Status::failed_precondition(error.to_string())),
        stored = files.put(ReceiverStream::new(outbound)) => stored.map(drop),
    }
}
