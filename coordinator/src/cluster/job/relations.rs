//! Ties a job to others: to the predecessors that it follows, and an array to its members.

use std::cmp::Reverse;

use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::states::State;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, JobState};

use super::members::Members;
use super::{Job, Phase, Shown, Waiting};
use crate::cluster::failure::{Fault, Stop};
use crate::cluster::{Context, Effect};

/// What a job is to other jobs.
pub(super) enum Role {
    Single,
    Array(Box<Array>),
    Member { array: JobId, index: u32 },
}

pub(super) struct Array {
    pub members: Members,
    member_spec: Spec,
    /// The last lead that the members were given.
    given: Option<Lead>,
}

/// What an array's members must do as the array does.
#[derive(Clone, PartialEq)]
pub struct Lead {
    stop: Option<(pb::Verdict, Stop)>,
    priority: i32,
    client: pb::JobClient,
    is_suspended: bool,
    is_client_lost: bool,
}

impl Role {
    /// The role of a job that a user has submitted.
    pub fn of(id: JobId, spec: &Spec) -> Self {
        let Some(indices) = spec.queueing().array.clone() else { return Self::Single };
        let members = Members::new(id, indices);
        Self::Array(Array { members, member_spec: spec.of_member(), given: None }.into())
    }

    pub fn members(&self) -> Option<&Members> {
        if let Self::Array(array) = self { Some(&array.members) } else { None }
    }

    pub fn members_mut(&mut self) -> Option<&mut Members> {
        if let Self::Array(array) = self { Some(&mut array.members) } else { None }
    }

    pub fn membership(&self) -> Option<pb::Membership> {
        let Self::Member { array, index } = *self else { return None };
        Some(pb::Membership { array: array.to_string(), index })
    }

    pub fn index(&self) -> Option<u32> {
        if let Self::Member { index, .. } = *self { Some(index) } else { None }
    }

    /// The phase in which a job with this role begins, once it follows nobody.
    pub fn first_phase(&self) -> Phase {
        match self {
            Self::Array(_) => Phase::Dealing,
            Self::Single | Self::Member { .. } => Phase::Queued(Waiting::default()),
        }
    }
}

/// Any job.
impl Job {
    /// The array that the job is a member of.
    pub fn array_id(&self) -> Option<JobId> {
        if let Role::Member { array, .. } = self.role { Some(array) } else { None }
    }

    /// The job that was submitted, which for a member is its array.
    pub fn submitted_id(&self) -> JobId {
        self.array_id().unwrap_or(self.id)
    }

    pub fn is_array(&self) -> bool {
        self.role.members().is_some()
    }

    /// Whether the job's end is stored, and has been told to whoever waited for it.
    pub fn is_over(&self) -> bool {
        self.shown == Shown::Over
    }

    /// The jobs whose end this one waits for.
    pub fn awaited_jobs(&self) -> Vec<JobId> {
        self.awaited.keys().copied().chain(self.live_members()).collect()
    }

    /// Takes in the end of a predecessor or a member. With no verdict, the store has no such job.
    pub fn hear_end(&mut self, job: JobId, ended: Option<&pb::Verdict>) {
        self.edits += 1;
        if let Some(may_fail) = self.awaited.remove(&job) {
            let fate = match ended.map(verdict::final_state) {
                Some(JobState::Finished) => return,
                _ if may_fail => return,
                Some(state) => format!("ended as {}", state.name()),
                None => "is no longer kept".to_owned(),
            };
            return self.judge(Fault::Inherited(verdict::dependency(job, &fate), Stop::TERM));
        }
        let index = self.role.members_mut().and_then(|members| members.count_end(job, ended));
        if let Some((index, ended)) = index.zip(ended)
            && !ended.message.is_empty()
            && self.outcome.stop().is_none()
        {
            self.notice(&format!("member {index} failed: {}", ended.message));
        }
    }

    pub fn set_priority(&mut self, priority: i32, context: &mut Context) {
        if std::mem::replace(&mut self.priority, priority) != priority {
            self.edits += 1;
            context.queue.set_priority(self.arrival, Reverse(priority));
        }
    }
}

/// An array.
impl Job {
    pub fn live_members(&self) -> impl Iterator<Item = JobId> {
        self.role.members().into_iter().flat_map(Members::live)
    }

    /// What each of the array's members is.
    pub fn member_spec(&self) -> Option<&Spec> {
        if let Role::Array(array) = &self.role { Some(&array.member_spec) } else { None }
    }

    /// Opens further indices. Returns whether the array is over, and then gives it its verdict.
    pub(super) fn deal(&mut self, context: &Context) -> bool {
        let is_stopped = self.outcome.stop().is_some();
        let Some(members) = self.role.members_mut() else { return true };
        let waiting = context.queue.waiting_members(self.arrival);
        members.note_waiting(waiting);
        if members.has_started() && !is_stopped {
            self.started_at.get_or_insert(context.now);
        }
        self.edits += u32::from(!is_stopped && members.open_more(waiting));
        let is_over = members.are_over(is_stopped);
        if let Some(verdict) = is_over.then(|| members.verdict()).flatten() {
            self.judge(Fault::Inherited(verdict, Stop::TERM));
        }
        is_over
    }

    /// Makes the members whose indices are stored as open.
    pub fn make_members(&mut self, context: &mut Context) -> Vec<Job> {
        let may_make = self.outcome.stop().is_none()
            && !self.awaits_roll_call()
            && !self.client.is_suspended();
        let (lead, last) = (self.lead(), self.last_stored_index().filter(|_| may_make));
        let Role::Array(array) = &mut self.role else { return Vec::new() };
        let indices = last.map(|last| array.members.take_unmade(last)).unwrap_or_default();
        let make = |index| {
            let (id, spec) = (self.id.member(index), array.member_spec.clone());
            let (request_id, arrival) =
                (format!("{}_{index}", self.id), self.arrival.of_member(index));
            // After a restore, a member that the backup lacks may have run already.
            let restores = self.restores_at_submission;
            let made =
                Self::new(id, self.owner.clone(), request_id, spec, arrival, restores, context.now);
            let role = Role::Member { array: self.id, index };
            let mut member = Self { role, submitted_at: self.submitted_at, ..made };
            context.effects.push(Effect::MemberAdded(id, !member.spec.message().detached));
            member.follow(&lead, context);
            member
        };
        indices.into_iter().map(make).collect()
    }

    /// Takes the array's lead, if it has changed and may be acted on.
    pub fn take_new_lead(&mut self) -> Option<Lead> {
        let lead = (self.is_stored() || self.saving.is_failing()).then(|| self.lead())?;
        let Role::Array(array) = &mut self.role else { return None };
        (array.given.replace(lead.clone()).as_ref() != Some(&lead)).then_some(lead)
    }

    /// Makes a member do as its array does.
    pub fn follow(&mut self, lead: &Lead, context: &mut Context) {
        self.set_priority(lead.priority, context);
        self.share_client(lead.client, context);
        self.client.spoke(lead.is_suspended, context.now);
        if lead.is_client_lost && !self.client.is_given_up() {
            self.client.give_up();
            context.effects.push(Effect::Detach(self.id));
        }
        if let Some((verdict, stop)) = lead.stop.clone() {
            self.judge(Fault::Inherited(verdict, stop));
        }
    }

    fn lead(&self) -> Lead {
        Lead {
            stop: self.outcome.verdict().cloned().zip(self.outcome.stop()),
            priority: self.priority,
            client: self.attachment.shown(),
            is_suspended: self.client.is_suspended(),
            is_client_lost: self.client.is_given_up(),
        }
    }
}
