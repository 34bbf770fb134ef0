//! The coordinator's store: one commit at a time, of whatever arrived during the last. A coordinator
//! in memory commits at once.

use std::collections::BTreeMap;
use std::mem;

use mpictl_common::ids::{JobId, NodeName};
use mpictl_coordinator::cluster::{Change, Event, Part, Record, SavedState};
use mpictl_proto::v1 as pb;
use prost::Message;

use crate::checker::Situation;
use crate::environment::{Environment, Ms, delay};

pub enum Write {
    Job(JobId, Record),
    /// `None` deletes the node.
    Node(NodeName, Option<Box<pb::StoredNode>>),
    Epoch(pb::StoredEpoch),
    Term(u64),
}

#[derive(Clone)]
enum Job {
    /// The head with its parts merged in, and those parts.
    Live(Box<pb::StoredJob>, BTreeMap<Part, pb::StoredJob>),
    Ended(Box<pb::JobStatus>),
}

/// What has been committed.
#[derive(Default, Clone)]
pub struct Contents {
    pub epoch: pb::StoredEpoch,
    pub nodes: BTreeMap<NodeName, pb::StoredNode>,
    jobs: BTreeMap<JobId, Job>,
    /// Each request with its job, in order of arrival.
    requests: Vec<(String, JobId)>,
}

#[derive(Default)]
pub struct Disk {
    pub contents: Contents,
    /// An older copy of the contents.
    pub backup: Option<Contents>,
    /// Until then, only the writes that may use the reserve succeed.
    pub full_until: Ms,
    /// Until then, no write succeeds.
    pub broken_until: Ms,
    /// Until then, no commit ends.
    pub out_of_reach_until: Ms,
    committing: Vec<Write>,
    pub due: Option<Ms>,
    waiting: Vec<Write>,
}

impl Contents {
    pub fn saved_state(&self) -> SavedState {
        let (nodes, jobs) = (self.nodes.values().cloned(), self.live_jobs());
        let jobs = jobs.filter_map(|id| self.live(id)).cloned().collect();
        SavedState { epoch: self.epoch, nodes: nodes.collect(), jobs, past_use: Vec::new() }
    }

    pub fn has_job(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    pub fn job_of(&self, request: &str) -> Option<JobId> {
        self.requests.iter().find(|(known, _)| known == request).map(|(_, job)| *job)
    }

    pub fn live(&self, id: JobId) -> Option<&pb::StoredJob> {
        if let Job::Live(job, _) = self.jobs.get(&id)? { Some(job) } else { None }
    }

    pub fn ended(&self, id: JobId) -> Option<&pb::JobStatus> {
        if let Job::Ended(status) = self.jobs.get(&id)? { Some(status) } else { None }
    }

    pub fn live_jobs(&self) -> impl Iterator<Item = JobId> {
        self.requests.iter().map(|(_, job)| *job).filter(|job| self.live(*job).is_some())
    }

    pub fn has_ended_job(&self) -> bool {
        self.jobs.values().any(|job| matches!(job, Job::Ended(_)))
    }

    fn apply(&mut self, write: Write) -> Result<(), String> {
        match write {
            Write::Job(id, record) => return self.save_job(id, record),
            Write::Node(name, Some(node)) => drop(self.nodes.insert(name, *node)),
            Write::Node(name, None) => drop(self.nodes.remove(&name)),
            Write::Epoch(it) => {
                self.epoch =
                    pb::StoredEpoch { writes: self.epoch.writes, term: self.epoch.term, ..it }
            }
            Write::Term(term) => self.epoch.term = self.epoch.term.max(term),
        }
        Ok(())
    }

    fn save_job(&mut self, id: JobId, record: Record) -> Result<(), String> {
        let request = match &record {
            Record::Live(change) => &change.head.request_id,
            Record::Ended { request_id, .. } => request_id,
        };
        match self.job_of(request) {
            Some(first) if first != id => return Err("the request has a job".into()),
            Some(_) => {}
            None => self.requests.push((request.clone(), id)),
        }
        let job = match (record, self.jobs.remove(&id)) {
            (Record::Ended { status, .. }, _) => Job::Ended(status),
            (Record::Live(change), None) => Job::changed(BTreeMap::new(), *change),
            (Record::Live(change), Some(Job::Live(_, parts))) => Job::changed(parts, *change),
            (Record::Live(_), Some(Job::Ended(_))) => panic!("{id} was stored again after its end"),
        };
        self.jobs.insert(id, job);
        self.epoch.writes += 1;
        Ok(())
    }
}

impl Job {
    fn changed(mut parts: BTreeMap<Part, pb::StoredJob>, change: Change) -> Self {
        if change.replaces_attempt() {
            parts.split_off(&Part::PLACEMENT);
        }
        for (part, value) in change.parts {
            match value {
                Some(value) => parts.insert(part, value),
                None => parts.remove(&part),
            };
        }
        let mut whole = Box::new(change.head);
        parts.values().for_each(|part| whole.merge(&*part.encode_to_vec()).unwrap());
        Self::Live(whole, parts)
    }
}

impl Disk {
    pub fn has_room(&self, env: &Environment) -> bool {
        env.now >= self.full_until.max(self.broken_until)
    }

    pub fn write(&mut self, writes: Vec<Write>, env: &mut Environment) {
        self.waiting.extend(writes);
        if self.due.is_none() && !self.waiting.is_empty() {
            self.committing.append(&mut self.waiting);
            self.due = Some(
                env.now.max(self.out_of_reach_until)
                    + if env.kind.is_standing() { delay(&mut env.rng) } else { 0 },
            );
        }
    }

    /// The outcomes of the commit, if it ends now.
    pub fn finish(&mut self, env: &mut Environment) -> Vec<Event> {
        if self.due.take_if(|due| *due <= env.now).is_none() {
            return Vec::new();
        }
        env.eventful |= self.has_room(env) || env.rng.u8(..4) == 0;
        let outcomes = self.commit(env);
        // The next commit does not wait for what these outcomes lead to.
        self.write(Vec::new(), env);
        outcomes
    }

    /// Crashes the store. The commit in progress is kept whole or not at all.
    pub fn crash(&mut self, env: &mut Environment) {
        if self.due.take().is_some() && env.rng.bool() {
            self.commit(env);
        }
        if self.committing.drain(..).chain(self.waiting.drain(..)).count() > 0 {
            env.checker.note(Situation::CrashLostAWrite);
        }
    }

    fn commit(&mut self, env: &mut Environment) -> Vec<Event> {
        let mut outcomes = Vec::new();
        for write in mem::take(&mut self.committing) {
            outcomes.extend(match &write {
                Write::Job(id, _) => Some(Event::Saved(*id, self.try_write(write, env))),
                Write::Node(name, _) => {
                    Some(Event::NodeSaved(name.clone(), self.try_write(write, env)))
                }
                &Write::Term(term) => {
                    self.try_write(write, env).ok().and(Some(Event::TermSaved(term)))
                }
                Write::Epoch(_) => self.try_write(write, env).ok().and(None),
            });
        }
        outcomes
    }

    fn try_write(&mut self, write: Write, env: &mut Environment) -> Result<(), String> {
        let begins_work = matches!(&write, Write::Job(_, record) if record.begins_work());
        if env.now < self.broken_until || (begins_work && env.now < self.full_until) {
            env.checker.note(Situation::SaveFailed);
            return Err("the disk is full".into());
        }
        self.contents.apply(write)
    }
}
