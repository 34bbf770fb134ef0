//! Copies the uploads of a detached job into the folder that a successor takes over, since no client can send
//! them again. They lie there as the messages of their uploads, one after another, in numbered files.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::files::{self, CHUNK_BYTES, Digest};
use mpictl_common::ids::UserName;
use mpictl_common::spec::Spec;
use mpictl_common::state_folder::StateFolder;
use mpictl_common::task;
use mpictl_proto::v1::PutRequest;
use prost::Message;
use tokio::sync::OnceCell;

use super::{InputStore, PartialUpload};
use crate::database::Cipher;

/// A file is closed once it has this many bytes. The job's decisions wait while one is written.
const FILE_BYTES: usize = 4 << 20;
const TRIES: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub struct InputCopies {
    folder: Arc<dyn StateFolder>,
    cipher: Cipher,
    loaded: OnceCell<()>,
}

impl InputCopies {
    pub fn new(folder: Arc<dyn StateFolder>, cipher: Cipher) -> Self {
        Self { folder, cipher, loaded: OnceCell::new() }
    }

    /// Copies the content that a job lists. A failure is only logged, since the job can do without.
    pub async fn save(&self, inputs: &InputStore, user: &UserName, spec: &Spec) {
        if let Err(error) = self.try_save(inputs, user, spec).await {
            tracing::warn!(%error, "cannot save the job's files for another coordinator");
        }
    }

    /// Puts whatever was saved into `inputs`. Only the first call does anything, and later ones wait for it.
    pub async fn load(&self, inputs: &InputStore, user: &UserName) {
        let load = async || {
            if let Err(error) = self.try_load(inputs, user).await {
                tracing::warn!(%error, "cannot read the job's saved files");
            }
        };
        self.loaded.get_or_init(load).await;
    }

    async fn try_save(&self, inputs: &InputStore, user: &UserName, spec: &Spec) -> Result<()> {
        // The order is fixed, so that a repeated submission makes the same files.
        let mut sizes: Vec<(Digest, u64)> = files::entries(spec.message())
            .filter_map(|entry| Some((Digest::from_bytes(&entry.sha256)?, entry.size)))
            .filter(|(digest, _)| inputs.has(user, *digest))
            .collect();
        sizes.sort_by_key(|(digest, _)| digest.to_bytes());
        sizes.dedup();
        let mut chunks = sizes
            .into_iter()
            .flat_map(|(digest, size)| {
                (0..size).step_by(CHUNK_BYTES).map(move |at| (digest, size, at))
            })
            .peekable();
        let (mut number, mut bytes) = (0, Vec::new());
        while let Some((digest, size, offset)) = chunks.next() {
            let (inputs, user) = (inputs.clone(), user.clone());
            let data = task::blocking(move || inputs.read(&user, digest, size, offset)).await??;
            PutRequest { sha256: digest.to_bytes(), size, data }
                .encode_length_delimited(&mut bytes)?;
            if bytes.len() >= FILE_BYTES || chunks.peek().is_none() {
                let name = name_of(number);
                let content = self.cipher.encrypt(&name, std::mem::take(&mut bytes))?;
                persist(|| self.folder.create(&name, &content)).await?;
                number += 1;
            }
        }
        Ok(())
    }

    async fn try_load(&self, inputs: &InputStore, user: &UserName) -> Result<()> {
        let (listed, mut open) = (persist(|| self.folder.list()).await?, None);
        for name in (0..).map(name_of).take_while(|name| listed.contains(name)) {
            let bytes = self.cipher.decrypt(&name, persist(|| self.folder.read(&name)).await?)?;
            let (inputs, user) = (inputs.clone(), user.clone());
            open = task::blocking(move || upload(&inputs, &user, bytes.into(), open)).await??;
        }
        Ok(())
    }
}

/// Makes a call of the folder, and again after each of a few failures.
async fn persist<T, F: Future<Output = std::result::Result<T, String>>>(
    call: impl Fn() -> F,
) -> Result<T> {
    for _ in 1..TRIES {
        if let Ok(answer) = call().await {
            return Ok(answer);
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(call().await?)
}

fn name_of(number: u32) -> String {
    format!("inputs-{number}")
}

/// Stores the messages of one file. `open` is the upload that the last file began, and the one that this file leaves
/// unfinished is returned.
fn upload(
    inputs: &InputStore,
    user: &UserName,
    mut messages: Bytes,
    mut open: Option<PartialUpload>,
) -> Result<Option<PartialUpload>> {
    while !messages.is_empty() {
        let PutRequest { sha256, size, data } = PutRequest::decode_length_delimited(&mut messages)?;
        let digest = Digest::from_bytes(&sha256).ok_or("a checksum is missing")?;
        let mut upload = open.take().map_or_else(|| inputs.begin(user, digest, size, None), Ok)?;
        upload.write(&data)?;
        match upload.is_whole() {
            true => upload.commit()?,
            false => open = Some(upload),
        }
    }
    Ok(open)
}
