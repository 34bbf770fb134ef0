//! What ranks ask of their attempt as a whole, and the answers until their shepherds have them.
//! Published names and fetches are settled here; spawns need nodes, and are in `spawn`.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use mpictl_common::ids::ProcessId;
use mpictl_proto::v1::{self as pb, answer::Result as Outcome};
use prost::Message;

/// Every name is stored again with each change of the job.
const MAX_NAME_BYTES: usize = 4 << 20;
/// Waiting or answered, in one attempt. A rank has one at a time, or one for each peer that it fetches from.
const MAX_OPEN: usize = 1 << 20;

/// A share and its number for a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Asker {
    pub share: u32,
    pub number: u64,
}

impl Asker {
    fn below(share: u32, number: u64) -> std::ops::Range<Self> {
        Self { share, number: 0 }..Self { share, number }
    }
}

#[derive(Default)]
pub struct Requests {
    pub names: BTreeMap<Bytes, pb::Name>,
    pub answers: BTreeMap<Asker, Option<Outcome>>,
    /// Requests that are being worked on, so that a repeat is not taken for a new one.
    pub open: BTreeSet<Asker>,
    settled_below: BTreeMap<u32, u64>,
    unsent: BTreeSet<Asker>,
    lookups: BTreeMap<Asker, Vec<Bytes>>,
    /// By the share that holds the process.
    fetches: BTreeMap<u32, BTreeMap<ProcessId, Vec<Asker>>>,
    /// Something that must be stored has changed.
    pub dirty: bool,
}

impl Requests {
    /// Whether the request is new, and must now be acted on. A repeat gets its answer again.
    pub fn admit(&mut self, asker: Asker, settled_below: u64) -> bool {
        let settled = self.settled_below.entry(asker.share).or_default();
        *settled = settled_below.max(*settled);
        self.answers.extract_if(Asker::below(asker.share, *settled), |_, _| true).for_each(drop);
        if asker.number < *settled {
            return false;
        }
        if self.answers.contains_key(&asker) {
            self.unsent.insert(asker);
            return false;
        }
        if self.open.len() + self.answers.len() >= MAX_OPEN {
            self.refuse(asker, format!("the job has {MAX_OPEN} requests open"));
            return false;
        }
        self.open.insert(asker)
    }

    pub fn answer(&mut self, asker: Asker, outcome: Option<Outcome>) {
        self.dirty |= is_stored(&outcome);
        self.open.remove(&asker);
        self.answers.insert(asker, outcome);
        self.unsent.insert(asker);
    }

    pub fn refuse(&mut self, asker: Asker, cause: impl Into<String>) {
        self.answer(asker, Some(Outcome::Error(cause.into())));
    }

    /// The answers to send now, each with its share.
    pub fn take_unsent(&mut self) -> impl Iterator<Item = (u32, pb::Answer)> {
        std::mem::take(&mut self.unsent).into_iter().filter_map(|asker| {
            let result = self.answers.get(&asker)?.clone();
            if !is_stored(&result) {
                self.answers.remove(&asker);
            }
            Some((asker.share, pb::Answer { number: asker.number, result }))
        })
    }

    pub fn stored_answers(&self) -> Vec<pb::StoredAnswer> {
        let kept = self.answers.iter().filter(|(_, outcome)| is_stored(outcome));
        kept.map(|(asker, outcome)| asker.stored(outcome.clone())).collect()
    }

    pub fn publish(&mut self, asker: Asker, names: Vec<pb::Name>) {
        if let Some(name) = names.iter().find(|name| self.names.contains_key(&name.key)) {
            return self
                .refuse(asker, format!("\"{}\" is already published", name.key.escape_ascii()));
        }
        if self.names.values().chain(&names).map(Message::encoded_len).sum::<usize>()
            > MAX_NAME_BYTES
        {
            return self.refuse(asker, "a job's published names may take at most 4 MiB");
        }
        self.names.extend(names.into_iter().map(|name| (name.key.clone(), name)));
        self.answer(asker, None);
        for (waiter, keys) in std::mem::take(&mut self.lookups) {
            self.lookup(waiter, pb::Lookup { keys, wait: true });
        }
    }

    pub fn lookup(&mut self, asker: Asker, pb::Lookup { keys, wait }: pb::Lookup) {
        let names: Vec<pb::Name> =
            keys.iter().filter_map(|key| self.names.get(key).cloned()).collect();
        if wait && names.len() < keys.len() {
            self.lookups.insert(asker, keys);
            return;
        }
        names.iter().filter(|name| name.once).for_each(|name| drop(self.names.remove(&name.key)));
        self.answer(asker, Some(Outcome::Found(pb::Names { names })));
    }

    pub fn unpublish(&mut self, asker: Asker, names: &[pb::Name]) {
        let missing: Vec<_> =
            names.iter().filter(|name| self.names.remove(&name.key).is_none()).collect();
        match missing.first() {
            Some(name) => {
                self.refuse(asker, format!("\"{}\" is not published", name.key.escape_ascii()))
            }
            None => self.answer(asker, None),
        }
    }

    pub fn fetch(&mut self, asker: Asker, holder: u32, process: ProcessId) {
        self.fetches.entry(holder).or_default().entry(process).or_default().push(asker);
    }

    /// The processes that others are waiting to hear about from this share.
    pub fn wanted_from(&self, holder: u32) -> impl Iterator<Item = ProcessId> {
        self.fetches.get(&holder).into_iter().flat_map(|wanted| wanted.keys().copied())
    }

    pub fn fetched(&mut self, holder: u32, process: ProcessId, data: Option<Bytes>) {
        let askers = self.fetches.get_mut(&holder).and_then(|wanted| wanted.remove(&process));
        let missing = || Outcome::Error(format!("rank {process} has posted nothing"));
        let outcome = data.map_or_else(missing, Outcome::Fetched);
        askers.into_iter().flatten().for_each(|asker| self.answer(asker, Some(outcome.clone())));
    }
}

impl Asker {
    pub fn stored(self, result: Option<Outcome>) -> pb::StoredAnswer {
        pb::StoredAnswer {
            share: self.share,
            answer: Some(pb::Answer { number: self.number, result }),
        }
    }

    pub fn restore(stored: pb::StoredAnswer) -> (Self, Option<Outcome>) {
        let answer = stored.answer.unwrap_or_default();
        (Self { share: stored.share, number: answer.number }, answer.result)
    }
}

/// A fetch changes nothing, so a repeat can simply fetch again.
fn is_stored(outcome: &Option<Outcome>) -> bool {
    !matches!(outcome, Some(Outcome::Fetched(_)))
}
