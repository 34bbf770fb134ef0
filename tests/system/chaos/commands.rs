//! The commands that an admin types while faults are in force, and what each one's answer promises.

use std::time::Instant;

use serde_json::Value;

use super::causes::explains_refusal;
use super::faults::Action;
use super::hosts::{CLIENT, Hosts};
use super::jobs::has_ended;
use super::run::Run;
use super::tally::Section;
use crate::rig::Process;

/// A node stays drained during this many later groups of faults.
const DRAINED_FOR_GROUPS: u32 = 2;

/// A command, with the node or the number of the job that it is about.
#[derive(Debug, Clone, Copy)]
pub enum Request {
    Drain(usize),
    Resume(usize),
    Remove(usize),
    Kill(usize),
    Signal(usize),
    /// `status`, whose answer must hold as any other does.
    Status,
}

/// A command that has been typed.
pub struct Command {
    request: Request,
    process: Process,
    typed: Instant,
}

/// A node that has been told to drain, and is not known to have resumed.
pub struct Drain {
    node: usize,
    /// When the drain was acknowledged. `None` if it was not, or if a later command may have undone it.
    certain_since: Option<Instant>,
    groups_left: u32,
}

impl Run<'_> {
    /// Types a command on the client's host, and does not wait for its answer.
    pub fn type_command(&mut self, request: Request) {
        let words = match request {
            Request::Drain(node) => {
                self.drain =
                    Some(Drain { node, certain_since: None, groups_left: DRAINED_FOR_GROUPS });
                format!("node drain n{node}")
            }
            Request::Resume(node) => {
                self.end_drain(node);
                format!("node resume n{node}")
            }
            Request::Remove(node) => {
                self.end_drain(node);
                format!("node remove n{node}")
            }
            Request::Kill(job) => {
                self.jobs[job].killed = true;
                format!("kill {}", self.jobs[job].id().unwrap())
            }
            Request::Signal(job) => {
                self.jobs[job].signals += 1;
                format!("signal {} WINCH", self.jobs[job].id().unwrap())
            }
            Request::Status => "status --json".to_owned(),
        };
        self.journal.note(format!("type {request:?}: mpictl {words}"));
        let (typed, process) = (Instant::now(), self.hosts.admin_on(CLIENT).mpictl(&words).start());
        self.commands.push(Command { request, process, typed });
    }

    /// Waits for each command that has been typed, and checks its answer. Returns the requests that were acknowledged.
    pub fn finish_commands(&mut self) -> Vec<Request> {
        self.wait_until("the admin's commands to end", |run| {
            !run.commands.iter_mut().any(|command| command.process.is_running())
        });
        let mut acknowledged = Vec::new();
        for Command { request, process, typed } in std::mem::take(&mut self.commands) {
            let outcome = process.finish();
            let (code, said) = (outcome.code, outcome.stderr.trim());
            self.journal.note(format!("{request:?} exited with {code} {said}"));
            if code != 0 {
                let explained = self.explain_refusal(request, code, typed);
                assert!(explained, "no fault explains why {request:?} exited with {code}: {said}");
                self.tally.add(Section::Other, "admin commands that failed", 1);
                continue;
            }
            self.tally.add(Section::Other, "admin commands that were acknowledged", 1);
            acknowledged.push(request);
            if let Request::Status = request {
                self.take_in(&serde_json::from_str(&outcome.text()).unwrap());
            }
        }
        acknowledged.iter().for_each(|request| self.hold_to(*request));
        acknowledged
    }

    /// Whether the command had a reason to fail.
    fn explain_refusal(&self, request: Request, code: i32, typed: Instant) -> bool {
        let faults = self.faults_during(&(typed..=Instant::now()));
        let lacks_target = match request {
            // The job has no ranks while it waits or after it has ended.
            Request::Signal(_) => true,
            Request::Drain(node) | Request::Resume(node) | Request::Remove(node) => {
                faults.iter().any(|it| it.kind.action == Action::Remove && it.host == node)
            }
            Request::Kill(_) | Request::Status => false,
        };
        (code == 1 && lacks_target)
            || (matches!(code, 1 | 125) && faults.iter().any(explains_refusal))
    }

    /// Checks or records what an acknowledged request has promised.
    fn hold_to(&mut self, request: Request) {
        match request {
            Request::Drain(node) => {
                let certain = !self.hosts_under(Action::Remove).contains(&node);
                self.drain.as_mut().unwrap().certain_since = certain.then(Instant::now);
            }
            Request::Resume(_) => self.drain = None,
            Request::Kill(job) => {
                self.look_at_jobs();
                let status = self.jobs[job].shown.as_ref().unwrap();
                assert!(has_ended(status), "a job lives on after `kill` has returned: {status}");
            }
            Request::Remove(_) | Request::Signal(_) | Request::Status => {}
        }
    }

    /// Types `node resume` if a node has been drained for long enough.
    pub fn resume_when_due(&mut self) {
        let Some(drain) = &mut self.drain else { return };
        let node = drain.node;
        match drain.groups_left {
            0 => self.type_command(Request::Resume(node)),
            _ => drain.groups_left -= 1,
        }
    }

    /// Puts a drained node back in service, while no fault is in force.
    pub fn resume_now(&mut self) {
        self.wait_until("a drained node to resume", |run| {
            let Some(Drain { node, .. }) = run.drain else { return true };
            run.type_command(Request::Resume(node));
            run.finish_commands();
            false
        });
    }

    /// Notes that the node's drain may end now. It checks that the node has run no job that came after the drain.
    fn end_drain(&mut self, node: usize) {
        let drain = self.drain.as_mut().filter(|drain| drain.node == node);
        let Some(since) = drain.and_then(|drain| drain.certain_since.take()) else { return };
        for job in self.jobs.iter().filter(|job| job.submitted > since) {
            let ran_there = job.starts().iter().any(|start| start.node == Hosts::name(node));
            assert!(!ran_there, "{} ran on n{node}, which was drained", job.name);
        }
    }

    /// Checks that a node in service is draining if that was acknowledged, and otherwise is not.
    pub fn check_drain(&self, node: usize, shown: &Value) {
        let expected = match self.drain.as_ref().filter(|drain| drain.node == node) {
            Some(Drain { certain_since: None, .. }) => return,
            Some(_) => "DRAINING",
            None => "INITIALIZED",
        };
        assert!(shown["state"] == expected, "n{node} should be {expected}: {shown}");
    }
}
