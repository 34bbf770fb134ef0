//! What the cluster asks to have stored, and what it starts from.

use std::collections::BTreeMap;

use bytes::Bytes;
use mpictl_common::ids::UserName;
use mpictl_proto::v1 as pb;

use super::Time;

/// What an earlier coordinator stored.
#[derive(Debug, Clone, Default)]
pub struct SavedState {
    /// Its `writes` counts every [`Record`] that was stored.
    pub epoch: pb::StoredEpoch,
    pub nodes: Vec<pb::StoredNode>,
    /// The live jobs in order of arrival, each with its parts merged into its head.
    pub jobs: Vec<pb::StoredJob>,
    /// What the jobs that have recently ended had booked.
    pub past_use: Vec<PastUse>,
}

/// The core seconds of a user's jobs that ended at about one time.
#[derive(Debug, Clone)]
pub struct PastUse {
    pub user: UserName,
    pub at: Time,
    pub core_seconds: f64,
}

/// One write of a job.
#[derive(Debug, Clone)]
pub enum Record {
    Live(Box<Change>),
    /// This replaces the job's head and all of its parts.
    Ended {
        request_id: String,
        status: Box<pb::JobStatus>,
    },
}

/// What has changed in a live job since its last write that succeeded.
#[derive(Debug, Clone)]
pub struct Change {
    /// The job's small fields, which every write replaces.
    pub head: pb::StoredJob,
    /// The parts to replace. `None` deletes one.
    pub parts: BTreeMap<Part, Option<pb::StoredJob>>,
    /// See [`Record::begins_work`].
    pub begins_work: bool,
}

/// Names a part of a stored job. Parts are merged in the order of this type.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Spec,
    Notice(u32),
    /// Some of an array's failed members.
    Failures(u32),
    /// A world, with the shares that it added to its attempt.
    World(u32),
    /// A published name, by its key.
    Name(Bytes),
    /// The answer to a request, by its share and number.
    Answer(u32, u64),
}

impl Part {
    /// The first part of an attempt. Every later part belongs to the attempt too.
    pub const PLACEMENT: Self = Self::World(0);
}

impl Change {
    /// Whether the stored attempt is over, so that its parts must be deleted before these are written.
    pub fn replaces_attempt(&self) -> bool {
        self.parts.contains_key(&Part::PLACEMENT)
    }
}

impl Record {
    /// Whether the write begins new work: a job, an attempt, a world or a published name. A store that
    /// is short of room refuses these, and keeps what room it has for the others.
    pub fn begins_work(&self) -> bool {
        matches!(self, Self::Live(change) if change.begins_work)
    }
}
