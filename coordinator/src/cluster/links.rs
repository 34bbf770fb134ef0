//! Handles nodes that join, go quiet, come back and are lost, and passes their news to their jobs.
//!
//! ```text
//! Up -> Down   the link closed, or we closed it after three missed heartbeats
//! any -> Lost  silent for the node timeout, or known to have ended; its shares are lost
//! any -> Up    a Hello
//! Lost -> gone it has no state, and has been silent for so long that no rank of it can be alive
//! ```

use mpictl_common::capability;
use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::units::{millis, show_duration};
use mpictl_proto::v1::{self as pb, news::Kind, to_node::Message};

use super::job::Job;
use super::nodes::Node;
use super::time::Alarm;
use super::{Cluster, Effect, Hello};

const GONE_SINCE_BACKUP: &str =
    "it no longer has the job that the coordinator's backup shows on it";

/// What is known of the ranks of a node that is lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// Its agent or its provider has said that they are dead.
    RanksGone,
    /// They may run until their lease ends.
    Unconfirmed,
}

impl Cluster {
    /// Whether a Hello must not become a link. Its agent will dial again.
    ///
    /// A connection that its agent has given up can still deliver its Hello. That one lacks the shares
    /// assigned since, which would be taken for lost while their ranks run.
    ///
    /// A lost node may come back with a share whose loss is not stored yet. That share cannot be torn
    /// down yet, and a link would renew the lease that the job is waiting out.
    ///
    /// An agent may outlive its provider's word by seconds. A job that was placed on it would be lost.
    ///
    /// A node may know a later term, so that this coordinator may have been replaced.
    pub fn turns_away(&self, name: &NodeName, hello: &Hello) -> bool {
        let loss_is_unstored = |id: &AttemptId| {
            self.jobs.get(id.job).is_some_and(|job| !job.is_stored() && job.relies_on_leases())
        };
        let is_lost = self.context.nodes.get(name).is_some_and(Node::is_lost);
        self.context.epoch.term_needed_for(hello.last_epoch).is_some()
            || self.context.nodes.is_overtaken(name, hello)
            || self.context.nodes.is_given_up(name, hello)
            || (is_lost && hello.shares.iter().any(loss_is_unstored))
    }

    /// Welcomes a node, and compares the shares that it holds with those that it should.
    pub(super) fn link_up(&mut self, name: NodeName, hello: Hello) {
        self.check_for_restore(&name, &hello);
        let heard_at = self.context.nodes.get(&name).map_or(self.context.now, Node::heard_at);
        self.context.nodes.link_up(&name, &hello, self.context.now);
        self.give_up_teardowns(&name);

        let timeouts = self.context.settings.timeouts;
        let (mut unclaimed, mut heartbeat) = (hello.shares, timeouts.heartbeat());
        for (id, share) in self.context.nodes.get(&name).map(Node::shares).unwrap_or_default() {
            self.edit(id, |job, context| {
                let attempt = job.attempt_id();
                let held = unclaimed.contains(&attempt);
                // A share from a backup is never assigned again, since it may have run already.
                let cause = if !held && job.predates_restore(&context.epoch) {
                    GONE_SINCE_BACKUP
                } else if !job.relink(share, &hello.incarnation, held) {
                    "its agent started again without the job"
                } else {
                    unclaimed.remove(&attempt);
                    let needed = job.lease_of(share).map(|lease| timeouts.heartbeat_for(lease));
                    heartbeat = needed.map_or(heartbeat, |needed| needed.min(heartbeat));
                    return;
                };
                job.lose_share(share, &name, cause, Some(heard_at), context);
            });
        }
        self.context.nodes.set_stale(&name, unclaimed.clone());
        // A share whose end is not yet stored is kept until it is. The others go at once.
        unclaimed.retain(|id| match self.jobs.edit(id.job).filter(|job| !job.is_stored()) {
            Some(job) => {
                job.tear_down(&name, id.attempt, &mut self.context.nodes);
                false
            }
            None => true,
        });
        let welcome = pb::Welcome {
            protocol_version: mpictl_proto::PROTOCOL_VERSION,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            heartbeat_ms: millis(heartbeat),
            capabilities: Some(capability::own()),
            stale: unclaimed.into_iter().map(Into::into).collect(),
            epoch: Some(self.context.epoch.current()),
        };
        self.context.effects.push(Effect::Send(name.clone(), Message::Welcome(welcome).into()));
        if self.context.nodes.is_dismissed() {
            self.context.effects.push(dismissal(&name));
        }
        self.check_answered(&name);
        self.check_silence(&name);
    }

