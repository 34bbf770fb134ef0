//! Makes every decision of the coordinator, with no I/O and no clock.
//!
//! Pass any number of events to [`Cluster::handle`], then call [`Cluster::drain_effects`] and carry
//! out the effects in order. Call `drain_effects` again no later than [`Cluster::next_deadline`].
//! Events about jobs, attempts or nodes that are gone are ordinary, and are dropped.
//!
//! The cluster is made of parts that keep their state private:
//!
//! | Part | Owns |
//! |---|---|
//! | `nodes` | Each node's facts, link and bookings |
//! | `epoch` | This start's place in the cluster's history, and the roll call that follows a start |
//! | `queue` | The order of waiting jobs |
//! | `rules` | What the operator allows each user |
//! | `users` | The cores that each user holds, and has held recently |
//! | `caps` | The counts of what jobs hold in memory |
//! | `scheduler` | Nothing. It is a function from a snapshot of the nodes and the queue to decisions. |
//! | `job` | A job's life cycle, and when it is stored |
//! | `failure` | The failure policy: what each fault does to a job |
//! | `attempt` | A placed attempt: its shares, worlds, requests, collectives and orders |
//!
//! `exec`, `links`, `listing`, `relations`, `restores`, `scheduling` and `queries` connect these parts, and hold no state of their own.

mod attempt;
mod caps;
mod epoch;
mod event;
mod exec;
mod failure;
mod job;
mod jobs;
mod links;
mod listing;
mod nodes;
mod policy;
mod queries;
mod queue;
mod record;
mod relations;
mod resources;
mod restores;
mod rules;
mod saving;
mod scheduler;
mod scheduling;
#[cfg(test)]
mod tests;
mod time;
mod users;

use std::collections::BTreeSet;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

pub use self::attempt::{BarrierData, LargeResult};
pub use self::caps::{Caps, QueueFull};
use self::epoch::Epoch;
pub(crate) use self::event::order_message;
pub use self::event::{ClientChange, Effect, Event, Hello, ProviderNews};
pub use self::exec::ExecRefusal;
use self::failure::Fault;
use self::job::Job;
pub use self::job::RestoreError;
use self::jobs::Jobs;
use self::links::Loss;
pub use self::listing::{EndedFrom, JobQuery, Search};
pub use self::nodes::MAX_REASON_CHARS;
use self::nodes::Nodes;
pub use self::policy::{LeaseRule, Policy, Settings};
pub use self::queries::{LiveUsage, Load, RunningJob};
use self::queue::Queue;
pub use self::record::{Change, Part, PastUse, Record, SavedState};
pub use self::rules::{Order, Refusal, Rules, UserRules};
use self::time::{Alarm, Alarms};
pub use self::time::{Time, Timeouts};
use self::users::Users;

/// The state of all nodes and live jobs.
pub struct Cluster {
    jobs: Jobs,
    context: Context,
}

/// Everything of the cluster but its jobs. A job is lent this while it acts.
pub(crate) struct Context {
    settings: Settings,
    /// The time of the call in progress.
    now: Time,
    epoch: Epoch,
    nodes: Nodes,
    queue: Queue,
    rules: Rules,
    users: Users,
    alarms: Alarms,
    /// The jobs that have just come to be over, for those that wait for them.
    ended: Vec<(JobId, pb::Verdict)>,
    effects: Vec<Effect>,
}

impl Settings {
    /// How long a job may wait in the queue. `None` if it waits for busy nodes without limit.
    fn queue_limit(self, spec: &Spec) -> Option<Duration> {
        spec.queue_timeout().or(self.policy.has_provider.then(|| spec.start_timeout()))
    }
}

impl Context {
    /// How long a job or a spawn waits for nodes that have not joined. `None` if it does not wait
    /// for them, or if no more can come.
    fn join_limit(&self, spec: &Spec) -> Option<Duration> {
        self.settings.queue_limit(spec).filter(|_| !self.nodes.is_complete())
    }
}

