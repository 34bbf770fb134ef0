//! Connections between agents and the coordinator, with what TCP can do to them.
//!
//! Within a connection messages are late or repeated, and those that are lost are the last ones. They
//! keep their order, except that others may overtake bulk data, as they do on the urgent lane. Between
//! connections anything goes: an old one can deliver after a new one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use mpictl_common::lanes::{Class, LinkMessage};
use mpictl_proto::v1::{self as pb, from_node, order, to_node};

use crate::environment::{Ms, delay};

/// The longest that a sender waits, once a partition has healed, before it tries again.
const RETRANSMISSION: Ms = 2000;

/// Messages in order, each with its time of arrival.
pub struct Pipe<T>(VecDeque<(Ms, T)>);

impl<T> Pipe<T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn send(&mut self, at: Ms, message: T) {
        self.0.push_back((at, message));
    }

    /// Sends a message ahead of the last ones, as far as it may overtake them.
    fn send_ahead(&mut self, at: Ms, message: T, overtakes: impl Fn(&T) -> bool) {
        let last_ahead = self.0.iter().rposition(|(_, earlier)| !overtakes(earlier));
        self.0.insert(last_ahead.map_or(0, |index| index + 1), (at, message));
    }

    pub fn due(&self) -> Option<Ms> {
        self.0.front().map(|(at, _)| *at)
    }

    pub fn receive(&mut self, now: Ms) -> Option<T> {
        self.0.pop_front_if(|(at, _)| *at <= now).map(|(_, message)| message)
    }

    fn hold_until(&mut self, until: Ms) {
        self.0.iter_mut().for_each(|(at, _)| *at = until.max(*at));
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub node: usize,
    serial: u64,
}

/// How a connection ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Both ends are told, after everything that was sent.
    Clean,
    /// Both ends are told, after some of what was sent.
    Reset,
    /// Nothing more arrives, and neither end is told.
    Silence,
}

/// In both directions, `None` is the news that the connection has closed.
pub struct Network {
    rng: Rng,
    serials: u64,
    open: BTreeSet<Connection>,
    up: BTreeMap<Connection, Pipe<Option<from_node::Message>>>,
    /// By node, for its latest connection, which is the only one that it reads.
    down: Vec<Pipe<Option<to_node::Message>>>,
    cut_until: Vec<Ms>,
    /// By node, the last connection that was made with a key that is revoked.
    banned: Vec<u64>,
    pub listening: bool,
    pub repeated: usize,
    pub dropped: usize,
}

impl Network {
    pub fn new(nodes: usize, rng: Rng) -> Self {
        Self {
            rng,
            serials: 0,
            open: BTreeSet::new(),
            up: BTreeMap::new(),
            down: (0..nodes).map(|_| Pipe::new()).collect(),
            cut_until: vec![0; nodes],
            banned: vec![0; nodes],
            listening: true,
            repeated: 0,
            dropped: 0,
        }
    }

    pub fn nodes(&self) -> usize {
        self.down.len()
    }

    pub fn is_cut(&self, node: usize, now: Ms) -> bool {
        now < self.cut_until[node]
    }

    /// Opens a connection. The node's last one must have ended.
    pub fn connect(&mut self, node: usize) -> Connection {
        self.serials += 1;
        let connection = Connection { node, serial: self.serials };
        self.open.insert(connection);
        self.up.insert(connection, Pipe::new());
        self.down[node] = Pipe::new();
        connection
    }

    pub fn send_up(&mut self, connection: Connection, message: from_node::Message, now: Ms) {
        for at in self.arrivals(connection, matches!(message, from_node::Message::Hello(_)), now) {
            let is_urgent = self.rng.bool() && !is_bulk_up(&message);
            let overtakes = |it: &Option<_>| is_urgent && it.as_ref().is_some_and(is_bulk_up);
            self.up.get_mut(&connection).unwrap().send_ahead(at, Some(message.clone()), overtakes);
        }
    }

    pub fn send_down(&mut self, connection: Connection, message: to_node::Message, now: Ms) {
        for at in self.arrivals(connection, matches!(message, to_node::Message::Welcome(_)), now) {
            let is_urgent = self.rng.bool() && !is_bulk_down(&message);
            // An order that overtakes an Assign waits for it in the agent.
            let is_passed = |it: &to_node::Message| is_bulk_down(it) && !is_assign(it);
            let overtakes = |it: &Option<_>| is_urgent && it.as_ref().is_some_and(is_passed);
            self.down[connection.node].send_ahead(at, Some(message.clone()), overtakes);
        }
    }

    pub fn up_due(&self) -> Option<Ms> {
        self.up.values().filter_map(Pipe::due).min()
    }

