//! Handles the library's upcalls. Each becomes a message to the shepherd, and its reply is kept
//! here until the answer comes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_proto::v1::from_sidecar::Message as FromSidecar;
use mpictl_proto::v1::{self as pb, CollectiveKind, answer, request};
use prost::Message;

use super::dead_clients::DeadClients;
use super::ffi::{
    DataFn, DoneFn, FoundFn, Info, InfosFn, Proc, Reply, SpawnedFn, Status, Upcall, Value,
    port_guard,
};
use super::parts::{Joined, PartCodec, PartsError};
use super::{ShepherdWriter, events, names, ports, spawn, worlds};

/// The largest request, or posted data of one rank. Each crosses the control link as one message.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// The largest event that is carried to other nodes.
const MAX_EVENT_BYTES: usize = 64 << 10;
const ENDPOINTS: &str = "pmix.grp.endpt";
const OTHER_JOB: &str = "a rank called MPI_Comm_connect with another job's port, and Open MPI can connect only within \
                         one; start both programs as one job, with `run --programs` or MPI_Comm_spawn";

/// The reply that is owed when a collective completes.
enum PendingCollective {
    Fence(Reply<DataFn>),
    Barrier(Reply<DoneFn>),
    Construct(Vec<Proc>, Reply<InfosFn>),
    Destruct(Reply<InfosFn>),
}

/// The reply that is owed when the shepherd answers a request.
enum PendingRequest {
    Fetch(Reply<DataFn>),
    /// A fetch for a world that the library does not know yet. Any answer follows the world's
    /// registration.
    World(Reply<DataFn>),
    /// A publish or unpublish, with the status to give if it is refused.
    Change(Status, Reply<DoneFn>),
    Log(Status, Reply<DoneFn>),
    Lookup(Reply<FoundFn>),
    Spawn(Reply<SpawnedFn>),
}

#[derive(Default)]
struct Pending {
    /// The collectives of each encoded id, oldest first.
    collectives: BTreeMap<Vec<u8>, VecDeque<PendingCollective>>,
    requests: BTreeMap<u64, PendingRequest>,
    last_number: u64,
}

/// Matches the library's upcalls with the shepherd's answers. Both threads use it.
pub struct UpcallHandler {
    id: AttemptId,
    parts: PartCodec,
    /// There is none unless the job goes on without ranks that die.
    pub dead_clients: Option<DeadClients>,
    shepherd: Arc<ShepherdWriter>,
    pending: Mutex<Pending>,
}

impl UpcallHandler {
    pub fn new(
        id: AttemptId,
        parts: PartCodec,
        dead_clients: Option<DeadClients>,
        shepherd: Arc<ShepherdWriter>,
    ) -> Self {
        Self { id, parts, dead_clients, shepherd, pending: Mutex::default() }
    }

