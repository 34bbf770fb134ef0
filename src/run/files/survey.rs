//! Lists a job's inputs, deals the split ones to ranks, and checksums those on this host.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use mpictl_common::files::{self, Digest, MAX_ENTRIES, entry_uri, is_hdfs};
use mpictl_common::spec::Spec;
use mpictl_proto::v1::{self as pb, InputKind};
use mpictl_storage::hdfs::Hdfs;
use mpictl_storage::tree::{Found, Root, within};

use super::meter::Meter;
use super::{Content, Shipment, destinations};

/// Somebody is waiting at a prompt.
const HDFS_PATIENCE: Duration = Duration::from_secs(5);

pub(super) fn cannot(uri: &str, cause: impl Display) -> String {
    format!("cannot stage in {uri}: {cause}")
}

impl Shipment {
    /// An error names the URI and the cause.
    pub async fn survey(spec: &Spec) -> Result<Self, String> {
        let spec = spec.clone();
        if spec.message().files.is_none() {
            return Ok(Self { spec, contents: HashMap::new() });
        }
        let meter = Meter::default();
        let own = meter.clone();
        let work = tokio::task::spawn_blocking(move || survey(&spec, &own));
        meter.show("reading files", work).await.map_err(|error| error.to_string())?
    }
}

fn survey(spec: &Spec, meter: &Meter) -> Result<Shipment, String> {
    let (hdfs, mut message) = (Hdfs::new(HDFS_PATIENCE), spec.message().clone());
    let files = message.files.get_or_insert_default();
    let mut room = MAX_ENTRIES;
    for input in &mut files.inputs {
        input.entries = list(input, &hdfs, room)?;
        room -= input.entries.len();
        if input.kind() == InputKind::Split {
            deal(&mut input.entries, spec.size());
        }
    }
    destinations::check(&files.outputs, spec.size(), &hdfs)?;

    let mut local: Vec<_> = files.inputs.iter_mut().filter(|it| !is_hdfs(&it.uri)).collect();
    meter.expect(local.iter().flat_map(|input| &input.entries).map(|entry| entry.size).sum());
    let mut contents = HashMap::new();
    for pb::StagedInput { uri, entries, .. } in local.iter_mut().map(|input| &mut **input) {
        for entry in entries.iter_mut().filter(|entry| !entry.directory) {
            let path = within(uri.as_ref(), Path::new(std::ffi::OsStr::from_bytes(&entry.path)));
            let mut size = 0;
            let count = |bytes| {
                size += bytes;
                meter.add(bytes);
            };
            let digest = File::open(&path).and_then(|file| Digest::of(file, count));
            let digest = digest.map_err(|error| cannot(&entry_uri(uri, &entry.path), error))?;
            (entry.sha256, entry.size) = (digest.to_bytes(), size);
            contents.extend((size > 0).then_some((digest, Content { path, size })));
        }
    }
    Ok(Shipment { spec: Spec::try_from(message).map_err(|error| error.to_string())?, contents })
}

fn list(input: &pb::StagedInput, hdfs: &Hdfs, limit: usize) -> Result<Vec<pb::FileEntry>, String> {
    let (uri, remote) = (&input.uri, is_hdfs(&input.uri));
    let root = if remote { Root::Hdfs(hdfs, uri) } else { Root::Local(uri.as_ref()) };
    let only_data = input.joined || input.kind() == InputKind::Split;
    let mut all = root
        .list(limit, only_data)
        .map_err(|(path, error)| cannot(&entry_uri(uri, path.as_os_str().as_bytes()), error))?;
    if all.len() > limit {
        return Err(cannot(uri, files::too_many()));
    }
    if input.kind() == InputKind::Archive && all.iter().any(|found| found.directory) {
        return Err(cannot(uri, "it is a directory; use --file"));
    }
    all.retain(|found| !(only_data && found.directory));
    // Files in HDFS are seldom marked as executable.
    let extra = if remote && input.kind() == InputKind::File { 0o100 } else { 0 };
    let entry = |Found { path, directory, size, mode }| {
        let path = path.into_os_string().into_vec().into();
        pb::FileEntry { path, directory, size, mode: mode | extra, ..Default::default() }
    };
    Ok(all.into_iter().map(entry).collect())
}

/// The largest file goes first, each to the rank that has least so far.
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
