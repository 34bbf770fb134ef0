//! Time as the cluster sees it, the timeouts that follow from the node timeout, and pending alarms.

use std::collections::{BTreeSet, HashMap};
use std::ops::Add;
use std::time::Duration;

use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::units::millis;
use mpictl_proto::v1 as pb;

/// Milliseconds since the Unix epoch, on a clock that never steps while one coordinator runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

impl Time {
    /// How long it is from `earlier` to this time, or zero if this is not later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

const FASTEST_HEARTBEAT: Duration = Duration::from_millis(100);

/// The coordinator's `--node-timeout` and `--orphan-timeout`.
#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    pub node: Duration,
    pub orphan: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { node: Duration::from_secs(30), orphan: Duration::from_secs(600) }
    }
}

impl Timeouts {
    /// The interval at which agents and attached clients ping.
    pub fn heartbeat(self) -> Duration {
        (self.node / 8).clamp(FASTEST_HEARTBEAT, Duration::from_secs(10))
    }

    /// The interval at which a node must ping to keep this lease. It is shorter than usual if the lease
    /// was granted under a shorter node timeout.
    pub fn heartbeat_for(self, lease: pb::Lease) -> Duration {
        (Duration::from_millis(lease.agent_ms) / 10).clamp(FASTEST_HEARTBEAT, self.heartbeat())
    }

    /// The silence after which a node's link is closed and the node is `SUSPECT`.
    pub fn suspect_after(self) -> Duration {
        self.heartbeat() * 3
    }

    /// The silence after which a node is `LOST`. An outage can start just before one heartbeat and end
    /// just after another, so two are added. One that is shorter than the node timeout then never
    /// loses a node.
    pub fn lost_after(self) -> Duration {
        self.node + self.heartbeat() * 2
    }

    /// The long lease, for a job that may wait for its coordinator to come back.
    pub fn orphaned_after(self) -> Duration {
        self.orphan.max(self.node) + self.heartbeat() * 2
    }

    /// The silence after which a lost node without state is forgotten. By then every lease on it has
    /// run out, and `nodes` has shown it as lost for a while.
    pub fn forgotten_after(self) -> Duration {
        self.orphaned_after() + self.node
    }

    /// How long the next attempt waits after a lost share's lease has run out. It covers the killing of
    /// the ranks and the drift of clocks.
    pub fn lease_margin(self) -> Duration {
        self.heartbeat().max(Duration::from_secs(1))
    }
}

/// What must be looked at when an alarm goes off.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Alarm {
    Node(NodeName),
    Job(JobId),
    /// A write of a node has failed.
    NodeRecords,
    RollCall,
}

/// The pending alarms. Each has at most one time.
#[derive(Default)]
pub struct Alarms {
    by_time: BTreeSet<(Time, Alarm)>,
    times: HashMap<Alarm, Time>,
}

impl Alarms {
    /// Moves an alarm to this time, or cancels it.
    pub fn set(&mut self, alarm: Alarm, time: Option<Time>) {
        if let Some(old) = self.times.remove(&alarm) {
            self.by_time.remove(&(old, alarm.clone()));
        }
        if let Some(time) = time {
            self.times.insert(alarm.clone(), time);
            self.by_time.insert((time, alarm));
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Alarm> {
        self.next().filter(|time| *time <= now)?;
        let (_, alarm) = self.by_time.pop_first()?;
        self.times.remove(&alarm);
        Some(alarm)
    }
}