    /// Passes an upcall on to the shepherd. It runs on the library's thread.
    pub fn handle(&self, upcall: Upcall) -> Result<(), Status> {
        use CollectiveKind::{PmixConnect, PmixDisconnect, PmixFence, PmixGroup};
        let process = |proc| worlds::process(self.id, &proc);
        let series = |kind: CollectiveKind, procs: &[Proc]| {
            let participants = worlds::participants(self.id, procs)?;
            Ok(pb::CollectiveId { kind: kind.into(), participants, ..Default::default() })
        };
        let message = match upcall {
            Upcall::Connected(_) if !port_guard::has_admitted_a_client() => FromSidecar::Failure(
                "this PMIx library's port cannot be closed to other users; choose another with MPICTL_PMIX_LIBRARY".into(),
            ),
            Upcall::Connected(proc) => {
                self.set_connected(process(proc)?, true);
                FromSidecar::Connected(process(proc)?.into())
            }
            Upcall::Disconnected(proc) => {
                self.set_connected(process(proc)?, false);
                return Ok(());
            }
            Upcall::Raised(_) if self.dead_clients.is_none() => return Ok(()),
            Upcall::Raised(event) => match events::to_message(self.id, *event) {
                Some(event) if event.encoded_len() <= MAX_EVENT_BYTES => FromSidecar::Event(event),
                Some(_) => return Err(Status::BAD_PARAMETER),
                None => return Ok(()),
            },
            Upcall::Finalized(proc) => FromSidecar::Finalized(process(proc)?.into()),
            Upcall::Aborted(proc, code) => {
                FromSidecar::Aborted(pb::PmixAbort { process: Some(process(proc)?.into()), code })
            }
            // The library holds a lock during this upcall that the reply takes too, so even a
            // refusal goes round by the shepherd.
            Upcall::Log(proc, infos, reply) => {
                let text = log_text(&infos);
                let status = if text.is_some() { Status::OK } else { Status::UNSUPPORTED };
                let number = self.add_pending(0, PendingRequest::Log(status, reply))?;
                let process = process(proc).ok().map(Into::into);
                FromSidecar::Log(pb::PmixLog { number, process, text: text.unwrap_or_default() })
            }
            Upcall::Fence(procs, data, reply) => {
                self.contribute(series(PmixFence, &procs)?, data, PendingCollective::Fence(reply))
            }
            Upcall::Connect(procs, reply) => {
                self.contribute(series(PmixConnect, &procs)?, Bytes::new(), PendingCollective::Barrier(reply))
            }
            Upcall::Disconnect(procs, reply) => self.contribute(
                series(PmixDisconnect, &procs)?,
                Bytes::new(),
                PendingCollective::Barrier(reply),
            ),
            // PMIx 5.0 makes this upcall twice with one context, and hangs if both are answered.
            Upcall::Group { construct: false, directives, .. }
                if is_set(&directives, "pmix.grp.lcl") =>
            {
                return Err(Status::DONE);
            }
            Upcall::Group { name, construct, members, directives, reply } => {
                let id = pb::CollectiveId { tag: name, ..series(PmixGroup, &members)? };
                let data = directives.into_iter().find_map(|(key, value)| match value {
                    Value::Blob(data) if key == ENDPOINTS => Some(data),
                    _ => None,
                });
                let collective = if construct {
                    PendingCollective::Construct(members, reply)
                } else {
                    PendingCollective::Destruct(reply)
                };
                self.contribute(id, data.unwrap_or_default(), collective)
            }
            Upcall::Fetch(proc, reply) if proc.rank == Proc::WILDCARD => {
                let first = ProcessId { rank: 0, ..process(proc)? };
                self.ask(request::Kind::Fetch(first.into()), PendingRequest::World(reply))?
            }
            Upcall::Fetch(proc, reply) => {
                self.ask(request::Kind::Fetch(process(proc)?.into()), PendingRequest::Fetch(reply))?
            }
            // An error would reach only the root of the call, and the other ranks would go on waiting.
            Upcall::Publish(_, infos, _)
                if infos.iter().any(|(key, _)| ports::leads_to_another_job(self.id, key)) =>
            {
                FromSidecar::Failure(OTHER_JOB.into())
            }
            Upcall::Publish(proc, infos, reply) => {
                let names = names::publish(process(proc)?, &infos)?;
                self.ask(
                    request::Kind::Publish(names),
                    PendingRequest::Change(Status::DUPLICATE_KEY, reply),
                )?
            }
            Upcall::Lookup(keys, directives, reply) => {
                let wait = is_set(&directives, "pmix.wait");
                self.ask(request::Kind::Lookup(pb::Lookup { keys, wait }), PendingRequest::Lookup(reply))?
            }
            Upcall::Unpublish(keys, _) if keys.is_empty() => return Err(Status::UNSUPPORTED),
            Upcall::Unpublish(keys, reply) => {
                let names =
                    keys.into_iter().map(|key| pb::Name { key, ..Default::default() }).collect();
                self.ask(
                    request::Kind::Unpublish(pb::Names { names }),
                    PendingRequest::Change(Status::NOT_FOUND, reply),
                )?
            }
            Upcall::Spawn(parent, hints, apps, reply) => {
                let commands = apps.into_iter().map(|app| spawn::command(app, &hints)).collect();
                let spawn =
                    pb::PmixSpawn { number: 0, parent: Some(process(parent)?.into()), commands };
                let number = self.add_pending(spawn.encoded_len(), PendingRequest::Spawn(reply))?;
                FromSidecar::Spawn(pb::PmixSpawn { number, ..spawn })
            }
            Upcall::Posted(proc, Some(data)) if data.len() > MAX_MESSAGE_BYTES => {
                FromSidecar::Failure(format!(
                    "rank {} posted more than the {} MiB that can be fetched through PMIx",
                    process(proc)?,
                    MAX_MESSAGE_BYTES >> 20
                ))
            }
            Upcall::Posted(proc, data) => FromSidecar::Fetched(pb::Fetched {
                process: Some(process(proc)?.into()),
                data: data.map(|data| self.parts.wrap(data, false)),
            }),
        };
        self.shepherd.send(message);
        Ok(())
    }

    /// Completes the oldest collective of this id.
    pub fn release(&self, release: pb::Collective) -> Result<(), PartsError> {
        let Joined { data, context_id } = self.parts.join(release.data)?;
        match self.take_oldest(&release.id.unwrap_or_default()) {
            Some(PendingCollective::Fence(reply)) => reply.send(Status::OK, data),
            Some(PendingCollective::Barrier(reply)) => reply.send(Status::OK),
            Some(PendingCollective::Construct(members, reply)) => {
                let mut infos = vec![
                    ("pmix.grp.ctxid".into(), Value::Size(context_id as usize)),
                    ("pmix.grp.mbrs".into(), Value::Procs(members)),
                ];
                infos.extend(
                    (!data.is_empty()).then(|| (ENDPOINTS.into(), Value::Blob(data.into()))),
                );
                reply.send(Status::OK, &infos);
            }
            Some(PendingCollective::Destruct(reply)) => reply.send(Status::OK, &[]),
            None => {}
        }
        Ok(())
    }

