//! `mpictl pmix`: the PMIx sidecar, a child of the shepherd that hosts libpmix's server for one
//! share. The shepherd's side is in `shepherd/pmix_proxy/`.
//!
//! It speaks `pmix.proto` on the socket that is its standard input, and exits when that closes. The
//! library's thread turns upcalls into messages (`handler`), and the main thread reads what the
//! shepherd sends.

mod dead_clients;
mod events;
#[allow(unsafe_code)]
mod ffi;
mod handler;
mod locality;
mod names;
mod parts;
mod ports;
pub(crate) mod socket_owner;
mod spawn;
mod worlds;

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::BytesMut;
use mpictl_common::collective;
use mpictl_common::ids::AttemptId;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::{self as pb, from_sidecar, to_sidecar};
use tokio_util::codec::{Decoder, Encoder};

use self::dead_clients::DeadClients;
use self::ffi::{Library, LibraryError};
use self::handler::UpcallHandler;
use self::worlds::WorldRegistry;
pub use self::worlds::{SERVER, namespace, own_host_name};
use crate::frame;

/// The framing of `pmix.proto`.
pub type Codec<M> = frame::Codec<M, { collective::MAX_BYTES + frame::MAX_FRAME_BYTES }>;

#[derive(Debug, thiserror::Error)]
enum SidecarError {
    #[error(transparent)]
    Library(#[from] LibraryError),
    #[error(transparent)]
    Parts(#[from] parts::PartsError),
    #[error("cannot use the PMIx library's port: {0}")]
    Port(io::Error),
    #[error("the PMIx sidecar cannot follow its shepherd: {0}")]
    Link(#[from] io::Error),
}

/// Runs the sidecar until the shepherd closes its socket.
pub fn main() -> ExitCode {
    crate::spawn::set_up_helper_signals();
    // Die with the shepherd. This thread may be waiting for the library, and so miss the closing of
    // the socket.
    let _ = nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL);
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let outcome = socket.map_err(SidecarError::from).and_then(|socket| {
        let shepherd = Arc::new(ShepherdWriter(Mutex::new(socket.try_clone()?)));
        serve(ShepherdReader { socket, unread: BytesMut::new() }, &shepherd)
            .inspect_err(|error| shepherd.send(from_sidecar::Message::Failure(error.to_string())))
    });
    outcome.map_or_else(
        |error| {
            let _ = writeln!(io::stderr(), "mpictl pmix: {error}");
            ExitCode::from(EXIT_LAUNCHER)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn serve(mut reader: ShepherdReader, shepherd: &Arc<ShepherdWriter>) -> Result<(), SidecarError> {
    use to_sidecar::Message::{Answer, Death, Event, Fetch, Release, Setup, World};
    let Some(Setup(setup)) = reader.next()? else { return Ok(()) };
    let id =
        AttemptId::try_from(&setup.id.clone().unwrap_or_default()).map_err(io::Error::other)?;
    let library = Library::load(OsStr::from_bytes(&setup.library))?;
    let codec = parts::PartCodec::new(&setup, library.version_numbers().0);
    let dead_clients = setup.outlives_ranks.then(|| DeadClients::new(id, library));
    let worlds = WorldRegistry { id, setup };
    let handler = Arc::new(UpcallHandler::new(id, codec, dead_clients, Arc::clone(shepherd)));
    let for_library = Arc::clone(&handler);
    library.serve(&worlds.server_settings(), Box::new(move |upcall| for_library.handle(upcall)))?;
    if worlds.setup.outlives_ranks {
        library.watch_connections();
    }
    let port = ffi::port_guard::port().map_err(SidecarError::Port)?;
    ffi::port_guard::check_accepts(port).map_err(SidecarError::Port)?;
    while let Some(message) = reader.next()? {
        match message {
            Setup(_) => {}
            World(world) => {
                worlds.register(&library, &world)?;
                shepherd.send(from_sidecar::Message::Ready(port.into()));
            }
            Release(release) => handler.release(release)?,
            Answer(answer) => handler.answer(answer)?,
            Fetch(process) => library.fetch(worlds::proc(id, process.into()))?,
            Death(death) => {
                library.raise(&events::of_death(id, worlds.setup.share, &death))?;
                if let Some(clients) = &handler.dead_clients {
                    clients.died(death.process.into());
                }
            }
            Event(event) => library.raise(&events::from_message(id, event))?,
        }
    }
    Ok(())
}

/// Reads the shepherd's messages, and blocks until one comes.
struct ShepherdReader {
    socket: UnixStream,
    unread: BytesMut,
}

impl ShepherdReader {
    fn next(&mut self) -> io::Result<Option<to_sidecar::Message>> {
        let mut buffer = [0; 16 << 10];
        loop {
            if let Some(message) = Codec::<pb::ToSidecar>::default().decode(&mut self.unread)? {
                return Ok(message.message);
            }
            match self.socket.read(&mut buffer)? {
                0 => return Ok(None),
                count => self.unread.extend_from_slice(&buffer[..count]),
            }
        }
    }
}

/// Sends messages to the shepherd from any thread. The shepherd always reads, so even the library's
/// thread may wait for it.
struct ShepherdWriter(Mutex<UnixStream>);

impl ShepherdWriter {
    fn send(&self, message: from_sidecar::Message) {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (message, mut bytes) = (pb::FromSidecar { message: Some(message) }, BytesMut::new());
        let encoded = Codec::<_>::default().encode(message, &mut bytes);
        if let Err(error) = encoded.and_then(|()| socket.write_all(&bytes)) {
            // Both ends then find the link closed, and the shepherd quotes this.
            let _ = writeln!(io::stderr(), "{error}");
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }
}
