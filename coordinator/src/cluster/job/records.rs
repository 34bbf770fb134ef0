//! Stores a job, and takes it up again. Only decisions are stored. The states of shares and ranks come
//! back from the shepherds.
//!
//! Nothing marks a job as unsaved: its [`Revision`] is worked out from its state. A write then holds the
//! job's head, and only those parts that have changed.

use std::collections::BTreeSet;
use std::time::Duration;

use mpictl_common::ids::NameError;
use mpictl_common::signal::SignalError;
use mpictl_common::spec::{Spec, SpecError};
use mpictl_common::units::millis;
use mpictl_proto::v1 as pb;

use super::attachment::Attachment;
use super::client::ClientState;
use super::inheritance::Origin;
use super::members::Members;
use super::meter::Meter;
use super::relations::Role;
use super::{Delay, Job, Phase, Shown, Waiting};
use crate::cluster::attempt::{self, Attempt};
use crate::cluster::failure::{self, Outcome};
use crate::cluster::queue::Arrival;
use crate::cluster::saving::Saving;
use crate::cluster::scheduler::Shape;
use crate::cluster::{Change, Part, Record, Time};

/// A stored record that this version would not have written.
#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error(transparent)]
    Signal(#[from] SignalError),
}

/// A value that is different after each decision that must be stored before anyone acts on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Revision {
    outcome: failure::Revision,
    /// Absent unless the job is placed.
    attempt: Option<attempt::Revision>,
    has_left_nodes: bool,
    client: u32,
    client_number: u32,
    restores_at_submission: u32,
    edits: u32,
}

/// The parts of a job that the store may lack. The present attempt lists its own until a write begins.
pub struct UnwrittenParts {
    changed: BTreeSet<Part>,
    in_progress: BTreeSet<Part>,
    /// The job's notices when the last write began.
    notices: Vec<String>,
    /// The job's work as it is stored, and as the write in progress has it.
    stored_work: Option<Work>,
    work_in_progress: Option<Work>,
}

/// What a placed job has begun: its attempt's number, and how many worlds and names that has added. For an
/// array it is the last index that it has opened.
type Work = (u32, usize);

impl Default for UnwrittenParts {
    fn default() -> Self {
        let (in_progress, notices, stored_work, work_in_progress) = Default::default();
        Self { changed: [Part::Spec].into(), in_progress, notices, stored_work, work_in_progress }
    }
}

impl UnwrittenParts {
    /// Notes that the stored attempt is over.
    pub fn drop_attempt(&mut self) {
        self.changed.insert(Part::PLACEMENT);
    }

    /// Ends the write in progress. If it failed, its parts go into the next.
    pub fn finish_write(&mut self, succeeded: bool) {
        let mut parts = std::mem::take(&mut self.in_progress);
        if succeeded {
            self.stored_work = self.work_in_progress;
        } else {
            self.changed.append(&mut parts);
        }
    }
}

impl Job {
    pub(super) fn revision(&self) -> Revision {
        Revision {
            outcome: self.outcome.revision(),
            attempt: self.phase.attempt().map(|attempt| attempt.revision()),
            has_left_nodes: self.has_left_nodes(),
            client: self.client.revision(),
            client_number: self.client_number(),
            restores_at_submission: self.restores_at_submission,
            edits: self.edits,
        }
    }

    /// Makes the record for a write that begins now.
    pub(super) fn take_record(&mut self, now: Time) -> Record {
        if let Phase::Ended(shares) = &self.phase {
            let status = pb::JobStatus { shares: shares.clone(), ..self.final_summary(now) };
            return Record::Ended { request_id: self.request_id.clone(), status: status.into() };
        }
        self.unwritten.in_progress = self.take_changed_parts();
        self.unwritten.work_in_progress = self.work();
        let has_more_work = !self.is_accepted() || self.work() > self.unwritten.stored_work;
        let begins_work = has_more_work && self.outcome.verdict().is_none();
        let parts = self.unwritten.in_progress.iter().map(|it| (it.clone(), self.part(it)));
        Record::Live(Change { head: self.head(now), parts: parts.collect(), begins_work }.into())
    }

