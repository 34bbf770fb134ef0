//! The calls of clients, admins and providers, and their answers. Nothing comes of a call while the
//! coordinator is absent, and a crash drops those that wait.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::{JobId, UserName};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_coordinator::cluster::{Event, ProviderNews};

use super::Coordinator;
use crate::admin::NodeCommand;
use crate::checker::Situation;
use crate::environment::{Environment, node_index, node_name};

/// The calls that wait for an answer.
#[derive(Default)]
pub struct Calls {
    /// The request of each submission.
    submissions: BTreeMap<JobId, String>,
    kills: BTreeSet<JobId>,
    nodes: BTreeMap<usize, NodeCommand>,
    /// The nodes whose last command was answered.
    answered: BTreeSet<usize>,
}

impl Calls {
    pub fn is_answered(&self, node: usize) -> bool {
        self.answered.contains(&node)
    }
}

impl Coordinator {
    /// Submits a request. Each try has a job id of its own.
    pub fn submit(&mut self, job: JobId, request: &str, spec: Spec, env: &mut Environment) {
        if self.is_present(env) {
            let first = self.cluster().job_of_request(&user(), request);
            env.checker.seen.extend(first.map(|_| Situation::SubmissionRepeated));
            self.calls.submissions.insert(first.unwrap_or(job), request.into());
            self.call(Event::Submit { job, owner: user(), request_id: request.into(), spec }, env);
        }
    }

    pub fn kill(&mut self, job: JobId, env: &mut Environment) {
        if self.is_present(env) {
            self.calls.kills.insert(job);
            let (signal, request_id) = (Signal::TERM, format!("kill {job}"));
            self.call(Event::Kill { job, signal, now: false, by: user(), request_id }, env);
        }
    }

    /// Takes the heartbeat of an attached client.
    pub fn hear_client(&mut self, job: JobId, env: &mut Environment) {
        if self.is_present(env) {
            self.call(Event::ClientSpoke { job, suspended: false }, env);
        }
    }

    pub fn change_node(&mut self, node: usize, command: NodeCommand, env: &mut Environment) {
        self.calls.answered.remove(&node);
        if !self.is_present(env) {
            return;
        }
        env.promises.reopen_node(node);
        let name = node_name(node);
        let event = match command {
            NodeCommand::Drain => Event::Drain(name, Some(String::new())),
            NodeCommand::Resume => Event::Drain(name, None),
            NodeCommand::Remove => {
                self.revoke(node, env);
                Event::Remove(name)
            }
        };
        self.drain_effects(env);
        if self.cluster().has_node(&node_name(node)) {
            self.calls.nodes.insert(node, command);
            self.call(event, env);
        } else {
            self.calls.answered.insert(node);
        }
        env.eventful = true;
    }

    /// Takes a provider's message. A coordinator in memory needs no store to keep to it.
    pub fn hear_provider(&mut self, event: Event, env: &mut Environment) {
        match &event {
            Event::Provider(ProviderNews::Preempting(name, _)) if self.cluster().has_node(name) => {
                env.promises.change_node(node_index(name), NodeCommand::Drain);
            }
            Event::Provider(ProviderNews::Failed(_)) => {
                let jobs = self.cluster().summaries();
                jobs.iter().for_each(|job| env.promises.stop(job.id.parse().unwrap()));
            }
            _ => {}
        }
        self.call(event, env);
    }

    /// Notes that an agent has joined with a valid key, which ends any removal of its node.
    pub(super) fn node_joined(&mut self, node: usize, env: &mut Environment) {
        if self.calls.nodes.get(&node) == Some(&NodeCommand::Remove) {
            self.answer_node(node, &Ok(()), env);
        }
        env.promises.node_joined(node);
    }

    pub(super) fn acknowledge(&mut self, job: JobId, env: &mut Environment) {
        if let Some(request) = self.calls.submissions.remove(&job) {
            env.promises.accept(request, job);
        }
        if self.calls.kills.remove(&job) {
            env.promises.stop(job);
        }
    }

    pub(super) fn answer_node(
        &mut self,
        node: usize,
        result: &Result<(), String>,
        env: &mut Environment,
    ) {
        if let Some(command) = self.calls.nodes.remove(&node).filter(|_| result.is_ok()) {
            self.calls.answered.insert(node);
            env.promises.change_node(node, command);
        }
    }

    /// Fails the calls about a job that could not be stored. A repeated submission is answered with the
    /// job of the first.
    pub(super) fn reject(&mut self, job: JobId, env: &mut Environment) {
        self.calls.kills.remove(&job);
        if let Some(request) = self.calls.submissions.remove(&job)
            && let Some(first) = self.disk.contents.job_of(&request)
        {
            env.checker.note(Situation::SubmissionRepeated);
            env.promises.accept(request, first);
        }
    }

    fn call(&mut self, event: Event, env: &mut Environment) {
        self.notice_stall(env);
        self.handle(event, env);
        self.drain_effects(env);
    }
}

fn user() -> UserName {
    "ada".parse().unwrap()
}
