//! Keeps count of an array's members, and says which are to be made next.
//!
//! An index is *opened* once there is room for it. When that is stored its member is made, and when the
//! member's end is stored it is counted. After a crash, an open index is a live job, an ended one, or no job
//! yet, so no member is skipped or run twice.

use std::collections::BTreeMap;

use mpictl_common::ids::JobId;
use mpictl_common::verdict::final_state;
use mpictl_common::{array, fold};
use mpictl_proto::v1::{self as pb, JobState};

use crate::cluster::Part;

/// The most members of one array that are live at once.
const MAX_LIVE: u32 = 10_000;
/// How many members are kept waiting in the queue, to take nodes as they come free.
const MAX_WAITING: usize = 256;
/// How many failures are stored in one part.
const FAILURES_PER_PART: usize = 256;

pub struct Members {
    array: JobId,
    indices: pb::ArraySpec,
    last_opened: Option<u32>,
    /// The open indices that have no job yet.
    unmade: Vec<u32>,
    /// The other open indices, by their job.
    live: BTreeMap<JobId, u32>,
    /// How many of those wait in the queue.
    waiting: usize,
    finished: u32,
    failures: Vec<pb::FailedMember>,
    first_failure: Option<pb::Verdict>,
    /// How many failures have been given to the store.
    written_failures: usize,
}

impl Members {
    pub fn new(array: JobId, indices: pb::ArraySpec) -> Self {
        Self::restore(array, indices, pb::StoredArray::default(), Vec::new())
    }

    /// Takes every open index to be live. [`Self::count_end`] must be told of each that is not.
    pub fn restore(
        array: JobId,
        indices: pb::ArraySpec,
        stored: pb::StoredArray,
        failures: Vec<pb::FailedMember>,
    ) -> Self {
        Self {
            array,
            indices,
            last_opened: stored.last_opened,
            unmade: Vec::new(),
            live: stored.open.into_iter().map(|index| (array.member(index), index)).collect(),
            waiting: 0,
            finished: stored.finished,
            written_failures: failures.len(),
            failures,
            first_failure: stored.first_failure,
        }
    }

    /// Opens as many indices as there is room for, while `waiting` members are in the queue. Returns whether
    /// it opened any.
    pub fn open_more(&mut self, waiting: usize) -> bool {
        let (most, before) =
            (self.indices.at_once.unwrap_or(MAX_LIVE).min(MAX_LIVE), self.last_opened);
        while self.live.len() + self.unmade.len() < most as usize
            && waiting + self.unmade.len() < MAX_WAITING
            && let Some(index) = array::next_index(&self.indices, self.last_opened)
        {
            self.last_opened = Some(index);
            self.unmade.push(index);
        }
        self.last_opened != before
    }

    pub fn note_waiting(&mut self, waiting: usize) {
        self.waiting = waiting;
    }

    pub fn last_opened(&self) -> Option<u32> {
        self.last_opened
    }

    /// Takes the open indices up to `last` that have no job, since their members are to be made now.
    pub fn take_unmade(&mut self, last: u32) -> Vec<u32> {
        let taken: Vec<_> = self.unmade.extract_if(.., |index| *index <= last).collect();
        self.live.extend(taken.iter().map(|index| (self.array.member(*index), *index)));
        self.waiting += taken.len();
        taken
    }

    /// Counts the end of a member, and returns its index. With no verdict it was never stored, and is to be
    /// made again.
    pub fn count_end(&mut self, member: JobId, verdict: Option<&pb::Verdict>) -> Option<u32> {
        let index = self.live.remove(&member)?;
        match verdict {
            None => self.unmade.push(index),
            Some(it) if final_state(it) == JobState::Finished => self.finished += 1,
            Some(verdict) => {
                self.failures.push(pb::FailedMember { index, exit_code: verdict.exit_code });
                let message = format!("{}_{index}: {}", self.array, verdict.message);
                self.first_failure.get_or_insert(pb::Verdict { message, ..*verdict });
            }
        }
        Some(index)
    }

    pub fn live(&self) -> impl Iterator<Item = JobId> {
        self.live.keys().copied()
    }

    /// Whether no member is live, and none is to come. With `is_stopped`, no more are made.
    pub fn are_over(&self, is_stopped: bool) -> bool {
        let is_last = || array::next_index(&self.indices, self.last_opened).is_none();
        self.live.is_empty() && (is_stopped || (self.unmade.is_empty() && is_last()))
    }

    pub fn has_started(&self) -> bool {
        self.live.len() > self.waiting || self.finished > 0 || !self.failures.is_empty()
    }

    /// The verdict on an array in which members have failed. The first failure decides its code.
    pub fn verdict(&self) -> Option<pb::Verdict> {
        let first = self.first_failure.as_ref()?;
        let (failed, all) = (self.failures.len(), array::size(&self.indices));
        let which = fold::numbers(self.failures.iter().map(|it| it.index));
        let message =
            format!("{failed} of {all} members failed: {which}; the first was {}", first.message);
        Some(pb::Verdict { message, ..*first })
    }

    /// The counts, for a summary.
    pub fn counts(&self) -> pb::ArrayStatus {
        pb::ArrayStatus {
            members: array::size(&self.indices),
            running: self.live.len().saturating_sub(self.waiting) as u32,
            finished: self.finished,
            failed: self.failures.len() as u32,
            ..Default::default()
        }
    }

    pub fn live_indices(&self) -> Vec<u32> {
        self.live.values().copied().collect()
    }

    pub fn status(&self) -> pb::ArrayStatus {
        pb::ArrayStatus {
            live: self.live_indices(),
            failures: self.failures.clone(),
            ..self.counts()
        }
    }

    pub fn stored(&self) -> pb::StoredArray {
        pb::StoredArray {
            last_opened: self.last_opened,
            open: self.live.values().chain(&self.unmade).copied().collect(),
            finished: self.finished,
            first_failure: self.first_failure.clone(),
        }
    }

    /// Takes the names of the parts that have changed since the last call.
    pub fn take_changed_parts(&mut self) -> impl Iterator<Item = Part> + use<> {
        let new =
            std::mem::replace(&mut self.written_failures, self.failures.len())..self.failures.len();
        new.map(|index| Part::Failures((index / FAILURES_PER_PART) as u32))
    }

    pub fn failures_in_part(&self, number: u32) -> Option<Vec<pb::FailedMember>> {
        self.failures.chunks(FAILURES_PER_PART).nth(number as usize).map(<[_]>::to_vec)
    }
}
