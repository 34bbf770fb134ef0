//! Gathers backtraces from a job's nodes. A job has one gathering at a time, which is not stored.

use std::collections::BTreeSet;
use std::time::Duration;

use mpictl_common::{stacks, verdict};
use mpictl_proto::v1::{self as pb, order::Kind};
use prost::Message;

use super::Job;
use crate::cluster::failure::Fault;
use crate::cluster::{Context, Effect, Time};

/// How long nodes have to send their stacks.
const TRACE_TIMEOUT: Duration = Duration::from_secs(30);
/// After a `--timeout` or a stall, this many groups of ranks get a notice of their own besides the summary.
const NOTICED_GROUPS: usize = 8;
/// The most that a gathering holds. The ranks of nodes that answer later are shown as not traced.
const MAX_STACK_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Traces {
    gathering: Option<Gathering>,
    at_timeout: AtTimeout,
    /// The attempt fails when the gathering ends, unless a rank has written something by then.
    pub is_for_stall: bool,
}

struct Gathering {
    give_up_at: Time,
    /// The shares that have not answered.
    awaited: BTreeSet<u32>,
    stacks: Vec<pb::Stack>,
    /// The size of all answers so far, including those that were dropped.
    bytes: usize,
}

/// How far `--stacks-on-timeout` has got.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum AtTimeout {
    #[default]
    NotDue,
    Gathering,
    Taken,
}

impl Traces {
    pub fn give_up_at(&self) -> Option<Time> {
        self.gathering.as_ref().map(|gathering| gathering.give_up_at)
    }

    /// Notes that the job has timed out and wants its stacks. Returns false if it has had them.
    pub fn request_at_timeout(&mut self) -> bool {
        let is_due = self.at_timeout == AtTimeout::NotDue;
        if is_due {
            self.at_timeout = AtTimeout::Gathering;
        }
        is_due
    }

    /// Whether the ranks of a job that has timed out must be left running until they are traced.
    pub fn delay_timeout(&self) -> bool {
        self.at_timeout == AtTimeout::Gathering
    }
}

impl Job {
    /// Asks the nodes for their stacks, unless they have been asked. [`Effect::Traced`] follows.
    pub fn start_trace(&mut self, context: &mut Context) {
        if self.traces.gathering.is_some() {
            return;
        }
        let (id, order) = (self.attempt_id(), Kind::Trace(pb::Trace {}));
        let awaited = self.phase.attempt().map(|it| it.send_once(id, &order, &mut context.effects));
        self.traces.gathering = Some(Gathering {
            give_up_at: context.now + TRACE_TIMEOUT,
            awaited: awaited.unwrap_or_default(),
            stacks: Vec::new(),
            bytes: 0,
        });
    }

    pub fn hear_traced(&mut self, share: u32, traced: pb::Traced) {
        if let Some(gathering) = &mut self.traces.gathering
            && gathering.awaited.remove(&share)
        {
            gathering.bytes += traced.encoded_len();
            if gathering.bytes <= MAX_STACK_BYTES {
                return gathering.stacks.extend(traced.stacks);
            }
            let processes = self.phase.attempt().and_then(|it| it.processes_if_open(share));
            let error = format!("the job's stacks passed {} MiB", MAX_STACK_BYTES >> 20);
            let untraced = |processes| pb::Stack { processes, frames: Vec::new(), error };
            gathering.stacks.extend(processes.map(untraced));
        }
    }

    /// Ends a gathering that has heard from every node that can still answer, or has had its time.
    pub(super) fn finish_trace(&mut self, context: &mut Context) {
        let attempt = self.phase.attempt();
        let is_finished = |gathering: &mut Gathering| {
            let can_answer = |share: &u32| attempt.is_some_and(|it| it.can_answer(*share));
            context.now >= gathering.give_up_at || !gathering.awaited.iter().any(can_answer)
        };
        let Some(gathering) = self.traces.gathering.take_if(is_finished) else { return };
        let silent = gathering.awaited.iter().filter_map(|share| {
            let processes = attempt?.processes_if_open(*share)?;
            let error = "no answer came from the node".to_owned();
            Some(pb::Stack { processes, frames: Vec::new(), error })
        });
        let stacks = stacks::group(gathering.stacks.into_iter().chain(silent));
        if self.traces.at_timeout == AtTimeout::Gathering {
            self.traces.at_timeout = AtTimeout::Taken;
            self.notice_stacks("at the timeout", &stacks);
        }
        if std::mem::take(&mut self.traces.is_for_stall)
            && let Some(limit) = self.spec.stall_timeout().filter(|_| self.has_stalled())
        {
            self.notice_stacks(&format!("attempt {} has stalled", self.outcome.attempt()), &stacks);
            self.judge(Fault::CannotProceed(verdict::stalled(limit)));
        }
        context.effects.push(Effect::Traced(self.id, stacks));
    }

    fn notice_stacks(&mut self, occasion: &str, stacks: &[pb::Stack]) {
        self.notice(&format!("{occasion}: {}", stacks::summary(stacks)));
        for stack in stacks.iter().filter(|it| it.frames.len() > 1).take(NOTICED_GROUPS) {
            self.notice(&stacks::line(stack));
        }
    }
}
