//! The store of a coordinator inside `run`. It holds only ended jobs, since nothing outlives it.

use mpictl_common::ids::JobId;
use mpictl_proto::v1 as pb;

use super::writer::{REPEATED, Write, WriteOutcome};
use crate::cluster::Record;

/// The ended jobs, oldest first, each with its request id. A `run` has just one.
#[derive(Default)]
pub struct MemoryStore(Vec<(String, pb::JobStatus)>);

impl MemoryStore {
    pub fn with_ended_job(status: pb::JobStatus) -> Self {
        Self(vec![(String::new(), status)])
    }

    pub fn ended(&self) -> impl DoubleEndedIterator<Item = &pb::JobStatus> {
        self.0.iter().map(|(_, status)| status)
    }

    pub fn job_of_request(&self, user: &str, request_id: &str) -> Option<JobId> {
        let (_, status) = self.0.iter().find(|(id, it)| id == request_id && it.user == user)?;
        status.id.parse().ok()
    }

    /// Makes one change. Like the database, it refuses a second job with the same request id.
    pub fn write(&mut self, write: Write) -> Option<WriteOutcome> {
        let Write::SaveJob(id, record) = write else { return write.outcome(Ok(())) };
        let (user, request_id) = match &record {
            Record::Live(change) => (&change.head.user, &change.head.request_id),
            Record::Ended { request_id, status } => (&status.user, request_id),
        };
        if self.job_of_request(user, request_id).is_some_and(|first| first != id) {
            return Some(WriteOutcome::Saved(id, Err(REPEATED.to_owned())));
        }
        if let Record::Ended { request_id, status } = record {
            self.0.retain(|(_, earlier)| earlier.id != status.id);
            self.0.push((request_id, *status));
        }
        Some(WriteOutcome::Saved(id, Ok(())))
    }
}
