//! A machine: its shepherds, and a model of its agent.
//!
//! The real agent decides nothing. It is a few tokio tasks that relay, so it cannot run here, and
//! this follows them by hand: its control link, and its supervisor of each share.

use std::collections::BTreeMap;

use mpictl_common::ids::AttemptId;
use mpictl_common::states::State;
use mpictl_common::units::millis;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, from_node, news, order, to_node};

use crate::checker::{Cores, Situation};
use crate::environment::{Environment, Ms, TIMEOUTS, earliest, node_name};
use crate::network::{Connection, Ending};
use crate::shepherd::{FromAgent, Shepherd};

const SILENT_HEARTBEATS: u64 = 3;

#[derive(Clone, Copy)]
enum AgentLinkState {
    /// There is no agent.
    Dead {
        until: Ms,
    },
    Dialling {
        at: Ms,
    },
    Greeting {
        connection: Connection,
        sent_at: Ms,
    },
    Up {
        connection: Connection,
        ping_at: Ms,
        unanswered: u64,
    },
}

/// A share from its Assign until it is reported as released.
struct Held {
    /// The shepherd, until the agent has seen it exit.
    shepherd: Option<Shepherd>,
    released: bool,
    /// What to say if the shepherd goes before it is released.
    verdict: pb::Verdict,
}

pub struct Machine {
    node: usize,
    pub stateful: bool,
    cores: Cores,
    incarnations: u32,
    link: AgentLinkState,
    shares: BTreeMap<AttemptId, Held>,
    /// The shepherds of agents that had no state.
    orphans: Vec<Shepherd>,
    renewed_at: Ms,
    beat_at: Ms,
    frozen_until: Ms,
}

fn heartbeat() -> Ms {
    millis(TIMEOUTS.heartbeat())
}

impl Machine {
    pub fn new(node: usize, cores: u32, stateful: bool) -> Self {
        Self {
            node,
            stateful,
            cores: Cores { incarnation: format!("n{node}.0"), count: cores },
            incarnations: 0,
            link: AgentLinkState::Dialling { at: 0 },
            shares: BTreeMap::new(),
            orphans: Vec::new(),
            renewed_at: 0,
            beat_at: 0,
            frozen_until: 0,
        }
    }

    pub fn is_clean(&self) -> bool {
        self.shares.is_empty() && self.orphans.is_empty()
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

    pub fn freeze_agent(&mut self, until: Ms) {
        self.frozen_until = until.max(self.frozen_until);
    }

    pub fn kill_agent(&mut self, until: Ms, env: &mut Environment) {
        env.network.end_all_of(self.node, Ending::Reset, env.now);
        self.tell_all(|| FromAgent::Closed, env);
        (self.link, self.renewed_at, self.frozen_until) = (AgentLinkState::Dead { until }, 0, 0);
        if self.stateful {
            self.shares.values_mut().for_each(|held| held.released = false);
        } else {
            let shares = std::mem::take(&mut self.shares);
            self.orphans.extend(shares.into_values().filter_map(|held| held.shepherd));
            self.reincarnate();
        }
    }

    /// Sends the agent SIGTERM. An agent with no state takes its ranks with it.
    pub fn stop_agent(&mut self, until: Ms, env: &mut Environment) {
        if !self.stateful {
            let shepherds = self.shares.values_mut().filter_map(|held| held.shepherd.as_mut());
            shepherds.for_each(|shepherd| shepherd.exit(env));
            self.send(from_node::Message::Goodbye(pb::Goodbye {}), env);
        }
        env.network.end_all_of(self.node, Ending::Clean, env.now);
        self.kill_agent(until, env);
    }

    pub fn reboot(&mut self, until: Ms, env: &mut Environment) {
        env.network.turn_away(self.node, Ending::Silence, env.now);
        self.shepherds().for_each(|shepherd| shepherd.exit(env));
        self.kill_agent(until, env);
        self.reincarnate();
    }

    pub fn kill_a_shepherd(&mut self, env: &mut Environment) {
        let victim = env.rng.choice(self.shepherds().collect::<Vec<_>>());
        victim.into_iter().for_each(|shepherd| shepherd.exit(env));
    }

    fn reincarnate(&mut self) {
        self.incarnations += 1;
        self.cores.incarnation = format!("n{}.{}", self.node, self.incarnations);
    }

    fn tended(&self) -> impl Iterator<Item = &Shepherd> {
        self.shares.values().filter_map(|held| held.shepherd.as_ref())
    }

    fn shepherds(&mut self) -> impl Iterator<Item = &mut Shepherd> {
        self.shares.values_mut().filter_map(|held| held.shepherd.as_mut()).chain(&mut self.orphans)
    }

    fn agent_due(&self, env: &Environment) -> Option<Ms> {
        let inbound = env.network.down_due(self.node);
        let link = match self.link {
            AgentLinkState::Dead { until } => return Some(until),
            AgentLinkState::Dialling { at } => Some(at),
            AgentLinkState::Greeting { sent_at, .. } => {
                earliest([inbound, Some(sent_at + heartbeat() * SILENT_HEARTBEATS)])
            }
            AgentLinkState::Up { ping_at, .. } => earliest([inbound, Some(ping_at)]),
        };
        let news = self.tended().filter_map(|shepherd| shepherd.outbox.due()).min();
        earliest([link, news, Some(self.beat_at)]).map(|due| due.max(self.frozen_until))
    }

    fn run_agent(&mut self, env: &mut Environment) {
        let now = env.now;
        match self.link {
            AgentLinkState::Dead { .. } => return self.adopt(env),
            AgentLinkState::Dialling { at } if at <= now => return self.dial(env),
            AgentLinkState::Dialling { .. } => {}
            AgentLinkState::Greeting { sent_at, .. }
                if sent_at + heartbeat() * SILENT_HEARTBEATS <= now =>
            {
                self.hang_up(env);
            }
            AgentLinkState::Up { ping_at, unanswered: SILENT_HEARTBEATS, .. } if ping_at <= now => {
                self.hang_up(env);
            }
            AgentLinkState::Up { connection, ping_at, unanswered } if ping_at <= now => {
                let (ping_at, unanswered) = (now + heartbeat(), unanswered + 1);
                self.link = AgentLinkState::Up { connection, ping_at, unanswered };
                self.send(from_node::Message::Ping(pb::Heartbeat { sent_at_ms: now }), env);
            }
            AgentLinkState::Greeting { .. } | AgentLinkState::Up { .. } => {
                match env.network.receive_down(self.node, now) {
                    Some(Some(message)) => self.hear(message, env),
                    Some(None) => self.hang_up(env),
                    None => {}
                }
            }
        }
        if self.beat_at <= now {
            self.beat_at = now + heartbeat();
            self.beat(self.renewed_at, env);
        }
        self.shares
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|id| self.relay_news(*id, env));
    }

