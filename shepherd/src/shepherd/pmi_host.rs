//! Joins the ranks' PMI sockets to one server for each world, and turns what the servers find into
//! events for the rank set.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use bytes::Bytes;
use mpictl_common::ids::ProcessId;
use mpictl_common::verdict;
use mpictl_pmi::{Answer, Effect, Request, Server, Ticket, World};
use mpictl_proto::v1 as pb;
use nix::sys::epoll::EpollFlags;

use crate::hints::Topology;
use crate::rank_set::{Event, RankEvent};
use crate::shepherd::polled_socket::PolledSocket;
use crate::shepherd::poller::{PollToken, Poller};

const READ_BYTES: usize = 16 << 10;
/// The most reads of a dead rank's socket. It is enough to empty one, and ends the reading if a
/// rank's child keeps writing.
const DRAIN_READS: usize = 64;

struct WorldServer {
    server: Server,
    /// The slot of the world's first local rank. Its other ranks follow in order.
    first_slot: usize,
}

struct RankSocket {
    world: u32,
    connection: Option<PolledSocket>,
}

/// Serves PMI-1 and PMI-2 to all local ranks.
pub struct PmiHost {
    poller: Rc<Poller>,
    worlds: BTreeMap<u32, WorldServer>,
    /// Each rank's socket, by slot.
    sockets: Vec<RankSocket>,
    buffer: Vec<u8>,
    /// The dead ranks of each world, which may not have been added yet.
    dead: BTreeMap<u32, BTreeSet<u32>>,
    pub topology: Topology,
    /// Events for the rank set, which the caller takes.
    pub events: Vec<Event>,
    /// Requests for the coordinator, each with its slot. The caller takes and answers them.
    pub requests: Vec<(usize, Ticket, Request)>,
}

impl PmiHost {
    pub fn new(poller: &Rc<Poller>) -> Self {
        Self {
            poller: Rc::clone(poller),
            worlds: BTreeMap::new(),
            sockets: Vec::new(),
            buffer: vec![0; READ_BYTES],
            dead: BTreeMap::new(),
            topology: Topology::default(),
            events: Vec::new(),
            requests: Vec::new(),
        }
    }

    /// Adds a server for a world, whose local ranks take the next slots.
    pub fn add_world(&mut self, number: u32, world: World, preput: &[pb::Variable]) {
        let first_slot = self.sockets.len();
        self.sockets
            .extend(world.local.iter().map(|_| RankSocket { world: number, connection: None }));
        let mut server = Server::new(world);
        preput.iter().for_each(|pair| server.preput(&pair.name, &pair.value));
        self.worlds.insert(number, WorldServer { server, first_slot });
        self.serve_dead_list(number);
    }

    /// Whether there are events or requests for the caller to take.
    pub fn has_news(&self) -> bool {
        !self.events.is_empty() || !self.requests.is_empty()
    }

    /// Adds to the dead that ranks can ask about.
    pub fn list_dead(&mut self, processes: &[ProcessId]) {
        for process in processes {
            self.dead.entry(process.world).or_default().insert(process.rank);
        }
        for same_world in processes.chunk_by(|a, b| a.world == b.world) {
            self.serve_dead_list(same_world[0].world);
        }
    }

    /// Lets a world's ranks ask which of them are dead. Until one is, the key is not found, since MPICH cannot
    /// read an empty value.
    fn serve_dead_list(&mut self, world: u32) {
        if let Some((hosted, dead)) = self.worlds.get_mut(&world).zip(self.dead.get(&world)) {
            hosted.server.list_dead(dead.iter().copied());
        }
    }

    /// Lets barriers end without a local rank.
    pub fn drop_rank(&mut self, slot: usize) -> io::Result<()> {
        let (world, mut effects) = (self.sockets[slot].world, Vec::new());
        if let Some(hosted) = self.worlds.get_mut(&world) {
            hosted.server.drop_rank(slot - hosted.first_slot, &mut effects);
        }
        self.carry_out(world, effects)
    }

