//! Acts on the roll call, and on a node's evidence that the coordinator started from a backup.

use mpictl_common::ids::NodeName;

use super::job::Job;
use super::time::Alarm;
use super::{Cluster, Effect, Hello};

impl Cluster {
    /// Looks in a Hello for work that the stored state does not know. The epoch shows work that has
    /// ended since, and the shares show running work even if the agent is too old to know of epochs.
    pub(super) fn check_for_restore(&mut self, name: &NodeName, hello: &Hello) {
        if let Some(seen) = hello.last_epoch.filter(|seen| self.context.epoch.is_behind(*seen)) {
            self.note_restore(name, seen.restores);
        }
        for id in &hello.shares {
            let unknown = self.jobs.get(id.job).and_then(|job| job.restores_at_unknown(id.attempt));
            if let Some(restores) = unknown {
                self.note_restore(name, restores);
                self.edit(id.job, |job, _| job.lose_unknown_attempt(id.attempt, name));
            }
        }
    }

    /// Lets the inherited jobs start if the roll call is over, or sets the alarm for its end.
    pub(super) fn check_roll_call(&mut self) {
        let context = &mut self.context;
        let Some(end) = context.epoch.roll_call_ends_at(context.settings.timeouts) else { return };
        context.alarms.set(Alarm::RollCall, (context.now < end).then_some(end));
        if context.now < end {
            return;
        }
        let before = context.epoch.stored();
        context.epoch.end_roll_call();
        let after = Some(context.epoch.stored()).filter(|after| *after != before);
        context.effects.extend(after.map(Effect::SaveEpoch));
        context.queue.request_pass();
        self.jobs.edit_all().for_each(Job::end_roll_call);
    }

    fn note_restore(&mut self, witness: &NodeName, restores: u32) {
        let raised = self.context.epoch.note_restore(restores, self.context.now);
        if raised == 0 {
            return;
        }
        self.jobs.edit_all().for_each(|job| job.note_restore(raised));
        self.context.effects.push(Effect::SaveEpoch(self.context.epoch.stored()));
        // Nodes that were welcomed before this must learn the new count, and name their shares again.
        let nodes = self.context.nodes.iter();
        let others = nodes.filter(|node| node.is_linked() && node.name() != witness);
        for name in others.map(|node| node.name().clone()).collect::<Vec<_>>() {
            self.context.effects.push(Effect::CloseLink(name.clone()));
            self.link_down(&name);
        }
    }
}
