//! The shepherd's side of PMIx. Every rank is offered a loopback port, which costs one socket. The
//! first connection of the job's user starts the sidecar (`crate::sidecar`), and connections are
//! then relayed to the library in it.
//!
//! ```text
//! no sidecar --a rank connects--> starting --every world is registered--> relaying
//!     starting or relaying --the share's ranks are gone--> no sidecar
//!     any of these --an error, or the sidecar's death--> failed
//! ```
//!
//! Call [`PmixProxy::mark_ready`] for each of its tokens, and then [`PmixProxy::serve`].

mod library_choice;
mod relay;
mod scratch;
mod sidecar_process;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::mem;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::from_sidecar::Message as FromSidecar;
use mpictl_proto::v1::to_sidecar::Message as ToSidecar;
use socket2::{Domain, Socket, Type};

use self::library_choice::LibraryChoice;
use self::relay::Relays;
use self::scratch::Scratch;
use self::sidecar_process::SidecarProcess;
pub use self::variables::PmixVariables;
use crate::shepherd::own_process::now;
use crate::shepherd::poller::{PollToken, Poller, READ};
use crate::sidecar::{own_host_name, socket_owner};
use crate::spawn::Ending;

/// How long the sidecar may take to register a world before the job fails.
const REGISTER_TIMEOUT: Duration = Duration::from_secs(120);
/// How many connections are accepted before the loop attends to everything else.
const ACCEPT_BATCH: usize = 64;

struct RunningSidecar {
    sidecar: SidecarProcess,
    relays: Relays,
    library_port: u16,
    /// How many of the worlds the library knows. It would turn away a rank of any other.
    registered: usize,
    give_up_at: Duration,
}

/// Stands between the ranks and the sidecar, and starts the sidecar when it is first needed.
pub struct PmixProxy {
    poller: Rc<Poller>,
    /// The port that ranks connect to. It is `None` where there is no loopback interface, which
    /// must not stop jobs that need none.
    port: Option<TcpListener>,
    setup: pb::SidecarSetup,
    worlds: Vec<pb::SpawnedWorld>,
    /// Local processes whose posted data another share is waiting for.
    wanted: BTreeSet<ProcessId>,
    /// The attempt's deaths, of which a sidecar that starts later must be told too.
    deaths: BTreeMap<ProcessId, pb::Death>,
    running: Option<RunningSidecar>,
    scratch: Scratch,
    /// Connections that are accepted and not yet relayed. The limit on open files bounds them.
    waiting: Vec<TcpStream>,
    ready: Vec<PollToken>,
    failed: bool,
    /// The sidecar's messages, which the caller takes. Everything that goes wrong here is a
    /// `Failure` among them.
    pub messages: Vec<FromSidecar>,
}

impl PmixProxy {
    pub fn new(poller: &Rc<Poller>, id: AttemptId, setup: &pb::Setup, assign: &pb::Assign) -> Self {
        let apps = assign.spec.iter().flat_map(|spec| spec.apps.iter().cloned()).collect();
        Self {
            poller: Rc::clone(poller),
            port: listen(poller).ok(),
            setup: pb::SidecarSetup {
                id: Some(id.into()),
                share: assign.share,
                node: setup.node.clone(),
                universe_size: assign.spec.as_ref().and_then(|spec| spec.universe_size),
                outlives_ranks: assign.spec.iter().any(|spec| spec.min_ranks.is_some()),
                ..Default::default()
            },
            scratch: Scratch::default(),
            worlds: vec![pb::SpawnedWorld {
                plan: assign.plan.clone(),
                apps,
                devices: Some(pb::WorldDevices {
                    ranks: setup.devices.clone(),
                    ..Default::default()
                }),
                ..Default::default()
            }],
            wanted: BTreeSet::new(),
            deaths: BTreeMap::new(),
            running: None,
            waiting: Vec::new(),
            ready: Vec::new(),
            failed: false,
            messages: Vec::new(),
        }
    }