    fn adopt(&mut self, env: &mut Environment) {
        self.link = AgentLinkState::Dialling { at: env.now };
        for shepherd in self.shares.values_mut().filter_map(|held| held.shepherd.as_mut()) {
            // What it said to the last agent is lost.
            while shepherd.outbox.receive(Ms::MAX).is_some() {}
            if shepherd.exited {
                shepherd.outbox.send(env.now, None);
            } else if shepherd.has_ranks() {
                env.checker.note(Situation::ShepherdAdopted);
            }
        }
        self.tell_all(|| FromAgent::Repeat, env);
    }

    fn dial(&mut self, env: &mut Environment) {
        let (now, own) = (env.now, &self.cores.incarnation);
        let pause = env.rng.u64(1..=heartbeat() / 2);
        self.link = AgentLinkState::Dialling { at: now + pause };
        if env.network.is_cut(self.node, now) {
            self.link = AgentLinkState::Dialling { at: now + heartbeat() + pause };
        } else if env.network.listening && env.names.revoked.contains(own) {
            self.stop_agent(now + pause, env);
        } else if env.network.listening
            && (self.stateful || env.names.bound.entry(self.node).or_insert(own.clone()) == own)
        {
            let hello = pb::Hello {
                facts: Some(pb::NodeFacts { cores: self.cores.count, ..Default::default() }),
                incarnation: own.clone(),
                stateful: self.stateful,
                shares: self.shares.keys().map(|id| (*id).into()).collect(),
                sent_at_ms: now,
                ..Default::default()
            };
            let connection = env.network.connect(self.node);
            env.network.send_up(connection, from_node::Message::Hello(hello), now);
            self.link = AgentLinkState::Greeting { connection, sent_at: now };
            env.eventful |= env.rng.u8(..4) == 0;
        }
    }

    fn hang_up(&mut self, env: &mut Environment) {
        env.trace(format_args!("n{} hangs up", self.node));
        env.network.end_all_of(self.node, Ending::Reset, env.now);
        self.link = AgentLinkState::Dialling { at: env.now };
    }

    fn hear(&mut self, message: to_node::Message, env: &mut Environment) {
        if let AgentLinkState::Up { unanswered, .. } = &mut self.link {
            *unanswered = 0;
        }
        match (message, self.link) {
            (
                to_node::Message::Welcome(welcome),
                AgentLinkState::Greeting { connection, sent_at },
            ) => {
                let ping_at = env.now + welcome.heartbeat_ms;
                self.link = AgentLinkState::Up { connection, ping_at, unanswered: 0 };
                for id in welcome.stale.iter().map(|id| id.try_into().unwrap()) {
                    let shepherd = self.shares.get(&id).and_then(|held| held.shepherd.as_ref());
                    if shepherd.is_some_and(Shepherd::has_ranks) {
                        env.checker.note(Situation::StaleShareHadRanks);
                    }
                    self.release(id, env);
                }
                self.beat(sent_at, env);
                self.tell_all(|| FromAgent::Repeat, env);
                let ended = self.shares.iter().filter(|(_, held)| held.shepherd.is_none());
                ended.map(|(id, _)| *id).collect::<Vec<_>>().iter().for_each(|id| {
                    self.report_end(*id, env);
                });
            }
            (to_node::Message::Pong(pong), AgentLinkState::Up { .. }) => {
                self.beat(pong.sent_at_ms, env)
            }
            (to_node::Message::Order(order), AgentLinkState::Up { .. }) => {
                let id = order.id.as_ref().unwrap().try_into().unwrap();
                self.obey(id, order.order.unwrap().kind.unwrap(), env);
            }
            (message, _) => panic!("n{} was sent {message:?} out of turn", self.node),
        }
    }

