//! What clients, coordinators and nodes agree on about a job's files: how content is named, which
//! manifests are sound, and what results are called before and after they are whole.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use mpictl_proto::v1::{self as pb, InputKind};
use prost::Message;

use crate::ids::AttemptId;
use crate::units::Size;

/// Files and directories in all of a job's inputs. An archive counts as one.
pub const MAX_ENTRIES: usize = 50_000;
/// The manifests go to every node with the job.
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;
/// The most content that one message carries.
pub const CHUNK_BYTES: usize = 512 << 10;
/// The part of a job directory that holds named inputs and outputs.
pub const OWN_DIR: &str = ".mpictl";
/// Why a result that nodes share could not be made.
pub const COLLISION: &str =
    "more than one node wrote it; give each rank's file its own name, or put {rank} in the URI";
const MAX_FILE_SIZE: Size = Size(1 << 47);
const MAX_NAME_BYTES: usize = 64;
const RANK: &str = "{rank}";

/// The SHA-256 of a file's content. It is written in hexadecimal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn to_bytes(self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }

    /// Reads to the end, and tells `read` of each amount.
    pub fn of(mut source: impl Read, mut read: impl FnMut(u64)) -> io::Result<Self> {
        let (mut hasher, mut buffer) = (Hasher::default(), vec![0; 64 << 10]);
        loop {
            let count = source.read(&mut buffer)?;
            if count == 0 {
                return Ok(hasher.finish());
            }
            hasher.update(&buffer[..count]);
            read(count as u64);
        }
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Digest {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    pub fn finish(self) -> Digest {
        let mut digest = [0; 32];
        digest.copy_from_slice(self.0.finish().as_ref());
        Digest(digest)
    }
}

/// The content that a job needs from its coordinator.
pub fn digests(spec: &pb::JobSpec) -> impl Iterator<Item = Digest> {
    let entries = spec.files.iter().flat_map(|files| &files.inputs).flat_map(|it| &it.entries);
    entries.filter_map(|entry| Digest::from_bytes(&entry.sha256))
}

pub fn is_hdfs(uri: &str) -> bool {
    let scheme = uri.split_once(":/").map_or("", |(scheme, _)| scheme);
    ["hdfs", "viewfs"].iter().any(|known| known.eq_ignore_ascii_case(scheme))
}

/// The path, if joining it to a directory cannot lead out of that. It may be empty.
pub fn relative(path: &[u8]) -> Option<&Path> {
    let plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
    let sound = path.is_empty() || path.split(|byte| *byte == b'/').all(plain);
    sound.then(|| Path::new(OsStr::from_bytes(path)))
}

/// The last part of a URI or a path.
pub fn base_name(uri: &str) -> &str {
    uri.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// What to call one of an input's files in a message.
pub fn entry_uri(uri: &str, path: &[u8]) -> String {
    match path {
        [] => uri.to_owned(),
        _ => format!("{}/{}", uri.trim_end_matches('/'), String::from_utf8_lossy(path)),
    }
}

pub fn is_per_rank(output: &pb::StagedOutput) -> bool {
    output.uri.contains(RANK)
}

/// The results that these ranks write to: one for each, or one that they share.
pub fn results(output: &pb::StagedOutput, ranks: impl Iterator<Item = u32>) -> Vec<Option<u32>> {
    if is_per_rank(output) { ranks.map(Some).collect() } else { vec![None] }
}

pub fn destination(output: &pb::StagedOutput, rank: Option<u32>) -> String {
    rank.map_or_else(|| output.uri.clone(), |rank| output.uri.replace(RANK, &rank.to_string()))
}

/// Where a result is until it is whole: beside its destination, and hidden from Hadoop's readers.
pub fn unfinished(destination: &str, id: AttemptId) -> String {
    let (dir, name) = destination.rsplit_once('/').unwrap_or_default();
    // A name has at most 255 bytes. Long ones differ more often at their end.
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(200))..];
    format!("{dir}/.{name}.mpictl-{id}")
}

