//! Examines a job's files before it is submitted: lists the inputs, deals split inputs to the ranks,
//! checks the destinations, and computes the checksums of the inputs on this host.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use mpictl_common::files::{self, Digest, Hasher, MAX_ENTRIES};
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_proto::v1::{self as pb, InputKind};
use mpictl_storage::tree::{self, Names};
use mpictl_storage::{Entry, ErrorKind, Storage, Storages, Uri};

use super::progress::TransferProgress;
use super::{LocalFile, STORAGE_RETRY_TIMEOUT, Shipment};

pub(super) fn input_error(uri: impl Display, cause: impl Display) -> String {
    format!("cannot stage in {uri}: {cause}")
}

fn output_error(uri: &str, cause: impl Display) -> String {
    format!("cannot stage out {uri}: {cause}")
}

impl Shipment {
    /// Examines the files that `spec` names, and fills in the entries of its inputs. An error names
    /// the URI and the cause.
    pub async fn survey(spec: &Spec) -> Result<Self, String> {
        let spec = spec.clone();
        if spec.message().files.is_none() {
            return Ok(Self { spec, contents: HashMap::new() });
        }
        let progress = TransferProgress::default();
        let own = progress.clone();
        let work = task::blocking(move || survey(&spec, &own));
        progress.show("reading files", work).await.map_err(|error| error.to_string())?
    }
}

fn survey(spec: &Spec, progress: &TransferProgress) -> Result<Shipment, String> {
    let (storages, mut message) = (Storages::new(STORAGE_RETRY_TIMEOUT), spec.message().clone());
    let files = message.files.get_or_insert_default();
    let (mut room, mut to_send) = (MAX_ENTRIES, Vec::new());
    for input in &mut files.inputs {
        let uri: Uri = input.uri.parse().map_err(|error| input_error(&input.uri, error))?;
        input.entries = list(storages.of(&uri), &uri, input, room)?;
        room -= input.entries.len();
        if input.kind() == InputKind::Split {
            deal(&mut input.entries, spec.size());
        }
        if !uri.is_reached_by_nodes() {
            to_send.push((uri, &mut input.entries));
        }
    }
    check_destinations(&storages, &files.outputs, spec.size())?;

    let entries = to_send.iter().flat_map(|(_, entries)| entries.iter());
    progress.set_total(entries.map(|entry| entry.size).sum());
    let mut contents = HashMap::new();
    for (input, entries) in to_send {
        for entry in entries.iter_mut().filter(|entry| !entry.directory) {
            let file = input.join(OsStr::from_bytes(&entry.path).as_ref());
            let (digest, size) = checksum(storages.of(&file), &file, progress)?;
            (entry.sha256, entry.size) = (digest.to_bytes(), size);
            if let Some(path) = file.local_path().filter(|_| size > 0) {
                contents.insert(digest, LocalFile { path: path.to_owned(), size });
            }
        }
    }
    Ok(Shipment { spec: Spec::try_from(message).map_err(|error| error.to_string())?, contents })
}

/// Lists the input at `uri`, and fails if it has more than `limit` entries.
fn list(
    storage: &dyn Storage,
    uri: &Uri,
    input: &pb::StagedInput,
    limit: usize,
) -> Result<Vec<pb::FileEntry>, String> {
    let only_data = input.joined || input.kind() == InputKind::Split;
    let names = if only_data { Names::Data } else { Names::All };
    let mut all = tree::list(storage, uri, limit, names)
        .map_err(|error| input_error(uri.join(&error.path), error.cause))?;
    if all.len() > limit {
        return Err(input_error(uri, files::too_many()));
    }
    if input.kind() == InputKind::Archive && all.iter().any(|entry| entry.directory) {
        return Err(input_error(uri, "it is a directory; use --file"));
    }
    all.retain(|entry| !(only_data && entry.directory));
    // A `--file` may be the program, and remote storage seldom marks a file as executable.
    let extra =
        if uri.is_reached_by_nodes() && input.kind() == InputKind::File { 0o100 } else { 0 };
    let entry = |Entry { path, directory, size, mode }| {
        let path = path.into_os_string().into_vec().into();
        pb::FileEntry { path, directory, size, mode: mode | extra, ..Default::default() }
    };
    Ok(all.into_iter().map(entry).collect())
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

/// Reads a file to its end. Returns its digest and its size, which may differ from the listed one.
fn checksum(
    storage: &dyn Storage,
    file: &Uri,
    progress: &TransferProgress,
) -> Result<(Digest, u64), String> {
    let (mut hasher, mut size) = (Hasher::default(), 0);
    let read = storage.read(file, 0..u64::MAX, None, &mut |_, data| {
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
