//! Nodes coming, going quiet, coming back and being lost, and what they say in between.
//!
//! ```text
//! Up -> Down   the link closed, or we closed it after three missed heartbeats
//! any -> Lost  silent for the node timeout, or known to have ended; its shares are lost
//! any -> Up    a Hello
//! Lost -> gone it has no state, and has been silent for so long that no rank of it can be alive
//! ```

use std::collections::BTreeSet;

use mpictl_common::ids::{AttemptId, JobId, NameError, NodeName};
use mpictl_common::units::{millis, show_duration};
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, news::Kind, to_node::Message};

use super::job::{Job, Phase};
use super::node::{Link, Node};
use super::time::Alarm;
use super::{Cluster, Effect};

#[derive(Debug, Clone)]
pub struct Hello {
    pub facts: pb::NodeFacts,
    pub incarnation: String,
    pub stateful: bool,
    pub shares: BTreeSet<AttemptId>,
    pub sent_at_ms: u64,
}

impl TryFrom<pb::Hello> for Hello {
    type Error = NameError;

    fn try_from(hello: pb::Hello) -> Result<Self, NameError> {
        Ok(Self {
            shares: hello.shares.iter().map(AttemptId::try_from).collect::<Result<_, _>>()?,
            facts: hello.facts.unwrap_or_default(),
            incarnation: hello.incarnation,
            stateful: hello.stateful,
            sent_at_ms: hello.sent_at_ms,
        })
    }
}

impl Cluster {
    /// A connection that its agent has given up can still deliver its Hello. That must not become a
    /// link: it lacks the shares assigned since, which would be taken for lost while their ranks run.
    pub fn is_overtaken(&self, name: &NodeName, hello: &Hello) -> bool {
        self.nodes.get(name).is_some_and(|node| {
            node.link != Link::Lost
                && node.incarnation == hello.incarnation
                && node.greeted_at_ms > hello.sent_at_ms
        })
    }

    pub(super) fn link_up(&mut self, name: NodeName, hello: Hello) {
        let Hello { facts, incarnation, stateful, shares: mut held, sent_at_ms } = hello;
        let node = self
            .nodes
            .entry(name.clone())
            .or_insert_with(|| Node::restore(Default::default(), self.now));
        let before = node.stored(&name);
        (node.facts, node.incarnation, node.stateful) = (facts, incarnation.clone(), stateful);
        (node.link, node.heard, node.greeted_at_ms) = (Link::Up, self.now, sent_at_ms);
        let after = node.stored(&name);
        let shares = node.shares.clone();
        if after != before {
            self.effects.push(Effect::SaveNode(Box::new(after)));
            self.nodes_changed = true;
        }
        self.give_up_releases(&name);

        for (id, number) in shares {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let share_id = job.share_id();
            if job.relink(number, &incarnation, held.contains(&share_id)) {
                held.remove(&share_id);
                self.touched.insert(id);
            } else {
                self.lose_share(id, number, &name, "its agent started again without the job");
            }
        }
        self.nodes.entry(name.clone()).and_modify(|node| node.stale.clone_from(&held));
        held.retain(|share| !self.release_once_saved(&name, *share));
        let welcome = pb::Welcome {
            protocol_version: mpictl_proto::PROTOCOL_VERSION,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            heartbeat_ms: millis(self.settings.timeouts.heartbeat()),
            capabilities: Some(mpictl_common::capability::own()),
            stale: held.into_iter().map(Into::into).collect(),
        };
        self.effects.push(Effect::Send(name.clone(), Message::Welcome(welcome).into()));
        self.check_in(&name);
        self.reschedule = true;
        self.check_silence(&name);
    }

    pub(super) fn link_down(&mut self, name: &NodeName) {
        if self.nodes.get(name).is_some_and(Node::is_linked) {
            self.take_down(name, Link::Down);
        }
    }

    pub(super) fn ping(&mut self, name: NodeName, heartbeat: pb::Heartbeat) {
        if self.hear(&name) {
            self.effects.push(Effect::Send(name, Message::Pong(heartbeat).into()));
        }
    }

    pub(super) fn news(&mut self, name: &NodeName, id: AttemptId, news: Kind) {
        if !self.hear(name) {
            return;
        }
        if let Kind::Released(_) = news {
            return self.released(name, id);
        }
        // The number comes from our own records, so a node can speak only for its own share.
        let Some(&number) = self.nodes.get(name).and_then(|node| node.shares.get(&id.job)) else {
            return;
        };
        if self.jobs.get(&id.job).is_none_or(|job| job.share_id() != id) {
            return;
        }
        match news {
            Kind::Report(report) => self.change(id.job, |job| job.report(number, report)),
            Kind::Broken(broken) => self.change(id.job, |job| job.broken(number, broken.verdict)),
            Kind::Contribution(chunk) => self.contribute(id, number, &chunk),
            Kind::Request(request) => self.request(id.job, number, request),
            Kind::Fetched(fetched) => self.change(id.job, |job| job.fetched(number, fetched)),
            Kind::Traced(traced) => self.change(id.job, |job| job.traced(number, traced)),
            Kind::Released(_) => {}
        }
    }

