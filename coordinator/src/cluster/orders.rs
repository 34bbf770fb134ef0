//! What a job's nodes are told, and when. An order follows the storing of the decision behind it, so
//! that no node ever acts on something that a restarted coordinator would not know.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use mpictl_common::ids::{AttemptId, JobId, NodeName};
use mpictl_common::signal::Signal;
use mpictl_common::units::millis;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1::{self as pb, order::Kind, to_node::Message};

use super::attempt::Attempt;
use super::job::{Job, Phase};
use super::node::Node;
use super::time::Alarm;
use super::{Cluster, Effect, Record, Settings};

const SAVE_RETRY: Duration = Duration::from_secs(1);

/// Output that may be on its way to a client, for the whole job and for one share.
const JOB_OUTPUT_WINDOW: u32 = 16 << 20;
const SHARE_OUTPUT_WINDOW: (u32, u32) = (256 << 10, 2 << 20);

pub(super) fn order(node: &NodeName, id: AttemptId, kind: Kind) -> Effect {
    let order = pb::ShareOrder { id: Some(id.into()), order: Some(pb::Order { kind: Some(kind) }) };
    Effect::Send(node.clone(), Message::Order(order).into())
}

/// Of world 0.
fn ranks_by_host<'a>(
    attempt: &Attempt,
    nodes: &'a BTreeMap<NodeName, Node>,
) -> HashMap<&'a str, u32> {
    let mut counts = HashMap::new();
    for (share, ranks) in attempt.worlds.iter().take(1).flat_map(|world| plan::runs(&world.plan)) {
        if let Some(node) = attempt.shares.get(share as usize).and_then(|it| nodes.get(&it.node)) {
            *counts.entry(node.facts.host.as_str()).or_default() += ranks.end - ranks.start;
        }
    }
    counts
}

impl Cluster {
    /// Stores what changed, sends what is due, shows the result and sets the job's next alarm.
    pub(super) fn follow_up(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.saving.dirty
            && !job.saving.in_flight
            && job.saving.retry_at.is_none_or(|at| at <= self.now)
        {
            (job.saving.dirty, job.saving.in_flight) = (false, true);
            let record = match job.phase {
                Phase::Ended { .. } => Record::Ended {
                    request_id: job.request_id.clone(),
                    status: job.status(true, |_| None).into(),
                },
                _ => Record::Live(job.stored().into()),
            };
            self.effects.push(Effect::Save(id, record));
        }
        let mut clean = false;
        if job.saving.is_done_or_failing() {
            self.effects.push(Effect::Acknowledge(id));
            job.order_shares(self.settings, &self.nodes, &mut self.effects);
            job.order_releases(&mut self.effects);
            clean = job.releases.awaited.is_empty() || !job.saving.is_done();
            job.announced |=
                job.ended_at.is_some() && (clean || !matches!(job.phase, Phase::Ended { .. }));
        }
        self.effects.push(Effect::Publish(id, Box::new(job.summary(job.announced))));

        let retry = job.saving.retry_at.filter(|_| !job.saving.in_flight);
        let next = job.deadlines(self.settings).map(|(at, _)| at).chain(retry).min();
        self.alarms.set(Alarm::Job(id), next);
        if let (Phase::Ended { over, .. }, true) = (&mut job.phase, clean) {
            self.effects.extend((!std::mem::replace(over, true)).then_some(Effect::Over(id)));
            if job.saving.is_done() && job.releases.awaited.is_empty() {
                self.jobs.remove(&id);
            }
        }
    }

    pub(super) fn saved(&mut self, id: JobId, result: Result<(), String>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.saving.in_flight = false;
        match result {
            Ok(()) => (job.saving.ever, job.saving.retry_at) = (true, None),
            Err(_) if job.saving.ever => {
                (job.saving.dirty, job.saving.retry_at) = (true, Some(self.now + SAVE_RETRY))
            }
            Err(cause) => {
                // No node has heard of it, so failing it frees all that it holds at once.
                job.last_attempt = true;
                job.fail(verdict::internal(cause.clone()));
                self.advance(id);
                self.settle_nodes(id);
                self.jobs.remove(&id);
                self.alarms.set(Alarm::Job(id), None);
                return self.effects.push(Effect::Reject(id, cause));
            }
        }
        if job.saving.is_done() {
            self.settle_nodes(id);
        }
        self.touched.insert(id);
    }

