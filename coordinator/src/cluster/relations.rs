//! Passes news between jobs: an end to those that wait for it, and an array's orders to its members.

use std::collections::BTreeSet;

use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_proto::v1 as pb;

use super::job::Job;
use super::{Cluster, Effect};

impl Cluster {
    /// Has a job told when each job that it waits for is over. The store is asked about those that are not live.
    pub(super) fn await_others(&mut self, id: JobId) {
        for other in self.jobs.get(id).map(Job::awaited_jobs).unwrap_or_default() {
            self.jobs.add_waiter(other, id);
            if self.jobs.get(other).is_none_or(Job::is_over) {
                self.context.effects.push(Effect::LookUpEnd(other));
            }
        }
    }

    pub(super) fn announce_end(&mut self, id: JobId, verdict: Option<&pb::Verdict>) {
        for waiter in self.jobs.take_waiters(id) {
            self.edit(waiter, |job, _| job.hear_end(id, verdict));
        }
    }

    /// Lets the array of a member look at the queue again.
    pub(super) fn wake_array_of(&mut self, member: JobId) {
        if let Some(array) = self.jobs.get(member).and_then(Job::array_id) {
            self.edit(array, |_, _| ());
        }
    }

    /// Sends a signal to the ranks of a job, or of its members.
    pub(super) fn deliver(&mut self, id: JobId, signal: Signal) {
        let members = self.jobs.get(id).into_iter().flat_map(Job::live_members);
        for job in members.chain([id]).filter_map(|id| self.jobs.get(id)) {
            job.deliver(signal, &mut self.context.effects);
        }
    }

    /// Acts on what these jobs, which have just been followed up, mean for others.
    pub(super) fn pass_news_on(&mut self, moved: BTreeSet<JobId>) {
        for (id, verdict) in std::mem::take(&mut self.context.ended) {
            self.announce_end(id, Some(&verdict));
        }
        for id in moved {
            let Some(array) = self.jobs.array_to_lead(id) else { continue };
            let led =
                array.take_new_lead().map(|lead| (lead, Vec::from_iter(array.live_members())));
            let made = array.make_members(&mut self.context);
            if let Some((lead, members)) = led {
                members
                    .into_iter()
                    .for_each(|it| self.edit(it, |job, context| job.follow(&lead, context)));
            }
            for member in made {
                self.jobs.add_waiter(member.id(), id);
                self.admit(member);
                self.edit(id, |_, _| ());
            }
        }
    }
}
