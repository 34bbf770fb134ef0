//! Writes the parcels that nodes send into results on this host, and commits those results. They can
//! be undone until the job is known to have finished well.
//!
//! Whatever a node sends, nothing is written outside the destinations that the user named.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::files;
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_proto::v1::{self as pb, ParcelKind};
use mpictl_storage::{Claim, Draft, Storages, Uri};

use super::collect::{JobEnd, unsettled};

/// Keeps track of one job's results on this host.
pub struct ResultWriter {
    /// The latest attempt that has been heard of. All drafts and claims are its own.
    attempt: AttemptId,
    /// The most ranks that an attempt can have.
    ranks: u32,
    /// An attempt may end with fewer, so a result for each of them is not to be expected.
    pub may_lack_ranks: bool,
    /// The job's outputs that are meant for this host, by their index in its specification.
    outputs: HashMap<u32, pb::StagedOutput>,
    storages: Storages,
    drafts: HashMap<Draft, DraftState>,
    /// A claim beside the first result of each output that has had a parcel.
    claims: HashMap<u32, Option<Claim>>,
}

enum DraftState {
    /// The draft takes parcels. `writers` names the node that wrote each of its files.
    Open {
        writers: HashMap<PathBuf, String>,
    },
    Committed,
}

impl ResultWriter {
    pub fn new(job: JobId, ranks: u32, outputs: &[pb::StagedOutput]) -> Self {
        let is_for_client = |(_, output): &(u32, pb::StagedOutput)| {
            output.uri.parse().is_ok_and(|uri: Uri| !uri.is_reached_by_nodes())
        };
        Self {
            attempt: AttemptId { job, attempt: 1 },
            ranks,
            may_lack_ranks: false,
            outputs: (0..).zip(outputs.to_vec()).filter(is_for_client).collect(),
            storages: Storages::new(Duration::ZERO),
            drafts: HashMap::new(),
            claims: HashMap::new(),
        }
    }

    /// Undoes the results of the present attempt, if this one is later.
    pub fn begin_attempt(&mut self, attempt: u32) -> Result<(), String> {
        if attempt > self.attempt.attempt {
            self.storages.undo(&self.all_drafts()).map_err(unsettled)?;
            self.forget_drafts();
            self.attempt.attempt = attempt;
        }
        Ok(())
    }

