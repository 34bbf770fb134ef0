//! A machine: its shepherds, a model of its agent, and what can happen to them.
//!
//! The real agent is a few tokio tasks that relay, so it cannot run here, and this follows them by
//! hand. `link` follows its control link, and `shares` its supervisor of each share.

mod link;
mod shares;

use std::collections::BTreeMap;
use std::mem;

use mpictl_common::ids::AttemptId;
use mpictl_common::units::millis;
use mpictl_proto::v1::{self as pb, from_node};

use self::link::Link;
use self::shares::Held;
use crate::checker::{Cores, Situation};
use crate::environment::{Environment, Ms, NEVER, TIMEOUTS, earliest};
use crate::ledger::Key;
use crate::network::Ending;
use crate::shepherd::{FromAgent, Shepherd};

pub struct Machine {
    node: usize,
    pub stateful: bool,
    cores: Cores,
    incarnations: u32,
    key: Option<Key>,
    /// The last epoch that a coordinator told it.
    pub last_epoch: Option<pb::Epoch>,
    link: Link,
    shares: BTreeMap<AttemptId, Held>,
    /// The shepherds that no agent knows of.
    orphans: Vec<Shepherd>,
    /// The interval between pings, as the last Welcome gave it.
    heartbeat: Ms,
    renewed_at: Ms,
    beat_at: Ms,
    frozen_until: Ms,
    /// Its node was removed for good, so its agent does not join again once it is refused.
    pub retired: bool,
}

impl Machine {
    pub fn new(node: usize, cores: u32, stateful: bool) -> Self {
        Self {
            node,
            stateful,
            cores: Cores { incarnation: format!("n{node}.0"), count: cores },
            incarnations: 0,
            key: None,
            last_epoch: None,
            link: Link::Dialling { at: 0 },
            shares: BTreeMap::new(),
            orphans: Vec::new(),
            heartbeat: millis(TIMEOUTS.heartbeat()),
            renewed_at: 0,
            beat_at: 0,
            frozen_until: 0,
            retired: false,
        }
    }

    pub fn cores(&self) -> u32 {
        self.cores.count
    }

    /// Sets when the first agent starts.
    pub fn start_agent_at(&mut self, at: Ms) {
        self.link = Link::Dead { until: at };
    }

    /// Whether it has no agent, and none is going to start.
    pub fn is_off(&self) -> bool {
        matches!(self.link, Link::Dead { until: NEVER })
    }

    pub fn is_clean(&self) -> bool {
        self.shares.is_empty() && self.orphans.iter().all(|shepherd| shepherd.exited)
    }

    /// The attempts of which its agent holds a share.
    pub fn held(&self) -> impl Iterator<Item = AttemptId> {
        self.shares.keys().copied()
    }

    pub fn due(&self, env: &Environment) -> Option<Ms> {
        let shepherds = self.tended().chain(&self.orphans).filter_map(Shepherd::due).min();
        earliest([shepherds, self.agent_due(env)])
    }

    pub fn step(&mut self, env: &mut Environment) {
        let now = env.now;
        let is_due = |due: Option<Ms>| due.is_some_and(|due| due <= now);
        let shepherd = self.shepherds().find(|shepherd| is_due(shepherd.due()));
        match shepherd {
            Some(shepherd) => shepherd.step(env),
            None => self.run_agent(env),
        }
        self.orphans.retain(|shepherd| !shepherd.exited);
    }

    fn agent_due(&self, env: &Environment) -> Option<Ms> {
        if let Link::Dead { until } = self.link {
            return Some(until);
        }
        let due = earliest([self.link_due(env), self.shares_due(), Some(self.beat_at)]);
        due.map(|due| due.max(self.frozen_until))
    }

    fn run_agent(&mut self, env: &mut Environment) {
        if let Link::Dead { .. } = self.link {
            self.link = Link::Dialling { at: env.now };
            return self.adopt(env);
        }
        self.run_link(env);
        if self.beat_at <= env.now {
            self.beat_at = env.now + self.heartbeat;
            self.beat(self.renewed_at, env);
        }
        self.held().collect::<Vec<_>>().into_iter().for_each(|id| self.supervise(id, env));
    }

    fn tended(&self) -> impl Iterator<Item = &Shepherd> {
        self.shares.values().filter_map(|held| held.shepherd.as_ref())
    }

