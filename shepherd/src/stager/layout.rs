//! Says where a job's files lie in its directory, and which paths the ranks are given.
//!
//! | Path | Holds |
//! |---|---|
//! | `NAME` | a `--file`, or what an `--archive` held |
//! | `.mpictl/in/NAME`, `.mpictl/out/NAME` | what the node's ranks share |
//! | `.mpictl/in/NAME/RANK`, `.mpictl/out/NAME/RANK` | what each has of its own |
//! | `.mpictl/archives/INDEX` | an archive until it is unpacked |
//! | `.mpictl/checkpoints` | the node's copy of a `--checkpoint-dir` that is in a storage |
//! | `.mpictl/unsaved/NUMBER` | a link to a checkpoint, until it is saved |

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use mpictl_common::files::{OWN_DIR, base_name, is_per_rank};
use mpictl_proto::v1::{self as pb, InputKind};
use mpictl_storage::tree::within;

/// Computes paths within the job directory that it holds. It does no I/O.
#[derive(Clone, Copy)]
pub struct Layout<'a>(pub &'a Path);

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn of_rank(dir: PathBuf, rank: Option<u32>) -> PathBuf {
    within(&dir, rank.map(|rank| rank.to_string()).unwrap_or_default().as_ref())
}

impl Layout<'_> {
    /// Returns the directory that holds archives until they are unpacked.
    pub fn archives(self) -> PathBuf {
        self.0.join(OWN_DIR).join("archives")
    }

    /// Returns the directory that an archive is unpacked into.
    pub fn unpacked(self, archive: &pb::StagedInput) -> PathBuf {
        within(self.0, path(&archive.name))
    }

    /// Returns the file or directory that a rank is given. `rank` matters only for a split input.
    pub fn input(self, index: usize, input: &pb::StagedInput, rank: u32) -> PathBuf {
        let named = self.0.join(OWN_DIR).join("in").join(path(&input.name));
        match input.kind() {
            InputKind::File => self.0.join(path(&input.name)),
            InputKind::Archive => self.archives().join(index.to_string()),
            InputKind::Split => of_rank(named, Some(rank)),
            // A single file keeps its name, because programs tell formats by the extension.
            InputKind::Whole if is_one_file(input) => named.join(base_name(&input.uri)),
            InputKind::Whole => named,
        }
    }

    /// Returns the path that an entry's content is written to.
    pub fn entry(self, index: usize, input: &pb::StagedInput, entry: &pb::FileEntry) -> PathBuf {
        let root = self.input(index, input, entry.rank);
        match input.kind() {
            _ if input.joined => root,
            InputKind::Split if entry.path.is_empty() => root.join(base_name(&input.uri)),
            _ => within(&root, path(&entry.path)),
        }
    }

    /// Returns the directory that ranks keep checkpoints in, if the job saves them to a storage.
    pub fn checkpoints(self, files: &pb::JobFiles) -> Option<PathBuf> {
        (!files.checkpoints.is_empty()).then(|| self.0.join(OWN_DIR).join("checkpoints"))
    }

    /// Returns the directory that keeps checkpoints from being freed before they are saved.
    pub fn unsaved(self) -> PathBuf {
        self.0.join(OWN_DIR).join("unsaved")
    }

    /// Returns the directory that holds all outputs.
    pub fn outputs(self) -> PathBuf {
        self.0.join(OWN_DIR).join("out")
    }

    /// Returns the directory that ranks write an output to. Give `rank` if each has its own.
    pub fn output(self, output: &pb::StagedOutput, rank: Option<u32>) -> PathBuf {
        of_rank(self.outputs().join(&output.name), rank)
    }

    /// Returns where the outputs are moved if they cannot be uploaded. That is beside the job
    /// directory, and no clean-up removes it.
    pub fn kept(self, share: impl std::fmt::Display, node: &str) -> PathBuf {
        self.0.with_file_name(format!("mpictl-results-{share}-{node:.128}"))
    }

    /// Lists each NAME of a `--stage` option with its path for `rank`, a rank of world 0. With no
    /// rank, it lists only the paths that all ranks share.
    pub fn named(self, files: &pb::JobFiles, rank: Option<u32>) -> Vec<(Bytes, PathBuf)> {
        let inputs = files.inputs.iter().enumerate().filter_map(|(index, input)| {
            let rank = match input.kind() {
                InputKind::Whole => 0,
                InputKind::Split => rank?,
                InputKind::File | InputKind::Archive => return None,
            };
            Some((input.name.clone(), self.input(index, input, rank)))
        });
        let outputs = files.outputs.iter().filter_map(|output| {
            let rank = if is_per_rank(output) { Some(rank?) } else { None };
            Some((output.name.clone().into(), self.output(output, rank)))
        });
        inputs.chain(outputs).collect()
    }
}

fn is_one_file(input: &pb::StagedInput) -> bool {
    matches!(&input.entries[..], [only] if only.path.is_empty() && !only.directory)
}

/// Replaces each `{NAME}` in `word` with its path. A shell's `${NAME}` stays as it is, and so do
/// braces around anything else.
pub fn substitute(mut word: &[u8], named: &[(Bytes, PathBuf)]) -> Vec<u8> {
    let mut result = Vec::new();
    while let [first, rest @ ..] = word {
        let found = named.iter().find_map(|(name, path)| {
            Some((path, word.strip_prefix(b"{")?.strip_prefix(&name[..])?.strip_prefix(b"}")?))
        });
        word = match found.filter(|_| result.last() != Some(&b'$')) {
            Some((path, after)) => {
                result.extend(path.as_os_str().as_bytes());
                after
            }
            None => {
                result.push(*first);
                rest
            }
        };
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_name_in_braces_is_replaced_and_only_once() {
        let named = [("F1".into(), "/{F10}".into()), ("F10".into(), "/b".into())];
        let replaced = substitute(b"F1 {F1}:{F10} ${F1} {{F10}} {F2} {F1", &named);
        assert_eq!(String::from_utf8(replaced).unwrap(), "F1 /{F10}:/b ${F1} {/b} {F2} {F1");
    }
}
