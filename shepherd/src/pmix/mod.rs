//! The shepherd's side of PMIx. Every rank is offered a loopback port, which costs one socket. The
//! first connection of the job's user starts the sidecar (`crate::sidecar`), and connections are then
//! relayed to the library in it.
//!
//! ```text
//! no sidecar --a rank connects--> starting --every world is registered--> relaying
//!     starting or relaying --the share's ranks are gone--> no sidecar
//!     any of these --an error, or the sidecar's death--> failed
//! ```
//!
//! Call [`PmixHost::notice`] for each of its tokens, and then [`PmixHost::serve`].

mod contact;
mod library;
mod relay;
mod scratch;
mod sidecar;

use std::collections::BTreeSet;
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
use mpictl_proto::v1::from_sidecar::Message as Said;
use mpictl_proto::v1::to_sidecar::Message as Told;
use socket2::{Domain, Socket, Type};

pub use self::contact::Contact;
use self::library::Library;
use self::relay::Relays;
pub use self::scratch::memory_twin;
use self::scratch::{Made, Scratch};
use self::sidecar::Sidecar;
use super::poller::{Poller, READ, Token};
use super::process::now;
use crate::sidecar::owner;
use crate::spawn::Ending;

/// A sidecar that takes longer to register a world fails the job.
const PATIENCE: Duration = Duration::from_secs(120);
/// How many connections are accepted between two looks at everything else.
const ACCEPT_BATCH: usize = 64;

struct Running {
    sidecar: Sidecar,
    relays: Relays,
    library_port: u16,
    /// How many of the worlds the library knows. It would turn away a rank of any other.
    registered: usize,
    give_up_at: Duration,
    _files: Made,
}

pub struct PmixHost {
    poller: Rc<Poller>,
    /// Absent where there is no loopback interface, which must not stop jobs that need none.
    port: Option<TcpListener>,
    setup: pb::SidecarSetup,
    scratch: Scratch,
    worlds: Vec<pb::SpawnedWorld>,
    /// Local processes whose posted data another share is waiting for.
    wanted: BTreeSet<ProcessId>,
    running: Option<Running>,
    /// Admitted, and not yet relayed. The limit on open files bounds them.
    waiting: Vec<TcpStream>,
    ready: Vec<Token>,
    failed: bool,
    /// For the caller to take. Everything that goes wrong here is a `Failure` among these.
    pub said: Vec<Said>,
}

impl PmixHost {
    pub fn new(
        poller: &Rc<Poller>,
        id: AttemptId,
        setup: &pb::Setup,
        assign: &pb::Assign,
        job_dir: &Path,
    ) -> Self {
        let scratch = Scratch { job_dir: job_dir.into() };
        let apps = assign.spec.iter().flat_map(|spec| spec.apps.iter().cloned()).collect();
        Self {
            poller: Rc::clone(poller),
            port: listen(poller).ok(),
            setup: pb::SidecarSetup {
                id: Some(id.into()),
                share: assign.share,
                node: setup.node.clone(),
                directory: Bytes::copy_from_slice(scratch.directory().as_os_str().as_bytes()),
                universe_size: assign.spec.as_ref().and_then(|spec| spec.universe_size),
                ..Default::default()
            },
            scratch,
            worlds: vec![pb::SpawnedWorld {
                plan: assign.plan.clone(),
                apps,
                ..Default::default()
            }],
            wanted: BTreeSet::new(),
            running: None,
            waiting: Vec::new(),
            ready: Vec::new(),
            failed: false,
            said: Vec::new(),
        }
    }

    pub fn contact(&self, id: AttemptId) -> Option<Contact> {
        let port = self.port.as_ref()?.local_addr().ok()?.port();
        Some(Contact {
            id,
            share: self.setup.share,
            port,
            shared_memory: self.scratch.shared_memory(),
        })
    }

    pub fn add_world(&mut self, world: &pb::SpawnedWorld) {
        self.worlds.push(world.clone());
        self.running.iter_mut().for_each(|running| running.give_up_at = now() + PATIENCE);
        self.tell(Told::World(world.clone()));
    }

    /// Leads to a `Fetched`, once the process has posted its data or the share's ranks are gone.
    pub fn fetch(&mut self, process: ProcessId) {
        if self.wanted.insert(process) {
            self.tell(Told::Fetch(process.into()));
        }
    }

