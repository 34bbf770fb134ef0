//! Serves the PMI requests of one world's ranks on one node.
//!
//! A rank's requests are answered in order. One that must wait (for a barrier, an [`Answer`] or a
//! node attribute) holds back those behind it, except an abort, which another thread may send at
//! any time. `init` is not demanded, and may come again: MPI sessions repeat it.

use std::collections::{HashMap, VecDeque};
use std::mem;

use bytes::Bytes;

use crate::command::{Command, Message};
use crate::decode::Decoder;
use crate::error::within;
use crate::limits::{MAX_NODE_ATTRIBUTE_BYTES, MAX_PIPELINED_BYTES, MAX_VALUE_BYTES};
use crate::reply::Envelope;
use crate::store::Store;
use crate::{Answer, Effect, ProtocolError, ReleaseError, Ticket, World};

/// The key with which a rank asks for the path of the node's hwloc file.
const TOPOLOGY_KEY: &str = "PMI_hwloc_xmlfile";
/// The longest value of `PMI_dead_processes`. MPICH 4.0 reads no reply of more than 1,024 bytes.
const MAX_DEAD_LIST_BYTES: usize = 960;

/// Serves one world on one node. Every method appends its effects to `out`.
pub struct Server {
    world: World,
    ranks: Vec<Rank>,
    store: Store,
    /// Keys that the launcher supplies, which may differ from node to node.
    provided: HashMap<Bytes, Bytes>,
    topology_supplied: bool,
    node_attributes: HashMap<Bytes, Bytes>,
    node_attribute_bytes: usize,
    /// How many local ranks wait in the current barrier.
    in_barrier: usize,
    /// Whether this node has contributed to that barrier.
    has_contributed: bool,
    /// How many local ranks barriers do not wait for.
    dropped: usize,
    /// How many tickets have been issued.
    tickets: u64,
    /// The ranks that may have a queued request to serve. It is empty between calls.
    ready: VecDeque<usize>,
}

/// The state of the conversation with one local rank.
#[derive(Default)]
struct Rank {
    phase: Phase,
    decoder: Decoder,
    waiting: Option<(Wait, Envelope)>,
    queue: VecDeque<Message>,
    queued_bytes: usize,
    is_dropped: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// The rank has sent no request yet, or has finalized.
    #[default]
    Idle,
    Active,
    /// The rank has aborted or broken the protocol, and its input is ignored.
    Closed,
}

/// What a rank's current request is waiting for.
#[derive(PartialEq)]
enum Wait {
    Barrier,
    Answer(Ticket),
    NodeAttribute(Bytes),
    Topology,
}

enum Outcome {
    Reply(Bytes),
    Wait(Wait),
}