/// `own_dirs` are those that the job makes as it starts.
pub(crate) fn check(
    files: &pb::JobFiles,
    ranks: u32,
    detached: bool,
    own_dirs: &[&[u8]],
) -> Result<(), String> {
    let entries: usize = files.inputs.iter().map(|input| input.entries.len()).sum();
    if entries > MAX_ENTRIES || files.encoded_len() > MAX_MANIFEST_BYTES {
        return Err(too_many());
    }
    let (mut names, mut paths, mut destinations) = (HashSet::new(), HashSet::new(), Vec::new());
    for input in &files.inputs {
        let sound = |entry: &pb::FileEntry| {
            let named = entry.sha256.len() == 32 || entry.directory || is_hdfs(&input.uri);
            let bounded = entry.rank < ranks && entry.size < MAX_FILE_SIZE.0;
            named && bounded && relative(&entry.path).is_some()
        };
        if !input.entries.iter().all(sound) {
            return Err(format!("the list of files in {} is damaged", input.uri));
        }
        let name = input.name.escape_ascii();
        match input.kind() {
            InputKind::Whole | InputKind::Split => check_name(&input.name, &mut names)?,
            _ if relative(&input.name).is_none_or(|path| path.starts_with(OWN_DIR)) => {
                return Err(format!("\"{name}\" cannot be a path in the job directory"));
            }
            InputKind::File if !paths.insert(&input.name) => {
                return Err(format!("two files would be \"{name}\": rename one with PATH#NAME"));
            }
            InputKind::File | InputKind::Archive => {}
        }
    }
    for pb::StagedOutput { name, uri } in &files.outputs {
        check_name(name.as_bytes(), &mut names)?;
        if detached && !is_hdfs(uri) {
            return Err(format!(
                "a detached job cannot deliver to {uri}: stage out to HDFS, or leave out --detach"
            ));
        }
        let path = Path::new(uri);
        if let Some(other) = destinations
            .iter()
            .find(|other: &&&Path| other.starts_with(path) || path.starts_with(other))
        {
            let shared = path.min(other).display();
            return Err(format!("two outputs would go to {shared}: give each its own"));
        }
        if own_dirs.iter().any(|dir| Path::new(OsStr::from_bytes(dir)).starts_with(path)) {
            return Err(format!(
                "{uri} appears only at the end: put --log-dir and --checkpoint-dir outside it"
            ));
        }
        destinations.push(path);
    }
    Ok(())
}

pub fn too_many() -> String {
    format!(
        "a job may list at most {MAX_ENTRIES} files and directories, in {}; \
         pack them and use --archive",
        Size(MAX_MANIFEST_BYTES as u64)
    )
}

fn check_name<'a>(name: &'a [u8], seen: &mut HashSet<&'a [u8]>) -> Result<(), String> {
    let plain = name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    let complaint = if !plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        format!("cannot name a path: use 1 to {MAX_NAME_BYTES} letters, digits and _")
    } else if !seen.insert(name) {
        "names two paths: give each its own name".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("\"{}\" {complaint}", name.escape_ascii()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_the_sha256_of_the_content() {
        let known = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(Digest::of(&b"abc"[..], drop).unwrap(), known.parse().unwrap());
    }

    #[test]
    fn no_manifest_can_name_a_path_outside_the_job_directory() {
        for (name, path, sound) in [
            ("a", "b/c d", true),
            ("a", "../b", false),
            ("a", "/b", false),
            ("a/..", "", false),
            (".mpictl/out", "", false),
        ] {
            let entry = pb::FileEntry { path: path.into(), directory: true, ..Default::default() };
            let input =
                pb::StagedInput { name: name.into(), entries: vec![entry], ..Default::default() };
            let files = pb::JobFiles { inputs: vec![input], outputs: Vec::new() };
            assert_eq!(check(&files, 1, false, &[]).is_ok(), sound, "{name} {path}");
        }
    }
}