    /// Applies the time that a node has been silent, and sets its next alarm.
    pub(super) fn check_silence(&mut self, name: &NodeName) {
        let timeouts = self.settings.timeouts;
        let Some(node) = self.nodes.get(name) else { return };
        if node.link == Link::Lost {
            return self.prune(name);
        }
        let suspect_at = node.heard + timeouts.suspect_after();
        let lost_at = node.heard + timeouts.lost_after();
        if self.now >= lost_at {
            let cause =
                format!("nothing was heard from its agent for {}", show_duration(timeouts.node));
            return self.lose_node(name, &cause);
        }
        if self.now >= suspect_at && node.link == Link::Up {
            self.effects.push(Effect::CloseLink(name.clone()));
            self.take_down(name, Link::Down);
        }
        self.alarms.set(
            Alarm::Node(name.clone()),
            Some(if self.now < suspect_at { suspect_at } else { lost_at }),
        );
    }

    pub(super) fn lose_node(&mut self, name: &NodeName, cause: &str) {
        if self.nodes.get(name).is_none_or(|node| node.link == Link::Lost) {
            return;
        }
        self.take_down(name, Link::Lost);
        let Some(node) = self.nodes.get(name) else { return };
        let (shares, stateful) = (node.shares.clone(), node.stateful);
        self.effects.push(Effect::CloseLink(name.clone()));
        self.effects.push(Effect::SaveNode(Box::new(node.stored(name))));
        if !stateful {
            self.effects.push(Effect::FreeName(name.clone()));
        }
        for (job, number) in shares {
            self.lose_share(job, number, name, cause);
        }
        self.prune(name);
        self.nodes_changed = true;
    }

    pub fn has_node(&self, name: &NodeName) -> bool {
        self.nodes.contains_key(name)
    }

    pub(super) fn drain(&mut self, name: &NodeName, draining: bool) {
        if let Some(node) = self.nodes.get_mut(name) {
            (node.draining, self.nodes_changed) = (draining, true);
            self.effects.push(Effect::SaveNode(Box::new(node.stored(name))));
        }
    }

    pub(super) fn remove(&mut self, name: &NodeName) {
        self.lose_node(name, "an admin removed it");
        if let Some(node) = self.nodes.get_mut(name) {
            (node.stateful, node.heard) = (false, super::Time(0));
            self.prune(name);
        }
    }

    /// Forgets a lost node with no state once that is due. Containers come and go under new names,
    /// and would otherwise pile up.
    fn prune(&mut self, name: &NodeName) {
        let (timeouts, alarm) = (self.settings.timeouts, Alarm::Node(name.clone()));
        let due = self.nodes.get(name).filter(|node| !node.stateful);
        let due = due.map(|node| node.heard + timeouts.forgotten_after());
        // Such a job has yet to give its booking back to the node of this name.
        let is_placed_there = |job: &Job| matches!(&job.phase, Phase::Placed(it) if it.shares.iter().any(|it| it.node == *name));
        if due.is_none_or(|due| self.now < due) {
            self.alarms.set(alarm, due);
        } else if self.jobs.values().any(is_placed_there) {
            self.alarms.set(alarm, Some(self.now + timeouts.lost_after()));
        } else {
            self.nodes.remove(name);
            self.effects.push(Effect::ForgetNode(name.clone()));
        }
    }

    pub(super) fn lose_share(&mut self, id: JobId, number: u32, name: &NodeName, cause: &str) {
        let safe_at = self.now + self.settings.timeouts.lease_margin();
        self.change(id, |job| job.lose_share(number, verdict::node_lost(name, cause), safe_at));
        if let Some(node) = self.nodes.get_mut(name) {
            node.shares.remove(&id);
        }
    }

    /// Notes a sign of life. False if the node has no link that it could have come by.
    fn hear(&mut self, name: &NodeName) -> bool {
        self.nodes
            .get_mut(name)
            .filter(|node| node.is_linked())
            .map(|node| node.heard = self.now)
            .is_some()
    }

    fn take_down(&mut self, name: &NodeName, link: Link) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        node.link = link;
        for (job, number) in node.shares.clone() {
            self.change(job, |job| job.suspect(number));
        }
        self.give_up_releases(name);
    }
}