    fn settle_nodes(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        for name in job.saving.awaited_by.drain(..) {
            self.nodes.entry(name).and_modify(|node| _ = node.unsettled.remove(&id));
            self.reschedule = true;
        }
    }

    pub(super) fn deliver(&mut self, id: JobId, signal: Signal) {
        let Some(job) = self.jobs.get(&id) else { return };
        let Phase::Placed(attempt) = &job.phase else { return };
        for share in attempt.shares.iter().filter(|share| share.assigned && !share.done) {
            let deliver = Kind::Deliver(pb::Deliver { signal: signal.number() });
            self.effects.push(order(&share.node, job.share_id(), deliver));
        }
    }

    pub(super) fn contribute(&mut self, id: AttemptId, number: u32, chunk: &pb::CollectiveChunk) {
        let Some(attempt) = self.jobs.get_mut(&id.job).and_then(Job::placed) else { return };
        let plan_of = |world: u32| attempt.worlds.get(world as usize).map(|world| &world.plan);
        match attempt.collectives.contribute(number, chunk, plan_of) {
            Ok(None) => {}
            Ok(Some(release)) => {
                for share in
                    release.shares.iter().filter_map(|number| attempt.shares.get(*number as usize))
                {
                    let chunks = release.data.chunks(&release.id);
                    self.effects.extend(
                        chunks.map(|chunk| order(&share.node, id, Kind::ReleaseChunk(chunk))),
                    );
                }
            }
            Err(error) => self.change(id.job, |job| job.fail(verdict::internal(error.to_string()))),
        }
    }

    /// Keeps a node's stale share until the end of that share is stored. False if it already is.
    pub(super) fn release_once_saved(&mut self, name: &NodeName, share: AttemptId) -> bool {
        let Some(job) = self.jobs.get_mut(&share.job).filter(|job| !job.saving.is_done()) else {
            return false;
        };
        job.releases.add(name, share.attempt);
        self.nodes.get_mut(name).map(|node| node.releasing.insert(share.job)).is_some()
    }

    pub(super) fn released(&mut self, name: &NodeName, share: AttemptId) {
        let mut more = false;
        self.change(share.job, |job| {
            job.releases.awaited.remove(&(name.clone(), share.attempt));
            more = job
                .releases
                .awaited
                .range((name.clone(), 0)..=(name.clone(), u32::MAX))
                .next()
                .is_some();
        });
        let Some(node) = self.nodes.get_mut(name) else { return };
        self.reschedule |= node.stale.remove(&share);
        if !more {
            node.releasing.remove(&share.job);
        }
    }

    /// No job waits for a node without a link: its next Hello names whatever it still holds.
    pub(super) fn give_up_releases(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        for id in std::mem::take(&mut node.releasing) {
            self.change(id, |job| job.releases.awaited.retain(|(node, _)| node != name));
        }
    }
}