impl Cluster {
    pub fn new(settings: Settings, now: Time) -> Self {
        let (epoch, nodes, queue, rules, users, alarms, ended, effects) = Default::default();
        let context =
            Context { settings, now, epoch, nodes, queue, rules, users, alarms, ended, effects };
        Self { jobs: Jobs::default(), context }
    }

    /// Carries on from what an earlier coordinator stored. `epoch_id` must be new for each start. Every
    /// node and client gets a full timeout to come back.
    pub fn restore(
        settings: Settings,
        SavedState { epoch, nodes, mut jobs, past_use }: SavedState,
        epoch_id: u64,
        now: Time,
    ) -> Result<Self, RestoreError> {
        let mut cluster = Self::new(settings, now);
        for stored in nodes {
            let name = cluster.context.nodes.restore(stored, now)?;
            cluster.check_silence(&name);
        }
        cluster.context.epoch = Epoch::start(epoch_id, epoch, cluster.context.nodes.iter(), now);
        for PastUse { user, at, core_seconds } in past_use {
            cluster.context.users.add_past_use(&user, core_seconds, at, now);
        }
        jobs.sort_by_key(|job| job.membership.is_some());
        let mut restored = Vec::new();
        for stored in jobs {
            let array = stored.membership.as_ref().map(|it| it.array.parse()).transpose()?;
            let booked = stored.meter.and_then(|it| it.usage?.booked).unwrap_or_default();
            let (array, context) =
                (array.and_then(|id| cluster.jobs.get(id)), &mut cluster.context);
            let job = Job::restore(stored, array, context.queue.next_arrival(), now)?;
            context.users.add_past_use(job.owner(), booked.core_seconds, now, now);
            let attached = !job.spec().message().detached;
            context.effects.extend(array.map(|_| Effect::MemberAdded(job.id(), attached)));
            restored.push(job.id());
            cluster.admit(job);
        }
        restored.into_iter().for_each(|job| cluster.await_others(job));
        Ok(cluster)
    }

    /// Makes the time limits of restored jobs count from their stored times as `correct` converts
    /// them, since the last coordinator's clock may differ from this one's. Call it before anything else.
    pub fn correct_times(&mut self, correct: impl Fn(Time) -> Time) {
        self.jobs.edit_all().for_each(|job| job.correct_times(&correct));
        self.context.queue.correct_times(&correct);
    }

    /// Takes in one event. Its effects come from the next [`Self::drain_effects`].
    pub fn handle(&mut self, event: Event, now: Time) {
        self.context.now = now;
        match event {
            Event::LinkUp(node, hello) => self.link_up(node, *hello),
            Event::LinkDown(node) => self.link_down(&node),
            Event::Ping(node, heartbeat) => self.answer_ping(node, heartbeat),
            Event::FreePort(node, port) => self.hear_free_port(&node, port),
            Event::News(node, id, news) => self.hear_news(&node, id, *news),
            Event::NodeGone(node, cause) => self.give_up_node(&node, &cause, Loss::RanksGone),
            Event::Drain(node, reason) => self.context.nodes.set_drain(&node, reason),
            Event::Fault(node, fault) => self.hear_fault(&node, &fault),
            Event::Rules(rules) => {
                self.context.rules = *rules;
                self.context.queue.request_pass();
            }
            Event::SetPriority(job, priority) => {
                self.edit(job, |job, context| job.set_priority(priority, context));
            }
            Event::EndFound(job, verdict) => self.announce_end(job, verdict.as_ref()),
            Event::Remove(node) => self.remove_node(&node),
            Event::Goodbye(node) => self.hear_goodbye(&node),
            Event::Submit { job, owner, request_id, spec } => {
                if let Some(first) = self.job_of_request(&owner, &request_id) {
                    return self.edit(first, |_, _| ());
                }
                let arrival = self.context.queue.next_arrival();
                let restores = self.context.epoch.restores();
                self.admit(Job::new(job, owner, request_id, spec, arrival, restores, now));
                self.await_others(job);
            }
            Event::Kill { job, signal, now: skip_grace, by, request_id } => {
                let fault = Fault::Killed { signal, skip_grace, by, request_id };
                self.edit(job, |job, _| job.judge(fault));
            }
            Event::Signal(job, signal) => self.deliver(job, signal),
            Event::Trace(job) => self.edit(job, Job::start_trace),
            Event::ClientSpoke { job, suspended } => {
                self.edit(job, |job, _| job.client().spoke(suspended, now));
            }
            Event::ClientDown(job) => self.edit(job, |job, _| job.client().disconnected(now)),
            Event::ChangeClient(job, change) => {
                self.edit(job, |job, _| job.change_client(change, now))
            }
            Event::Saved(job, result) => self.jobs.saved(job, result, &mut self.context),
            Event::NodeSaved(node, result) => {
                let answer = self.context.nodes.saved(&node, result, now);
                self.context.effects.extend(answer.map(|it| Effect::AnswerNode(node, it)));
            }
            Event::TurnedAway(seen) => {
                self.context
                    .effects
                    .extend(self.context.epoch.term_needed_for(seen).map(Effect::SaveTerm));
            }
            Event::TermSaved(term) => self.context.epoch.term_saved(term),
            Event::Provider(news) => self.hear_provider(&news),
            Event::Expect(roster) => self.context.nodes.expect(roster),
            Event::Dismiss => self.dismiss_roster(),
            Event::WasFrozen => {
                self.context.nodes.forgive_silence(now);
                self.jobs.forgive_silence(now);
            }
        }
    }

