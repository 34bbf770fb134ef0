//! Lists the kinds of fault, and chooses which of them a run has and which come together.

use std::collections::VecDeque;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::unistd::Pid;

use super::hosts::{CLIENT, COORDINATOR, Hosts, NODE_TIMEOUT, NODES};
use Action::*;

/// How many faults come together is drawn from this list.
const GROUP_SIZES: [usize; 7] = [1, 1, 2, 2, 2, 2, 3];
/// A fault can affect a job that is submitted this long after its end. For example, a coordinator learns that its
/// disk has room only when it next tries to write.
pub const AFTERMATH: Duration = Duration::from_secs(2);

/// What a fault does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// SIGKILL to a daemon, which is started again at the fault's end.
    Kill,
    /// SIGSTOP to a daemon.
    Freeze,
    Cut,
    /// Resets the host's connections to or from the coordinator.
    Reset,
    SlowLink,
    FillDisk,
    LimitPids,
    StepClock,
    KillShepherd,
    Drain,
    /// `node remove`. The node joins again with a new token at the fault's end.
    Remove,
    KillJob,
    SignalJob,
    /// SIGTERM to an attached `run`.
    StopRun,
}

/// A kind of fault.
#[derive(Debug)]
pub struct Kind {
    pub name: &'static str,
    pub action: Action,
    /// The hosts that it can hit.
    hosts: RangeInclusive<usize>,
    /// Whether it lasts until nodes are lost or leases have run out.
    pub long: bool,
    /// Whether it lasts until the standby has taken over.
    pub replaces_leader: bool,
    /// How often it is chosen, relative to the other kinds.
    weight: usize,
}

const fn brief(
    name: &'static str,
    action: Action,
    hosts: RangeInclusive<usize>,
    weight: usize,
) -> Kind {
    Kind { name, action, hosts, long: false, replaces_leader: false, weight }
}

const fn long(name: &'static str, action: Action, hosts: RangeInclusive<usize>) -> Kind {
    Kind { name, action, hosts, long: true, replaces_leader: false, weight: 1 }
}

const fn takeover(name: &'static str, action: Action) -> Kind {
    Kind { replaces_leader: true, ..brief(name, action, HEAD, 12) }
}

const HEAD: RangeInclusive<usize> = COORDINATOR..=COORDINATOR;
const ANY_HOST: RangeInclusive<usize> = COORDINATOR..=CLIENT;
const USER: RangeInclusive<usize> = CLIENT..=CLIENT;

/// Every kind. The long ones come first, so that a short run gives each to another cluster.
pub const KINDS: &[Kind; 24] = &[
    long("long-kill-coordinator", Kill, HEAD),
    long("long-kill-agent", Kill, NODES),
    long("long-freeze-agent", Freeze, NODES),
    long("long-cut-node", Cut, NODES),
    brief("kill-coordinator", Kill, HEAD, 18),
    brief("kill-agent", Kill, NODES, 14),
    brief("kill-shepherd", KillShepherd, NODES, 8),
    brief("freeze-coordinator", Freeze, HEAD, 4),
    brief("freeze-agent", Freeze, NODES, 8),
    brief("cut-node", Cut, NODES, 8),
    brief("cut-coordinator", Cut, HEAD, 3),
    brief("cut-client", Cut, USER, 3),
    brief("reset-connections", Reset, ANY_HOST, 14),
    brief("slow-link", SlowLink, ANY_HOST, 8),
    brief("full-disk-coordinator", FillDisk, HEAD, 8),
    brief("full-disk-agent", FillDisk, NODES, 6),
    brief("pid-limit", LimitPids, COORDINATOR..=*NODES.end(), 10),
    brief("clock-step-coordinator", StepClock, HEAD, 6),
    brief("clock-step-agent", StepClock, NODES, 6),
    brief("node-drain", Drain, NODES, 5),
    brief("node-remove", Remove, NODES, 3),
    brief("job-kill", KillJob, USER, 4),
    brief("job-signal", SignalJob, USER, 5),
    brief("stop-run", StopRun, USER, 3),
];