impl Job {
    fn order_shares(
        &mut self,
        settings: Settings,
        nodes: &BTreeMap<NodeName, Node>,
        effects: &mut Vec<Effect>,
    ) {
        let (id, lease) = (self.share_id(), self.lease(settings));
        let stop = self.stop.map(|stop| pb::Stop {
            signal: stop.signal.number(),
            grace_ms: if stop.now { 0 } else { millis(self.spec.grace()) },
            keep_results: self.has_failed_upload(),
        });
        let Phase::Placed(attempt) = &mut self.phase else { return };
        let window = (JOB_OUTPUT_WINDOW / attempt.shares.len().max(1) as u32)
            .clamp(SHARE_OUTPUT_WINDOW.0, SHARE_OUTPUT_WINDOW.1);
        let unassigned = |number: &u32| {
            attempt.shares.get(*number as usize).is_some_and(|share| !share.assigned)
        };
        let assigning = attempt.owed.iter().any(unassigned);
        let crowds = if assigning { ranks_by_host(attempt, nodes) } else { HashMap::new() };
        for number in std::mem::take(&mut attempt.owed) {
            let Some(share) = attempt.shares.get_mut(number as usize) else { continue };
            if share.lost || attempt.suspects.contains(&number) || (share.done && !share.assigned) {
                continue;
            }
            // A node must not hold a share or a world that a restarted coordinator would not know.
            let worlds =
                attempt.worlds.iter().filter_map(|world| Some(&world.spawned.as_ref()?.message));
            let told = share.told.worlds.iter().copied();
            if !self.saving.is_done()
                && (!share.assigned || worlds.clone().map(|world| world.cancelled).ne(told))
            {
                attempt.owed.insert(number);
            }
            if !share.assigned {
                if !self.saving.is_done() {
                    continue;
                }
                let assign = pb::Assign {
                    share: number,
                    spec: Some(self.spec.message().clone()),
                    plan: attempt.worlds.first().map(|world| world.plan.clone()),
                    user: settings.policy.runs_as_submitter.then(|| self.owner.to_string()),
                    lease,
                    output_window_bytes: window,
                    ranks_on_host: nodes
                        .get(&share.node)
                        .and_then(|node| crowds.get(node.facts.host.as_str()).copied())
                        .unwrap_or_default(),
                };
                (share.assigned, share.told.suspended) = (true, Some(false));
                effects.push(order(&share.node, id, Kind::Assign(assign)));
            }
            for (index, world) in worlds.enumerate().filter(|_| self.saving.is_done()) {
                if share.told.worlds.get(index) != Some(&world.cancelled) {
                    share.told.worlds.resize(share.told.worlds.len().max(index + 1), false);
                    share.told.worlds[index] = world.cancelled;
                    effects.push(order(&share.node, id, Kind::World(world.clone())));
                }
            }
            for process in attempt.requests.wanted_from(number) {
                if share.told.fetches.insert(process) {
                    effects.push(order(&share.node, id, Kind::Fetch(process.into())));
                }
            }
            if share.done {
                continue;
            }
            if stop.is_none() && share.told.cleared < attempt.cleared {
                share.told.cleared = attempt.cleared;
                effects.push(order(&share.node, id, Kind::Cleared(attempt.cleared.into())));
            }
            let suspended = self.client.suspended && stop.is_none();
            if share.told.suspended.replace(suspended) != Some(suspended) {
                effects.push(order(&share.node, id, Kind::Suspend(pb::Suspend { suspended })));
            }
            if let Some(stop) = stop.filter(|stop| share.told.stop.replace(*stop) != Some(*stop)) {
                effects.push(order(&share.node, id, Kind::Stop(stop)));
            }
        }
        // One that meets a broken link is sent again when its request is.
        for (number, answer) in attempt.requests.take_unsent() {
            let share = attempt.shares.get(number as usize);
            effects.extend(share.map(|share| order(&share.node, id, Kind::Answer(answer))));
        }
    }

    /// A node that has released a share would start it again if asked, so this waits for the store.
    fn order_releases(&mut self, effects: &mut Vec<Effect>) {
        if self.saving.is_done() {
            for (node, attempt) in self.releases.untold.drain(..) {
                effects.push(order(
                    &node,
                    AttemptId { job: self.id, attempt },
                    Kind::Release(pb::Release {}),
                ));
            }
        }
    }

    fn lease(&self, Settings { timeouts, policy }: Settings) -> Option<pb::Lease> {
        // Only a standing coordinator can come back, and only a last attempt can safely wait for it.
        let short =
            policy.leases == super::LeaseRule::NodeTimeout || self.attempt <= self.spec.restarts();
        (policy.leases != super::LeaseRule::None).then(|| pb::Lease {
            coordinator_suspends: policy.leases == super::LeaseRule::NodeTimeout,
            coordinator_ms: millis(if short {
                timeouts.lost_after()
            } else {
                timeouts.orphaned_after()
            }),
            agent_ms: millis(timeouts.lost_after()),
        })
    }
}