    pub(super) fn link_down(&mut self, name: &NodeName) {
        if self.context.nodes.get(name).is_some_and(Node::is_linked) {
            self.context.nodes.link_down(name);
            self.tell_jobs_of_silence(name);
        }
    }

    pub(super) fn answer_ping(&mut self, name: NodeName, heartbeat: pb::Heartbeat) {
        if self.context.nodes.hear(&name, self.context.now) {
            let pong = pb::Heartbeat { epoch: Some(self.context.epoch.current()), ..heartbeat };
            self.context.effects.push(Effect::Send(name, Message::Pong(pong).into()));
        }
    }

    /// Takes in a node's offer of a port, which one of its jobs may be waiting for.
    pub(super) fn hear_free_port(&mut self, name: &NodeName, port: u32) {
        let had_none = self.context.nodes.add_free_port(name, port);
        let node = self.context.nodes.get(name).filter(|_| had_none);
        for (job, _) in node.map(Node::shares).unwrap_or_default() {
            self.edit(job, |_, _| ());
        }
    }

    pub(super) fn hear_news(&mut self, name: &NodeName, id: AttemptId, news: Kind) {
        if !self.context.nodes.hear(name, self.context.now) {
            return;
        }
        // The number comes from our own records, so a node can speak only for its own share.
        let share = self.context.nodes.get(name).and_then(|node| node.share_of(id.job));
        let is_present = self.jobs.get(id.job).is_some_and(|job| job.attempt_id() == id);
        if matches!(news, Kind::Released(_)) {
            self.context.nodes.epilog_done(name, id.job);
        }
        match (news, share.filter(|_| is_present)) {
            // The node was already tearing the share down, on an order that the backup does not know.
            (Kind::Released(_), Some(share)) => {
                self.edit(id.job, |job, context| {
                    job.lose_share(share, name, GONE_SINCE_BACKUP, None, context);
                });
            }
            (Kind::Released(_), None) => {
                let job = self.jobs.edit(id.job);
                let still_waits = job.is_some_and(|job| job.teardowns().confirm(name, id.attempt));
                self.context.nodes.torn_down(name, id, still_waits);
                self.check_answered(name);
            }
            (_, None) => {}
            (Kind::Contribution(chunk), Some(share)) => {
                self.jobs.contribute(id, share, &chunk, &mut self.context);
            }
            (Kind::Report(report), Some(share)) => {
                self.edit(id.job, |job, context| job.hear_report(share, &report, context));
            }
            (Kind::Broken(broken), Some(share)) => {
                let avoidable = (broken.may_move && self.could_move(id.job, name)).then_some(name);
                self.edit(id.job, |job, context| {
                    job.hear_broken(share, broken, avoidable, context)
                });
            }
            (Kind::Event(event), Some(share)) => {
                self.edit(id.job, |job, context| job.hear_event(share, &event, context));
            }
            (Kind::Request(request), Some(share)) => {
                self.edit(id.job, |job, context| job.hear_request(share, request, context));
            }
            (Kind::Fetched(fetched), Some(share)) => {
                self.edit(id.job, |job, _| job.hear_fetched(share, fetched));
            }
            (Kind::Traced(traced), Some(share)) => {
                self.edit(id.job, |job, _| job.hear_traced(share, traced));
            }
        }
    }

    /// Takes in a change of a node's fault. The jobs that avoid a node may use it again once it is well.
    pub(super) fn hear_fault(&mut self, name: &NodeName, fault: &str) {
        self.context.nodes.set_fault(name, fault);
        if fault.is_empty() {
            let avoiding = self.jobs.iter().filter(|job| job.avoided_nodes().contains(name));
            for id in avoiding.map(Job::id).collect::<Vec<_>>() {
                self.edit(id, |job, _| job.change_avoided_nodes(|all| all.retain(|it| it != name)));
            }
        }
    }

    pub(super) fn hear_goodbye(&mut self, name: &NodeName) {
        // A provider of containers knows why it stopped an agent, and is about to say.
        if !self.context.settings.policy.has_provider || self.context.nodes.has_roster() {
            self.lose_node(name, "its agent was stopped", Loss::RanksGone);
        }
    }