    /// Chooses the share's directory, and returns what ranks need in their environment to find it and the
    /// port. Call it once, as the job's user.
    pub fn offer(&mut self, id: AttemptId, job_dir: &Path) -> Option<PmixVariables> {
        self.scratch = Scratch::choose(job_dir);
        self.setup.directory = Bytes::copy_from_slice(self.scratch.path.as_os_str().as_bytes());
        let port = self.port.as_ref()?.local_addr().ok()?.port();
        Some(PmixVariables {
            id,
            share: self.setup.share,
            host: own_host_name(&self.setup),
            port,
            shared_memory: self.scratch.path.clone(),
        })
    }

    pub fn add_world(&mut self, world: &pb::SpawnedWorld) {
        self.worlds.push(world.clone());
        if let Some(running) = &mut self.running {
            running.give_up_at = now() + REGISTER_TIMEOUT;
        }
        self.send(ToSidecar::World(world.clone()));
    }

    /// Asks for a local process's posted data. A `Fetched` follows once the process has posted it,
    /// or is dead, or the share's ranks are gone.
    pub fn fetch(&mut self, process: ProcessId) {
        if self.deaths.contains_key(&process) {
            self.messages.push(nothing_from(process));
        } else if self.wanted.insert(process) {
            self.send(ToSidecar::Fetch(process.into()));
        }
    }

    /// Has the ranks told of these deaths, now or when they connect.
    pub fn add_deaths(&mut self, deaths: Vec<pb::Death>) {
        for death in deaths {
            let process = ProcessId::from(death.process);
            self.messages.extend(self.wanted.take(&process).map(nothing_from));
            self.send(ToSidecar::Death(death.clone()));
            self.deaths.insert(process, death);
        }
    }

    /// Sends the sidecar a message. With no sidecar it is dropped, since nobody is waiting for it.
    pub fn send(&mut self, message: ToSidecar) {
        if let Some(running) = &mut self.running
            && let Err(error) = running.sidecar.send(message)
        {
            self.fail(format!("cannot write to the PMIx server: {error}"));
        }
    }

    /// Notes a descriptor for the next `serve`.
    pub fn mark_ready(&mut self, token: PollToken) {
        self.ready.push(token);
    }

    /// Notes the sidecar's death if this is its pid. Call it for each child that is not a rank.
    pub fn reaped(&mut self, pid: u32, ending: Ending) {
        if let Some(running) = &mut self.running {
            running.sidecar.reaped(pid, ending);
        }
    }

    /// Returns when `serve` is next needed if nothing else happens.
    pub fn deadline(&self) -> Option<Duration> {
        let behind = self.running.as_ref().filter(|running| running.registered < self.worlds.len());
        behind.map(|running| running.give_up_at)
    }

    /// Accepts and relays connections, starts the sidecar if need be, and reads its messages.
    ///
    /// The sidecar is read last. It writes before the library answers a rank. So whatever a rank
    /// did before its exit is in `messages` by the end of the call that let the rank go on.
    pub fn serve(&mut self, live_ranks: impl Iterator<Item = u32>) {
        if let Err(cause) = self.try_serve(live_ranks) {
            self.fail(cause);
        }
    }

    /// Ends the sidecar when no rank is left, and answers open fetches with nothing. A later world
    /// gets a new sidecar.
    pub fn stop(&mut self) {
        self.running = None;
        self.scratch.empty();
        self.waiting.clear();
        self.messages.extend(mem::take(&mut self.wanted).into_iter().map(nothing_from));
    }

