//! The store of a coordinator inside `run`. It holds only ended jobs, since nothing outlives it.

use std::collections::VecDeque;

use mpictl_common::ids::JobId;
use mpictl_proto::v1 as pb;

use super::writer::{REPEATED, Write, WriteOutcome};
use crate::cluster::Record;

/// How many ended jobs are kept. Only the members of an array come to more.
const MAX_JOBS: usize = 1000;

/// The ended jobs, oldest first, each with its request id.
#[derive(Default)]
pub struct MemoryStore(VecDeque<(String, pb::JobStatus)>);

impl MemoryStore {
    pub fn with_ended_job(status: pb::JobStatus) -> Self {
        Self([(String::new(), status)].into())
    }

    pub fn ended(&self) -> impl DoubleEndedIterator<Item = &pb::JobStatus> {
        self.0.iter().map(|(_, status)| status)
    }

    pub fn find(&self, id: JobId) -> Option<&pb::JobStatus> {
        let id = id.to_string();
        self.ended().rfind(|status| status.id == id)
    }

    pub fn job_of_request(&self, user: &str, request_id: &str) -> Option<JobId> {
        let (_, status) = self.0.iter().find(|(id, it)| id == request_id && it.user == user)?;
        status.id.parse().ok()
    }

    /// Makes one change. Like the database, it refuses a second job with the same request id.
    pub fn write(&mut self, write: Write) -> Option<WriteOutcome> {
        if let Write::LookUpEnd(id) = write {
            return Some(WriteOutcome::EndFound(
                id,
                self.find(id).and_then(|it| it.verdict.clone()),
            ));
        }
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
            self.0.push_back((request_id, *status));
            self.0.drain(..self.0.len().saturating_sub(MAX_JOBS));
        }
        Some(WriteOutcome::Saved(id, Ok(())))
    }
}
