//! Drives the coordinator's decisions in this process, with simulated time and nodes that obey at once.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use mpictl_common::ids::{AttemptId, JobId, NodeName};
use mpictl_coordinator::cluster::{
    Cluster, Effect, Event, Order, Policy, Rules, Settings, Time, Timeouts,
};
use mpictl_proto::v1::{self as pb, ShareState, news, order, to_node};

use crate::{Result, table};

const NODES: u32 = 256;
const CORES: u32 = 32;
const USERS: u32 = 20;
const JOBS: usize = 10_000;
const QUEUED: usize = 50_000;
/// What the mix asks for, as a part of what the cluster has.
const LOAD: f64 = 0.9;
const HOUR_MS: f64 = 3_600_000.0;

struct MixedJob {
    arrives_ms: u64,
    user: u32,
    ranks: u32,
    run_ms: u64,
    timeout_ms: u64,
}

/// Makes jobs of 1 to 4,096 ranks and of 1 minute to 8 hours, both log-uniform. Each has a timeout of one to
/// three times its length. They arrive at random.
fn mix(count: usize) -> Vec<MixedJob> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut job = || {
        let run_ms = (60_000.0 * 480f64.powf(random.f64())) as u64;
        let timeout_ms = (run_ms as f64 * (1.0 + 2.0 * random.f64())) as u64;
        let (user, ranks) = (random.u32(..USERS), 4096f64.powf(random.f64()) as u32);
        MixedJob { arrives_ms: 0, user, ranks, run_ms, timeout_ms }
    };
    let mut jobs: Vec<_> = (0..count).map(|_| job()).collect();
    let mean_pause_ms = core_ms(&jobs) / f64::from(NODES * CORES) / LOAD / count as f64;
    let mut now_ms = 0.0;
    for job in &mut jobs {
        now_ms -= mean_pause_ms * (1.0 - random.f64()).ln();
        job.arrives_ms = now_ms as u64;
    }
    jobs
}

fn core_ms(jobs: &[MixedJob]) -> f64 {
    jobs.iter().map(|job| f64::from(job.ranks) * job.run_ms as f64).sum()
}

struct Replay {
    cluster: Cluster,
    now: Time,
    nodes: Vec<NodeName>,
    /// The shares that run, by their end.
    ends: BTreeMap<Time, Vec<(NodeName, AttemptId)>>,
    run_ms: HashMap<JobId, u64>,
    starts: HashMap<JobId, Time>,
}

impl Replay {
    fn new(order: Order) -> Result<Self> {
        let never = Duration::from_secs(3650 * 86_400);
        let settings = Settings {
            timeouts: Timeouts { node: never, orphan: never },
            policy: Policy::STANDING,
        };
        let (now, nodes, ends, run_ms, starts) = Default::default();
        let mut replay =
            Self { cluster: Cluster::new(settings, now), now, nodes, ends, run_ms, starts };
        let mut events = vec![Event::Rules(Rules { order, ..Default::default() }.into())];
        for number in 1..=NODES {
            let facts = Some(pb::NodeFacts { cores: CORES, ..Default::default() });
            let hello = pb::Hello { facts, ..Default::default() }.try_into()?;
            let node: NodeName = format!("n{number}").parse()?;
            replay.nodes.push(node.clone());
            events.push(Event::LinkUp(node, Box::new(hello)));
        }
        replay.send(events);
        Ok(replay)
    }

    fn submission(
        &mut self,
        number: usize,
        job: &MixedJob,
        constraints: Vec<String>,
    ) -> Result<Event> {
        let spec = pb::JobSpec {
            apps: vec![pb::App {
                argv: vec!["app".into()],
                ranks: job.ranks,
                ..Default::default()
            }],
            layout: Some(pb::Layout { constraints, ..Default::default() }),
            timing: Some(pb::Timing {
                timeout_ms: Some(job.timeout_ms + 1),
                grace_ms: 10_000,
                start_timeout_ms: 300_000,
                ..Default::default()
            }),
            detached: true,
            ..Default::default()
        };
        let (id, owner) = (id_of(number), format!("u{}", job.user).parse()?);
        self.run_ms.insert(id, job.run_ms);
        Ok(Event::Submit { job: id, owner, request_id: id.to_string(), spec: spec.try_into()? })
    }

    /// Delivers events, and all that follow from them.
    fn send(&mut self, events: impl IntoIterator<Item = Event>) {
        let mut events: VecDeque<_> = events.into_iter().collect();
        loop {
            events.drain(..).for_each(|event| self.cluster.handle(event, self.now));
            let effects = self.cluster.drain_effects(self.now);
            events.extend(effects.into_iter().filter_map(|effect| self.answer(effect)));
            if events.is_empty() {
                return;
            }
        }
    }

    fn answer(&mut self, effect: Effect) -> Option<Event> {
        let (node, message) = match effect {
            Effect::Save(job, _) => return Some(Event::Saved(job, Ok(()))),
            Effect::SaveNode(node, _) => return Some(Event::NodeSaved(node, Ok(()))),
            Effect::Send(node, message) => (node, message),
            _ => return None,
        };
        let to_node::Message::Order(order) = *message else { return None };
        let id = AttemptId::try_from(&order.id?).ok()?;
        match order.order?.kind? {
            order::Kind::Assign(_) => {
                self.starts.insert(id.job, self.now);
                let end = Time(self.now.0 + self.run_ms[&id.job]);
                self.ends.entry(end).or_default().push((node.clone(), id));
                Some(report(node, id, ShareState::Running))
            }
            order::Kind::Release(_) => {
                Some(Event::News(node, id, news::Kind::Released(pb::Released {}).into()))
            }
            _ => None,
        }
    }