    fn try_serve(&mut self, live_ranks: impl Iterator<Item = u32>) -> Result<(), String> {
        let relaying = |error: io::Error| format!("cannot take a rank's PMIx connection: {error}");
        for token in mem::take(&mut self.ready) {
            match (token, &mut self.running) {
                (PollToken::PmixPort, _) => self.accept_ranks().map_err(relaying)?,
                (PollToken::Relay(number), Some(running)) => {
                    running.relays.pump(number).map_err(relaying)?
                }
                _ => {}
            }
        }
        if self.running.is_none() && !self.failed && !self.waiting.is_empty() {
            let ranks: Vec<u32> = live_ranks.collect();
            if ranks.is_empty() {
                self.waiting.clear();
                return Ok(());
            }
            self.start(&ranks).map_err(|error| format!("cannot start the PMIx server: {error}"))?;
        }
        let Some(running) = &mut self.running else { return Ok(()) };
        let mut messages = Vec::new();
        let alive = running
            .sidecar
            .receive(&mut messages)
            .map_err(|error| format!("cannot follow the PMIx server: {error}"))?;
        for message in messages {
            match message {
                FromSidecar::Failure(cause) => return Err(cause),
                FromSidecar::Ready(port) => {
                    (running.library_port, running.registered) =
                        (port as u16, running.registered + 1)
                }
                FromSidecar::Fetched(ref fetched) => {
                    self.wanted.remove(&fetched.process.into());
                    self.messages.push(message);
                }
                message => self.messages.push(message),
            }
        }
        if !alive {
            return Err(running.sidecar.cause_of_death());
        }
        if running.registered == self.worlds.len() {
            let port = running.library_port;
            self.waiting
                .drain(..)
                .try_for_each(|rank| running.relays.add(rank, port))
                .map_err(relaying)
        } else if running.give_up_at <= now() {
            Err(format!("the PMIx server did not answer within {} s", REGISTER_TIMEOUT.as_secs()))
        } else {
            Ok(())
        }
    }

    /// Accepts the connections of the job's user, and closes any others.
    fn accept_ranks(&mut self) -> io::Result<()> {
        for accepted in self.port.iter().flat_map(TcpListener::incoming).take(ACCEPT_BATCH) {
            match accepted {
                Ok(stream) if socket_owner::peer_is_our_user(&stream)? => self.waiting.push(stream),
                Ok(_other_user) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn start(&mut self, ranks: &[u32]) -> io::Result<()> {
        self.scratch.make()?;
        let (relays, library) = (Relays::new(&self.poller), LibraryChoice::of_job(ranks));
        let mut sidecar = SidecarProcess::start(&library, &self.poller)?;
        self.setup.library = Bytes::copy_from_slice(library.name.as_bytes());
        sidecar.send(ToSidecar::Setup(self.setup.clone()))?;
        self.setup.predecessors += 1;
        let worlds = self.worlds.iter().cloned().map(ToSidecar::World);
        let fetches = self.wanted.iter().map(|process| ToSidecar::Fetch((*process).into()));
        let deaths = self.deaths.values().cloned().map(ToSidecar::Death);
        worlds.chain(fetches).chain(deaths).try_for_each(|message| sidecar.send(message))?;
        let give_up_at = now() + REGISTER_TIMEOUT;
        self.running =
            Some(RunningSidecar { sidecar, relays, library_port: 0, registered: 0, give_up_at });
        Ok(())
    }

    /// Gives up on PMIx, and reports the cause. Ranks are left waiting on the port until they are
    /// stopped. If they were turned away, those of Open MPI 5 would each go on as a world of one.
    fn fail(&mut self, cause: String) {
        if let Some(port) = &self.port {
            self.poller.remove(port);
        }
        self.failed = true;
        self.running = None;
        self.messages.push(FromSidecar::Failure(cause));
    }
}

/// Makes the answer to a fetch from a process that will never post anything.
fn nothing_from(process: ProcessId) -> FromSidecar {
    FromSidecar::Fetched(pb::Fetched { process: Some(process.into()), data: None })
}

fn listen(poller: &Poller) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    // The kernel cuts this to its own limit. All of a node's ranks may connect at once.
    socket.listen(i32::MAX)?;
    poller.add(&socket, PollToken::PmixPort, READ)?;
    Ok(socket.into())
}
