//! Tracks the requests that ranks make of their attempt, and keeps each answer until its shepherd
//! has it. Published names and fetches are answered here. Spawns need nodes, and are in `spawn`.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use mpictl_common::ids::ProcessId;
use mpictl_proto::v1::{self as pb, answer::Result as Reply};
use prost::Message;

use crate::cluster::Part;

/// The most that an attempt's published names may take. Past this, a publish is refused.
const MAX_NAME_BYTES: usize = 4 << 20;
/// The most requests of one attempt that may be waiting or answered. A rank has one at a time, or one
/// for each peer that it fetches from.
const MAX_OPEN: usize = 1 << 20;
/// The most that the keys of an attempt's waiting lookups may take. A further one is refused.
const MAX_LOOKUP_BYTES: usize = 64 << 20;

/// Names a request by the share that made it and that share's number for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId {
    pub share: u32,
    pub number: u64,
}

impl RequestId {
    fn part(self) -> Part {
        Part::Answer(self.share, self.number)
    }

    fn below(share: u32, number: u64) -> std::ops::Range<Self> {
        Self { share, number: 0 }..Self { share, number }
    }
}

/// The requests of one attempt.
#[derive(Default)]
pub struct Requests {
    names: BTreeMap<Bytes, pb::Name>,
    /// The encoded size of `names`.
    name_bytes: usize,
    names_added: usize,
    answers: BTreeMap<RequestId, Option<Reply>>,
    /// Requests that are being worked on, so that a repeat is not taken for a new one.
    open: BTreeSet<RequestId>,
    /// For each share, the number below which it has had every answer.
    settled_below: BTreeMap<u32, u64>,
    unsent: BTreeSet<RequestId>,
    /// Lookups that wait for their keys to be published.
    lookups: BTreeMap<RequestId, Vec<Bytes>>,
    /// The memory that the keys in `lookups` hold.
    lookup_bytes: usize,
    /// Waiting fetches, by the share that holds the process.
    fetches: BTreeMap<u32, BTreeMap<ProcessId, Vec<RequestId>>>,
    /// Counts the answers that must be stored before they are sent.
    revision: u64,
    /// The names and answers that have changed since the job's last write began.
    changed: BTreeSet<Part>,
}

impl Requests {
    /// Rebuilds the requests from what was stored. `open` are spawns that are yet to be answered.
    pub fn restore(
        names: Vec<pb::Name>,
        answers: Vec<pb::StoredAnswer>,
        open: impl Iterator<Item = RequestId>,
    ) -> Self {
        let mut requests = Self {
            answers: answers.into_iter().map(RequestId::restore).collect(),
            open: open.collect(),
            ..Self::default()
        };
        requests.changed.extend(requests.answers.keys().map(|request| request.part()));
        names.into_iter().for_each(|name| requests.add_name(name));
        requests
    }

    /// A number that grows whenever something that must be stored changes.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// How many names have been published, including those that are gone again.
    pub fn names_added(&self) -> usize {
        self.names_added
    }

    pub fn take_changed(&mut self) -> BTreeSet<Part> {
        std::mem::take(&mut self.changed)
    }

    /// The present value of a stored name or answer. `None` if there is no such part.
    pub fn part(&self, part: &Part) -> Option<pb::StoredJob> {
        let mut stored = pb::StoredJob::default();
        match *part {
            Part::Name(ref key) => stored.names.push(self.names.get(key)?.clone()),
            Part::Answer(share, number) => {
                let request = RequestId { share, number };
                let reply = self.answers.get(&request).filter(|reply| is_stored(reply))?;
                stored.answers.push(request.stored(reply.clone()));
            }
            Part::Spec | Part::Notice(_) | Part::Failures(_) | Part::World(_) => return None,
        }
        Some(stored)
    }

    /// Registers a request, and returns whether it is new and must be acted on. A repeat is sent its
    /// answer again.
    pub fn admit(&mut self, request: RequestId, settled_below: u64) -> bool {
        let settled = self.settled_below.entry(request.share).or_default();
        *settled = settled_below.max(*settled);
        let had = self.answers.extract_if(RequestId::below(request.share, *settled), |_, _| true);
        self.changed.extend(had.map(|(request, _)| request.part()));
        if request.number < *settled {
            return false;
        }
        if self.answers.contains_key(&request) {
            self.unsent.insert(request);
            return false;
        }
        if self.open.len() + self.answers.len() >= MAX_OPEN {
            self.refuse(request, format!("the job has {MAX_OPEN} requests open"));
            return false;
        }
        self.open.insert(request)
    }

    pub fn answer(&mut self, request: RequestId, reply: Option<Reply>) {
        if is_stored(&reply) {
            self.revision += 1;
            self.changed.insert(request.part());
        }
        self.open.remove(&request);
        self.answers.insert(request, reply);
        self.unsent.insert(request);
    }

    pub fn refuse(&mut self, request: RequestId, cause: impl Into<String>) {
        self.answer(request, Some(Reply::Error(cause.into())));
    }