    /// Ends the jobs whose time comes by `limit`.
    fn run_until(&mut self, limit: Time) {
        while let Some(entry) = self.ends.first_entry().filter(|entry| *entry.key() <= limit) {
            let (end, shares) = entry.remove_entry();
            self.jump_to(end);
            self.send(shares.into_iter().map(|(node, id)| report(node, id, ShareState::Finished)));
        }
        self.jump_to(limit);
    }

    /// Sets the time, and has every node ping.
    fn jump_to(&mut self, now: Time) {
        self.now = now;
        for node in &self.nodes {
            self.cluster.handle(Event::Ping(node.clone(), Default::default()), now);
        }
    }
}

fn id_of(number: usize) -> JobId {
    JobId::from_bits(number as u64 + 1)
}

fn report(node: NodeName, id: AttemptId, state: ShareState) -> Event {
    let drained = state == ShareState::Finished;
    let report = pb::Report { state: state.into(), drained, ..Default::default() };
    Event::News(node, id, news::Kind::Report(report).into())
}

/// When each job starts if none may pass another. Ranks may go anywhere, so only the count of cores matters.
fn strict_starts(jobs: &[MixedJob]) -> Vec<u64> {
    let (mut free_at, mut last) = (vec![0; (NODES * CORES) as usize], 0);
    let start = |job: &MixedJob| {
        free_at.sort();
        last = free_at[job.ranks as usize - 1].max(job.arrives_ms).max(last);
        free_at[..job.ranks as usize].fill(last + job.run_ms);
        last
    };
    jobs.iter().map(start).collect()
}

fn replayed_starts(jobs: &[MixedJob], order: Order) -> Result<Vec<u64>> {
    let mut replay = Replay::new(order)?;
    for (number, job) in jobs.iter().enumerate() {
        replay.run_until(Time(job.arrives_ms));
        let submission = replay.submission(number, job, Vec::new())?;
        replay.send([submission]);
    }
    while let Some(end) = replay.ends.keys().next().copied() {
        replay.run_until(end);
    }
    let start = |number| Ok(replay.starts.get(&id_of(number)).ok_or("a job never started")?.0);
    (0..jobs.len()).map(start).collect()
}

pub fn waits() -> Result<()> {
    let columns = [
        "Order",
        "Cores in use",
        "Mean wait",
        "Median",
        "Longest",
        "Start later than in strict order",
    ];
    table("10,000 jobs on 256 simulated nodes", &columns);
    let jobs = mix(JOBS);
    let strict = strict_starts(&jobs);
    for (name, order) in [
        ("strict", None),
        ("arrival", Some(Order::Arrival)),
        ("fair-share", Some(Order::FairShare)),
    ] {
        let starts = order.map_or(Ok(strict.clone()), |order| replayed_starts(&jobs, order))?;
        let started = || jobs.iter().zip(&starts);
        let end_ms = started().map(|(job, start)| start + job.run_ms).max().unwrap_or(1);
        let used = 100.0 * core_ms(&jobs) / f64::from(NODES * CORES) / end_ms as f64;
        let mut waits: Vec<_> =
            started().map(|(job, at)| (at - job.arrives_ms) as f64 / HOUR_MS).collect();
        waits.sort_by(f64::total_cmp);
        let (mean, median, longest) =
            (waits.iter().sum::<f64>() / JOBS as f64, waits[JOBS / 2], waits[JOBS - 1]);
        let later = starts.iter().zip(&strict).filter(|(ours, strict)| ours > strict).count();
        println!(
            "| {name} | {used:.1}% | {mean:.1} h | {median:.1} h | {longest:.1} h | {later} |"
        );
    }
    Ok(())
}

/// Times the pass that follows each of many ends of a job.
pub fn passes() -> Result<()> {
    table("50,000 jobs queued on 256 simulated nodes", &["Queue", "Median pass", "Longest pass"]);
    for (name, order, is_pinned) in [
        ("the mix, by arrival", Order::Arrival, false),
        ("the mix, by fair share", Order::FairShare, false),
        ("all for one node, with the others idle", Order::Arrival, true),
    ] {
        let (mut replay, mut submissions) = (Replay::new(order)?, Vec::new());
        for (number, mut job) in mix(QUEUED).into_iter().enumerate() {
            job.ranks = if is_pinned { job.ranks.min(CORES) } else { job.ranks };
            let constraints = is_pinned.then(|| "node=n1".to_owned()).into_iter().collect();
            submissions.push(replay.submission(number, &job, constraints)?);
        }
        replay.send(submissions);
        let mut times = Vec::new();
        for _ in 0..201 {
            let next_end = *replay.ends.keys().next().ok_or("nothing runs")?;
            replay.run_until(next_end);
            let (rules, start) = (Rules { order, ..Default::default() }, Instant::now());
            replay.send([Event::Rules(rules.into())]);
            times.push(start.elapsed().as_secs_f64() * 1000.0);
        }
        times.sort_by(f64::total_cmp);
        println!("| {name} | {:.1} ms | {:.1} ms |", times[100], times[200]);
    }
    Ok(())
}
