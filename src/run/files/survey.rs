//! Examines a job's files before it is submitted: lists the inputs, deals split inputs to the ranks,
//! checks the destinations, and computes the checksums of the inputs on this host.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::ffi::OsStr;
use std::fmt::Display;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use mpictl_common::files::{self, Digest, Hasher, MAX_ENTRIES};
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_proto::v1::{self as pb, InputKind};
use mpictl_storage::{ErrorKind, Storage, Storages, Uri};

use super::progress::TransferProgress;
use super::{LocalFile, STORAGE_RETRY_TIMEOUT, Shipment, cut, listing};

pub(super) fn input_error(uri: impl Display, cause: impl Display) -> String {
    format!("cannot stage in {uri}: {cause}")
}

fn output_error(uri: &str, cause: impl Display) -> String {
    format!("cannot stage out {uri}: {cause}")
}

impl Shipment {
    /// Examines the files that `spec` names, and fills in the entries of its inputs. `to_cut` names
    /// the inputs to cut at line ends. An error names the URI and the cause.
    pub async fn survey(spec: &Spec, to_cut: &[String]) -> Result<Self, String> {
        let (spec, to_cut) = (spec.clone(), to_cut.to_vec());
        if spec.message().files.is_none() {
            return Ok(Self { spec, contents: HashMap::new() });
        }
        let progress = TransferProgress::default();
        let own = progress.clone();
        let work = task::blocking(move || survey(&spec, &to_cut, &own));
        progress.show("reading files", work).await.map_err(|error| error.to_string())?
    }

    /// Has nodes read these inputs from copies that a provider has put in a storage, so that they need
    /// not be sent. Each is given by its index.
    pub fn use_copies(&mut self, copies: Vec<(usize, Uri)>) -> Result<(), String> {
        if copies.is_empty() {
            return Ok(());
        }
        let mut message = self.spec.message().clone();
        for (index, uri) in copies {
            if let Some(input) = message.files.as_mut().and_then(|it| it.inputs.get_mut(index)) {
                input.uri = uri.to_string();
                input.entries.iter_mut().for_each(|entry| entry.sha256.clear());
            }
        }
        let needed: HashSet<_> = files::digests(&message).collect();
        self.contents.retain(|digest, _| needed.contains(digest));
        self.spec = Spec::try_from(message).map_err(|error| error.to_string())?;
        Ok(())
    }
}

fn survey(spec: &Spec, to_cut: &[String], progress: &TransferProgress) -> Result<Shipment, String> {
    let (storages, mut message) = (Storages::new(STORAGE_RETRY_TIMEOUT), spec.message().clone());
    let files = message.files.get_or_insert_default();
    let mut room = MAX_ENTRIES;
    for named in std::mem::take(&mut files.inputs) {
        for mut input in listing::list(&storages, named, room)? {
            match input.kind() {
                InputKind::Split if to_cut.iter().any(|name| *name == input.name) => {
                    cut_lines(&storages, &mut input, spec.size())?
                }
                InputKind::Split => deal(&mut input.entries, spec.size()),
                _ => {}
            }
            room = room
                .checked_sub(input.entries.len())
                .ok_or_else(|| input_error(&input.uri, files::too_many()))?;
            files.inputs.push(input);
        }
    }
    check_destinations(&storages, &files.outputs, spec.size())?;
    if !files.checkpoints.is_empty() {
        check_checkpoints(&storages, &files.checkpoints).map_err(|cause| {
            format!("cannot keep checkpoints in {}: {cause}", files.checkpoints)
        })?;
    }
    let contents = add_checksums(&storages, &mut files.inputs, progress)?;
    message.storage_env = storage_env(&storages, &message)?;
    Ok(Shipment { spec: Spec::try_from(message).map_err(|error| error.to_string())?, contents })
}

fn uri_of(input: &pb::StagedInput) -> Result<Uri, String> {
    input.uri.parse().map_err(|error| input_error(&input.uri, error))
}

fn file_uri(input: &Uri, entry: &pb::FileEntry) -> Uri {
    input.join(OsStr::from_bytes(&entry.path).as_ref())
}

/// Replaces an input's files with the pieces of them that each rank gets.
fn cut_lines(storages: &Storages, input: &mut pb::StagedInput, ranks: u32) -> Result<(), String> {
    let uri = uri_of(input)?;
    let pieces = cut::cut(&input.entries, ranks, &mut |entry, range| {
        let mut all = Vec::new();
        let read = storages.of(&uri).read(
            &file_uri(&uri, entry),
            range,
            Some(entry.size),
            &mut |_, data| {
                all.extend_from_slice(data);
                Ok(())
            },
        );
        read.map(|()| all).map_err(|error| error.to_string())
    });
    input.entries = pieces.map_err(|(entry, cause)| input_error(file_uri(&uri, entry), cause))?;
    Ok(())
}