    /// Takes the answers that may be sent now, each with its share. Most must wait until the job is
    /// stored.
    pub fn take_unsent(&mut self, job_is_stored: bool) -> Vec<(u32, pb::Answer)> {
        let may_send =
            |it: &RequestId| job_is_stored || !self.answers.get(it).is_some_and(is_stored);
        let due: Vec<_> = self.unsent.extract_if(.., may_send).collect();
        let answers = due.into_iter().filter_map(|request| {
            let result = self.answers.get(&request)?.clone();
            if !is_stored(&result) {
                self.answers.remove(&request);
            }
            Some((request.share, pb::Answer { number: request.number, result }))
        });
        answers.collect()
    }

    pub fn publish(&mut self, request: RequestId, names: Vec<pb::Name>) {
        if let Some(name) = names.iter().find(|name| self.names.contains_key(&name.key)) {
            return self
                .refuse(request, format!("\"{}\" is already published", name.key.escape_ascii()));
        }
        if self.name_bytes + names.iter().map(Message::encoded_len).sum::<usize>() > MAX_NAME_BYTES
        {
            return self.refuse(request, "a job's published names may take at most 4 MiB");
        }
        names.into_iter().for_each(|name| self.add_name(name));
        self.answer(request, None);
        self.lookup_bytes = 0;
        for (waiter, keys) in std::mem::take(&mut self.lookups) {
            self.lookup(waiter, pb::Lookup { keys, wait: true });
        }
    }

    pub fn lookup(&mut self, request: RequestId, pb::Lookup { keys, wait }: pb::Lookup) {
        let names: Vec<pb::Name> =
            keys.iter().filter_map(|key| self.names.get(key).cloned()).collect();
        if wait && names.len() < keys.len() {
            let bytes: usize = keys.iter().map(|key| size_of_val(key) + key.len()).sum();
            if self.lookup_bytes + bytes > MAX_LOOKUP_BYTES {
                return self.refuse(request, "a job's waiting lookups may take at most 64 MiB");
            }
            self.lookup_bytes += bytes;
            self.lookups.insert(request, keys);
            return;
        }
        names.iter().filter(|name| name.once).for_each(|name| _ = self.remove_name(&name.key));
        self.answer(request, Some(Reply::Found(pb::Names { names })));
    }

    pub fn unpublish(&mut self, request: RequestId, names: &[pb::Name]) {
        let missing: Vec<_> = names.iter().filter(|name| !self.remove_name(&name.key)).collect();
        match missing.first() {
            Some(name) => {
                self.refuse(request, format!("\"{}\" is not published", name.key.escape_ascii()))
            }
            None => self.answer(request, None),
        }
    }

    /// Waits for the share `holder` to send what `process` has posted.
    pub fn fetch(&mut self, request: RequestId, holder: u32, process: ProcessId) {
        self.fetches.entry(holder).or_default().entry(process).or_default().push(request);
    }

    /// The processes that others are waiting to hear about from this share.
    pub fn wanted_from(&self, holder: u32) -> impl Iterator<Item = ProcessId> {
        self.fetches.get(&holder).into_iter().flat_map(|wanted| wanted.keys().copied())
    }

    /// Answers everyone who waits for what `process` has posted.
    pub fn fetched(&mut self, holder: u32, process: ProcessId, data: Option<Bytes>) {
        let waiting = self.fetches.get_mut(&holder).and_then(|wanted| wanted.remove(&process));
        let missing = || Reply::Error(format!("rank {process} has posted nothing"));
        let reply = data.map_or_else(missing, Reply::Fetched);
        waiting.into_iter().flatten().for_each(|request| self.answer(request, Some(reply.clone())));
    }

    fn add_name(&mut self, name: pb::Name) {
        self.remove_name(&name.key);
        self.name_bytes += name.encoded_len();
        self.names_added += 1;
        self.changed.insert(Part::Name(name.key.clone()));
        self.names.insert(name.key.clone(), name);
    }

    /// Unpublishes a name, and returns whether it was published.
    fn remove_name(&mut self, key: &Bytes) -> bool {
        let Some(name) = self.names.remove(key) else { return false };
        self.name_bytes -= name.encoded_len();
        self.changed.insert(Part::Name(name.key));
        true
    }
}

impl RequestId {
    pub fn stored(self, result: Option<Reply>) -> pb::StoredAnswer {
        pb::StoredAnswer {
            share: self.share,
            answer: Some(pb::Answer { number: self.number, result }),
        }
    }

    pub fn restore(stored: pb::StoredAnswer) -> (Self, Option<Reply>) {
        let answer = stored.answer.unwrap_or_default();
        (Self { share: stored.share, number: answer.number }, answer.result)
    }
}

/// Whether an answer is stored. A fetch's is not: it changes nothing, so a repeat can fetch again.
fn is_stored(reply: &Option<Reply>) -> bool {
    !matches!(reply, Some(Reply::Fetched(_)))
}
