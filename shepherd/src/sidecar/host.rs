//! What the library asks of its host: each upcall becomes a message to the shepherd, and its reply
//! is kept here until the answer comes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_proto::v1::from_sidecar::Message as Said;
use mpictl_proto::v1::{self as pb, CollectiveKind, answer, request};
use prost::Message;

use super::ffi::{
    DataFn, DoneFn, FoundFn, Info, InfosFn, Proc, Reply, SpawnedFn, Status, Upcall, Value, gate,
};
use super::parts::{Joined, Maker, PartsError};
use super::{Shepherd, names, spawn, worlds};

/// A request, or one rank's posted data, crosses the control link as a single message.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
const ENDPOINTS: &str = "pmix.grp.endpt";

enum Gathering {
    Fence(Reply<DataFn>),
    Barrier(Reply<DoneFn>),
    Construct(Vec<Proc>, Reply<InfosFn>),
    Destruct(Reply<InfosFn>),
}

enum Asked {
    Fetch(Reply<DataFn>),
    /// For a world that the library does not know yet. Any answer follows the world's registration.
    World(Reply<DataFn>),
    /// With what a refusal means.
    Change(Status, Reply<DoneFn>),
    Log(Status, Reply<DoneFn>),
    Lookup(Reply<FoundFn>),
    Spawn(Reply<SpawnedFn>),
}

#[derive(Default)]
struct Open {
    /// By encoded id, oldest first.
    gatherings: BTreeMap<Vec<u8>, VecDeque<Gathering>>,
    asked: BTreeMap<u64, Asked>,
    last_number: u64,
}

pub struct Host {
    id: AttemptId,
    parts: Maker,
    shepherd: Arc<Shepherd>,
    open: Mutex<Open>,
}

impl Host {
    pub fn new(id: AttemptId, parts: Maker, shepherd: Arc<Shepherd>) -> Self {
        Self { id, parts, shepherd, open: Mutex::default() }
    }

    pub fn take(&self, upcall: Upcall) -> Result<(), Status> {
        use CollectiveKind::{PmixConnect, PmixDisconnect, PmixFence, PmixGroup};
        let process = |proc| worlds::process(self.id, &proc);
        let series = |kind: CollectiveKind, procs: &[Proc]| {
            let participants = worlds::participants(self.id, procs)?;
            Ok(pb::CollectiveId { kind: kind.into(), participants, ..Default::default() })
        };
        let said = match upcall {
            Upcall::Connected(_) if !gate::has_been_passed() => Said::Failure(
                "this PMIx library's port cannot be closed to other users; choose another with MPICTL_PMIX_LIBRARY".into(),
            ),
            Upcall::Connected(proc) => Said::Connected(process(proc)?.into()),
            Upcall::Finalized(proc) => Said::Finalized(process(proc)?.into()),
            Upcall::Aborted(proc, code) => {
                Said::Aborted(pb::PmixAbort { process: Some(process(proc)?.into()), code })
            }
            // The library holds a lock during this upcall that the reply takes too, so even a refusal
            // goes round by the shepherd.
            Upcall::Log(proc, infos, reply) => {
                let text = log_text(&infos);
                let status = if text.is_some() { Status::OK } else { Status::UNSUPPORTED };
                let number = self.enter(0, Asked::Log(status, reply))?;
                let process = process(proc).ok().map(Into::into);
                Said::Log(pb::PmixLog { number, process, text: text.unwrap_or_default() })
            }
            Upcall::Fence(procs, data, reply) => {
                self.gather(series(PmixFence, &procs)?, data, Gathering::Fence(reply))
            }
            Upcall::Connect(procs, reply) => {
                self.gather(series(PmixConnect, &procs)?, Bytes::new(), Gathering::Barrier(reply))
            }
            Upcall::Disconnect(procs, reply) => self.gather(
                series(PmixDisconnect, &procs)?,
                Bytes::new(),
                Gathering::Barrier(reply),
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
                let gathering = if construct {
                    Gathering::Construct(members, reply)
                } else {
                    Gathering::Destruct(reply)
                };
                self.gather(id, data.unwrap_or_default(), gathering)
            }
            Upcall::Fetch(proc, reply) if proc.rank == Proc::WILDCARD => {
                let first = ProcessId { rank: 0, ..process(proc)? };
                self.ask(request::Kind::Fetch(first.into()), Asked::World(reply))?
            }
            Upcall::Fetch(proc, reply) => {
                self.ask(request::Kind::Fetch(process(proc)?.into()), Asked::Fetch(reply))?
            }
            Upcall::Publish(proc, infos, reply) => {
                let names = names::publish(process(proc)?, &infos)?;
                self.ask(
                    request::Kind::Publish(names),
                    Asked::Change(Status::DUPLICATE_KEY, reply),
                )?
            }
            Upcall::Lookup(keys, directives, reply) => {
                let wait = is_set(&directives, "pmix.wait");
                self.ask(request::Kind::Lookup(pb::Lookup { keys, wait }), Asked::Lookup(reply))?
            }
            Upcall::Unpublish(keys, _) if keys.is_empty() => return Err(Status::UNSUPPORTED),
            Upcall::Unpublish(keys, reply) => {
                let names =
                    keys.into_iter().map(|key| pb::Name { key, ..Default::default() }).collect();
                self.ask(
                    request::Kind::Unpublish(pb::Names { names }),
                    Asked::Change(Status::NOT_FOUND, reply),
                )?
            }
            Upcall::Spawn(parent, hints, apps, reply) => {
                let commands = apps.into_iter().map(|app| spawn::command(app, &hints)).collect();
                let spawn =
                    pb::PmixSpawn { number: 0, parent: Some(process(parent)?.into()), commands };
                let number = self.enter(spawn.encoded_len(), Asked::Spawn(reply))?;
                Said::Spawn(pb::PmixSpawn { number, ..spawn })
            }
            Upcall::Posted(proc, Some(data)) if data.len() > MAX_MESSAGE_BYTES => {
                Said::Failure(format!(
                    "rank {} posted more than the {} MiB that can be fetched through PMIx",
                    process(proc)?,
                    MAX_MESSAGE_BYTES >> 20
                ))
            }
            Upcall::Posted(proc, data) => Said::Fetched(pb::Fetched {
                process: Some(process(proc)?.into()),
                data: data.map(|data| self.parts.wrap(data, false)),
            }),
        };
        self.shepherd.tell(said);
        Ok(())
    }