impl Server {
    pub fn new(world: World) -> Self {
        let universe = world.universe_size.map(|size| size.to_string());
        let provided = [("PMI_process_mapping", world.mapping.clone()), ("universeSize", universe)]
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?.into())))
            .collect();
        Self {
            ranks: world.local.iter().map(|_| Rank::default()).collect(),
            world,
            store: Store::default(),
            provided,
            topology_supplied: false,
            node_attributes: HashMap::new(),
            node_attribute_bytes: 0,
            in_barrier: 0,
            has_contributed: false,
            dropped: 0,
            tickets: 0,
            ready: VecDeque::new(),
        }
    }

    /// Makes a key readable at once, on this node only. PMI-1 clients cut a value at its first
    /// space.
    pub fn preput(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let [key, value] = [key.as_ref(), value.as_ref()].map(Bytes::copy_from_slice);
        self.provided.insert(key, value);
    }

    /// Takes bytes from the socket of `World::local[local]`, split or joined in any way.
    ///
    /// # Panics
    /// If `local` is not an index of [`World::local`].
    pub fn receive(&mut self, local: usize, mut bytes: &[u8], out: &mut Vec<Effect>) {
        while self.ranks[local].phase != Phase::Closed {
            match self.ranks[local].decoder.next(&mut bytes) {
                Ok(Some(message)) => self.accept(local, message, out),
                Ok(None) => break,
                Err(error) => self.close(local, Effect::Violation { local, error }, out),
            }
        }
    }

    /// Ends the barrier. `data` is every node's contribution, this one's too, joined end to end in
    /// the same order for all nodes. It is kept, not copied.
    pub fn release(&mut self, data: Bytes, out: &mut Vec<Effect>) -> Result<(), ReleaseError> {
        if !self.has_contributed {
            return Err(ReleaseError::NotInBarrier);
        }
        self.store.add_release(data)?;
        (self.in_barrier, self.has_contributed) = (0, false);
        self.wake(&Wait::Barrier, |envelope| envelope.ok(&[]), out);
        self.serve_ready(out);
        Ok(())
    }

    /// Goes on without a local rank that has died. No barrier waits for it, and what it has put is kept.
    ///
    /// # Panics
    /// If `local` is not an index of [`World::local`].
    pub fn drop_rank(&mut self, local: usize, out: &mut Vec<Effect>) {
        let dropped = Rank { phase: Phase::Closed, is_dropped: true, ..Rank::default() };
        let rank = mem::replace(&mut self.ranks[local], dropped);
        self.dropped += usize::from(!rank.is_dropped);
        self.in_barrier -= usize::from(matches!(rank.waiting, Some((Wait::Barrier, _))));
        self.contribute_if_all_wait(out);
    }

    /// Sets `PMI_dead_processes` to these ranks of the world, or to as many of them as a client can read.
    pub fn list_dead(&mut self, ranks: impl IntoIterator<Item = u32>) {
        // MPICH's ch4 device reads no ranges.
        let mut list = String::new();
        for rank in ranks {
            let entry = if list.is_empty() { rank.to_string() } else { format!(",{rank}") };
            if list.len() + entry.len() > MAX_DEAD_LIST_BYTES {
                break;
            }
            list += &entry;
        }
        self.preput("PMI_dead_processes", list);
    }

    /// Completes an [`Effect::Request`]. A ticket that nobody waits for is ignored.
    pub fn answer(&mut self, ticket: Ticket, answer: Answer, out: &mut Vec<Effect>) {
        let reply = |envelope: &Envelope| match &answer {
            Answer::Done => envelope.ok(&[]),
            Answer::Port(port) => envelope.port(port),
            Answer::Spawned { kvs_name } => envelope.spawned(kvs_name),
            Answer::Failed(reason) => envelope.failed(reason),
        };
        self.wake(&Wait::Answer(ticket), reply, out);
        self.serve_ready(out);
    }

    /// Completes an [`Effect::TopologyWanted`] with a path on this node, or with `None` if there is
    /// no such file. The answer also holds for all later requests, from any rank.
    pub fn supply_topology(&mut self, file: Option<&[u8]>, out: &mut Vec<Effect>) {
        self.topology_supplied = true;
        if let Some(file) = file {
            self.preput(TOPOLOGY_KEY, file);
        }
        self.wake(&Wait::Topology, |envelope| envelope.value(file), out);
        self.serve_ready(out);
    }

    /// Serves a request now, or queues it if the rank still waits for an earlier reply.
    fn accept(&mut self, local: usize, message: Message, out: &mut Vec<Effect>) {
        let rank = &mut self.ranks[local];
        if rank.waiting.is_none() || matches!(message.command, Command::Abort { .. }) {
            self.serve(local, message, out);
            return self.serve_ready(out);
        }
        rank.queued_bytes += message.size;
        let what = "the PMI requests sent while waiting for an answer";
        match within(what, rank.queued_bytes, MAX_PIPELINED_BYTES) {
            Ok(()) => rank.queue.push_back(message),
            Err(error) => self.close(local, Effect::Violation { local, error }, out),
        }
    }

    fn contribute_if_all_wait(&mut self, out: &mut Vec<Effect>) {
        let all_wait = self.in_barrier > 0 && self.in_barrier + self.dropped == self.ranks.len();
        if all_wait && !mem::replace(&mut self.has_contributed, true) {
            out.push(Effect::Contribute(self.store.take_contribution()));
        }
    }

    /// Replies to every rank that waits for `event`.
    fn wake(&mut self, event: &Wait, reply: impl Fn(&Envelope) -> Bytes, out: &mut Vec<Effect>) {
        for (local, rank) in self.ranks.iter_mut().enumerate() {
            if let Some((_, envelope)) = rank.waiting.take_if(|(wait, _)| wait == event) {
                out.push(Effect::Reply { local, bytes: reply(&envelope) });
                self.ready.push_back(local);
            }
        }
    }

    fn serve_ready(&mut self, out: &mut Vec<Effect>) {
        while let Some(local) = self.ready.pop_front() {
            while self.ranks[local].waiting.is_none()
                && let Some(message) = self.ranks[local].queue.pop_front()
            {
                self.ranks[local].queued_bytes -= message.size;
                self.serve(local, message, out);
            }
        }
    }

    fn close(&mut self, local: usize, why: Effect, out: &mut Vec<Effect>) {
        self.ranks[local] = Rank { phase: Phase::Closed, ..Rank::default() };
        out.push(why);
    }

    fn serve(&mut self, local: usize, message: Message, out: &mut Vec<Effect>) {
        let Message { command, envelope, .. } = message;
        if !matches!(command, Command::Abort { .. } | Command::Finalize)
            && mem::replace(&mut self.ranks[local].phase, Phase::Active) == Phase::Idle
        {
            out.push(Effect::Initialized { local });
        }
        match self.execute(local, command, &envelope, out) {
            Ok(Outcome::Reply(bytes)) => out.push(Effect::Reply { local, bytes }),
            Ok(Outcome::Wait(wait)) => self.ranks[local].waiting = Some((wait, envelope)),
            Err(last) => self.close(local, last, out),
        }
    }

    /// Carries out one command. An `Err` holds the effect that ends the conversation with the rank.
    fn execute(
        &mut self,
        local: usize,
        command: Command,
        envelope: &Envelope,
        out: &mut Vec<Effect>,
    ) -> Result<Outcome, Effect> {
        let violation = |error| Effect::Violation { local, error };
        let kvs_name = self.world.kvs_name.as_bytes();
        let foreign = |kvs: &Option<Bytes>| kvs.as_ref().is_some_and(|kvs| kvs != kvs_name);
        Ok(Outcome::Reply(match command {
            Command::Init { version: 1 } => {
                envelope.ok(&[("pmi_version", b"1"), ("pmi_subversion", b"1")])
            }
            Command::Init { version: 2 } => {
                envelope.ok(&[("pmi_version", b"2"), ("pmi_subversion", b"0")])
            }
            Command::Init { .. } => return Err(violation(ProtocolError::BadNumber("pmi_version"))),
            Command::FullInit => self.describe(local, envelope),
            // Larger limits for names and keys would eat into MPICH 4.0's room for values.
            Command::Maxes => envelope.ok(&[
                ("kvsname_max", b"256"),
                ("keylen_max", b"64"),
                ("vallen_max", MAX_VALUE_BYTES.to_string().as_bytes()),
            ]),
            Command::Appnum => {
                envelope.ok(&[("appnum", self.world.local[local].appnum.to_string().as_bytes())])
            }
            Command::KvsName => envelope.ok(&[("kvsname", kvs_name)]),
            Command::JobId => envelope.ok(&[("jobid", kvs_name)]),
            Command::UniverseSize => {
                let size = self.world.universe_size.map_or(-1, i64::from);
                envelope.ok(&[("size", size.to_string().as_bytes())])
            }
            Command::Put { kvs, .. } if foreign(&kvs) => envelope.failed("unknown kvsname"),
            Command::Put { key, .. } if key.starts_with(b"PMI_") => envelope.failed("reserved key"),
            Command::Put { key, value, .. } => {
                self.store.put(&key, &value).map_err(violation)?;
                envelope.ok(&[])
            }
            Command::Get { kvs, .. } if foreign(&kvs) => envelope.value(None),
            Command::Get { key, .. } if key == TOPOLOGY_KEY && !self.topology_supplied => {
                out.push(Effect::TopologyWanted);
                return Ok(Outcome::Wait(Wait::Topology));
            }
            Command::Get { key, .. } => {
                let provided = || self.provided.get(&key).map(|value| &**value);
                envelope.value(self.store.get(&key).or_else(provided))
            }
            Command::PutNodeAttribute { key, value } => {
                self.put_node_attribute(key, value, out).map_err(violation)?;
                envelope.ok(&[])
            }
            Command::GetNodeAttribute { key, wait } => match self.node_attributes.get(&key) {
                None if wait => return Ok(Outcome::Wait(Wait::NodeAttribute(key))),
                value => envelope.value(value.map(|value| &**value)),
            },
            Command::Barrier => {
                out.push(Effect::EnteredBarrier { local });
                self.in_barrier += 1;
                self.contribute_if_all_wait(out);
                return Ok(Outcome::Wait(Wait::Barrier));
            }
            Command::Forward(request) => {
                self.tickets += 1;
                let ticket = Ticket(self.tickets);
                out.push(Effect::Request { local, ticket, request });
                return Ok(Outcome::Wait(Wait::Answer(ticket)));
            }
            Command::Declined => envelope.failed("not supported"),
            Command::Abort { code } => return Err(Effect::Abort { local, code }),
            Command::Finalize => {
                if mem::take(&mut self.ranks[local].phase) == Phase::Active {
                    out.push(Effect::Finalized { local });
                }
                envelope.ok(&[])
            }
        }))
    }

    /// Writes the reply to PMI-2's `fullinit`, which tells a rank its place in the world.
    fn describe(&self, local: usize, envelope: &Envelope) -> Bytes {
        let me = self.world.local[local];
        let [rank, size, appnum] = [me.rank, self.world.size, me.appnum].map(|n| n.to_string());
        let mut fields: Vec<(&str, &[u8])> = vec![
            ("pmi-version", b"2"),
            ("pmi-subversion", b"0"),
            ("rank", rank.as_bytes()),
            ("size", size.as_bytes()),
            ("appnum", appnum.as_bytes()),
            // Slurm's client fails on Hydra's spelling, which is 0.
            ("debugged", b"FALSE"),
            ("pmiverbose", b"FALSE"),
        ];
        fields
            .extend(self.world.spawned_by.as_ref().map(|name| ("spawner-jobid", name.as_bytes())));
        envelope.ok(&fields)
    }

    fn put_node_attribute(
        &mut self,
        key: Bytes,
        value: Bytes,
        out: &mut Vec<Effect>,
    ) -> Result<(), ProtocolError> {
        let cost = |value: &Bytes| size_of::<(Bytes, Bytes)>() + key.len() + value.len();
        let replaced = self.node_attributes.get(&key).map_or(0, cost);
        let total = self.node_attribute_bytes - replaced + cost(&value);
        within("the PMI attributes of one node", total, MAX_NODE_ATTRIBUTE_BYTES)?;
        self.node_attribute_bytes = total;
        self.wake(&Wait::NodeAttribute(key.clone()), |envelope| envelope.value(Some(&value)), out);
        self.node_attributes.insert(key, value);
        Ok(())
    }
}
