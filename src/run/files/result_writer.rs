//! Writes the parcels that nodes send into results on this host, and commits those results.
//!
//! Whatever a node sends, nothing is written outside the destinations that the user named.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::files;
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_proto::v1::{self as pb, ParcelKind};
use mpictl_storage::{Draft, Storages, Uri};

/// Keeps track of one job's results on this host.
pub struct ResultWriter {
    job: JobId,
    ranks: u32,
    /// The job's outputs that are meant for this host, by their index in its specification.
    outputs: HashMap<u32, pb::StagedOutput>,
    storages: Storages,
    drafts: HashMap<Draft, DraftState>,
}

enum DraftState {
    /// The draft takes parcels. `writers` names the node that wrote each of its files.
    Open {
        writers: HashMap<PathBuf, String>,
    },
    Committed,
}

impl ResultWriter {
    /// Returns `None` if none of the outputs is meant for this host.
    pub fn new(job: JobId, ranks: u32, outputs: &[pb::StagedOutput]) -> Option<Self> {
        let is_for_client = |(_, output): &(u32, pb::StagedOutput)| {
            output.uri.parse().is_ok_and(|uri: Uri| !uri.is_reached_by_nodes())
        };
        let outputs: HashMap<_, _> = (0..).zip(outputs.to_vec()).filter(is_for_client).collect();
        let (storages, drafts) = (Storages::new(Duration::ZERO), HashMap::new());
        (!outputs.is_empty()).then_some(Self { job, ranks, outputs, storages, drafts })
    }

    /// Does what a parcel asks: makes a directory, writes data, or commits. A repeat does no harm.
    pub fn write(&mut self, numbered: pb::NumberedParcel) -> Result<(), String> {
        let pb::NumberedParcel { attempt, node, parcel, .. } = numbered;
        let parcel = parcel.unwrap_or_default();
        let found = self.draft_of(&parcel, attempt).zip(files::relative(&parcel.path));
        let (draft, path) = found.ok_or("the job has no such result")?;
        let storage = self.storages.of(&draft.destination);
        let state = match self.drafts.entry(draft.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                storage.begin(&draft).map_err(|error| error.to_string())?;
                new.insert(DraftState::Open { writers: HashMap::new() })
            }
        };
        let DraftState::Open { writers } = state else { return Ok(()) };
        match parcel.kind() {
            ParcelKind::Directory => storage.create_dir(&draft, path),
            ParcelKind::Data => {
                if *writers.entry(path.into()).or_insert_with(|| node.clone()) != node {
                    return Err(files::COLLISION.to_owned());
                }
                storage.write_piece(&draft, path, parcel.mode, parcel.offset, &parcel.data)
            }
            ParcelKind::Commit => {
                // A repeated commit never gets here, so whatever is at the destination is not ours.
                if storage.stat(&draft.destination).is_ok() {
                    return Err(mpictl_storage::Error::destination_exists().to_string());
                }
                storage.commit(&draft).map_err(|error| error.to_string())?;
                *state = DraftState::Committed;
                Ok(())
            }
        }
        .map_err(|error| error.to_string())
    }

    /// Discards the drafts that are not committed, and refuses all further parcels.
    pub fn close(&mut self) {
        self.outputs.clear();
        for (draft, state) in self.drafts.drain() {
            if let DraftState::Open { .. } = state {
                let _ = self.storages.of(&draft.destination).discard(&draft);
            }
        }
    }

    /// Returns the draft that a parcel belongs to, if the job has such a result on this host.
    fn draft_of(&self, parcel: &pb::Parcel, attempt: u32) -> Option<Draft> {
        let output = self.outputs.get(&parcel.output)?;
        let is_valid_rank = match parcel.rank {
            Some(rank) => files::is_per_rank(output) && rank < self.ranks,
            None => !files::is_per_rank(output),
        };
        let destination = files::destination(output, parcel.rank).parse().ok()?;
        is_valid_rank
            .then_some(Draft { destination, attempt: AttemptId { job: self.job, attempt } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_fails_if_its_draft_is_gone_and_something_else_has_its_name() {
        let dir = tempfile::tempdir().unwrap();
        let results = dir.path().join("results");
        let output =
            pb::StagedOutput { name: "OUT".into(), uri: format!("{}/out", results.display()) };
        let mut writer = ResultWriter::new(JobId::from_bits(1), 1, &[output]).unwrap();
        let mut take = |kind: ParcelKind, path: &'static str| {
            let parcel =
                Some(pb::Parcel { kind: kind.into(), path: path.into(), ..Default::default() });
            writer.write(pb::NumberedParcel { parcel, ..Default::default() })
        };
        std::fs::create_dir(&results).unwrap();
        take(ParcelKind::Data, "f").unwrap();
        std::fs::remove_dir_all(&results).unwrap();
        std::fs::create_dir_all(results.join("out")).unwrap();
        assert!(take(ParcelKind::Commit, "").unwrap_err().contains("already exists"));
    }

    #[test]
    fn parcels_may_repeat_but_not_leave_their_result() {
        let dir = tempfile::tempdir().unwrap();
        let uri = format!("{}/out", dir.path().display());
        let output = pb::StagedOutput { name: "OUT".into(), uri };
        let mut writer = ResultWriter::new(JobId::from_bits(1), 1, &[output]).unwrap();
        let mut take = |kind: ParcelKind, path: &'static str, offset| {
            let (kind, path, data) = (kind.into(), path.into(), "ab".into());
            let parcel = Some(pb::Parcel { kind, path, offset, data, ..Default::default() });
            writer.write(pb::NumberedParcel { parcel, ..Default::default() })
        };
        assert!(take(ParcelKind::Data, "../beside", 0).is_err());
        for _ in 0..2 {
            [2, 0, 2].into_iter().for_each(|at| take(ParcelKind::Data, "d/f", at).unwrap());
            take(ParcelKind::Commit, "", 0).unwrap();
        }
        assert_eq!(std::fs::read(dir.path().join("out/d/f")).unwrap(), b"abab");
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }
}