    /// Does what a parcel asks: makes a directory, writes data, or commits. A repeat does no harm.
    pub fn write(&mut self, numbered: pb::NumberedParcel) -> Result<(), String> {
        let pb::NumberedParcel { attempt, node, parcel, .. } = numbered;
        self.begin_attempt(attempt)?;
        let parcel = parcel.unwrap_or_default();
        let found = self.draft_of(&parcel).zip(files::relative(&parcel.path));
        let found = found.filter(|_| attempt == self.attempt.attempt);
        let (draft, path) = found.ok_or("the job has no such result")?;
        self.claim(&parcel)?;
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
            ParcelKind::Commit if !self.claims.values().flatten().all(Claim::is_held) => {
                return Err("its unfinished files were removed during the upload".to_owned());
            }
            ParcelKind::Commit => storage.commit(&draft).map(|()| *state = DraftState::Committed),
        }
        .map_err(|error| error.to_string())
    }

    /// Makes the results final or undoes them, and refuses all further parcels. Returns what the user
    /// must be told. After a failure the claims stay, so that the next run tries again.
    pub fn close(&mut self, end: JobEnd) -> Vec<String> {
        let (drafts, is_whole) = (self.all_drafts(), self.is_whole());
        self.outputs.clear();
        let settled = match (end, drafts.iter().min_by_key(|it| it.destination.as_str())) {
            // Only hidden records can be left, and they do no harm.
            (JobEnd::ResultsStay, _) => self.storages.discard_all(&drafts).or(Ok(())),
            // The job may have finished, and its nodes then have no copy.
            (JobEnd::Unheard, Some(first)) if is_whole => {
                let set_aside = format!(
                    "the job's results are not confirmed, so they are set aside in {} and likewise \
                     beside its other destinations, until the next run to that place",
                    first.withdrawn_to()
                );
                let withdrawn = self.storages.withdraw_all(&drafts);
                return vec![withdrawn.map_or_else(unsettled, |()| set_aside)];
            }
            _ => self.storages.undo(&drafts),
        };
        settled.map(|()| self.forget_drafts()).err().map(unsettled).into_iter().collect()
    }

    /// Claims the output of a parcel, unless that has been tried.
    fn claim(&mut self, parcel: &pb::Parcel) -> Result<(), String> {
        let rank = parcel.rank.map(|_| 0);
        let first = pb::Parcel { output: parcel.output, rank, ..Default::default() };
        if !self.claims.contains_key(&parcel.output)
            && let Some(first) = self.draft_of(&first)
        {
            self.storages.of(&first.destination).begin(&first).map_err(|it| it.to_string())?;
            self.claims.insert(parcel.output, Claim::take(&first));
        }
        Ok(())
    }

    fn all_drafts(&self) -> Vec<Draft> {
        self.drafts.keys().cloned().collect()
    }

    /// Tells whether every result on this host is committed.
    fn is_whole(&self) -> bool {
        let results = self.outputs.values().map(|it| files::results(it, 0..self.ranks).len());
        let committed = self.drafts.values().filter(|it| matches!(it, DraftState::Committed));
        committed.count() == if self.may_lack_ranks { self.drafts.len() } else { results.sum() }
    }

    fn forget_drafts(&mut self) {
        self.drafts.clear();
        self.claims.drain().filter_map(|(_, claim)| claim).for_each(Claim::release);
    }

    /// Returns the draft that a parcel belongs to, if the job has such a result on this host.
    fn draft_of(&self, parcel: &pb::Parcel) -> Option<Draft> {
        let output = self.outputs.get(&parcel.output)?;
        let is_valid_rank = match parcel.rank {
            Some(rank) => files::is_per_rank(output) && rank < self.ranks,
            None => !files::is_per_rank(output),
        };
        let destination = files::destination(output, parcel.rank).parse().ok()?;
        is_valid_rank.then_some(Draft { destination, attempt: self.attempt })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    /// A writer of the results `0` and `1` in a directory.
    struct Rig(ResultWriter, TempDir);

    impl Rig {
        fn new() -> Self {
            let dir = tempfile::tempdir().unwrap();
            let uri = format!("{}/{{rank}}", dir.path().display());
            let output = pb::StagedOutput { name: "OUT".into(), uri };
            Self(ResultWriter::new(JobId::from_bits(1), 2, &[output]), dir)
        }

        fn send(&mut self, attempt: u32, parcel: pb::Parcel) -> Result<(), String> {
            self.0.write(pb::NumberedParcel { attempt, parcel: Some(parcel), ..Default::default() })
        }

        /// Uploads both results, each with a file named after the attempt, and commits some.
        fn run(&mut self, attempt: u32, committed: u32) {
            (0..2)
                .for_each(|rank| self.send(attempt, data(rank, &attempt.to_string(), 0)).unwrap());
            (0..committed).for_each(|rank| self.send(attempt, commit(rank)).unwrap());
        }

        fn names(&self, dir: &str) -> Vec<String> {
            let entries = self.1.path().join(dir).read_dir().unwrap().flatten();
            let mut names: Vec<_> =
                entries.map(|it| it.file_name().into_string().unwrap()).collect();
            names.sort();
            names
        }
    }

    fn commit(rank: u32) -> pb::Parcel {
        pb::Parcel { kind: ParcelKind::Commit.into(), rank: Some(rank), ..Default::default() }
    }

    fn data(rank: u32, path: &str, offset: u64) -> pb::Parcel {
        let (kind, path) = (ParcelKind::Data.into(), path.to_owned().into());
        pb::Parcel { kind, path, offset, data: "ab".into(), ..commit(rank) }
    }

    #[test]
    fn a_commit_fails_if_its_draft_was_removed_or_something_else_has_its_name() {
        let mut rig = Rig::new();
        rig.run(1, 0);
        fs::create_dir(rig.1.path().join("0")).unwrap();
        assert!(rig.send(1, commit(0)).unwrap_err().contains("already exists"));
        fs::remove_dir_all(rig.1.path()).unwrap();
        rig.send(1, data(1, "late", 0)).unwrap();
        assert!(rig.send(1, commit(1)).unwrap_err().contains("removed"));
    }

    #[test]
    fn parcels_may_repeat_but_not_leave_their_result() {
        let mut rig = Rig::new();
        assert!(rig.send(1, data(0, "../beside", 0)).is_err());
        for _ in 0..2 {
            [2, 0, 2].into_iter().for_each(|at| rig.send(1, data(0, "d/f", at)).unwrap());
            rig.send(1, commit(0)).unwrap();
        }
        assert!(rig.0.close(JobEnd::ResultsStay).is_empty());
        assert_eq!(fs::read(rig.1.path().join("0/d/f")).unwrap(), b"abab");
        assert_eq!(rig.names(""), ["0"]);
    }

    #[test]
    fn a_later_attempt_replaces_an_earlier_one_at_any_point() {
        for committed in 0..=2 {
            let mut rig = Rig::new();
            rig.run(1, committed);
            rig.run(2, 2);
            assert!(rig.send(1, commit(1)).is_err());
            assert!(rig.0.close(JobEnd::ResultsStay).is_empty());
            assert_eq!(["", "0", "1"].map(|dir| rig.names(dir).join(" ")), ["0 1", "2", "2"]);
        }
    }

    #[test]
    fn no_result_stays_unless_the_job_is_known_to_have_finished() {
        for (end, committed) in [(JobEnd::Failed, 1), (JobEnd::Failed, 2), (JobEnd::Unheard, 1)] {
            let mut rig = Rig::new();
            rig.run(1, committed);
            assert!(rig.0.close(end).is_empty());
            assert!(rig.send(1, commit(1)).is_err());
            assert!(rig.names("").is_empty());
        }
    }

    #[test]
    fn whole_results_without_a_verdict_are_set_aside() {
        let mut rig = Rig::new();
        rig.run(1, 2);
        let notice = rig.0.close(JobEnd::Unheard).join("");
        let place = notice.split(' ').find(|word| word.ends_with(".undone")).unwrap();
        assert_eq!(rig.names(place), ["1"]);
        assert!(rig.names("").iter().all(|name| name.starts_with('.')));
    }
}
