//! Runs the scheduler when the nodes or the queue have changed, and carries out its decisions.

use mpictl_common::ids::UserName;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

use super::job::Job;
use super::nodes::NodeChange;
use super::scheduler::{Decision, Snapshot};
use super::{Cluster, Effect};

impl Cluster {
    /// Says where a job would go if it were submitted now.
    pub fn plan(&self, spec: &Spec, owner: &UserName) -> pb::PlanResponse {
        let mut waiting = self.context.queue.waiting().filter_map(|id| self.jobs.get(id));
        self.snapshot().preview(spec, owner, waiting.any(|job| job.as_waiting().is_some()))
    }

    pub(super) fn schedule(&mut self) {
        let node_change = self.context.nodes.take_change();
        if !self.context.queue.take_changed() && node_change == NodeChange::None {
            return;
        }
        let mut unassessed = self.context.queue.take_unassessed();
        if node_change == NodeChange::Membership {
            unassessed = self.context.queue.waiting().collect();
        }
        for id in unassessed {
            let Some(job) = self.jobs.get(id) else { continue };
            let prospect = self.snapshot().assess(job.spec(), job.owner());
            self.edit(id, |job, context| job.set_prospect(prospect, context));
        }

        let queue = &self.context.queue;
        let spawning =
            queue.spawning().filter_map(|id| self.jobs.get(id)?.as_spawning(&self.context));
        let waiting = queue.waiting().filter_map(|id| self.jobs.get(id)?.as_waiting());
        let growing = || queue.growing().filter_map(|id| self.jobs.get(id));
        // Jobs grow one at a time, or two would stop for the same free node.
        let is_turn_free = !growing().any(Job::is_growing);
        let growing = growing().filter(|_| is_turn_free).filter_map(Job::as_growing);
        for (id, decision) in self.snapshot().schedule(spawning, waiting, growing) {
            self.edit(id, |job, context| match decision {
                Decision::Start(allotment) => job.start(allotment, context),
                Decision::Wait(shortfall) => job.set_shortfall(shortfall),
                Decision::Grow(nodes) => job.grow(nodes),
                Decision::Spawn(request, runs) => job.spawn(request, runs, context),
                Decision::RefuseSpawn(request, cause) => job.refuse_spawn(request, &cause),
            });
        }
        self.context.queue.retain_spawning(|id| self.jobs.get(*id).is_some_and(Job::is_spawning));
        self.context.queue.retain_growing(|id| self.jobs.get(*id).is_some_and(Job::seeks_growth));

        if self.context.settings.policy.has_provider {
            let wanted = self.snapshot().wanted(self.jobs.iter().map(Job::as_lacking));
            self.context.effects.push(Effect::Wanted(wanted));
        }
    }

    fn snapshot(&self) -> Snapshot<'_> {
        Snapshot::new(&self.context.nodes, self.context.settings.policy, self.context.now)
    }
}
