//! A lab of users who share a cluster. Its nodes obey at once, and each job runs for the seconds that its
//! name gives, or fails at once if the name is `fail`.

mod properties;
mod scenes;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use mpictl_common::ids::{AttemptId, JobId, NodeName};
use mpictl_common::plan;
use mpictl_proto::v1::{self as pb, JobState, Reason, ShareState, news, order, to_node};
use prost::Message;

use super::{name, spec};
use crate::cluster::*;

const CORES: u32 = 4;
const YEAR: Duration = Duration::from_secs(365 * 86_400);

struct Share {
    ranks: u32,
    user: String,
    ends_at: Option<Time>,
    fails: bool,
}

struct Lab {
    cluster: Cluster,
    now: Time,
    rules: Rules,
    nodes: BTreeMap<NodeName, BTreeMap<AttemptId, Share>>,
    /// The nodes that can prepare no job.
    sick: Vec<NodeName>,
    /// What the store has: each live job's head and parts in order of arrival, and the ended jobs.
    live: Vec<(JobId, pb::StoredJob, BTreeMap<Part, pb::StoredJob>)>,
    ended: HashMap<JobId, pb::JobStatus>,
    stored_nodes: BTreeMap<NodeName, pb::StoredNode>,
    writes: u64,
    /// The coordinator crashes in place of the write with this number.
    crash_at: Option<u64>,
    /// When each attempt's first share was given to a node, in seconds.
    starts: BTreeMap<AttemptId, u64>,
    jobs: u64,
}

fn settings() -> Settings {
    Settings { timeouts: Timeouts { node: YEAR, orphan: YEAR }, policy: Policy::STANDING }
}

/// A job of this many ranks that runs for `seconds`, with a timeout and no grace.
fn job(ranks: u32, seconds: u64, timeout: Option<u64>) -> pb::JobSpec {
    let mut job = spec(ranks, |_| ()).message().clone();
    job.name = seconds.to_string();
    job.timing = job.timing.map(|it| pb::Timing {
        timeout_ms: timeout.map(|it| it * 1000),
        grace_ms: 0,
        ..it
    });
    job
}

fn pinned(node: u32, mut job: pb::JobSpec) -> pb::JobSpec {
    job.layout.get_or_insert_default().constraints = vec![format!("node=n{node}")];
    job
}

fn queueing(mut job: pb::JobSpec, change: impl FnOnce(&mut pb::Queueing)) -> pb::JobSpec {
    change(job.queueing.get_or_insert_default());
    job
}

impl Lab {
    fn new(nodes: u32, rules: Rules) -> Self {
        let (sick, live, ended, stored_nodes, writes, crash_at, starts, jobs) = Default::default();
        let nodes = (1..=nodes).map(|node| (name(node), BTreeMap::new())).collect();
        let (cluster, now) = (Cluster::new(settings(), Time(0)), Time(0));
        let mut lab = Self {
            cluster,
            now,
            rules,
            nodes,
            sick,
            live,
            ended,
            stored_nodes,
            writes,
            crash_at,
            starts,
            jobs,
        };
        let greetings = lab.greetings();
        lab.send(greetings);
        lab
    }

    /// The rules, and each node's Hello and reports.
    fn greetings(&self) -> Vec<Event> {
        let mut events = vec![Event::Rules(self.rules.clone().into())];
        for (node, shares) in &self.nodes {
            let facts = Some(pb::NodeFacts { cores: CORES, ..Default::default() });
            let held = shares.keys().map(|id| (*id).into()).collect();
            let hello = pb::Hello { facts, shares: held, stateful: true, ..Default::default() };
            events.push(Event::LinkUp(node.clone(), Box::new(hello.try_into().unwrap())));
            events.extend(shares.iter().map(|(id, share)| share.report(node, *id)));
        }
        events
    }