    /// Takes a stored job up again. A member needs its `array`.
    pub fn restore(
        mut stored: pb::StoredJob,
        array: Option<&Self>,
        arrival: Arrival,
        now: Time,
    ) -> Result<Self, RestoreError> {
        let outcome = Outcome::restore(&stored)?;
        // Version 1 did not store the length of a fence, which was at most ten seconds.
        let fence_ms = if stored.in_parts { stored.fence_ms } else { 10_000 };
        let fence = stored.fenced.then(|| now + Duration::from_millis(fence_ms));
        let spec = match array.and_then(Self::member_spec) {
            Some(spec) => spec.clone(),
            None => Spec::try_from(stored.spec.take().unwrap_or_default())?,
        };
        let (id, owner) = (stored.id.parse()?, stored.user.parse()?);
        let index = stored.membership.as_ref().map_or(0, |it| it.index);
        let (mut role, arrival) = match array {
            Some(it) => (Role::Member { array: it.id, index }, it.arrival.of_member(index)),
            None => (Role::of(id, &spec), arrival),
        };
        if let Some((members, indices)) = role.members_mut().zip(spec.queueing().array.clone()) {
            let failures = std::mem::take(&mut stored.failed_members);
            *members =
                Members::restore(id, indices, stored.array.take().unwrap_or_default(), failures);
        }
        let avoided_nodes: Vec<_> =
            stored.avoided_nodes.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
        let (phase, since) = match Attempt::restore(&mut stored, fence, spec.min_ranks().is_some())?
        {
            // The time that no coordinator ran must not count against the job's start.
            Some(attempt) => (Phase::Placed(attempt.into()), now),
            None if !stored.awaited.is_empty() => (Phase::Held, now),
            None if role.members().is_some() => (Phase::Dealing, now),
            None => {
                let (delay, grows_from) = (fence.map(|_| Delay::Fence), stored.grows_from);
                let waiting = Waiting { delay, grows_from, ..Waiting::default() };
                (Phase::Queued(waiting), fence.unwrap_or(Time(stored.since_ms)))
            }
        };
        // Version 1 measured nothing, so its jobs count from their start.
        let unmetered = pb::StoredMeter {
            until_ms: stored.started_at_ms.unwrap_or(now.0),
            ..Default::default()
        };
        let restores = stored.restores_at_submission;
        let mut job = Self {
            priority: stored.priority,
            role,
            awaited: super::predecessors(&stored.awaited),
            shape: Shape::of(&spec, &owner, &avoided_nodes),
            avoided_nodes,
            meter: Meter::new(stored.meter.unwrap_or(unmetered)),
            origin: Origin::AwaitingRollCall,
            submitted_at: Time(stored.submitted_at_ms),
            started_at: stored.started_at_ms.map(Time),
            phase,
            since,
            quick_failures: stored.quick_failures,
            shown: if outcome.ended_at().is_some() { Shown::Verdict } else { Shown::Nothing },
            outcome,
            client: ClientState::new(stored.suspended, now),
            attachment: Attachment::new(&spec, stored.client),
            notices: stored.notices,
            ..Self::new(id, owner, stored.request_id, spec, arrival, restores, now)
        };
        job.saving = Saving::stored(job.revision());
        job.unwritten.stored_work = job.work();
        // A whole record is replaced by the head at its next write, which must then bring every part.
        if stored.in_parts {
            job.take_changed_parts();
        }
        Ok(job)
    }

    fn work(&self) -> Option<Work> {
        let of_attempt = self.phase.attempt().map(|it| (self.outcome.attempt(), it.additions()));
        of_attempt.or_else(|| Some((self.role.members()?.last_opened()?, 0)))
    }

    /// The last index of an array that the store knows to be opened.
    pub(super) fn last_stored_index(&self) -> Option<u32> {
        self.unwritten.stored_work.map(|(index, _)| index)
    }

    fn take_changed_parts(&mut self) -> BTreeSet<Part> {
        let mut parts = std::mem::take(&mut self.unwritten.changed);
        parts.extend(self.phase.attempt_mut().into_iter().flat_map(Attempt::take_changed_parts));
        parts.extend(self.role.members_mut().into_iter().flat_map(Members::take_changed_parts));
        let before = std::mem::replace(&mut self.unwritten.notices, self.notices.clone());
        let indices = 0..before.len().max(self.notices.len());
        let changed = indices.filter(|index| before.get(*index) != self.notices.get(*index));
        parts.extend(changed.map(|index| Part::Notice(index as u32)));
        parts
    }

    fn head(&self, now: Time) -> pb::StoredJob {
        let fence = match &self.phase {
            Phase::Queued(waiting) => (waiting.delay == Some(Delay::Fence)).then_some(self.since),
            Phase::Placed(attempt) => attempt.fence(),
            Phase::Held | Phase::Dealing | Phase::Ended(_) => None,
        };
        let awaited = self
            .awaited
            .iter()
            .map(|(job, it)| pb::Predecessor { job: job.to_string(), may_fail: *it });
        let mut head = pb::StoredJob {
            id: self.id.to_string(),
            user: self.owner.to_string(),
            request_id: self.request_id.clone(),
            in_parts: true,
            submitted_at_ms: self.submitted_at.0,
            started_at_ms: self.started_at.map(|time| time.0),
            since_ms: self.since.0,
            suspended: self.client.is_suspended(),
            client: self.attachment.stored(),
            fenced: fence.is_some(),
            fence_ms: fence.map_or(0, |end| millis(end.since(now))),
            quick_failures: self.quick_failures,
            restores_at_submission: self.restores_at_submission,
            priority: self.priority,
            awaited: awaited.collect(),
            array: self.role.members().map(Members::stored),
            membership: self.role.membership(),
            avoided_nodes: self.avoided_nodes.iter().map(ToString::to_string).collect(),
            meter: Some(self.meter.stored()),
            ..Default::default()
        };
        self.outcome.write_to(&mut head);
        match &self.phase {
            Phase::Queued(waiting) => head.grows_from = waiting.grows_from,
            Phase::Placed(attempt) => attempt.write_to(&mut head),
            Phase::Held | Phase::Dealing | Phase::Ended(_) => {}
        }
        head
    }

    /// The present value of a part. `None` if the job has no such part.
    fn part(&self, part: &Part) -> Option<pb::StoredJob> {
        let mut stored = pb::StoredJob::default();
        match part {
            Part::Spec if self.array_id().is_some() => return None,
            Part::Failures(number) => {
                stored.failed_members = self.role.members()?.failures_in_part(*number)?
            }
            Part::Spec => stored.spec = Some(self.spec.message().clone()),
            Part::Notice(index) => stored.notices.push(self.notices.get(*index as usize)?.clone()),
            _ => return self.phase.attempt()?.part(part),
        }
        Some(stored)
    }
}
