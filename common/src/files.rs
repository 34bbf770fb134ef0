//! Holds the rules about a job's files that clients, coordinators and nodes share: how content is
//! named, which lists of files are valid, and what a result is called before and after its commit.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use mpictl_proto::v1::{self as pb, InputKind};
use prost::Message;

use crate::ids::AttemptId;
use crate::units::Size;

/// The most files and directories that a job's inputs may hold in all. An archive counts as one.
pub const MAX_ENTRIES: usize = 50_000;
/// The largest encoded size of a job's lists of files, which go to every node with the job.
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;
/// The most content that one message carries.
pub const CHUNK_BYTES: usize = 512 << 10;
/// The most files that travel in one message. Together they are at most [`CHUNK_BYTES`].
pub const MAX_GROUP_FILES: usize = 64;
/// The part of a job directory that holds named inputs and outputs.
pub const OWN_DIR: &str = ".mpictl";
/// The message for a file that two nodes wrote in a result that they share.
pub const COLLISION: &str =
    "more than one node wrote it; give each rank's file its own name, or put {rank} in the URI";
/// The file that marks a result of a job that has not finished well.
pub const PARTIAL_MARKER: &str = "_PARTIAL";
/// The file that marks a whole result, as Hadoop and Spark write it.
pub const SUCCESS_MARKER: &str = "_SUCCESS";
const MAX_FILE_SIZE: Size = Size(1 << 47);
const MAX_NAME_BYTES: usize = 64;
/// In an output's URI, this stands for the number of a rank.
const RANK: &str = "{rank}";