    /// Starts a coordinator from the store, and returns what the nodes then say.
    fn restart(&mut self) -> Vec<Event> {
        let whole = |(_, head, parts): &(_, pb::StoredJob, BTreeMap<_, pb::StoredJob>)| {
            let mut whole = head.clone();
            parts.values().for_each(|part| whole.merge(&*part.encode_to_vec()).unwrap());
            whole
        };
        let (nodes, jobs) =
            (self.stored_nodes.values().cloned().collect(), self.live.iter().map(whole).collect());
        let saved = SavedState { nodes, jobs, ..Default::default() };
        self.cluster = Cluster::restore(settings(), saved, self.writes, self.now).unwrap();
        self.greetings()
    }

    /// Delivers events, and all that follow from them.
    fn send(&mut self, events: impl IntoIterator<Item = Event>) {
        let mut events: VecDeque<_> = events.into_iter().collect();
        loop {
            for effect in self.cluster.drain_effects(self.now) {
                if matches!(effect, Effect::Save(..))
                    && self.crash_at.take_if(|at| *at == self.writes).is_some()
                {
                    events = self.restart().into();
                    break;
                }
                events.extend(self.carry_out(effect));
            }
            let Some(event) = events.pop_front() else { return };
            self.cluster.handle(event, self.now);
        }
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Event> {
        match effect {
            Effect::Save(job, record) => {
                self.store(job, record);
                Some(Event::Saved(job, Ok(())))
            }
            Effect::SaveNode(node, stored) => {
                self.stored_nodes.insert(node.clone(), *stored);
                Some(Event::NodeSaved(node, Ok(())))
            }
            Effect::LookUpEnd(job) => {
                Some(Event::EndFound(job, self.ended.get(&job).and_then(|it| it.verdict.clone())))
            }
            Effect::Send(node, message) => match *message {
                to_node::Message::Order(order) => {
                    self.obey(&node, AttemptId::try_from(&order.id?).unwrap(), order.order?.kind?)
                }
                to_node::Message::Welcome(welcome) => {
                    let stale = welcome.stale.iter().map(|id| AttemptId::try_from(id).unwrap());
                    for id in stale {
                        let released =
                            self.obey(&node, id, order::Kind::Release(Default::default()))?;
                        self.cluster.handle(released, self.now);
                    }
                    Some(Event::Ping(node, Default::default()))
                }
                _ => None,
            },
            _ => None,
        }
    }

    fn store(&mut self, job: JobId, record: Record) {
        self.writes += 1;
        let change = match record {
            Record::Live(change) => change,
            Record::Ended { status, .. } => {
                self.live.retain(|(id, ..)| *id != job);
                return drop(self.ended.insert(job, *status));
            }
        };
        assert!(!self.ended.contains_key(&job), "{job} was made again after its end");
        if !self.live.iter().any(|(id, ..)| *id == job) {
            self.live.push((job, Default::default(), Default::default()));
        }
        let (_, head, parts) = self.live.iter_mut().find(|(id, ..)| *id == job).unwrap();
        if change.replaces_attempt() {
            parts.split_off(&Part::PLACEMENT);
        }
        *head = change.head;
        parts.extend(change.parts.into_iter().filter_map(|(part, value)| Some((part, value?))));
    }

    fn obey(&mut self, node: &NodeName, id: AttemptId, order: order::Kind) -> Option<Event> {
        let shares = self.nodes.get_mut(node)?;
        let say = |news| Some(Event::News(node.clone(), id, Box::new(news)));
        match order {
            order::Kind::Assign(_) if self.sick.contains(node) => {
                let verdict = Some(mpictl_common::verdict::internal("no room"));
                say(news::Kind::Broken(pb::Broken { verdict, never_started: true, may_move: true }))
            }
            order::Kind::Assign(assign) => {
                let own =
                    plan::runs(assign.plan.as_ref()?).filter(|(share, _)| *share == assign.share);
                let ranks = own.map(|(_, ranks)| ranks.len() as u32).sum();
                let length = assign.spec?.name.parse().map(Duration::from_secs);
                let (fails, ends_at) =
                    (length.is_err(), Some(self.now + length.unwrap_or_default()));
                let share = Share { ranks, user: assign.user?, ends_at, fails };
                let report = share.report(node, id);
                assert!(shares.insert(id, share).is_none(), "{id} was started twice");
                let started = *self.starts.entry(id).or_insert(self.now.0 / 1000);
                assert_eq!(started, self.now.0 / 1000, "{id} ran twice");
                self.check_bookings();
                Some(report)
            }
            order::Kind::Stop(_) => {
                let share = shares.get_mut(&id)?;
                share.ends_at = None;
                Some(share.report(node, id))
            }
            order::Kind::Release(_) => {
                shares.remove(&id);
                say(news::Kind::Released(pb::Released {}))
            }
            _ => None,
        }
    }

    /// Checks that no core runs two ranks, and that no user is past the limit.
    fn check_bookings(&self) {
        let mut by_user = HashMap::<_, u64>::new();
        for shares in self.nodes.values() {
            let running = || shares.values().filter(|share| share.ends_at.is_some());
            assert!(running().map(|share| share.ranks).sum::<u32>() <= CORES);
            running().for_each(|share| {
                *by_user.entry(&share.user).or_default() += u64::from(share.ranks)
            });
        }
        assert!(
            by_user
                .values()
                .all(|cores| *cores <= self.rules.general.max_cores.unwrap_or(u64::MAX))
        );
    }

    fn try_submit(&mut self, user: &str, job: pb::JobSpec) -> Result<JobId, Refusal> {
        self.jobs += 1;
        let (id, owner) = (JobId::from_bits(self.jobs), user.parse().unwrap());
        let spec = self.cluster.vet(&owner, job.try_into().unwrap())?;
        // A client repeats a submission that a crash has left unanswered.
        while !self.ended.contains_key(&id) && !self.live.iter().any(|(job, ..)| *job == id) {
            let (owner, spec) = (owner.clone(), spec.clone());
            self.send([Event::Submit { job: id, owner, request_id: id.to_string(), spec }]);
        }
        Ok(id)
    }

    fn submit(&mut self, user: &str, job: pb::JobSpec) -> JobId {
        self.try_submit(user, job).unwrap()
    }

    /// Lets time pass, up to this second.
    fn run_until(&mut self, second: u64) {
        let limit = Time(second * 1000);
        while let Some(next) =
            self.nodes.values().flat_map(|it| it.values()).filter_map(|it| it.ends_at).min()
            && next <= limit
        {
            self.jump_to(next);
            let mut reports = Vec::new();
            for (node, shares) in &mut self.nodes {
                for (id, share) in
                    shares.iter_mut().filter(|(_, share)| share.ends_at == Some(next))
                {
                    share.ends_at = None;
                    reports.push(share.report(node, *id));
                }
            }
            reports.into_iter().for_each(|report| self.cluster.handle(report, next));
            self.send([]);
        }
        self.jump_to(limit);
        self.send([]);
    }

    /// Sets the time, and has every node ping.
    fn jump_to(&mut self, now: Time) {
        self.now = now;
        for node in self.nodes.keys() {
            self.cluster.handle(Event::Ping(node.clone(), Default::default()), now);
        }
    }

    /// The second at which a job's first attempt started.
    fn start_of(&self, job: JobId) -> Option<u64> {
        self.starts.get(&AttemptId { job, attempt: 1 }).copied()
    }

    fn status(&self, job: JobId) -> pb::JobStatus {
        self.cluster.status(job).unwrap_or_else(|| self.ended[&job].clone())
    }
}

impl Share {
    fn report(&self, node: &NodeName, id: AttemptId) -> Event {
        let has_ended = self.ends_at.is_none();
        let state = if has_ended { ShareState::Finished } else { ShareState::Running };
        let failure =
            pb::Verdict { reason: Reason::RankExit.into(), exit_code: 3, message: "exited".into() };
        let report = pb::Report {
            state: state.into(),
            ranks: vec![pb::RankStatus { pid: Some(1), ..Default::default() }],
            drained: has_ended,
            failure: (has_ended && self.fails).then_some(failure),
            fatal: true,
            ..Default::default()
        };
        Event::News(node.clone(), id, Box::new(news::Kind::Report(report)))
    }
}