/// Gives each entry of an input on this host its checksum. Returns a file for each distinct content.
fn add_checksums(
    storages: &Storages,
    inputs: &mut [pb::StagedInput],
    progress: &TransferProgress,
) -> Result<HashMap<Digest, LocalFile>, String> {
    let mut local: Vec<_> =
        inputs.iter_mut().filter(|input| !files::has_scheme(&input.uri)).collect();
    progress.set_total(local.iter().flat_map(|input| &input.entries).map(|entry| entry.size).sum());
    let mut contents = HashMap::new();
    for input in &mut local {
        let uri = uri_of(input)?;
        for entry in input.entries.iter_mut().filter(|entry| !entry.directory) {
            let file = file_uri(&uri, entry);
            let range = if entry.piece.is_some() { files::extent(entry).0 } else { 0..u64::MAX };
            let (digest, size) = checksum(storages.of(&file), &file, range, progress)?;
            (entry.sha256, entry.size) = (digest.to_bytes(), size);
            if let Some(path) = file.local_path().filter(|_| size > 0) {
                contents.insert(
                    digest,
                    LocalFile { path: path.to_owned(), range: files::extent(entry).0 },
                );
            }
        }
    }
    Ok(contents)
}

/// Collects the variables that nodes need for the storages that a job names.
fn storage_env(storages: &Storages, spec: &pb::JobSpec) -> Result<Vec<pb::Variable>, String> {
    let uris = files::uris(spec).filter_map(|text| text.parse::<Uri>().ok());
    let one_of_each: HashMap<_, _> = uris.map(|uri| (uri.scheme(), uri)).collect();
    let mut all = Vec::new();
    for uri in one_of_each.values() {
        let variables = storages
            .of(uri)
            .variables_for_nodes()
            .map_err(|it| format!("cannot use {uri}: {it}"))?;
        all.extend(
            variables
                .into_iter()
                .map(|(name, value)| pb::Variable { name: name.into(), value: value.into() }),
        );
    }
    Ok(all)
}

/// Refuses a place for checkpoints that is a file, or that the user could not write to.
fn check_checkpoints(storages: &Storages, text: &str) -> Result<(), String> {
    let uri = text.parse::<Uri>().map_err(|error| error.to_string())?;
    let storage = storages.of(&uri);
    match storage.stat(&uri) {
        Ok(found) if !found.directory => Err("it is a file".to_owned()),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.to_string()),
        _ => storage.check_writable(&uri.join("checkpoint".as_ref())).map_err(|it| it.to_string()),
    }
}

/// Puts right what a dead run has left at the destinations. Then refuses a destination that exists,
/// or that the user could not make.
fn check_destinations(
    storages: &Storages,
    outputs: &[pb::StagedOutput],
    ranks: u32,
) -> Result<(), String> {
    let parse = |text: String| text.parse().map_err(|error| output_error(&text, error));
    let all: Vec<Uri> = files::destinations(outputs, ranks).map(parse).collect::<Result<_, _>>()?;
    let recovered = storages.recover(&all);
    for uri in &all {
        // A failure to recover matters only if it leaves something in the way.
        storages.of(uri).check_destination(uri).map_err(|error| match &recovered {
            Err(cause) if error.kind() == ErrorKind::AlreadyExists => {
                output_error(uri.as_str(), format!("{error} ({cause})"))
            }
            _ => output_error(uri.as_str(), error),
        })?;
    }
    Ok(())
}

/// Reads a range of a file. Returns its digest and its size, which may differ from the listed one.
fn checksum(
    storage: &dyn Storage,
    file: &Uri,
    range: Range<u64>,
    progress: &TransferProgress,
) -> Result<(Digest, u64), String> {
    let (mut hasher, mut size) = (Hasher::default(), 0);
    let read = storage.read(file, range, None, &mut |_, data| {
        hasher.update(data);
        size += data.len() as u64;
        progress.add(data.len() as u64);
        Ok(())
    });
    read.map_err(|error| input_error(file, error))?;
    Ok((hasher.finish(), size))
}

/// Gives each file to a rank: the largest file first, and each to the rank that has least so far.
fn deal(entries: &mut [pb::FileEntry], ranks: u32) {
    let ranks = (0..ranks).take(entries.len());
    let mut loads: BinaryHeap<_> = ranks.map(|rank| Reverse((0, 0, rank))).collect();
    let mut by_size: Vec<_> = entries.iter_mut().collect();
    by_size.sort_by_key(|entry| Reverse(entry.size));
    for entry in by_size {
        let Some(Reverse((bytes, count, rank))) = loads.pop() else { return };
        entry.rank = rank;
        loads.push(Reverse((bytes + entry.size, count + 1, rank)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_rank_is_idle_or_overloaded_while_another_could_take_one_of_its_files(
            sizes in vec(0..50u64, 0..30),
            ranks in 1..8u32,
        ) {
            let entry = |size: &u64| pb::FileEntry { size: *size, ..Default::default() };
            let mut entries: Vec<_> = sizes.iter().map(entry).collect();
            deal(&mut entries, ranks);
            let own = |rank| entries.iter().filter(move |it| it.rank == rank).map(|it| it.size);
            let least: u64 = (0..ranks).map(|rank| own(rank).sum()).min().unwrap();
            for entry in entries.iter().filter(|entry| entry.size > 0) {
                prop_assert!(own(entry.rank).sum::<u64>() - entry.size <= least);
            }
            let busy = (0..ranks).filter(|rank| own(*rank).count() > 0).count();
            prop_assert_eq!(busy, sizes.len().min(ranks as usize));
        }
    }
}
