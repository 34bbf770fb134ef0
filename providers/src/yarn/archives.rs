//! Has NodeManagers unpack a job's archives, once for each host and user.
//!
//! A NodeManager knows an archive by its URI and its time. So one from the edge node is kept in Hadoop's
//! file system under its checksum, where later jobs find it unchanged.

use std::collections::BTreeMap;
use std::time::Duration;

use mpictl_common::files::Digest;
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_proto::v1::{InputKind, StagedInput};
use mpictl_storage::{Storages, Uri};

use super::application::{Application, is_hadoops};
use crate::Runtime;

/// A tar has `ustar` at this offset.
const TAR_MAGIC_AT: usize = 257;
const STORAGE_RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// The archives that NodeManagers are to unpack, by the index of each input.
#[derive(Default)]
pub struct SharedArchives {
    pub uris: BTreeMap<u32, String>,
    /// Those that were copied from this host to where nodes can also read them.
    pub copies: Vec<(usize, Uri)>,
}

/// Finds the archives that YARN can unpack as we would, and uploads those that it lacks. Each node
/// unpacks any other itself.
pub async fn share(
    spec: &Spec,
    application: &Application,
    runtime: &dyn Runtime,
) -> SharedArchives {
    let mut shared = SharedArchives::default();
    let inputs = spec.message().files.iter().flat_map(|files| &files.inputs);
    for (index, input) in (0..).zip(inputs).filter(|(_, input)| input.kind() == InputKind::Archive)
    {
        let text = input.uri.clone();
        let Ok(Some(endings)) = task::blocking(move || endings_of(&text)).await else { continue };
        let uri = match digest(input) {
            Some(digest) => match application.keep_archive(&input.uri, digest, endings[0]).await {
                Ok(uri) => {
                    shared
                        .copies
                        .extend(uri.parse().ok().filter(is_hadoops).map(|it| (index as usize, it)));
                    uri
                }
                Err(error) => {
                    runtime.say(&format!("cannot keep {} for later jobs: {error}", input.uri));
                    continue;
                }
            },
            // A NodeManager goes by the name.
            None if endings.iter().any(|ending| input.uri.ends_with(ending)) => input.uri.clone(),
            None => continue,
        };
        shared.uris.insert(index, uri);
    }
    shared
}

fn digest(input: &StagedInput) -> Option<Digest> {
    Digest::from_bytes(&input.entries.first()?.sha256)
}

/// Returns the endings of a name that fit an archive's content. There are none for a zip, whose links
/// YARN turns into files, and for a storage that is not Hadoop's.
fn endings_of(text: &str) -> Option<&'static [&'static str]> {
    let uri =
        text.parse().ok().filter(|uri: &Uri| is_hadoops(uri) || !uri.is_reached_by_nodes())?;
    let mut start = Vec::new();
    let mut keep = |_, data: &[u8]| {
        start.extend_from_slice(data);
        Ok(())
    };
    Storages::new(STORAGE_RETRY_TIMEOUT).of(&uri).read(&uri, 0..512, None, &mut keep).ok()?;
    match &start[..] {
        _ if start.get(TAR_MAGIC_AT..).is_some_and(|rest| rest.starts_with(b"ustar")) => {
            Some(&[".tar"])
        }
        [0x1f, 0x8b, ..] => Some(&[".tar.gz", ".tgz"]),
        _ => None,
    }
}
