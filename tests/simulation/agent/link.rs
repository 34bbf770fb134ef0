//! The agent's control link: it dials, greets, pings, and dials again.

use mpictl_proto::v1::{self as pb, from_node, to_node};

use super::Machine;
use crate::checker::Situation;
use crate::environment::{Environment, Ms, NEVER, earliest};
use crate::network::{Connection, Ending};

const SILENT_HEARTBEATS: u64 = 3;
/// The longest pause between two dials.
const LONGEST_PAUSE: Ms = 2000;

#[derive(Clone, Copy)]
pub(super) enum Link {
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

impl Machine {
    pub(super) fn is_linked(&self) -> bool {
        matches!(self.link, Link::Up { .. })
    }

    pub(super) fn link_due(&self, env: &Environment) -> Option<Ms> {
        let inbound = env.network.down_due(self.node);
        match self.link {
            Link::Dead { .. } => None,
            Link::Dialling { at } => Some(at),
            Link::Greeting { sent_at, .. } => earliest([inbound, Some(sent_at + self.silence())]),
            Link::Up { ping_at, .. } => earliest([inbound, Some(ping_at)]),
        }
    }

    pub(super) fn run_link(&mut self, env: &mut Environment) {
        let now = env.now;
        match self.link {
            Link::Dialling { at } if at <= now => self.dial(env),
            Link::Dead { .. } | Link::Dialling { .. } => {}
            Link::Greeting { sent_at, .. } if sent_at + self.silence() <= now => self.hang_up(env),
            Link::Up { ping_at, unanswered: SILENT_HEARTBEATS, .. } if ping_at <= now => {
                self.hang_up(env);
            }
            Link::Up { connection, ping_at, unanswered } if ping_at <= now => {
                let (ping_at, unanswered) = (now + self.heartbeat, unanswered + 1);
                self.link = Link::Up { connection, ping_at, unanswered };
                self.send(
                    from_node::Message::Ping(pb::Heartbeat { sent_at_ms: now, epoch: None }),
                    env,
                );
            }
            Link::Greeting { .. } | Link::Up { .. } => {
                match env.network.receive_down(self.node, now) {
                    Some(Some(message)) => self.hear(message, env),
                    Some(None) => self.hang_up(env),
                    None => {}
                }
            }
        }
    }

    pub(super) fn send(&self, message: from_node::Message, env: &mut Environment) {
        if let Link::Up { connection, .. } = self.link {
            env.network.send_up(connection, message, env.now);
        }
    }

    /// The silence after which the agent hangs up.
    fn silence(&self) -> Ms {
        self.heartbeat * SILENT_HEARTBEATS
    }

    fn dial(&mut self, env: &mut Environment) {
        let at = env.now + env.rng.u64(1..=LONGEST_PAUSE.min(self.heartbeat / 2));
        self.link = Link::Dialling { at };
        if env.network.is_cut(self.node, env.now) {
            self.link = Link::Dialling { at: at + self.heartbeat };
        } else if env.network.listening {
            self.key = self.key.or_else(|| env.ledger.enrol(self.node));
            match self.key {
                Some(key) if env.ledger.is_valid(self.node, key) => self.greet(env),
                Some(_) => self.leave(if self.retired { NEVER } else { at }, env),
                // Its name is still bound to the key of the agent before it.
                None => {}
            }
        }
    }

    /// Stops an agent whose key is revoked. The next one has a new key and a new state.
    fn leave(&mut self, until: Ms, env: &mut Environment) {
        env.trace(format_args!("n{} is refused", self.node));
        self.end_shares(env);
        self.key = None;
        self.lose_state(until, env);
    }

    fn greet(&mut self, env: &mut Environment) {
        let hello = pb::Hello {
            facts: Some(pb::NodeFacts {
                cores: self.cores.count,
                capabilities: Some(mpictl_common::capability::own()),
                ..Default::default()
            }),
            incarnation: self.cores.incarnation.clone(),
            stateful: self.stateful,
            shares: self.held().map(Into::into).collect(),
            sent_at_ms: env.now,
            last_epoch: self.last_epoch,
            ..Default::default()
        };
        let connection = env.network.connect(self.node);
        env.network.send_up(connection, from_node::Message::Hello(hello), env.now);
        self.link = Link::Greeting { connection, sent_at: env.now };
        env.eventful |= env.rng.u8(..4) == 0;
    }

    fn hang_up(&mut self, env: &mut Environment) {
        env.trace(format_args!("n{} hangs up", self.node));
        env.network.end_all_of(self.node, Ending::Reset, env.now);
        self.link = Link::Dialling { at: env.now };
    }

    fn hear(&mut self, message: to_node::Message, env: &mut Environment) {
        if let Link::Up { unanswered, .. } = &mut self.link {
            *unanswered = 0;
        }
        let term = |epoch: Option<pb::Epoch>| epoch.unwrap_or_default().term;
        match (message, self.link) {
            (to_node::Message::Welcome(welcome), _)
                if term(welcome.epoch) < term(self.last_epoch) =>
            {
                panic!("n{} was welcomed by a former leader", self.node)
            }
            (to_node::Message::Welcome(welcome), Link::Greeting { connection, sent_at }) => {
                (self.heartbeat, self.last_epoch) = (welcome.heartbeat_ms, welcome.epoch);
                let ping_at = env.now + self.heartbeat;
                self.link = Link::Up { connection, ping_at, unanswered: 0 };
                welcome.stale.iter().for_each(|id| self.release_stale(id.try_into().unwrap(), env));
                self.beat(sent_at, env);
                self.repeat_all(env);
            }
            (to_node::Message::Pong(pong), Link::Up { .. }) => {
                self.last_epoch = pong.epoch;
                self.beat(pong.sent_at_ms, env);
            }
            (to_node::Message::Order(order), Link::Up { .. }) => {
                let id = order.id.as_ref().unwrap().try_into().unwrap();
                self.obey(id, order.order.unwrap().kind.unwrap(), env);
            }
            (to_node::Message::Dismissal(_), Link::Up { .. }) => {
                env.checker.note(Situation::AgentDismissed);
                self.stop_agent(NEVER, env);
            }
            (message, _) => panic!("n{} was sent {message:?} out of turn", self.node),
        }
    }
}