    pub fn release(&self, release: pb::Collective) -> Result<(), PartsError> {
        let Joined { data, context_id } = self.parts.join(release.data)?;
        match self.oldest(&release.id.unwrap_or_default()) {
            Some(Gathering::Fence(reply)) => reply.send(Status::OK, data),
            Some(Gathering::Barrier(reply)) => reply.send(Status::OK),
            Some(Gathering::Construct(members, reply)) => {
                let mut infos = vec![
                    ("pmix.grp.ctxid".into(), Value::Size(context_id as usize)),
                    ("pmix.grp.mbrs".into(), Value::Procs(members)),
                ];
                infos.extend(
                    (!data.is_empty()).then(|| (ENDPOINTS.into(), Value::Blob(data.into()))),
                );
                reply.send(Status::OK, &infos);
            }
            Some(Gathering::Destruct(reply)) => reply.send(Status::OK, &[]),
            None => {}
        }
        Ok(())
    }

    pub fn answer(&self, answer: pb::Answer) -> Result<(), PartsError> {
        use answer::Result::{Fetched, Found, SpawnedWorld};
        let Some(asked) = self.open().asked.remove(&answer.number) else { return Ok(()) };
        match (asked, answer.result) {
            (Asked::Fetch(reply), Some(Fetched(data))) => {
                reply.send(Status::OK, self.parts.join(data)?.data)
            }
            (Asked::World(reply), Some(Fetched(_))) => reply.send(Status::OK, Vec::new()),
            (Asked::Fetch(reply) | Asked::World(reply), _) => {
                reply.send(Status::NOT_FOUND, Vec::new())
            }
            (Asked::Log(status, reply), _) => reply.send(status),
            (Asked::Change(_, reply), None) => reply.send(Status::OK),
            (Asked::Change(refusal, reply), Some(_)) => reply.send(refusal),
            (Asked::Lookup(reply), Some(Found(found))) if !found.names.is_empty() => {
                let found: Vec<_> =
                    found.names.into_iter().map(|name| names::found(self.id, name)).collect();
                reply.send(Status::OK, &found);
            }
            (Asked::Lookup(reply), _) => reply.send(Status::NOT_FOUND, &[]),
            (Asked::Spawn(reply), Some(SpawnedWorld(world))) => {
                reply.send(Status::OK, &worlds::namespace(self.id, world))
            }
            (Asked::Spawn(reply), _) => reply.send(Status::FAILED_TO_LAUNCH, ""),
        }
        Ok(())
    }

    fn gather(&self, id: pb::CollectiveId, data: Bytes, gathering: Gathering) -> Said {
        let data = self.parts.wrap(data, matches!(gathering, Gathering::Construct(..)));
        self.open().gatherings.entry(id.encode_to_vec()).or_default().push_back(gathering);
        Said::Contribution(pb::Collective { id: Some(id), data })
    }

    fn oldest(&self, id: &pb::CollectiveId) -> Option<Gathering> {
        let (key, mut open) = (id.encode_to_vec(), self.open());
        let mut queue = open.gatherings.remove(&key)?;
        let oldest = queue.pop_front();
        open.gatherings.extend((!queue.is_empty()).then_some((key, queue)));
        oldest
    }

    fn ask(&self, kind: request::Kind, asked: Asked) -> Result<Said, Status> {
        let number = self.enter(kind.encoded_len(), asked)?;
        Ok(Said::Request(pb::Request { number, settled_below: 0, kind: Some(kind) }))
    }

    /// Returns the number that the answer will carry.
    fn enter(&self, request_bytes: usize, asked: Asked) -> Result<u64, Status> {
        if request_bytes > MAX_MESSAGE_BYTES {
            return Err(Status::BAD_PARAMETER);
        }
        let open = &mut *self.open();
        open.last_number += 1;
        open.asked.insert(open.last_number, asked);
        Ok(open.last_number)
    }

    /// Never held while a reply is sent, since that may lead straight to another upcall.
    fn open(&self) -> MutexGuard<'_, Open> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A directive with no value, or with a count, is set too.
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

/// Open MPI 4 packs an early message behind the names of its help file and topic. Each string has
/// its length, with the closing NUL, in the four bytes before it.
fn last_string(packed: &Bytes) -> Bytes {
    let is_start = |at: &usize| packed[at - 4..*at] == ((packed.len() - at) as u32).to_be_bytes();
    (4..packed.len())
        .find(is_start)
        .map(|at| packed.slice(at..packed.len() - 1))
        .unwrap_or_default()
}