    /// Gives the library the answer to one of its requests.
    pub fn answer(&self, answer: pb::Answer) -> Result<(), PartsError> {
        use answer::Result::{Fetched, Found, SpawnedWorld};
        let Some(request) = self.pending().requests.remove(&answer.number) else { return Ok(()) };
        match (request, answer.result) {
            (PendingRequest::Fetch(reply), Some(Fetched(data))) => {
                reply.send(Status::OK, self.parts.join(data)?.data)
            }
            (PendingRequest::World(reply), Some(Fetched(_))) => reply.send(Status::OK, Vec::new()),
            (PendingRequest::Fetch(reply) | PendingRequest::World(reply), _) => {
                reply.send(Status::NOT_FOUND, Vec::new())
            }
            (PendingRequest::Log(status, reply), _) => reply.send(status),
            (PendingRequest::Change(_, reply), None) => reply.send(Status::OK),
            (PendingRequest::Change(refusal, reply), Some(_)) => reply.send(refusal),
            (PendingRequest::Lookup(reply), Some(Found(found))) if !found.names.is_empty() => {
                let found: Vec<_> =
                    found.names.into_iter().map(|name| names::found(self.id, name)).collect();
                reply.send(Status::OK, &found);
            }
            (PendingRequest::Lookup(reply), _) => reply.send(Status::NOT_FOUND, &[]),
            (PendingRequest::Spawn(reply), Some(SpawnedWorld(world))) => {
                reply.send(Status::OK, &worlds::namespace(self.id, world))
            }
            (PendingRequest::Spawn(reply), _) => reply.send(Status::FAILED_TO_LAUNCH, ""),
        }
        Ok(())
    }

    fn set_connected(&self, process: ProcessId, is_connected: bool) {
        if let Some(clients) = &self.dead_clients {
            clients.set_connected(process, is_connected);
        }
    }

    fn contribute(
        &self,
        id: pb::CollectiveId,
        data: Bytes,
        collective: PendingCollective,
    ) -> FromSidecar {
        let data = self.parts.wrap(data, matches!(collective, PendingCollective::Construct(..)));
        self.pending().collectives.entry(id.encode_to_vec()).or_default().push_back(collective);
        FromSidecar::Contribution(pb::Collective { id: Some(id), data })
    }

    fn take_oldest(&self, id: &pb::CollectiveId) -> Option<PendingCollective> {
        let (key, mut pending) = (id.encode_to_vec(), self.pending());
        let mut queue = pending.collectives.remove(&key)?;
        let oldest = queue.pop_front();
        pending.collectives.extend((!queue.is_empty()).then_some((key, queue)));
        oldest
    }

    fn ask(&self, kind: request::Kind, request: PendingRequest) -> Result<FromSidecar, Status> {
        let number = self.add_pending(kind.encoded_len(), request)?;
        Ok(FromSidecar::Request(pb::Request { number, settled_below: 0, kind: Some(kind) }))
    }

    /// Keeps a request's reply, and returns the number that the answer will carry.
    fn add_pending(&self, request_bytes: usize, request: PendingRequest) -> Result<u64, Status> {
        if request_bytes > MAX_MESSAGE_BYTES {
            return Err(Status::BAD_PARAMETER);
        }
        let pending = &mut *self.pending();
        pending.last_number += 1;
        pending.requests.insert(pending.last_number, request);
        Ok(pending.last_number)
    }

    /// Locks the pending replies. Never hold the lock while a reply is sent, since that may lead
    /// straight to another upcall.
    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether a directive is present and not false. One with no value, or with a count, is set too.
fn is_set(directives: &[Info], wanted: &str) -> bool {
    directives.iter().any(|(key, value)| key == wanted && *value != Value::Bool(false))
}

fn log_text(infos: &[Info]) -> Option<Bytes> {
    infos.iter().find_map(|(key, value)| match (&key[..], value) {
        (b"pmix.log.stderr" | b"pmix.log.stdout", Value::Text(text)) => Some(text.clone()),
        (b"pmix.log.msg", Value::Blob(packed)) => Some(last_string(packed)),
        _ => None,
    })
}

/// Returns the last string of a packed buffer. Open MPI 4 packs an early message behind the names
/// of its help file and topic. Each string has its length, with the closing NUL, in the four bytes
/// before it.
fn last_string(packed: &Bytes) -> Bytes {
    let is_start = |at: &usize| packed[at - 4..*at] == ((packed.len() - at) as u32).to_be_bytes();
    (4..packed.len())
        .find(is_start)
        .map(|at| packed.slice(at..packed.len() - 1))
        .unwrap_or_default()
}