    fn shepherds(&mut self) -> impl Iterator<Item = &mut Shepherd> {
        self.shares.values_mut().filter_map(|held| held.shepherd.as_mut()).chain(&mut self.orphans)
    }
}

/// Faults. Nothing can stop ranks while their shepherd and their agent are both frozen or dead, so a
/// fault of the agent lets its frozen shepherds go on.
impl Machine {
    pub fn freeze_agent(&mut self, until: Ms) {
        self.shepherds().for_each(Shepherd::thaw);
        self.frozen_until = until.max(self.frozen_until);
    }

    pub fn kill_agent(&mut self, until: Ms, env: &mut Environment) {
        env.network.end_all_of(self.node, Ending::Reset, env.now);
        self.shepherds().for_each(Shepherd::thaw);
        self.tell_all(|| FromAgent::Closed, env);
        let comes_back = env.kind.is_standing() && !self.is_off();
        self.link = Link::Dead { until: if comes_back { until } else { NEVER } };
        (self.renewed_at, self.frozen_until) = (0, 0);
        self.shares.values_mut().for_each(|held| held.released = false);
        if !self.stateful {
            self.key = None;
            self.forget_everything(env);
        }
    }

    /// Sends the agent SIGTERM. An agent with no state takes its ranks with it.
    pub fn stop_agent(&mut self, until: Ms, env: &mut Environment) {
        if !self.stateful {
            self.end_shares(env);
            self.send(from_node::Message::Goodbye(pb::Goodbye {}), env);
        }
        env.network.end_all_of(self.node, Ending::Clean, env.now);
        self.kill_agent(until, env);
    }

    /// Ends every process on the machine at once. The end of a container does this too.
    pub fn reboot(&mut self, until: Ms, env: &mut Environment) {
        env.network.turn_away(self.node, Ending::Silence, env.now);
        self.shepherds().for_each(|shepherd| shepherd.exit(env));
        self.kill_agent(until, env);
        self.reincarnate();
    }

    /// Kills the agent and loses its state, all but its key.
    pub fn lose_state(&mut self, until: Ms, env: &mut Environment) {
        self.kill_agent(until, env);
        self.forget_everything(env);
    }

    /// Kills the agent and loses its record of one share. The incarnation stays the same.
    pub fn lose_record(&mut self, id: AttemptId, until: Ms, env: &mut Environment) {
        self.kill_agent(until, env);
        self.forget(id, env);
    }

    pub fn kill_a_shepherd(&mut self, env: &mut Environment) {
        let victim = env.rng.choice(self.shepherds().collect::<Vec<_>>());
        victim.into_iter().for_each(|shepherd| shepherd.exit(env));
    }

    pub fn freeze_a_shepherd(&mut self, until: Ms, env: &mut Environment) {
        if self.frozen_until <= env.now && !matches!(self.link, Link::Dead { .. }) {
            let tended = self.shares.values_mut().filter_map(|held| held.shepherd.as_mut());
            let victim = env.rng.choice(tended.collect::<Vec<_>>());
            victim.into_iter().for_each(|shepherd| shepherd.freeze(until));
        }
    }

    fn forget_everything(&mut self, env: &mut Environment) {
        self.held().collect::<Vec<_>>().into_iter().for_each(|id| self.forget(id, env));
        self.last_epoch = None;
        self.reincarnate();
    }

    fn forget(&mut self, id: AttemptId, env: &mut Environment) {
        if let Some(mut shepherd) = self.shares.remove(&id).and_then(|held| held.shepherd) {
            if self.stateful && shepherd.has_ranks() {
                env.checker.note(Situation::RanksForgotten);
            }
            shepherd.give_up_cores(env);
            self.orphans.push(shepherd);
        }
    }

    /// Kills the ranks of every share, and forgets the shares.
    fn end_shares(&mut self, env: &mut Environment) {
        let shepherds = mem::take(&mut self.shares).into_values().filter_map(|held| held.shepherd);
        shepherds.for_each(|mut shepherd| shepherd.exit(env));
    }

    fn reincarnate(&mut self) {
        self.incarnations += 1;
        self.cores.incarnation = format!("n{}.{}", self.node, self.incarnations);
    }
}