    /// Acts on the time and on every event since the last call, and returns what must be done.
    pub fn drain_effects(&mut self, now: Time) -> Vec<Effect> {
        self.context.now = now;
        while let Some(alarm) = self.context.alarms.pop_due(now) {
            match alarm {
                Alarm::Node(name) => self.check_silence(&name),
                // This marks the job, so that it is advanced below.
                Alarm::Job(job) => self.edit(job, |_, _| ()),
                Alarm::NodeRecords | Alarm::RollCall => {}
            }
        }
        self.check_roll_call();
        let retry_at = self.context.nodes.save_changed(now, &mut self.context.effects);
        self.context.alarms.set(Alarm::NodeRecords, retry_at);
        loop {
            let moved = self.move_jobs();
            // Each job is stored and published after it has made every move that it can.
            moved.iter().for_each(|job| self.jobs.follow_up(*job, &mut self.context));
            self.pass_news_on(moved);
            if !self.jobs.has_edited() {
                return std::mem::take(&mut self.context.effects);
            }
        }
    }

    /// Schedules and advances jobs until nothing moves, since one job's move can free nodes for another. Returns
    /// the jobs that were advanced.
    fn move_jobs(&mut self) -> BTreeSet<JobId> {
        let mut moved = BTreeSet::new();
        loop {
            self.schedule();
            let advanced = self.jobs.advance_edited(&mut self.context);
            if advanced.is_empty() {
                return moved;
            }
            moved.extend(advanced);
        }
    }

    /// Notes the time, for the questions that are asked before the next event.
    pub fn set_time(&mut self, now: Time) {
        self.context.now = now;
    }

    /// When [`Self::drain_effects`] is next needed if no event comes.
    pub fn next_deadline(&self) -> Option<Time> {
        self.context.alarms.next()
    }

    /// Takes in a new or a restored job.
    fn admit(&mut self, mut job: Job) {
        job.enter(&mut self.context);
        self.jobs.insert(job);
    }

    /// Changes a job, if it exists.
    fn edit(&mut self, id: JobId, change: impl FnOnce(&mut Job, &mut Context)) {
        if let Some(job) = self.jobs.edit(id) {
            change(job, &mut self.context);
        }
    }

    fn hear_provider(&mut self, news: &ProviderNews) {
        match news {
            ProviderNews::Preempting(name, cause) => {
                self.context.nodes.set_drain(name, Some(cause.clone()))
            }
            ProviderNews::Abandoned(name, cause) => {
                self.give_up_node(name, cause, Loss::Unconfirmed)
            }
            ProviderNews::Suspended => self.context.nodes.forgive_silence(self.context.now),
            _ => {}
        }
        self.jobs.edit_all().for_each(|job| job.hear_provider(news, &self.context.nodes));
    }
}
