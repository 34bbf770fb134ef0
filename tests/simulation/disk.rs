//! The coordinator's store: one commit at a time, of whatever arrived during the last.

use std::collections::BTreeMap;
use std::mem;

use mpictl_common::ids::{JobId, NodeName};
use mpictl_coordinator::cluster::{Event, Record};
use mpictl_proto::v1 as pb;

use crate::checker::Situation;
use crate::environment::{Environment, Ms, delay};

pub enum Write {
    Job(JobId, Record),
    Node(Box<pb::StoredNode>),
    NoNode(NodeName),
}

#[derive(Default)]
pub struct Disk {
    pub nodes: BTreeMap<String, pb::StoredNode>,
    /// The stored jobs, in order of arrival.
    jobs: Vec<(JobId, Record)>,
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
        let live = |(_, record): &(JobId, Record)| match record {
            Record::Live(job) => Some((**job).clone()),
            Record::Ended { .. } => None,
        };
        self.jobs.iter().filter_map(live).collect()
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
            Write::Node(_) | Write::NoNode(_) => None,
        };
        let outcomes = self.committing.iter().filter_map(outcome).collect();
        if full {
            env.checker.note(Situation::SaveFailed);
            // Nobody retries a node's record, so it joins the next commit.
            self.committing.retain(|write| !matches!(write, Write::Job(..)));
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
                Write::Node(node) => drop(self.nodes.insert(node.name.clone(), *node)),
                Write::NoNode(name) => drop(self.nodes.remove(name.as_str())),
                Write::Job(id, record) => match self.jobs.iter_mut().find(|(job, _)| *job == id) {
                    Some((_, stored)) => *stored = record,
                    None => self.jobs.push((id, record)),
                },
            }
        }
    }
}