    /// Makes a rank's socket, and returns the rank's end of it.
    pub fn connect(&mut self, slot: usize) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.sockets[slot].connection =
            Some(PolledSocket::new(ours, &self.poller, PollToken::Pmi(slot))?);
        Ok(theirs)
    }

    /// Serves a socket that is ready. Nothing is read from a rank until it has read its replies,
    /// which bounds them.
    pub fn serve(&mut self, slot: usize) -> io::Result<()> {
        match &mut self.sockets[slot].connection {
            Some(connection) if !connection.unsent.is_empty() => {
                connection.flush(EpollFlags::empty())
            }
            _ => self.read(slot).map(drop),
        }
    }

    /// Reads what a rank sent before it exited, and closes its socket.
    pub fn drain(&mut self, slot: usize) -> io::Result<()> {
        for _ in 0..DRAIN_READS {
            if !self.read(slot)? {
                break;
            }
        }
        self.sockets[slot].connection = None;
        Ok(())
    }

    /// Ends a world's barrier, with the data that all nodes contributed.
    pub fn release(&mut self, world: u32, data: Bytes) -> io::Result<()> {
        let mut effects = Vec::new();
        if let Some(hosted) = self.worlds.get_mut(&world)
            && let Err(error) = hosted.server.release(data, &mut effects)
        {
            let message = format!("a PMI barrier could not be completed: {error}");
            self.events.push(Event::Failed(verdict::internal(message)));
        }
        self.carry_out(world, effects)
    }

    pub fn answer(&mut self, slot: usize, ticket: Ticket, answer: Answer) -> io::Result<()> {
        let (world, mut effects) = (self.sockets[slot].world, Vec::new());
        if let Some(hosted) = self.worlds.get_mut(&world) {
            hosted.server.answer(ticket, answer, &mut effects);
        }
        self.carry_out(world, effects)
    }

    /// Reads once from a rank, and serves what came. Returns whether there was anything to read.
    fn read(&mut self, slot: usize) -> io::Result<bool> {
        let RankSocket { world, connection } = &mut self.sockets[slot];
        let world = *world;
        let Some(hosted) = self.worlds.get_mut(&world) else { return Ok(false) };
        let Some(data) = connection.as_ref().and_then(|open| open.read(&mut self.buffer)) else {
            *connection = None;
            return Ok(false);
        };
        let (had_data, mut effects) = (!data.is_empty(), Vec::new());
        hosted.server.receive(slot - hosted.first_slot, data, &mut effects);
        self.carry_out(world, effects).map(|()| had_data)
    }

    /// Carries out the effects of one world's server.
    fn carry_out(&mut self, world: u32, effects: Vec<Effect>) -> io::Result<()> {
        let Some(WorldServer { first_slot, server }) = self.worlds.get_mut(&world) else {
            return Ok(());
        };
        let rank = |local, event| Event::Rank(*first_slot + local, event);
        let mut consequences = Vec::new();
        for effect in effects {
            self.events.push(match effect {
                Effect::Reply { local, bytes } => {
                    if let Some(connection) = &mut self.sockets[*first_slot + local].connection {
                        connection.unsent.extend_from_slice(&bytes);
                        connection.flush(EpollFlags::empty())?;
                    }
                    continue;
                }
                Effect::Initialized { local } => rank(local, RankEvent::Initialized),
                Effect::Finalized { local } => rank(local, RankEvent::Finalized),
                Effect::EnteredBarrier { local } => rank(local, RankEvent::EnteredBarrier),
                Effect::Contribute(data) => Event::Contributed { world, data },
                Effect::Abort { local, code } => rank(local, RankEvent::Aborted { code }),
                Effect::Violation { local, error } => {
                    rank(local, RankEvent::Violated(error.to_string()))
                }
                Effect::Request { local, ticket, request } => {
                    self.requests.push((*first_slot + local, ticket, request));
                    continue;
                }
                Effect::TopologyWanted => {
                    let file = self.topology.find();
                    let file = file.as_ref().map(|file| file.as_os_str().as_bytes());
                    server.supply_topology(file, &mut consequences);
                    continue;
                }
            });
        }
        if consequences.is_empty() { Ok(()) } else { self.carry_out(world, consequences) }
    }
}