/// The SHA-256 of a file's content. It is written in hexadecimal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    /// Returns `None` unless there are exactly 32 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn to_bytes(self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }

    /// Computes the digest of all that `source` holds. Calls `on_read` with the size of each read.
    pub fn of(mut source: impl Read, mut on_read: impl FnMut(u64)) -> io::Result<Self> {
        let (mut hasher, mut buffer) = (Hasher::default(), vec![0; 64 << 10]);
        loop {
            let count = source.read(&mut buffer)?;
            if count == 0 {
                return Ok(hasher.finish());
            }
            hasher.update(&buffer[..count]);
            on_read(count as u64);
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

/// Computes a [`Digest`] from content that arrives in pieces.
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

/// Lists the digests of the content that a job's nodes fetch from the coordinator.
pub fn digests(spec: &pb::JobSpec) -> impl Iterator<Item = Digest> {
    entries(spec).filter_map(|entry| Digest::from_bytes(&entry.sha256))
}

/// Lists the files and directories of all of a job's inputs.
pub fn entries(spec: &pb::JobSpec) -> impl Iterator<Item = &pb::FileEntry> {
    spec.files.iter().flat_map(|files| &files.inputs).flat_map(|input| &input.entries)
}

/// Lists the URIs of a job's inputs, outputs and checkpoints.
pub fn uris(spec: &pb::JobSpec) -> impl Iterator<Item = &str> {
    spec.files.iter().flat_map(|files| {
        let inputs = files.inputs.iter().map(|input| input.uri.as_str());
        let outputs = files.outputs.iter().map(|output| output.uri.as_str());
        inputs.chain(outputs).chain(Some(files.checkpoints.as_str()).filter(|it| !it.is_empty()))
    })
}

/// Returns the bytes of its file that an entry holds, and the size of that whole file.
pub fn extent(entry: &pb::FileEntry) -> (Range<u64>, u64) {
    let (offset, file_size) = entry.piece.map_or((0, entry.size), |it| (it.offset, it.file_size));
    (offset..offset.saturating_add(entry.size), file_size)
}

/// Tells whether a URI starts with `SCHEME:/`.
///
/// In a job's specification, such a URI names storage that nodes read and write themselves. Any
/// other is a path on the submitting host, and its content travels through the client. Only the
/// storage crate knows which schemes exist.
pub fn has_scheme(uri: &str) -> bool {
    uri.split_once(":/").is_some_and(|(scheme, _)| !scheme.contains('/'))
}

/// Tells whether a URI's scheme is `hdfs` or `viewfs`.
#[deprecated(since = "0.2.0", note = "use `has_scheme`, or the storage crate")]
pub fn is_hdfs(uri: &str) -> bool {
    let scheme = uri.split_once(":/").map_or("", |(scheme, _)| scheme);
    ["hdfs", "viewfs"].iter().any(|known| known.eq_ignore_ascii_case(scheme))
}

/// Returns the bytes as a path, unless joining that path to a directory could lead out of the
/// directory. An empty path is allowed.
pub fn relative(path: &[u8]) -> Option<&Path> {
    let plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
    let valid = path.is_empty() || path.split(|byte| *byte == b'/').all(plain);
    valid.then(|| Path::new(OsStr::from_bytes(path)))
}

/// Returns the last part of a URI or a path.
pub fn base_name(uri: &str) -> &str {
    uri.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// Returns the URI of the entry at `path` beneath `uri`, for use in a message.
pub fn entry_uri(uri: &str, path: &[u8]) -> String {
    match path {
        [] => uri.to_owned(),
        _ => format!("{}/{}", uri.trim_end_matches('/'), String::from_utf8_lossy(path)),
    }
}

/// Tells whether each rank has a result of its own, because the output's URI holds `{rank}`.
pub fn is_per_rank(output: &pb::StagedOutput) -> bool {
    output.uri.contains(RANK)
}

/// Lists an output's results that these ranks write to: `Some(rank)` for each rank, or a single
/// `None` if they share one result.
pub fn results(output: &pb::StagedOutput, ranks: impl Iterator<Item = u32>) -> Vec<Option<u32>> {
    if is_per_rank(output) { ranks.map(Some).collect() } else { vec![None] }
}

/// Returns the URI of one of an output's [`results`].
pub fn destination(output: &pb::StagedOutput, rank: Option<u32>) -> String {
    rank.map_or_else(|| output.uri.clone(), |rank| output.uri.replace(RANK, &rank.to_string()))
}

/// Lists the URIs of all the results of a job with this many ranks.
pub fn destinations(outputs: &[pb::StagedOutput], ranks: u32) -> impl Iterator<Item = String> {
    outputs.iter().flat_map(move |output| {
        results(output, 0..ranks).into_iter().map(|rank| destination(output, rank))
    })
}

/// Returns the temporary name that a result has until it is committed. The name lies beside the
/// destination, and starts with a dot so that Hadoop's readers skip it.
pub fn unfinished(destination: &str, id: AttemptId) -> String {
    let (dir, name) = destination.rsplit_once('/').unwrap_or_default();
    // A name has at most 255 bytes. Keep the end of a long one, where names differ more often.
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(200))..];
    format!("{dir}/.{name}.mpictl-{id}")
}

/// Checks a job's inputs and outputs, and returns a message for the user if they are not valid.
/// `own_dirs` are the directories that the job makes as it starts, which no output may contain.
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
        let valid = |entry: &pb::FileEntry| {
            // Only content that travels through the coordinator needs a digest.
            let fetchable = entry.sha256.len() == 32 || entry.directory || has_scheme(&input.uri);
            let (range, file_size) = extent(entry);
            let bounded =
                entry.rank < ranks && range.end <= file_size && file_size < MAX_FILE_SIZE.0;
            fetchable && bounded && relative(&entry.path).is_some()
        };
        if !input.entries.iter().all(valid) {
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
    if !files.checkpoints.is_empty() && !has_scheme(&files.checkpoints) {
        return Err(format!("nodes cannot save checkpoints to {}", files.checkpoints));
    }
    for pb::StagedOutput { name, uri } in &files.outputs {
        check_name(name.as_bytes(), &mut names)?;
        if detached && !has_scheme(uri) {
            return Err(format!(
                "a detached job cannot deliver to {uri}: stage out to HDFS or S3, or leave out --detach and --on-disconnect"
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
        if own_dirs
            .iter()
            .chain([&files.checkpoints.as_bytes()])
            .any(|dir| Path::new(OsStr::from_bytes(dir)).starts_with(path))
        {
            return Err(format!(
                "{uri} appears only at the end: put --log-dir and --checkpoint-dir outside it"
            ));
        }
        if !files.checkpoints.is_empty() && path.starts_with(&files.checkpoints) {
            return Err(format!(
                "{uri} would be restored as a checkpoint: put it outside --checkpoint-dir"
            ));
        }
        destinations.push(path);
    }
    Ok(())
}

/// Returns the message for a job that passes [`MAX_ENTRIES`] or [`MAX_MANIFEST_BYTES`].
pub fn too_many() -> String {
    format!(
        "a job may list at most {MAX_ENTRIES} files and directories, in {}; \
         pack them and use --archive",
        Size(MAX_MANIFEST_BYTES as u64)
    )
}

/// Checks the NAME of a `--stage` option, and adds it to the names that are `seen`.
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

/// Whether files of these sizes can travel in one message.
pub fn is_group(sizes: impl ExactSizeIterator<Item = u64>) -> bool {
    sizes.len() <= MAX_GROUP_FILES && sizes.fold(0, u64::saturating_add) <= CHUNK_BYTES as u64
}

/// Cuts a list of files into runs that can travel in one message. A file that fits with no other is alone.
pub fn in_groups<T>(mut files: &[T], size: impl Fn(&T) -> u64) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let totals = files.iter().take(MAX_GROUP_FILES).scan(0, |total: &mut u64, file| {
            *total = total.saturating_add(size(file));
            Some(*total)
        });
        let count = totals.take_while(|total| *total <= CHUNK_BYTES as u64).count();
        files.split_off(..count.max(1))
    })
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
    fn only_what_nodes_reach_themselves_may_lack_a_digest_or_be_a_detached_jobs_output() {
        for (uri, reached_by_nodes) in [
            ("hdfs:///a", true),
            ("HDFS:/a", true),
            ("viewfs://all/a", true),
            ("/a", false),
            ("hdfs:a", false),
            ("./hdfs:/a", false),
            ("/a/hdfs://b", false),
        ] {
            let (entries, uri) = (vec![pb::FileEntry::default()], uri.to_owned());
            let output = pb::StagedOutput { name: "OUT".into(), uri: uri.clone() };
            let input = pb::StagedInput { name: "a".into(), uri, entries, ..Default::default() };
            for files in [
                pb::JobFiles { inputs: vec![input], ..Default::default() },
                pb::JobFiles { outputs: vec![output], ..Default::default() },
            ] {
                assert_eq!(check(&files, 1, true, &[]).is_ok(), reached_by_nodes, "{files:?}");
            }
        }
    }

    #[test]
    fn groups_keep_the_order_and_the_limits() {
        let chunk = CHUNK_BYTES as u64;
        let sizes = [vec![1; 65], vec![chunk - 1, 1, chunk + 1, u64::MAX, 2, 3]].concat();
        let groups: Vec<_> = in_groups(&sizes, |size| *size).collect();
        assert_eq!(groups.concat(), sizes);
        assert!(groups.iter().map(|group| group.len()).eq([64, 2, 1, 1, 1, 2]));
        assert!(groups.iter().all(|group| group.len() == 1 || is_group(group.iter().copied())));
        assert!(!is_group([1; 65].into_iter()) && !is_group([u64::MAX, 1].into_iter()));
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
            let files = pb::JobFiles { inputs: vec![input], ..Default::default() };
            assert_eq!(check(&files, 1, false, &[]).is_ok(), sound, "{name} {path}");
        }
    }
}
