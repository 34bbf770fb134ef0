//! The `Files` service. It checks who may move which files, and leaves storing and relaying them to
//! `crate::files`.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use mpictl_common::files::{Digest, MAX_ENTRIES, is_group};
use mpictl_common::identity::Identity;
use mpictl_common::ids::{AttemptId, JobId, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_proto::v1::files_server::Files;
use mpictl_proto::v1::{self as pb, file_request};
use tokio::time::timeout;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::first_message;
use crate::Coordinator;
use crate::files::{InputError, InputStore};

/// An upload that holds room and is silent for this long is dropped.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a submission waits for the copy of its uploads.
const COPY_WAIT: Duration = Duration::from_secs(3);
/// How long a part of a result waits for the client's receipt. After this, the node is told to send
/// it again, perhaps to a new client.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(20);

impl From<InputError> for Status {
    fn from(error: InputError) -> Self {
        Self::failed_precondition(error.to_string())
    }
}

impl Coordinator {
    /// Serves a file of this process's own user to nodes from where it lies, so that it needs no
    /// upload. A coordinator with a state directory ignores this.
    pub fn lend(&self, user: &UserName, digest: Digest, path: PathBuf, range: Range<u64>) {
        self.inputs.lend(user, digest, path, range);
    }

    /// Copies a detached job's uploads for a successor. A large copy goes on after this has returned.
    pub(super) async fn copy_inputs(&self, user: &UserName, spec: &Spec) {
        if let Some(copies) = self.input_copies.clone().filter(|_| spec.message().detached) {
            let (inputs, user, spec) = (self.inputs.clone(), user.clone(), spec.clone());
            let copying = task::spawn(async move { copies.save(&inputs, &user, &spec).await });
            let _ = timeout(COPY_WAIT, copying).await;
        }
    }

    /// Reads one chunk of a file that the job's specification lists. If the copy is gone, the job's
    /// client is asked for a new one, and the node is told to call again.
    async fn read(
        &self,
        job: JobId,
        user: UserName,
        spec: &Spec,
        at: pb::ReadChunk,
    ) -> Result<Bytes, Status> {
        let ((digest, size), inputs) = (content(spec, at)?, self.inputs.clone());
        if let Some(copies) = self.input_copies.clone().filter(|_| !inputs.has(&user, digest)) {
            // The loading goes on if this node stops waiting for it.
            let (inputs, user) = (inputs.clone(), user.clone());
            let _ = task::spawn(async move { copies.load(&inputs, &user).await }).await;
        }
        match on_disk(move || inputs.read(&user, digest, size, at.offset)).await? {
            Err(InputError::Gone) if !spec.message().detached => {
                Err(match self.suppliers.ask(job, digest).await {
                    Ok(()) => Status::aborted("the job's client is sending it again"),
                    Err(None) => InputError::Gone.into(),
                    Err(Some(cause)) => Status::failed_precondition(format!(
                        "the coordinator's copy of it was damaged or removed, and it could not be \
                         sent again: {cause}"
                    )),
                })
            }
            read => Ok(read?),
        }
    }

    /// Checks the copy of a file that a node found wrong. The node then reads the file again.
    async fn check(&self, user: UserName, spec: &Spec, at: pb::ReadChunk) -> Result<(), Status> {
        let ((digest, _), inputs, now) = (content(spec, at)?, self.inputs.clone(), Instant::now());
        match on_disk(move || inputs.check(&user, digest, now)).await? {
            Ok(()) | Err(InputError::Gone) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Reads a group of whole files that the job's specification lists.
    async fn read_group(
        &self,
        user: UserName,
        spec: &Spec,
        group: pb::ReadGroup,
    ) -> Result<Bytes, Status> {
        let contents = group.entries.iter().map(|at| content(spec, *at));
        let (contents, inputs) = (contents.collect::<Result<Vec<_>, _>>()?, self.inputs.clone());
        check_group(contents.iter().map(|(_, size)| *size))?;
        let read = move |(digest, size)| inputs.read(&user, digest, size, 0);
        let all = on_disk(move || contents.into_iter().map(read).collect::<Result<Vec<_>, _>>());
        Ok(all.await??.concat().into())
    }

    /// Does work that takes room within the user's limit, and gives it the content that live jobs need only if
    /// it fails without that.
    async fn with_room<T: Send + 'static>(
        &self,
        user: UserName,
        work: impl Fn(&InputStore, &UserName, Option<&HashSet<Digest>>) -> Result<T, InputError>
        + Clone
        + Send
        + Sync
        + 'static,
    ) -> Result<T, Status> {
        let attempt = |needed: Option<HashSet<Digest>>| {
            let (work, inputs, user) = (work.clone(), self.inputs.clone(), user.clone());
            on_disk(move || work(&inputs, &user, needed.as_ref()))
        };
        match attempt(None).await? {
            Err(InputError::OverLimit(_)) => {
                Ok(attempt(Some(self.engine.needed_inputs(user.clone()).await?)).await??)
            }
            done => Ok(done?),
        }
    }
}

#[tonic::async_trait]
impl Files for Coordinator {
    type CollectStream = BoxStream<pb::NumberedParcel>;
    type SupplyStream = BoxStream<pb::WantedContent>;

    async fn missing(
        &self,
        request: Request<pb::MissingRequest>,
    ) -> Result<Response<pb::MissingResponse>, Status> {
        let (user, inputs) = (Identity::user(&request)?.name, self.inputs.clone());
        let pb::MissingRequest { sha256, size } = request.into_inner();
        if sha256.len() > MAX_ENTRIES {
            return Err(Status::invalid_argument(mpictl_common::files::too_many()));
        }
        let wanted = sha256.iter().map(|bytes| digest(bytes)).collect::<Result<_, _>>()?;
        let missing = on_disk(move || inputs.missing(&user, wanted, size)).await??;
        let sha256 = missing.into_iter().map(Digest::to_bytes).collect();
        Ok(Response::new(pb::MissingResponse { sha256 }))
    }

    async fn put(
        &self,
        request: Request<Streaming<pb::PutRequest>>,
    ) -> Result<Response<pb::PutResponse>, Status> {
        let user = Identity::user(&request)?.name;
        let mut inbound = request.into_inner();
        let first = first_message(&mut inbound).await?;
        let (digest, size) = (digest(&first.sha256)?, first.size);
        let mut upload = self
            .with_room(user, move |inputs, user, needed| inputs.begin(user, digest, size, needed))
            .await?;
        let mut next = Some(first);
        while let Some(pb::PutRequest { data, .. }) = next {
            upload = on_disk(move || upload.write(&data).map(|()| upload)).await??;
            let heard = timeout(UPLOAD_TIMEOUT, inbound.message()).await;
            next = heard.map_err(|_| Status::aborted("the upload fell silent"))??;
        }
        on_disk(move || upload.commit()).await??;
        Ok(Response::new(pb::PutResponse {}))
    }

    async fn put_group(
        &self,
        request: Request<pb::PutGroupRequest>,
    ) -> Result<Response<pb::PutResponse>, Status> {
        let user = Identity::user(&request)?.name;
        let contents = request.into_inner().contents;
        check_group(contents.iter().map(|content| content.size))?;
        let digests: Vec<_> =
            contents.iter().map(|it| digest(&it.sha256)).collect::<Result<_, _>>()?;
        self.with_room(user, move |inputs, user, needed| {
            let all = digests.iter().zip(&contents);
            all.filter(|(digest, _)| !inputs.has(user, **digest)).try_for_each(
                |(digest, content)| {
                    let mut upload = inputs.begin(user, *digest, content.size, needed)?;
                    upload.write(&content.data)?;
                    upload.commit()
                },
            )
        })
        .await?;
        Ok(Response::new(pb::PutResponse {}))
    }

    async fn exchange(
        &self,
        request: Request<pb::ExchangeRequest>,
    ) -> Result<Response<pb::FileReply>, Status> {
        let node = Identity::node(&request)?;
        let pb::ExchangeRequest { id, request } = request.into_inner();
        let (id, name) = (AttemptId::try_from(&id.unwrap_or_default())?, node.to_string());
        let job = self.engine.job_on_node(node, id).await?;
        let (user, spec) =
            job.ok_or_else(|| Status::not_found("this node holds no share of that attempt"))?;
        Ok(Response::new(match request.and_then(|request| request.kind) {
            Some(file_request::Kind::Read(at)) => {
                pb::FileReply { data: self.read(id.job, user, &spec, at).await?, error: None }
            }
            Some(file_request::Kind::ReadGroup(group)) => {
                pb::FileReply { data: self.read_group(user, &spec, group).await?, error: None }
            }
            Some(file_request::Kind::Check(at)) => {
                self.check(user, &spec, at).await?;
                pb::FileReply::default()
            }
            Some(file_request::Kind::Parcel(parcel)) => {
                let (attempt, parcel) = (id.attempt, Some(parcel));
                let parcel = pb::NumberedParcel { number: 0, attempt, node: name, parcel };
                let receipt = timeout(RECEIPT_TIMEOUT, self.results.deliver(id.job, parcel)).await;
                let away = || Status::aborted("the job's client is away");
                pb::FileReply {
                    data: Bytes::new(),
                    error: receipt.ok().flatten().ok_or_else(away)?.error,
                }
            }
            None => return Err(Status::invalid_argument("the coordinator knows no such request")),
        }))
    }

    async fn collect(
        &self,
        request: Request<Streaming<pb::Receipt>>,
    ) -> Result<Response<Self::CollectStream>, Status> {
        let caller = Identity::user(&request)?;
        let mut inbound = request.into_inner();
        let job = first_message(&mut inbound).await?.job.parse()?;
        self.authorize(&caller, job).await?;
        Ok(Response::new(Box::pin(self.results.collect(job, inbound))))
    }

    async fn supply(
        &self,
        request: Request<Streaming<pb::SupplyRequest>>,
    ) -> Result<Response<Self::SupplyStream>, Status> {
        let caller = Identity::user(&request)?;
        let mut inbound = request.into_inner();
        let job = first_message(&mut inbound).await?.job.parse()?;
        self.authorize(&caller, job).await?;
        Ok(Response::new(Box::pin(self.suppliers.supply(job, inbound))))
    }
}

/// Returns the digest and the size of a file that the job's specification lists.
fn content(spec: &Spec, at: pb::ReadChunk) -> Result<(Digest, u64), Status> {
    let listed = spec.message().files.as_ref().map_or(&[][..], |files| &files.inputs);
    let entry = listed.get(at.input as usize).and_then(|it| it.entries.get(at.entry as usize));
    Ok((digest(entry.map_or(&[], |entry| &entry.sha256))?, entry.map_or(0, |entry| entry.size)))
}

fn check_group(sizes: impl ExactSizeIterator<Item = u64>) -> Result<(), Status> {
    let too_large =
        || Status::invalid_argument("a group has at most 64 files, of 512 KiB together");
    is_group(sizes).then_some(()).ok_or_else(too_large)
}

fn digest(bytes: &[u8]) -> Result<Digest, Status> {
    Digest::from_bytes(bytes).ok_or_else(|| Status::invalid_argument("that names no content"))
}

/// Runs work that may block on the disk, on a thread where that is allowed.
async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    Ok(task::blocking(work).await?)
}