const TAKEOVERS: &[Kind; 3] = &[
    takeover("kill-leader", Kill),
    takeover("freeze-leader", Freeze),
    takeover("cut-leader", Cut),
];

/// Lists the kinds for a cluster with a standby. Takeovers stand in for the faults of a lone coordinator.
pub fn kinds_with_standby() -> impl Iterator<Item = &'static Kind> {
    let fits = |kind: &&Kind| !kind.hosts.contains(&COORDINATOR) || kind.action == Reset;
    TAKEOVERS.iter().chain(KINDS.iter().filter(fits))
}

/// One fault.
#[derive(Debug, Clone, Copy)]
pub struct Fault {
    pub kind: &'static Kind,
    pub host: usize,
    /// The shepherd that it killed.
    pub shepherd: Option<Pid>,
    pub began: Instant,
    pub ended: Option<Instant>,
}

impl Fault {
    /// Whether the fault, or its aftermath, lasted into this span of time.
    pub fn touches(&self, span: &RangeInclusive<Instant>) -> bool {
        self.began <= *span.end() && self.ended.is_none_or(|end| end + AFTERMATH >= *span.start())
    }

    /// Whether this is an outage that was meant to be brief, and lasted for most of the node timeout. That happens
    /// only when the machine is too busy to run the test on time.
    pub fn overran(&self) -> bool {
        let length = self.ended.unwrap_or_else(Instant::now) - self.began;
        let is_outage = matches!(self.kind.action, Kill | Freeze | Cut);
        is_outage && !self.kind.long && length > NODE_TIMEOUT * 3 / 4
    }

    /// Whether the two faults cannot be in force together.
    fn conflicts_with(&self, other: &Self) -> bool {
        let actions = [self.kind.action, other.kind.action];
        let stop_one_daemon = actions.iter().all(|action| matches!(action, Kill | Freeze));
        (self.kind.long && other.kind.long)
            || actions == [Remove, Remove]
            || (self.host == other.host && (stop_one_daemon || actions[0] == actions[1]))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} on {}", self.kind.name, Hosts::name(self.host))
    }
}

/// The kinds of the faults that a cluster has yet to meet, in order.
pub type Plan = VecDeque<&'static Kind>;

/// Makes a plan for each cluster. Together they have `count` faults: one of each kind, and the rest drawn by weight.
pub fn deal(kinds: &[&'static Kind], count: usize, clusters: usize, random: &mut Rng) -> Vec<Plan> {
    let mut weighted: Vec<_> = kinds.iter().flat_map(|kind| vec![*kind; kind.weight]).collect();
    let mut drawn = kinds.to_vec();
    while drawn.len() < count {
        random.shuffle(&mut weighted);
        // A run that is short has no time for more long faults.
        let is_short = count < weighted.len();
        drawn.extend(weighted.iter().filter(|kind| !(is_short && kind.long)));
    }
    let mut plans = vec![Vec::new(); clusters];
    for (index, kind) in drawn.into_iter().take(count).enumerate() {
        plans[index % clusters].push(kind);
    }
    plans.iter_mut().for_each(|plan| random.shuffle(plan));
    plans.into_iter().map(Plan::from).collect()
}

/// Takes the next faults that come together from the plan, and chooses their hosts. A long one comes first.
pub fn next_group(plan: &mut Plan, random: &mut Rng) -> Vec<Fault> {
    let (size, favourite) = (random.choice(GROUP_SIZES).unwrap(), random.usize(NODES));
    let mut group: Vec<Fault> = Vec::new();
    while let Some(&kind) = plan.front().filter(|_| group.len() < size) {
        // Faults affect each other most when they are on one node.
        let any = random.usize(kind.hosts.clone());
        let host = if random.bool() && kind.hosts.contains(&favourite) { favourite } else { any };
        let fault = Fault { kind, host, shepherd: None, began: Instant::now(), ended: None };
        if group.iter().any(|other| other.conflicts_with(&fault)) {
            break;
        }
        plan.pop_front();
        group.push(fault);
    }
    group.sort_by_key(|fault| !fault.kind.long);
    group
}