    fn obey(&mut self, id: AttemptId, order: order::Kind, env: &mut Environment) {
        env.trace(format_args!("n{} hears of {id}: {order:?}", self.node));
        env.eventful = true;
        match (order, self.shares.get_mut(&id)) {
            (order::Kind::Assign(assign), None) => {
                let (place, beat) = ((self.node, self.cores.clone()), beat(self.renewed_at));
                let shepherd = Some(Shepherd::start(place, id, &assign, beat, env));
                let verdict = verdict::internal("the shepherd died");
                self.shares.insert(id, Held { shepherd, released: false, verdict });
            }
            (order::Kind::Release(_), _) => self.release(id, env),
            (order::Kind::Assign(_), Some(_)) | (_, None) => {}
            (order, Some(held)) => held.tell(FromAgent::Order(order.into()), env),
        }
    }

    fn release(&mut self, id: AttemptId, env: &mut Environment) {
        if let Some(held) = self.shares.get_mut(&id) {
            held.tell(FromAgent::Order(order::Kind::Release(pb::Release::default()).into()), env);
            held.released = true;
        }
        self.report_end(id, env);
    }

    /// Passes on what the share's shepherd has said.
    fn relay_news(&mut self, id: AttemptId, env: &mut Environment) {
        while let Some(held) = self.shares.get_mut(&id)
            && let Some(said) = held.shepherd.as_mut().and_then(|it| it.outbox.receive(env.now))
        {
            let Some(news) = said else {
                held.shepherd = None;
                return self.report_end(id, env);
            };
            if let news::Kind::Report(report) = &news {
                if report.failure.as_ref().is_some_and(|it| it.reason() == pb::Reason::NodeLost) {
                    held.verdict = verdict::node_lost(&node_name(self.node), "its lease ran out");
                }
                let linked = matches!(self.link, AgentLinkState::Up { .. });
                if linked && report.state().is_final() && !report.drained {
                    held.tell(FromAgent::Delivered, env);
                }
            }
            if !held.released {
                self.send_news(id, news, env);
            }
        }
    }

    /// Says Broken or Released, if the share has no shepherd and there is a link to say it on.
    fn report_end(&mut self, id: AttemptId, env: &mut Environment) {
        let news = match (self.link, self.shares.get(&id)) {
            (
                AgentLinkState::Up { .. },
                None | Some(Held { shepherd: None, released: true, .. }),
            ) => {
                self.shares.remove(&id);
                news::Kind::Released(pb::Released {})
            }
            (AgentLinkState::Up { .. }, Some(Held { shepherd: None, verdict, .. })) => {
                env.checker.note(Situation::ShareBroken);
                news::Kind::Broken(pb::Broken { verdict: Some(verdict.clone()) })
            }
            _ => return,
        };
        self.send_news(id, news, env);
    }

    fn beat(&mut self, renewed_at: Ms, env: &mut Environment) {
        self.renewed_at = renewed_at;
        self.tell_all(|| FromAgent::Beat(beat(renewed_at)), env);
    }

    fn tell_all(&mut self, message: impl Fn() -> FromAgent, env: &mut Environment) {
        self.shares.values_mut().for_each(|held| held.tell(message(), env));
    }

    fn send_news(&self, id: AttemptId, kind: news::Kind, env: &mut Environment) {
        let news = pb::ShareNews { id: Some(id.into()), news: Some(pb::News { kind: Some(kind) }) };
        self.send(from_node::Message::News(news), env);
    }

    fn send(&self, message: from_node::Message, env: &mut Environment) {
        if let AgentLinkState::Up { connection, .. } = self.link {
            env.network.send_up(connection, message, env.now);
        }
    }
}

impl Held {
    /// Sends the shepherd a message, unless it has had its Release.
    fn tell(&mut self, message: FromAgent, env: &mut Environment) {
        if let Some(shepherd) = self.shepherd.as_mut().filter(|_| !self.released) {
            shepherd.inbox.send(env.soon(), message);
        }
    }
}

fn beat(renewed_at_ms: Ms) -> pb::Beat {
    pb::Beat { renewed_at_ms }
}
