//! Runs the scheduler when the nodes or the queue have changed, and carries out its decisions.

use std::collections::{BTreeSet, HashMap};

use mpictl_common::ids::{JobId, NodeName, UserName};
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

use super::job::Job;
use super::nodes::NodeChange;
use super::rules::Order;
use super::scheduler::{Decision, Obstacle, Prospect, Purpose, Shape, Snapshot, WaitingJob};
use super::{Cluster, Effect, Time};

/// What is known of the future of the waiting jobs.
#[derive(Default)]
pub struct Forecast {
    /// From 1. An array has that of its first waiting member, and so have its other members.
    pub positions: HashMap<JobId, u32>,
    pub starts: HashMap<JobId, Time>,
}

impl Cluster {
    /// Says where a job would go if it were submitted now, at the end of the queue.
    pub fn plan(&self, spec: &Spec, owner: &UserName) -> pb::PlanResponse {
        let job = WaitingJob {
            id: JobId::from_bits(0),
            spec,
            owner,
            avoided: &[],
            shape: Shape::of(spec, owner, &[]),
            length: Job::length_of(spec),
            is_delayed: false,
            is_gathering: false,
            grows_from: None,
        };
        let id = job.id;
        let decided = self.pass(Purpose::Start, Some(job)).into_iter().find(|(job, _)| *job == id);
        self.snapshot().preview(spec, owner, decided.map(|(_, decision)| decision))
    }

    pub(super) fn schedule(&mut self) {
        let node_change = self.context.nodes.take_change();
        if !self.context.queue.take_changed() && node_change == NodeChange::None {
            return;
        }
        let mut unassessed = self.context.queue.take_unassessed();
        if node_change == NodeChange::Membership {
            unassessed.extend(self.context.queue.waiting());
        }
        self.assess(unassessed);
        self.context.queue.promote_overdue(self.context.now);

        let mut explained = BTreeSet::new();
        for (id, decision) in self.pass(Purpose::Start, None) {
            match decision {
                Decision::Start(placement) => {
                    self.edit(id, |job, context| job.start(placement, context));
                    self.wake_array_of(id);
                }
                Decision::Wait(obstacle) => {
                    explained.insert(id);
                    self.explain(id, obstacle);
                }
                Decision::Expect(_) => {}
                Decision::Grow(nodes) => self.edit(id, |job, _| job.grow(nodes)),
                Decision::Spawn(request, runs) => {
                    self.edit(id, |job, context| job.spawn(request, runs, context));
                }
                Decision::RefuseSpawn(request, cause) => {
                    self.edit(id, |job, _| job.refuse_spawn(request, &cause));
                }
            }
        }
        for id in self.context.queue.replace_explained(explained) {
            self.explain(id, Obstacle::EarlierJobs);
        }
        self.context.queue.retain_spawning(|id| self.jobs.get(*id).is_some_and(Job::is_spawning));
        self.context.queue.retain_growing(|id| self.jobs.get(*id).is_some_and(Job::seeks_growth));

        if self.context.settings.policy.has_provider {
            let accepted = self.jobs.iter().filter(|job| job.is_accepted());
            let wanted = self.snapshot().wanted(accepted.map(Job::as_lacking));
            self.context.effects.push(Effect::Wanted(wanted));
        }
    }

    /// Works out each waiting job's position, and its start where that is known. Both change too often to be
    /// kept.
    pub(super) fn forecast(&self) -> Forecast {
        let mut forecast = Forecast::default();
        for job in self.queued_jobs() {
            let next = forecast.positions.len() as u32 + 1;
            forecast.positions.entry(job.submitted_id()).or_insert(next);
        }
        for (id, decision) in self.pass(Purpose::Forecast, None) {
            if let (Decision::Expect(at), Some(job)) = (decision, self.jobs.get(id)) {
                forecast.starts.insert(id, at);
                forecast.starts.entry(job.submitted_id()).or_insert(at);
            }
        }
        forecast
    }

    /// Whether the other nodes could hold a job that this one could not prepare.
    pub(super) fn could_move(&self, id: JobId, from: &NodeName) -> bool {
        self.jobs.get(id).is_some_and(|job| {
            let avoided = [job.avoided_nodes(), std::slice::from_ref(from)].concat();
            self.snapshot().assess(job.spec(), job.owner(), &avoided) == Prospect::Fits
        })
    }

    /// Tells each of these jobs whether it could ever fit, if that is news to it.
    fn assess(&mut self, jobs: Vec<JobId>) {
        let mut known = HashMap::new();
        for id in jobs {
            let Some(job) = self.jobs.get(id) else { continue };
            let assess = || self.snapshot().assess(job.spec(), job.owner(), job.avoided_nodes());
            let prospect = known.entry(job.shape()).or_insert_with(assess).clone();
            let is_news = prospect != Prospect::Fits || job.as_waiting().is_none();
            if is_news || self.context.settings.policy.has_provider {
                self.edit(id, |job, context| job.set_prospect(prospect, context));
            }
        }
    }

    /// Tells a job that is in line what it waits for, if that has changed.
    fn explain(&mut self, id: JobId, obstacle: Obstacle) {
        let job = self.jobs.get(id).filter(|job| job.as_waiting().is_some());
        if job.is_some_and(|job| job.obstacle() != Some(&obstacle)) {
            self.edit(id, |job, _| job.set_obstacle(obstacle));
        }
    }

    /// Runs the scheduler, with `extra` at the end of the queue.
    fn pass<'a>(
        &'a self,
        purpose: Purpose,
        extra: Option<WaitingJob<'a>>,
    ) -> Vec<(JobId, Decision)> {
        let queue = &self.context.queue;
        let spawning =
            queue.spawning().filter_map(|id| self.jobs.get(id)?.as_spawning(&self.context));
        let waiting = self.queued_jobs().filter_map(Job::as_waiting).chain(extra);
        let running = queue.placed().filter_map(|id| self.jobs.get(id)?.as_running());
        let growing = || queue.growing().filter_map(|id| self.jobs.get(id));
        // Jobs grow one at a time, or two would stop for the same free node.
        let is_turn_free = !growing().any(Job::is_growing);
        let growing = growing().filter(|_| is_turn_free).filter_map(Job::as_growing);
        self.snapshot().schedule(purpose, spawning, waiting, running, growing)
    }

    /// The jobs that wait for nodes, in the order that they are served.
    fn queued_jobs(&self) -> impl Iterator<Item = &Job> {
        let context = &self.context;
        let is_fair = context.rules.order == Order::FairShare;
        let score = move |user: &UserName| is_fair.then(|| context.users.score(user, context.now));
        context.queue.in_order(score).filter_map(|id| self.jobs.get(id))
    }

    fn snapshot(&self) -> Snapshot<'_> {
        let context = &self.context;
        let policy = context.settings.policy;
        Snapshot::new(&context.nodes, &context.users, &context.rules, policy, context.now)
    }
}