    /// With no sidecar, nobody is waiting to hear it.
    pub fn tell(&mut self, message: Told) {
        if let Some(Err(error)) = self.running.as_mut().map(|running| running.sidecar.tell(message))
        {
            self.fail(format!("cannot write to the PMIx server: {error}"));
        }
    }

    pub fn notice(&mut self, token: Token) {
        self.ready.push(token);
    }

    /// For each child that is not a rank.
    pub fn reaped(&mut self, pid: u32, ending: Ending) {
        self.running.iter_mut().for_each(|running| running.sidecar.reaped(pid, ending));
    }

    /// When `serve` is next needed if nothing else happens.
    pub fn deadline(&self) -> Option<Duration> {
        let behind = self.running.as_ref().filter(|running| running.registered < self.worlds.len());
        behind.map(|running| running.give_up_at)
    }

    /// The sidecar is heard last. It speaks before the library answers a rank, so whatever a rank
    /// did before its exit is in `said` by the end of the call that let it go on.
    pub fn serve(&mut self, live_ranks: impl Iterator<Item = u32>) {
        if let Err(cause) = self.try_serve(live_ranks) {
            self.fail(cause);
        }
    }

    /// No rank is left. A later world gets a new sidecar.
    pub fn stop(&mut self) {
        self.running = None;
        self.waiting.clear();
        let nothing = |process: ProcessId| {
            Said::Fetched(pb::Fetched { process: Some(process.into()), data: None })
        };
        self.said.extend(mem::take(&mut self.wanted).into_iter().map(nothing));
    }

    fn try_serve(&mut self, live_ranks: impl Iterator<Item = u32>) -> Result<(), String> {
        let relaying = |error: io::Error| format!("cannot take a rank's PMIx connection: {error}");
        for token in mem::take(&mut self.ready) {
            match (token, &mut self.running) {
                (Token::PmixPort, _) => self.admit().map_err(relaying)?,
                (Token::Relay(number), Some(running)) => {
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
        let mut said = Vec::new();
        let alive = running
            .sidecar
            .hear(&mut said)
            .map_err(|error| format!("cannot follow the PMIx server: {error}"))?;
        for message in said {
            match message {
                Said::Failure(cause) => return Err(cause),
                Said::Ready(port) => {
                    (running.library_port, running.registered) =
                        (port as u16, running.registered + 1)
                }
                Said::Fetched(ref fetched) => {
                    self.wanted.remove(&fetched.process.into());
                    self.said.push(message);
                }
                message => self.said.push(message),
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
            Err(format!("the PMIx server did not answer within {} s", PATIENCE.as_secs()))
        } else {
            Ok(())
        }
    }

    fn admit(&mut self) -> io::Result<()> {
        for accepted in self.port.iter().flat_map(TcpListener::incoming).take(ACCEPT_BATCH) {
            match accepted {
                Ok(stream) if owner::is_us(&stream)? => self.waiting.push(stream),
                Ok(_stranger) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn start(&mut self, ranks: &[u32]) -> io::Result<()> {
        let (files, relays, library) =
            (self.scratch.make()?, Relays::new(&self.poller), Library::of_job(ranks));
        let mut sidecar = Sidecar::start(&library, &self.poller)?;
        self.setup.library = Bytes::copy_from_slice(library.name.as_bytes());
        sidecar.tell(Told::Setup(self.setup.clone()))?;
        self.setup.predecessors += 1;
        let worlds = self.worlds.iter().cloned().map(Told::World);
        let fetches = self.wanted.iter().map(|process| Told::Fetch((*process).into()));
        worlds.chain(fetches).try_for_each(|message| sidecar.tell(message))?;
        let give_up_at = now() + PATIENCE;
        self.running = Some(Running {
            sidecar,
            relays,
            library_port: 0,
            registered: 0,
            give_up_at,
            _files: files,
        });
        Ok(())
    }

    /// Ranks are left waiting on the port until they are stopped: turned away, those of Open MPI 5
    /// would each go on as a world of one.
    fn fail(&mut self, cause: String) {
        self.port.iter().for_each(|port| self.poller.remove(port));
        self.failed = true;
        self.running = None;
        self.said.push(Said::Failure(cause));
    }
}

fn listen(poller: &Poller) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    // The kernel cuts this to its own limit. All of a node's ranks may connect at once.
    socket.listen(i32::MAX)?;
    poller.add(&socket, Token::PmixPort, READ)?;
    Ok(socket.into())
}
