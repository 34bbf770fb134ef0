//! The coordinator's store: one commit at a time, of whatever arrived during the last.

use std::collections::BTreeMap;
use std::mem;

use mpictl_common::ids::{JobId, NodeName};
use mpictl_coordinator::cluster::{Event, Part, Record, SavedState};
use mpictl_proto::v1 as pb;
use prost::Message;

use crate::checker::Situation;
use crate::environment::{Environment, Ms, delay};

pub enum Write {
    Job(JobId, Record),
    Node(NodeName, Box<pb::StoredNode>),
    Epoch(pb::StoredEpoch),
    NoNode(NodeName),
}

#[derive(Default)]
pub struct Disk {
    pub nodes: BTreeMap<String, pb::StoredNode>,
    epoch: pb::StoredEpoch,
    /// The last record of each job, in order of arrival.
    jobs: Vec<(JobId, Record)>,
    parts: BTreeMap<JobId, BTreeMap<Part, pb::StoredJob>>,
    pub full_until: Ms,
    committing: Vec<Write>,
    pub due: Option<Ms>,
    waiting: Vec<Write>,
}

impl Disk {
    pub fn record(&self, id: JobId) -> Option<&Record> {
        self.jobs.iter().find(|(job, _)| *job == id).map(|(_, record)| record)
    }

    pub fn ended(&self, id: JobId) -> Option<&pb::JobStatus> {
        match self.record(id)? {
            Record::Ended { status, .. } => Some(status),
            Record::Live(_) => None,
        }
    }

    pub fn live_jobs(&self) -> Vec<pb::StoredJob> {
        let live = |(id, record): &(JobId, Record)| {
            let Record::Live(change) = record else { return None };
            let mut job = change.head.clone();
            self.parts[id].values().for_each(|part| job.merge(&*part.encode_to_vec()).unwrap());
            Some(job)
        };
        self.jobs.iter().filter_map(live).collect()
    }

    pub fn saved_state(&self) -> SavedState {
        let nodes = self.nodes.values().cloned().collect();
        SavedState { epoch: self.epoch, nodes, jobs: self.live_jobs() }
    }

    pub fn write(&mut self, writes: Vec<Write>, env: &mut Environment) {
        self.waiting.extend(writes);
        if self.due.is_none() && !self.waiting.is_empty() {
            self.committing.append(&mut self.waiting);
            self.due = Some(env.now + delay(&mut env.rng));
        }
    }

    /// The outcomes of the commit, if it ends now.
    pub fn finish(&mut self, env: &mut Environment) -> Vec<Event> {
        if self.due.take_if(|due| *due <= env.now).is_none() {
            return Vec::new();
        }
        env.eventful = true;
        let full = env.now < self.full_until;
        let result = if full { Err("the disk is full".to_owned()) } else { Ok(()) };
        let outcome = |write: &Write| match write {
            Write::Job(id, _) => Some(Event::Saved(*id, result.clone())),
            Write::Node(name, _) | Write::NoNode(name) => {
                Some(Event::NodeSaved(name.clone(), result.clone()))
            }
            Write::Epoch(_) => None,
        };
        let outcomes = self.committing.iter().filter_map(outcome).collect();
        if full {
            env.checker.note(Situation::SaveFailed);
            self.committing.clear();
        } else {
            self.apply();
        }
        // The next commit does not wait for what these outcomes lead to.
        self.write(Vec::new(), env);
        outcomes
    }

    /// Crashes the store. The commit in progress is kept whole or not at all.
    pub fn crash(&mut self, env: &mut Environment) {
        if self.due.take().is_some() && env.now >= self.full_until && env.rng.bool() {
            self.apply();
        }
        if self.committing.drain(..).chain(self.waiting.drain(..)).count() > 0 {
            env.checker.note(Situation::CrashLostAWrite);
        }
    }

    fn apply(&mut self) {
        for write in mem::take(&mut self.committing) {
            match write {
                Write::Epoch(epoch) => {
                    self.epoch = pb::StoredEpoch { writes: self.epoch.writes, ..epoch }
                }
                Write::Node(_, node) => drop(self.nodes.insert(node.name.clone(), *node)),
                Write::NoNode(name) => drop(self.nodes.remove(name.as_str())),
                Write::Job(id, record) => self.save_job(id, record),
            }
        }
    }

    fn save_job(&mut self, id: JobId, record: Record) {
        self.epoch.writes += 1;
        if let Record::Live(change) = &record {
            let parts = self.parts.entry(id).or_default();
            if change.replaces_attempt() {
                parts.split_off(&Part::PLACEMENT);
            }
            for (part, value) in change.parts.clone() {
                match value {
                    Some(value) => parts.insert(part, value),
                    None => parts.remove(&part),
                };
            }
        }
        match self.jobs.iter_mut().find(|(job, _)| *job == id) {
            Some((_, stored)) => *stored = record,
            None => self.jobs.push((id, record)),
        }
    }
}