    /// Acts on how long a node has been silent, and sets its next alarm.
    pub(super) fn check_silence(&mut self, name: &NodeName) {
        let (now, timeouts) = (self.context.now, self.context.settings.timeouts);
        let Some(node) = self.context.nodes.get(name) else { return };
        if node.is_lost() {
            return self.forget_when_due(name);
        }
        let suspect_at = node.heard_at() + timeouts.suspect_after();
        let lost_at = node.heard_at() + timeouts.lost_after();
        if now >= lost_at {
            let silence = show_duration(timeouts.node);
            let cause = format!("nothing was heard from its agent for {silence}");
            return self.lose_node(name, &cause, Loss::Unconfirmed);
        }
        if now >= suspect_at && node.is_linked() {
            self.context.effects.push(Effect::CloseLink(name.clone()));
            self.link_down(name);
        }
        let next = if now < suspect_at { suspect_at } else { lost_at };
        self.context.alarms.set(Alarm::Node(name.clone()), Some(next));
    }

    /// Takes a node for dead, and tells the attempts that have a share on it.
    pub(super) fn lose_node(&mut self, name: &NodeName, cause: &str, loss: Loss) {
        if self.context.nodes.get(name).is_none_or(Node::is_lost) {
            return;
        }
        self.context.nodes.lose(name);
        self.context.epoch.node_lost(name);
        self.tell_jobs_of_silence(name);
        let Some(node) = self.context.nodes.get(name) else { return };
        self.context.effects.push(Effect::CloseLink(name.clone()));
        if !node.is_stateful() {
            self.context.effects.push(Effect::FreeName(name.clone()));
        }
        let renewed_at = (loss == Loss::Unconfirmed).then(|| node.heard_at());
        for (job, share) in node.shares() {
            self.edit(job, |job, context| job.lose_share(share, name, cause, renewed_at, context));
        }
        self.forget_when_due(name);
    }

    /// Loses a node on its provider's word, for as long as its present agent lives.
    pub(super) fn give_up_node(&mut self, name: &NodeName, cause: &str, loss: Loss) {
        self.context.nodes.give_up(name);
        self.lose_node(name, cause, loss);
    }

    pub(super) fn remove_node(&mut self, name: &NodeName) {
        self.lose_node(name, "an admin removed it", Loss::Unconfirmed);
        self.context.nodes.expire(name);
        self.forget_when_due(name);
    }

    /// Tells the agents of a fixed set to stop.
    pub(super) fn dismiss_roster(&mut self) {
        self.context.nodes.dismiss();
        if self.context.nodes.is_dismissed() {
            let linked = self.context.nodes.iter().filter(|node| node.is_linked());
            self.context.effects.extend(linked.map(|node| dismissal(node.name())));
        }
    }

    /// Forgets a lost node without state, or sets the alarm for doing so. Containers come and go
    /// under new names, and would otherwise pile up.
    fn forget_when_due(&mut self, name: &NodeName) {
        let (now, timeouts) = (self.context.now, self.context.settings.timeouts);
        let alarm = Alarm::Node(name.clone());
        let node = self.context.nodes.get(name).filter(|node| !node.is_stateful());
        let due = node.map(|node| node.heard_at() + timeouts.forgotten_after());
        if due.is_none_or(|due| now < due) {
            self.context.alarms.set(alarm, due);
        } else if self.jobs.iter().any(|job| job.is_placed_on(name)) {
            // That job has yet to give its booking back to the node of this name.
            self.context.alarms.set(alarm, Some(now + timeouts.lost_after()));
        } else {
            self.context.nodes.forget(name);
        }
    }

    /// Notes that a linked node has answered the roll call, if it has no stale share left.
    fn check_answered(&mut self, name: &NodeName) {
        if self.context.nodes.get(name).is_some_and(|node| !node.has_stale_shares()) {
            self.context.epoch.node_answered(name);
        }
    }

    /// Tells the jobs on a node that its link has gone.
    fn tell_jobs_of_silence(&mut self, name: &NodeName) {
        for (job, share) in self.context.nodes.get(name).map(Node::shares).unwrap_or_default() {
            self.edit(job, |job, _| job.unlink(share));
        }
        self.give_up_teardowns(name);
    }

    /// Stops jobs from waiting for an answer on a link that has ended. The node's next Hello names
    /// whatever it still holds.
    fn give_up_teardowns(&mut self, name: &NodeName) {
        for job in self.context.nodes.take_teardowns(name) {
            self.edit(job, |job, _| job.teardowns().give_up(name));
        }
    }
}

fn dismissal(name: &NodeName) -> Effect {
    Effect::Send(name.clone(), Message::Dismissal(pb::Dismissal {}).into())
}
