//! Holds the live jobs, and remembers which of them have been edited and must be looked at again.

use std::collections::{BTreeSet, HashMap};

use mpictl_common::ids::{AttemptId, JobId, UserName};
use mpictl_common::verdict;
use mpictl_proto::v1 as pb;

use super::caps::{BarrierUsage, QueueUsage};
use super::failure::Fault;
use super::job::{Advance, Job};
use super::time::Alarm;
use super::{Context, Effect, Time};

/// A caller can change a job only by a method that notes the edit, so none can forget to.
#[derive(Default)]
pub struct Jobs {
    by_id: HashMap<JobId, Job>,
    by_request: HashMap<(UserName, String), JobId>,
    edited: BTreeSet<JobId>,
    /// Each job whose end is awaited, with a job that waits for it.
    waiters: BTreeSet<(JobId, JobId)>,
    queue_usage: QueueUsage,
    barrier_usage: BarrierUsage,
}

impl Jobs {
    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.by_id.get(&id)
    }

    pub fn of_request(&self, owner: &UserName, request_id: &str) -> Option<JobId> {
        self.by_request.get(&(owner.clone(), request_id.to_owned())).copied()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.by_id.values()
    }

    pub fn queue_usage(&self) -> &QueueUsage {
        &self.queue_usage
    }

    pub fn insert(&mut self, job: Job) {
        // Members share the specification of their array.
        if job.array_id().is_none() {
            self.queue_usage.add(job.owner(), job.spec());
        }
        self.edited.insert(job.id());
        self.by_request.insert(job.request(), job.id());
        self.by_id.insert(job.id(), job);
    }

    pub fn edit(&mut self, id: JobId) -> Option<&mut Job> {
        let job = self.by_id.get_mut(&id)?;
        self.edited.insert(id);
        Some(job)
    }

    pub fn edit_all(&mut self) -> impl Iterator<Item = &mut Job> {
        self.edited.extend(self.by_id.keys());
        self.by_id.values_mut()
    }

    /// Lends an array, to make its members and give them its lead. That is no edit of the array.
    pub fn array_to_lead(&mut self, id: JobId) -> Option<&mut Job> {
        self.by_id.get_mut(&id).filter(|job| job.is_array())
    }

    pub fn has_edited(&self) -> bool {
        !self.edited.is_empty()
    }

    pub fn add_waiter(&mut self, awaited: JobId, waiter: JobId) {
        self.waiters.insert((awaited, waiter));
    }

    pub fn take_waiters(&mut self, awaited: JobId) -> Vec<JobId> {
        let all = (awaited, JobId::from_bits(0))..=(awaited, JobId::from_bits(u64::MAX));
        self.waiters.extract_if(all, |_| true).map(|(_, waiter)| waiter).collect()
    }

    /// Gives every attached client a full timeout from now. That only moves deadlines later, so no
    /// job counts as edited.
    pub fn forgive_silence(&mut self, now: Time) {
        self.by_id.values_mut().for_each(|job| job.client().forgive_silence(now));
    }

    /// Passes a chunk of a barrier to its job. Barriers are frequent and change nothing that is
    /// stored or shown, so the job counts as edited only if the chunk fails it. A chunk that passes
    /// the cap on all barriers may fail another job.
    pub fn contribute(
        &mut self,
        id: AttemptId,
        share: u32,
        chunk: &pb::CollectiveChunk,
        context: &mut Context,
    ) {
        let Some(job) = self.by_id.get_mut(&id.job) else { return };
        if let Err(fault) = job.contribute(share, chunk, &mut context.effects) {
            job.judge(fault);
            self.edited.insert(id.job);
        }
        self.barrier_usage.set(id.job, job.barrier_memory());
        if let Some((id, cause)) = self.barrier_usage.excess(id.job, context.settings.policy.caps)
            && let Some(job) = self.edit(id)
        {
            job.discard_barriers();
            job.judge(Fault::CannotProceed(verdict::internal(cause)));
            self.barrier_usage.set(id, 0);
        }
    }

    /// Takes in the result of storing a job. A job whose submission could not be stored is dropped.
    pub fn saved(&mut self, id: JobId, result: Result<(), String>, context: &mut Context) {
        if result.is_ok() {
            context.epoch.count_write();
        }
        if let Some(Err(cause)) = self.edit(id).map(|job| job.saved(result, context)) {
            self.remove(id, context);
            context.effects.push(Effect::Reject(id, cause));
        }
    }

    /// Lets each edited job make the moves that are now due. Returns those jobs.
    pub fn advance_edited(&mut self, context: &mut Context) -> BTreeSet<JobId> {
        let edited = std::mem::take(&mut self.edited);
        for id in &edited {
            if self.by_id.get_mut(id).map(|job| job.advance(context)) == Some(Advance::Again) {
                self.edited.insert(*id);
            }
        }
        edited
    }

    /// Stores, sends and shows what has changed in a job. Forgets the job once nothing is left of it.
    pub fn follow_up(&mut self, id: JobId, context: &mut Context) {
        let Some(job) = self.by_id.get_mut(&id) else { return };
        job.follow_up(context);
        self.barrier_usage.set(id, job.barrier_memory());
        if job.can_be_forgotten() {
            self.remove(id, context);
        }
    }

    fn remove(&mut self, id: JobId, context: &mut Context) {
        if let Some(job) = self.by_id.remove(&id) {
            if job.array_id().is_none() {
                self.queue_usage.remove(job.owner(), job.spec());
            }
            job.awaited_jobs().into_iter().for_each(|other| _ = self.waiters.remove(&(other, id)));
            self.by_request.remove(&job.request());
        }
        context.alarms.set(Alarm::Job(id), None);
    }
}