    pub fn down_due(&self, node: usize) -> Option<Ms> {
        self.down[node].due()
    }

    pub fn receive_up(&mut self, now: Ms) -> Option<(Connection, Option<from_node::Message>)> {
        let received =
            self.up.iter_mut().find_map(|(from, pipe)| Some((*from, pipe.receive(now)?)));
        self.up.retain(|connection, pipe| self.open.contains(connection) || pipe.due().is_some());
        received
    }

    pub fn receive_down(&mut self, node: usize, now: Ms) -> Option<Option<to_node::Message>> {
        self.down[node].receive(now)
    }

    pub fn end(&mut self, connection: Connection, ending: Ending, now: Ms) {
        if !self.open.remove(&connection) {
            return;
        }
        let at = [(); 2].map(|()| self.arrival(connection.node, now));
        let (up, down) = (self.up.get_mut(&connection).unwrap(), &mut self.down[connection.node]);
        self.dropped += cut(up, ending, at[0], &mut self.rng);
        // A socket that has been given up goes on sending, at its own pace.
        if ending == Ending::Reset && self.rng.bool() {
            up.hold_until(now + self.rng.u64(..RETRANSMISSION));
        }
        self.dropped += cut(down, ending, at[1], &mut self.rng);
    }

    pub fn end_all_of(&mut self, node: usize, ending: Ending, now: Ms) {
        let own: Vec<_> = self.open.iter().copied().filter(|it| it.node == node).collect();
        own.into_iter().for_each(|connection| self.end(connection, ending, now));
    }

    /// Drops what the node has sent so far, before it reaches the coordinator.
    pub fn turn_away(&mut self, node: usize, ending: Ending, now: Ms) {
        self.end_all_of(node, ending, now);
        self.up.retain(|connection, _| connection.node != node);
    }

    /// Ends the node's connections so far, because its key is revoked.
    pub fn ban(&mut self, node: usize, now: Ms) {
        self.end_all_of(node, Ending::Reset, now);
        self.banned[node] = self.serials;
    }

    pub fn is_banned(&self, connection: Connection) -> bool {
        connection.serial <= self.banned[connection.node]
    }

    /// Holds up what the node has sent, while a new connection would get through.
    pub fn stall(&mut self, node: usize, until: Ms) {
        for (_, pipe) in self.up.iter_mut().filter(|(connection, _)| connection.node == node) {
            pipe.hold_until(until + self.rng.u64(..RETRANSMISSION));
        }
    }

    pub fn partition(&mut self, node: usize, until: Ms) {
        self.cut_until[node] = until.max(self.cut_until[node]);
        self.stall(node, until);
        self.down[node].hold_until(until + self.rng.u64(..RETRANSMISSION));
    }

    /// When each copy of a message arrives: none, one or two.
    fn arrivals(&mut self, connection: Connection, opening: bool, now: Ms) -> Vec<Ms> {
        let copies = match self.open.contains(&connection) {
            false => 0,
            true if !opening && self.rng.u8(..20) == 0 => 2,
            true => 1,
        };
        self.dropped += usize::from(copies == 0);
        self.repeated += usize::from(copies == 2);
        (0..copies).map(|_| self.arrival(connection.node, now)).collect()
    }

    fn arrival(&mut self, node: usize, now: Ms) -> Ms {
        if self.is_cut(node, now) {
            self.cut_until[node] + self.rng.u64(..RETRANSMISSION)
        } else {
            now + delay(&mut self.rng)
        }
    }
}

fn is_bulk_up(message: &from_node::Message) -> bool {
    pb::FromNode { message: Some(message.clone()), number: 0 }.class() == Class::Bulk
}

fn is_bulk_down(message: &to_node::Message) -> bool {
    pb::ToNode { message: Some(message.clone()), number: 0 }.class() == Class::Bulk
}

fn is_assign(message: &to_node::Message) -> bool {
    let to_node::Message::Order(pb::ShareOrder { order: Some(order), .. }) = message else {
        return false;
    };
    matches!(order.kind, Some(order::Kind::Assign(_)))
}

/// Ends one direction of a connection. Returns how many messages were lost.
fn cut<T>(pipe: &mut Pipe<Option<T>>, ending: Ending, at: Ms, rng: &mut Rng) -> usize {
    let sent = pipe.0.len();
    let kept = match ending {
        Ending::Clean => sent,
        Ending::Reset => rng.usize(..=sent),
        Ending::Silence => 0,
    };
    pipe.0.truncate(kept);
    if ending != Ending::Silence {
        pipe.send(at, None);
    }
    sent - kept
}
