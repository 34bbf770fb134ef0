//! The callers that wait for news of each live job: its summary, the saving of a change, or its
//! stacks. Removing a job closes all of their channels.

use std::collections::HashMap;

use mpictl_common::ids::JobId;
use mpictl_proto::v1 as pb;
use tokio::sync::{oneshot, watch};

/// Resolves once a change to a job or a node is stored, or gives the reason that it could not be.
pub type SaveReceipt = oneshot::Receiver<Result<(), String>>;

/// Tells a job's current `Jobs.Attach` call from the ones that it replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttachmentId(u64);

#[derive(Default)]
pub struct JobWatchers {
    jobs: HashMap<JobId, WatchedJob>,
    last_attachment: u64,
}

struct WatchedJob {
    summary: watch::Sender<pb::JobStatus>,
    awaiting_save: Vec<oneshot::Sender<Result<(), String>>>,
    awaiting_stacks: Vec<oneshot::Sender<Vec<pb::Stack>>>,
    attachment: Option<AttachmentId>,
}

impl JobWatchers {
    pub fn add(&mut self, job: JobId, summary: pb::JobStatus) {
        let watched = WatchedJob {
            summary: watch::Sender::new(summary),
            awaiting_save: Vec::new(),
            awaiting_stacks: Vec::new(),
            attachment: None,
        };
        self.jobs.insert(job, watched);
    }

    /// Forgets a job, and returns its last summary.
    pub fn remove(&mut self, job: JobId) -> Option<pb::JobStatus> {
        let watched = self.jobs.remove(&job)?;
        Some(watched.summary.borrow().clone())
    }

    /// Follows a job's summary until the job is over. Returns `None` if it is not live.
    pub fn watch_summary(&self, job: JobId) -> Option<watch::Receiver<pb::JobStatus>> {
        self.jobs.get(&job).map(|watched| watched.summary.subscribe())
    }

    /// Sets a job's summary. Watchers wake only if it differs from the last.
    pub fn publish_summary(&self, job: JobId, summary: pb::JobStatus) {
        if let Some(watched) = self.jobs.get(&job) {
            watched.summary.send_if_modified(|last| std::mem::replace(last, summary) != *last);
        }
    }

    /// Makes a receipt for the event that the cluster was just given. For a job that is over there
    /// is nothing to store, so the receipt resolves at once.
    pub fn await_save(&mut self, job: JobId) -> SaveReceipt {
        let (sender, receipt) = oneshot::channel();
        match self.jobs.get_mut(&job) {
            Some(watched) => watched.awaiting_save.push(sender),
            None => drop(sender.send(Ok(()))),
        }
        receipt
    }

    /// Resolves every open receipt of a job.
    pub fn report_save(&mut self, job: JobId, result: &Result<(), String>) {
        let Some(watched) = self.jobs.get_mut(&job) else { return };
        for sender in watched.awaiting_save.drain(..) {
            let _ = sender.send(result.clone());
        }
    }

    /// Keeps `reply` until the job's stacks arrive. It is dropped unanswered if the job is over first.
    pub fn await_stacks(&mut self, job: JobId, reply: oneshot::Sender<Vec<pb::Stack>>) {
        if let Some(watched) = self.jobs.get_mut(&job) {
            watched.awaiting_stacks.push(reply);
        }
    }

    pub fn report_stacks(&mut self, job: JobId, stacks: &[pb::Stack]) {
        let Some(watched) = self.jobs.get_mut(&job) else { return };
        for reply in watched.awaiting_stacks.drain(..) {
            let _ = reply.send(stacks.to_vec());
        }
    }

    /// Starts a new attachment of a client to the job, which replaces the last one.
    pub fn attach(&mut self, job: JobId) -> AttachmentId {
        self.last_attachment += 1;
        let id = AttachmentId(self.last_attachment);
        if let Some(watched) = self.jobs.get_mut(&job) {
            watched.attachment = Some(id);
        }
        id
    }

    /// Makes the job deaf to its present attachment.
    pub fn drop_attachment(&mut self, job: JobId) {
        if let Some(watched) = self.jobs.get_mut(&job) {
            watched.attachment = None;
        }
    }

    pub fn is_attached(&self, job: JobId, id: AttachmentId) -> bool {
        self.jobs.get(&job).is_some_and(|watched| watched.attachment == Some(id))
    }
}
